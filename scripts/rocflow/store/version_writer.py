"""Writes a new version atomically, for both the workflow and `rocflow.log`."""

import hashlib
import json
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rocflow import __version__
from rocflow.config.schema import LEAK_SLICE_NAME, UNSEEN_SLICE
from rocflow.io.atomic import make_temporary_path, sync_to_disk
from rocflow.records import (
    NO_ESTIMATE,
    Estimate,
    Finding,
    Part,
    ScoreLayout,
    Table,
    build_findings_table,
)
from rocflow.stats.settings import HEADLINE_METRICS, get_headline_id
from rocflow.stats.tables import find_estimate
from rocflow.store.arrays import Array, concatenate_arrays, find_unique_row_positions, pack_parts
from rocflow.store.csv_tables import (
    convert_table_to_records,
    get_text_column_names,
    serialize_table,
)
from rocflow.store.hard_links import DeduplicatingWriter
from rocflow.store.log_file import FORMAT, get_timestamp
from rocflow.store.manifest import (
    CaseSource,
    Manifest,
    StoredPart,
    VersionInputs,
    compute_inputs_key,
    compute_version_id,
    serialize_manifest,
)
from rocflow.store.redaction import redact_path, redact_record
from rocflow.store.repository import ResultsRepository
from rocflow.store.version import MANIFEST_FILE_NAME, Version

if TYPE_CHECKING:
    from rocflow.stats.evaluation import Evaluation

# If the metrics table has more rows than this, metrics.json omits the rows of its slices.
MAX_JSON_ROW_COUNT = 20_000


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """The inputs and runtime metadata of a model's scores, before secrets and paths are redacted.

    The fields have the same meaning as in `Manifest`.
    """

    dataset: str
    model: str
    version_inputs: VersionInputs
    dataset_row_count: int
    series: str | None = None
    inputs: Mapping[str, str] = field(default_factory=dict)  # SHA-256 by path
    input_schema: Mapping[str, Any] = field(default_factory=dict)
    cases_from: CaseSource | None = None
    runtime_info: Mapping[str, Any] = field(default_factory=dict)
    libraries: Mapping[str, str] = field(default_factory=dict)
    timings: Mapping[str, float] = field(default_factory=dict)
    chosen: Mapping[str, Any] | None = None
    step: int | float | None = None
    scoring: Mapping[str, Any] = field(default_factory=dict)  # stored without redaction

    @property
    def version(self) -> str:
        """The version id, which is a hash of the unredacted `version_inputs`."""
        return compute_version_id(self.version_inputs)


def publish_version(
    repository: ResultsRepository,
    provenance: Provenance,
    parts: Sequence[Part],
    evaluation: Evaluation,
    figures: Mapping[str, bytes],
) -> Version:
    """Store a new version in `repository`, and return it.

    `provenance` has the version's inputs, which determine its id. `parts` has the labels and
    scores, `evaluation` has the metric tables and findings, and `figures` has the content of each
    image by file name. If a version with that id already exists, it is returned and nothing is
    written. Neither the model's `latest` link nor the event log is updated.
    """
    model_directory = repository.root_directory / provenance.dataset / provenance.model
    version_directory = model_directory / provenance.version
    if version_directory.is_dir():
        return repository.open_version(version_directory)
    repository.prepare_directory()
    findings = tuple(
        replace(finding, message=redact_record(finding.message, provenance.version_inputs))
        for finding in evaluation.findings
    )
    tables = evaluation.tables | {"findings": build_findings_table(findings)}
    arrays = pack_parts(parts)
    files: dict[str, bytes | Array] = {f"{name}.npy": array for name, array in arrays.items()}
    files |= {f"{name}.csv": serialize_table(table) for name, table in tables.items()}
    files |= {"metrics.json": _serialize_metrics(tables["metrics"]), **figures}
    manifest = _build_manifest(repository, provenance, parts, arrays, tables, findings)
    with repository.lock_publishing():
        _write_version_directory(version_directory, manifest, files)
    return repository.open_version(version_directory)


