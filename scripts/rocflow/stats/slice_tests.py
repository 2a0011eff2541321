"""Tests whether a slice's metrics differ from those of the other slices of its variable."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import rel_entr

from rocflow.records import FloatArray, Table
from rocflow.stats.comparison import adjust_holm
from rocflow.stats.influence import MetricEstimate
from rocflow.stats.intervals import Proportions, compute_p_value
from rocflow.stats.settings import MetricId
from rocflow.stats.tables import build_table, concatenate_tables


def build_slice_tests_table(
    estimates: Mapping[MetricId, MetricEstimate], row_counts: Mapping[str, int], confidence: float
) -> Table | None:
    """Test whether each slice's metrics differ from those of the other slices of its variable.

    The `slice` field of each key of `estimates` names a slice, such as "site=north". `row_counts`
    maps each slice name to its number of rows. An estimate is tested only if its bounds are 0 and
    1, and neither its value nor its variance is NaN.

    Return the `slice_tests` table, or None if no variable has two slices with such estimates of the
    same metric. `confidence` is the level of the intervals. The p-values of each metric are
    Holm-adjusted together.

    A slice is compared with the mean of the other slices' values, weighted by `row_counts`. The
    other slices' rows are not pooled, because a pooled AUC would include pairs of rows from
    different slices.
    """
    # The testable estimates by metric and variable, and then by slice.
    families: dict[tuple[str, str], dict[str, MetricEstimate]] = defaultdict(dict)
    for metric_id, estimate in estimates.items():
        is_defined = not math.isnan(estimate.value + estimate.variance)
        if is_defined and tuple(estimate.bounds) == (0, 1):
            variable, _, _ = metric_id.slice.partition("=")
            families[metric_id.metric, variable][metric_id.slice] = estimate
    tables = []
    for (metric, _), slice_estimates in families.items():
        if len(slice_estimates) > 1:
            slice_row_counts = [row_counts[name] for name in slice_estimates]
            columns = _compare_with_other_slices(
                list(slice_estimates.values()), slice_row_counts, confidence
            )
            tables.append(build_table({"slice": list(slice_estimates), "metric": metric} | columns))
    if not tables:
        return None

    tests = concatenate_tables(tables)
    adjusted_p_values = np.empty(len(tests["p_value"]))
    for metric in set(tests["metric"]):
        metric_mask = tests["metric"] == metric
        adjusted_p_values[metric_mask] = adjust_holm(tests["p_value"][metric_mask].tolist())
    return tests | {"p_adjusted": adjusted_p_values}


def _compare_with_other_slices(
    estimates: Sequence[MetricEstimate], row_counts: list[int], confidence: float
) -> Table:
    """Return table columns that compare each slice's estimate with the mean of the other slices.

    `estimates` and `row_counts` have one element for each slice of a variable. The column `rest` is
    the mean of the other slices' values, weighted by `row_counts`, and `difference` is `value`
    minus `rest`. `low` and `high` are Newcombe's limits for the difference, at the level
    `confidence`. `p_value` comes from a likelihood-ratio test, and is not adjusted for multiple
    testing.
    """
    slices = Proportions.from_estimates(estimates)
    rest = _average_other_slices(slices, np.array(row_counts, dtype=float))
    low, high = slices.compute_limits(confidence)
    rest_low, rest_high = rest.compute_limits(confidence)
    differences = slices.values - rest.values
    degrees_of_freedom = np.minimum(slices.degrees_of_freedom, rest.degrees_of_freedom)
    return {
        "rows": np.array(row_counts),
        "value": slices.values,
        "rest": rest.values,
        "difference": differences,
        "low": differences - np.hypot(slices.values - low, rest_high - rest.values),
        "high": differences + np.hypot(high - slices.values, rest.values - rest_low),
        "p_value": compute_p_value(_compute_root_g_statistic(slices, rest), degrees_of_freedom),
    }


def _average_other_slices(slices: Proportions, row_counts: FloatArray) -> Proportions:
    """Return, for each proportion in `slices`, the weighted mean of all the other proportions.

    `row_counts` has the number of rows of each slice, which is its weight. In the result,
    `trial_counts` and `degrees_of_freedom` (by Satterthwaite's formula) describe the precision of
    each mean. The two bias fields are averaged with the same weights.
    """

    def sum_others(values: FloatArray) -> FloatArray:
        return np.asarray(np.maximum(values.sum() - values, 0))

    def average_others(values: FloatArray) -> FloatArray:
        return sum_others(row_counts * values) / sum_others(row_counts)

    variances = row_counts**2 / slices.trial_counts
    with np.errstate(divide="ignore"):
        satterthwaite_terms = variances**2 / np.maximum(slices.degrees_of_freedom, 1)
        degrees_of_freedom = sum_others(variances) ** 2 / sum_others(satterthwaite_terms)
    return Proportions(
        values=np.minimum(average_others(slices.values), 1),
        trial_counts=sum_others(row_counts) ** 2 / sum_others(variances),
        degrees_of_freedom=degrees_of_freedom,
        positive_bias=average_others(slices.positive_bias),
        negative_bias=average_others(slices.negative_bias),
    )


def _compute_root_g_statistic(first: Proportions, second: Proportions) -> FloatArray:
    """Return the square root of the likelihood-ratio (G) statistic for `first` versus `second`.

    The null hypothesis is that two binomial proportions are equal, and each element of `first` is
    tested against the corresponding element of `second`. Before the test, each value is moved
    towards the other value: down by at most its `positive_bias`, or up by at most its
    `negative_bias`. The statistic is therefore 0 if the biases can explain the whole difference.
    """

    def move_within_bias(proportions: Proportions, targets: FloatArray) -> FloatArray:
        low = proportions.values - proportions.positive_bias
        high = proportions.values + proportions.negative_bias
        return np.clip(targets, low, high)

    first_values = move_within_bias(first, second.values)
    second_values = move_within_bias(second, first_values)
    event_counts = first_values * first.trial_counts + second_values * second.trial_counts
    pooled = np.clip(event_counts / (first.trial_counts + second.trial_counts), 1e-15, 1 - 1e-15)

    def compute_deviance(values: FloatArray, trial_counts: FloatArray) -> FloatArray:
        divergence = rel_entr(values, pooled) + rel_entr(1 - values, 1 - pooled)
        return np.asarray(2 * trial_counts * divergence)

    deviance = compute_deviance(first_values, first.trial_counts)
    deviance += compute_deviance(second_values, second.trial_counts)
    return np.asarray(np.sqrt(np.maximum(deviance, 0)))
