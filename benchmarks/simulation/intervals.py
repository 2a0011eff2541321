"""Studies of the confidence intervals of one model on one split."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from rocflow.records import Part
from rocflow.stats.sample import Sample
from simulation.scores import (
    AUCS,
    CLASS_SIZES_FROM_30,
    POPULATION_ROW_COUNT,
    BinormalModel,
    build_part,
    draw_noise,
    make_labels,
    scale_to_population,
)
from simulation.trials import (
    NORMAL_QUANTILE,
    Study,
    Trial,
    compute_metric_values,
    estimate_auc,
    estimate_headline_metrics,
    iter_operating_points,
    record_interval,
)

# Each is (positives, negatives).
CLASS_SIZES = [(10, 90), (25, 25), (20, 400), (100, 100), (100, 900), (500, 500)]


def _mark_as_logits(part: Part) -> Part:
    return replace(part, layout=replace(part.layout, output="logits"))


def _iter_binormal_designs(
    class_sizes: Sequence[tuple[int, int]], aucs: Sequence[float]
) -> Iterator[tuple[BinormalModel, np.ndarray, str]]:
    """Yield (model, labels, cell name) for each size and AUC, with equal and unequal variances."""
    for sizes, auc, positive_sd in itertools.product(class_sizes, aucs, (1, 2)):
        positive_count, negative_count = sizes
        cell = f"{positive_count}+{negative_count} {auc} x{positive_sd}"
        yield BinormalModel(auc, positive_sd), make_labels(negative_count, positive_count), cell


def simulate_normal_scores(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield trials of the default AUC interval and of DeLong's, on binormal scores."""
    for model, labels, cell in _iter_binormal_designs(CLASS_SIZES, AUCS):
        for _ in range(sample_count):
            estimate = estimate_auc(model.build_part(labels, rng.normal(size=len(labels))))
            yield record_interval("AUC, normal scores", cell, estimate, model.auc)
            half_width = NORMAL_QUANTILE * estimate.se
            delong_estimate = replace(
                estimate, low=estimate.value - half_width, high=min(estimate.value + half_width, 1)
            )
            yield record_interval("The same, `intervals: delong`", cell, delong_estimate, model.auc)


