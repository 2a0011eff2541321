"""Metrics of predicted classes: accuracy, MCC and the per-class rates."""

from dataclasses import replace

import numpy as np

from rocflow.records import FloatArray
from rocflow.stats.confusion import FN, FP, TP, Confusion, OutcomeCounts
from rocflow.stats.influence import compute_ratio
from rocflow.stats.metrics.definitions import CountMetric, Metric, RateMetric


def _compute_accuracy(counts: OutcomeCounts) -> FloatArray:
    return compute_ratio(counts.correct, counts.total)


def _compute_accuracy_influence(confusion: Confusion) -> FloatArray:
    return confusion.pattern_correctness / confusion.counts.total


def _compute_mcc_and_gradient(outcomes: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return Matthews' correlation coefficient, and its gradient with respect to `outcomes`.

    `outcomes` has shape (..., classes, 4), with each class's TN, FP, FN and TP. With more than two
    classes, this is Gorodkin's generalisation. The coefficient is NaN if the true or the predicted
    labels are all of one class.
    """

    def sum_over_classes(values: FloatArray) -> FloatArray:
        return np.asarray(values.sum(axis=-1, keepdims=True))

    actual = outcomes[..., FN] + outcomes[..., TP]
    predicted = outcomes[..., FP] + outcomes[..., TP]
    total = sum_over_classes(actual)
    correct = sum_over_classes(outcomes[..., TP])
    actual_variance = sum_over_classes(actual * (total - actual))
    predicted_variance = sum_over_classes(predicted * (sum_over_classes(predicted) - predicted))
    scale = np.sqrt(actual_variance * predicted_variance)
    mcc = compute_ratio(correct * total - sum_over_classes(actual * predicted), scale)

    gradient = np.zeros_like(outcomes)
    gradient[..., FN] = compute_ratio(-predicted, scale)
    gradient[..., FN] += compute_ratio(mcc * actual, actual_variance)
    gradient[..., FP] = compute_ratio(-actual, scale)
    gradient[..., FP] += compute_ratio(mcc * predicted, predicted_variance)
    gradient[..., TP] = gradient[..., FN] + gradient[..., FP] + compute_ratio(total, scale)
    return np.clip(mcc[..., 0], -1, 1), gradient


def _compute_mcc(counts: OutcomeCounts) -> FloatArray:
    """Return Matthews' correlation coefficient of `counts`.

    It is NaN for multi-label data, or if the true or the predicted labels are all of one class.
    """
    if counts.is_multilabel:
        return np.full_like(counts.total, np.nan)
    mcc, _ = _compute_mcc_and_gradient(counts.outcomes)
    return mcc


def _compute_mcc_influence(confusion: Confusion) -> FloatArray:
    _, gradient = _compute_mcc_and_gradient(confusion.counts.outcomes)
    return confusion.sum_by_pattern(gradient)


def _compute_f1_trials_per_row(f1: float) -> float:
    """Return the factor that converts TP + FP + FN to an effective number of trials for F1.

    A binomial proportion with that many trials has the same variance as an F1 score that equals
    `f1`. The factor follows from the delta method, because F1 is a function of the binomial
    proportion `TP / (TP + FP + FN)`.
    """
    return 2 / (2 - f1) ** 2


RECALL = RateMetric(
    name="recall",
    label="Recall",
    is_proportion=True,
    numerator=(0, 0, 0, 1),
    denominator=(0, 0, 1, 1),
)
BALANCED_ACCURACY = replace(
    RECALL,
    name="balanced_accuracy",
    label="Balanced accuracy",
    is_per_class=False,
    is_proportion=False,
)
METRICS: list[Metric] = [
    CountMetric(
        name="accuracy",
        label="Accuracy",
        is_proportion=True,
        compute=_compute_accuracy,
        compute_influence=_compute_accuracy_influence,
    ),
    BALANCED_ACCURACY,
    CountMetric(
        name="mcc",
        label="MCC",
        bounds=(-1.0, 1.0),
        chance=0.0,
        compute=_compute_mcc,
        compute_influence=_compute_mcc_influence,
        nominal_size_metric=BALANCED_ACCURACY,
    ),
    RateMetric(
        name="precision",
        label="Precision",
        is_proportion=True,
        numerator=(0, 0, 0, 1),
        denominator=(0, 1, 0, 1),
    ),
    RECALL,
    RateMetric(
        name="f1",
        label="F1",
        numerator=(0, 0, 0, 2),
        denominator=(0, 1, 1, 2),
        compute_trials_per_row=_compute_f1_trials_per_row,
    ),
    RateMetric(
        name="specificity",
        label="Specificity",
        is_proportion=True,
        numerator=(1, 0, 0, 0),
        denominator=(1, 1, 0, 0),
        is_zero_if_undefined=False,
    ),
    RateMetric(
        name="npv",
        label="NPV",
        is_proportion=True,
        numerator=(1, 0, 0, 0),
        denominator=(1, 0, 1, 0),
        is_zero_if_undefined=False,
    ),
]
