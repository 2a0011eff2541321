"""Calls the step function of each task, and converts its result or exception into a status."""

import gc
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import assert_never

from rocflow.errors import InputError, describe_error
from rocflow.models.environment import build_thread_variables
from rocflow.store.redaction import redact_value
from rocflow.workflow.execution.latency import wait_for_files
from rocflow.workflow.execution.tasks import Job, Task, TaskStatus, TaskStep
from rocflow.workflow.planning.plan import load_plan
from rocflow.workflow.state import STATE
from rocflow.workflow.steps.common.context import TaskContext

_MAX_CAUSE_LENGTH = 600
_PREDICT_GC_THRESHOLD = 700  # collect often, because a model's garbage may hold entire batches


def _import_step_function(step: TaskStep) -> Callable[[TaskContext], None]:
    """Import and return the function that runs one task of `step`."""
    match step:
        case "duplicates":
            from rocflow.workflow.steps.duplicates import run_duplicates

            return run_duplicates
        case "fit":
            from rocflow.workflow.steps.fit import run_fit

            return run_fit
        case "convert":
            from rocflow.workflow.steps.convert import run_convert

            return run_convert
        case "predict":
            from rocflow.workflow.steps.predict import run_predict

            return run_predict
        case "evaluate":
            from rocflow.workflow.steps.evaluate import run_evaluate

            return run_evaluate
        case _:
            assert_never(step)


class StepExecutor:
    """The `TaskExecutor` of one job. It loads the plan and imports libraries before any fork."""

    def __init__(self, schedule_path: Path, job: Job, tasks: Sequence[Task]) -> None:
        self._job = job
        wait_for_files([STATE.get_plan_path(schedule_path)], job.latency_wait_seconds)
        self._plan = load_plan(schedule_path)
        wait_for_files(self._plan.dataset_paths.values(), job.latency_wait_seconds)
        self._run_step = _import_step_function(job.step)
        self._context: TaskContext | None = None  # of the last task that this process started
        self._preload_model_libraries(tasks)

    def _preload_model_libraries(self, tasks: Sequence[Task]) -> None:
        models = {}
        for task in tasks:
            if task.part_index is not None:
                model = self._plan.specs_by_label[task.spec_label].parts[task.part_index].model
                models[repr(model)] = model
        if models:
            from rocflow.models.runner import preload_modules

            preload_modules(models.values())

    def configure_worker(self, thread_count: int) -> None:
        """Set the environment variables that limit this worker's thread pools to `thread_count`.

        For a `predict` job, also make garbage collection more frequent.
        """
        os.environ |= build_thread_variables(thread_count)
        if self._job.step == "predict":
            gc.set_threshold(_PREDICT_GC_THRESHOLD)

    def execute_task(self, task: Task, thread_count: int) -> TaskStatus:
        """Run `task` with `thread_count` threads, and return a status with the state "done".

        If the task raises InputError, return a "failed" status with the error's message. Any other
        exception propagates.
        """
        start_time = time.perf_counter()
        self._context = TaskContext(self._plan, task, thread_count)
        try:
            self._run_step(self._context)
        except InputError as error:
            return self._make_failed_status(task, self._redact_secrets(task, str(error)))
        elapsed_seconds = time.perf_counter() - start_time
        return TaskStatus("done", notes=self._context.notes, elapsed_seconds=elapsed_seconds)

    def report_exception(self, task: Task, error: BaseException) -> TaskStatus:
        """Print the traceback of `error` to the job's log, and return a "failed" status for `task`.

        Secrets in the model's `params` are redacted from the traceback and from the status message.
        The status is retryable only if `error` is a MemoryError.
        """
        with suppress(OSError):  # the disk may be full
            traceback_text = "".join(traceback.format_exception(error))
            print(self._redact_secrets(task, traceback_text), file=sys.stderr)
        if isinstance(error, OSError) and error.strerror:
            cause = describe_error(error)
        else:
            cause = f"{type(error).__name__}: {str(error).strip()}"
        cause = self._redact_secrets(task, cause)[:_MAX_CAUSE_LENGTH]
        step = self._context.current_step if self._context else task.step
        message = f"{step} failed: {cause}\nThe details are in {self._job.log_path}."
        return self._make_failed_status(task, message, is_retryable=isinstance(error, MemoryError))

    def _redact_secrets(self, task: Task, message: str) -> str:
        """Return `message` with each secret from the `params` of the model of `task` redacted.

        For an ensemble, the `params` of every combined model are used.
        """
        spec = self._plan.specs_by_label[task.spec_label]
        params = [leaf_spec.member.model.params for leaf_spec in spec.iter_leaf_specs()]
        return str(redact_value(message, params))

    def _make_failed_status(
        self, task: Task, message: str, is_retryable: bool = False
    ) -> TaskStatus:
        """Return a "failed" `TaskStatus` with `message` and `is_retryable`.

        If `task` works on a specific fold or seed, the message gets a prefix such as "in fold=0: ".
        """
        if task.part_index is not None:
            part_id = self._plan.specs_by_label[task.spec_label].parts[task.part_index].id
            if part_id.slice_names:
                message = f"in {', '.join(part_id.slice_names)}: {message}"
        return TaskStatus("failed", message, is_retryable=is_retryable)
