"""Studies of the paired test of two models on one split: false alarms, power, groups, weights."""

import itertools
from collections.abc import Iterator

import numpy as np

from rocflow.records import Part
from rocflow.stats.settings import HEADLINE_METRICS, Settings
from simulation.scores import (
    AUCS,
    CLASS_SIZES_FROM_30,
    HELD_OUT_GROUP_SIZES,
    POPULATION_ROW_COUNT,
    UNEQUAL_GROUP_SIZES,
    BinormalModel,
    build_part,
    combine_normals,
    draw_noise,
    make_indicators,
    make_labels,
)
from simulation.trials import (
    NORMAL_QUANTILE,
    Study,
    Trial,
    compare_models,
    compute_metric_values,
    record_event,
    record_interval,
    record_null_test,
)


def _draw_pair(
    rng: np.random.Generator,
    class_sizes: tuple[int, int],
    model_a: BinormalModel,
    model_b: BinormalModel,
    correlation: float,
) -> tuple[list[Part], list[Part]]:
    """Return two models' parts with correlated errors, for (positives, negatives) `class_sizes`."""
    labels = make_labels(*reversed(class_sizes))
    errors_a, independent_errors = rng.normal(size=(2, len(labels)))
    errors_b = combine_normals(errors_a, independent_errors, correlation)
    return [model_a.build_part(labels, errors_a)], [model_b.build_part(labels, errors_b)]


def _format_class_sizes(class_sizes: tuple[int, int]) -> str:
    return "+".join(map(str, class_sizes))


def simulate_paired_tests(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield null tests of models with equal AUC, whose ROC curves are identical or cross."""
    designs = [(1, 0.2), (1, 0.9), (2, 0.5)]
    for class_sizes, auc, design in itertools.product(CLASS_SIZES_FROM_30, AUCS, designs):
        positive_sd, correlation = design
        models = (BinormalModel(auc), BinormalModel(auc, positive_sd))
        cell = f"{_format_class_sizes(class_sizes)} {auc} x{positive_sd} correlation {correlation}"
        metrics = HEADLINE_METRICS if positive_sd == 1 and auc in (0.8, 0.99) else ["roc_auc"]
        for _ in range(sample_count):
            parts_a, parts_b = _draw_pair(rng, class_sizes, *models, correlation)
            for metric, (_, difference) in compare_models(parts_a, parts_b, metrics).items():
                row = "AUC" if metric == "roc_auc" else "Other headline metrics"
                yield record_null_test(row, f"{cell} {metric}", difference)


def simulate_bootstrap_tests(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield null tests of the AUC and F1 with `intervals: bootstrap`."""
    settings = Settings(intervals="bootstrap", resamples=256)
    for class_sizes, auc in itertools.product([(30, 30), (40, 300)], (0.7, 0.95)):
        model = BinormalModel(auc)
        for _ in range(sample_count):
            parts_a, parts_b = _draw_pair(rng, class_sizes, model, model, 0.5)
            results = compare_models(parts_a, parts_b, ["roc_auc", "f1"], settings)
            for metric, (_, difference) in results.items():
                cell = f"{_format_class_sizes(class_sizes)} {auc} {metric}"
                yield record_null_test("`intervals: bootstrap` †", cell, difference)


def simulate_power(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield whether the default test and DeLong's detect a true difference between high AUCs."""
    for class_sizes, better_auc, worse_auc in ((50, 50), 0.99, 0.95), ((100, 900), 0.985, 0.97):
        models = (BinormalModel(better_auc), BinormalModel(worse_auc))
        row = f"Power: AUC {better_auc} and {worse_auc} on {_format_class_sizes(class_sizes)} rows"
        for _ in range(sample_count):
            _, difference = compare_models(*_draw_pair(rng, class_sizes, *models, 0.7))["roc_auc"]
            yield record_event(row, row, difference.low > 0)
            is_delong_significant = difference.value > NORMAL_QUANTILE * difference.se
            yield record_event(f"{row}, DeLong's test", row, is_delong_significant)


def simulate_unequal_groups(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield AUC trials for a few groups of unequal size.

    A group's positives share one random effect and its negatives another, so groups differ in AUC.
    """
    designs = (UNEQUAL_GROUP_SIZES | HELD_OUT_GROUP_SIZES).items()
    for (name, sizes), auc, correlation in itertools.product(designs, (0.75, 0.95), (0.05, 0.4)):
        model = BinormalModel(auc)
        groups = make_labels(*sizes)
        row = "AUC, few unequal groups" + (" †" if name in HELD_OUT_GROUP_SIZES else "")
        cell = f"{name}, {auc}, correlation {correlation}"
        for _ in range(sample_count):
            labels = (rng.random(len(groups)) < 0.4).astype(int)
            noise_groups = 2 * groups + labels
            errors_a = draw_noise(rng, labels.shape, noise_groups, correlation)
            independent_errors = draw_noise(rng, labels.shape, noise_groups, correlation)
            errors_b = combine_normals(errors_a, independent_errors, 0.6)
            parts_a = [model.build_part(labels, errors_a, groups=groups)]
            parts_b = [model.build_part(labels, errors_b, groups=groups)]
            estimate, difference = compare_models(parts_a, parts_b)["roc_auc"]
            yield record_interval(row, cell, estimate, auc)
            yield record_null_test(row, cell, difference)


def simulate_sampling_weights(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield trials with log-normal row weights, where rows of higher weight are harder."""

    def draw_parts(
        row_count: int, class_count: int, is_grouped: bool, log_weight_sd: float, shift: float
    ) -> list[Part]:
        groups = np.arange(row_count) // 5 if is_grouped else None
        labels = rng.integers(0, class_count, row_count)
        difficulty = draw_noise(rng, (row_count,), groups)
        weights = np.exp(log_weight_sd * difficulty)
        indicators = make_indicators(labels, class_count)
        signal = (indicators.T * shift * (1 - 0.2 * np.tanh(difficulty))).T
        errors_a = draw_noise(rng, signal.shape, groups)
        errors_b = combine_normals(errors_a, draw_noise(rng, signal.shape, groups), 0.6)
        return [
            build_part(labels, signal + errors, shift / 2, groups=groups, weights=weights)
            for errors in (errors_a, errors_b)
        ]

    row = "Sampling weights †"
    metrics = ["roc_auc", "recall", "f1"]
    designs = [(100, 2, False), (600, 2, False), (300, 4, False), (300, 2, True)]
    for design, log_weight_sd, shift in itertools.product(designs, (0.5, 1), (1, 2.5)):
        row_count, class_count, is_grouped = design
        parameters = (class_count, is_grouped, log_weight_sd, shift)
        population, _ = draw_parts(POPULATION_ROW_COUNT, *parameters)
        true_values = compute_metric_values(population, metrics)
        cell = (
            f"{row_count} rows, {class_count} classes, grouped: {is_grouped},"
            f" log-weight SD {log_weight_sd}, {shift}"
        )
        for _ in range(sample_count):
            part_a, part_b = draw_parts(row_count, *parameters)
            results = compare_models([part_a], [part_b], metrics)
            for metric, (estimate, difference) in results.items():
                yield record_interval(row, f"{cell} {metric}", estimate, true_values[metric])
                yield record_null_test(row, f"{cell} {metric}", difference)


STUDIES: dict[str, Study] = {
    "paired_tests": simulate_paired_tests,
    "bootstrap": simulate_bootstrap_tests,
    "power": simulate_power,
    "unequal_groups": simulate_unequal_groups,
    "weights": simulate_sampling_weights,
}
