"""Gates, the commands and MLflow tracking across successive versions of a model."""

import json
import re
import shlex
import shutil
import socket

import numpy as np
import pytest
import skops.io
from sklearn.linear_model import LogisticRegression

import rocflow
from project import BIN, FIXTURES, ROOT

BEST_GATE = {"metric": "roc_auc", "against": "best", "margin": 0.01}
# The weight of the noise: a good model, a regression, a milder second one, and the fix.
WEIGHTS_AND_VERDICTS = [("0.1", "skipped"), ("4.0", "fail"), ("2.0", "fail"), ("0.0", "pass")]


def test_overwritten_model_file_through_gates_history_diff_and_prune(project):
    project.create_binary_example(gates=[BEST_GATE])
    versions = []
    for weight, verdict in WEIGHTS_AND_VERDICTS:
        (project / "weight.txt").write_text(weight)
        project.run_workflow(expect_success=verdict != "fail")
        versions.append(project.get_latest_directory().name)
        assert list(project.read_table("gates.csv").verdict) == [verdict]
        assert list(project.read_table("history.csv").version) == versions
        if weight == "2.0":  # a rerun computes nothing, and still gates against the best
            rerun = project.run_workflow(expect_success=False)
            assert rerun.jobs == []
            assert f"m@{versions[0]}" in rerun.stderr

    listing = project.run_cli("history", "m").stdout
    assert re.findall(r"\b[0-9a-f]{12}\b", listing) == versions[::-1]

    diff = project.run_cli("diff", "m@previous", "d/m").stdout
    scores = {
        name: np.load(project.results / f"d/m/{versions[index]}/scores.npy")
        for name, index in [("new", 3), ("old", 2)]
    }
    expected = rocflow.compare(project.y, scores).iloc[0]
    assert re.search(r"model +file of params/weights", diff)
    assert f"{expected.difference:+.4f} [{expected.low:+.4f}, {expected.high:+.4f}]" in diff
    assert "matches no stored" in project.run_cli("diff", "m@zz", "m", expect_success=False).stderr
    assert "did you mean d/m" in project.run_cli("diff", "d/mm", "m", expect_success=False).stderr

    history = (project.results / "history.csv").read_bytes()
    (project.results / "history.csv").write_text("edited")
    (project.results / "report.html").unlink()
    (project / "weight.txt").write_text("0.0")
    project.run_workflow()
    assert (project.results / "history.csv").read_bytes() == history
    assert (project.results / "report.html").exists()

    (project / "weight.txt").write_text("4.0")
    project.run_workflow(expect_success=False)
    best = project.read_table("history.csv").sort_values("roc_auc").version.iloc[-1]
    assert versions[2] in project.run_cli("prune", "--keep", "0").stdout
    assert project.list_versions() == set(versions)
    project.run_cli("prune", "--keep", "0", "--yes")
    assert project.list_versions() == {best, versions[1]}
    assert [path.name for path in (project / ".rocflow").iterdir()] == [".lock"]
    project.run_cli("prune", f"m@{best[:6]}", "--yes")
    assert project.list_versions() == {versions[1]}
    project.run_cli("verify")


def test_checkpoint_series_is_gated_against_best_member(project):
    project.create_binary_example(models={"net": {"file": "epoch*.skops"}}, gates=[BEST_GATE])
    for epoch, (weight, verdict) in enumerate(WEIGHTS_AND_VERDICTS, 8):  # 10 comes after 9
        model = LogisticRegression().fit(project.x, project.y)
        model.coef_[:] = 1, float(weight)
        skops.io.dump(model, project / f"epoch{epoch}.skops")
        if epoch == 10:  # the best one still counts after its file is deleted
            (project / "epoch8.skops").unlink()
        result = project.run_workflow(expect_success=verdict != "fail")
        assert {label for label, step in result.jobs if step != "duplicates"} == {f"d/net-{epoch}"}
        assert project.read_table("gates.csv")[["model", "verdict"]].values.tolist() == [
            [f"net-{epoch}", verdict]
        ]
    assert list(project.read_table("history.csv").model) == ["net-8", "net-9", "net-10", "net-11"]
    assert project.run_cli("history", "net").stdout.count("first version") == 4

    (project / "epoch1.skops").touch()
    (project / "epoch2.skops").write_bytes((project / "epoch9.skops").read_bytes()[:-100])
    project.run_workflow(expect_success=False)
    assert list(project.read_table("summary.csv").status) == ["failed", "failed", "ok", "ok", "ok"]


