"""The `gates` rule, which fails the run if `summarise` recorded a failed model or gate."""

import sys
from pathlib import Path

from rocflow.console import print_failures
from rocflow.workflow.state import STATE
from rocflow.workflow.steps.common.conclusion import load_conclusion, replay_conclusion


def run_gates(conclusion_path: Path) -> None:
    """Print the failures recorded at `conclusion_path` and exit with status 1, if there are any.

    A failure is a model that could not be evaluated, or a gate that stops the run. If an earlier
    Snakemake invocation wrote the file, that invocation's summary is printed before the failures.
    """
    conclusion = load_conclusion(conclusion_path)
    if conclusion.failures:
        replay_conclusion(conclusion, STATE.log_directory / "gates.log")
        print_failures(conclusion.failures)
        STATE.error_reported.touch()
        sys.exit(1)
