"""Tests `rocflow.roc_auc`, `rocflow.evaluate` and `rocflow.compare`."""

import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, make_scorer, roc_auc_score
from sklearn.model_selection import cross_val_score

import rocflow
from rocflow.api import arguments
from rocflow.config import schema

RNG = np.random.default_rng(0)
Y = RNG.integers(2, size=200)
SCORES = ((RNG.integers(160, size=200) + 60 * Y) / 256).astype(np.float32)  # exact in bfloat16
Y3 = RNG.integers(3, size=200)
SCORES3 = RNG.dirichlet([1, 1, 1], 200) * 0.8 + np.eye(3)[Y3] * 0.2
PERMUTATION = RNG.permutation(200)


@pytest.mark.parametrize(
    ("y", "scores"),
    [
        (Y.tolist(), tuple(SCORES.tolist())),
        (Y == 1, SCORES.astype(">f8")),
        (pd.Series(Y, dtype="Int64"), pd.Series(SCORES, dtype="Float64")),
        (pd.Series(Y == 1, dtype="boolean"), pd.Series(SCORES, dtype="float32[pyarrow]")),
        (pd.Categorical(Y, [2, 1, 0]), pd.DataFrame({"p": SCORES})),
        (pd.Series(Y, PERMUTATION + 50), pd.Series(SCORES)),
        (pd.get_dummies(Y), pd.DataFrame({1: SCORES, 0: 1 - SCORES}).convert_dtypes()),
        (Y, pd.Series(list(np.c_[1 - SCORES, SCORES]))),
        (torch.tensor(Y), torch.tensor(SCORES, requires_grad=True)),
        (list(torch.tensor(Y)), torch.tensor(SCORES).bfloat16()),
        (Y, list(torch.tensor(SCORES, requires_grad=True))),
        (torch.tensor(Y).split(64), torch.tensor(SCORES, requires_grad=True).split(64)),
        (torch.tensor(Y).split(50), torch.tensor(np.c_[1 - SCORES, SCORES]).split(50)),
        (np.split(Y, 4), SCORES),
        (Y, np.split(SCORES[:, None], 4)),
        ([Y[:199], Y[199]], [SCORES[:199], SCORES[199]]),
        ([Y[:150].tolist(), Y[150:].tolist()], [pd.Series(SCORES)[:9], pd.Series(SCORES)[9:]]),
    ],
)
def test_roc_auc_is_the_same_for_every_container_type(y, scores):
    assert rocflow.roc_auc(y, scores) == rocflow.roc_auc(Y, SCORES)
    assert rocflow.roc_auc(y, scores).value == pytest.approx(roc_auc_score(Y, SCORES), abs=1e-12)


@pytest.mark.parametrize("average", ["macro", "micro", "weighted", "ovo"])
def test_roc_auc_averages_match_sklearn(average):
    options = {"multi_class": "ovr", "average": average}
    if average == "ovo":
        options = {"multi_class": "ovo"}
    names = np.array(["a", "b", "c"])
    scores = pd.DataFrame(SCORES3, columns=names).iloc[:, ::-1]
    actual = rocflow.roc_auc(pd.Series(names[Y3], dtype="category"), scores, average=average)
    assert actual.value == pytest.approx(roc_auc_score(Y3, SCORES3, **options), abs=1e-12)
    assert actual.low < actual.value < actual.high


def test_evaluate_applies_slices_threshold_max_fpr_and_operating_points():
    result = rocflow.evaluate(
        Y,
        SCORES,
        slices={"half": np.arange(200) >= 100},
        threshold=0.3,
        max_fpr=0.2,
        operating_points=[{"specificity": 0.9}],
    )
    metrics = result.metrics.set_index("metric")
    overall = metrics[metrics["slice"].isna()].value
    assert overall.accuracy == np.mean((SCORES >= 0.3) == Y)
    assert overall.partial_auc == pytest.approx(roc_auc_score(Y, SCORES, max_fpr=0.2))
    second_half = metrics[metrics["slice"] == "half=True"].value
    assert second_half.roc_auc == pytest.approx(roc_auc_score(Y[100:], SCORES[100:]))
    assert np.trapezoid(result.roc.tpr, result.roc.fpr) == pytest.approx(overall.roc_auc)
    assert set(result.operating_points.rule) == {"specificity>=0.9"}
    assert list(result.findings) == ["check", "message"]


