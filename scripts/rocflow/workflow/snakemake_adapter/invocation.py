"""One invocation of Snakemake: its config, its options, and the directory locks that it holds."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NoReturn

import snakemake.io

from rocflow.bundle import CACHE_DIRECTORY
from rocflow.config.load import DEFAULT_CONFIG_PATH, load_config, parse_config
from rocflow.config.schema import Config
from rocflow.console import print_warning
from rocflow.errors import InputError, describe_error, format_error
from rocflow.hashing import hash_json
from rocflow.io.atomic import lock_directory
from rocflow.parallel import get_cpu_count
from rocflow.workflow.execution.tasks import TASK_STEPS, TaskStep
from rocflow.workflow.pass_marker import (
    DEFAULT_RESULTS_DIRECTORY,
    find_results_directory,
    remove_pass_marker,
)
from rocflow.workflow.run_options import MachineInfo, RunOptions
from rocflow.workflow.snakemake_adapter.launcher import CONFIG_PATH_VARIABLE
from rocflow.workflow.state import STATE, StatePaths

_SIGINT_EXIT_STATUS = 130
_NVIDIA_DEVICE = Path("/dev/nvidiactl")

_locks: dict[Path, IO[bytes]] = {}  # by resolved directory; shared by all modules of the process


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print an InputError or OSError from the block without a traceback, and exit with status 1.

    On KeyboardInterrupt, print that the run was interrupted, and exit with status 130.
    """
    try:
        yield
    except (InputError, OSError) as error:
        print_warning(format_error(describe_error(error)))
        raise SystemExit(1) from None  # Snakemake prints a traceback for any other exception
    except KeyboardInterrupt:
        exit_after_interrupt()


def exit_after_interrupt() -> NoReturn:
    """Print that the run was interrupted, and end the process with status 130."""
    print_warning(format_error("interrupted.\nRun the same command again to resume."))
    os._exit(_SIGINT_EXIT_STATUS)  # without waiting for a thread that is hashing a large file


