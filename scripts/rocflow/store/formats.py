"""Converts data in older storage formats to the current one, as it is read.

Stored files are never rewritten. The current format is `log_file.FORMAT`. Format 2 needs no
conversion, because the keys that it lacks have defaults, so everything here concerns format 1.
"""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rocflow.records import SINGLE_PART, Estimate, Table
from rocflow.store.log_records import Criterion, ModelKey, Verdict
from rocflow.store.manifest import Manifest, compute_inputs_key
from rocflow.store.redaction import redact_value

if TYPE_CHECKING:
    from rocflow.store.repository import ResultsRepository
    from rocflow.store.version import Version

_FORMAT_1_TEXT_COLUMNS = (
    *("metric", "average", "class", "slice", "method", "check", "message", "rule"),
    *("actual", "predicted", "outcome"),
)
_FORMAT_1_LOWER_IS_BETTER_METRICS = ("log_loss", "brier")
_FORMAT_1_RULE_SCOPE_PATTERN = re.compile(
    r"(?:, (macro|micro|weighted|ovo))?(?:, class (.*?))?(?:, slice (.*))?$"
)


def migrate_manifest(document: dict[str, Any]) -> dict[str, Any]:
    """Return `document`, a parsed manifest.json, with the keys that `Manifest` requires.

    If the document is in storage format 1, a converted copy is returned, whose `format` key is
    still 1. A document in any other format is returned unchanged.
    """
    if document["format"] != 1:
        return document
    migrated = dict(document)
    migrated["inputs_key"] = compute_inputs_key(document["ingredients"])
    migrated["scoring"] = document["scoring"] | {"scores_key": migrated.pop("scores_key")}
    thresholds = document["reading"]["thresholds"]
    migrated["parts"] = [
        {"id": SINGLE_PART._asdict(), "rows": document["rows"], "thresholds": thresholds}
    ]
    migrated["text_columns"] = {
        file_name.removesuffix(".csv"): list(_FORMAT_1_TEXT_COLUMNS)
        for file_name in document["outputs"]
        if file_name.endswith(".csv")
    }
    return migrated


def migrate_table(manifest: Manifest, table_name: str, table: Table) -> Table:
    """Return `table`, read from the file `table_name`.csv, in the current storage format.

    `manifest` is the manifest of the table's version. Only the table `metrics` of storage format 1
    is converted, and any other table is returned unchanged. In format 1, the column `rows` of a
    per-class metric has the number of positive rows. That number is moved to the column
    `positives`, and `rows` is set to the row count of the slice.
    """
    if manifest.format != 1 or table_name != "metrics":
        return table
    class_row_mask = table["class"] != ""
    row_counts_by_slice = dict(
        zip(table["slice"][~class_row_mask], table["rows"][~class_row_mask], strict=True)
    )
    return table | {
        "rows": np.array([row_counts_by_slice.get(name, np.nan) for name in table["slice"]]),
        "positives": np.where(class_row_mask, table["rows"], np.nan),
    }


def has_legacy_inputs(manifest: Manifest) -> bool:
    """Return whether `manifest` is in storage format 1, which structured its inputs differently.

    The `version_inputs` of such a manifest cannot be compared with those of a current manifest.
    Only the file digests in `manifest.inputs` can be compared.
    """
    return manifest.format == 1


def has_legacy_figures(manifest: Manifest) -> bool:
    """Return whether `manifest` is in storage format 1, whose figures a report must redraw.

    The legends of those figures wrongly give the number of positive rows as the sample size n.
    """
    return manifest.format == 1


def count_groups(version: Version) -> int | None:
    """Return the number of distinct groups in `version`, or None if its rows have no groups.

    A manifest of format 1 lacks the count, so it is computed from groups.npy.
    """
    if version.manifest.groups or "groups.npy" not in version.manifest.outputs:
        return version.manifest.groups
    return len(np.unique(version.load_array("groups")))


def infer_version_details(manifest: Manifest) -> dict[str, Any]:
    """Return a dictionary with the `series` and the `params` of `manifest`.

    Secrets and absolute paths in `params` are redacted. The dictionary is used in place of the
    version's item in a log entry's `details` list, which storage format 1 did not write.
    """
    return {"series": manifest.series, "params": redact_value(manifest.params)}


def infer_run_models(
    repository: ResultsRepository, recorded_models: Iterable[ModelKey], run_entry: Mapping[str, Any]
) -> list[ModelKey]:
    """Return the (dataset, model) keys of the models that a run may have evaluated.

    `run_entry` is the run's log entry, which in storage format 1 does not list the models.
    `recorded_models` are the models that appear anywhere in the log. The result has
    `recorded_models`, then the models that have a directory in `repository`, then the models that
    failed in the run, without duplicates.
    """
    directories = repository.list_model_directories()
    stored_models = [(directory.parent.name, directory.name) for directory in directories]
    failed_models = [(item["dataset"], item["model"]) for item in run_entry.get("failed", ())]
    return list(dict.fromkeys([*recorded_models, *stored_models, *failed_models]))


def iter_unlogged_verdicts(
    results_directory: Path, run_entry: Mapping[str, Any], latest_versions: Mapping[ModelKey, str]
) -> Iterator[tuple[Verdict, Criterion]]:
    """Yield each verdict in the gates.csv of `results_directory`, with its gate's `Criterion`.

    `run_entry` is the log entry of the last run. Nothing is yielded unless that entry is in storage
    format 1, which did not write verdicts to the log. `latest_versions` has each model's latest
    version id, which becomes the `version` of the model's verdicts. A missing file or a malformed
    row ends the iteration without an error.
    """
    if run_entry.get("format") != 1:
        return
    path = results_directory / "gates.csv"
    with suppress(OSError, ValueError, KeyError), path.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            value, low, high = (float(row[name] or "nan") for name in ("value", "low", "high"))
            verdict = Verdict(
                dataset=row["dataset"],
                model=row["model"],
                metric=row["metric"],
                rule=row["rule"],
                estimate=Estimate(value, math.nan, low, high),
                verdict=row["verdict"],  # type: ignore[arg-type]
                stops=row["stops"] == "True",
                reason=row["reason"],
                version=latest_versions.get((row["dataset"], row["model"])),
            )
            yield verdict, _parse_criterion(verdict)


def _parse_criterion(verdict: Verdict) -> Criterion:
    """Return the `Criterion` that `verdict`, a verdict in storage format 1, tested.

    The average, class and slice are parsed from the text of `verdict.rule`. The criterion's
    `better` field is "lower" for log loss and the Brier score, and "higher" for any other metric.
    """
    better = "lower" if verdict.metric in _FORMAT_1_LOWER_IS_BETTER_METRICS else "higher"
    match = _FORMAT_1_RULE_SCOPE_PATTERN.search(verdict.rule)
    assert match  # Every group is optional.
    average, class_name, slice_name = match.groups()
    return Criterion(verdict.metric, better, average, class_name, slice_name)
