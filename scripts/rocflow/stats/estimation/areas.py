"""Estimates AUC, partial AUC and average precision: one-vs-rest per class, and averaged."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from rocflow.parallel import make_chunks, map_parallel
from rocflow.records import FloatArray, IntArray
from rocflow.stats.influence import (
    UNDEFINED_ESTIMATE,
    MetricEstimate,
    compute_bessel_factor,
    compute_dot,
    compute_influence_variance,
)
from rocflow.stats.kernels.threshold_bins import (
    POSITIVE,
    add_bin_values,
    gather_bin_values,
    gather_weighted_bin_values,
)
from rocflow.stats.metrics.definitions import AreaMetric
from rocflow.stats.ranking import OneVsRestRanking, Ranking, ThresholdCounts, build_micro_ranking
from rocflow.stats.sample import Sample
from rocflow.stats.sampling_units import EffectiveSampleSize, SamplingUnits, add_singleton_variance
from rocflow.stats.settings import MetricId

ONE_VS_ONE_AUC = MetricId("roc_auc", "ovo")
# Takes a class index, or None for the micro average, and that class's ranking.
RankingCallback = Callable[[int | None, Ranking], None]
_CHUNK_SIZE = 2**16  # rows whose influence one thread computes at a time


def estimate_area_metrics(
    sample: Sample,
    metrics: Mapping[MetricId, AreaMetric],
    max_fpr: float,
    ranking_callbacks: Sequence[RankingCallback],
) -> dict[MetricId, MetricEstimate]:
    """Return the estimates of `metrics` (AUC, partial AUC or average precision) by metric id.

    If a metric is undefined on `sample`, its micro average maps to `UNDEFINED_ESTIMATE`, and its
    other ids are omitted. `max_fpr` is the false positive rate up to which the partial AUC is
    computed.

    Each of `ranking_callbacks` is called as `callback(class_index, ranking)` for every ranking that
    is built, possibly from several threads. `class_index` is None for the micro average.
    """
    micro_metrics = {}
    one_vs_rest_metrics = {}
    for metric_id, metric in metrics.items():
        if metric_id.average == "micro":
            micro_metrics[metric_id] = metric
        else:
            one_vs_rest_metrics[metric_id] = metric
    estimates: dict[MetricId, MetricEstimate] = {}
    # The micro average needs the most memory, so it runs first, while little else is allocated.
    if micro_metrics:
        estimates |= _estimate_micro_averages(sample, micro_metrics, max_fpr, ranking_callbacks)
    if one_vs_rest_metrics:
        estimates |= _estimate_one_vs_rest(sample, one_vs_rest_metrics, max_fpr, ranking_callbacks)
    return estimates


@dataclass(frozen=True)
class _RowInfluence:
    """Each row's influence on one metric, stored per row or per threshold bin.

    If `bin_indices` is set, a row's influence is `values.take(bin_indices)`.
    """

    values: FloatArray
    bin_indices: IntArray | None = None

    def to_array(self) -> FloatArray:
        """Return an array with one influence value per row."""
        if self.bin_indices is None:
            return self.values
        return gather_bin_values(self.values, self.bin_indices)

    def add_to_totals(self, totals: FloatArray, factors: FloatArray) -> None:
        """Add `factors[i] * self.to_array()` to `totals[i]` in place, for each `i`.

        `totals` has shape (len(factors), number of rows).
        """
        if self.bin_indices is not None:
            add_bin_values(totals, self.values, self.bin_indices, factors)
            return
        for total, factor in zip(totals, factors, strict=True):
            total += self.values if factor == 1 else factor * self.values


@dataclass(frozen=True)
class _ClassResult:
    """One class's estimates and influence values, by metric name."""

    class_index: int
    estimates: dict[str, MetricEstimate] = field(default_factory=dict)
    # The extra key "ovo" holds the placement values under equal class weights.
    influences: dict[str, _RowInfluence] = field(default_factory=dict)


