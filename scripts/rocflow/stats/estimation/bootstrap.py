"""Computes bootstrap replicates of every metric, by resampling rows or groups.

The rows are ranked once, and a resample changes only their multiplicities: how often each row was
drawn. For a given number of rows or groups, resample i is always the same, which pairs the
replicates of two models.
"""

import warnings
from collections.abc import Callable, Mapping

import numpy as np

from rocflow.parallel import make_chunks, map_parallel
from rocflow.records import FloatArray, IntArray
from rocflow.stats.confusion import OUTCOME_COUNT, Confusion, OutcomeCounts
from rocflow.stats.estimation.areas import ONE_VS_ONE_AUC
from rocflow.stats.estimation.thresholded import ClassRates
from rocflow.stats.influence import MetricEstimate, compute_ratio
from rocflow.stats.kernels.bootstrap import accumulate_sums, draw_multiplicities, scan_ranking
from rocflow.stats.kernels.jit import LARGE_SCORE_COUNT
from rocflow.stats.kernels.threshold_bins import BELOW, POSITIVE, TIED
from rocflow.stats.metrics.areas import standardize_partial_auc
from rocflow.stats.metrics.definitions import CountMetric, Metric, RateMetric, RowMetric
from rocflow.stats.ranking import OneVsRestRanking, Ranking, build_micro_ranking
from rocflow.stats.sample import Sample
from rocflow.stats.settings import MetricId, Settings

Replicates = dict[MetricId, FloatArray]  # each metric's value in each resample
Statistic = Callable[[IntArray], Replicates]  # takes multiplicities of shape (rows, resamples)
MetricEstimator = Callable[[Sample, Mapping[MetricId, Metric]], Mapping[MetricId, MetricEstimate]]
_SCANNED_METRICS = ("roc_auc", "partial_auc", "average_precision")  # those of `scan_ranking`
_BATCH_SIZE = 64  # resamples per batch
_SMALL_BATCH_SIZE = 16  # the same above `_MAX_FULL_BATCH_ROW_COUNT` rows
_MAX_FULL_BATCH_ROW_COUNT = 500_000


def compute_replicates(
    sample: Sample,
    settings: Settings,
    metrics: Mapping[MetricId, Metric],
    estimates: Mapping[MetricId, MetricEstimate],
    estimator: MetricEstimator,
) -> Replicates:
    """Return, for each id in `metrics`, an array of the metric's value in each bootstrap resample.

    There are `settings.resamples` resamples. A resample draws groups if `sample` has groups, and
    otherwise draws rows. `estimates` has the estimates of `metrics` on the original `sample`.

    Areas under curves and metrics of predicted labels are recomputed by vectorised code. A
    `RowMetric` whose estimate has influence values is approximated linearly from those values. Any
    other metric, such as a user-defined metric, is computed by calling `estimator(resample,
    metrics)` for each resample.
    """
    area_ids = []
    thresholded_metrics: dict[MetricId, RateMetric | CountMetric] = {}
    linear_metrics: dict[MetricId, RowMetric] = {}
    generic_metrics: dict[MetricId, Metric] = {}
    for metric_id, metric in metrics.items():
        if metric_id.metric in _SCANNED_METRICS:
            area_ids.append(metric_id)
        elif isinstance(metric, RateMetric | CountMetric):
            thresholded_metrics[metric_id] = metric
        elif isinstance(metric, RowMetric) and estimates[metric_id].get_influence:
            linear_metrics[metric_id] = metric
        else:
            generic_metrics[metric_id] = metric

    statistics = []
    if area_ids:
        statistics.append(_build_area_statistic(sample, settings.max_fpr, area_ids))
    if thresholded_metrics and sample.predicted_labels is not None:
        confusion = Confusion.from_sample(sample, sample.predicted_labels)
        statistics.append(_build_thresholded_statistic(confusion, thresholded_metrics))
    if linear_metrics:
        statistics.append(_build_linear_statistic(sample, linear_metrics))
    if generic_metrics:
        statistics.append(_build_generic_statistic(sample, generic_metrics, estimator))
    units = sample.units

    def run_batch(batch: slice) -> Replicates:
        resample_count = batch.stop - batch.start
        multiplicities = draw_multiplicities(units.unit_count, batch.start, resample_count)
        if units.groups is not None:
            multiplicities = multiplicities.take(units.groups, axis=0)
        replicates: Replicates = {}
        for statistic in statistics:
            replicates |= statistic(multiplicities)
        return replicates

    is_large = sample.ranking_scores.size * settings.resamples >= 10 * LARGE_SCORE_COUNT
    # A user's function may not be thread-safe.
    thread_count = None if is_large and not generic_metrics else 1
    batch_size = _BATCH_SIZE if len(sample) <= _MAX_FULL_BATCH_ROW_COUNT else _SMALL_BATCH_SIZE
    batches = make_chunks(settings.resamples, batch_size)
    results = list(map_parallel(run_batch, batches, thread_count))
    return {
        metric_id: np.concatenate([result[metric_id] for result in results])
        for metric_id in results[0]
    }


