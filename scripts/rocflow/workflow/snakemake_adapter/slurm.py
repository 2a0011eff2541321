"""Installs the wrappers of Slurm's commands on the PATH, and reads what they recorded."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Sequence

from rocflow.bundle import CACHE_DIRECTORY
from rocflow.io.atomic import write_atomically
from rocflow.workflow.execution.tasks import Job, TaskStatus, save_status
from rocflow.workflow.snakemake_adapter import slurm_wrappers
from rocflow.workflow.snakemake_adapter.slurm_submissions import SubmissionStore

_WRAPPER_DIRECTORY = CACHE_DIRECTORY / "slurm"
_SUBMISSION_DIRECTORY = _WRAPPER_DIRECTORY / "submissions"
_COMMAND_NAMES = ("sacct", "squeue", "sbatch")


def install_wrappers(rule_names: Sequence[str]) -> None:
    """Write wrapper scripts for `sbatch`, `squeue` and `sacct`; prepend their directory to PATH.

    Only the installed commands are wrapped, and the previous run's submission records are deleted.
    Do nothing if the directory is already on PATH. `rule_names` are the names of rocflow's own
    Snakemake rules, whose jobs the `sbatch` wrapper may resubmit.
    """
    directory = _WRAPPER_DIRECTORY.absolute()
    search_path = os.get_exec_path()
    if str(directory) in search_path:  # another module of this workflow has installed them
        return
    shutil.rmtree(directory, ignore_errors=True)
    executables = {}
    for name in _COMMAND_NAMES:
        if executable := shutil.which(name):
            executables[name] = executable
    settings = {
        "executables": executables,
        "rule_names": rule_names,
        "store_directory": str(_SUBMISSION_DIRECTORY.absolute()),
    }
    for name in executables:
        command = [sys.executable, "-Pm", slurm_wrappers.__name__, json.dumps(settings), name]
        with write_atomically(directory / name) as script_path:
            script_path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
            script_path.chmod(0o755)
    os.environ["PATH"] = os.pathsep.join([str(directory), *search_path])


def fail_lost_job(job: Job) -> None:
    """Mark the unfinished tasks of `job`, which ended without a completion marker, as failed.

    The message gives the job's last Slurm state or `sbatch` error, if one was recorded.
    """
    store = SubmissionStore(_SUBMISSION_DIRECTORY)
    state = store.find_last_state(job.id)
    error = store.load_error(job.id)
    if state == "CANCELLED":
        message = f"{job.step} was stopped by Slurm (CANCELLED).\nRun again to finish the job."
    elif error and error.is_final:
        message = (
            f"Slurm rejected the {job.step} job.\n{error.message}\n"
            "Correct the model's `resources` or the Slurm profile, and run again."
        )
    elif error:
        message = f"sbatch could not submit the {job.step} job.\n{error.message}\nRun again later."
    elif state in (None, "FAILED", "COMPLETED"):
        message = job.format_crash_message()
    else:
        message = job.format_crash_message(f"was stopped by Slurm ({state})")
    for task in job.list_unfinished_tasks():
        save_status(task.id, TaskStatus("failed", message))
