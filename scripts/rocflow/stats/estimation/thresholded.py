"""Estimates the metrics of predicted classes: per-class rates, their averages, accuracy and MCC."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from rocflow.parallel import map_parallel
from rocflow.records import BoolArray, FloatArray
from rocflow.stats.confusion import FN, FP, OUTCOME_COUNT, TN, TP, Confusion, OutcomeCounts
from rocflow.stats.influence import (
    UNDEFINED_ESTIMATE,
    MetricEstimate,
    NominalSampleSize,
    compute_dot,
    compute_influence_variance,
    compute_ratio,
)
from rocflow.stats.metrics.definitions import CountMetric, RateMetric
from rocflow.stats.sample import Sample
from rocflow.stats.sampling_units import (
    EffectiveSampleSize,
    add_singleton_variance,
    compute_leverage_complement,
)
from rocflow.stats.settings import MetricId


@dataclass(frozen=True)
class ClassRates:
    """One rate, such as recall, for every class, in a sample or in each bootstrap resample."""

    metric: RateMetric
    counts: OutcomeCounts

    @cached_property
    def coefficients(self) -> FloatArray:
        """The coefficients that define the rate as a ratio of weighted sums of TN, FP, FN and TP.

        The array has shape (2, 4). Row 0 is for the numerator, and row 1 is for the denominator.
        """
        return np.array([self.metric.numerator, self.metric.denominator], dtype=float)

    @cached_property
    def terms(self) -> FloatArray:
        """The numerator (index 0) and the denominator (index 1) of the rate, for each class."""
        return np.asarray(np.einsum("to,...o->t...", self.coefficients, self.counts.outcomes))

    @property
    def denominators(self) -> FloatArray:
        return np.asarray(self.terms[1])

    @cached_property
    def values(self) -> FloatArray:
        """The rate of each class, or NaN where its denominator is 0."""
        return compute_ratio(*self.terms)

    @cached_property
    def included_mask(self) -> BoolArray:
        """A boolean mask of the classes that are included when the rate is averaged over classes.

        As in scikit-learn, a class is included if it is the true or the predicted class of any row.
        For multi-label data, a label is included if it is known for any row. A class is
        nevertheless excluded if the denominator of its rate is 0 and `metric.is_zero_if_undefined`
        is false.
        """
        first_outcome = TN if self.counts.is_multilabel else FP
        observed_mask = self.counts.outcomes[..., first_outcome:].sum(axis=-1) > 0
        defined_mask = self.metric.is_zero_if_undefined | (self.denominators > 0)
        return np.asarray(observed_mask & defined_mask)

    def get_average_weights(self, average: str) -> FloatArray:
        """Return each class's unnormalised weight in a mean of the rate over the classes.

        The weight is 1 if `average` is "macro", the denominator of the class's rate if `average` is
        "micro", and TP + FN if `average` is "weighted". Balanced accuracy passes "", which gives
        weight 1 to each class that is the true class of any row, but gives weight 0 to all labels
        of multi-label data. A class for which `included_mask` is False always has weight 0.
        """
        support = self.counts.outcomes[..., FN] + self.counts.outcomes[..., TP]
        weights_by_average: dict[str, FloatArray | BoolArray | float] = {
            "macro": 1.0,
            "micro": self.denominators,
            "weighted": support,
            "": (support > 0) & (not self.counts.is_multilabel),
        }
        return np.asarray(self.included_mask * weights_by_average[average], dtype=float)

    def compute_average(self, average: str) -> FloatArray:
        """Return the weighted mean of the rate over the classes.

        `average` is "macro", "micro", "weighted", or "" for balanced accuracy, and
        `get_average_weights` gives the corresponding class weights. An undefined rate counts as 0.
        The result is NaN if all weights are 0.
        """
        weights = self.get_average_weights(average)
        weighted_sum = (weights * np.nan_to_num(self.values)).sum(axis=-1)
        return compute_ratio(weighted_sum, weights.sum(axis=-1))

    def compute_influence(self, centre: FloatArray) -> FloatArray:
        """Return the derivative of each class's rate with respect to its TN, FP, FN and TP counts.

        The result has shape (classes, 4). Each element is `(a - centre * b) / denominator`, where
        `a` and `b` are the count's coefficients in the numerator and the denominator. `centre` is
        the rate of each class, or the micro-averaged rate when computing the influence on that
        average. All four elements are 0 for a class whose denominator is 0.
        """
        numerator, denominator = self.coefficients
        deviations = numerator - centre[..., None] * denominator
        return np.nan_to_num(compute_ratio(deviations, self.denominators[:, None]))


def estimate_thresholded_metrics(
    sample: Sample, metrics: Mapping[MetricId, RateMetric | CountMetric]
) -> dict[MetricId, MetricEstimate]:
    """Return the estimates of `metrics` by id, from the predicted labels of `sample`.

    An undefined metric maps to `UNDEFINED_ESTIMATE`. The result is empty if `sample` has no
    predicted labels.
    """
    if sample.predicted_labels is None:
        return {}
    confusion = Confusion.from_sample(sample, sample.predicted_labels)
    units = sample.units
    rates_by_name = {}
    for metric in metrics.values():
        rate_metric = metric if isinstance(metric, RateMetric) else metric.nominal_size_metric
        if rate_metric is not None and rate_metric.name not in rates_by_name:
            rates_by_name[rate_metric.name] = ClassRates(rate_metric, confusion.counts)
    class_estimates = _estimate_class_rates(confusion, rates_by_name)
    class_indices = {name: index for index, name in enumerate(sample.classes)}

    def estimate_average(metric: RateMetric, average: str) -> MetricEstimate:
        rates = rates_by_name[metric.name]
        return _average_classes(confusion, rates, average, class_estimates[metric.name])

    def estimate_count_metric(metric: CountMetric) -> MetricEstimate:
        value = float(metric.compute(confusion.counts))
        if math.isnan(value):
            return UNDEFINED_ESTIMATE
        if metric.nominal_size_metric is None:
            nominal_size = units.get_proportion_size(units.total_size)
        else:
            nominal_size = estimate_average(metric.nominal_size_metric, "").nominal_size
        if metric.compute_influence is None:
            return replace(UNDEFINED_ESTIMATE, value=value, nominal_size=nominal_size)
        derivatives = metric.compute_influence(confusion)
        return _estimate_from_patterns(confusion, value, derivatives, nominal_size)

    estimates = {}
    for metric_id, metric in metrics.items():
        if isinstance(metric, CountMetric):
            estimates[metric_id] = estimate_count_metric(metric)
        elif metric_id.class_:
            estimates[metric_id] = class_estimates[metric.name][class_indices[metric_id.class_]]
        else:
            estimates[metric_id] = estimate_average(metric, metric_id.average)
    return estimates


def _estimate_class_rates(
    confusion: Confusion, rates_by_name: Mapping[str, ClassRates]
) -> dict[str, list[MetricEstimate]]:
    """Estimate per-class rates, such as precision and recall, with their variances.

    Return, for each metric name in `rates_by_name`, a list with one estimate for each class of
    `confusion`. A class gets `UNDEFINED_ESTIMATE` if the denominator of its rate is 0. The variance
    is NaN if only one sampling unit contributes to the denominator.
    """
    if not rates_by_name:
        return {}
    sample = confusion.sample
    units = sample.units
    influences = {
        name: rates.compute_influence(rates.values) for name, rates in rates_by_name.items()
    }
    is_binomial = units.groups is None and sample.weights is None

    def estimate_rate(
        rates: ClassRates, class_index: int, unit_outcomes: _UnitOutcomes | None
    ) -> MetricEstimate:
        value = float(rates.values[class_index])
        if math.isnan(value):
            return UNDEFINED_ESTIMATE
        metric = rates.metric
        outcome_influence = influences[metric.name][class_index]
        denominator_mask = rates.coefficients[1] > 0
        if unit_outcomes is None:
            counts = confusion.counts.outcomes[class_index]
            size = EffectiveSampleSize.from_independent_rows(counts[denominator_mask].sum())
            variance, sample_size = compute_influence_variance(outcome_influence, counts)
        else:
            size, influence = unit_outcomes.compute_size_and_influence(
                outcome_influence, denominator_mask
            )
            variance, sample_size = compute_influence_variance(influence)
        if size.unit_count <= 1:
            variance = math.nan
            sample_size = 0.0

        def compute_unit_influence() -> FloatArray:
            if is_binomial:  # the appended 0 is the influence of an UNKNOWN outcome
                return np.append(outcome_influence, 0)[confusion.get_row_outcomes(class_index)]
            outcomes = _UnitOutcomes(confusion, class_index)
            return outcomes.compute_size_and_influence(outcome_influence, denominator_mask)[1]

        nominal_size = units.get_proportion_size(size)
        if metric.compute_trials_per_row:
            nominal_size = nominal_size.scale_trials(metric.compute_trials_per_row(value))
        return MetricEstimate(
            value, variance, sample_size, nominal_size, get_influence=compute_unit_influence
        )

    def estimate_class(class_index: int) -> dict[str, MetricEstimate]:
        unit_outcomes = None if is_binomial else _UnitOutcomes(confusion, class_index)
        return {
            name: estimate_rate(rates, class_index, unit_outcomes)
            for name, rates in rates_by_name.items()
        }

    thread_count = 1 if is_binomial else sample.thread_count
    results = list(map_parallel(estimate_class, range(len(sample.classes)), thread_count))
    return {name: [result[name] for result in results] for name in rates_by_name}


class _UnitOutcomes:
    """One class's weighted TN, FP, FN and TP in each sampling unit (a group, or else a row)."""

    def __init__(self, confusion: Confusion, class_index: int) -> None:
        units = confusion.sample.units
        self.units = units
        # The slices below discard the UNKNOWN outcome, which has the highest code.
        outcomes = confusion.get_row_outcomes(class_index).astype(np.intp)
        squared_weights = None if units.weights is None else units.weights**2
        squared_weight_sums = np.bincount(outcomes, squared_weights, OUTCOME_COUNT)
        self.squared_weight_sums = squared_weight_sums[:OUTCOME_COUNT]
        cell_indices = outcomes  # updated in place
        cell_indices *= units.unit_count
        cell_indices += np.arange(units.unit_count) if units.groups is None else units.groups
        cell_count = OUTCOME_COUNT * units.unit_count
        cell_weights = np.bincount(cell_indices, units.weights, cell_count)[:cell_count]
        self.weights = np.asarray(cell_weights, float).reshape(OUTCOME_COUNT, -1)

    def compute_size_and_influence(
        self, outcome_influence: FloatArray, denominator_mask: BoolArray
    ) -> tuple[EffectiveSampleSize, FloatArray]:
        """Return the effective sample size of a rate's denominator and the rate's influence values.

        Both arguments have four elements, for the outcomes TN, FP, FN and TP. `outcome_influence`
        has the influence of one row of weight 1 with each outcome. `denominator_mask` marks the
        outcomes that the denominator counts.

        The result has one influence value per sampling unit. If the row weights are unequal, each
        value is divided by 1 minus the unit's share of the denominator. Otherwise each value is
        multiplied by the square root of `units.bessel_factor`.
        """
        unit_weights = reduce(np.add, itertools.compress(self.weights, denominator_mask))
        total_weight = float(unit_weights.sum())
        size = EffectiveSampleSize(
            row_count=total_weight**2 / float(self.squared_weight_sums[denominator_mask].sum()),
            unit_count=int(np.count_nonzero(unit_weights > 0)),
            effective_unit_count=total_weight**2 / compute_dot(unit_weights, unit_weights),
        )
        influence = np.einsum("o,ou", outcome_influence, self.weights)
        if self.units.has_unequal_weights:
            return size, influence / compute_leverage_complement(unit_weights / total_weight)
        return size, influence * math.sqrt(self.units.bessel_factor)


