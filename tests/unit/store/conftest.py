import hashlib
from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import norm

from rocflow.analysis.finalization import finalize_run
from rocflow.config.schema import EvaluationConfig
from rocflow.records import Part, ScoreLayout
from rocflow.stats.evaluation import evaluate_parts
from rocflow.store.event_log import EventLog
from rocflow.store.log_records import ModelResult
from rocflow.store.repository import ResultsRepository
from rocflow.store.version_writer import Provenance, publish_version

BINARY_LAYOUT = ScoreLayout(("0", "1"), (None, 0), 1, "probabilities", (0.5,))
# An odd multiplier, which maps case ids to distinct 64-bit values that look like digests.
CASE_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class StoreHarness:
    """A results directory that tests fill through the workflow's own functions, without jobs."""

    def __init__(self, directory):
        self.root_directory = directory / "results"
        self.cache_directory = directory / ".rocflow"
        self.evaluation = EvaluationConfig()
        self.rng = np.random.default_rng(0)

    @property
    def repository(self):
        """A new repository object, with no cached manifests."""
        return ResultsRepository(self.root_directory)

    def make_labels(self, row_count=400, positive_rate=0.5):
        return (self.rng.random(row_count) < positive_rate).astype(np.int64)

    def make_scores(self, y, auc):
        """Return binormal probabilities for the labels `y`, whose expected AUC is `auc`."""
        shift = np.sqrt(2) * norm.ppf(auc)
        return expit(self.rng.normal(size=len(y)) + shift * (y - 0.5))

    def make_part(self, y, scores, classes=("0", "1"), **part_fields):
        """Return a `Part` of `y` and `scores`, with a binary layout unless `layout` is passed."""
        if "cases" in part_fields:
            case_ids = np.asarray(part_fields["cases"], np.uint64)
            part_fields["cases"] = case_ids * CASE_HASH_MULTIPLIER
        layout = part_fields.pop("layout", replace(BINARY_LAYOUT, classes=classes))
        return Part(y, scores.reshape(len(y), -1), layout, **part_fields)

    def publish_parts(
        self, parts, model="net", dataset="d", params=None, findings=(), **provenance_fields
    ):
        """Evaluate `parts`, one `Part` or a list, and return the version that stores them."""
        if isinstance(parts, Part):
            parts = [parts]
        settings = {"dataset": dataset, "model": model, "classes": parts[0].layout.classes}
        data_arrays = [array for part in parts for array in (part.labels, part.cases, part.rows)]
        scores_digest = _hash_arrays(part.scores for part in parts)
        version_inputs = {
            "data": {"y": _hash_arrays(data_arrays)},
            "model": {"file": scores_digest, "params": params or {}},
            "settings": settings | self.evaluation.to_json(),
        }
        provenance_fields.setdefault("cases_from", "x")
        provenance = Provenance(
            dataset=dataset,
            model=model,
            version_inputs=version_inputs,
            dataset_row_count=sum(len(part.labels) for part in parts),
            **provenance_fields,
        )
        evaluation = evaluate_parts(parts, self.evaluation)
        evaluation = replace(evaluation, findings=(*findings, *evaluation.findings))
        return publish_version(self.repository, provenance, parts, evaluation, {})

    def publish_scores(self, y, scores, **part_fields):
        """Store and return a version of the model "net" with one part, made by `make_part`."""
        return self.publish_parts(self.make_part(y, scores, **part_fields))

    def publish_with_auc(self, y, auc, model="net", dataset="d", **options):
        """Store and return a version with random scores for `y`, whose expected AUC is `auc`."""
        part = self.make_part(y, self.make_scores(y, auc))
        return self.publish_parts(part, model, dataset, **options)

    def record_run(self, *versions_or_results, gates=(), input_paths=(), **result_fields):
        """Finalise a run of these versions or `ModelResult`s, and return its summary."""
        model_results = [
            item if isinstance(item, ModelResult) else _make_model_result(item, **result_fields)
            for item in versions_or_results
        ]
        return finalize_run(
            self.repository,
            model_results,
            self.evaluation,
            gates,
            self.cache_directory,
            elapsed_seconds=1.0,
            input_paths=input_paths,
        )

    def evaluate_gate(self, gate, *versions, **result_fields):
        """Record a run of `versions` with `gate`, and return its only verdict."""
        (verdict,) = self.record_run(*versions, gates=[gate], **result_fields).verdicts
        return verdict

    def get_latest_version(self, model, dataset="d"):
        repository = self.repository
        version_id = repository.get_latest_version_id(dataset, model)
        return repository.get_version(dataset, model, version_id)

    def get_stopping_verdicts(self, version):
        return EventLog(self.repository).stopping_verdicts.get(version.key, [])

    def make_cli_options(self, **options):
        return Namespace(results=self.root_directory, configfile=None, **options)


def _make_model_result(version, **result_fields):
    manifest = version.manifest
    return ModelResult(
        *version.model_key, version, series=manifest.series, params=manifest.params, **result_fields
    )


def _hash_arrays(arrays):
    content = b"".join(array.tobytes() for array in arrays if array is not None)
    return hashlib.sha256(content).hexdigest()


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return StoreHarness(tmp_path)
