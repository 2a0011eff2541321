"""The paired difference in one metric between two models, with its interval and p-value."""

import math

import numpy as np

from rocflow.records import Difference, FloatArray
from rocflow.stats.influence import MetricEstimate, compute_dot
from rocflow.stats.intervals import compute_p_value, compute_t_quantile
from rocflow.stats.part_aggregation import (
    MAX_TEST_FOLD_FACTOR,
    AggregatedEstimate,
    combine_degrees_of_freedom,
    compute_fold_factor,
    get_finite_degrees_of_freedom,
)

# A row of the smaller class is equivalent to at most this many binomial trials, however large the
# other class is. Found by simulation.
_TRIALS_PER_ROW = 2.2


def compute_paired_difference(
    first: AggregatedEstimate,
    second: AggregatedEstimate,
    confidence: float,
    use_delong_test: bool,
    has_same_predictions: bool,
) -> Difference:
    """Return `first` minus `second`, with a standard error, an interval and a two-sided p-value.

    `first` and `second` are two models' estimates of one metric on the same rows. `confidence` is
    the level of the interval. By default, the test is a paired t test whose standard error has a
    lower limit for small samples. If `use_delong_test` is true and neither model has folds or
    seeds, the test is DeLong's z test without that limit.

    `has_same_predictions` says that the models' predictions are identical. If that is so or
    DeLong's test is used, a difference of 0 with equal influence values gets the interval [0, 0]
    and the p-value 1.

    The standard error, interval and p-value are NaN if either estimate has a NaN value, a NaN
    variance or no influence values. As an exception, a difference of 0 gets the p-value 1 if only a
    variance is NaN.
    """
    models = (first, second)
    value = first.estimate.value - second.estimate.value
    if first.influence is None or second.influence is None or math.isnan(value):
        return Difference(value, math.nan, math.nan, math.nan, math.nan)
    if math.isnan(first.estimate.variance + second.estimate.variance):
        return Difference(value, math.nan, math.nan, math.nan, math.nan if value else 1.0)
    if any(model.repeat_count or model.seed_count > 1 for model in models):
        use_delong_test = False
    row_variance = _compute_difference_variance(first.influence, second.influence)
    if value == 0 and row_variance == 0 and (use_delong_test or has_same_predictions):
        return Difference(0.0, 0.0, 0.0, 0.0, 1.0)

    row_variance = max(row_variance - first.seed_noise_variance - second.seed_noise_variance, 0)
    row_variance += first.estimate.imputed_variance + second.estimate.imputed_variance
    row_variance *= compute_fold_factor(models, row_variance, MAX_TEST_FOLD_FACTOR)
    seed_variance = first.seed_variance + second.seed_variance
    standard_error = math.sqrt(row_variance + seed_variance)

    # The small-sample corrections change the interval and the test, but not `standard_error`.
    degrees_of_freedom = math.inf
    if not use_delong_test:
        row_variance *= max(first.leverage_factor, second.leverage_factor) ** 2
        min_standard_error = max(_compute_min_standard_error(model.estimate) for model in models)
        row_variance = max(row_variance, min_standard_error**2 - seed_variance)
        row_degrees_of_freedom = min(
            get_finite_degrees_of_freedom(model.estimate.nominal_size) for model in models
        )
        degrees_of_freedom = combine_degrees_of_freedom(
            models, row_variance, row_degrees_of_freedom
        )
    adjusted_error = math.sqrt(row_variance + seed_variance)
    half_width = float(compute_t_quantile(confidence, degrees_of_freedom)) * adjusted_error
    if adjusted_error:
        p_value = float(compute_p_value(value / adjusted_error, degrees_of_freedom))
    else:
        p_value = 1.0 if value == 0 else 0.0
    metric_range = first.estimate.bounds[1] - first.estimate.bounds[0]
    low = max(value - half_width, -metric_range)
    high = min(value + half_width, metric_range)
    return Difference(value, standard_error, low, high, p_value)


def _compute_min_standard_error(estimate: MetricEstimate) -> float:
    """Return a lower limit for the standard error of a paired difference in the metric `estimate`.

    The limit approximates how much the metric changes if one row changes between correct and wrong.
    A limit is needed because a small sample may contain none of the rows on which two models
    disagree.

    The result is the width of `estimate.bounds` divided by `estimate.nominal_size.trial_count`, or
    0 if the width is infinite. If the width is 1, the trial count is first capped at
    `_TRIALS_PER_ROW` times the approximate row count of the smaller class.
    """
    metric_range = estimate.bounds[1] - estimate.bounds[0]
    size = estimate.nominal_size
    if metric_range != 1:
        return metric_range / size.trial_count if math.isfinite(metric_range) else 0.0
    minority_row_count = (size.degrees_of_freedom + 1) * size.trial_count / size.min_trial_count
    return 1 / min(size.trial_count, _TRIALS_PER_ROW * minority_row_count)


def _compute_difference_variance(first: FloatArray, second: FloatArray) -> float:
    """Return the variance of a difference between two models, from their influence values.

    `first` and `second` each have one row per cross-validation repeat, and one column per sampling
    unit or bootstrap resample. The result is the sum of the squared differences, averaged over the
    repeats. An array with one repeat is paired with every repeat of the other array; otherwise
    surplus repeats are ignored.

    If the numbers of columns differ, the values cannot be paired, and the result is the sum of the
    two models' variances.
    """
    if first.shape[1] != second.shape[1]:  # replicates of different folds cannot be paired
        return compute_dot(first, first) / len(first) + compute_dot(second, second) / len(second)
    shared_repeat_count = min(len(first), len(second))
    if shared_repeat_count > 1:  # a single repeat is broadcast instead
        first = first[:shared_repeat_count]
        second = second[:shared_repeat_count]
    differences = np.subtract(first, second, dtype=float)
    return compute_dot(differences, differences) / len(differences)
