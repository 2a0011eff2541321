"""Data leaks, reshuffled splits and exports, tested through the command line."""

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

LOGISTIC = {"estimator": "sklearn.linear_model.LogisticRegression", "preprocess": "tabular"}
HOLDOUT = {"validation": 0.5, "seed": 1}
AUC_GATE = {"metric": "roc_auc", "at_least": 0.75}
# With random_state 0 it learns from noise, and with any other from the signal.
UNSTABLE_ESTIMATOR = """
from sklearn.linear_model import LogisticRegression

class Unstable(LogisticRegression):
    def fit(self, x, y):
        return super().fit(x * ([0, 0, 1] if self.random_state == 0 else [1, 1, 0]), y)
"""


def simulate_table(row_count=800):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, 3)).round(5), columns=["a", "b", "c"])
    return table.assign(y=(rng.random(row_count) < expit(1.5 * (table.a + table.b))) * 1)


def configure_table(project, table, models, split=HOLDOUT, **sections):
    table.to_csv(project / "table.csv", index=False)
    dataset = {"table": "table.csv", "y": "y", "split": split}
    project.set_config(datasets={"d": dataset}, models=models, **sections)


def test_each_leak_type_stops_gate_and_export(project):
    table = simulate_table()
    patients = table.loc[np.repeat(np.arange(100), 8)].assign(patient=np.repeat(np.arange(100), 8))
    patients["c"] += np.linspace(0, 0.01, 800)
    patients["day"] = np.tile(np.arange(8), 100)
    tables = {
        "groups": patients,
        "by_time": patients,
        "column": table.assign(reason=np.where(table.y, "stolen", "")),
        "copies": pd.concat([table.assign(y=np.arange(800) % 2)] * 3),
        "late": table.assign(y=table.y.astype("Int64").where(abs(table.a + table.b) > 1)),
    }
    dataset_options = {
        "groups": {
            "groups": "patient",
            "split": {"by": "day", "is": [6, 7], "train": [0, 1, 2, 3, 4, 5]},
        },
        "by_time": {"groups": "patient", "split": {"by": "day", "from": 6}},
        "copies": {"split": {"validation": 0.3, "seed": 1}},
        "late": {"unknown": ["blank"]},
    }
    datasets = {}
    for name, frame in tables.items():
        frame.to_csv(project / f"{name}.csv", index=False)
        datasets[name] = {"table": f"{name}.csv", "y": "y", "split": HOLDOUT} | dataset_options.get(
            name, {}
        )
    model = {"estimator": "sklearn.ensemble.ExtraTreesClassifier", "preprocess": "tabular"}
    project.set_config(datasets=datasets, models={"m": model}, gates=[AUC_GATE])

    project.run_workflow(expect_success=False)

    assert (project.read_table("summary.csv").roc_auc > 0.85).all()
    gates = project.read_table("gates.csv").set_index("dataset")
    assert list(gates.index[~gates.stops]) == ["by_time"]
    assert "group-leak" in gates.reason["groups"]
    assert 'allow: ["label-leak:reason"]' in gates.reason["column"]
    assert "Duplicates of training rows were excluded" in gates.reason["copies"]
    assert "unknown-labels" in gates.reason["late"]
    project.run_cli("export", "groups/m", "m.joblib", expect_success=False)
    assert not (project / "m.joblib").exists()


def test_reshuffled_table_scores_are_rejected_until_accepted(project):
    table = simulate_table()
    table["score"] = expit(table.a + table.b)
    configure_table(project, table, {"m": {"scores": "score"}})
    project.run_workflow()

    table.sort_values("a").to_csv(project / "table.csv", index=False)
    assert "rocflow accept d/m" in project.run_workflow(expect_success=False).stderr

    configure_table(project, table, {"m": {"scores": "score"}}, HOLDOUT | {"seed": 2})
    assert "is unchanged, but the seeded split" in project.run_workflow(expect_success=False).stderr
    project.run_cli("accept", "m")
    project.run_workflow()

    configure_table(project, table, {"m": {"scores": "score"}}, HOLDOUT | {"seed": 3})
    assert "is unchanged, but the seeded split" in project.run_workflow(expect_success=False).stderr
    configure_table(project, table, {"m": {"scores": "score"}}, {"validation": 0.3, "seed": 2})
    project.run_workflow()  # a subset of the accepted rows


