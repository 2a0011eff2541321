"""Implements `rocflow.evaluate`, which computes all metrics and curves of one model."""

from dataclasses import replace
from typing import Any, Unpack

from rocflow.api.arguments import EvaluationKeywords, ParsedModel, parse_model, validate_keywords
from rocflow.api.result import Result
from rocflow.records import build_findings_table
from rocflow.stats import evaluation as statistics


def evaluate(y: Any, scores: Any, **keywords: Unpack[EvaluationKeywords]) -> Result:
    """Compute the metrics and curves of one model's scores, and check the scores for problems.

    Arrays may be lists, NumPy arrays, pandas objects, tensors, or lists of batches of these. Rows
    are matched by position. For every keyword, None selects the default.

    Parameters
    ----------
    y : array-like of shape (rows,) or (rows, classes)
        The true labels, or a 0/1 indicator matrix.
    scores : array-like of shape (rows,) or (rows, classes)
        The model's scores. A single column is the score of the positive class. If the column
        names of a DataFrame are the class names, the columns are matched to the classes by name.
    **keywords
        Any of the other parameters below. They mean the same as the keys of config.yaml.

    Returns
    -------
    Result
        The metrics, curves and findings as DataFrames, with methods to plot them.

    Other Parameters
    ----------------
    classes : sequence, optional
        The classes, in the order of the score columns. The items are the label values, or are names
        for one-hot columns or for the integer labels 0, 1, .... By default, the sorted labels.
    positive : label, optional
        The positive class of binary data. It is required for string labels. For other labels, the
        default is the larger label.
    multilabel : bool, default False
        Whether `y` is a 0/1 matrix in which a row may have any number of labels.
    unknown : label or list of labels, optional
        Values of `y` that mean "not known", such as -1 or NaN. Rows with such a value are
        excluded. In multi-label data, a row is excluded only for the label that is unknown.
    groups : array-like of shape (rows,), optional
        The group id of each row, such as a patient id. Intervals and tests treat each group as one
        independent sampling unit.
    weights : array-like of shape (rows,), optional
        Non-negative sampling weights, which apply to every metric and curve.
    slices : mapping or DataFrame, optional
        Variables by name, each with one value for each row. Every metric is also computed for the
        rows that have each value of each variable.
    aggregate : {"mean", "max"}, optional
        The function that reduces the scores of each group to one row. It requires `groups`.
    folds : array-like of shape (rows,), or a list of such arrays, optional
        Each row's fold, if `scores` are out-of-fold scores. For repeated cross-validation, pass a
        list with an array for each repeat, and a list of the same length as `scores`.
    seeds : bool, default False
        Whether `scores` is a list or dictionary with the scores of each training seed.
    output : {"probabilities", "logits", "scores"}, optional
        The type of the scores. The type "scores" is only ranked, and gets no log loss, Brier score
        or calibration. The default is "probabilities" if all scores are from 0 to 1.
    threshold : float or mapping from class to float, optional
        For binary or multi-label data, the score at or above which a row is predicted positive
        (at or below, with `direction="lower"`). For logits, give the threshold as a probability.
    direction : {"higher", "lower"}, default "higher"
        Whether high or low values of a single score column indicate the positive class.
    missing : {"drop"}, optional
        "drop" excludes the rows with a missing score, and reports their count. By default, a
        missing score raises InputError.
    confidence : float, default 0.95
        The confidence level of every interval and test: at least 0.5 and below 1.
    intervals : {"auto", "delong", "bootstrap"}, default "auto"
        The interval method. "auto" lets rocflow choose a method for each metric. "delong" gives
        the AUC the same DeLong interval as the R package pROC. "bootstrap" resamples every metric.
    resamples : int, default 1000
        The number of bootstrap resamples, from 100 to 100,000.
    max_fpr : float, optional
        Adds the metric `partial_auc`, the area under the ROC curve up to this false positive rate.
    operating_points : list of dict, optional
        Rules that each select a threshold by a minimum "sensitivity" or "specificity", such as
        `{"specificity": 0.9}`. By default, the threshold that maximises Youden's index is used.
    metrics : mapping, optional
        Custom metrics by name. Each value is a function of `(y, scores)` that returns a number,
        or a dictionary such as `{"function": cost, "better": "lower"}`. "better" says whether
        "higher" (the default) or "lower" values of the metric are better.

    Raises
    ------
    InputError
        If an array or a keyword is invalid.
    """
    model = parse_model(y, scores, validate_keywords(keywords))
    return build_result(model, evaluate_model(model))


def evaluate_model(model: ParsedModel) -> statistics.Evaluation:
    """Compute the metrics and curves of `model`, and return them as an `Evaluation`.

    The `findings` of the result start with `model.findings`, the problems that were detected while
    the arrays were parsed.
    """
    evaluation = statistics.evaluate_parts(model.parts, model.options)
    return replace(evaluation, findings=(*model.findings, *evaluation.findings))


def build_result(
    model: ParsedModel, evaluation: statistics.Evaluation, name: str | None = None
) -> Result:
    """Return a `Result` with the tables and findings of `evaluation`, computed for `model`.

    `name` is the stored version's name in the form DATASET/MODEL@VERSION, or None if the result is
    not stored.
    """
    tables = evaluation.tables | {"findings": build_findings_table(evaluation.findings)}
    return Result(tables, model.parts[0].layout, model.options.confidence, name)