def test_inapplicable_tables_are_empty_or_none():
    result = rocflow.evaluate([1, 1], [2.0, 3.0], classes=[0, 1])
    assert result.roc.empty and "fpr" in result.roc and result.calibration is None


def test_plot_roc_draws_on_supplied_or_new_axes():
    result = rocflow.evaluate(Y, SCORES)
    ax = Figure().subplots()
    assert result.plot_roc(ax) is ax
    assert any(np.array_equal(line.get_xdata(), result.roc.fpr) for line in ax.lines)
    new_axes = result.plot_roc()
    assert len(new_axes.lines) == len(ax.lines)
    pyplot.close(new_axes.figure)


def test_compare_tests_each_model_against_the_baseline():
    noise = RNG.random(200)
    table = rocflow.compare(Y, {"a": SCORES, "same": SCORES, "noise": noise}, baseline="a")
    assert (
        " ".join(table) == "dataset model against metric difference se low high p_value p_adjusted"
    )
    aucs = table[table.metric == "roc_auc"].set_index("model")
    assert aucs.against.to_dict() == {"same": "a", "noise": "a"}
    assert aucs.p_value["same"] == 1
    assert aucs.difference.noise == pytest.approx(
        roc_auc_score(Y, noise) - roc_auc_score(Y, SCORES)
    )
    assert aucs.p_adjusted.noise == pytest.approx(2 * aucs.p_value.noise)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"y": pd.Series(Y, PERMUTATION), "scores": pd.Series(SCORES)}, "indexes .* disagree"),
        ({"scores": pd.Series(SCORES), "groups": pd.Series(Y, PERMUTATION)}, "disagree"),
        ({"y": pd.Series([0, None, 1], dtype="Int64"), "scores": [1, 2, 3]}, "missing.*row 1"),
        ({"y": pd.Series(["a", None, "b"], dtype="string"), "scores": [1, 2, 3]}, "missing.*row 1"),
        ({"y": [0, pd.NA, 1], "scores": [1, 2, 3]}, "missing.*row 1"),
        ({"scores": np.ma.masked_where(np.arange(200) == 7, SCORES)}, "missing.*row 7"),
        ({"y": SCORES, "scores": Y}, "swapped"),
        ({"scores": pd.DataFrame({"pred": (SCORES > 0.5) * 1, "label": Y})}, "look like labels"),
        ({"scores": pd.Series(1 - SCORES, name="prob_0")}, "positive class"),
        ({"y": [], "scores": []}, "empty"),
        ({"scores": [[1], [1, 2]] * 100}, "rows of equal length"),
        ({"scores": [SCORES[:100], SCORES[:99]]}, "199 rows"),
        ({"y": np.split(Y, 4), "scores": np.split(SCORES, 4)}, "may be batches"),
        ({"seeds": True}, "not a list of arrays"),
        ({"folds": 5}, "each row's fold"),
        ({"seeds": 3}, "Pass True"),
        ({"folds": [np.arange(200) % 2] * 2}, "2 repeats"),
        ({"weights": -Y}, "weights"),
        ({"aggregate": "mean"}, "groups"),
        ({"metrics": {"cost": "costs.py:cost"}}, "the function itself"),
        ({"zebra": 1}, "unknown keyword argument `zebra`.\nSee help"),
        ({"scores": None}, "NoneType"),
        ({"scores": SCORES * 1j}, "complex"),
        ({"groups": [1, 2]}, "2 rows"),
        ({"slices": Y}, "dictionary"),
        ({"classes": "01"}, "a list"),
        ({"multilabel": "maybe"}, "true or false"),
        ({"output": "odds"}, "output.*logits"),
        ({"threshold": "high"}, "a number"),
        ({"confidence": 95}, "0.95"),
        ({"intervals": "exact"}, "intervals.*delong"),
        ({"resamples": 150.5}, "resamples"),
        ({"operating_points": [{"recall": 0.9}]}, "specificity"),
        ({"group": Y}, "Did you mean `groups`"),
    ],
)
@pytest.mark.parametrize("function_name", ["roc_auc", "evaluate"])
def test_invalid_argument_raises_input_error(function_name, keywords, message):
    with pytest.raises(rocflow.InputError, match=message):
        getattr(rocflow, function_name)(**{"y": Y, "scores": SCORES} | keywords)