def test_gate_verdicts_use_both_interval_bounds(project):
    project.create_binary_example(models={}, evaluation={"baseline": "base"})
    project.add_scores_model("base", 0.1)
    project.add_scores_model("m", 0.6)
    scores = np.load(project / "m.npy")
    auc = rocflow.roc_auc(project.y, scores)
    comparison = rocflow.compare(
        project.y, {"m": scores, "base": np.load(project / "base.npy")}
    ).iloc[0]
    assert comparison.high < 0
    cases = [
        ({"at_least": auc.low - 1e-6}, "pass", False),
        ({"at_least": auc.low + 1e-6}, "inconclusive", True),
        ({"at_least": auc.value, "inconclusive": "pass"}, "inconclusive", False),
        ({"at_least": auc.high + 1e-6}, "fail", True),
        ({"metric": "log_loss", "at_most": 5}, "pass", False),
        ({"metric": "brier", "at_most": 0.001}, "fail", True),
        ({"metric": "recall", "class": 0, "at_least": 0.5}, "pass", False),
        (
            {"metric": "f1", "average": "macro", "slice": "leak=unseen", "at_least": 0.5},
            "pass",
            False,
        ),
        ({"metric": "recall", "class": "typo", "at_least": 0.5}, "inconclusive", True),
        ({"against": "baseline", "margin": -float(comparison.low) + 1e-6}, "pass", False),
        ({"against": "baseline", "margin": -float(comparison.difference)}, "inconclusive", False),
        (
            {
                "against": "baseline",
                "margin": -float(comparison.difference),
                "inconclusive": "stop",
            },
            "inconclusive",
            True,
        ),
        ({"against": "baseline", "margin": 0}, "fail", True),
        ({"metric": "log_loss", "against": "baseline", "margin": 0}, "fail", True),
        ({"model": "base", "against": "baseline", "margin": 0}, "inconclusive", True),
    ]
    project.config["gates"] = [{"metric": "roc_auc", "model": "m"} | gate for gate, _, _ in cases]
    project.write_config()

    result = project.run_workflow(expect_success=False)

    assert project.read_table("gates.csv")[["verdict", "stops"]].values.tolist() == [
        list(case[1:]) for case in cases
    ]
    assert re.search("^warning: .* could show only a drop of", result.stderr, re.MULTILINE)
    assert set(project.read_table("summary.csv").status) == {"ok"}


