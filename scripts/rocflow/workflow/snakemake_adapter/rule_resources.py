"""The Snakefile's functions for each job's command, conda environment, threads and resources."""

import math
import sys
from collections.abc import Callable
from typing import Any

from snakemake.resources import Resource

from rocflow.bundle import CONDA_PYTHONPATH
from rocflow.config.schema import Config
from rocflow.workflow.execution.tasks import Job
from rocflow.workflow.snakemake_adapter.invocation import Invocation
from rocflow.workflow.state import STATE, STATE_DIRECTORY_VARIABLE, StatePaths

_SCALED_RESOURCES = ("mem_mb", "mem_mb_per_cpu", "runtime")  # doubled at each retry
# By default glibc returns each large array to the kernel, which then zeroes new pages for the next.
_RETAIN_MEMORY_PREFIX = (
    "env",
    "MALLOC_MMAP_MAX_=0",
    "MALLOC_TRIM_THRESHOLD_=4000000000",
    "MALLOC_ARENA_MAX=1",
)


def build_step_command(state: StatePaths) -> list[str]:
    """Return the command that runs `python -m rocflow` with the current Python interpreter.

    If `state` is not the default `STATE`, the command also sets an environment variable that makes
    the new process use the paths in `state`. The caller appends the subcommand and its arguments.
    """
    # With -P, a file such as random.py in the working directory cannot shadow a library.
    return [*_build_state_prefix(state), sys.executable, "-Pm", "rocflow"]


def _build_state_prefix(state: StatePaths) -> list[str]:
    """Return the `env` command prefix that sets `STATE_DIRECTORY_VARIABLE` to `state.directory`.

    Return [] if `state` is the default, `STATE`.
    """
    if state == STATE:
        return []
    return ["env", f"{STATE_DIRECTORY_VARIABLE}={state.directory}"]


def _scale_for_attempt(name: str, value: Any, attempt: int) -> Any:
    """Return the amount `value` of the resource `name`, multiplied by `2 ** (attempt - 1)`.

    `attempt` starts at 1. `value` is a number or a string with a unit, such as "2h" or "4GB". The
    result is in minutes if `name` is "runtime", and otherwise in MB. A float is rounded up first. A
    value that Snakemake does not convert to an integer is not multiplied.
    """
    if isinstance(value, float):
        value = math.ceil(value)  # Snakemake would round a short runtime to 0, which is no limit
    amount = Resource("runtime" if name == "runtime" else "mem", value).value
    if isinstance(amount, int):
        return amount * 2 ** (attempt - 1)
    return amount


class RuleResources:
    """The functions that the rules' `conda`, `threads`, `resources` and `params` call.

    `get_job` returns the scheduled job that a rule's wildcards identify.
    """

    def __init__(self, invocation: Invocation, get_job: Callable[[Any], Job]) -> None:
        self._invocation = invocation
        self._get_job = get_job

    def get_label(self, wildcards: Any) -> str:
        """Return the `Job.label` (dataset or model names) of the job that `wildcards` identify."""
        return self._get_job(wildcards).label

    def get_thread_count(self, wildcards: Any) -> int:
        """Return the number of threads of the job that `wildcards` identify."""
        return self._get_job(wildcards).thread_count

    def get_environment(self, wildcards: Any) -> str | None:
        """Return the conda environment file of the job that `wildcards` identify.

        Return None if the job runs in rocflow's own Python environment, or if `wildcards` is empty.
        """
        if not wildcards:
            return None
        return self._get_job(wildcards).conda_environment

    def build_command(self, wildcards: Any) -> list[str]:
        """Return the command that starts rocflow for the job that `wildcards` identify.

        A job with a conda environment uses that environment's Python. An `evaluate` job gets glibc
        settings that keep freed memory in the process.
        """
        state = self._invocation.state
        if self.get_environment(wildcards):
            python_path = f"PYTHONPATH={CONDA_PYTHONPATH.absolute()}"
            return [*_build_state_prefix(state), "env", python_path, "python", "-Psm", "rocflow"]
        if wildcards and self._get_job(wildcards).step == "evaluate":
            return [*_RETAIN_MEMORY_PREFIX, *build_step_command(state)]
        return build_step_command(state)

    @property
    def resource_functions(self) -> dict[str, Callable[..., Any]]:
        """A mapping from each resource name to the function that computes a job's amount of it.

        The names are `gpu`, those in `_SCALED_RESOURCES`, and every key under a model's `resources`
        except `threads`. The additional entry `attempt` gives Snakemake's attempt number.
        """
        names = {*_SCALED_RESOURCES, "gpu"}
        if isinstance(self._invocation.config, Config):
            for model in self._invocation.config.models.values():
                names.update(model.resources)
        names.discard("threads")
        functions = {name: self._make_resource_function(name) for name in sorted(names)}
        return functions | {"attempt": lambda wildcards, attempt: attempt}

    def _make_resource_function(self, name: str) -> Callable[..., Any]:
        """Return the function that Snakemake calls to get a job's amount of the resource `name`.

        The amount is the job's entry in `Job.resources`, or else the `--default-resources` value,
        or else None. The default of `mem_mb_per_cpu` is ignored for a model that sets `mem_mb`. The
        amount of a resource in `_SCALED_RESOURCES` doubles at each retry.
        """
        is_scaled = name in _SCALED_RESOURCES

        # Snakemake passes the arguments by these names.
        def get_amount(
            wildcards: Any, input: Any, attempt: int, threads: int, rulename: str, async_run: Any
        ) -> Any:
            job = self._get_job(wildcards)
            if name in job.resources:
                if is_scaled:
                    return _scale_for_attempt(name, job.resources[name], attempt)
                return Resource(name, job.resources[name]).value
            if name == "mem_mb_per_cpu" and "mem_mb" in job.configured_resources:
                # The Slurm plugin would use this default in place of the model's mem_mb.
                return None
            # A rule that names a resource for one job loses --default-resources for all others.
            defaults = self._invocation.workflow.resource_settings.default_resources
            if defaults is None or name not in defaults:
                return None
            default = defaults[name].evaluate(
                wildcards,
                input=input,
                async_run=async_run,
                attempt=1 if is_scaled else attempt,  # so that a scaled default doubles only once
                threads=threads,
                rulename=rulename,
            )
            if is_scaled:
                return _scale_for_attempt(name, default.value, attempt)
            return default.value

        return get_amount
