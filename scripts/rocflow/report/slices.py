"""A model's metrics on each slice, and tests against the other slices of the same variable."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rocflow.records import NO_ESTIMATE, Difference, Estimate, Table
from rocflow.store.version import Version

_ESTIMATE_COLUMNS = ("value", "se", "low", "high")


@dataclass(frozen=True)
class SliceTest:
    """A slice's metric minus that of its complement, which is the other slices of its variable."""

    complement_value: float
    difference: Difference
    p_adjusted: float


@dataclass(frozen=True)
class SliceResult:
    """One model's row counts, metrics and significance test on one slice."""

    name: str  # such as "site=north"
    row_count: int
    positive_count: int | None  # None without a positive class
    estimates: dict[str, Estimate]  # by metric
    test: SliceTest | None  # of the ranking metric
    missing_reason: str  # why an estimate is undefined; "" if none is


def find_headline_row_indices(
    version: Version, metrics_table: Table, metric_name: str
) -> dict[str, int]:
    """Find the rows of `metrics_table` that hold the headline value of the metric `metric_name`.

    `metrics_table` is the metrics table of `version`. The result maps each slice name to a row
    index. The key "" gives the row for all validation rows together.
    """
    headline_id = version.get_headline_id(metric_name)
    row_mask = metrics_table["metric"] == metric_name
    row_mask &= (metrics_table["average"] == headline_id.average) & (
        metrics_table["class"] == headline_id.class_
    )
    return dict(
        zip(metrics_table["slice"][row_mask], np.flatnonzero(row_mask).tolist(), strict=True)
    )


def get_estimate(metrics_table: Table, row_index: int | None) -> Estimate:
    """Return the value and confidence interval in the row `row_index` of `metrics_table`.

    If `row_index` is None, the result is `NO_ESTIMATE`, whose fields are all NaN.
    """
    if row_index is None:
        return NO_ESTIMATE
    return Estimate(*(float(metrics_table[column][row_index]) for column in _ESTIMATE_COLUMNS))


def _read_slice_tests(version: Version, metric_name: str) -> dict[str, SliceTest]:
    """Read the significance tests of the metric `metric_name` in `version`, by slice name.

    Each test compares a slice with the other slices of the same variable. Tests with a NaN adjusted
    p-value are omitted. The result is empty if `version` has no slice_tests table.
    """
    if "slice_tests" not in version.table_names:
        return {}
    table = version.load_table("slice_tests")
    row_mask = (table["metric"] == metric_name) & ~np.isnan(table["p_adjusted"])
    column_names = ("slice", "rest", "difference", "low", "high", "p_value", "p_adjusted")
    columns = (table[name][row_mask].tolist() for name in column_names)
    return {
        name: SliceTest(
            complement_value, Difference(value, math.nan, low, high, p_value), p_adjusted
        )
        for name, complement_value, value, low, high, p_value, p_adjusted in zip(
            *columns, strict=True
        )
    }


def _explain_missing_values(
    row_count: int, positive_count: int | None, missing_metrics: Sequence[str], part_count: int
) -> str:
    """Return a phrase, such as "no positives", that says why `missing_metrics` are NaN on a slice.

    `row_count` and `positive_count` are the slice's numbers of rows and of positive rows.
    `positive_count` is None if there is no positive class. `part_count` is the model's number of
    parts (folds and seeds). Returns "" if `missing_metrics` is empty.
    """
    if not missing_metrics:
        return ""
    if row_count == 0:
        return "no validation rows"
    if positive_count in (0, row_count):
        return "no negatives" if positive_count else "no positives"
    if part_count > 1:
        return "not defined in some fold or seed"
    if missing_metrics == ["precision"]:
        return "no row is called positive"
    return "only one class" if positive_count is None else "not defined on these rows"


def build_slice_results(
    version: Version, metrics_table: Table, metric_names: Sequence[str]
) -> list[SliceResult]:
    """Return a `SliceResult` for each slice of `version`, in the order of the version's manifest.

    `metrics_table` is the metrics table of `version`. Each result has the slice's row counts and
    its estimates of `metric_names`. A metric is omitted if its headline value over all validation
    rows is NaN. Each result also has the slice's significance test of `metric_names[0]`, if that
    test exists.
    """
    manifest = version.manifest
    if not manifest.slices:
        return []
    row_indices = {
        metric: find_headline_row_indices(version, metrics_table, metric)
        for metric in ("roc_auc", *metric_names)
    }
    defined_metrics = [
        metric
        for metric in metric_names
        if not math.isnan(version.get_headline_estimate(metric).value)
    ]
    tests = _read_slice_tests(version, metric_names[0])
    slice_names = [
        f"{variable}={value}" for variable, values in manifest.slices.items() for value in values
    ]
    results = []
    for name in slice_names:
        row_index = row_indices["roc_auc"].get(name)
        row_count = 0 if row_index is None else int(metrics_table["rows"][row_index])
        positive_count = None
        if manifest.layout.positive_name is not None:
            positive_count = 0 if row_index is None else int(metrics_table["positives"][row_index])
        estimates = {
            metric: get_estimate(metrics_table, row_indices[metric].get(name))
            for metric in defined_metrics
        }
        missing_metrics = [metric for metric in estimates if math.isnan(estimates[metric].value)]
        reason = _explain_missing_values(
            row_count, positive_count, missing_metrics, len(manifest.parts)
        )
        results.append(
            SliceResult(name, row_count, positive_count, estimates, tests.get(name), reason)
        )
    return results
