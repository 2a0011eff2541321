"""Decides, without reading any data, whether the last results are current or a new plan is needed.

The results are fresh only if all of these hold:

1. No step is forced with `-F` or `-R`.
2. The last run stored a version of every model, and sent them all to MLflow if that is configured.
3. The config fingerprint is unchanged: the config, rocflow's source, the files that its patterns
   and `depends` match, library versions, `meta`, and the listings of image directories.
4. The event log has the same number of entries.
5. The results are unchanged: the summary files, and each model's versions and `latest`.
6. Every input file has the same SHA-256.

A new plan does not by itself recompute anything. `cache_keys.py` determines which tasks run.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rocflow.cache import read_cache_file
from rocflow.config.schema import Config
from rocflow.errors import InputError
from rocflow.hashing import hash_file, hash_json, hash_package_source
from rocflow.store.log_file import count_log_entries
from rocflow.workflow.execution.task_cache import are_cached, is_nonempty_file, save_json
from rocflow.workflow.planning.dependencies import DependencyTracker
from rocflow.workflow.planning.fingerprints import (
    Fingerprint,
    compute_fingerprints,
    list_directory_tree,
)
from rocflow.workflow.planning.model_metadata import load_model_metadata
from rocflow.workflow.planning.series import expand_members, expand_variants
from rocflow.workflow.run_options import RunOptions
from rocflow.workflow.state import STATE, StatePaths

if TYPE_CHECKING:
    from rocflow.analysis.run_summary import RunSummary

_SUMMARY_FILE_NAMES = ("summary.csv", "comparison.csv", "gates.csv", "history.csv", "report.html")


@dataclass(frozen=True, kw_only=True)
class _FreshnessRecord:
    """The state of the inputs and the results at the end of a complete run."""

    config_fingerprint: str
    file_digests: dict[str, str]  # by path
    model_labels: list[str]
    results_fingerprint: str
    log_entry_count: int
    has_passed: bool


def are_results_fresh(options: RunOptions, state: StatePaths) -> bool:
    """Return whether the results of the last run are up to date, so that no new plan is needed.

    `state` locates the record that `record_fresh_results` saved. The config in `options`, the input
    files, the results and the length of the event log must all match that record. Return False if
    `options.forced_steps` is not empty, if the last run saved no record, or if a file cannot be
    read.
    """
    if options.forced_steps or not are_cached([state.schedule, state.conclusion]):
        return False
    record = _load_record(state)
    if record is None:
        return False
    results_directory = options.config.results
    # After any error, the new plan either repairs the cause or reports it.
    with suppress(OSError, ValueError):
        if record.config_fingerprint != compute_config_fingerprint(options):
            return False
        if record.log_entry_count != count_log_entries(results_directory):
            return False
        if record.results_fingerprint != _hash_results(results_directory, record.model_labels):
            return False
        fingerprints = compute_fingerprints(map(Path, record.file_digests))
        return record.file_digests == _extract_digests(fingerprints)
    return False


def has_last_run_passed(state: StatePaths) -> bool:
    """Return whether the file `state.freshness_record` says that the last run passed its gates.

    Return False if that file is missing, as it is after a run in which a model failed. This
    function does not check that the inputs are unchanged, so call `are_results_fresh` first.
    """
    record = _load_record(state)
    return record is not None and record.has_passed


def record_fresh_results(
    results_directory: Path,
    config_fingerprint: str,
    fingerprints: Mapping[Path, Fingerprint],
    summary: RunSummary,
) -> None:
    """Save a finished run's state to `STATE.freshness_record`, for `are_results_fresh` to check.

    The record has `config_fingerprint` (from `compute_config_fingerprint`), the digest of each
    input file in `fingerprints`, a hash of the results in `results_directory`, and whether the run
    in `summary` passed its gates. Call this function only if every model has a stored version.
    """
    model_labels = [
        f"{result.dataset}/{result.model}"
        for result in summary.model_results
        if not result.is_logged
    ]
    record = _FreshnessRecord(
        config_fingerprint=config_fingerprint,
        file_digests=_extract_digests(fingerprints),
        model_labels=model_labels,
        results_fingerprint=_hash_results(results_directory, model_labels),
        log_entry_count=summary.log_entry_count,
        has_passed=summary.has_passed,
    )
    save_json(STATE.freshness_record, vars(record))


def compute_config_fingerprint(options: RunOptions) -> str:
    """Return a hash of `options.config` and of the files and libraries that the config refers to.

    The hash covers rocflow's source code, the paths that file patterns match, the library versions,
    each model's `meta` mapping, and the file names in image directories. The hash does not cover
    the content of any data file. Raise InputError if a file pattern, a `meta` file or a
    user-defined metric is invalid.
    """
    config = options.config
    tracker = DependencyTracker(config, options.uses_conda)
    components: list[Any] = [config, hash_package_source(), tracker.metrics]
    for name in config.models:
        for member in expand_members(name, config):
            components += [member.name, load_model_metadata(member.model)]
            for variant in expand_variants(member, dataset_folds=None):
                components += [variant.fold, variant.seed]
                try:
                    components.append(tracker.track_model(name, variant.model))
                except InputError as error:
                    components.append(str(error))
    listings = [list_directory_tree(directory) for directory in _list_image_directories(config)]
    return hash_json([repr(components), listings])


def _list_image_directories(config: Config) -> list[Path]:
    """Return the `images` directories in `config` whose files are found by scanning the directory.

    A directory is omitted if a table column lists the names of its image files.
    """
    arrays = [
        array for dataset in config.datasets.values() for array in dataset.get_arrays().values()
    ]
    arrays += [model.x for model in config.models.values() if model.x]
    return [array.images for array in arrays if array.images and not array.column]


def _hash_results(results_directory: Path, model_labels: Iterable[str]) -> str:
    """Return a hash that changes if the current results in `results_directory` change.

    The hash covers the files in `_SUMMARY_FILE_NAMES`. For each "dataset/model" subdirectory in
    `model_labels`, the hash also covers the entry names, the version that `latest` links to, that
    version's manifest and file sizes, and whether the dataset has a roc.png. Raise OSError if a
    summary file, model directory or manifest is missing.
    """
    components: list[Any] = [hash_file(results_directory / name) for name in _SUMMARY_FILE_NAMES]
    for label in model_labels:
        model_directory = results_directory / label
        latest_link = model_directory / "latest"
        components += [
            sorted(path.name for path in model_directory.iterdir()),
            latest_link.resolve().name,
            sorted((path.name, path.stat().st_size) for path in latest_link.iterdir()),
            hash_file(latest_link / "manifest.json"),
            is_nonempty_file(model_directory.parent / "roc.png"),
        ]
    return hash_json(components)


def _extract_digests(fingerprints: Mapping[Path, Fingerprint]) -> dict[str, str]:
    return {str(path): fingerprint.sha256 for path, fingerprint in fingerprints.items()}


def _load_record(state: StatePaths) -> _FreshnessRecord | None:
    return read_cache_file(state.freshness_record, lambda file: _FreshnessRecord(**json.load(file)))
