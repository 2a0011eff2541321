"""Inference and validation of the type of a model's scores: probabilities, logits or plain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rocflow.data.score_columns import ColumnMetadata, ScoreOptions
from rocflow.errors import InputError
from rocflow.io.array import iter_row_chunks
from rocflow.records import BoolArray, FloatArray, IntArray, OutputType

ROUNDING_TOLERANCE = 1e-3  # one step of float16 above 1
SUM_TOLERANCE = 0.02  # for probabilities that were rounded, or computed in bfloat16
_MIN_INTEGER_PLACEHOLDER = 9  # the least positive integer that may stand for a missing score
_MIN_LARGE_PLACEHOLDER = 99  # from this magnitude, any value may stand for a missing score

# Limits for recognising the probability of the predicted class.
NEAR_HALF_LIMIT = 0.6
MIN_NEAR_HALF_COUNT = 5
MIN_NEAR_HALF_FRACTION = 0.01
MIN_PEAK_CONFIDENCE = 0.7  # an untrained network may give 0.50 to 0.55 in every row

# Limits for recognising probabilities that are declared as logits.
MAX_COINCIDENTAL_COUNT = 100  # this many true logits may all lie in 0..1 by chance
MIN_VALUE_RANGE = 0.5


@dataclass(frozen=True)
class ScoreMatrix:
    """One part's scores as (rows, columns), with the dataset's row indices for error messages."""

    values: FloatArray
    row_indices: IntArray | None

    def format_first_row(self, invalid_mask: BoolArray) -> str:
        """Describe the lowest dataset row that `invalid_mask` marks, and how many rows it marks.

        `invalid_mask` has an entry for each row or each element of `values`. An example result is
        "row 7 (counting from 0; 3 of 100 rows)".
        """
        positions = np.flatnonzero(invalid_mask.reshape(len(invalid_mask), -1).any(axis=1))
        invalid_indices = positions if self.row_indices is None else self.row_indices[positions]
        return (
            f"row {invalid_indices.min()} (counting from 0; {len(positions):,} of"
            f" {len(invalid_mask):,} rows)"
        )


def reshape_to_matrix(scores: FloatArray, name: str) -> FloatArray:
    """Return `scores` reshaped to (rows, columns).

    Raises InputError, naming `name`, if more than one axis after the first is longer than 1.
    """
    if scores.ndim > 2 and sum(size > 1 for size in scores.shape[1:]) > 1:
        raise InputError(
            f"{name} has scores of shape {scores.shape}; expected (rows,) or (rows, classes).\n"
            "Provide one score per row, or one per class."
        )
    return scores.reshape(len(scores), -1)


def infer_output_type(
    matrices: Sequence[ScoreMatrix],
    value_range: tuple[float, float],
    columns: ColumnMetadata,
    options: ScoreOptions,
    uses_argmax: bool,
) -> OutputType:
    """Return the type of the scores in `matrices`: "probabilities", "logits" or "scores".

    The type is the user's `output` setting in `options`, or else the type that the model reports in
    `columns`, or else is inferred from the values. The setting `direction: lower` implies "scores".
    `value_range` is the minimum and maximum score. `uses_argmax` is true if there are several
    columns of mutually exclusive classes.

    Raises InputError if the values or settings contradict the declared type, or if no type is
    declared and the values are ambiguous or include placeholders such as -999.
    """
    low, high = value_range
    key = options.format_key("output")
    is_in_unit_range = low >= -ROUNDING_TOLERANCE and high <= 1 + ROUNDING_TOLERANCE
    output = options.keys.output
    if options.keys.direction == "lower" and output not in (None, "scores"):
        raise InputError(
            f"{options.format_key('direction')} is `lower`, which applies only to plain scores,"
            f" but {key} is `{output}`.\nRemove {key}, or remove `direction` and provide the"
            f" {output} of the positive class."
        )
    if output == "logits" and columns.output == "probabilities":
        raise InputError(
            f"{key} is `logits`, but {options.subject} outputs probabilities.\nRemove {key}."
        )
    arrays = [matrix.values for matrix in matrices]
    if output == "logits" and is_in_unit_range and columns.output is None:
        _check_not_probabilities(arrays, value_range, options)

    if output is None:
        output = columns.output
    if output is None and columns.decision_function:
        output = "scores"
    if output is None and not is_in_unit_range:
        _reject_placeholders(matrices, options)
    if options.keys.direction == "lower":
        return "scores"
    if output is None and is_in_unit_range:
        # A trained model's single output, for which `last_class` is set, always scores one class.
        if arrays[0].shape[1] == 1 and not columns.last_class:
            _check_not_predicted_class(arrays, value_range, options)
        output = "probabilities"
    elif output is None:
        output = _infer_unbounded_output_type(matrices, value_range, options, uses_argmax)

    if output == "probabilities" and not is_in_unit_range:
        raise InputError(
            f"{key} is `probabilities`, but the values of {options.subject} range from {low:g} to"
            f" {high:g}, outside 0..1.\nSet {key} to `logits` if the values are logits, or to"
            " `scores` to use them only for ranking."
        )
    if output == "logits" and uses_argmax and not math.isfinite(high - low):
        for matrix in matrices:
            undefined_mask = np.isinf(matrix.values.max(axis=1))
            if undefined_mask.any():
                raise InputError(
                    f"{options.subject} has infinite logits in"
                    f" {matrix.format_first_row(undefined_mask)}, so the softmax of that row is"
                    f" undefined.\nProvide finite logits, or set {key} to `scores` to rank the"
                    " rows without a softmax."
                )
    return output


def _is_outside_unit_range(values: FloatArray) -> BoolArray:
    return (values < -ROUNDING_TOLERANCE) | (values > 1 + ROUNDING_TOLERANCE)


def _reject_placeholders(matrices: Sequence[ScoreMatrix], options: ScoreOptions) -> None:
    """Raise InputError if all scores outside 0..1 look like placeholders for missing scores.

    Examples of placeholders are -1, -999 and inf. No error is raised if the scores inside 0..1 have
    too few distinct values to look like probabilities. `matrices` must have a score outside 0..1.
    """
    unit_values: set[float] = set()  # a sample of the distinct values in 0..1
    are_all_large = True
    for matrix in matrices:
        for chunk in iter_row_chunks(matrix.values):
            outliers = chunk[_is_outside_unit_range(chunk)]
            large_mask = abs(outliers) >= _MIN_LARGE_PLACEHOLDER
            integer_mask = outliers == np.rint(outliers)
            integer_mask &= (outliers < 0) | (outliers >= _MIN_INTEGER_PLACEHOLDER)
            if not (large_mask | integer_mask).all():
                return
            are_all_large = are_all_large and bool(large_mask.all())
            if len(unit_values - {0, 1}) < 2:
                unit_values.update(np.unique(chunk[~_is_outside_unit_range(chunk)])[:4].tolist())
    # Among integer scores, -1 may be a vote and 9 a count.
    has_fractions = len(unit_values - {0, 1}) >= 2
    if not has_fractions and not (are_all_large and len(unit_values) > 1):
        return
    matrix = next(matrix for matrix in matrices if _is_outside_unit_range(matrix.values).any())
    outlier_mask = _is_outside_unit_range(matrix.values)
    raise InputError(
        f"{options.subject} has the score {matrix.values[outlier_mask][0]:g} in"
        f" {matrix.format_first_row(outlier_mask)}, which looks like a placeholder for a missing"
        " score: the model's other scores lie between 0 and 1.\nReplace each placeholder with an"
        f" empty cell or NaN, and set {options.format_key('missing')} to `drop`. If the values are"
        f" real scores, set {options.format_key('output')} to `scores`."
    )


def _infer_unbounded_output_type(
    matrices: Sequence[ScoreMatrix],
    value_range: tuple[float, float],
    options: ScoreOptions,
    uses_argmax: bool,
) -> OutputType:
    """Return the output type of scores that have values outside 0..1 and no declared type.

    `value_range` is the minimum and maximum score. `uses_argmax` is true if there are several
    columns of mutually exclusive classes. In that case, log-probabilities give "logits", and other
    values in more than two columns raise InputError, because a softmax would change the ranking of
    the rows. Every other case gives "scores".
    """
    if not uses_argmax:
        return "scores"
    low, high = value_range
    if high <= ROUNDING_TOLERANCE and all(
        np.allclose(np.exp(chunk).sum(axis=1), 1, atol=SUM_TOLERANCE)
        for matrix in matrices
        for chunk in iter_row_chunks(matrix.values)
    ):
        return "logits"  # the softmax of log-probabilities is the probabilities
    column_count = max(matrix.values.shape[1] for matrix in matrices)
    if column_count > 2:
        raise InputError(
            f"{options.subject} has {column_count} columns of scores that range from {low:g} to"
            f" {high:g}, so their output type is ambiguous. Logits and plain scores rank the rows"
            f" differently.\nSet {options.format_key('output')} to `logits` to apply a softmax to"
            " each row, or to `scores` to use each column unchanged."
        )
    return "scores"


def should_rank_by_difference(
    matrices: Sequence[ScoreMatrix],
    value_range: tuple[float, float],
    columns: ColumnMetadata,
    options: ScoreOptions,
) -> bool:
    """Return whether rows are to be ranked by the difference between their two score columns.

    Two columns whose type neither `options` nor `columns` declares may be logits, of which only the
    difference is meaningful. The result is True for such columns, unless the user set a
    `threshold`. `value_range` is the minimum and maximum score.

    For such columns, raises InputError if a row has the same infinite value in both columns, or if
    `threshold` is set and the rows do not all have about the same sum.
    """
    if options.keys.output or columns.output or matrices[0].values.shape[1] != 2:
        return False
    low, high = value_range
    if math.isinf(high - low):
        _reject_equal_infinities(matrices, options)
    if options.keys.threshold is None:
        return True
    # Columns with a constant sum, such as percentages, rank in the same order as their difference.
    row_sums = np.concatenate([matrix.values.sum(axis=1) for matrix in matrices])
    if not np.allclose(row_sums, row_sums[0], rtol=SUM_TOLERANCE / 2):
        raise InputError(
            f"{options.subject} has two score columns that may be logits, so the scale of"
            f" {options.format_key('threshold')} ({options.keys.threshold}) is ambiguous.\nSet"
            f" {options.format_key('output')} to `logits` to compare the threshold with the"
            " softmax probability, or to `scores` to compare the threshold with the positive"
            " class's column."
        )
    return False


def _reject_equal_infinities(matrices: Sequence[ScoreMatrix], options: ScoreOptions) -> None:
    """Raise InputError if both score columns of a row are inf, or both are -inf.

    The difference between the two columns, by which rows are ranked, is undefined for such a row.
    """
    for matrix in matrices:
        first_column, second_column = matrix.values.T
        undefined_mask = np.isinf(first_column) & (first_column == second_column)
        if undefined_mask.any():
            raise InputError(
                f"{options.subject} has the same infinite score in both columns of"
                f" {matrix.format_first_row(undefined_mask)}, so the difference between the"
                " columns, by which rows are ranked, is undefined.\nProvide finite scores, or set"
                f" {options.format_key('output')} to `scores` to rank the rows by the positive"
                " class's column."
            )


def _check_not_predicted_class(
    matrices: Sequence[FloatArray], value_range: tuple[float, float], options: ScoreOptions
) -> None:
    """Raise InputError if a single score column looks like max(p, 1 - p) instead of p.

    Here p is the probability of the positive class. `value_range` is the minimum and maximum score.
    The error is raised if no score is below 0.5, the maximum is at least `MIN_PEAK_CONFIDENCE`, and
    the scores up to `NEAR_HALF_LIMIT` reach both the count `MIN_NEAR_HALF_COUNT` and the fraction
    `MIN_NEAR_HALF_FRACTION` of the rows.
    """
    low, high = value_range
    if low < 0.5 or high < MIN_PEAK_CONFIDENCE:
        return
    row_count = sum(map(len, matrices))
    near_half_count = sum(np.count_nonzero(matrix <= NEAR_HALF_LIMIT) for matrix in matrices)
    if near_half_count < max(MIN_NEAR_HALF_COUNT, MIN_NEAR_HALF_FRACTION * row_count):
        return
    raise InputError(
        f"{options.subject} has no score below 0.5, and {near_half_count:,} of {row_count:,}"
        f" scores between 0.5 and {NEAR_HALF_LIMIT}, so each score may be the probability of the"
        " predicted class instead of the positive class.\nIf so, replace the score with 1 - score"
        " in each row whose predicted class is negative. If the scores are probabilities of the"
        f" positive class, set {options.format_key('output')} to `probabilities`."
    )


def _check_not_probabilities(
    matrices: Sequence[FloatArray],
    value_range: tuple[float, float],
    options: ScoreOptions,
) -> None:
    """Raise InputError if scores in 0..1 that are declared as logits look like probabilities.

    `value_range` is the minimum and maximum score. The error is raised if there are several columns
    and every row sums to 1, or if there are more than `MAX_COINCIDENTAL_COUNT` scores and the
    maximum exceeds the minimum by more than `MIN_VALUE_RANGE`.
    """
    low, high = value_range
    value_count = sum(matrix.size for matrix in matrices)
    if value_count > MAX_COINCIDENTAL_COUNT and high - low > MIN_VALUE_RANGE:
        evidence = f"all {value_count:,} values of {options.subject} lie in 0..1"
    elif all(_has_unit_row_sums(matrix) for matrix in matrices):
        evidence = f"every row of {options.subject} sums to 1"
    else:
        return
    key = options.format_key("output")
    raise InputError(
        f"{key} is `logits`, but {evidence}, which indicates probabilities.\nSet {key} to"
        " `probabilities`, or to `scores` to use the values only for ranking."
    )


def _has_unit_row_sums(matrix: FloatArray) -> bool:
    """Return whether `matrix` has several columns and each row sums to 1 within SUM_TOLERANCE."""
    if matrix.shape[1] == 1:
        return False
    return all(
        np.allclose(chunk.sum(axis=1), 1, atol=SUM_TOLERANCE) for chunk in iter_row_chunks(matrix)
    )
