"""Fast path for the AUC of many independent, weighted rows of two classes: one sort, two passes.

It sorts integer keys that hold the row index in their low bits, which is several times faster than
an argsort. Arrays by class hold the negatives first, then the positives.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rocflow.parallel import map_parallel
from rocflow.records import BoolArray, FloatArray, IntArray
from rocflow.stats.kernels.jit import as_readonly, compile_lazily
from rocflow.stats.kernels.unweighted_auc import estimate_median

_FLOAT32_PADDING_BITS = 29  # trailing zero bits of a float32 that is converted to float64


class WeightedAuc(NamedTuple):
    """A weighted AUC, with its variance and the sizes of the negative and positive class."""

    value: float
    variance: float
    variance_sample_size: float
    effective_row_counts: FloatArray  # Kish's effective sample size of each class
    row_counts: FloatArray  # each class's rows of nonzero weight


class _SortedHalf(NamedTuple):
    """The rows whose scores are on one side of the median, in ascending order of score."""

    scores: NDArray[Any]  # or integers with the same order and ties
    signed_weights: FloatArray
    totals: FloatArray  # from `_sum_class_totals`


def compute_weighted_auc(
    scores: FloatArray, positive_mask: BoolArray, weights: FloatArray
) -> WeightedAuc | None:
    """Return the weighted AUC of `scores`, with its variance and the size of each class.

    `positive_mask` marks the rows of the positive class, and `weights` has the weight of each row.
    The variance includes a jackknife correction for rows that carry a large share of their class's
    weight. Return None if either class has fewer than two rows of nonzero weight.
    """
    scores = as_readonly(scores)
    weights = as_readonly(weights)
    pivot = estimate_median(scores)
    payload_bit_count = len(scores).bit_length() + 1

    def sort_half(is_upper_half: bool) -> _SortedHalf:
        keys = _build_sort_keys(scores, positive_mask, pivot, is_upper_half, payload_bit_count)
        keys.sort()
        signed_weights = _gather_signed_weights(keys, payload_bit_count, weights)
        if scores.dtype == np.float32 and payload_bit_count <= _FLOAT32_PADDING_BITS:
            sorted_scores = np.right_shift(keys, payload_bit_count, out=keys)
        else:
            payload_mask = (1 << payload_bit_count) - 1
            sorted_scores = scores[(keys.view(np.int64) & payload_mask) >> 1]
            # Scores that differ only in the bits that the payload replaced may be out of order.
            if (sorted_scores[:-1] > sorted_scores[1:]).any():
                order = sorted_scores.argsort(kind="stable")
                sorted_scores = sorted_scores[order]
                signed_weights = signed_weights[order]
        totals = _sum_class_totals(sorted_scores, signed_weights)
        return _SortedHalf(sorted_scores, signed_weights, totals)

    lower, upper = map_parallel(sort_half, (False, True))
    class_weights, squared_weights, row_counts, (discordant, _) = lower.totals + upper.totals
    if (class_weights**2 <= squared_weights * (1 + 1e-9)).any():
        return None
    # Each positive of the lower half is also discordant with each negative of the upper half.
    discordant += lower.totals[0, 1] * upper.totals[0, 0]
    auc = 1 - discordant / class_weights.prod()

    def sum_half_powers(is_upper_half: bool) -> tuple[float, float]:
        half = upper if is_upper_half else lower
        weights_below = lower.totals[0] * is_upper_half
        return _sum_influence_powers(
            half.scores, half.signed_weights, weights_below, class_weights, auc
        )

    power_sums = list(map_parallel(sum_half_powers, (False, True)))
    variance, fourth_power_sum = np.sum(power_sums, axis=0).tolist()
    return WeightedAuc(
        value=max(float(auc), 0.0),
        variance=variance,
        variance_sample_size=variance**2 / fourth_power_sum if fourth_power_sum > 0 else 0.0,
        effective_row_counts=class_weights**2 / squared_weights,
        row_counts=row_counts,
    )


@compile_lazily
def _build_sort_keys(
    scores: FloatArray,
    positive_mask: BoolArray,
    pivot: float,
    is_upper_half: bool,
    payload_bit_count: int,
) -> IntArray:
    """Return a uint64 sort key for each of the `scores` on one side of `pivot`.

    If `is_upper_half` is true, the scores above `pivot` get keys. Otherwise the scores at or below
    `pivot` get keys. The lowest `payload_bit_count` bits of a key hold twice the row index, plus 1
    if `positive_mask` is true for the row. The remaining bits encode the score. Sorting the keys
    therefore sorts the scores, except for scores that differ only in the replaced low bits.
    """
    u64 = np.uint64
    keys = np.empty(len(scores) + 1, u64)
    key_count = u64(0)
    for row in range(len(scores)):  # branch-free, because the branch would be unpredictable
        bits = np.float64(scores[row] + 0.0).view(np.int64)  # adding 0 turns -0 into 0
        key = u64(bits ^ ((bits >> 63) | (-1 << 63)))
        key = key >> u64(payload_bit_count) << u64(payload_bit_count)
        keys[key_count] = key | u64(2 * row) | u64(positive_mask[row])
        key_count += u64((scores[row] > pivot) == is_upper_half)
    return keys[:key_count]


@compile_lazily
def _gather_signed_weights(
    keys: IntArray, payload_bit_count: int, weights: FloatArray
) -> FloatArray:
    """Return the weight of the row in each of `keys`, negated for a row of the negative class.

    The lowest `payload_bit_count` bits of a key hold twice the row index, plus 1 for a positive.
    """
    u64 = np.uint64
    payload_mask = u64((1 << payload_bit_count) - 1)
    signed_weights = np.empty(len(keys))
    for i in range(len(keys)):  # a short loop lets the CPU overlap many cache misses
        signed_weights[i] = weights[(keys[i] & payload_mask) >> u64(1)]
    for i in range(len(keys)):
        signed_weights[i] = signed_weights[i] if keys[i] & u64(1) else -signed_weights[i]
    return signed_weights


@compile_lazily
def _sum_class_totals(sorted_scores: NDArray[Any], signed_weights: FloatArray) -> FloatArray:
    """Return a (4, 2) array of weight totals, with negatives in column 0 and positives in column 1.

    `sorted_scores` are in ascending order. `signed_weights` has the weight of each score, negated
    for a score of the negative class.

    Rows 0, 1 and 2 are the sum of the weights, the sum of the squared weights, and the number of
    nonzero weights. Element [3, 0] is the weight of the (positive, negative) pairs in which the
    negative has the higher score, plus half the weight of the tied pairs. Element [3, 1] is 0.
    """
    negative_sum = negative_square_sum = negative_count = previous_negative_sum = 0.0
    positive_sum = positive_square_sum = positive_count = previous_positive_sum = 0.0
    discordant = 0.0
    for i in range(len(sorted_scores)):
        positive_weight = max(signed_weights[i], 0.0)
        negative_weight = max(-signed_weights[i], 0.0)
        negative_sum += negative_weight
        negative_square_sum += negative_weight * negative_weight
        negative_count += negative_weight > 0
        positive_sum += positive_weight
        positive_square_sum += positive_weight * positive_weight
        positive_count += positive_weight > 0
        if i + 1 == len(sorted_scores) or sorted_scores[i + 1] != sorted_scores[i]:
            tied_negatives = negative_sum - previous_negative_sum
            discordant += tied_negatives * (positive_sum + previous_positive_sum) / 2
            previous_negative_sum = negative_sum
            previous_positive_sum = positive_sum
    return np.array(
        (
            (negative_sum, positive_sum),
            (negative_square_sum, positive_square_sum),
            (negative_count, positive_count),
            (discordant, 0.0),
        )
    )


@compile_lazily
def _sum_influence_powers(
    sorted_scores: NDArray[Any],
    signed_weights: FloatArray,
    weights_below: FloatArray,
    class_weights: FloatArray,
    auc: float,
) -> tuple[float, float]:
    """Return the sums of the squares and of the fourth powers of some rows' influence on `auc`.

    `sorted_scores` has the scores of those rows in ascending order. `signed_weights` has their
    weights, negated for the negative class. `class_weights` has the total weight of the negatives
    and of the positives in the whole sample. `weights_below` has the same two totals for the rows
    that score below all of `sorted_scores`.

    A row's influence is `u * (placement - auc) / (1 - u)`. Here `u` is the row's fraction of its
    class's weight. `placement` is the weighted fraction of the other class that is correctly
    ordered relative to the row, with ties counting half.
    """
    negative_sum = previous_negative_sum = weights_below[0]
    positive_sum = previous_positive_sum = weights_below[1]
    negative_scale = 1 / class_weights[0]
    positive_scale = 1 / class_weights[1]
    square_sum = fourth_power_sum = 0.0
    tie_start = 0
    for i in range(len(sorted_scores)):
        negative_sum += max(-signed_weights[i], 0.0)
        positive_sum += max(signed_weights[i], 0.0)
        if i + 1 < len(sorted_scores) and sorted_scores[i + 1] == sorted_scores[i]:
            continue
        positive_deviation = (negative_sum + previous_negative_sum) / 2 * negative_scale - auc
        negative_deviation = 1 - (positive_sum + previous_positive_sum) / 2 * positive_scale - auc
        for tied_row in range(tie_start, i + 1):
            # One of the two fractions is 0, which avoids a branch on the label.
            positive_u = max(signed_weights[tied_row], 0.0) * positive_scale
            negative_u = max(-signed_weights[tied_row], 0.0) * negative_scale
            influence = positive_u * positive_deviation + negative_u * negative_deviation
            square = (influence / (1 - positive_u - negative_u)) ** 2
            square_sum += square
            fourth_power_sum += square * square
        tie_start = i + 1
        previous_negative_sum = negative_sum
        previous_positive_sum = positive_sum
    return square_sum, fourth_power_sum
