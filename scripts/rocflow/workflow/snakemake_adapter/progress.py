"""Displays the progress of each model by polling the tasks' status files."""

import os
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from rocflow.console import print_warning, replace_control_characters
from rocflow.workflow.execution.tasks import Job, Task, TaskStatus, load_status
from rocflow.workflow.state import STATE

if TYPE_CHECKING:
    from rich.table import Table

_POLL_INTERVAL_SECONDS = 0.2
_LOG_INTERVAL_SECONDS = 30  # between the lines about running tasks, when stderr is no terminal
_BAR_WIDTH = 20


def _format_throughput(status: TaskStatus) -> str:
    """Return a progress text with the completed row count, rows per second and remaining time.

    Return "" if `status` reports no completed rows.
    """
    if not status.completed_row_count:
        return ""
    rows_per_second = status.completed_row_count / status.elapsed_seconds
    remaining_row_count = status.total_row_count - status.completed_row_count
    remaining_time = timedelta(seconds=round(remaining_row_count / rows_per_second))
    return (
        f"{status.completed_row_count:,} of {status.total_row_count:,} rows,"
        f" {rows_per_second:,.0f} rows/s, {remaining_time} left"
    )


class ProgressDisplay:
    """A background thread that shows progress bars on a terminal, and plain lines elsewhere."""

    def __init__(self, jobs: list[Job]) -> None:
        self._unfinished_tasks = {task.id: task for job in jobs for task in job.tasks}
        self._total_task_count = len(self._unfinished_tasks)
        # The next two are keyed by subject and step.
        self._task_counts = Counter(
            (task.subject, task.step) for task in self._unfinished_tasks.values()
        )
        self._final_statuses: dict[tuple[str, str], list[TaskStatus]] = {}
        self._live_display = None
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live

            console = Console(stderr=True)
            self._live_display = Live(console=console, transient=True, auto_refresh=False)
        self._last_log_time = time.monotonic()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._poll_until_stopped, daemon=True)
        self._thread.start()

    def stop_polling(self) -> None:
        """Update the display a last time, and end the background thread."""
        self._stop_event.set()
        self._thread.join()

    @property
    def _finished_task_count(self) -> int:
        return self._total_task_count - len(self._unfinished_tasks)

    def _poll_until_stopped(self) -> None:
        if self._live_display:
            self._live_display.start()
        while not self._stop_event.wait(_POLL_INTERVAL_SECONDS):
            self._update_display()
        self._update_display()
        if self._live_display:
            self._live_display.stop()

    def _update_display(self) -> None:
        """Read the status files of the started tasks, and report the tasks that have finished.

        If stderr is a terminal, also redraw a progress bar for each running task. Otherwise print a
        line for each running task, at most once every `_LOG_INTERVAL_SECONDS`.
        """
        started_ids = set()
        with suppress(FileNotFoundError):
            started_ids = set(os.listdir(STATE.status_directory))  # noqa: PTH208
        started_tasks = [task for task in self._unfinished_tasks.values() if task.id in started_ids]
        running_tasks = []
        for task in started_tasks:
            status = load_status(task.id)
            if status and status.is_final:
                del self._unfinished_tasks[task.id]
                self._report_finished_task(task, status)
            elif status and status.state == "running":
                running_tasks.append((task, status))
        if self._live_display:
            self._live_display.update(self._build_table(running_tasks), refresh=True)
        elif time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            for task, status in running_tasks:
                line = f"{task.label}: {task.step} is running. {_format_throughput(status)}"
                print_warning(line.rstrip())

    def _report_finished_task(self, task: Task, status: TaskStatus) -> None:
        """Record the final `status` of `task`; print a line if it is the last of its kind to end.

        Tasks are of one kind if they have the same `subject` and `step`. If any of those tasks
        failed, the line reports the failure. If all succeeded, the line gives their total time, and
        is printed only if stderr is not a terminal.
        """
        key = (task.subject, task.step)
        statuses = self._final_statuses.setdefault(key, [])
        statuses.append(status)
        if len(statuses) < self._task_counts[key]:
            return
        counter = f"[{self._finished_task_count}/{self._total_task_count}]"
        prefix = f"{counter} {task.subject}: {task.step}"
        states = {status.state for status in statuses}
        if "failed" in states:
            print_warning(f"{prefix} failed")
        elif states == {"done"} and not self._live_display:
            total_seconds = sum(status.elapsed_seconds for status in statuses)
            suffix = f" in {len(statuses):,} tasks" if len(statuses) > 1 else ""
            print_warning(f"{prefix} took {total_seconds:.1f} s{suffix}")

    def _build_table(self, running_tasks: list[tuple[Task, TaskStatus]]) -> Table:
        """Return a table with a progress bar for each running task, and one for all tasks."""
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        table = Table.grid(padding=(0, 2))
        for task, status in running_tasks:
            total_row_count = status.total_row_count or None  # None draws an indeterminate bar
            bar = ProgressBar(total_row_count, status.completed_row_count, width=_BAR_WIDTH)
            label = Text(replace_control_characters(task.label))
            table.add_row(label, task.step, bar, _format_throughput(status))
        bar = ProgressBar(self._total_task_count, self._finished_task_count, width=_BAR_WIDTH)
        table.add_row("all", "", bar, f"{self._finished_task_count} of {self._total_task_count}")
        return table
