"""Tests that a new metric definition, or a user's function, gets intervals and paired tests."""

import json
import math

import numpy as np
import pytest
from scipy.special import logit
from sklearn import metrics as sk

from rocflow.errors import InputError
from rocflow.records import Categorical
from rocflow.stats.comparison import compute_differences
from rocflow.stats.confusion import FN, FP
from rocflow.stats.kernels.threshold_bins import POSITIVE
from rocflow.stats.metrics import METRICS
from rocflow.stats.metrics.areas import get_positive_class_size
from rocflow.stats.metrics.definitions import AreaMetric, CountMetric, MetricValue
from rocflow.stats.settings import (
    MetricId,
    Settings,
    UserMetric,
    get_headline_id,
    get_metric_definitions,
)
from unit.stats.samples import TASK_TYPES, compute_metric_rows, make_part, simulate_scores


def compute_cost(counts):
    """Return the mean cost, at 20 per false negative and 1 per false positive."""
    outcomes = counts.outcomes[..., 1, :]
    return (20 * outcomes[..., FN] + outcomes[..., FP]) / counts.total


def compute_cost_influence(confusion):
    return (
        confusion.sum_by_pattern(np.array([[0, 0, 0, 0], [0, 1, 20, 0.0]])) / confusion.counts.total
    )


@pytest.mark.parametrize("compute_influence", [None, compute_cost_influence])
def test_new_count_metric_gets_interval_and_paired_test(monkeypatch, compute_influence):
    definition = CountMetric(
        name="cost",
        label="Cost",
        better="lower",
        bounds=(0, math.inf),
        compute=compute_cost,
        compute_influence=compute_influence,
    )
    monkeypatch.setitem(METRICS, "cost", definition)
    models = {
        name: simulate_scores("binary", 2000, model_index=index) for index, name in enumerate("ab")
    }
    first_costs, second_costs = (
        np.where(y, 20 * (scores < 0.5), scores >= 0.5) for y, scores in models.values()
    )
    row = compute_metric_rows(make_part(*models["a"]))[MetricId("cost")]
    half_width = 1.96 * first_costs.std() / len(first_costs) ** 0.5
    assert row["value"] == pytest.approx(first_costs.mean())
    assert row["value"] > 2
    assert [row["low"], row["high"]] == pytest.approx(
        [first_costs.mean() - half_width, first_costs.mean() + half_width], abs=0.05
    )
    difference = compute_differences(
        lambda name: [make_part(*models[name])], [("a", "b")], Settings(), MetricId("cost")
    )["a", "b"]["cost"]
    assert difference.value == pytest.approx((first_costs - second_costs).mean())
    assert difference.se == pytest.approx(
        (first_costs - second_costs).std() / len(first_costs) ** 0.5, rel=0.06
    )


def test_new_area_metric_gets_value_and_bootstrap_interval(monkeypatch):
    def compute_ks_distance(counts, max_fpr):
        """Return the Kolmogorov-Smirnov distance between the two classes' scores."""
        if not (counts.positive_weight and counts.negative_weight):
            return None
        distances = counts.tp / counts.positive_weight - counts.fp / counts.negative_weight
        return MetricValue(float(distances[counts.grid[POSITIVE] > 0].max()))

    definition = AreaMetric(
        name="ks",
        label="KS",
        compute=compute_ks_distance,
        compute_nominal_size=get_positive_class_size,
    )
    monkeypatch.setitem(METRICS, "ks", definition)
    labels, scores = simulate_scores("multiclass")
    curves = [
        sk.roc_curve(labels == class_index, scores[:, class_index]) for class_index in range(4)
    ]
    row = compute_metric_rows(make_part(labels, scores), resamples=100)[get_headline_id("ks", None)]
    assert row["value"] == pytest.approx(np.mean([(tpr - fpr).max() for fpr, tpr, _ in curves]))
    assert row["method"] == "bootstrap"
    assert 0.05 < row["high"] - row["low"] < 0.25


