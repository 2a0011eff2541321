"""The `plan` checkpoint, which validates the inputs and schedules the tasks that must run."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rocflow.bundle import CONDA_PYTHONPATH, PACKAGE_DIRECTORY
from rocflow.console import print_warning
from rocflow.errors import InputError
from rocflow.io.atomic import write_atomically
from rocflow.workflow.execution.task_cache import delete_entries
from rocflow.workflow.execution.tasks import TASK_STEPS
from rocflow.workflow.pass_marker import remove_pass_marker
from rocflow.workflow.planning.freshness import compute_config_fingerprint
from rocflow.workflow.planning.plan import Plan, save_plan
from rocflow.workflow.planning.planner import build_plan
from rocflow.workflow.run_options import load_run_options
from rocflow.workflow.state import STATE
from rocflow.workflow.steps.common.scores import cache_table_scores


def run_plan(schedule_path: Path) -> None:
    """Build a plan from the saved `RunOptions`, and write the plan's schedule to `schedule_path`.

    First delete `results/passed`, `STATE.run_directory` and the previous run's job logs. Under
    `--sdm conda`, also create a symlink through which jobs in conda environments import the rocflow
    package. Raise InputError if the config or an input file is invalid.
    """
    options = load_run_options()
    remove_pass_marker(options.config.results)
    shutil.rmtree(STATE.run_directory, ignore_errors=True)
    for step in TASK_STEPS:
        shutil.rmtree(STATE.log_directory / step, ignore_errors=True)
    if options.uses_conda:
        with write_atomically(CONDA_PYTHONPATH / "rocflow") as link_path:
            link_path.symlink_to(PACKAGE_DIRECTORY)
    # This precedes the plan, so that a file that is added meanwhile makes the results stale.
    config_fingerprint = ""
    with suppress(InputError):  # `build_plan` meets the same error, and reports it with any others
        config_fingerprint = compute_config_fingerprint(options)
    plan = replace(build_plan(options), config_fingerprint=config_fingerprint)
    publish_plan(plan, schedule_path)


def publish_plan(plan: Plan, schedule_path: Path) -> None:
    """Save `plan` for the jobs to load, and write the plan's schedule to `schedule_path`.

    First print `plan.notes`, delete the cache files in `plan.stale_paths`, and call
    `cache_table_scores` to cache the precomputed scores that come from tables.
    """
    for note in plan.notes:
        print_warning(note)
    delete_entries(plan.stale_paths)
    cache_table_scores(plan)
    save_plan(schedule_path, plan)
