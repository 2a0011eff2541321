"""Finds the rows and groups that a dataset shares with the dataset that `choose_on` names."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rocflow.data.duplicates import compute_case_digests
from rocflow.data.loaded_dataset import LoadedDataset
from rocflow.io.rows import RowSource
from rocflow.records import SINGLE_PART, BoolArray, Finding, IntArray

_MIN_UNIQUE_FRACTION = 0.9  # inputs with fewer unique rows match by chance
_MIN_LABEL_AGREEMENT = 0.95


@dataclass(frozen=True)
class Overlap:
    """The validation rows of a dataset that the `choose_on` dataset also has."""

    findings: tuple[Finding, ...] = ()
    fitted_indices: IntArray | None = None  # the rows that a fit on that dataset was trained on
    fitted_group_indices: IntArray | None = None  # the rows whose group it was trained on


def find_overlaps(
    data: LoadedDataset,
    choice_data: LoadedDataset,
    choice_name: str,
    file_digests: Mapping[Path, str],
) -> tuple[Overlap, Overlap]:
    """Return two `Overlap` records for the validation rows of `data` that occur in `choice_data`.

    `choice_data` is the dataset that `evaluation.choose_on` names, and `choice_name` is that name.
    The first record compares only with the validation rows of `choice_data`, and applies to models
    that rocflow does not fit. The second record also compares with the training rows of
    `choice_data`, and applies to estimators that were fitted on those rows. `file_digests` has the
    SHA-256 of each input file of both datasets.
    """
    row_indices = data.resolve_indices(data.get_evaluated_indices())
    choice_indices = choice_data.resolve_indices(choice_data.get_evaluated_indices())
    choice_mask = _match_rows(data, row_indices, choice_data, choice_indices, file_digests)

    train_indices: IntArray | None = choice_indices  # with folds, the final fit uses every row
    if choice_data.folds == (SINGLE_PART,):
        train_indices = choice_data.get_split(SINGLE_PART).train_indices
    used_indices = choice_indices
    fitted_groups: set[str] = set()
    if train_indices is None:
        fitted_mask = np.zeros(len(row_indices), bool)
    elif choice_data.separate_training:
        fitted_mask = _match_inputs(
            data.x, row_indices, choice_data.train_x, train_indices, file_digests
        )
    else:
        fitted_mask = _match_rows(data, row_indices, choice_data, train_indices, file_digests)
        used_indices = np.union1d(choice_indices, train_indices)
        fitted_groups = _get_group_names(choice_data, train_indices)

    groups = _get_group_names(data, row_indices)
    choice_findings = _report_overlap(
        choice_mask,
        groups,
        _get_group_names(choice_data, choice_indices),
        f'the rows of dataset "{choice_name}" on which `choose_on` selected members and thresholds',
    )
    fitted_findings = _report_overlap(
        choice_mask | fitted_mask,
        groups,
        _get_group_names(choice_data, used_indices),
        f'the rows of dataset "{choice_name}" used to fit the model or select its thresholds',
    )
    fitted_overlap = Overlap(
        fitted_findings,
        fitted_indices=row_indices[fitted_mask],
        fitted_group_indices=_select_rows_in_groups(data, row_indices, fitted_groups),
    )
    return Overlap(choice_findings), fitted_overlap


def _get_group_names(data: LoadedDataset, row_indices: IntArray) -> set[str]:
    """Return the group names of the rows `row_indices`, or an empty set if `data` has no groups."""
    if not data.groups:
        return set()
    return {data.group_names[code] for code in np.unique(data.groups.codes[row_indices])}


def _select_rows_in_groups(
    data: LoadedDataset, row_indices: IntArray, group_names: set[str]
) -> IntArray:
    """Return the entries of `row_indices` whose row in `data` belongs to a group in `group_names`.

    The result is empty if `data` has no groups.
    """
    if data.groups is None:
        return row_indices[:0]
    group_mask = np.array([name in group_names for name in data.group_names])
    return row_indices.compress(group_mask[data.groups.codes[row_indices]])


def _report_overlap(
    shared_mask: BoolArray, groups: set[str], choice_groups: set[str], rows_description: str
) -> tuple[Finding, ...]:
    """Return a tuple of one `choice-leak` finding if two datasets share a row or group, or else ().

    `shared_mask` marks the validation rows of the evaluated dataset that also occur in the
    `choose_on` dataset. `groups` and `choice_groups` are the group names of those two datasets,
    respectively. `rows_description` is the phrase with which the message refers to the rows of the
    `choose_on` dataset.
    """
    shared_counts = []
    if shared_mask.any():
        shared_counts.append(f"{shared_mask.sum():,} of {len(shared_mask):,} rows")
    shared_groups = groups & choice_groups
    if shared_groups:
        shared_counts.append(f"{len(shared_groups):,} of {len(groups):,} groups")
    if not shared_counts:
        return ()
    message = (
        f"{' and '.join(shared_counts)} are also among {rows_description}, so the metrics are"
        " likely optimistic. Make the two datasets disjoint."
    )
    return (Finding("choice-leak", message),)


def _match_rows(
    data: LoadedDataset,
    row_indices: IntArray,
    choice_data: LoadedDataset,
    choice_indices: IntArray,
    file_digests: Mapping[Path, str],
) -> BoolArray:
    """Return a mask over `row_indices` that marks the rows of `data` that occur in `choice_data`.

    Only the rows `choice_indices` of `choice_data` are searched. If the two datasets have the same
    `x` or the same source file, rows are matched by index. Otherwise rows are matched by the
    content of `x`. Rows are then also matched by id, if both datasets have ids and
    `_has_same_labels` holds. `file_digests` has the SHA-256 of each input file.
    """
    has_same_x = False
    if data.x and choice_data.x:
        x_digest = data.x.compute_digest(file_digests)
        has_same_x = x_digest == choice_data.x.compute_digest(file_digests)
    has_same_source = (
        data.row_index.name == choice_data.row_index.name
        and data.row_count == choice_data.row_count
    )
    if has_same_x or has_same_source:
        return np.isin(row_indices, choice_indices)
    input_mask = _match_inputs(data.x, row_indices, choice_data.x, choice_indices, file_digests)
    if data.case_digests is None or choice_data.case_digests is None:
        return input_mask
    id_mask = np.isin(data.case_digests[row_indices], choice_data.case_digests[choice_indices])
    if not _has_same_labels(data, row_indices[id_mask], choice_data, choice_indices):
        return input_mask
    return input_mask | id_mask


def _has_same_labels(
    data: LoadedDataset, row_indices: IntArray, choice_data: LoadedDataset, choice_indices: IntArray
) -> bool:
    """Return whether rows with equal ids in `data` and `choice_data` also have equal labels.

    Each row in `row_indices` of `data` must have an id that occurs among the rows `choice_indices`
    of `choice_data`. Return True if at least the fraction `_MIN_LABEL_AGREEMENT` of the labels
    agree. A lower agreement suggests that the two datasets assign ids independently. Return False
    if `row_indices` is empty or the label arrays have different shapes.
    """
    assert data.case_digests is not None and choice_data.case_digests is not None
    if len(row_indices) == 0:
        return False
    sorted_indices = choice_indices[np.argsort(choice_data.case_digests[choice_indices])]
    sorted_digests = choice_data.case_digests[sorted_indices]
    matched_indices = sorted_indices[
        np.searchsorted(sorted_digests, data.case_digests[row_indices])
    ]
    labels = data.labels.codes[row_indices]
    choice_labels = choice_data.labels.codes[matched_indices]
    if labels.shape != choice_labels.shape:
        return False
    return bool((labels == choice_labels).mean() >= _MIN_LABEL_AGREEMENT)


def are_mostly_unique(case_digests: IntArray) -> bool:
    """Return whether the row hashes in `case_digests` are distinct enough to identify rows.

    The number of distinct hashes must be at least `_MIN_UNIQUE_FRACTION` times the number of rows.
    With fewer distinct hashes, unrelated rows often have equal inputs by chance.
    """
    return len(np.unique(case_digests)) >= _MIN_UNIQUE_FRACTION * len(case_digests)


def _match_inputs(
    x: RowSource | None,
    row_indices: IntArray,
    choice_x: RowSource | None,
    choice_indices: IntArray,
    file_digests: Mapping[Path, str],
) -> BoolArray:
    """Return a mask over `row_indices` marking the rows of `x` whose content occurs in `choice_x`.

    Only the rows `choice_indices` of `choice_x` are searched. The mask is all False if `x` or
    `choice_x` is None. The mask is also all False if `are_mostly_unique` is False for the searched
    rows, because rows would then match by chance. `file_digests` has the SHA-256 of each input
    file.
    """
    if x and choice_x:
        choice_digests = compute_case_digests(choice_x, choice_indices, file_digests)
        if are_mostly_unique(choice_digests):
            return np.isin(compute_case_digests(x, row_indices, file_digests), choice_digests)
    return np.zeros(len(row_indices), bool)
