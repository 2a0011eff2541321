"""Studies of cross-validation.

The null hypothesis holds for two learners of one type on equally informative feature sets.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from rocflow.records import Part, PartId
from rocflow.stats.sample import Sample
from simulation.scores import BinormalModel, build_part, draw_noise
from simulation.trials import (
    Study,
    Trial,
    compare_models,
    iter_operating_points,
    record_event,
    record_interval,
    record_null_test,
)

GROUP_SIZE = 4
REFERENCE_SEED_COUNT = 200  # unevaluated seeds, whose mean approximates the true value

# Maps training rows and their (rows, targets) indicators to (features, targets) linear weights.
type Learner = Callable[[np.ndarray, np.ndarray], np.ndarray]


def fit_mean_difference(x: np.ndarray, target_mask: np.ndarray) -> np.ndarray:
    """Return each feature's mean over each target's positives, minus that over its negatives."""
    positive_weights = target_mask / target_mask.sum(axis=0)
    negative_weights = ~target_mask / (~target_mask).sum(axis=0)
    return np.asarray(x.T @ (positive_weights - negative_weights))


def fit_best_feature(x: np.ndarray, target_mask: np.ndarray) -> np.ndarray:
    """Return weights of +1 or -1 for the feature with the largest mean difference, and else 0."""
    differences = fit_mean_difference(x, target_mask)
    best_mask = abs(differences) == abs(differences).max(axis=0)
    return np.asarray(np.sign(differences) * best_mask)


def fit_ridge(x: np.ndarray, target_mask: np.ndarray) -> np.ndarray:
    """Return the weights of a ridge regression on the targets, with a penalty of 1."""
    centred = x - x.mean(axis=0)
    return np.linalg.solve(centred.T @ centred + np.eye(x.shape[1]), centred.T @ target_mask)


@dataclass(frozen=True)
class FoldDesign:
    """The learner, the data and the split of one cross-validation experiment."""

    learner: Learner
    feature_count: int
    row_count: int = 120
    class_count: int = 2
    fold_count: int = 5
    grouping: str = ""  # groups are "intact" within a fold, "split" across folds, or absent
    seed_count: int = 1  # each seed adds independent noise to the weights

    def __str__(self) -> str:
        return " ".join(str(getattr(value, "__name__", value)) for value in vars(self).values())

    def compute_class_means(self, auc: float) -> np.ndarray:
        """Return (classes, features) means for which the optimal binary classifier has `auc`.

        Each feature is less informative than the previous one.
        """
        direction = 0.6 ** np.arange(self.feature_count)
        direction *= BinormalModel(auc).positive_mean / np.linalg.norm(direction)
        class_means = np.zeros((self.class_count, self.feature_count))
        for class_index in range(1, self.class_count):
            class_means[class_index] = np.roll(direction, class_index - 1)
        return class_means

    def assign_folds(self, rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
        """Return a random fold index for each row, such that every fold has every class."""
        if self.grouping == "intact":
            group_folds = rng.permutation(self.row_count // GROUP_SIZE) % self.fold_count
            return group_folds.repeat(GROUP_SIZE)
        return np.lexsort([rng.random(self.row_count), labels]).argsort() % self.fold_count


class CrossValidationResult(NamedTuple):
    """The out-of-fold scores of one learner, and the parameters that give their true metrics."""

    parts: list[Part]
    weights: np.ndarray  # (models, features, targets), for every fold and reference seed
    class_means: np.ndarray

    def compute_mean_scores(self) -> np.ndarray:
        """Return each class's mean score in standard deviations, as (models, classes, targets)."""
        unit_weights = self.weights / np.linalg.norm(self.weights, axis=1, keepdims=True)
        return self.class_means @ unit_weights

    def compute_true_auc(self) -> float:
        """Return the population AUC, averaged over the models and the classes."""
        mean_scores = self.compute_mean_scores()
        _, class_count, target_count = mean_scores.shape
        targets = np.arange(target_count)
        positive_means = mean_scores[:, targets + class_count - target_count, targets]
        pairwise_aucs = ndtr((positive_means[:, None] - mean_scores) / np.sqrt(2))
        # The AUC of the target class against itself, 0.5, is removed from the sum.
        return float((pairwise_aucs.sum(axis=1) - 0.5).mean() / (class_count - 1))

    def compute_positive_rates(self, threshold: float) -> np.ndarray:
        """Return the population FPR and TPR at `threshold`, averaged over the models."""
        standardised_thresholds = threshold / np.linalg.norm(self.weights, axis=1)
        distances = self.compute_mean_scores()[:, :, 0] - standardised_thresholds
        return np.asarray(ndtr(distances).mean(axis=0))


