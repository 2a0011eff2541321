"""The mean of a metric over folds and seeds, and its variance. docs/methods.md has the formulas."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from rocflow.records import FloatArray, IntArray, Part
from rocflow.stats.influence import (
    UNDEFINED_ESTIMATE,
    MetricEstimate,
    NominalSampleSize,
    collect_attribute,
    compute_bessel_factor,
    compute_dot,
)
from rocflow.stats.midranks import compute_midranks
from rocflow.stats.row_subsets import get_row_indices
from rocflow.stats.sample import count_row_copies
from rocflow.stats.sampling_units import SamplingUnits, are_groups_sparse

# The largest factor by which shared training rows inflate a variance, found by simulation.
MAX_INTERVAL_FOLD_FACTOR = 2.0  # for an interval, which is about the mean of the fitted models
MAX_TEST_FOLD_FACTOR = 3.0  # for a test, which is about the difference between two learners

# These many rows and classes suffice to distinguish a stable learner from an unstable one.
_MAX_INSTABILITY_ROW_COUNT = 2000
_MAX_INSTABILITY_CLASS_COUNT = 20

_Repeat = Sequence[tuple[Part, IntArray | slice]]  # a repeat's folds, each with its selected rows


@dataclass(frozen=True)
class AggregatedEstimate:
    """One metric's mean over a model's parts, with each variance component stored separately."""

    estimate: MetricEstimate  # of the mean; its variance is only that from sampling the rows
    # Shape (repeats, units), averaged over the seeds. The mean sum of squares is a variance.
    influence: FloatArray | None = None
    seed_count: int = 1
    seed_variance: float = 0.0  # of the mean of the seeds' values
    seed_noise_variance: float = 0.0  # the part of `seed_variance` that the row variance also has
    repeat_count: int = 0  # 0 without folds
    instability: float = 0.0  # from `compute_instability`, times the number of folds
    leverage_factor: float = 1.0  # by which unequal groups shrink the standard error

    def to_estimate(self) -> MetricEstimate:
        """Return the mean over the parts as a `MetricEstimate` with one total variance.

        The total is the sum of two terms. The first term is the variance from sampling rows,
        excluding `seed_noise_variance`, and multiplied by the result of `compute_fold_factor`. The
        second term is `seed_variance`. `combine_degrees_of_freedom` gives the degrees of freedom of
        the total.
        """
        row_variance = max(self.estimate.variance - self.seed_noise_variance, 0)
        row_variance *= compute_fold_factor([self], row_variance, MAX_INTERVAL_FOLD_FACTOR)
        nominal_size = self.estimate.nominal_size
        degrees_of_freedom = combine_degrees_of_freedom(
            [self], row_variance, nominal_size.degrees_of_freedom
        )
        return replace(
            self.estimate,
            variance=row_variance + self.seed_variance,
            nominal_size=replace(nominal_size, degrees_of_freedom=degrees_of_freedom),
        )


def get_finite_degrees_of_freedom(nominal_size: NominalSampleSize) -> float:
    """Return `nominal_size.degrees_of_freedom` if finite, and otherwise `nominal_size.trial_count`.

    A single binomial proportion has infinite degrees of freedom, because its interval uses the
    normal distribution. A mean or a difference of such proportions uses Student's t, and so needs a
    finite number.
    """
    if math.isinf(nominal_size.degrees_of_freedom):
        return nominal_size.trial_count
    return nominal_size.degrees_of_freedom


def compute_fold_factor(
    models: Sequence[AggregatedEstimate], row_variance: float, max_factor: float
) -> float:
    """Return the factor by which to multiply `row_variance` because folds share training rows.

    `row_variance` is the variance that comes from sampling the validation rows. `models` has the
    estimate of one model, or of both models of a difference. Return 1 if no model is
    cross-validated.

    Otherwise let `n` be the smallest number of cross-validation repeats of a model. The factor is
    at most `max_factor * (1 + 0.2 / n**2)`, and equals that limit if `n` is 1 or `row_variance` is
    0. In other cases the factor grows with each model's `instability`, which measures how much the
    scores vary between repeats.
    """
    cross_validated = [model for model in models if model.repeat_count]
    if not cross_validated:
        return 1.0
    repeat_count = min(model.repeat_count for model in cross_validated)
    max_factor *= 1 + 0.2 / repeat_count**2
    if repeat_count == 1 or not row_variance:  # the variation between fits cannot be estimated
        return max_factor
    training_variance = sum(
        model.instability * model.estimate.variance for model in cross_validated
    )
    return min(1 + 1 / repeat_count + 2 * training_variance / row_variance, max_factor)


def combine_degrees_of_freedom(
    models: Sequence[AggregatedEstimate], row_variance: float, row_degrees_of_freedom: float
) -> float:
    """Return Satterthwaite's degrees of freedom for a sum of row and seed variances.

    `row_variance` is the variance from sampling rows, and has `row_degrees_of_freedom`. Each of
    `models` adds its `seed_variance`, with `seed_count - 1` degrees of freedom. That variance is
    first multiplied by `1 + 6 / (seed_count - 1)**2`, because a few seeds often agree by chance.

    The result is at most `row_degrees_of_freedom`, and equals `row_degrees_of_freedom` if every
    `seed_variance` is 0.
    """
    components = []  # pairs of a variance and its degrees of freedom
    for model in models:
        if model.seed_variance > 0:
            # Two or three seeds often agree by chance, so their observed variance is inflated.
            inflation = 1 + 6 / (model.seed_count - 1) ** 2
            components.append((model.seed_variance * inflation, model.seed_count - 1.0))
    if not components:
        return row_degrees_of_freedom
    components.append((row_variance, max(row_degrees_of_freedom, 1)))
    total_variance = sum(variance for variance, _ in components)
    inverse = sum((variance / total_variance) ** 2 / df for variance, df in components)
    return min(1 / inverse, row_degrees_of_freedom)


@dataclass(frozen=True)
class PartAggregator:
    """Averages estimates over a model's parts, allowing for the rows and groups that they share."""

    parts: Sequence[Part]
    row_selections: Sequence[IntArray | slice]  # the rows of each part that the estimates cover

    @classmethod
    def from_parts(
        cls, parts: Sequence[Part], row_indices: Sequence[IntArray] | None = None
    ) -> PartAggregator:
        """Return an aggregator for estimates that were computed on one model's `parts`.

        If the estimates cover only some rows, such as a slice, `row_indices` has the indices of
        those rows in each part. If `row_indices` is None, the estimates cover all rows.
        """
        return cls(parts, row_indices or [slice(None)] * len(parts))

    def compute_mean(self, estimates: Sequence[MetricEstimate]) -> MetricEstimate:
        """Return the mean of `estimates`, which has one estimate of the same metric for each part.

        The variance of the mean allows for the sampling of rows, for the training rows that folds
        share, and for the variation between seeds. The mean is NaN if the value of any estimate is
        NaN. If there is only one estimate, that estimate is returned unchanged.
        """
        if len(estimates) == 1:
            return estimates[0]
        has_shared_units = bool(self._seed_count > 1 or self._folds_per_group > 1)
        return self.aggregate_estimates(estimates, sum_influence=has_shared_units).to_estimate()

    def aggregate_estimates(
        self, estimates: Sequence[MetricEstimate], sum_influence: bool = True
    ) -> AggregatedEstimate:
        """Return the mean of `estimates`, with separate variances for row sampling and seeds.

        `estimates` has one estimate of the same metric for each part. The mean is NaN if the value
        of any estimate is NaN. If every estimate has bootstrap replicates, the influence values are
        derived from the replicates.

        If `sum_influence` is true and every estimate has influence values, the result also has the
        influence on the mean of each sampling unit (or of each resample, if bootstrapped). Paired
        tests need those values, as does the variance of parts that share rows or groups.
        """
        values = collect_attribute(estimates, "value")
        mean = float(values.mean())
        if math.isnan(mean):
            return AggregatedEstimate(replace(UNDEFINED_ESTIMATE, bounds=estimates[0].bounds))
        is_bootstrapped = all(estimate.replicates is not None for estimate in estimates)
        if is_bootstrapped:
            estimates = [
                _use_replicates_as_influence(estimate, len(unit_ids))
                for estimate, unit_ids in zip(estimates, self._unit_ids, strict=True)
            ]
        if self._fold_count > 1:
            estimates = list(estimates)
            for part_index, unit_ids in enumerate(self._unit_ids):
                fold = estimates[part_index]
                if math.isnan(fold.variance) or len(unit_ids) == 1:
                    estimates[part_index] = _estimate_singleton_fold(fold, mean, self._fold_count)

        seed_count = self._seed_count
        seed_means = np.bincount(self._seed_indices, values) / np.bincount(self._seed_indices)
        aggregate = AggregatedEstimate(
            self._average_estimates(estimates, mean),
            seed_count=seed_count,
            seed_variance=float(seed_means.var(ddof=1) / seed_count) if seed_count > 1 else 0.0,
            repeat_count=self._repeat_count if self._fold_count > 1 else 0,
            instability=self._instability,
            leverage_factor=self._leverage_factor,
        )
        if not sum_influence or not all(estimate.get_influence for estimate in estimates):
            return aggregate  # assumes that the seeds agree on every row, which is conservative
        influence, single_seed_variance = self._sum_influence(estimates, is_bootstrapped)
        aggregate = replace(aggregate, influence=influence)
        if len(estimates) == 1:
            return aggregate

        row_variance = compute_dot(influence, influence) / len(influence)
        if seed_count > 1:
            noise_variance = max(single_seed_variance - row_variance, 0) / (seed_count - 1)
            aggregate = replace(aggregate, seed_noise_variance=noise_variance)
        if not math.isnan(aggregate.estimate.variance):
            variance = row_variance + aggregate.estimate.imputed_variance
            aggregate = replace(aggregate, estimate=replace(aggregate.estimate, variance=variance))
        return aggregate

    def _average_estimates(
        self, estimates: Sequence[MetricEstimate], mean: float
    ) -> MetricEstimate:
        """Combine the per-part `estimates` into the estimate of their mean, whose value is `mean`.

        The variance treats folds as independent, and treats repeats and seeds as perfectly
        correlated. The sample sizes grow with the number of independent folds, and the biases are
        averaged. The result has no influence values and no bootstrap replicates.
        """
        if len(estimates) == 1:
            return replace(estimates[0], get_influence=None, replicates=None)

        def average_attribute(attribute: str) -> float:
            return float(collect_attribute(estimates, attribute).mean())

        def average_inverse(attribute: str) -> float:
            return float(np.mean(1 / collect_attribute(estimates, attribute)))

        fold_count = self._fold_count
        independent_fold_count = fold_count / self._folds_per_group
        degrees_of_freedom = np.array(
            [get_finite_degrees_of_freedom(estimate.nominal_size) for estimate in estimates], float
        )
        nominal_size = NominalSampleSize(
            fold_count / average_inverse("nominal_size.trial_count"),
            independent_fold_count / average_inverse("nominal_size.min_trial_count"),
            float(degrees_of_freedom.mean()) * independent_fold_count,
        )
        return MetricEstimate(
            value=mean,
            variance=average_attribute("variance") / fold_count,
            variance_sample_size=average_attribute("variance_sample_size") * independent_fold_count,
            nominal_size=nominal_size,
            positive_bias=average_attribute("positive_bias"),
            negative_bias=average_attribute("negative_bias"),
            imputed_variance=average_attribute("imputed_variance") / fold_count,
            bounds=estimates[0].bounds,
        )

    def _sum_influence(
        self, estimates: Sequence[MetricEstimate], is_bootstrapped: bool
    ) -> tuple[FloatArray, float]:
        """Combine the influence values of `estimates`, one for each part, into those of their mean.

        Return an array and a variance. The array is averaged over the seeds, and has one row per
        cross-validation repeat. Its columns correspond to sampling units, or to bootstrap resamples
        if `is_bootstrapped` is true.

        The variance is the row variance that one seed would have alone, averaged over the seeds.
        That variance may be NaN if there is only one part, where callers do not use it.
        """
        part_columns, column_count = self._unit_columns
        if is_bootstrapped:  # each fold is resampled independently, so it gets separate columns
            resample_count = len(_require_influence(estimates[0]))
            part_columns = [
                slice(resample_count * fold_index, resample_count * (fold_index + 1))
                for fold_index in self._fold_indices
            ]
            column_count = resample_count * int(self._fold_indices.max() + 1)
        if len(estimates) == 1 and isinstance(part_columns[0], slice):
            return _require_influence(estimates[0])[None], math.nan
        values_per_unit = 1
        if not is_bootstrapped:  # Obuchowski's variance has three values for each group
            values_per_unit = len(_require_influence(estimates[0])) // len(self._unit_ids[0])

        total = np.zeros((self._repeat_count, values_per_unit, column_count))
        seed_variances = []
        for seed_index in range(self._seed_count):
            seed_influence = np.zeros_like(total)
            for part_index in np.flatnonzero(self._seed_indices == seed_index).tolist():
                influence = _require_influence(estimates[part_index]).reshape(values_per_unit, -1)
                repeat_influence = seed_influence[self._repeat_indices[part_index]]
                repeat_influence[:, part_columns[part_index]] += influence / self._fold_count
            seed_variances.append(compute_dot(seed_influence, seed_influence) / self._repeat_count)
            total += seed_influence
        mean_influence = total.reshape(self._repeat_count, -1) / self._seed_count
        return mean_influence, float(np.mean(seed_variances))

    @cached_property
    def _seed_indices(self) -> IntArray:
        return _factorize_values([part.id.seed for part in self.parts])

    @cached_property
    def _repeat_indices(self) -> IntArray:
        return _factorize_values([part.id.repeat for part in self.parts])

    @cached_property
    def _fold_indices(self) -> IntArray:
        return _factorize_values([part.id.fold for part in self.parts])

    @cached_property
    def _seed_count(self) -> int:
        return int(self._seed_indices.max()) + 1

    @cached_property
    def _repeat_count(self) -> int:
        return int(self._repeat_indices.max()) + 1

    @cached_property
    def _fold_count(self) -> float:
        """The mean number of parts for each (repeat, seed) pair, which is 1 without folds."""
        return len(self.parts) / count_row_copies(self.parts)

    @cached_property
    def _unit_ids(self) -> list[IntArray]:
        """The ids of each part's sampling units, in the same order as the part's influence values.

        For a part with groups, the ids are its distinct group ids in ascending order. For any other
        part, the ids are the dataset indices of its rows. Only the rows in `row_selections` are
        included.
        """
        unit_ids = []
        for part, selection in zip(self.parts, self.row_selections, strict=True):
            if part.groups is None:
                unit_ids.append(get_row_indices(part)[selection])
            else:
                unit_ids.append(_list_distinct_groups(part.groups[selection]))
        return unit_ids

    @cached_property
    def _unit_columns(self) -> tuple[list[IntArray | slice], int]:
        """The positions of each part's sampling units in an array that combines all parts.

        The combined array has one column for each distinct id in `_unit_ids`, in ascending order.
        The value is a pair: a list with the column indices of each part, and the total number of
        columns. If all parts have the same ids in ascending order, each list element is
        `slice(None)`.
        """
        first_ids = self._unit_ids[0]
        is_sorted = (first_ids[1:] > first_ids[:-1]).all()
        if is_sorted and all(np.array_equal(first_ids, ids) for ids in self._unit_ids):
            return [slice(None)] * len(self.parts), len(first_ids)
        distinct_ids, columns = np.unique(np.concatenate(self._unit_ids), return_inverse=True)
        part_ends = np.cumsum([len(ids) for ids in self._unit_ids])
        return list(np.split(columns, part_ends[:-1])), len(distinct_ids)

    @cached_property
    def _folds_per_group(self) -> float:
        """The mean number of folds of one repeat that contain rows of the same group.

        The value is at least 1, and is exactly 1 if the rows have no groups.
        """
        if self.parts[0].groups is None:
            return 1.0
        groups_per_part = sum(map(len, self._unit_ids)) / len(self.parts)
        _, group_count = self._unit_columns
        return max(round(groups_per_part * self._fold_count / group_count, 9), 1.0)

    @cached_property
    def _leverage_factor(self) -> float:
        """The factor by which to multiply a standard error to correct for groups of unequal size.

        A large group pulls the estimate towards the group's own value, so the uncorrected standard
        error is too small. The factor is averaged over the parts, and is 1 if the rows have no
        groups.
        """
        factors = []
        for part, selection in zip(self.parts, self.row_selections, strict=True):
            if part.groups is not None:
                groups = part.groups[selection]
                weights = None if part.weights is None else part.weights[selection]
                size = SamplingUnits.from_groups(groups, len(groups), weights).total_size
                effective_factor = compute_bessel_factor(size.effective_unit_count)
                factors.append(effective_factor / compute_bessel_factor(size.unit_count))
        return float(np.mean(factors)) if factors else 1.0

    @cached_property
    def _instability(self) -> float:
        """A measure of how much the model's scores vary between cross-validation repeats.

        The value is the result of `compute_instability` for the parts of the first seed, multiplied
        by the number of folds. The value is 0 if there is only one repeat.
        """
        if self._repeat_count == 1:
            return 0.0
        repeats = []
        for repeat_index in range(self._repeat_count):
            part_mask = (self._repeat_indices == repeat_index) & (self._seed_indices == 0)
            part_indices = np.flatnonzero(part_mask).tolist()
            if part_indices:
                repeats.append([(self.parts[i], self.row_selections[i]) for i in part_indices])
        return self._fold_count * compute_instability(repeats)


