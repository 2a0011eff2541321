"""Tests that rocflow fits estimators as a plain scikit-learn script would."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification, make_multilabel_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, train_test_split
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from xgboost import XGBClassifier

from rocflow.errors import InputError
from rocflow.models import runner

FOREST = "sklearn.ensemble.RandomForestClassifier"
LOGISTIC = "sklearn.linear_model.LogisticRegression"
X, Y = make_classification(240, 6, n_informative=4, n_classes=3, random_state=0)
CLASS_NAMES = np.array(["pig", "ant", "cow"])
NESTED_SOURCE = """
from sklearn.decomposition import PCA
from sklearn.ensemble import BaggingClassifier, ExtraTreesClassifier
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

def build():
    trees = BaggingClassifier(ExtraTreesClassifier(3), 3, n_jobs=-1)
    search = GridSearchCV(trees, {"max_samples": [0.5, 0.6]}, cv=KFold(2, shuffle=True))
    double = FunctionTransformer(lambda x: 2 * x)
    return make_pipeline(double, PCA(3, svd_solver="randomized"), search)
"""


def compute_reference_scores(estimator, x, y, method="predict_proba"):
    """Fit `estimator` directly on the harness's split, and return its validation scores."""
    train_x, test_x, train_y, _ = train_test_split(x, y, test_size=0.25, random_state=1)
    return getattr(estimator.fit(train_x, train_y), method)(test_x)


def test_images_are_scaled_and_flattened(harness, images):
    x, y = images
    prediction = harness(x, y, estimator=LOGISTIC, preprocess={"divide": 255})
    expected = compute_reference_scores(LogisticRegression(), x.reshape(len(x), -1) / 255, y)
    np.testing.assert_allclose(prediction.scores, expected, atol=1e-9)
    assert not prediction.findings


@pytest.mark.parametrize("seed", [None, 7])
def test_random_state_defaults_to_zero_and_is_not_overridden(harness, seed):
    prediction = harness(X, Y, estimator=FOREST, params={"n_estimators": 9, "random_state": seed})
    expected = compute_reference_scores(RandomForestClassifier(9, random_state=seed or 0), X, Y)
    np.testing.assert_array_equal(prediction.scores, expected)


@pytest.mark.parametrize(
    ("estimator", "params"),
    [
        ("nested.py:build", {}),
        (FOREST, {"n_estimators": 30, "n_jobs": -1, "min_samples_leaf": 7}),
        ("sklearn.ensemble.HistGradientBoostingClassifier", {"max_iter": 5}),
        ("sklearn.neighbors.KNeighborsClassifier", {"n_jobs": -1}),
        ("xgboost.XGBClassifier", {"n_estimators": 5, "subsample": 0.5, "n_jobs": -1}),
        ("lightgbm.LGBMClassifier", {"n_estimators": 5, "colsample_bytree": 0.5}),
        ("catboost.CatBoostClassifier", {"iterations": 5}),
    ],
)
def test_scores_are_identical_at_any_thread_count(harness, estimator, params):
    Path("nested.py").write_text(NESTED_SOURCE)
    keys = {"estimator": estimator, "params": params, "batch_size": 16}
    one_thread_scores, three_thread_scores = (
        harness(X, Y, threads=threads, **keys).scores for threads in (1, 3)
    )
    np.testing.assert_array_equal(one_thread_scores, three_thread_scores)


@pytest.mark.parametrize(
    ("path", "estimator_class"),
    [("xgboost.XGBClassifier", XGBClassifier), ("lightgbm.LGBMClassifier", LGBMClassifier)],
)
@pytest.mark.parametrize("labels", [CLASS_NAMES, np.array([30, 10, 20])])
def test_boosters_accept_text_and_noncontiguous_labels(harness, path, estimator_class, labels):
    prediction = harness(X, labels[Y], estimator=path, params={"n_estimators": 5})
    expected = compute_reference_scores(
        estimator_class(n_estimators=5, n_jobs=1), X, np.array([2, 0, 1])[Y]
    )
    np.testing.assert_allclose(prediction.scores, expected, atol=1e-6)
    assert prediction.columns.names == tuple(map(str, np.sort(labels)))
    assert any(name.startswith(path.split(".")[0]) for name in prediction.library_versions)


