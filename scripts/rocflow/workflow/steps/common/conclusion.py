"""The record that `summarise` leaves for the rules `gates` and `all`, and how it is printed."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from rocflow.console import print_line, print_warning
from rocflow.io.atomic import write_if_changed
from rocflow.store.log_file import record_idle_run
from rocflow.workflow.execution.task_cache import save_json
from rocflow.workflow.state import STATE


@dataclass(frozen=True, kw_only=True)
class Conclusion:
    """The terminal summary and the failures of one run."""

    invocation_id: str  # of the run that wrote it
    results: str  # the results directory; `pass_marker` reads this key, also from older releases
    model_count: int
    summary_text: str
    warnings: list[str]
    failures: list[tuple[str, str]]  # the label and cause of each failed model and stopping gate
    uses_mlflow: bool


def save_conclusion(path: Path, conclusion: Conclusion) -> None:
    """Write `conclusion` to `path` as JSON, atomically."""
    save_json(path, asdict(conclusion))


def load_conclusion(path: Path) -> Conclusion:
    """Read the conclusion that `save_conclusion` wrote to `path`."""
    return Conclusion(**json.loads(path.read_bytes()))


def print_conclusion(conclusion: Conclusion, log_path: Path, elapsed_seconds: float | None) -> None:
    """Print the summary and warnings of `conclusion`, and also write that text to `log_path`.

    Then print a final line with the results directory and the run's duration, `elapsed_seconds`. If
    `elapsed_seconds` is None, that line says "Nothing has changed." in place of the duration.
    """
    log_text = "\n".join([conclusion.summary_text, *conclusion.warnings, ""])
    write_if_changed(log_path, log_text.encode(errors="backslashreplace"))
    print_line(conclusion.summary_text)
    for warning in conclusion.warnings:
        print_warning(warning)
    status = "Nothing has changed." if elapsed_seconds is None else f"Took {elapsed_seconds:.1f} s."
    directory = conclusion.results
    print_line(f"\n{status} The results are in {directory}; open {directory}/report.html.")


def replay_conclusion(conclusion: Conclusion, log_path: Path) -> None:
    """Print the run summary in `conclusion` again, if an earlier Snakemake invocation wrote it.

    In that case, also write the summary to `log_path`, record in the event log that this run
    computed nothing, and upload any missing versions to MLflow if `tracking.mlflow` is set.
    """
    if conclusion.invocation_id == STATE.invocation_id.read_text():
        return
    record_idle_run(Path(conclusion.results), model_count=conclusion.model_count)
    if conclusion.uses_mlflow:
        _sync_mlflow()
    print_conclusion(conclusion, log_path, elapsed_seconds=None)


def _sync_mlflow() -> None:
    """Upload the stored versions that the configured MLflow store lacks, and print any warnings."""
    from rocflow.store import mlflow_sync
    from rocflow.store.repository import ResultsRepository
    from rocflow.workflow.run_options import load_run_options

    config = load_run_options().config
    assert config.tracking.mlflow
    repository = ResultsRepository(config.results)
    for warning in mlflow_sync.sync_versions(repository, config.tracking.mlflow):
        print_warning(warning)
