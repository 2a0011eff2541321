"""Versions are never stale and never overwritten, and nothing is computed twice."""

import os
import re
import shutil
import sys

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB

from project import ROOT, Project

VERSION_FILES_PATTERN = "*/*/[0-9a-f]*/*"


def test_model_replaced_with_same_size_and_mtime_gets_new_version(project):
    project.create_binary_example().run_workflow()
    first_version = project.get_latest_directory()
    stored = project.read_result_files(VERSION_FILES_PATTERN)
    weights = project / "weight.txt"
    stat = weights.stat()

    for path in project.directory.glob("*.*"):
        path.touch()
    assert project.run_workflow().jobs == []

    weights.write_text("0.9")
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    project.run_workflow()
    assert project.get_latest_directory() != first_version
    assert project.read_result_files(VERSION_FILES_PATTERN).items() > stored.items()
    expected = roc_auc_score(project.y, project.x @ [1, 0.9])
    assert project.read_table("summary.csv").roc_auc[0] == pytest.approx(expected, abs=1e-12)

    weights.write_text("0.1")
    shutil.rmtree(project / ".rocflow")
    shutil.rmtree(project / ".snakemake")
    assert project.run_workflow().jobs == []
    assert project.get_latest_directory() == first_version
    assert list(project.read_table("history.csv").changed.str[:5]) == ["first", "model", "model"]
    assert len((project.results / "runs.jsonl").read_text().splitlines()) == 4


def test_new_settings_and_new_models_reuse_predictions(project):
    project.create_binary_example().run_workflow()

    project.add_scores_model("other")
    project.config["evaluation"] = {"baseline": "m"}
    project.write_config()
    assert {label for label, _ in project.run_workflow().jobs} == {"d/other"}
    assert set(project.read_table("comparison.csv").against) == {"m"}

    del project.config["models"]["other"], project.config["evaluation"]
    project.config["models"]["m"]["threshold"] = 0.9
    project.write_config()
    assert project.run_workflow().steps == {"evaluate"}
    assert project.read_table("history.csv").changed.iloc[-1] == "settings (threshold)"
    assert list(project.read_table("summary.csv").model) == ["m"]

    shutil.rmtree(project / ".rocflow")  # the stored scores serve as well as the cache
    project.save_arrays(site=np.arange(400) % 3)
    project.config["datasets"]["d"] |= {
        "classes": ["well", "ill"],
        "positive": "ill",
        "slices": {"site": "site.npy"},
    }
    project.write_config()
    assert project.run_workflow().steps == {"duplicates", "evaluate"}
    assert set(project.read_table("d/m/latest/metrics.csv").slice.dropna()) == {
        "site=0",
        "site=1",
        "site=2",
    }
    assert len(project.loader_pids) == 1
    assert len(project.list_versions()) == 3


