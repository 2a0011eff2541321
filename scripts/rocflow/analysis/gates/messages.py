"""Formats a gate's rule and the sentences that explain its verdict.

This text is stored in gates.csv and in the event log.
"""

import math
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime

from rocflow.analysis.gates.criteria import negate_estimate
from rocflow.analysis.views import VersionView
from rocflow.config.schema import LEAK_SLICE_NAME, GateConfig
from rocflow.formatting import format_list, join_list
from rocflow.records import Estimate
from rocflow.stats.operating_points import get_rule_name
from rocflow.stats.settings import OperatingPoint
from rocflow.store.event_log import EventLog
from rocflow.store.log_records import ModelResult, format_against_rule
from rocflow.store.version import Version


def format_gate_rule(gate: GateConfig) -> str:
    """Return the condition that `gate` tests as text, such as "at_least 0.9, class cat".

    The text includes the gate's average, class, slice and operating point if they are set, but not
    the metric's name.
    """
    if gate.against:
        terms = [format_against_rule(gate.against), f"margin {gate.margin:g}"]
    elif gate.at_least is not None:
        terms = [f"at_least {gate.at_least:g}"]
    else:
        terms = [f"at_most {gate.at_most:g}"]
    if gate.average:
        terms.append(gate.average)
    if gate.class_:
        terms.append(f"class {gate.class_}")
    if gate.slice:
        terms.append(f"slice {gate.slice}")
    if gate.at:
        terms.append(f"at {get_rule_name(gate.at)}")
    return ", ".join(terms)


def format_estimate(estimate: Estimate, significant_digits: int = 3) -> str:
    """Format the value and confidence interval of `estimate` as "0.91 (0.88 to 0.94)".

    Each number is rounded to `significant_digits` significant digits. If the lower confidence limit
    is NaN, the text has the form "0.91, with no interval".
    """
    number_format = f".{significant_digits}g"
    value = format(estimate.value, number_format)
    if math.isnan(estimate.low):
        return f"{value}, with no interval"
    return f"{value} ({estimate.low:{number_format}} to {estimate.high:{number_format}})"


def format_reference_name(version: Version, reference_version: Version) -> str:
    """Return the name by which a message about `version` refers to `reference_version`.

    If the versions belong to different models, the name is the model name of `reference_version`.
    Otherwise the name gives the creation date of `reference_version`, as in "its version of 3 May".
    The year is added if the two versions were created in different years.
    """
    if reference_version.manifest.model != version.manifest.model:
        return reference_version.manifest.model
    reference_time = datetime.fromisoformat(reference_version.manifest.created)
    name = f"its version of {reference_time.day} {reference_time:%B}"
    if reference_time.year != datetime.fromisoformat(version.manifest.created).year:
        name += f" {reference_time.year}"
    return name


def describe_comparison(
    model: str, reference_name: str, metric_label: str, improvement: Estimate, verdict: str
) -> str:
    """Return a sentence that says by how much `model` differs from a reference version.

    `reference_name` and `metric_label` are the names to display for the reference version and the
    metric. `improvement` is the difference in the metric, and is positive if `model` is better.
    `verdict` is "pass", "fail" or "inconclusive".

    The sentence says "is worse than" if `verdict` is "fail", and "is better than" if the whole
    confidence interval is above zero. Otherwise the sentence says "is behind" or "is ahead of". If
    the difference is zero or NaN, the sentence says that the values are the same or cannot be
    compared.
    """
    if math.isnan(improvement.value):
        return f"{model} cannot be compared with {reference_name} in {metric_label}."
    if improvement.value == 0:
        return f"{model} has the same {metric_label} as {reference_name}."
    if verdict == "fail":
        relation = "is worse than"
    elif improvement.low > 0:
        relation = "is better than"
    elif improvement.value < 0:
        relation = "is behind"
    else:
        relation = "is ahead of"
    magnitude = negate_estimate(improvement) if improvement.value < 0 else improvement
    amount = format_estimate(magnitude, significant_digits=2)
    return f"{model} {relation} {reference_name} by {amount} in {metric_label}."


