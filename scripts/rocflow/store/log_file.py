"""Reads and appends the lines of runs.jsonl, which several processes may write concurrently.

This module imports no third-party library, so that a run with nothing to do starts quickly.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rocflow import __version__
from rocflow.errors import InputError
from rocflow.io.atomic import acquire_file_lock

FORMAT = 3  # the storage format of everything in the results directory
LOG_FILE_NAME = "runs.jsonl"
_ENTRY_PREFIX = b'{"format":'
_IDLE_EVENT_MARKER = b'"event": "idle"'
_HEADER_SIZE_BYTES = 120  # the start of a line, which has its format, time, release and event type


class NewerFormatError(InputError):
    """An error for a file that a newer rocflow wrote.

    The file is not damaged, so no handler may suggest deleting it.
    """


def check_format(path: Path, stored_format: int) -> None:
    """Raise NewerFormatError if the file `path` has a newer storage format than `FORMAT`.

    `stored_format` is the format number that was read from the file. `FORMAT` is the newest format
    that this release of rocflow can read.
    """
    if stored_format > FORMAT:
        raise NewerFormatError(
            f"{path} has format {stored_format}, written by a newer rocflow. The installed rocflow"
            f" {__version__} reads storage formats up to {FORMAT}.\n"
            "Upgrade rocflow to the release that wrote the file, or a later release."
        )


def is_rocflow_log(path: Path) -> bool:
    """Return whether the file `path` appears to be rocflow's event log, from its first line.

    The line must start as rocflow's entries do, or contain the keys `format`, `rocflow` and
    `changes` in any order. An empty or truncated first line, as left by a killed process, is also
    accepted.
    """
    with path.open("rb") as file:
        first_line = file.readline().strip()
    has_entry_keys = all(key in first_line for key in (b'"format":', b'"rocflow":', b'"changes":'))
    return has_entry_keys or _ENTRY_PREFIX.startswith(first_line[: len(_ENTRY_PREFIX)])


def get_timestamp() -> str:
    """Return the current UTC time in ISO 8601 format, to the second."""
    return datetime.now(UTC).isoformat(timespec="seconds")


@contextmanager
def lock_log(results_directory: Path) -> Iterator[None]:
    """Hold the exclusive file lock of `results_directory` for the duration of a `with` block.

    A process must hold this lock to append to the event log, to update a `latest` link, or to write
    the summary CSV files.
    """
    with acquire_file_lock(results_directory / ".log.lock"):
        yield


def append_entry(results_directory: Path, event: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Append an entry to runs.jsonl in `results_directory`, sync it to disk, and return it.

    `event` is the entry's type: "run", "log", "note", "accept" or "idle". The entry has `fields`,
    the storage format, the current time and the version number of rocflow. The caller must hold
    `lock_log`.
    """
    entry = {"format": FORMAT, "time": get_timestamp(), "rocflow": __version__, "event": event}
    entry |= {"failed": [], "changes": [], **fields}
    line = json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
    with (results_directory / LOG_FILE_NAME).open("a+b") as file:
        size_bytes = file.tell()
        if size_bytes and os.pread(file.fileno(), 1, size_bytes - 1) != b"\n":
            line = b"\n" + line  # A killed process left the last line unterminated.
        file.write(line)
        file.flush()
        os.fsync(file.fileno())
    return entry


def record_idle_run(
    results_directory: Path, elapsed_seconds: float = 0.0, model_count: int = 0
) -> None:
    """Append an `idle` entry to the event log, for a run whose results were all up to date.

    The entry records the run's duration, `elapsed_seconds`, and its number of models,
    `model_count`.
    """
    fields = {"seconds": round(elapsed_seconds, 3), "models": model_count}
    with lock_log(results_directory):
        append_entry(results_directory, "idle", fields)


def read_log_lines(results_directory: Path) -> list[bytes]:
    """Return the lines of runs.jsonl in `results_directory`, or [] if the file does not exist.

    `idle` entries, from runs with nothing to do, are omitted because they change no state.
    """
    log_path = results_directory / LOG_FILE_NAME
    if not log_path.exists():
        return []
    lines = log_path.read_bytes().splitlines()
    return [line for line in lines if _IDLE_EVENT_MARKER not in line[:_HEADER_SIZE_BYTES]]


def count_log_entries(results_directory: Path) -> int:
    """Return the number of log entries, not counting those of idle runs.

    The count increases with every event that could change a run's summary, such as a logged
    version or an acceptance.
    """
    return len(read_log_lines(results_directory))
