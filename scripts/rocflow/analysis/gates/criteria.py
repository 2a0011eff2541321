"""Maps a gate or a ranking to its row of metrics.csv, and compares estimates with limits."""

import math
from collections.abc import Iterable, Mapping
from typing import Literal

from rocflow.analysis.ranking import sort_best_first
from rocflow.config.schema import UNSEEN_SLICE, GateConfig
from rocflow.records import Estimate
from rocflow.stats.metrics import Metric
from rocflow.stats.settings import MetricId
from rocflow.store.log_records import Criterion
from rocflow.store.version import Version

IntervalVerdict = Literal["pass", "fail", "inconclusive"]


def classify_interval(estimate: Estimate, limit: float) -> IntervalVerdict:
    """Return the verdict for the condition that `estimate` is at least `limit`.

    It is "pass" if the lower confidence limit is at or above `limit`, "fail" if the upper
    confidence limit is below `limit`, and otherwise "inconclusive", also if the interval is
    undefined.
    """
    if estimate.low >= limit:
        return "pass"
    if estimate.high < limit:
        return "fail"
    return "inconclusive"


def negate_estimate(estimate: Estimate) -> Estimate:
    """Return `estimate` with the opposite sign, and its confidence limits swapped accordingly."""
    return Estimate(-estimate.value, estimate.se, -estimate.high, -estimate.low)


def build_criterion(gate: GateConfig, metrics: Mapping[str, Metric]) -> Criterion:
    """Return a `Criterion` with the metric, average, class and slice that `gate` tests.

    `metrics` has the metric definitions by name. The criterion's `better` field, which says whether
    "higher" or "lower" values are better, is copied from the definition of the gate's metric. The
    field is None if `metrics` has no such definition.
    """
    better = metrics[gate.metric].better if gate.metric in metrics else None
    return Criterion(gate.metric, better, gate.average, gate.class_, gate.slice)


def has_leak(version: Version) -> bool:
    """Return whether some validation rows of `version`, or their groups, were used in training."""
    return version.manifest.unseen is not None


def get_metric_id(criterion: Criterion, version: Version) -> MetricId:
    """Return the `MetricId` (metric, average, class, slice) that `criterion` means in `version`.

    If `criterion` sets neither an average nor a class, the id is that of the headline value. The id
    is meant for data from which the leaking rows have already been removed. The slice
    `leak=unseen`, which has the non-leaking rows, is therefore replaced by "", which means all
    rows.
    """
    slice_name = criterion.slice or ""
    if slice_name == UNSEEN_SLICE:
        slice_name = ""
    if criterion.average or criterion.class_:
        average = criterion.average or ""
        return MetricId(criterion.metric, average, criterion.class_ or "", slice_name)
    return version.get_headline_id(criterion.metric)._replace(slice=slice_name)


def get_stored_metric_id(criterion: Criterion, version: Version) -> MetricId:
    """Return the id of the row that holds `criterion` in the metrics.csv of `version`.

    If `version` has leaking rows and `criterion` has no slice, the id has the slice `leak=unseen`,
    so that only non-leaking rows count. If `criterion` has any other slice, the stored value
    includes the leaking rows of that slice.
    """
    metric_id = get_metric_id(criterion, version)
    if has_leak(version) and not metric_id.slice:
        return metric_id._replace(slice=UNSEEN_SLICE)
    return metric_id


def get_stored_value(criterion: Criterion, version: Version) -> float:
    """Return the value of `criterion` in the metrics.csv of `version`, or NaN if it has none."""
    estimate = version.get_estimate(get_stored_metric_id(criterion, version))
    return estimate.value if estimate else math.nan


def select_best_member(versions: Iterable[Version], metric: Metric) -> Version | None:
    """Return the version in `versions` that has the best headline value of `metric`.

    If several versions are tied, the first is returned. Returns None if `versions` is empty, or if
    `metric` is undefined for every version.
    """

    def get_value(version: Version) -> float:
        return version.get_headline_estimate(metric.name).value

    ranked_versions = sort_best_first(versions, get_value, metric.better)
    if not ranked_versions or math.isnan(get_value(ranked_versions[0])):
        return None
    return ranked_versions[0]
