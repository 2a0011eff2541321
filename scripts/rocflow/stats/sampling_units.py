"""The independent sampling units of a sample (rows or groups), and their effective sample sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rocflow.records import BoolArray, FloatArray, IntArray
from rocflow.stats.influence import (
    MetricEstimate,
    NominalSampleSize,
    compute_bessel_factor,
    compute_dot,
    compute_influence_variance,
)


def compute_kish_size(weights: FloatArray) -> float:
    """Return Kish's effective sample size of `weights`, or 0 if they sum to 0."""
    total = float(weights.sum())
    return total**2 / compute_dot(weights, weights) if total else 0.0


def compute_leverage_complement(shares: FloatArray) -> FloatArray:
    """Replace `shares` with `1 - shares` in place, and return that array.

    Each share is one row's or group's fraction of a total weight. A share of 1, within rounding
    error, becomes 1 instead of 0, so that the result is safe to divide by.
    """
    complement = np.subtract(1, shares, out=shares)
    complement[complement < 1e-12] = 1
    return complement


def are_groups_sparse(groups: IntArray) -> bool:
    """Return whether the largest id in `groups` exceeds `4 * len(groups)`.

    `groups` has the group id of each row. Such sparse ids occur in a small slice of a large
    dataset. Callers then avoid `np.bincount`, whose running time grows with the largest id.
    """
    return bool(groups.max() > 4 * len(groups))


@dataclass(frozen=True)
class EffectiveSampleSize:
    """The size of a set of rows, such as one class's positives, in rows and in sampling units."""

    row_count: float  # Kish's effective size if the rows are weighted
    unit_count: int  # the units that contain any of the rows
    effective_unit_count: float  # Kish's effective size, which is smaller for unequal units

    @classmethod
    def from_independent_rows(cls, row_count: float) -> EffectiveSampleSize:
        """Return the effective sample size of `row_count` ungrouped rows of equal weight."""
        return cls(row_count, int(row_count), row_count)

    @property
    def degrees_of_freedom(self) -> float:
        """The degrees of freedom of Student's t: `min(effective_unit_count, unit_count - 1)`."""
        return min(self.effective_unit_count, self.unit_count - 1)


