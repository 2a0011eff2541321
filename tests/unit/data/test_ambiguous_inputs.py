"""Ambiguous input columns and scores raise an error, and ordinary ones do not."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import scale

import rocflow
from rocflow.config.load import parse_config
from rocflow.data.dataset_reader import read_dataset
from rocflow.data.default_inputs import list_default_input_errors

RNG = np.random.default_rng(0)
ROW_COUNT = 200
LOGITS = RNG.normal(scale=2, size=ROW_COUNT)
PROBABILITIES = expit(LOGITS)
Y = (RNG.random(ROW_COUNT) < PROBABILITIES).astype(int)
AMOUNTS = RNG.integers(5, 60, ROW_COUNT)
ESTIMATOR = {"estimator": "sklearn.linear_model.LogisticRegression"}
BUNDLED_DATASETS = ["iris", "wine", "breast_cancer", "digits"]


@pytest.fixture
def list_errors(files, monkeypatch):
    monkeypatch.chdir(files.directory)

    def list_errors(columns, models=None, **dataset_keys):
        files.write_table(pd.DataFrame({"a": LOGITS, "y": Y} | columns))
        dataset = {"table": "table.csv", "y": "y", "split": {"folds": 2, "seed": 0}} | dataset_keys
        models = {"fit": ESTIMATOR} | (models or {})
        config = parse_config({"datasets": {"d": dataset}, "models": models})
        data = read_dataset("d", config.datasets["d"])
        assert data.x is not None
        return list(list_default_input_errors(config, "d", data))

    return list_errors


@pytest.mark.parametrize(
    "scores",
    [
        "reader_1",
        "Reader_1",
        ["a", "reader_1"],
        {"column": "reader_{seed}"},
        {"file": "table.csv", "column": "reader_1"},
    ],
)
def test_comparator_column_requires_include_or_exclude(list_errors, scores):
    columns, models = {"reader_1": PROBABILITIES}, {"reader": {"scores": scores}}
    (error,) = list_errors(columns, models, include="a")
    assert all(text in error for text in ['"reader_1"', 'model "reader"', "datasets.d.include"])
    assert not list_errors(columns, models, include=["a", "READER_1"])
    assert not list_errors(columns, models, include="a", exclude="reader_1")


def test_saved_models_and_explicit_inputs_are_not_checked(list_errors):
    columns, reader = {"number": np.arange(ROW_COUNT)}, {"reader": {"scores": "a"}}
    assert len(list_errors(columns, reader)) == 2
    assert not list_errors(columns, reader, x=["a", "number"])
    assert not list_errors(columns, reader | {"fit": ESTIMATOR | {"x": ["a", "number"]}})
    assert not list_errors(columns, reader | {"fit": {"file": "m.joblib"}}, split="none")


def test_choose_on_checks_only_training_dataset(files):
    table = files.write_table(pd.DataFrame({"a": LOGITS, "reader": PROBABILITIES, "y": Y}))
    dataset = {"table": table, "y": "y", "split": {"validation": 0.5, "seed": 0}}
    config = parse_config(
        {
            "datasets": {"val": dataset, "test": dataset},
            "models": {"fit": ESTIMATOR, "reader": {"scores": "reader", "datasets": "test"}},
            "evaluation": {"choose_on": "val"},
        }
    )
    error_counts = {
        name: len(list(list_default_input_errors(config, name, read_dataset(name, dataset))))
        for name, dataset in config.datasets.items()
    }
    assert error_counts == {"val": 1, "test": 0}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (100_000 + np.arange(ROW_COUNT), "probably an id"),
        (-np.cumsum(AMOUNTS), "probably an id"),
        (np.roll(np.arange(ROW_COUNT), 70), "probably an id"),
        ([np.nan, *range(1, ROW_COUNT)], "probably an id"),
        ([f"${amount}.50" for amount in AMOUNTS], "currency sign"),
        ([f"-US$1,{index:03}.00" for index in range(ROW_COUNT)], "currency sign"),
        ([f"{amount},5 €" for amount in AMOUNTS], "currency sign"),
        ([f"{amount}%" for amount in AMOUNTS], "unit"),
        (["unknown", "", *(f" {amount} mg/dL" for amount in AMOUNTS[2:])], "unit"),
    ],
)
def test_suspect_column_requires_include_or_exclude(list_errors, values, message):
    (error,) = list_errors({"suspect": values})
    assert all(text in error for text in ['"suspect"', message, "datasets.d.exclude"])
    assert not list_errors({"suspect": values}, include="suspect")
    assert not list_errors({"suspect": values}, exclude="suspect")


def test_ordinary_columns_are_accepted(list_errors):
    columns = {
        "sorted_age": np.sort(AMOUNTS),
        "sorted_measurement": np.sort(LOGITS),
        "income": RNG.permutation(ROW_COUNT),
        "term": RNG.choice(["36 months", "60 months"], ROW_COUNT),
        "diagnosis_code": [f"E{amount}.9" for amount in AMOUNTS],
        "seat": [f"{amount}{'ABCDEF'[amount % 6]}" for amount in AMOUNTS],
        "age_band": [f"{amount}-{amount + 4}" for amount in AMOUNTS],
    }
    assert not list_errors(columns)


def test_include_accepts_column_of_unique_strings(list_errors):
    assert not list_errors({"note": [f"note {row}" for row in range(ROW_COUNT)]}, include="note")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"include": "aa"}, "no such column"),
        ({"include": "y"}, "include lists"),
        ({"include": "a", "exclude": "A"}, "include lists"),
        ({"include": "a", "x": ["a"]}, "`include` adjusts which columns of `table` are the inputs"),
    ],
)
def test_invalid_include_is_rejected(list_errors, keys, message):
    with pytest.raises(rocflow.InputError, match=message):
        list_errors({}, **keys)


def test_predicted_class_probability_is_rejected(files, assert_input_error):
    confidence = np.maximum(PROBABILITIES, 1 - PROBABILITIES)
    assert_input_error(["predicted class", "models.m.output"], files.read_scores, Y, confidence)
    assert_input_error(["predicted class", "set `output`"], rocflow.roc_auc, Y, confidence)
    auc = rocflow.roc_auc(Y, confidence, output="probabilities")
    assert auc.value == pytest.approx(roc_auc_score(Y, confidence))


@pytest.mark.parametrize(
    "scores",
    [
        np.full(ROW_COUNT, 0.5),
        0.5 + PROBABILITIES / 20,  # an untrained network
        0.7 + 0.3 * PROBABILITIES,  # a common positive class
        np.maximum(PROBABILITIES, 0.49),
    ],
)
def test_other_high_probabilities_are_accepted(scores):
    assert rocflow.roc_auc(Y, scores).value == pytest.approx(roc_auc_score(Y, scores))


def test_probabilities_declared_as_logits_are_rejected(files, assert_input_error):
    assert_input_error(
        ["models.m.output", "0..1"], files.read_scores, Y, PROBABILITIES, {"output": "logits"}
    )
    assert_input_error("0..1", rocflow.evaluate, Y, PROBABILITIES, output="logits")
    two_columns = np.column_stack([1 - PROBABILITIES, PROBABILITIES])[:20]
    assert_input_error("sums to 1", rocflow.evaluate, Y[:20], two_columns, output="logits")


@pytest.mark.parametrize("logits", [LOGITS, PROBABILITIES[:100], PROBABILITIES / 10])
def test_plausible_logits_are_accepted(files, logits):
    assert (
        files.read_scores(Y[: len(logits)], logits, {"output": "logits"}).layout.output == "logits"
    )


@pytest.mark.parametrize("name", BUNDLED_DATASETS)
def test_bundled_data_is_accepted(files, name):
    bunch = getattr(datasets, f"load_{name}")(as_frame=True)
    dataset = {
        "table": files.write_table(bunch.frame),
        "y": "target",
        "split": {"folds": 2, "seed": 0},
    }
    config = parse_config({"datasets": {"d": dataset}, "models": {"fit": ESTIMATOR}})
    assert not list(list_default_input_errors(config, "d", read_dataset("d", config.datasets["d"])))

    x, y = scale(bunch.data), bunch.target.to_numpy()
    model = LogisticRegression().fit(x, y)
    probabilities = model.predict_proba(x)
    scores = probabilities[:, 1] if len(model.classes_) == 2 else probabilities
    assert files.read_scores(y, scores).layout.output == "probabilities"
    assert (
        files.read_scores(y, model.decision_function(x), {"output": "logits"}).layout.output
        == "logits"
    )