@pytest.mark.parametrize(
    ("scores", "baseline"), [({"a": SCORES}, None), ([Y, Y], None), ({"a": Y, "b": Y}, "c")]
)
def test_compare_rejects_invalid_scores_or_baseline(scores, baseline):
    with pytest.raises(rocflow.InputError):
        rocflow.compare(Y, scores, baseline=baseline)


def test_roc_auc_imports_no_heavy_library():
    code = "import sys, rocflow; rocflow.roc_auc([0, 1, 1], [1, 2, 3]); print(*sys.modules)"
    loaded_modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stdout
    assert {"numpy", "pandas", "sklearn", "matplotlib"} & set(loaded_modules.split()) == {"numpy"}


def test_two_columns_of_logits_are_ranked_by_their_difference():
    rng = np.random.default_rng(0)
    logits = np.eye(2)[Y] + rng.normal(size=(200, 2)) + 5 * rng.normal(size=(200, 1))
    expected = roc_auc_score(Y, logits[:, 1] - logits[:, 0])
    assert expected > roc_auc_score(Y, logits[:, 1]) + 0.15
    assert rocflow.roc_auc(Y, logits).value == pytest.approx(expected)
    assert rocflow.evaluate(Y, logits).headline.value["roc_auc"] == pytest.approx(expected)


@pytest.mark.parametrize("average", ["macro", "micro"])
def test_averaged_precision_recall_area_equals_average_precision(average):
    rng = np.random.default_rng(0)
    y = rng.random((200, 5)) < 0.3
    scores = rng.normal(size=y.shape) + y
    curves = rocflow.evaluate(y, scores, multilabel=True).precision_recall
    curve = curves[curves.average == average]
    expected = average_precision_score(y, scores, average=average)
    assert np.diff(curve.recall) @ curve.precision[1:] == pytest.approx(expected, abs=1e-12)


