"""Implements `rocflow step`, the command of every rule. Each rule has a module of the same name.

The modules are imported on demand, so that a step loads only the libraries that it needs.
"""

import argparse
import gc
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal, assert_never

from rocflow.errors import InputError
from rocflow.workflow.execution.tasks import TASK_STEPS, Job, Task
from rocflow.workflow.state import STATE

if TYPE_CHECKING:
    from rocflow.workflow.execution.runner import TaskExecutor

# The steps that run once in a workflow, with the usage text of their file arguments.
_SingleStep = Literal["plan", "choose", "summarise", "gates", "all"]
_SINGLE_STEP_USAGE: dict[_SingleStep, str] = {
    "plan": "SCHEDULE",
    "choose": "SCHEDULE CHOSEN_SCHEDULE",
    "summarise": "SCHEDULE [CHOSEN_SCHEDULE]",
    "gates": "CONCLUSION",
    "all": "CONCLUSION",
}


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rocflow step")
    subparsers = parser.add_subparsers(dest="step", required=True)
    for single_step, usage in _SINGLE_STEP_USAGE.items():
        subparsers.add_parser(single_step).add_argument("files", type=Path, nargs="+", help=usage)
    for task_step in TASK_STEPS:
        job_parser = subparsers.add_parser(task_step)
        job_parser.add_argument("schedule", type=Path, metavar="SCHEDULE")
        job_parser.add_argument("job", metavar="JOB")
        job_parser.add_argument("--threads", type=int, default=1)
        job_parser.add_argument("--attempt", type=int, default=1)
        job_parser.add_argument("--runtime", type=float, default=0, metavar="MINUTES")
    return parser


def _run_single_step(step: _SingleStep, paths: list[Path]) -> None:
    """Run `step`, one of the steps that run once in a workflow, such as "plan".

    The step's module is imported on demand. `paths` are the step's file arguments, as listed in
    `_SINGLE_STEP_USAGE`.
    """
    match step:
        case "plan":
            from rocflow.workflow.steps.plan import run_plan

            run_plan(*paths)
        case "choose":
            from rocflow.workflow.steps.choose import run_choose

            run_choose(*paths)
        case "summarise":
            from rocflow.workflow.steps.summarise import run_summarise

            run_summarise(*paths)
        case "gates":
            from rocflow.workflow.steps.gates import run_gates

            run_gates(*paths)
        case "all":
            from rocflow.workflow.steps.all import run_all

            run_all(*paths)
        case _:
            assert_never(step)


def _create_executor(schedule_path: Path, job: Job, tasks: Sequence[Task]) -> TaskExecutor:
    """Return a `StepExecutor` for the pending `tasks` of `job`, using the file `schedule_path`.

    The class is imported here, so that a job whose outputs are all cached avoids that slow import.
    """
    from rocflow.workflow.steps.common.executor import StepExecutor

    return StepExecutor(schedule_path, job, tasks)


def main(arguments: list[str]) -> int:
    """Run the step that the command-line `arguments` name, and return the exit status.

    InputError and OSError propagate to the caller. If a step that runs once, such as `plan`, raises
    either error, first create the marker file `STATE.error_reported`, so that Snakemake's generic
    error is not shown.
    """
    options = _build_parser().parse_args(arguments)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # idle threads spin, and do not survive a fork
    gc.set_threshold(100_000)  # imports create many objects and no garbage
    try:
        if options.step in TASK_STEPS:
            from rocflow.workflow.execution.runner import run_job

            return run_job(
                options.schedule,
                options.job,
                _create_executor,
                thread_count=options.threads,
                attempt=options.attempt,
                runtime_minutes=options.runtime,
            )
        _run_single_step(options.step, options.files)
        return 0
    except InputError, OSError:
        if options.step in _SINGLE_STEP_USAGE:
            with suppress(OSError):  # the disk may be full
                STATE.error_reported.touch()
        raise
    finally:
        gc.freeze()  # skips the interpreter's final traversal of every imported module
