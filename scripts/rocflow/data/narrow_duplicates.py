"""Detection of duplicates among rows with too few columns for a single match to be conclusive.

Matches that arise by chance come with many more near matches, which have the next value in one
column, and with labels that sometimes differ. Copies come with neither, so the matches are tested
as a set.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.io.row_digests import DigestArray, hash_word_rows
from rocflow.records import IntArray

MAX_COLUMN_COUNT = 32
MIN_MATCH_COUNT = 10
_MIN_Z_SCORE = 3.1  # of the sign test of exact matches against near matches
_MIN_EXPECTED_CONFLICTS = 3  # below this, equal labels are no evidence
_MAX_CONFLICT_RATIO = 0.1  # of observed to expected label conflicts


@dataclass(frozen=True)
class LabelledRows:
    """The training rows or the validation rows of a split, with keys for their labels."""

    read_batches: Callable[[IntArray], Iterable[NDArray[Any]]]  # of ascending rows, as bits
    row_indices: IntArray
    label_keys: NDArray[Any]  # for each of `row_indices`; equal where the labels are equal


def are_matches_copies(validation: LabelledRows, training: LabelledRows, matches: IntArray) -> bool:
    """Return whether the equal validation and training rows are copies rather than coincidences.

    `matches` has, for each validation row, the position in `training.row_indices` of an equal row,
    or -1. One decision is made for all matches together. The result is True if all of these hold:

    - There are at least `MIN_MATCH_COUNT` matches.
    - The two rows of a match have the same label far more often than random pairs do.
    - Exact matches are significantly more frequent than near matches. In a near match, the rows
      differ in only one column, by one position among that column's sorted distinct values.
    """
    matched_mask = matches >= 0
    if matched_mask.sum() < MIN_MATCH_COUNT:
        return False
    if not _are_labels_consistent(
        validation.label_keys[matched_mask], training, matches[matched_mask]
    ):
        return False
    validation_values = _read_values(validation)
    training_values = _read_values(training)
    validation_digests = hash_word_rows(validation_values)
    exact_count = len(np.unique(validation_digests[matched_mask]))
    near_count = max(
        _count_near_matches(validation_values, training_values, column)
        for column in range(validation_values.shape[1])
    )
    return exact_count - near_count > _MIN_Z_SCORE * math.sqrt(exact_count + near_count)


def _are_labels_consistent(
    label_keys: NDArray[Any], training: LabelledRows, matches: IntArray
) -> bool:
    """Return whether matched rows have equal labels far more often than random pairs would.

    `label_keys` has the encoded label of each matched validation row, and `matches` has the
    position in `training` of the equal training row. The number of pairs with different labels must
    be at most `_MAX_CONFLICT_RATIO` times the number expected by chance. Returns False if the
    expected number is below `_MIN_EXPECTED_CONFLICTS`.
    """
    sorted_keys = np.sort(training.label_keys)
    starts = sorted_keys.searchsorted(label_keys)
    equal_counts = sorted_keys.searchsorted(label_keys, "right") - starts
    expected_conflict_count = float((1 - equal_counts / len(sorted_keys)).sum())
    conflict_count = np.count_nonzero(label_keys != training.label_keys[matches])
    if expected_conflict_count < _MIN_EXPECTED_CONFLICTS:
        return False
    return bool(conflict_count <= _MAX_CONFLICT_RATIO * expected_conflict_count)


def _read_values(labelled_rows: LabelledRows) -> DigestArray:
    """Read the rows of `labelled_rows`, and return each value's bit pattern in a uint64 matrix.

    The matrix has the row order of `labelled_rows.row_indices`.
    """
    order = np.argsort(labelled_rows.row_indices)
    values = np.vstack(list(labelled_rows.read_batches(labelled_rows.row_indices[order])))
    return values.reshape(len(order), -1).astype(np.uint64)[np.argsort(order)]


def _count_near_matches(validation: DigestArray, training: DigestArray, column: int) -> int:
    """Count the distinct `validation` rows that equal a `training` row except in `column`.

    In that column, the two values must be adjacent among the column's sorted distinct values.
    """
    validation = validation[np.unique(hash_word_rows(validation), return_index=True)[1]]
    training_digests = hash_word_rows(training)
    values = np.union1d(validation[:, column], training[:, column])
    positions = values.searchsorted(validation[:, column])
    near_match_mask = np.zeros(len(validation), bool)
    for neighbours in (positions - 1, positions + 1):
        in_range_mask = (neighbours >= 0) & (neighbours < len(values))
        shifted = validation[in_range_mask]
        shifted[:, column] = values[neighbours[in_range_mask]]
        near_match_mask[in_range_mask] |= np.isin(hash_word_rows(shifted), training_digests)
    return int(near_match_mask.sum())
