"""Finishes a run: evaluates gates, compares models, and updates the log, `latest` and summaries."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rocflow.analysis.comparisons import VersionComparator
from rocflow.analysis.gates.criteria import build_criterion
from rocflow.analysis.gates.evaluator import GateEvaluator
from rocflow.analysis.run_summary import Comparison, RunSummary
from rocflow.analysis.summary_files import write_summary_files
from rocflow.config.schema import EvaluationConfig, GateConfig
from rocflow.stats.comparison import SelectionResult, choose_pairs, iter_adjusted_differences
from rocflow.stats.settings import UserMetric, get_metric_definitions
from rocflow.store.event_log import EventLog
from rocflow.store.history import build_run_entry, serialize_verdicts
from rocflow.store.log_file import FORMAT, append_entry, get_timestamp, lock_log
from rocflow.store.log_records import Criterion, ModelKey, ModelResult, Verdict
from rocflow.store.redaction import redact_value
from rocflow.store.repository import ResultsRepository
from rocflow.store.version import Version

# The keys of `evaluation` that a run's log entry stores, so that a report needs no config.
_LOGGED_EVALUATION_KEYS = (
    *("confidence", "intervals", "resamples", "max_fpr"),
    *("baseline", "rank_by", "choose_on"),
)
# The field of `ModelResult` for each key of a log entry's `details`.
_RESULT_FIELDS_BY_DETAILS_KEY = {
    "series": "series",
    "grid": "is_grid",
    "meta": "meta",
    "params": "params",
}


def finalize_run(
    repository: ResultsRepository,
    model_results: Sequence[ModelResult],
    evaluation: EvaluationConfig,
    gates: Sequence[GateConfig],
    cache_directory: Path,
    elapsed_seconds: float,
    input_paths: Iterable[Path] = (),
) -> RunSummary:
    """Evaluate `gates` on `model_results`, record the run, and return the run's summary.

    This appends an entry to the event log of `repository`, points the `latest` link of each
    successful model at its version, and writes the summary CSV files. Paired tests are cached in
    `cache_directory`. `elapsed_seconds` is logged as the duration of the run.

    `input_paths` are the files that the config names. If such a file is inside a stored version,
    that version is logged as in use, so that `rocflow prune --keep` does not delete it.
    """
    repository.prepare_directory()
    model_results = [_redact_model_result(result) for result in model_results]

    # Gates and comparisons may be slow, so they run before the log is locked, on an in-memory log
    # that includes this run's versions.
    event_log = EventLog(repository)
    pending_fields = build_run_entry(event_log, model_results)
    event_log.add_entry({"format": FORMAT, "time": get_timestamp(), **pending_fields})
    comparator = VersionComparator(evaluation, cache_directory, evaluation.rank_by)
    verdicts: list[Verdict] = []
    for gate in gates:
        evaluator = GateEvaluator(gate, evaluation, model_results, event_log, comparator)
        verdicts += evaluator.iter_verdicts()
    all_results = [*model_results, *_iter_logged_results(event_log)]
    summary = _build_run_summary(event_log, all_results, evaluation, cache_directory)

    metrics = get_metric_definitions(evaluation)
    criteria = [build_criterion(gate, metrics) for gate in gates]
    criteria.append(Criterion(evaluation.rank_by, metrics[evaluation.rank_by].better))
    used_version_keys = set(filter(None, map(repository.find_containing_version, input_paths)))
    run_fields = {
        "seconds": round(elapsed_seconds, 3),
        "evaluation": _serialize_evaluation(evaluation),
        "verdicts": serialize_verdicts(verdicts),
        "criteria": [asdict(criterion) for criterion in criteria],
        "uses": sorted(used_version_keys),
    }
    with lock_log(repository.root_directory):
        event_log = EventLog(repository)  # Another process may have appended in the meantime.
        fields = build_run_entry(event_log, model_results) | run_fields
        event_log.add_entry(append_entry(repository.root_directory, "run", fields))
        for result in model_results:
            if result.version:
                repository.set_latest(result.version)
    summary = replace(summary, verdicts=tuple(verdicts), history=tuple(event_log.history))
    write_summary_files(repository, summary)
    return summary


def load_run_summary(repository: ResultsRepository, cache_directory: Path | None) -> RunSummary:
    """Rebuild the summary of the last run from `repository`, without reading a config.

    The summary also includes the models that `rocflow.log` stored. Paired tests are read from and
    written to `cache_directory`, or are always computed if `cache_directory` is None.
    """
    event_log = EventLog(repository)
    model_results = [*_iter_last_run_results(event_log), *_iter_logged_results(event_log)]
    evaluation = _restore_evaluation(event_log, model_results)
    return _build_run_summary(event_log, model_results, evaluation, cache_directory)


def _redact_model_result(result: ModelResult) -> ModelResult:
    """Return `result` with secrets and absolute paths redacted from its error, meta and params."""
    error, meta, params = redact_value([result.error, result.meta, result.params])
    return replace(result, error=error, meta=meta, params=params)


def _build_run_summary(
    event_log: EventLog,
    model_results: Sequence[ModelResult],
    evaluation: EvaluationConfig,
    cache_directory: Path | None,
) -> RunSummary:
    """Return the `RunSummary` of `model_results`.

    Versions with the same validation rows are compared by paired tests, which also determine the
    models that could be the best. The tests are cached in `cache_directory` unless it is None. The
    verdicts, notes and history are copied from `event_log`.
    """
    metrics = get_metric_definitions(evaluation)
    comparisons: list[Comparison] = []
    selection_by_model: dict[ModelKey, SelectionResult] = {}
    for versions in _group_comparable_versions(model_results):
        dataset = versions[0].manifest.dataset
        comparator = _create_comparator(event_log, versions, evaluation, cache_directory)
        versions_by_model = {version.manifest.model: version for version in versions}
        values_by_model = {
            model: version.get_headline_estimate(comparator.rank_by).value
            for model, version in versions_by_model.items()
        }
        better = metrics[comparator.rank_by].better
        model_pairs = choose_pairs(values_by_model, evaluation.baseline, better)
        differences = comparator.compute_differences(
            [(versions_by_model[first], versions_by_model[second]) for first, second in model_pairs]
        )
        rows = iter_adjusted_differences(model_pairs, differences, evaluation.baseline)
        comparisons += [Comparison(dataset, *row) for row in rows]
        if comparator.rank_by == evaluation.rank_by:
            baseline_version = versions_by_model.get(evaluation.baseline or "")
            selections = comparator.compute_selection(versions, baseline_version)
            for version, selection in zip(versions, selections, strict=True):
                selection_by_model[version.model_key] = selection
    return RunSummary(
        model_results=tuple(model_results),
        comparisons=tuple(comparisons),
        verdicts=tuple(event_log.verdicts),
        history=tuple(event_log.history),
        confidence=evaluation.confidence,
        rank_by=evaluation.rank_by,
        baseline=evaluation.baseline,
        metrics=metrics,
        selection=selection_by_model,
        notes=tuple(event_log.notes),
        log_entry_count=event_log.entry_count,
    )


def _create_comparator(
    event_log: EventLog,
    versions: Sequence[Version],
    evaluation: EvaluationConfig,
    cache_directory: Path | None,
) -> VersionComparator:
    """Return a `VersionComparator` for `versions` with the settings in `evaluation`.

    If `rocflow.log` stored all of `versions`, the config's user-defined metrics are omitted,
    because they were written for the config's own models. A user-defined `rank_by` then falls back
    to `roc_auc`.
    """
    configured_versions = [
        version for version in versions if version.model_key not in event_log.logged_models
    ]
    if not configured_versions:
        rank_by = "roc_auc" if evaluation.rank_by in evaluation.metrics else evaluation.rank_by
        settings = replace(evaluation, metrics={}, rank_by=rank_by)
        return VersionComparator(settings, cache_directory, rank_by)
    user_metrics_key = ""
    if evaluation.metrics and len(configured_versions) < len(versions):
        # A configured version's id changes with the metrics' code, and a logged one's does not.
        user_metrics_key = configured_versions[0].name
    return VersionComparator(evaluation, cache_directory, evaluation.rank_by, user_metrics_key)


def _group_comparable_versions(model_results: Sequence[ModelResult]) -> list[list[Version]]:
    """Group the versions in `model_results` into lists that have the same validation rows.

    The config's models on one dataset form one list. A model that `rocflow.log` stored is added to
    the list that has the same dataset, rows, labels and classes, or else starts a new list. Failed
    models are skipped, and lists with only one version are not returned.
    """
    groups: list[list[Version]] = []
    groups_by_key: dict[tuple[object, ...], list[Version]] = {}
    for result in model_results:
        if result.version is None:
            continue
        manifest = result.version.manifest
        layout = manifest.layout
        rows_key = (result.dataset, manifest.validation_key, layout.classes, layout.positive)
        group_key = rows_key if result.is_logged else (result.dataset,)
        group = groups_by_key.setdefault(group_key, [])
        groups_by_key.setdefault(rows_key, group)
        if not group:
            groups.append(group)
        group.append(result.version)
    return [group for group in groups if len(group) > 1]


def _iter_last_run_results(event_log: EventLog) -> Iterator[ModelResult]:
    """Yield a `ModelResult` for each model of the last run in `event_log`.

    The result of a failed model has its error, and any other result has the model's latest version.
    A model that did not fail is skipped if its latest version has been deleted, or if `rocflow.log`
    stored that version.
    """
    errors_by_model = {
        (failure["dataset"], failure["model"]): failure["error"]
        for failure in event_log.last_run.get("failed", ())
    }
    for model_key in event_log.list_last_run_models():
        if model_key in errors_by_model:
            details = event_log.version_details.get((*model_key, None), {})
            error = redact_value(errors_by_model[model_key])
            yield ModelResult(*model_key, None, error, **_get_result_details(details))
        elif model_key not in event_log.logged_models:
            result = _load_latest_result(event_log, *model_key)
            if result:
                yield result


def _iter_logged_results(event_log: EventLog) -> Iterator[ModelResult]:
    """Yield a `ModelResult` for each model whose latest version was stored by `rocflow.log`.

    A model is skipped if that version was deleted.
    """
    for model_key in event_log.latest_versions:
        if model_key in event_log.logged_models:
            result = _load_latest_result(event_log, *model_key)
            if result:
                yield result


def _load_latest_result(event_log: EventLog, dataset: str, model: str) -> ModelResult | None:
    """Return a `ModelResult` with the latest version of `model` on `dataset`.

    The version id comes from `event_log`, or from the model's `latest` link if the log does not
    have the model. Returns None if neither gives an id, or if that version has been deleted.
    """
    repository = event_log.repository
    model_key = (dataset, model)
    version_id = event_log.latest_versions.get(model_key)
    if not version_id:
        version_id = repository.get_latest_version_id(dataset, model)
    version = repository.get_version(dataset, model, version_id) if version_id else None
    if version is None:
        return None
    details = event_log.get_version_details(version.key)
    return ModelResult(
        dataset,
        model,
        version,
        **_get_result_details(details),
        is_logged=model_key in event_log.logged_models,
        is_superseded=model_key in event_log.logged_steps.superseded_models,
    )


def _get_result_details(details: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `details`, an item of a log entry's `details` list, to `ModelResult` arguments.

    The result has `series`, `is_grid`, `meta` and `params`, except for any that `details` lacks.
    """
    return {
        field_name: details[key]
        for key, field_name in _RESULT_FIELDS_BY_DETAILS_KEY.items()
        if key in details
    }