class Invocation:
    """The config and options of one rocflow module in a Snakemake process.

    `is_standalone` is false inside a user's workflow, which passes the module its `config`.
    """

    def __init__(self, workflow: Any, config: Mapping[str, Any], is_standalone: bool) -> None:
        self.workflow = workflow
        self.state = STATE
        self.modules = [self]  # all rocflow modules of this workflow
        self._is_standalone = is_standalone
        self._start_time = time.time()
        # An error is raised only once the plan is needed, so that a user's other rules still run.
        self.config: Config | InputError
        self.results_directory: Path
        self._load_config(None if is_standalone else config)
        is_local = workflow.resource_settings.nodes is None
        if is_standalone and is_local and "gpu" not in workflow.global_resources:
            workflow.register_resource("gpu", 1)  # every framework would select the first GPU

    def _load_config(self, module_config: Mapping[str, Any] | None) -> None:
        """Load the config, and set the attributes `config` and `results_directory`.

        `module_config` is the mapping that a user's workflow passed to the rocflow module. If the
        mapping is None or empty, the config file is read instead. An invalid config raises no error
        here: the attribute `config` is set to the InputError, and `results_directory` comes from
        the unvalidated config.
        """
        config_path = DEFAULT_CONFIG_PATH
        try:
            config_path = self._get_config_path()
            config = parse_config(module_config) if module_config else load_config(config_path)
            self.results_directory = self._apply_prefix(config.results)
            self.config = replace(config, results=self.results_directory)
        except (InputError, OSError) as error:
            self.config = InputError(describe_error(error))
            if module_config:
                directory = Path(str(module_config.get("results") or DEFAULT_RESULTS_DIRECTORY))
            else:
                directory = find_results_directory(config_path)
            self.results_directory = self._apply_prefix(directory)
        if "{" in str(self.results_directory):
            self.config = InputError(
                f"`results` is {self.results_directory}, which contains a brace that Snakemake"
                " would parse as a wildcard.\n"
                "Rename the directory, or set `results` to a symlink whose path has no brace."
            )
            self.results_directory = CACHE_DIRECTORY / "invalid_results"

    def _get_config_path(self) -> Path:
        """Return the path of the config file, which `--configfile` sets.

        Return `DEFAULT_CONFIG_PATH` if that option was not passed, or if rocflow is a module of a
        user's workflow. Outside such a module, raise InputError if `--config` or more than one
        config file was passed.
        """
        if not self._is_standalone:
            return DEFAULT_CONFIG_PATH
        launcher_paths = os.environ.get(CONFIG_PATH_VARIABLE, "").splitlines()
        paths = self.workflow.overwrite_configfiles or launcher_paths
        if overrides := self.workflow.config_settings.config:
            raise InputError(
                f"--config sets {', '.join(overrides)}, but rocflow does not merge configs.\n"
                "Remove --config, and put its settings in the config file."
            )
        if len(paths) > 1:
            file_names = ", ".join(os.path.relpath(path) for path in paths)
            raise InputError(
                f"--configfile names {len(paths)} files ({file_names}), but"
                " rocflow does not merge configs.\nPass one complete config with --configfile."
            )
        if not paths:
            return DEFAULT_CONFIG_PATH
        return Path(os.path.relpath(paths[0]))

    def _apply_prefix(self, directory: Path) -> Path:
        """Return `directory` with the Snakemake module's `prefix` or `replace_prefix` applied."""
        return Path(self.workflow.modifier.path_modifier.replace_prefix(f"{directory}/", "output"))

    def mark_local(self, path_or_function: Any) -> Any:
        """Wrap `path_or_function` in `snakemake.io.local` to exempt it from a module's `prefix`.

        The argument is a rule's input, output or log path, or an input function. If
        `--default-storage-provider` is set, return the argument unchanged, so that `_check_storage`
        can reject that option later.
        """
        if self.workflow.storage_settings.default_storage_provider:
            return path_or_function  # targets must still match, so that `_check_storage` is reached
        return snakemake.io.local(path_or_function)

    def join_modules(self, modules: list[Invocation]) -> None:
        """Append this `Invocation` to `modules`, the other rocflow modules of the same workflow.

        `state` is set to a separate directory under `.rocflow/modules`. If this module has the same
        results directory as any of `modules`, the `config` attribute of each conflicting module is
        set to an InputError.
        """
        resolved_directory = self.results_directory.resolve()
        conflicting_modules = [
            module for module in modules if module.results_directory.resolve() == resolved_directory
        ]
        if conflicting_modules:
            self.config = InputError(
                f"two rocflow modules with different configs write to {self.results_directory}.\n"
                "Give each config its own `results`, or each module its own `prefix`."
            )
            for module in conflicting_modules:
                module.config = self.config
        state_name = hash_json(str(self.results_directory))[:12]
        self.state = StatePaths(CACHE_DIRECTORY / "modules" / state_name)
        self.modules = modules
        modules.append(self)

    @cached_property
    def steps_by_rule_name(self) -> dict[str, TaskStep]:
        """A mapping from the name of each of this module's rules that run tasks to the rule's step.

        The name differs from the step, such as "fit", if a `use rule` statement renamed the rule.
        """
        steps_by_directory = {self.state.run_directory / step: step for step in TASK_STEPS}
        return {
            rule.name: steps_by_directory[Path(output).parent]
            for rule in self.workflow.rules
            for output in rule.output
            if Path(output).parent in steps_by_directory
        }

    @property
    def all_task_rule_names(self) -> list[str]:
        """The names of the rules that run one of `TASK_STEPS`, across all rocflow modules."""
        return [name for module in self.modules for name in module.steps_by_rule_name]

    @property
    def is_main_process(self) -> bool:
        """Whether this is the Snakemake process that the user started, as opposed to a cluster job.

        A cluster job must not build a plan, because an input file may have changed since the run
        started.
        """
        return bool(self.workflow.is_main_process)

    @property
    def is_executing(self) -> bool:
        """Whether this Snakemake process will run or submit jobs.

        The value is False under `--dry-run`, `--dag` and `--touch`, and within a cluster job.
        """
        workflow = self.workflow
        if workflow.executor_plugin is None or workflow.dryrun or workflow.touch:
            return False
        return self.is_main_process

    @property
    def stops_before_summary(self) -> bool:
        """Whether `--until` stops this module before its `summarise` rule.

        The value is True if every rule that `--until` names is in `all_task_rule_names`, and at
        least one of those rules belongs to this module.
        """
        until_rules = set(self.workflow.dag_settings.until)
        if until_rules.isdisjoint(self.steps_by_rule_name):
            return False
        return until_rules.issubset(self.all_task_rule_names)

    def extend_until_to_fused_fits(self) -> None:
        """Add the `fit` rule to Snakemake's `--until` rules, if those rules include `predict`.

        The `fit` rule is needed because a `fit` task may also compute the predictions, in place of
        a separate `predict` task.
        """
        steps = self.steps_by_rule_name
        if any(steps.get(name) == "predict" for name in self.workflow.dag_settings.until):
            self.workflow.dag.untilrules.update(name for name in steps if steps[name] == "fit")

    @cached_property
    def options(self) -> RunOptions:
        """The validated `RunOptions` of this invocation, which are computed on first access.

        If `is_executing` is True, that access also removes `results/passed`. If the config or a
        command-line option is invalid, print the error and exit with status 1. Do not read this
        property while the Snakefile is being parsed, because Snakemake's run settings do not exist
        yet.
        """
        with exit_on_error():
            if self.is_executing:
                # This comes first, because anything later can fail or be killed.
                remove_pass_marker(self.results_directory)
            if isinstance(self.config, InputError):
                raise self.config
            self._check_storage()
            if self.is_executing:
                self._check_options()
        workflow = self.workflow
        deployment_methods = workflow.deployment_settings.deployment_method
        return RunOptions(
            config=self.config,
            machine=self._detect_machine(),
            invocation_id=os.urandom(6).hex(),
            start_time=self._start_time,
            uses_conda=any(method.name == "CONDA" for method in deployment_methods),
            forced_steps=self._get_forced_steps(),
            includes_cached_tasks=workflow.executor_plugin is None,
            max_retry_count=workflow.execution_settings.retries if self.is_executing else 0,
            latency_wait_seconds=(
                0 if workflow.local_exec else workflow.execution_settings.latency_wait
            ),
        )

    def _detect_machine(self) -> MachineInfo:
        if not self.workflow.local_exec:
            return MachineInfo(None, get_cpu_count(), has_gpu=False)
        requested_core_count = self.workflow.resource_settings.cores or 1
        return MachineInfo(requested_core_count, get_cpu_count(), _NVIDIA_DEVICE.exists())

    def _get_forced_steps(self) -> frozenset[str]:
        """Return the steps that `--forceall` or `--forcerun` selects."""
        settings = self.workflow.dag_settings
        if settings.forceall:
            return frozenset(TASK_STEPS)
        steps = self.steps_by_rule_name
        return frozenset(steps[name] for name in steps if name in settings.forcerun)

    def _check_storage(self) -> None:
        if provider := self.workflow.storage_settings.default_storage_provider:
            raise InputError(
                f"--default-storage-provider is {provider}, but rocflow reads its inputs and writes"
                " its results directly on the file system.\nRemove the option. Your own rules can"
                " transfer single files with Snakemake's `storage()` function."
            )

    def _check_options(self) -> None:
        """Raise InputError if the command line has a Snakemake option unsupported by rocflow.

        `--cores 0` is always rejected, and so is a `--slurm-array-jobs` that includes rocflow's
        rules. Unless rocflow is a module of a user's workflow, `--omit-from` is rejected too, and
        so is an `--until` that names `choose`, `summarise` or `gates`.
        """
        if self.workflow.resource_settings.cores == 0:
            raise InputError(
                "--cores is 0, so no job could run.\nSet --cores to 1 or more, or to `all`."
            )
        settings = self.workflow.dag_settings
        stop_hint = (
            f"To stop early, set --until to one of {', '.join(f'`{step}`' for step in TASK_STEPS)},"
            f" or name a target such as {self.results_directory}/summary.csv."
        )
        if self._is_standalone and settings.omit_from:
            raise InputError(
                f"--omit-from {' '.join(sorted(settings.omit_from))} is not supported: Snakemake"
                " would skip every job after the `plan` checkpoint.\n"
                f"Remove the option. {stop_hint}"
            )
        unsupported_rules = sorted({"choose", "summarise", "gates"}.intersection(settings.until))
        if self._is_standalone and unsupported_rules:
            raise InputError(
                f"--until {' '.join(unsupported_rules)} is not supported: Snakemake would skip"
                f" every job after the `plan` checkpoint.\n{stop_hint}"
            )
        array_option = getattr(self.workflow.executor_settings, "array_jobs", None) or ""
        rule_names = [name.strip() for name in array_option.replace(";", ",").split(",")]
        if any(name == "all" or name in self.steps_by_rule_name for name in rule_names):
            raise InputError(
                f"--slurm-array-jobs is {array_option}, which includes rocflow's rules. A job array"
                " would give every model the first model's resources.\n"
                "Remove the option, or list only your own rules."
            )

    def acquire_lock(self, directory: Path) -> None:
        """Lock `directory` against other rocflow runs until this process ends.

        Do nothing if `is_executing` is False or this process already holds the lock. If a different
        run holds the lock, print an error and exit with status 1.
        """
        if self.is_executing and directory.resolve() not in _locks:
            with exit_on_error():
                _locks[directory.resolve()] = lock_directory(directory)