def compute_user_metric_rows(part, function, **settings):
    return compute_metric_rows(
        part, metrics={"user": UserMetric(function)}, resamples=100, **settings
    )


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_user_brier_score_matches_built_in_value_and_interval(task_type, is_weighted):
    def compute_brier(y, scores, sample_weight=None):
        assert (sample_weight is not None) == is_weighted
        if task_type == "multilabel":
            errors = ((scores - y) ** 2).mean(axis=1)
        else:
            errors = ((scores - np.eye(scores.shape[1])[y]) ** 2).sum(axis=1)
        scores[:] = 0  # modifying the argument must not affect other metrics
        return np.average(errors, weights=sample_weight) / (2 if task_type == "binary" else 1)

    labels, scores = simulate_scores(task_type)
    logits = np.log(scores) if task_type == "multiclass" else logit(scores)
    weights = np.arange(300) % 4.0 if is_weighted else None
    part = make_part(labels, logits, "logits", weights=weights, groups=np.arange(300) // 3)
    metric_rows = compute_user_metric_rows(part, compute_brier, intervals="bootstrap")
    assert metric_rows[MetricId("user")] == pytest.approx(
        metric_rows[MetricId("brier")] | {"metric": "user"}, nan_ok=True
    )
    assert (
        compute_user_metric_rows(part, compute_brier)[MetricId("user")]["low"]
        == metric_rows[MetricId("user")]["low"]
    )


def test_user_function_receives_one_column_as_two():
    labels, scores = simulate_scores("binary")
    for class_index, expected in enumerate([1 - scores, scores]):
        metric_rows = compute_user_metric_rows(
            make_part(labels, scores),
            lambda y, scores, column=class_index: scores[:, column].mean(),
        )
        assert metric_rows[MetricId("user")]["value"] == pytest.approx(expected.mean())


def test_user_function_receives_unknown_label_as_nan():
    labels, scores = simulate_scores("multilabel")
    known_mask = np.random.default_rng(0).random(labels.shape) < 0.8
    metric_rows = compute_user_metric_rows(
        make_part(labels, scores, known=known_mask), lambda y, scores: np.isnan(y).mean()
    )
    assert metric_rows[MetricId("user")]["value"] == pytest.approx(1 - known_mask.mean())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y, scores: 1 / 0, "raised ZeroDivisionError: division by zero"),
        (lambda y: 1, "raised TypeError"),
        (lambda y, scores: None, "returned None"),
        (lambda y, scores: "0.5", "returned '0.5'"),
        (lambda y, scores: np.nan, "returned nan"),
        (lambda y, scores: scores.mean(axis=0), "returned array"),
    ],
)
def test_exception_or_non_numeric_result_raises_input_error(function, message):
    with pytest.raises(InputError, match=f'metric "user" {message}'):
        compute_user_metric_rows(make_part(*simulate_scores("binary")), function)


def test_failure_on_slice_leaves_only_that_slice_undefined():
    labels, scores = simulate_scores("binary")
    part = make_part(labels, scores, slices={"y": Categorical(labels, ("0", "1"))})
    metric_rows = compute_user_metric_rows(part, lambda y, scores: scores[y == 1, 1].max())
    assert np.isnan(metric_rows[MetricId("user", slice="y=0")]["value"])
    assert (
        metric_rows[MetricId("user", slice="y=1")]["value"]
        == metric_rows[MetricId("user")]["value"]
    )


def test_settings_serialise_user_metrics_and_reject_built_in_names():
    settings = Settings(metrics={"cost": UserMetric(print, better="lower")})
    assert get_metric_definitions(settings)["cost"].better == "lower"
    assert json.loads(json.dumps(settings.to_json())) == settings.to_json()
    with pytest.raises(ValueError, match="built-in"):
        Settings(metrics={"f1": UserMetric(print)})
