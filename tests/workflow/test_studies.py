"""Folds, seeds, grids, ensembles and `choose_on`, checked against plain scikit-learn."""

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score, roc_auc_score
from sklearn.model_selection import KFold, RepeatedStratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

LOGISTIC = "sklearn.linear_model.LogisticRegression"


def simulate_data(row_count, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=row_count)
    return rng.normal(size=(row_count, 4)) + y[:, None] * [1, 0.5, 0, 0], y


def read_part_aucs(project, model):
    metrics = project.read_table(f"{model}/latest/metrics.csv").query("metric == 'roc_auc'")
    return metrics.dropna(subset="slice").set_index("slice").value


def test_repeated_folds_seeds_grid_and_ensemble_match_scikit_learn(project):
    x, y = simulate_data(200)
    project.save_arrays(x=x, y=y)
    forest_params = {"n_estimators": 5, "max_depth": 3}
    split = {"folds": 3, "repeats": 2, "seed": 1, "stratify": True}
    project.set_config(
        datasets={"d": {"x": "x.npy", "y": "y.npy", "split": split}},
        models={
            "linear": {"estimator": LOGISTIC, "grid": {"C": [0.01, 1]}},
            "forest": {
                "estimator": "sklearn.ensemble.RandomForestClassifier",
                "params": forest_params,
                "seeds": 2,
            },
            "both": {"ensemble": ["linear-C=1", "forest"]},
        },
    )
    project.run_workflow()

    folds = RepeatedStratifiedKFold(n_splits=3, n_repeats=2, random_state=1)
    forests = [RandomForestClassifier(random_state=seed, **forest_params) for seed in (0, 1)]
    linear_aucs = cross_val_score(LogisticRegression(C=0.01), x, y, cv=folds, scoring="roc_auc")
    forest_aucs = [
        cross_val_score(estimator, x, y, cv=folds, scoring="roc_auc") for estimator in forests
    ]
    ensemble_aucs = []
    for train, test in folds.split(x, y):
        member_scores = [
            estimator.fit(x[train], y[train]).predict_proba(x[test])[:, 1]
            for estimator in [LogisticRegression(), *forests]
        ]
        ensemble_aucs.append(
            roc_auc_score(y[test], member_scores[0] + (member_scores[1] + member_scores[2]) / 2)
        )
    summary = project.read_table("summary.csv").set_index("model").roc_auc
    assert list(summary.index) == ["linear-C=0.01", "linear-C=1", "forest", "both"]
    assert summary[["linear-C=0.01", "forest", "both"]].tolist() == pytest.approx(
        [linear_aucs.mean(), np.mean(forest_aucs), np.mean(ensemble_aucs)]
    )
    assert read_part_aucs(project, "d/linear-C=0.01")["fold=1.2"] == pytest.approx(linear_aucs[5])
    assert read_part_aucs(project, "d/forest")["seed=1"] == pytest.approx(forest_aucs[1].mean())

    project.config["models"]["linear"]["grid"]["C"].append(10)
    project.write_config()
    assert {label for label, _ in project.run_workflow().jobs} == {"d/linear-C=10"}

    project.run_cli("export", "linear-C=10", "all.joblib")
    expected = LogisticRegression(C=10).fit(x, y).predict_proba(x)
    np.testing.assert_allclose(joblib.load(project / "all.joblib").predict_proba(x), expected)


def test_per_fold_and_per_seed_files_are_evaluated_as_parts(project):
    x, y = simulate_data(150)
    project.save_arrays(x=x, y=y)
    (project / "runs").mkdir()
    expected = []
    out_of_fold = np.empty(150)
    for fold, (train, test) in enumerate(KFold(3, shuffle=True, random_state=4).split(x)):
        model = LogisticRegression().fit(x[train], y[train])
        joblib.dump(model, project / f"runs/fold{fold}.joblib")
        out_of_fold[test] = model.predict_proba(x[test])[:, 1]
        expected.append(roc_auc_score(y[test], out_of_fold[test]))
        for seed in (7, 12):
            project.save_arrays(**{f"runs/a_{fold}_{seed}": out_of_fold[test]})
    project.save_arrays(oof=out_of_fold)
    project.set_config(
        datasets={
            "d": {"x": "x.npy", "y": "y.npy", "split": {"folds": 3, "seed": 4}},
            "all": {"x": "x.npy", "y": "y.npy", "split": "none"},
        },
        models={
            "files": {"file": "runs/fold{fold}.joblib", "trust": True},
            "oof": {"scores": "oof.npy", "datasets": ["d"]},
            "run": {"scores": "runs/*_{fold}_{seed}.npy", "datasets": ["d"]},
        },
    )
    project.run_workflow()
    summary = project.read_table("summary.csv")
    assert list(summary.model) == ["files", "oof", "run-a", "files"]
    assert summary.roc_auc[:3].tolist() == pytest.approx([np.mean(expected)] * 3)
    assert {"seed=7", "seed=12", "fold=2"} <= set(read_part_aucs(project, "d/run-a").index)
    assert list(read_part_aucs(project, "all/files").index) == ["seed=0", "seed=1", "seed=2"]
    assert project.read_manifest("all/files")["ingredients"]["model"]["fold models"] == [
        "0",
        "1",
        "2",
    ]
    assert "fold models" not in project.read_manifest("d/files")["ingredients"]["model"]

    (project / "runs/fold1.joblib").unlink()
    (project / "runs/a_2_12.npy").unlink()
    message = project.run_workflow(expect_success=False).stderr
    assert "has the folds 0, 2, but the dataset has 0, 1, 2" in message
    assert "a_2_12.npy does not exist" in message


