"""The outcome of one simulated sample, and shortcuts that compute only the estimates it needs."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rocflow.records import Difference, Estimate, Part
from rocflow.stats.estimation import estimate_metrics
from rocflow.stats.intervals import SamplingDesign, build_interval_columns, compute_intervals
from rocflow.stats.model_estimates import ModelComparator
from rocflow.stats.operating_points import build_operating_points_table
from rocflow.stats.ranking import OneVsRestRanking
from rocflow.stats.sample import Sample
from rocflow.stats.settings import HEADLINE_METRICS, OperatingPoint, Settings, get_headline_id

NORMAL_QUANTILE = 1.96  # for a two-sided 95% interval
DEFAULT_SETTINGS = Settings()
_TARGET_RATE_SETTINGS = Settings(
    operating_points=(OperatingPoint(specificity=0.9), OperatingPoint(sensitivity=0.9))
)


class Trial(NamedTuple):
    """The outcome of one simulated sample, and its position in the printed tables."""

    table: str  # "interval", "test" or "event"
    row: str
    cell: str  # one design among those that the row summarises
    outcome: tuple[float, float, float]  # the value and its limits, minus the true value


# A function from a random generator and the sample count of each cell to the trials.
type Study = Callable[[np.random.Generator, int], Iterator[Trial]]


def record_interval(row: str, cell: str, estimate: Estimate, true_value: float) -> Trial:
    """Return the trial that checks whether the interval of `estimate` covers `true_value`."""
    errors = (estimate.value - true_value, estimate.low - true_value, estimate.high - true_value)
    return Trial("interval", row, cell, errors)


def record_null_test(row: str, cell: str, difference: Difference) -> Trial:
    """Return the trial for the `difference` between two models that are equally good.

    Its interval excludes 0 exactly when its p-value is below 5%.
    """
    return Trial("test", row, cell, (difference.value, difference.low, difference.high))


def record_event(row: str, cell: str, has_occurred: bool) -> Trial:
    """Return the trial that counts towards the frequency of the event `row`."""
    return Trial("event", row, cell, (has_occurred, 0, 0))


def estimate_headline_metrics(
    part: Part, metrics: Sequence[str] = HEADLINE_METRICS
) -> dict[str, tuple[Estimate, str]]:
    """Return the estimate and the interval method of each of `metrics` on `part`."""
    metric_ids = [get_headline_id(metric, part.layout.positive_name) for metric in metrics]
    estimates = estimate_metrics(Sample.from_part(part), DEFAULT_SETTINGS, metric_ids)
    columns = build_interval_columns(estimates, DEFAULT_SETTINGS, SamplingDesign.from_parts([part]))
    rows = zip(*columns.values(), strict=True)
    return {
        metric_id.metric: (Estimate(*row[:4]), row[4])
        for metric_id, row in zip(estimates, rows, strict=True)
    }


def compute_metric_values(
    part: Part, metrics: Sequence[str] = HEADLINE_METRICS
) -> dict[str, float]:
    """Return the point estimate of each of `metrics` on `part`."""
    estimates = estimate_headline_metrics(part, metrics)
    return {metric: estimate.value for metric, (estimate, _) in estimates.items()}


def estimate_auc(part: Part) -> Estimate:
    """Return the headline ROC AUC of `part`, with its default interval."""
    estimate, _ = estimate_headline_metrics(part, ["roc_auc"])["roc_auc"]
    return estimate


def iter_operating_points(sample: Sample) -> Iterator[tuple[str, str, float, Estimate]]:
    """Yield (rule, metric, threshold, estimate) for each rate of three operating points.

    They are Youden's point, 90% specificity and 90% sensitivity. A point that predicts no positives
    is skipped.
    """
    ranking = OneVsRestRanking.from_sample(sample, 1, sample.ranking_scores[:, 0])
    for settings in DEFAULT_SETTINGS, _TARGET_RATE_SETTINGS:
        table = build_operating_points_table(sample, 1, ranking, settings)
        columns = (table[name] for name in ("rule", "metric", "threshold", "value", "low", "high"))
        for rule, metric, threshold, value, low, high in zip(*columns, strict=True):
            if np.isfinite(threshold):
                yield rule, metric, threshold, Estimate(value, np.nan, low, high)


def compare_models(
    parts_a: Sequence[Part],
    parts_b: Sequence[Part],
    metrics: Sequence[str] = ("roc_auc",),
    settings: Settings = DEFAULT_SETTINGS,
) -> dict[str, tuple[Estimate, Difference]]:
    """Return, for each of `metrics`, the estimate of model A and its difference from model B."""
    parts_by_model = {"a": parts_a, "b": parts_b}
    comparator = ModelComparator(parts_by_model.__getitem__, settings, metrics, None)
    differences = comparator.compare_pair("a", "b")
    aggregates = comparator.get_estimates("a").metrics
    estimates = [aggregates[metric].to_estimate() for metric in metrics]
    intervals = compute_intervals(estimates, settings.confidence)
    return {
        metric: (Estimate(*row), differences[metric])
        for metric, row in zip(metrics, intervals.T, strict=True)
    }
