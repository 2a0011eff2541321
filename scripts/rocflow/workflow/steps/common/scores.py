"""Saves a part's scores and metadata in the cache, and loads them from there or from a version."""

import json
import shlex
from dataclasses import asdict, dataclass, field, replace
from functools import reduce
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from rocflow.data.model_scores import read_scores
from rocflow.data.score_columns import ColumnMetadata, RawScores
from rocflow.errors import InputError
from rocflow.io.atomic import write_atomically, write_if_changed
from rocflow.records import Finding, FloatArray
from rocflow.store.version import open_version
from rocflow.workflow.execution.latency import wait_for_files
from rocflow.workflow.execution.task_cache import are_cached, delete_entries, save_json
from rocflow.workflow.planning.cache_keys import hash_row_indices, is_numpy_file
from rocflow.workflow.planning.plan import Plan, StoredScores
from rocflow.workflow.planning.specs import EvaluationSpec, PartSpec, Shard

_RELATIVE_TOLERANCE = 1e-6
_RANGE_TOLERANCE = 1e-4  # the absolute tolerance, as a fraction of the stored scores' range


@dataclass(frozen=True, kw_only=True)
class PredictionMetadata:
    """What a fit, conversion or prediction records in addition to its output."""

    row_indices_digest: str = ""  # of the rows that were scored
    columns: ColumnMetadata = field(default_factory=ColumnMetadata)
    findings: tuple[Finding, ...] = ()
    runtime_info: dict[str, Any] = field(default_factory=dict)
    library_versions: dict[str, str] = field(default_factory=dict)
    timings: dict[str, float] = field(default_factory=dict)  # seconds, by step

    def to_json(self) -> dict[str, Any]:
        """Return this metadata as a JSON-serialisable dict for cache files and manifests."""
        return {
            "rows": self.row_indices_digest,
            "columns": asdict(self.columns),
            "findings": tuple(asdict(finding) for finding in self.findings),
            "ran": self.runtime_info,
            "libraries": self.library_versions,
            "timings": self.timings,
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> PredictionMetadata:
        """Build the metadata from a `record` in the format of `to_json`."""
        column_fields = dict(record["columns"])
        if column_fields["names"]:
            column_fields["names"] = tuple(column_fields["names"])
        return cls(
            row_indices_digest=record["rows"],
            columns=ColumnMetadata(**column_fields),
            findings=tuple(Finding(**fields) for fields in record["findings"]),
            runtime_info=record["ran"],
            library_versions=record["libraries"],
            timings=record["timings"],
        )

    def merge_with(self, later: PredictionMetadata) -> PredictionMetadata:
        """Return this metadata combined with `later`, the metadata of a subsequent step or shard.

        The timings are summed for each step. For each check, the finding in `self` takes precedence
        over the finding in `later`. `runtime_info` and `library_versions` are merged, and `later`
        takes precedence for a shared key. The remaining fields come from `later`.
        """
        findings_by_check = {
            finding.check: finding for finding in (*later.findings, *self.findings)
        }
        timings = dict(self.timings)
        for step, seconds in later.timings.items():
            timings[step] = timings.get(step, 0) + seconds
        return replace(
            later,
            findings=tuple(findings_by_check.values()),
            runtime_info=self.runtime_info | later.runtime_info,
            library_versions=self.library_versions | later.library_versions,
            timings=timings,
        )


def save_metadata(path: Path, metadata: PredictionMetadata) -> None:
    """Write `metadata` to the cache entry `path`, atomically."""
    save_json(path, metadata.to_json())


def load_metadata(path: Path) -> PredictionMetadata:
    """Read the metadata that `save_metadata` wrote to `path`."""
    return PredictionMetadata.from_json(json.loads(path.read_bytes()))


def save_scores(shard: Shard, scores: FloatArray, metadata: PredictionMetadata) -> None:
    """Write `scores` and `metadata` to the cache entries of `shard`."""
    with write_atomically(shard.scores_path) as temporary_path, temporary_path.open("wb") as file:
        # With a real file object, np.save raises an error that does not name a full disk.
        np.save(SimpleNamespace(write=file.write), scores)
    save_metadata(shard.metadata_path, metadata)


def cache_table_scores(plan: Plan) -> None:
    """Read and cache the precomputed `scores` from tables, for the models that `plan` evaluates.

    The jobs then need not parse those tables again. Scores in NumPy files, and scores that are
    already cached, are skipped.
    """
    for label in plan.evaluate_tasks:
        for spec in plan.specs_by_label[label].iter_leaf_specs():
            for part in spec.parts:
                if _has_table_scores(part) and not are_cached(part.shard_paths):
                    scores, metadata = _read_source_scores(plan, spec, part)
                    save_scores(part.shards[0], scores, metadata)


def _has_table_scores(part: PartSpec) -> bool:
    return part.model.scores is not None and not is_numpy_file(part.model.scores)


def load_part_scores(
    plan: Plan, spec: EvaluationSpec, part: PartSpec
) -> tuple[RawScores, PredictionMetadata]:
    """Return the scores of `part` as the model produced them, with their `PredictionMetadata`.

    If the model's `scores` setting names a NumPy file, that file is read. Otherwise the scores come
    from a stored version if `plan.stored_scores` has one, and else from the cache. The stored
    version is preferred so that all versions of one trained model have identical scores. Raise
    InputError if the scores are damaged, or if this run recomputed scores that differ from the
    stored scores.
    """
    if part.model.scores and not _has_table_scores(part):
        scores, metadata = _read_source_scores(plan, spec, part)
    elif part.key in plan.stored_scores:
        scores, metadata = _load_stored_scores(part, plan.stored_scores[part.key])
        if part.key in plan.recomputed_part_keys:
            recomputed_scores, _ = _load_cached_scores(plan, spec, part)
            check_recomputed_scores(spec, recomputed_scores, scores)
    else:
        scores, metadata = _load_cached_scores(plan, spec, part)
    return RawScores(part.id, scores, metadata.columns), metadata


def _read_source_scores(
    plan: Plan, spec: EvaluationSpec, part: PartSpec
) -> tuple[FloatArray, PredictionMetadata]:
    """Read the scores of `part` from the file or column that the model's `scores` names."""
    data = plan.load_dataset(spec.dataset)
    assert part.model.scores and data.sources
    split = data.get_split(part.fold_id)
    source = data.sources.resolve_source(part.model.scores, "scores")
    with plan.verify_inputs([source.file]):
        raw_scores = read_scores(spec.name, part.model, data, split, part.is_per_fold_file)
    metadata = PredictionMetadata(
        row_indices_digest=hash_row_indices(split.validation_indices), columns=raw_scores.columns
    )
    return raw_scores.scores, metadata


def _load_stored_scores(
    part: PartSpec, location: StoredScores
) -> tuple[FloatArray, PredictionMetadata]:
    """Return the scores and metadata of `part` from the stored version at `location`.

    Raise InputError if the rows of the stored scores are not the validation rows of `part`.
    """
    version = open_version(location.version_directory)
    stored_part = version.load_parts()[location.part_index]
    row_indices = stored_part.rows
    if row_indices is None:
        row_indices = np.arange(len(stored_part.labels))
    if hash_row_indices(row_indices) != part.validation_indices_digest:
        raise InputError(
            f"{version.name} has scores for other rows than its manifest records, so the scores"
            f" in {version.path} cannot be reused.\n"
            f"Remove that version with: rocflow prune {shlex.quote(version.name)} --yes"
        )
    record = version.manifest.scoring["parts"][part.key] | {"libraries": version.manifest.libraries}
    return stored_part.scores, PredictionMetadata.from_json(record)


def _load_cached_scores(
    plan: Plan, spec: EvaluationSpec, part: PartSpec
) -> tuple[FloatArray, PredictionMetadata]:
    """Return the concatenated scores and merged metadata of the cached shards of `part`.

    If the files of any shard are missing or damaged, or do not cover the shard's rows, delete the
    cache files of every shard of `part` and raise InputError.
    """
    row_indices = plan.load_dataset(spec.dataset).get_split(part.fold_id).validation_indices
    wait_for_files(part.shard_paths, plan.options.latency_wait_seconds)
    shard_scores = []
    shard_metadata = []
    for shard in part.shards:
        expected_indices = row_indices[shard.row_range]
        try:
            metadata = load_metadata(shard.metadata_path)
            scores = np.asarray(np.load(shard.scores_path, mmap_mode="r"))
            has_expected_rows = metadata.row_indices_digest == hash_row_indices(expected_indices)
            is_valid = has_expected_rows and len(scores) == len(expected_indices)
        except FileNotFoundError, ValueError, EOFError, KeyError, TypeError:
            is_valid = False
        if not is_valid:
            delete_entries(part.shard_paths)
            raise InputError(
                f"the cached scores in {shard.scores_path} were missing, damaged or for other rows,"
                " and have been removed.\nRun again to recompute them."
            )
        shard_scores.append(scores)
        shard_metadata.append(metadata)
    metadata = reduce(PredictionMetadata.merge_with, shard_metadata)
    metadata = replace(metadata, row_indices_digest=part.validation_indices_digest)
    if len(shard_scores) == 1:  # no copy
        return shard_scores[0], metadata
    return np.concatenate(shard_scores), metadata


def check_recomputed_scores(
    spec: EvaluationSpec, scores: FloatArray, stored_scores: FloatArray
) -> None:
    """Raise InputError if the recomputed `scores` of `spec` differ from `stored_scores`.

    The shapes must be equal, and the values must agree within `_RELATIVE_TOLERANCE` and
    `_RANGE_TOLERANCE`. Before raising, delete the cached scores of `spec` and create each part's
    `score_mismatch_marker` file, so that the next run repeats the comparison instead of reusing the
    stored scores.
    """
    detail = f" in shape, {scores.shape} instead of {stored_scores.shape}"
    if scores.shape == stored_scores.shape:
        finite_scores = stored_scores[np.isfinite(stored_scores)]
        score_range = float(np.ptp(finite_scores)) if finite_scores.size else 0.0
        mismatch_mask = ~np.isclose(
            scores,
            stored_scores,
            rtol=_RELATIVE_TOLERANCE,
            atol=_RANGE_TOLERANCE * score_range,
            equal_nan=True,
        )
        if not mismatch_mask.any():
            return
        max_difference = np.abs(scores[mismatch_mask] - stored_scores[mismatch_mask]).max()
        detail = f", by up to {max_difference:.2g}"
    for part in spec.list_leaf_parts():
        delete_entries(part.shard_paths)
        write_if_changed(part.score_mismatch_marker, b"")
    model = spec.member.model
    if model.function or model.network or (model.estimator and ":" in model.estimator):
        likely_cause = "a file, directory or package that the model's code reads"
    else:
        likely_cause = "a library that the model uses, or a file that the model refers to"
    # `print_failures` puts the model's name before this message.
    raise InputError(
        f"its scores differ from the stored ones{detail}, although the model's tracked inputs are"
        f" the same.\nAn untracked input may have changed, such as {likely_cause}. List that input"
        f" under models.{spec.member.config_name}.depends. If the model draws random numbers, give"
        " it a fixed seed."
    )