def test_member_and_threshold_chosen_on_validation_apply_to_test_set(project):
    x, y = simulate_data(900)
    part = np.repeat(["train", "val", "test"], 300)
    patient = np.arange(900)
    patient[-5:] = 400
    frame = pd.DataFrame(x, columns=list("abcd")).assign(y=y, part=part, patient=patient)
    frame.to_csv(project / "t.csv", index=False)
    dataset = {"table": "t.csv", "y": "y", "groups": "patient"}
    project.set_config(
        datasets={
            "test": dataset | {"split": {"by": "part", "is": "test"}},
            "val": dataset | {"split": {"by": "part", "is": "val", "train": "train"}},
        },
        models={
            "knn": {
                "estimator": "sklearn.neighbors.KNeighborsClassifier",
                "grid": {"n_neighbors": [1, 40, 3]},
            }
        },
        evaluation={"choose_on": "val", "operating_points": [{"sensitivity": 0.9}]},
    )
    result = project.run_workflow()

    scores = KNeighborsClassifier(40).fit(x[:300], y[:300]).predict_proba(x)[:, 1]
    val = slice(300, 600)
    test = slice(600, 900)
    threshold = max(t for t in scores[val] if recall_score(y[val], scores[val] >= t) >= 0.9)
    row = project.read_table("summary.csv").iloc[0]
    assert (row.dataset, row.model, row.chosen) == ("test", "knn", "knn-n_neighbors=40")
    assert row.roc_auc == pytest.approx(roc_auc_score(y[test], scores[test]))
    assert row.threshold == threshold
    assert row.recall == pytest.approx(recall_score(y[test], scores[test] >= threshold))
    assert set(project.read_table("test/knn/latest/operating_points.csv").threshold) == {threshold}
    assert [job for job in result.jobs if job[0] == "test/knn"] == [
        ("test/knn", "predict"),
        ("test/knn", "evaluate"),
    ]
    findings = project.read_table("test/knn/latest/findings.csv").set_index("check").message
    assert findings["choice-leak"].startswith("1 of 296 groups")
    assert project.run_workflow().jobs == []

    project.config["models"]["knn"]["grid"]["n_neighbors"].remove(40)
    project.write_config()
    project.run_workflow()
    assert project.read_manifest("test/knn")["chosen"]["member"] == "knn-n_neighbors=3"
    project.run_cli("export", "knn", "chosen.joblib")
    exported = joblib.load(project / "chosen.joblib")
    inputs = frame[list("abcd")][test]
    stored_scores = np.load(project.get_latest_directory("test/knn") / "scores.npy")
    np.testing.assert_allclose(exported.predict_proba(inputs), stored_scores)
    recall = recall_score(y[test], exported.predict(inputs))
    assert recall == pytest.approx(project.read_table("summary.csv").recall[0])


def test_choose_on_with_folds_refits_on_all_rows_for_test_set(project):
    x, y = simulate_data(120)
    test_x, test_y = simulate_data(100, seed=1)
    test_x[:10] = x[:10]
    project.save_arrays(x=x, y=y, late=test_x[:, 0], test_x=test_x, test_y=test_y)
    project.set_config(
        datasets={
            "dev": {"x": "x.npy", "y": "y.npy", "split": {"folds": 3, "seed": 0}},
            "test": {"x": "test_x.npy", "y": "test_y.npy", "split": "none"},
        },
        models={
            "linear": {"estimator": LOGISTIC},
            "late": {"scores": "late.npy", "datasets": "test"},
        },
        evaluation={"choose_on": "dev"},
    )
    assert "10 of 100 rows are also among" in project.run_workflow().stdout
    np.testing.assert_allclose(
        np.load(project.get_latest_directory("test/linear") / "scores.npy"),
        scores := LogisticRegression().fit(x, y).predict_proba(test_x),
    )
    unseen_aucs = project.read_table("summary.csv").set_index(["dataset", "model"]).roc_auc_unseen
    assert unseen_aucs["test", "linear"] == pytest.approx(
        roc_auc_score(test_y[10:], scores[10:, 1])
    )
    assert "not-chosen" in set(project.read_table("test/late/latest/findings.csv").check)
