"""Implements `rocflow.roc_auc`, the AUC of one model with its confidence interval."""

from dataclasses import dataclass, field
from typing import Any, Self, Unpack, get_args

from rocflow.api.arguments import (
    EvaluationKeywords,
    build_argument_error,
    parse_model,
    validate_keywords,
)
from rocflow.errors import InputError
from rocflow.records import Estimate
from rocflow.stats import auc
from rocflow.stats.settings import Average


@dataclass(frozen=True)
class Auc(Estimate, float):
    """An AUC with its standard error and confidence interval. It is also a float, equal to `value`.

    Attributes
    ----------
    value : float
        The area under the ROC curve.
    se : float
        Its standard error.
    low, high : float
        The limits of its confidence interval.
    """

    # The value of `positive` if it is not the greatest label. A scikit-learn scorer passes the
    # scores of the greatest label unless it is given `pos_label`, so its result would be wrong.
    _smaller_positive: object = field(default=None, repr=False, compare=False)

    def __new__(cls, value: float, *_: Any, **__: Any) -> Self:
        return super().__new__(cls, value)

    def __rmul__(self, factor: float) -> float:
        """Return `factor * self.value` as a float, and detect a misconfigured scikit-learn scorer.

        A scorer from `make_scorer` multiplies the metric by 1 or -1. For those two factors,
        InputError is raised if `roc_auc` was called with `positive` set to the smaller of two
        labels. The scorer ignores `positive`, and so would have passed the scores of the other
        class.
        """
        if abs(factor) == 1 and self._smaller_positive is not None:
            raise InputError(
                f"roc_auc received `positive={self._smaller_positive!r}`, but a scikit-learn scorer"
                " ignores `positive` and passes the scores of the other class.\nIn make_scorer,"
                f" replace `positive` with `pos_label={self._smaller_positive!r}`."
            )
        return factor * self.value


def roc_auc(
    y: Any,
    scores: Any,
    average: Average = "macro",
    *,
    pos_label: Any = None,
    sample_weight: Any = None,
    **keywords: Unpack[EvaluationKeywords],
) -> Auc:
    """Compute the area under the ROC curve, with its standard error and confidence interval.

    Parameters
    ----------
    y : array-like of shape (rows,) or (rows, classes)
        The true labels, or a 0/1 indicator matrix. A list of batches is concatenated.
    scores : array-like of shape (rows,) or (rows, classes)
        The model's scores. A single column is the score of the positive class.
    average : {"macro", "micro", "weighted", "ovo"}, default "macro"
        How to combine the classes of multi-class or multi-label data. "macro" is the mean of the
        one-vs-rest AUCs, and "weighted" weights that mean by class size. "micro" pools all (row,
        class) pairs. "ovo" is Hand and Till's mean over pairs of classes, and does not apply to
        multi-label data. For binary data, the result is always the positive class's AUC.
    pos_label : label, optional
        The positive class of binary data. This is scikit-learn's name for the keyword `positive`,
        and is the name to use in `sklearn.metrics.make_scorer`.
    sample_weight : array-like of shape (rows,), optional
        The weight of each row. This is scikit-learn's name for the keyword `weights`.
    **keywords
        Options for the labels, rows, scores and statistics, as listed for `rocflow.evaluate`.

    Returns
    -------
    Auc
        A float with the attributes `value` (the AUC), `se` (its standard error), and `low` and
        `high` (the confidence limits). An attribute that is undefined for the data is NaN.

    Raises
    ------
    InputError
        If an array or a keyword is invalid.
    """
    arguments = validate_keywords(keywords, "average")
    sklearn_aliases = [
        ("pos_label", "positive", pos_label),
        ("sample_weight", "weights", sample_weight),
    ]
    for alias, name, value in sklearn_aliases:
        if value is None:
            continue
        if name in arguments:
            raise InputError(
                f"both `{name}` and its scikit-learn alias `{alias}` were passed.\nPass only one."
            )
        arguments[name] = value
    if not isinstance(average, str) or average not in get_args(Average):
        raise build_argument_error("average", average, f"one of {', '.join(get_args(Average))}")
    model = parse_model(y, scores, arguments)
    if average == "ovo" and model.options.multilabel:
        raise build_argument_error(
            "average", average, '"macro", "micro" or "weighted" for multi-label data'
        )
    labels = model.dataset.labels
    smaller_positive = None
    if keywords.get("positive") is not None and len(labels.classes) == 2:
        greatest_label = max(labels.typed_values, key=lambda label: (isinstance(label, str), label))
        if labels.get_positive_index() != labels.typed_values.index(greatest_label):
            smaller_positive = keywords["positive"]
    estimate = auc.estimate_roc_auc(model.parts, average, model.options)
    return Auc(**vars(estimate), _smaller_positive=smaller_positive)
