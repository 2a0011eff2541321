"""Selects the sampling unit of dated rows: the row, the day, or a block of consecutive days.

docs/methods.md has the formulas, and benchmarks/simulation/days.py measures their coverage.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc, ndtr

from rocflow.records import Finding, FloatArray, IntArray, Part
from rocflow.stats.estimation import estimate_metrics
from rocflow.stats.influence import UNDEFINED_ESTIMATE, compute_dot
from rocflow.stats.part_aggregation import PartAggregator
from rocflow.stats.row_subsets import get_row_indices
from rocflow.stats.sample import Sample
from rocflow.stats.settings import HEADLINE_METRICS, Settings, get_headline_id

MIN_BLOCKS = 5  # with fewer, Student's quantile makes an interval uninformative
MIN_DAYS_FOR_BLOCKS = 2 * MIN_BLOCKS
_ALPHA = 0.05  # for the AUC
_MAX_ALPHA = 0.1  # for the AUC on few days
_STRICT_ALPHA = 0.01  # for each other headline metric, and for the finding
_AUTOCORRELATION_ALPHA = 0.25  # given that days differ
_MAX_VARIANCE_BIAS = 0.1  # the share of the variance that correlation across blocks may hide
_MAX_AUTOCORRELATION = 0.95


@dataclass(frozen=True)
class TimeBlocks:
    """The grouping of dated rows into blocks of consecutive days that count as independent.

    `block_count` is 0 if rows are not grouped by time, and equals `day_count` for single days.
    """

    block_count: int = 0
    day_count: int = 0
    has_too_few_days: bool = False  # for the dependence that was detected

    def list_findings(self) -> list[Finding]:
        """Return a list with one `few-days` finding if `has_too_few_days`, or else [].

        The finding warns that the metrics vary over time, and says which variation the confidence
        intervals do not allow for.
        """
        if not self.has_too_few_days:
            return []
        if not self.block_count:
            limitation = "treat rows as independent, and exclude the variation between days"
        elif self.block_count == self.day_count:
            limitation = "treat days as independent, and exclude effects that last several days"
        else:
            length = self.day_count // self.block_count
            limitation = (
                f"treat {self.block_count} blocks of about {length} days as independent, and"
                " exclude effects that last longer than a block"
            )
        message = (
            "The metrics vary over time by more than chance, and the validation rows have only"
            f" {self.day_count:,} days. Intervals, tests and gates {limitation}. Validate on a"
            " longer period to include that variation."
        )
        return [Finding("few-days", message)]


@dataclass(frozen=True)
class DatedInfluence:
    """Each row's day, group and influence on every defined metric of `HEADLINE_METRICS`."""

    by_metric: Mapping[str, FloatArray]
    day_indices: IntArray  # consecutive, from 0
    group_indices: IntArray | None  # likewise; each group is within one day

    def subtract_influence(self, other: DatedInfluence) -> DatedInfluence:
        """Return a copy whose influence values are those of `self` minus those of `other`.

        `self` and `other` must describe the same rows. The result has only the metrics that occur
        in both.
        """
        differences = {
            metric: values - other.by_metric[metric]
            for metric, values in self.by_metric.items()
            if metric in other.by_metric
        }
        return replace(self, by_metric=differences)


def compute_dated_influence(parts: Sequence[Part]) -> DatedInfluence | None:
    """Return the day, the group and the influence values of each distinct row in `parts`.

    There is one array of influence values for each of `HEADLINE_METRICS` that is defined. The
    values are averaged over the cross-validation repeats and the seeds. Return None if `parts` is
    empty, if any part has no rows or no dates, or if any group has rows on more than one day.
    """
    days = [part.days for part in parts if part.days is not None]
    if not parts or len(days) < len(parts) or not all(map(len, days)):
        return None
    _, row_order = np.unique(np.concatenate(list(map(get_row_indices, parts))), return_index=True)
    day_indices = _factorize_codes(np.concatenate(days)[row_order])
    groups = [part.groups for part in parts if part.groups is not None]
    group_indices = None
    if groups:
        group_indices = _factorize_codes(np.concatenate(groups)[row_order])
        if (_get_group_days(group_indices, day_indices)[group_indices] != day_indices).any():
            return None

    ungrouped_parts = [replace(part, groups=None) for part in parts]
    positive_class = parts[0].layout.positive_name
    metric_ids = [get_headline_id(name, positive_class) for name in HEADLINE_METRICS]
    part_estimates = [
        estimate_metrics(Sample.from_part(part), Settings(), metric_ids) for part in ungrouped_parts
    ]
    aggregator = PartAggregator.from_parts(ungrouped_parts)
    by_metric = {}
    for metric_id in metric_ids:
        aggregate = aggregator.aggregate_estimates(
            [estimates.get(metric_id, UNDEFINED_ESTIMATE) for estimates in part_estimates]
        )
        if aggregate.influence is not None:
            by_metric[metric_id.metric] = aggregate.influence.mean(axis=0).astype(np.float32)
    return DatedInfluence(by_metric, day_indices, group_indices)