def _serialize_evaluation(evaluation: EvaluationConfig) -> dict[str, Any]:
    """Return the settings in `evaluation` that a run's log entry stores, as a JSON object.

    The object has the keys in `_LOGGED_EVALUATION_KEYS`, and the key `metrics`. `metrics` maps the
    name of each user-defined metric to its `better` setting, which says whether higher or lower
    values are better.
    """
    fields = {key: getattr(evaluation, key) for key in _LOGGED_EVALUATION_KEYS}
    fields["metrics"] = {name: metric.better for name, metric in evaluation.metrics.items()}
    return fields


def _restore_evaluation(
    event_log: EventLog, model_results: Sequence[ModelResult]
) -> EvaluationConfig:
    """Return the evaluation settings that `event_log` records for the last run.

    If the log records no settings, returns the settings of the last version in `model_results`, or
    the default settings if there is no version. A user-defined metric is restored with only its
    name and its `better` setting, so it cannot be computed.
    """
    stored_fields = event_log.last_run.get("evaluation")
    if stored_fields is None:
        versions = [result.version for result in model_results if result.version]
        stored_fields = asdict(versions[-1].get_settings()) if versions else {}
    metrics = {
        name: UserMetric("", better) for name, better in stored_fields.get("metrics", {}).items()
    }
    arguments = {key: stored_fields[key] for key in _LOGGED_EVALUATION_KEYS if key in stored_fields}
    return EvaluationConfig(**arguments, metrics=metrics)
