"""Fixtures that run a model as the workflow's jobs do, but in the test process."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from rocflow.config.load import parse_config
from rocflow.data.dataset_reader import read_dataset
from rocflow.data.model_scores import build_model_parts, open_inputs
from rocflow.data.score_columns import RawScores
from rocflow.hashing import hash_file
from rocflow.models import runner
from rocflow.models.base import ModelContext
from rocflow.models.networks import backends
from rocflow.models.networks.backends import NetworkLoader
from rocflow.models.registry import find_dependencies, get_loader
from rocflow.records import SINGLE_PART

# Tests import the frameworks to create model files, before any job has disabled their telemetry.
os.environ |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "ORT_DISABLE_TELEMETRY": "1"}

FIXTURES_DIRECTORY = Path(__file__).parents[2] / "fixtures"


class ModelHarness:
    """Fits or converts a model named "m", and scores its validation rows."""

    expects_fallback = False  # whether a network is expected to run outside OpenVINO

    def build_context(self, x, y, /, *, threads=1, seed=None, dataset=None, **model_keys):
        """Save `x` and `y`, and return the context of the model that `model_keys` configure.

        `x` is an array, a DataFrame to be saved as CSV, or a value of the config key `x`.
        `dataset` has additional config keys for the dataset.
        """
        if hasattr(x, "to_csv"):
            x.to_csv("x.csv", index=False)
            x = "x.csv"
        elif isinstance(x, np.ndarray):
            np.save("x.npy", x)
            x = "x.npy"
        np.save("y.npy", y)
        split_config = {"validation": 0.25, "seed": 1} if "estimator" in model_keys else "none"
        dataset_keys = {key: value for key, value in (dataset or {}).items() if value is not None}
        if "function" in model_keys:
            model_keys.setdefault("depends", [])
        config = parse_config(
            {
                "datasets": {"data": {"x": x, "y": "y.npy", "split": split_config} | dataset_keys},
                "models": {"m": model_keys},
            }
        )
        self.dataset = read_dataset("data", config.datasets["data"])
        model = config.models["m"]
        paths = find_dependencies("m", model).files.values()
        digests = {path: hash_file(path) for path in paths}
        inputs = open_inputs(model, self.dataset)
        train_x = inputs if self.dataset.train_x is None else self.dataset.train_x
        split = self.dataset.get_split(SINGLE_PART)
        return ModelContext("m", model, inputs, split, train_x, threads, digests, seed)

    def build_artifact(self, context):
        """Run the model's build step, if it has one, and return the path of the saved artifact."""
        if not get_loader(context.model).build_step:
            return None
        self.last_artifact = runner.build_artifact(context, Path("artifact"))
        return Path("artifact")

    def run_model(self, context):
        """Build the model of `context`, and return its prediction for the validation rows."""
        self.last_context = context
        artifact_path = self.build_artifact(context)
        row_indices = context.split.validation_indices
        prediction = runner.predict_rows(context, artifact_path, row_indices, lambda count: None)
        if isinstance(get_loader(context.model), NetworkLoader):
            is_fallback = prediction.runtime_info["engine"] != "openvino"
            assert is_fallback == self.expects_fallback, prediction.runtime_info
        return prediction

    def to_part(self, prediction):
        """Convert the last run's `prediction` to the `Part` that the statistics receive."""
        raw_scores = RawScores(SINGLE_PART, prediction.scores, prediction.columns)
        parts, _ = build_model_parts("m", self.last_context.model, self.dataset, [raw_scores])
        return parts[0]

    def __call__(self, x, y, **keys):
        """Run the model that `keys` configure on `x` and `y`, and return its prediction."""
        return self.run_model(self.build_context(x, y, **keys))


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def harness():
    return ModelHarness()


@pytest.fixture
def without_openvino(harness, monkeypatch):
    monkeypatch.setattr(backends, "find_spec", lambda module: None)
    harness.expects_fallback = True


@pytest.fixture(scope="session")
def keras2_directory():
    return FIXTURES_DIRECTORY / "keras2"


@pytest.fixture(scope="session")
def images(keras2_directory):
    """400 uint8 images of shape (8, 8, 1), and their labels from 0 to 4."""
    x = np.load(keras2_directory / "x.npy")
    return x, np.load(keras2_directory / "y5.npy").argmax(axis=1)


@pytest.fixture(scope="session")
def inputs_directory():
    return FIXTURES_DIRECTORY / "inputs"


@pytest.fixture(scope="session")
def table():
    """A 300-row DataFrame with text, missing values and booleans, and correlated labels."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": rng.normal(50, 10, 300).round(1),
            "site": rng.choice(["north", "south", "west"], 300),
            "dose": np.where(rng.random(300) < 0.2, np.nan, rng.random(300).round(3)),
            "smoker": rng.random(300) < 0.3,
        }
    )
    risk = (frame.age - 50) / 10 + (frame.site == "west") + rng.normal(size=300)
    return frame, np.where(risk > 0.5, "ill", "well")


@pytest.fixture
def image_files():
    """The `x` config, Pillow images and labels of 12 PNG files in two class directories.

    The images differ in size, and some are greyscale.
    """
    rng = np.random.default_rng(0)
    images = []
    for index in range(12):
        pixels = rng.integers(0, 256, (5, 5, 3), np.uint8)
        image = Image.fromarray(pixels).resize((20 + index, 30 - index))
        images.append(image.convert("L") if index % 5 == 1 else image)
        directory = Path("photos", "cat" if index < 6 else "dog")
        directory.mkdir(parents=True, exist_ok=True)
        images[-1].save(directory / f"{index}.png")
    return {"images": "photos"}, images, np.repeat(["cat", "dog"], 6)
