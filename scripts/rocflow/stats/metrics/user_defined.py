"""Wraps a user's Python function as a metric definition."""

import inspect
import math
import numbers
import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np

from rocflow.errors import InputError
from rocflow.records import FloatArray
from rocflow.stats.logits import compute_sigmoid, compute_softmax_log_odds
from rocflow.stats.metrics.definitions import MetricValue, RowMetric
from rocflow.stats.sample import Sample


class MetricCallError(InputError):
    """A user's metric function raised an exception, or did not return a finite number.

    Callers tolerate it on a slice or a bootstrap resample, which may lack a class.
    """


def build_user_metric(
    name: str, function: Callable[..., Any] | str, better: Literal["higher", "lower"]
) -> RowMetric:
    """Return a `RowMetric` named `name` that calls the user's `function(y, scores)`.

    The metric has no lower or upper bound. `better` says whether "higher" or "lower" values are
    better. `function` may also be a `file.py:name` string that has not been imported. The result
    then describes the metric correctly, but its `compute` function raises an error.
    """
    return RowMetric(
        name=name,
        label=name,
        better=better,
        bounds=(-math.inf, math.inf),
        compute=partial(_call_user_function, name, function),
        needs_probabilities=False,
    )


def _call_user_function(name: str, function: Any, sample: Sample) -> MetricValue:
    """Call `function(y, scores)` on copies of the labels and scores of `sample`.

    Return the function's result as a `MetricValue`. An unknown label is NaN in `y`. `function` also
    receives the keyword `sample_weight` if `sample` has weights, and the keywords `positive` and
    `threshold` as `_build_keywords` determines.

    Raise `MetricCallError`, with the metric's `name` in the message, if `function` raises an
    exception or does not return a finite number. An `InputError` is re-raised unchanged.
    """
    # Pass copies, because the function may modify its arguments.
    y = sample.labels.astype(int)
    if sample.known_mask is not None:
        y = np.where(sample.known_mask, y, np.nan)
    weight_keywords = {}
    signature = "f(y, scores)"
    if sample.weights is not None:
        weight_keywords["sample_weight"] = sample.weights.copy()
        signature = "f(y, scores, sample_weight=...)"
    convention = (
        f"The function is called as {signature}. `y` has the true labels, and `scores` has a"
        " column for each class."
    )
    try:
        scores = _build_class_scores(sample)
        keywords = _build_keywords(name, function, sample, scores)
        result = function(y, scores, **weight_keywords, **keywords)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise MetricCallError(
            f'metric "{name}" raised {type(error).__name__}: {error}\n'
            f"Fix the metric's function. {convention}"
        ) from error
    # Accept a zero-dimensional array or tensor as a scalar.
    value = result.item() if getattr(result, "ndim", None) == 0 else result
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise MetricCallError(
            f'metric "{name}" returned {reprlib.repr(value)}; expected a finite number.\n'
            f"Make the metric's function return a single finite number. {convention}"
        )
    return MetricValue(float(value))


def _build_keywords(
    name: str, function: Callable[..., Any], sample: Sample, scores: FloatArray
) -> dict[str, Any]:
    """Return the optional keyword arguments for `function`, which computes the metric `name`.

    A keyword is included only if `function` has a parameter of that name. `positive` is the index
    of the positive class of `sample`, or None for non-binary data. `threshold` is the result of
    `_get_threshold`, on the scale of the class scores `scores`. `threshold` is omitted if
    `function` is a `functools.partial` that binds it, or if the threshold is None and the parameter
    has a default.

    Raise `InputError` if the positive class has index 0 and `function` has no parameter `positive`.
    """
    function = inspect.unwrap(function, stop=lambda wrapper: isinstance(wrapper, partial))
    parameters = _get_parameters(function)
    keywords: dict[str, Any] = {}
    if "positive" in parameters:
        keywords["positive"] = sample.positive_index
    elif sample.positive_index == 0:
        raise InputError(
            f'the function of metric "{name}" has no parameter `positive`, but the positive class'
            f' "{sample.classes[0]}" has index 0, not the usual 1.\nAdd the parameter, as in'
            " `f(y, scores, positive)`, to receive that index. Then select the positive class"
            " with `y == positive` and `scores[:, positive]`."
        )
    is_bound = isinstance(function, partial) and "threshold" in function.keywords
    if "threshold" in parameters and not is_bound:
        threshold = _get_threshold(sample, scores)
        if threshold is not None or parameters["threshold"].default is inspect.Parameter.empty:
            keywords["threshold"] = threshold
    return keywords


def _get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a compiled function may have no signature
        return {}


def _get_threshold(sample: Sample, scores: FloatArray) -> float | FloatArray | None:
    """Return the decision threshold of `sample` to pass to a user-defined metric's function.

    For multi-label data, return an array with one threshold per label, in the dtype of `scores`.
    For binary data, return one number. That number is negated if lower scores indicate the positive
    class, because the function then receives negated scores.

    If `sample` has no threshold, return 0.5 for binary data with probabilities or logits, and None
    for any other data.
    """
    if sample.thresholds is None:
        # Of two probabilities, the larger is the one above 0.5.
        return 0.5 if sample.positive_index is not None and sample.has_probabilities else None
    if sample.is_multilabel:
        return np.array(sample.thresholds, scores.dtype)
    return -sample.thresholds[0] if sample.scale == "reversed" else sample.thresholds[0]


def _build_class_scores(sample: Sample) -> FloatArray:
    """Return a new array with a column of scores for each class of `sample`, in class order.

    Logits are converted to probabilities. If a binary model has only one score column, two columns
    are derived. The positive class gets a score `s` that is higher for more likely positives. The
    negative class gets `1 - s` if `s` is a probability, and `-s` if `s` is a plain score.
    """
    if sample.positive_index is None:
        return sample.to_user_scale(sample.ranking_scores).copy()
    if sample.raw_scores.shape[1] > 1:
        if sample.scale == "log-odds":
            return compute_sigmoid(compute_softmax_log_odds(sample.raw_scores))
        return sample.raw_scores.copy()
    if sample.has_probabilities:
        positive_scores = sample.to_user_scale(sample.ranking_scores)
        negative_scores = 1 - positive_scores
    else:
        positive_scores = sample.ranking_scores
        negative_scores = -positive_scores
    if sample.positive_index == 0:
        return np.hstack([positive_scores, negative_scores])
    return np.hstack([negative_scores, positive_scores])
