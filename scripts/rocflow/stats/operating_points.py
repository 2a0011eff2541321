"""Operating points, and the pointwise confidence band of a ROC curve.

Users apply the reported threshold, so each interval is for the rate at that fixed threshold.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rocflow.records import BoolArray, Table
from rocflow.stats.influence import (
    UNDEFINED_ESTIMATE,
    MetricEstimate,
    NominalSampleSize,
    collect_attribute,
)
from rocflow.stats.intervals import (
    Proportions,
    SamplingDesign,
    compute_intervals,
    compute_lower_score_limit,
    compute_t_quantile,
    compute_upper_score_limit,
    compute_wilson_interval,
)
from rocflow.stats.ranking import OneVsRestRanking
from rocflow.stats.sample import Sample
from rocflow.stats.settings import OperatingPoint, Settings
from rocflow.stats.tables import build_table, concatenate_tables

RATE_NAMES = ("sensitivity", "specificity", "ppv", "npv")
# The factor by which shared training rows inflate the variance of a rate. Found by simulation.
_FOLD_VARIANCE_FACTOR = 1.3
_ROUNDING_TOLERANCE = 1e-12  # 0.07 * 100 is 7.000000000000001


def get_rule_name(rule: OperatingPoint | None) -> str:
    """Return the name of `rule` in the `operating_points` table, such as "sensitivity>=0.9".

    A `rule` of None stands for maximising Youden's J, and has the name "youden".
    """
    if rule is None:
        return "youden"
    if rule.sensitivity is not None:
        return f"sensitivity>={rule.sensitivity}"
    return f"specificity>={rule.specificity}"


def build_operating_points_table(
    sample: Sample,
    class_index: int,
    ranking: OneVsRestRanking,
    settings: Settings,
    frozen_thresholds: Mapping[tuple[str, str], float] | None = None,
) -> Table:
    """Return the `operating_points` table for the class at `class_index` in `sample`.

    The rules are `settings.operating_points`, or only Youden's J if that tuple is empty. Each rule
    gets four table rows: sensitivity, specificity, PPV and NPV, each with a confidence interval.
    The variances are inflated if `sample` pools several folds.

    If `frozen_thresholds` is None, each rule selects its threshold on `ranking`, the class's
    one-vs-rest ranking. Otherwise `frozen_thresholds` maps (`get_rule_name(rule)`, class name) to a
    threshold that was selected on another dataset, and a missing key gives NaN rates.
    """
    class_name = sample.classes[class_index]
    design = _infer_design(sample, ranking)
    tables = []
    for rule in settings.operating_points or (None,):
        rule_name = get_rule_name(rule)
        if frozen_thresholds is None:
            threshold, estimates = _estimate_at_selected_threshold(sample, ranking, rule)
            method = design.format_method("threshold-score")
        else:
            threshold = frozen_thresholds.get((rule_name, class_name), math.nan)
            estimates = _estimate_at_frozen_threshold(sample, ranking, threshold)
            is_binomial = design == SamplingDesign() and sample.copy_count == 1
            method = "wilson" if is_binomial else design.format_method("score")
        if sample.has_folds:
            estimates = list(map(_apply_fold_factor, estimates))
        values, _, low, high = compute_intervals(estimates, settings.confidence)
        if method == "wilson":
            trial_counts = collect_attribute(estimates, "nominal_size.trial_count")
            z = compute_t_quantile(settings.confidence)
            low, high = compute_wilson_interval(values, trial_counts, z)
        columns = {
            "rule": rule_name,
            "class": class_name,
            "threshold": threshold,
            "metric": RATE_NAMES,
            "value": values,
            "low": low,
            "high": high,
            "method": ["" if math.isnan(limit) else method for limit in low],
            "rows": round(sample.count_rows(class_index) / sample.copy_count),
            "positives": round(sample.support[class_index] / sample.copy_count),
        }
        tables.append(build_table(columns))
    return concatenate_tables(tables)


def _apply_fold_factor(estimate: MetricEstimate) -> MetricEstimate:
    """Return a copy of `estimate` with more uncertainty, because folds share training rows.

    The variance is multiplied by `_FOLD_VARIANCE_FACTOR`, and the trial counts in `nominal_size`
    are divided by the same factor.
    """
    return replace(
        estimate,
        variance=estimate.variance * _FOLD_VARIANCE_FACTOR,
        nominal_size=estimate.nominal_size.scale_trials(1 / _FOLD_VARIANCE_FACTOR),
    )


def _infer_design(sample: Sample, ranking: OneVsRestRanking) -> SamplingDesign:
    """Return the `SamplingDesign` of `sample`, which may pool several parts.

    `grouped` is true if the dataset's rows have groups. Groups that pooling created, to join the
    copies of one row from several repeats or seeds, are ignored. `weighted` is true if the nonzero
    row weights in `ranking` are unequal. `folds` is `sample.has_folds`, and `seeds` is always
    false.
    """
    is_grouped = sample.groups is not None
    if is_grouped and sample.copy_count > 1:
        is_grouped = sample.units.unit_count * sample.copy_count < len(sample)
    return SamplingDesign(
        grouped=is_grouped, weighted=ranking.units.has_unequal_weights, folds=sample.has_folds
    )


def _select_threshold_index(ranking: OneVsRestRanking, rule: OperatingPoint | None) -> int | None:
    """Return the index in `ranking.thresholds` of the threshold that `rule` selects.

    A rule with a minimum sensitivity maximises the specificity, and a rule with a minimum
    specificity maximises the sensitivity. A `rule` of None maximises Youden's J. Among thresholds
    with equal false positives, the most true positives win, and remaining ties go to the highest
    threshold. Return None if no threshold has both the minimum specificity and a true positive.
    """
    # Both counts decrease as the threshold rises.
    tp = ranking.tp
    fp = ranking.fp
    positive_weight = ranking.positive_weight
    negative_weight = ranking.negative_weight
    if rule is None:
        scaled_youden = tp * negative_weight - fp * positive_weight
        tolerance = _ROUNDING_TOLERANCE * positive_weight * negative_weight
        eligible_mask = scaled_youden >= scaled_youden.max() - tolerance
    elif rule.sensitivity is not None:
        eligible_mask = tp >= rule.sensitivity * positive_weight * (1 - _ROUNDING_TOLERANCE)
    else:
        assert rule.specificity is not None
        specific_mask = fp <= negative_weight * (1 - rule.specificity * (1 - _ROUNDING_TOLERANCE))
        max_tp = tp.max(where=specific_mask, initial=0)
        eligible_mask = specific_mask & (tp > 0) & (tp == max_tp)
    if not eligible_mask.any():
        return None
    highest_eligible_index = np.flatnonzero(eligible_mask)[-1]
    no_more_fp_mask = fp <= fp[highest_eligible_index]
    return int(np.flatnonzero(no_more_fp_mask & (tp == tp[no_more_fp_mask].max()))[-1])


def _estimate_at_selected_threshold(
    sample: Sample, ranking: OneVsRestRanking, rule: OperatingPoint | None
) -> tuple[float, list[MetricEstimate]]:
    """Return the threshold that `rule` selects on `ranking`, and four estimates at that threshold.

    The estimates are the sensitivity, specificity, PPV and NPV. A `rule` of None maximises Youden's
    J. The threshold is a probability, or is in the original units of plain scores. Each estimate's
    `positive_bias` is the optimism that comes from selecting the threshold on the same rows.

    If no threshold satisfies `rule` with any true positive, the threshold is infinite, and the
    rates are those of predicting every row negative.
    """
    threshold_index = _select_threshold_index(ranking, rule)
    if threshold_index is None:
        threshold = -math.inf if sample.scale == "reversed" else math.inf
        return threshold, _estimate_rates(sample, ranking, np.zeros(len(sample), dtype=bool))
    estimates = _estimate_rates_at_index(sample, ranking, threshold_index)
    # The threshold equals a positive's score, which biases a rate upwards by about half a row.
    # Youden's is also a maximum over many thresholds, and a flatter curve has more near-ties.
    sensitivity, specificity, _, _ = estimates
    flatness = 2 - sensitivity.value - specificity.value if rule is None else 0

    def add_selection_bias(estimate: MetricEstimate) -> MetricEstimate:
        row_count = estimate.nominal_size.trial_count
        count_variance = row_count * estimate.value * (1 - estimate.value)
        maximisation_bias = 0.7 * flatness * math.cbrt(count_variance)
        return replace(estimate, positive_bias=(0.5 + maximisation_bias) / row_count)

    threshold = float(sample.to_user_scale(ranking.thresholds[[threshold_index]])[0])
    return threshold, list(map(add_selection_bias, estimates))


def _estimate_at_frozen_threshold(
    sample: Sample, ranking: OneVsRestRanking, threshold: float
) -> list[MetricEstimate]:
    """Return estimates of the sensitivity, specificity, PPV and NPV of `ranking` at `threshold`.

    `threshold` was selected on another dataset, and is a probability or is in the original units of
    plain scores. A NaN `threshold` means that none could be selected, and makes all four results
    `UNDEFINED_ESTIMATE`.
    """
    if math.isnan(threshold):
        return [UNDEFINED_ESTIMATE] * len(RATE_NAMES)
    return _estimate_rates(sample, ranking, sample.apply_threshold(ranking.scores, threshold))


def _estimate_rates_at_index(
    sample: Sample, ranking: OneVsRestRanking, threshold_index: int
) -> list[MetricEstimate]:
    """Return the sensitivity, specificity, PPV and NPV at `ranking.thresholds[threshold_index]`.

    A rate with a zero denominator is `UNDEFINED_ESTIMATE`. If the rows have neither groups nor
    weights, each rate is a binomial proportion. Its `variance` is then left as NaN, because the
    trial count in `nominal_size` determines the interval.
    """
    if sample.groups is not None or ranking.weights is not None:
        predicted_mask = ranking.scores >= ranking.thresholds[threshold_index]
        return _estimate_rates(sample, ranking, predicted_mask)

    # Independent rows of equal weight need only their counts.
    def estimate_binomial(success_count: float, trial_count: float) -> MetricEstimate:
        if not trial_count:
            return UNDEFINED_ESTIMATE
        nominal_size = NominalSampleSize(trial_count, trial_count, math.inf)
        return MetricEstimate(success_count / trial_count, math.nan, 0, nominal_size)

    tp = float(ranking.tp[threshold_index])
    fp = float(ranking.fp[threshold_index])
    fn = ranking.positive_weight - tp
    tn = ranking.negative_weight - fp
    return [
        estimate_binomial(tp, tp + fn),
        estimate_binomial(tn, tn + fp),
        estimate_binomial(tp, tp + fp),
        estimate_binomial(tn, tn + fn),
    ]


def _estimate_rates(
    sample: Sample, ranking: OneVsRestRanking, predicted_mask: BoolArray
) -> list[MetricEstimate]:
    """Return the sensitivity, specificity, PPV and NPV of the predictions `predicted_mask`.

    The true labels and weights are those of `ranking`. A rate with a zero denominator is
    `UNDEFINED_ESTIMATE`.
    """
    positive_mask = ranking.positive_mask
    correct_mask = predicted_mask == positive_mask
    return [
        _estimate_proportion(sample, ranking, correct_mask, denominator_mask)
        for denominator_mask in (positive_mask, ~positive_mask, predicted_mask, ~predicted_mask)
    ]


def _estimate_proportion(
    sample: Sample, ranking: OneVsRestRanking, event_mask: BoolArray, denominator_mask: BoolArray
) -> MetricEstimate:
    """Estimate the weighted fraction of the rows in `denominator_mask` that are in `event_mask`.

    Return the fraction with a variance that allows for groups and weights, but without influence
    values. Return `UNDEFINED_ESTIMATE` if the rows in `denominator_mask` have no weight.
    """
    units = ranking.units
    if ranking.weights is None:
        weights = denominator_mask.astype(float)
    else:
        weights = denominator_mask * ranking.weights
    total_weight = float(weights.sum())
    if not total_weight:
        return UNDEFINED_ESTIMATE
    value = float((weights * event_mask).sum()) / total_weight
    nominal_size = units.get_proportion_size(units.compute_size(weights))
    # The copies of a row in several repeats or seeds are one trial.
    trial_count = max(nominal_size.trial_count / sample.copy_count, nominal_size.min_trial_count)
    nominal_size = replace(nominal_size, trial_count=trial_count)
    if units.has_unequal_weights:
        weights = units.adjust_for_leverage(weights, None)
    influence = weights * (event_mask - value) / total_weight
    return replace(units.build_estimate(value, influence, nominal_size), get_influence=None)


def compute_roc_band(
    roc_table: Table, sample: Sample, ranking: OneVsRestRanking, confidence: float
) -> Table:
    """Return a pointwise confidence band for `roc_table`, as columns `tpr_low` and `tpr_high`.

    `roc_table` holds the ROC curve of `ranking`, which ranks `sample`. Each interval has the level
    `confidence`, and is for the true positive rate (TPR) at one point's false positive rate (FPR).

    The distance from the curve to a limit is `hypot(a, b)`. Here `a` is the distance to the
    confidence limit of the TPR at the point's threshold, and `b` is how much the curve's TPR
    changes between the point's FPR and the confidence limit of that FPR. Both columns are then made
    non-decreasing and clipped to [0, 1].
    """
    # Take each class's effective size at its median, where a group's rows are most correlated.
    positive_median_index = int(np.argmin(abs(ranking.tp - ranking.positive_weight / 2)))
    negative_median_index = int(np.argmin(abs(ranking.fp - ranking.negative_weight / 2)))
    sensitivity, _, _, _ = _estimate_rates_at_index(sample, ranking, positive_median_index)
    _, specificity, _, _ = _estimate_rates_at_index(sample, ranking, negative_median_index)
    median_rates = Proportions.from_estimates([sensitivity, specificity])
    positive_count, negative_count = median_rates.trial_counts
    t = compute_t_quantile(confidence, median_rates.degrees_of_freedom.min())

    fpr = roc_table["fpr"]
    tpr = roc_table["tpr"]
    fpr_low = compute_lower_score_limit(fpr, negative_count, t)
    fpr_high = compute_upper_score_limit(fpr, negative_count, t)
    tpr_at_fpr_low = np.where(fpr_low > 0, np.minimum(np.interp(fpr_low, fpr, tpr, left=0), tpr), 0)
    tpr_at_fpr_high = np.interp(fpr_high, fpr, tpr)
    tpr_low = compute_lower_score_limit(tpr, positive_count, t)
    tpr_high = compute_upper_score_limit(tpr, positive_count, t)
    low = tpr - np.hypot(tpr - tpr_low, tpr - tpr_at_fpr_low)
    high = tpr + np.hypot(tpr_high - tpr, tpr_at_fpr_high - tpr)
    # A ROC curve is non-decreasing, so make its limits non-decreasing too.
    low = np.minimum.accumulate(low[::-1])[::-1]
    high = np.maximum.accumulate(high)
    return {"tpr_low": np.maximum(low, 0), "tpr_high": np.minimum(high, 1)}