@pytest.mark.parametrize(
    ("y", "classes", "key"),
    [
        (CLASS_NAMES[Y], None, "pig"),
        (CLASS_NAMES[Y], ("cow", "pig", "ant"), "pig"),
        (Y, tuple(CLASS_NAMES), "pig"),
        (Y, tuple(CLASS_NAMES), 0),
        (np.eye(3)[Y], tuple(CLASS_NAMES), "pig"),
        (Y + 1, None, 1),
        (Y + 1.0, ("3", "1", "2"), "1"),
    ],
)
def test_class_weight_applies_to_the_named_class(harness, y, classes, key):
    params = {"class_weight": {key: 20}, "tol": 1e-10, "max_iter": 1000}
    context = harness.build_context(
        X, y, dataset={"classes": classes}, estimator=LOGISTIC, params=params
    )
    prediction = harness.run_model(context)
    layout = harness.to_part(prediction).layout
    column = layout.columns[context.split.labels.find_classes((str(key),))[0]]
    expected = compute_reference_scores(
        LogisticRegression(**params | {"class_weight": {0: 20}}), X, Y
    )
    np.testing.assert_allclose(prediction.scores[:, column], expected[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("estimator", "params"),
    [
        (FOREST, {"n_estimators": 5, "max_depth": 2}),
        ("sklearn.ensemble.HistGradientBoostingClassifier", {"max_iter": 3}),
        ("lightgbm.LGBMClassifier", {"n_estimators": 3}),
        ("sklearn.svm.SVC", {}),
    ],
)
def test_class_weight_is_independent_of_label_encoding(harness, estimator, params):
    first_scores, *other_scores = (
        harness(
            X, labels[Y], estimator=estimator, params=params | {"class_weight": {key: 9}}
        ).scores
        for labels, key in [(np.arange(3), 0), (np.arange(1, 4), 1), (np.array([*"abc"]), "a")]
    )
    np.testing.assert_array_equal(other_scores, [first_scores, first_scores])
    assert not np.allclose(first_scores, harness(X, Y, estimator=estimator, params=params).scores)


def test_class_weight_inside_one_vs_rest_is_not_translated(harness):
    Path("own.py").write_text(
        "from sklearn.linear_model import LogisticRegression as Logistic\n"
        "from sklearn.multiclass import OneVsRestClassifier\n"
        "build = lambda: OneVsRestClassifier(Logistic(class_weight={0: 1, 1: 9}))"
    )
    reference_estimator = OneVsRestClassifier(LogisticRegression(class_weight={0: 1, 1: 9}))
    prediction = harness(X, CLASS_NAMES[Y], estimator="own.py:build")
    np.testing.assert_allclose(
        prediction.scores, compute_reference_scores(reference_estimator, X, CLASS_NAMES[Y])
    )


def test_class_weight_for_unknown_class_is_rejected(harness):
    with pytest.raises(InputError, match="class dog, but the classes are ant, cow, pig"):
        harness(X, CLASS_NAMES[Y], estimator=LOGISTIC, params={"class_weight": {"dog": 2}})


def test_scale_pos_weight_applies_to_the_positive_class(harness):
    params = {"n_estimators": 3, "scale_pos_weight": 9}
    y = np.where(Y == 0, "cancer", "healthy")
    keys = {"estimator": "xgboost.XGBClassifier", "params": params}
    prediction = harness(X, y, dataset={"positive": "cancer"}, **keys)
    expected = compute_reference_scores(XGBClassifier(**params, n_jobs=1), X, Y == 0)[:, 1]
    np.testing.assert_allclose(
        prediction.scores[:, prediction.columns.names.index("cancer")], expected
    )


@pytest.mark.parametrize("shape", ["ovr", "ovo"])
def test_decision_function_has_a_column_for_each_class(harness, shape):
    prediction = harness(
        X, Y, estimator="sklearn.svm.SVC", params={"decision_function_shape": shape}
    )
    np.testing.assert_allclose(
        prediction.scores, compute_reference_scores(SVC(), X, Y, "decision_function")
    )
    assert prediction.columns.decision_function


@pytest.mark.parametrize("estimator", [LOGISTIC, "xgboost.XGBClassifier", "sklearn.svm.SVC"])
def test_class_absent_from_training_does_not_shift_columns(harness, estimator):
    np.save("train_x.npy", X[Y != 1])
    np.save("train_y.npy", Y[Y != 1])
    train_config = {"x": "train_x.npy", "y": "train_y.npy"}
    context = harness.build_context(
        X, Y, dataset={"split": {"train": train_config}}, estimator=estimator
    )
    prediction = harness.run_model(context)
    part = harness.to_part(prediction)
    last_class_scores = part.scores[:, part.layout.columns[2]]
    assert last_class_scores[Y == 2].mean() > last_class_scores[Y == 0].mean() + 0.3
    assert "class 1" in prediction.notes[0]


def test_single_training_class_is_rejected(harness):
    np.save("rows.npy", Y != 0)
    split_config = {"rows": "rows.npy"}
    with pytest.raises(InputError, match="every training row has the class 0"):
        harness(X, Y, dataset={"split": split_config}, estimator=FOREST)


def test_multilabel_fit_gives_a_column_per_label(harness):
    x, y = make_multilabel_classification(200, n_classes=3, random_state=0)
    multilabel_keys = {"dataset": {"multilabel": True}}
    expected = compute_reference_scores(OneVsRestClassifier(LogisticRegression()), x, y)
    np.testing.assert_allclose(
        harness(x, y, estimator=LOGISTIC, **multilabel_keys).scores, expected, atol=1e-9
    )
    for booster in ("xgboost.XGBClassifier", "lightgbm.LGBMClassifier"):
        assert harness(x, y, estimator=booster, **multilabel_keys).scores.shape == (50, 3)
    y[:, 0] = 0
    y[:, 2] = 1
    scores = harness(x, y, estimator=FOREST, params={"n_estimators": 5}, **multilabel_keys).scores
    middle_label_scores = compute_reference_scores(RandomForestClassifier(5, random_state=0), x, y)[
        1
    ][:, 1]
    np.testing.assert_array_equal(
        scores,
        np.column_stack(
            [0 * middle_label_scores, middle_label_scores, 0 * middle_label_scores + 1]
        ),
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"estimator": "sklearn.svm.SVCC"}, "Did you mean SVC"),
        ({"estimator": "sklern.svm.SVC"}, "no module named sklern"),
        ({"estimator": "sklearn.svn.SVC"}, "no module named sklearn.svn"),
        ({"estimator": "SVC"}, "an import path such as"),
        ({"estimator": LOGISTIC, "params": {"c": 1}}, r"params do not match.*'c'"),
        (
            {"estimator": LOGISTIC, "params": {"alpha": -1}},
            r"(?s)'alpha' parameter.*models\.m\.params",
        ),
        ({"estimator": "sklearn.linear_model.Ridge"}, "neither predict_proba"),
        ({"estimator": "collections.Counter"}, "cannot be fitted"),
    ],
)
def test_invalid_estimator_or_params_raise_input_error(harness, keys, message):
    with pytest.raises(InputError, match=message):
        harness(X, Y, **keys)