def _estimate_one_vs_rest(
    sample: Sample,
    metrics: Mapping[MetricId, AreaMetric],
    max_fpr: float,
    ranking_callbacks: Sequence[RankingCallback],
) -> dict[MetricId, MetricEstimate]:
    """Rank each class of `sample` against the rest, and return the estimates of `metrics` by id.

    The ids in `metrics` may denote single classes, or the macro, weighted or one-vs-one average. An
    undefined metric is omitted, and an average excludes the classes for which the metric is
    undefined. `max_fpr` is the false positive rate up to which the partial AUC is computed.

    Each of `ranking_callbacks` is called as `callback(class_index, ranking)` for each ranked class.
    If no average is requested, only the requested classes are ranked.
    """
    metrics_by_name = {metric.name: metric for metric in metrics.values()}
    # For each key of `_ClassResult.influences`: the averages that use it, and for each of those
    # averages, every row's sum over the classes.
    average_ids: dict[str, list[MetricId]] = {}
    for metric_id in metrics:
        if metric_id.average:
            key = "ovo" if metric_id == ONE_VS_ONE_AUC else metric_id.metric
            average_ids.setdefault(key, []).append(metric_id)
    influence_sums = {key: np.zeros((len(ids), len(sample))) for key, ids in average_ids.items()}
    one_vs_one = _OneVsOneAuc(sample) if ONE_VS_ONE_AUC in metrics else None
    requested_classes = {metric_id.class_ for metric_id in metrics}

    def estimate_class(class_index: int, scores: FloatArray) -> _ClassResult:
        result = _ClassResult(class_index)
        if not average_ids and sample.classes[class_index] not in requested_classes:
            return result
        ranking = OneVsRestRanking.from_sample(
            sample, class_index, scores, for_curves=bool(ranking_callbacks)
        )
        for name, metric in metrics_by_name.items():
            estimate, influence = _estimate_class_area(metric, ranking, max_fpr)
            if estimate is None:
                continue
            if influence is not None:
                result.influences[name] = influence
                if sample.is_large and sample.positive_index is None:
                    # Few classes' values are requested, and retaining all would double the memory.
                    recompute = partial(
                        _compute_class_influence, sample, class_index, metric, max_fpr
                    )
                    estimate = replace(estimate, get_influence=recompute)
            result.estimates[name] = estimate
        if one_vs_one and ranking.has_both_classes:
            result.influences["ovo"] = one_vs_one.compute_placements(ranking)
        for callback in ranking_callbacks:
            callback(class_index, ranking)
        return result

    estimates = {}
    class_estimates: dict[str, dict[int, MetricEstimate]] = {name: {} for name in metrics_by_name}
    for result in sample.map_classes(estimate_class):
        for name, estimate in result.estimates.items():
            class_estimates[name][result.class_index] = estimate
            metric_id = MetricId(name, class_=sample.classes[result.class_index])
            if metric_id in metrics:
                estimates[metric_id] = estimate
        for key in average_ids.keys() & result.influences:
            factors = [
                _get_average_weights(sample, metric_id.average)[result.class_index]
                for metric_id in average_ids[key]
            ]
            result.influences[key].add_to_totals(influence_sums[key], np.array(factors))
    for key, metric_ids in average_ids.items():
        for metric_id, influence_sum in zip(metric_ids, influence_sums[key], strict=True):
            estimates_by_class = class_estimates[metric_id.metric]
            if estimates_by_class:
                estimates[metric_id] = _average_classes(
                    sample, metric_id.average, estimates_by_class, influence_sum, one_vs_one
                )
    return estimates


def _get_average_weights(sample: Sample, average: str) -> FloatArray:
    """Return each class's unnormalised weight in a mean over the classes of `sample`.

    If `average` is "weighted", the weight of a class is the total weight of its rows. If `average`
    is "macro" or "ovo" (one-vs-one), every class has weight 1.
    """
    return sample.class_weights if average == "weighted" else np.ones(len(sample.classes))