def test_edited_code_runs_despite_stale_pyc(project):
    project.create_binary_example()
    (project / "sign.py").write_text("SIGN = +1")
    (project / "model.py").write_text(
        "from sign import SIGN\ndef load(): return lambda x: SIGN * x[:, 0]"
    )
    project.config["models"]["m"] = {"function": "model.py:load", "depends": ["sign.py"]}
    project.write_config()
    project.run_command(sys.executable, "-c", "import sign")
    stat = (project / "sign.py").stat()
    (project / "sign.py").write_text("SIGN = -1")
    os.utime(project / "sign.py", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    project.run_workflow()
    assert project.read_table("summary.csv").roc_auc[0] < 0.1

    (project / "model.py").write_text(
        (project / "model.py").read_text().replace("SIGN *", "-SIGN *")
    )
    project.run_workflow()
    assert project.read_table("summary.csv").roc_auc[0] > 0.9


def test_versions_and_results_do_not_depend_on_paths_cores_or_shards(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "b {x} 数据").mkdir()
    default_project, sharded_project = (
        Project(directory).create_binary_example() for directory in sorted(tmp_path.iterdir())
    )
    (sharded_project / "x.npy").rename(sharded_project / "my {inputs}.npy")
    sharded_project.config["datasets"]["d"]["x"] = "my {inputs}.npy"
    sharded_project.config["models"]["m"] |= {
        "shard_rows": 150,
        "batch_size": 7,
        "resources": {"mem_mb": 900},
    }
    sharded_project.write_config()

    default_project.run_workflow("--cores", "1")
    sharded = sharded_project.run_workflow("--cores", "4")

    assert re.search(r"d/m: predict took .* in 3 tasks", sharded.stderr)
    assert (
        default_project.get_latest_directory().name == sharded_project.get_latest_directory().name
    )
    assert default_project.read_manifest()["outputs"] == sharded_project.read_manifest()["outputs"]


def test_upgrade_creates_version_only_if_metrics_change(project, tmp_path_factory):
    source_copy = tmp_path_factory.mktemp("copy")
    for name in ("scripts", "profiles"):
        shutil.copytree(ROOT / name, source_copy / name)
    shutil.copy(ROOT / "Snakefile", source_copy)
    project.env["PYTHONPATH"] = str(source_copy / "scripts")
    project.create_binary_example()
    project.config["datasets"]["d"]["split"] = {"validation": 0.5, "seed": 1}
    project.config["models"]["m"] = {"estimator": "sklearn.naive_bayes.GaussianNB"}
    project.write_config()
    project.run_workflow()
    splits_path = source_copy / "scripts/rocflow/data/splits.py"

    splits_path.write_text(splits_path.read_text() + "# mended\n")
    assert project.run_workflow().steps == {"duplicates", "evaluate"}
    assert len(project.read_table("history.csv")) == len(project.list_versions()) == 1
    assert project.run_workflow().jobs == []

    splits_path.write_text(splits_path.read_text().replace("rule.seed", "(rule.seed + 1)"))
    project.run_workflow()
    train, rows = train_test_split(np.arange(400), test_size=0.5, random_state=2)
    scores = GaussianNB().fit(project.x[train], project.y[train]).predict_proba(project.x[rows])
    expected = roc_auc_score(project.y[rows], scores[:, 1])
    assert project.read_table("history.csv").roc_auc[1] == pytest.approx(expected)


@pytest.mark.parametrize("change", ["a corrected label", "a row under scores", "sorted rows"])
def test_changed_seeded_split_is_rejected_for_unchanged_model(project, change):
    project.create_binary_example(row_count=398)
    split = {"validation": 0.25, "seed": 3, "stratify": change == "a corrected label"}
    project.config["datasets"]["d"]["split"] = split
    if change == "a row under scores":  # 398 and 399 rows both give 100
        project.save_arrays(s=project.x[train_test_split(range(398), random_state=3)[1], 0])
        project.config["models"]["m"] = {"scores": "s.npy", "order": "split"}
    project.write_config()
    project.run_workflow()

    if change == "a corrected label":
        project.save_arrays(y=np.r_[1, project.y[1:]])
    elif change == "a row under scores":
        project.save_arrays(x=np.r_[project.x, [[0, 0]]], y=np.r_[project.y, 1])
    else:
        project.save_arrays(x=project.x[::-1], y=project.y[::-1])

    assert "now picks other rows" in project.run_workflow(expect_success=False).stderr
    assert len(project.list_versions()) == 1


def test_appended_row_does_not_reshuffle_trained_model_split(project):
    project.create_binary_example()
    project.config["datasets"]["d"]["split"] = {"validation": 0.25, "seed": 1}
    project.write_config()
    project.run_workflow()
    rows, initial_auc = (
        project.get_latest_directory() / "rows.npy",
        project.read_table("summary.csv").roc_auc[0],
    )
    project.save_arrays(x=np.r_[project.x, [[0, 0]]], y=np.r_[project.y, 1])

    message = project.run_workflow(expect_success=False).stderr
    assert str(rows.relative_to(project.directory.resolve())) in message

    project.config["datasets"]["d"]["split"] = {"rows": str(rows)}
    project.write_config()
    project.run_workflow()
    assert project.read_table("summary.csv").roc_auc[0] == initial_auc
    project.run_cli("prune", "--keep", "0", "--yes")
    assert rows.exists()


def test_forced_run_fails_on_score_mismatch(project):
    project.create_binary_example()
    (project / "model.py").write_text(
        "def load(weights): return lambda x: x @ [1, float(open('untracked.txt').read())]"
    )
    (project / "untracked.txt").write_text("0.1")
    project.run_workflow()
    stored = project.read_result_files(VERSION_FILES_PATTERN)
    assert project.run_workflow("-F").steps == {"duplicates", "predict", "evaluate"}

    (project / "untracked.txt").write_text("0.9")
    message = project.run_workflow("-F", expect_success=False).stderr

    assert "differ from the stored ones" in message
    assert "models.m.depends" in message
    assert "differ from the stored ones" in project.run_workflow(expect_success=False).stderr
    assert project.read_result_files(VERSION_FILES_PATTERN) == stored
    project.config["models"]["m"]["depends"] = ["untracked.txt"]
    project.write_config()
    project.run_workflow()
    assert len(project.list_versions()) == 2


def test_cached_scores_for_other_rows_are_never_used(project):
    project.create_binary_example().config["models"]["m"]["shard_rows"] = 200
    project.write_config()
    project.run_workflow("--until", "predict")
    for suffix in ("npy", "json"):
        first_shard, second_shard = sorted((project / ".rocflow/predict").glob(f"*.{suffix}"))
        shutil.copy(first_shard, second_shard)
    assert "for other rows" in project.run_workflow(expect_success=False).stderr
    project.run_workflow()
    expected = roc_auc_score(project.y, project.x @ [1, 0.1])
    assert project.read_table("summary.csv").roc_auc[0] == pytest.approx(expected)


def test_scores_are_stored_in_model_column_order(project):
    rng = np.random.default_rng(1)
    y = np.arange(300) % 3
    scores = rng.dirichlet([1, 1, 1], 300) * 0.7 + np.eye(3)[y] * 0.3
    project.save_arrays(y=np.array(["ant", "bee", "cat"])[y], a=scores, b=scores[:, [2, 0, 1]])
    models = {"a": {"scores": "a.npy"}, "b": {"scores": "b.npy", "classes": ["cat", "ant", "bee"]}}
    project.set_config(datasets={"d": {"y": "y.npy", "split": "none"}}, models=models)
    project.run_workflow()

    stored, labels = (
        np.load(project.get_latest_directory("d/b") / name) for name in ("scores.npy", "labels.npy")
    )
    np.testing.assert_array_equal(stored, scores[:, [2, 0, 1]])
    np.testing.assert_array_equal(stored[np.arange(300), labels], scores[np.arange(300), y])
    comparison = project.read_table("comparison.csv")
    assert set(comparison.difference) == {0}
    assert set(comparison.p_value) == {1}


def test_rotated_copies_of_training_images_are_excluded_from_unseen_slice(project):
    rng = np.random.default_rng(2)
    images, y = rng.integers(0, 256, (150, 8, 8), dtype="uint8"), np.arange(150) % 2
    project.save_arrays(
        x=np.r_[images, np.rot90(images, axes=(1, 2))], y=np.r_[y, y], s=rng.random(300)
    )
    dataset = {"x": "x.npy", "y": "y.npy", "split": {"validation": 0.5, "seed": 0}}
    project.set_config(
        datasets={"d": dataset}, models={"m": {"scores": "s.npy"}, "n": {"scores": "s.npy"}}
    )
    result = project.run_workflow()

    rows = np.load(project.get_latest_directory() / "rows.npy")
    unseen = rows[np.isin((rows + 150) % 300, rows)]
    expected = roc_auc_score(unseen % 2, np.load(project / "s.npy")[unseen])
    assert project.read_table("summary.csv").roc_auc_unseen[0] == pytest.approx(expected)
    assert "leak=unseen" in set(project.read_table("d/m/latest/metrics.csv").slice)
    assert "duplicate-rows" in set(project.read_table("d/m/latest/findings.csv").check)
    assert "on unseen rows" in result.stdout
    assert result.jobs.count(("d", "duplicates")) == 1
