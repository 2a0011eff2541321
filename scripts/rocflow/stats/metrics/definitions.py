"""The types of metric definition, one for each form of input that a metric is computed from.

A definition gives the metric's value and, if it can, its influence: the derivative of the value
with respect to a row's weight. Intervals, paired tests and gates are derived from the influence. A
metric without one is bootstrapped.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from rocflow.records import FloatArray
from rocflow.stats.confusion import Confusion, OutcomeCounts
from rocflow.stats.influence import NominalSampleSize
from rocflow.stats.ranking import ThresholdCounts
from rocflow.stats.sample import Sample
from rocflow.stats.sampling_units import EffectiveSampleSize


@dataclass(frozen=True)
class MetricValue:
    """The result of a metric's `compute` function."""

    value: float
    influence: FloatArray | None = None  # by bin for an `AreaMetric`, by row for a `RowMetric`
    bias: float = 0.0  # how much too high the value may be


@dataclass(frozen=True, kw_only=True)
class Metric:
    """The properties that every metric definition has."""

    name: str
    label: str  # the display name
    better: Literal["higher", "lower"] | None = "higher"  # None: it has an ideal value instead
    bounds: tuple[float, float] = (0.0, 1.0)
    chance: float | None = None  # the value for random scores, if that is a constant
    is_per_class: bool = False  # it has a value for each class, and averages of those
    has_interval: bool = True
    is_proportion: bool = False  # each unaveraged value is a plain fraction of rows

    @property
    def is_thresholded(self) -> bool:
        """Whether the metric is computed from predicted classes, and so depends on a threshold."""
        return isinstance(self, RateMetric | CountMetric)


@dataclass(frozen=True, kw_only=True)
class AreaMetric(Metric):
    """A metric that is computed from one class's counts at every threshold."""

    # Takes the counts and `max_fpr`. Returns None where the metric is undefined.
    compute: Callable[[ThresholdCounts, float], MetricValue | None]
    # Takes the value, the sizes of the positives and of the negatives, and `max_fpr`.
    compute_nominal_size: Callable[
        [float, EffectiveSampleSize, EffectiveSampleSize, float], NominalSampleSize
    ]
    needs_max_fpr: bool = False  # it is reported only if `max_fpr` is set
    is_per_class: bool = True


@dataclass(frozen=True, kw_only=True)
class RateMetric(Metric):
    """A ratio of two linear combinations of one class's TN, FP, FN and TP.

    Unless `is_per_class`, the metric is that ratio's mean over the classes that occur.
    """

    # The coefficients of TN, FP, FN and TP.
    numerator: tuple[float, float, float, float]
    denominator: tuple[float, float, float, float]
    # Whether an average counts an undefined class as 0, as scikit-learn does, or excludes it.
    is_zero_if_undefined: bool = True
    # Maps the value to the number of binomial trials that one row is equivalent to. None: 1.
    compute_trials_per_row: Callable[[float], float] | None = None
    is_per_class: bool = True


@dataclass(frozen=True, kw_only=True)
class CountMetric(Metric):
    """A metric that is computed from the TN, FP, FN and TP of all classes together."""

    compute: Callable[[OutcomeCounts], FloatArray]
    compute_influence: Callable[[Confusion], FloatArray] | None = None  # by confusion pattern
    # The rate whose nominal sample size it shares. None: that of a proportion of all rows.
    nominal_size_metric: RateMetric | None = None


@dataclass(frozen=True, kw_only=True)
class RowMetric(Metric):
    """A metric that is computed directly from the labels and scores of the rows."""

    compute: Callable[[Sample], MetricValue | None]
    needs_probabilities: bool = True
    is_binary_only: bool = False  # it is reported only if there is a positive class
    trials_per_label: float = 1.0  # equivalent binomial trials, with `bounds` rescaled to [0, 1]
    multiclass_bounds: tuple[float, float] | None = None
