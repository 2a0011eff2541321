"""The `evaluate` rule, which computes the metrics of a model's scores and stores a version."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from importlib.metadata import version as get_installed_version
from typing import Any

import numpy as np

from rocflow.analysis.comparisons import save_influence_values
from rocflow.analysis.views import apply_thresholds
from rocflow.bundle import CACHE_DIRECTORY
from rocflow.data.aggregation import aggregate_groups, build_ensemble_parts
from rocflow.data.input_schema import INPUT_COLUMNS, build_input_schema
from rocflow.data.loaded_dataset import LoadedDataset
from rocflow.data.model_scores import build_model_parts
from rocflow.data.parts import report_dropped_rows
from rocflow.data.score_columns import RawScores
from rocflow.figures.thresholds import merge_part_thresholds
from rocflow.figures.version_figures import render_version_figures
from rocflow.io.atomic import write_if_changed
from rocflow.records import Finding, IntArray, Part, PartId
from rocflow.stats.evaluation import Evaluation, evaluate_parts
from rocflow.store.manifest import compute_inputs_key
from rocflow.store.redaction import redact_record
from rocflow.store.repository import ResultsRepository
from rocflow.store.version import Version
from rocflow.store.version_writer import Provenance, has_same_results, publish_version
from rocflow.workflow.execution.task_cache import delete_entries
from rocflow.workflow.planning import split_guards
from rocflow.workflow.planning.cache_keys import merge_part_records
from rocflow.workflow.planning.plan import Plan, find_stored_version
from rocflow.workflow.planning.specs import EvaluationSpec
from rocflow.workflow.steps.common.context import TaskContext
from rocflow.workflow.steps.common.leaks import find_leaks
from rocflow.workflow.steps.common.scores import (
    PredictionMetadata,
    check_recomputed_scores,
    load_part_scores,
)
from rocflow.workflow.steps.duplicates import DuplicateSearchResult, load_search_result
from rocflow.workflow.user_metrics import check_stored_metrics, load_metrics


@dataclass(frozen=True)
class _Predictions:
    """The interpreted scores of all parts of one model, with their provenance."""

    parts: list[Part]
    findings: list[Finding]
    raw_scores: list[RawScores]  # as the model returned them; empty for an ensemble
    metadata: dict[PartId, PredictionMetadata]
    input_columns: frozenset[str] | None  # the columns of x that it reads; None for all


def run_evaluate(context: TaskContext) -> None:
    """Compute the metrics, findings and figures for `context.spec`, and store them as a version.

    If that version is already stored, as in a forced run, store nothing, but raise InputError if
    the scores or user-defined metrics differ from the stored values. Otherwise, if a different
    rocflow release stored identical results, write the id of that release's version to
    `spec.alias_path` instead of storing a new version. Whenever the metrics are newly computed,
    their influence values are cached for paired tests.
    """
    plan = context.plan
    spec = context.spec
    config = plan.options.config
    repository = ResultsRepository(config.results)
    data = plan.load_dataset(spec.dataset)
    search_result = DuplicateSearchResult()
    if spec.duplicate_search:
        search_result = load_search_result(spec.duplicate_search.output_path)
    case_digests = search_result.case_digests if data.case_digests is None else data.case_digests

    predictions = _load_predictions(plan, spec, case_digests)
    if case_digests is not None and spec.label in plan.split_references:
        reference = repository.open_version(plan.split_references[spec.label])
        split_guards.check_validation_cases(spec, data, case_digests, reference, predictions.parts)
    leaks = find_leaks(plan, spec, search_result, predictions.input_columns)
    parts = aggregate_groups([leaks.add_leak_slice(part, data) for part in predictions.parts], data)
    if spec.choice and spec.choice.threshold:
        parts = [apply_thresholds(part, dict(spec.choice.threshold)) for part in parts]

    stored_version = find_stored_version(spec, repository)
    if stored_version:
        for part, stored_part in zip(parts, stored_version.load_parts(), strict=False):
            check_recomputed_scores(spec, part.scores, stored_part.scores)
    delete_entries(part.score_mismatch_marker for part in spec.parts)

    metric_digests = plan.get_digests(plan.metric_paths)
    with (
        plan.verify_inputs(metric_digests),
        load_metrics(config.evaluation, metric_digests) as settings,
    ):
        if stored_version:
            check_stored_metrics(stored_version, settings, spec.metric_mismatch_marker)
            return
        evaluation = evaluate_parts(parts, settings, _get_frozen_thresholds(spec))
    input_findings = dict.fromkeys(
        [*leaks.findings, *data.findings, *_report_missing_choice(spec), *predictions.findings]
    )
    evaluation = replace(evaluation, findings=(*input_findings, *evaluation.findings))
    timings = {"metrics": context.elapsed_seconds}

    version = _find_equivalent_version(spec, repository, parts, evaluation)
    if version:
        write_if_changed(spec.alias_path, version.manifest.version.encode())
    else:
        title = f"{spec.name} on {spec.dataset}"
        layout = merge_part_thresholds(parts[0].layout, (part.layout.thresholds for part in parts))
        confidence = config.evaluation.confidence
        figures = render_version_figures(evaluation.tables, title, layout, confidence)
        timings["plot"] = context.elapsed_seconds - timings["metrics"]
        provenance = _build_provenance(plan, spec, predictions, parts, case_digests, timings)
        version = publish_version(repository, provenance, parts, evaluation, figures)
    save_influence_values(CACHE_DIRECTORY, version, evaluation)


def _get_frozen_thresholds(spec: EvaluationSpec) -> dict[tuple[str, str], float] | None:
    """Return the thresholds selected on the `choose_on` dataset, by (operating point, class).

    Return None if no such selection applies to `spec`.
    """
    if spec.choice is None:
        return None
    return {(rule, class_name): value for rule, class_name, value in spec.choice.thresholds}


def _load_predictions(
    plan: Plan, spec: EvaluationSpec, case_digests: IntArray | None
) -> _Predictions:
    """Load the scores of every part of `spec`, and return them with their findings and metadata.

    The scores are aligned with the dataset's rows and classes. `case_digests` has a hash that
    identifies each row of the dataset, or is None if the dataset has neither ids nor inputs. For an
    ensemble, the predictions of the combined models are loaded recursively and then combined.
    """
    data = plan.load_dataset(spec.dataset)
    model = spec.member.model
    if spec.ensemble:
        members = {
            member_spec.name: _load_predictions(plan, member_spec, case_digests)
            for member_spec in spec.ensemble
        }
        parts_by_member = {name: member.parts for name, member in members.items()}
        parts = build_ensemble_parts(spec.name, model, data, parts_by_member)
        columns = _merge_columns([member.input_columns for member in members.values()])
        return _Predictions(parts, report_dropped_rows(data, parts), [], {}, columns)

    raw_scores = []
    metadata_by_part = {}
    for part in spec.parts:
        part_scores, metadata_by_part[part.id] = load_part_scores(plan, spec, part)
        raw_scores.append(part_scores)
    parts, score_findings = build_model_parts(spec.name, model, data, raw_scores, case_digests)
    # For each check, the finding of the earliest part is the one that remains.
    findings_by_check: dict[str, Finding] = {}
    for metadata in reversed(metadata_by_part.values()):
        findings_by_check |= {finding.check: finding for finding in metadata.findings}
    columns = frozenset()
    if not model.scores:
        columns = _merge_columns(
            [metadata.runtime_info.get(INPUT_COLUMNS) for metadata in metadata_by_part.values()]
        )
    findings = [*findings_by_check.values(), *score_findings]
    return _Predictions(parts, findings, raw_scores, metadata_by_part, columns)


def _merge_columns(column_lists: Sequence[Collection[str] | None]) -> frozenset[str] | None:
    """Return the union of the column names in `column_lists`.

    An entry of None stands for all columns, so the result is None if any entry is None.
    """
    if None in column_lists:
        return None
    return frozenset(name for names in column_lists for name in names or ())


def _report_missing_choice(spec: EvaluationSpec) -> list[Finding]:
    """Return a list with a `not-chosen` finding if `spec.missing_choice_dataset` is set, or [].

    The finding warns that the model is not evaluated on the dataset that `evaluation.choose_on`
    names.
    """
    if spec.missing_choice_dataset is None:
        return []
    message = (
        f'The model is not evaluated on "{spec.missing_choice_dataset}", which'
        " evaluation.choose_on names. Its thresholds are therefore selected on the rows that they"
        " are measured on, which biases the metrics at its operating points upwards. Add that"
        " dataset to the model's `datasets`."
    )
    return [Finding("not-chosen", message)]


def _find_equivalent_version(
    spec: EvaluationSpec,
    repository: ResultsRepository,
    parts: Sequence[Part],
    evaluation: Evaluation,
) -> Version | None:
    """Return a version in `repository` that differs from the new result only in rocflow release.

    The version must have the other version inputs of `spec`, and the same results as `parts` and
    `evaluation`. Return None if there is no such version.
    """
    inputs_key = compute_inputs_key(spec.version_inputs)
    for version in repository.list_versions(spec.dataset, spec.name):
        has_same_inputs = version.manifest.inputs_key == inputs_key
        if has_same_inputs and has_same_results(version, parts, evaluation):
            return version
    return None


def _build_provenance(
    plan: Plan,
    spec: EvaluationSpec,
    predictions: _Predictions,
    parts: Sequence[Part],
    case_digests: IntArray | None,
    timings: dict[str, float],
) -> Provenance:
    """Return the manifest fields that record how the version of `spec` was produced.

    `predictions` has the model's loaded scores, and `parts` has the scores as they will be stored.
    `case_digests` has a hash that identifies each row of the dataset, or is None. `timings` maps
    the names of the evaluation's stages to their durations in seconds.
    """
    data = plan.load_dataset(spec.dataset)
    merged_metadata = reduce(
        PredictionMetadata.merge_with, predictions.metadata.values(), PredictionMetadata()
    )
    scoring: dict[str, Any] = {
        "parts": _describe_reusable_parts(spec, predictions, parts),
        "has_own_threshold": _has_explicit_threshold(spec, predictions),
    }
    if data.is_seeded:
        scoring["picked"] = split_guards.hash_sampled_rows(data)
        if case_digests is not None:
            scoring["cases"] = split_guards.hash_cases(data, case_digests)
    chosen = None
    if spec.choice:
        thresholds = [
            {"rule": rule, "class": class_name, "threshold": threshold}
            for rule, class_name, threshold in spec.choice.thresholds
        ]
        chosen = {"on": spec.choice.dataset, "member": spec.choice.member, "thresholds": thresholds}
    runtime_info = merge_part_records(
        {part_id: metadata.runtime_info for part_id, metadata in predictions.metadata.items()}
    )
    plot_libraries = {"matplotlib": get_installed_version("matplotlib")}
    return Provenance(
        dataset=spec.dataset,
        model=spec.name,
        series=spec.member.series,
        version_inputs=spec.version_inputs,
        dataset_row_count=data.row_count,
        inputs={str(path): sha256 for path, sha256 in plan.get_digests(spec.input_paths).items()},
        input_schema=_build_input_schema(data, spec, predictions),
        cases_from="x" if data.case_digests is None else "id",
        runtime_info=runtime_info,
        libraries=merged_metadata.library_versions | plot_libraries,
        timings=merged_metadata.timings | timings,
        chosen=chosen,
        scoring=scoring,
    )


def _has_explicit_threshold(spec: EvaluationSpec, predictions: _Predictions) -> bool:
    """Return whether the model of `spec` has a decision threshold other than rocflow's default.

    Such a threshold comes from the model's `threshold` setting, from the selection on the
    `choose_on` dataset, or from the model itself, as reported in `predictions`.
    """
    if spec.member.model.threshold is not None or (spec.choice and spec.choice.threshold):
        return True
    return any(scores.columns.threshold is not None for scores in predictions.raw_scores)


def _build_input_schema(
    data: LoadedDataset, spec: EvaluationSpec, predictions: _Predictions
) -> dict[str, Any]:
    """Return the manifest's description of the inputs that the model of `spec` read.

    The inputs are the model's own `x` if that key is set, and otherwise `data.x`. A `scores` model
    or an ensemble is described as having no inputs. `predictions` supplies the details that were
    recorded while the model ran.
    """
    x = None
    if spec.parts and not spec.member.model.scores:
        x = spec.parts[0].model_x or data.x
    runtime_infos = [metadata.runtime_info for metadata in predictions.metadata.values()]
    return build_input_schema(data, x, runtime_infos)


def _describe_reusable_parts(
    spec: EvaluationSpec, predictions: _Predictions, parts: Sequence[Part]
) -> dict[str, Any]:
    """Return a manifest record for each part of `spec` whose stored scores a later run may reuse.

    `parts` has the scores that will be stored. A part is reusable if rocflow ran the model, and
    those scores equal the model's unprocessed output in `predictions`. The records are keyed by
    `PartSpec.key`. A later run that computes the same key reads the stored scores instead of
    predicting again.
    """
    records = {}
    for index, (part, raw) in enumerate(zip(spec.parts, predictions.raw_scores, strict=True)):
        if part.model.scores or not np.array_equal(parts[index].scores, raw.scores):
            continue
        record = replace(predictions.metadata[part.id], library_versions={}).to_json()
        redacted_fields = redact_record(
            {key: record[key] for key in ("ran", "findings")}, spec.version_inputs
        )
        records[part.key] = {"number": index, **record, **redacted_fields}
    return records
