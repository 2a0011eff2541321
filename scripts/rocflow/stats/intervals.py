"""Confidence intervals from estimates and their variances. docs/methods.md has the formulas."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import stdtr, stdtrit

from rocflow.records import FloatArray, Part, Table
from rocflow.stats.influence import MetricEstimate, collect_attribute
from rocflow.stats.metrics import METRICS
from rocflow.stats.sampling_units import SamplingUnits
from rocflow.stats.settings import MetricId, Settings

# The next four constants were chosen by simulation, and benchmarks/coverage_study.py checks them.
# The variance sample size at which the observed and the nominal variance have equal weight.
_PRIOR_SAMPLE_SIZE = 6
# The degrees of freedom of the nominal variance.
_PRIOR_DEGREES_OF_FREEDOM = 10
# The number of errors at which the assumed correlation within a group falls from 1 to 0.5.
_HALF_CORRELATION_ERROR_COUNT = 5
# The number of groups at which half of that number of errors suffices.
_HALF_CORRELATION_GROUP_COUNT = 7

_MAX_POISSON_EVENT_COUNT = 3.5


def compute_t_quantile(confidence: float, degrees_of_freedom: Any = math.inf) -> Any:
    """Return the critical value of Student's t for a two-sided confidence interval.

    `confidence` is the confidence level, such as 0.95. `degrees_of_freedom` is a number or an
    array, and a value below 1 is treated as 1. The default of infinity gives the critical value of
    the normal distribution.
    """
    return -stdtrit(np.maximum(degrees_of_freedom, 1), (1 - confidence) / 2)


def compute_p_value(t: Any, degrees_of_freedom: Any = math.inf) -> Any:
    """Return the two-sided p-value of the statistic `t` under Student's t distribution.

    Both arguments may be numbers or arrays. A `degrees_of_freedom` below 1 is treated as 1, and the
    default of infinity gives the normal distribution.
    """
    return 2 * stdtr(np.maximum(degrees_of_freedom, 1), -np.abs(t))


def compute_wilson_interval(
    proportion: Any, trial_count: Any, z: Any
) -> tuple[FloatArray, FloatArray]:
    """Return the lower and upper Wilson limits for a `proportion` of `trial_count` trials.

    `z` is the critical value. The arguments may be arrays, and `trial_count` need not be an
    integer.
    """
    centre = proportion * trial_count + z * z / 2
    half_width = z * np.sqrt(trial_count * proportion * (1 - proportion) + z * z / 4)
    low = (centre - half_width) / (trial_count + z * z)
    high = (centre + half_width) / (trial_count + z * z)
    return np.where(proportion == 0, 0.0, low), np.where(proportion == 1, 1.0, high)


def compute_lower_score_limit(proportion: Any, trial_count: Any, z: Any) -> FloatArray:
    """Return the lower confidence limit of a binomial `proportion` from `trial_count` trials.

    The result is Wilson's score limit for the critical value `z`, such as 1.96. `proportion` is
    first clipped to [0, 1]. Wilson's limit is too high for very few events, so if `proportion *
    trial_count` is below `_MAX_POISSON_EVENT_COUNT`, the result is the minimum of Wilson's limit
    and an approximate Poisson limit.
    """
    proportion = np.clip(proportion, 0, 1)
    wilson_limit, _ = compute_wilson_interval(proportion, trial_count, z)
    event_count = np.maximum(proportion * trial_count, 1e-9)
    cube_root_ratio = 1 - 1 / (9 * event_count) - z / (3 * np.sqrt(event_count))
    poisson_limit = proportion * np.maximum(cube_root_ratio, 0) ** 3
    return np.where(
        event_count < _MAX_POISSON_EVENT_COUNT,
        np.minimum(wilson_limit, poisson_limit),
        wilson_limit,
    )


def compute_upper_score_limit(proportion: Any, trial_count: Any, z: Any) -> FloatArray:
    """Return the upper confidence limit for a `proportion` of `trial_count` trials.

    This is 1 minus `compute_lower_score_limit` of `1 - proportion`, at the critical value `z`.
    """
    return 1 - compute_lower_score_limit(1 - proportion, trial_count, z)


@dataclass(frozen=True)
class Proportions:
    """Estimates rescaled to [0, 1], each with the binomial trial count of equal variance."""

    values: FloatArray
    trial_counts: FloatArray
    degrees_of_freedom: FloatArray
    positive_bias: FloatArray  # how much too high each value may be
    negative_bias: FloatArray  # how much too low it may be

    @classmethod
    def from_estimates(cls, estimates: Sequence[MetricEstimate]) -> Proportions:
        """Express each of `estimates` as a binomial proportion with an effective number of trials.

        Each value is rescaled from the estimate's `bounds` to [0, 1]. The number of trials is that
        of a proportion with the same variance. That variance is a weighted mean of the observed
        variance and the variance that `nominal_size` implies, but is at least the observed
        variance. The observed variance gets more weight as the estimate's `variance_sample_size`
        grows.

        Finite degrees of freedom are capped by a limit that grows with `variance_sample_size`.
        `positive_bias` is increased if groups contain several rows.
        """
        variances = collect_attribute(estimates, "variance")
        sample_sizes = collect_attribute(estimates, "variance_sample_size")
        positive_bias = collect_attribute(estimates, "positive_bias")
        lower_bounds, upper_bounds = collect_attribute(estimates, "bounds").T
        nominal_trials = collect_attribute(estimates, "nominal_size.trial_count")
        min_trials = collect_attribute(estimates, "nominal_size.min_trial_count")
        nominal_df = collect_attribute(estimates, "nominal_size.degrees_of_freedom")
        # A binomial proportion has no variance to estimate, and keeps the normal quantile.
        max_df = _PRIOR_DEGREES_OF_FREEDOM + 2 * sample_sizes
        df = np.where(np.isinf(nominal_df), nominal_df, np.minimum(nominal_df, max_df))

        with np.errstate(divide="ignore", invalid="ignore"):
            ranges = upper_bounds - lower_bounds
            values = np.clip((collect_attribute(estimates, "value") - lower_bounds) / ranges, 0, 1)
            bernoulli_variances = values * (1 - values)
            informative_mask = (variances > 1e-24) & (bernoulli_variances > 1e-14)
            # A relative variance is divided by p (1 - p), so it is the inverse of a trial count.
            observed_relative = np.where(
                informative_mask, variances / ranges**2 / bernoulli_variances, 0
            )
            error_counts = np.where(informative_mask, bernoulli_variances / observed_relative, 0)
            # Assume that the rows of a group are perfectly correlated, until enough errors are
            # observed to show otherwise.
            prior_error_counts = (
                _HALF_CORRELATION_ERROR_COUNT
                * min_trials
                / (min_trials + _HALF_CORRELATION_GROUP_COUNT)
            )
            max_inflation = 1 / min_trials - 1 / nominal_trials
            inflation = max_inflation * prior_error_counts / (prior_error_counts + error_counts)
            nominal_relative = 1 / nominal_trials + inflation
            observed_weights = np.where(
                informative_mask, sample_sizes / (sample_sizes + _PRIOR_SAMPLE_SIZE), 0
            )
            blended_relative = (
                observed_weights * observed_relative + (1 - observed_weights) * nominal_relative
            )
            trial_counts = 1 / np.maximum(blended_relative, observed_relative)
            # Correlation within groups increases the bias, and faster than it does the variance.
            clipped_trials = np.clip(trial_counts, min_trials, nominal_trials)
            positive_bias *= nominal_trials / np.sqrt(clipped_trials * min_trials)
        negative_bias = collect_attribute(estimates, "negative_bias")
        return cls(values, trial_counts, df, positive_bias, negative_bias)

    def compute_limits(self, confidence: float) -> tuple[FloatArray, FloatArray]:
        """Return arrays of the lower and the upper confidence limit of each proportion.

        The limits are those of `compute_lower_score_limit` and `compute_upper_score_limit`, with
        the critical value of Student's t at the level `confidence`. To allow for bias, the lower
        limit is computed from `values - positive_bias`, and the upper limit from `values +
        negative_bias`.
        """
        t = compute_t_quantile(confidence, self.degrees_of_freedom)
        with np.errstate(divide="ignore", invalid="ignore"):
            return (
                compute_lower_score_limit(self.values - self.positive_bias, self.trial_counts, t),
                compute_upper_score_limit(self.values + self.negative_bias, self.trial_counts, t),
            )


def compute_intervals(estimates: Sequence[MetricEstimate], confidence: float) -> FloatArray:
    """Return an array of shape (4, len(estimates)) with a confidence interval for each estimate.

    The four rows are the values, the standard errors, the lower limits and the upper limits.
    `confidence` is the confidence level, such as 0.95.

    An estimate with finite `bounds` gets the score interval of `Proportions.compute_limits`,
    rescaled to those bounds and widened if necessary to contain the value. Any other estimate gets
    the value plus or minus the standard error times Student's critical value. The limits of such an
    estimate are NaN if its standard error is 0 or NaN.
    """
    values = collect_attribute(estimates, "value")
    standard_errors = np.sqrt(collect_attribute(estimates, "variance"))
    lower_bounds, upper_bounds = collect_attribute(estimates, "bounds").T
    ranges = upper_bounds - lower_bounds
    proportions = Proportions.from_estimates(estimates)
    with np.errstate(invalid="ignore"):
        relative_low, relative_high = proportions.compute_limits(confidence)
        low = lower_bounds + ranges * relative_low
        high = lower_bounds + ranges * relative_high
    unbounded_mask = np.isinf(ranges)
    if unbounded_mask.any():
        t = compute_t_quantile(confidence, proportions.degrees_of_freedom)
        half_widths = np.where(standard_errors > 0, t * standard_errors, np.nan)
        low = np.where(unbounded_mask, np.maximum(values - half_widths, lower_bounds), low)
        high = np.where(unbounded_mask, np.minimum(values + half_widths, upper_bounds), high)
    return np.array([values, standard_errors, np.minimum(low, values), np.maximum(high, values)])


def compute_percentile_interval(
    replicates: FloatArray, confidence: float
) -> tuple[float, float, float]:
    """Return the (standard deviation, lower limit, upper limit) of bootstrap `replicates`.

    The limits are the percentiles that enclose the central fraction `confidence` of the replicates,
    rounded outwards. Non-finite replicates are ignored. All three results are NaN if fewer than two
    replicates are finite.
    """
    sorted_values = np.sort(replicates[np.isfinite(replicates)])
    if len(sorted_values) < 2:
        return math.nan, math.nan, math.nan
    tail_index = max(math.ceil((len(sorted_values) + 1) * (1 - confidence) / 2 - 1e-9) - 2, 0)
    standard_deviation = float(sorted_values.std(ddof=1))
    return (
        standard_deviation,
        float(sorted_values[tail_index]),
        float(sorted_values[-1 - tail_index]),
    )


@dataclass(frozen=True)
class SamplingDesign:
    """The departures from simple random sampling that an interval allows for.

    The field names and their order are released: they are the prefixes in the `method` column.
    """

    grouped: bool = False
    weighted: bool = False
    folds: bool = False
    seeds: bool = False

    @classmethod
    def from_parts(cls, parts: Sequence[Part]) -> SamplingDesign:
        """Return the `SamplingDesign` of one model's `parts`.

        `grouped` is true if the rows have groups. `weighted` is true if the nonzero row weights of
        any part are unequal. `folds` is true if `parts` contain more than one (fold, repeat) pair.
        `seeds` is true if `parts` contain more than one seed.
        """
        units = (SamplingUnits(None, len(part.labels), part.weights) for part in parts)
        return cls(
            grouped=parts[0].groups is not None,
            weighted=any(part_units.has_unequal_weights for part_units in units),
            folds=len({(part.id.fold, part.id.repeat) for part in parts}) > 1,
            seeds=len({part.id.seed for part in parts}) > 1,
        )

    def format_method(self, method: str) -> str:
        """Return the interval name `method`, prefixed with the name of each field that is true.

        For example, "score" becomes "grouped-folds-score" if only `grouped` and `folds` are true.
        """
        prefixes = [name for name, is_set in vars(self).items() if is_set]
        return "-".join([*prefixes, method])


def build_interval_columns(
    estimates: Mapping[MetricId, MetricEstimate], settings: Settings, design: SamplingDesign
) -> Table:
    """Return the columns `value`, `se`, `low`, `high` and `method`, with a row per estimate.

    `se` is the standard error, and `low` and `high` are the confidence limits. By default, a row
    has the analytic interval that `_select_method` chooses from `settings` and `design`. `method`
    names the interval, or is "" if the limits are NaN.

    If an estimate has bootstrap replicates whose percentile interval has a nonzero width, the row
    gets that interval instead, widened to contain the value. The standard deviation of the
    replicates then replaces `se`, except for `roc_auc`. The replicates are ignored if the estimate
    has influence values but a NaN variance, as for a class with one sampling unit.
    """
    values, se, low, high = compute_intervals(list(estimates.values()), settings.confidence)
    methods = np.array(
        [
            _select_method(metric_id, estimate, settings, design)
            for metric_id, estimate in estimates.items()
        ],
        dtype=object,
    )
    z = compute_t_quantile(settings.confidence)

    wilson_mask = methods == "wilson"
    trial_counts = collect_attribute(estimates.values(), "nominal_size.trial_count")
    low[wilson_mask], high[wilson_mask] = compute_wilson_interval(
        values[wilson_mask], trial_counts[wilson_mask], z
    )

    normal_mask = np.array([method.endswith(("delong", "obuchowski")) for method in methods])
    low[normal_mask] = np.clip(values - z * se, 0, 1)[normal_mask]
    high[normal_mask] = np.clip(values + z * se, 0, 1)[normal_mask]

    for row_index, (metric_id, estimate) in enumerate(estimates.items()):
        # A class with a single unit has no variance, whatever its replicates suggest.
        has_singleton_class = estimate.get_influence and math.isnan(estimate.variance)
        if estimate.replicates is None or has_singleton_class:
            continue
        bootstrap_se, bootstrap_low, bootstrap_high = compute_percentile_interval(
            estimate.replicates, settings.confidence
        )
        # Identical replicates, as at an AUC of 1, are uninformative: the default interval remains.
        if bootstrap_high - bootstrap_low > 1e-12 * abs(bootstrap_high):
            low[row_index] = np.minimum(bootstrap_low, values[row_index])
            high[row_index] = np.maximum(bootstrap_high, values[row_index])
            if metric_id.metric != "roc_auc":
                se[row_index] = bootstrap_se
            methods[row_index] = design.format_method("bootstrap")
    methods[np.isnan(low)] = ""
    return {"value": values, "se": se, "low": low, "high": high, "method": methods}


def _select_method(
    metric_id: MetricId, estimate: MetricEstimate, settings: Settings, design: SamplingDesign
) -> str:
    """Return the name of the analytic confidence interval to use for `metric_id`.

    If the metric is `roc_auc` and `design` has neither folds nor seeds, the name is "obuchowski"
    for grouped rows and "delong" for other rows. The prefix "weighted-" is added if
    `design.weighted` is true, and the suffix "-score" is added unless `settings.intervals` is
    "delong".

    Otherwise the name is "wald" if `estimate.bounds` are infinite, "wilson" for an unaveraged
    proportion if every field of `design` is false, and "score" in all other cases. The names of the
    true fields of `design` are added as prefixes, as in "grouped-folds-score".
    """
    if metric_id.metric == "roc_auc" and not (design.folds or design.seeds):
        variance_method = "obuchowski" if design.grouped else "delong"
        method = replace(design, grouped=False).format_method(variance_method)
        return method if settings.intervals == "delong" else f"{method}-score"
    if math.isinf(estimate.bounds[1] - estimate.bounds[0]):
        return design.format_method("wald")
    metric = METRICS.get(metric_id.metric)
    is_proportion = metric is not None and metric.is_proportion and not metric_id.average
    if is_proportion and design == SamplingDesign():
        return "wilson"
    return design.format_method("score")
