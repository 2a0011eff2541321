"""Uploads each stored version to an MLflow tracking store, as one MLflow run."""

import json
import logging
import math
import os
import posixpath
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import cached_property
from http import HTTPStatus
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rocflow.errors import InputError
from rocflow.hashing import hash_json
from rocflow.store.csv_tables import convert_table_to_records
from rocflow.store.history_table import load_full_history
from rocflow.store.log_records import HistoryEntry
from rocflow.store.parameters import flatten_parameters, format_parameter_value
from rocflow.store.redaction import redact_record, redact_value
from rocflow.store.repository import ResultsRepository
from rocflow.store.version import MANIFEST_FILE_NAME, Version

CONNECT_TIMEOUT_SECONDS = 8  # for the first response from a server or database

_VERSION_TAG = "rocflow.version"
_DESCRIPTION_TAG = "mlflow.note.content"
_MAX_VALUE_LENGTH = 6000  # MLflow's limit for a parameter value
_MAX_NAME_LENGTH = 250  # MLflow's limit for a parameter or metric name
_DIGEST_LENGTH = 6  # of the suffix that makes colliding names distinct
_MAX_WARNING_LENGTH = 400
_DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")


def sync_versions(repository: ResultsRepository, uri: str) -> list[str]:
    """Upload the versions in `repository` to the MLflow tracking store at `uri`.

    A version that the store already has is not uploaded again, but its notes and parameters are
    updated. Returns one warning for each error, with secrets redacted, or an empty list on success.
    Errors are not raised, because an MLflow failure must not fail a run whose results are already
    stored.
    """
    try:
        error_messages = list(_upload_versions(repository, uri))
    except Exception as error:
        error_messages = [str(error) or type(error).__name__]
    return [
        f"warning: tracking.mlflow: {redact_value(message, uri)[:_MAX_WARNING_LENGTH]}\n"
        "The results are stored, and the next run will upload the versions that MLflow lacks."
        for message in error_messages
    ]


def _upload_versions(repository: ResultsRepository, uri: str) -> Iterator[str]:
    """Create or update an MLflow run for each version in `repository`, and yield error messages.

    A message is yielded for each damaged version, and that version is skipped. A message is also
    yielded if MLflow rejects a request with an HTTP status below 500, and the rest of that dataset
    is skipped. Connection errors and server errors are raised.

    The store at `uri` is queried on every call, because the store may have been recreated or
    restored from a backup.
    """
    entries_by_version = {entry.key: entry for entry in load_full_history(repository)}
    entries_by_dataset: dict[str, list[HistoryEntry]] = {}
    for entry in entries_by_version.values():
        if repository.root_directory.joinpath(*entry.key).is_dir():
            entries_by_dataset.setdefault(entry.dataset, []).append(entry)
    if not entries_by_dataset:
        return
    client = _create_client(uri)
    from mlflow.exceptions import MlflowException

    for dataset, entries in entries_by_dataset.items():
        try:
            experiment = _Experiment(client, dataset)
            for entry in entries:
                version_directory = repository.root_directory.joinpath(*entry.key)
                try:
                    experiment.sync_version(repository.open_version(version_directory), entry)
                except InputError as damaged_version_error:
                    yield str(damaged_version_error)
        except MlflowException as error:
            if error.get_http_status_code() >= HTTPStatus.INTERNAL_SERVER_ERROR:
                raise  # A server error would recur for every other dataset.
            yield f'dataset "{dataset}": {error}'


def _create_client(uri: str) -> Any:
    """Return an `MlflowClient` for `uri`, after checking that the store responds.

    Sets environment variables that disable MLflow's telemetry and limit its retries, and silences
    its logger. Raises InputError if MLflow is not installed or the connection times out.
    """
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # The next run retries.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    try:
        import mlflow
    except ModuleNotFoundError:
        raise InputError(
            "MLflow is not installed, so results cannot be uploaded to the store in"
            ' `tracking.mlflow`. In the source directory of rocflow, run: pip install ".[mlflow]"'
        ) from None

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    if urlsplit(uri).scheme.partition("+")[0] in _DATABASE_SCHEMES:
        _check_database_connection(uri)  # MLflow's client would retry for 100 seconds.
        return mlflow.MlflowClient(uri)
    client = mlflow.MlflowClient(uri)
    _call_with_timeout(lambda: client.search_experiments(max_results=1))
    return client


def _check_database_connection(uri: str) -> None:
    """Check that the database at `uri` is reachable, by opening and closing a connection.

    For SQLite, the directory of the database file is created first. Raises the database driver's
    error if the connection fails, and InputError after `CONNECT_TIMEOUT_SECONDS` without an answer.
    """
    import sqlalchemy

    engine = sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool)
    if engine.name == "sqlite" and engine.url.database:
        Path(engine.url.database).parent.mkdir(parents=True, exist_ok=True)
    _call_with_timeout(lambda: engine.connect().close())


