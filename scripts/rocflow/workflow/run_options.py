"""The config and Snakemake options of one invocation, as the planner needs them."""

import pickle
from dataclasses import dataclass
from pathlib import Path

from rocflow.config.schema import Config
from rocflow.workflow.execution.task_cache import save_pickle
from rocflow.workflow.state import STATE


@dataclass(frozen=True)
class MachineInfo:
    """The cores and GPU that are available to the jobs of a run."""

    requested_core_count: int | None  # Snakemake's --cores; None when jobs go to a cluster
    usable_core_count: int
    has_gpu: bool

    @property
    def uses_cluster(self) -> bool:
        """Whether jobs are submitted to a cluster."""
        return self.requested_core_count is None


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The config and the options of one Snakemake invocation."""

    config: Config
    machine: MachineInfo
    invocation_id: str  # distinguishes this run's jobs from those that a killed run left running
    start_time: float = 0  # seconds since the epoch
    uses_conda: bool = False
    forced_steps: frozenset[str] = frozenset()  # rerun with everything downstream of them
    includes_cached_tasks: bool = False  # also schedule finished tasks, as --dag needs
    max_retry_count: int = 0
    latency_wait_seconds: float = 0  # 0 unless jobs go to a cluster

    def save_to(self, path: Path) -> None:
        """Pickle these options to `path` atomically, with `save_pickle`'s restricted access."""
        save_pickle(path, self)


def load_run_options() -> RunOptions:
    """Load the `RunOptions` that the most recent run saved at `STATE.options`.

    A Snakemake invocation that executes no jobs, such as a dry run, does not save its options.
    """
    options: RunOptions = pickle.loads(STATE.options.read_bytes())
    return options
