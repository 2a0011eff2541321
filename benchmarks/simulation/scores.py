"""Generators of labels, groups and scores whose true metrics are known."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from rocflow.records import Part, ScoreLayout

AUCS = [0.6, 0.8, 0.95, 0.99]
CLASS_SIZES_FROM_30 = [(30, 30), (30, 400), (100, 100), (100, 900)]  # (positives, negatives)
POPULATION_ROW_COUNT = 1_000_000  # approximates a true value that has no closed form
UNEQUAL_GROUP_SIZES = {
    "6 groups of 500 to 5 rows": np.array([500, 100, 30, 10, 5, 5]),
    "12 groups of 300 to 10 rows": np.geomspace(300, 10, 12).astype(int),
    "200 rows and 40 groups of 5": np.array([200] + [5] * 40),
}
HELD_OUT_GROUP_SIZES = {
    "12 groups, two of them large": np.array([300, 200, 80, 60, 40, 30, 20, 20, 15, 10, 10, 10]),
    "5 groups of 150 to 40 rows": np.array([150, 120, 80, 60, 40]),
    "25 groups of 100 / rank rows": 100 // np.arange(1, 26),
}


@dataclass(frozen=True)
class BinormalModel:
    """A model whose negatives score N(0, 1), and whose positives are normal with a given AUC."""

    auc: float
    positive_sd: float = 1.0

    @property
    def positive_mean(self) -> float:
        """The mean score of the positives that gives `auc`."""
        return NormalDist().inv_cdf(self.auc) * math.hypot(1, self.positive_sd)

    def build_part(self, labels: np.ndarray, noise: np.ndarray, **fields: Any) -> Part:
        """Return a Part with scores from standard normal `noise`, and any further `fields`.

        Its threshold is where sensitivity equals specificity.
        """
        scores = np.where(labels, self.positive_mean + self.positive_sd * noise, noise)
        return build_part(labels, scores, self.positive_mean / (1 + self.positive_sd), **fields)

    def compute_rates(self, threshold: float, prevalence: float) -> dict[str, float]:
        """Return the true sensitivity, specificity, PPV and NPV at `threshold`."""
        sensitivity = 1 - NormalDist(self.positive_mean, self.positive_sd).cdf(threshold)
        specificity = NormalDist().cdf(threshold)
        tp = sensitivity * prevalence
        tn = specificity * (1 - prevalence)
        return {
            "sensitivity": sensitivity,
            "specificity": specificity,
            "ppv": tp / (tp + 1 - prevalence - tn),
            "npv": tn / (tn + prevalence - tp),
        }


def build_part(
    labels: np.ndarray, scores: np.ndarray, threshold: float = 0.0, **fields: Any
) -> Part:
    """Return a Part of raw `scores`: a vector for two classes, or a column per class or label."""
    if scores.ndim == 1:
        layout = ScoreLayout(("0", "1"), (None, 0), 1, "scores", (threshold,))
        return Part(labels, scores[:, None].astype(float), layout, **fields)
    columns = tuple(range(scores.shape[1]))
    thresholds = (threshold,) * len(columns) if labels.ndim == 2 else None
    layout = ScoreLayout(tuple(map(str, columns)), columns, None, "scores", thresholds)
    return Part(labels, scores, layout, **fields)


def make_indicators(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return `labels` as 0/1 indicators, in the shape of the scores that `build_part` takes."""
    return labels if class_count == 2 else np.eye(class_count)[labels]


def make_labels(*class_sizes: int) -> np.ndarray:
    """Return sorted class indices, with `class_sizes[i]` rows of class i."""
    return np.repeat(np.arange(len(class_sizes)), class_sizes)


def scale_to_population(class_sizes: Iterable[int]) -> list[int]:
    """Multiply `class_sizes` by one integer so that they sum to about POPULATION_ROW_COUNT."""
    sizes = list(class_sizes)
    factor = POPULATION_ROW_COUNT // sum(sizes)
    return [size * factor for size in sizes]


def draw_noise(
    rng: np.random.Generator,
    shape: tuple[int, ...],
    groups: np.ndarray | None,
    correlation: float = 0.5,
) -> np.ndarray:
    """Return standard normal noise with `correlation` between the rows of each of `groups`."""
    row_noise = rng.normal(size=shape)
    if groups is None:
        return row_noise
    group_effects = rng.normal(size=(groups.max() + 1, *shape[1:]))
    return combine_normals(group_effects[groups], row_noise, math.sqrt(correlation))


def combine_normals(base: np.ndarray, independent: np.ndarray, correlation: float) -> np.ndarray:
    """Combine two independent standard normals into one that has `correlation` with `base`."""
    return correlation * base + math.sqrt(1 - correlation**2) * independent
