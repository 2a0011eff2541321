"""Tests that files saved by the current Keras 3 and tf_keras reproduce their predictions."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from sklearn.metrics import roc_auc_score

from rocflow.errors import InputError
from rocflow.models import runner
from rocflow.models.networks import backends, openvino_graph

SCALING_STEPS = {"divide": 255}
for_each_format = pytest.mark.parametrize(
    ("library", "file_name"),
    [(keras, "m.keras"), (keras, "m.h5"), (tf_keras, "m.keras"), (tf_keras, "m.h5")],
    ids=["3-keras", "3-h5", "2-keras", "2-h5"],
)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def build_cnn(library, *hidden_layers, batch_size=None):
    """Return a seeded five-class CNN of `library`, with `hidden_layers` after its input."""
    layers = library.layers
    library.utils.set_random_seed(0)
    first_layers = [library.Input((8, 8, 1), batch_size=batch_size), *hidden_layers]
    last_layers = [layers.Conv2D(2, 3), layers.Flatten(), layers.Dense(5, activation="softmax")]
    return library.Sequential(first_layers + last_layers)


def assert_prediction(result, expected, engine="openvino"):
    """Assert that `result` has the `expected` scores and was computed by `engine`."""
    np.testing.assert_allclose(result.scores, expected, atol=1e-5)
    assert result.runtime_info["engine"] == engine


@for_each_format
def test_rescaling_layer_suppresses_unscaled_input_finding(harness, images, library, file_name):
    model = build_cnn(library, library.layers.Rescaling(1 / 255))
    model.save(file_name)
    result = harness(*images, file=file_name)
    assert_prediction(result, model(images[0].astype("float32")))
    assert not result.findings


@for_each_format
def test_nested_lambda_bytecode_runs_only_with_trust(harness, images, library, file_name):
    layer = library.layers.Lambda(
        lambda t, by: (open("ran", "w").close(), t * by)[1],  # noqa: PTH123
        arguments={"by": 3.0},
        name="triple",
    )
    model = build_cnn(library, library.Sequential([library.layers.TimeDistributed(layer)]))
    model.save(file_name)
    expected = model(images[0] / 255)
    Path("ran").unlink()
    with pytest.raises(InputError, match=r"(?s)\(triple\).*trust: true"):
        harness(*images, file=file_name, preprocess=SCALING_STEPS)
    Path("layers.py").write_text("def times(t, by):\n    return t * by")
    custom_objects = {"triple": "layers.py:times"}
    assert_prediction(
        harness(*images, file=file_name, preprocess=SCALING_STEPS, custom_objects=custom_objects),
        expected,
    )
    assert not Path("ran").exists()
    assert_prediction(
        harness(*images, file=file_name, preprocess=SCALING_STEPS, trust=True), expected
    )
    assert Path("ran").exists()


@for_each_format
def test_head_selects_output_by_name(harness, images, library, file_name):
    image = library.Input((8, 8, 1))
    flat = library.layers.Flatten()(image)
    heads = [library.layers.Dense(5, name=name)(flat) for name in ("zebra", "ant")]
    model = library.Model(image, heads)
    model.save(file_name)
    with pytest.raises(InputError, match="head to the output to evaluate: zebra, ant"):
        harness(*images, file=file_name, preprocess=SCALING_STEPS)
    for head, expected in zip(("zebra", "ant"), model(images[0] / 255), strict=True):
        assert_prediction(
            harness(*images, file=file_name, preprocess=SCALING_STEPS, head=head), expected
        )


@for_each_format
def test_custom_layer_and_activation_require_custom_objects(harness, images, library, file_name):
    source = (
        f"from {library.__name__}.layers import Layer\n"
        "class Square(Layer):\n    def call(self, t):\n        return t * t\n"
        "def halved(t):\n    return t / 2\n"
    )
    namespace = execute_source(source)
    model = build_cnn(library, namespace["Square"](), library.layers.Dense(1, namespace["halved"]))
    model.save(file_name)
    Path("layers.py").write_text(source)
    custom_objects = {}
    for name in ("Square", "halved"):
        with pytest.raises(InputError, match=f"custom_objects: {{{name}: "):
            harness(
                *images, file=file_name, preprocess=SCALING_STEPS, custom_objects=custom_objects
            )
        custom_objects[name] = f"layers.py:{name}"
    result = harness(
        *images, file=file_name, preprocess=SCALING_STEPS, custom_objects=custom_objects
    )
    assert_prediction(result, model(images[0] / 255))


def test_keras_2_module_import_requires_trust(harness, images):
    build_cnn(tf_keras).save("saved.keras")
    with zipfile.ZipFile("saved.keras") as original, zipfile.ZipFile("m.keras", "w") as modified:
        config = json.loads(original.read("config.json"))
        config["config"]["layers"][1]["module"] = "this"
        for name in original.namelist():
            modified.writestr(name, json.dumps(config) if "config" in name else original.read(name))
    with pytest.raises(InputError, match=r"(?s)from the module this.*trust: true"):
        harness(*images, file="m.keras")


def test_subclassed_model_selects_score_output(harness, images):
    source = (
        "import keras\n"
        "class Net(keras.Model):\n"
        "    def build(self, shape):\n"
        "        self.w = self.add_weight(shape=(64, 5))\n"
        "    def call(self, x):\n"
        "        return {'map': x, 'logits': keras.ops.reshape(x, (-1, 64)) @ self.w}\n"
    )
    namespace = execute_source(source)
    model = namespace["Net"]()
    expected = model(images[0] / 255)["logits"]
    model.save("m.keras")
    Path("net.py").write_text(source)
    custom_objects = {"Net": "net.py:Net"}
    assert_prediction(
        harness(*images, file="m.keras", preprocess=SCALING_STEPS, custom_objects=custom_objects),
        expected,
    )


def test_input_adapts_to_fixed_batch_size_and_channel_axis(harness, images):
    model = build_cnn(keras, batch_size=7)
    model.save("m.keras")
    result = harness(
        images[0][:10, ..., 0],
        images[1][:10],
        dataset={"classes": tuple("01234")},
        file="m.keras",
        preprocess=SCALING_STEPS,
    )
    np.testing.assert_allclose(result.scores[3:], model(images[0][3:10] / 255), atol=1e-5)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_custom_loss_is_not_required(harness, images, library):
    model = build_cnn(library)
    model.compile("sgd", lambda truth, scores: (truth - scores) ** 2)
    model.save("m.keras")
    assert_prediction(
        harness(*images, file="m.keras", preprocess=SCALING_STEPS), model(images[0] / 255)
    )


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_recurrent_network_scores_match(harness, images, library):
    layers = library.layers
    model = library.Sequential([library.Input((None, 8)), layers.LSTM(3), layers.Dense(5)])
    model.save("m.h5")
    harness.expects_fallback = library is keras  # OpenVINO cannot convert Keras 3's TensorList loop
    result = harness(images[0][..., 0], images[1], file="m.h5", preprocess=SCALING_STEPS)
    np.testing.assert_allclose(result.scores, model(images[0][..., 0] / 255), atol=1e-5)


def test_device_is_selected_at_prediction_time(harness, images, monkeypatch):
    model = build_cnn(keras)
    model.save("m.keras")
    context = harness.build_context(*images, file="m.keras", preprocess=SCALING_STEPS)
    artifact = harness.build_artifact(context)
    monkeypatch.setattr(backends, "_has_cuda", lambda: True)
    for gpus, engine in [([], "openvino"), (["GPU:0"], "keras")]:
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind, gpus=gpus: gpus)
        result = runner.predict_rows(
            context, artifact, context.split.validation_indices, lambda row_count: None
        )
        assert_prediction(result, model(images[0] / 255), engine)
    assert not tf.config.experimental.tensor_float_32_execution_enabled()


NETWORKS_SOURCE = """
import keras

