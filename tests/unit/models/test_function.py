"""Tests `function` models, and with them the sample batch checks, preprocessing and batching."""

import pickle
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from rocflow.errors import InputError
from rocflow.models import runner
from rocflow.models.base import InputSpec
from rocflow.models.inputs import BatchLoader, choose_batch_size

X = np.random.default_rng(0).random((50, 3))
Y = np.arange(50) % 3


def write_function(expression):
    """Write a factory whose model returns `expression` of the batch `x`. Return its config keys."""
    Path("f.py").write_text(f"import numpy as np\ndef make():\n    return lambda x: {expression}")
    return {"function": "f.py:make"}


@settings(derandomize=True, deadline=None, max_examples=15, suppress_health_check=list(HealthCheck))
@given(st.integers(1, 60), st.lists(st.integers(0, 49), min_size=1))
def test_scores_are_in_the_order_of_the_requested_rows(harness, batch_size, row_indices):
    context = harness.build_context(X, Y, batch_size=batch_size, **write_function("x"))
    progress_counts = []
    prediction = runner.predict_rows(context, None, np.array(row_indices), progress_counts.append)
    np.testing.assert_array_equal(prediction.scores, X[row_indices])
    assert progress_counts == [*range(batch_size, len(row_indices), batch_size), len(row_indices)]
    assert not pickle.loads(pickle.dumps(prediction)).columns.last_class


def test_working_directory_is_restored_after_user_code(harness):
    Path("far").mkdir()
    source = "import os\nos.chdir('far')\ndef make():\n    os.chdir('/')\n    return lambda x: x"
    Path("f.py").write_text(source)
    np.testing.assert_array_equal(harness(X, Y, function="f.py:make").scores, X)
    assert Path("f.py").exists()


def test_user_code_can_set_the_start_method_on_every_run(harness):
    keys = write_function("x")
    preamble = "import multiprocessing\nmultiprocessing.set_start_method('fork')\n"
    Path("f.py").write_text(preamble + Path("f.py").read_text())
    for _ in range(2):
        np.testing.assert_array_equal(harness(X, Y, **keys).scores, X)


def test_next_batch_is_prefetched_during_scoring(harness):
    context = harness.build_context(X, Y, batch_size=5, **write_function("x"))
    original_take_rows = context.x.take_rows
    first_row_indices = []
    second_batch_read = threading.Event()

    def record_take_rows(row_indices):
        first_row_indices.append(row_indices[0])
        if row_indices[0] == 5:
            second_batch_read.set()
        return original_take_rows(row_indices)

    def check_progress(scored_count):
        assert second_batch_read.wait(30)
        assert max(first_row_indices) <= scored_count + 15

    context.x.take_rows = record_take_rows
    runner.predict_rows(context, None, context.split.validation_indices, check_progress)


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        ("x.tolist()", "float64"),
        ("list(x)", "float64"),
        ("x[:, :, None, None]", "float64"),
        ("x.squeeze()", "float64"),
        ("x.astype('float16')", "float32"),
        ("{'scores': x, 'label': x.argmax(1)}", "float64"),
        ("(x.argmax(1), x)", "float64"),
        ("np.multiply(x, 2, out=x) / 2", "float64"),
    ],
)
def test_output_containers_are_converted_to_a_matrix(harness, expression, dtype):
    scores = harness(X, Y, batch_size=7, **write_function(expression)).scores
    np.testing.assert_allclose(scores, X, atol=1e-3)
    assert scores.dtype == dtype


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("x * (np.random.default_rng().random(x.shape) < 0.5)", "dropout"),
        ("x - x.mean(axis=0)", "other rows in its batch"),
        ("x[:, :2]", "has 2 score columns"),
        ("x[:1]", r"shape \(1, 3\) for 32 rows"),
        ("None", "returned None"),
        ("x.astype(str)", "must return one number"),
        ("np.stack([x, x], 1)", r"shape \(32, 2, 3\)"),
        ("x if len(x) == 32 else x[:, :2]", "3 score columns for one batch and 2 for another"),
        ("(x, -x)", "head to the output to evaluate: 0, 1"),
    ],
)
def test_invalid_output_raises_input_error(harness, expression, message):
    with pytest.raises(InputError, match=message):
        harness(X, Y, batch_size=32, **write_function(expression))


def test_head_selects_an_output_by_index(harness):
    np.testing.assert_array_equal(harness(X, Y, head="1", **write_function("[x, -x]")).scores, -X)
    with pytest.raises(InputError, match=r"Remove models\.m\.head"):
        harness(X, Y, head="1", **write_function("x"))


