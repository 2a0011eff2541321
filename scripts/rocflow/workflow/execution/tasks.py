"""The records of execution: tasks, their statuses, the jobs that batch them, and the schedule.

This module imports only the standard library, so that Snakemake and its logger can read a schedule
quickly, and a job whose outputs are cached exits at once.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from rocflow.console import format_names
from rocflow.workflow.execution.task_cache import are_cached, is_nonempty_file, save_json
from rocflow.workflow.state import STATE

# The steps whose rules run batches of tasks, in topological order.
TaskStep = Literal["duplicates", "fit", "convert", "predict", "evaluate"]
TASK_STEPS: tuple[TaskStep, ...] = get_args(TaskStep)

# The id of a job starts with this if the job is too short to be worth submitting to a cluster.
LOCAL_JOB_PREFIX = "local-"
DEFAULT_MEMORY_MB = 500


@dataclass(frozen=True, kw_only=True)
class Task:
    """One step's work for one dataset, model, part or shard, with its resource requirements."""

    id: str
    step: TaskStep
    label: str  # the dataset, or dataset/model with the fold, seed and shard, for display
    process_group: str  # tasks of one group may share a worker process
    dependency_ids: list[str] = field(default_factory=list)
    output_paths: list[str] = field(default_factory=list)  # empty if not written to the cache

    # References into `Plan.specs`. A fit task with a `shard_index` also predicts that shard.
    spec_label: str  # dataset/model
    part_index: int | None = None
    shard_index: int | None = None

    estimated_memory_mb: float = DEFAULT_MEMORY_MB
    estimated_minutes: float = 0
    is_large: bool = False  # gets its own job, except an `evaluate` task in a local run
    requires_submission: bool = False  # must not run on a cluster's login node
    configured_resources: dict[str, Any] = field(default_factory=dict)  # the model's `resources`
    conda_environment: str | None = None  # set under --sdm conda

    @property
    def subject(self) -> str:
        """The name under which progress messages report this task.

        The name is that of the dataset for a `duplicates` task, and "dataset/model" for any other
        task.
        """
        return self.label if self.step == "duplicates" else self.spec_label

    @property
    def is_cached(self) -> bool:
        """Whether `output_paths` is non-empty and each path is an existing, non-empty file."""
        return bool(self.output_paths) and are_cached(self.output_paths)


@dataclass(frozen=True)
class TaskStatus:
    """The state of one task. A task that stays "running" after its process ended was killed."""

    state: Literal["running", "done", "failed", "skipped"]
    message: str = ""  # why it failed or was skipped
    notes: list[str] = field(default_factory=list)  # lines for the terminal
    is_retryable: bool = False  # whether more memory or time could prevent the failure
    elapsed_seconds: float = 0
    completed_row_count: int = 0
    total_row_count: int = 0

    @property
    def is_final(self) -> bool:
        """Whether the task has ended and will not be attempted again."""
        return self.state != "running" and not self.is_retryable


def save_status(task_id: str, status: TaskStatus) -> None:
    """Write `status` atomically to the status file of the task `task_id`."""
    save_json(STATE.status_directory / task_id, asdict(status))


def load_status(task_id: str) -> TaskStatus | None:
    """Return the status of the task `task_id`, or None if its file is missing or damaged."""
    with suppress(FileNotFoundError, ValueError):
        return TaskStatus(**json.loads((STATE.status_directory / task_id).read_bytes()))
    return None


def delete_status(task_id: str) -> None:
    """Delete the status file of the task `task_id`, so that the task counts as not started."""
    (STATE.status_directory / task_id).unlink(missing_ok=True)


def find_failure_message(task_ids: Iterable[str]) -> str | None:
    """Return the status message of the first task in `task_ids` that failed or was skipped.

    Return None if there is no such task.
    """
    for task_id in task_ids:
        status = load_status(task_id)
        if status and status.state in ("failed", "skipped"):
            return status.message
    return None


