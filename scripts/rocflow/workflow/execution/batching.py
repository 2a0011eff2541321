"""Groups tasks into Snakemake jobs, and computes each job's threads and resources."""

import math
from collections.abc import Mapping, Sequence
from itertools import batched

from rocflow.hashing import hash_json
from rocflow.workflow.execution.tasks import LOCAL_JOB_PREFIX, TASK_STEPS, Job, Task
from rocflow.workflow.run_options import MachineInfo, RunOptions

_CLUSTER_THREAD_COUNT = 4
# The maximum number of tasks in a job on a cluster. A job with this many is always submitted.
_MAX_CLUSTER_TASK_COUNT = 200
_RUNTIME_MARGIN_MINUTES = 30
_JOB_ID_LENGTH = 16
# These resources are per task, so the job of a model that sets one runs its tasks sequentially.
_EXCLUSIVE_RESOURCES = frozenset({"mem_mb", "gpu", "gres"})


def group_tasks_into_jobs(tasks: Sequence[Task], options: RunOptions) -> list[Job]:
    """Group `tasks` into Snakemake jobs, and return the jobs in topological order.

    Tasks of one step share a job if they have the same configured resources, conda environment and
    `requires_submission`, and depend on the same jobs. A task with `is_large` gets its own job,
    except that the large `evaluate` tasks of a local run may share a job. If `options.machine` uses
    a cluster, a job has at most `_MAX_CLUSTER_TASK_COUNT` tasks.
    """
    jobs = []
    jobs_by_task_id: dict[str, Job] = {}
    for step in TASK_STEPS:
        groups: dict[str, list[Task]] = {}
        for task in tasks:
            if task.step == step:
                key = _compute_group_key(task, jobs_by_task_id, options.machine)
                groups.setdefault(key, []).append(task)
        for group in groups.values():
            batch_size = _MAX_CLUSTER_TASK_COUNT if options.machine.uses_cluster else len(group)
            for batch in batched(group, batch_size, strict=False):
                job = _build_job(batch, jobs_by_task_id, options)
                jobs.append(job)
                jobs_by_task_id |= {task.id: job for task in batch}
    return jobs


def _compute_group_key(task: Task, jobs_by_task_id: Mapping[str, Job], machine: MachineInfo) -> str:
    """Return a key that is equal for the tasks of one step that may share a job with `task`.

    `jobs_by_task_id` must contain the job of every task that `task` depends on. If `task` needs its
    own job, the key is `task.id`.
    """
    # On one machine, large evaluations run sequentially anyway, so they can share their imports.
    is_local_evaluation = task.step == "evaluate" and not machine.uses_cluster
    if task.is_large and not is_local_evaluation:
        return task.id
    upstream_job_ids = sorted({jobs_by_task_id[task_id].id for task_id in task.dependency_ids})
    return hash_json(
        [
            upstream_job_ids,
            task.configured_resources,
            task.conda_environment,
            task.requires_submission,
            task.is_large,
        ]
    )


def _build_job(
    tasks: Sequence[Task], jobs_by_task_id: Mapping[str, Job], options: RunOptions
) -> Job:
    """Return the `Job` that runs `tasks`, with its thread count, worker count and resources.

    The memory and runtime are estimated from `tasks`, unless the model's `resources` set those
    values. `jobs_by_task_id` must contain the job of every dependency of `tasks`. In a cluster run,
    the id of a job that is small enough to run on the login node starts with `LOCAL_JOB_PREFIX`.
    """
    first_task = tasks[0]
    machine = options.machine
    thread_count = _choose_thread_count(tasks, machine)
    worker_count = min(max(thread_count, 1), len(tasks))
    if first_task.is_large or not _EXCLUSIVE_RESOURCES.isdisjoint(first_task.configured_resources):
        worker_count = 1

    max_memory_mb = max(task.estimated_memory_mb for task in tasks)
    total_minutes = sum(task.estimated_minutes for task in tasks)
    resources = {
        "mem_mb": math.ceil(worker_count * max_memory_mb),
        "runtime": _RUNTIME_MARGIN_MINUTES + math.ceil(total_minutes / worker_count),
    }
    resources |= first_task.configured_resources
    resources.pop("threads", None)

    job_id = hash_json([task.id for task in tasks])[:_JOB_ID_LENGTH]
    is_submitted = first_task.requires_submission or len(tasks) == _MAX_CLUSTER_TASK_COUNT
    if machine.uses_cluster and not is_submitted:
        job_id = LOCAL_JOB_PREFIX + job_id
    return Job(
        id=job_id,
        step=first_task.step,
        tasks=list(tasks),
        dependency_ids=_collect_upstream_job_ids(tasks, jobs_by_task_id),
        thread_count=thread_count,
        worker_count=worker_count,
        resources=resources,
        max_retry_count=options.max_retry_count,
        enforces_runtime="runtime" in first_task.configured_resources and not machine.uses_cluster,
        latency_wait_seconds=options.latency_wait_seconds,
    )


def _choose_thread_count(tasks: Sequence[Task], machine: MachineInfo) -> int:
    """Return the number of threads that the job that runs `tasks` reserves from Snakemake.

    In a local run, a `duplicates` job without `is_large` reserves 0 threads. Any other job reserves
    the `threads` under its model's `resources`, if that key is set. The default is the value of
    `--cores`, or `_CLUSTER_THREAD_COUNT` on a cluster, with these limits:

    - Without `requires_submission`, at most `machine.usable_core_count` and at most `len(tasks)`.
    - In a local run without `is_large`, at most `machine.usable_core_count`.
    """
    first_task = tasks[0]
    is_small_local_job = not machine.uses_cluster and not first_task.is_large
    if first_task.step == "duplicates" and is_small_local_job:
        return 0  # it is so short that it may run beside a job that has reserved every core
    thread_count = machine.requested_core_count or _CLUSTER_THREAD_COUNT
    if not first_task.requires_submission:  # each such task is single-threaded
        thread_count = min(thread_count, machine.usable_core_count, len(tasks))
    elif is_small_local_job:
        thread_count = min(thread_count, machine.usable_core_count)
    thread_count = first_task.configured_resources.get("threads", thread_count)
    return max(thread_count, 1)


def _collect_upstream_job_ids(
    tasks: Sequence[Task], jobs_by_task_id: Mapping[str, Job]
) -> dict[str, list[str]]:
    """Return the ids of the jobs that run the dependencies of `tasks`, grouped by step."""
    upstream_jobs = {}
    for task in tasks:
        for task_id in task.dependency_ids:
            job = jobs_by_task_id[task_id]
            upstream_jobs[job.id] = job
    job_ids_by_step: dict[str, list[str]] = {}
    for job in upstream_jobs.values():
        job_ids_by_step.setdefault(job.step, []).append(job.id)
    return job_ids_by_step