def test_summary_history_and_diff_output_for_choose_on_study(project):
    project.create_binary_example(gates=[BEST_GATE])
    project.save_arrays(x_test=project.x[:150] + 0.5, y_test=project.y[:150])
    slow = {"estimator": "sklearn.linear_model.LogisticRegression", "meta": {"by": "ada"}}
    project.config["models"] = {
        "slow": slow | {"params": {"max_iter": 1}, "grid": {"C": [1e-4, 1]}}
    }
    project.config["datasets"]["d"]["split"] = {"folds": 3, "seed": 0}
    project.config["datasets"]["test"] = {"x": "x_test.npy", "y": "y_test.npy", "split": "none"}
    project.config["evaluation"] = {"choose_on": "d", "rank_by": "brier"}
    project.write_config()
    rocflow.log(project.y, project.x[:, 0], dataset="d", model="logged", results=project.results)

    result = project.run_workflow()

    chosen = project.read_table("summary.csv").set_index("model").chosen["slow"]
    assert chosen == "slow-C=1"
    assert "d: 400 rows, positive class 1 (200 rows)" in result.stdout
    assert re.search(r"model +version +Brier score \[95%\] +sd +parts +AUC", result.stdout)
    assert re.search(r"slow-C=1 .* 3 .*\n  slow-C=0.0001 .*\n  logged ", result.stdout)
    assert f"slow: {chosen} and its thresholds chosen on d." in result.stdout
    assert "converge" in result.stdout
    assert re.search("^warning: test/slow: .* skipped", result.stderr, re.MULTILINE)
    history = project.run_cli("history", "slow").stdout
    assert re.search("brier +AUC +parts +chosen +params.C +changed", history)
    assert re.search(rf"test/slow .* {chosen} ", history)
    diff = project.run_cli("diff", "slow-C=0.0001", chosen).stdout
    assert re.search(r"params.C +0.0001 +1\n", diff) and "400 rows, 3 folds" in diff
    assert set(rocflow.load(project.results).history["meta.by"].dropna()) == {"ada"}


def test_documented_commands_succeed_in_order(project):
    page = (ROOT / "docs/commands.md").read_text()
    lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines()
    stdout_by_command = {}
    for program, *arguments in (shlex.split(line, comments=True) for line in lines):
        result = project.run_command(BIN / program if program == "rocflow" else program, *arguments)
        stdout_by_command[" ".join(arguments)] = result.stdout
    listing = re.findall(r"^    (\w+) ", project.run_cli("--help").stdout, re.MULTILINE)
    assert set(listing) - {command.split()[0] for command in stdout_by_command} == {"step"}
    assert len(stdout_by_command["history --where n_estimators=150 --csv"].splitlines()) == 3
    assert re.search(
        "n_estimators +100 +150", stdout_by_command["diff digits/forest@previous forest"]
    )
    assert (project / "forest.joblib").exists()


def test_user_names_are_escaped_in_every_output(project):
    names = ["=1+1", "<b>$x$</b>", "猫 \"q\" 'r'"]
    y = np.arange(300) % 3
    project.save_arrays(
        y=y, s=np.random.default_rng(0).dirichlet([1, 1, 1], 300) * 0.7 + np.eye(3)[y] * 0.3
    )
    models = ["=SUM(1)", "<img src=x> $(touch hacked) {a} 模型"]
    dataset = {"y": "y.npy", "split": "none", "classes": names}
    gates = [{"metric": "recall", "class": "=1+1", "at_least": 0.1}]
    project.set_config(
        datasets={"@data": dataset},
        models={name: {"scores": "s.npy"} for name in models},
        gates=gates,
    )
    assert models[1] in project.run_workflow("-n").stdout
    assert models[1] in project.run_workflow().stdout

    version = project.get_latest_directory("@data/=SUM(1)")
    assert {row["class"] for row in json.loads((version / "metrics.json").read_bytes())} == {
        *names,
        None,
    }
    for path in project.results.rglob("*.csv"):
        assert not re.search(r'(^|,)"?[=@]', path.read_text(), re.MULTILINE), path
    page = (project.results / "report.html").read_text()
    assert "<img src=x>" not in page
    assert "<b>$x$" not in page
    assert "&lt;b&gt;$x$&lt;/b&gt;" in (version / "roc.svg").read_text()
    assert not (project / "hacked").exists()
    project.env["PYTHONIOENCODING"] = "ascii"
    assert "\\u6a21" in project.run_workflow().stdout


@pytest.fixture
def format_1_project(project):
    """Return a project with results in format 1, which every release must be able to open."""
    shutil.copytree(FIXTURES / "results-format-1", project.results)  # which turns links into copies
    return project


