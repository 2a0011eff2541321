"""Applies `--latency-wait` to files that are no rule's output, which Snakemake does not await."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from rocflow.workflow.execution.task_cache import are_cached, is_nonempty_file
from rocflow.workflow.execution.tasks import Job, Schedule, Task, load_status

_POLL_INTERVAL_SECONDS = 0.2


def wait_until(conditions: Iterable[Callable[[], bool]], timeout_seconds: float) -> None:
    """Poll each of `conditions` in turn until it is True, for at most `timeout_seconds` in total.

    On a timeout, return without raising an error. Callers wait for files, and the code that later
    reads a missing file reports the error.
    """
    deadline = time.monotonic() + timeout_seconds
    for condition in conditions:
        while not condition():
            if time.monotonic() >= deadline:
                return
            time.sleep(_POLL_INTERVAL_SECONDS)


def wait_for_files(paths: Iterable[Path], timeout_seconds: float) -> None:
    """Wait until every file in `paths` exists and is not empty.

    After `timeout_seconds` in total, return without raising an error.
    """
    wait_until((partial(is_nonempty_file, path) for path in paths), timeout_seconds)


def wait_for_dependencies(schedule: Schedule, job: Job) -> None:
    """Wait until this machine can read the results of the tasks that `job` depends on.

    On a shared file system, the status files and output files that another node wrote may appear
    late. The dependencies are looked up in `schedule`. After `job.latency_wait_seconds`, return
    without raising an error.
    """
    dependency_ids: set[str] = set()
    for task in job.list_unfinished_tasks():
        dependency_ids.update(task.dependency_ids)
    dependencies = [task for task in schedule.tasks if task.id in dependency_ids]
    wait_until((partial(_is_task_visible, task) for task in dependencies), job.latency_wait_seconds)


def _is_task_visible(task: Task) -> bool:
    """Return whether this machine can read a final status of `task` from the file system.

    If the task succeeded, all of `task.output_paths` must also exist and be non-empty.
    """
    status = load_status(task.id)
    if status is None or not status.is_final:
        return False
    return status.state != "done" or are_cached(task.output_paths)
