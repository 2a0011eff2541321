"""Converts a model's raw output to a matrix of scores."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.models.base import Batch, ModelContext, Scorer
from rocflow.records import FloatArray


def compute_scores(context: ModelContext, scorer: Scorer, batch: Batch) -> FloatArray:
    """Run `scorer` on `batch`, and return the scores as a new (rows, columns) matrix.

    A batch shorter than `scorer.min_batch_size` is padded with repeated rows, whose scores are
    dropped. `select_output` chooses among several outputs. The result is float32 for float32 or
    half-precision output, and otherwise float64. Raises InputError unless the output is numeric,
    with one value or one vector for each row.
    """
    row_count = len(batch)
    if row_count < scorer.min_batch_size:
        batch = batch.take(np.arange(scorer.min_batch_size) % row_count, axis=0)
    padded_count = len(batch)
    output = select_output(context, scorer.score_batch(batch), padded_count)
    scores = to_numpy(output)
    if padded_count == 1 and scores.ndim < 2:
        scores = scores.reshape(1, -1)  # squeeze() removes the row axis from a one-row batch
    is_numeric = scores.dtype.kind in "biuf"
    if not is_numeric or scores.shape[:1] != (padded_count,) or not _is_matrix_shaped(scores):
        description = "None" if output is None else f"{scores.dtype} of shape {scores.shape}"
        raise context.build_error(
            f"returned {description} for {padded_count} rows, but a numeric array of shape"
            f" ({padded_count},) or ({padded_count}, classes) was expected",
            "A classifier must return one number for each row, or one for each row and class.",
        )
    dtype = np.float32 if scores.dtype in (np.float16, np.float32) else np.float64
    return scores.reshape(padded_count, -1)[:row_count].astype(dtype, order="C")


def select_output(context: ModelContext, output: Any, row_count: int) -> Any:
    """Return the scores to evaluate from `output`, a model's return value for `row_count` rows.

    If `output` is a mapping or a sequence of several output arrays, the item that `choose_head`
    selects is returned. Otherwise `output` itself is returned. Raises InputError if no item can be
    selected, or if `context.model.head` names an output although `output` is a single array.
    """
    named_outputs = _get_named_outputs(output, row_count, context.model.head)
    if named_outputs:
        return named_outputs[choose_head(context, named_outputs)]
    if context.model.head:
        raise context.build_error(
            f'has a single unnamed output, but `head` is "{context.model.head}"',
            f"Remove models.{context.name}.head.",
        )
    return output


def _get_named_outputs(output: Any, row_count: int, head: str | None) -> Mapping[Any, Any]:
    """Split `output`, a model's return value for `row_count` rows, into its separate output arrays.

    A mapping or a named tuple is keyed by name. A tuple or a list is keyed by index, provided that
    each item has `row_count` rows. Anything else is a single array and gives {}. A list of exactly
    `row_count` items also gives {}, unless `head`, the config option that selects an output, is
    set.
    """
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "_asdict"):
        return dict(output._asdict())
    # A list with one item per row is taken as the scores themselves, unless `head` is set.
    is_head_list = isinstance(output, list) and (bool(head) or len(output) != row_count)
    if not is_head_list and not isinstance(output, tuple):
        return {}
    if all(np.shape(item)[:1] == (row_count,) for item in output):
        return dict(enumerate(output))
    return {}


def choose_head(context: ModelContext, outputs: Mapping[Any, Any]) -> Any:
    """Return the key of the output to evaluate, among a model's `outputs` by name or index.

    If `context.model.head` is set, the result is the key whose string form equals that option.
    Otherwise, if there is one output, the result is its key. Otherwise the result is the key of the
    float output that has one value or one vector for each row. Raises InputError unless exactly one
    key qualifies.
    """
    head = context.model.head
    if head is not None:
        keys = [key for key in outputs if str(key) == head]
    elif len(outputs) == 1:
        keys = list(outputs)
    else:
        keys = [key for key, output in outputs.items() if _is_score_matrix(output)]
    if len(keys) != 1:
        if head is None:
            cause = "has several outputs, and `head` is not set"
        else:
            cause = f'has no output "{head}", which is the value of `head`'
        output_names = ", ".join(map(str, outputs))
        raise context.build_error(
            cause, f"Set models.{context.name}.head to the output to evaluate: {output_names}."
        )
    return keys[0]


def _is_score_matrix(output: Any) -> bool:
    """Return whether `output` is a float array or tensor with one value or one vector per row."""
    if hasattr(output, "is_floating_point"):  # a PyTorch tensor, which has no values in an export
        return bool(output.is_floating_point()) and _is_matrix_shaped(output)
    array = to_numpy(output)
    return array.dtype.kind == "f" and _is_matrix_shaped(array)


def _is_matrix_shaped(array: NDArray[Any]) -> bool:
    """Return whether `array` has a row axis and at most one other axis whose length is not 1."""
    return array.ndim > 0 and sum(length != 1 for length in array.shape[1:]) <= 1


def to_numpy(output: Any) -> NDArray[Any]:
    """Convert an array-like or a tensor on any device to NumPy. bfloat16 becomes float32."""
    if hasattr(output, "detach"):  # a PyTorch tensor
        output = output.detach().cpu()
        if "bfloat16" in str(output.dtype):
            output = output.float()
    array = np.asarray(output)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