POSITIVE_ILL_KEYS = {"dataset": {"positive": "ill"}}
USER_SOURCE = """
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

def by_name():
    columns = make_column_transformer((OneHotEncoder(), ["site"]), ("passthrough", ["age"]))
    return make_pipeline(columns, LogisticRegression())

def words():
    return make_pipeline(CountVectorizer(), LogisticRegression())

def search(scoring=None):
    grid = {"alpha": [1000, 100, 10, 1]}
    inner = GridSearchCV(LogisticRegression(), grid, cv=GroupKFold(3), scoring=scoring)
    return make_pipeline(StandardScaler(), inner)

def cut():
    return FixedThresholdClassifier(search(), threshold=0.3)

class Asking(LogisticRegression):
    def fit(self, x, y, groups=None):
        self.groups_ = groups
        return super().fit(x, y)

def frozen():
    forest = RandomForestClassifier(3, n_jobs=2, class_weight={0: 2}, random_state=5)
    return FrozenEstimator(forest.fit([[0] * 6, [1] * 6, [2] * 6], [0, 1, 2]))
"""


@pytest.fixture
def user_functions():
    """Write `USER_SOURCE` to own.py, and return its namespace."""
    Path("own.py").write_text(USER_SOURCE)
    exec(USER_SOURCE, namespace := {})
    return namespace


