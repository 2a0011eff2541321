"""Tests `rocflow.log` and `rocflow.load`."""

import re
import shutil
import signal
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pandas as pd
import pytest
import torch

import rocflow
from project import FIXTURES, ROOT

Y = np.arange(200) % 2
SCORES = 1 / (1 + np.exp(-np.random.default_rng(0).normal(2 * Y - 1)))
TABLE_NAMES = [
    "metrics",
    "findings",
    "roc",
    "precision_recall",
    "confusion",
    "calibration",
    "decision",
]


@pytest.mark.parametrize("keywords", [{"slices": {"a": Y.cumsum() % 2}}, {"folds": Y.cumsum() % 3}])
def test_loaded_version_equals_evaluate_result(working_directory, keywords):
    logged = rocflow.log(Y, SCORES, dataset="val", model="cnn", step=torch.tensor(3), **keywords)
    stored = rocflow.load().get("val/cnn-3")
    evaluated = rocflow.evaluate(Y, SCORES, **keywords)
    assert stored.name == logged.name == f"val/cnn-3@{logged.version}"
    for name in [*TABLE_NAMES, "operating_points", "distribution"]:
        pd.testing.assert_frame_equal(getattr(stored, name), getattr(evaluated, name), obj=name)
    assert (
        (working_directory / "results/val/cnn-3/latest/roc.png").read_bytes().startswith(b"\x89PNG")
    )
    np.testing.assert_array_equal(
        np.sort(np.load(working_directory / "results/val/cnn-3/latest/scores.npy")[:, 0]),
        np.sort(SCORES),
    )


def test_new_version_follows_arrays_and_keywords_but_not_meta(log_scores, monkeypatch):
    first_version = log_scores(1, meta={"lr": 0.1}).version
    assert log_scores(1, meta=Namespace(lr=0.2, optimizer={"name": "sgd"})).version == first_version
    monkeypatch.setattr("rocflow.api.version_logger.__version__", "99")
    assert log_scores(1, meta={"lr": 0.2, "optimizer": {"name": "sgd"}}).version == first_version
    (row,) = rocflow.load().history.to_dict("records")
    assert (row["meta.lr"], row["meta.optimizer.name"]) == (0.2, "sgd")

    changes = [
        {"noise_scale": 2},
        {"noise_scale": 1, "threshold": 0.3},
        {"noise_scale": 1, "positive": 0},
        {"noise_scale": 1, "weights": np.arange(300)},
        {"noise_scale": 1, "groups": np.arange(300) // 2},
        {"noise_scale": 1, "folds": np.arange(300) % 2},
        {"noise_scale": 1, "folds": np.arange(300) // 150},
        {"noise_scale": 1, "confidence": 0.9},
    ]
    versions = [first_version, *(log_scores(**change).version for change in changes)]
    history = rocflow.load().history
    assert list(history.version) == versions
    assert history.changed[1].startswith("model (scores)")
    assert list(history.status) == ["earlier"] * len(changes) + ["latest"]


def test_metric_that_reads_a_changed_variable_creates_a_new_version(log_scores):
    for price in (1, 5, 1):
        cost = {"cost": lambda y, scores: price * y.mean()}  # noqa: B023
        log_scores(1, metrics=cost, resamples=100)
        assert rocflow.load().get("net").headline.value["cost"] == pytest.approx(price / 3)
    assert len(rocflow.load().history) == 2


def test_no_secret_or_absolute_path_is_stored(log_scores, working_directory):
    meta = {"api_token": "s3cr3t-value", "data": "/home/ada/images", "db": "mysql://u:hunter2@h/x"}
    log_scores(1, meta=meta | {"lr": np.float32(0.5), "loss": torch.tensor(0.25)})
    stored = b"".join(path.read_bytes() for path in working_directory.rglob("*") if path.is_file())
    assert not re.search(b"s3cr3t|/home/ada|hunter2", stored)
    assert list(rocflow.load().history.loc[0, ["meta.lr", "meta.loss"]]) == [0.5, 0.25]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dataset": "../up"}, "dataset: .* is not a valid directory name"),
        ({"model": None}, "invalid value for model: None"),
        ({"dataset": "summary.csv"}, "another name"),
        ({"step": "last"}, "a number"),
        ({"step": float("nan")}, "a number"),
        ({"meta": [1]}, "a dictionary"),
        ({"results": None}, "results: expected a path"),
        ({"slices": {"leak": np.arange(300) % 2}}, "Rename that key"),
        ({"steps": 1}, "Did you mean `step`"),
        ({"groups": [1, 2]}, "2 rows"),
    ],
)
def test_invalid_call_writes_nothing(log_scores, working_directory, keywords, message):
    with pytest.raises(rocflow.InputError, match=message):
        log_scores(1, **keywords)
    assert not list(working_directory.iterdir())


