"""Builds the table of version history for `rocflow history` and `rocflow.load`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from rocflow.errors import InputError
from rocflow.records import NO_ESTIMATE
from rocflow.stats.settings import HEADLINE_METRICS
from rocflow.store.history import read_history
from rocflow.store.log_records import HistoryEntry
from rocflow.store.parameters import collect_column_names, flatten_parameters
from rocflow.store.redaction import redact_value
from rocflow.store.repository import ResultsRepository

VersionStatus = Literal["latest", "earlier", "removed"]

_UNRECORDED_DESCRIPTION = "not recorded: stored by a run that did not reach its end"
_LEADING_COLUMNS = (
    *("time", "dataset", "model", "version", "status", "series", "step", "changed"),
    *("rows", "positives", "parts", "chosen"),
    *("roc_auc", "roc_auc_low", "roc_auc_high", *HEADLINE_METRICS[1:]),
)


def load_full_history(repository: ResultsRepository) -> list[HistoryEntry]:
    """Return the logged history, oldest first, followed by the stored versions that the log lacks.

    A version is missing from the log if the run that stored it was interrupted.
    """
    entries = read_history(repository)
    recorded_keys = {entry.key for entry in entries}
    unrecorded_manifests = [
        repository.open_version(directory).manifest
        for directory in repository.list_version_directories()
        if directory.parts[-3:] not in recorded_keys
    ]
    unrecorded_manifests.sort(key=lambda manifest: manifest.created)
    unrecorded_entries = [
        HistoryEntry(
            time=manifest.created,
            dataset=manifest.dataset,
            model=manifest.model,
            version=manifest.version,
            changed=_UNRECORDED_DESCRIPTION,
            headline=manifest.headline,
            series=manifest.series,
            step=manifest.step,
            params=redact_value(manifest.params),
        )
        for manifest in unrecorded_manifests
    ]
    return entries + unrecorded_entries


def get_version_status(repository: ResultsRepository, entry: HistoryEntry) -> VersionStatus:
    """Return the status of the version in `entry`: "removed", "latest" or "earlier".

    The status is "removed" if the version's directory does not exist in `repository`. Otherwise the
    status is "latest" if the model's `latest` link points to the version, and "earlier" if not.
    """
    if not repository.root_directory.joinpath(*entry.key).is_dir():
        return "removed"
    if repository.get_latest_version_id(entry.dataset, entry.model) == entry.version:
        return "latest"
    return "earlier"


def build_history_table(
    repository: ResultsRepository, entries: Sequence[HistoryEntry]
) -> dict[str, list[Any]]:
    """Return a table with one row for each of `entries`, as lists of cells by column name.

    The columns are `_LEADING_COLUMNS`, then any other metrics of the entries, then one column for
    each value in `meta` and `params`, such as `meta.lr`, and finally `notes`. A cell is None if the
    version has no such value, and NaN if a metric is undefined.
    """
    parameter_rows = [flatten_parameters(entry.meta, entry.params) for entry in entries]
    rows = [
        _build_row(repository, entry) | parameters
        for entry, parameters in zip(entries, parameter_rows, strict=True)
    ]
    metric_names = collect_column_names([entry.headline for entry in entries])
    parameter_names = sorted(collect_column_names(parameter_rows))
    column_names = dict.fromkeys([*_LEADING_COLUMNS, *metric_names, *parameter_names, "notes"])
    return {name: [row.get(name) for row in rows] for name in column_names}


def _build_row(repository: ResultsRepository, entry: HistoryEntry) -> dict[str, Any]:
    """Return the cells of the history table's row for `entry`, by column name.

    The columns for the individual values in `meta` and `params` are not included. The cells `rows`,
    `positives`, `parts` and `chosen` come from the version's manifest, so they are omitted if the
    version is deleted or damaged.
    """
    auc = entry.headline.get("roc_auc", NO_ESTIMATE)
    row: dict[str, Any] = {metric: estimate.value for metric, estimate in entry.headline.items()}
    row |= vars(entry)
    row |= {
        "status": get_version_status(repository, entry),
        "roc_auc_low": auc.low,
        "roc_auc_high": auc.high,
        "notes": "; ".join(note.text for note in entry.notes) or None,
    }
    with suppress(InputError):  # A damaged version still has a row, from its log entry alone.
        if version := repository.get_version(*entry.key):
            manifest = version.manifest
            row |= {
                "rows": manifest.rows,
                "positives": manifest.positives,
                "parts": len(manifest.parts),
                "chosen": manifest.chosen_member,
            }
    return row
