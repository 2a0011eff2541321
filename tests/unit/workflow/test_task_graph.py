"""Tests which fits are fused with their predictions, and what the fused tasks write."""

from pathlib import Path

import numpy as np
import pytest

from rocflow.config.load import parse_config
from rocflow.workflow.execution.tasks import load_schedule, save_schedule
from rocflow.workflow.planning.planner import build_plan
from rocflow.workflow.run_options import MachineInfo, RunOptions

ESTIMATOR = {"estimator": "sklearn.naive_bayes.GaussianNB"}
HOLDOUT_SPLIT = {"validation": 0.5, "seed": 0}


@pytest.fixture(autouse=True)
def input_files(working_directory):
    np.save("x.npy", np.random.default_rng(0).normal(size=(100, 2)))
    np.save("y.npy", np.arange(100) % 2)


def plan_models(models, split=HOLDOUT_SPLIT):
    dataset = {"x": "x.npy", "y": "y.npy", "split": split}
    config = parse_config({"datasets": {"d": dataset}, "models": models})
    machine = MachineInfo(2, 2, has_gpu=False)
    return build_plan(RunOptions(config=config, machine=machine, invocation_id="0"))


def select_tasks(plan, step):
    return [task for task in plan.schedule.tasks if task.step == step]


def test_short_fit_is_one_task_that_writes_model_and_scores():
    plan = plan_models({"m": ESTIMATOR})
    (fit_task,) = select_tasks(plan, "fit")
    (part,) = plan.specs[0].parts
    assert list(map(Path, fit_task.output_paths)) == [*part.build.output_paths, *part.shard_paths]
    assert not select_tasks(plan, "predict")
    assert fit_task.id in plan.evaluate_tasks["d/m"].dependency_ids


def test_fused_fold_fit_writes_only_scores():
    plan = plan_models({"m": ESTIMATOR}, split={"folds": 3, "seed": 0})
    output_paths = [list(map(Path, task.output_paths)) for task in select_tasks(plan, "fit")]
    assert output_paths == [part.shard_paths for part in plan.specs[0].parts]
    assert not select_tasks(plan, "predict")


@pytest.mark.parametrize(
    "models",
    [{"m": ESTIMATOR | {"shard_rows": 25}}, {"m": ESTIMATOR, "n": ESTIMATOR | {"threshold": 0.3}}],
    ids=["two shards", "two models"],
)
def test_fit_with_two_dependents_is_not_fused(models):
    plan = plan_models(models)
    (fit_task,) = select_tasks(plan, "fit")
    assert fit_task.shard_index is None
    assert [task.dependency_ids for task in select_tasks(plan, "predict")] == [[fit_task.id]] * 2


def test_fit_cached_in_earlier_artifact_format_is_not_reused():
    build = plan_models({"m": ESTIMATOR}).specs[0].parts[0].build
    build.metadata_path.parent.mkdir()
    build.metadata_path.write_text("{}")
    build.metadata_path.with_suffix(f".py{build.python_version}.model").write_text("old pickle")
    assert select_tasks(plan_models({"m": ESTIMATOR}), "fit")
    build.artifact_path.write_text("current pickle")
    assert not select_tasks(plan_models({"m": ESTIMATOR}), "fit")


def test_schedule_round_trips_through_json():
    schedule = plan_models({"m": ESTIMATOR | {"resources": {"mem_mb": 900}}}).schedule
    save_schedule(Path("schedule.json"), schedule)
    assert load_schedule(Path("schedule.json")) == schedule
