"""Aggregation of scores: the mean of an ensemble's members, and one row for each group."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.config.schema import ModelConfig
from rocflow.data.loaded_dataset import LoadedDataset
from rocflow.data.parts import build_parts
from rocflow.data.score_columns import ColumnMetadata, RawScores, ScoreOptions
from rocflow.errors import InputError
from rocflow.formatting import format_list, quote_value
from rocflow.io.row_digests import hash_ids
from rocflow.records import Categorical, FloatArray, IntArray, Part, ScoreLayout


def _convert_to_probabilities(part: Part) -> FloatArray:
    """Return the scores of `part` as float64, with logits converted to probabilities.

    Several columns of mutually exclusive classes get a softmax, and other logits get a sigmoid.
    Probabilities and plain scores keep their values.
    """
    scores = part.scores.astype(np.float64)
    if part.layout.output != "logits":
        return scores
    from scipy.special import expit, softmax

    uses_softmax = scores.shape[1] > 1 and not part.is_multilabel
    probabilities: FloatArray = softmax(scores, axis=1) if uses_softmax else expit(scores)
    return probabilities


def _compute_class_probabilities(part: Part) -> FloatArray:
    """Return the probabilities of `part` with one column for each class, in class order.

    A binary class without a score column gets 1 minus the other class's probability.
    """
    probabilities = _convert_to_probabilities(part)
    class_columns = [
        1 - probabilities[:, 0] if column_index is None else probabilities[:, column_index]
        for column_index in part.layout.columns
    ]
    return np.column_stack(class_columns)


def build_ensemble_parts(
    model_name: str,
    model: ModelConfig,
    data: LoadedDataset,
    parts_by_member: Mapping[str, Sequence[Part]],
) -> list[Part]:
    """Average the probabilities of an ensemble's models, and return one part for each fold.

    `model_name` and `model` are the ensemble's config entry. `parts_by_member` maps the name of
    each averaged model to its parts. Each model is first averaged over its seeds, so that all
    models have equal weight. A row that any model has no score for is excluded from the result.

    Raises InputError if a model outputs plain scores, or if the models' classes differ.
    """
    first_name, first_parts = next(iter(parts_by_member.items()))
    classes = first_parts[0].layout.classes
    for member_name, parts in parts_by_member.items():
        layout = parts[0].layout
        if layout.output == "scores":
            raise InputError(
                f'model "{model_name}" averages probabilities, but its member "{member_name}"'
                f' outputs plain scores.\nSet `output: logits` on "{member_name}" if its scores'
                f' are logits, or remove "{member_name}" from models.{model_name}.ensemble.'
            )
        if layout.classes != classes:
            raise InputError(
                f'model "{model_name}" cannot average "{first_name}", with the classes'
                f' {format_list(classes)}, and "{member_name}", with the classes'
                f" {format_list(layout.classes)}.\nList only members that have the same classes"
                f" under models.{model_name}.ensemble."
            )
    case_digests = None
    if first_parts[0].cases is not None:
        case_digests = np.zeros(data.row_count, first_parts[0].cases.dtype)
        for part in first_parts:
            row_indices = data.resolve_indices(part.rows)
            np.put(case_digests, row_indices, np.asarray(part.cases))

    columns = ColumnMetadata(classes, output="probabilities")
    raw_scores = []
    for fold in data.folds:
        row_indices = data.resolve_indices(data.get_validation_indices(fold))
        member_means = []
        for parts in parts_by_member.values():
            seed_probabilities = [
                _expand_to_fold_rows(data, part, row_indices)
                for part in parts
                if data.get_fold_id(part.id) == fold
            ]
            member_means.append(np.mean(seed_probabilities, axis=0))
        raw_scores.append(RawScores(fold, np.mean(member_means, axis=0), columns))
    # A score is missing only where a member was allowed to drop the row.
    options = ScoreOptions.from_model(model_name, replace(model, missing="drop"))
    ensemble_parts, _ = build_parts(data, raw_scores, options, case_digests)
    return ensemble_parts


def _expand_to_fold_rows(data: LoadedDataset, part: Part, row_indices: IntArray) -> FloatArray:
    """Return the class probabilities of `part` for its fold's validation rows, `row_indices`.

    The rows that `part` dropped for lack of a score are filled with NaN.
    """
    probabilities = _compute_class_probabilities(part)
    if len(probabilities) == len(row_indices):
        return probabilities
    expanded = np.full((len(row_indices), len(part.layout.classes)), np.nan)
    expanded[np.isin(row_indices, data.resolve_indices(part.rows))] = probabilities
    return expanded


def aggregate_groups(parts: Sequence[Part], data: LoadedDataset) -> list[Part]:
    """Return `parts` with the rows of each group combined into one row.

    The dataset's `aggregate` setting, "mean" or "max", selects how the scores of a group are
    combined. If `aggregate` is not set, the parts are returned unchanged.
    """
    if data.labels.options.aggregate is None:
        return list(parts)
    return [_aggregate_part(part, data) for part in parts]


def _aggregate_part(part: Part, data: LoadedDataset) -> Part:
    """Return `part` with the rows of each group combined into one row.

    The new row's scores are the group's mean or maximum, as the dataset's `aggregate` setting
    selects. The new row has the group's label, weight and slice values, and the row index of the
    group's first validation row. If `part.cases` (the hashes that identify rows across versions) is
    set, the result has hashes of the group names in that field.
    """
    assert part.groups is not None
    assert data.groups is not None
    order = np.argsort(part.groups, kind="stable")
    group_codes, group_starts = np.unique(part.groups[order], return_index=True)

    def reduce_groups(operation: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
        return operation.reduceat(values[order], group_starts, axis=0, dtype=values.dtype)

    if data.labels.options.aggregate == "mean":
        scores, layout = _compute_group_means(part, data, order, group_starts)
    else:
        scores, layout = _compute_group_maxima(part, order, group_starts)

    # A group is identified by its first validation row, even if this model dropped that row.
    fold_indices = np.sort(data.resolve_indices(data.get_validation_indices(part.id)))
    fold_groups, first_positions = np.unique(data.groups.codes[fold_indices], return_index=True)
    row_indices = fold_indices[first_positions[np.searchsorted(fold_groups, group_codes)]]
    group_names = np.array(data.group_names, object)[group_codes]
    has_groups_across_folds = len(data.folds) > 1 and bool(data.findings)
    # A group is in a slice only if all of its rows are; the code of other rows is -1.
    slices = {
        name: Categorical(reduce_groups(np.minimum, encoded.codes), encoded.categories)
        for name, encoded in part.slices.items()
    }
    return Part(
        labels=reduce_groups(np.maximum, part.labels),  # equal in a group, but 0 where unknown
        scores=scores,
        layout=layout,
        groups=group_codes if has_groups_across_folds else None,
        slices=slices,
        weights=None if part.weights is None else reduce_groups(np.maximum, part.weights),
        known=None if part.known is None else reduce_groups(np.maximum, part.known),
        rows=row_indices,
        cases=None if part.cases is None else hash_ids(group_names),
        id=part.id,
    )


def _compute_group_means(
    part: Part, data: LoadedDataset, order: IntArray, group_starts: IntArray
) -> tuple[FloatArray, ScoreLayout]:
    """Return the mean scores of each group in `part`, and the `ScoreLayout` of those means.

    Logits are converted to probabilities before averaging. `order` has the indices that sort the
    rows of `part` by group, and `group_starts` has each group's first position in `order`. Raises
    InputError, with the group's name from `data`, if a group has both inf and -inf in one column.
    """
    group_sizes = np.diff(group_starts, append=len(order))[:, None]
    with np.errstate(invalid="ignore"):
        sums = np.add.reduceat(_convert_to_probabilities(part)[order], group_starts)
        means = sums / group_sizes
    if np.isnan(means).any():
        assert part.groups is not None
        first_row = order[group_starts[np.isnan(means).any(axis=1).argmax()]]
        group_name = data.group_names[part.groups[first_row]]
        raise InputError(
            f"{data.labels.options.format_key('aggregate')} is `mean`, but the group"
            f" {quote_value(group_name)} has both inf and -inf among its scores, so its mean is"
            " undefined.\nProvide finite scores, or set `aggregate` to `max`."
        )
    if part.layout.output == "logits":
        return means, replace(part.layout, output="probabilities")
    return means, part.layout


def _compute_group_maxima(
    part: Part, order: IntArray, group_starts: IntArray
) -> tuple[FloatArray, ScoreLayout]:
    """Return each group's maximum scores, and the layout of those scores.

    - Binary: all scores of the row that most favours the positive class.
    - Multi-label: each column's maximum, or its minimum if `direction` is lower.
    - Multiclass: each column's maximum, as plain scores. Logits are first converted to
    probabilities.

    `order` sorts the rows by group, and `group_starts` has each group's first position in `order`.
    """
    layout = part.layout
    scores = part.scores[order]
    if layout.positive is not None:
        # Select one entire row per group, so that its columns stay consistent.
        positive_column = layout.columns[layout.positive]
        negative_column = layout.columns[1 - layout.positive]
        if positive_column is None or layout.direction == "lower":
            positive_scores = -scores[:, 0]
        elif negative_column is not None and (layout.output == "logits" or layout.difference):
            positive_scores = scores[:, positive_column] - scores[:, negative_column]
        else:
            positive_scores = scores[:, positive_column]
        group_keys = np.repeat(group_starts, np.diff(group_starts, append=len(order)))
        return scores[np.lexsort((-positive_scores, group_keys))[group_starts]], layout
    if part.is_multilabel:
        operation = np.minimum if layout.direction == "lower" else np.maximum
        return operation.reduceat(scores, group_starts), layout
    # The maxima come from different rows, so they no longer sum to 1.
    maxima = np.maximum.reduceat(_convert_to_probabilities(part)[order], group_starts)
    return maxima, replace(layout, output="scores")