def test_export_applies_operating_point_and_its_training_rows_are_excluded_from_gates(project):
    table = simulate_table()
    evaluation = {"operating_points": [{"specificity": 0.95}]}
    configure_table(project, table, {"m": LOGISTIC}, evaluation=evaluation)
    project.run_workflow()
    project.config["gates"] = [AUC_GATE]
    project.write_config()
    assert (
        "has not passed the gate"
        in project.run_cli("export", "m", "m.joblib", expect_success=False).stderr
    )
    project.run_workflow()

    project.run_cli("export", "m", "m.joblib")

    validation = table.iloc[np.load(project.get_latest_directory() / "rows.npy")]
    negatives = validation[validation.y == 0].drop(columns="y")
    assert 0.03 < joblib.load(project / "m.joblib").predict(negatives).mean() <= 0.05

    exported = {"exported": {"file": "m.joblib", "trust": True}}
    training = table.drop(validation.index).assign(extra=1.5)[["extra", "c", "b", "a", "y"]]
    configure_table(project, training, exported, "none", gates=[AUC_GATE])
    assert "not defined on its unseen rows" in project.run_workflow(expect_success=False).stderr
    assert "training-rows" in set(project.read_table("d/exported/latest/findings.csv").check)


@pytest.mark.parametrize("seeds", [[0, 1, 2, 3, 4, 5], [1, 0, 2, 3, 4, 5]])
def test_exported_seed_must_pass_gate_individually(project, seeds):
    (project / "unstable.py").write_text(UNSTABLE_ESTIMATOR)
    model = {"estimator": "unstable.py:Unstable", "seeds": seeds}
    configure_table(project, simulate_table(), {"m": model}, gates=[AUC_GATE | {"at_least": 0.58}])
    project.run_workflow()

    result = project.run_cli("export", "m", "m.joblib", expect_success=seeds[0] != 0)

    assert ("does not pass with only seed 0" in result.stderr) == (seeds[0] == 0)
    assert (project / "m.joblib").exists() == (seeds[0] != 0)


def test_export_requires_pass_at_its_threshold_and_against_current_baseline(project):
    models = {"m": LOGISTIC, "base": {"estimator": "sklearn.dummy.DummyClassifier"}}
    gates = [
        {"metric": "roc_auc", "against": "baseline", "margin": 0},
        {"metric": "recall", "model": "m", "at": {"specificity": 0.97}, "at_least": 0.1},
        {"metric": "recall", "model": "m", "at_least": 0.65},
    ]
    configure_table(project, simulate_table(), models, evaluation={"baseline": "base"}, gates=gates)
    project.run_workflow()
    error = project.run_cli("export", "m", "m.joblib", expect_success=False).stderr
    assert "does not pass at the threshold that the exported file would use" in error

    project.config["models"]["base"] = LOGISTIC
    project.write_config()
    error = project.run_cli("export", "m", "m.joblib", expect_success=False).stderr
    assert "has not passed the gate roc_auc against baseline" in error


def test_groups_shared_with_choose_on_dataset_stop_gate(project):
    table = simulate_table().assign(patient=np.arange(800) % 100)
    table[:400].to_csv(project / "dev.csv", index=False)
    table[400:].to_csv(project / "test.csv", index=False)
    dataset_options = {"y": "y", "groups": "patient"}
    datasets = {
        "dev": {
            "table": "dev.csv",
            "split": {"folds": 2, "seed": 1, "by_group": True},
            **dataset_options,
        },
        "test": {"table": "test.csv", "split": "none", **dataset_options},
    }
    gates = [AUC_GATE | {"dataset": "test"}]
    evaluation = {"choose_on": "dev"}
    project.set_config(
        datasets=datasets, models={"m": LOGISTIC}, evaluation=evaluation, gates=gates
    )
    assert "has the finding group-leak" in project.run_workflow(expect_success=False).stderr


def test_sorted_table_with_repeated_scores_is_rejected(project):
    table = simulate_table()
    table = pd.DataFrame({"y": table.y, "score": expit(table.a + table.b).round(1)})
    configure_table(project, table, {"m": {"scores": "score"}})
    project.run_workflow()
    table.sort_values("score").to_csv(project / "table.csv", index=False)
    assert "is unchanged, but the seeded split" in project.run_workflow(expect_success=False).stderr


def test_unchosen_grid_member_is_not_exported(project):
    model = {"estimator": "sklearn.tree.DecisionTreeClassifier", "grid": {"max_depth": [1, 4]}}
    evaluation = {"choose_on": "d"}
    gates = [AUC_GATE | {"at_least": 0.5}]
    configure_table(project, simulate_table(), {"g": model}, evaluation=evaluation, gates=gates)
    project.run_workflow()
    project.run_cli("export", "g", "chosen.joblib")
    result = project.run_cli("export", "g-max_depth=1", "other.joblib", expect_success=False)
    assert "has not passed the gate" in result.stderr
