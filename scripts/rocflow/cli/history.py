"""The `rocflow history` command, which lists the stored versions."""

import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rocflow.cli.options import open_repository
from rocflow.config.references import format_suggestion
from rocflow.console import print_line
from rocflow.errors import InputError
from rocflow.records import NO_ESTIMATE
from rocflow.store.csv_tables import serialize_rows
from rocflow.store.event_log import EventLog
from rocflow.store.history_table import build_history_table, load_full_history
from rocflow.store.log_records import HistoryEntry
from rocflow.store.parameters import (
    collect_column_names,
    find_differing_columns,
    flatten_parameters,
    format_parameter_value,
)
from rocflow.store.repository import ResultsRepository
from rocflow.terminal import format_estimate, format_table, truncate_middle

_MAX_PARAMETER_COLUMNS = 12  # of `meta` and `params` together


def run_history(options: Namespace) -> None:
    """Print the history of the stored versions, newest first, as a table or as CSV (`--csv`).

    `options.model` selects one model or series. `options.where` holds KEY=VALUE conditions on the
    versions' metadata and parameters. Raises `InputError` for an unknown model, and for a condition
    that has no "=" or has an unknown key.
    """
    repository = open_repository(options)
    entries = load_full_history(repository)[::-1]
    if options.model:
        entries = _filter_by_model(repository, entries, options.model)
    parameter_names = find_differing_columns(
        [flatten_parameters(entry.meta, entry.params) for entry in entries]
    )
    entries = _filter_by_conditions(entries, options.where)
    if options.csv:
        columns = build_history_table(repository, entries)
        rows = zip(*columns.values(), strict=True)
        sys.stdout.buffer.write(
            serialize_rows(columns, (map(_format_csv_cell, row) for row in rows))
        )
    elif entries:
        print_line(_format_history_table(repository, entries, parameter_names))
    else:
        print_line("No version matches.")


def _filter_by_model(
    repository: ResultsRepository, entries: list[HistoryEntry], name: str
) -> list[HistoryEntry]:
    """Return the `entries` of the model or series `name`, which may have a "DATASET/" prefix.

    Raises `InputError` if no entry matches. `repository` is used only in that error's message.
    """

    def get_names(entry: HistoryEntry) -> list[str]:
        prefix = f"{entry.dataset}/" if "/" in name else ""
        names = [entry.model, entry.series] if entry.series else [entry.model]
        return [prefix + entry_name for entry_name in names]

    if matches := [entry for entry in entries if name in get_names(entry)]:
        return matches
    valid_names = dict.fromkeys(entry_name for entry in entries for entry_name in get_names(entry))
    suggestion = format_suggestion(name, valid_names) if valid_names else ""
    raise InputError(
        f'the results directory {repository.root_directory} has no model "{name}"{suggestion}.\n'
        "Run `rocflow history` without MODEL to list all models."
    )


def _filter_by_conditions(
    entries: list[HistoryEntry], conditions: Sequence[str]
) -> list[HistoryEntry]:
    """Return the `entries` that satisfy the KEY=VALUE `conditions` from the `--where` option.

    Each KEY is looked up in an entry's `meta` and `params`. An entry must match every KEY. If a KEY
    is repeated, the entry may match any of the values for that KEY. Raises `InputError` if a
    condition has no "=", or if none of `entries` has the condition's KEY.
    """
    rows = [flatten_parameters(entry.meta, entry.params) for entry in entries]
    column_names = collect_column_names(rows)
    accepted_values: dict[tuple[str, ...], set[object]] = {}
    for condition in conditions:
        key, separator, value = condition.partition("=")
        if not separator:
            raise InputError(
                f'--where "{condition}" has no "=" between a key and a value.\n'
                "Pass --where KEY=VALUE, such as --where lr=0.01."
            )
        matching_columns = tuple(
            name for name in column_names if key in (name, name.partition(".")[2])
        )
        if not matching_columns:
            valid_keys = [name.partition(".")[2] for name in column_names]
            suggestion = format_suggestion(key, valid_keys) if valid_keys else ""
            raise InputError(
                f'--where "{condition}": none of the selected versions has the key "{key}" in its'
                f" `meta` or `params`{suggestion}.\n"
                "Run `rocflow history --csv` to list the keys."
            )
        accepted_values.setdefault(matching_columns, set()).add(_normalize_value(value))

    def is_match(row: Mapping[str, Any]) -> bool:
        return all(
            any(name in row and _normalize_value(row[name]) in values for name in names)
            for names, values in accepted_values.items()
        )

    return [entry for entry, row in zip(entries, rows, strict=True) if is_match(row)]