def _factorize_values(values: Sequence[object]) -> IntArray:
    """Return an integer code for each of `values`, numbered in order of first occurrence."""
    codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
    return np.array([codes[value] for value in values])


def _list_distinct_groups(groups: IntArray) -> IntArray:
    """Return the distinct ids in `groups`, in ascending order."""
    if are_groups_sparse(groups):
        return np.unique(groups)
    return np.flatnonzero(np.bincount(groups))


def _require_influence(estimate: MetricEstimate) -> FloatArray:
    assert estimate.get_influence
    return estimate.get_influence()


def _use_replicates_as_influence(estimate: MetricEstimate, unit_count: int) -> MetricEstimate:
    """Return a copy of `estimate` whose influence values are derived from its bootstrap replicates.

    The replicates are centred and scaled so that their sum of squares is the bootstrap variance,
    times Bessel's correction for `unit_count` sampling units. The copy's variance is that sum plus
    `estimate.imputed_variance`.

    The variance is NaN if `unit_count` is below 2, or if `estimate` has influence values but a NaN
    variance. If fewer than two replicates are finite, the copy has a NaN variance and no influence
    values.
    """
    assert estimate.replicates is not None
    finite_mask = np.isfinite(estimate.replicates)
    replicate_count = np.count_nonzero(finite_mask)
    if replicate_count < 2:
        return replace(estimate, variance=math.nan, get_influence=None)
    mean = estimate.replicates[finite_mask].mean()
    deviations = np.where(finite_mask, estimate.replicates - mean, 0)
    deviations *= math.sqrt(compute_bessel_factor(unit_count) / (replicate_count - 1))
    variance = compute_dot(deviations, deviations) + estimate.imputed_variance
    if unit_count < 2 or (estimate.get_influence and math.isnan(estimate.variance)):
        variance = math.nan  # a class has a single unit, which resampling cannot vary
    sample_size = estimate.variance_sample_size if estimate.get_influence else unit_count
    return replace(
        estimate,
        variance=variance,
        variance_sample_size=sample_size,
        get_influence=lambda: deviations,
    )


