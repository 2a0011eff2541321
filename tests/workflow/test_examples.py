"""The shipped examples, through the Snakefile and from an installed package."""

import re
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from project import BIN, FIXTURES, ROOT


def copy_checkout(directory):
    """Copy rocflow's source files into `directory`, without the output of earlier runs."""
    names = ["Snakefile", "config.yaml", "pyproject.toml", "README.md", "LICENSE"]
    for name in names:
        shutil.copy(ROOT / name, directory)
    for name in ("envs", "examples", "profiles", "scripts"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))


def test_basic_example_matches_scikit_learn(project):
    copy_checkout(project.directory)
    result = project.run_command(BIN / "snakemake", "--cores", "4")

    summary = project.read_table("summary.csv").set_index(["dataset", "model"])
    assert len(summary) == 6
    assert set(summary.status) == {"ok"}
    x, y = (np.load(ROOT / f"examples/basic/breast_cancer_{name}.npy") for name in "xy")
    x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.25, random_state=666)
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(x_train, y_train)
    row = summary.loc["breast-cancer", "logistic"]
    assert row.roc_auc == pytest.approx(
        metrics.roc_auc_score(y_test == 0, model.predict_proba(x_test)[:, 0]), abs=1e-9
    )
    assert row.recall == pytest.approx(
        metrics.recall_score(y_test, model.predict(x_test), pos_label=0)
    )
    assert "positive class malignant" in result.stdout
    assert len(project.read_table("comparison.csv")) == 2 * 3 * 6
    assert "data:image/png" in (project.results / "report.html").read_text()
    for dataset, name in summary.index:
        assert project.read_table(f"{dataset}/{name}/latest/findings.csv").empty
        assert (project.results / dataset / "roc.png").read_bytes().startswith(b"\x89PNG")
        stored_names = {
            path.name for path in project.get_latest_directory(f"{dataset}/{name}").iterdir()
        }
        assert stored_names >= {
            "metrics.json",
            "confusion.csv",
            "roc.csv",
            "roc.png",
            "roc.svg",
            "rows.npy",
        }


def test_keras_example_matches_keras_2_scores(project):
    copy_checkout(project.directory)
    project.run_command(
        BIN / "snakemake", "--cores", "4", "--configfile", "examples/keras/config.yaml"
    )

    summary = project.read_table("summary.csv").set_index("dataset")
    assert list(summary.model) == ["se-inception", "sequential"]  # and nothing of config.yaml
    validation_indices = train_test_split(np.arange(400), test_size=0.1, random_state=666)[1]
    for dataset, model_stem, labels in [
        ("five-classes", "se_inception", "y5"),
        ("two-classes", "sequential", "y2"),
    ]:
        row = summary.loc[dataset]
        version = project.get_latest_directory(f"{dataset}/{row.model}")
        scores = np.load(version / "scores.npy").astype(float)
        y = np.load(FIXTURES / f"keras2/{labels}.npy")[validation_indices].argmax(axis=1)
        np.testing.assert_array_equal(np.load(version / "rows.npy"), validation_indices)
        np.testing.assert_array_equal(np.load(version / "labels.npy"), y)
        np.testing.assert_allclose(
            scores,
            np.load(FIXTURES / f"keras2/{model_stem}.scores.npy")[validation_indices],
            atol=1e-5,
            rtol=0,
        )
        is_binary = scores.shape[1] == 2
        y_true, y_score = (y, scores[:, 1]) if is_binary else (np.eye(5)[y], scores)
        rates = metrics.precision_recall_fscore_support(
            y, scores.argmax(axis=1), average="binary" if is_binary else "macro", zero_division=0
        )
        expected = [
            metrics.roc_auc_score(y_true, y_score),
            metrics.average_precision_score(y_true, y_score),
            metrics.accuracy_score(y, scores.argmax(axis=1)),
            *rates[:3],
        ]
        actual = row[["roc_auc", "average_precision", "accuracy", "precision", "recall", "f1"]]
        assert list(actual) == pytest.approx(expected, abs=1e-9)
        assert (
            "openvino" in project.read_manifest(f"{dataset}/{row.model}")["ran"]["engine"].lower()
        )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_outside_checkout(project, tmp_path_factory, source):
    clone, venv = tmp_path_factory.mktemp("clone"), tmp_path_factory.mktemp("venv")
    copy_checkout(clone)
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=clone, check=True)
        (package,) = (clone / "dist").glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            subprocess.run([*git, *arguments], cwd=clone, check=True)
        package = f"git+file://{clone}"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    # The dependencies come from the tests' environment, but its editable rocflow does not.
    (site,) = venv.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    install_arguments = [
        "install",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--ignore-installed",
    ]
    subprocess.run([venv / "bin/python", "-m", "pip", *install_arguments, package], check=True)
    shutil.rmtree(clone)
    project.env.pop("PYTHONPATH", None)

    project.run_command(venv / "bin/rocflow", "init")
    config = (project / "config.yaml").read_text()
    (project / "config.yaml").write_text(re.sub(r"  (forest|neighbours):\n(    .*\n)+", "", config))
    result = project.run_command(venv / "bin/rocflow", "run")

    assert str(site / "rocflow/bundled") in result.stderr
    assert list(project.read_table("summary.csv").status) == ["ok", "ok"]
    assert "executor: slurm" in (site / "rocflow/bundled/profiles/slurm/config.yaml").read_text()


def test_init_does_not_overwrite_config(project):
    (project / "config.yaml").write_text("custom")
    assert "config.yaml already exists" in project.run_cli("init", expect_success=False).stderr
    assert [path.name for path in project.directory.iterdir()] == ["config.yaml"]
    assert (project / "config.yaml").read_text() == "custom"


def test_init_with_user_files_requires_only_split(project):
    project.save_arrays(**{"标签 #1": [0, 1, 0, 1], "their: scores": [0.1, 0.9, 0.6, 0.5]})
    project.run_cli("init", "study", "--y", "标签 #1.npy", "--model", "their: scores.npy")
    assert (
        "datasets.data.split: missing"
        in project.run_workflow("--directory", "study", expect_success=False).stderr
    )

    config = project / "study/config.yaml"
    config.write_text(config.read_text().replace("# split: none", "split: none"))
    assert "0.750" in project.run_workflow("--directory", "study").stdout
