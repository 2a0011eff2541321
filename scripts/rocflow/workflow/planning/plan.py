"""Defines the `Plan` that a checkpoint saves for its jobs, and looks up stored versions."""

import pickle
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

from rocflow.data.loaded_dataset import LoadedDataset
from rocflow.errors import InputError
from rocflow.store.log_records import ModelResult
from rocflow.store.repository import ResultsRepository
from rocflow.store.version import Version, make_damaged_version_error
from rocflow.workflow.execution.latency import wait_until
from rocflow.workflow.execution.task_cache import save_pickle
from rocflow.workflow.execution.tasks import (
    LOCAL_JOB_PREFIX,
    Schedule,
    Task,
    find_failure_message,
    load_status,
    save_schedule,
)
from rocflow.workflow.planning.datasets import load_cached_dataset
from rocflow.workflow.planning.fingerprints import Fingerprint, verify_unchanged
from rocflow.workflow.planning.specs import EvaluationSpec
from rocflow.workflow.run_options import RunOptions
from rocflow.workflow.state import STATE

_load_dataset_once = cache(load_cached_dataset)


class StoredScores(NamedTuple):
    """The location of one part's scores in a stored version."""

    version_directory: Path
    part_index: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that the jobs of one checkpoint need, so that a cluster node never plans again."""

    options: RunOptions
    specs: list[EvaluationSpec]
    schedule: Schedule
    dataset_paths: dict[str, Path]  # the cache entry of each dataset, by name
    fingerprints: dict[Path, Fingerprint]
    metric_paths: list[Path]
    notes: list[str]  # lines about the datasets, for the terminal
    # By spec label, the stored version whose validation cases a seeded split must keep.
    split_references: dict[str, Path]
    stored_scores: dict[str, StoredScores]  # by part key
    recomputed_part_keys: set[str]  # the parts that are scored again although they may be stored
    stale_paths: list[Path]  # the cache entries to delete before the jobs start
    config_fingerprint: str = ""

    @cached_property
    def specs_by_label(self) -> dict[str, EvaluationSpec]:
        """A mapping from each "dataset/model" label to its `EvaluationSpec` in `specs`."""
        return {spec.label: spec for spec in self.specs}

    @cached_property
    def evaluate_tasks(self) -> dict[str, Task]:
        """The scheduled `evaluate` tasks, by dataset/model label."""
        return {task.spec_label: task for task in self.schedule.tasks if task.step == "evaluate"}

    def load_dataset(self, name: str) -> LoadedDataset:
        """Return the dataset `name`, which is loaded from the cache once in each process."""
        return _load_dataset_once(self.dataset_paths[name])

    def get_digests(self, paths: Iterable[Path]) -> dict[Path, str]:
        """Return the SHA-256 that each of the input files `paths` had at planning time."""
        return {path: self.fingerprints[path].sha256 for path in paths}

    def verify_inputs(self, paths: Iterable[Path]) -> AbstractContextManager[None]:
        """Return a context manager that checks the input files in `paths` on entry and on exit.

        The context manager raises InputError if a file has changed since this plan was built.
        """
        return verify_unchanged({path: self.fingerprints[path] for path in paths})

    def get_model_result(self, spec: EvaluationSpec, repository: ResultsRepository) -> ModelResult:
        """Return a `ModelResult` with the version of `spec` from `repository`, or an error message.

        The message is `spec.error`, if set. Otherwise the message comes from the first failed or
        skipped task among the `evaluate` task of `spec` and that task's dependencies. If nothing
        failed but no version is stored, the message says that the model's jobs did not run.
        """
        error = spec.error
        task = self.evaluate_tasks.get(spec.label)
        if task and not error:
            error = find_failure_message([*task.dependency_ids, task.id])
        version = None if error else find_stored_version(spec, repository)
        if not error and not version:
            error = (
                "no version was stored, because the model's jobs did not run.\n"
                "Fix any other error of this run, and run again."
            )
        return ModelResult(
            spec.dataset,
            spec.name,
            version,
            error,
            series=spec.member.series,
            is_grid=spec.member.is_grid,
            meta=spec.metadata,
            params=spec.member.model.params,
        )

    def wait_for_versions(self) -> None:
        """Wait until this machine can read the results of `evaluate` jobs that ran on other nodes.

        The results are the status files and stored versions of each completed job. After
        `options.latency_wait_seconds`, which is 0 in a local run, return without raising an error.
        """
        if not self.options.latency_wait_seconds:
            return
        conditions = []
        for job in self.schedule.jobs:
            is_remote_evaluation = job.step == "evaluate" and not job.id.startswith(
                LOCAL_JOB_PREFIX
            )
            if is_remote_evaluation and job.completion_marker.exists():
                conditions += [partial(self._is_version_visible, task) for task in job.tasks]
        wait_until(conditions, self.options.latency_wait_seconds)

    def _is_version_visible(self, task: Task) -> bool:
        """Return whether this machine can read a final status of the `evaluate` task `task`.

        If the task succeeded, every file of the version that the task stored must also exist.
        """
        status = load_status(task.id)
        if status is None or not status.is_final:
            return False
        if status.state != "done":
            return True
        repository = ResultsRepository(self.options.config.results)
        try:
            return find_stored_version(self.specs_by_label[task.spec_label], repository) is not None
        except InputError:  # only some of its files are visible
            return False


def save_plan(schedule_path: Path, plan: Plan) -> None:
    """Pickle `plan` for the jobs, then write its schedule to `schedule_path` for Snakemake."""
    save_pickle(STATE.get_plan_path(schedule_path), plan)
    save_schedule(schedule_path, plan.schedule)


def load_plan(schedule_path: Path) -> Plan:
    """Load the plan that was saved with the schedule at `schedule_path`."""
    plan: Plan = pickle.loads(STATE.get_plan_path(schedule_path).read_bytes())
    return plan


def find_stored_version(spec: EvaluationSpec, repository: ResultsRepository) -> Version | None:
    """Return the version in `repository` with the id `spec.version_id`, or an equivalent version.

    An equivalent version has the same results but was stored by a different rocflow release, and
    its id is read from the file `spec.alias_path`. Return None if neither version is stored. Raise
    InputError if a file that the version's manifest lists is missing.
    """
    version = repository.get_version(spec.dataset, spec.name, spec.version_id)
    if version is None:
        with suppress(FileNotFoundError):
            if alias_id := spec.alias_path.read_text():
                version = repository.get_version(spec.dataset, spec.name, alias_id)
    if version is None:
        return None
    missing_names = version.manifest.outputs.keys() - {path.name for path in version.path.iterdir()}
    if missing_names:
        raise make_damaged_version_error(version.path, f"{min(missing_names)} is missing")
    return version
