"""End-to-end runs on a single table, checked against pandas and scikit-learn."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score, roc_auc_score
from sklearn.model_selection import StratifiedKFold

from project import ROOT, Project


def read_summary(project):
    return pd.read_csv(project.results / "summary.csv").set_index("model")


def test_table_example_matches_scikit_learn(tmp_path):
    project = Project(tmp_path)
    shutil.copytree(ROOT / "examples/table", project / "examples/table")
    result = project.run_workflow("--configfile", "examples/table/config.yaml")
    assert "radius, texture, perimeter" in result.text
    summary = read_summary(project)
    assert set(summary.index) == {"logistic", "tree-max_depth=2", "tree-max_depth=4", "texture"}

    table = pd.read_csv(project / "examples/table/tumours.csv")
    folds = StratifiedKFold(5, shuffle=True, random_state=1).split(table, table.diagnosis)
    validation = [table.iloc[rows].dropna() for _, rows in folds]
    expected = np.mean(
        [
            roc_auc_score(fold_table.diagnosis == "malignant", fold_table.texture)
            for fold_table in validation
        ]
    )
    assert summary.roc_auc["texture"] == pytest.approx(expected)
    findings = pd.read_csv(project.results / "tumours/texture/latest/findings.csv")
    assert findings.set_index("check").message["missing-scores"].startswith("28 of 569")


def test_date_split_with_groups_weights_unknown_labels_and_ensemble(tmp_path):
    project = Project(tmp_path)
    rng = np.random.default_rng(0)
    patient = np.arange(600) // 3
    ill = rng.integers(2, size=200)[patient]
    table = pd.DataFrame(
        {
            "patient": patient,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(patient, "D"),
            "view": rng.choice(["front", "side"], 600, p=[0.8, 0.2]),
            "weight": rng.uniform(1, 3, 200)[patient],
            "platelets": rng.normal(250 - 40 * ill, 50),
            "risk": 1 / (1 + np.exp(-rng.normal(ill))),
            "ill": np.where(rng.random(600) < 0.1, -1, ill),
        }
    )
    table.to_csv(project / "visits.csv", index=False)
    dataset = {"table": "visits.csv", "y": "ill", "unknown": -1, "where": {"view": "front"}}
    dataset |= {"groups": "patient", "weights": "weight", "aggregate": "mean"}
    dataset |= {"include": ["platelets", "risk"]}
    project.set_config(
        datasets={"d": dataset | {"split": {"by": "day", "last": "80d"}}},
        models={
            "fit": {"estimator": "sklearn.linear_model.LogisticRegression"},
            "risk": {"scores": "risk"},
            "low": {"scores": "platelets", "direction": "lower", "threshold": 230},
            "both": {"ensemble": ["fit", "risk"]},
        },
    )
    project.run_workflow()

    filtered = table.query("view == 'front'")
    validation_mask = filtered.day > filtered.day.max() - pd.Timedelta("80D")
    train = filtered[~validation_mask].query("ill >= 0")
    validation = filtered[validation_mask].query("ill >= 0")
    inputs = ["platelets", "risk"]
    fit_scores = (
        LogisticRegression().fit(train[inputs], train.ill).predict_proba(validation[inputs])[:, 1]
    )
    validation = validation.assign(
        fit=fit_scores, both=(fit_scores + validation.risk) / 2, low=-validation.platelets
    )
    means = validation.groupby("patient").mean(numeric_only=True)
    summary = read_summary(project)
    for model in project.config["models"]:
        expected = roc_auc_score(means.ill, means[model], sample_weight=means.weight)
        assert summary.roc_auc[model] == pytest.approx(expected), model
    manifests = {
        model: json.loads((project.results / f"d/{model}/latest/manifest.json").read_text())
        for model in ("fit", "both")
    }
    assert list(manifests["fit"]["input_schema"]["columns"]) == list(train[inputs])
    time_ranges = {
        split_name: [str(rows.day.min().date()), str(rows.day.max().date())]
        for split_name, rows in (("training", train), ("validation", validation))
    }
    assert manifests["both"]["input_schema"] == {"time_ranges": time_ranges}
    recall = recall_score(means.ill, means.platelets <= 230, sample_weight=means.weight)
    assert (summary.recall["low"], summary.threshold["low"]) == (pytest.approx(recall), 230)