def test_format_1_results_support_all_commands(format_1_project):
    assert "All 3 stored versions" in format_1_project.run_cli("verify").stdout
    assert format_1_project.run_cli("history").stdout.count("first version") == 2
    diff = format_1_project.run_cli("diff", "m@previous", "m").stdout
    assert "Paired test on the same 60 rows" in diff
    format_1_project.create_binary_example().run_workflow()
    assert len(format_1_project.read_table("history.csv")) == 4
    assert (
        format_1_project.get_latest_directory().name
        == format_1_project.read_table("summary.csv").version[0]
    )
    assert "All 4 stored versions" in format_1_project.run_cli("verify").stdout


@pytest.mark.parametrize(
    ("file", "content", "expected_text"),
    [
        ("metrics.csv", b"edited", "metrics.csv was changed"),
        ("scores.npy", None, "scores.npy is missing"),
        ("notes.txt", b"extra", "notes.txt is not in the manifest"),
        ("manifest.json", b"{", "manifest.json was changed"),
    ],
)
def test_verify_reports_corruption_and_prune_removes_it(
    format_1_project, file, content, expected_text
):
    version = format_1_project.results / "d/other" / format_1_project.list_versions("d/other").pop()
    if content is None:
        (version / file).unlink()
    else:
        (version / file).write_bytes(content)
    message = format_1_project.run_cli("verify", expect_success=False).stderr
    assert expected_text in message
    format_1_project.run_cli(*re.search(r"rocflow (prune .*)", message)[1].split())
    assert not version.exists()


@pytest.mark.parametrize("file", ["runs.jsonl", "d/other/[0-9a-f]*/manifest.json"])
def test_newer_results_format_is_rejected(format_1_project, file):
    (path,) = format_1_project.results.glob(file)
    path.write_text(path.read_text().replace('"format": 1', '"format": 99'))
    before = format_1_project.create_binary_example().read_result_files()
    for command in (["verify"], ["run"], ["prune", "--keep", "0", "--yes"]):
        assert "newer rocflow" in format_1_project.run_cli(*command, expect_success=False).stderr
    assert format_1_project.read_result_files() == before


def test_latest_copied_as_directory_is_verified_and_pruned(format_1_project):
    (format_1_project.results / "d/other/latest/metrics.csv").write_text("edited")
    verify_errors = format_1_project.run_cli("verify", expect_success=False).stderr
    assert "its files do not match its manifest.json" in verify_errors
    format_1_project.run_cli("prune", "other@latest", "--yes")
    assert not list((format_1_project.results / "d/other").iterdir())
    assert (
        "holds no results"
        in format_1_project.run_cli("prune", "--results", "typo", expect_success=False).stderr
    )


def test_mlflow_syncs_each_version_once_after_outage(project, monkeypatch):
    with socket.socket() as closed_socket:  # bound and not listening, so it refuses
        closed_socket.bind(("127.0.0.1", 0))
        project.create_binary_example(
            tracking={"mlflow": f"http://me:secret@127.0.0.1:{closed_socket.getsockname()[1]}"}
        )
        result = project.run_workflow()
    assert "warning: tracking.mlflow" in result.stderr
    assert "secret" not in result.text

    uri = f"sqlite:///{project.directory}/mlflow.db"
    project.config["tracking"]["mlflow"] = uri
    project.write_config()
    (project / "weight.txt").write_text("0.5")
    assert "warning" not in project.run_workflow().stderr
    (project / "mlflow.db").unlink()
    assert "Nothing has changed" in project.run_workflow().stdout

    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("d").experiment_id])
    logged_metrics = [
        (run.data.tags["rocflow.version"], run.data.metrics["roc_auc"]) for run in runs
    ]
    assert sorted(logged_metrics) == sorted(
        project.read_table("history.csv")[["version", "roc_auc"]].itertuples(index=False, name=None)
    )
    assert runs[0].data.params["settings.confidence"] == "0.95"
    assert "roc.png" in {file.path for file in client.list_artifacts(runs[0].info.run_id)}