def test_keywords_match_the_config_schema():
    in_schema = {field.name for field in dataclasses.fields(schema.KeywordConfig)}
    arrays = {"groups", "weights", "slices", "folds", "seeds"}
    assert set(arguments.EvaluationKeywords.__annotations__) == in_schema | arrays


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 199), min_size=1, unique=True), st.booleans())
def test_roc_auc_is_independent_of_batch_boundaries(batch_ends, multilabel):
    y = np.eye(3, dtype=int)[Y3] | (SCORES3 > 0.5) if multilabel else Y3
    overall = rocflow.roc_auc(y, SCORES3, multilabel=multilabel, groups=PERMUTATION // 4)
    y, scores, groups = (
        np.split(array, sorted(batch_ends)) for array in (y, SCORES3, PERMUTATION // 4)
    )
    assert rocflow.roc_auc(y, scores, multilabel=multilabel, groups=groups) == overall


def test_multilabel_keyword_disambiguates_batches_from_rows():
    y = Y.reshape(50, 4)
    scores = SCORES.reshape(50, 4)
    as_batches = rocflow.roc_auc(list(y), list(scores), multilabel=False)
    as_rows = rocflow.roc_auc(list(y), list(scores), multilabel=True)
    assert as_batches.value == pytest.approx(roc_auc_score(Y, SCORES))
    assert as_rows.value == pytest.approx(roc_auc_score(y, scores))


def test_auc_converts_formats_and_pickles_as_a_float():
    auc = rocflow.roc_auc(Y, SCORES)
    assert float(auc) == auc.value
    assert f"{auc:.2f}" == f"{auc.value:.2f}"
    assert pickle.loads(pickle.dumps(auc)) == auc


@pytest.mark.parametrize(
    ("y", "keywords"), [(Y, {}), (np.array(["b", "a"])[Y], {"pos_label": "a"})]
)
def test_roc_auc_works_as_a_sklearn_scorer(y, keywords):
    scorer = make_scorer(rocflow.roc_auc, response_method="predict_proba", **keywords)
    actual, expected = (
        cross_val_score(
            LogisticRegression(), SCORES[:, None], y, scoring=scoring, error_score="raise"
        )
        for scoring in (scorer, "roc_auc")
    )
    np.testing.assert_allclose(actual, expected)


def test_auc_supports_arithmetic_and_comparison():
    auc = rocflow.roc_auc(Y, SCORES)
    expected = roc_auc_score(Y, SCORES)
    assert [round(auc, 3), 1 - auc, np.mean([auc, auc])] == pytest.approx(
        [round(expected, 3), 1 - expected, expected]
    )
    assert auc.low < auc < auc.high
    assert (f"{auc:.2f}", pickle.loads(pickle.dumps(auc))) == (f"{expected:.2f}", auc)


def test_sklearn_scorer_rejects_positive_that_is_not_the_greatest_label():
    x = SCORES[:, None]
    y = np.array(["b", "a"])[Y]
    model = LogisticRegression().fit(x, y)
    first_class_scorer, last_class_scorer = (
        make_scorer(rocflow.roc_auc, response_method="predict_proba", positive=name)
        for name in "ab"
    )
    assert last_class_scorer(model, x, y) == pytest.approx(roc_auc_score(Y, SCORES))
    with pytest.raises(rocflow.InputError, match="pos_label"):
        first_class_scorer(model, x, y)


WEIGHTS = RNG.random(200)
FOLDS = np.arange(200) % 4
GROUPS = np.arange(200) // 4 * 2 + Y
NOISY_SCORES = SCORES + RNG.normal(size=200) / 4
INCLUDED_MASK = np.arange(200) % 7 > 0


def compute_mean_fold_auc(folds, scores):
    return np.mean([roc_auc_score(Y[folds == k], scores[folds == k]) for k in np.unique(folds)])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"weights": WEIGHTS}, roc_auc_score(Y, SCORES, sample_weight=WEIGHTS)),
        (
            {"y": np.where(INCLUDED_MASK, Y, -1), "unknown": -1},
            roc_auc_score(Y[INCLUDED_MASK], SCORES[INCLUDED_MASK]),
        ),
        (
            {"y": np.where(INCLUDED_MASK, Y, np.nan), "unknown": [np.nan]},
            roc_auc_score(Y[INCLUDED_MASK], SCORES[INCLUDED_MASK]),
        ),
        (
            {"scores": np.where(INCLUDED_MASK, SCORES, np.nan), "missing": "drop"},
            roc_auc_score(Y[INCLUDED_MASK], SCORES[INCLUDED_MASK]),
        ),
        ({"direction": "lower"}, roc_auc_score(Y, -SCORES)),
        (
            {"groups": GROUPS, "aggregate": "max"},
            roc_auc_score(*(pd.Series(a).groupby(GROUPS).max() for a in (Y, SCORES))),
        ),
        ({"folds": FOLDS}, compute_mean_fold_auc(FOLDS, SCORES)),
        (
            {
                "folds": [FOLDS, PERMUTATION % 4],
                "scores": [SCORES, NOISY_SCORES],
                "output": "scores",
            },
            (
                compute_mean_fold_auc(FOLDS, SCORES)
                + compute_mean_fold_auc(PERMUTATION % 4, NOISY_SCORES)
            )
            / 2,
        ),
        (
            {"seeds": True, "scores": [SCORES, NOISY_SCORES], "output": "scores"},
            (roc_auc_score(Y, SCORES) + roc_auc_score(Y, NOISY_SCORES)) / 2,
        ),
        (
            {
                "seeds": True,
                "folds": FOLDS,
                "scores": {7: SCORES, 8: NOISY_SCORES},
                "output": "scores",
            },
            (compute_mean_fold_auc(FOLDS, SCORES) + compute_mean_fold_auc(FOLDS, NOISY_SCORES)) / 2,
        ),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_roc_auc_log_and_compare_apply_each_keyword(overrides, expected, tmp_path):
    arguments = {"y": Y, "scores": SCORES} | overrides
    auc = rocflow.roc_auc(**arguments)
    assert auc.value == pytest.approx(expected)
    assert auc.low < auc.value < auc.high
    result = rocflow.log(**arguments, dataset="d", model="m", results=tmp_path)
    assert list(result.headline.loc["roc_auc"])[:3] == pytest.approx([auc.value, auc.low, auc.high])
    scores = arguments.pop("scores")
    constant_scores = np.zeros(200) if np.ndim(arguments.get("folds")) < 2 else [np.zeros(200)] * 2
    table = rocflow.compare(**arguments, scores={"model": scores, "flat": constant_scores})
    assert table.difference[0] == pytest.approx(expected - 0.5)


