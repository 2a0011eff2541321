"""Checks one model's labels and scores for signs that a result is invalid or misleading."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from rocflow.formatting import join_list
from rocflow.records import Finding, FloatArray, IntArray, Part, Table
from rocflow.stats.confusion import TP, Confusion
from rocflow.stats.kernels.threshold_bins import POSITIVE, TIED
from rocflow.stats.ranking import OneVsRestRanking
from rocflow.stats.sample import Sample
from rocflow.stats.settings import get_headline_id
from rocflow.stats.tables import find_estimate

MIN_CLASS_ROW_COUNT = 10
MIN_GROUP_COUNT = 10
MAX_SATURATED_PAIR_FRACTION = 0.01  # of a class's positive-negative pairs
SUM_TOLERANCE = 0.02  # covers bfloat16, and rounding to two decimals
MIN_REORDERING_GAIN = 0.25  # in accuracy, among the classes whose columns would move
_MAX_LISTED_NAME_COUNT = 5
_PRECISION_SAMPLE_SIZE = 100_000  # scores that are inspected for limited precision


def run_checks(
    parts: Sequence[Part],
    samples: Sequence[Sample],
    pooled_sample: Sample,
    metrics_table: Table,
    saturated_fractions: Sequence[float],
) -> tuple[Finding, ...]:
    """Check one model's labels and scores for signs of a misleading result, and return findings.

    The checks cover coarse scores, absent classes, small samples, concentrated weights, scores that
    are worse than chance, and invalid probabilities.

    `samples` has a `Sample` for each of `parts`, and `pooled_sample` is the concatenation of
    `samples`. The model's AUC is read from `metrics_table`. `saturated_fractions` has the result of
    `compute_saturated_fraction` for each ranked class that has both positive and negative rows.
    """
    return (
        *_check_score_resolution(pooled_sample, saturated_fractions),
        *_check_absent_classes(pooled_sample),
        *_check_fold_classes(parts, samples, pooled_sample),
        *_check_sample_size(pooled_sample),
        *_check_weight_concentration(pooled_sample),
        *_check_below_chance(pooled_sample, metrics_table),
        *_check_probabilities(pooled_sample),
    )


def _format_classes(class_names: Sequence[str]) -> str:
    """Format `class_names` for a message, as `class "a"` or `classes "a", "b"`.

    At most `_MAX_LISTED_NAME_COUNT` names are listed.
    """
    noun = "class" if len(class_names) == 1 else "classes"
    quoted_names = [f'"{name}"' for name in class_names]
    return f"{noun} {join_list(quoted_names, _MAX_LISTED_NAME_COUNT)}"


def compute_saturated_fraction(sample: Sample, ranking: OneVsRestRanking) -> float:
    """Return the fraction of (positive row, negative row) pairs that are tied at 0 or at 1.

    A pair in `ranking` counts if both rows have probability 0, or both rows have probability 1. The
    weight of a pair is the product of its two row weights. Return 0 if the scores of `sample` are
    logits or plain scores.
    """
    if sample.scale not in ("probabilities", "negated"):
        return 0.0
    low, high = sample.to_ranking_scale(np.array([0.0, 1.0]))
    saturated_indices = np.flatnonzero((ranking.thresholds <= low) | (ranking.thresholds >= high))
    grid = ranking.counts.grid[:, saturated_indices]
    tied_weight = float((grid[POSITIVE] * grid[TIED]).sum())
    return tied_weight / (ranking.positive_weight * ranking.negative_weight)


def _check_score_resolution(
    sample: Sample, saturated_fractions: Sequence[float]
) -> Iterator[Finding]:
    """Yield a finding if the scores of `sample` are too coarse to rank the rows.

    Yield `hard-labels` if every score is 0 or 1. Otherwise yield `saturated` if the mean of
    `saturated_fractions` exceeds `MAX_SATURATED_PAIR_FRACTION` and `_is_precision_limited`
    attributes the ties to rounding. `saturated_fractions` has each class's fraction of (positive
    row, negative row) pairs that are tied at probability 0 or 1.
    """
    chunks = (sample.raw_scores[chunk] for chunk in sample.make_row_chunks())
    if all(((scores == 0) | (scores == 1)).all() for scores in chunks):
        yield Finding(
            "hard-labels",
            "Every score is 0 or 1, so the ROC curve has a single corner and the AUC understates"
            " the model. Provide probabilities or logits, not predicted classes.",
        )
        return
    saturated_fraction = np.mean(saturated_fractions) if saturated_fractions else 0.0
    if saturated_fraction > MAX_SATURATED_PAIR_FRACTION and _is_precision_limited(sample):
        yield Finding(
            "saturated",
            f"{saturated_fraction:.1%} of positive-negative pairs are tied at a probability of"
            " exactly 0 or 1, so their order is lost. Provide the scores from before the softmax or"
            " sigmoid, with `output: logits`, or save them with higher precision.",
        )


def _is_precision_limited(sample: Sample) -> bool:
    """Return whether rounding is the likely cause of scores of exactly 0 or 1 in `sample`.

    This heuristic is true if some other score is about as close to 0 or 1 as float16, or four or
    more decimal places, can represent. Trees and nearest neighbours also output exactly 0 and 1,
    but their other scores stay far from 0 and 1. At most about `_PRECISION_SAMPLE_SIZE` scores,
    from evenly spaced rows, are inspected.
    """
    scores = sample.raw_scores[:: sample.raw_scores.size // _PRECISION_SAMPLE_SIZE + 1]
    interior_scores = np.unique(scores[(scores > 0) & (scores < 1)]).astype(float)
    if not len(interior_scores):
        return False
    min_distance = min(interior_scores[0], 1 - interior_scores[-1])
    if min_distance < 1.5e-6:  # six decimals or more
        return True
    if min_distance < 1.5e-4 and _are_multiples(interior_scores, 1e-5):  # four or five decimals
        return True
    # Half precision, unless the scores are vote fractions of 256 or 1,024 trees.
    normal_scores = interior_scores[interior_scores > 1e-4]
    fits_float16 = (normal_scores.astype(np.float16) == normal_scores).all()
    is_float16 = fits_float16 and not _are_multiples(interior_scores, 2**-11)
    return bool(is_float16 and min_distance <= 2**-8)


def _are_multiples(values: FloatArray, step: float) -> bool:
    """Return whether all `values` are integer multiples of `step`, to within 1% of a step."""
    return bool((abs(values / step - np.rint(values / step)) < 0.01).all())


def _find_constant_classes(sample: Sample) -> tuple[list[str], list[str]]:
    """Return two lists of class names: the classes of no row, and the classes of every row.

    The second list is empty unless `sample` is multi-label. Rows of weight 0 and unknown labels are
    ignored.
    """
    absent_classes = []
    universal_classes = []
    for class_index, row_count in enumerate(sample.support):
        if row_count == 0:
            absent_classes.append(sample.classes[class_index])
        elif sample.is_multilabel and row_count == sample.count_rows(class_index):
            universal_classes.append(sample.classes[class_index])
    return absent_classes, universal_classes


def _check_absent_classes(sample: Sample) -> Iterator[Finding]:
    """Yield an `absent-class` finding if any class has no row in `sample`.

    For multi-label data, also yield a separate `absent-class` finding if every row has some label.
    Each finding names the affected classes. Rows of weight 0 and unknown labels are ignored.
    """
    absent_classes, universal_classes = _find_constant_classes(sample)
    if absent_classes:
        if sample.positive_index is None:
            consequence = "AUC averages exclude classes without rows"
        else:
            consequence = "The AUC is undefined"
        yield Finding(
            "absent-class",
            f"No validation row belongs to {_format_classes(absent_classes)}. {consequence}. Check"
            " `classes`, or use a larger or stratified split.",
        )
    if universal_classes:
        yield Finding(
            "absent-class",
            f"Every validation row belongs to {_format_classes(universal_classes)}. AUC averages"
            " exclude labels that have no negative row. Add validation rows without those labels.",
        )


def _check_fold_classes(
    parts: Sequence[Part], samples: Sequence[Sample], pooled_sample: Sample
) -> Iterator[Finding]:
    """Yield an `absent-class` finding if a class has no row in some cross-validation fold.

    `samples` has a `Sample` for each of `parts`. For multi-label data, the finding also covers a
    label that every row of a fold has. A class that no row or every row of `pooled_sample` has is
    skipped, because `_check_absent_classes` reports that class.
    """
    if len(parts) == 1:
        return
    reported_classes = set(chain(*_find_constant_classes(pooled_sample)))
    classes_by_fold = {}
    for part, sample in zip(parts, samples, strict=True):
        constant_classes = [
            name for name in chain(*_find_constant_classes(sample)) if name not in reported_classes
        ]
        if constant_classes:
            classes_by_fold[part.id.slice_names[0]] = constant_classes
    if not classes_by_fold:
        return
    fold_list = join_list(list(classes_by_fold), _MAX_LISTED_NAME_COUNT)
    class_list = _format_classes(list(dict.fromkeys(chain(*classes_by_fold.values()))))
    averages_note = ""
    if pooled_sample.positive_index is None:
        averages_note = " The averages in those folds cover only the other classes."
    yield Finding(
        "absent-class",
        f"In {fold_list}, no row or every row belongs to {class_list}, so the per-class AUC is"
        f" undefined there and has no mean over the folds.{averages_note} Use fewer folds, or set"
        " `stratify: true` under `split`.",
    )


def _check_sample_size(sample: Sample) -> Iterator[Finding]:
    """Yield one `few-rows` finding if `sample` has a small class or too few groups.

    A class is small if it has at least one row, but fewer than `MIN_CLASS_ROW_COUNT` rows. If no
    class is small, the finding is yielded only if `sample` has groups and their number is below
    `MIN_GROUP_COUNT`.
    """
    row_counts = sample.support / sample.copy_count
    small_class_indices = np.flatnonzero((row_counts > 0) & (row_counts < MIN_CLASS_ROW_COUNT))
    if len(small_class_indices):
        class_list = _format_classes([sample.classes[index] for index in small_class_indices])
        yield Finding(
            "few-rows",
            f"Fewer than {MIN_CLASS_ROW_COUNT} validation rows belong to {class_list}. Rely on the"
            " intervals, not the point estimates, or validate on more rows.",
        )
    elif sample.groups is not None and sample.units.total_size.unit_count < MIN_GROUP_COUNT:
        yield Finding(
            "few-rows",
            f"The number of groups in the validation rows is {sample.units.total_size.unit_count},"
            f" fewer than {MIN_GROUP_COUNT}, so the confidence intervals are wide and approximate."
            " Validate on more groups.",
        )


def _check_weight_concentration(sample: Sample) -> Iterator[Finding]:
    """Yield a `heavy-rows` finding if a class's heaviest rows have over half of its weight.

    The heaviest rows are the top tenth of the class by weight, capped at `MIN_CLASS_ROW_COUNT`
    rows. Classes of under 10 rows, and samples without unequal weights, are not checked.
    """
    if sample.weights is None or not sample.has_unequal_weights:
        return
    concentrations = {}  # by class: the fraction of its weight, and the rows that carry it
    for class_index, class_name in enumerate(sample.classes):
        class_row_count = sample.support[class_index] // sample.copy_count
        top_row_count = min(class_row_count // 10, MIN_CLASS_ROW_COUNT)
        top_count = int(top_row_count * sample.copy_count)  # including the copies of those rows
        if not top_count:
            continue
        weights = sample.weights.compress(sample.get_class_mask(class_index))
        weight_fraction = np.partition(weights, -top_count)[-top_count:].sum() / weights.sum()
        if weight_fraction > 0.5:
            concentrations[class_name] = weight_fraction, top_row_count
    if not concentrations:
        return
    weight_fraction, top_row_count = max(concentrations.values())
    subject = "1 row has" if top_row_count == 1 else f"{top_row_count} rows have"
    yield Finding(
        "heavy-rows",
        f"A few rows carry most of the weight of {_format_classes(list(concentrations))}: {subject}"
        f" {weight_fraction:.0%} of it. The results depend on which such rows were sampled, so the"
        " intervals may be too narrow. Sample more rows from the heavily weighted strata, or cap"
        " the weights.",
    )


def _check_below_chance(sample: Sample, metrics_table: Table) -> Iterator[Finding]:
    """Yield a `below-chance` finding if the scores appear to belong to the wrong classes.

    The finding is yielded if `_describe_column_mismatch` detects that the score columns of `sample`
    are in the wrong order. Otherwise the finding is yielded if the upper confidence limit of the
    headline AUC in `metrics_table` is below 0.5.
    """
    mismatch = _describe_column_mismatch(sample)
    if mismatch:
        yield Finding(
            "below-chance",
            f"The score columns appear to be in the wrong order: {mismatch}. List the classes in"
            " the order of the model's columns under `classes`.",
        )
        return
    positive_class = (
        None if sample.positive_index is None else sample.classes[sample.positive_index]
    )
    auc = find_estimate(metrics_table, get_headline_id("roc_auc", positive_class))
    if auc is not None and auc.high < 0.5:
        yield Finding(
            "below-chance",
            f"The AUC is {auc.value:.3f}, and its entire confidence interval is below 0.5, so the"
            " scores may be reversed. Check `positive`, the order of `classes`, and the scores'"
            " `direction`.",
        )


def _describe_column_mismatch(sample: Sample) -> str | None:
    """Return a phrase that names up to three score columns that seem to be in the wrong order.

    The column of class A is mismatched with another class B if A is the most frequent prediction
    for the rows of B, and no other class has a larger fraction of its rows predicted as A. The
    match must cover at least three rows, and class A must itself be matched with the column of
    another class.

    Return None if `sample` is not multiclass, or if reassigning the mismatched columns would gain
    too little. On the rows of the affected classes, the number of correct predictions must more
    than triple, and the accuracy must rise by more than both `MIN_REORDERING_GAIN` and four
    standard errors.
    """
    if not sample.is_multiclass:
        return None
    # A wrong column order is visible in the row counts, so weights only exclude rows.
    indicator_weights = None if sample.weights is None else np.sign(sample.weights)
    unweighted_sample = replace(sample, weights=indicator_weights)
    confusion = Confusion.from_sample(unweighted_sample, sample.argmax_classes)
    assert confusion.label_pairs is not None
    classes, columns = confusion.label_pairs
    counts = confusion.pattern_weights / sample.copy_count
    support = np.maximum(sample.support, 1) / sample.copy_count
    order = np.argsort(-counts / support[classes], kind="stable")

    def find_best_patterns(keys: IntArray) -> IntArray:
        """Return one index into `confusion.label_pairs` for each distinct class index in `keys`.

        `keys` has either the true class or the predicted class of every (true, predicted) pair.
        Among the pairs with the same key, the pair that covers the largest fraction of the rows of
        its true class is selected.
        """
        return order[np.unique(keys[order], return_index=True)[1]]

    matches = np.intersect1d(find_best_patterns(classes), find_best_patterns(columns))
    mismatches = matches[(classes[matches] != columns[matches]) & (counts[matches] >= 3)]
    mismatches = mismatches[np.isin(columns[mismatches], classes[mismatches])]
    affected_classes = classes[mismatches]
    reordered_correct = counts[mismatches].sum()
    current_correct = confusion.counts.outcomes[affected_classes, TP].sum() / sample.copy_count
    # The best of many permutations gains a little by chance, so the gain must exceed the noise.
    min_gain = max(
        MIN_REORDERING_GAIN * support[affected_classes].sum(),
        2 * current_correct,
        4 * np.sqrt(reordered_correct + current_correct),
    )
    if reordered_correct - current_correct <= min_gain:
        return None
    names = sample.classes
    return ", ".join(
        f'the column of "{names[columns[pattern]]}" fits "{names[classes[pattern]]}"'
        for pattern in mismatches[:3]
    )


def _check_probabilities(sample: Sample) -> Iterator[Finding]:
    """Yield a `not-probabilities` finding if scores that should be probabilities are invalid.

    The scores of `sample` are invalid if any score is outside [0, 1] by more than `SUM_TOLERANCE`.
    They are also invalid if, in more than 1% of the rows, the scores of the row do not sum to about
    1. Row sums are not checked for multi-label data or for a single score column. Logits and plain
    scores are not checked at all.
    """
    if sample.scale not in ("probabilities", "negated"):
        return
    min_score = float(sample.raw_scores.min())
    max_score = float(sample.raw_scores.max())
    if min_score < -SUM_TOLERANCE or max_score > 1 + SUM_TOLERANCE:
        observation = f"The scores range from {min_score:.3g} to {max_score:.3g}, outside 0 to 1"
        hint = "Set the model's `output` to `logits` or `scores`."
    elif sample.is_multilabel or sample.raw_scores.shape[1] == 1:
        return
    else:
        row_sums = np.einsum("ij->i", sample.raw_scores)
        tolerance = SUM_TOLERANCE * max(1, np.sqrt(len(sample.classes) / 4))
        if np.mean(abs(row_sums - 1) > tolerance) <= 0.01:
            return
        observation = (
            f"Each row's scores sum to between {row_sums.min():.3g} and {row_sums.max():.3g},"
            " not to 1"
        )
        hint = (
            "Check that no score column is missing, or set the model's `output` to `logits` or"
            " `scores`."
        )
    yield Finding(
        "not-probabilities",
        f"{observation}. They are read as probabilities, so log loss, Brier score and calibration"
        f" are not meaningful. {hint}",
    )
