"""The `rocflow diff` command, which compares two stored versions."""

import re
from argparse import Namespace
from collections.abc import Mapping
from math import isnan, nan
from typing import Any

from rocflow.analysis.comparisons import run_paired_test
from rocflow.cli.options import open_repository
from rocflow.console import print_line
from rocflow.records import Difference
from rocflow.stats.comparison import compute_unpaired_difference
from rocflow.stats.settings import MetricId
from rocflow.store.formats import has_legacy_inputs
from rocflow.store.history_table import load_full_history
from rocflow.store.log_records import HistoryEntry
from rocflow.store.manifest import compare_version_inputs
from rocflow.store.parameters import (
    find_differing_columns,
    flatten_parameters,
    format_parameter_value,
)
from rocflow.store.redaction import redact_record
from rocflow.store.version import Version
from rocflow.store.version_lookup import resolve_reference
from rocflow.terminal import (
    format_choice,
    format_estimate,
    format_number,
    format_p_value,
    format_part_counts,
    format_table,
    truncate_middle,
)

_MAX_DETAIL_ROWS = 10  # in addition to each metric's headline row
_MAX_CELL_LENGTH = 100
_ROW_MATCH_DESCRIPTIONS = {"id": "their ids", "x": "their inputs", "number": "their row numbers"}


def run_diff(options: Namespace) -> None:
    """Print what differs between the stored versions `options.old` and `options.new`.

    Both options have the form [DATASET/]MODEL[@VERSION]. The output lists the changed version
    inputs, parameters and metrics, and a significance test if a test is possible. Raises
    `InputError` unless each option matches exactly one version.
    """
    repository = open_repository(options)
    old = repository.open_version(
        resolve_reference(repository, options.old, context_reference=options.new)
    )
    new = repository.open_version(
        resolve_reference(repository, options.new, context_reference=options.old)
    )
    entries_by_key = {entry.key: entry for entry in load_full_history(repository)}
    old_entry = entries_by_key[old.key]
    new_entry = entries_by_key[new.key]
    sections = [
        f"A: {_describe_version(old, old_entry)}\nB: {_describe_version(new, new_entry)}",
        _format_changed_inputs(old, new),
        _format_changed_parameters(old_entry, new_entry),
        _format_changed_metrics(old, new),
        _format_significance_test(old, new),
    ]
    print_line("\n\n".join(filter(None, sections)))


def _describe_version(version: Version, entry: HistoryEntry) -> str:
    """Format a line that identifies `version`, followed by a line for each note in `entry`.

    The first line has the version's name, creation time and row count, and any fold and seed
    counts. It also has any series member or thresholds that were selected with the config key
    `choose_on`.
    """
    manifest = version.manifest
    details = [
        version.name,
        f"stored {manifest.created}",
        f"{manifest.rows:,} rows",
        format_part_counts(manifest),
        format_choice(manifest),
    ]
    notes = (f"\n   note of {note.time[:10]}: {note.text}" for note in entry.notes)
    return ", ".join(filter(None, details)) + "".join(notes)


def _format_input_value(value: Any) -> str:
    """Format the `value` of a version input for a table cell, or return "-" if `value` is None.

    SHA-256 digests are abbreviated to 12 characters. Text that is still longer than
    `_MAX_CELL_LENGTH` characters has its middle replaced by "...".
    """
    if isinstance(value, dict) and list(value) == ["sha256"]:
        value = value["sha256"]
    text = "-" if value is None else format_parameter_value(value)
    return truncate_middle(re.sub("([0-9a-f]{12})[0-9a-f]{52}", r"\1", text), _MAX_CELL_LENGTH)


def _format_changed_inputs(old: Version, new: Version) -> str:
    """Format a table of the version inputs that differ between `old` and `new`.

    Secrets are redacted before the comparison. If exactly one of the versions stores its inputs in
    the legacy format, only the format numbers and the input files are compared. The model's
    `params` are never listed, so the result is "" if nothing else differs.

    If the redacted inputs are equal, the result is "No input changed." when `old` and `new` are the
    same version, and otherwise "A secret or a path changed.".
    """
    old_inputs, new_inputs = (
        redact_record(version.manifest.version_inputs) for version in (old, new)
    )
    if has_legacy_inputs(old.manifest) != has_legacy_inputs(new.manifest):
        old_inputs, new_inputs = (
            {"rocflow": {"format": manifest.format}, "files": redact_record(manifest.inputs)}
            for manifest in (old.manifest, new.manifest)
        )
    rows = [
        (group, name, *map(_format_input_value, values))
        for group, changed in compare_version_inputs(old_inputs, new_inputs).items()
        for name, values in changed.items()
        if (group, name) != ("model", "params")
    ]
    if rows:
        return "Changed inputs\n" + format_table(("in", "what", "A", "B"), rows)
    if old_inputs != new_inputs:
        return ""
    return "No input changed." if old.key == new.key else "A secret or a path changed."


