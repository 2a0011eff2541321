"""Evaluates metric definitions on a sample, giving estimates with variances or replicates."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from rocflow.stats.estimation.areas import ONE_VS_ONE_AUC, RankingCallback, estimate_area_metrics
from rocflow.stats.estimation.bootstrap import compute_replicates
from rocflow.stats.estimation.rows import estimate_row_metrics
from rocflow.stats.estimation.thresholded import estimate_thresholded_metrics
from rocflow.stats.influence import UNDEFINED_ESTIMATE, MetricEstimate
from rocflow.stats.metrics.definitions import (
    AreaMetric,
    CountMetric,
    Metric,
    RateMetric,
    RowMetric,
)
from rocflow.stats.sample import Sample
from rocflow.stats.settings import MetricId, Settings, get_metric_definitions

MetricEstimates = dict[MetricId, MetricEstimate]


def list_metric_ids(sample: Sample, settings: Settings) -> list[MetricId]:
    """Return the `MetricId` of every metric, class average and per-class value to report.

    Each id is the key of one row of the metrics table. The ids depend on the classes of `sample`,
    on whether `sample` is binary, multiclass or multi-label, and on `settings.max_fpr` and
    `settings.metrics`.
    """
    metric_ids = []
    for name, metric in get_metric_definitions(settings).items():
        if isinstance(metric, AreaMetric) and metric.needs_max_fpr and not settings.max_fpr:
            continue
        if (
            isinstance(metric, RowMetric)
            and metric.is_binary_only
            and sample.positive_index is None
        ):
            continue
        if not metric.is_per_class:
            metric_ids.append(MetricId(name))
        elif isinstance(metric, AreaMetric) and sample.positive_index is not None:
            metric_ids.append(MetricId(name, class_=sample.classes[sample.positive_index]))
        else:
            metric_ids += [MetricId(name, average) for average in ("macro", "micro", "weighted")]
            if name == ONE_VS_ONE_AUC.metric and sample.is_multiclass:
                metric_ids.append(ONE_VS_ONE_AUC)
            metric_ids += [MetricId(name, class_=class_name) for class_name in sample.classes]
    return metric_ids


def estimate_metrics(
    sample: Sample,
    settings: Settings,
    metric_ids: Iterable[MetricId] | None = None,
    ranking_callbacks: Sequence[RankingCallback] = (),
    raise_user_errors: bool = True,
) -> MetricEstimates:
    """Compute metrics on `sample`, and return their estimates by metric id.

    If `metric_ids` is None, every id from `list_metric_ids` is computed. Otherwise only those ids
    that are also in `metric_ids` are computed. A metric that cannot be computed has the value NaN.
    A defined metric whose `has_interval` is true also gets bootstrap replicates, if the metric has
    no influence values or if `settings.intervals` is "bootstrap".

    Each of `ranking_callbacks` is called as `callback(class_index, ranking)` for every `Ranking`
    that the point estimates use. `class_index` is None for the micro average. If the function of a
    user-defined metric fails, raise `MetricCallError` if `raise_user_errors` is true, and otherwise
    give that metric the value NaN.
    """
    definitions = get_metric_definitions(settings)
    selected_ids = list_metric_ids(sample, settings)
    if metric_ids is not None:
        requested_ids = set(metric_ids)
        selected_ids = [metric_id for metric_id in selected_ids if metric_id in requested_ids]
    metrics = {metric_id: definitions[metric_id.metric] for metric_id in selected_ids}
    estimates = _estimate_without_bootstrap(
        sample, settings, metrics, ranking_callbacks, raise_user_errors
    )

    def needs_bootstrap(metric_id: MetricId) -> bool:
        estimate = estimates[metric_id]
        if estimate is UNDEFINED_ESTIMATE or not metrics[metric_id].has_interval:
            return False
        return settings.intervals == "bootstrap" or estimate.get_influence is None

    def estimate_resample(resample: Sample, subset: Mapping[MetricId, Metric]) -> MetricEstimates:
        return _estimate_without_bootstrap(resample, settings, subset, (), raise_user_errors=False)

    bootstrap_metrics = {
        metric_id: metric for metric_id, metric in metrics.items() if needs_bootstrap(metric_id)
    }
    replicates = {}
    if bootstrap_metrics:
        replicates = compute_replicates(
            sample, settings, bootstrap_metrics, estimates, estimate_resample
        )
    for metric_id, metric in metrics.items():
        estimates[metric_id] = replace(
            estimates[metric_id],
            bounds=_get_bounds(metric, sample),
            replicates=replicates.get(metric_id),
        )
    return estimates


def _get_bounds(metric: Metric, sample: Sample) -> tuple[float, float]:
    if isinstance(metric, RowMetric) and sample.is_multiclass and metric.multiclass_bounds:
        return metric.multiclass_bounds
    return metric.bounds


def _estimate_without_bootstrap(
    sample: Sample,
    settings: Settings,
    metrics: Mapping[MetricId, Metric],
    ranking_callbacks: Sequence[RankingCallback],
    raise_user_errors: bool,
) -> MetricEstimates:
    """Return the value and analytic variance of each of `metrics` on `sample`, by metric id.

    A metric that cannot be computed maps to `UNDEFINED_ESTIMATE`. `ranking_callbacks` and
    `raise_user_errors` have the same effect as in `estimate_metrics`.
    """
    estimates = dict.fromkeys(metrics, UNDEFINED_ESTIMATE)
    if not sample.units.total_weight:
        return estimates
    area_metrics: dict[MetricId, AreaMetric] = {}
    thresholded_metrics: dict[MetricId, RateMetric | CountMetric] = {}
    row_metrics: dict[MetricId, RowMetric] = {}
    for metric_id, metric in metrics.items():
        if isinstance(metric, AreaMetric):
            area_metrics[metric_id] = metric
        elif isinstance(metric, RateMetric | CountMetric):
            thresholded_metrics[metric_id] = metric
        elif isinstance(metric, RowMetric):
            row_metrics[metric_id] = metric
    if area_metrics:
        max_fpr = 1.0 if settings.max_fpr is None else settings.max_fpr
        estimates |= estimate_area_metrics(sample, area_metrics, max_fpr, ranking_callbacks)
    if thresholded_metrics:
        estimates |= estimate_thresholded_metrics(sample, thresholded_metrics)
    if row_metrics:
        estimates |= estimate_row_metrics(sample, row_metrics, raise_user_errors)
    return estimates
