"""Tests models that are saved in the native formats of XGBoost and LightGBM."""

import pickle
from pathlib import Path

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.datasets import make_classification
from sklearn.metrics import roc_auc_score

from rocflow.errors import InputError

X, Y = make_classification(200, 6, n_informative=4, n_classes=3, random_state=0)


@pytest.mark.parametrize(
    ("file", "expected_auc"),
    [("xgb.json", 0.887640), ("lgb.txt", 0.886389), ("booster.pkl", 0.886389)],
)
def test_fixture_files_give_expected_auc(harness, inputs_directory, file, expected_auc):
    case_directory = inputs_directory / "boosters"
    Path("booster.pkl").write_bytes(
        pickle.dumps(lightgbm.Booster(model_file=case_directory / "lgb.txt"))
    )
    keys = (
        {"file": file, "trust": True} if file == "booster.pkl" else {"file": case_directory / file}
    )
    prediction = harness(
        np.load(case_directory / "x.npy"), y := np.load(case_directory / "y.npy"), **keys
    )
    assert roc_auc_score(y, prediction.scores) == pytest.approx(expected_auc, abs=1e-6)


@pytest.mark.parametrize("file", ["m.json", "m.ubj"])
def test_xgboost_predicts_with_its_best_iteration(harness, file):
    model = xgboost.XGBClassifier(early_stopping_rounds=3, n_jobs=1)
    model.fit(X[:100], Y[:100], eval_set=[(X[100:], Y[100:])], verbose=False).save_model(file)
    prediction = harness(X, Y, file=file, threads=2, batch_size=32)
    np.testing.assert_allclose(prediction.scores, model.predict_proba(X), atol=1e-6)
    assert prediction.runtime_info["rounds"] < model.get_booster().num_boosted_rounds()


def test_label_objective_gives_logits(harness):
    model = xgboost.XGBClassifier(n_estimators=3, objective="multi:softmax").fit(X, Y)
    model.save_model("m.json")
    prediction = harness(X, Y, file="m.json")
    np.testing.assert_allclose(prediction.scores, model.predict(X, output_margin=True), atol=1e-6)
    assert harness.to_part(prediction).layout.output == "logits"


@pytest.mark.parametrize("file", ["m.json", "m.txt", "xgboost.pkl", "lightgbm.pkl"])
def test_columns_match_by_name_and_categories_by_value(harness, table, file):
    x = table[0].copy()
    y = (table[1] == "ill") * 1
    x["ward"] = np.where(y == 1, 70, 5) + np.arange(300) % 3
    x["unused"] = "a"
    training_frame = x.astype(dict.fromkeys(["site", "ward", "unused"], "category"))
    if file in ("m.json", "xgboost.pkl"):
        model = xgboost.XGBClassifier(n_estimators=3, enable_categorical=True)
        booster = model.fit(training_frame, y)
    else:
        model = lightgbm.LGBMClassifier(n_estimators=3, verbose=-1).fit(training_frame, y)
        booster = model.booster_
    if file.endswith(".pkl"):
        Path(file).write_bytes(pickle.dumps(model))
    else:
        booster.save_model(file)
    row_indices = np.flatnonzero(
        (x.site != "north") & (x.ward != 5)
    )  # so that the codes would shift
    prediction = harness(x.iloc[row_indices, ::-1], y[row_indices], file=file, trust=True)
    np.testing.assert_allclose(
        prediction.scores[:, -1], model.predict_proba(training_frame)[row_indices, 1], atol=1e-6
    )


@pytest.mark.parametrize(
    ("file", "message"),
    [("xgb.json", "truncated, corrupt"), ("lgb.txt", "is truncated")],
)
def test_truncated_or_unrelated_file_is_rejected(harness, inputs_directory, file, message):
    Path(file).write_bytes((inputs_directory / "boosters" / file).read_bytes()[:5000])
    with pytest.raises(InputError, match=message):
        harness(X, Y, file=file)
    Path(file).write_text("[0.1, 0.9]")
    with pytest.raises(
        InputError, match=r"(?s)is not an? \w+ model.*models\.\w+\.scores instead of `file`"
    ):
        harness(X, Y, file=file)