def _estimate_class_area(
    metric: AreaMetric, ranking: OneVsRestRanking, max_fpr: float
) -> tuple[MetricEstimate | None, _RowInfluence | None]:
    """Return the estimate of `metric` on one class's `ranking`, and the rows' influence values.

    `max_fpr` is the false positive rate up to which a partial AUC is computed. Return (None, None)
    if the metric is undefined. If `metric.compute` gives no influence values, the second result is
    None and the variance is NaN.

    Otherwise the variance is computed by DeLong's method, with Obuchowski's extension for groups
    and a jackknife correction for unequal weights. The variance is NaN if the positives or the
    negatives have fewer than two sampling units.
    """
    result = metric.compute(ranking.counts, max_fpr)
    if result is None:
        return None, None
    units = ranking.units
    nominal_size = metric.compute_nominal_size(result.value, *ranking.sizes, max_fpr)
    if result.influence is None:
        return replace(UNDEFINED_ESTIMATE, value=result.value, nominal_size=nominal_size), None

    # The Bessel factors of the positives and the negatives, relative to that of all units. Unequal
    # weights are corrected for leverage in `_apply_row_weights` instead.
    bessel_ratios = np.ones(2)
    if not units.has_unequal_weights:
        class_factors = [compute_bessel_factor(size.unit_count) for size in ranking.sizes]
        bessel_ratios = np.array(class_factors) / units.bessel_factor
    bin_influence = result.influence
    bin_influence[POSITIVE] *= math.sqrt(bessel_ratios[0])
    bin_influence[:POSITIVE] *= math.sqrt(bessel_ratios[1])
    influence = _apply_row_weights(bin_influence, ranking)
    positive_mask = ranking.positive_mask  # so that the closure does not retain `ranking`

    def get_unit_influence() -> FloatArray:
        if units.groups is None:
            return influence.to_array()
        cell_indices = units.groups * 2 + ~positive_mask
        return _compute_obuchowski_influence(
            influence.to_array(), units, cell_indices, bessel_ratios
        )

    if min(size.unit_count for size in ranking.sizes) < 2:
        variance = math.nan
        sample_size = 0.0
    elif ranking.weights is None and units.groups is None:
        variance, sample_size = compute_influence_variance(bin_influence, ranking.counts.grid)
    else:
        variance, sample_size = compute_influence_variance(get_unit_influence())
    estimate = MetricEstimate(
        result.value, variance, sample_size, nominal_size, result.bias, get_unit_influence
    )
    return estimate, influence


def _apply_row_weights(bin_influence: FloatArray, ranking: OneVsRestRanking) -> _RowInfluence:
    """Convert a metric's derivatives for the bins of `ranking` to an influence value per row.

    `bin_influence` has, for each `ThresholdBins` bin, the derivative of the metric with respect to
    the weight of a row in that bin. A row's influence value is that derivative times the row's
    weight (1 by default). Unequal weights are first divided by 1 minus the leverage, which is the
    fraction of the class's total weight in the row's sampling unit.
    """
    units = ranking.units
    bin_indices = ranking.bin_indices
    weights = ranking.weights
    if weights is None:
        return _RowInfluence(bin_influence, bin_indices)
    if units.has_unequal_weights and units.groups is not None:
        adjusted_weights = units.adjust_for_leverage(weights, ranking.positive_mask)
        return _RowInfluence(gather_bin_values(bin_influence, bin_indices) * adjusted_weights)

    # Otherwise a row's leverage is proportional to its weight, so a single pass suffices.
    def get_leverage_rate(class_weight: float, size: EffectiveSampleSize) -> float:
        has_several_rows = size.row_count > 1 + 1e-9
        return 1 / class_weight if units.has_unequal_weights and has_several_rows else 0.0

    leverage_rates = (
        get_leverage_rate(ranking.positive_weight, ranking.sizes[0]),
        get_leverage_rate(ranking.negative_weight, ranking.sizes[1]),
    )
    row_influence = np.empty(len(bin_indices))

    def fill_chunk(chunk: slice) -> None:
        row_influence[chunk] = gather_weighted_bin_values(
            bin_influence, bin_indices[chunk], weights[chunk], leverage_rates
        )

    list(map_parallel(fill_chunk, make_chunks(len(bin_indices), _CHUNK_SIZE), ranking.thread_count))
    return _RowInfluence(row_influence)


def _compute_class_influence(
    sample: Sample, class_index: int, metric: AreaMetric, max_fpr: float
) -> FloatArray:
    """Rank the class at `class_index` again, and return the influence values of `metric`.

    The result has one value per row of `sample`. If `sample` has groups, the result instead has the
    three values per group from `_compute_obuchowski_influence`. `max_fpr` is the false positive
    rate up to which a partial AUC is computed. Ranking again avoids keeping the values of every
    class in memory.
    """
    scores = np.ascontiguousarray(sample.ranking_scores[:, class_index])
    ranking = OneVsRestRanking.from_sample(sample, class_index, scores)
    estimate, _ = _estimate_class_area(metric, ranking, max_fpr)
    assert estimate and estimate.get_influence
    return estimate.get_influence()


