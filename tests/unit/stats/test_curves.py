"""Tests the ROC, precision-recall and decision curves, the histograms and the confusion matrix."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk

from rocflow.stats.settings import MetricId
from unit.stats.samples import (
    TASK_TYPES,
    filter_table,
    list_rows,
    make_part,
    run_evaluation,
    simulate_scores,
)


def compute_tables(labels, scores, *args, **fields):
    return run_evaluation(make_part(labels, scores, *args, **fields)).tables


def compute_max_distance(x, y, curve_x, curve_y):
    """Return the largest distance of the points (`x`, `y`) from the polyline (`curve_x`,
    `curve_y`).
    """
    points = (x + 1j * y)[:, None]
    corners = curve_x + 1j * curve_y
    starts = corners[:-1]
    chords = np.diff(corners)
    projections = ((points - starts) * chords.conj()).real / np.maximum(abs(chords) ** 2, 1e-300)
    return abs(points - starts - projections.clip(0, 1) * chords).min(axis=1).max()


@pytest.mark.parametrize(("row_count", "decimals"), [(1000, None), (20_000, 2)])
def test_short_curves_have_every_threshold(row_count, decimals):
    labels, scores = simulate_scores("binary", row_count, decimals=decimals)
    tables = compute_tables(labels, scores)
    fpr, tpr, thresholds = sk.roc_curve(labels, scores, drop_intermediate=False)
    for name, expected in {"fpr": fpr, "tpr": tpr, "threshold": thresholds}.items():
        np.testing.assert_array_equal(tables["roc"][name], expected)
    precision, recall, _ = sk.precision_recall_curve(labels, scores)
    np.testing.assert_array_equal(tables["precision_recall"]["recall"], recall[::-1])
    np.testing.assert_array_equal(tables["precision_recall"]["precision"][1:], precision[-2::-1])


@pytest.mark.parametrize(
    ("row_count", "shift", "decimals"),
    [(1100, 1, None), (2500, 0, None), (8000, 1, None), (60_000, 3, None), (30_000, 1, 4)],
)
def test_long_curves_are_simplified_within_tolerance(row_count, shift, decimals):
    labels, scores = simulate_scores("binary", row_count, shift=shift, decimals=decimals)
    tables = compute_tables(labels, scores)
    roc = tables["roc"]
    pr = tables["precision_recall"]
    assert len(roc["fpr"]) <= 1000
    assert len(pr["recall"]) <= 1000
    assert (roc["fpr"][[0, -1]] == [0, 1]).all()
    assert (roc["tpr"][[0, -1]] == [0, 1]).all()
    assert np.isin(roc["threshold"][1:], scores).all()
    predicted_mask = scores >= roc["threshold"][:, None]
    assert (predicted_mask[:, labels == 1].sum(1) == roc["tp"]).all()
    assert (predicted_mask[:, labels == 0].sum(1) == roc["fp"]).all()
    fpr, tpr, _ = sk.roc_curve(labels, scores)
    step = len(fpr) // 2000 + 1
    assert compute_max_distance(fpr[::step], tpr[::step], roc["fpr"], roc["tpr"]) <= 0.001
    precision, recall, _ = sk.precision_recall_curve(labels, scores)
    exact = recall[-2 :: -(row_count // 2000 + 1)], precision[-2 :: -(row_count // 2000 + 1)]
    assert compute_max_distance(*exact, pr["recall"], pr["precision"]) <= 0.001


@pytest.mark.parametrize(
    ("row_count", "decimals", "tolerance"),
    [(200, None, 1e-12), (200, 1, 1e-12), (20_000, None, 1e-4)],
)
@pytest.mark.parametrize("task_type", TASK_TYPES[1:])
def test_area_under_each_curve_equals_its_auc(task_type, row_count, decimals, tolerance):
    result = run_evaluation(make_part(*simulate_scores(task_type, row_count, decimals=decimals)))
    for average, class_name in ("macro", ""), ("micro", ""), ("", "0"), ("", "2"):
        curve = filter_table(result.tables["roc"], average=average, class_=class_name)
        auc = result.get_estimate(MetricId("roc_auc", average, class_name)).value
        assert np.trapezoid(curve["tpr"], curve["fpr"]) == pytest.approx(auc, abs=tolerance)
        assert (np.diff(curve["tpr"]) >= 0).all()
        assert (np.diff(curve["fpr"]) >= 0).all()
        assert [curve[name][end] for end in (0, -1) for name in ("fpr", "tpr")] == [0, 0, 1, 1]


def test_roc_band_covers_true_curve():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1], [60, 60])
    coverages = []
    for _ in range(100):
        roc = compute_tables(labels, rng.normal(1.5 * labels), "scores")["roc"]
        assert (roc["tpr_low"] <= roc["tpr"]).all()
        assert (roc["tpr"] <= roc["tpr_high"]).all()
        true_tpr = stats.norm.cdf(1.5 + stats.norm.ppf(roc["fpr"]))
        coverages.append(np.mean((roc["tpr_low"] <= true_tpr) & (true_tpr <= roc["tpr_high"])))
    assert 0.93 < np.mean(coverages) < 0.995


def test_decision_curve_equals_net_benefit_formula():
    labels, scores = simulate_scores("binary", decimals=2)
    for row in list_rows(compute_tables(labels, scores)["decision"]):
        gain = np.where(labels, 1, -row["threshold"] / (1 - row["threshold"]))
        assert row["net_benefit"] == pytest.approx(np.mean(gain * (scores >= row["threshold"])))
        assert row["treat_all"] == pytest.approx(gain.mean())


def test_histograms_count_all_scores_including_infinite_ones():
    labels, scores = simulate_scores("multiclass")
    histogram = filter_table(compute_tables(labels, scores)["distribution"], outcome="positive")
    assert (histogram["count"] == np.histogram(scores[np.arange(300), labels], 40, (0, 1))[0]).all()
    histogram = compute_tables([0, 0, 1, 1], [-np.inf, -2, 6, np.inf], "scores")["distribution"]
    assert (histogram["left"][0], histogram["right"][-1]) == (-2, 6)
    assert filter_table(histogram, count=2)["outcome"].tolist() == ["positive", "negative"]


def test_confusion_counts_equal_scikit_learn():
    labels, scores = simulate_scores("multiclass")
    confusion = compute_tables(labels, scores)["confusion"]
    assert (confusion["count"] == sk.confusion_matrix(labels, scores.argmax(1)).ravel()).all()
    labels, scores = simulate_scores("multilabel")
    confusion = compute_tables(labels, scores)["confusion"]
    assert (
        confusion["count"] == sk.multilabel_confusion_matrix(labels, scores >= 0.5).ravel()
    ).all()
    assert (
        filter_table(confusion, class_="2", actual="1", predicted="0")["count"]
        == confusion["count"][10]
    )


def test_short_curve_has_threshold_for_rare_score():
    labels, scores = simulate_scores("binary", 30_000, decimals=1)
    scores[np.flatnonzero(labels == 0)[[101, 102]]] = 0.123, 0.124
    assert len(compute_tables(labels, scores)["roc"]["threshold"]) == 1 + len(np.unique(scores))
