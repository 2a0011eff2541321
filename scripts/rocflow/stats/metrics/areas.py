"""Ranking metrics: areas under the one-vs-rest ROC and precision-recall curves."""

from typing import Any

import numpy as np

from rocflow.stats.influence import NominalSampleSize, compute_dot
from rocflow.stats.kernels.threshold_bins import BELOW, POSITIVE, TIED
from rocflow.stats.metrics.definitions import AreaMetric, Metric, MetricValue
from rocflow.stats.ranking import ThresholdCounts
from rocflow.stats.sampling_units import EffectiveSampleSize


def _compute_roc_auc(counts: ThresholdCounts, max_fpr: float) -> MetricValue | None:
    """Return the ROC AUC of the binned scores in `counts`, with its influence values.

    The influence values have the shape of `counts.grid`. Each value is the derivative of the AUC
    with respect to the weight in that bin. Return None if `counts` has no positives or no
    negatives. `max_fpr` is ignored; all `AreaMetric.compute` functions take that parameter.
    """
    pair_weight = counts.positive_weight * counts.negative_weight
    if not pair_weight:
        return None
    # Count the discordant pairs, so that a perfect ranking gives exactly 1 under any weights.
    positives = counts.grid[POSITIVE]
    tied_weight = compute_dot(positives, counts.grid[TIED])
    discordant_weight = compute_dot(positives, counts.negatives_above) + tied_weight / 2
    auc = max((pair_weight - discordant_weight) / pair_weight, 0.0)
    influence = counts.compute_concordant_weights()
    influence[POSITIVE] -= auc * counts.negative_weight
    influence[:POSITIVE] -= auc * counts.positive_weight
    influence *= 1 / pair_weight
    return MetricValue(auc, influence)


def _compute_partial_auc(counts: ThresholdCounts, max_fpr: float) -> MetricValue | None:
    """Return McClish's standardised partial AUC up to the false positive rate `max_fpr`.

    The result also has influence values with the shape of `counts.grid`. Each value is the
    derivative of the metric with respect to the weight in that bin. Return None if `counts` has no
    positives or no negatives.
    """
    positive_weight = counts.positive_weight
    negative_weight = counts.negative_weight
    if not (positive_weight and negative_weight):
        return None
    tpr = counts.tp / positive_weight
    tpr_steps = counts.grid[POSITIVE] / positive_weight
    fpr_steps = counts.grid[TIED] / negative_weight
    remaining_fpr = np.maximum(max_fpr - counts.negatives_above / negative_weight, 0)
    # The fraction of each threshold's ROC segment that lies left of `max_fpr`.
    included_fractions = (remaining_fpr > 0).astype(float)
    np.divide(remaining_fpr, fpr_steps, out=included_fractions, where=fpr_steps > remaining_fpr)
    max_tpr = compute_dot(tpr_steps, included_fractions)

    influence = np.empty_like(counts.grid)
    influence[POSITIVE] = included_fractions * (remaining_fpr - included_fractions * fpr_steps / 2)
    influence[BELOW] = np.minimum(tpr - max_tpr, 0)
    influence[TIED] = included_fractions * (
        tpr - tpr_steps * (1 - included_fractions / 2) - max_tpr
    )
    area_above_curve = compute_dot(tpr_steps, max_fpr - influence[POSITIVE])
    for grid_rows, class_weight in (slice(POSITIVE), negative_weight), (POSITIVE, positive_weight):
        influence_sum = compute_dot(influence[grid_rows], counts.grid[grid_rows])
        influence[grid_rows] -= influence_sum / class_weight
        influence[grid_rows] /= class_weight * max_fpr * (2 - max_fpr)
    return MetricValue(standardize_partial_auc(area_above_curve, max_fpr), influence)


def standardize_partial_auc(area_above_curve: Any, max_fpr: float) -> Any:
    """Return McClish's standardised partial AUC: 0.5 at chance, and 1 for a perfect ranking.

    `area_above_curve` is the area above the ROC curve, between the false positive rates 0 and
    `max_fpr`.
    """
    return 1 - area_above_curve / (max_fpr * (2 - max_fpr))