def _normalize_value(value: Any) -> object:
    """Return a canonical form of `value`, so that equivalent spellings compare equal.

    The following pairs are equivalent: "0.01" and "1e-2", "true" and "True", "null" and "None", and
    "[1, 2]" and "[1,2]". A number with a fractional part is rounded to seven significant digits.
    """
    text = format_parameter_value(value)
    if text.lower() in ("true", "false", "none", "null", "nan"):
        return text.lower().replace("none", "null")
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        number = float(text)
        # Round to float32 precision, because a value such as a learning rate may be logged in it.
        return number if number.is_integer() else float(f"{number:.7g}")
    return text.replace(", ", ",")


def _format_csv_cell(value: Any) -> Any:
    return format_parameter_value(value) if isinstance(value, list | dict) else value


def _format_history_table(
    repository: ResultsRepository, entries: list[HistoryEntry], parameter_names: list[str]
) -> str:
    """Format `entries` as a terminal table of their versions, metrics, changed inputs and notes.

    The metrics are the AUC and the metric by which the last run ranked the models.
    `parameter_names` are keys of `meta` and `params` to show as further columns. A key that none of
    `entries` has is skipped. At most `_MAX_PARAMETER_COLUMNS` keys are shown, and a final line
    counts any others.
    """
    history_columns = build_history_table(repository, entries)
    columns = {
        "time (UTC)": [entry.time[:19].replace("T", " ") for entry in entries],
        "model": [f"{entry.dataset}/{entry.model}" for entry in entries],
        "version": _format_version_cells(entries, history_columns["status"]),
    }
    rank_by = EventLog(repository).last_run.get("evaluation", {}).get("rank_by", "roc_auc")
    for metric, heading in ({rank_by: rank_by} | {"roc_auc": "AUC"}).items():
        columns[heading] = [
            format_estimate(entry.headline.get(metric, NO_ESTIMATE)) for entry in entries
        ]
    if any(count and count > 1 for count in history_columns["parts"]):
        columns["parts"] = [str(count or "-") for count in history_columns["parts"]]
    if any(history_columns["chosen"]):
        columns["chosen"] = [member or "-" for member in history_columns["chosen"]]
    available_names = [name for name in parameter_names if name in history_columns]
    rows = [flatten_parameters(entry.meta, entry.params) for entry in entries]
    for name in available_names[:_MAX_PARAMETER_COLUMNS]:
        columns[name] = [
            truncate_middle(format_parameter_value(row.get(name, "-")), 30) for row in rows
        ]
    columns["changed"] = history_columns["changed"]
    if any(history_columns["notes"]):
        columns["notes"] = [notes or "" for notes in history_columns["notes"]]
    text = format_table(list(columns), zip(*columns.values(), strict=True))
    if omitted_names := available_names[_MAX_PARAMETER_COLUMNS:]:
        text += f"\n  {len(omitted_names):,} more columns differ; --csv gives all."
    return text


def _format_version_cells(entries: Sequence[HistoryEntry], statuses: Sequence[str]) -> list[str]:
    """Return the version id of each of `entries`, with any "(latest)" or "(removed)" suffix.

    `statuses` has one status for each entry. Only "latest" and "removed" give a suffix. A version
    that became the latest more than once has several entries, and only the first of those entries
    gets "(latest)".
    """
    versions = []
    listed_keys = set()
    for entry, status in zip(entries, statuses, strict=True):
        is_marked = status == "removed" or (status == "latest" and entry.key not in listed_keys)
        versions.append(f"{entry.version} ({status})" if is_marked else entry.version)
        listed_keys.add(entry.key)
    return versions
