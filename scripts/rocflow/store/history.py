"""Builds and appends the log entries for runs, logged versions, notes and acceptances."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from rocflow.errors import InputError
from rocflow.store.event_log import EventLog
from rocflow.store.formats import has_legacy_inputs
from rocflow.store.log_file import FORMAT, append_entry, lock_log
from rocflow.store.log_records import HistoryEntry, ModelResult, Verdict, format_changed_inputs
from rocflow.store.manifest import compare_version_inputs, serialize_estimate
from rocflow.store.redaction import redact_record, redact_value
from rocflow.store.repository import ResultsRepository
from rocflow.store.version import Version

_FIRST_VERSION_DESCRIPTION = "first version"
_UPGRADE_DESCRIPTION = f"rocflow (format {FORMAT})"


def read_history(repository: ResultsRepository) -> list[HistoryEntry]:
    """Return an entry for every update of a model's `latest` link in `repository`, oldest first."""
    return EventLog(repository).history


def build_run_entry(event_log: EventLog, model_results: Sequence[ModelResult]) -> dict[str, Any]:
    """Return the fields of the log entry for a run that produced `model_results`.

    Nothing is written to the log. The fields are:

    - `models`: the number of results.
    - `failed`: the failed models, with their errors.
    - `changes`: the versions that are not yet their model's latest version in `event_log`.
    - `details`: the series, step, `meta` and `params` of each result for which `event_log` has
      other values or none.
    - `evaluated`: the (dataset, model) keys of the results. This field is omitted if the list is
      the same as in the previous run.
    """
    repository = event_log.repository
    failures = []
    changes = []
    changed_details = []
    for result in model_results:
        logged_version_id = event_log.latest_versions.get(result.model_key)
        if result.version is None:
            failure = {"dataset": result.dataset, "model": result.model, "error": result.error}
            failures.append(failure)
        elif result.version.manifest.version != logged_version_id:
            previous_id = logged_version_id or repository.get_latest_version_id(*result.model_key)
            changes.append(_serialize_history_entry(repository, previous_id, result.version))
        details = _serialize_details(result)
        if details != event_log.version_details.get((*result.model_key, details["version"])):
            changed_details.append(details)
    entry: dict[str, Any] = {
        "models": len(model_results),
        "failed": failures,
        "changes": changes,
        "details": changed_details,
    }
    evaluated_models = [result.model_key for result in model_results]
    if evaluated_models != event_log.evaluated_models:
        entry["evaluated"] = evaluated_models
    return entry


def serialize_verdicts(verdicts: Iterable[Verdict]) -> list[dict[str, Any]]:
    """Return `verdicts` as the JSON objects that a run's log entry stores."""
    return [
        asdict(verdict) | {"estimate": serialize_estimate(verdict.estimate)} for verdict in verdicts
    ]


def record_logged_version(
    repository: ResultsRepository, version: Version, meta: Mapping[str, Any] | None
) -> None:
    """Record in the event log that `rocflow.log` stored `version`, and make it the latest.

    This appends a `log` event and updates the model's `latest` link. `meta` is the user's metadata
    for the version, or None, and is stored in the event with secrets and absolute paths redacted.
    The existing log is not read, so the cost does not grow with the length of the log.
    """
    manifest = version.manifest
    result = ModelResult(
        manifest.dataset,
        manifest.model,
        version,
        series=manifest.series,
        meta=redact_value(meta or {}),
    )
    with lock_log(repository.root_directory):
        previous_id = repository.get_latest_version_id(manifest.dataset, manifest.model)
        changes = []
        if previous_id != manifest.version:
            changes.append(_serialize_history_entry(repository, previous_id, version))
        fields = {"changes": changes, "details": [_serialize_details(result)]}
        append_entry(repository.root_directory, "log", fields)
        repository.set_latest(version)


def record_note(repository: ResultsRepository, version: Version, text: str) -> None:
    """Attach the note `text` to `version`, by appending a `note` event to the event log.

    Secrets and absolute paths in `text` are redacted first.
    """
    _record_version_event(repository, "note", version, text=redact_value(text))


