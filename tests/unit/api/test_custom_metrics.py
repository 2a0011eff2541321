"""Tests the `positive` and `threshold` arguments that a custom metric receives."""

from functools import partial

import numpy as np
import pytest

import rocflow
from rocflow.errors import InputError

LABELS = np.repeat(["bad", "good"], 4)
SCORES = np.array([0.9, 0.8, 0.7, 0.1, 0.6, 0.3, 0.2, 0.1])


def compute_recall(y, scores, positive, threshold):
    return (scores[y == positive, positive] >= threshold).mean()


def evaluate_metric(function, y=LABELS, scores=SCORES, **keywords):
    result = rocflow.evaluate(y, scores, metrics={"custom": function}, resamples=100, **keywords)
    return result.headline.value


@pytest.mark.parametrize(("positive", "expected"), [("bad", 0.75), ("good", 0.25)])
def test_metric_receives_positive_class(positive, expected):
    assert evaluate_metric(compute_recall, positive=positive)["custom"] == expected


def test_metric_without_positive_parameter_is_rejected_only_if_class_0_is_positive():
    def compute_prevalence(y, scores):
        return y.mean()

    with pytest.raises(InputError, match=r'(?s)"bad" has index 0.*Add the parameter'):
        evaluate_metric(compute_prevalence, positive="bad")
    with pytest.raises(InputError, match="has no parameter `positive`"):
        models = {"a": SCORES, "b": SCORES**2}
        rocflow.compare(LABELS, models, positive="bad", metrics={"custom": compute_prevalence})
    assert evaluate_metric(compute_prevalence, positive="good")["custom"] == 0.5


@pytest.mark.parametrize(
    ("scores", "keywords", "expected"),
    [
        (SCORES, {"threshold": 0.75}, 0.5),
        (SCORES.astype(np.float32), {"threshold": 0.7}, 0.75),
        (np.c_[SCORES, 1 - SCORES], {}, 0.75),
        (np.log(SCORES / (1 - SCORES)), {"output": "logits", "threshold": 0.85}, 0.25),
        (10 * SCORES, {"output": "scores", "direction": "lower", "threshold": 7.5}, 0.5),
    ],
)
def test_threshold_argument_reproduces_model_decisions(scores, keywords, expected):
    values = evaluate_metric(compute_recall, scores=scores, positive="bad", **keywords)
    assert values["custom"] == values["recall"] == expected


def test_multilabel_metric_receives_threshold_per_label():
    y = np.c_[SCORES > 0.5, SCORES < 0.5].astype(int)
    scores = np.c_[SCORES, SCORES]
    values = evaluate_metric(
        lambda y, scores, threshold: (scores >= threshold).sum(),
        y,
        scores,
        multilabel=True,
        threshold={0: 0.85, 1: 0.25},
    )
    assert values["custom"] == 1 + 5


def test_bound_or_default_threshold_is_not_overridden():
    assert (
        evaluate_metric(partial(compute_recall, threshold=0.85), positive="bad")["custom"] == 0.25
    )
    keywords = {"positive": "good", "output": "scores"}  # plain scores have no threshold
    assert evaluate_metric(lambda y, scores, threshold=3: threshold, **keywords)["custom"] == 3
