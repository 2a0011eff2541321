"""The record of a metric's estimate, and the arithmetic of influence values.

An influence value measures how much one sampling unit (a row or a group) changes a metric. The sum
of their squares is the metric's variance. The differences between two models' influence values give
the paired variance in the same way.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from rocflow.records import FloatArray

_CHUNK_SIZE = 2**15  # values that stay in the CPU cache between two NumPy operations


@dataclass(frozen=True)
class NominalSampleSize:
    """A metric's sample size in binomial trials, as implied by the row and group counts alone."""

    trial_count: float  # a proportion of this many trials has the metric's expected variance
    min_trial_count: float  # the same, if the rows of a group are perfectly correlated
    degrees_of_freedom: float  # of Student's t

    def scale_trials(self, factor: float) -> NominalSampleSize:
        """Return a copy with `trial_count` and `min_trial_count` multiplied by `factor`."""
        return NominalSampleSize(
            self.trial_count * factor, self.min_trial_count * factor, self.degrees_of_freedom
        )


@dataclass(frozen=True)
class MetricEstimate:
    """A metric's value, with the variance, sample sizes and bias that intervals and tests use."""

    value: float
    variance: float
    variance_sample_size: float  # the effective number of units that contribute to the variance
    nominal_size: NominalSampleSize
    positive_bias: float = 0.0  # how much too high the value may be
    # Returns the influence value of each unit. Obuchowski's variance has three such sequences,
    # which are concatenated.
    get_influence: Callable[[], FloatArray] | None = None
    imputed_variance: float = 0.0  # the part of `variance` that the influence values lack
    negative_bias: float = 0.0  # how much too low the value may be
    bounds: tuple[float, float] = (0.0, 1.0)
    replicates: FloatArray | None = None  # the value in each bootstrap resample


UNDEFINED_ESTIMATE = MetricEstimate(
    math.nan, math.nan, 0.0, NominalSampleSize(math.nan, math.nan, math.nan)
)


def collect_attribute(estimates: Iterable[MetricEstimate], attribute: str) -> FloatArray:
    """Return a float array with the value of `attribute` in each of `estimates`.

    `attribute` may be a dotted path, such as "nominal_size.trial_count".
    """
    return np.array(list(map(attrgetter(attribute), estimates)), dtype=float)


def compute_dot(first: FloatArray, second: FloatArray) -> float:
    """Return the dot product of the flattened arrays `first` and `second`.

    Unlike with `@`, the rounding does not depend on the number of BLAS threads.
    """
    return float(np.einsum("i,i", first.ravel(), second.ravel()))


def compute_ratio(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    """Return `numerator / denominator` elementwise, with NaN where `denominator` is 0."""
    return np.asarray(numerator / np.where(denominator == 0, np.nan, denominator))


def compute_influence_variance(
    influence: FloatArray, multiplicities: FloatArray | None = None
) -> tuple[float, float]:
    """Return the variance that the values in `influence` imply, and its effective sample size.

    The variance is the sum of the squared values. The effective sample size estimates how many
    values contribute to that sum: it is the squared variance divided by the sum of the fourth
    powers, or 0 if all values are 0. `multiplicities`, if given, has the same size as `influence`,
    and says how many times each value is counted.
    """
    influence = influence.ravel()
    if multiplicities is not None:
        multiplicities = multiplicities.ravel()
    variance = 0.0
    fourth_power_sum = 0.0
    for start in range(0, len(influence), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        squares = np.square(influence[chunk])
        weighted_squares = squares if multiplicities is None else squares * multiplicities[chunk]
        variance += float(weighted_squares.sum())
        fourth_power_sum += compute_dot(weighted_squares, squares)
    variance_sample_size = variance**2 / fourth_power_sum if fourth_power_sum > 0 else 0.0
    return variance, variance_sample_size


def compute_bessel_factor(count: float) -> float:
    """Return Bessel's correction `count / (count - 1)`, or 1 if `count` is at most 1."""
    return count / (count - 1) if count > 1 else 1.0
