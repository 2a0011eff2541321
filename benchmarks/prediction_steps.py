"""The steps of the prediction benchmarks, each of which runs in a separate process.

Usage: python prediction_steps.py FUNCTION JSON_ARGUMENTS
A step reads and writes files in the working directory, and its result is printed as JSON. Each one
imports its libraries itself, so that its peak memory includes no others.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from timing import time_call

CLASS_COUNT = 5
ROCFLOW_SCORES_FILE = "rocflow_scores.npy"
PEER_SCORES_FILE = "peer_scores.npy"
CONVERSION_PATH = Path("converted")
TRANSFORMERS_BATCH_SIZE = 32


def save_dataset(x: np.ndarray) -> None:
    """Save `x` as x.npy, and labels that cycle through the classes as y.npy."""
    np.save("x.npy", x)
    np.save("y.npy", np.arange(len(x)) % CLASS_COUNT)


def save_inception(row_count: int) -> None:
    """Save an untrained InceptionV3 as m.h5, and `row_count` random images of 299 x 299."""
    import tf_keras as keras

    small_images = np.random.default_rng(0).integers(0, 256, (row_count, 13, 13, 3), np.uint8)
    x = small_images.repeat(23, axis=1).repeat(23, axis=2)
    save_dataset(x)
    keras.utils.set_random_seed(0)
    model = keras.applications.InceptionV3(weights=None, classes=CLASS_COUNT)
    # With random weights the activations vanish, unless batch normalisation is fitted to them.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(x[:8] / np.float32(255), training=True)
    model.save("m.h5")


def save_small_cnn(row_count: int) -> None:
    """Save an untrained two-layer CNN as m.h5, and `row_count` random images of 28 x 28."""
    import tf_keras as keras
    from tf_keras import layers

    save_dataset(np.random.default_rng(0).integers(0, 256, (row_count, 28, 28, 1), np.uint8))
    keras.utils.set_random_seed(0)
    model_layers = [keras.Input((28, 28, 1))]
    for filter_count in (16, 32):
        model_layers += [layers.Conv2D(filter_count, 3, activation="relu"), layers.MaxPooling2D()]
    model_layers += [layers.Flatten(), layers.Dense(CLASS_COUNT, "softmax")]
    keras.Sequential(model_layers).save("m.h5")


def save_forest(row_count: int) -> None:
    """Save a fitted random forest as m.joblib, and `row_count` synthetic rows."""
    import joblib
    from sklearn.datasets import make_classification
    from sklearn.ensemble import RandomForestClassifier

    x, y = make_classification(row_count, n_informative=8, n_classes=CLASS_COUNT, random_state=0)
    save_dataset(x)
    model = RandomForestClassifier(max_depth=10, n_jobs=-1, random_state=0)
    joblib.dump(model.fit(x[:5000], y[:5000]), "m.joblib")


def save_channel_mean_model() -> None:
    """Save as m.onnx a model that returns each channel's mean over a 4 x 4 grid of pixels."""
    import onnx

    source = """<ir_version: 9, opset_import: ["" : 17]>
    means (float[n, 224, 224, 3] x) => (float[n, 3] y)
    <int64[2] starts = {0, 0}, int64[2] ends = {224, 224}, int64[2] axes = {1, 2},
     int64[2] steps = {56, 56}> {
        pixels = Slice (x, starts, ends, axes, steps)
        y = ReduceMean <axes = [1, 2], keepdims = 0> (pixels)
    }"""
    onnx.save(onnx.parser.parse_model(source), "m.onnx")


