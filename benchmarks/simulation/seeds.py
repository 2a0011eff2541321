"""Studies of methods trained with several seeds, whose true AUC is the mean over all seeds."""

import itertools
from collections.abc import Iterator

import numpy as np
from scipy.special import ndtri

from rocflow.records import Part, PartId
from simulation.scores import build_part, combine_normals, draw_noise, make_indicators
from simulation.trials import Study, Trial, compare_models, record_interval, record_null_test

ROW_COUNT = 300
# Each is (the SD of the class separation between seeds, the correlation of two seeds' errors).
SEED_VARIATIONS = [(0.0, 0.9), (0.0, 0.3), (0.1, 0.8), (0.35, 0.8)]


def _simulate_sample(
    rng: np.random.Generator,
    row: str,
    seed_counts: tuple[int, int],
    variation: tuple[float, float],
    auc: float,
    class_count: int = 2,
    is_grouped: bool = False,
) -> Iterator[Trial]:
    """Yield the trials of one sample of two equally good methods, with `seed_counts` seeds."""
    labels = np.arange(ROW_COUNT) % class_count
    indicators = make_indicators(labels, class_count)
    groups = noise_groups = None
    if is_grouped:
        groups = np.arange(ROW_COUNT) // 10
        noise_groups = groups * class_count + labels
    separation_sd, error_correlation = variation
    shared_errors = draw_noise(rng, indicators.shape, noise_groups)

    def draw_method_parts(seed_count: int) -> list[Part]:
        shift_sd = separation_sd if seed_count > 1 else 0.0  # a single model has a fixed true AUC
        shifts = ndtri(auc) * np.sqrt(2 + shift_sd**2) + shift_sd * rng.normal(size=seed_count)
        independent_errors = draw_noise(rng, indicators.shape, noise_groups)
        method_errors = combine_normals(shared_errors, independent_errors, 0.8)
        parts = []
        for seed, shift in enumerate(shifts):
            seed_noise = rng.normal(size=indicators.shape)
            errors = combine_normals(method_errors, seed_noise, np.sqrt(error_correlation))
            scores = shift * indicators + errors
            parts.append(build_part(labels, scores, groups=groups, id=PartId(seed=str(seed))))
        return parts

    parts_a, parts_b = map(draw_method_parts, seed_counts)
    estimate, difference = compare_models(parts_a, parts_b)["roc_auc"]
    cell = f"{seed_counts} {variation} {auc}, {class_count} classes, grouped: {is_grouped}"
    if len(parts_b) > 1:
        yield record_interval(row, cell, estimate, auc)
    yield record_null_test(row, cell, difference)


def simulate_seeds(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield AUC trials for a method with 2 to 5 seeds, against another and against one model."""
    designs = itertools.product((2, 3, 5), SEED_VARIATIONS, range(sample_count))
    for seed_count, variation, _ in designs:
        yield from _simulate_sample(rng, "Seeds", (seed_count, seed_count), variation, 0.8)
        row = "Seeds against a single model"
        yield from _simulate_sample(rng, row, (seed_count, 1), variation, 0.8)


def simulate_held_out_seeds(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield AUC trials for held-out designs: a high AUC, four classes, and grouped rows."""
    for variation, _ in itertools.product(SEED_VARIATIONS[1:], range(sample_count)):
        yield from _simulate_sample(rng, "Seeds, AUC 0.97 †", (4, 3), variation, 0.97)
        row = "Seeds, macro AUC †"
        yield from _simulate_sample(rng, row, (3, 3), variation, 0.85, class_count=4)
        row = "Seeds, grouped rows †"
        yield from _simulate_sample(rng, row, (3, 3), variation, 0.85, is_grouped=True)


STUDIES: dict[str, Study] = {"seeds": simulate_seeds, "further_seeds": simulate_held_out_seeds}
