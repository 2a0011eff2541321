"""Finds the misclassified rows on which a model was most confident."""

import numpy as np

from rocflow.records import BoolArray, FloatArray, IntArray, Part, Table
from rocflow.stats.sample import Sample
from rocflow.stats.tables import build_table


def find_confident_misclassifications(part: Part, max_row_count: int) -> Table:
    """Return a table of up to `max_row_count` misclassified rows of `part`, most confident first.

    The columns are `position` (the row's index in `part`), `actual`, `predicted` and `score`.
    `score` is the probability of the predicted class, or the model's own score for plain scores.
    For a multi-label row, the table describes only the most confident wrong label, and writes a
    label `cat` as "cat" if present and "not cat" if absent.

    The table is empty if `part` has no predicted labels, which is the case for multi-label data or
    a single score column without a threshold.
    """
    sample = Sample.from_part(part)
    predicted_labels = sample.predicted_labels
    if predicted_labels is None:  # without a decision rule, no row is misclassified
        predicted_labels = sample.labels
    error_mask = predicted_labels != sample.labels
    if sample.known_mask is not None:
        error_mask &= sample.known_mask
    row_indices = np.flatnonzero(error_mask.any(axis=1) if sample.is_multilabel else error_mask)
    if sample.is_multiclass:
        return _build_argmax_error_table(sample, predicted_labels, row_indices, max_row_count)
    return _build_threshold_error_table(
        sample, predicted_labels, row_indices, error_mask[row_indices], max_row_count
    )


def _build_argmax_error_table(
    sample: Sample,
    predicted_labels: IntArray | BoolArray,
    row_indices: IntArray,
    max_row_count: int,
) -> Table:
    """Return a table of the most confidently misclassified rows of a multiclass `sample`.

    `row_indices` lists all misclassified rows, and `predicted_labels` has the predicted class index
    of every row of `sample`. The table has up to `max_row_count` rows, in descending order of the
    score of the predicted class. The columns are `position` (the row's index), `actual`,
    `predicted` and `score`.
    """
    class_names = np.array(sample.classes, dtype=object)
    scores = sample.ranking_scores[row_indices, predicted_labels[row_indices]]
    order = np.argsort(-scores, kind="stable")[:max_row_count]
    top_rows = row_indices[order]
    return build_table(
        {
            "position": top_rows,
            "actual": class_names[sample.labels[top_rows]],
            "predicted": class_names[predicted_labels[top_rows]],
            "score": sample.to_user_scale(scores[order]).astype(float),
        }
    )


def _build_threshold_error_table(
    sample: Sample,
    predicted_labels: IntArray | BoolArray,
    row_indices: IntArray,
    error_mask: BoolArray,
    max_row_count: int,
) -> Table:
    """Return a table of the most confidently misclassified binary or multi-label rows.

    `row_indices` lists all misclassified rows of `sample`, and `error_mask` marks the wrong labels
    of those rows. `predicted_labels` covers every row of `sample`.

    The confidence of a prediction is the score minus `_get_midpoint(sample)`, negated for a
    negative prediction. A multi-label row is represented by its most confident wrong label. The
    table has up to `max_row_count` rows, in descending order of confidence. The columns are
    `position` (the row's index), `actual`, `predicted` and `score`.
    """
    if sample.is_multilabel:
        predicted_mask = predicted_labels[row_indices]
    else:
        predicted_mask = predicted_labels[row_indices, None] == sample.positive_index
    scores = sample.ranking_scores[row_indices].astype(float)
    midpoint = _get_midpoint(sample)
    margins = np.where(predicted_mask, scores - midpoint, midpoint - scores)
    margins[~error_mask.reshape(margins.shape)] = -np.inf
    order = np.argsort(-margins.max(axis=1), kind="stable")[:max_row_count]
    top_rows = row_indices[order]
    top_columns = margins[order].argmax(axis=1)
    top_predicted_mask = predicted_mask[order, top_columns]
    top_scores = sample.to_user_scale(scores[order, top_columns])
    if sample.has_probabilities:
        top_scores = np.where(top_predicted_mask, top_scores, 1 - top_scores)

    class_names = np.array(sample.classes, dtype=object)
    if sample.is_multilabel:
        label_names = class_names[top_columns]
        actual = np.where(top_predicted_mask, "not " + label_names, label_names)
        predicted = np.where(top_predicted_mask, label_names, "not " + label_names)
    else:
        actual = class_names[sample.labels[top_rows]]
        predicted = class_names[predicted_labels[top_rows]]
    return build_table(
        {
            "position": top_rows,
            "actual": actual,
            "predicted": predicted,
            "score": top_scores.astype(float),
        }
    )


def _get_midpoint(sample: Sample) -> float | FloatArray:
    """Return the score from which the confidence of a thresholded prediction is measured.

    The result is on the scale of `sample.ranking_scores`. If `sample` has probabilities or logits,
    the result corresponds to probability 0.5, whatever the decision threshold is. For plain scores,
    the result is an array of the decision thresholds, or 0 if `sample` has no thresholds.
    """
    if sample.thresholds and not sample.has_probabilities:
        return sample.to_ranking_scale(np.array(sample.thresholds))
    return {"probabilities": 0.5, "negated": -0.5}.get(sample.scale, 0.0)