def _write_version_directory(
    version_directory: Path, manifest: Manifest, files: Mapping[str, bytes | Array]
) -> None:
    """Atomically create `version_directory` with `manifest` and `files`.

    `files` has the content of each file by file name. The files are written to a temporary
    directory, which is synced to disk and then renamed. The SHA-256 of each file is stored in the
    manifest's `outputs`. If another process stored the same version first, the existing directory
    is kept and no error is raised.
    """
    temporary_directory = make_temporary_path(version_directory)
    writer = DeduplicatingWriter(version_directory.parent)
    temporary_directory.mkdir(parents=True)
    try:
        digests = {
            file_name: writer.write_file(temporary_directory / file_name, files[file_name])
            for file_name in sorted(files)
        }
        manifest_content = serialize_manifest(replace(manifest, outputs=digests))
        (temporary_directory / MANIFEST_FILE_NAME).write_bytes(manifest_content)
        for path in [*temporary_directory.iterdir(), temporary_directory]:
            sync_to_disk(path)
        temporary_directory.rename(version_directory)
        sync_to_disk(version_directory.parent)
    except OSError:
        # If the manifest exists, another process has stored the same version concurrently.
        if not (version_directory / MANIFEST_FILE_NAME).exists():
            raise
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def has_same_results(version: Version, parts: Sequence[Part], evaluation: Evaluation) -> bool:
    """Return whether `version` stores the same results as `parts` and `evaluation`.

    Arrays and tables must be equal up to rounding error, and the findings must be from the same
    checks. A version in an older storage format never matches.
    """
    manifest = version.manifest
    arrays = pack_parts(parts)
    expected_file_names = {f"{name}.npy" for name in arrays}
    expected_file_names |= {f"{name}.csv" for name in [*evaluation.tables, "findings"]}
    stored_file_names = {name for name in manifest.outputs if name.endswith((".npy", ".csv"))}
    expected_checks = [finding.check for finding in evaluation.findings]
    stored_checks = [finding.check for finding in manifest.findings]
    return (
        manifest.format == FORMAT
        and stored_file_names == expected_file_names
        and manifest.layout == parts[0].layout
        and stored_checks == expected_checks
        and all(
            _are_arrays_close(version.load_array(name), array) for name, array in arrays.items()
        )
        and all(
            _are_tables_close(version.load_table(name), table)
            for name, table in evaluation.tables.items()
            if name != "findings"
        )
    )


def _are_tables_close(stored_table: Table, new_table: Table) -> bool:
    if stored_table.keys() != new_table.keys():
        return False
    return all(_are_arrays_close(stored_table[name], new_table[name]) for name in new_table)


def _are_arrays_close(stored_array: Array, new_array: Array) -> bool:
    """Return whether `stored_array` equals `new_array`, up to rounding error for floats."""
    are_floats = stored_array.dtype.kind == new_array.dtype.kind == "f"
    if stored_array.shape != new_array.shape or not are_floats:
        return np.array_equal(stored_array, new_array)
    return np.allclose(stored_array, new_array, rtol=1e-9, atol=1e-12, equal_nan=True)


def _serialize_metrics(metrics: Table) -> bytes:
    """Return the content of metrics.json, with one JSON object for each row of `metrics`.

    If `metrics` has more than `MAX_JSON_ROW_COUNT` rows, the rows of all slices except
    `leak=unseen` are omitted.
    """
    if len(metrics["slice"]) > MAX_JSON_ROW_COUNT:
        included_mask = (metrics["slice"] == "") | (metrics["slice"] == UNSEEN_SLICE)
        metrics = {name: column[included_mask] for name, column in metrics.items()}
    records = convert_table_to_records(metrics)
    return json.dumps(records, ensure_ascii=False, separators=(",", ":")).encode()