def _average_classes(
    confusion: Confusion, rates: ClassRates, average: str, class_estimates: list[MetricEstimate]
) -> MetricEstimate:
    """Average a per-class rate, such as recall, and return the estimate of the mean.

    `rates` has the rate of each class of `confusion`. `average` is "macro", "micro", "weighted", or
    "" for the unweighted mean that balanced accuracy uses. `class_estimates` has the estimate of
    the rate for each class, and is used to correct the variance, sample size and bias of the mean
    for small classes. Return `UNDEFINED_ESTIMATE` if every class has weight 0 in the mean.
    """
    value = rates.compute_average(average)
    if np.isnan(value):
        return UNDEFINED_ESTIMATE
    sample = confusion.sample
    units = sample.units
    metric = rates.metric
    class_weights = rates.get_average_weights(average)
    total_weight = class_weights.sum()
    defined_indices = np.flatnonzero((class_weights > 0) & (rates.denominators > 0))
    defined_estimates = [class_estimates[class_index] for class_index in defined_indices]

    centre = value if average == "micro" else rates.values
    influence = rates.compute_influence(centre) * class_weights[:, None]
    if average == "weighted":  # a row also increases the weight of its true class
        deviations = rates.included_mask * (np.nan_to_num(rates.values) - value)
        influence[:, FN:] += deviations[:, None]
    elif average != "micro":  # each class is centred on its own rate, so needs Bessel's correction
        trial_counts = [estimate.nominal_size.min_trial_count for estimate in defined_estimates]
        class_sizes = np.maximum(trial_counts, 2)
        bessel_ratios = np.maximum(class_sizes / (class_sizes - 1) / units.bessel_factor, 1)
        influence[defined_indices] *= np.sqrt(bessel_ratios)[:, None]
    all_rows_size = units.get_proportion_size(units.total_size)
    derivatives = confusion.sum_by_pattern(influence / total_weight)
    estimate = _estimate_from_patterns(confusion, float(value), derivatives, all_rows_size)

    # In single-label data, a micro average that ignores the true negatives equals the accuracy.
    is_accuracy = average == "micro" and not sample.is_multilabel and not metric.denominator[TN]
    if not defined_estimates or is_accuracy:
        return estimate
    if average in ("macro", ""):
        estimate = add_singleton_variance(estimate, defined_estimates, int(total_weight))
    shares = class_weights / total_weight
    estimate = units.adjust_class_average(estimate, defined_estimates, shares[defined_indices])
    if average in ("macro", "weighted"):
        row_counts = confusion.counts.outcomes * (units.total_size.row_count / units.total_weight)
        positive_bias, negative_bias = _estimate_ratio_bias(metric.name, row_counts, shares)
        estimate = replace(estimate, positive_bias=positive_bias, negative_bias=negative_bias)
    if metric.denominator[FP] and metric.denominator[FN] and not sample.is_multilabel:
        # One misclassification counts against two classes, so there are no more trials than rows.
        factor = min(all_rows_size.trial_count / estimate.nominal_size.trial_count, 1)
        estimate = replace(estimate, nominal_size=estimate.nominal_size.scale_trials(factor))
    return estimate


