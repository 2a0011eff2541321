"""Runs the tasks of one job in forked worker processes, and records the status of each.

The workers share the job's imports, and a model that crashes its worker affects no other task.
"""

import faulthandler
import gc
import math
import multiprocessing
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Protocol

from rocflow.errors import InputError, format_error
from rocflow.workflow.execution.latency import wait_for_dependencies
from rocflow.workflow.execution.tasks import (
    Job,
    Task,
    TaskStatus,
    delete_status,
    find_failure_message,
    load_schedule,
    load_status,
    save_status,
)

_KILL_TIMEOUT_SECONDS = 10  # a process in uninterruptible I/O does not exit at once
_POLL_INTERVAL_SECONDS = 1
_SIGNAL_EXIT_OFFSET = 128  # a shell reports death by signal N as the exit status 128 + N


class TaskExecutor(Protocol):
    """The step-specific part of running a task. Its methods are called in the workers."""

    def configure_worker(self, thread_count: int) -> None:
        """Prepare a newly forked worker process to use `thread_count` threads."""

    def execute_task(self, task: Task, thread_count: int) -> TaskStatus:
        """Run `task` and return its final status. An unexpected exception propagates."""

    def report_exception(self, task: Task, error: BaseException) -> TaskStatus:
        """Log the unexpected `error` that `task` raised, and return a "failed" status."""


# Creates the executor for the pending tasks of a job, from the path of the job's schedule.
ExecutorFactory = Callable[[Path, Job, Sequence[Task]], TaskExecutor]


def run_job(
    schedule_path: Path,
    job_id: str,
    create_executor: ExecutorFactory,
    *,
    thread_count: int,
    attempt: int,
    runtime_minutes: float,
) -> int:
    """Run the unfinished tasks of the job `job_id`, and return the process's exit status.

    `create_executor` builds the `TaskExecutor` that runs each task, and the worker processes share
    `thread_count` threads. `attempt` is Snakemake's attempt number, starting at 1.
    `runtime_minutes` is the timeout, which applies only if the job has `enforces_runtime`.

    Return 1 if a task's failure is retryable and the job has a retry left, so that Snakemake
    retries the job. Otherwise create the job's `completion_marker` and return 0 even if tasks
    failed, so that other models continue. The `gates` rule fails the run later. Raise InputError if
    the schedule file at `schedule_path` has no job `job_id`.
    """
    schedule = load_schedule(schedule_path)
    job = schedule.jobs_by_id.get(job_id)
    if job is None:
        raise InputError(
            f"{schedule_path} has no job {job_id}, because a later run has replaced that plan.\n"
            "Use `rocflow run -p` to print the commands of the current plan."
        )
    wait_for_dependencies(schedule, job)
    pending_tasks = _select_pending_tasks(job)
    if pending_tasks:
        os.environ.pop("OMP_NUM_THREADS", None)  # Snakemake's value may exceed the usable cores
        faulthandler.enable()  # so that a crash in a framework leaves a Python stack in the log
        executor = create_executor(schedule_path, job, pending_tasks)
        gc.freeze()
        timeout_minutes = runtime_minutes if job.enforces_runtime else 0
        _run_workers(job, pending_tasks, executor, thread_count, timeout_minutes)

    unfinished_tasks = job.list_unfinished_tasks()
    if unfinished_tasks and attempt <= job.max_retry_count:
        return 1
    for task in unfinished_tasks:
        status = load_status(task.id) or TaskStatus("failed", job.format_crash_message())
        save_status(task.id, replace(status, is_retryable=False))
    job.completion_marker.parent.mkdir(parents=True, exist_ok=True)
    job.completion_marker.touch()
    return 0


def _select_pending_tasks(job: Job) -> list[Task]:
    """Return the unfinished tasks of `job` that must run, and delete their old status files.

    Two kinds of unfinished task are not returned. A task with a failed or skipped dependency gets
    the status "skipped". Any other task whose outputs are already cached gets the status "done".
    """
    pending_tasks = []
    for task in job.list_unfinished_tasks():
        if failure_message := find_failure_message(task.dependency_ids):
            save_status(task.id, TaskStatus("skipped", failure_message))
        elif task.is_cached:
            save_status(task.id, TaskStatus("done"))
        else:
            delete_status(task.id)  # an earlier attempt may have left one
            pending_tasks.append(task)
    return pending_tasks