def _format_changed_parameters(old_entry: HistoryEntry, new_entry: HistoryEntry) -> str:
    """Format a table of the `meta` and `params` values that differ between two history entries.

    `meta` holds the user's metadata for a model, and `params` holds the model's parameters. Returns
    "" if no value differs.
    """
    parameter_sets = [
        flatten_parameters(entry.meta, entry.params) for entry in (old_entry, new_entry)
    ]
    rows = []
    for name in find_differing_columns(parameter_sets):
        texts = (format_parameter_value(parameters.get(name, "-")) for parameters in parameter_sets)
        rows.append((name, *(truncate_middle(text, _MAX_CELL_LENGTH) for text in texts)))
    if not rows:
        return ""
    return "Changed meta and params\n" + format_table(("what", "A", "B"), rows)


def _read_metric_values(version: Version) -> dict[MetricId, float]:
    """Read the metrics table of `version`, and return its non-NaN values by `MetricId`."""
    table = version.load_table("metrics")
    ids = map(
        MetricId, table["metric"], table["average"], table["class"], table["slice"], strict=True
    )
    return {
        metric_id: value
        for metric_id, value in zip(ids, table["value"], strict=True)
        if not isnan(value)
    }


def _format_changed_metrics(old: Version, new: Version) -> str:
    """Format a table of the metric values that differ between `old` and `new`.

    All changed headline values come first. Of the other changed values (other averages, classes and
    slices), the `_MAX_DETAIL_ROWS` with the largest absolute change follow. A final line counts any
    omitted values. Returns "No metric changed." if no value differs.
    """
    old_values = _read_metric_values(old)
    new_values = _read_metric_values(new)

    def get_absolute_change(metric_id: MetricId) -> float:
        if metric_id in old_values and metric_id in new_values:
            return abs(new_values[metric_id] - old_values[metric_id])
        return 0

    headline_ids = []
    detail_ids = []
    for metric_id in old_values | new_values:
        if old_values.get(metric_id) == new_values.get(metric_id):
            continue
        if metric_id == new.get_headline_id(metric_id.metric):
            headline_ids.append(metric_id)
        else:
            detail_ids.append(metric_id)
    if not headline_ids and not detail_ids:
        return "No metric changed."
    detail_ids.sort(key=get_absolute_change, reverse=True)
    rows = []
    for metric_id in headline_ids + detail_ids[:_MAX_DETAIL_ROWS]:
        old_value = old_values.get(metric_id, nan)
        new_value = new_values.get(metric_id, nan)
        class_text = f"class {metric_id.class_}" if metric_id.class_ else ""
        scope = " ".join(filter(None, (metric_id.average, class_text, metric_id.slice)))
        rows.append(
            (
                metric_id.metric,
                scope,
                format_number(old_value, ".4f"),
                format_number(new_value, ".4f"),
                format_number(new_value - old_value, "+.4f"),
            )
        )
    text = "Changed metrics\n" + format_table(("metric", "of", "A", "B", "B - A"), rows)
    if omitted_count := len(detail_ids[_MAX_DETAIL_ROWS:]):
        text += f"\n  and {omitted_count:,} smaller changes in averages, classes and slices"
    return text


def _format_significance_test(old: Version, new: Version) -> str:
    """Run a paired test of the metrics of `new` minus those of `old`, and format the results.

    The test uses the validation rows that both versions have. If the rows cannot be paired, the
    result is `_format_unpaired_test(old, new)`.
    """
    test = run_paired_test(new, old)
    if test is None:
        return _format_unpaired_test(old, new)
    row_count = test.shared_case_count
    if row_count == old.manifest.rows == new.manifest.rows:
        rows_text = f"the same {row_count:,} rows"
    else:
        identifier = _ROW_MATCH_DESCRIPTIONS[test.matched_by]
        rows_text = f"the {row_count:,} rows that both have, matched by {identifier}"
    is_grouped = "groups.npy" in new.manifest.outputs
    grouping_text = "in B's groups" if is_grouped else "taken as independent"
    if "days.npy" in new.manifest.outputs:
        grouping_text += " unless days differ"
    table = _format_difference_table(test.differences, new.get_settings().confidence)
    return f"Paired test on {rows_text}, {grouping_text}\n{table}"


def _format_unpaired_test(old: Version, new: Version) -> str:
    """Format a note that no paired test is possible, followed by a table of unpaired tests.

    Each test is of a headline metric of `new` minus the same metric of `old`. A metric is tested
    only if both versions have a confidence interval for it. If the versions have different numbers
    of classes, only the note is returned.
    """
    heading = "No paired test: A and B do not have the same validation rows and labels."
    if len(old.manifest.layout.classes) != len(new.manifest.layout.classes):
        return heading
    confidence = new.get_settings().confidence
    differences = {}
    for metric, new_estimate in new.manifest.headline.items():
        old_estimate = old.get_headline_estimate(metric)
        if not isnan(new_estimate.low + old_estimate.low):
            differences[metric] = compute_unpaired_difference(
                new_estimate, old_estimate, confidence
            )
    table = _format_difference_table(differences, confidence)
    return f"{heading}\nUnpaired test, in which the data may be the cause of a difference\n{table}"


def _format_difference_table(differences: Mapping[str, Difference], confidence: float) -> str:
    rows = [
        (metric, format_estimate(difference, "+.4f"), format_p_value(difference.p_value))
        for metric, difference in differences.items()
    ]
    return format_table(("metric", f"B - A [{100 * confidence:g}%]", "p"), rows)
