"""Record types and type aliases that all packages share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

OutputType = Literal["probabilities", "logits", "scores"]
FloatArray = NDArray[np.floating[Any]]
IntArray = NDArray[np.integer[Any]]
BoolArray = NDArray[np.bool_]

# Columns by name. A text column is an object array with "" for a missing value, and a numeric
# column uses NaN. It is not a DataFrame because importing pandas takes longer than most jobs.
Table = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Categorical:
    """A dictionary-encoded column: row `i` has the value `categories[codes[i]]`."""

    codes: IntArray
    categories: tuple[str, ...]


@dataclass(frozen=True)
class ScoreLayout:
    """The meaning of the columns of a model's scores. Its fields are stored in the manifest."""

    classes: tuple[str, ...]
    # The column index of each class. If one column serves two classes, the other class has None.
    columns: tuple[int | None, ...]
    # The index of the positive class of binary data. None for multi-class and multi-label data.
    positive: int | None
    output: OutputType
    # The decision threshold of the positive class, or of each label of multi-label data. A score at
    # or above it predicts the class. For logits it is a probability. None selects the argmax, or,
    # for a single column or multi-label data, leaves the thresholded metrics undefined.
    thresholds: tuple[float, ...] | None
    # "lower": in a single column, a score at or below the threshold predicts the positive class.
    direction: Literal["higher", "lower"] = "higher"
    # Whether rows are ranked by the positive column minus the other, since they may be logits.
    difference: bool = False
    # The index of a binary dataset's positive class, if the model's columns add further classes.
    headline_class: int | None = None

    @property
    def positive_name(self) -> str | None:
        """The name of the positive class, for which the headline metrics are reported.

        The value is None if there is no positive class. The headline metrics are then macro
        averages over all classes.
        """
        class_index = self.headline_class if self.positive is None else self.positive
        if class_index is None:
            return None
        return self.classes[class_index]


class PartId(NamedTuple):
    """The fold, repeat and seed of a part. All are None with a single split and a single seed."""

    fold: str | None = None
    repeat: int | None = None  # None unless the folds are repeated
    seed: str | None = None

    @property
    def slice_names(self) -> tuple[str, ...]:
        """This part's values in the `slice` column of metrics.csv, such as ("fold=2", "seed=0").

        With repeated cross-validation, the fold's value has the form "fold=REPEAT.FOLD". The tuple
        is empty if the part has no fold and no seed.
        """
        names = []
        if self.fold is not None:
            repeat = "" if self.repeat is None else f"{self.repeat}."
            names.append(f"fold={repeat}{self.fold}")
        if self.seed is not None:
            names.append(f"seed={self.seed}")
        return tuple(names)


SINGLE_PART = PartId()


@dataclass(frozen=True)
class Part:
    """The labels and scores of one trained model's validation rows. The scores have no NaN.

    A model's predictions are a list of parts, one for each fold and seed. They share a layout,
    apart from its thresholds, and the indices of rows, groups and slices. The array fields
    are named after the .npy files of a stored version.
    """

    labels: IntArray | BoolArray  # class indices (rows,), or a multi-label mask (rows, classes)
    scores: FloatArray  # (rows, columns), float32 or float64, as the model returned them
    layout: ScoreLayout
    groups: IntArray | None = None  # non-negative group indices, which may have gaps
    slices: Mapping[str, Categorical] = field(default_factory=dict)  # the code -1 is in no slice
    weights: FloatArray | None = None  # non-negative sampling weights
    known: BoolArray | None = None  # the mask of observed multi-label cells; None means all
    rows: IntArray | None = None  # row indices in the dataset; None means 0, 1, 2, ...
    cases: IntArray | None = None  # a 64-bit hash of each row's id, or of its row of x
    id: PartId = SINGLE_PART
    days: IntArray | None = None  # the chronological index of each row's day

    @property
    def is_multilabel(self) -> bool:
        """Whether `labels` is a (rows, classes) mask, so that a row can have several labels."""
        return self.labels.ndim == 2


@dataclass(frozen=True)
class Estimate:
    """A metric's value, standard error and confidence interval. An undefined field is NaN."""

    value: float
    se: float
    low: float
    high: float

    def __float__(self) -> float:
        return float(self.value)


NO_ESTIMATE = Estimate(math.nan, math.nan, math.nan, math.nan)


@dataclass(frozen=True)
class Difference(Estimate):
    """The difference in a metric between two models, with its two-sided p-value."""

    p_value: float


@dataclass(frozen=True)
class Finding:
    """The result of a check that detected a problem. `message` gives the evidence and the fix."""

    check: str
    message: str
    column: str | None = None  # the input column of a `label-leak` finding
    share: float | None = None  # the fraction of the validation rows that were excluded


def build_findings_table(findings: Sequence[Finding]) -> Table:
    """Return `findings` as a table with the columns `check` and `message`."""
    return {
        "check": np.array([finding.check for finding in findings], object),
        "message": np.array([finding.message for finding in findings], object),
    }