def describe_excluded_rows(view: VersionView, *versions: Version) -> str:
    """Return a sentence that says which kind of leaking rows a gate excluded from `versions`.

    `view` is the `VersionView` that selects the gate's rows. The sentence names either the groups
    that have training rows, or the duplicates of training rows. Returns "" if `view` excludes no
    rows from any of `versions`.
    """
    leaking_versions = [version for version in versions if view.has_excluded_rows(version)]
    if not leaking_versions:
        return ""
    has_seen_groups = any(
        len(version.manifest.slices[LEAK_SLICE_NAME]) > 1 for version in leaking_versions
    )
    if has_seen_groups and not view.includes_seen_groups:
        return "Only the groups without training rows were evaluated (group-leak)."
    return "Duplicates of training rows were excluded."


def describe_missing_row(gate: GateConfig, version: Version) -> str:
    """Return the error message for a `gate` whose row is not in the metrics.csv of `version`.

    If the gate sets `slice`, the message lists the slices that `version` has. Otherwise, if the
    gate sets `class`, the message lists the classes.
    """
    manifest = version.manifest
    valid_values = ""
    if gate.slice:
        slice_names = [
            f"{column}={category}"
            for column, categories in manifest.slices.items()
            for category in categories
        ]
        if slice_names:
            valid_values = f" Its slices are {format_list(slice_names)}."
    elif gate.class_:
        valid_values = f" Its classes are {format_list(manifest.layout.classes)}."
    return (
        f"metrics.csv of dataset {manifest.dataset} has no row for the gate {gate.metric}"
        f" {format_gate_rule(gate)}.{valid_values} Set the gate's `class`, `average` and `slice` to"
        " values in that file, or set its `dataset` to a dataset that has them."
    )


def describe_ambiguous_threshold(version: Version, metric_label: str, point: OperatingPoint) -> str:
    """Return the error message for a gate that does not say which decision threshold to use.

    The message says that the metric named `metric_label` would be evaluated at the default
    threshold of `version`, although the config has `operating_points`. The message suggests setting
    the gate's `at` key to the operating point `point`.
    """
    rates = [f"{name}: {rate}" for name, rate in asdict(point).items() if rate is not None]
    return (
        f"The config has `operating_points`, but {version.manifest.model}'s {metric_label} would be"
        f" evaluated at the default threshold. Add `at: {{{rates[0]}}}` to the gate, or set the"
        " model's `threshold`."
    )


def format_accept_hint(version: Version) -> str:
    """Return a sentence that suggests running `rocflow accept` for the model of `version`."""
    quoted_name = shlex.quote(f"{version.manifest.dataset}/{version.manifest.model}")
    return f"If the change is intended, run `rocflow accept {quoted_name}`."


def describe_removed_models(event_log: EventLog, model_results: Sequence[ModelResult]) -> str:
    """Return a message that names the datasets, models and series removed from the config.

    A name counts as removed if it has a history in `event_log` but is not in `model_results`, the
    results of the current run. The cause may be a rename. The most recently updated name is listed
    first, and models that `rocflow.log` stored are ignored. Returns "" if nothing was removed.
    """
    # Each member of a grid has its own history, whereas the members of a file pattern share one.
    grid_keys = {(result.dataset, result.series) for result in model_results if result.is_grid}
    series_keys = {(result.dataset, result.series) for result in model_results if result.series}
    model_keys = {result.model_key for result in model_results}
    current_keys = (series_keys - grid_keys) | model_keys | event_log.logged_models
    current_datasets = {result.dataset for result in model_results}

    removed_labels: dict[str, None] = {}
    for entry in reversed(event_log.history):
        is_grid_member = (entry.dataset, entry.series) in grid_keys
        name = entry.series if entry.series and not is_grid_member else entry.model
        if (entry.dataset, name) in current_keys or (entry.dataset, entry.model) in current_keys:
            continue
        label = f"dataset {entry.dataset}"
        if entry.dataset in current_datasets:
            label = f"model {name} on {label}"
        removed_labels[label] = None
    if not removed_labels:
        return ""
    label_list = join_list(list(removed_labels))
    return (
        f"The config no longer has {label_list}. If that was a rename, the history is still under"
        " the old name."
    )
