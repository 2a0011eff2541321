"""Tests that each check reports its fault, and that none reports a valid evaluation."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from unit.stats.samples import TASK_TYPES, make_part, run_evaluation, simulate_scores


def collect_findings(labels, scores, *args, **fields):
    """Evaluate `scores`, and return the message of each finding by its check id."""
    findings = run_evaluation(make_part(labels, scores, *args, **fields)).findings
    return {finding.check: finding.message for finding in findings}


@pytest.mark.parametrize("load_dataset", [load_digits, load_breast_cancer])
@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(random_state=0),
        KNeighborsClassifier(),
        KNeighborsClassifier(weights="distance"),
        make_pipeline(StandardScaler(), LogisticRegression()),
    ],
)
def test_valid_models_on_real_data_have_no_findings(load_dataset, model):
    for test_size, seed in (0.1, 666), (0.1, 0), (0.1, 1), (0.25, 2):
        x, x_test, y, y_test = train_test_split(
            *load_dataset(return_X_y=True), test_size=test_size, random_state=seed
        )
        with threadpool_limits(1):
            assert collect_findings(y_test, model.fit(x, y).predict_proba(x_test)) == {}


def test_harmless_ties_of_confident_network_are_not_saturation():
    rng = np.random.default_rng(0)
    labels = np.arange(2000) % 10
    scores = softmax(
        (5 * rng.normal(size=(2000, 10)) + 27 * np.eye(10)[labels]).astype("f4"), axis=1
    )
    assert (scores == 1).sum() > 1000
    assert collect_findings(labels, scores) == {}


@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_chance_level_model_is_rarely_below_chance(task_type):
    runs = [collect_findings(*simulate_scores(task_type, 150, seed, shift=0)) for seed in range(40)]
    assert sum("below-chance" in findings for findings in runs) <= 3
    assert not any("column order" in findings.get("below-chance", "") for findings in runs)


def test_one_hot_scores_report_hard_labels():
    labels, scores = simulate_scores("multiclass")
    assert set(collect_findings(labels, np.eye(4)[scores.argmax(1)])) == {"hard-labels"}


def test_float32_sigmoid_reports_saturated():
    labels = np.arange(400) % 2
    logits = np.random.default_rng(0).normal(14 + 8 * labels, 4).astype(np.float32)
    assert set(collect_findings(labels, expit(logits))) == {"saturated"}
    assert collect_findings(labels, logits, "logits") == {}


@pytest.mark.parametrize(
    "reduce_precision", [np.float16, lambda p: p.round(4), lambda p: p.round(6)]
)
def test_low_precision_scores_report_saturated(reduce_precision):
    labels = np.arange(400) % 2
    scores = reduce_precision(expit(np.random.default_rng(0).normal(10 + 6 * labels, 5)))
    assert set(collect_findings(labels, scores)) == {"saturated"}


@pytest.mark.parametrize(
    "params",
    [{}, {"n_estimators": 256}, {"class_weight": "balanced"}, {"min_samples_leaf": 3}],
    ids=str,
)
def test_forest_ties_at_zero_are_not_saturation(params):
    # Few distinct rows leave the leaves impure, so the scores are not vote fractions.
    rng = np.random.default_rng(0)
    x = rng.integers(0, 5, (4000, 4))
    y = (rng.random(4000) < np.where(x[:, 0] == 4, 0.3, 0.004)).astype(int)
    forest = RandomForestClassifier(random_state=0, **params).fit(x[:600], y[:600])
    labels = y[600:]
    scores = forest.predict_proba(x[600:])
    tied_fraction = np.prod([np.mean(scores[labels == label, 1] == 0) for label in (0, 1)])
    assert tied_fraction > 0.01
    assert "saturated" not in collect_findings(labels, scores)


def test_concentrated_weights_report_heavy_rows():
    labels, scores = simulate_scores("binary", 600)
    weights = np.random.default_rng(0).lognormal(0, 0.8, 600)
    assert collect_findings(labels, scores, weights=weights) == {}
    weights[np.flatnonzero(labels)[:3]] = 200
    assert 'class "1"' in collect_findings(labels, scores, weights=weights)["heavy-rows"]


def test_excluded_rows_do_not_count_towards_class_presence():
    labels, scores = simulate_scores("multilabel")
    known_mask = np.ones_like(labels)
    known_mask[:, 0] = ~labels[:, 0]
    known_mask[:, 1] = labels[:, 1]
    findings = run_evaluation(make_part(labels, scores, known=known_mask)).findings
    assert ['"0"' in findings[0].message, '"1"' in findings[1].message] == [True, True]
    labels, scores = simulate_scores("binary")
    assert set(collect_findings(labels, scores, weights=1.0 - labels)) == {"absent-class"}


def test_absent_class_few_rows_and_few_groups_are_reported():
    labels, scores = simulate_scores("multiclass")
    row_mask = (labels > 1) | ((labels == 1) & (np.arange(300) < 20))
    findings = collect_findings(labels[row_mask], scores[row_mask])
    assert '"0"' in findings.pop("absent-class")
    assert '"1"' in findings.pop("few-rows")
    assert not findings
    assert "groups" in collect_findings(labels, scores, groups=np.arange(300) % 4)["few-rows"]


def test_inverted_or_permuted_scores_report_below_chance():
    labels, scores = simulate_scores("binary")
    assert "below 0.5" in collect_findings(labels, 1 - scores)["below-chance"]
    for class_count in 4, 10:
        labels = np.arange(50 * class_count) % class_count
        noise = np.random.default_rng(0).normal(size=(len(labels), class_count))
        swapped = softmax(noise + 4 * np.eye(class_count)[labels], axis=1)[
            :, [1, 0, *range(2, class_count)]
        ]
        assert 'the column of "1" fits "0"' in collect_findings(labels, swapped)["below-chance"]


def test_unnormalised_scores_report_not_probabilities():
    labels, scores = simulate_scores("multiclass")
    assert "sum to between" in collect_findings(labels, scores / 2)["not-probabilities"]
    assert "range from" in collect_findings(labels, scores * 100)["not-probabilities"]
    assert (
        collect_findings(labels, scores / 2, "scores")
        == collect_findings(labels, scores.round(2))
        == {}
    )
