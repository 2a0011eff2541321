"""Benchmarks of prediction speed and memory against Keras, Transformers and scikit-learn.

Each step runs a function of prediction_steps.py in a separate process, so that the peak memory is
that of the step alone.
"""

import csv
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import prediction_steps as steps
from projects import RUN_COMMAND
from timing import BenchmarkResult, ProcessResult, compare_processes, time_command

MEMORY_LIMIT_BYTES = 1500 * 2**20
MIN_SCORE_SD = 5e-4  # scores that vary less would agree trivially
BFLOAT16_TOLERANCE = 0.5
TEXT_MODEL_ID = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def run_step(directory: Path, step: Callable, *arguments: object) -> ProcessResult:
    """Call `step(*arguments)` in a new process in `directory`, which prints the result as JSON."""
    script_path = Path(steps.__file__).absolute()
    command = [sys.executable, script_path, step.__name__, json.dumps(arguments)]
    return time_command(command, directory)


def compare_scoring_times(
    workload: str,
    rocflow_run: ProcessResult,
    peer: str,
    peer_run: ProcessResult,
    target_speedup: float | None = None,
) -> BenchmarkResult:
    """Return the result from the scoring times that two steps printed, which exclude loading."""
    return BenchmarkResult(
        workload,
        rocflow_run.parse_last_line()["seconds"],
        rocflow_run.peak_mb,
        peer,
        peer_run.parse_last_line()["seconds"],
        peer_run.peak_mb,
        target_speedup,
    )


def check_scores_agree(directory: Path, tolerance: float) -> float:
    """Assert that rocflow's and the peer's saved scores agree; return the largest difference."""
    rocflow_scores = np.load(directory / steps.ROCFLOW_SCORES_FILE)
    peer_scores = np.load(directory / steps.PEER_SCORES_FILE)
    difference = float(np.abs(rocflow_scores - peer_scores).max())
    assert difference <= tolerance, f"the scores differ by {difference}; expected <= {tolerance}"
    assert peer_scores.std(axis=0).max() > MIN_SCORE_SD, "the scores are almost constant"
    return difference


def run_workflow(directory: Path, model: dict, *command_prefix: str) -> tuple[ProcessResult, float]:
    """Time `rocflow run` for `model` and save its scores; return the measurements and the AUC."""
    dataset = {"x": "x.npy", "y": "y.npy", "split": "none"}
    config = {"datasets": {"d": dataset}, "models": {"m": model}}
    (directory / "config.yaml").write_text(json.dumps(config))
    process = time_command([*command_prefix, *RUN_COMMAND], directory)
    scores = np.load(directory / "results/d/m/latest/scores.npy")
    np.save(directory / steps.ROCFLOW_SCORES_FILE, scores)
    with (directory / "results/summary.csv").open(encoding="utf-8-sig") as file:
        return process, float(next(csv.DictReader(file))["roc_auc"])


def measure_inception(directory: Path, is_quick: bool) -> Iterator[BenchmarkResult]:
    """Time InceptionV3 against Keras: scoring in float32 and bfloat16, and an end-to-end run."""
    scored_row_count = 8 if is_quick else 128
    total_row_count = 8 if is_quick else 500
    run_step(directory, steps.save_inception, total_row_count)
    run_step(directory, steps.convert_keras_model)
    keras_run = run_step(directory, steps.predict_with_keras, scored_row_count, 32)
    title = f"InceptionV3, {scored_row_count} images"
    peer = "Keras predict"

    rocflow_run = run_step(
        directory, steps.predict_with_rocflow, scored_row_count, "m.h5", "float32"
    )
    check_scores_agree(directory, 1e-4)
    yield compare_scoring_times(f"{title}, float32", rocflow_run, peer, keras_run, 1.2)

    rocflow_run = run_step(
        directory, steps.predict_with_rocflow, scored_row_count, "m.h5", "bfloat16"
    )
    if rocflow_run.parse_last_line()["precision"] == "bfloat16":
        shift = check_scores_agree(directory, BFLOAT16_TOLERANCE)
        workload = f"{title}, bfloat16 (scores moved by {shift:.2g})"
        yield compare_scoring_times(workload, rocflow_run, peer, keras_run, 2.2)
    else:
        print("Skipping the bfloat16 benchmark: this CPU does not support it.", file=sys.stderr)

    script_run = run_step(directory, steps.evaluate_with_keras_and_sklearn)
    rocflow_run, auc = run_workflow(directory, {"file": "m.h5", "preprocess": {"divide": 255}})
    check_scores_agree(directory, 1e-4)
    assert abs(auc - script_run.parse_last_line()["auc"]) < 1e-3
    workload = f"The whole run, InceptionV3, {total_row_count} images"
    yield compare_processes(workload, rocflow_run, "A Keras and scikit-learn script", script_run)


