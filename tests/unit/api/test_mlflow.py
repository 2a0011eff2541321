"""Tests the sync to MLflow, with a real database and with unresponsive ports that it opens."""

import json
import re
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest

import rocflow
from project import FIXTURES
from rocflow.hashing import hash_json
from rocflow.store import mlflow_sync
from rocflow.store.repository import ResultsRepository


def sync_results(uri):
    return mlflow_sync.sync_versions(ResultsRepository(Path("results")), uri)


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    path = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path.parent)
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient

        MlflowClient(f"sqlite:///{path}")
    return path


@pytest.fixture
def client(empty_database, working_directory):
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{shutil.copy(empty_database, working_directory)}")


def list_runs(client, experiment):
    runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return sorted(runs, key=lambda run: run.info.start_time)


def test_each_version_is_uploaded_once_with_meta_notes_and_parts(client, log_scores, run_command):
    folds = np.arange(300) % 2
    result = log_scores(
        1, step=4, meta={"lr": 0.1}, folds=folds, metrics={"n": lambda y, s: y.mean()}
    )
    assert sync_results(client.tracking_uri) == []
    (run,) = list_runs(client, "val")
    auc = result.headline.loc["roc_auc"]
    metrics = result.metrics.set_index(["metric", "slice"])
    expected = {
        "roc_auc": auc.value,
        "roc_auc_low": auc.low,
        "roc_auc_sd": auc.sd,
        "roc_auc.fold_1": metrics.query("`class` == '1'").value["roc_auc", "fold=1"],
        "n": 1 / 3,
        "rows": 300,
        "positives": 100,
        "parts": 2,
    }
    assert {name: run.data.metrics[name] for name in expected} == pytest.approx(expected)
    assert run.data.params["meta.lr"] == "0.1"
    assert run.data.tags["rocflow.series"] == "net"
    assert client.get_metric_history(run.info.run_id, "roc_auc")[0].step == 4
    files = {file.path for file in client.list_artifacts(run.info.run_id)}
    assert {"manifest.json", "metrics.csv"} <= files and not any(".npy" in name for name in files)

    run_command("note", "net-4", "looks good")
    assert sync_results(client.tracking_uri) == []
    (updated_run,) = list_runs(client, "val")
    assert updated_run.info.run_id == run.info.run_id
    assert updated_run.data.tags["mlflow.note.content"] == "looks good"


def test_run_is_replaced_if_unfinished_or_meta_changed(client, log_scores):
    version = log_scores(1, meta={"lr": 0.1}).version
    client.create_run(client.create_experiment("val"), tags={"rocflow.version": version})
    sync_results(client.tracking_uri)
    log_scores(1, meta={"lr": 0.2})
    sync_results(client.tracking_uri)
    run_states = [(run.info.status, run.data.params["meta.lr"]) for run in list_runs(client, "val")]
    assert run_states == [("FINISHED", "0.2")]


def test_deleted_experiment_or_damaged_version_does_not_block_sync(
    client, log_scores, working_directory
):
    log_scores(1, dataset="a")
    sync_results(client.tracking_uri)
    client.delete_experiment(client.get_experiment_by_name("a").experiment_id)
    damaged_version = log_scores(3, dataset="b").version
    (working_directory / "results/b/net" / damaged_version / "roc.csv").write_text("edited")
    versions = [log_scores(2, dataset=name).version for name in "ab"]
    (warning,) = sync_results(client.tracking_uri)
    assert f"{damaged_version} is damaged" in warning
    uploaded_runs = [run for name in ("a (2)", "b") for run in list_runs(client, name)]
    assert [run.data.tags["rocflow.version"] for run in uploaded_runs] == versions


def test_restored_store_receives_missing_versions(
    client, log_scores, empty_database, working_directory
):
    versions = [log_scores(1).version]
    assert sync_results(client.tracking_uri) == []
    shutil.copy(empty_database, working_directory)
    versions.append(log_scores(2).version)
    assert sync_results(client.tracking_uri) == []
    assert [run.data.tags["rocflow.version"] for run in list_runs(client, "val")] == versions


