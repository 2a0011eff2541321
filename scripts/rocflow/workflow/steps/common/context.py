"""Defines `TaskContext`, the argument of the function that runs each task."""

import time
from collections.abc import Callable

from rocflow.workflow.execution.tasks import Task, TaskStatus, TaskStep, save_status
from rocflow.workflow.planning.plan import Plan
from rocflow.workflow.planning.specs import PartSpec, Shard

_PROGRESS_INTERVAL_SECONDS = 0.5


class TaskContext:
    """A running task, with its plan, `EvaluationSpec`, thread count and timer."""

    def __init__(self, plan: Plan, task: Task, thread_count: int) -> None:
        self.plan = plan
        self.task = task
        self.thread_count = thread_count
        self.spec = plan.specs_by_label[task.spec_label]
        self.notes: list[str] = []  # lines for the terminal
        self.start_step(task.step)

    def start_step(self, step: TaskStep) -> None:
        """Set `current_step` to `step`, and reset `elapsed_seconds` to 0.

        Error messages name `current_step`. A `fit` task that also predicts calls this method
        between the fit and the prediction.
        """
        self.current_step = step
        self._step_start_time = time.perf_counter()

    @property
    def elapsed_seconds(self) -> float:
        """The time since the current step started."""
        return time.perf_counter() - self._step_start_time

    @property
    def part(self) -> PartSpec:
        """The `PartSpec` (one fold and seed) that this fit, convert or predict task works on."""
        assert self.task.part_index is not None
        return self.spec.parts[self.task.part_index]

    @property
    def shard(self) -> Shard:
        """The `Shard` (range of validation rows) that this task scores.

        `task.shard_index` must be set.
        """
        assert self.task.shard_index is not None
        return self.part.shards[self.task.shard_index]

    def make_progress_callback(self, total_row_count: int) -> Callable[[int], None]:
        """Return a callback that saves this task's progress in the task's status file.

        The callback takes the number of rows that have been scored so far, out of
        `total_row_count`. The file is written at most once every `_PROGRESS_INTERVAL_SECONDS`.
        """
        start_time = time.perf_counter()
        last_report_time = start_time

        def report_progress(completed_row_count: int) -> None:
            nonlocal last_report_time
            current_time = time.perf_counter()
            if current_time - last_report_time <= _PROGRESS_INTERVAL_SECONDS:
                return
            last_report_time = current_time
            status = TaskStatus(
                "running",
                elapsed_seconds=current_time - start_time,
                completed_row_count=completed_row_count,
                total_row_count=total_row_count,
            )
            save_status(self.task.id, status)

        return report_progress