def test_directory_with_foreign_files_is_rejected(log_scores, working_directory):
    (working_directory / "results").mkdir()
    (working_directory / "results/summary.csv").write_text("mine")
    with pytest.raises(rocflow.InputError, match=r"summary\.csv"):
        log_scores(1)
    with pytest.raises(rocflow.InputError, match="holds no results"):
        rocflow.load()


WORKER_SCRIPT = """
import multiprocessing, os, signal, sys
import numpy as np
import rocflow.api.version_logger

y = np.arange(100) % 2

def log_scores(model, seed):
    scores = np.random.default_rng(seed).normal(y)
    rocflow.log(y, scores, dataset="val", model=model, meta={"seed": seed})

def log_three_models(index):
    log_scores("same", 0)
    log_scores("shared", index)
    log_scores(f"own-{index}", index)

def log_until_killed(allowed_fsync_count):
    original_fsync = os.fsync
    allowed_calls = iter(range(allowed_fsync_count))
    def sync_or_kill(descriptor):
        if next(allowed_calls, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        original_fsync(descriptor)
    os.fsync = sync_or_kill
    log_scores("killed", allowed_fsync_count)

rocflow.api.version_logger.render_version_figures = lambda *arguments: {}
rocflow.evaluate(y, y / 2)
fork = multiprocessing.get_context("fork")
workers = [fork.Process(target=globals()[sys.argv[1]], args=[int(n)]) for n in sys.argv[2:]]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
print(*(worker.exitcode for worker in workers))
"""


def run_workers(function_name, worker_arguments):
    """Run `function_name` in one process per item of `worker_arguments`. Return the exit codes."""
    arguments = [sys.executable, "-c", WORKER_SCRIPT, function_name, *map(str, worker_arguments)]
    return list(map(int, subprocess.check_output(arguments).split()))


def test_concurrent_processes_log_to_one_directory(run_command):
    assert run_workers("log_three_models", range(6)) == [0] * 6
    history = rocflow.load().history
    assert history.model.value_counts().to_dict() == {"same": 1, "shared": 6} | {
        f"own-{index}": 1 for index in range(6)
    }
    assert list(history[history.model == "shared"].status) == ["earlier"] * 5 + ["latest"]
    assert "All 13 stored versions" in run_command("verify")


def test_killed_process_leaves_no_partial_version(run_command, log_scores):
    # Each worker is killed at a different write, or not at all.
    exit_codes = run_workers("log_until_killed", range(20))
    assert set(exit_codes) == {-signal.SIGKILL, 0}
    history = rocflow.load().history
    assert exit_codes.count(0) < len(history) < len(exit_codes)
    assert f"All {len(history)} stored versions" in run_command("verify")
    assert log_scores(1, model="killed").version == rocflow.load().get("killed").version


def test_load_reads_format_1(working_directory):
    shutil.copytree(FIXTURES / "results-format-1", working_directory / "old")
    store = rocflow.load("old")
    stored_history = pd.read_csv("old/history.csv", dtype={"version": str})
    assert list(store.history.version) == list(stored_history.version)
    assert list(store.history.roc_auc) == pytest.approx(list(stored_history.roc_auc))
    result = store.get("m@previous")
    assert result.headline.value["roc_auc"] == pytest.approx(stored_history.roc_auc[0])
    assert "data:image/png" in result._repr_html_()


def test_examples_in_python_docs_run(working_directory):
    from matplotlib import pyplot

    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S):
        exec(block, namespace)
    pyplot.close("all")
    assert list(namespace["store"].history.step) == [0, 1, 2]
