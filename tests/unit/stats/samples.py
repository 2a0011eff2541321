"""Seeded predictions for the tests, and slow reference implementations of the variance formulas."""

import numpy as np
from scipy.special import expit, softmax

from rocflow.records import Part, ScoreLayout
from rocflow.stats.evaluation import evaluate_parts
from rocflow.stats.settings import MetricId, Settings
from rocflow.stats.tables import ID_COLUMNS

TASK_TYPES = ("binary", "multiclass", "multilabel")


def make_part(labels, scores, output="probabilities", positive=1, thresholds="default", **fields):
    """Return a `Part` whose classes are named by their indices. A single column scores class 1."""
    labels = np.asarray(labels)
    scores = np.asarray(scores)
    if scores.ndim == 1:
        scores = scores[:, None]
    column_count = scores.shape[1]
    is_multilabel = labels.ndim == 2
    columns = (None, 0) if column_count == 1 and not is_multilabel else tuple(range(column_count))
    if thresholds == "default":
        needs_thresholds = (column_count == 1 or is_multilabel) and output != "scores"
        thresholds = (0.5,) * column_count if needs_thresholds else None
    if len(columns) != 2 or is_multilabel:
        positive = None
    classes = tuple(map(str, range(len(columns))))
    layout = ScoreLayout(classes, columns, positive, output, thresholds)
    return Part(labels, scores, layout, **fields)


def simulate_scores(task_type, row_count=300, seed=0, model_index=0, decimals=None, shift=1.2):
    """Return labels, which depend only on `seed`, and the probabilities of model `model_index`.

    `shift` separates the classes' logits, and `decimals` rounds the probabilities to create ties.
    """
    label_rng = np.random.default_rng(seed)
    noise_rng = np.random.default_rng([seed, model_index + 1])
    if task_type == "binary":
        labels = (label_rng.random(row_count) < 0.35).astype(int)
        scores = expit(noise_rng.normal(size=row_count) + shift * (labels - 0.5))
    elif task_type == "multilabel":
        labels = label_rng.random((row_count, 3)) < [0.2, 0.4, 0.6]
        scores = expit(noise_rng.normal(size=labels.shape) + shift * (labels - 0.5))
    else:
        labels = label_rng.choice(4, row_count, p=[0.15, 0.2, 0.25, 0.4])
        scores = softmax(noise_rng.normal(size=(row_count, 4)) + shift * np.eye(4)[labels], axis=1)
    return labels, scores if decimals is None else scores.round(decimals)


def list_rows(table):
    """Return the rows of the column-oriented `table`, each as a dict."""
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def run_evaluation(parts, **settings):
    """Return the evaluation of `parts`, a list or a single part, under `Settings(**settings)`."""
    return evaluate_parts(parts if isinstance(parts, list) else [parts], Settings(**settings))


def compute_metric_rows(parts, **settings):
    """Evaluate `parts`, and return the rows of the metrics table as dicts, by `MetricId`."""
    table = run_evaluation(parts, **settings).tables["metrics"]
    return {MetricId(*(row[name] for name in ID_COLUMNS)): row for row in list_rows(table)}


def filter_table(table, **values):
    """Return the rows of `table` whose columns equal `values`. `class_` is the column `class`."""
    column_masks = [table[name.rstrip("_")] == value for name, value in values.items()]
    row_mask = np.logical_and.reduce(column_masks)
    return {name: column[row_mask] for name, column in table.items()}


def compute_concordance(positive_mask, scores):
    """Return a (positives, negatives) matrix: 1 for a concordant pair, 0.5 for a tie, else 0."""
    positives = scores[positive_mask][:, None]
    negatives = scores[~positive_mask]
    return (positives > negatives) + (positives == negatives) / 2


def compute_delong_variance(concordance):
    """Return DeLong's variance of the AUC whose pair matrix is `concordance`."""
    return sum(concordance.mean(axis).var(ddof=1) / concordance.shape[1 - axis] for axis in (0, 1))


def compute_obuchowski_variance(concordance, positive_mask, groups):
    """Return Obuchowski's variance of the AUC of `concordance`, for rows clustered in `groups`."""
    m, n = concordance.shape
    auc = concordance.mean()
    group_ids = np.unique(groups)
    positive_groups = groups[positive_mask]
    negative_groups = groups[~positive_mask]
    v10 = np.array([(concordance.mean(1) - auc)[positive_groups == g].sum() for g in group_ids])
    v01 = np.array([(concordance.mean(0) - auc)[negative_groups == g].sum() for g in group_ids])
    i10 = len(set(positive_groups))
    i01 = len(set(negative_groups))
    i = len(group_ids)
    s10 = i10 / ((i10 - 1) * m) * v10 @ v10
    s01 = i01 / ((i01 - 1) * n) * v01 @ v01
    return s10 / m + s01 / n + 2 * i / (i - 1) * v10 @ v01 / (m * n)


def compute_weighted_auc_and_variance(positive_mask, scores, weights):
    """Return the weighted AUC of `scores`, and its variance.

    A row with the fraction u of its class's weight has the influence u (placement - AUC) / (1 - u).
    """
    concordance = compute_concordance(positive_mask, scores)
    u = weights[positive_mask] / weights[positive_mask].sum()
    v = weights[~positive_mask] / weights[~positive_mask].sum()
    auc = u @ concordance @ v
    positive_influence = u * (concordance @ v - auc) / (1 - u)
    negative_influence = v * (u @ concordance - auc) / (1 - v)
    influence = np.append(positive_influence, negative_influence)
    return auc, influence @ influence