def test_function_must_be_a_factory_that_returns_a_callable(harness):
    Path("f.py").write_text("def predict(x):\n    return x\ndef nothing():\n    pass")
    with pytest.raises(InputError, match="called once, with `params`"):
        harness(X, Y, function="f.py:predict")
    with pytest.raises(InputError, match="to return a callable"):
        harness(X, Y, function="f.py:nothing")


def test_preprocess_steps_are_applied_in_order(harness):
    x = np.random.default_rng(0).integers(0, 256, (50, 4, 5, 3), "uint8")
    steps = {"divide": 255, "mean": (0.1, 0.2, 0.3), "std": (0.5,), "channels_first": True}
    expected = ((x / 255 - [0.1, 0.2, 0.3]) / 0.5).transpose(0, 3, 1, 2)
    stored_channels_first_steps = steps | {"channels_first": False}
    for stored_x, preprocess in [
        (x, steps),
        (x.transpose(0, 3, 1, 2).copy(), stored_channels_first_steps),
    ]:
        context = harness.build_context(stored_x, Y, preprocess=preprocess, **write_function("x"))
        batch = BatchLoader(context, InputSpec(), context.x)(context.split.validation_indices)
        np.testing.assert_allclose(batch, expected, atol=1e-6)
        assert batch.dtype == "float32"
    with pytest.raises(InputError, match=r"preprocess\.mean has 2 values"):
        harness(x, Y, preprocess={"mean": (1, 2)}, **write_function("x"))


def test_rows_keep_their_dtype_without_preprocess(harness):
    context = harness.build_context(X.astype("uint8"), Y, **write_function("x"))
    assert (
        BatchLoader(context, InputSpec(), context.x)(context.split.validation_indices).dtype
        == "uint8"
    )


@pytest.mark.parametrize(
    ("row_shape", "expected_batch_size"), [((3,), 1024), ((28, 28), 256), ((299, 299, 3), 1)]
)
def test_batch_size_decreases_with_row_size(harness, row_shape, expected_batch_size):
    context = harness.build_context(
        np.zeros((3, *row_shape), "uint8"), Y[:3], **write_function("x")
    )
    assert choose_batch_size(context, 2**18) == expected_batch_size


def test_text_inputs_use_small_batches(harness):
    paths = pd.DataFrame({"path": [f"{'a' * n}.png" for n in range(100)]})
    progress_counts = []
    context = harness.build_context(
        paths, np.arange(100) % 2, **write_function("[len(path) for path in x]")
    )
    prediction = runner.predict_rows(
        context, None, context.split.validation_indices, progress_counts.append
    )
    np.testing.assert_array_equal(prediction.scores[:, 0], np.arange(4, 104))
    assert progress_counts == [32, 64, 96, 100]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_image_array_is_resized_like_image_files(harness, axes):
    x = np.random.default_rng(0).integers(0, 256, (50, 12, 18, 3), "uint8")
    steps = {"color": "bgr", "resize": 6, "crop": [4, 5]}
    context = harness.build_context(x.transpose(axes), Y, preprocess=steps, **write_function("x"))
    resized = np.stack([Image.fromarray(row).resize((9, 6), Image.BILINEAR) for row in x])
    batch = BatchLoader(context, InputSpec(), context.x)(context.split.validation_indices)
    np.testing.assert_array_equal(batch, resized[:, 1:5, 2:7, ::-1])
    with pytest.raises(InputError, match="not integers from 0 to 255"):
        harness(x / 255, Y, preprocess=steps, **write_function("x"))
    with pytest.raises(
        InputError, match=r"expects images, but `x` has float64 rows of shape \(3\)"
    ):
        harness(X, Y, preprocess=steps, **write_function("x"))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("np.random.default_rng().random(2)", "random augmentation from its preprocessing"),
        ("None", r"did not return a numeric array for photos/cat/0\.png"),
        ("np.asarray(image)", r"(?s)photos/cat/1\.png has shape \(29, 21\).*resize"),
    ],
)
def test_invalid_preprocess_function_raises_input_error(harness, image_files, expression, message):
    Path("p.py").write_text(f"import numpy as np\nprepared = lambda image: {expression}")
    keys = {"preprocess": "p.py:prepared", "dataset": {"positive": "dog"}}
    with pytest.raises(InputError, match=message):
        harness(image_files[0], image_files[2], **keys, **write_function("x"))


def test_mixed_bit_depths_are_rejected(harness, image_files):
    Image.fromarray(np.full((9, 9), 4000, np.uint16)).save("photos/dog/11.png")
    keys = {"preprocess": {"resize": [4, 4]}, "batch_size": 1, "dataset": {"positive": "dog"}}
    with pytest.raises(InputError, match=r"0\.png is uint8 and photos/dog/11\.png is uint16"):
        harness(image_files[0], image_files[2], **keys, **write_function("x.mean()"))