def _build_manifest(
    repository: ResultsRepository,
    provenance: Provenance,
    parts: Sequence[Part],
    arrays: Mapping[str, Array],
    tables: Mapping[str, Table],
    findings: tuple[Finding, ...],
) -> Manifest:
    """Return the manifest of a new version, with secrets and absolute paths redacted.

    `arrays` is the result of `pack_parts(parts)`, and `tables` has the version's CSV tables by
    name. The numbers of rows, positive rows and groups are computed from `parts` and `arrays`. The
    headline estimates come from `tables["metrics"]`. The manifest's `outputs` field is empty until
    `_write_version_directory` adds the file digests.
    """
    layout = parts[0].layout
    unique_positions = find_unique_row_positions(arrays["rows"])
    row_indices = arrays["rows"][unique_positions]
    labels = concatenate_arrays([part.labels for part in parts])[unique_positions]
    validation_hasher = hashlib.sha256(row_indices.astype("<i8").data)
    validation_hasher.update(labels.astype("<i4", order="C").data)

    unseen_auc = None
    if LEAK_SLICE_NAME in parts[0].slices:
        unseen_id = get_headline_id("roc_auc", layout.positive_name, UNSEEN_SLICE)
        unseen_auc = find_estimate(tables["metrics"], unseen_id) or NO_ESTIMATE
    positive_count = None
    if layout.positive is not None:
        positive_count = int((labels == layout.positive).sum())
    group_count = None
    if "groups" in arrays:
        group_count = int(np.count_nonzero(np.bincount(arrays["groups"])))

    return Manifest(
        dataset=provenance.dataset,
        model=provenance.model,
        version=provenance.version,
        series=provenance.series,
        step=provenance.step,
        created=get_timestamp(),
        version_inputs=redact_record(provenance.version_inputs),
        inputs_key=compute_inputs_key(provenance.version_inputs),
        validation_key=validation_hasher.hexdigest(),
        rows=len(row_indices),
        positives=positive_count,
        groups=group_count,
        dataset_rows=provenance.dataset_row_count,
        cases_from=provenance.cases_from if "cases" in arrays else None,
        input_schema=dict(provenance.input_schema),
        layout=layout,
        parts=tuple(
            StoredPart(part.id, len(part.labels), part.layout.thresholds) for part in parts
        ),
        slices={name: column.categories for name, column in parts[0].slices.items()},
        chosen=None if provenance.chosen is None else dict(provenance.chosen),
        headline=_extract_headline_estimates(tables["metrics"], layout),
        unseen=unseen_auc,
        findings=findings,
        inputs=_redact_input_paths(repository, provenance.inputs),
        outputs={},
        text_columns={name: get_text_column_names(table) for name, table in tables.items()},
        runtime_info=redact_record(provenance.runtime_info, provenance.version_inputs),
        libraries={"rocflow": __version__, "numpy": np.__version__, **provenance.libraries},
        git_commit=_get_git_commit(),
        timings={step: round(seconds, 3) for step, seconds in provenance.timings.items()},
        scoring=dict(provenance.scoring),
    )


def _extract_headline_estimates(metrics: Table, layout: ScoreLayout) -> dict[str, Estimate]:
    """Return the headline estimate of each metric in the table `metrics`, by metric name.

    `layout` gives the positive class, which determines the table row that has the headline value.
    Every name in `HEADLINE_METRICS` is included. A metric that has no such row gets `NO_ESTIMATE`.
    """
    unsliced_mask = metrics["slice"] == ""
    unsliced_metrics = {name: column[unsliced_mask] for name, column in metrics.items()}
    estimates = {}
    for metric in dict.fromkeys([*HEADLINE_METRICS, *unsliced_metrics["metric"]]):
        metric_id = get_headline_id(metric, layout.positive_name)
        estimates[metric] = find_estimate(unsliced_metrics, metric_id) or NO_ESTIMATE
    return estimates


def _redact_input_paths(
    repository: ResultsRepository, digests_by_path: Mapping[str, str]
) -> dict[str, str]:
    """Return `digests_by_path`, the SHA-256 of each input file, with absolute paths shortened.

    Most paths are shortened by `redact_path`. An absolute path inside a version of `repository`
    instead becomes RESULTS/DATASET/MODEL/VERSION/FILE, so that `rocflow prune` can detect that the
    version is in use. If two files with different digests get the same path, the later path is
    prefixed with `.../`.
    """
    redacted_digests: dict[str, str] = {}
    for path_text, sha256 in digests_by_path.items():
        path = Path(path_text)
        redacted_path = redact_path(path_text)
        if path.is_absolute() and (version_key := repository.find_containing_version(path)):
            redacted_path = "/".join([repository.root_directory.name, *version_key, path.name])
        # Files with the same name in different directories must not overwrite each other's item.
        while redacted_digests.get(redacted_path, sha256) != sha256:
            redacted_path = f".../{redacted_path}"
        redacted_digests[redacted_path] = sha256
    return redacted_digests


def _get_git_commit() -> str | None:
    """Return the hash of the git HEAD commit of the working directory.

    Returns None if git is not installed, or the directory is not in a repository with a commit.
    """
    if not shutil.which("git"):
        return None
    command = ["git", "rev-parse", "--verify", "HEAD"]
    process = subprocess.run(command, capture_output=True, text=True)
    return process.stdout.strip() or None