def test_evaluate_and_compare_compute_a_custom_metric():
    def compute_gap(y, scores):
        return scores[y == 1, 1].mean() - scores[y == 0, 1].mean()

    keywords = {"metrics": {"gap": compute_gap}, "resamples": 100}
    expected = SCORES[Y == 1].mean() - SCORES[Y == 0].mean()
    row = rocflow.evaluate(Y, SCORES, **keywords).headline.loc["gap"]
    assert row.low < row.value == pytest.approx(expected) and row.value < row.high
    table = rocflow.compare(Y, {"a": SCORES, "half": SCORES / 2}, **keywords).set_index("metric")
    assert table.difference["gap"] == pytest.approx(expected / 2)


def test_compare_accepts_a_dataframe_and_slices():
    site = np.where(np.arange(200) < 80, "north", "south")
    models = pd.DataFrame({"0": SCORES, "marker": -NOISY_SCORES})
    table = rocflow.compare(Y, models, direction={"marker": "lower"}, slices={"site": site})
    aucs = table[table.metric == "roc_auc"].fillna({"slice": ""}).set_index("slice")
    assert list(aucs.index) == ["", "site=north", "site=south"]
    for name, rows in [("", site != ""), ("site=north", site == "north")]:
        slice_result = rocflow.compare(
            Y[rows], {"0": SCORES[rows], "marker": NOISY_SCORES[rows]}
        ).iloc[0]
        expected = roc_auc_score(Y[rows], SCORES[rows]) - roc_auc_score(Y[rows], NOISY_SCORES[rows])
        assert aucs.difference[name] == pytest.approx(expected)
        assert aucs.p_value[name] == pytest.approx(slice_result.p_value)
    assert aucs.p_adjusted["site=north"] == pytest.approx(min(1, 2 * aucs.p_value["site=north"]))

    two_level_frame = pd.concat({"a": pd.DataFrame(SCORES3), "b": pd.DataFrame(SCORES3**2)}, axis=1)
    assert list(rocflow.compare(Y3, two_level_frame).iloc[0][["model", "against"]]) == ["a", "b"]


def test_compare_is_nan_for_a_slice_missing_from_a_fold():
    slices = {"late": (FOLDS > 0) & (np.arange(200) > 100)}
    table = rocflow.compare(Y, {"a": SCORES, "b": NOISY_SCORES}, folds=FOLDS, slices=slices)
    aucs = table[table.metric == "roc_auc"].set_index("slice").difference
    assert np.isnan(aucs["late=True"]) and np.isfinite(aucs["late=False"])


def test_plot_draws_each_figure_by_name():
    result = rocflow.evaluate(Y, SCORES)
    labels = set()
    for name in ["roc", "precision_recall", "calibration", "distribution", "decision", "confusion"]:
        ax = Figure().subplots()
        assert result.plot(name, ax=ax) is ax and ax.has_data()
        labels.add((ax.get_xlabel(), ax.get_ylabel()))
    assert len(labels) == 6
    with pytest.raises(rocflow.InputError, match=r"does not exist.\nPass one of roc, "):
        result.plot("lift")
    with pytest.raises(rocflow.InputError, match="does not apply"):
        rocflow.evaluate(Y, SCORES, output="scores").plot("calibration")


def test_result_repr_shows_the_auc_and_escapes_html():
    y = np.array(["a", "<script>"])[Y]
    result = pickle.loads(pickle.dumps(rocflow.evaluate(y, SCORES, positive="<script>")))
    auc = f"{roc_auc_score(Y, SCORES):.3f}"
    html = result._repr_html_()
    assert auc in repr(result) and auc in html
    assert "data:image/png" in html and "&lt;script&gt;" in html and "<script>" not in html
