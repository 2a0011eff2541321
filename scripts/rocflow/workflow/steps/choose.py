"""The `choose` checkpoint, which applies `choose_on` and schedules the other datasets."""

from pathlib import Path

from rocflow.workflow.planning.fingerprints import verify_unchanged
from rocflow.workflow.planning.plan import load_plan
from rocflow.workflow.planning.planner import build_plan
from rocflow.workflow.planning.selection import make_choices
from rocflow.workflow.steps.plan import publish_plan


def run_choose(schedule_path: Path, chosen_schedule_path: Path) -> None:
    """Select series members and thresholds on the `choose_on` dataset, and plan the other datasets.

    `schedule_path` is the output of `plan`, and the new schedule is written to
    `chosen_schedule_path`. Raise InputError if an input file has changed since the first plan.
    """
    first_plan = load_plan(schedule_path)
    first_plan.wait_for_versions()
    with verify_unchanged(first_plan.fingerprints):
        plan = build_plan(first_plan.options, make_choices(first_plan))
    publish_plan(plan, chosen_schedule_path)
