"""Tests fitted scikit-learn models that are loaded from .skops, .joblib and .pkl files."""

import pickle
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
import skops.io
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingClassifier, IsolationForest, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, make_scorer, roc_auc_score
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC

from rocflow.config.schema import ModelConfig
from rocflow.errors import InputError
from rocflow.models.registry import validate_model
from rocflow.stats.evaluation import evaluate_parts
from rocflow.stats.settings import Settings

X, Y = make_classification(120, 5, n_informative=4, n_redundant=0, n_classes=3, random_state=0)
Y = np.array(["pig", "ant", "cow"])[Y]
SAVE_FUNCTIONS = {
    "skops": skops.io.dump,
    "joblib": lambda model, file: joblib.dump(model, file, compress=3),
    "sav": joblib.dump,
    "pickle": lambda model, file: Path(file).write_bytes(pickle.dumps(model)),
    "pkl": lambda model, file: Path(file).write_bytes(pickle.dumps(model)),
}


class UnpickleDetector:
    """An object that creates the file `ran` when it is unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("suffix", SAVE_FUNCTIONS)
def test_score_columns_follow_the_model_classes(harness, suffix):
    forest = RandomForestClassifier(5, n_jobs=2).fit(X, Y)
    SAVE_FUNCTIONS[suffix](forest, f"m.{suffix}")
    prediction = harness(X, Y, file=f"m.{suffix}", trust=suffix != "skops")
    np.testing.assert_allclose(prediction.scores, forest.predict_proba(X))
    assert prediction.columns.names == ("ant", "cow", "pig")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), MLPClassifier(4, max_iter=3)),
        HistGradientBoostingClassifier(max_iter=2),
        KNeighborsClassifier(),
    ],
)
def test_ordinary_skops_files_need_no_trust(harness, model):
    skops.io.dump(model.fit(X, Y), "m.skops")
    np.testing.assert_allclose(harness(X, Y, file="m.skops").scores, model.predict_proba(X))


def test_skops_file_that_references_other_code_requires_trust(harness):
    model = make_pipeline(FunctionTransformer(pd.DataFrame), LogisticRegression()).fit(X, Y)
    skops.io.dump(model, "m.skops")
    with pytest.raises(InputError, match=r"(?s)DataFrame.*trust: true"):
        harness(X, Y, file="m.skops")
    prediction = harness(X, Y, file="m.skops", trust=True)
    np.testing.assert_allclose(prediction.scores, model.predict_proba(X))


@pytest.mark.parametrize("suffix", ["joblib", "pkl"])
def test_no_pickle_runs_without_trust(harness, suffix):
    SAVE_FUNCTIONS[suffix](UnpickleDetector(), f"m.{suffix}")
    with pytest.raises(InputError, match=r"models\.m\.trust: true"):
        validate_model("m", ModelConfig(file=Path(f"m.{suffix}")), check_libraries=True)
    with pytest.raises(InputError, match=r"models\.m\.trust: true"):
        harness(X, Y, file=f"m.{suffix}")
    assert not Path("ran").exists()
    with pytest.raises(InputError, match="neither predict_proba"):
        harness(X, Y, file=f"m.{suffix}", trust=True)
    assert Path("ran").exists()


@pytest.mark.parametrize("suffix", SAVE_FUNCTIONS)
def test_file_from_another_sklearn_version_is_rejected(harness, monkeypatch, suffix):
    with monkeypatch.context() as patch:
        patch.setattr(sklearn.base, "__version__", "1.2.0")
        SAVE_FUNCTIONS[suffix](LogisticRegression().fit(X, Y), f"m.{suffix}")
    with pytest.raises(InputError, match=r"Install scikit-learn==1\.2\.0"):
        harness(X, Y, file=f"m.{suffix}", trust=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"csklearn.linear_model.logistic\nLogisticRegression\n.", "another version of scikit"),
        (b"c__main__\nMine\n.", "__main__"),
        (pickle.dumps(LogisticRegression())[:50], "truncated"),
        (pickle.dumps({"weight": [1]}), "state_dict"),
        (pickle.dumps(LogisticRegression()), "not fitted"),
    ],
)
def test_unusable_pickle_raises_input_error(harness, content, message):
    Path("m.pkl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        harness(X, Y, file="m.pkl", trust=True)


def test_decision_function_is_used_and_column_count_is_checked(harness):
    svm = SVC().fit(X, Y == "pig")
    skops.io.dump(svm, "m.skops")
    prediction = harness(X, Y == "pig", file="m.skops")
    np.testing.assert_allclose(prediction.scores[:, 0], svm.decision_function(X))
    assert prediction.columns.decision_function
    with pytest.raises(InputError, match=r"shape \(5\), but the rows of `x` have shape \(4\)"):
        harness(X[:, :4], Y == "pig", file="m.skops")


def test_model_fitted_on_a_table_receives_columns_by_name(harness):
    frame = pd.DataFrame(X, columns=list("abcde"))
    column_selector = make_column_transformer((StandardScaler(), ["a", "d"]))
    model = make_pipeline(column_selector, LogisticRegression()).fit(frame, Y)
    joblib.dump(model, "m.joblib")
    keys = {"file": "m.joblib", "trust": True}
    prediction = harness(X, Y, **keys)
    np.testing.assert_allclose(prediction.scores, model.predict_proba(frame))
    assert "a, b, c, d, e" in prediction.notes[0]
    keys["dataset"] = {"x": "x.csv"}
    for header in "edcba", "EDCBA":
        frame[list("edcba")].to_csv("x.csv", index=False, header=list(header))
        np.testing.assert_allclose(harness(X, Y, **keys).scores, model.predict_proba(frame))
    frame.to_csv("x.csv", index=False, header=list("bacdz"))
    with pytest.raises(InputError, match="`x` lacks e"):
        harness(X, Y, **keys)


def test_model_fitted_on_one_hot_labels_is_rejected(harness):
    skops.io.dump(RandomForestClassifier(2).fit(X, pd.get_dummies(Y)), "m.skops")
    with pytest.raises(InputError, match="Fit the model on one label per row"):
        harness(X, Y, file="m.skops")


def test_pipeline_receives_text_and_missing_values(harness, table):
    x, y = table
    columns = make_column_transformer((OneHotEncoder(), ["site"]), (SimpleImputer(), ["dose"]))
    joblib.dump(model := make_pipeline(columns, LogisticRegression()).fit(x, y), "m.joblib")
    keys = {"file": "m.joblib", "trust": True, "dataset": {"positive": "ill"}}
    for frame in (x, x.assign(note="a")[["note", *x.columns[::-1]]]):
        np.testing.assert_allclose(harness(frame, y, **keys).scores, model.predict_proba(x))
    joblib.dump(LogisticRegression().fit(x[["age", "dose"]].fillna(0), y), "m.joblib")
    with pytest.raises(InputError, match=r"(?s)missing values in column dose.*preprocess: tabular"):
        harness(x, y, **keys)


def test_catboost_gets_its_columns_by_name(harness, table):
    x, y = table
    model = CatBoostClassifier(5, cat_features=["site"], silent=True, allow_writing_files=False)
    joblib.dump(model.fit(x, y), "m.joblib")
    prediction = harness(
        x[x.columns[::-1]], y, file="m.joblib", trust=True, dataset={"positive": "ill"}
    )
    np.testing.assert_allclose(prediction.scores, model.predict_proba(x))
    assert "catboost" in prediction.library_versions


def test_frozen_forest_is_scored(harness):
    forest = RandomForestClassifier(3, n_jobs=2).fit(X, Y)
    joblib.dump(FrozenEstimator(forest), "m.joblib")
    prediction = harness(X, Y, file="m.joblib", trust=True)
    np.testing.assert_allclose(prediction.scores, forest.predict_proba(X))


@pytest.mark.parametrize("positive", ["no", "yes"])
@pytest.mark.parametrize(
    "model",
    [
        FixedThresholdClassifier(LogisticRegression(), threshold=0.1),
        FixedThresholdClassifier(LogisticRegression(), threshold=0.9, pos_label="no"),
        FixedThresholdClassifier(
            LogisticRegression(), threshold=2, pos_label="no", response_method="decision_function"
        ),
        make_pipeline(StandardScaler(), FixedThresholdClassifier(SVC(), threshold=-0.9)),
        TunedThresholdClassifierCV(LogisticRegression(), cv=2),
        TunedThresholdClassifierCV(
            LogisticRegression(), cv=2, scoring=make_scorer(f1_score, pos_label="no")
        ),
    ],
)
def test_built_in_threshold_determines_predictions(harness, model, positive):
    x, y = make_classification(300, 5, weights=[0.85], flip_y=0.1, random_state=0)
    y = np.array(["no", "yes"])[y]
    joblib.dump(model.fit(x, y), "m.joblib")
    part = harness.to_part(
        harness(x, y, file="m.joblib", trust=True, dataset={"positive": positive})
    )
    metrics = evaluate_parts([part], Settings()).tables["metrics"]
    [accuracy] = metrics["value"][metrics["metric"] == "accuracy"]
    assert accuracy == pytest.approx(np.mean(model.predict(x) == y))
    assert accuracy != pytest.approx(LogisticRegression().fit(x, y).score(x, y))


@pytest.mark.parametrize(
    ("labels", "positive"), [((0, 1), None), ((1, -1), None), (("ok", "fraud"), "fraud")]
)
def test_outlier_detector_scores_anomalies_higher(harness, labels, positive):
    x = np.random.default_rng(0).normal(size=(200, 4))
    x[(anomaly_mask := np.arange(200) < 20)] *= 4
    model = make_pipeline(StandardScaler(), IsolationForest(n_estimators=20, random_state=0))
    joblib.dump(model.fit(x), "m.joblib")
    with pytest.raises(InputError, match="is an outlier detector, which requires binary labels"):
        harness(x, np.arange(200) % 3, file="m.joblib", trust=True)
    y = np.array(labels)[anomaly_mask * 1]
    part = harness.to_part(
        harness(x, y, file="m.joblib", trust=True, dataset={"positive": positive})
    )
    metrics = evaluate_parts([part], Settings()).tables["metrics"]
    value_by_metric = dict(zip(metrics["metric"][::-1], metrics["value"][::-1], strict=True))
    assert value_by_metric["roc_auc"] == pytest.approx(
        roc_auc_score(anomaly_mask, -model.decision_function(x))
    )
    assert value_by_metric["accuracy"] == pytest.approx(
        np.mean((model.predict(x) == -1) == anomaly_mask)
    )


@pytest.mark.parametrize(
    "wrap",
    [
        make_pipeline,
        lambda inner: make_pipeline("passthrough", inner),
        lambda inner: CalibratedClassifierCV(inner, cv=2),
        lambda inner: FixedThresholdClassifier(inner, threshold=0.2),
    ],
)
def test_catboost_inside_another_estimator_gets_its_columns_by_name(harness, table, wrap):
    x = table[0][["age", "dose"]]
    y = table[1]
    model = wrap(CatBoostClassifier(3, silent=True, allow_writing_files=False)).fit(x, y)
    joblib.dump(model, "m.joblib")
    prediction = harness(
        x[["dose", "age"]], y, file="m.joblib", trust=True, dataset={"positive": "ill"}
    )
    np.testing.assert_allclose(prediction.scores, model.predict_proba(x))


def test_booster_inside_a_pipeline_receives_categorical_columns(harness, table):
    x = table[0].astype({"site": "category"})
    y = table[1]
    joblib.dump(model := make_pipeline(LGBMClassifier(n_estimators=3)).fit(x, y), "m.joblib")
    prediction = harness(x, y, file="m.joblib", trust=True, dataset={"positive": "ill"})
    np.testing.assert_allclose(prediction.scores, model.predict_proba(x))


def test_unfitted_threshold_wrapper_around_a_frozen_model_is_scored(harness, table):
    x = table[0][["age", "smoker"]]
    y = table[1]
    inner = FrozenEstimator(LogisticRegression().fit(x, y))
    joblib.dump(FixedThresholdClassifier(inner, threshold=0.2, pos_label="ill"), "m.joblib")
    prediction = harness(table[0], y, file="m.joblib", trust=True, dataset={"positive": "ill"})
    np.testing.assert_allclose(prediction.scores, inner.predict_proba(x))
    assert harness.to_part(prediction).layout.thresholds == (0.2,)


class AgeSelector(TransformerMixin, BaseEstimator):
    def fit(self, x, y):
        return self

    def transform(self, x):
        return x[["age"]] / 100


def test_custom_first_step_receives_a_dataframe(harness, table):
    joblib.dump(model := make_pipeline(AgeSelector(), LogisticRegression()).fit(*table), "m.joblib")
    prediction = harness(*table, file="m.joblib", trust=True, dataset={"positive": "ill"})
    np.testing.assert_allclose(prediction.scores, model.predict_proba(table[0]))