def _call_with_timeout(function: Callable[[], object]) -> None:
    """Call `function`, and raise InputError if it takes longer than `CONNECT_TIMEOUT_SECONDS`.

    An exception from `function` is re-raised, and its return value is discarded. The call runs on a
    daemon thread, which is not stopped at the timeout, because database drivers have no common
    timeout option.
    """
    future: Future[object] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    try:
        future.result(CONNECT_TIMEOUT_SECONDS)
    except TimeoutError:
        raise InputError(
            f"the connection timed out: no answer within {CONNECT_TIMEOUT_SECONDS} seconds."
            " Check the URI in `tracking.mlflow`, and that the server or database is running."
        ) from None


class _Experiment:
    """The MLflow experiment of one dataset, with its runs indexed by version id."""

    def __init__(self, client: Any, dataset: str) -> None:
        self.client = client
        self.active_runs: dict[str, list[Any]] = {}  # by version id
        self.deleted_versions: set[str] = set()
        # A deleted experiment keeps its name, so the successor of "val" is named "val (2)".
        for suffix_number in count(1):
            self.name = dataset if suffix_number == 1 else f"{dataset} ({suffix_number})"
            experiment = client.get_experiment_by_name(self.name)
            if experiment is not None:
                self._index_runs(experiment)
            if experiment is None or experiment.lifecycle_stage == "active":
                break

    @cached_property
    def id(self) -> str:
        """The id of the dataset's MLflow experiment, which is created if it does not exist yet."""
        experiment = self.client.get_experiment_by_name(self.name)
        if experiment is None:
            return str(self.client.create_experiment(self.name))
        return str(experiment.experiment_id)

    def _index_runs(self, experiment: Any) -> None:
        """Record the MLflow runs of `experiment`, by the id of their rocflow version.

        A run is added to `active_runs` if neither the run nor the experiment has been deleted in
        MLflow. Otherwise, if the run had finished, its version id is added to `deleted_versions`.
        """
        from mlflow.entities import ViewType

        page_token = None
        while True:
            page = self.client.search_runs(
                [experiment.experiment_id], run_view_type=ViewType.ALL, page_token=page_token
            )
            for run in page:
                version_id = run.data.tags.get(_VERSION_TAG)
                if experiment.lifecycle_stage == run.info.lifecycle_stage == "active":
                    self.active_runs.setdefault(version_id, []).append(run)
                elif run.info.status == "FINISHED":
                    self.deleted_versions.add(version_id)
            page_token = page.token
            if not page_token:
                break

    def sync_version(self, version: Version, entry: HistoryEntry) -> None:
        """Create or update the MLflow run of `version`.

        `entry` is the version's history entry, which supplies its `meta`, `params` and notes. An
        existing run is updated if `_is_reusable` accepts it, and otherwise a new run is created.
        Any other MLflow run of the version is then deleted. Does nothing if the user deleted the
        version's run in MLflow.
        """
        from mlflow.entities import Param

        active_runs = self.active_runs.get(entry.version, [])
        if not active_runs and entry.version in self.deleted_versions:
            return
        params = _build_params(version, entry)
        reused_run = next((run for run in active_runs if _is_reusable(run, params)), None)
        run = self._create_run(version) if reused_run is None else reused_run
        new_params = [
            Param(name, value) for name, value in params.items() if name not in run.data.params
        ]
        if new_params:
            self.client.log_batch(run.info.run_id, params=new_params)
        description = _format_description(entry)
        if entry.notes and run.data.tags.get(_DESCRIPTION_TAG) != description:
            self.client.set_tag(run.info.run_id, _DESCRIPTION_TAG, description)
        if reused_run is None:
            self.client.set_terminated(run.info.run_id)
        # Delete last, or an interruption would look like a deletion by the user.
        for active_run in active_runs:
            if active_run is not reused_run:
                self.client.delete_run(active_run.info.run_id)

    def _create_run(self, version: Version) -> Any:
        """Create and return an MLflow run with the tags, metrics and files of `version`.

        NaN and infinite metrics are omitted, and so are the .npy files, which hold per-row data.
        The manifest is uploaded with secrets and absolute paths redacted. The caller must mark the
        run as finished.
        """
        from mlflow.entities import Metric

        manifest = version.manifest
        # The .npy files hold row-level data of the user, which is never uploaded.
        artifact_paths = [
            version.get_verified_path(name)
            for name in manifest.outputs
            if not name.endswith(".npy")
        ]
        run = self.client.create_run(self.id, tags=_build_tags(version), run_name=manifest.model)
        step = int(manifest.step or 0)
        metrics = [
            Metric(name, value, run.info.start_time, step)
            for name, value in _to_mlflow_names(dict(_iter_metrics(version))).items()
            if value is not None and math.isfinite(value)
        ]
        self.client.log_batch(run.info.run_id, metrics=metrics)
        for path in artifact_paths:
            self.client.log_artifact(run.info.run_id, str(path))
        # A manifest from an old release may contain secrets and absolute paths.
        document = redact_record(json.loads((version.path / MANIFEST_FILE_NAME).read_bytes()))
        self.client.log_dict(run.info.run_id, document, MANIFEST_FILE_NAME)
        return run


