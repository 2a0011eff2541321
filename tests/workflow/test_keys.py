"""Cache keys: each change to a project reruns exactly the expected tasks."""

import shutil

import numpy as np
import pandas as pd
import pytest

from project import Project
from rocflow.config.load import load_config
from rocflow.workflow.planning.planner import build_plan
from rocflow.workflow.run_options import MachineInfo, RunOptions

pytestmark = pytest.mark.xdist_group("keys")

MODEL_SOURCE = """
import pathlib
def load(directory):
    weight = float((pathlib.Path(directory) / "weight.txt").read_text())
    return lambda x: x[:, 0] + weight * x[:, 1]
"""


@pytest.fixture(scope="module")
def completed_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("finished"))
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    columns = {"a": rng.normal(y), "b": rng.normal(size=200), "marker": rng.normal(y)}
    frame = pd.DataFrame(
        columns | {"y": y, "site": np.arange(200) % 3, "part": np.arange(200) // 100}
    )
    frame.to_csv(project / "t.csv", index=False)
    (project / "serve.py").write_text(MODEL_SOURCE)
    (project / "weights").mkdir()
    (project / "weights/weight.txt").write_text("0.1")
    (project / "cost.py").write_text("def cost(y, scores): return float(y.mean())")
    project.set_config(
        datasets={
            "d": {"table": "t.csv", "x": ["a", "b"], "y": "y", "split": {"by": "part", "is": 1}}
        },
        models={
            "fit": {"estimator": "sklearn.linear_model.LogisticRegression", "seeds": [0]},
            "net": {"function": "serve.py:load", "params": {"directory": "weights"}, "depends": []},
            "marker": {"scores": "marker"},
        },
    )
    project.run_workflow()
    return project


def make_table_edit(modify_frame):
    def apply_edit(project):
        frame = pd.read_csv(project / "t.csv")
        modify_frame(frame)
        frame.to_csv(project / "t.csv", index=False)

    return apply_edit


def make_cell_edit(row, column, value):
    def set_cell(frame):
        frame.loc[row, column] = value

    return make_table_edit(set_cell)


def make_config_edit(*keys, **values):
    def apply_edit(project):
        section = project.config
        for key in keys:
            section = section.setdefault(key, {})
        section.update(values)

    return apply_edit


def move_input_files(project):
    (project / "t.csv").rename(project / "other.csv")
    (project / "weights").rename(project / "elsewhere")
    project.config["datasets"]["d"]["table"] = "other.csv"
    project.config["models"]["net"]["params"]["directory"] = "elsewhere"


def with_cache_removed(apply_edit):
    return lambda project: (shutil.rmtree(project / ".rocflow"), apply_edit(project))


EVALUATE_TASKS = "evaluate fit, evaluate net, evaluate marker"
FIT_TASKS = "fit fit seed=0"  # a short fit also predicts
CHANGES = {
    "nothing": (lambda project: None, ""),
    "another column": (make_table_edit(lambda frame: frame.insert(0, "note", "text")), ""),
    "an unused column": (make_cell_edit(150, "site", 7), ""),
    "moved files": (move_input_files, ""),
    "meta": (make_config_edit("models", "net", meta={"lr": 0.1}), ""),
    "resources": (make_config_edit("models", "net", resources={"mem_mb": 900}, batch_size=7), ""),
    "the baseline": (make_config_edit("evaluation", baseline="net", rank_by="brier"), ""),
    "a gate": (make_config_edit(gates=[{"metric": "roc_auc", "at_least": 0.5}]), ""),
    "the confidence": (make_config_edit("evaluation", confidence=0.9), EVALUATE_TASKS),
    "the confidence, without the cache": (
        with_cache_removed(make_config_edit("evaluation", confidence=0.9)),
        f"duplicates, {EVALUATE_TASKS}",
    ),
    "a metric": (make_config_edit("evaluation", metrics={"cost": "cost.py:cost"}), EVALUATE_TASKS),
    "a slice": (make_config_edit("datasets", "d", slices={"site": "site"}), EVALUATE_TASKS),
    "a threshold": (make_config_edit("models", "fit", threshold=0.3), "evaluate fit"),
    "a marker's value": (make_cell_edit(150, "marker", 9.0), "evaluate marker"),
    "a validation label": (make_cell_edit(150, "y", 1), EVALUATE_TASKS),
    "a training label": (make_cell_edit(0, "y", 1), f"{FIT_TASKS}, {EVALUATE_TASKS}"),
    "an input": (
        make_cell_edit(150, "a", 9.0),
        f"duplicates, {FIT_TASKS}, predict net, {EVALUATE_TASKS}",
    ),
    "a parameter": (
        make_config_edit("models", "fit", params={"C": 2}),
        f"{FIT_TASKS}, evaluate fit",
    ),
    "one more seed": (
        make_config_edit("models", "fit", seeds=[0, 1]),
        "fit fit seed=1, evaluate fit",
    ),
    "a grid": (
        make_config_edit("models", "net", params={}, grid={"directory": ["weights"]}),
        "evaluate net-directory=weights",
    ),
    "a file in a directory of params": (
        lambda project: (project / "weights/weight.txt").write_text("0.9"),
        "predict net, evaluate net",
    ),
}


@pytest.mark.parametrize("change_name", CHANGES)
def test_change_reruns_expected_tasks(completed_project, change_name, tmp_path, monkeypatch):
    project = Project(
        shutil.copytree(completed_project.directory, tmp_path / "copy", symlinks=True)
    )
    project.config = completed_project.read_config()
    apply_edit, expected = CHANGES[change_name]
    apply_edit(project)
    project.write_config()
    monkeypatch.chdir(project.directory)

    config = load_config(project / "config.yaml")
    plan = build_plan(
        RunOptions(config=config, machine=MachineInfo(2, 2, False), invocation_id="0")
    )

    task_names = [f"{task.step} {task.label[2:]}".strip() for task in plan.schedule.tasks]
    assert sorted(task_names) == sorted(filter(None, expected.split(", ")))
