"""Computes the expected value of each row of the metrics table with scikit-learn."""

import itertools
import warnings

import numpy as np
from sklearn import metrics as sk

RATE_FUNCTIONS = {"precision": sk.precision_score, "recall": sk.recall_score, "f1": sk.f1_score}
MAX_FPR = 0.2


def compute_sklearn_value(metric_id, labels, scores, weights=None):
    """Return scikit-learn's value for the row `metric_id`, with the partial AUC up to `MAX_FPR`."""
    metric, average, class_name, _ = metric_id
    if average == "ovo":
        return _compute_one_vs_one_auc(labels, scores, weights)
    keywords = {"sample_weight": weights}
    is_binary = scores.ndim == 1
    is_multilabel = labels.ndim == 2
    if is_binary or is_multilabel:
        predicted = (scores >= 0.5).astype(int)
        indicators = labels
    else:
        predicted = scores.argmax(1)
        indicators = np.eye(scores.shape[1], dtype=int)[labels]

    if metric in ("roc_auc", "partial_auc", "average_precision"):
        function = sk.average_precision_score if metric == "average_precision" else sk.roc_auc_score
        if metric == "partial_auc":
            keywords["max_fpr"] = MAX_FPR
        if class_name and not is_binary:
            return function(indicators[:, int(class_name)], scores[:, int(class_name)], **keywords)
        return function(indicators, scores, average=average or "macro", **keywords)
    if metric in RATE_FUNCTIONS:
        function = RATE_FUNCTIONS[metric]
        values = function(labels, predicted, average=average or None, zero_division=0, **keywords)
        return values[int(class_name)] if class_name else values
    if metric in ("specificity", "npv"):
        matrices = sk.multilabel_confusion_matrix(labels, predicted, **keywords)
        tn, fp, fn, tp = matrices.reshape(-1, 4).T
        denominators = tn + (fn if metric == "npv" else fp)
        values = tn / denominators
        if class_name:
            return values[int(class_name)]
        class_weights = {"macro": None, "micro": denominators, "weighted": fn + tp}[average]
        return np.average(values, weights=class_weights)
    if metric in ("log_loss", "brier"):
        function = sk.log_loss if metric == "log_loss" else sk.brier_score_loss
        if is_multilabel:
            columns = zip(indicators.T, scores.T, strict=True)
            return np.mean([function(y, y_scores, **keywords) for y, y_scores in columns])
        with warnings.catch_warnings(action="ignore"):  # rounded probabilities do not sum to 1
            return function(labels, scores, **keywords)
    if is_multilabel and metric != "accuracy":
        return np.nan
    functions = {"accuracy": sk.accuracy_score, "mcc": sk.matthews_corrcoef}
    return functions.get(metric, sk.balanced_accuracy_score)(labels, predicted, **keywords)


def _compute_one_vs_one_auc(labels, scores, weights):
    """Return the mean AUC over all ordered pairs of classes, each on the rows of those two."""
    if weights is None:
        weights = np.ones(len(labels))
    aucs = []
    for positive, negative in itertools.permutations(range(scores.shape[1]), 2):
        mask = np.isin(labels, (positive, negative))
        y = labels[mask] == positive
        aucs.append(sk.roc_auc_score(y, scores[mask, positive], sample_weight=weights[mask]))
    return np.mean(aucs)