def _is_reusable(run: Any, params: dict[str, str]) -> bool:
    """Return whether the MLflow run `run` can be updated to have the parameters `params`.

    The run must be finished, and each of its parameters whose name starts with `meta.` must have
    the same value in `params`. MLflow can add a parameter to a run, but cannot change or remove a
    parameter.
    """
    uploaded_meta = {
        name: value for name, value in run.data.params.items() if name.startswith("meta.")
    }
    return run.info.status == "FINISHED" and uploaded_meta.items() <= params.items()


def _format_description(entry: HistoryEntry) -> str:
    """Join the notes of `entry` into a run description of at most `_MAX_VALUE_LENGTH` characters.

    A longer text is truncated at the start, so the newest notes are kept.
    """
    return "\n\n".join(note.text for note in entry.notes)[-_MAX_VALUE_LENGTH:]


def _build_tags(version: Version) -> dict[str, str]:
    """Return the MLflow tags for `version`: its id, model, series and training step.

    If the config set `evaluation.choose_on`, the tags also name that dataset and the series member
    that was selected on that dataset. A tag whose value would be None is omitted.
    """
    manifest = version.manifest
    tags = {
        _VERSION_TAG: manifest.version,
        "rocflow.model": manifest.model,
        "rocflow.series": manifest.series,
        "rocflow.step": manifest.step,
        "rocflow.chosen": manifest.chosen_member,
        "rocflow.chosen_on": manifest.chosen.get("on") if manifest.chosen else None,
    }
    return {name: str(value) for name, value in tags.items() if value is not None}


def _build_params(version: Version, entry: HistoryEntry) -> dict[str, str]:
    """Return the MLflow parameters for `version`, as strings by parameter name.

    The parameters are the version inputs, and the `meta` and `params` of `entry`, the version's
    history entry. Each name is a dotted path, such as `meta.lr`, with any character that MLflow
    rejects replaced. Each value has its secrets redacted, and is truncated to `_MAX_VALUE_LENGTH`
    characters.
    """
    values = {
        f"{group}.{name}": value
        for group, group_values in redact_record(version.manifest.version_inputs).items()
        for name, value in group_values.items()
        if (group, name) != ("model", "params")
    }
    values |= flatten_parameters(entry.meta, entry.params)
    return _to_mlflow_names(
        {name: format_parameter_value(value)[:_MAX_VALUE_LENGTH] for name, value in values.items()}
    )


def _iter_metrics(version: Version) -> Iterator[tuple[str, float | None]]:
    """Yield the name and value of each metric of `version` to upload to MLflow.

    A value is None if it is undefined. The metrics are:

    - the numbers of rows, positive rows and parts;
    - each headline value, with its confidence limits, its standard deviation over the parts, and
      its value for each fold and seed;
    - each average over the classes, such as `roc_auc_macro`.
    """
    manifest = version.manifest
    yield "rows", manifest.rows
    yield "positives", manifest.positives
    yield "parts", len(manifest.parts)
    part_slice_names = {name for part in manifest.parts for name in part.id.slice_names}
    for row in convert_table_to_records(version.load_table("metrics")):
        metric = row["metric"]
        average_and_class = (row["average"] or "", row["class"] or "")
        is_headline = average_and_class == version.get_headline_id(metric)[1:3]
        if is_headline and not row["slice"]:
            yield metric, row["value"]
            for column_name in ("low", "high", "sd"):
                yield f"{metric}_{column_name}", row.get(column_name)
        if is_headline and row["slice"] in part_slice_names:
            yield f"{metric}.{row['slice']}", row["value"]
        if row["average"] and not row["slice"]:
            yield f"{metric}_{row['average']}", row["value"]


def _to_mlflow_names[T](values: Mapping[str, T]) -> dict[str, T]:
    """Return a copy of `values` in which each key is a valid MLflow parameter or metric name.

    If a key has to be changed and then equals any other key, a short hash of the original key is
    appended to keep the keys distinct.
    """
    sanitized_names = {name: _sanitize_name(name) for name in values}
    name_counts = Counter(sanitized_names.values())
    renamed_values = {}
    for name, sanitized_name in sanitized_names.items():
        suffix = ""
        if sanitized_name != name and name_counts[sanitized_name] > 1:
            suffix = f"-{hash_json(name)[:_DIGEST_LENGTH]}"
        renamed_values[sanitized_name[: _MAX_NAME_LENGTH - len(suffix)] + suffix] = values[name]
    return renamed_values


def _sanitize_name(name: str) -> str:
    """Return `name` as a valid MLflow parameter or metric name.

    Each character that MLflow rejects becomes `_`, and the name is truncated to `_MAX_NAME_LENGTH`
    characters. MLflow treats a name as a relative path, so each `/` also becomes `_` if the name
    starts with `/` or is not a normalised path, as with `a//b`.
    """
    sanitized_name = re.sub(r"[^\w\-. /]", "_", name)[:_MAX_NAME_LENGTH]
    if posixpath.normpath(sanitized_name) != sanitized_name or sanitized_name.startswith("/"):
        return sanitized_name.replace("/", "_")
    return sanitized_name
