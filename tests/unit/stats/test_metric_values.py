"""Tests every metric's value against scikit-learn, for each layout of scores."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logit, softmax
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression

from rocflow.records import Categorical, Estimate
from rocflow.stats.auc import estimate_roc_auc
from rocflow.stats.misclassifications import find_confident_misclassifications
from rocflow.stats.settings import MetricId, OperatingPoint, Settings, get_headline_id
from unit.stats.oracle import RATE_FUNCTIONS, compute_sklearn_value
from unit.stats.samples import (
    TASK_TYPES,
    compute_concordance,
    compute_metric_rows,
    list_rows,
    make_part,
    run_evaluation,
    simulate_scores,
)


@pytest.mark.parametrize("decimals", [None, 1])
@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_every_row_equals_scikit_learn_and_has_an_interval(task_type, decimals):
    labels, scores = simulate_scores(task_type, decimals=decimals)
    metric_rows = compute_metric_rows(make_part(labels, scores), max_fpr=0.2)
    assert len(metric_rows) == {"binary": 36, "multiclass": 63, "multilabel": 54}[task_type]
    for metric_id, row in metric_rows.items():
        if not metric_id.metric.startswith("calibration"):
            assert row["value"] == pytest.approx(
                compute_sklearn_value(metric_id, labels, scores), abs=1e-12, nan_ok=True
            ), metric_id
        if metric_id.metric == "calibration_error" or np.isnan(row["value"]):
            assert np.isnan([row["se"], row["low"], row["high"]]).all()
            assert not row["method"]
        else:
            assert row["low"] < row["value"] < row["high"], metric_id
            assert row["se"] > 0, metric_id
            assert row["method"], metric_id


def test_calibration_line_equals_logistic_regression():
    labels, scores = simulate_scores("binary", shift=2.5)
    metric_rows = compute_metric_rows(make_part(labels, scores))
    x = logit(scores)
    fit = LogisticRegression(C=np.inf, tol=1e-12).fit(x[:, None], labels)
    assert metric_rows[MetricId("calibration_slope")]["value"] == pytest.approx(
        fit.coef_[0, 0], 1e-6
    )
    intercept = metric_rows[MetricId("calibration_intercept")]["value"]
    assert expit(x + intercept).sum() == pytest.approx(labels.sum())


@pytest.mark.parametrize("offset", [-30, 0, 30])
def test_calibration_line_converges_with_offset_and_is_undefined_if_separable(offset):
    labels, scores = simulate_scores("binary")
    original_rows = compute_metric_rows(make_part(labels, logit(scores), "logits"))
    shifted_rows = compute_metric_rows(make_part(labels, logit(scores) + offset, "logits"))
    slope_id = MetricId("calibration_slope")
    intercept_id = MetricId("calibration_intercept")
    assert shifted_rows[slope_id]["value"] == pytest.approx(original_rows[slope_id]["value"])
    assert shifted_rows[intercept_id]["value"] == pytest.approx(
        original_rows[intercept_id]["value"] - offset
    )
    assert np.isnan(
        compute_metric_rows(make_part(labels, labels + offset - 0.5, "logits"))[slope_id]["value"]
    )


@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_reliability_curve_and_calibration_error_match_scikit_learn(task_type):
    labels, scores = simulate_scores(task_type, decimals=2)
    result = run_evaluation(make_part(labels, scores))
    if task_type == "multiclass":
        labels = scores.argmax(1) == labels
        scores = scores.max(1)
    observed, predicted = calibration_curve(
        labels.ravel(), scores.ravel(), n_bins=10, strategy="uniform"
    )
    curve = result.tables["calibration"]
    assert curve["observed"] == pytest.approx(observed)
    assert curve["predicted"] == pytest.approx(predicted)
    assert (curve["low"] <= observed).all()
    assert (observed <= curve["high"]).all()
    error = np.average(abs(observed - predicted), weights=curve["rows"])
    assert result.get_estimate(MetricId("calibration_error")).value == pytest.approx(error)


def test_averages_handle_absent_and_unpredicted_classes():
    labels = np.array([0, 0, 1, 1, 1, 4])
    scores = np.eye(5)[[0, 2, 0, 0, 2, 4]] * 0.5 + 0.1  # 1 is never predicted, 2 and 3 are absent
    metric_rows = compute_metric_rows(make_part(labels, scores))
    predicted_labels = scores.argmax(1)
    for metric, function in RATE_FUNCTIONS.items():
        for average in ("macro", "micro", "weighted"):
            expected = function(labels, predicted_labels, average=average, zero_division=0)
            assert metric_rows[MetricId(metric, average)]["value"] == pytest.approx(expected)
    for metric, class_name in ("precision", "1"), ("recall", "2"), ("f1", "3"), ("roc_auc", "2"):
        assert np.isnan(metric_rows[MetricId(metric, class_=class_name)]["value"])
    aucs = [
        sk.roc_auc_score(labels == class_index, scores[:, class_index]) for class_index in (0, 1, 4)
    ]
    assert metric_rows[MetricId("roc_auc", "macro")]["value"] == pytest.approx(np.mean(aucs))


def test_plain_scores_get_only_ranking_metrics():
    result = run_evaluation(make_part([0, 0, 1, 1], [-np.inf, 3, 2, np.inf], "scores"))
    defined = {
        row["metric"] for row in list_rows(result.tables["metrics"]) if not np.isnan(row["value"])
    }
    assert defined == {"roc_auc", "average_precision"}
    assert result.get_estimate(MetricId("roc_auc", class_="1")).value == 0.75
    assert not {"confusion", "calibration", "decision"} & set(result.tables)
    assert np.isnan(
        pickle.loads(pickle.dumps(result)).get_estimate(MetricId("roc_auc", "macro")).value
    )


@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_logits_and_their_probabilities_give_same_metrics(task_type):
    labels, scores = simulate_scores(task_type)
    logits = np.log(scores) + 7 if task_type == "multiclass" else logit(scores)
    expected = compute_metric_rows(make_part(labels, scores))
    for metric_id, row in compute_metric_rows(make_part(labels, logits, "logits")).items():
        for column in "value", "low":
            assert row[column] == pytest.approx(expected[metric_id][column], nan_ok=True), metric_id


@pytest.mark.parametrize("class_count", [2, 3, 50])
@pytest.mark.parametrize("margin", [40, 2000])
def test_saturated_softmax_preserves_order(class_count, margin):
    logits = np.zeros((4, class_count), np.float32)
    logits[:, 1] = margin + np.arange(4)
    assert (softmax(logits.astype(float), axis=1)[:, 1] == 1).sum() > 1
    metric_rows = compute_metric_rows(make_part([0, 0, 1, 1], logits, "logits"))
    assert metric_rows[MetricId("roc_auc", class_="1")]["value"] == 1
    assert class_count == 2 or metric_rows[MetricId("roc_auc", class_="0")]["value"] == 1


def test_negative_class_column_preserves_order():
    metric_rows = compute_metric_rows(
        make_part([0, 0, 1, 1], [1e-30, 2e-30, 3e-30, 0.9], positive=0)
    )
    assert metric_rows[MetricId("roc_auc", class_="0")]["value"] == 1
    assert metric_rows[MetricId("accuracy")]["value"] == 0.75


def test_score_equal_to_threshold_is_positive_in_any_dtype():
    for dtype in np.float32, np.float64:
        part = make_part([0, 1], np.array([0.6, 0.7], dtype), thresholds=(0.7,))
        assert compute_metric_rows(part)[MetricId("accuracy")]["value"] == 1


@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_slice_equals_evaluation_of_its_rows(task_type):
    labels, scores = simulate_scores(task_type)
    codes = np.arange(300) % 3 - 1
    groups = np.arange(300) // 5 * 1000
    slices = {"site": Categorical(codes, ("a", "b", "empty"))}
    metric_rows = compute_metric_rows(make_part(labels, scores, groups=groups, slices=slices))
    assert {metric_id.slice for metric_id in metric_rows} == {"", "site=a", "site=b"}
    row_mask = codes == 1
    for metric_id, row in compute_metric_rows(
        make_part(labels[row_mask], scores[row_mask], groups=groups[row_mask])
    ).items():
        expected = pytest.approx(row | {"slice": "site=b"}, nan_ok=True)
        assert metric_rows[metric_id._replace(slice="site=b")] == expected


@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_rows_and_positives_columns_count_all_rows_and_class_rows(task_type):
    labels, scores = simulate_scores(task_type)
    counts = labels.sum(axis=0) if task_type == "multilabel" else np.bincount(labels)
    for metric_id, row in compute_metric_rows(make_part(labels, scores)).items():
        assert row["rows"] == 300
        np.testing.assert_equal(
            row["positives"], counts[int(metric_id.class_)] if metric_id.class_ else np.nan
        )


def test_slice_without_positives_keeps_row_count():
    labels, scores = simulate_scores("binary")
    metric_rows = compute_metric_rows(
        make_part(labels, scores, slices={"y": Categorical(labels, ("0", "1"))})
    )
    row = metric_rows[MetricId("roc_auc", class_="1", slice="y=0")]
    assert np.isnan(row["value"])
    assert (row["rows"], row["positives"]) == ((labels == 0).sum(), 0)


def with_layout(part, **changes):
    return replace(part, layout=replace(part.layout, **changes))


def test_headline_class_applies_with_extra_column():
    labels, scores = simulate_scores("multiclass")
    labels = labels % 2
    part = with_layout(make_part(labels, scores[:, :3]), headline_class=1)
    recall = run_evaluation(part).get_estimate(get_headline_id("recall", part.layout.positive_name))
    assert recall.value == np.mean(scores[labels == 1, :3].argmax(axis=1) == 1)
    auc = estimate_roc_auc([part], "macro", Settings())
    assert auc.value == pytest.approx(sk.roc_auc_score(labels, scores[:, 1]))


def test_two_columns_can_be_ranked_by_difference():
    labels, scores = simulate_scores("binary")
    common = np.random.default_rng(0).normal(0, 5, 300)
    logits = np.column_stack([common, common + logit(scores)])
    metric_rows = compute_metric_rows(
        with_layout(make_part(labels, logits, "scores"), difference=True)
    )
    for metric_id in MetricId("roc_auc", class_="1"), MetricId("accuracy"):
        assert metric_rows[metric_id]["value"] == pytest.approx(
            compute_sklearn_value(metric_id, labels, scores)
        )
    assert np.isnan(metric_rows[MetricId("brier")]["value"])


@pytest.mark.parametrize("row_count", [300, 9000])
def test_lower_direction_marker_keeps_original_units(row_count):
    labels, scores = simulate_scores("binary", row_count)
    marker = (400 - 300 * scores).round(2)
    threshold = float(np.sort(marker)[row_count // 3])
    part = with_layout(
        make_part(labels, marker, "scores", thresholds=(threshold,)), direction="lower"
    )
    result = run_evaluation(part, operating_points=(OperatingPoint(sensitivity=0.9),))
    auc = result.get_estimate(MetricId("roc_auc", class_="1"))
    assert auc.value == pytest.approx(sk.roc_auc_score(labels, -marker))
    assert result.get_estimate(MetricId("accuracy")).value == np.mean(
        (marker <= threshold) == labels
    )
    roc = result.tables["roc"]
    points = result.tables["operating_points"]
    predicted_mask = marker <= roc["threshold"][:, None]
    assert (predicted_mask[:, labels == 1].sum(1) == roc["tp"]).all()
    assert (predicted_mask[:, labels == 0].sum(1) == roc["fp"]).all()
    assert points["value"][0] == np.mean(marker[labels == 1] <= points["threshold"][0]) >= 0.9
    bins = result.tables["distribution"]
    assert (bins["left"][0], bins["right"][-1]) == (marker.min(), marker.max())
    expected = np.histogram(marker[labels == 1], 40, (marker.min(), marker.max()))[0]
    assert abs(bins["count"][:40].cumsum() - expected.cumsum()).max() <= 2  # those at an edge
    top_error = find_confident_misclassifications(part, 1)
    error_mask = (marker <= threshold) != labels
    assert abs(top_error["score"][0] - threshold) == abs(marker[error_mask] - threshold).max()


@pytest.mark.parametrize(
    ("labels", "scores", "expected"),
    [
        ([0, 1, 1, 0], [0.7, 0.1, 0.9, 0.6], [(1, "1", "0", 0.9), (0, "0", "1", 0.7)]),
        ([0, 1], [[0.2, 0.2, 0.6], [0.7, 0.2, 0.1]], [(1, "1", "0", 0.7), (0, "0", "2", 0.6)]),
        (
            [[True, False], [True, True]],
            [[0.4, 0.7], [1, 0.2]],
            [(1, "1", "not 1", 0.8), (0, "not 1", "1", 0.7)],
        ),
        ([0, 1], [0.1, 0.9], []),
    ],
)
def test_misclassifications_are_sorted_by_confidence(labels, scores, expected):
    table = find_confident_misclassifications(make_part(labels, scores), 2)
    assert list(zip(*table.values(), strict=True)) == expected


def test_estimate_converts_to_float():
    assert float(Estimate(0.75, 0.1, 0.5, 0.9)) == 0.75


SCORES = st.sampled_from([-np.inf, -0.0, 0.0, 0.3, 0.1 + 0.2, np.inf]) | st.floats(allow_nan=False)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.booleans(), SCORES), min_size=1, max_size=25))
def test_auc_equals_fraction_of_concordant_pairs(rows):
    positive_mask, scores = map(np.array, zip(*rows, strict=True))
    part = make_part(positive_mask.astype(int), scores, "scores")
    concordance = compute_concordance(positive_mask, scores)
    actual = run_evaluation(part).get_estimate(MetricId("roc_auc", class_="1"))
    assert actual.value == pytest.approx(
        concordance.mean() if concordance.size else np.nan, nan_ok=True
    )
    standalone = estimate_roc_auc([part], "macro", Settings())
    assert vars(standalone) == pytest.approx(vars(actual), nan_ok=True)


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.sampled_from(TASK_TYPES),
    st.integers(1, 12),
    st.integers(0, 1000),
    st.sampled_from([0, 1, None]),
    st.sampled_from(["probabilities", "logits", "scores"]),
    st.sampled_from([None, 1, 3]),
    st.sampled_from(["auto", "delong", "bootstrap"]),
    st.booleans(),
    st.booleans(),
)
def test_tiny_inputs_give_valid_intervals_without_warnings(
    task_type,
    row_count,
    seed,
    decimals,
    output,
    group_count,
    intervals,
    is_weighted,
    has_unknown_labels,
):
    groups = None if group_count is None else np.arange(row_count) % group_count
    labels, scores = simulate_scores(task_type, row_count, seed, decimals=decimals)
    rng = np.random.default_rng(seed)
    fields = {}
    if is_weighted:
        fields["weights"] = np.append(0.3, rng.choice([0, 0.1, 1, 70], row_count - 1))
    if has_unknown_labels and task_type == "multilabel":
        fields["known"] = rng.random(labels.shape) < 0.6
        fields["known"][0, 0] = True
    part = make_part(labels, scores, output, groups=groups, **fields)
    for metric_id, row in compute_metric_rows(
        part, intervals=intervals, resamples=100, max_fpr=0.3
    ).items():
        if row["method"]:
            assert row["low"] <= row["value"] <= row["high"], metric_id
        assert row["method"] == "" or np.isfinite([row["value"], row["low"], row["high"]]).all()
