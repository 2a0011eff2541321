"""Paths of the files that record the state of a run. Imports only the standard library."""

import os
from dataclasses import dataclass
from pathlib import Path

from rocflow.bundle import CACHE_DIRECTORY

# Passes `StatePaths.directory` from the Snakefile to the steps of a second or later module.
STATE_DIRECTORY_VARIABLE = "ROCFLOW_STATE_DIRECTORY"


@dataclass(frozen=True)
class StatePaths:
    """The paths of one Snakemake module's run state. All modules share the task cache.

    When the format of one of these files changes, change its name too, so that a file from an
    earlier release is never read. `conclusion` is exempt while it keeps its `results` key, because
    the first plan after an upgrade deletes it before any rule reads it.
    """

    directory: Path

    @property
    def options(self) -> Path:
        """The file with the pickled `RunOptions` of the current Snakemake invocation."""
        return self.directory / "options.pkl"

    @property
    def invocation_id(self) -> Path:
        """The file that contains the id of the current invocation."""
        return self.directory / "invocation_id"

    @property
    def error_reported(self) -> Path:
        """The marker file that a step creates after printing its own error message.

        While the file exists, Snakemake's generic error for the failed job is not shown.
        """
        return self.directory / "error_reported"

    @property
    def replan_trigger(self) -> Path:
        """The input file of the `plan` checkpoint.

        The file is rewritten when the results are out of date, so that Snakemake reruns that
        checkpoint.
        """
        return self.directory / "replan_trigger"

    @property
    def schedule(self) -> Path:
        """The output of the `plan` checkpoint: a JSON file that lists the jobs to run."""
        return self.directory / "schedule.json"

    @property
    def log_directory(self) -> Path:
        """The directory of the log files of all rules."""
        return self.directory / "logs"

    @property
    def run_directory(self) -> Path:
        """The directory for one run's pickled plans, task statuses and job completion markers.

        The `plan` step deletes the directory's contents before building a new plan.
        """
        return self.directory / "run"

    @property
    def early_schedule(self) -> Path:
        """The schedule file that a run with `--until` writes while Snakemake builds its DAG."""
        return self.run_directory / "early_schedule.json"

    @property
    def chosen_schedule(self) -> Path:
        """The JSON output file of the `choose` checkpoint.

        The file lists the jobs for every dataset except the dataset that `evaluation.choose_on`
        names.
        """
        return self.run_directory / "chosen_schedule.json"

    @property
    def all_schedules(self) -> tuple[Path, ...]:
        """Every path at which a run can write a schedule."""
        return (self.early_schedule, self.schedule, self.chosen_schedule)

    @property
    def status_directory(self) -> Path:
        """The directory that has one status file for each started task."""
        return self.run_directory / "status"

    @property
    def conclusion(self) -> Path:
        """The JSON file of the run's summary and failures, read by the rules `gates` and `all`."""
        return self.run_directory / "conclusion.json"

    @property
    def freshness_record(self) -> Path:
        """The JSON file with the digests of the inputs and results of the last complete run."""
        return self.run_directory / "freshness.json"

    def get_plan_path(self, schedule_path: Path) -> Path:
        """Return the path of the pickled `Plan` that belongs to the schedule at `schedule_path`."""
        return self.run_directory / f"{schedule_path.stem}.pkl"

    def get_completion_marker(self, step: str, job_id: str) -> Path:
        """Return the path of the empty file that the job `job_id` creates as its Snakemake output.

        `step` is the name of the job's step, such as "fit".
        """
        return self.run_directory / step / f"{job_id}.done"


# The run state of this process. The Snakemake process may have further modules, each with its own.
STATE = StatePaths(Path(os.environ.get(STATE_DIRECTORY_VARIABLE, CACHE_DIRECTORY)))
