"""The Snakefile's input functions: the inputs of the plan, and the edges between scheduled jobs."""

import atexit
import subprocess
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from rocflow.bundle import CACHE_DIRECTORY
from rocflow.io.atomic import write_if_changed
from rocflow.workflow.execution.task_cache import is_nonempty_file
from rocflow.workflow.execution.tasks import Job, Schedule, TaskStep, load_schedule
from rocflow.workflow.pass_marker import PASS_MARKER_NAME, remove_pass_marker, restore_pass_marker
from rocflow.workflow.planning.freshness import are_results_fresh, has_last_run_passed
from rocflow.workflow.planning.series import list_buildable_paths
from rocflow.workflow.snakemake_adapter import slurm
from rocflow.workflow.snakemake_adapter.invocation import Invocation, exit_on_error
from rocflow.workflow.snakemake_adapter.log_filters import call_before_jobs
from rocflow.workflow.snakemake_adapter.rule_resources import build_step_command


class RuleInputs:
    """The input functions of one rocflow module. Snakemake calls each with a job's wildcards."""

    def __init__(self, invocation: Invocation, checkpoints: Any) -> None:
        self.invocation = invocation
        self._checkpoints = checkpoints
        self._state = invocation.state
        self._schedule_cache: dict[Path, tuple[int, Schedule]] = {}  # with each file's mtime
        self._is_fresh: bool | None = None  # None until `_start_run` has run

    def list_built_files(self, wildcards: Any) -> list[str]:
        """Return the input paths in the config that a rule of the user's own workflow produces.

        Return [] within a cluster job. `wildcards` is unused, but Snakemake passes it to every
        input function.
        """
        return self._built_files if self.invocation.is_main_process else []

    def get_replan_trigger(self, wildcards: Any) -> Path:
        """Return the path of the input file whose modification makes the `plan` checkpoint rerun.

        The first call in the main Snakemake process also calls `_start_run`, which locks the cache
        and results directories and rewrites that file if the results are out of date. `wildcards`
        is unused.
        """
        if self.invocation.is_main_process:
            self._start_run()
        return self._state.replan_trigger

    def list_planned_evaluations(self, wildcards: Any) -> list[Path]:
        """Return the output files of the `evaluate` jobs that the `plan` checkpoint scheduled.

        Each file is a `Job.completion_marker`. This Snakemake input function ignores `wildcards`.
        """
        if not self._preview_schedule:
            self._checkpoints.plan.get()
        return self._list_evaluation_markers(self._state.schedule)

    def list_chosen_schedules(self, wildcards: Any) -> list[Path]:
        """Return a list that contains the output path of the `choose` checkpoint.

        Return [] if `evaluation.choose_on` is unset. This Snakemake input function ignores
        `wildcards`.
        """
        if self.invocation.options.config.evaluation.choose_on:
            return [self._state.chosen_schedule]
        return []

    def list_chosen_evaluations(self, wildcards: Any) -> list[Path]:
        """Return the output files of the `evaluate` jobs that the `choose` checkpoint scheduled.

        Each file is a `Job.completion_marker`. Return [] if `evaluation.choose_on` is unset, or if
        the plan was built before any checkpoint ran, as it is for `--dry-run`, `--dag` and
        `--until`.
        """
        if not self.list_chosen_schedules(wildcards) or self._preview_schedule:
            return []
        self._checkpoints.choose.get()
        return self._list_evaluation_markers(self._state.chosen_schedule)

    def find_schedule_path(self, wildcards: Any) -> Path:
        """Return the path of the schedule that contains the job `wildcards.job`."""
        if self._preview_schedule:
            # With --until, Snakemake would drop a job that depends on a checkpoint's output.
            if self.invocation.is_executing:
                return self._state.early_schedule
            return self._state.schedule
        paths = filter(is_nonempty_file, self._state.all_schedules)
        return next(path for path in paths if wildcards.job in self._get_schedule(path).jobs_by_id)

    def get_job(self, wildcards: Any) -> Job:
        """Return the scheduled job whose id is `wildcards.job`."""
        return self._get_schedule(self.find_schedule_path(wildcards)).jobs_by_id[wildcards.job]

    def make_dependency_function(self, step: TaskStep) -> Callable[[Any], list[Path]]:
        """Return a Snakemake input function that lists a job's inputs from the upstream `step`.

        The returned function takes a job's wildcards, and returns the `completion_marker` path of
        each job of `step` that the job depends on.
        """

        def list_completion_markers(wildcards: Any) -> list[Path]:
            job_ids = self.get_job(wildcards).dependency_ids.get(step, [])
            return [self._state.get_completion_marker(step, job_id) for job_id in job_ids]

        return list_completion_markers

    @cached_property
    def _built_files(self) -> list[str]:
        rules = list(self.invocation.workflow.rules)
        paths = map(str, list_buildable_paths(self.invocation.options.config))
        return [path for path in paths if any(rule.is_producer(path) for rule in rules)]

    def _are_inputs_built(self) -> bool:
        """Return whether all of the config's input paths that the user's rules produce exist."""
        return all(Path(path).exists() for path in self._built_files)

    def _start_run(self) -> None:
        """Initialise the run on the first call, and do nothing on later calls.

        Rewrite the file `replan_trigger` if a new plan is needed, so that the `plan` checkpoint
        reruns. If this process executes jobs, also:

        - Lock the cache directory and any existing results directory.
        - Save the run options and the invocation id.
        - Install the wrappers of the Slurm commands, in a cluster run.
        - Restore `results/passed`, if the last run passed and its results are up to date.
        """
        if self._is_fresh is not None:
            return
        invocation = self.invocation
        options = invocation.options
        invocation.acquire_lock(CACHE_DIRECTORY)
        # A missing results directory is created only once a plan has passed validation.
        if invocation.results_directory.is_dir():
            invocation.acquire_lock(invocation.results_directory)
        with exit_on_error():
            self._is_fresh = are_results_fresh(options, self._state)
            trigger_path = self._state.replan_trigger
            needs_new_plan = not self._is_fresh and not options.includes_cached_tasks
            if needs_new_plan or not trigger_path.exists():
                write_if_changed(trigger_path, options.invocation_id.encode())
                self._refresh_inventory(trigger_path)
            if invocation.is_executing:
                options.save_to(self._state.options)
                write_if_changed(self._state.invocation_id, options.invocation_id.encode())
                self._state.error_reported.unlink(missing_ok=True)
                if options.machine.uses_cluster:
                    slurm.install_wrappers(invocation.all_task_rule_names)
                self._restore_pass_marker()

    def _restore_pass_marker(self) -> None:
        """Restore the file `results/passed` if the last run passed and its results are up to date.

        All input files that the user's own rules produce must also exist. After restoring the file,
        register callbacks that remove the file again if the `plan` checkpoint is about to run, or
        if one of those input files is missing when the process exits.
        """
        results_directory = self.invocation.results_directory
        if self._is_fresh and self._are_inputs_built() and has_last_run_passed(self._state):
            restore_pass_marker(results_directory)
            call_before_jobs(self._remove_pass_marker_if_planning)
            atexit.register(self._remove_pass_marker_if_unbuilt)
        self._refresh_inventory(results_directory / PASS_MARKER_NAME)

    def _refresh_inventory(self, path: Path) -> None:
        """Update Snakemake's cached record of whether `path` exists, which may be out of date."""
        self.invocation.workflow.iocache.exists_local[str(path)] = path.exists()

    def _remove_pass_marker_if_planning(self, rule_names: Collection[str]) -> None:
        if self._checkpoints.plan.rule.name in rule_names:
            remove_pass_marker(self.invocation.results_directory)

    def _remove_pass_marker_if_unbuilt(self) -> None:
        """Remove `results/passed` if a user rule has not built an input and this run built no plan.

        This `atexit` callback handles a failure of a user's rule that was not in the initial DAG,
        because one of the user's checkpoints added the rule later.
        """
        schedule_path = self._state.schedule
        has_planned = (
            is_nonempty_file(schedule_path)
            and load_schedule(schedule_path).invocation_id == self.invocation.options.invocation_id
        )
        if not has_planned and not self._are_inputs_built():
            remove_pass_marker(self.invocation.results_directory)

    @cached_property
    def _preview_schedule(self) -> Schedule | None:
        """The schedule planned while Snakemake builds its DAG, before the `plan` checkpoint runs.

        `--dry-run`, `--dag` and `--until` need this schedule, because they cannot see the jobs that
        follow an unfinished checkpoint. The value is None in a normal run, within a cluster job,
        and if a user's rule has not produced an input file yet. The value is also None if the
        results are up to date, except under options such as `--dag` that list cached tasks too.
        """
        invocation = self.invocation
        if not invocation.is_main_process:
            return None
        if invocation.is_executing and not invocation.stops_before_summary:
            return None
        self._start_run()
        options = invocation.options
        if (self._is_fresh and not options.includes_cached_tasks) or not self._are_inputs_built():
            return None
        invocation.extend_until_to_fused_fits()
        early_schedule_path = self._state.early_schedule
        with exit_on_error():
            if not invocation.is_executing:
                from rocflow.workflow.planning.planner import build_plan

                return build_plan(options).schedule
            command = [*build_step_command(self._state), "step", "plan", str(early_schedule_path)]
            if subprocess.run(command).returncode != 0:
                raise SystemExit(1)
        self._refresh_inventory(early_schedule_path)
        return load_schedule(early_schedule_path)

    def _get_schedule(self, path: Path) -> Schedule:
        """Return `_preview_schedule` if it is not None, and otherwise the schedule saved at `path`.

        The file is read again only if its modification time has changed.
        """
        if self._preview_schedule:
            return self._preview_schedule
        mtime_ns = path.stat().st_mtime_ns
        if path not in self._schedule_cache or self._schedule_cache[path][0] != mtime_ns:
            self._schedule_cache[path] = (mtime_ns, load_schedule(path))
        return self._schedule_cache[path][1]

    def _list_evaluation_markers(self, schedule_path: Path) -> list[Path]:
        """Return the `completion_marker` path of each `evaluate` job in the file `schedule_path`.

        If this process executes jobs, also lock the results directory.
        """
        jobs = self._get_schedule(schedule_path).jobs
        self.invocation.acquire_lock(self.invocation.results_directory)
        return [
            self._state.get_completion_marker(job.step, job.id)
            for job in jobs
            if job.step == "evaluate"
        ]


_registered_modules: list[RuleInputs] = []


def register_module(
    workflow: Any, config: Mapping[str, Any], checkpoints: Any, is_standalone: bool
) -> RuleInputs:
    """Return the `RuleInputs` object for the rocflow Snakefile that Snakemake is parsing.

    `workflow`, `config` and `checkpoints` are the Snakefile's globals of those names.
    `is_standalone` is False if rocflow is a module of a user's workflow. Snakemake parses a module
    again for each `use rule` statement, so calls with equal configs return the same object and
    share one plan. A call with a different config creates a new object with its own `StatePaths`.
    """
    invocation = Invocation(workflow, config, is_standalone)
    siblings = [module for module in _registered_modules if module.invocation.workflow is workflow]
    for module in siblings:
        if repr(module.invocation.config) == repr(invocation.config):
            return module
    if siblings:
        invocation.join_modules(siblings[0].invocation.modules)
    module = RuleInputs(invocation, checkpoints)
    _registered_modules.append(module)
    return module
