"""Studies of dated rows, with day effects that are absent, independent or autocorrelated."""

import itertools
from collections.abc import Iterator

import numpy as np

from rocflow.records import Part
from rocflow.stats.time_blocks import compute_dated_influence, select_blocks
from simulation.scores import BinormalModel, combine_normals
from simulation.trials import (
    Study,
    Trial,
    compare_models,
    record_event,
    record_interval,
    record_null_test,
)

MODEL = BinormalModel(0.85)
ROWS_PER_DAY = 100


def _draw_errors(
    rng: np.random.Generator,
    labels: np.ndarray,
    days: np.ndarray,
    variance_share: float,
    autocorrelation: float,
) -> np.ndarray:
    """Return standard normal errors, with `variance_share` of the variance from AR(1) day effects.

    Each class has separate effects, so that days differ in AUC.
    """
    effects = rng.normal(size=(days.max() + 1, 2))
    for day in range(1, len(effects)):
        effects[day] = combine_normals(effects[day - 1], effects[day], autocorrelation)
    row_noise = rng.normal(size=len(days))
    return combine_normals(effects[days, labels], row_noise, np.sqrt(variance_share))


def _simulate_cell(
    rng: np.random.Generator,
    sample_count: int,
    row: str,
    day_count: int,
    variance_share: float,
    autocorrelation: float = 0.0,
    are_days_groups: bool = False,
) -> Iterator[Trial]:
    """Yield the trials of two equally good models on one design, with and without their dates."""
    days = np.arange(day_count).repeat(ROWS_PER_DAY)
    groups = days if are_days_groups else None
    cell = f"{day_count} days, share {variance_share}, autocorrelation {autocorrelation}"
    for _ in range(sample_count):
        labels = (rng.random(len(days)) < 0.3).astype(int)
        errors_a = _draw_errors(rng, labels, days, variance_share, autocorrelation)
        independent_errors = _draw_errors(rng, labels, days, variance_share, autocorrelation)
        errors_b = combine_normals(errors_a, independent_errors, 0.6)
        for suffix, part_days in ("", days), (", dates ignored", None):
            parts_a = [MODEL.build_part(labels, errors_a, groups=groups, days=part_days)]
            parts_b = [MODEL.build_part(labels, errors_b, groups=groups, days=part_days)]
            estimate, difference = compare_models(parts_a, parts_b)["roc_auc"]
            yield record_interval(row + suffix, cell, estimate, MODEL.auc)
            yield record_null_test(row + suffix, cell, difference)
            if part_days is not None:
                yield _record_finding(row, cell, parts_a)


def _record_finding(row: str, cell: str, parts: list[Part]) -> Trial:
    """Return the trial that records whether `parts` get the finding `few-days`."""
    blocks = select_blocks(compute_dated_influence(parts))
    return record_event(f"`few-days` fires: {row}", cell, blocks.has_too_few_days)


def simulate_independent_days(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield trials for days with no effect, and for days with independent effects."""
    for day_count in 7, 30:
        yield from _simulate_cell(rng, sample_count, "Days with no effect", day_count, 0.0)
    row = "Days with independent effects"
    for day_count, variance_share in itertools.product((7, 30), (0.02, 0.1)):
        yield from _simulate_cell(rng, sample_count, row, day_count, variance_share)


def simulate_autocorrelated_days(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield trials for autocorrelated day effects, including days that are also the groups."""
    row = "Autocorrelated days"
    for day_count, autocorrelation in (30, 0.5), (60, 0.5), (90, 0.8):
        yield from _simulate_cell(rng, sample_count, row, day_count, 0.05, autocorrelation)
    row = f"{row} as `groups`"
    yield from _simulate_cell(rng, sample_count, row, 60, 0.05, 0.7, are_days_groups=True)


def simulate_few_days(rng: np.random.Generator, sample_count: int) -> Iterator[Trial]:
    """Yield trials for periods too short for their autocorrelation, which `few-days` reports."""
    row = "Too few days"
    for day_count, autocorrelation in (3, 0.0), (7, 0.8), (30, 0.8):
        yield from _simulate_cell(rng, sample_count, row, day_count, 0.1, autocorrelation)


STUDIES: dict[str, Study] = {
    "independent_days": simulate_independent_days,
    "autocorrelated_days": simulate_autocorrelated_days,
    "few_days": simulate_few_days,
}