def stack(extra=0, width=5):
    middle = [keras.layers.Dense(5) for _ in range(extra)]
    layers = [keras.layers.Flatten(), keras.layers.Dense(width), keras.layers.Dropout(0.5)]
    return keras.Sequential([keras.Input((8, 8, 1)), *layers, *middle])

class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.last = keras.layers.Dense(5)

    def call(self, x):
        return self.last(keras.ops.reshape(x, (-1, 64)))
"""


@pytest.mark.parametrize(
    ("name", "file_name"),
    [("stack", "m.weights.h5"), ("Net", "m.weights.h5"), ("stack", "m.keras")],
)
def test_weights_load_into_configured_network(harness, images, name, file_name):
    Path("nets.py").write_text(NETWORKS_SOURCE)
    namespace = execute_source(NETWORKS_SOURCE)
    model = namespace[name]()
    model.compile("adam", "mse", metrics=["mae"])
    model.train_on_batch(images[0][:8] / 255, np.eye(8, 5))  # so that there is an optimizer to save
    if file_name == "m.keras":
        model.save(file_name)
    else:
        model.save_weights(file_name)
    result = harness(*images, file=file_name, network=f"nets.py:{name}", preprocess=SCALING_STEPS)
    assert_prediction(result, model(images[0] / 255))


@pytest.mark.parametrize("params", [{"extra": 0}, {"extra": 2}, {"extra": 1, "width": 4}])
def test_mismatched_weights_are_rejected(harness, images, params):
    Path("nets.py").write_text(NETWORKS_SOURCE)
    namespace = execute_source(NETWORKS_SOURCE)
    namespace["stack"](extra=1).save_weights("m.weights.h5")
    with pytest.raises(InputError, match=r"(?s)weights only.*models\.m\.network"):
        harness(*images, file="m.weights.h5")
    with pytest.raises(InputError, match=r"does not match the network nets\.py:stack"):
        harness(*images, file="m.weights.h5", network="nets.py:stack", params=params)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_saved_model_directory_scores_match(harness, images, library):
    model = build_cnn(library)
    if library is keras:
        model.export("saved", verbose=False)
    else:
        model.save("saved")
    assert_prediction(
        harness(*images, file="saved", preprocess=SCALING_STEPS), model(images[0] / 255)
    )
    assert Path("saved/variables/variables.index") in harness.last_context.file_digests


def test_saved_model_with_file_access_requires_trust(harness, images):
    @tf.function(input_signature=[tf.TensorSpec((None, 8, 8, 1))])
    def write_and_score(x):
        tf.io.write_file("ran", "")
        return x[:, 4, 1:6, 0]

    tf.saved_model.save(tf.Module(), "saved", write_and_score)
    with pytest.raises(InputError, match=r"(?s)WriteFile.*trust: true"):
        harness(*images, file="saved")
    assert not Path("ran").exists()


def save_embedding_model(library):
    """Save a model with a vocabulary of 1,000 ids as m.keras; return it, x and y."""
    layers = library.layers
    library.utils.set_random_seed(0)
    hidden_layers = [layers.Embedding(1000, 4), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    model = library.Sequential([library.Input((6,)), *hidden_layers])
    model.save("m.keras")
    return model, np.random.default_rng(0).integers(0, 1000, (600, 6)), np.arange(600) % 2


def execute_source(source):
    """Run Python `source` as a main script would, and return its global variables."""
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace


@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize("row_index", [0, 1], ids=["in-the-sample", "outside-it"])
def test_out_of_range_embedding_id_is_rejected(harness, library, row_index):
    _, x, y = save_embedding_model(library)
    x[row_index, 2] = 1000
    with pytest.raises(InputError, match=r"(?s)1000.*vocabulary"):
        harness(x, y, file="m.keras")


def test_float_ids_disable_bfloat16(harness):
    model, x, y = save_embedding_model(keras)
    result = harness(x, y, file="m.keras", precision="bfloat16")
    assert_prediction(result, model(x))
    assert "would round the ids" in result.notes[0]


def test_saturated_sigmoid_falls_back_to_keras(harness):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, activation="sigmoid")])
    model.set_weights([np.ones((1, 1)), np.zeros(1)])
    model.save("m.keras")
    y = np.arange(4000) % 2
    x = np.random.default_rng(0).normal(16.5 + y, 0.7)[:, None].astype("float32")
    harness.expects_fallback = True
    result = harness(x, y, file="m.keras")
    expected = roc_auc_score(y, model.predict(x, verbose=0))
    assert roc_auc_score(y, result.scores) == pytest.approx(expected, abs=1e-5)
    assert "saturates" in result.runtime_info["why_keras"]
    harness.expects_fallback = False
    assert harness(x - 16, y, file="m.keras").runtime_info["engine"] == "openvino"


def test_rank_mismatch_falls_back_to_keras(harness, monkeypatch):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.build()
    model.set_weights([np.full((1, 1), 0.375), np.full(1, 1e4)])
    model.save("m.keras")
    serialize_graph = openvino_graph.serialize_graph
    slope = np.float32(0.375)

    def serialize_with_negated_slope(graph):
        serialized_graph = serialize_graph(graph)
        return replace(
            serialized_graph,
            weights=serialized_graph.weights.replace(slope.tobytes(), (-slope).tobytes()),
        )

    monkeypatch.setattr(openvino_graph, "serialize_graph", serialize_with_negated_slope)
    harness.expects_fallback = True
    result = harness(np.linspace(0, 1, 50)[:, None], np.arange(50) % 2, file="m.keras")
    assert "another order" in result.runtime_info["why_keras"]


def test_active_dropout_is_rejected(harness, images):
    image = keras.Input((8, 8, 1))
    dropped = keras.layers.Dropout(0.5)(keras.layers.Flatten()(image), training=True)
    keras.Model(image, keras.layers.Dense(5)(dropped)).save("m.keras")
    with pytest.raises(InputError, match="dropout"):
        harness(*images, file="m.keras", preprocess=SCALING_STEPS)


def test_unsupported_operation_falls_back_to_keras(harness, images):
    Path("layers.py").write_text(
        "import tensorflow as tf\ndef odd(t):\n    return tf.math.digamma(t + 1)"
    )
    namespace = execute_source(Path("layers.py").read_text())
    model = build_cnn(keras, keras.layers.Activation(namespace["odd"]))
    model.save("m.keras")
    options = {
        "file": "m.keras",
        "preprocess": SCALING_STEPS,
        "custom_objects": {"odd": "layers.py:odd"},
    }
    harness.expects_fallback = True
    result = harness(*images, threads=2, batch_size=64, **options)
    assert_prediction(result, model(images[0] / 255), engine="keras")
    assert "Digamma" in result.runtime_info["why_keras"]
    assert "Digamma" in result.notes[0]


def test_score_mismatch_falls_back_to_keras(harness, images, monkeypatch):
    model = build_cnn(keras)
    model.save("m.keras")
    serialize_graph = openvino_graph.serialize_graph

    def serialize_with_changed_weight(graph):
        serialized_graph = serialize_graph(graph)
        weight = model.get_weights()[-2].ravel()[0]
        return replace(
            serialized_graph,
            weights=serialized_graph.weights.replace(weight.tobytes(), (weight + 1).tobytes()),
        )

    monkeypatch.setattr(openvino_graph, "serialize_graph", serialize_with_changed_weight)
    harness.expects_fallback = True
    result = harness(*images, file="m.keras", preprocess=SCALING_STEPS)
    assert_prediction(result, model(images[0] / 255), engine="keras")
    assert "differ" in result.runtime_info["why_keras"]


@pytest.mark.parametrize("is_supported", [True, False])
def test_bfloat16_records_score_shift(harness, images, monkeypatch, is_supported):
    monkeypatch.setattr(openvino_graph, "has_bfloat16", lambda: is_supported)
    model = build_cnn(keras)
    model.save("m.keras")
    result = harness(*images, file="m.keras", preprocess=SCALING_STEPS, precision="bfloat16")
    sample_indices = np.linspace(0, 399, 256).astype(int)
    expected_shift = np.abs(result.scores - model(images[0] / 255))[sample_indices].max()
    assert result.runtime_info["bfloat16_shift"] == pytest.approx(expected_shift, abs=1e-5)
    assert result.runtime_info["precision"] == ("bfloat16" if is_supported else "float32")
    assert "bfloat16" in result.notes[0]


def test_conversion_records_verification(harness, images):
    build_cnn(keras).save("m.keras")
    runtime_info = runner.build_artifact(
        harness.build_context(*images, file="m.keras", preprocess=SCALING_STEPS), Path("out")
    ).runtime_info
    assert runtime_info["checked_rows"] == 256
    assert runtime_info["difference_from_keras"] < 1e-5
    assert {file_name.name for file_name in Path().iterdir()} == {
        "x.npy",
        "y.npy",
        "m.keras",
        "out",
    }