def _estimate_ratio_bias(
    metric_name: str, row_counts: FloatArray, shares: FloatArray
) -> tuple[float, float]:
    """Return the possible (upward bias, downward bias) of a weighted mean of per-class rates.

    `row_counts` has shape (classes, 4), with each class's TN, FP, FN and TP counts. `shares` has
    each class's fraction of the total weight in the mean. Both results are non-negative, and depend
    on `metric_name`.

    For "f1", the downward bias is a second-order Taylor term. For "precision", the upward bias is
    such a term. For "precision" and "npv", the downward bias is the total share of the classes
    whose denominator is 0. Every other bias is 0. Averaging over many small classes reduces the
    variance, but not these biases.
    """
    tn, fp, fn, tp = row_counts.T
    if metric_name == "f1":  # F1 is concave in the Jaccard index
        union = tp + fp + fn
        jaccard = tp / np.maximum(union, 1)
        curvature = 3 * jaccard * (1 - jaccard) / (1 + jaccard) ** 3
        return 0.0, compute_dot(shares, curvature / np.maximum(union - 1, 1))
    if metric_name == "precision":
        # Precision is biased upwards if class sizes are fixed, as by a stratified split.
        predicted = np.maximum(tp + fp, 1)
        actual = np.maximum(tp + fn, 1)
        bias = tp**2 * fp / (actual * predicted * np.maximum(predicted - 1, 1) ** 2)
        # A class that is never predicted counts as 0, though its precision could be anything.
        return compute_dot(shares, bias), float(shares[tp + fp == 0].sum())
    if metric_name == "npv":
        return 0.0, float(shares[tn + fn == 0].sum())
    return 0.0, 0.0