def save_photos(row_count: int) -> None:
    """Save JPEG files of about 500 x 375, cropped from scikit-learn's two sample photographs."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    rng = np.random.default_rng(0)
    photos = load_sample_images().images
    Path("photos/all").mkdir(parents=True)
    for index in range(row_count):
        top, left, height, width = rng.integers([0, 0, 330, 440], [40, 100, 385, 540])
        pixels = photos[index % 2][top : top + height, left : left + width]
        Image.fromarray(pixels).save(f"photos/all/{index}.jpg", quality=90)
    np.save("y.npy", np.arange(row_count) % 2)


def save_texts(row_count: int) -> None:
    """Save random texts of 3 to 300 words in texts.csv, with log-normal lengths as in reviews."""
    rng = np.random.default_rng(0)
    words = ["the", "film", "was", "good", "bad", "long", "story", "with", "dull", "acting", "and"]
    word_counts = np.clip(rng.lognormal(3.5, 0.8, row_count), 3, 300).astype(int)
    texts = [" ".join(rng.choice(words, word_count)) for word_count in word_counts]
    Path("texts.csv").write_text("\n".join(["text", *texts, ""]))
    np.save("y.npy", np.arange(row_count) % 2)


def fetch_model(model_id: str) -> str:
    """Return the directory of `model_id`: under $ROCFLOW_MODELS if set, or else from the Hub."""
    if models_directory := os.environ.get("ROCFLOW_MODELS"):
        return str(Path(models_directory, model_id.partition("/")[2]))
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "model.safetensors"]
    return snapshot_download(model_id, allow_patterns=patterns, ignore_patterns=["onnx/*"])


def build_context(model_path: str, precision: str = "float32", x: object = "x.npy") -> Any:
    """Return the ModelContext that scores all rows of `x` with `model_path`, on all cores."""
    from rocflow.config.load import parse_config
    from rocflow.data.dataset_reader import read_dataset
    from rocflow.models.base import ModelContext
    from rocflow.parallel import get_cpu_count
    from rocflow.records import SINGLE_PART

    model = {"file": model_path, "precision": precision, "trust": model_path.endswith(".joblib")}
    if model_path.endswith(".h5"):
        model["preprocess"] = {"divide": 255}
    dataset_config = {"x": x, "y": "y.npy", "split": "none"}
    config = parse_config({"datasets": {"d": dataset_config}, "models": {"m": model}})
    dataset = read_dataset("d", config.datasets["d"])
    split = dataset.get_split(SINGLE_PART)
    return ModelContext("m", config.models["m"], dataset.x, split, None, get_cpu_count(), {})


def convert_keras_model() -> None:
    """Convert m.h5 to OpenVINO, and save the artifact at CONVERSION_PATH."""
    from rocflow.models.runner import build_artifact

    build_artifact(build_context("m.h5"), CONVERSION_PATH)


def predict_with_rocflow(row_count: int, model_path: str, precision: str) -> dict:
    """Score the first `row_count` rows with rocflow; return the warm time and the runtime info."""
    from rocflow.models.runner import predict_rows

    context = build_context(model_path, precision)
    progress_events = []

    def record_progress(scored_count: int) -> None:
        progress_events.append((scored_count, time.perf_counter()))

    artifact_path = CONVERSION_PATH if model_path.endswith(".h5") else None
    row_indices = context.split.validation_indices[:row_count]
    result = predict_rows(context, artifact_path, row_indices, record_progress)
    assert result.runtime_info["engine"] != "keras", result.notes
    np.save(ROCFLOW_SCORES_FILE, result.scores)
    # Timing starts when each thread has scored one batch. It includes reading and scaling the rows.
    start_count, start_time = progress_events[context.thread_count - 1]
    end_count, end_time = progress_events[-1]
    seconds = (end_time - start_time) * row_count / (end_count - start_count)
    return {"seconds": seconds, **result.runtime_info}


def predict_pretrained_with_rocflow(model_path: str, x: object, precision: str) -> dict:
    """Score `x` with a Hugging Face model in rocflow; return the warm time and the runtime info."""
    from scipy.special import softmax

    from rocflow.models.runner import build_artifact, predict_rows

    context = build_context(model_path, precision, x)
    artifact = build_artifact(context, None)
    row_count = len(context.split.validation_indices)

    def predict_first_rows(count: int) -> Any:
        row_indices = context.split.validation_indices[:count]
        return predict_rows(context, artifact, row_indices, lambda scored_count: None)

    # The peer's time excludes loading, so the time to load and score one row is subtracted.
    load_seconds, _ = time_call(lambda: predict_first_rows(1), repeat_count=2)
    total_seconds, result = time_call(lambda: predict_first_rows(row_count))
    assert result.runtime_info["engine"] == "openvino", result.notes
    np.save(ROCFLOW_SCORES_FILE, softmax(result.scores, axis=1))
    seconds = (total_seconds - load_seconds) * row_count / (row_count - 1)
    return {"seconds": seconds, **result.runtime_info}


def classify_images_with_transformers(model_path: str) -> dict:
    """Score the saved photos with Transformers in batches, and return the warm time."""
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    processor = AutoImageProcessor.from_pretrained(model_path)
    model = AutoModelForImageClassification.from_pretrained(model_path)
    paths = [f"photos/all/{index}.jpg" for index in range(len(np.load("y.npy")))]

    def score_batch(batch_paths: list[str]) -> np.ndarray:
        images = [Image.open(path).convert("RGB") for path in batch_paths]
        inputs = processor(images, return_tensors="pt")
        with torch.inference_mode():
            return model(**inputs).logits.softmax(dim=1).numpy()

    score_batch(paths[:2])
    starts = range(0, len(paths), TRANSFORMERS_BATCH_SIZE)
    batches = [paths[start : start + TRANSFORMERS_BATCH_SIZE] for start in starts]
    seconds, scores = time_call(lambda: [score_batch(batch) for batch in batches])
    np.save(PEER_SCORES_FILE, np.concatenate(scores))
    return {"seconds": seconds}


def classify_texts_with_transformers(model_path: str) -> dict:
    """Score the saved texts with the Transformers pipeline, and return the warm time."""
    from transformers import pipeline

    classifier = pipeline("text-classification", model_path, top_k=None, truncation=True)
    texts = Path("texts.csv").read_text().splitlines()[1:]
    classifier(texts[:2])
    seconds, predictions = time_call(lambda: classifier(texts))
    sorted_predictions = [sorted(row, key=lambda item: item["label"]) for row in predictions]
    np.save(PEER_SCORES_FILE, [[item["score"] for item in row] for row in sorted_predictions])
    return {"seconds": seconds}


def predict_with_keras(row_count: int, batch_size: int) -> dict:
    """Score the first `row_count` rows with Keras, and return the shortest of three times."""
    import tf_keras as keras

    model = keras.models.load_model("m.h5", compile=False)
    x = np.load("x.npy", mmap_mode="r")[:row_count].astype("float32") / 255
    seconds, scores = time_call(lambda: model.predict(x, batch_size, verbose=0), repeat_count=3)
    np.save(PEER_SCORES_FILE, scores)
    return {"seconds": seconds}


def predict_with_sklearn() -> dict:
    """Score x.npy with the `predict_proba` of m.joblib, and return the time."""
    import joblib

    model = joblib.load("m.joblib")
    x = np.load("x.npy")
    seconds, scores = time_call(lambda: model.predict_proba(x))
    np.save(PEER_SCORES_FILE, scores)
    return {"seconds": seconds}


def evaluate_with_keras_and_sklearn() -> dict:
    """Predict, report and plot ROC curves as a typical script does, and return the macro AUC."""
    import tf_keras as keras
    from matplotlib.figure import Figure
    from sklearn.metrics import classification_report, roc_auc_score, roc_curve

    x = np.load("x.npy").astype("float32") / 255
    y = np.load("y.npy")
    scores = keras.models.load_model("m.h5", compile=False).predict(x, verbose=0)
    np.save(PEER_SCORES_FILE, scores)
    print(classification_report(y, scores.argmax(axis=1), zero_division=0))
    axes = Figure().subplots()
    for class_index in range(CLASS_COUNT):
        fpr, tpr, _ = roc_curve(y == class_index, scores[:, class_index])
        axes.plot(fpr, tpr)
    axes.figure.savefig("roc.png")
    return {"auc": roc_auc_score(y, scores, multi_class="ovr")}


if __name__ == "__main__":
    sys.path.pop(0)  # otherwise Transformers imports kernels.py here as the package `kernels`
    step_name, arguments_json = sys.argv[1:]
    print(json.dumps(globals()[step_name](*json.loads(arguments_json))))
