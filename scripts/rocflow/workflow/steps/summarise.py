"""The `summarise` rule, which updates `latest`, evaluates the gates, and writes the summaries."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from rocflow.analysis.comparisons import prune_influence_values
from rocflow.analysis.finalization import finalize_run
from rocflow.analysis.run_summary import RunSummary
from rocflow.bundle import CACHE_DIRECTORY
from rocflow.console import print_warning
from rocflow.io.atomic import acquire_file_lock
from rocflow.io.rows import RowSource
from rocflow.report.page import write_report
from rocflow.store import mlflow_sync
from rocflow.store.log_records import ModelResult
from rocflow.store.repository import ResultsRepository
from rocflow.terminal import format_gate_warnings, format_run_summary
from rocflow.workflow.execution.task_cache import is_nonempty_file
from rocflow.workflow.execution.tasks import load_status
from rocflow.workflow.planning.datasets import load_cached_dataset
from rocflow.workflow.planning.fingerprints import Fingerprint, verify_unchanged
from rocflow.workflow.planning.freshness import record_fresh_results
from rocflow.workflow.planning.plan import Plan, load_plan
from rocflow.workflow.state import STATE
from rocflow.workflow.steps.common.conclusion import Conclusion, print_conclusion, save_conclusion
from rocflow.workflow.steps.gates import run_gates
from rocflow.workflow.user_metrics import load_metrics


def run_summarise(*schedule_paths: Path) -> None:
    """Update each model's `latest` link, evaluate gates, and write the summary tables and report.

    `schedule_paths` are the output of the `plan` checkpoint and, with `choose_on`, the output of
    the `choose` checkpoint. Also upload the versions to MLflow if `tracking.mlflow` is set.
    Finally, print the run summary and save it to `STATE.conclusion` for the rules `gates` and
    `all`.
    """
    plans = [load_plan(path) for path in schedule_paths]
    for plan in plans:
        plan.wait_for_versions()
    # This step deletes cache entries that the same step of another module may be reading.
    with acquire_file_lock(CACHE_DIRECTORY / "summarise.lock"):
        _summarise_plans(plans)


def summarise_after_lost_jobs() -> None:
    """Run the `choose`, `summarise` and `gates` steps, which Snakemake skips after a failed job."""
    from rocflow.workflow.steps.choose import run_choose

    schedule_paths = [STATE.schedule]
    if load_plan(STATE.schedule).options.config.evaluation.choose_on:
        if not is_nonempty_file(STATE.chosen_schedule):
            run_choose(STATE.schedule, STATE.chosen_schedule)
        schedule_paths.append(STATE.chosen_schedule)
    run_summarise(*schedule_paths)
    run_gates(STATE.conclusion)


def _summarise_plans(plans: Sequence[Plan]) -> None:
    first_plan = plans[0]
    options = first_plan.options
    config = options.config
    repository = ResultsRepository(config.results)
    model_results = []
    fingerprints: dict[Path, Fingerprint] = {}
    input_paths: set[Path] = set()
    for plan in plans:
        fingerprints |= plan.fingerprints
        for spec in plan.specs:
            model_results.append(plan.get_model_result(spec, repository))
            input_paths.update(spec.input_paths)
    dataset_names = list(config.datasets)
    model_results.sort(key=lambda result: dataset_names.index(result.dataset))

    metric_digests = first_plan.get_digests(first_plan.metric_paths)
    with (
        first_plan.verify_inputs(metric_digests),
        load_metrics(config.evaluation, metric_digests) as settings,
    ):
        summary = finalize_run(
            repository,
            model_results,
            settings,
            config.gates,
            CACHE_DIRECTORY,
            time.time() - options.start_time,
            input_paths,
        )
    current_versions = [result.version for result in summary.model_results if result.version]
    prune_influence_values(CACHE_DIRECTORY, current_versions)

    gallery_inputs = _collect_gallery_inputs(plans) if config.report.examples else {}
    gallery_paths = [path for x in set(gallery_inputs.values()) for path in x.files]
    with verify_unchanged({path: fingerprints[path] for path in gallery_paths}):
        write_report(repository, summary, gallery_inputs, config.report.examples, CACHE_DIRECTORY)
    sync_warnings = []
    if config.tracking.mlflow:
        sync_warnings = mlflow_sync.sync_versions(repository, config.tracking.mlflow)
    for line in [*_collect_task_notes(plans), *sync_warnings]:
        print_warning(line)

    conclusion = Conclusion(
        invocation_id=STATE.invocation_id.read_text(),
        results=str(config.results),
        model_count=len(model_results),
        summary_text=format_run_summary(summary),
        warnings=format_gate_warnings(summary),
        failures=list(_iter_failures(model_results, summary)),
        uses_mlflow=bool(config.tracking.mlflow),
    )
    save_conclusion(STATE.conclusion, conclusion)
    log_path = STATE.log_directory / "summarise.log"
    print_conclusion(conclusion, log_path, time.time() - options.start_time)
    if not sync_warnings and all(result.version for result in model_results):
        record_fresh_results(config.results, first_plan.config_fingerprint, fingerprints, summary)


def _collect_gallery_inputs(plans: Sequence[Plan]) -> dict[tuple[str, str], RowSource]:
    """Return the model inputs for the report's example rows, keyed by (dataset, model name).

    The inputs are the dataset's `x`, or the model's own `x` if the dataset has none. A model is
    omitted if neither array exists.
    """
    dataset_inputs = {
        name: load_cached_dataset(path).x for name, path in plans[0].dataset_paths.items()
    }
    gallery_inputs = {}
    for plan in plans:
        for spec in plan.specs:
            x = dataset_inputs[spec.dataset]
            if not x and spec.duplicate_search:
                x = spec.duplicate_search.model_x
            if x:
                gallery_inputs[spec.dataset, spec.name] = x
    return gallery_inputs


def _collect_task_notes(plans: Sequence[Plan]) -> list[str]:
    """Return the distinct `TaskStatus.notes` of the tasks in `plans`, as lines to print.

    Each line has the form "note: dataset/model: text".
    """
    lines = []
    for plan in plans:
        for task in plan.schedule.tasks:
            if status := load_status(task.id):
                lines += [f"note: {task.spec_label}: {note}" for note in status.notes]
    return list(dict.fromkeys(lines))


def _iter_failures(
    model_results: Sequence[ModelResult], summary: RunSummary
) -> Iterator[tuple[str, str]]:
    """Yield ("dataset/model", message) for each failed model in `summary`, and each stopping gate.

    A failed model is yielded only if it is also in `model_results`, the models that this run
    planned. A stopping gate is a gate whose verdict stops the run, and is omitted if the gate's
    model failed.
    """
    planned_models = {(result.dataset, result.model) for result in model_results}
    errors = {
        (result.dataset, result.model): result.error
        for result in summary.model_results
        if result.error
    }
    for (dataset, model), error in errors.items():
        if (dataset, model) in planned_models:
            yield f"{dataset}/{model}", error
    for verdict in summary.verdicts:
        if verdict.stops and (verdict.dataset, verdict.model) not in errors:
            yield f"{verdict.dataset}/{verdict.model}", verdict.description
