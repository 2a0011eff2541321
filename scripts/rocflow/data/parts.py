"""Conversion of a model's raw scores to validated `Part` records that share one score layout."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rocflow.data.column_values import convert_to_floats
from rocflow.data.labels import Labels
from rocflow.data.loaded_dataset import LoadedDataset
from rocflow.data.output_types import (
    ScoreMatrix,
    infer_output_type,
    reshape_to_matrix,
    should_rank_by_difference,
)
from rocflow.data.row_selection import take_rows
from rocflow.data.score_columns import RawScores, ScoreOptions, match_columns
from rocflow.data.thresholds import resolve_thresholds
from rocflow.errors import InputError
from rocflow.formatting import format_list, quote_value
from rocflow.io.array import InputArray, compute_min_max
from rocflow.records import (
    SINGLE_PART,
    Categorical,
    Finding,
    IntArray,
    OutputType,
    Part,
    ScoreLayout,
)

ColumnIndices = tuple[int | None, ...]  # for each class, the index of its score column


def build_parts(
    data: LoadedDataset,
    raw_scores: Sequence[RawScores],
    options: ScoreOptions,
    case_digests: IntArray | None = None,
) -> tuple[list[Part], list[Finding]]:
    """Validate `raw_scores`, and join each with the labels, groups, slices and weights of `data`.

    Returns one `Part` for each entry of `raw_scores`, and the findings on rows that are excluded
    for an unknown label or a missing score. The parts have their output type and thresholds
    resolved. `case_digests`, if given, has a hash for every row of `data` that identifies the row
    across versions. Raises InputError if the scores do not match the labels or the user's settings
    in `options`.
    """
    _check_slice_names(data, raw_scores[0], options)
    matrices = [_build_score_matrix(data, raw, options) for raw in raw_scores]
    labels, part_columns = _match_part_columns(data.labels, raw_scores, matrices, options)
    matrices, value_range = _drop_missing_scores(data, matrices, options)
    column_count = max(matrix.values.shape[1] for matrix in matrices)
    metadata = raw_scores[0].columns
    uses_argmax = column_count > 1 and not labels.options.is_multilabel
    output = infer_output_type(matrices, value_range, metadata, options, uses_argmax)
    matrices, column_indices = _align_columns(matrices, part_columns, output, labels, options)
    positive_index = labels.get_positive_index()
    uses_difference = False
    if uses_argmax and output == "scores":
        uses_difference = should_rank_by_difference(matrices, value_range, metadata, options)
    layout = ScoreLayout(
        classes=labels.classes,
        columns=column_indices,
        positive=positive_index,
        output=output,
        thresholds=None,
        direction=options.keys.direction,
        headline_class=labels.headline_class,
        difference=uses_difference,
    )
    parts = []
    for raw, matrix in zip(raw_scores, matrices, strict=True):
        row_indices = matrix.row_indices
        part_labels = labels.take_rows(row_indices)
        thresholds = resolve_thresholds(labels, output, raw.columns, options, uses_argmax)
        slices = {
            name: Categorical(take_rows(encoded.codes, row_indices), encoded.categories)
            for name, encoded in data.slices.items()
        }
        part = Part(
            labels=part_labels.codes,
            scores=matrix.values,
            layout=replace(layout, thresholds=thresholds),
            groups=None if data.groups is None else take_rows(data.groups.codes, row_indices),
            slices=slices,
            weights=None if data.weights is None else take_rows(data.weights, row_indices),
            known=part_labels.known_mask,
            rows=row_indices,
            cases=None if case_digests is None else take_rows(case_digests, row_indices),
            id=raw.id,
            days=None if data.days is None else take_rows(data.days, row_indices),
        )
        parts.append(part)
    return parts, report_dropped_rows(data, parts)


def _check_slice_names(data: LoadedDataset, raw: RawScores, options: ScoreOptions) -> None:
    """Raise InputError if a slice variable of `data` has a name that the model's parts reserve.

    Each fold and each seed of a model is reported as a slice. The name "fold" is therefore reserved
    if `raw.id` has a fold, and the name "seed" is reserved if `raw.id` has a seed.
    """
    reserved_names = {name.partition("=")[0] for name in raw.id.slice_names}
    conflicting_names = reserved_names & set(data.slices)
    if conflicting_names:
        name = min(conflicting_names)
        raise InputError(
            f'the slice name "{name}" is reserved, because each {name} of {options.subject} is'
            f' reported as a slice.\nRename the slice "{name}" under'
            f" {data.labels.options.format_key('slices')}."
        )


def report_dropped_rows(data: LoadedDataset, parts: Sequence[Part]) -> list[Finding]:
    """Return the findings that count the validation rows without a label or without a score."""
    return [*_report_unknown_labels(data), *_report_missing_scores(data, parts)]


def _report_unknown_labels(data: LoadedDataset) -> list[Finding]:
    """Return an `unknown-labels` finding if any validation row of `data` has no label."""
    sampled_indices = data.filtered_indices
    if data.folds == (SINGLE_PART,):
        sampled_indices = data.split_indices[SINGLE_PART].validation
    sampled_count = data.row_count if sampled_indices is None else len(sampled_indices)
    labelled_indices = data.filter_labelled(sampled_indices)
    if labelled_indices is None or len(labelled_indices) == sampled_count:
        return []
    unknown_count = sampled_count - len(labelled_indices)
    message = (
        f"{unknown_count:,} of {sampled_count:,} validation rows have an unknown label and are"
        " excluded. If easy cases are labelled first, the metrics are optimistic: evaluate a period"
        " whose labels are complete."
    )
    return [Finding("unknown-labels", message, share=unknown_count / sampled_count)]


def _report_missing_scores(data: LoadedDataset, parts: Sequence[Part]) -> list[Finding]:
    """Return a `missing-scores` finding if any of `parts` lacks a validation row of its fold."""
    dropped_mask = np.zeros(data.row_count, bool)
    for part in parts:
        if part.rows is not None:
            fold_indices = data.resolve_indices(data.get_validation_indices(part.id))
            if len(part.rows) < len(fold_indices):
                dropped_mask[fold_indices[~np.isin(fold_indices, part.rows)]] = True
    if not dropped_mask.any():
        return []
    dropped_count = int(dropped_mask.sum())
    row_count = len(data.resolve_indices(data.get_evaluated_indices()))
    message = (
        f"{dropped_count:,} of {row_count:,} validation rows have no score and are excluded. The"
        " metrics cover the remaining rows, and comparisons use the rows that both models scored."
    )
    return [Finding("missing-scores", message, share=dropped_count / row_count)]


def _build_score_matrix(data: LoadedDataset, raw: RawScores, options: ScoreOptions) -> ScoreMatrix:
    """Return the scores of `raw` as a float matrix, with the indices of its fold's validation rows.

    Raises InputError if the scores are not numeric, if their row count differs from the number of
    those validation rows, or if `options` sets `direction: lower` and there are several columns.
    """
    scores = convert_to_floats(InputArray(options.subject, raw.scores))
    values = reshape_to_matrix(scores, options.subject)
    row_indices = data.get_validation_indices(raw.id)
    expected_count = data.row_count if row_indices is None else len(row_indices)
    if len(values) != expected_count:
        raise InputError(
            f"{options.subject} has {len(values):,} rows of scores for {expected_count:,}"
            " validation rows.\nProvide one row of scores for each validation row."
        )
    if options.keys.direction == "lower" and values.shape[1] > 1:
        key = options.format_key("direction")
        raise InputError(
            f"{key} is `lower`, which requires one column of scores, but {options.subject} has"
            f" {values.shape[1]} columns.\nRemove {key}, or provide one column."
        )
    return ScoreMatrix(np.ascontiguousarray(values), row_indices)


def _match_part_columns(
    labels: Labels,
    raw_scores: Sequence[RawScores],
    matrices: Sequence[ScoreMatrix],
    options: ScoreOptions,
) -> tuple[Labels, list[ColumnIndices]]:
    """Assign the score columns of each of a model's parts to the classes of `labels`.

    `raw_scores` and `matrices` have one entry for each part. Returns `labels`, extended by any
    classes that only the model has, and a tuple for each part with the column index of each class
    (None for a class without a column). Raises InputError if a part's columns do not match the
    classes, or if the parts differ in their classes or output type.
    """
    part_labels = []
    part_columns = []
    descriptions = {}
    for raw, matrix in zip(raw_scores, matrices, strict=True):
        extended, columns = match_columns(labels, matrix.values.shape[1], raw.columns, options)
        part_labels.append(extended)
        part_columns.append(columns)
        output = "decision function" if raw.columns.decision_function else raw.columns.output
        signature = (extended.classes, raw.columns.output, raw.columns.decision_function)
        descriptions[signature] = (
            f"the classes {format_list(extended.classes)} (output: {output or 'undeclared'})"
        )
    if len(descriptions) > 1:
        first, second, *_ = descriptions.values()
        raise _make_inconsistent_parts_error(options, f"one has {first}, and another {second}")
    return part_labels[0], part_columns


def _make_inconsistent_parts_error(options: ScoreOptions, cause: str) -> InputError:
    """Return the InputError for a model whose folds or seeds differ as `cause` describes."""
    return InputError(
        f"the folds or seeds of {options.subject} have inconsistent score columns: {cause}.\nSave"
        " the scores of every fold and seed with the same columns and output type, or configure"
        " the files as separate models."
    )


def _drop_missing_scores(
    data: LoadedDataset, matrices: Sequence[ScoreMatrix], options: ScoreOptions
) -> tuple[list[ScoreMatrix], tuple[float, float]]:
    """Return `matrices` without the rows that contain NaN, and the minimum and maximum score.

    Raises InputError if a score is NaN and `options` does not set `missing: drop`, or if every row
    of a matrix contains NaN.
    """
    complete_matrices = []
    low = math.inf
    high = -math.inf
    for matrix in matrices:
        matrix_low, matrix_high = compute_min_max(matrix.values)
        if math.isnan(matrix_low):
            missing_mask = np.asarray(np.isnan(matrix.values).any(axis=1))
            location = matrix.format_first_row(missing_mask)
            cause = f"{options.subject} has a missing score (NaN) in {location}"
            if missing_mask.all():
                raise InputError(
                    f"{cause}.\nNo row remains to evaluate, because every row has a missing score."
                    " Check the model's inputs for missing or infinite values."
                )
            if options.keys.missing is None:
                raise InputError(
                    f"{cause}.\nCheck that row's input, or set {options.format_key('missing')} to"
                    " `drop` to exclude such rows."
                )
            row_indices = data.resolve_indices(matrix.row_indices)
            matrix = ScoreMatrix(matrix.values[~missing_mask], row_indices[~missing_mask])
            matrix_low, matrix_high = compute_min_max(matrix.values)
        complete_matrices.append(matrix)
        low = min(low, matrix_low)
        high = max(high, matrix_high)
    return complete_matrices, (low, high)


def _align_columns(
    matrices: list[ScoreMatrix],
    part_columns: list[ColumnIndices],
    output: OutputType,
    labels: Labels,
    options: ScoreOptions,
) -> tuple[list[ScoreMatrix], ColumnIndices]:
    """Return `matrices` with a common column order, and the column index of each class.

    `part_columns` has, for each matrix, the column index of each class, or None for a class without
    a column. If all matrices already have the same order, and either every class has a column or
    the labels are binary, the matrices are returned unchanged.

    Otherwise the columns are put in class order, and a class without a column raises InputError.
    The exception is an estimator, whose training rows may lack a class. That class gets the score 0
    if `output` is "probabilities", and otherwise -inf.
    """
    is_binary = len(labels.classes) == 2 and not labels.options.is_multilabel
    if len(set(part_columns)) == 1 and (None not in part_columns[0] or is_binary):
        return matrices, part_columns[0]
    if not options.is_fitted_on_labels and any(None in columns for columns in part_columns):
        incomplete_columns = next(columns for columns in part_columns if None in columns)
        name = labels.classes[incomplete_columns.index(None)]
        cause = f"only some have a column for the class {quote_value(name)}"
        raise _make_inconsistent_parts_error(options, cause)
    # A class that was absent from an estimator's training rows gets the lowest possible score.
    min_score = 0 if output == "probabilities" else -np.inf
    aligned_matrices = []
    for matrix, columns in zip(matrices, part_columns, strict=True):
        padded = np.pad(matrix.values, [(0, 0), (0, 1)], constant_values=min_score)
        values = padded.take([-1 if index is None else index for index in columns], axis=1)
        aligned_matrices.append(ScoreMatrix(values, matrix.row_indices))
    return aligned_matrices, tuple(range(len(labels.classes)))
