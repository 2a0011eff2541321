"""Replays the event log, runs.jsonl, into the current state of a results directory.

Events are ordered by their line in the file and never by timestamp, because clocks may be wrong.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property
from itertools import count
from typing import Any

from rocflow.errors import InputError
from rocflow.store.formats import infer_run_models, infer_version_details, iter_unlogged_verdicts
from rocflow.store.log_file import LOG_FILE_NAME, check_format, read_log_lines
from rocflow.store.log_records import (
    Criterion,
    HistoryEntry,
    ModelKey,
    Note,
    Verdict,
    VersionKey,
    VersionReference,
)
from rocflow.store.manifest import deserialize_estimate
from rocflow.store.repository import ResultsRepository

LogEntry = Mapping[str, Any]

# The keys of a log entry's `details` that are also fields of `HistoryEntry`.
_HISTORY_DETAIL_KEYS = ("series", "step", "meta", "params")
_ENTRY_EXCERPT_LENGTH = 100


class LoggedSteps:
    """A tracker of the steps, logged by `rocflow.log`, that a restart of training superseded.

    Logging different results for an existing step restarts the training run at that step, which
    supersedes its later steps.
    """

    def __init__(self) -> None:
        self.superseded_models: set[ModelKey] = set()
        # By dataset and series: the step and version id of each model of the latest training run.
        self._training_runs: dict[tuple[str, str], dict[str, tuple[float, str]]] = defaultdict(dict)

    def add_step(self, dataset: str, series: str, model: str, step: float, version: str) -> None:
        """Record that `rocflow.log` stored `model`, a member of `series`, on `dataset`.

        `version` is the version id, and `step` is the position in training, such as the epoch.
        Calls must be made in the order of the event log.

        If `model` was already recorded with a different step or version id, training was restarted.
        The members with a step greater than `step` are then added to `superseded_models`. `model`
        itself is always removed from `superseded_models`.
        """
        training_run = self._training_runs[dataset, series]
        if model in training_run and training_run[model] != (step, version):
            for later_model in [name for name in training_run if training_run[name][0] > step]:
                del training_run[later_model]
                self.superseded_models.add((dataset, later_model))
        training_run[model] = step, version
        self.superseded_models.discard((dataset, model))


class EventLog:
    """The state that results from replaying every entry of the log of a results directory.

    Line numbers count the entries from 1, without those of idle runs. A model *arrives* when it
    first appears in the log, and again whenever its own inputs, such as its file, change.
    """

    def __init__(self, repository: ResultsRepository) -> None:
        self.repository = repository
        self.entry_count = 0  # equal to `count_log_entries`
        self.latest_versions: dict[ModelKey, str] = {}
        # The models whose latest version was stored by `rocflow.log`.
        self.logged_models: set[ModelKey] = set()
        # A sequence number that increases with each new latest version and each acceptance.
        self.version_positions: dict[VersionKey, int] = {}
        # The line number of each model's last arrival, and the rank of its first arrival.
        self.model_arrivals: dict[ModelKey, tuple[int, int]] = {}
        # The position of each model's accepted version, and the line number of that acceptance.
        self.accepted_positions: dict[ModelKey, int] = {}
        self.accepted_line_numbers: dict[ModelKey, int] = {}
        # The line number at which each version first became its model's latest.
        self.first_line_numbers: dict[VersionKey, int] = {}
        # The series, meta and params of each version. The version id is None for a failed model.
        self.version_details: dict[tuple[str, str, str | None], LogEntry] = {}
        self.logged_steps = LoggedSteps()
        self.notes: list[Note] = []
        # The line number at which each version last passed all of its gates.
        self.passed_line_numbers: dict[VersionKey, int] = {}
        # The verdicts that stopped each version in the last run that gated it.
        self.stopping_verdicts: dict[VersionKey, list[Verdict]] = {}
        # The `Verdict.gate_key` of each gate that a version has passed.
        self.passed_gate_keys: dict[VersionKey, set[str | None]] = {}
        self.criteria: set[Criterion] = set()

        # The entry, models and verdicts of the last run.
        self.last_run: LogEntry = {}
        self.evaluated_models: list[ModelKey] | None = None  # None if no entry lists them
        self.verdicts: list[Verdict] = []

        self._history_entries: list[HistoryEntry] = []
        self._position_counter = count()
        for line in read_log_lines(repository.root_directory):
            try:
                entry = json.loads(line)
            except ValueError:
                # The writer was killed mid-line, which is before it updates any `latest` link.
                entry = {}
            self.add_entry(entry)
        self._load_unlogged_verdicts()

    def add_entry(self, entry: LogEntry) -> None:
        """Apply the log entry `entry` to the in-memory state, without writing to runs.jsonl.

        If `entry` has no integer `format` field, only `entry_count` is incremented. Raises
        InputError if any other field is missing or invalid, or if a newer release of rocflow wrote
        the entry in an unsupported storage format.
        """
        self.entry_count += 1
        self.__dict__.pop("history", None)  # Invalidate the cached property.
        if not isinstance(entry, dict) or not isinstance(entry.get("format"), int):
            return
        log_path = self.repository.root_directory / LOG_FILE_NAME
        check_format(log_path, entry["format"])
        try:
            self._apply_entry(entry)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise InputError(
                f"{log_path} is damaged: an entry has a missing or invalid field"
                f" ({type(error).__name__}: {error}). Its line starts with"
                f" {json.dumps(entry)[:_ENTRY_EXCERPT_LENGTH]}\n"
                "Restore the file from a backup, or delete that line."
            ) from error

    def _apply_entry(self, entry: LogEntry) -> None:
        """Update the in-memory state from the log entry `entry`.

        Each item of the entry's `changes` list sets a model's latest version. Each item of its
        `details` list sets a version's series, step, `meta` and `params`. If the entry's `event` is
        `run`, `note` or `accept`, the run, the note or the accepted version is then recorded too.
        """
        event = entry.get("event", "run")
        for change in entry.get("changes", ()):
            self._apply_history_entry(_parse_history_entry(change, entry["time"]))
        for details in entry.get("details", ()):
            dataset = details["dataset"]
            model = details["model"]
            self.version_details[dataset, model, details["version"]] = details
            if event == "log":
                self.logged_models.add((dataset, model))
                if details.get("step") is not None:
                    self.logged_steps.add_step(
                        dataset, details["series"], model, details["step"], details["version"]
                    )
        if event == "run":
            self._apply_run(entry)
        elif event == "note":
            self.notes.append(_build_record(Note, entry))
        elif event == "accept":
            self._apply_acceptance((entry["dataset"], entry["model"], entry["version"]))

    def _apply_acceptance(self, version_key: VersionKey) -> None:
        """Record that `rocflow accept` accepted the version `version_key`, at the current log line.

        Failed comparisons by `against: best` gates no longer stop the version. The version
        therefore counts as passed, unless any other verdict stops it. The version also becomes the
        newest in `version_positions` if the last run evaluated a gate on it, or if it has no
        position yet.
        """
        was_gated = any(
            (verdict.dataset, verdict.model, verdict.version) == version_key
            for verdict in self.verdicts
        )
        # In a series, the stopped member may be older than its reference version, so it gets a new
        # position after that version.
        if was_gated or version_key not in self.version_positions:
            self.version_positions[version_key] = next(self._position_counter)
        model_key = version_key[:2]
        self.accepted_positions[model_key] = self.version_positions[version_key]
        self.accepted_line_numbers[model_key] = self.entry_count
        updated_verdicts = [
            replace(verdict, stops=not verdict.is_overridden_by_accept)
            for verdict in self.stopping_verdicts.get(version_key, ())
        ]
        self._apply_verdicts(version_key, updated_verdicts)

    def _apply_history_entry(self, entry: HistoryEntry) -> None:
        """Record the version in `entry` as its model's latest, and append `entry` to the history.

        If the model is new, or `entry.has_model_change` is true, `_record_arrival` is also called
        for the model. Does nothing if the version is already the model's latest.
        """
        model_key = entry.dataset, entry.model
        if self.latest_versions.get(model_key) == entry.version:
            return  # The entry was repeated after a process was killed.
        if model_key not in self.latest_versions or entry.has_model_change:
            self._record_arrival(model_key)
        self.latest_versions[model_key] = entry.version
        self.version_positions[entry.key] = next(self._position_counter)
        self.first_line_numbers.setdefault(entry.key, self.entry_count)
        self._history_entries.append(entry)

    def _record_arrival(self, model_key: ModelKey) -> None:
        """Record that the model `model_key` was added or changed at the current line of the log.

        `model_arrivals` gets the line number, and the model's index in order of first appearance.
        That index breaks ties between models on the same line.
        """
        _, rank = self.model_arrivals.get(model_key, (0, len(self.model_arrivals)))
        self.model_arrivals[model_key] = self.entry_count, rank

    def _apply_run(self, entry: LogEntry) -> None:
        """Record the log entry `entry` as the last run, with the models that the run evaluated.

        Those models are removed from `logged_models`, because their latest version no longer comes
        from `rocflow.log`. If the entry has a `verdicts` field, there are three more updates:

        - The entry's verdicts replace `self.verdicts`.
        - Each version that has a verdict is recorded as passed or stopped.
        - The metrics that the run used for ranking and in gates are added to `self.criteria`.
        """
        self.last_run = entry
        if "evaluated" in entry:
            self.evaluated_models = [(dataset, model) for dataset, model in entry["evaluated"]]
            for model_key in self.evaluated_models:
                # A model whose file was moved away and back keeps its earlier arrival.
                if model_key not in self.model_arrivals:
                    self._record_arrival(model_key)
        self.logged_models.difference_update(self.evaluated_models or ())
        if "verdicts" not in entry:
            return  # The gates have not been evaluated yet, or the format did not log them.

        self.criteria.update(_build_record(Criterion, item) for item in entry.get("criteria", ()))
        self.verdicts = [_parse_verdict(item) for item in entry["verdicts"]]
        verdicts_by_version: dict[VersionKey, list[Verdict]] = {}
        for verdict in self.verdicts:
            if verdict.version:
                version_key = verdict.dataset, verdict.model, verdict.version
                verdicts_by_version.setdefault(version_key, []).append(verdict)
        for version_key, verdicts in verdicts_by_version.items():
            self._apply_verdicts(version_key, verdicts)
        self._clear_removed_gates()

    def _apply_verdicts(self, version_key: VersionKey, verdicts: list[Verdict]) -> None:
        """Record whether the version `version_key` passed its gates, given its `verdicts`.

        If any verdict stops the run, those verdicts are stored in `stopping_verdicts`. Otherwise
        the position of the log entry is stored in `passed_line_numbers`. `passed_gate_keys` is
        updated to contain the `gate_key` (a hash of the gate's config) of each gate that did not
        stop the run.
        """
        stopping_verdicts = [verdict for verdict in verdicts if verdict.stops]
        passed_gate_keys = self.passed_gate_keys.setdefault(version_key, set())
        passed_gate_keys |= {verdict.gate_key for verdict in verdicts}
        passed_gate_keys -= {verdict.gate_key for verdict in stopping_verdicts}
        if stopping_verdicts:
            self.stopping_verdicts[version_key] = stopping_verdicts
            self.passed_line_numbers.pop(version_key, None)
        else:
            self.stopping_verdicts.pop(version_key, None)
            self.passed_line_numbers[version_key] = self.entry_count

    def _clear_removed_gates(self) -> None:
        """Stop treating a version as stopped if its gates have been removed from the config.

        The `stopping_verdicts` of a model's latest version are deleted if the last run evaluated
        the model but gave it no verdict. A member of a series is exempt if that run had any
        verdict, because a gate on a series may have moved to a newer member while remaining in the
        config.
        """
        if not self.stopping_verdicts:
            return
        gated_models = {(verdict.dataset, verdict.model) for verdict in self.verdicts}
        ungated_models = set(self.evaluated_models or ()) - gated_models
        for version_key in [key for key in self.stopping_verdicts if key[:2] in ungated_models]:
            series = self.version_details.get(version_key, {}).get("series")
            is_latest = self.latest_versions.get(version_key[:2]) == version_key[2]
            if is_latest and not (series and gated_models):
                del self.stopping_verdicts[version_key]

    def _load_unlogged_verdicts(self) -> None:
        """Read the last run's verdicts from gates.csv, if that run was logged in storage format 1.

        Format 1 did not write verdicts to the log. A verdict from gates.csv can mark a version as
        stopped but never as passed, because the rocflow release that wrote format 1 skipped many
        comparisons.
        """
        for verdict, criterion in iter_unlogged_verdicts(
            self.repository.root_directory, self.last_run, self.latest_versions
        ):
            self.verdicts.append(verdict)
            self.criteria.add(criterion)
            if verdict.stops and verdict.version:
                version_key = (verdict.dataset, verdict.model, verdict.version)
                self.stopping_verdicts.setdefault(version_key, []).append(verdict)

    def list_last_run_models(self) -> list[ModelKey]:
        """Return the (dataset, model) key of each model of the last run, including failed models.

        A log in storage format 1 does not list a run's models. The result is then every model that
        is in the log or has a directory, except for the models that `rocflow.log` stored.
        """
        if self.evaluated_models is not None:
            return self.evaluated_models
        model_keys = infer_run_models(self.repository, self.latest_versions, self.last_run)
        return [key for key in model_keys if key not in self.logged_models]

    def get_version_details(self, version_key: VersionKey) -> LogEntry:
        """Return a mapping with the `series`, `step`, `meta` and `params` of version `version_key`.

        If the log does not have these details, the mapping has only `series` and `params`, which
        are read from the version's manifest. If that version is also deleted or damaged, the
        mapping is empty.
        """
        if details := self.version_details.get(version_key):
            return details
        with suppress(InputError):  # A damaged version still has an entry in the history.
            if version := self.repository.get_version(*version_key):
                return infer_version_details(version.manifest)
        return {}

    @cached_property
    def history(self) -> list[HistoryEntry]:
        """One `HistoryEntry` for each logged change of a model's latest version, oldest first.

        Each entry includes the notes, series, step, `meta` and `params` of the new version.
        """
        notes_by_version: dict[VersionKey, list[Note]] = {}
        for note in self.notes:
            notes_by_version.setdefault((note.dataset, note.model, note.version), []).append(note)
        history = []
        for entry in self._history_entries:
            notes = tuple(notes_by_version.get(entry.key, ()))
            details = self.get_version_details(entry.key)
            detail_fields = {key: details[key] for key in _HISTORY_DETAIL_KEYS if key in details}
            history.append(replace(entry, notes=notes, **detail_fields))
        return history


def _build_record[Record](record_type: type[Record], stored_fields: LogEntry) -> Record:
    """Construct the dataclass `record_type` from `stored_fields`, ignoring unknown keys."""
    field_names = {field.name for field in fields(record_type)}  # type: ignore[arg-type]
    arguments = {name: value for name, value in stored_fields.items() if name in field_names}
    return record_type(**arguments)


def _parse_history_entry(change: LogEntry, timestamp: str) -> HistoryEntry:
    """Convert `change`, an item of a log entry's `changes` list, to a `HistoryEntry`.

    `timestamp` is the time of that log entry, in ISO 8601 format.
    """
    headline = {name: deserialize_estimate(value) for name, value in change["headline"].items()}
    return _build_record(HistoryEntry, {**change, "time": timestamp, "headline": headline})


def _parse_verdict(stored_fields: LogEntry) -> Verdict:
    """Convert an item of a log entry's `verdicts` list to a `Verdict`."""
    reference = VersionReference(*stored_fields["against"]) if stored_fields["against"] else None
    estimate = deserialize_estimate(stored_fields["estimate"])
    return _build_record(Verdict, {**stored_fields, "estimate": estimate, "against": reference})