def test_seed_overrides_every_random_state(harness):
    prediction = harness(
        X, Y, seed=3, estimator=FOREST, params={"n_estimators": 5, "random_state": 9}
    )
    expected = compute_reference_scores(RandomForestClassifier(5, random_state=3), X, Y)
    np.testing.assert_array_equal(prediction.scores, expected)
    Path("nested.py").write_text(NESTED_SOURCE)
    first_scores, second_scores, repeated_scores = (
        harness(X, Y, seed=n, estimator="nested.py:build").scores for n in (1, 2, 1)
    )
    np.testing.assert_array_equal(first_scores, repeated_scores)
    assert not np.allclose(first_scores, second_scores)


def test_catboost_gets_seed_and_positive_weight_and_writes_no_files(harness):
    params = {"iterations": 5, "scale_pos_weight": 9}
    y = np.where(Y == 0, "cancer", "healthy")
    keys = {"estimator": "catboost.CatBoostClassifier", "params": params, "seed": 4}
    prediction = harness(X, y, dataset={"positive": "cancer"}, **keys)
    assert not Path("catboost_info").exists()
    assert "catboost" in prediction.library_versions
    expected = compute_reference_scores(
        CatBoostClassifier(**params, random_seed=4), X, (Y == 0) * 1
    )[:, 1]
    np.testing.assert_allclose(
        prediction.scores[:, prediction.columns.names.index("cancer")], expected
    )


def test_frozen_estimator_is_not_modified(harness, user_functions):
    prediction = harness(X, Y, seed=1, estimator="own.py:frozen")
    np.testing.assert_allclose(
        prediction.scores, compute_reference_scores(user_functions["frozen"](), X, Y)
    )


def test_fit_warnings_become_findings(harness):
    harness(X, Y, estimator=LOGISTIC, params={"max_iter": 1})
    [finding] = harness.last_artifact.findings
    assert finding.check == "fit-warning"
    assert "ConvergenceWarning: lbfgs failed to converge" in finding.message
    harness(X, Y, estimator=LOGISTIC)
    assert not harness.last_artifact.findings