def _build_generic_statistic(
    sample: Sample, metrics: Mapping[MetricId, Metric], estimator: MetricEstimator
) -> Statistic:
    """Return a function that computes `metrics` in a batch of bootstrap resamples of `sample`.

    The function takes an array of shape (rows, resamples) that counts how often each row was drawn.
    For each resample, the function builds a `Sample` of the drawn rows and passes that `Sample` to
    `estimator`, with warnings suppressed. The function returns, by metric id, an array with one
    value per resample.
    """
    row_indices = np.arange(len(sample))

    def compute_statistic(multiplicities: IntArray) -> Replicates:
        # Warnings about a resample would not apply to the user's data.
        with warnings.catch_warnings(action="ignore"):
            results = [
                estimator(sample.take_rows(row_indices.repeat(row_multiplicities)), metrics)
                for row_multiplicities in multiplicities.T
            ]
        return {
            metric_id: np.array([estimates[metric_id].value for estimates in results])
            for metric_id in metrics
        }

    return compute_statistic


def _build_accumulator(
    row_indices: IntArray, cell_indices: IntArray, values: FloatArray | None, cell_count: int
) -> Callable[[IntArray | FloatArray], FloatArray]:
    """Return a function that computes `cell_count` weighted sums in each bootstrap resample.

    The function takes `multiplicities`, an array of shape (rows, resamples) that counts how often
    each row was drawn, and returns `sums`, of shape (`cell_count`, resamples). For each `i`,
    `values[i] * multiplicities[row_indices[i]]` is added to `sums[cell_indices[i]]`. If `values` is
    None, each value is 1.
    """
    # Fixed dtypes and a writable copy give Numba a single signature to compile.
    entry_rows = row_indices.astype(np.uint32)
    entry_cells = cell_indices.astype(np.uint32)
    entry_values = np.ones(len(row_indices)) if values is None else values.copy()

    def sum_cells(multiplicities: IntArray | FloatArray) -> FloatArray:
        sums = np.zeros((cell_count, multiplicities.shape[1]))
        accumulate_sums(multiplicities, entry_rows, entry_cells, entry_values, sums)
        return sums

    return sum_cells


def _build_linear_statistic(sample: Sample, metrics: Mapping[MetricId, RowMetric]) -> Statistic:
    """Return a function that approximates `metrics` in a batch of bootstrap resamples.

    The function takes an array of shape (rows, resamples) that counts how often each row was drawn,
    and returns, by metric id, an array with one value per resample. Each value is the metric on
    `sample` plus a first-order correction. The correction is the sum of the influence values of the
    drawn rows, divided by the ratio of the resample's total weight to that of `sample`. The
    approximation is exact for a metric that is a mean over the rows.
    """
    units = sample.units
    row_indices = np.arange(len(sample))
    single_cell = np.zeros_like(row_indices)
    weights = np.ones(len(sample)) if units.weights is None else units.weights
    linearisations = {}
    for metric_id, metric in metrics.items():
        result = metric.compute(sample)
        assert result and result.influence is not None
        sum_influence = _build_accumulator(row_indices, single_cell, result.influence * weights, 1)
        linearisations[metric_id] = result.value, sum_influence
    sum_weights = _build_accumulator(row_indices, single_cell, weights / units.total_weight, 1)

    def compute_statistic(multiplicities: IntArray) -> Replicates:
        relative_weights = sum_weights(multiplicities)[0]
        return {
            metric_id: value + compute_ratio(sum_influence(multiplicities)[0], relative_weights)
            for metric_id, (value, sum_influence) in linearisations.items()
        }

    return compute_statistic


