"""Tests that an exported estimator reproduces rocflow's scores and labels without rocflow."""

import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_classification

from rocflow.models import runner

LOGISTIC = "sklearn.linear_model.LogisticRegression"
XGBOOST = "xgboost.XGBClassifier"
X, Y = make_classification(160, 6, n_informative=4, n_classes=3, random_state=0)
CLASS_NAMES = np.array(["pig", "ant", "cow"])
SMALL_PARAMS = {"n_estimators": 3}
USER_SOURCE = """
import numpy as np
from helper import FACTOR
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from xgboost import XGBClassifier

class Own(LogisticRegression):
    def decision_function(self, x):
        return super().decision_function(x) * FACTOR

def build():
    return make_pipeline(FunctionTransformer(lambda x: np.tanh(x)), Own())

def eager():
    return FixedThresholdClassifier(XGBClassifier(n_estimators=3), threshold=0.2)
"""
PREDICT_WITHOUT_ROCFLOW_SCRIPT = """
import pickle, sys
import joblib

sys.modules["rocflow"] = None
for file, x in pickle.load(sys.stdin.buffer):
    print(*joblib.load(file).predict(x))
"""


def export_model(harness, x, y, file="m.joblib", **keys):
    """Fit and export a model. Return it reloaded, the validation x and rocflow's prediction."""
    prediction = harness(x, y, **keys)
    runner.export_estimator(harness.last_context, Path("artifact"), Path(file))
    validation_x = x.take(harness.last_context.split.validation_indices, axis=0)
    return joblib.load(file), validation_x, prediction


def assert_export_matches(harness, x, y, **keys):
    """Assert that the exported model gives rocflow's scores, directly and as a model `file`."""
    model, validation_x, prediction = export_model(harness, x, y, **keys)
    np.testing.assert_allclose(model.predict_proba(validation_x), prediction.scores, atol=1e-7)
    part = harness.to_part(prediction)
    y_true = y[harness.last_context.split.validation_indices]
    predicted_classes = np.argmax(part.scores[:, list(part.layout.columns)], axis=1)
    np.testing.assert_array_equal(
        model.predict(validation_x) == y_true, predicted_classes == part.labels
    )
    assert set(map(str, model.predict(validation_x))) <= set(map(str, y))

    dataset = keys.get("dataset", {}) | {"split": {"validation": 0.25, "seed": 1}}
    reloaded_part = harness.to_part(harness(x, y, file="m.joblib", trust=True, dataset=dataset))
    for reloaded_column, column in zip(
        reloaded_part.layout.columns, part.layout.columns, strict=True
    ):
        np.testing.assert_allclose(
            reloaded_part.scores[:, reloaded_column], part.scores[:, column], atol=1e-7
        )


@pytest.mark.parametrize(
    "keys", [{"estimator": LOGISTIC}, {"estimator": XGBOOST, "params": SMALL_PARAMS}]
)
@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (CLASS_NAMES[Y], None),
        (CLASS_NAMES[Y], ["pig", "cow", "ant"]),
        (Y, list(CLASS_NAMES)),
        (10 - 5 * Y, None),
        (Y == 0, None),
    ],
)
def test_export_predicts_original_labels(harness, y, classes, keys):
    assert_export_matches(harness, X, y, dataset={"classes": classes}, **keys)


def test_export_includes_tabular_preprocessing_and_positive_weight(harness, table):
    keys = {
        "estimator": XGBOOST,
        "params": SMALL_PARAMS | {"scale_pos_weight": 2},
        "preprocess": "tabular",
    }
    assert_export_matches(harness, *table, dataset={"positive": "ill"}, **keys)


