"""The report and the paper files of a study that fixes its choices before the test set."""

import html
import re

import numpy as np
import pandas as pd
from sklearn.metrics import recall_score, roc_auc_score


def test_report_and_paper_match_study_data(project):
    rng = np.random.default_rng(0)
    y = (rng.random(900) < 0.3).astype(int)
    table = pd.DataFrame(
        {
            "outcome": np.where(y, "died", "lived"),
            "part": np.repeat(["train", "val", "test"], 300),
            "patient": np.arange(900) // 2,
            "age": rng.integers(20, 90, 900),
            "logit": rng.normal(3 * y - 2, 1.5),
            "platelets": np.where(
                rng.random(900) < 0.1, np.nan, rng.normal(250 - 70 * y, 50)
            ).round(),
        }
    )
    table.to_csv(project / "study.csv", index=False)
    dataset = {"table": "study.csv", "y": "outcome", "positive": "died", "groups": "patient"}
    dataset |= {"x": ["age", "logit"], "slices": {"age": {"column": "age", "bins": 3}}}
    tree = {"estimator": "sklearn.tree.DecisionTreeClassifier", "grid": {"max_depth": [1, 2]}}
    tree["preprocess"] = "tabular"
    project.set_config(
        datasets={
            name: dataset | {"split": {"by": "part", "is": name, "train": "train"}}
            for name in ("val", "test")
        },
        models={
            "net": {"scores": "logit", "output": "logits"},
            "marker": {"scores": "platelets", "direction": "lower", "missing": "drop"},
            "tree": tree,
        },
        evaluation={"choose_on": "val", "operating_points": [{"sensitivity": 0.95}]},
    )
    project.run_workflow()
    project.run_cli("paper", "paper")

    val_table, test_table = (table[table.part == name] for name in ("val", "test"))
    page = html.unescape((project.results / "report.html").read_text("utf-8"))
    threshold = re.search(r"<span>logit ≥ ([-\d.]+)</span>", page)[1]
    assert (
        0.95
        <= recall_score(val_table.outcome == "died", val_table.logit >= float(threshold))
        < 0.97
    )

    points = pd.read_csv(project / "paper/test/operating_points.csv").set_index("model")
    complete_rows = test_table.dropna()
    marker_threshold = float(points.positive_at["marker"].removeprefix("score ≤ "))
    expected = recall_score(
        complete_rows.outcome == "died", complete_rows.platelets <= marker_threshold
    )
    assert np.isclose(points.sensitivity["marker"], expected)
    models = pd.read_csv(project / "paper/test/models.csv").set_index("model")
    assert np.isclose(
        models.roc_auc["net"], roc_auc_score(test_table.outcome == "died", test_table.logit)
    )
    assert models.rows["marker"] == len(complete_rows)
    assert len(pd.read_csv(project / "paper/test/slices.csv")) == 3 * 3

    train_row_count = (table.part == "train").sum()
    val_methods, test_methods = (project / "paper/methods.md").read_text("utf-8").split("## ")[1:]
    for expected_text in (
        f"300 rows from 150 groups; {(test_table.outcome == 'died').sum()} (",
        "part was test",
        f"marker was evaluated on the {len(complete_rows)} rows for which it had a score",
        "tree stands for tree-max_depth=2",
        f"(max_depth=2), fitted on {train_row_count} training rows of the dataset val",
        "Lower values of marker meant positive. For tree, missing",
        "chosen on the dataset val for sensitivity ≥ 0.95",
    ):
        assert expected_text in test_methods
    assert f"(max_depth=1), fitted on {train_row_count} training rows." in val_methods
    assert "Specificity" in (project / "paper/test/models.tex").read_text("utf-8")
    assert "0.95 on these rows" in val_methods and "on these rows" not in test_methods