def record_acceptance(repository: ResultsRepository, version: Version) -> None:
    """Append an `accept` event for `version` to the log of `repository`.

    Gates with `against: best` then ignore the versions that precede `version`.
    """
    _record_version_event(repository, "accept", version)


def _record_version_event(
    repository: ResultsRepository, event: str, version: Version, **extra_fields: str
) -> None:
    """Append a log entry of type `event` that identifies `version` and has `extra_fields`."""
    dataset, model, version_id = version.key
    fields = {"dataset": dataset, "model": model, "version": version_id, **extra_fields}
    repository.prepare_directory()
    with lock_log(repository.root_directory):
        append_entry(repository.root_directory, event, fields)


def _serialize_details(result: ModelResult) -> dict[str, Any]:
    """Return the item of a log entry's `details` list that describes `result`.

    The item has the keys `dataset`, `model`, `version` (the id), `series`, `grid` (whether the
    series is a parameter grid), `step`, `meta` and `params`. `version` and `step` are None if the
    model failed.
    """
    manifest = result.version.manifest if result.version else None
    return {
        "dataset": result.dataset,
        "model": result.model,
        "version": manifest.version if manifest else None,
        "series": result.series,
        "grid": result.is_grid,
        "step": manifest.step if manifest else None,
        "meta": result.meta,
        "params": result.params,
    }


def _serialize_history_entry(
    repository: ResultsRepository, previous_id: str | None, version: Version
) -> dict[str, Any]:
    """Return the item of a log entry's `changes` list that makes `version` its model's latest.

    The item has the dataset, model and id of `version`, its headline estimates, and a description
    of what changed. `previous_id` is the id of the model's previous latest version, or None if
    `version` is the first.
    """
    manifest = version.manifest
    description = _describe_change(repository, previous_id, version)
    return {
        "dataset": manifest.dataset,
        "model": manifest.model,
        "version": manifest.version,
        "changed": description,
        "is_upgrade": description == _UPGRADE_DESCRIPTION,
        "headline": {name: serialize_estimate(value) for name, value in manifest.headline.items()},
    }


def _describe_change(
    repository: ResultsRepository, previous_id: str | None, version: Version
) -> str:
    """Return text that says how `version` differs from the model's version `previous_id`.

    The text normally lists the changed version inputs, as in "model (file); settings (threshold)".
    These cases have their own text:

    - `previous_id` is None, or is the id of `version` itself.
    - The previous version is deleted or damaged.
    - The versions differ only in their storage format, or only in a redacted value.
    - The previous version is in storage format 1. The text then names the format upgrade, and adds
      "input files" if those files changed too.
    """
    if previous_id is None:
        return _FIRST_VERSION_DESCRIPTION
    new_manifest = version.manifest
    previous_version = None
    with suppress(InputError):
        previous_version = repository.get_version(*version.model_key, previous_id)
    if previous_version is None:
        return f"not known, because version {previous_id} was removed or damaged"

    old_manifest = previous_version.manifest
    changed_inputs = compare_version_inputs(
        redact_record(old_manifest.version_inputs), new_manifest.version_inputs
    )
    if old_manifest.format != new_manifest.format:
        # Each format describes the same data differently, so the input files' digests decide.
        has_same_files = set(old_manifest.inputs.values()) == set(new_manifest.inputs.values())
        if has_legacy_inputs(old_manifest):
            if has_same_files:
                return _UPGRADE_DESCRIPTION
            return f"{_UPGRADE_DESCRIPTION}; input files"
        if has_same_files:
            changed_inputs.pop("data", None)
        if changed_inputs.keys() <= {"rocflow"}:
            return _UPGRADE_DESCRIPTION
    if changed_inputs:
        return format_changed_inputs(changed_inputs)
    if previous_version.key == version.key:
        return "nothing"
    # The version id covers unredacted inputs, so only a redacted value can have changed.
    return format_changed_inputs({"model": ["a secret or a path"]})
