"""Estimates the metrics that are computed directly from the rows, such as losses."""

from collections.abc import Mapping
from dataclasses import replace

from rocflow.stats.influence import UNDEFINED_ESTIMATE, MetricEstimate, NominalSampleSize
from rocflow.stats.metrics.definitions import RowMetric
from rocflow.stats.metrics.user_defined import MetricCallError
from rocflow.stats.sample import Sample
from rocflow.stats.settings import MetricId


def estimate_row_metrics(
    sample: Sample, metrics: Mapping[MetricId, RowMetric], raise_user_errors: bool
) -> dict[MetricId, MetricEstimate]:
    """Compute `metrics` from the labels and scores of `sample`, and return the estimates by id.

    A metric is omitted if it is undefined, or if it needs probabilities and `sample` has plain
    scores. The variance of a metric is NaN if its `has_interval` is false or its `compute` gives no
    influence values. If the function of a user-defined metric fails, raise `MetricCallError` if
    `raise_user_errors` is true, and otherwise omit that metric.
    """
    units = sample.units
    nominal_size = NominalSampleSize(
        sample.label_count,
        units.total_size.effective_unit_count,
        units.total_size.degrees_of_freedom,
    )
    estimates = {}
    for metric_id, metric in metrics.items():
        if metric.needs_probabilities and not sample.has_probabilities:
            continue
        try:
            result = metric.compute(sample)
        except MetricCallError:
            if raise_user_errors:
                raise
            continue
        if result is None:
            continue
        if not metric.has_interval:
            estimate = replace(UNDEFINED_ESTIMATE, value=result.value)
        elif result.influence is None:
            estimate = replace(UNDEFINED_ESTIMATE, value=result.value, nominal_size=nominal_size)
        else:
            estimate = units.build_estimate(
                result.value,
                units.apply_weights(result.influence),
                nominal_size.scale_trials(metric.trials_per_label),
            )
        estimates[metric_id] = estimate
    return estimates
