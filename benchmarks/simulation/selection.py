"""Studies of multiple comparisons, among models or slices that are all equally good."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rocflow.records import Categorical, Part
from rocflow.stats.comparison import (
    choose_pairs,
    compute_bonferroni_confidence,
    compute_differences,
    evaluate_selection,
    iter_adjusted_differences,
)
from rocflow.stats.estimation import estimate_metrics
from rocflow.stats.sample import Sample, iter_slice_rows
from rocflow.stats.settings import get_headline_id
from rocflow.stats.slice_tests import build_slice_tests_table
from simulation.scores import (
    BinormalModel,
    build_part,
    combine_normals,
    draw_noise,
    make_indicators,
    make_labels,
)
from simulation.trials import DEFAULT_SETTINGS, Study, Trial, estimate_auc, record_event

CONFIDENCE = 0.95
SIGNIFICANCE_LEVEL = 0.05


def _draw_equal_models(
    rng: np.random.Generator, model_count: int, auc: float, class_count: int, is_grouped: bool
) -> dict[str, list[Part]]:
    """Return the parts of models "0", "1", ..., with equal true `auc` and correlated errors."""
    labels = np.arange(200) % class_count
    groups = np.arange(200) // 5 if is_grouped else None
    signal = BinormalModel(auc).positive_mean * make_indicators(labels, class_count)
    shared_errors = draw_noise(rng, signal.shape, groups)
    models = {}
    for index in range(model_count):
        errors = combine_normals(shared_errors, draw_noise(rng, signal.shape, groups), 0.7)
        models[str(index)] = [build_part(labels, signal + errors, groups=groups)]
    return models


def _detect_false_conclusions(models: dict[str, list[Part]], true_auc: float) -> dict[str, bool]:
    """Return, by table row, whether each type of false conclusion is drawn about equal `models`."""
    load_parts = models.__getitem__
    metric_id = get_headline_id("roc_auc", models["0"][0].layout.positive_name)
    estimates = {name: estimate_auc(parts[0]) for name, parts in models.items()}
    aucs = {name: estimate.value for name, estimate in estimates.items()}
    best_name = max(aucs, key=aucs.__getitem__)
    selection = evaluate_selection(load_parts, list(models), DEFAULT_SETTINGS)

    # The gate compares model "0" with the best of the others.
    other_names = list(models)[1:]
    gate_pair = ("0", max(other_names, key=aucs.__getitem__))
    gate_confidence = compute_bonferroni_confidence(CONFIDENCE, len(other_names))
    gate_settings = replace(DEFAULT_SETTINGS, confidence=gate_confidence)
    gate_differences = compute_differences(load_parts, [gate_pair], gate_settings, metric_id)

    pairs = choose_pairs(aucs, None)
    differences = compute_differences(load_parts, pairs, DEFAULT_SETTINGS, metric_id)
    adjusted_rows = iter_adjusted_differences(pairs, [differences[pair] for pair in pairs], None)
    adjusted_p_values = [row[-1] for row in adjusted_rows]
    return {
        "The winner's `low` is above the truth †": estimates[best_name].low > true_auc,
        "Its `selection_low` is above the truth †": selection[best_name].low > true_auc,
        "`could_be_best` drops a best model †": not selection["0"].could_be_best,
        "`against: best` fails an equal model †": gate_differences[gate_pair]["roc_auc"].high < 0,
        "Some pair differs significantly †": any(p < SIGNIFICANCE_LEVEL for p in adjusted_p_values),
    }


def simulate_model_selection(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield the false conclusions from selecting the best of 5 to 20 equally good models."""
    designs = [(20, 0.8, 2, False), (5, 0.95, 2, False), (8, 0.8, 3, False), (12, 0.8, 2, True)]
    for model_count, auc, class_count, is_grouped in designs:
        cell = f"{model_count} models, {auc}, {class_count} classes, grouped: {is_grouped}"
        for _ in range(sample_count):
            models = _draw_equal_models(rng, model_count, auc, class_count, is_grouped)
            for row, has_occurred in _detect_false_conclusions(models, auc).items():
                yield record_event(row, cell, has_occurred)


def simulate_slice_tests(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield whether any slice differs significantly, when all have the same true metrics."""
    designs = [(300, 40), (200, 100, 50, 25, 12), (20,) * 15]
    metric_ids = [get_headline_id(metric, "1") for metric in ("roc_auc", "accuracy")]
    for slice_sizes, auc, _ in itertools.product(designs, (0.75, 0.95), range(sample_count)):
        codes = make_labels(*slice_sizes)
        sites = Categorical(codes, tuple(map(str, range(len(slice_sizes)))))
        labels = (rng.random(len(codes)) < 0.4).astype(int)
        sample = Sample.from_part(
            BinormalModel(auc).build_part(labels, rng.normal(size=len(codes)))
        )
        estimates = {}
        row_counts = {}
        for slice_name, row_indices in iter_slice_rows({"site": sites}):
            row_counts[slice_name] = len(row_indices)
            slice_sample = sample.take_rows(row_indices)
            slice_estimates = estimate_metrics(slice_sample, DEFAULT_SETTINGS, metric_ids)
            for metric_id, estimate in slice_estimates.items():
                estimates[metric_id._replace(slice=slice_name)] = estimate
        table = build_slice_tests_table(estimates, row_counts, CONFIDENCE)
        assert table is not None
        for metric_id in metric_ids:
            p_values = table["p_adjusted"][table["metric"] == metric_id.metric]
            cell = f"{slice_sizes} {auc} {metric_id.metric}"
            is_significant = (p_values < SIGNIFICANCE_LEVEL).any()
            yield record_event("Some slice differs significantly †", cell, is_significant)


STUDIES: dict[str, Study] = {
    "best_of_many": simulate_model_selection,
    "slices": simulate_slice_tests,
}
