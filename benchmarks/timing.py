"""The result record of every benchmark, and timers for function calls and for commands."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

type Command = Sequence[str | Path]

# A process inherits its parent's peak memory, so the command is started by this small launcher.
_LAUNCHER_SOURCE = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(f"\\n{time.perf_counter() - start} {usage.ru_maxrss / 1024}", file=sys.stderr)
sys.exit(bool(status))
"""


@dataclass(frozen=True)
class BenchmarkResult:
    """The time and peak memory of rocflow on one workload, and optionally those of a peer."""

    workload: str
    seconds: float
    peak_mb: float | None = None
    peer: str = ""
    peer_seconds: float | None = None
    peer_peak_mb: float | None = None
    target_speedup: float | None = None  # the goal for peer_seconds / seconds


@dataclass(frozen=True)
class ProcessResult:
    """The wall time, peak memory and standard output of a completed command."""

    seconds: float
    peak_mb: float  # of the largest process
    stdout: str

    def parse_last_line(self) -> Any:
        """Return the JSON value on the last line of `stdout`."""
        return json.loads(self.stdout.splitlines()[-1])


def time_call[T](function: Callable[[], T], repeat_count: int = 1) -> tuple[float, T]:
    """Call `function` `repeat_count` times; return the shortest time in seconds and its result."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start_time)
    return min(durations), result


def time_command(command: Command, directory: Path | None = None) -> ProcessResult:
    """Run `command` in `directory` and measure it. Raise RuntimeError if it fails."""
    launcher_command = [sys.executable, "-S", "-c", _LAUNCHER_SOURCE, *command]
    process = subprocess.run(launcher_command, cwd=directory, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{process.stderr}")
    seconds, peak_mb = map(float, process.stderr.splitlines()[-1].split())
    return ProcessResult(seconds, peak_mb, process.stdout)


def compare_processes(
    workload: str,
    rocflow_run: ProcessResult,
    peer: str,
    peer_run: ProcessResult,
    target_speedup: float | None = None,
) -> BenchmarkResult:
    """Return the result for `workload` from the wall time and peak memory of two commands."""
    return BenchmarkResult(
        workload,
        rocflow_run.seconds,
        rocflow_run.peak_mb,
        peer,
        peer_run.seconds,
        peer_run.peak_mb,
        target_speedup,
    )
