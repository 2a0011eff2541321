"""Detection of table columns that reveal the label, such as a field recorded after the outcome.

A high AUC of one column is no evidence of a leak: many valid measurements have one. A leak shows in
a column that is filled, differs from its default, or has one value, almost only in one class.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rocflow.data.labels import Labels
from rocflow.formatting import quote_value
from rocflow.io.tables.rows import InputColumn, TableRows
from rocflow.records import BoolArray, Finding, IntArray

MIN_CLASS_COVERAGE = 0.2  # of a class's rows, for which the indicator must hold
MIN_RATE_RATIO = 50  # of that rate to the rate in the other rows
MIN_MODE_SHARE = 0.3  # of all rows, for the most frequent value to count as the column's default
SIGNIFICANCE_LEVEL = 0.01  # shared among 4 tests for each column and class
# A single value must cover more, because one measurement can be typical of a class.
MIN_VALUE_COVERAGE = 0.9
MAX_VALUE_COUNT = 20  # of a column whose values are tested individually
_MODE_SAMPLE_SIZE = 2000


@dataclass(frozen=True)
class _ClassCounts:
    """For each class, how many rows inside and outside that class satisfy a condition."""

    inside: IntArray
    outside: IntArray


def find_label_leaks(x: TableRows, labels: Labels, row_indices: IntArray) -> list[Finding]:
    """Return a `label-leak` finding for each column of `x` that reveals a class of `labels`.

    A column reveals a class if a condition on the column holds in many rows of that class and in
    almost no other rows. The tested conditions are: the value is present, is missing, differs from
    the column's most frequent value, or equals one particular value. Only the rows `row_indices`
    are examined.
    """
    labels = labels.take_rows(row_indices)
    totals = _count_by_class(labels, np.ones(len(row_indices), bool))
    significance_level = SIGNIFICANCE_LEVEL / (4 * len(x.columns) * len(labels.classes))
    findings = []
    for column in x.columns:
        for description, indicator, min_coverage in _make_indicators(column, row_indices):
            counts = _count_by_class(labels, indicator)
            class_index = _find_revealed_class(counts, totals, min_coverage, significance_level)
            if class_index is None:
                continue
            message = (
                f"The input column {quote_value(column.name)} {description} in"
                f" {counts.inside[class_index]:,} of the {totals.inside[class_index]:,} rows of"
                f" class {quote_value(labels.classes[class_index])}, and in"
                f" {counts.outside[class_index]:,} of the {totals.outside[class_index]:,} others."
                " If it is recorded after the outcome, the metrics are optimistic: remove it from"
                " the inputs and retrain."
            )
            findings.append(Finding("label-leak", message, column=column.name))
            break
    return findings


def _make_indicators(
    column: InputColumn, row_indices: IntArray
) -> Iterator[tuple[str, BoolArray, float]]:
    """Yield conditions on `column` that may reveal a class, such as "is empty".

    Each item is a description, a mask of the `row_indices` that satisfy the condition, and the
    minimum fraction of a class's rows that must satisfy it to count as a leak.
    """
    values = column.values[row_indices]
    if column.categories is None:
        missing_mask = values != values
    else:
        missing_mask = (column.categories != column.categories)[values]
    if missing_mask.any():
        yield "is filled", ~missing_mask, MIN_CLASS_COVERAGE
        yield "is empty", missing_mask, MIN_CLASS_COVERAGE
    sample = values[~missing_mask]
    if len(sample) > _MODE_SAMPLE_SIZE:
        sample = np.random.default_rng(0).choice(sample, _MODE_SAMPLE_SIZE)
    if len(sample):
        distinct_values, value_counts = np.unique(sample, return_counts=True)
        mode_mask = values == distinct_values[value_counts.argmax()]
        if mode_mask.mean() >= MIN_MODE_SHARE:
            yield "differs from its most frequent value", ~mode_mask, MIN_CLASS_COVERAGE
        if len(distinct_values) <= MAX_VALUE_COUNT:
            for value in distinct_values:
                yield "has one value", values == value, MIN_VALUE_COVERAGE


def _count_by_class(labels: Labels, indicator: BoolArray) -> _ClassCounts:
    """Count the rows where `indicator` is true, among each class's rows and among all other rows.

    For multi-label data, a row whose label for a class is unknown is in neither count of that
    class.
    """
    codes = labels.codes[indicator]
    if codes.ndim == 1:
        inside = np.bincount(codes, minlength=len(labels.classes))
    else:
        inside = codes.sum(axis=0)
    if codes.ndim == 2 and labels.known_mask is not None:
        return _ClassCounts(inside, labels.known_mask[indicator].sum(axis=0) - inside)
    return _ClassCounts(inside, len(codes) - inside)


def _find_revealed_class(
    counts: _ClassCounts, totals: _ClassCounts, min_coverage: float, significance_level: float
) -> int | None:
    """Return the index of the first class in which a condition holds almost exclusively, or None.

    `counts` has the numbers of rows that satisfy the condition, and `totals` has the numbers of all
    rows. The fraction of the class's rows that satisfy the condition must be at least
    `min_coverage`, and at least `MIN_RATE_RATIO` times the fraction in the other rows. The
    one-sided p-value of Fisher's exact test must be below `significance_level`.
    """
    rate_inside = counts.inside / np.maximum(totals.inside, 1)
    rate_outside = counts.outside / np.maximum(totals.outside, 1)
    candidate_mask = rate_inside >= np.maximum(min_coverage, MIN_RATE_RATIO * rate_outside)
    for index in np.flatnonzero(candidate_mask):
        from scipy.stats import fisher_exact  # a slow import, which most runs never need

        satisfied = np.array([counts.inside[index], counts.outside[index]])
        unsatisfied = np.array([totals.inside[index], totals.outside[index]]) - satisfied
        if (
            fisher_exact([satisfied, unsatisfied], alternative="greater").pvalue
            < significance_level
        ):
            return int(index)
    return None
