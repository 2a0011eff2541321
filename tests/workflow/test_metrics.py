"""End-to-end runs with weights, a user-defined metric and a model with a third score column."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn import metrics as sk

USER_METRIC_SOURCE = """
import numpy as np

def cost(y, scores, sample_weight):
    if scores[0, 0] == 0.5:
        raise ValueError("no opinion")
    called = scores.argmax(axis=1) == 1
    return np.average(np.where(y == 1, 20 * ~called, called), weights=sample_weight)
"""


def test_weighted_user_metric_for_two_and_three_column_models(project):
    rng = np.random.default_rng(0)
    y = (rng.random(555) < 0.4).astype(int)
    weights = rng.choice([1.0, 4.0], 555)
    scores = {
        name: softmax(rng.normal(size=(555, column_count)) + 1.5 * np.eye(column_count)[y], axis=1)
        for name, column_count in (("two", 2), ("three", 3))
    }
    project.save_arrays(y=y, weights=weights, flat=np.full(555, 0.5), **scores)
    (project / "user_metric.py").write_text(USER_METRIC_SOURCE)
    project.set_config(
        datasets={"d": {"y": "y.npy", "weights": "weights.npy", "split": "none"}},
        models={name: {"scores": f"{name}.npy"} for name in (*scores, "flat")},
        evaluation={
            "metrics": {"cost": {"function": "user_metric.py:cost", "better": "lower"}},
            "resamples": 200,
        },
    )

    result = project.run_workflow(expect_success=False)

    summary = project.read_table("summary.csv").set_index("model")
    assert summary.status["flat"] == "failed" and 'metric "cost" raised ValueError' in result.stderr
    recall = {}
    cost = {}
    for name, model_scores in scores.items():
        predicted_mask = model_scores.argmax(axis=1) == 1
        recall[name] = sk.recall_score(y, predicted_mask, sample_weight=weights)
        cost[name] = np.average(np.where(y, 20 * ~predicted_mask, predicted_mask), weights=weights)
        assert summary.recall[name] == pytest.approx(recall[name])
        table = pd.read_csv(project.results / "d" / name / "latest" / "metrics.csv")
        row = table[table.metric == "cost"].iloc[0]
        assert row.low < row.value < row.high and row.value == pytest.approx(cost[name])
        auc = table[(table.metric == "roc_auc") & (table["class"] == 1)].iloc[0]
        assert auc.value == pytest.approx(
            sk.roc_auc_score(y, model_scores[:, 1], sample_weight=weights)
        )
        assert (auc.rows, auc.positives) == (555, y.sum())
    comparison = project.read_table("comparison.csv").set_index("metric")
    for metric, values in ("recall", recall), ("cost", cost):
        row = comparison.loc[metric]
        assert row.difference == pytest.approx(values[row.model] - values[row.against])
        assert row.low < row.difference < row.high


def test_metric_is_recomputed_when_its_inputs_change(project):
    def write_metric(factor):
        (project / "user_metric.py").write_text(
            "from pathlib import Path\n"
            f"def cost(y, scores):\n    return {factor} * float(Path('price.txt').read_text())\n"
        )

    def read_value():
        table = pd.read_csv(project.get_latest_directory() / "metrics.csv")
        return table.value[table.metric == "cost/row"].item()

    metric = {"function": "user_metric.py:cost"}
    project.create_binary_example(
        models={}, evaluation={"metrics": {"cost/row": metric}, "resamples": 100}
    )
    project.add_scores_model("m")
    write_metric(1)
    (project / "price.txt").write_text("5")
    project.run_workflow()
    write_metric(2)
    project.run_workflow()
    assert read_value() == 10

    (project / "price.txt").write_text("6")
    for arguments in ["-F"], []:  # the mismatch also fails later runs
        error = project.run_workflow(*arguments, expect_success=False).stderr
        assert "is 12, but 10 is stored" in error and "metrics.cost/row.depends" in error

    metric["depends"] = ["price.txt"]
    project.write_config()
    project.run_workflow()
    (project / "price.txt").write_text("7")
    project.run_workflow()
    assert read_value() == 14
