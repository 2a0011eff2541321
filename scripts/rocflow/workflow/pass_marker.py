"""Removes `results/passed` when a run starts, and restores it if the results are unchanged.

This module has few imports, because `rocflow run` removes the marker before it imports Snakemake.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rocflow.config.document import read_document
from rocflow.errors import InputError
from rocflow.store.log_file import LOG_FILE_NAME
from rocflow.workflow.state import STATE

PASS_MARKER_NAME = "passed"
DEFAULT_RESULTS_DIRECTORY = Path("results")

# The modification time of each marker that this process removed, by its resolved path.
_removed_mtimes_ns: dict[Path, int] = {}


def remove_pass_marker(results_directory: Path) -> None:
    """Delete the file `passed`, which marks a run that passed its gates, from `results_directory`.

    The file's modification time is kept in memory for `restore_pass_marker`. Do nothing if the
    directory lacks that file or lacks rocflow's event log. Raise InputError if the file cannot be
    deleted. Nothing is written, so this function works on a full disk.
    """
    marker = results_directory / PASS_MARKER_NAME
    # In a directory without rocflow's event log, a file with this name belongs to the user.
    if not (results_directory / LOG_FILE_NAME).exists() or not marker.exists():
        return
    _removed_mtimes_ns[marker.resolve()] = marker.stat().st_mtime_ns
    try:
        marker.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot remove {marker}, which an earlier run wrote: {error.strerror}.\n"
            f"Make {results_directory} writable, and run again."
        ) from None


def restore_pass_marker(results_directory: Path) -> None:
    """Recreate the file `passed` in `results_directory`, if `remove_pass_marker` deleted that file.

    Only a deletion by this process is undone. The file gets its old modification time, so that
    Snakemake does not rerun the rules that depend on the file.
    """
    marker = results_directory / PASS_MARKER_NAME
    mtime_ns = _removed_mtimes_ns.pop(marker.resolve(), None)
    if mtime_ns is not None:
        marker.touch()
        os.utime(marker, ns=(mtime_ns, mtime_ns))


def find_results_directory(config_path: Path) -> Path:
    """Return the `results` directory of the config file `config_path`, without validation.

    Return `DEFAULT_RESULTS_DIRECTORY` if that key is unset. If the file cannot be parsed as a
    mapping, return the results directory that the last run recorded, or the default if there is no
    record.
    """
    with suppress(InputError, OSError):
        config = read_document(config_path).data
        if isinstance(config, Mapping):
            return Path(str(config.get("results") or DEFAULT_RESULTS_DIRECTORY))
    with suppress(OSError, ValueError):
        return Path(json.loads(STATE.conclusion.read_bytes())["results"])
    return DEFAULT_RESULTS_DIRECTORY
