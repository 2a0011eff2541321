"""The Snakefile's `onstart`, `onsuccess` and `onerror` handlers.

Snakemake does not call them in a module, so a successful run must not depend on them.
"""

import gc
import signal
import threading
from collections.abc import Sequence
from types import FrameType

from rocflow.console import print_failures
from rocflow.workflow.execution.tasks import Job, list_scheduled_jobs, load_status
from rocflow.workflow.pass_marker import PASS_MARKER_NAME, remove_pass_marker
from rocflow.workflow.snakemake_adapter import slurm
from rocflow.workflow.snakemake_adapter.invocation import (
    Invocation,
    exit_after_interrupt,
    exit_on_error,
)
from rocflow.workflow.snakemake_adapter.log_filters import summarize_system_errors
from rocflow.workflow.state import STATE


class Hooks:
    """The handlers for the start, success and failure of a standalone workflow."""

    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self._is_interrupted = False

    def on_start(self) -> None:
        """Prepare the Snakemake process when the workflow starts.

        Install the log filter that replaces the tracebacks of file system errors with short
        messages, and make SIGINT and SIGTERM raise KeyboardInterrupt. Also call `gc.freeze`, so
        that the garbage collector skips the existing objects.
        """
        summarize_system_errors()
        gc.freeze()  # otherwise each collection, and the exit, traverses all of Snakemake's objects
        signal.signal(signal.SIGINT, self._handle_signal)
        signal.signal(signal.SIGTERM, self._handle_signal)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        self._is_interrupted = True
        raise KeyboardInterrupt

    def on_success(self) -> None:
        """Cancel Snakemake's leftover timers, and report any failed tasks.

        Tasks that the `gates` rule has already reported are not reported again.

        A run with `--until` or a file target can end before the `gates` rule. If a task of such a
        run failed, print the failure and exit with status 1.
        """
        _cancel_timers()
        pass_marker = self._invocation.results_directory / PASS_MARKER_NAME
        if self._invocation.is_executing and not pass_marker.exists():
            _exit_on_failed_tasks()

    def on_error(self) -> None:
        """Remove `results/passed` after a failed Snakemake run, and finish the run where possible.

        After an interrupt, exit with status 130. Otherwise look for jobs that ended without
        creating their `completion_marker`, for example because of a cluster's time limit. The
        unfinished tasks of those jobs are marked as failed, and the remaining models are
        summarised. If a rocflow step has printed the cause of the failure, exit with status 1.
        """
        _cancel_timers()
        if self._invocation.is_executing:
            with exit_on_error():
                remove_pass_marker(self._invocation.results_directory)
        if self._is_interrupted:
            exit_after_interrupt()
        lost_jobs = [job for job in list_scheduled_jobs() if not job.completion_marker.exists()]
        if lost_jobs and not STATE.error_reported.exists():
            with exit_on_error():
                self._handle_lost_jobs(lost_jobs)
        if STATE.error_reported.exists():
            raise SystemExit(1)

    def _handle_lost_jobs(self, lost_jobs: Sequence[Job]) -> None:
        """Finish a run in which the jobs in `lost_jobs` did not create their `completion_marker`.

        For each such job whose upstream jobs completed, mark the unfinished tasks as failed. Then
        run the remaining `choose`, `summarise` and `gates` steps, or only print the failures if
        `--until` stops the run before those steps. Exit with status 1 if anything failed.
        """
        from rocflow.workflow.steps.summarise import summarise_after_lost_jobs

        for job in lost_jobs:
            if job.is_ready:
                slurm.fail_lost_job(job)
        if self._invocation.stops_before_summary:
            _exit_on_failed_tasks()
        else:
            summarise_after_lost_jobs()


def _exit_on_failed_tasks() -> None:
    """Print the label and message of each failed task of the current run, and exit with status 1.

    Do nothing if no task failed.
    """
    failures = []
    for job in list_scheduled_jobs():
        for task in job.tasks:
            status = load_status(task.id)
            if status and status.state == "failed":
                failures.append((task.label, status.message))
    if failures:
        print_failures(failures)
        STATE.error_reported.touch()
        raise SystemExit(1)


def _cancel_timers() -> None:
    """Cancel every running `threading.Timer` in this process.

    Snakemake's scheduler leaves a timer running, which would delay the exit by a second.
    """
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.cancel()