def measure_small_cnn(directory: Path, is_quick: bool) -> Iterator[BenchmarkResult]:
    """Time a small CNN on many small images against Keras."""
    row_count = 8_192 if is_quick else 100_000
    run_step(directory, steps.save_small_cnn, row_count)
    run_step(directory, steps.convert_keras_model)
    keras_run = run_step(directory, steps.predict_with_keras, row_count, 256)
    rocflow_run = run_step(directory, steps.predict_with_rocflow, row_count, "m.h5", "float32")
    check_scores_agree(directory, 1e-5)
    workload = f"A small CNN, {row_count:,} images of 28 x 28"
    yield compare_scoring_times(workload, rocflow_run, "Keras predict", keras_run)


def measure_pretrained_models(root_directory: Path, is_quick: bool) -> Iterator[BenchmarkResult]:
    """Time three Hugging Face models against Transformers, including decoding and tokenising."""
    for model_id, title_template, full_row_count, target_speedup in [
        ("microsoft/resnet-50", "ResNet-50, {} JPEG files", 384, 2.5),
        ("google/vit-base-patch16-224", "ViT-B/16, {} JPEG files", 128, None),
        (TEXT_MODEL_ID, "DistilBERT, {} texts of mixed lengths", 800, 2.5),
    ]:
        row_count = full_row_count // 16 if is_quick else full_row_count
        title = title_template.format(row_count)
        directory = root_directory / model_id
        directory.mkdir(parents=True)
        model_path = run_step(directory, steps.fetch_model, model_id).parse_last_line()
        if model_id == TEXT_MODEL_ID:
            x = {"file": "texts.csv", "column": "text"}
            peer = "Transformers' pipeline"
            run_step(directory, steps.save_texts, row_count)
            peer_run = run_step(directory, steps.classify_texts_with_transformers, model_path)
        else:
            x = {"images": "photos"}
            peer = "Transformers, batches of 32"
            run_step(directory, steps.save_photos, row_count)
            peer_run = run_step(directory, steps.classify_images_with_transformers, model_path)

        step = steps.predict_pretrained_with_rocflow
        rocflow_run = run_step(directory, step, model_path, x, "float32")
        check_scores_agree(directory, 1e-4)
        yield compare_scoring_times(
            f"{title}, float32", rocflow_run, peer, peer_run, target_speedup
        )

        rocflow_run = run_step(directory, step, model_path, x, "bfloat16")
        if rocflow_run.parse_last_line()["precision"] == "bfloat16":
            shift = check_scores_agree(directory, BFLOAT16_TOLERANCE)
            workload = f"{title}, bfloat16 (scores moved by {shift:.2g})"
            yield compare_scoring_times(workload, rocflow_run, peer, peer_run)


def measure_forest(directory: Path, is_quick: bool) -> Iterator[BenchmarkResult]:
    """Time a random forest against scikit-learn's `predict_proba` on all cores."""
    row_count = 100_000 if is_quick else 1_000_000
    run_step(directory, steps.save_forest, row_count)
    peer_run = run_step(directory, steps.predict_with_sklearn)
    rocflow_run = run_step(directory, steps.predict_with_rocflow, row_count, "m.joblib", "float32")
    check_scores_agree(directory, 1e-12)
    workload = f"A forest of 100 trees, {row_count:,} rows"
    yield compare_scoring_times(workload, rocflow_run, "predict_proba, all cores", peer_run)


def measure_out_of_core_run(directory: Path, is_quick: bool) -> Iterator[BenchmarkResult]:
    """Time an end-to-end run on an image array that exceeds each process's memory limit."""
    row_count = 2_000 if is_quick else 40_000
    row_shape = (224, 224, 3)
    block = np.random.default_rng(0).integers(0, 256, (100, *row_shape), np.uint8)
    block_count = row_count // len(block)
    with (directory / "x.npy").open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (row_count, *row_shape)}
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(block_count):
            block.tofile(file)
    np.save(directory / "y.npy", np.arange(row_count) % 3)
    channel_means = block[:, ::56, ::56].mean(axis=(1, 2)) / 255
    np.save(directory / steps.PEER_SCORES_FILE, np.tile(channel_means, (block_count, 1)))
    run_step(directory, steps.save_channel_mean_model)
    model = {"file": "m.onnx", "preprocess": {"divide": 255}}
    process, _ = run_workflow(directory, model, "prlimit", f"--as={MEMORY_LIMIT_BYTES}")
    check_scores_agree(directory, 1e-4)
    size_gb = (directory / "x.npy").stat().st_size / 1e9
    workload = f"The whole run over {size_gb:.1f} GB of images, each process capped at 1.5 GB"
    yield BenchmarkResult(workload, process.seconds, process.peak_mb)


def run_benchmarks(is_quick: bool) -> Iterator[BenchmarkResult]:
    """Yield the result of each prediction benchmark, run in a temporary directory."""
    for benchmark in (
        measure_inception,
        measure_small_cnn,
        measure_pretrained_models,
        measure_forest,
        measure_out_of_core_run,
    ):
        with TemporaryDirectory() as directory:
            yield from benchmark(Path(directory), is_quick)