def _estimate_singleton_fold(
    fold: MetricEstimate, mean: float, fold_count: float
) -> MetricEstimate:
    """Return a copy of one fold's estimate, `fold`, with a variance taken from the spread of folds.

    Use this function if the fold's own variance is undefined, because the fold or one of its
    classes has only one sampling unit. `mean` is the metric's mean over `fold_count` folds. The new
    variance is `(fold.value - mean)**2 * fold_count / (fold_count - 1)`. The influence values,
    `variance_sample_size` and degrees of freedom are replaced to be consistent with that variance.

    If `fold` has no influence values, return `fold` unchanged.
    """
    if fold.get_influence is None:
        return fold
    influence = np.zeros_like(fold.get_influence())
    influence[0] = (fold.value - mean) * math.sqrt(compute_bessel_factor(fold_count))
    return replace(
        fold,
        variance=float(influence[0]) ** 2,
        variance_sample_size=1,
        nominal_size=replace(fold.nominal_size, degrees_of_freedom=1 - 1 / fold_count),
        get_influence=lambda: influence,
    )


def compute_instability(repeats: Sequence[_Repeat]) -> float:
    """Return how much the rows' scores vary between repeats of a cross-validation.

    Each of `repeats` lists one repeat's folds, as pairs of a `Part` and the indices of the rows to
    use. Scores are converted to ranks within each repeat. The result is the variance of a row's
    rank between repeats, divided by the total variance of the ranks. Both variances are computed
    separately among the positives and the negatives of each class, and then summed.

    The result is near 0 if the scores hardly depend on the training rows, and near 1 if the repeats
    are uncorrelated. Return 1 if the total variance is 0. At most `_MAX_INSTABILITY_ROW_COUNT` rows
    and `_MAX_INSTABILITY_CLASS_COUNT` classes are used.
    """
    repeat_rows = [
        np.concatenate([get_row_indices(part)[selection] for part, selection in folds])
        for folds in repeats
    ]
    shared_rows = reduce(np.intersect1d, repeat_rows)
    sampled_rows = shared_rows[:: len(shared_rows) // _MAX_INSTABILITY_ROW_COUNT + 1]
    # Each repeat has the sampled rows at different positions.
    repeat_positions = [
        np.intersect1d(sampled_rows, rows, return_indices=True)[2] for rows in repeat_rows
    ]
    labels = np.concatenate([part.labels[selection] for part, selection in repeats[0]])
    labels = labels[repeat_positions[0]]
    first_part, _ = repeats[0][0]
    class_columns = [
        (class_index, column)
        for class_index, column in enumerate(first_part.layout.columns)
        if column is not None
    ]

    between_repeat_variation = 0.0
    total_variation = 0.0
    for class_index, column in class_columns[:_MAX_INSTABILITY_CLASS_COUNT]:
        repeat_ranks = []
        for folds, positions in zip(repeats, repeat_positions, strict=True):
            scores = np.concatenate([part.scores[selection, column] for part, selection in folds])
            repeat_ranks.append(compute_midranks(scores[positions]))
        ranks = np.array(repeat_ranks)
        if labels.ndim == 2:
            positive_mask = labels[:, class_index].astype(bool)
        else:
            positive_mask = labels == class_index
        for class_ranks in ranks[:, positive_mask], ranks[:, ~positive_mask]:
            if class_ranks.size:
                between_repeat_variation += class_ranks.var(axis=0, ddof=1).sum()
                total_variation += class_ranks.var() * class_ranks.shape[1]
    return float(between_repeat_variation / total_variation) if total_variation else 1.0
