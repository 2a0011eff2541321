"""Benchmark rocflow against its peers, and print a Markdown table for each area."""

import argparse
import compileall
import importlib
import os
from pathlib import Path

from timing import BenchmarkResult

import rocflow

# Each is a module in this directory that defines run_benchmarks().
AREAS = ("kernels", "prediction", "workflows", "features", "tracking")
COLUMN_HEADINGS = ("Workload", "rocflow", "Peer", "Peer's cost", "Speed-up", "Target")


def format_cost(seconds: float | None, peak_mb: float | None) -> str:
    """Format a time and a peak memory as one table cell, omitting any that is absent."""
    measurements = []
    if seconds:
        measurements.append(f"{seconds:.3g} s")
    if peak_mb:
        measurements.append(f"{peak_mb:,.0f} MB")
    return ", ".join(measurements)


def format_result(result: BenchmarkResult) -> str:
    """Format `result` as a row of a Markdown table with `COLUMN_HEADINGS`."""
    speedup_cell = target_cell = ""
    if result.peer_seconds:
        speedup_cell = f"{result.peer_seconds / result.seconds:.2f}x"
        if result.target_speedup:
            target_cell = f"{result.target_speedup:.3g}x"
    cells = [
        result.workload,
        format_cost(result.seconds, result.peak_mb),
        result.peer,
        format_cost(result.peer_seconds, result.peer_peak_mb),
        speedup_cell,
        target_cell,
    ]
    return f"| {' | '.join(cells)} |"


def report_area(area: str, is_quick: bool) -> None:
    """Run the benchmarks of the module `area`, and print each result when it is ready."""
    print(f"\n## {area.capitalize()}\n")
    print(f"| {' | '.join(COLUMN_HEADINGS)} |")
    print("|---" * len(COLUMN_HEADINGS) + "|", flush=True)
    for result in importlib.import_module(area).run_benchmarks(is_quick):
        print(format_result(result), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("areas", nargs="*", default=AREAS, help=f"any of {', '.join(AREAS)}")
    parser.add_argument("--quick", action="store_true", help="use small inputs, as a smoke test")
    options = parser.parse_args()
    # An installed package has bytecode, so compilation must not count towards start-up time.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    compileall.compile_dir(Path(rocflow.__file__).parent, quiet=1)
    for area in options.areas:
        report_area(area, options.quick)


if __name__ == "__main__":
    main()