def _estimate_from_patterns(
    confusion: Confusion, value: float, derivatives: FloatArray, nominal_size: NominalSampleSize
) -> MetricEstimate:
    """Return a `MetricEstimate` of the metric value `value`, with a variance from `derivatives`.

    `derivatives` has the derivative of the metric with respect to the weight of one row. There is
    one derivative for each observed (true, predicted) label pair of `confusion`, or for each row of
    multi-label data. The variance is NaN if the sample has groups or weights and has only one
    sampling unit. `nominal_size`, the sample size that the row and group counts imply, is stored
    unchanged.
    """
    units = confusion.sample.units
    pattern_indices = confusion.pattern_indices
    mean_derivative = compute_dot(derivatives, confusion.pattern_weights) / units.total_weight
    centred_derivatives = derivatives - mean_derivative

    def get_unit_influence() -> FloatArray:
        return units.sum_by_unit(units.apply_weights(centred_derivatives[pattern_indices]))

    if units.groups is None and units.weights is None:
        variance, sample_size = compute_influence_variance(
            centred_derivatives, confusion.pattern_weights
        )
    elif units.total_size.unit_count > 1:
        variance, sample_size = compute_influence_variance(get_unit_influence())
    else:
        variance = math.nan
        sample_size = 0.0
    return MetricEstimate(
        value, variance, sample_size, nominal_size, get_influence=get_unit_influence
    )
