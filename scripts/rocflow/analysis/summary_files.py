"""Writes summary.csv, comparison.csv, gates.csv and history.csv in the results directory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple

from rocflow.analysis.run_summary import RunSummary
from rocflow.io.atomic import write_if_changed
from rocflow.records import Estimate
from rocflow.stats.comparison import COMPARISON_COLUMNS
from rocflow.stats.settings import HEADLINE_METRICS
from rocflow.store.csv_tables import serialize_rows
from rocflow.store.log_file import lock_log
from rocflow.store.log_records import HistoryEntry, ModelResult, Verdict
from rocflow.store.repository import ResultsRepository

Row = dict[str, object]

_HEADLINE_COLUMNS = ("roc_auc", "roc_auc_low", "roc_auc_high", *HEADLINE_METRICS[1:])
_SUMMARY_COLUMNS = (
    *("dataset", "model", "version", "status", "rows", *_HEADLINE_COLUMNS),
    *("positive", "roc_auc_unseen", "error"),
    *("threshold", "chosen", "could_be_best", "selection_low"),
)
_GATE_COLUMNS = (
    *("dataset", "model", "metric", "rule", "value", "low", "high"),
    *("verdict", "stops", "reason", "against"),
)
_HISTORY_COLUMNS = ("time", "dataset", "model", "version", "changed", *_HEADLINE_COLUMNS)


def write_summary_files(repository: ResultsRepository, summary: RunSummary) -> None:
    """Write summary.csv, comparison.csv, gates.csv and history.csv for `summary` to `repository`.

    The log lock is held while writing, and a file whose content is unchanged is not rewritten.
    """
    contents_by_name = render_summary_files(summary)
    repository.prepare_directory()
    with lock_log(repository.root_directory):
        for file_name, content in contents_by_name.items():
            write_if_changed(repository.root_directory / file_name, content)


def render_summary_files(summary: RunSummary) -> dict[str, bytes]:
    """Return the bytes of summary.csv, comparison.csv, gates.csv and history.csv, by file name."""
    comparison_rows = (
        (row.dataset, row.model, row.against, row.metric, *astuple(row.difference), row.p_adjusted)
        for row in summary.comparisons
    )
    summary_columns = dict.fromkeys([*_SUMMARY_COLUMNS, summary.rank_by])
    summary_rows = [_build_summary_row(result, summary) for result in summary.model_results]
    return {
        "summary.csv": _render_csv(summary_columns, summary_rows),
        "comparison.csv": serialize_rows(COMPARISON_COLUMNS, comparison_rows),
        "gates.csv": _render_csv(_GATE_COLUMNS, map(_build_gate_row, summary.verdicts)),
        "history.csv": render_history_csv(summary.history),
    }


def render_history_csv(history: Sequence[HistoryEntry]) -> bytes:
    """Return the content of history.csv, with one row for each entry of `history`."""
    rows = (vars(entry) | _build_headline_cells(entry.headline) for entry in history)
    return _render_csv(_HISTORY_COLUMNS, rows)


def _render_csv(header: Iterable[str], rows: Iterable[Row]) -> bytes:
    """Return `rows` as UTF-8 CSV, with the column names and column order in `header`.

    Each row maps column names to values. A cell is empty if the row does not have that column.
    """
    return serialize_rows(header, (map(row.get, header) for row in rows))


def _build_headline_cells(headline: Mapping[str, Estimate]) -> Row:
    """Return the CSV cells, by column name, for `headline`, a version's estimates by metric name.

    The cells are the value of each metric in `HEADLINE_METRICS`, and the confidence limits of the
    ROC AUC as `roc_auc_low` and `roc_auc_high`.
    """
    auc = headline["roc_auc"]
    cells: Row = {metric: headline[metric].value for metric in HEADLINE_METRICS}
    return cells | {"roc_auc_low": auc.low, "roc_auc_high": auc.high}


def _build_summary_row(result: ModelResult, summary: RunSummary) -> Row:
    """Return the row of summary.csv for `result`, as cells by column name.

    The row of a failed model has only its dataset, name, status and error.
    """
    row: Row = {"dataset": result.dataset, "model": result.model}
    if result.version is None:
        return row | {"status": "failed", "error": result.error}
    manifest = result.version.manifest
    # The threshold cell stays empty if the labels or the parts have different thresholds.
    thresholds = {value for part in manifest.parts for value in part.thresholds or (None,)}
    row |= _build_headline_cells(manifest.headline)
    row |= {
        summary.rank_by: result.version.get_headline_estimate(summary.rank_by).value,
        "version": manifest.version,
        "status": "ok",
        "rows": manifest.rows,
        "positive": manifest.layout.positive_name,
        "roc_auc_unseen": manifest.unseen.value if manifest.unseen else None,
        "threshold": thresholds.pop() if len(thresholds) == 1 else None,
        "chosen": manifest.chosen_member,
    }
    if selection := summary.selection.get(result.model_key):
        row |= {"could_be_best": selection.could_be_best, "selection_low": selection.low}
    return row


def _build_gate_row(verdict: Verdict) -> Row:
    """Return the row of gates.csv for `verdict`."""
    reference_name = "@".join(verdict.against) if verdict.against else None
    return vars(verdict) | vars(verdict.estimate) | {"against": reference_name}
