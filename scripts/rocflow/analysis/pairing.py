"""Matches the cases that two versions share, even if rows were reordered or classes renamed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from rocflow.config.schema import LEAK_SLICE_NAME
from rocflow.records import BoolArray, Categorical, IntArray, Part, ScoreLayout
from rocflow.store.arrays import (
    Array,
    concatenate_arrays,
    find_unique_row_positions,
    get_row_indices,
)
from rocflow.store.version import Version

# Limits on Cohen's kappa between the labels of two versions.
SAME_CASES_KAPPA = 0.9  # at or above this, equal row indices are taken to be the same cases
MIN_KAPPA = 0.5  # below this, the labels of matched cases were scrambled rather than corrected
# Limits on the fraction of the smaller version's rows that are in both versions.
MIN_OVERLAP_FRACTION = 0.5
FULL_OVERLAP_FRACTION = 0.9

# What cases are matched by: a digest of their id, a digest of their inputs, or their row index.
CaseIdentifier = Literal["id", "x", "number"]
_PER_ROW_FIELDS = ("labels", "scores", "groups", "weights", "known", "rows", "cases", "days")


@dataclass(frozen=True)
class Pairing:
    """The parts of two versions, restricted to the cases that they share.

    Both lists use the row indices, classes and slices of the first version.
    """

    first_parts: list[Part]
    second_parts: list[Part]
    shared_case_count: int
    matched_by: CaseIdentifier
    # Whether both have many unmatched rows, which may be the same cases with changed inputs.
    is_partial: bool


class _CaseMatch(NamedTuple):
    """The positions of the cases that have the same key and label in two versions."""

    first_indices: IntArray
    second_indices: IntArray
    class_mapping: IntArray  # for each class of the first version, its index in the second, or -1
    overlap_fraction: float  # of the smaller version's rows that are in both, with any label


def get_rows_key(version: Version) -> tuple[object, ...]:
    """Return a key that is equal for versions with identical rows, labels, cases and classes.

    Such versions can be paired row by row, without matching their cases.
    """
    manifest = version.manifest
    return (
        manifest.validation_key,
        manifest.outputs.get("cases.npy"),
        manifest.layout.classes,
        manifest.layout.positive,
    )


def align_versions(
    first: Version,
    second: Version,
    exclude_leaks: bool = False,
    load_parts: Callable[[Version], list[Part]] = Version.load_parts,
) -> Pairing | None:
    """Match the cases of `first` and `second`, and return both versions' parts on those cases.

    Cases are matched by id, by a hash of their inputs, or by row index. A case is kept only if it
    has the same label in both versions. If `exclude_leaks` is true, a case is also dropped if it
    leaks in either version. `load_parts` is called to read the parts of each version.

    Returns None in these cases:

    - The versions have different numbers of label columns.
    - Less than `MIN_OVERLAP_FRACTION` of the cases of the smaller version are in the other version.
    - The labels of the matched cases agree too little, as `_match_cases` defines.
    - No case is left.
    """
    first_parts = load_parts(first)
    second_parts = load_parts(second)
    first_merged = _merge_unique_rows(first_parts)
    second_merged = _merge_unique_rows(second_parts)
    if first_merged.labels.shape[1:] != second_merged.labels.shape[1:]:
        return None
    identifier = _choose_case_identifier(first, second)
    match = _match_cases(first_merged, second_merged, identifier)
    if identifier == "x":
        row_index_match = _try_match_by_row_index(first_merged, second_merged, match)
        if row_index_match:
            identifier = "number"
            match = row_index_match
    if match is None:
        return None

    first_positions = match.first_indices
    first_row_indices = get_row_indices(first_merged)[match.first_indices]
    second_row_indices = get_row_indices(second_merged)[match.second_indices]
    if exclude_leaks:
        included_mask = ~(
            _make_membership_mask(first_row_indices, _get_leaking_row_indices(first_parts))
            | _make_membership_mask(second_row_indices, _get_leaking_row_indices(second_parts))
        )
        first_positions = first_positions[included_mask]
        first_row_indices = first_row_indices[included_mask]
        second_row_indices = second_row_indices[included_mask]
    if not len(first_positions):
        return None

    # For each row index of the second version, the position of its case in `first_merged`, or -1.
    position_by_second_row = np.full(get_row_indices(second_merged)[-1] + 1, -1)
    position_by_second_row[second_row_indices] = first_positions
    aligned_second_parts = [
        _align_part(
            part, first_merged, position_by_second_row[get_row_indices(part)], match.class_mapping
        )
        for part in second_parts
    ]
    shared_first_parts = [
        take_rows(part, _make_membership_mask(get_row_indices(part), first_row_indices))
        for part in first_parts
    ]
    return Pairing(
        first_parts=_drop_empty_parts(shared_first_parts),
        second_parts=_drop_empty_parts(aligned_second_parts),
        shared_case_count=len(first_positions),
        matched_by=identifier,
        is_partial=identifier == "x" and match.overlap_fraction < FULL_OVERLAP_FRACTION,
    )


def _align_part(part: Part, target: Part, positions: IntArray, class_mapping: IntArray) -> Part:
    """Return a part that has the scores of `part` and the other per-row data of `target`.

    For each row of `part`, `positions` has the position of the same case in `target`, or -1 to drop
    the row. For each class of `target`, `class_mapping` has the index of the same class in `part`,
    and the result uses the class order of `target`. If the two parts have different numbers of
    classes, the result instead keeps the classes and labels of `part`.
    """
    matched_mask = positions >= 0
    aligned_part = replace(
        take_rows(target, positions[matched_mask]), scores=part.scores[matched_mask], id=part.id
    )
    if len(part.layout.classes) == len(target.layout.classes):
        return replace(aligned_part, layout=_map_layout(part.layout, target.layout, class_mapping))
    # The class counts differ, so classes are matched by name and `part` keeps its own.
    return replace(aligned_part, layout=part.layout, labels=part.labels[matched_mask])


def take_rows(part: Part, row_selector: IntArray | BoolArray | slice) -> Part:
    """Return a copy of `part` that has only the rows that `row_selector` selects.

    `row_selector` is an array of positions within `part`, a boolean mask or a Python slice. Each
    selected row keeps its row index in the dataset.
    """
    indexed_part = replace(part, rows=get_row_indices(part))
    arrays = {name: getattr(indexed_part, name) for name in _PER_ROW_FIELDS}
    selected_arrays: dict[str, Any] = {
        name: array[row_selector] for name, array in arrays.items() if array is not None
    }
    slices = {
        name: Categorical(column.codes[row_selector], column.categories)
        for name, column in part.slices.items()
    }
    return replace(part, **selected_arrays, slices=slices)


def _drop_empty_parts(parts: list[Part]) -> list[Part]:
    return [part for part in parts if len(part.labels)]


def _make_membership_mask(row_indices: IntArray, member_indices: IntArray) -> BoolArray:
    return np.isin(row_indices, member_indices, kind="table")


def _get_leaking_row_indices(parts: Sequence[Part]) -> IntArray:
    """Return the dataset row indices of the rows of `parts` that are marked as leaking.

    Such a row is in no category of the `leak` slice column, so its category code is -1.
    """
    leaking_indices = [
        get_row_indices(part)[part.slices[LEAK_SLICE_NAME].codes < 0]
        for part in parts
        if LEAK_SLICE_NAME in part.slices
    ]
    return concatenate_arrays(leaking_indices) if leaking_indices else np.arange(0)


def _merge_unique_rows(parts: Sequence[Part]) -> Part:
    """Return one part that has each dataset row of `parts` once, sorted by row index."""
    arrays: dict[str, Any] = {
        name: concatenate_arrays([getattr(part, name) for part in parts])
        for name in _PER_ROW_FIELDS
        if getattr(parts[0], name) is not None
    }
    slices = {}
    for name, column in parts[0].slices.items():
        codes = concatenate_arrays([part.slices[name].codes for part in parts])
        slices[name] = Categorical(codes, column.categories)
    merged_part = replace(parts[0], **arrays, slices=slices)
    return take_rows(merged_part, find_unique_row_positions(get_row_indices(merged_part)))


def _choose_case_identifier(first: Version, second: Version) -> CaseIdentifier:
    """Return the method by which to match the cases of `first` and `second`.

    The result is "id" if both versions store hashes of an id column, and "x" if both store hashes
    of each row's inputs. Otherwise the result is "number", which means matching by row index.
    """
    case_source = first.manifest.cases_from
    if case_source and case_source == second.manifest.cases_from:
        return case_source
    return "number"


def _try_match_by_row_index(
    first: Part, second: Part, input_match: _CaseMatch | None
) -> _CaseMatch | None:
    """Match `first` and `second` by row index, and return the match if it is the better one.

    `input_match` is the match by hashes of the rows' inputs, or None if that match failed. The
    match by row index is better if `input_match` is None. It is also better if it pairs more cases
    than `input_match`, and at least one row has the same inputs at the same index in both parts.
    Returns None if the match by row index fails or is not better.

    Matching by row index keeps the rows whose inputs were edited in place, which may be exactly the
    rows on which the model now fails.
    """
    input_match_count = 0 if input_match is None else len(input_match.first_indices)
    if input_match_count == min(len(first.labels), len(second.labels)):
        return None
    match = _match_cases(first, second, "number")
    if match is None or input_match is None:
        return match
    assert first.cases is not None and second.cases is not None
    has_unmoved_rows = (
        first.cases[match.first_indices] == second.cases[match.second_indices]
    ).any()
    if has_unmoved_rows and len(match.first_indices) > input_match_count:
        return match
    return None


def _match_cases(first: Part, second: Part, identifier: CaseIdentifier) -> _CaseMatch | None:
    """Return the positions of the cases that have the same label in `first` and `second`.

    Cases are matched by row index if `identifier` is "number", and by the hashes in `Part.cases` if
    it is "id" or "x". Classes may have been renamed, so the mappings from `_iter_class_mappings`
    are tried until Cohen's kappa between the two parts' labels reaches `SAME_CASES_KAPPA`. The
    mapping with the highest kappa is used, and cases whose labels still differ are dropped.

    Returns None if less than `MIN_OVERLAP_FRACTION` of the smaller part's rows are matched. Also
    returns None if kappa is below `MIN_KAPPA`, or below `SAME_CASES_KAPPA` when matching by row
    index. A low kappa indicates shuffled labels, which a test on only the agreeing rows would hide.
    """
    first_keys = get_row_indices(first) if identifier == "number" else first.cases
    second_keys = get_row_indices(second) if identifier == "number" else second.cases
    assert first_keys is not None and second_keys is not None
    best_match = None
    min_kappa = SAME_CASES_KAPPA if identifier == "number" else MIN_KAPPA
    for class_mapping in _iter_class_mappings(first, second, first_keys, second_keys):
        mapped_labels = _map_labels(second, class_mapping)
        first_indices, second_indices = _intersect_keys(
            first_keys, second_keys, first.labels, mapped_labels
        )
        overlap_fraction = len(first_indices) / min(len(first_keys), len(second_keys))
        if overlap_fraction < MIN_OVERLAP_FRACTION:
            return None
        first_labels = first.labels[first_indices]
        second_labels = mapped_labels[second_indices]
        kappa = _compute_kappa(first_labels, second_labels)
        if kappa >= min_kappa:
            equal_mask = (first_labels == second_labels).reshape(len(first_indices), -1).all(axis=1)
            best_match = _CaseMatch(
                first_indices[equal_mask],
                second_indices[equal_mask],
                class_mapping,
                overlap_fraction,
            )
            min_kappa = kappa
        if kappa >= SAME_CASES_KAPPA:
            break
    return best_match


def _map_labels(second: Part, class_mapping: IntArray) -> Array:
    """Return the labels of `second`, converted to the class indices of another version.

    For each class of the other version, `class_mapping` has the index of the same class in
    `second`, or -1 if there is none. A class that only `second` has is converted to
    `len(class_mapping)`, which is not a valid class index. For multi-label data, the label columns
    are reordered instead.
    """
    if second.is_multilabel:
        return second.labels[:, class_mapping]
    inverse_mapping = np.full(len(second.layout.classes), len(class_mapping))
    inverse_mapping[class_mapping[class_mapping >= 0]] = np.flatnonzero(class_mapping >= 0)
    return inverse_mapping[second.labels]


def _iter_class_mappings(
    first: Part, second: Part, first_keys: Array, second_keys: Array
) -> Iterator[IntArray]:
    """Yield candidate mappings from the classes of `first` to the classes of `second`.

    A mapping is an array that has, for each class of `first`, the index of a class of `second`, or
    -1 for no class. If the parts have different numbers of classes, only a mapping by class name is
    yielded. Otherwise up to three mappings are yielded:

    1. By class name, if both parts have the same set of names.
    2. By class index, if the lists of names differ.
    3. The mapping that gives the most shared cases the same label. `first_keys` and `second_keys`
       identify the case in each row, and a case is shared if its key is in both arrays.
    """
    first_classes = first.layout.classes
    second_classes = second.layout.classes
    class_count = len(first_classes)
    has_same_class_count = class_count == len(second_classes)
    if set(first_classes) == set(second_classes) or not has_same_class_count:
        index_by_name = {name: index for index, name in enumerate(second_classes)}
        yield np.array([index_by_name.get(name, -1) for name in first_classes])
    if not has_same_class_count:
        return
    if first_classes != second_classes:
        yield np.arange(class_count)
    from scipy.optimize import linear_sum_assignment

    first_indices, second_indices = _intersect_keys(
        first_keys, second_keys, np.zeros(len(first_keys)), np.zeros(len(second_keys))
    )
    first_labels = first.labels[first_indices]
    second_labels = second.labels[second_indices]
    if first.is_multilabel:
        contingency_table = first_labels.T.astype(np.float32) @ second_labels.astype(np.float32)
    else:
        contingency_table = np.zeros((class_count, class_count), np.float32)
        np.add.at(contingency_table, (first_labels, second_labels), 1)
    yield linear_sum_assignment(contingency_table, maximize=True)[1]


def _intersect_keys(
    first_keys: Array, second_keys: Array, first_labels: Array, second_labels: Array
) -> tuple[IntArray, IntArray]:
    """Return the positions in `first_keys` and in `second_keys` of the keys that both contain.

    `first_labels` and `second_labels` have the label of each row, and are used only for duplicate
    keys. Rows that have the same key are sorted by label in each array, and are then matched in
    that order.
    """
    _, first_indices, second_indices = np.intersect1d(
        _make_keys_unique(first_keys, first_labels),
        _make_keys_unique(second_keys, second_labels),
        assume_unique=True,
        return_indices=True,
    )
    return first_indices, second_indices


def _make_keys_unique(keys: Array, labels: Array) -> Array:
    """Return `keys` as uint64, with an offset added to repeated values to make them distinct.

    `labels` has the label of each row. Rows that have the same key are sorted by label, and get the
    offsets 0, 1, 2 and so on.
    """
    sorted_keys = np.sort(keys)
    if (sorted_keys[1:] != sorted_keys[:-1]).all():
        return keys.astype(np.uint64)
    sort_order = np.lexsort([*labels.reshape(len(keys), -1).T, keys])
    duplicate_ranks = np.empty(len(keys), np.uint64)
    duplicate_ranks[sort_order] = np.arange(len(keys)) - sorted_keys.searchsorted(sorted_keys)
    return keys.astype(np.uint64) + duplicate_ranks


def _compute_kappa(first_labels: Array, second_labels: Array) -> float:
    """Return Cohen's kappa, the agreement between two label arrays beyond chance.

    Raw agreement would mislead: if one class is rare, shuffled labels mostly agree too.
    """
    observed_disagreement = (first_labels != second_labels).mean()
    if not observed_disagreement:
        return 1.0
    if first_labels.ndim == 2:
        first_rates = first_labels.mean(axis=0)
        second_rates = second_labels.mean(axis=0)
        disagreement_by_label = first_rates * (1 - second_rates) + second_rates * (1 - first_rates)
        expected_disagreement = disagreement_by_label.mean()
    else:
        class_count = max(first_labels.max(), second_labels.max()) + 1
        first_rates = np.bincount(first_labels, minlength=class_count) / len(first_labels)
        second_rates = np.bincount(second_labels, minlength=class_count) / len(second_labels)
        expected_disagreement = 1 - np.sum(first_rates * second_rates)
    return float(1 - observed_disagreement / expected_disagreement)


def _map_layout(layout: ScoreLayout, target: ScoreLayout, class_mapping: IntArray) -> ScoreLayout:
    """Return `layout` with the class names, class order and positive class of `target`.

    For each class of `target`, `class_mapping` has the index of the same class in `layout`.
    Per-class decision thresholds are reordered to match. If the positive class changes, a
    probability threshold t becomes 1 - t, and a threshold on plain scores is removed.
    """
    thresholds = layout.thresholds
    has_other_positive = (
        target.positive is not None and class_mapping[target.positive] != layout.positive
    )
    if thresholds and layout.positive is None:
        thresholds = tuple(thresholds[class_index] for class_index in class_mapping)
    elif thresholds and has_other_positive:
        # The threshold was set for the other class. Only a probability can be complemented.
        thresholds = None if layout.output == "scores" else (1 - thresholds[0],)
    return replace(
        layout,
        classes=target.classes,
        columns=tuple(layout.columns[class_index] for class_index in class_mapping),
        positive=target.positive,
        headline_class=target.headline_class,
        thresholds=thresholds,
    )
