"""Detection of validation rows that duplicate training rows, even if flipped or rotated.

One pass gives every row a fingerprint that is invariant under flips and 90-degree rotations. Only
rows whose fingerprint occurs in both the training and the validation rows of a split are read
again, and compared by a digest of all their values. Each fold is then checked on those digests.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeIs

import numpy as np
from numpy.typing import NDArray

from rocflow.config.schema import UNSEEN_SLICE
from rocflow.data.loaded_dataset import Split
from rocflow.data.narrow_duplicates import MAX_COLUMN_COUNT, LabelledRows, are_matches_copies
from rocflow.data.row_hashing import (
    ORIENTATION_COUNT,
    MatrixHasher,
    RowHasher,
    create_hashers,
    iter_index_batches,
)
from rocflow.errors import InputError
from rocflow.hashing import hash_file
from rocflow.io import row_digests
from rocflow.io.images import ImageRows
from rocflow.io.names import match_names
from rocflow.io.row_digests import CellEncoder, DigestArray, get_input_columns
from rocflow.io.rows import RowSource
from rocflow.io.tables.rows import TableRows
from rocflow.parallel import map_parallel
from rocflow.records import BoolArray, Finding, IntArray

IndexSplits = Sequence[tuple[IntArray, IntArray]]  # validation indices and training indices
LabelKeys = tuple[NDArray[Any], NDArray[Any]]  # for those rows; equal where their labels are equal

MAX_COPY_COUNT = 16  # a non-image row that recurs more often is a common value, not a leak
SAFETY_MARGIN_BITS = 10
MAX_EXAMPLE_COUNT = 3


@dataclass(frozen=True)
class DuplicateResult:
    """The result of the duplicate search in one split."""

    duplicate_mask: BoolArray  # for each validation row, whether it duplicates a training row
    findings: tuple[Finding, ...]


def _merge_indices(row_count: int, index_arrays: Sequence[IntArray]) -> IntArray:
    """Return the sorted union of `index_arrays`, whose values are below `row_count`."""
    mask = np.zeros(row_count, bool)
    for row_indices in index_arrays:
        mask[row_indices] = True
    return np.flatnonzero(mask)


class _RowHashes:
    """The hashes of the rows of one input, in arrays with one entry per row.

    A fingerprint is a cheap hash, and a digest covers all of a row's values. A candidate is a row
    whose fingerprint occurs among both the training and the validation rows.
    """

    def __init__(self, hasher: RowHasher, row_count: int) -> None:
        self.hasher = hasher
        self.fingerprints = np.zeros(row_count, np.uint64)
        self.candidate_mask = np.zeros(row_count, bool)
        # The following are computed only for candidates.
        self.exact_digests = np.zeros(row_count, np.uint64)
        self.canonical_digests = np.zeros(row_count, np.uint64)  # the minimum over orientations
        self.information_bits = np.zeros(row_count)

    def compute_fingerprints(self, row_indices: IntArray) -> None:
        """Hash each row in `row_indices` with `hasher.compute_fingerprints`, and store the hashes.

        The hashes are written to those rows of `fingerprints`.
        """
        self.fingerprints[row_indices] = self.hasher.compute_fingerprints(row_indices)

    def compute_candidate_digests(self) -> None:
        """Hash all values of each row that `candidate_mask` marks as a possible duplicate.

        For those rows, sets `exact_digests` (the hash of the row as stored), `canonical_digests`
        (the minimum hash over an image's flips and rotations) and `information_bits` (the estimated
        information content).
        """
        row_indices = np.flatnonzero(self.candidate_mask)
        if not len(row_indices):
            return
        digests, information_bits = self.hasher.compute_digests(row_indices)
        self.exact_digests[row_indices] = digests[:, 0]
        self.canonical_digests[row_indices] = digests.min(axis=1)
        self.information_bits[row_indices] = information_bits


def _compute_min_bits(
    validation_indices: IntArray, train_indices: IntArray, is_image: bool
) -> float:
    """Return the information content, in bits, from which a chance match of a row is unlikely.

    The result is log2 of the number of pairs of a validation row and a training row, plus
    `SAFETY_MARGIN_BITS`. If `is_image` is true, each pair counts `ORIENTATION_COUNT` times, because
    images are also compared flipped and rotated.
    """
    pair_count = len(validation_indices) * len(train_indices)
    if is_image:
        pair_count *= ORIENTATION_COUNT
    return math.log2(max(1, pair_count)) + SAFETY_MARGIN_BITS


def _match_rows(
    validation: _RowHashes,
    train: _RowHashes,
    validation_indices: IntArray,
    train_indices: IntArray,
    min_bits: float,
) -> IntArray:
    """Return, for each of `validation_indices`, the position in `train_indices` of an equal row.

    Images also count as equal if one is a flipped or rotated copy of the other. The result is -1
    for a validation row that:

    - equals no training row,
    - has an estimated information content below `min_bits` bits, or
    - is not an image and equals more than `MAX_COPY_COUNT` training rows.

    If the rows in the last case are at least as many as the matched rows, equal rows are normal in
    this data, and the result is -1 for every row.
    """
    matches = np.full(len(validation_indices), -1)
    informative_mask = validation.information_bits[validation_indices] >= min_bits
    positions = np.flatnonzero(validation.candidate_mask[validation_indices] & informative_mask)
    train_positions = np.flatnonzero(train.candidate_mask[train_indices])
    if not len(positions) or not len(train_positions):
        return matches
    train_digests, first_occurrences, copy_counts = np.unique(
        train.canonical_digests[train_indices[train_positions]],
        return_index=True,
        return_counts=True,
    )
    digests = validation.canonical_digests[validation_indices[positions]]
    digest_indices = np.minimum(np.searchsorted(train_digests, digests), len(train_digests) - 1)
    matched_mask = train_digests[digest_indices] == digests
    max_copy_count = math.inf if validation.hasher.is_image else MAX_COPY_COUNT
    common_mask = matched_mask & (copy_counts[digest_indices] > max_copy_count)
    matched_mask &= ~common_mask
    if matched_mask.sum() > common_mask.sum():
        occurrences = first_occurrences[digest_indices[matched_mask]]
        matches[positions[matched_mask]] = train_positions[occurrences]
    return matches


def _is_narrow(hasher: RowHasher) -> TypeIs[MatrixHasher]:
    """Return whether `hasher` hashes non-image rows that have 2 to `MAX_COLUMN_COUNT` columns."""
    if not isinstance(hasher, MatrixHasher) or hasher.is_image:
        return False
    return 1 < math.prod(hasher.row_shape) <= MAX_COLUMN_COUNT


def _find_originals(
    validation: _RowHashes,
    train: _RowHashes,
    validation_indices: IntArray,
    train_indices: IntArray,
    label_keys: LabelKeys | None,
) -> IntArray:
    """Return, for each of `validation_indices`, the index of a training row that it duplicates.

    The result is -1 for a row without a duplicate, and normally also for a row whose information
    content is too low to rule out a chance match. Low-information matches are kept only if the rows
    have 2 to `MAX_COLUMN_COUNT` columns, `label_keys` (from `make_label_keys`) is not None, and
    `are_matches_copies` returns True. That function makes one decision for all matches together.
    """
    min_bits = _compute_min_bits(validation_indices, train_indices, validation.hasher.is_image)
    matches = _match_rows(validation, train, validation_indices, train_indices, min_bits)
    if label_keys and _is_narrow(validation.hasher) and _is_narrow(train.hasher):
        all_matches = _match_rows(validation, train, validation_indices, train_indices, min_bits=0)
        validation_keys, train_keys = label_keys
        validation_rows = LabelledRows(
            validation.hasher.iter_batches, validation_indices, validation_keys
        )
        train_rows = LabelledRows(train.hasher.iter_batches, train_indices, train_keys)
        has_more_matches = (all_matches >= 0).sum() > (matches >= 0).sum()
        if has_more_matches and are_matches_copies(validation_rows, train_rows, all_matches):
            matches = all_matches
    return np.where(matches >= 0, train_indices[matches], -1)


def _format_examples(
    x: RowSource, train_x: RowSource, duplicate_indices: IntArray, original_indices: IntArray
) -> str:
    """Return text that names examples of duplicate rows, for the `duplicate-rows` finding.

    `duplicate_indices` are rows of `x`, and `original_indices` are the rows of `train_x` that they
    duplicate. For image files, the text lists up to `MAX_EXAMPLE_COUNT` pairs such as "a.png (of
    b.png)". For other inputs, the text is "row N", with the lowest of `duplicate_indices` as N.
    """
    if not (isinstance(x, ImageRows) and isinstance(train_x, ImageRows)):
        return f"row {duplicate_indices.min()}"
    positions = np.argsort(duplicate_indices)[:MAX_EXAMPLE_COUNT]
    duplicate_names = x.get_file_names(duplicate_indices[positions])
    original_names = train_x.get_file_names(original_indices[positions])
    pairs = zip(duplicate_names, original_names, strict=True)
    return ", ".join(f"{duplicate} (of {original})" for duplicate, original in pairs)


def _make_finding(duplicate_mask: BoolArray, reoriented_count: int, examples: str) -> Finding:
    """Return the `duplicate-rows` finding for the validation rows that `duplicate_mask` marks.

    `reoriented_count` is the number of those rows that are flipped or rotated copies. `examples` is
    the text from `_format_examples`.
    """
    duplicate_count = int(duplicate_mask.sum())
    row_count = len(duplicate_mask)
    orientation_note = ""
    if reoriented_count:
        orientation_note = f" ({reoriented_count:,} of them flipped or rotated)"
    slice_note = ""
    if duplicate_count < row_count:
        slice_note = f" The slice {UNSEEN_SLICE} has the metrics without them."
    return Finding(
        "duplicate-rows",
        f"{duplicate_count:,} of {row_count:,} validation rows are copies of training"
        f" rows{orientation_note}, such as {examples}, so the metrics are likely"
        f" optimistic.{slice_note} Split before augmenting or oversampling, and retrain.",
    )


def _mark_candidates(validation: _RowHashes, train: _RowHashes, splits: IndexSplits) -> None:
    """Mark possible duplicates in `validation.candidate_mask` and `train.candidate_mask`.

    A row is marked if, in any of `splits`, its fingerprint (a cheap hash) occurs among both the
    validation rows and the training rows.
    """
    if validation is train:
        fingerprints = np.sort(validation.fingerprints)
    else:
        fingerprints = np.sort(np.concatenate([validation.fingerprints, train.fingerprints]))
    repeated = np.unique(fingerprints[1:][fingerprints[1:] == fingerprints[:-1]])
    validation_repeat_mask = np.isin(validation.fingerprints, repeated)
    train_repeat_mask = np.isin(train.fingerprints, repeated)
    for validation_indices, train_indices in splits:
        validation_repeats = validation_indices[validation_repeat_mask[validation_indices]]
        train_repeats = train_indices[train_repeat_mask[train_indices]]
        validation_values = validation.fingerprints[validation_repeats]
        train_values = train.fingerprints[train_repeats]
        validation_candidates = validation_repeats[np.isin(validation_values, train_values)]
        train_candidates = train_repeats[np.isin(train_values, validation_values)]
        validation.candidate_mask[validation_candidates] = True
        train.candidate_mask[train_candidates] = True


def find_duplicates(
    x: RowSource,
    train_x: RowSource,
    splits: IndexSplits,
    label_keys: Sequence[LabelKeys | None] = (),
) -> list[DuplicateResult]:
    """Find the validation rows of `x` that duplicate a training row of `train_x`, which may be `x`.

    Each item of `splits` is a pair of validation indices into `x` and training indices into
    `train_x`. Returns one `DuplicateResult` for each pair. Flipped and rotated images count as
    duplicates, whereas rows that could be equal by chance do not.

    `label_keys` has the result of `make_label_keys` for each pair. If `label_keys` is empty,
    duplicates among rows with few columns usually cannot be distinguished from chance matches.
    Raises InputError if the row shapes differ, or if only one of `x` and `train_x` is image files.
    """
    is_same_type = isinstance(x, ImageRows) == isinstance(train_x, ImageRows)
    if not is_same_type or x.shape[1:] != train_x.shape[1:]:
        train_description, description = (
            "image files" if isinstance(source, ImageRows) else f"rows of shape {source.shape[1:]}"
            for source in (train_x, x)
        )
        raise InputError(
            f"{train_x.name} and {x.name} differ in input type or row shape ({train_description}"
            f" and {description}), so they cannot be checked for duplicate rows.\nProvide training"
            " and validation inputs of the same type (image files or arrays) and row shape."
        )
    validation_sets, train_sets = zip(*splits, strict=True)
    all_train_indices = _merge_indices(len(train_x), train_sets)
    inputs = [x] if train_x is x else [x, train_x]
    hashers = create_hashers(inputs, all_train_indices)
    hasher = hashers[0]
    min_bits = min(_compute_min_bits(*split, hasher.is_image) for split in splits)
    is_searchable = hasher.max_bits >= min_bits or (any(label_keys) and _is_narrow(hasher))
    if not len(all_train_indices) or not is_searchable:
        return [DuplicateResult(np.zeros(len(indices), bool), ()) for indices in validation_sets]

    all_hashes = list(map(_RowHashes, hashers, map(len, inputs), strict=True))
    validation = all_hashes[0]
    train = all_hashes[-1]
    if validation is train:
        used_indices = _merge_indices(len(x), [*validation_sets, all_train_indices])
        validation.compute_fingerprints(used_indices)
    else:
        validation.compute_fingerprints(_merge_indices(len(x), validation_sets))
        train.compute_fingerprints(all_train_indices)
    _mark_candidates(validation, train, splits)
    for hashes in all_hashes:
        hashes.compute_candidate_digests()

    results = []
    for (validation_indices, train_indices), keys in zip_longest(splits, label_keys):
        originals = _find_originals(validation, train, validation_indices, train_indices, keys)
        duplicate_mask = originals >= 0
        findings = []
        if duplicate_mask.any():
            duplicate_indices = validation_indices[duplicate_mask]
            exact_mask = np.isin(
                validation.exact_digests[duplicate_indices], train.exact_digests[train_indices]
            )
            reoriented_count = int(np.count_nonzero(~exact_mask))
            examples = _format_examples(x, train_x, duplicate_indices, originals[duplicate_mask])
            findings.append(_make_finding(duplicate_mask, reoriented_count, examples))
        results.append(DuplicateResult(duplicate_mask, tuple(findings)))
    return results


def make_label_keys(split: Split) -> LabelKeys | None:
    """Encode the labels of `split` as one integer per row, with equal integers for equal labels.

    Returns the array for the validation rows and the array for the training rows. Returns None if
    `split` has no training labels, or if the training and validation labels have different numbers
    of columns.
    """
    validation = split.labels
    train = split.train_labels
    if train is None or train.codes.shape[1:] != validation.codes.shape[1:]:
        return None
    if validation.codes.ndim == 2:
        validation_keys = row_digests.hash_numeric_rows(validation.codes)
        return validation_keys, row_digests.hash_numeric_rows(train.codes)
    matched_indices = validation.find_classes(train.classes)
    class_indices = [-1 if index is None else index for index in matched_indices]
    return validation.codes, np.array(class_indices, np.int16)[train.codes]


def compute_case_digests(
    x: RowSource, row_indices: IntArray, file_digests: Mapping[Path, str] | None = None
) -> DigestArray:
    """Return a hash of each row of `x` in `row_indices`, to identify the row across versions.

    The hash covers the row's values, or the bytes of the row's image file. `file_digests` maps
    paths to digests that are already computed, so that those files are not read again.
    """
    if isinstance(x, ImageRows):
        cached_digests = file_digests or {}
        paths = [Path(path) for path in x.get_file_paths(row_indices)]
        image_digests = map_parallel(
            lambda path: cached_digests.get(path) or hash_file(path), paths
        )
        return row_digests.hash_strings(image_digests)
    order = np.argsort(row_indices)
    digests = np.empty(len(row_indices), np.uint64)
    encoder = None if x.dtype.kind in "biuf" else CellEncoder(get_input_columns(x))
    row_size_bytes = digests.itemsize * math.prod(x.shape[1:])
    for positions in iter_index_batches(order, row_size_bytes):
        batch_indices = row_indices[positions]
        if encoder:
            digests[positions] = row_digests.hash_word_rows(encoder.encode_rows(batch_indices))
        else:
            digests[positions] = row_digests.hash_numeric_rows(x.take_rows(batch_indices))
    return digests


def compute_column_digests(
    x: RowSource,
    column_names: Sequence[str],
    row_indices: IntArray,
    file_digests: Mapping[Path, str],
) -> DigestArray:
    """Return a digest of each row in `row_indices`, over only the columns `column_names`.

    Falls back to `compute_case_digests`, with `file_digests`, if `column_names` is empty or `x` is
    not a table with all of those columns.
    """
    matched_indices = match_names(column_names, x.header or ())
    column_indices = [index for index in matched_indices if index is not None]
    has_all_columns = bool(column_names) and len(set(column_indices)) == len(column_names)
    if not isinstance(x, TableRows) or not has_all_columns:
        return compute_case_digests(x, row_indices, file_digests)
    encoder = CellEncoder([x.columns[index] for index in column_indices])
    return row_digests.hash_word_rows(encoder.encode_rows(row_indices))