def select_blocks(influence: DatedInfluence | None) -> TimeBlocks:
    """Decide whether to group dated rows into blocks of consecutive days, and into how many blocks.

    Each metric in `influence` is tested for variation between days, and proposes a number of
    blocks. The result's `block_count` is the smallest nonzero proposal. `block_count` is 0, which
    means no grouping by time, if `influence` is None, if there are fewer than `MIN_BLOCKS` days, or
    if no metric varies significantly over time.

    The result's `has_too_few_days` is true if, for any metric, there are too few days for the
    intervals to allow for the detected variation.
    """
    if influence is None:
        return TimeBlocks()
    day_count = int(influence.day_indices.max()) + 1
    if day_count < 2:
        return TimeBlocks()
    selections = [
        _select_for_metric(values.astype(float), influence, day_count, metric == "roc_auc")
        for metric, values in influence.by_metric.items()
    ]
    block_counts = [blocks.block_count for blocks in selections if blocks.block_count]
    has_too_few_days = any(blocks.has_too_few_days for blocks in selections)
    return TimeBlocks(min(block_counts, default=0), day_count, has_too_few_days)


def select_paired_blocks(first: DatedInfluence | None, second: DatedInfluence | None) -> TimeBlocks:
    """Decide how to group dated rows into blocks of days for a paired test of two models.

    `first` and `second` are the models' influence values on the same rows. `select_blocks` is
    applied to `first`, to `second` and to their difference, and the result with the smallest
    nonzero `block_count` is returned. If either argument is None, or all three results have a
    `block_count` of 0, the returned `block_count` is 0, which means no grouping by time.
    """
    if first is None or second is None:
        return TimeBlocks()
    candidates = map(select_blocks, [first.subtract_influence(second), first, second])
    grouped = [blocks for blocks in candidates if blocks.block_count]
    return min(grouped, key=lambda blocks: blocks.block_count, default=TimeBlocks())