def _build_thresholded_statistic(
    confusion: Confusion, metrics: Mapping[MetricId, RateMetric | CountMetric]
) -> Statistic:
    """Return a function that computes `metrics` in a batch of bootstrap resamples.

    The function takes an array of shape (rows, resamples) that counts how often each row was drawn.
    The function recounts each class's TN, FP, FN and TP from the labels in `confusion`, and
    returns, by metric id, an array with one value per resample.
    """
    sample = confusion.sample
    weights = sample.units.weights
    pattern_count = len(confusion.pattern_correctness)
    sum_by_pattern = _build_accumulator(
        np.arange(len(sample)), confusion.pattern_indices, weights, pattern_count
    )
    # Each multi-label row is a separate pattern, so `sum_by_pattern` is skipped for such data, and
    # the next two accumulators apply the weights.
    pattern_weights = weights if sample.is_multilabel else None
    entry_weights = None if pattern_weights is None else pattern_weights[confusion.entry_patterns]
    sum_by_outcome = _build_accumulator(
        confusion.entry_patterns,
        confusion.entry_cells,
        entry_weights,
        OUTCOME_COUNT * len(sample.classes),
    )
    sum_by_correctness = _build_accumulator(
        np.arange(pattern_count), confusion.pattern_correctness.astype(int), pattern_weights, 2
    )
    class_indices = {name: index for index, name in enumerate(sample.classes)}

    def compute_statistic(multiplicities: IntArray) -> Replicates:
        pattern_counts = multiplicities if sample.is_multilabel else sum_by_pattern(multiplicities)
        incorrect, correct = sum_by_correctness(pattern_counts)
        outcomes = sum_by_outcome(pattern_counts).T.reshape(len(correct), -1, OUTCOME_COUNT)
        counts = OutcomeCounts.from_sparse_outcomes(
            outcomes, correct, incorrect + correct, sample.is_multilabel
        )
        rates = {
            metric.name: ClassRates(metric, counts)
            for metric in metrics.values()
            if isinstance(metric, RateMetric)
        }
        replicates = {}
        for metric_id, metric in metrics.items():
            if isinstance(metric, CountMetric):
                values = metric.compute(counts)
            elif metric_id.class_:
                values = rates[metric.name].values[:, class_indices[metric_id.class_]]
            else:
                values = rates[metric.name].compute_average(metric_id.average)
            replicates[metric_id] = values
        return replicates

    return compute_statistic


