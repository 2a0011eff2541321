"""Tests that a saved model receives its columns in the types that it was fitted on.

The expected scores come from calling the model's library directly.
"""

from pathlib import Path

import joblib
import numpy as np
import onnx
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.ensemble import HistGradientBoostingClassifier, VotingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler
from xgboost import XGBClassifier

from rocflow.config.schema import ModelConfig
from rocflow.errors import InputError
from rocflow.models import runner
from rocflow.models.registry import find_dependencies, validate_model

ROW_COUNT = 240
CODES = np.arange(ROW_COUNT) % 4
RNG = np.random.default_rng(0)
Y = (RNG.random(ROW_COUNT) < np.array([0.1, 0.9, 0.3, 0.7])[CODES]).astype(int)
AGES = RNG.integers(20, 70, ROW_COUNT)
LOGISTIC = "sklearn.linear_model.LogisticRegression"


def make_table(categories):
    return pd.DataFrame({"age": AGES, "code": pd.Series(categories).take(CODES).to_numpy()})


def make_encoder():
    return OneHotEncoder(handle_unknown="ignore")


def make_one_hot_model(selector=("code",)):
    selector = list(selector) if isinstance(selector, tuple) else selector
    return make_pipeline(make_column_transformer((make_encoder(), selector)), LogisticRegression())


def make_lightgbm():
    return LGBMClassifier(n_estimators=5, verbose=-1, min_data_per_group=5, n_jobs=1)


def make_xgboost(**params):
    return XGBClassifier(n_estimators=5, enable_categorical=True, n_jobs=1, **params)


def make_catboost():
    return CatBoostClassifier(
        10, cat_features=["code"], silent=True, allow_writing_files=False, thread_count=1
    )


def score_saved(harness, model, x, y=Y):
    joblib.dump(model, "m.joblib")
    return harness(x, y, file="m.joblib", trust=True)


def assert_same_scores(prediction, model, x):
    np.testing.assert_allclose(prediction.scores[:, -1], model.predict_proba(x)[:, 1], atol=1e-5)


@pytest.mark.parametrize("skipinitialspace", [False, True])
@pytest.mark.parametrize("make_model", [make_one_hot_model, make_catboost])
def test_spaced_categories_match_either_pandas_reading(harness, make_model, skipinitialspace):
    table = make_table([" nurse", " clerk", " pilot", " ?"])
    table.to_csv("spaced.csv", index=False)
    training = pd.read_csv("spaced.csv", skipinitialspace=skipinitialspace)
    model = make_model().fit(training, Y)
    assert_same_scores(score_saved(harness, model, "spaced.csv"), model, training)


@pytest.mark.parametrize(
    "categories",
    [
        ["01", "02", "03", "10"],
        ["1", "01", "001", "2"],
        ["250", "250.0", "250.00", "1.10"],
        ["1", "2", "3", "?"],
        ["NA", "None", "", "DE"],
        ["TRUE", "FALSE", "true", "false"],
        ["12E3", "12000", "1", "2"],
        ["2", "01", None, "3"],
        [True, False, np.nan, True],
    ],
)
def test_text_codes_reach_an_encoder_as_text(harness, categories):
    table = make_table(categories)
    model = make_one_hot_model().fit(table, Y)
    assert_same_scores(score_saved(harness, model, table), model, table)