@dataclass(frozen=True, kw_only=True)
class Job:
    """A batch of tasks of one step, which Snakemake runs as one job."""

    id: str
    step: TaskStep
    tasks: list[Task]
    dependency_ids: dict[str, list[str]]  # the jobs that must finish first, by step
    thread_count: int
    worker_count: int  # how many of its tasks may run at once
    resources: dict[str, Any]  # for the first attempt
    max_retry_count: int
    enforces_runtime: bool = False  # the model sets a `runtime`, and no cluster enforces it
    latency_wait_seconds: float = 0  # how long to wait for a file from another node

    @property
    def label(self) -> str:
        """A display string that lists the distinct `Task.subject` names of the job's tasks.

        A long list is abbreviated.
        """
        return format_names(list(dict.fromkeys(task.subject for task in self.tasks)))

    @property
    def conda_environment(self) -> str | None:
        """The conda environment file of the job's tasks, or None for the main environment."""
        return self.tasks[0].conda_environment

    @property
    def configured_resources(self) -> dict[str, Any]:
        """The `resources` that the job's models request, plus any default GPU request.

        The mapping does not include rocflow's own estimates of memory and runtime.
        """
        return self.tasks[0].configured_resources

    @property
    def completion_marker(self) -> Path:
        """The empty file that the job creates once all of its tasks have a final status."""
        return STATE.get_completion_marker(self.step, self.id)

    @property
    def is_ready(self) -> bool:
        """Whether every job in `dependency_ids` has created its completion marker."""
        return all(
            STATE.get_completion_marker(step, job_id).exists()
            for step, job_ids in self.dependency_ids.items()
            for job_id in job_ids
        )

    @property
    def log_path(self) -> Path:
        """The file that receives the job's standard output and standard error."""
        return STATE.log_directory / self.step / f"{self.id}.log"

    def list_unfinished_tasks(self) -> list[Task]:
        """Return the tasks that have not started, are running, or have a retryable failure."""
        unfinished_tasks = []
        for task in self.tasks:
            status = load_status(task.id)
            if status is None or not status.is_final:
                unfinished_tasks.append(task)
        return unfinished_tasks

    def format_crash_message(self, cause: str = "crashed or was killed") -> str:
        """Return the failure message for a task whose process ended without recording a result.

        `cause` follows the step's name, as in "fit crashed or was killed".
        """
        return (
            f"{self.step} {cause}.\nSee {self.log_path}. If the job ran out of memory or time,"
            " increase `mem_mb` or `runtime` under the model's `resources`."
        )


@dataclass(frozen=True)
class Schedule:
    """The jobs that one checkpoint adds to Snakemake's DAG."""

    # Also makes each file unique: Snakemake treats a checkpoint output with equal bytes as old.
    invocation_id: str
    jobs: list[Job]

    @cached_property
    def jobs_by_id(self) -> dict[str, Job]:
        """A mapping from each job's id to the job."""
        return {job.id: job for job in self.jobs}

    @property
    def tasks(self) -> list[Task]:
        """The tasks of all jobs."""
        return [task for job in self.jobs for task in job.tasks]


def save_schedule(path: Path, schedule: Schedule) -> None:
    """Write `schedule` to `path` as JSON, atomically."""
    jobs = [vars(job) | {"tasks": [vars(task) for task in job.tasks]} for job in schedule.jobs]
    save_json(path, {"invocation_id": schedule.invocation_id, "jobs": jobs})


def load_schedule(path: Path) -> Schedule:
    """Read the schedule that `save_schedule` wrote to `path`."""
    record = json.loads(path.read_bytes())
    jobs = []
    for job_fields in record["jobs"]:
        tasks = [Task(**task_fields) for task_fields in job_fields.pop("tasks")]
        jobs.append(Job(tasks=tasks, **job_fields))
    return Schedule(record["invocation_id"], jobs)


def load_current_schedule(path: Path) -> Schedule | None:
    """Return the schedule saved at `path`, if the current Snakemake invocation wrote the file.

    Return None if the file is missing, is empty, or is from an earlier invocation.
    """
    if not is_nonempty_file(path):
        return None
    schedule = load_schedule(path)
    if schedule.invocation_id != STATE.invocation_id.read_text():
        return None
    return schedule


def list_scheduled_jobs() -> list[Job]:
    """Return the jobs in all schedule files that the current Snakemake invocation has written.

    The `plan` and `choose` checkpoints each write a schedule, so the list can grow during a run.
    """
    jobs = []
    for path in STATE.all_schedules:
        if schedule := load_current_schedule(path):
            jobs += schedule.jobs
    return jobs