class _RankingScan:
    """The row indices and weights of one ranking in descending score order, for `scan_ranking`."""

    def __init__(self, ranking: Ranking, scores_per_row: int) -> None:
        edge_count = len(ranking.bins.edges)
        grid_rows, edge_indices = np.divmod(ranking.bin_indices.astype(np.intp), edge_count)
        # Each threshold has three runs: the negatives above it, tied negatives and positives. The
        # negatives below a threshold form the first run of the next lower one.
        run_offsets = np.zeros(3, np.intp)
        run_offsets[TIED] = 1
        run_offsets[POSITIVE] = 2
        run_offsets[BELOW] = 3
        # The excluded bin would have a negative index. Its rows have weight 0, so any run will do.
        run_indices = np.maximum(3 * (edge_count - 2 - edge_indices) + run_offsets[grid_rows], 0)
        order = np.argsort(run_indices, kind="stable")
        self.row_indices = (order // scores_per_row).astype(np.uint32)
        self.weights = np.ones(len(order)) if ranking.weights is None else ranking.weights[order]
        self.run_ends = np.bincount(run_indices, minlength=3 * edge_count).cumsum().reshape(-1, 3)

    def compute_areas(
        self, multiplicities: IntArray | FloatArray, max_fpr: float | None
    ) -> dict[str, FloatArray]:
        """Compute this ranking's areas under curves in a batch of bootstrap resamples.

        `multiplicities` has shape (rows, resamples), and counts how often each row was drawn.
        Return a dict of arrays with one value per resample. The keys are "roc_auc",
        "average_precision", and "positives" for the total weight of the positives. Unless `max_fpr`
        is None, "partial_auc" is the standardised area up to that false positive rate.

        All areas are NaN in a resample without positives. The two ROC areas are also NaN in a
        resample without negatives.
        """

        def run_scan(fp_limits: FloatArray) -> FloatArray:
            return scan_ranking(
                multiplicities, self.row_indices, self.weights, self.run_ends, fp_limits
            )

        no_limits = np.zeros(multiplicities.shape[1])
        positives, negatives, discordant, precision_sums, _ = run_scan(no_limits)
        areas = {
            "positives": positives,
            "roc_auc": 1 - compute_ratio(discordant, positives * negatives),
            "average_precision": compute_ratio(precision_sums, positives),
        }
        if max_fpr:
            partial_discordant = run_scan(max_fpr * negatives)[-1]
            area_above_curve = compute_ratio(partial_discordant, positives * negatives)
            areas["partial_auc"] = standardize_partial_auc(area_above_curve, max_fpr)
        return areas


def _build_area_statistic(
    sample: Sample, max_fpr: float | None, metric_ids: list[MetricId]
) -> Statistic:
    """Return a function that computes `metric_ids` in a batch of bootstrap resamples.

    Each id denotes the AUC, the partial AUC or the average precision, of one class or averaged.
    `max_fpr` is the false positive rate up to which the partial AUC is computed, or None if no
    partial AUC is requested.

    The function takes an array of shape (rows, resamples) that counts how often each row was drawn,
    and returns, by metric id, an array with one value per resample. The scores of `sample` are
    ranked only when the function is built.
    """

    def build_class_scan(class_index: int, scores: FloatArray) -> _RankingScan:
        ranking = OneVsRestRanking.from_sample(sample, class_index, scores)
        return _RankingScan(ranking, scores_per_row=1)

    class_scans = list(sample.map_classes(build_class_scan))
    micro_scan = None
    if any(metric_id.average == "micro" for metric_id in metric_ids):
        micro_scan = _RankingScan(build_micro_ranking(sample), scores_per_row=len(sample.classes))
    scan_indices = {
        sample.classes[class_index]: scan_index
        for scan_index, class_index in enumerate(sample.ranked_class_indices)
    }

    def compute_one_vs_one_auc(multiplicities: IntArray, class_weights: FloatArray) -> FloatArray:
        """Return the one-vs-one AUC of each bootstrap resample.

        That AUC equals the macro AUC after every class is reweighted to the same total weight.
        `multiplicities`, of shape (rows, resamples), counts how often each row was drawn.
        `class_weights`, of shape (classes, resamples), has the total weight of each class.
        """
        inverse_weights = 1 / np.where(class_weights > 0, class_weights, 1)
        balanced_multiplicities = inverse_weights.astype(np.float32)[sample.labels]
        balanced_multiplicities *= multiplicities
        aucs = [
            scan.compute_areas(balanced_multiplicities, None)["roc_auc"] for scan in class_scans
        ]
        return _average_defined_classes(np.array(aucs), 1)

    def compute_statistic(multiplicities: IntArray) -> Replicates:
        results = [scan.compute_areas(multiplicities, max_fpr) for scan in class_scans]
        class_areas = {name: np.array([result[name] for result in results]) for name in results[0]}
        micro_areas = micro_scan.compute_areas(multiplicities, max_fpr) if micro_scan else {}
        replicates = {}
        for metric_id in metric_ids:
            if metric_id.class_:
                values = class_areas[metric_id.metric][scan_indices[metric_id.class_]]
            elif metric_id.average == "micro":
                values = micro_areas[metric_id.metric]
            elif metric_id == ONE_VS_ONE_AUC:
                values = compute_one_vs_one_auc(multiplicities, class_areas["positives"])
            else:
                weights = class_areas["positives"] if metric_id.average == "weighted" else 1
                values = _average_defined_classes(class_areas[metric_id.metric], weights)
            replicates[metric_id] = values
        return replicates

    return compute_statistic


def _average_defined_classes(values: FloatArray, weights: FloatArray | float) -> FloatArray:
    """Return the mean of `values` over the classes (axis 0), weighted by `weights`.

    NaN values are ignored. The mean is NaN where the remaining weights sum to 0.
    """
    weights = weights * ~np.isnan(values)
    return compute_ratio(np.nansum(values * weights, axis=0), np.sum(weights, axis=0, dtype=float))
