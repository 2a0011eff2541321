"""The in-memory representation of a dataset, and its training and validation rows in each fold.

A row index is always the row's position in `x`. Rows that `where` filters out are in no split.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rocflow.config.schema import ArrayConfig
from rocflow.data.alignment import RowIndex
from rocflow.data.column_values import Factorization
from rocflow.data.labels import Labels
from rocflow.hashing import hash_arrays, hash_json
from rocflow.io.row_digests import hash_ids
from rocflow.io.rows import RowSource
from rocflow.records import SINGLE_PART, Categorical, Finding, FloatArray, IntArray, PartId

if TYPE_CHECKING:
    from rocflow.data.dataset_sources import DatasetSources


class SplitIndices(NamedTuple):
    """The validation and training row indices of one fold, including rows with unknown labels."""

    validation: IntArray | None = None  # None: every row, in order
    train: IntArray | None = None  # None: no row


@dataclass(frozen=True, eq=False)
class Folds(Mapping[PartId, SplitIndices]):
    """A mapping from each cross-validation fold to its row indices, computed on demand."""

    repeats: Mapping[int | None, Categorical]  # each row's fold in each repeat; -1: in no fold

    def __getitem__(self, fold: PartId) -> SplitIndices:
        assignment = self.repeats[fold.repeat]
        validation_mask = assignment.codes == assignment.categories.index(str(fold.fold))
        train_mask = ~validation_mask & (assignment.codes >= 0)
        return SplitIndices(np.flatnonzero(validation_mask), np.flatnonzero(train_mask))

    def __iter__(self) -> Iterator[PartId]:
        for repeat, assignment in self.repeats.items():
            yield from (PartId(name, repeat) for name in assignment.categories)

    def __len__(self) -> int:
        return sum(len(assignment.categories) for assignment in self.repeats.values())


@dataclass(frozen=True)
class TrainingSet:
    """The indices, labels and group codes of the training rows. Each is None if unavailable."""

    row_indices: IntArray | None = None
    labels: Labels | None = None
    groups: IntArray | None = None


@dataclass(frozen=True)
class Split:
    """The validation and training rows of one fold, with their labels."""

    id: PartId
    is_seeded: bool
    sampled_indices: IntArray  # the validation rows in sampled order, including unknown labels
    validation_indices: IntArray  # those of `sampled_indices` that have a label
    labels: Labels
    train_indices: IntArray | None  # into `train_x` if the dataset has one, otherwise into x
    train_labels: Labels | None
    train_groups: IntArray | None
    findings: tuple[Finding, ...]


@dataclass(frozen=True, eq=False)
class LoadedDataset:
    """A validated dataset: its labels, groups, weights, slices, split and inputs.

    The labels, groups, days, weights and slices have an entry for every row of `x`.
    """

    row_index: RowIndex
    labels: Labels
    filtered_indices: IntArray | None = None  # the rows that pass `where`; None: all
    groups: Factorization | None = None
    days: IntArray | None = None  # as `Part.days`
    weights: FloatArray | None = None
    slices: Mapping[str, Categorical] = field(default_factory=dict)
    split_indices: Mapping[PartId, SplitIndices] = field(
        default_factory=lambda: {SINGLE_PART: SplitIndices()}
    )
    is_seeded: bool = False
    # For a split by time, the first and last time of "training" and of "validation".
    time_ranges: Mapping[str, tuple[str, str]] | None = None
    x: RowSource | None = None
    train_x: RowSource | None = None  # only if the training rows are in separate files
    separate_training: TrainingSet | None = None  # the labels and groups of those rows
    sources: DatasetSources | None = None  # None in a Python call
    inputs_error: str = ""  # why the default x is invalid; raised only for models that need x
    fit_error: str = ""  # why the training rows are ambiguous; raised only for estimators
    notes: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    # By fold, the validation rows whose group has training rows. Folds without any are absent.
    group_leak_indices: Mapping[PartId, IntArray] = field(default_factory=dict)

    @property
    def row_count(self) -> int:
        return self.row_index.row_count

    @property
    def folds(self) -> tuple[PartId, ...]:
        """The `PartId` of each cross-validation fold, or `(SINGLE_PART,)` without folds."""
        return tuple(self.split_indices)

    @property
    def has_training_rows(self) -> bool:
        """Whether the split assigns training rows from this dataset's own rows.

        This is False if the dataset is not split, or if the training rows are in separate files.
        """
        if isinstance(self.split_indices, Folds):
            return True
        return self.split_indices[SINGLE_PART].train is not None

    @cached_property
    def group_names(self) -> tuple[str, ...]:
        """The group names, indexed by the values in `groups.codes`. Empty without groups."""
        return self.groups.names if self.groups else ()

    @cached_property
    def case_digests(self) -> IntArray | None:
        """A hash of each row's id, or None if the config sets no `id` for the labels."""
        ids = self.row_index.ids
        return hash_ids(ids.values) if ids and ids.is_declared else None

    def is_table_column(self, array: ArrayConfig) -> bool:
        """Return whether `array` names columns of the dataset's table rather than a file."""
        return self.sources is not None and self.sources.is_table_column(array)

    def get_fold_id(self, part_id: PartId) -> PartId:
        """Return the key in `split_indices` of the fold that `part_id` belongs to."""
        if isinstance(self.split_indices, Folds):
            return part_id._replace(seed=None)
        return SINGLE_PART

    def filter_labelled(self, row_indices: IntArray | None) -> IntArray | None:
        """Return the indices in `row_indices` whose rows have a known label.

        None stands for all rows, both as the argument and as the result.
        """
        labelled_mask = self.labels.labelled_mask
        if labelled_mask is None:
            return row_indices
        if row_indices is None:
            return np.flatnonzero(labelled_mask)
        return row_indices[labelled_mask[row_indices]]

    def get_validation_indices(self, part_id: PartId) -> IntArray | None:
        """Return the indices of the labelled validation rows in the fold of `part_id`.

        A result of None stands for all rows of the dataset, in their original order.
        """
        return self.filter_labelled(self.split_indices[self.get_fold_id(part_id)].validation)

    def get_evaluated_indices(self) -> IntArray | None:
        """Return the indices of the labelled rows that are validation rows in any fold.

        A result of None stands for all rows of the dataset, in their original order.
        """
        if isinstance(self.split_indices, Folds):
            return self.filter_labelled(self.filtered_indices)
        return self.get_validation_indices(SINGLE_PART)

    def resolve_indices(self, row_indices: IntArray | None) -> IntArray:
        """Return `row_indices`, or the indices of all rows if it is None."""
        return np.arange(self.row_count) if row_indices is None else row_indices

    def get_split(self, part_id: PartId = SINGLE_PART) -> Split:
        """Return the validation and training rows of the fold of `part_id`."""
        fold = self.get_fold_id(part_id)
        sampled_indices, train_indices = self.split_indices[fold]
        training_set = self.separate_training or self._build_training_set(train_indices)
        return self._build_split(fold, sampled_indices, training_set)

    def get_full_split(self) -> Split:
        """Return a split in which every labelled row is both a training and a validation row."""
        training_set = self._build_training_set(self.resolve_indices(self.filtered_indices))
        return self._build_split(SINGLE_PART, self.filtered_indices, training_set)

    def _build_training_set(self, train_indices: IntArray | None) -> TrainingSet:
        """Return the indices, labels and group codes of the labelled rows among `train_indices`.

        All three are None if `train_indices` is None or has no labelled row.
        """
        row_indices = None if train_indices is None else self.filter_labelled(train_indices)
        if row_indices is None or not len(row_indices):
            return TrainingSet()
        group_codes = self.groups.codes[row_indices] if self.groups else None
        return TrainingSet(row_indices, self.labels.take_rows(row_indices), group_codes)

    def _build_split(
        self, fold: PartId, sampled_indices: IntArray | None, training_set: TrainingSet
    ) -> Split:
        validation_indices = self.filter_labelled(sampled_indices)
        return Split(
            id=fold,
            is_seeded=self.is_seeded,
            sampled_indices=self.resolve_indices(sampled_indices),
            validation_indices=self.resolve_indices(validation_indices),
            labels=self.labels.take_rows(validation_indices),
            train_indices=training_set.row_indices,
            train_labels=training_set.labels,
            train_groups=training_set.groups,
            findings=self.findings,
        )

    @cached_property
    def digests(self) -> dict[str, str]:
        """A mapping from names such as "y", "split" and "weights" to a hash of that data.

        The labels, the split, and any groups, days, weights, ids, slices and separate training
        labels and groups are hashed. The model inputs are not hashed. The hashes do not depend on
        the file format or on integer dtypes.
        """
        digests = {"y": _compute_labels_digest(self.labels), "split": self._compute_split_digest()}
        if self.groups:
            codes_digest = _compute_integer_digest(self.groups.codes)
            digests["groups"] = hash_json([codes_digest, self.groups.names])
        if self.days is not None:
            digests["days"] = _compute_integer_digest(self.days)
        if self.weights is not None:
            digests["weights"] = hash_arrays(self.weights)
        if self.case_digests is not None:
            digests["id"] = hash_arrays(self.case_digests)
        for name, encoded in self.slices.items():
            codes_digest = _compute_integer_digest(encoded.codes)
            digests[f"slices.{name}"] = hash_json([codes_digest, encoded.categories])
        training_set = self.separate_training
        if training_set and training_set.labels:
            labels_digest = _compute_labels_digest(training_set.labels)
            indices_digest = _compute_integer_digest(training_set.row_indices)
            digests["split.train.y"] = hash_json([labels_digest, indices_digest])
        if training_set and training_set.groups is not None:
            digests["split.train.groups"] = _compute_integer_digest(training_set.groups)
        return digests

    def _compute_split_digest(self) -> str:
        if isinstance(self.split_indices, Folds):
            repeats = [
                [_compute_integer_digest(assignment.codes), assignment.categories]
                for assignment in self.split_indices.repeats.values()
            ]
            return hash_json(repeats)
        return hash_json(list(map(_compute_integer_digest, self.split_indices[SINGLE_PART])))


def _compute_integer_digest(values: IntArray | None) -> str:
    """Return a digest of `values` that does not depend on their integer dtype, or "" for None."""
    return "" if values is None else hash_arrays(values.astype(np.int64, copy=False))


def _compute_labels_digest(labels: Labels) -> str:
    codes = labels.codes if labels.codes.ndim == 2 else labels.codes.astype(np.int16)
    known_digest = "" if labels.known_mask is None else hash_arrays(labels.known_mask)
    return hash_json([hash_arrays(codes), known_digest, labels.classes, labels.stored_names])