def _compute_obuchowski_influence(
    row_influence: FloatArray,
    units: SamplingUnits,
    cell_indices: IntArray,
    bessel_ratios: FloatArray,
) -> FloatArray:
    """Return influence values whose sum of squares is Obuchowski's variance for grouped rows.

    The result concatenates three arrays with one value per group of `units`. The first array is
    each group's total influence. The other two arrays add the extra Bessel correction of the
    positives and of the negatives, since each class may occur in only some of the groups.

    `row_influence` has one value per row. `cell_indices` has twice each row's group index, plus 1
    if the row is negative. `bessel_ratios` has the Bessel factor `n / (n - 1)` of the `n` groups
    with positives, then that of the groups with negatives, each divided by the factor of all
    groups.
    """
    cell_sums = np.bincount(cell_indices, row_influence, 2 * units.unit_count).reshape(-1, 2).T
    class_influence = cell_sums * np.sqrt(units.bessel_factor / bessel_ratios)[:, None]
    excess_influence = class_influence * np.sqrt(np.maximum(bessel_ratios - 1, 0))[:, None]
    return np.concatenate([class_influence.sum(axis=0), *excess_influence])


class _OneVsOneAuc:
    """Computes Hand and Till's one-vs-one AUC from class-balanced one-vs-rest rankings."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.present_class_count = int(np.count_nonzero(sample.support))
        class_weights = np.where(sample.support > 0, sample.class_weights, 1)
        self.balanced_weights = (1 / class_weights)[sample.labels]  # they sum to 1 in each class
        if sample.weights is not None:
            self.balanced_weights *= sample.weights

    def compute_placements(self, ranking: OneVsRestRanking) -> _RowInfluence:
        """Return each row's DeLong placement value in the one-vs-rest `ranking` of one class.

        The rows are first reweighted so that every class has the same total weight. The placement
        of a negative row is the weighted fraction of positives with a higher score. The placement
        of a positive row is the weighted fraction of negatives with a lower score, multiplied by
        the number of other classes that occur. A tied score counts with half of its weight.
        """
        grid = ranking.bins.allocate_grid()
        ranking.bins.accumulate_counts(grid, ranking.bin_indices, self.balanced_weights)
        counts = ThresholdCounts(grid)
        placements = counts.compute_concordant_weights()
        # A positive is compared with each of the other classes.
        placements[POSITIVE] *= (self.present_class_count - 1) / counts.negative_weight
        placements[:POSITIVE] /= counts.positive_weight
        return _RowInfluence(placements, ranking.bin_indices)

    def compute_value(self, placement_sums: FloatArray) -> tuple[float, FloatArray]:
        """Return the one-vs-one AUC, and an array of each row's influence on that AUC.

        `placement_sums` has, for each row, the sum of the results of `compute_placements` over all
        classes. `placement_sums` is overwritten with the influence values, and is the returned
        array.
        """
        sample = self.sample
        pair_count = self.present_class_count * (self.present_class_count - 1)
        class_means = np.bincount(
            sample.labels, placement_sums * self.balanced_weights, len(sample.classes)
        )
        influence = placement_sums
        influence -= class_means[sample.labels]
        if sample.has_unequal_weights:
            weights = sample.units.adjust_for_leverage(self.balanced_weights, sample.labels)
            influence *= weights / pair_count
        else:
            class_scales = np.sqrt(sample.support / np.maximum(sample.support - 1, 1)) / pair_count
            influence *= class_scales[sample.labels]
            influence *= self.balanced_weights
        auc = float(class_means.sum()) / (2 * pair_count)  # each ordered pair is counted twice
        return min(auc, 1.0), influence


def _average_classes(
    sample: Sample,
    average: str,
    estimates_by_class: dict[int, MetricEstimate],
    influence_sum: FloatArray,
    one_vs_one: _OneVsOneAuc | None,
) -> MetricEstimate:
    """Average one metric over the classes, and return the estimate of the mean.

    `estimates_by_class` maps class indices to estimates. `average` is "macro", "weighted" or "ovo"
    (one-vs-one). If the class estimates have no influence values, the result has a value but a NaN
    variance.

    `influence_sum` has one value per row of `sample`, and is overwritten. For "macro" and
    "weighted", that value is the weighted sum of the row's influence on each class. For "ovo", that
    value is the sum of `one_vs_one.compute_placements` over the classes, and `one_vs_one` computes
    the mean.
    """
    units = sample.units
    class_indices = list(estimates_by_class)
    class_estimates = list(estimates_by_class.values())
    class_values = np.array([estimate.value for estimate in class_estimates])
    class_weights = _get_average_weights(sample, average)[class_indices]
    mean = compute_dot(class_weights, class_values) / float(class_weights.sum())
    value = min(mean, float(class_values.max()))  # rounding must not exceed the maximum
    if class_estimates[0].get_influence is None:
        nominal_size = units.get_proportion_size(units.total_size)
        return replace(UNDEFINED_ESTIMATE, value=value, nominal_size=nominal_size)

    if one_vs_one and average == "ovo":
        value, influence = one_vs_one.compute_value(influence_sum)
    else:
        influence = influence_sum
        if average == "weighted":  # a row also increases the weight of its class
            deviations = np.zeros(len(sample.classes))
            deviations[class_indices] = class_values - value
            if sample.is_multilabel:
                row_deviations = np.einsum("ij,j", sample.labels, deviations)
            else:
                row_deviations = deviations[sample.labels]
            influence += units.apply_weights(row_deviations)
        influence /= class_weights.sum()
    estimate = units.build_estimate(value, influence, UNDEFINED_ESTIMATE.nominal_size)
    if average != "weighted":
        estimate = add_singleton_variance(estimate, class_estimates, len(class_estimates))
    shares = class_weights / class_weights.sum()
    return units.adjust_class_average(estimate, class_estimates, shares)


def _estimate_micro_averages(
    sample: Sample,
    metrics: Mapping[MetricId, AreaMetric],
    max_fpr: float,
    ranking_callbacks: Sequence[RankingCallback],
) -> dict[MetricId, MetricEstimate]:
    """Return the micro averages of `metrics` by id, from one ranking of all scores of `sample`.

    Influence values are summed within each sampling unit, because the scores of one row are not
    independent. An undefined metric maps to `UNDEFINED_ESTIMATE`. `max_fpr` is the false positive
    rate up to which the partial AUC is computed. Each of `ranking_callbacks` is called once, as
    `callback(None, ranking)`.
    """
    ranking = build_micro_ranking(sample, for_curves=bool(ranking_callbacks))
    units = sample.units
    total_size = units.total_size
    bin_indices = ranking.bin_indices.reshape(len(sample), -1)
    rows_per_weight = total_size.row_count / units.total_weight
    rows_per_unit = total_size.row_count / total_size.effective_unit_count

    def compute_class_size(class_weight: float) -> EffectiveSampleSize:
        row_count = class_weight * rows_per_weight
        effective_unit_count = max(row_count / rows_per_unit, 1)
        return EffectiveSampleSize(max(row_count, 1), total_size.unit_count, effective_unit_count)

    positive_size = compute_class_size(ranking.positive_weight)
    negative_size = compute_class_size(ranking.negative_weight)

    def sum_by_row(bin_influence: FloatArray) -> FloatArray:
        row_sums = np.empty(len(sample))

        def sum_chunk(chunk: slice) -> None:
            score_influence = gather_bin_values(bin_influence, bin_indices[chunk].ravel())
            score_influence = score_influence.reshape(-1, bin_indices.shape[1])
            if sample.known_mask is not None:
                score_influence *= sample.known_mask[chunk]
            np.einsum("ij->i", score_influence, out=row_sums[chunk])

        sample.map_row_chunks(sum_chunk)
        return row_sums

    def estimate_metric(metric: AreaMetric) -> MetricEstimate:
        result = metric.compute(ranking.counts, max_fpr)
        if result is None:
            return UNDEFINED_ESTIMATE
        nominal_size = replace(
            metric.compute_nominal_size(result.value, positive_size, negative_size, max_fpr),
            degrees_of_freedom=total_size.degrees_of_freedom,
        )
        if result.influence is None:
            return replace(UNDEFINED_ESTIMATE, value=result.value, nominal_size=nominal_size)
        influence = units.apply_weights(sum_by_row(result.influence))
        if not units.has_unequal_weights:
            bessel_ratio = compute_bessel_factor(total_size.unit_count) / units.bessel_factor
            influence *= math.sqrt(bessel_ratio)
        return units.build_estimate(result.value, influence, nominal_size, result.bias)

    for callback in ranking_callbacks:
        callback(None, ranking)
    estimates = map_parallel(estimate_metric, metrics.values(), sample.thread_count)
    return dict(zip(metrics, estimates, strict=True))