def run_cross_validation(
    rng: np.random.Generator, design: FoldDesign, aucs: tuple[float, ...], repeat_count: int
) -> list[CrossValidationResult]:
    """Cross-validate the design's learner on one feature set for each of `aucs`, on shared folds.

    Each of `aucs` is that of the optimal classifier on its feature set.
    """
    labels = np.arange(design.row_count) % design.class_count
    groups = noise_groups = None
    if design.grouping:
        groups = np.arange(design.row_count) // GROUP_SIZE
        # The noise is correlated between the rows of one class in one group.
        noise_groups = groups * design.class_count + labels
    fold_assignments = [design.assign_folds(rng, labels) for _ in range(repeat_count)]
    targets = np.array([1]) if design.class_count == 2 else np.arange(design.class_count)
    target_mask = labels[:, None] == targets
    weight_shape = (design.feature_count, len(targets))
    results = []
    for auc in aucs:
        class_means = design.compute_class_means(auc)
        noise = draw_noise(rng, (design.row_count, design.feature_count), noise_groups)
        x = class_means[labels] + noise
        seed_noise = np.zeros((1, *weight_shape))
        if design.seed_count > 1:
            total_seed_count = design.seed_count + REFERENCE_SEED_COUNT
            seed_noise = 0.2 * rng.normal(size=(total_seed_count, *weight_shape))
        parts = []
        reference_weights = []
        for repeat, fold in itertools.product(range(repeat_count), range(design.fold_count)):
            train_mask = fold_assignments[repeat] != fold
            row_indices = np.flatnonzero(~train_mask)
            fold_groups = None if groups is None else groups[row_indices]
            weights = design.learner(x[train_mask], target_mask[train_mask]) + seed_noise
            reference_weights.append(weights[-REFERENCE_SEED_COUNT:])
            for seed in range(design.seed_count):
                scores = (x[row_indices] @ weights[seed]).squeeze()
                part_id = PartId(str(fold), repeat, str(seed))
                part = build_part(
                    labels[row_indices], scores, groups=fold_groups, rows=row_indices, id=part_id
                )
                parts.append(part)
        results.append(CrossValidationResult(parts, np.concatenate(reference_weights), class_means))
    return results


def _simulate_cell(
    rng: np.random.Generator,
    sample_count: int,
    row: str,
    design: FoldDesign,
    auc: float,
    repeat_count: int,
) -> Iterator[Trial]:
    """Yield the interval and the null test of two equally good learners, for each sample."""
    cell = f"{design}, {auc}, {repeat_count}"
    for _ in range(sample_count):
        result_a, result_b = run_cross_validation(rng, design, (auc, auc), repeat_count)
        estimate, difference = compare_models(result_a.parts, result_b.parts)["roc_auc"]
        yield record_interval(row, cell, estimate, result_a.compute_true_auc())
        yield record_null_test(row, cell, difference)


def simulate_folds(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield AUC trials for single and repeated cross-validation of stable and unstable learners."""
    designs = [
        FoldDesign(fit_mean_difference, 5),
        FoldDesign(fit_mean_difference, 40),
        FoldDesign(fit_best_feature, 200, row_count=300),
    ]
    for design, auc, repeat_count in itertools.product(designs, (0.5, 0.65, 0.85), (1, 3)):
        row = "Folds, one repeat" if repeat_count == 1 else "Folds, repeated"
        yield from _simulate_cell(rng, sample_count, row, design, auc, repeat_count)


def simulate_held_out_folds(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield AUC trials for held-out designs: other learners, more classes, groups and seeds."""
    designs_by_row = {
        "Folds, other learners †": [
            FoldDesign(fit_ridge, 60, fold_count=10),
            FoldDesign(fit_best_feature, 8, row_count=500),
        ],
        "Folds, macro AUC †": [
            FoldDesign(fit_mean_difference, 10, class_count=3),
            FoldDesign(fit_best_feature, 20, row_count=200, class_count=4),
        ],
        "Folds, grouped rows †": [
            FoldDesign(fit_mean_difference, 5, row_count=160, grouping="intact"),
            FoldDesign(fit_mean_difference, 2, grouping="split"),
        ],
        "Folds and seeds †": [
            FoldDesign(fit_mean_difference, 5, seed_count=3),
            FoldDesign(fit_mean_difference, 8, class_count=3, fold_count=3, seed_count=2),
        ],
    }
    for row, designs in designs_by_row.items():
        for design, (auc, repeat_count) in itertools.product(designs, [(0.6, 1), (0.85, 2)]):
            yield from _simulate_cell(rng, sample_count, row, design, auc, repeat_count)


def simulate_fold_operating_points(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield trials of sensitivity and specificity at operating points on the pooled folds."""
    designs = [
        FoldDesign(fit_mean_difference, 5),
        FoldDesign(fit_mean_difference, 40),
        FoldDesign(fit_best_feature, 20, row_count=300),
    ]
    for design, auc, repeat_count in itertools.product(designs, (0.6, 0.85), (1, 3)):
        for _ in range(sample_count):
            (result,) = run_cross_validation(rng, design, (auc,), repeat_count)
            part_samples = [Sample.from_part(part) for part in result.parts]
            sample = Sample.from_pooled_parts(result.parts, part_samples)
            for rule, metric, threshold, estimate in iter_operating_points(sample):
                if metric not in ("sensitivity", "specificity"):
                    continue
                fpr, tpr = result.compute_positive_rates(threshold)
                true_value = tpr if metric == "sensitivity" else 1 - fpr
                cell = f"{design}, {auc}, {repeat_count}, {rule} {metric}"
                yield record_interval("Operating points, folds", cell, estimate, true_value)


def simulate_fold_power(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield whether the test detects a true difference in AUC between two stable learners."""
    design = FoldDesign(fit_mean_difference, 3, row_count=200)
    for repeat_count, _ in itertools.product((1, 5), range(sample_count)):
        better, worse = run_cross_validation(rng, design, (0.9, 0.75), repeat_count)
        _, difference = compare_models(better.parts, worse.parts)["roc_auc"]
        row = f"Power: stable learners at 0.9 and 0.75 on 200 rows, {repeat_count} x 5 folds"
        yield record_event(row, row, difference.low > 0)


STUDIES: dict[str, Study] = {
    "folds": simulate_folds,
    "further_folds": simulate_held_out_folds,
    "fold_operating": simulate_fold_operating_points,
    "fold_power": simulate_fold_power,
}