def _compute_average_precision(counts: ThresholdCounts, max_fpr: float) -> MetricValue | None:
    """Return the average precision of the binned scores in `counts`, without a bias correction.

    The result also has an estimate of the upward small-sample bias, and influence values with the
    shape of `counts.grid`. Each influence value is the derivative of the metric with respect to the
    weight in that bin. Return None if `counts` has no positives. `max_fpr` is ignored; all
    `AreaMetric.compute` functions take that parameter.
    """
    if not counts.positive_weight:
        return None
    positives = counts.grid[POSITIVE, :-1]
    tp = counts.tp[:-1]
    fp = counts.fp[:-1]
    # The rows of `influence` are also buffers, since a micro average has a threshold for every row.
    influence = np.zeros(counts.grid.shape)
    buffer = influence[BELOW, 1:]

    predicted_positives = np.add(tp, fp, out=buffer)
    precision = np.divide(tp, predicted_positives, out=influence[POSITIVE, :-1])
    precision_rates = np.divide(positives, predicted_positives, out=influence[TIED, :-1])
    value = min(compute_dot(positives, precision) / counts.positive_weight, 1.0)

    # Each positive counts towards its own precision, which biases small classes upwards.
    row_weight = counts.typical_positive_weight
    buffer -= row_weight
    leave_one_out_fdr = np.divide(fp, np.maximum(buffer, row_weight, out=buffer), out=buffer)
    bias = compute_dot(precision_rates, leave_one_out_fdr) * row_weight / counts.positive_weight

    # At every threshold up to its score, a negative lowers the precision and a positive raises it.
    precision_losses = np.cumsum(np.multiply(precision_rates, precision, out=buffer), out=buffer)
    positive_influence = precision  # updated in place
    positive_influence += np.cumsum(precision_rates, out=precision_rates)
    positive_influence -= precision_losses
    positive_influence -= value
    influence[TIED, :-1] = np.negative(precision_losses, out=buffer)
    influence *= 1 / counts.positive_weight
    return MetricValue(value, influence, bias)


def _compute_newcombe_size(
    value: float,
    positives: EffectiveSampleSize,
    negatives: EffectiveSampleSize,
    max_fpr: float = 1.0,
) -> NominalSampleSize:
    """Return the number of trials at which a binomial proportion varies as much as an AUC.

    The AUC equals `value`, and its variance is Newcombe's formula for the class sizes `positives`
    and `negatives`. For a partial AUC, the number of negatives is multiplied by the false positive
    rate `max_fpr`, with a minimum of 1.

    In the result, `trial_count` is computed from the numbers of rows, and `min_trial_count` from
    the numbers of sampling units. `degrees_of_freedom` is the minimum over the two classes.
    """

    def count_trials(m: float, n: float) -> float:
        shape = (1 - value) / (2 - value) + value / (1 + value)
        return m * n / (1 + ((m + n) / 2 - 1) * shape)

    return NominalSampleSize(
        count_trials(positives.row_count, max(negatives.row_count * max_fpr, 1)),
        count_trials(
            positives.effective_unit_count, max(negatives.effective_unit_count * max_fpr, 1)
        ),
        min(positives.degrees_of_freedom, negatives.degrees_of_freedom),
    )


def _compute_auc_size(
    value: float, positives: EffectiveSampleSize, negatives: EffectiveSampleSize, max_fpr: float
) -> NominalSampleSize:
    """Return the number of trials at which a binomial proportion varies as much as a full AUC.

    The AUC equals `value`, and `positives` and `negatives` are the sizes of the two classes. This
    function calls `_compute_newcombe_size`, and ignores `max_fpr`.
    """
    return _compute_newcombe_size(value, positives, negatives)


def get_positive_class_size(
    value: float, positives: EffectiveSampleSize, negatives: EffectiveSampleSize, max_fpr: float
) -> NominalSampleSize:
    """Return the size of the positive class, `positives`, as a `NominalSampleSize`.

    This is the sample size of a metric that is a mean over the positive rows, such as average
    precision. `value`, `negatives` and `max_fpr` are ignored; all `AreaMetric.compute_nominal_size`
    functions take those parameters.
    """
    return NominalSampleSize(
        positives.row_count, positives.effective_unit_count, positives.degrees_of_freedom
    )


ROC_AUC = AreaMetric(
    name="roc_auc",
    label="AUC",
    chance=0.5,
    compute=_compute_roc_auc,
    compute_nominal_size=_compute_auc_size,
)
METRICS: list[Metric] = [
    ROC_AUC,
    AreaMetric(
        name="partial_auc",
        label="Partial AUC",
        chance=0.5,
        compute=_compute_partial_auc,
        compute_nominal_size=_compute_newcombe_size,
        needs_max_fpr=True,
    ),
    AreaMetric(
        name="average_precision",
        label="Average precision",
        compute=_compute_average_precision,
        compute_nominal_size=get_positive_class_size,
    ),
]