def _run_workers(
    job: Job, tasks: list[Task], executor: TaskExecutor, thread_count: int, timeout_minutes: float
) -> None:
    """Run `tasks` with `executor` in forked worker processes that share `thread_count` threads.

    If a worker exits early, the tasks that it did not start run in a new worker. After
    `timeout_minutes`, the workers are killed and the unfinished tasks of `job` are marked as
    failed. A `timeout_minutes` of 0 means no timeout.
    """
    from rocflow.parallel import get_cpu_count

    deadline = time.monotonic() + timeout_minutes * 60 if timeout_minutes else math.inf
    thread_count = min(max(thread_count, 1), get_cpu_count())
    worker_count = min(job.worker_count, thread_count, len(tasks))
    queued_batches = deque(_partition_tasks(tasks, worker_count))
    running_batches: dict[BaseProcess, list[Task]] = {}
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(_SIGNAL_EXIT_OFFSET + number))
    try:
        while (queued_batches or running_batches) and time.monotonic() < deadline:
            while queued_batches and len(running_batches) < worker_count:
                batch = queued_batches.popleft()
                worker = _start_worker(executor, batch, thread_count // worker_count)
                running_batches[worker] = batch
            # A process that a model started may keep a sentinel open, so poll as well.
            wait([worker.sentinel for worker in running_batches], timeout=_POLL_INTERVAL_SECONDS)
            exited_workers = [worker for worker in running_batches if not worker.is_alive()]
            for worker in exited_workers:
                remaining_tasks = _handle_worker_exit(job, running_batches.pop(worker))
                if remaining_tasks:
                    queued_batches.append(remaining_tasks)
    finally:
        for worker in running_batches:
            worker.kill()
    if queued_batches or running_batches:
        for worker in running_batches:
            worker.join(_KILL_TIMEOUT_SECONDS)
        _record_timeout(job, timeout_minutes)


def _partition_tasks(tasks: list[Task], worker_count: int) -> list[list[Task]]:
    """Split `tasks` into batches, each of which runs in one worker process.

    The tasks of each `process_group` are distributed round-robin over at most `worker_count`
    batches, and different groups never share a batch.
    """
    tasks_by_group: dict[str, list[Task]] = {}
    for task in tasks:
        tasks_by_group.setdefault(task.process_group, []).append(task)
    return [
        group[start::worker_count]
        for group in tasks_by_group.values()
        for start in range(min(worker_count, len(group)))
    ]


def _start_worker(executor: TaskExecutor, batch: list[Task], thread_count: int) -> BaseProcess:
    """Fork a worker process that runs the tasks in `batch` sequentially, and return the process.

    The worker runs each task with `executor`, using `thread_count` threads.
    """

    def run_worker() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        _run_batch(executor, batch, thread_count)
        # A normal exit would wait for the idle pools and threads that a model has left.
        for child in multiprocessing.active_children():
            child.terminate()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

    worker = multiprocessing.get_context("fork").Process(target=run_worker)
    worker.start()
    return worker


def _run_batch(executor: TaskExecutor, batch: list[Task], thread_count: int) -> None:
    """Run the tasks in `batch` in this worker process, and save the status of each task.

    A task whose outputs are already cached is marked "done" without running. An unexpected
    exception fails the first task of `batch`. If a later task raises such an exception, delete that
    task's status and return, so that the task is requeued in a new process. The reason is that a
    model's code may work only once in each process.
    """
    executor.configure_worker(thread_count)
    for index, task in enumerate(batch):
        if task.is_cached:  # another task with the same cache key has finished meanwhile
            save_status(task.id, TaskStatus("done"))
            continue
        try:
            save_status(task.id, TaskStatus("running"))
            status = executor.execute_task(task, thread_count)
        except (Exception, SystemExit) as error:
            if index > 0:
                delete_status(task.id)
                return
            status = executor.report_exception(task, error)
        with suppress(OSError):  # the disk may be full
            save_status(task.id, status)
            if status.state == "failed":
                message = format_error(f"{task.spec_label}: {status.message}")
                print(message, file=sys.stderr, flush=True)


def _handle_worker_exit(job: Job, batch: list[Task]) -> list[Task]:
    """Return the tasks in `batch` that must be requeued after the worker of `batch` has exited.

    If the worker died during a task, that task is marked as failed but retryable, and only the
    later tasks are returned. A worker that died before starting any task counts as having died
    during the first task. `job` supplies the failure message.
    """
    for index, task in enumerate(batch):
        status = load_status(task.id)
        if status is None and index > 0:
            return batch[index:]
        if status is None or status.state == "running":
            save_status(
                task.id, TaskStatus("failed", job.format_crash_message(), is_retryable=True)
            )
            return batch[index + 1 :]
    return []


def _record_timeout(job: Job, timeout_minutes: float) -> None:
    """Mark each unfinished task of `job` as failed but retryable, because the job timed out.

    `timeout_minutes` is the limit that the failure message reports.
    """
    message = (
        f"{job.step} was stopped after its runtime of {timeout_minutes:g} min.\n"
        f"See {job.log_path}. To allow more time, increase `runtime` under the model's `resources`."
    )
    for task in job.list_unfinished_tasks():
        save_status(task.id, TaskStatus("failed", message, is_retryable=True))
