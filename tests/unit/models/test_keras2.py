"""Tests that files saved by Keras 2.2.4 reproduce the scores that it computed."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from rocflow.config.schema import ModelConfig
from rocflow.errors import InputError
from rocflow.models.registry import validate_model

SCALING_STEPS = {"divide": 255}
LAYERS_SOURCE = """
import tf_keras as keras
from tf_keras import backend as K

def se_squeeze(t):
    return K.mean(t, axis=[1, 2], keepdims=True)

def se_scale(pair):
    return pair[0] * pair[1]

class ChannelScale(keras.layers.Layer):
    def build(self, shape):
        self.gamma = self.add_weight(name="gamma", shape=(shape[-1],))

    def call(self, inputs):
        return inputs * self.gamma

def sequential():
    L = keras.layers
    return keras.Sequential([
        L.Conv2D(6, 3, activation="relu", input_shape=(8, 8, 1)),
        L.MaxPooling2D(2), L.Flatten(), L.Dense(2, activation="softmax"),
    ])
"""
CUSTOM_OBJECT_NAMES = {"se_lambda": ["se_squeeze", "se_scale"], "custom_layer": ["ChannelScale"]}
COMPLETE_MODEL_NAMES = [
    "sequential",
    "se_inception",
    "sigmoid",
    "slash_names",
    "custom_loss",
    "nested",
    *CUSTOM_OBJECT_NAMES,
]


@pytest.fixture
def score_fixture(harness, keras2_directory, images):
    """Return a function that scores the images with the stored Keras 2 model `name`."""
    Path("layers.py").write_text(LAYERS_SOURCE)

    def score_model(name, **options):
        column_count = np.load(keras2_directory / f"{name}.scores.npy").shape[1]
        y = np.load(keras2_directory / f"y{max(2, column_count)}.npy")
        defaults = {"file": keras2_directory / f"{name}.h5", "preprocess": SCALING_STEPS}
        return harness(images[0], y, **(defaults | options))

    return score_model


def test_every_fixture_file_is_covered(keras2_directory):
    assert {file.stem for file in keras2_directory.glob("*.h5")} == {
        *COMPLETE_MODEL_NAMES,
        "weights_only",
    }


@pytest.mark.parametrize("name", COMPLETE_MODEL_NAMES)
def test_scores_match_keras_2(score_fixture, keras2_directory, name):
    object_names = CUSTOM_OBJECT_NAMES.get(name, ())
    custom_objects = {object_name: f"layers.py:{object_name}" for object_name in object_names}
    result = score_fixture(name, custom_objects=custom_objects)
    np.testing.assert_allclose(
        result.scores, np.load(keras2_directory / f"{name}.scores.npy"), 0, 1e-5
    )
    assert result.runtime_info == {"engine": "openvino", "device": "cpu", "precision": "float32"}
    assert result.columns.last_class
    assert not result.findings
    assert {"openvino", "tf-keras"} <= set(result.library_versions)


def test_weights_only_file_requires_network(score_fixture, keras2_directory):
    with pytest.raises(InputError, match=r"(?s)weights only.*network"):
        score_fixture("weights_only")
    result = score_fixture("weights_only", network="layers.py:sequential")
    np.testing.assert_allclose(
        result.scores, np.load(keras2_directory / "weights_only.scores.npy"), 0, 1e-5
    )


def test_lambda_layers_require_trust_or_custom_objects(score_fixture):
    with pytest.raises(InputError, match=r"(?s)se_squeeze, se_scale.*trust: true.*custom_objects"):
        score_fixture("se_lambda")
    with pytest.raises(InputError, match=r"\(se_scale\)"):
        score_fixture("se_lambda", custom_objects={"se_squeeze": "layers.py:se_squeeze"})


def test_incompatible_bytecode_suggests_custom_objects(score_fixture):
    with pytest.raises(
        InputError, match=r"(?s)bytecode fails in this Python.*se_squeeze: layers.py"
    ):
        score_fixture("se_lambda", trust=True)


def test_unknown_layer_error_names_the_layer(score_fixture):
    with pytest.raises(InputError, match=r"(?s)uses ChannelScale.*custom_objects"):
        score_fixture("custom_layer")


def test_keras_3_layer_is_rejected_in_keras_2_model(score_fixture):
    Path("new.py").write_text("import keras\nclass ChannelScale(keras.layers.Layer): ...")
    with pytest.raises(InputError, match="import from tf_keras"):
        score_fixture("custom_layer", custom_objects={"ChannelScale": "new.py:ChannelScale"})


def test_hdf5_file_loads_with_keras_suffix(score_fixture, keras2_directory):
    shutil.copy(keras2_directory / "sequential.h5", "old.keras")
    result = score_fixture("sequential", file="old.keras")
    np.testing.assert_allclose(
        result.scores, np.load(keras2_directory / "sequential.scores.npy"), 0, 1e-5
    )


def test_truncated_file_fails_validation(keras2_directory):
    Path("cut.h5").write_bytes((keras2_directory / "nested.h5").read_bytes()[:20_000])
    with pytest.raises(InputError, match=r"cut\.h5.*truncated"):
        validate_model("m", ModelConfig(file=Path("cut.h5")), check_libraries=True)


@pytest.mark.parametrize("name", ["sequential", "nested"])
def test_raw_pixels_produce_unscaled_input_finding(score_fixture, name):
    [finding] = score_fixture(name, preprocess={}).findings
    assert finding.check == "unscaled-input"
    assert "divide: 255" in finding.message


def test_wrong_channel_axis_is_rejected(score_fixture):
    with pytest.raises(InputError, match=r"remove models\.m\.preprocess\.channels_first"):
        score_fixture("sequential", preprocess={"divide": 255, "channels_first": True})


def test_wrong_column_count_is_rejected(harness, keras2_directory, images):
    with pytest.raises(InputError, match="has 2 score columns"):
        harness(*images, file=keras2_directory / "sequential.h5", preprocess=SCALING_STEPS)


def test_scores_do_not_depend_on_thread_count(score_fixture):
    serial_scores, parallel_scores = (
        score_fixture("se_inception", threads=count, batch_size=16).scores for count in (1, 2)
    )
    np.testing.assert_array_equal(serial_scores, parallel_scores)
