"""The `all` rule, which prints the last results again if this run computed nothing."""

from pathlib import Path

from rocflow.workflow.state import STATE
from rocflow.workflow.steps.common.conclusion import load_conclusion, replay_conclusion


def run_all(conclusion_path: Path) -> None:
    """Print the run summary at `conclusion_path`, if an earlier Snakemake invocation wrote it.

    In that case the current run computed nothing. Record that fact in the event log, and upload any
    missing versions to MLflow if `tracking.mlflow` is set.
    """
    replay_conclusion(load_conclusion(conclusion_path), STATE.log_directory / "all.log")
