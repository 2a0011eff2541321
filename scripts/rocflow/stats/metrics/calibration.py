"""Calibration metrics: log loss, Brier score, calibration error, intercept and slope."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from rocflow.records import FloatArray
from rocflow.stats.calibration_bins import compute_bin_totals
from rocflow.stats.influence import compute_dot, compute_ratio
from rocflow.stats.logits import compute_logit, compute_sigmoid
from rocflow.stats.metrics.definitions import Metric, MetricValue, RowMetric
from rocflow.stats.sample import Sample

_EPSILON = float(np.finfo(float).eps)  # probabilities are clipped as in scikit-learn
MAX_LOG_LOSS = -math.log(_EPSILON)
# The log loss of a confident misclassification. It sets the expected variance of the log loss
# until enough such rows are observed.
_TYPICAL_LOSS = 3
_MAX_NEWTON_STEP_COUNT = 200
_NEWTON_TOLERANCE = 1e-10


def compute_mean_loss(
    compute_losses: Callable[[Sample, slice], FloatArray], sample: Sample
) -> MetricValue:
    """Return the weighted mean of a loss over `sample`, and each row's influence on that mean.

    `compute_losses(sample, chunk)` returns the losses of a slice of rows: one column, or one column
    per label for multi-label data. Each label is averaged over the rows where it is known, and the
    labels' means then have equal weight.
    """
    if sample.known_mask is None:
        losses = np.concatenate(
            sample.map_row_chunks(lambda chunk: compute_losses(sample, chunk).mean(axis=1))
        )
        mean_loss = float(np.average(losses, weights=sample.weights))
        losses -= mean_loss
        losses /= sample.units.total_weight
        return MetricValue(mean_loss, influence=losses)
    losses = compute_losses(sample, slice(None))
    weights = sample.get_score_weights(slice(None))
    assert weights is not None
    label_weights = weights.sum(axis=0)
    label_means = compute_ratio((losses * weights).sum(axis=0), label_weights)
    deviations = (losses - label_means) * sample.known_mask
    derivatives = np.nansum(compute_ratio(deviations, label_weights), axis=1)
    influence = derivatives / np.count_nonzero(label_weights)
    return MetricValue(float(np.nanmean(label_means)), influence)


def _compute_log_losses(sample: Sample, chunk: slice) -> FloatArray:
    """Return the negative log-probability of the true label of each of the rows `chunk`.

    The result has one column, or one per label for multi-label data. Probabilities are clipped to
    [`_EPSILON`, 1 - `_EPSILON`], so each loss is finite.
    """
    scores = sample.ranking_scores[chunk]
    labels = sample.labels[chunk]
    if sample.is_multiclass:
        likelihoods = sample.to_probabilities(scores[np.arange(len(labels)), labels, None])
    elif sample.scale == "log-odds":
        likelihoods = compute_sigmoid(np.where(sample.get_true_class_mask(chunk), scores, -scores))
    elif sample.positive_index is not None and sample.raw_scores.shape[1] == 2:
        likelihoods = sample.raw_scores[chunk][np.arange(len(labels)), labels, None].astype(float)
    else:
        probabilities = sample.to_probabilities(scores)
        likelihoods = np.where(sample.get_true_class_mask(chunk), probabilities, 1 - probabilities)
    return np.asarray(-np.log(np.clip(likelihoods, _EPSILON, 1 - _EPSILON)))


def _compute_squared_errors(sample: Sample, chunk: slice) -> FloatArray:
    """Return the squared differences between probabilities and labels in the rows `chunk`.

    The result has one column for binary data, and one per label for multi-label data. For
    multiclass data, the errors are summed over the classes into one column.
    """
    probabilities = sample.to_probabilities(sample.ranking_scores[chunk])
    if not sample.is_multiclass:
        return np.asarray(np.square(probabilities - sample.get_true_class_mask(chunk)))
    errors = probabilities  # updated in place
    errors[np.arange(len(errors)), sample.labels[chunk]] -= 1
    return np.asarray(np.einsum("ij,ij->i", errors, errors)[:, None])


def _compute_calibration_error(sample: Sample) -> MetricValue:
    """Return the expected calibration error of `sample`, over ten bins of equal width."""
    bin_weights, probability_sums, event_weights = compute_bin_totals(sample)
    return MetricValue(float(abs(probability_sums - event_weights).sum() / bin_weights.sum()))


def _fit_calibration_line(
    coefficient: Literal["intercept", "slope"], sample: Sample
) -> MetricValue | None:
    """Return the calibration intercept or slope of a binary `sample`, with its influence values.

    Both coefficients come from a logistic regression of the labels on the predicted log-odds. If
    `coefficient` is "intercept", the slope is fixed at 1. If `coefficient` is "slope", the
    intercept is fitted too.

    Return None if either class has no row of nonzero weight, or if the fit does not converge. For
    the slope, also return None if the score ranges of the two classes do not overlap.
    """
    x = sample.ranking_scores[:, 0].astype(float)
    y = sample.get_true_class_mask(slice(None))[:, 0]
    if sample.scale != "log-odds":
        x = compute_logit(np.clip(sample.to_probabilities(x), _EPSILON, 1 - _EPSILON))
    x = np.clip(x, -MAX_LOG_LOSS, MAX_LOG_LOSS)
    included_mask = np.ones_like(y) if sample.weights is None else sample.weights > 0
    positives = x.compress(y & included_mask)
    negatives = x.compress(~y & included_mask)
    if not (len(positives) and len(negatives)):
        return None
    is_slope = coefficient == "slope"
    has_overlap = positives.min() < negatives.max() and negatives.min() < positives.max()
    if is_slope and not has_overlap:  # perfect separation: no finite slope is optimal
        return None
    free_count = 2 if is_slope else 1

    def sum_chunk_derivatives(coefficients: FloatArray, chunk: slice) -> list[float]:
        """Return the derivatives of the log-likelihood of the rows in `chunk`, as six numbers.

        The derivatives are evaluated at `coefficients`, an (intercept, slope) array. The first two
        numbers are the gradient, and the last four are the flattened 2 x 2 Fisher information
        matrix.
        """
        fitted = compute_sigmoid(coefficients[0] + coefficients[1] * x[chunk])
        residuals = y[chunk] - fitted
        curvature = fitted * (1 - fitted)
        if sample.weights is not None:
            residuals = residuals * sample.weights[chunk]
            curvature = curvature * sample.weights[chunk]
        moments = curvature * x[chunk]
        gradient = [float(residuals.sum()), compute_dot(residuals, x[chunk])]
        cross_term = moments.sum()
        return [*gradient, curvature.sum(), cross_term, cross_term, compute_dot(moments, x[chunk])]

    def compute_derivatives(coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
        sums = np.sum(sample.map_row_chunks(partial(sum_chunk_derivatives, coefficients)), axis=0)
        return sums[:free_count], sums[2:].reshape(2, 2)[:free_count, :free_count]

    solution = _solve_newton(compute_derivatives, np.array([0.0, 0.0 if is_slope else 1.0]))
    if solution is None:
        return None
    (intercept, slope), covariance = solution
    residuals = y - compute_sigmoid(intercept + slope * x)
    if is_slope:
        return MetricValue(float(slope), residuals * (covariance[1, 0] + covariance[1, 1] * x))
    return MetricValue(float(intercept), residuals * covariance[0, 0])


def _solve_newton(
    compute_derivatives: Callable[[FloatArray], tuple[FloatArray, FloatArray]],
    coefficients: FloatArray,
) -> tuple[FloatArray, FloatArray] | None:
    """Maximise a log-likelihood by damped Newton steps, starting from `coefficients`.

    `coefficients` is an (intercept, slope) array. `compute_derivatives(coefficients)` returns the
    gradient and the Fisher information matrix. If the gradient has one element, only the intercept
    is fitted. If the gradient has two elements, both coefficients are fitted.

    Return the optimal coefficients and the inverse of the information matrix. Return None if the
    fit has not converged after `_MAX_NEWTON_STEP_COUNT` steps.
    """
    gradient, information = compute_derivatives(coefficients)
    free_count = len(gradient)
    for _ in range(_MAX_NEWTON_STEP_COUNT):
        inverse_information = np.linalg.pinv(information)
        step = np.zeros(2)
        step[:free_count] = inverse_information @ gradient
        if abs(step).max() <= _NEWTON_TOLERANCE * (1 + abs(coefficients).max()):
            return coefficients + step, inverse_information
        step *= min(1, (4 + abs(coefficients).max()) / abs(step).max())
        initial_slope = step[:free_count] @ gradient
        gradient, information = compute_derivatives(coefficients + step)
        # Halve a step that goes far beyond the optimum in its direction.
        while step[:free_count] @ gradient < -initial_slope / 2:
            step = step / 2
            initial_slope = initial_slope / 2
            gradient, information = compute_derivatives(coefficients + step)
        coefficients = coefficients + step
    return None


METRICS: list[Metric] = [
    RowMetric(
        name="log_loss",
        label="Log loss",
        better="lower",
        bounds=(0.0, MAX_LOG_LOSS),
        compute=partial(compute_mean_loss, _compute_log_losses),
        trials_per_label=MAX_LOG_LOSS / _TYPICAL_LOSS,
    ),
    RowMetric(
        name="brier",
        label="Brier score",
        better="lower",
        multiclass_bounds=(0.0, 2.0),
        compute=partial(compute_mean_loss, _compute_squared_errors),
    ),
    RowMetric(
        name="calibration_error",
        label="Calibration error",
        better="lower",
        has_interval=False,  # the estimate is biased upwards
        compute=_compute_calibration_error,
    ),
    RowMetric(
        name="calibration_intercept",
        label="Calibration intercept",
        better=None,
        bounds=(-math.inf, math.inf),
        compute=partial(_fit_calibration_line, "intercept"),
        is_binary_only=True,
    ),
    RowMetric(
        name="calibration_slope",
        label="Calibration slope",
        better=None,
        bounds=(-math.inf, math.inf),
        compute=partial(_fit_calibration_line, "slope"),
        is_binary_only=True,
    ),
]
