"""Pins what each loader contributes to a version id. A change here refits every user's model."""

import shutil
from pathlib import Path

import pytest

from project import FIXTURES
from rocflow.config.schema import ModelConfig, PreprocessConfig
from rocflow.models.registry import find_dependencies

DEFAULT_SETTINGS = {"params": {}, "preprocess": {}, "head": None, "precision": "float32"}

# By the loader's hashed name: a model's config, its files' roles, and its other settings.
CASES = {
    "estimator": (
        {"estimator": "sklearn.svm.SVC", "params": {"C": 2}, "preprocess": "tabular"},
        [],
        {"estimator": "sklearn.svm.SVC", "params": {"C": 2}, "preprocess": "tabular"},
    ),
    "function": (
        {"function": "code.py:load", "params": {"path": "a.txt"}, "depends": (Path("a.json"),)},
        ["depends/0/a.json", "function", "params/path"],
        {"function": "load", "params": {"path": "<file params/path>"}},
    ),
    "huggingface": ({"file": Path("hub")}, ["file/config.json", "file/model.safetensors"], {}),
    "keras": (
        {"file": Path("a.h5"), "custom_objects": {"Scale": "code.py:Scale"}, "head": "out"},
        ["custom_objects.Scale", "file"],
        {"custom_objects.Scale": "Scale", "head": "out"},
    ),
    "lightgbm": ({"file": Path("a.txt")}, ["file"], {}),
    "onnx": (
        {"file": Path("a.onnx"), "preprocess": PreprocessConfig(divide=255, mean=(1, 2))},
        ["file"],
        {"preprocess": {"divide": 255, "mean": [1, 2]}},
    ),
    "savedmodel": ({"file": Path("saved")}, ["file/saved_model.pb", "file/variables/data"], {}),
    "scikitlearn": ({"file": Path("a.skops")}, ["file"], {}),
    "torchexport": (
        {"file": Path("a.pt2"), "precision": "bfloat16"},
        ["file"],
        {"precision": "bfloat16"},
    ),
    "torchweights": (
        {"file": Path("a.pt"), "network": "code.py:Net", "checkpoint_key": "ema"},
        ["file", "network"],
        {"network": "Net", "checkpoint_key": "ema"},
    ),
    "xgboost": ({"file": Path("a.json"), "missing_value": -999}, ["file"], {"missing_value": -999}),
}


@pytest.mark.parametrize("loader_name", CASES)
def test_loader_version_inputs_are_unchanged(loader_name):
    file_names = ["a.h5", "a.json", "a.pt", "a.pt2", "a.skops", "a.txt", "code.py"]
    file_names += ["hub/config.json", "hub/model.safetensors"]
    file_names += ["saved/saved_model.pb", "saved/variables/data"]
    for path in map(Path, file_names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    shutil.copy(FIXTURES / "inputs/onnx-svc-pairs/svc_ovr.onnx", "a.onnx")

    config_keys, expected_roles, expected_settings = CASES[loader_name]
    dependencies = find_dependencies("m", ModelConfig(**config_keys))
    assert sorted(dependencies.files) == expected_roles
    assert dependencies.settings == {"kind": loader_name, **DEFAULT_SETTINGS, **expected_settings}