@dataclass(frozen=True)
class SamplingUnits:
    """The independent units of a sample: its groups if it has any, and otherwise its rows."""

    groups: IntArray | None  # each row's group index, consecutive from 0
    unit_count: int
    weights: FloatArray | None  # of each row

    @classmethod
    def from_groups(
        cls, groups: IntArray | None, row_count: int, weights: FloatArray | None
    ) -> SamplingUnits:
        """Return the sampling units of `row_count` rows that have these `groups` and `weights`.

        Each group is one unit, and the group ids are renumbered consecutively from 0. If `groups`
        is None or there are no rows, each row is one unit.
        """
        if groups is None or not row_count:
            return cls(None, row_count, weights)
        if are_groups_sparse(groups):
            groups = np.unique(groups, return_inverse=True)[1]
        consecutive_indices = np.cumsum(np.bincount(groups) > 0) - 1
        return cls(consecutive_indices[groups], int(consecutive_indices[-1]) + 1, weights)

    @cached_property
    def row_count(self) -> int:
        return self.unit_count if self.groups is None else len(self.groups)

    @cached_property
    def total_weight(self) -> float:
        """The sum of the rows' weights, or the row count without weights."""
        return float(self.row_count if self.weights is None else self.weights.sum())

    @cached_property
    def has_unequal_weights(self) -> bool:
        """Whether the nonzero row weights differ from each other."""
        if self.weights is None:
            return False
        # The first 100 weights nearly always decide it, which saves a pass over all rows.
        for weights in self.weights[:100], self.weights:
            if ((weights > 0) & (weights < weights.max(initial=0))).any():
                return True
        return False

    @cached_property
    def included_mask(self) -> BoolArray | None:
        """The mask of the rows with a positive weight, or None if no row has weight 0."""
        if self.weights is None or self.weights.min(initial=1) > 0:
            return None
        return self.weights > 0

    @cached_property
    def _squared_weight_sum(self) -> float:
        if self.weights is None:
            return self.total_weight
        return compute_dot(self.weights, self.weights)

    @cached_property
    def total_size(self) -> EffectiveSampleSize:
        """The size of the whole sample, as Kish's effective numbers of rows and sampling units."""
        if self.groups is not None or not self.total_weight:
            weights = np.ones(self.row_count, bool) if self.weights is None else self.weights
            return self.compute_size(weights)
        if self.weights is None:
            return EffectiveSampleSize.from_independent_rows(self.unit_count)
        kish_size = self.total_weight**2 / self._squared_weight_sum
        included_mask = self.included_mask
        unit_count = self.unit_count if included_mask is None else int(included_mask.sum())
        return EffectiveSampleSize(kish_size, unit_count, kish_size)

    @property
    def bessel_factor(self) -> float:
        """Bessel's correction `n / (n - 1)`, where `n` is the number of groups of nonzero weight.

        The value is 1 if the rows have no groups, or if `n` is below 2.
        """
        return 1.0 if self.groups is None else compute_bessel_factor(self.total_size.unit_count)

    def compute_size(self, weights: FloatArray | BoolArray) -> EffectiveSampleSize:
        """Return Kish's effective numbers of rows and sampling units, given the row `weights`.

        In a boolean `weights` array, True is weight 1 and False is weight 0. The argument replaces
        `self.weights`, which is ignored.
        """
        if weights.dtype == bool:
            row_count = float(np.count_nonzero(weights))
            if self.groups is None:
                return EffectiveSampleSize.from_independent_rows(row_count)
            selected_groups = self.groups.compress(np.asarray(weights, bool))
            group_weights = np.bincount(selected_groups).astype(float)
        else:
            row_count = compute_kish_size(np.asarray(weights, float))
            if self.groups is None:
                return EffectiveSampleSize(row_count, int(np.count_nonzero(weights > 0)), row_count)
            group_weights = np.bincount(self.groups, weights).astype(float, copy=False)
        group_count = int(np.count_nonzero(group_weights))
        return EffectiveSampleSize(row_count, group_count, compute_kish_size(group_weights))

    def compute_class_sizes(
        self, positive_indices: IntArray, weights: FloatArray | None
    ) -> tuple[EffectiveSampleSize, EffectiveSampleSize]:
        """Return the effective sample sizes of the positive rows and of the negative rows.

        The positives are the rows at `positive_indices`, and the negatives are all others.
        `weights` has each row's weight, or is None for equal weights.
        """
        positive_count = len(positive_indices)
        if weights is None and self.groups is None:
            return (
                EffectiveSampleSize.from_independent_rows(positive_count),
                EffectiveSampleSize.from_independent_rows(self.unit_count - positive_count),
            )
        positive_weights = np.ones(positive_count) if weights is None else weights[positive_indices]
        positive_groups = None if self.groups is None else self.groups[positive_indices]
        positive_units = SamplingUnits(positive_groups, self.unit_count, None)
        positive_size = positive_units.compute_size(positive_weights)

        # Subtract the positives from the totals, unless the remainder is so small that the
        # subtraction loses precision.
        if self.groups is None and weights is self.weights:
            square_sum = self._squared_weight_sum - compute_dot(positive_weights, positive_weights)
            if square_sum > 1e-3 * self._squared_weight_sum:
                negative_weight = self.total_weight - float(positive_weights.sum())
                kish_size = max(negative_weight**2 / square_sum, 1)
                negative_count = self.total_size.unit_count - positive_count
                return positive_size, EffectiveSampleSize(kish_size, negative_count, kish_size)
        negative_weights = np.ones(self.row_count) if weights is None else weights.copy()
        negative_weights[positive_indices] = 0
        return positive_size, self.compute_size(negative_weights)

    def get_proportion_size(self, size: EffectiveSampleSize) -> NominalSampleSize:
        """Return the `NominalSampleSize` of a proportion whose denominator has the size `size`.

        `trial_count` is `size.row_count`, which treats the rows as independent. `min_trial_count`
        is `size.effective_unit_count`, which treats each group as one trial. `degrees_of_freedom`
        is infinite if the rows have no groups and equal weights, and is otherwise
        `size.degrees_of_freedom`.
        """
        is_binomial = self.groups is None and not self.has_unequal_weights
        degrees_of_freedom = math.inf if is_binomial else size.degrees_of_freedom
        return NominalSampleSize(size.row_count, size.effective_unit_count, degrees_of_freedom)

    def adjust_for_leverage(
        self, weights: FloatArray, strata: IntArray | BoolArray | None
    ) -> FloatArray:
        """Return each row's weight in `weights`, divided by `(1 - u) * sqrt(bessel_factor)`.

        `strata` has each row's stratum, such as its class, or is None to treat all rows as one
        stratum. The leverage `u` is the fraction of the stratum's total weight that belongs to the
        row's sampling unit. If `u` is 1, the factor `1 - u` is left out.

        Dividing by `1 - u` is the jackknife correction for a heavily weighted unit, which pulls the
        estimate towards its own value. That correction replaces Bessel's, so dividing by
        `sqrt(bessel_factor)` cancels the factor that `sum_by_unit` applies later.
        """
        cell_indices = self.groups  # one cell for each combination of a group and a stratum
        stratum_weights: Any = weights.sum() or 1
        if strata is not None:
            strata = strata.astype(np.intp)
            stratum_totals = np.bincount(strata, weights)
            stratum_weights = np.where(stratum_totals > 0, stratum_totals, 1)[strata]
            if cell_indices is not None:
                cell_indices = cell_indices * len(stratum_totals) + strata
                if len(stratum_totals) > 2:  # most cells are then empty
                    cell_indices = np.unique(cell_indices, return_inverse=True)[1]
        if cell_indices is None:
            unit_weights = weights
        else:
            unit_weights = np.bincount(cell_indices, weights)[cell_indices]
        divisors = compute_leverage_complement(unit_weights / stratum_weights)
        divisors *= math.sqrt(self.bessel_factor)
        return np.divide(weights, divisors, out=divisors)

    @cached_property
    def _row_scale(self) -> FloatArray | None:
        if self.weights is not None and self.has_unequal_weights:
            return self.adjust_for_leverage(self.weights, None)
        return self.weights

    def apply_weights(self, derivatives: FloatArray) -> FloatArray:
        """Return each row's influence value: its element of `derivatives` times its weight.

        `derivatives` has the derivative of a metric with respect to each row's weight. If the
        weights are unequal, they are first passed through `adjust_for_leverage`. If there are no
        weights, `derivatives` itself is returned.
        """
        return derivatives if self._row_scale is None else derivatives * self._row_scale

    def sum_by_unit(self, row_influence: FloatArray) -> FloatArray:
        """Return the sum of `row_influence` in each group, times `sqrt(bessel_factor)`.

        Without groups, return `row_influence` itself.
        """
        if self.groups is None:
            return row_influence
        return np.bincount(self.groups, row_influence) * math.sqrt(self.bessel_factor)

    def build_estimate(
        self,
        value: float,
        row_influence: FloatArray,
        nominal_size: NominalSampleSize,
        positive_bias: float = 0,
    ) -> MetricEstimate:
        """Return a `MetricEstimate` of the metric's `value`, with a variance from `row_influence`.

        `row_influence` has each row's influence value, which `sum_by_unit` combines within groups.
        The variance is the sum of the squares of the results, or NaN if fewer than two sampling
        units have a nonzero weight.

        `nominal_size` (the sample size that the row and group counts imply) and `positive_bias`
        (how much too high `value` may be) are stored unchanged.
        """
        unit_influence = self.sum_by_unit(row_influence)
        variance = math.nan
        variance_sample_size = 0.0
        if self.total_size.unit_count > 1:
            variance, variance_sample_size = compute_influence_variance(unit_influence)
        return MetricEstimate(
            value,
            variance,
            variance_sample_size,
            nominal_size,
            positive_bias,
            get_influence=lambda: unit_influence,
        )

    def adjust_class_average(
        self, average: MetricEstimate, class_estimates: Sequence[MetricEstimate], shares: FloatArray
    ) -> MetricEstimate:
        """Return a copy of `average` with sample sizes and biases derived from `class_estimates`.

        `average` is the estimate of a weighted mean over classes, and `shares` has each class's
        fraction of the total weight. The value and the variance are unchanged.

        The new `nominal_size` combines the trial counts and the degrees of freedom of the classes.
        Each bias becomes the sum of the classes' biases, weighted by `shares`.
        `variance_sample_size` is capped at Satterthwaite's combination of the classes' values of
        that field, because a rare class with no misclassified row adds uncertainty but no observed
        variance.
        """
        trial_counts, min_trial_counts, degrees_of_freedom, sample_sizes, positive_bias = np.array(
            [
                (
                    estimate.nominal_size.trial_count,
                    estimate.nominal_size.min_trial_count,
                    estimate.nominal_size.degrees_of_freedom,
                    estimate.variance_sample_size,
                    estimate.positive_bias,
                )
                for estimate in class_estimates
            ]
        ).T
        negative_bias = np.array([estimate.negative_bias for estimate in class_estimates])
        variances = shares**2 / trial_counts

        def combine_by_satterthwaite(class_counts: FloatArray) -> float:
            denominator = float((variances**2 / class_counts).sum())
            return float(variances.sum()) ** 2 / denominator if denominator else math.inf

        trial_count = 1 / float(variances.sum())
        rows_per_unit = self.total_size.row_count / self.total_size.effective_unit_count
        nominal_size = NominalSampleSize(
            trial_count,
            min(trial_count / rows_per_unit, 1 / float((shares**2 / min_trial_counts).sum())),
            min(
                combine_by_satterthwaite(np.maximum(degrees_of_freedom, 1)),
                self.get_proportion_size(self.total_size).degrees_of_freedom,
            ),
        )
        max_sample_size = combine_by_satterthwaite(sample_sizes + 1) - 1
        return replace(
            average,
            variance_sample_size=max(min(average.variance_sample_size, max_sample_size), 0),
            nominal_size=nominal_size,
            positive_bias=compute_dot(shares, positive_bias),
            negative_bias=compute_dot(shares, negative_bias),
        )


def add_singleton_variance(
    average: MetricEstimate, class_estimates: Sequence[MetricEstimate], class_count: int
) -> MetricEstimate:
    """Return a copy of `average` with variance added for classes that have only one sampling unit.

    `average` is an unweighted mean over `class_count` classes. A class with one sampling unit is
    recognised by its NaN variance in `class_estimates`. Each such class adds `p * (1 - p) / n /
    class_count**2`, where `p` is `average.value` and `n` is the class's
    `nominal_size.min_trial_count`. The total addition is also stored in `imputed_variance`.

    If every one of `class_estimates` has a NaN variance, the result has a NaN variance too.
    """
    singleton_trial_counts = [
        estimate.nominal_size.min_trial_count
        for estimate in class_estimates
        if math.isnan(estimate.variance)
    ]
    if len(singleton_trial_counts) == len(class_estimates):
        return replace(average, variance=math.nan, variance_sample_size=0.0)
    inverse_trial_sum = sum(1 / trial_count for trial_count in singleton_trial_counts)
    imputed_variance = average.value * (1 - average.value) * inverse_trial_sum / class_count**2
    return replace(
        average, variance=average.variance + imputed_variance, imputed_variance=imputed_variance
    )
