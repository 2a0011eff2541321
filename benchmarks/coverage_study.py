"""Simulate the coverage and width of intervals, and the false alarm rate and power of tests.

Usage: python benchmarks/coverage_study.py [--samples N] [--cells] [STUDY ...]
Each study is seeded by its name. A row marked † has held-out designs, which were not used to choose
any constant.
"""

import argparse
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from simulation import days, folds, intervals, paired, seeds, selection
from simulation.trials import NORMAL_QUANTILE, Trial

STUDIES = {
    name: study
    for module in (intervals, paired, folds, seeds, selection, days)
    for name, study in module.STUDIES.items()
}
TABLE_HEADINGS = {
    "interval": "| Coverage | Cells | Lowest | Mean | Width |",
    "test": "| False alarms | Cells | Highest | Mean | Power |",
    "event": "| How often | Cells | Lowest | Mean | Highest |",
}
DETECTABLE_SHIFT = 2.8  # standard errors that a two-sided 5% z-test detects with 80% power


def format_statistics(table: str, cells: list[np.ndarray]) -> str:
    """Format the last three columns of one row of `table`, which summarise `cells`.

    Each of `cells` has one `Trial.outcome` for each sample. Width and power are relative to an
    ideal method that knows the root mean square error: width is a multiple of that method's width,
    and power is for the shift that it detects 80% of the time.
    """
    if table == "event":
        frequencies = [outcomes[:, 0].mean() for outcomes in cells]
        return f"{min(frequencies):.1%} | {np.mean(frequencies):.1%} | {max(frequencies):.1%}"
    coverages = []
    widths = []
    powers = []
    for outcomes in cells:
        has_interval_mask = ~np.isnan(outcomes[:, 1])
        errors, lows, highs = outcomes[has_interval_mask].T
        rmse = np.sqrt(np.mean(errors**2))
        coverages.append(np.mean((lows <= 0) & (highs >= 0)))
        widths.append(np.mean(highs - lows) / (2 * NORMAL_QUANTILE * rmse) if rmse else np.inf)
        powers.append(np.mean(lows + DETECTABLE_SHIFT * rmse > 0))
    if table == "interval":
        return f"{min(coverages):.1%} | {np.mean(coverages):.1%} | {np.median(widths):.2f}"
    return f"{1 - min(coverages):.1%} | {1 - np.mean(coverages):.1%} | {np.median(powers):.0%}"


def iter_table_rows(trials: Iterable[Trial], is_per_cell: bool) -> Iterator[tuple[str, str]]:
    """Yield the table and the Markdown line of each row, or of each cell if `is_per_cell`."""
    cells_by_row: dict[tuple[str, str], dict[str, list]] = defaultdict(dict)
    for trial in trials:
        label = f"{trial.row}: {trial.cell}" if is_per_cell else trial.row
        cells_by_row[trial.table, label].setdefault(trial.cell, []).append(trial.outcome)
    for (table, label), cells in cells_by_row.items():
        statistics = format_statistics(table, [np.array(outcomes) for outcomes in cells.values()])
        yield table, f"| {label} | {len(cells)} | {statistics} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", help=f"any of {', '.join(STUDIES)}")
    parser.add_argument("--samples", type=int, default=1000, help="samples in each cell")
    parser.add_argument("--cells", action="store_true", help="also print a row for each cell")
    options = parser.parse_args()
    if unknown_names := set(options.studies) - set(STUDIES):
        parser.error(f"unknown study: {', '.join(sorted(unknown_names))}")
    lines_by_table = defaultdict(list)
    for name in options.studies or STUDIES:
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        trials = list(STUDIES[name](rng, options.samples))
        rows = list(iter_table_rows(trials, is_per_cell=False))
        if options.cells:
            rows += iter_table_rows(trials, is_per_cell=True)
        for table, line in rows:
            lines_by_table[table].append(line)
    for table, lines in lines_by_table.items():
        print(TABLE_HEADINGS[table], "|---|---|---|---|---|", *lines, "", sep="\n")


if __name__ == "__main__":
    main()