def add_age_band(table):
    return table.assign(band=table.age // 10)


@pytest.mark.parametrize(
    "model",
    [
        make_one_hot_model([1]),
        make_one_hot_model([False, True]),
        make_one_hot_model(slice("code", "code")),
        make_pipeline(make_encoder(), LogisticRegression()),
        make_pipeline(FunctionTransformer(add_age_band), make_one_hot_model()),
        make_pipeline(
            make_column_transformer(
                (make_pipeline(SimpleImputer(strategy="most_frequent"), make_encoder()), ["code"])
            ),
            LogisticRegression(),
        ),
        make_pipeline(
            make_column_transformer((StandardScaler(), ["age"]), remainder="passthrough"),
            make_one_hot_model([1]),
        ),
        make_pipeline(
            OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
            LogisticRegression(),
        ),
        VotingClassifier([("a", LogisticRegression()), ("b", make_one_hot_model())], voting="soft"),
        HistGradientBoostingClassifier(max_iter=3, categorical_features=["code"]),
        make_catboost(),
    ],
    ids=range(11),
)
def test_text_codes_are_traced_through_a_model(harness, model):
    table = make_table(["01", "02", "03", "04"])
    prediction = score_saved(harness, model.fit(table, Y), table)
    assert_same_scores(prediction, model, table)
    assert prediction.runtime_info["read_as_text"] == ["code"]


@pytest.mark.parametrize("make_model", [make_one_hot_model, make_catboost])
def test_zero_padded_codes_stay_numbers_for_a_model_fitted_on_numbers(harness, make_model):
    model = make_model().fit(table := make_table([1, 2, 3, 4]), Y)
    assert_same_scores(
        score_saved(harness, model, make_table(["01", "02", "03", "04"])), model, table
    )


def mark_first_class(table):
    return pd.DataFrame({"code": table.code.astype(str), "first": table.code == 1})


def test_step_that_converts_numbers_to_text_receives_numbers(harness):
    encoder = make_column_transformer((make_encoder(), ["code"]), remainder="passthrough")
    model = make_pipeline(FunctionTransformer(mark_first_class), encoder, LogisticRegression())
    table = make_table([1, 2, 3, 4])
    assert_same_scores(score_saved(harness, model.fit(table, Y), table), model, table)


def take_first_digit(table):
    return table.assign(digit=table.code.str[0])


@pytest.mark.parametrize("function", [add_age_band, take_first_digit])
def test_unpadded_text_codes_pass_through_a_custom_step(harness, function):
    model = make_pipeline(FunctionTransformer(function), make_one_hot_model())
    table = make_table(["10", "20", "30", "40"])
    assert_same_scores(score_saved(harness, model.fit(table, Y), table), model, table)


def test_imputer_placeholder_is_stripped_like_the_categories(harness):
    imputer = SimpleImputer(missing_values="?", strategy="most_frequent")
    encoder = make_column_transformer((make_pipeline(imputer, make_encoder()), ["code"]))
    model = make_pipeline(encoder, LogisticRegression()).fit(table := make_table(list("ab?d")), Y)
    assert_same_scores(
        score_saved(harness, model, table.assign(code=" " + table.code)), model, table
    )


def test_xgboost_numeric_feature_rejects_a_categorical_column(harness):
    make_xgboost().fit(make_table([10, 20, 30, 40]), Y).save_model("m.json")
    make_table(["10", "20", "30", "40"]).astype({"code": "category"}).to_parquet("x.parquet")
    with pytest.raises(InputError, match='fitted on numbers in the column "code"'):
        harness("x.parquet", Y, file="m.json")


def test_numbers_are_rejected_for_text_categories(harness):
    model = make_one_hot_model().fit(make_table(list("abcd")), Y)
    with pytest.raises(
        InputError, match=r'a, b, c, d in the column "code", but `x` has 0, 1, 2, 3'
    ):
        score_saved(harness, model, make_table([0, 1, 2, 3]))
    [note] = score_saved(harness, model, make_table(list("wxyz"))).notes
    assert note.startswith('No value of the column "code"')


@pytest.mark.parametrize("categories", [["01", "02", "03", "04"], [" a", " b", " c", " d"]])
def test_onnx_string_inputs_get_text(harness, categories):
    table = make_table(categories).astype({"age": "float32", "code": object})
    encoder = make_column_transformer((make_encoder(), ["code"]), (StandardScaler(), ["age"]))
    model = make_pipeline(encoder, LogisticRegression()).fit(table, Y)
    onnx.save(to_onnx(model, table[:1], target_opset={"": 17, "ai.onnx.ml": 3}), "m.onnx")
    assert_same_scores(harness(table, Y, file="m.onnx"), model, table)
    with pytest.raises(InputError, match="`x` lacks age, code"):
        harness(table.set_axis(["years", "region"], axis=1), Y, file="m.onnx")


def test_fitted_estimator_matches_categories_with_different_whitespace(harness):
    keys = {"estimator": LOGISTIC, "preprocess": "tabular"}
    expected = harness(make_table([" 1", " 02", " c", " d"]), Y, **keys).scores
    row_indices = harness.last_context.split.validation_indices
    stripped_table = make_table(["1", "02", "c", "d"]).iloc[row_indices]
    context = harness.build_context(
        stripped_table, Y[row_indices], dataset={"split": "none"}, **keys
    )
    prediction = runner.predict_rows(
        context, Path("artifact"), context.split.validation_indices, lambda scored_count: None
    )
    np.testing.assert_array_equal(prediction.scores, expected)


@pytest.mark.parametrize("estimator", [LOGISTIC, "xgboost.XGBClassifier"])
def test_exported_estimator_matches_categories_with_different_whitespace(harness, estimator):
    labels = Y * 2 - 1  # XGBoost is fitted on 0 and 1, so its export wraps it
    expected = harness(make_table(list("abcd")), labels, estimator=estimator, preprocess="tabular")
    row_indices = harness.last_context.split.validation_indices
    runner.export_estimator(harness.last_context, Path("artifact"), Path("m.joblib"))
    prediction = harness(make_table([" a", " b", " c", " d"]), labels, file="m.joblib", trust=True)
    np.testing.assert_allclose(prediction.scores[row_indices], expected.scores)


@pytest.mark.parametrize("categories", [[10, 20, 30, 40], [1, 2, 3, 4], ["01", "02", "03", "04"]])
@pytest.mark.parametrize("categorical_feature", ["auto", ["site"], ["site", "code"]])
@pytest.mark.parametrize("ordered", [False, True])
def test_lightgbm_pandas_categories_are_restored(harness, categories, categorical_feature, ordered):
    table = make_table(categories).assign(site=AGES % 4, constant=1, flag=AGES % 2)
    table = table[["constant", "site", "code", "flag", "age"]]
    training = table.astype({"code": pd.CategoricalDtype(categories, ordered)})
    model = make_lightgbm().fit(training, Y, categorical_feature=categorical_feature)
    model.booster_.save_model("m.txt")
    assert_same_scores(harness(table, Y, file="m.txt"), model, training)
    assert_same_scores(score_saved(harness, model, table), model, training)


def test_lightgbm_categories_that_match_two_columns_are_rejected(harness):
    table = make_table([0, 1, 2, 3]).assign(site=AGES % 4)
    training = table.astype({"code": pd.CategoricalDtype([2, 0, 3, 1], ordered=True)})
    with pytest.raises(InputError, match="both code and site match"):
        score_saved(harness, make_lightgbm().fit(training, Y), table)


@pytest.mark.parametrize("dtype", ["int64", "int32"])
def test_xgboost_integer_categories_allow_missing_but_not_unseen_values(harness, dtype):
    table = make_table([10, 20, np.nan, 40])
    categories = pd.Index([10, 20, 40], dtype)
    training = table.assign(code=pd.Categorical(table.code, categories))
    model = make_xgboost().fit(training, Y)
    model.save_model("m.json")
    assert_same_scores(harness(table, Y, file="m.json"), model, training)
    assert_same_scores(score_saved(harness, model, table), model, training)
    with pytest.raises(InputError, match='not fitted on the category "30" of the column "code"'):
        harness(table.fillna(30), Y, file="m.json")


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize("placeholder", [-999, -99, 9999])
def test_xgboost_file_needs_missing_value_for_a_placeholder(harness, placeholder, as_array):
    x = make_table([1.0, placeholder, 3.0, 4.0])
    x = x.to_numpy() if as_array else x
    model = make_xgboost(missing=placeholder).fit(x, Y)
    model.save_model("m.json")
    with pytest.raises(InputError, match=f"models.m.missing_value: {placeholder}"):
        harness(x, Y, file="m.json")
    assert_same_scores(harness(x, Y, file="m.json", missing_value=placeholder), model, x)
    assert_same_scores(score_saved(harness, model, x), model, x)
    model = make_xgboost().fit(x, Y)
    model.save_model("m.json")
    assert_same_scores(harness(x, Y, file="m.json", missing_value=".nan"), model, x)


@pytest.mark.parametrize("load_dataset", [load_breast_cancer, load_digits, load_wine])
def test_ordinary_data_needs_no_missing_value(harness, load_dataset):
    x, y = load_dataset(return_X_y=True, as_frame=True)
    x["price"] = 999 - np.arange(len(x)) % 900
    model = make_xgboost().fit(x, y == 1)
    model.save_model("m.json")
    assert_same_scores(harness(x.assign(unused=-999), y == 1, file="m.json"), model, x)


def test_missing_value_is_hashed_and_applies_only_to_an_xgboost_booster(harness):
    table = make_table([1, 2, 3, 4])
    make_xgboost().fit(table, Y).save_model("m.json")
    models = [
        ModelConfig(file=Path("m.json"), missing_value=value) for value in (None, 0, -999, np.nan)
    ]
    assert len({str(find_dependencies("m", model).settings) for model in models}) == 4
    with pytest.raises(InputError, match="missing_value does not apply"):
        validate_model("m", ModelConfig(file=Path("m.txt"), missing_value=0), check_libraries=True)
    joblib.dump(LogisticRegression().fit(table, Y), "m.joblib")
    with pytest.raises(InputError, match="`missing_value` does not apply"):
        harness(table, Y, file="m.joblib", trust=True, missing_value=0)


@pytest.mark.parametrize("positive", [0, 1])
def test_catboost_probability_threshold_is_applied(harness, positive):
    model = make_catboost().fit(table := make_table(list("abcd")), Y)
    model.set_probability_threshold(
        float(np.quantile(model.predict_proba(table)[:, 1], 0.2)) + 1e-6
    )
    joblib.dump(make_pipeline(model), "m.joblib")
    part = harness.to_part(
        harness(table, Y, file="m.joblib", trust=True, dataset={"positive": positive})
    )
    is_positive = part.scores[:, positive] >= part.layout.thresholds[0]
    np.testing.assert_array_equal(is_positive, model.predict(table) == positive)


@pytest.mark.parametrize(
    ("features", "header"),
    [
        (["amount", "code"], ["account_age", "code"]),
        (["amount", "code"], ["V1", "V2"]),
        (["credit_score", "code"], ["credit", "code"]),
        (["age_2023", "code_2023"], ["age_2024", "code_2024"]),
        (["a_b", "ab"], ["ab", "code"]),
    ],
)
@pytest.mark.parametrize("file", ["m.joblib", "m.json", "m.txt"])
def test_missing_column_is_not_matched_by_position(harness, file, features, header):
    table = make_table([1, 2, 3, 4]).set_axis(features, axis=1)
    if file == "m.json":
        make_xgboost().fit(table, Y).save_model(file)
    elif file == "m.txt":
        make_lightgbm().fit(table, Y).booster_.save_model(file)
    else:
        joblib.dump(LogisticRegression().fit(table, Y), file)
    with pytest.raises(InputError, match=f"`x` lacks {features[0]}"):
        harness(table.set_axis(header, axis=1), Y, file=file, trust=True)


def test_table_without_column_names_is_matched_by_position(harness):
    table = make_table(["01", "02", "03", "04"])
    model = make_one_hot_model().fit(table, Y)
    table.to_csv("bare.csv", index=False, header=False)
    table.to_csv("numbered.csv", index=False, header=["0", "1"])
    for source in {"file": "bare.csv", "header": False}, {"file": "numbered.csv", "header": True}:
        assert_same_scores(score_saved(harness, model, source), model, table)


def test_tabular_preprocessing_accepts_timezone_aware_dates(harness):
    times = pd.Timestamp("2026-01-01", tz="UTC") + pd.to_timedelta(AGES + 100 * Y, "h")
    times = times.where(CODES > 0)
    scores = []
    for column in times.tz_localize(None), times.tz_convert("Asia/Tokyo").as_unit("ns"):
        pd.DataFrame({"time": column, "age": AGES}).to_parquet("x.parquet")
        scores.append(harness("x.parquet", Y, estimator=LOGISTIC, preprocess="tabular").scores)
    np.testing.assert_allclose(*scores)