@pytest.mark.parametrize("positive", ["ill", "well"])
@pytest.mark.parametrize(
    "keys",
    [
        {"estimator": LOGISTIC},
        {"estimator": XGBOOST, "params": SMALL_PARAMS},
        {"estimator": "sklearn.svm.SVC"},
        {"estimator": "sklearn.svm.SVC", "output": "logits"},
    ],
)
def test_export_includes_configured_threshold(harness, table, positive, keys):
    dataset = {"positive": positive, "split": {"validation": 0.25, "seed": 1}}
    model, validation_x, prediction = export_model(
        harness, *table, dataset=dataset, preprocess="tabular", threshold=0.3, **keys
    )
    sign = 1 if positive == "well" else -1
    if prediction.columns.decision_function:
        score = sign * prediction.scores[:, 0]
        score = 1 / (1 + np.exp(-score)) if "output" in keys else score
    else:
        score = prediction.scores[:, prediction.columns.names.index(positive)]
    np.testing.assert_array_equal(model.predict(validation_x) == positive, score >= 0.3)

    reload_keys = {"file": "m.joblib", "trust": True, "output": keys.get("output")}
    reloaded_part = harness.to_part(
        harness(*table, dataset=dataset, **{k: v for k, v in reload_keys.items() if v})
    )
    assert reloaded_part.layout.thresholds == pytest.approx((0.3,))


def test_exported_tabular_pipeline_accepts_none_and_pandas_na(harness, table):
    x = table[0].assign(site=table[0].site.where(table[0].site != "west"))
    keys = {"estimator": LOGISTIC, "preprocess": "tabular", "dataset": {"positive": "ill"}}
    model, validation_x, prediction = export_model(harness, x, table[1], **keys)
    for frame in (
        validation_x.convert_dtypes(),
        validation_x.astype(object).where(validation_x.notna(), None),
    ):
        np.testing.assert_allclose(model.predict_proba(frame), prediction.scores)


def test_export_includes_table_scaling(harness):
    steps = {"mean": [1, 2, 3, 4, 5, 6], "std": 2}
    x = pd.DataFrame(X, columns=list("abcdef"))
    assert_export_matches(
        harness, x, CLASS_NAMES[Y], estimator=XGBOOST, params=SMALL_PARAMS, preprocess=steps
    )


@pytest.mark.parametrize("channels_first", [False, True])
def test_export_includes_image_scaling(harness, channels_first):
    x = np.random.default_rng(0).integers(0, 256, (160, 4, 5, 3), np.uint8)
    steps = {"divide": 255, "mean": [0.1, 0.2, 0.3], "std": 0.5, "channels_first": channels_first}
    assert_export_matches(harness, x, Y, estimator=LOGISTIC, preprocess=steps)


def test_export_loads_without_rocflow_or_user_files(harness, table):
    Path("own.py").write_text(USER_SOURCE)
    Path("helper.py").write_text("FACTOR = -2")
    Path("far").mkdir()
    depends_keys = {"depends": ["helper.py"]}
    dataset_keys = {"dataset": {"positive": "ill"}}
    cases = {
        "own": (X, CLASS_NAMES[Y], {"estimator": "own.py:build", **depends_keys}),
        "table": (
            *table,
            {"estimator": XGBOOST, "params": SMALL_PARAMS, "preprocess": "tabular", **dataset_keys},
        ),
        "eager": (
            X,
            np.where(Y == 0, "well", "ill"),
            {"estimator": "own.py:eager", **depends_keys, **dataset_keys},
        ),
    }
    inputs = []
    expected = []
    for name, (x, y, keys) in cases.items():
        _, validation_x, prediction = export_model(harness, x, y, f"far/{name}.joblib", **keys)
        class_indices = (
            prediction.scores[:, 1] >= 0.2 if name == "eager" else prediction.scores.argmax(axis=1)
        )
        inputs.append((f"{name}.joblib", validation_x))
        expected.append(" ".join(np.array(prediction.columns.names)[class_indices * 1]))
    command = [sys.executable, "-c", PREDICT_WITHOUT_ROCFLOW_SCRIPT]
    stdout = subprocess.check_output(command, input=pickle.dumps(inputs), cwd="far")
    assert stdout.decode().splitlines() == expected
    assert b"cloudpickle" not in Path("far/table.joblib").read_bytes()
