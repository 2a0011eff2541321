"""Confusion counts: the true and false positives and negatives of each class."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rocflow.records import BoolArray, FloatArray, IntArray, Table
from rocflow.stats.influence import compute_dot
from rocflow.stats.sample import Sample
from rocflow.stats.tables import build_table

# A row's outcome for one class is 2 * actual + predicted, or UNKNOWN if its label is unknown.
TN, FP, FN, TP, UNKNOWN = range(5)
OUTCOME_COUNT = 4  # excluding UNKNOWN


@dataclass(frozen=True)
class OutcomeCounts:
    """The weighted TN, FP, FN and TP of each class. Leading axes index bootstrap resamples."""

    outcomes: FloatArray  # (..., classes, 4): TN, FP, FN and TP
    correct: FloatArray  # (...): the rows whose predicted labels are all correct
    total: FloatArray  # (...): all rows
    is_multilabel: bool

    @classmethod
    def from_sparse_outcomes(
        cls, outcomes: FloatArray, correct: FloatArray, total: FloatArray, is_multilabel: bool
    ) -> OutcomeCounts:
        """Compute each class's true negatives, store them in `outcomes`, and return the counts.

        `outcomes` has shape (..., classes, 4), with the columns TN, FP, FN and TP. On input, the TN
        column holds the weight of the class's unknown labels. That column is overwritten with
        `total` minus the sum of all four columns.

        `total` is the weight of all rows, and `correct` is the weight of the rows whose predicted
        labels are all correct.
        """
        remainder = total[..., None] - outcomes.sum(axis=-1)
        rounding_error = 1e-12 * total[..., None]
        outcomes[..., TN] = np.where(remainder > rounding_error, remainder, 0)
        return cls(outcomes, correct, total, is_multilabel)


@dataclass(frozen=True)
class Confusion:
    """A sparse confusion matrix that also records which cell each row belongs to.

    A *pattern* is a distinct (true label, predicted label) pair, so rows with the same pattern are
    processed once. In multi-label data, each row is a separate pattern.
    """

    sample: Sample
    predicted_labels: IntArray | BoolArray
    pattern_indices: IntArray  # of each row
    pattern_correctness: FloatArray  # 1 if all predicted labels of the pattern are correct, else 0
    label_pairs: IntArray | None  # (2, patterns): true and predicted label; None if multi-label
    # There is an entry for every outcome but the true negatives, which are the vast majority. It
    # has a pattern and a cell of the flattened (classes, 4) table. An unknown label uses TN's cell.
    entry_patterns: IntArray
    entry_cells: IntArray

    @classmethod
    def from_sample(cls, sample: Sample, predicted_labels: IntArray | BoolArray) -> Confusion:
        """Return the confusion matrix of the true labels of `sample` and `predicted_labels`."""
        if sample.is_multilabel:
            return cls._from_multilabel_sample(sample, predicted_labels)
        class_count = len(sample.classes)
        pair_codes = np.multiply(sample.labels, class_count, dtype=np.intp)
        pair_codes += predicted_labels
        if class_count**2 <= len(sample):  # counting is then faster than sorting
            observed_mask = np.bincount(pair_codes) > 0
            pattern_codes = np.flatnonzero(observed_mask)
            pattern_indices = (observed_mask.cumsum() - 1)[pair_codes]
        else:
            pattern_codes, pattern_indices = np.unique(pair_codes, return_inverse=True)
        label_pairs = np.array(np.divmod(pattern_codes, class_count))
        actual, predicted = label_pairs
        correct_mask = actual == predicted
        # A pattern is a TP or FN of its true class and, if wrong, an FP of its predicted class.
        actual_cells = OUTCOME_COUNT * actual + FN + correct_mask
        false_positive_cells = OUTCOME_COUNT * predicted[~correct_mask] + FP
        return cls(
            sample,
            predicted_labels,
            pattern_indices,
            pattern_correctness=correct_mask.astype(float),
            label_pairs=label_pairs,
            entry_patterns=np.concatenate(
                [np.arange(len(pattern_codes)), np.flatnonzero(~correct_mask)]
            ),
            entry_cells=np.concatenate([actual_cells, false_positive_cells]),
        )

    @classmethod
    def _from_multilabel_sample(
        cls, sample: Sample, predicted_labels: IntArray | BoolArray
    ) -> Confusion:
        outcomes = _encode_outcomes(sample.labels, predicted_labels, sample.known_mask)
        entry_rows, entry_classes = np.nonzero(outcomes)
        entry_outcomes = outcomes[entry_rows, entry_classes]
        correctness = np.ones(len(sample))
        correctness[entry_rows[(entry_outcomes == FP) | (entry_outcomes == FN)]] = 0
        return cls(
            sample,
            predicted_labels,
            pattern_indices=np.arange(len(sample)),
            pattern_correctness=correctness,
            label_pairs=None,
            entry_patterns=entry_rows,
            entry_cells=OUTCOME_COUNT * entry_classes + entry_outcomes % UNKNOWN,
        )

    @cached_property
    def pattern_weights(self) -> FloatArray:
        """The total weight of the rows that have each observed (true label, predicted label) pair.

        Each row has weight 1 if the sample has no weights. For multi-label data, rows are not
        combined, so the array has the weight of each row.
        """
        return np.bincount(self.pattern_indices, self.sample.units.weights).astype(float)

    @cached_property
    def counts(self) -> OutcomeCounts:
        """The weighted TN, FP, FN and TP counts of each class, with two overall totals.

        The totals are the weight of the correctly predicted rows, and the weight of all rows.
        """
        weights = self.pattern_weights
        cell_count = OUTCOME_COUNT * len(self.sample.classes)
        cell_weights = np.bincount(self.entry_cells, weights[self.entry_patterns], cell_count)
        outcomes = cell_weights.astype(float).reshape(-1, OUTCOME_COUNT)
        correct = compute_dot(self.pattern_correctness, weights)
        total = correct + compute_dot(1 - self.pattern_correctness, weights)
        return OutcomeCounts.from_sparse_outcomes(
            outcomes, np.array(correct), np.array(total), self.sample.is_multilabel
        )

    def get_row_outcomes(self, class_index: int) -> IntArray:
        """Return each row's one-vs-rest outcome code for the class `class_index`.

        The code is `TN`, `FP`, `FN` or `TP`, or `UNKNOWN` if the row's label for that class is
        unknown.
        """
        sample = self.sample
        if sample.is_multilabel:
            predicted_mask = self.predicted_labels[:, class_index]
        else:
            predicted_mask = self.predicted_labels == class_index
        known_mask = None if sample.known_mask is None else sample.known_mask[:, class_index]
        return _encode_outcomes(sample.get_class_mask(class_index), predicted_mask, known_mask)

    def sum_by_pattern(self, values: FloatArray) -> FloatArray:
        """Return, for each observed (true, predicted) label pair, a sum of one value per class.

        `values` has shape (classes, 4), with the columns TN, FP, FN and TP. For each class, a label
        pair has one of those four one-vs-rest outcomes, and `values[class, outcome]` is added to
        the sum of the pair. For multi-label data, there is one sum for each row instead, and an
        unknown label adds nothing.
        """
        # Start as if every outcome were TN, and correct that for each entry.
        corrections = values - values[:, [TN]]
        corrections[:, TN] = -values[:, TN]
        correction_sums = np.bincount(
            self.entry_patterns, corrections.take(self.entry_cells), len(self.pattern_correctness)
        )
        return np.asarray(correction_sums + values[:, TN].sum())

    def to_table(self) -> Table:
        """Return the `confusion` table, with a row for each nonzero cell of the matrix.

        The columns are `class`, `actual`, `predicted` and `count`. Multi-label data has a 2 x 2
        matrix for each class, with the labels "0" and "1". For other data, `class` is empty.
        """
        class_names = np.array(self.sample.classes, dtype=object)
        if self.label_pairs is None:
            class_indices, outcomes = np.nonzero(self.counts.outcomes)
            indicator_names = np.array(["0", "1"], dtype=object)
            class_column = class_names[class_indices]
            actual = indicator_names[outcomes // 2]
            predicted = indicator_names[outcomes % 2]
            weights = self.counts.outcomes[class_indices, outcomes]
        else:
            nonzero_mask = self.pattern_weights > 0
            class_column = np.array("", dtype=object)
            actual, predicted = class_names[self.label_pairs[:, nonzero_mask]]
            weights = self.pattern_weights[nonzero_mask]
        counts = self.sample.to_counts(weights)
        return build_table(
            {"class": class_column, "actual": actual, "predicted": predicted, "count": counts}
        )


def _encode_outcomes(
    actual: IntArray | BoolArray, predicted: IntArray | BoolArray, known_mask: BoolArray | None
) -> IntArray:
    """Return the outcome code `TN`, `FP`, `FN` or `TP` of each element, as an integer array.

    `actual` and `predicted` have the same shape, and are true or 1 for a positive label. An element
    gets the code `UNKNOWN` if `known_mask` is given and is False for that element.
    """
    outcomes = 2 * actual.astype(np.uint8) + predicted
    if known_mask is not None:
        outcomes = np.where(known_mask, outcomes, np.uint8(UNKNOWN))
    return np.asarray(outcomes)
