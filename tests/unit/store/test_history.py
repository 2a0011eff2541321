"""The event log, the run summary, the comparison cache and concurrent writers."""

import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

from rocflow.analysis.comparisons import prune_influence_values, save_influence_values
from rocflow.analysis.finalization import load_run_summary
from rocflow.analysis.summary_files import render_summary_files
from rocflow.cli import verify
from rocflow.config.schema import EvaluationConfig, GateConfig
from rocflow.errors import InputError
from rocflow.stats import comparison, model_estimates
from rocflow.stats.evaluation import evaluate_parts
from rocflow.stats.settings import UserMetric
from rocflow.store.history import read_history, record_logged_version, record_note
from rocflow.store.log_file import LOG_FILE_NAME, count_log_entries, record_idle_run
from rocflow.store.log_records import ModelResult
from rocflow.store.version import Version


def publish_models(store, *models, y=None, **options):
    """Store a version of each of `models`, with decreasing AUC, on `y` or on new labels."""
    if y is None:
        y = store.make_labels()
    aucs = np.linspace(0.9, 0.6, len(models))
    return [
        store.publish_with_auc(y, auc, model, **options)
        for model, auc in zip(models, aucs, strict=True)
    ]


def test_truncated_line_and_unknown_keys_lose_no_history(store):
    first, second = publish_models(store, "net", "net")
    store.record_run(first)
    entry = json.loads((store.root_directory / LOG_FILE_NAME).read_text())
    entry["changes"][0]["later"] = entry["changes"][0]["headline"]["roc_auc"]["later"] = 1
    lines = [json.dumps({"later": 1} | entry), "{}", "[]", '{"format": 2, "event": "later"}']
    (store.root_directory / LOG_FILE_NAME).write_text("\n".join([*lines, '{"format": 2, "ti']))

    store.record_run(second)

    assert [entry.key for entry in read_history(store.repository)] == [first.key, second.key]
    assert store.repository.get_latest_version_id("d", "net") == second.manifest.version


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"format": 99}', "Upgrade rocflow"),
        ('{"format": 2, "changes": [1]}', "delete that line"),
    ],
)
def test_newer_or_malformed_log_raises_input_error(store, line, message):
    store.root_directory.mkdir()
    (store.root_directory / LOG_FILE_NAME).write_text(line)
    with pytest.raises(InputError, match=message):
        read_history(store.repository)


def test_meta_and_notes_create_no_version(store):
    (version,) = publish_models(store, "net", params={"depth": 3})
    store.record_run(version, meta={"lr": 0.1})
    entry_count = store.record_run(version, meta={"lr": 0.2}).log_entry_count
    record_idle_run(store.root_directory)
    assert count_log_entries(store.root_directory) == entry_count
    record_note(store.repository, version, "deployed")

    (entry,) = read_history(store.repository)

    assert (entry.meta, entry.params) == ({"lr": 0.2}, {"depth": 3})
    assert [note.text for note in entry.notes] == ["deployed"]
    assert count_log_entries(store.root_directory) == entry_count + 1


def compute_loss(y, scores):
    return float(np.mean((y - scores[:, 1]) ** 2))


@pytest.mark.parametrize("rank_by", ["roc_auc", "brier", "loss"])
def test_stored_summary_reproduces_last_run(store, rank_by):
    metrics = {"loss": UserMetric(compute_loss, "lower")} if rank_by == "loss" else {}
    store.evaluation = EvaluationConfig(
        confidence=0.9, rank_by=rank_by, metrics=metrics, resamples=100
    )
    y = store.make_labels()
    good, bad = publish_models(store, "good", "bad", y=y)
    for logged_version in [
        *publish_models(store, "same-rows", y=y),
        *publish_models(store, "other-rows"),
    ]:
        record_logged_version(store.repository, logged_version, {"lr": 0.1})
    failed_result = ModelResult("d", "broken", None, "no file")
    store.record_run(*publish_models(store, "gone", y=y))

    gates = [GateConfig(metric="roc_auc", at_least=0.8)]
    run_summary = store.record_run(bad, failed_result, good, gates=gates)

    summary_table = pd.read_csv(store.root_directory / "summary.csv").set_index("model")
    assert list(summary_table.index) == ["bad", "broken", "good", "same-rows", "other-rows"]
    assert summary_table.could_be_best[["good", "bad"]].tolist() == [True, False]
    estimate = good.get_headline_estimate(rank_by)
    limit = summary_table.selection_low.good
    assert (limit < summary_table[rank_by].good) == (rank_by == "roc_auc")
    assert not estimate.low + 1e-12 < limit < estimate.high - 1e-12
    assert summary_table.threshold.good == 0.5
    for record in run_summary.comparisons:
        assert "other-rows" not in (record.model, record.against)

    expected_files = render_summary_files(run_summary)
    stored_summary = load_run_summary(store.repository, store.cache_directory)
    assert render_summary_files(stored_summary) == expected_files
    assert stored_summary.metrics[rank_by].better == run_summary.metrics[rank_by].better
    shutil.rmtree(store.cache_directory)
    # Without the cache, comparisons in a user's metric cannot be recomputed.
    uncached_summary = load_run_summary(store.repository, store.cache_directory)
    assert (render_summary_files(uncached_summary) == expected_files) == (rank_by != "loss")
    repeated_summary = store.record_run(bad, failed_result, good, gates=gates)
    assert render_summary_files(repeated_summary) == expected_files