def simulate_non_normal_scores(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield AUC trials for exponential, heavy-tailed, discrete and mixture score distributions."""

    def draw_normal(y: np.ndarray, auc: float) -> np.ndarray:
        return rng.normal(size=len(y)) + y * BinormalModel(auc).positive_mean

    def draw_exponential(y: np.ndarray, auc: float) -> np.ndarray:
        return rng.exponential(np.where(y, auc / (1 - auc), 1))

    def draw_heavy_tailed(y: np.ndarray, auc: float) -> np.ndarray:
        return rng.standard_t(3, len(y)) + y * BinormalModel(auc, 1.5).positive_mean

    def draw_ratings(y: np.ndarray, auc: float) -> np.ndarray:
        return np.clip(draw_normal(y, auc).round(), -1, 3)

    def draw_mixture(y: np.ndarray, auc: float) -> np.ndarray:
        # Some positives are fully separated, and the rest are distributed as the negatives are.
        separated_mask = y * (rng.random(len(y)) < 2 * auc - 1)
        return draw_normal(separated_mask, 1 - 1e-9)

    distributions: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
        "exponential": draw_exponential,
        "heavy-tailed": draw_heavy_tailed,
        "five ratings": draw_ratings,
        "mixture": draw_mixture,
    }
    for (name, draw_scores), auc in itertools.product(distributions.items(), AUCS):
        population = make_labels(*scale_to_population((1, 1)))
        true_auc = estimate_auc(build_part(population, draw_scores(population, auc))).value
        for positive_count, negative_count in (10, 90), (25, 25), (100, 900):
            labels = make_labels(negative_count, positive_count)
            cell = f"{name} {positive_count}+{negative_count} {auc}"
            for _ in range(sample_count):
                estimate = estimate_auc(build_part(labels, draw_scores(labels, auc)))
                yield record_interval("AUC, four other shapes", cell, estimate, true_auc)


def simulate_undetected_positives(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield trials on 30 + 970 rows where a tenth of the positives score as negatives: AUC 0.95."""
    labels = make_labels(970, 30)
    for _ in range(2 * sample_count):
        detected_mask = labels * (rng.random(len(labels)) < 0.9)
        scores = rng.normal(size=len(labels)) + 10 * detected_mask
        estimate = estimate_auc(build_part(labels, scores))
        yield record_interval("AUC, a tenth of 30 positives undetected †", "30+970", estimate, 0.95)


def simulate_binary_metrics(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield trials of average precision and of the thresholded metrics, for two classes."""
    metrics = ["average_precision", "accuracy", "precision", "recall", "f1"]
    for model, labels, cell in _iter_binormal_designs(CLASS_SIZES_FROM_30, AUCS):
        population = make_labels(*scale_to_population(np.bincount(labels)))
        population_part = model.build_part(population, rng.normal(size=len(population)))
        true_values = compute_metric_values(population_part, metrics)
        for _ in range(sample_count):
            part = model.build_part(labels, rng.normal(size=len(labels)))
            for metric, (estimate, method) in estimate_headline_metrics(part, metrics).items():
                row = "Average precision, F1"
                if method == "wilson":
                    row = "Plain proportions, `wilson`"
                yield record_interval(row, f"{cell} {metric}", estimate, true_values[metric])


def simulate_operating_points(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield trials of the rates at operating points, on independent, weighted and grouped rows."""

    def iter_trials(row: str, cell: str, model: BinormalModel, part: Part) -> Iterator[Trial]:
        for rule, metric, threshold, estimate in iter_operating_points(Sample.from_part(part)):
            true_value = model.compute_rates(threshold, part.labels.mean())[metric]
            yield record_interval(row, f"{cell} {rule} {metric}", estimate, true_value)

    for model, labels, cell in _iter_binormal_designs(CLASS_SIZES_FROM_30, AUCS[:3]):
        for _ in range(sample_count):
            part = model.build_part(labels, rng.normal(size=len(labels)))
            yield from iter_trials("Operating points", cell, model, part)

    row_count = 300
    labels = np.arange(row_count) % 3 // 2
    groups = np.arange(row_count) // 10
    for auc, sampling in itertools.product((0.7, 0.9), ("weighted", "grouped")):
        model = BinormalModel(auc)
        cell = f"{auc} {sampling}"
        for _ in range(sample_count):
            if sampling == "grouped":
                part = model.build_part(
                    labels, draw_noise(rng, labels.shape, groups), groups=groups
                )
            else:
                noise = rng.normal(size=row_count)
                part = model.build_part(labels, noise, weights=rng.lognormal(0, 0.7, row_count))
            yield from iter_trials("Operating points, groups or weights †", cell, model, part)


def simulate_multiclass(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield trials of macro-averaged metrics, for 3 to 10 classes of equal or unequal size."""

    def draw_part(class_sizes: Sequence[int], shift: float) -> Part:
        labels = make_labels(*class_sizes)
        class_shifts = shift * np.linspace(0.7, 1.3, len(class_sizes))
        logits = rng.normal(size=(len(labels), len(class_sizes)))
        logits[np.arange(len(labels)), labels] += class_shifts[labels]
        return _mark_as_logits(build_part(labels, logits))

    designs = [(10, 10, 10), (10, 40, 200), (300, 100, 30, 30), (30,) * 10]
    for class_sizes, shift in itertools.product(designs, (0.5, 2, 3.5)):
        true_values = compute_metric_values(draw_part(scale_to_population(class_sizes), shift))
        metrics = ["roc_auc"]
        if min(class_sizes) >= 30:
            metrics += ["average_precision", "precision", "recall", "f1"]
        for _ in range(sample_count):
            part = draw_part(class_sizes, shift)
            for metric, (estimate, _) in estimate_headline_metrics(part, metrics).items():
                row = "Macro AUC" if metric == "roc_auc" else "Other macro averages"
                cell = f"{class_sizes} {shift} {metric}"
                yield record_interval(row, cell, estimate, true_values[metric])


def simulate_small_classes(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield trials of macro precision and F1 for many small classes of fixed or random size.

    A misclassified row is assigned uniformly to one of the other classes.
    """
    designs = [(100, 5, True), (100, 5, False), (200, 10, True), (40, 8, False)]
    for design, accuracy in itertools.product(designs, (0.5, 0.85)):
        class_count, class_size, is_size_fixed = design
        row_count = class_count * class_size
        recall = accuracy + np.linspace(-0.1, 0.08, class_count)
        fp = ((1 - recall).sum() - (1 - recall)) / (class_count - 1)  # per row of the class
        true_values = {"precision": recall / (recall + fp), "f1": 2 * recall / (recall + fp + 1)}
        row = "Macro precision and F1, small classes" + ("" if class_count == 100 else " †")
        cell = f"{class_count} x {class_size} {accuracy} fixed: {is_size_fixed}"
        one_hot_scores = np.eye(class_count, dtype=np.float32)
        for _ in range(sample_count):
            if is_size_fixed:
                y = np.arange(row_count) % class_count
            else:
                y = rng.integers(0, class_count, row_count)
            incorrect_labels = (y + rng.integers(1, class_count, row_count)) % class_count
            predicted_labels = np.where(rng.random(row_count) < recall[y], y, incorrect_labels)
            part = build_part(y, one_hot_scores[predicted_labels])
            for metric, (estimate, _) in estimate_headline_metrics(part, list(true_values)).items():
                yield record_interval(row, f"{cell} {metric}", estimate, true_values[metric].mean())


def simulate_multilabel(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield trials for 20 labels with prevalences of 2% to 40%, and calibrated logits."""
    prevalences = np.geomspace(0.02, 0.4, 20)
    prior_logits = np.log(prevalences / (1 - prevalences))

    def draw_part(row_count: int, shift: float) -> Part:
        labels = rng.random((row_count, len(prevalences))) < prevalences
        log_likelihood_ratios = shift * (rng.normal(size=labels.shape) + shift * (labels - 0.5))
        return _mark_as_logits(build_part(labels, log_likelihood_ratios + prior_logits, 0.5))

    for shift in 1.5, 2.5:
        thresholds = shift / 2 - prior_logits / shift
        tp = prevalences * ndtr(shift - thresholds)
        fp = (1 - prevalences) * ndtr(-thresholds)
        true_values = {
            "precision": np.mean(tp / (tp + fp)),
            "f1": np.mean(2 * tp / (tp + fp + prevalences)),
            **compute_metric_values(draw_part(POPULATION_ROW_COUNT // 2, shift), ["log_loss"]),
        }
        for row_count, _ in itertools.product((300, 1000, 3000), range(sample_count)):
            part = draw_part(row_count, shift)
            for metric, (estimate, _) in estimate_headline_metrics(part, list(true_values)).items():
                title = "log loss" if metric == "log_loss" else "macro precision and F1"
                cell = f"{row_count} {shift} {metric}"
                yield record_interval(f"Multi-label {title}", cell, estimate, true_values[metric])


def simulate_grouped_rows(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield trials of the headline metrics, for correlated rows in groups of random size."""
    mean_group_size = 8

    def draw_part(auc: float, group_count: int, correlation: float, has_group_labels: bool) -> Part:
        groups = np.repeat(np.arange(group_count), rng.geometric(1 / mean_group_size, group_count))
        labels = groups % 2 if has_group_labels else (rng.random(len(groups)) < 0.4).astype(int)
        noise = draw_noise(rng, labels.shape, groups, correlation)
        return BinormalModel(auc).build_part(labels, noise, groups=groups)

    for auc, has_group_labels in itertools.product(AUCS, (False, True)):
        population = draw_part(auc, POPULATION_ROW_COUNT // mean_group_size, 0, has_group_labels)
        true_values = compute_metric_values(population)
        for group_count, correlation in (20, 0.3), (20, 0.9), (60, 0.9):
            cell = (
                f"{group_count} groups, {auc}, correlation {correlation},"
                f" one label a group: {has_group_labels}"
            )
            for _ in range(sample_count):
                part = draw_part(auc, group_count, correlation, has_group_labels)
                for metric, (estimate, _) in estimate_headline_metrics(part).items():
                    title = "AUC" if metric == "roc_auc" else "Other headline metrics"
                    row = f"{title}, grouped rows"
                    yield record_interval(row, f"{cell} {metric}", estimate, true_values[metric])


STUDIES: dict[str, Study] = {
    "normal_scores": simulate_normal_scores,
    "other_shapes": simulate_non_normal_scores,
    "missed_positives": simulate_undetected_positives,
    "two_classes": simulate_binary_metrics,
    "operating": simulate_operating_points,
    "many_classes": simulate_multiclass,
    "small_classes": simulate_small_classes,
    "many_labels": simulate_multilabel,
    "grouped_rows": simulate_grouped_rows,
}