def test_search_receives_groups_and_records_best_params(harness, user_functions):
    np.save("groups.npy", groups := np.arange(len(Y)) // 7)
    dataset = {"groups": "groups.npy", "split": {"validation": 0.25, "seed": 1, "by_group": True}}
    prediction = harness(X, Y, dataset=dataset, estimator="own.py:search")
    train_indices = harness.last_context.split.train_indices
    row_indices = harness.last_context.split.validation_indices
    expected = user_functions["search"]().fit(
        X[train_indices], Y[train_indices], gridsearchcv__groups=groups[train_indices]
    )
    np.testing.assert_allclose(prediction.scores, expected.predict_proba(X[row_indices]))
    search = harness.last_artifact.state.estimator[-1]
    assert (type(search), type(search.cv)) == (GridSearchCV, GroupKFold)
    for key in ("split0_test_score", "mean_test_score"):
        np.testing.assert_array_equal(search.cv_results_[key], expected[-1].cv_results_[key])
    assert harness.last_artifact.runtime_info["best_params"] == expected[-1].best_params_
    with pytest.raises(InputError, match="scores are all NaN"):
        harness(X, Y, dataset=dataset, estimator="own.py:search", params={"scoring": "roc_auc"})
    with pytest.raises(InputError, match="the dataset has no groups"):
        harness(X, Y, estimator="own.py:search")

    prediction = harness(X, Y == 0, dataset=dataset, estimator="own.py:cut")
    expected = user_functions["search"]().fit(
        X[train_indices], Y[train_indices] == 0, gridsearchcv__groups=groups[train_indices]
    )
    np.testing.assert_allclose(prediction.scores, expected.predict_proba(X[row_indices]))
    harness(X, Y, dataset=dataset, estimator="own.py:Asking", preprocess="tabular")
    received_groups = harness.last_artifact.state.estimator[-1].groups_
    np.testing.assert_array_equal(
        received_groups == received_groups[:, None],
        groups[train_indices] == groups[train_indices, None],
    )


def test_table_is_passed_as_a_dataframe(harness, table, user_functions):
    prediction = harness(*table, estimator="own.py:by_name", **POSITIVE_ILL_KEYS)
    np.testing.assert_allclose(
        prediction.scores, compute_reference_scores(user_functions["by_name"](), *table)
    )


def test_single_text_column_is_passed_as_a_sequence(harness, table, user_functions):
    texts = "from the " + table[0][["site"]]
    prediction = harness(texts, table[1], estimator="own.py:words", **POSITIVE_ILL_KEYS)
    np.testing.assert_allclose(
        prediction.scores, compute_reference_scores(user_functions["words"](), texts.site, table[1])
    )


@pytest.mark.parametrize(
    "estimator",
    [LOGISTIC, "xgboost.XGBClassifier", "lightgbm.LGBMClassifier", "catboost.CatBoostClassifier"],
)
def test_error_for_text_column_suggests_tabular(harness, table, estimator):
    keys = POSITIVE_ILL_KEYS | {
        "estimator": estimator,
        "params": {} if estimator == LOGISTIC else {"n_estimators": 2},
    }
    with pytest.raises(
        InputError, match=r"(?s)text or dates in column site.*m\.preprocess to `tabular`"
    ):
        harness(*table, **keys)
    assert harness(*table, preprocess="tabular", **keys).scores.shape == (75, 2)


def test_error_for_missing_validation_value_suggests_tabular(harness):
    x = X.copy()
    x[harness.build_context(X, Y, estimator=LOGISTIC).split.validation_indices[-1], 0] = np.nan
    with pytest.raises(
        InputError,
        match=r"(?s)cannot score `x`.*missing values in column 0.*preprocess to `tabular`",
    ):
        harness(x, Y, estimator=LOGISTIC)
    assert np.isfinite(harness(x, Y, estimator=LOGISTIC, preprocess="tabular").scores).all()


def test_tabular_is_fitted_on_the_training_rows(harness, table):
    x = table[0].copy()
    y = table[1]
    row_indices = harness.build_context(
        x, y, estimator=LOGISTIC, **POSITIVE_ILL_KEYS
    ).split.validation_indices
    x.loc[row_indices[:5], "site"] = "new"
    x.loc[row_indices[5:9], "site"] = np.nan
    x.loc[row_indices[9], "age"] = 1e4
    numeric_pipeline = make_pipeline(
        SimpleImputer(strategy="median", add_indicator=True), StandardScaler()
    )
    columns = make_column_transformer(
        (numeric_pipeline, ["age", "dose", "smoker"]),
        (OneHotEncoder(handle_unknown="ignore"), ["site"]),
    )
    expected = compute_reference_scores(make_pipeline(columns, LogisticRegression()), x, y)
    prediction = harness(x, y, estimator=LOGISTIC, preprocess="tabular", **POSITIVE_ILL_KEYS)
    np.testing.assert_allclose(prediction.scores, expected, atol=1e-9)


def test_tabular_converts_dates_to_numbers(harness, table):
    days = table[0].age.round().where(table[0].dose.notna())
    pd.DataFrame({"seen": pd.to_datetime(days, unit="D")}).to_parquet("x.parquet")
    keys = POSITIVE_ILL_KEYS | {"estimator": LOGISTIC, "preprocess": "tabular"}
    as_numbers = harness(pd.DataFrame({"days": days, "one": 1}), table[1], **keys).scores
    np.testing.assert_allclose(harness("x.parquet", table[1], **keys).scores, as_numbers, atol=1e-6)


@pytest.mark.parametrize("estimator", [FOREST, "xgboost.XGBClassifier", "lightgbm.LGBMClassifier"])
def test_fitted_estimator_selects_columns_of_another_table_by_name(harness, estimator):
    x = pd.DataFrame(
        X, columns=[f"dose {index} [mg], {name}" for index, name in enumerate("uvwxyz")]
    )
    keys = {"estimator": estimator, "params": {"n_estimators": 3}}
    prediction = harness(x, CLASS_NAMES[Y], **keys)
    row_indices = harness.last_context.split.validation_indices
    reordered_x = x.assign(extra=1).iloc[row_indices, ::-1]
    context = harness.build_context(
        reordered_x, CLASS_NAMES[Y][row_indices], dataset={"split": "none"}, **keys
    )
    reordered_prediction = runner.predict_rows(
        context, Path("artifact"), context.split.validation_indices, lambda scored_count: None
    )
    np.testing.assert_array_equal(reordered_prediction.scores, prediction.scores)
    context = harness.build_context(
        reordered_x.iloc[:, :3], CLASS_NAMES[Y][row_indices], dataset={"split": "none"}, **keys
    )
    with pytest.raises(InputError, match="fitted on columns that are missing from its inputs"):
        runner.predict_rows(
            context, Path("artifact"), context.split.validation_indices, lambda scored_count: None
        )


def test_unknown_labels_are_not_fitted_as_negatives(harness):
    x, y = make_multilabel_classification(200, n_classes=3, random_state=0)
    y[np.random.default_rng(0).random(y.shape) < 0.2] = -1
    prediction = harness(x, y, estimator=LOGISTIC, dataset={"multilabel": True, "unknown": [-1]})
    split = harness.last_context.split
    for label in range(3):
        known_indices = split.train_indices[y[split.train_indices, label] >= 0]
        expected = (
            LogisticRegression()
            .fit(x[known_indices], y[known_indices, label])
            .predict_proba(x[split.validation_indices])
        )
        np.testing.assert_allclose(prediction.scores[:, label], expected[:, 1], atol=1e-9)


def test_image_files_are_resized_and_flattened(harness, image_files):
    x, images, y = image_files
    keys = {"estimator": LOGISTIC, "dataset": {"positive": "dog"}}
    with pytest.raises(InputError, match=r"(?s)photos/\w+/\d+\.png.*resize"):
        harness(x, y, **keys)
    prediction = harness(
        x, y, preprocess={"color": "grey", "resize": [4, 4], "divide": 255}, **keys
    )
    flattened_x = (
        np.stack([np.ravel(image.convert("L").resize((4, 4), 2)) for image in images]) / 255
    )
    np.testing.assert_allclose(
        prediction.scores, compute_reference_scores(LogisticRegression(), flattened_x, y)
    )