def test_repeated_run_uses_cache_and_rewrites_no_summary_file(store, monkeypatch):
    models = publish_models(store, "a", "b", "c")
    first = store.record_run(*models)
    for path in store.cache_directory.rglob("*.json"):
        path.write_bytes(b"")
    assert store.record_run(*models).comparisons == first.comparisons
    inodes = {path: path.stat().st_ino for path in store.root_directory.glob("*.csv")}
    monkeypatch.delattr(comparison, "compute_differences")
    monkeypatch.delattr(comparison, "evaluate_selection")

    assert store.record_run(*models).comparisons == first.comparisons
    assert inodes == {path: path.stat().st_ino for path in store.root_directory.glob("*.csv")}
    assert len(inodes) == 4


def test_large_model_is_compared_and_gated_without_reading_scores(store, monkeypatch):
    monkeypatch.setattr(model_estimates, "LARGE_SCORE_COUNT", 0)
    store.evaluation = EvaluationConfig(baseline="b")
    gates = [GateConfig(metric="roc_auc", against="baseline", margin=0)]
    models = publish_models(store, "a", "b")
    expected = store.record_run(*models, gates=gates)
    shutil.rmtree(store.cache_directory)
    for version in models:
        save_influence_values(
            store.cache_directory, version, evaluate_parts(version.load_parts(), store.evaluation)
        )
    monkeypatch.delattr(Version, "load_parts")

    run_summary = store.record_run(*models, gates=gates)

    assert render_summary_files(run_summary) == render_summary_files(expected)
    prune_influence_values(store.cache_directory, retained_versions=models[:1])
    assert len(list((store.cache_directory / "influence").iterdir())) == 1


LOGGING_SCRIPT = """
import os, sys
import numpy as np
import rocflow
from rocflow.store import version_writer

if sys.argv[1] == "killed":
    version_writer.sync_to_disk = lambda path: os.kill(os.getpid(), 9)
y = np.arange(100) % 2
for step in range(3):
    scores = np.random.default_rng(step).random(100)
    rocflow.log(y, scores, dataset="d", model="same")
    rocflow.log(y, scores, dataset="d", model=sys.argv[1], step=step, meta={"step": step})
"""


def test_concurrent_and_killed_writers_leave_store_consistent(store):
    (workflow_version,) = publish_models(store, "net")
    workers = [
        subprocess.Popen([sys.executable, "-c", LOGGING_SCRIPT, name])
        for name in ("a", "b", "killed")
    ]
    while None in [worker.poll() for worker in workers]:
        store.record_run(workflow_version)
        time.sleep(0.1)

    assert [worker.returncode for worker in workers] == [0, 0, -9]
    verify.run_verify(store.make_cli_options())
    run_summary = store.record_run(workflow_version)
    step_models = {f"{name}-{step}" for name in "ab" for step in range(3)}
    assert {result.model for result in run_summary.model_results} == {"net", "same", *step_models}
    assert all(
        entry.meta == {"step": entry.step}
        for entry in run_summary.history
        if entry.series in ("a", "b")
    )
    last_entry = [entry for entry in run_summary.history if entry.model == "same"][-1]
    assert store.repository.get_latest_version_id("d", "same") == last_entry.version
    assert len(store.repository.list_versions("d", "same")) == 3