def test_run_deleted_in_mlflow_is_not_sent_again(client, log_scores):
    log_scores(1)
    sync_results(client.tracking_uri)
    client.delete_run(list_runs(client, "val")[0].info.run_id)
    assert sync_results(client.tracking_uri) == []
    assert list_runs(client, "val") == []


def test_reverted_meta_is_sent_again(client, log_scores):
    for learning_rate in (0.1, 0.2, 0.1):
        log_scores(1, meta={"lr": learning_rate})
        assert sync_results(client.tracking_uri) == []
    assert [run.data.params["meta.lr"] for run in list_runs(client, "val")] == ["0.1"]


def test_similar_meta_keys_keep_separate_values(client, log_scores):
    keys = ["train/lr", "train_lr", "train:lr", "train|lr", "train.lr", "a//b", "a__b", "a/"]
    keys += ["x" * 300 + suffix for suffix in "ab"]
    meta = {key: index for index, key in enumerate(keys)} | {"train": {"lr": len(keys)}}
    log_scores(1, meta=meta)
    for _ in range(2):
        assert sync_results(client.tracking_uri) == []
    (run,) = list_runs(client, "val")
    params = {name: int(text) for name, text in run.data.params.items() if name[:5] == "meta."}
    assert sorted(params.values()) == list(range(len(meta)))
    assert (params["meta.train/lr"], params["meta.train_lr"]) == (0, 1)


def test_secrets_and_paths_in_format_1_are_not_uploaded(client, working_directory):
    shutil.copytree(FIXTURES / "results-format-1", working_directory / "results")
    for path in working_directory.glob("results/d/m/[0-9a-f]*/manifest.json"):
        fields = json.loads(path.read_bytes())
        del fields["checksum"]
        params = {"token": "s3cr3t-value", "db": "mysql://u:hunter2@h/x", "depth": 3}
        fields["ingredients"]["model"]["params"] = params
        fields["inputs"]["/home/ada/y.npy"] = "0" * 64
        path.write_text(json.dumps(fields | {"checksum": hash_json(fields)}))
    assert sync_results(client.tracking_uri) == []
    uploaded_runs = list_runs(client, "d")
    assert [run.data.params.get("params.depth") for run in uploaded_runs].count("3") == 2
    assert [run.data.metrics["roc_auc"] for run in uploaded_runs] == list(
        rocflow.load().history.roc_auc
    )
    files = [
        working_directory / "mlflow.db",
        *(p for p in (working_directory / "mlruns").rglob("*") if p.is_file()),
    ]
    assert sum(file.name == "manifest.json" for file in files) == 3
    assert not any(re.search(b"s3cr3t|hunter2|/home/ada", file.read_bytes()) for file in files)


@pytest.mark.parametrize("scheme", ["http", "postgresql+pg8000"])
@pytest.mark.parametrize(
    ("is_listening", "message"), [(False, "refused|connect"), (True, "no answer")]
)
def test_unresponsive_store_gives_a_warning(log_scores, monkeypatch, scheme, is_listening, message):
    monkeypatch.setattr(mlflow_sync, "CONNECT_TIMEOUT_SECONDS", 1 if is_listening else 30)
    log_scores(1)
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        if is_listening:
            server_socket.listen()
        (warning,) = sync_results(
            f"{scheme}://me:hunter2@127.0.0.1:{server_socket.getsockname()[1]}/db"
        )
    assert re.match(f"warning: tracking.mlflow: .*({message})", warning, re.S)
    assert "hunter2" not in warning


def test_unopenable_database_file_gives_a_warning(log_scores, working_directory):
    log_scores(1)
    (working_directory / "taken.db").mkdir()
    (warning,) = sync_results("sqlite:///taken.db")
    assert "unable to open" in warning