def group_by_blocks(parts: Sequence[Part], block_count: int) -> list[Part]:
    """Return copies of `parts` whose `groups` are `block_count` blocks of consecutive days.

    Existing groups are replaced. If `block_count` is 0, the parts are returned unchanged.
    """
    if not block_count:
        return list(parts)
    part_days = [part.days for part in parts if part.days is not None]
    distinct_days = np.unique(np.concatenate(part_days))
    return [
        replace(part, groups=distinct_days.searchsorted(days) * block_count // len(distinct_days))
        for part, days in zip(parts, part_days, strict=True)
    ]


def _select_for_metric(
    values: FloatArray, influence: DatedInfluence, day_count: int, is_primary: bool
) -> TimeBlocks:
    """Decide how many blocks of consecutive days one metric needs as its sampling units.

    `values` has each row's influence on the metric. `influence` supplies each row's day and group,
    and `day_count` is the number of distinct days. `is_primary` is true for the AUC, and selects
    higher significance levels, so that weaker effects are detected.

    The result's `block_count` is `day_count` if there are at least `MIN_BLOCKS` days and `values`
    differ significantly between days. Otherwise `block_count` is 0, which means no grouping by
    time. However, if there are at least `MIN_DAYS_FOR_BLOCKS` days and consecutive days are
    significantly correlated, each block spans several days. Stronger correlation then gives fewer
    blocks, down to `MIN_BLOCKS`.

    The result's `has_too_few_days` is true if there are too few days for the intervals to allow for
    the detected variation.
    """
    # A test on few days has little power, and a missed effect costs more than a false one.
    alpha = min(max(1.5 / day_count, _ALPHA), _MAX_ALPHA) if is_primary else _STRICT_ALPHA
    variance_ratio, row_p_value = _test_day_effects(values, influence.day_indices)
    p_value = row_p_value
    if influence.group_indices is not None:
        group_days = _get_group_days(influence.group_indices, influence.day_indices)
        _, p_value = _test_day_effects(np.bincount(influence.group_indices, values), group_days)
    is_significant = p_value < _STRICT_ALPHA
    if day_count < MIN_BLOCKS:
        return TimeBlocks(0, day_count, is_significant)
    block_count = day_count if p_value < alpha else 0
    if day_count < MIN_DAYS_FOR_BLOCKS:
        return TimeBlocks(block_count, day_count, is_significant)

    autocorrelation, serial_p_value = _test_autocorrelation(values, influence.day_indices)
    if row_p_value >= alpha:
        serial_alpha = _STRICT_ALPHA / len(HEADLINE_METRICS)
    else:
        serial_alpha = _AUTOCORRELATION_ALPHA if is_primary else _STRICT_ALPHA
    if serial_p_value >= serial_alpha:
        return TimeBlocks(block_count, day_count)
    # The sampling noise of rows attenuates the autocorrelation of the days' effects.
    effect_share = max(1 - 1 / max(variance_ratio, 1), autocorrelation)
    rho = min(autocorrelation / effect_share, _MAX_AUTOCORRELATION)
    block_length = max(math.ceil(2 * rho / (1 - rho**2) / _MAX_VARIANCE_BIAS), 2)
    block_count = day_count // block_length
    return TimeBlocks(max(block_count, MIN_BLOCKS), day_count, 2 * block_count < MIN_BLOCKS)


def _test_day_effects(values: FloatArray, day_indices: IntArray) -> tuple[float, float]:
    """Test whether the mean of `values` differs between days by more than chance.

    `day_indices` has the zero-based day of each value. Return two numbers: the between-day sum of
    squares divided by its expectation under no day effect, and the one-sided p-value. Both numbers
    are 1 if `values` are constant or each day has only one value.

    The null distribution is a scaled chi-squared distribution that approximates the statistic's
    mean and variance over permutations of `values`, which allows for heavy tails.
    """
    day_sizes = np.bincount(day_indices)
    unit_count = len(values)
    day_count = len(day_sizes)
    centered = values - values.mean()
    variance = compute_dot(centered, centered) / unit_count
    if unit_count == day_count or variance < 1e-30:
        return 1.0, 1.0
    statistic = float((np.bincount(day_indices, centered) ** 2 / day_sizes).sum()) / variance
    excess_kurtosis = max(float(np.mean(centered**4)) / variance**2 - 3, 0)
    null_mean = (day_count - 1) * unit_count / (unit_count - 1)
    null_variance = 2 * (day_count - 1) * (unit_count - day_count) / unit_count
    null_variance += excess_kurtosis * max(
        float((1 / day_sizes).sum()) - day_count**2 / unit_count, 0
    )
    scale = null_variance / (2 * null_mean)
    return statistic / null_mean, float(chdtrc(null_mean / scale, statistic / scale))


def _test_autocorrelation(values: FloatArray, day_indices: IntArray) -> tuple[float, float]:
    """Return the lag-1 autocorrelation of the daily sums of `values`, and its one-sided p-value.

    `day_indices` has the zero-based day of each value. The overall mean is first subtracted from
    `values`, and each day's sum is divided by the square root of that day's number of values. The
    autocorrelation is corrected for its small-sample bias, and the test is for a positive
    autocorrelation. Return (0, 1) if all daily sums are 0.
    """
    series = np.bincount(day_indices, values - values.mean()) / np.sqrt(np.bincount(day_indices))
    sum_of_squares = compute_dot(series, series)
    if sum_of_squares < 1e-30:
        return 0.0, 1.0
    # Centering biases the sample autocorrelation by -1 / n.
    autocorrelation = compute_dot(series[1:], series[:-1]) / sum_of_squares + 1 / len(series)
    return autocorrelation, float(ndtr(-autocorrelation * math.sqrt(len(series))))


def _factorize_codes(codes: IntArray) -> IntArray:
    """Return, for each of `codes`, its zero-based index among the sorted distinct codes.

    For example, `[7, 3, 7, 9]` becomes `[1, 0, 1, 2]`.
    """
    return np.unique(codes, return_inverse=True)[1]


def _get_group_days(group_indices: IntArray, day_indices: IntArray) -> IntArray:
    """Return an array whose element `g` is the day index of group `g`.

    `group_indices` and `day_indices` have the group and the day of each row. If a group has rows on
    several days, the result has the day of one of those rows.
    """
    group_days = np.zeros(group_indices.max() + 1, day_indices.dtype)
    group_days[group_indices] = day_indices
    return group_days
