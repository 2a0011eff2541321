"""The plugin for `snakemake --logger rocflow`, which shows progress by model instead of by job.

Warnings and all messages about other rules pass through. Snakemake's log file gets everything.
"""

import logging
import sys
from typing import TYPE_CHECKING

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent

from rocflow.workflow.execution.tasks import list_scheduled_jobs
from rocflow.workflow.state import STATE

if TYPE_CHECKING:
    from rocflow.workflow.snakemake_adapter.progress import ProgressDisplay


class LogHandler(LogHandlerBase):  # type: ignore[misc]
    """A log handler that replaces Snakemake's messages about rocflow's jobs with progress lines."""

    writes_to_stream = True
    writes_to_file = False
    has_filter = False
    has_formatter = False
    needs_rulegraph = False

    def __post_init__(self) -> None:
        self._is_quiet = False
        # Until a job starts, the `error_reported` marker may be that of an earlier run.
        self._has_started_job = False
        self._display: ProgressDisplay | None = None
        self._displayed_job_ids: set[str] = set()
        # Snakemake's errors, which are dropped if a step prints the cause of its own failure.
        self._deferred_records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        """Print, defer or drop the log `record`; start or stop the progress display at a job start.

        Quiet mode begins when the workflow starts, except in a dry run or with `--verbose`, and
        ends at the first job of a user's own rule. In quiet mode, warnings and shell commands are
        printed, errors are deferred until `close`, and all other records are dropped. Outside quiet
        mode, records are printed immediately.
        """
        event = getattr(record, "event", None)
        if event == LogEvent.WORKFLOW_STARTED and not self.common_settings.verbose:
            self._is_quiet = not self.common_settings.dryrun
            return
        if event in (LogEvent.JOB_INFO, LogEvent.JOB_ERROR):
            self._has_started_job = True
            log_paths = getattr(record, "log", None) or [""]
            is_rocflow_job = str(log_paths[0]).startswith(str(STATE.log_directory))
            if not is_rocflow_job:
                self._disable_quiet_mode()
        if not self._is_quiet or event == LogEvent.SHELLCMD or record.levelno == logging.WARNING:
            self._print_record(record)
        elif event == LogEvent.JOB_INFO:
            if vars(record)["wildcards"].get("job"):
                self._start_display()
            else:  # the other rules print to the terminal themselves
                self._stop_display()
        elif record.levelno >= logging.ERROR:
            self._deferred_records.append(record)

    def close(self) -> None:
        """Stop the progress display, and print the Snakemake errors that `emit` deferred.

        Those errors are dropped if a rocflow step has already printed the cause of the failure.
        """
        self._stop_display()
        if not (self._has_started_job and STATE.error_reported.exists()):
            self._disable_quiet_mode()
        super().close()

    def _print_record(self, record: logging.LogRecord) -> None:
        stream = sys.stdout if self.common_settings.stdout else sys.stderr
        if message := self.format(record):
            print(message, file=stream, flush=True)

    def _disable_quiet_mode(self) -> None:
        """Print the log records that `emit` deferred, and stop deferring later records."""
        self._is_quiet = False
        while self._deferred_records:
            self._print_record(self._deferred_records.pop(0))

    def _start_display(self) -> None:
        """Start a progress display for the scheduled jobs that no earlier display has shown.

        Do nothing if a display is already running.
        """
        if self._display:
            return
        from rocflow.workflow.snakemake_adapter.progress import ProgressDisplay

        jobs = [job for job in list_scheduled_jobs() if job.id not in self._displayed_job_ids]
        self._displayed_job_ids.update(job.id for job in jobs)
        self._display = ProgressDisplay(jobs)

    def _stop_display(self) -> None:
        if self._display:
            self._display.stop_polling()
            self._display = None
