"""Fast path for the AUC of many independent, unweighted rows of two classes.

The scores of each class are sorted, then merged. DeLong's variance needs every placement value but
not the row that it belongs to, and sorting values is faster than an argsort. The general case uses
`threshold_bins`. As in DeLong et al., `m` counts the positives and `n` the negatives.
"""

import numpy as np

from rocflow.parallel import map_parallel
from rocflow.records import BoolArray, FloatArray, IntArray
from rocflow.stats.kernels.jit import as_readonly, compile_lazily

_STRIDE = 4  # negatives that the merge compares per step
_PIVOT_SAMPLE_SIZE = 1000
_PowerSums = tuple[float, float, float]  # of the second, third and fourth powers


def estimate_median(scores: FloatArray) -> float:
    """Return the median of up to `_PIVOT_SAMPLE_SIZE` evenly spaced elements of `scores`.

    The result is an element of `scores`, with the same dtype. Callers split the rows at this value,
    to give two threads about equal work.
    """
    subsample = np.sort(scores[:: len(scores) // _PIVOT_SAMPLE_SIZE + 1])
    median: float = subsample[len(subsample) // 2]
    return median


def compute_unweighted_auc(
    scores: FloatArray, positive_mask: BoolArray
) -> tuple[float, float, float] | None:
    """Return (AUC, DeLong's variance of the AUC, effective sample size of the variance).

    `scores` has one score per row, and `positive_mask` marks the rows of the positive class. The
    effective sample size estimates how many rows contribute to the variance, as in
    `compute_influence_variance`. Return None if either class has fewer than two rows.
    """
    scores = as_readonly(scores)
    pivot = estimate_median(scores)

    def compute_half_moments(is_upper_half: bool) -> FloatArray:
        buffer = np.empty(len(scores) + 2 + _STRIDE, scores.dtype)
        m, n = _partition_by_class(scores, positive_mask, pivot, is_upper_half, buffer[:-_STRIDE])
        positives = buffer[:m]
        negatives = buffer[-n - _STRIDE :]
        _sort_scores(positives)
        _sort_scores(negatives[:n])
        negatives[n:] = np.nan
        return _compute_placement_moments(positives, negatives, np.empty((m, 2), np.uint32))

    # Each of these five has shape (half, class). The means are placements within one half.
    moments = np.array(list(map_parallel(compute_half_moments, (False, True))))
    row_counts, means, square_sums, cube_sums, fourth_power_sums = np.moveaxis(moments, -1, 0)
    class_sizes = row_counts.sum(axis=0)
    m, n = class_sizes
    if min(m, n) < 2:
        return None
    means[1] += row_counts[0, ::-1]  # the upper half outranks all of the lower half
    class_means = (row_counts * means).sum(axis=0) / class_sizes
    # Re-centre each half's power sums on the mean of its class.
    shift = means - class_means
    fourth_power_sums += 4 * shift * cube_sums + 6 * shift**2 * square_sums + row_counts * shift**4
    square_sums += row_counts * shift**2
    scale = class_sizes / (class_sizes - 1) / (m * n) ** 2
    variance = float((square_sums * scale).sum())
    fourth_power_sum = float((fourth_power_sums * scale**2).sum())
    auc = min(float(class_means[0] / n), 1.0)
    variance_sample_size = variance**2 / fourth_power_sum if fourth_power_sum > 0 else 0.0
    return auc, variance, variance_sample_size


def _sort_scores(scores: FloatArray) -> None:
    """Sort `scores` in place in ascending order, in linear time if they are already monotonic.

    Scores are often saved in sorted order, and NumPy's sort is no faster for sorted input.
    """
    if (scores[:-1] >= scores[1:]).all():
        scores[:] = scores[::-1]
    elif (scores[:-1] > scores[1:]).any():
        scores.sort()


@compile_lazily
def _partition_by_class(
    scores: FloatArray,
    positive_mask: BoolArray,
    pivot: float,
    is_upper_half: bool,
    buffer: FloatArray,
) -> tuple[int, int]:
    """Copy the positives' scores to the start of `buffer`, and the negatives' to its end.

    Only scores above `pivot` are copied if `is_upper_half`, and otherwise only scores at or below
    `pivot`. Return the numbers of positives and of negatives that were copied.
    """
    u64 = np.uint64
    front = u64(0)
    back = u64(len(buffer) - 1)
    for row in range(len(scores)):  # branch-free, because the branch would be unpredictable
        score = scores[row]
        buffer[front] = score
        buffer[back] = score
        is_in_half = (score > pivot) == is_upper_half
        front += u64(is_in_half & positive_mask[row])
        back -= u64(is_in_half & (not positive_mask[row]))
    return int(np.intp(front)), len(buffer) - 1 - int(np.intp(back))


@compile_lazily
def _compute_placement_moments(
    positives: FloatArray, negatives: FloatArray, tie_ranges: IntArray
) -> FloatArray:
    """Return the moments of DeLong's placement values for the positives and for the negatives.

    `positives` and `negatives` are the scores of the two classes, in ascending order. `negatives`
    must be padded at the end with `_STRIDE` NaNs. The placement of a score is the number of lower
    scores in the other class, plus half the number of equal scores in that class. `tie_ranges`, of
    shape (len(positives), 2), is overwritten as scratch space.

    The result has shape (2, 5), with the positives in row 0 and the negatives in row 1. The columns
    are the number of scores, the mean placement, and the sums of the second, third and fourth
    powers of the deviations from that mean.
    """
    u64 = np.uint64
    m = len(positives)
    n = len(negatives) - _STRIDE
    tie_start = tie_end = doubled_placement_sum = u64(0)
    for i in range(m):
        score = positives[i]
        step = u64(_STRIDE)
        while step == _STRIDE:  # several comparisons per step make the branch predictable
            step = u64(0)
            for offset in range(_STRIDE):
                step += u64(negatives[tie_start + u64(offset)] < score)
            tie_start += step
        tie_end = max(tie_end, tie_start)
        while negatives[tie_end] == score:
            tie_end += u64(1)
        tie_ranges[i, 0] = tie_start
        tie_ranges[i, 1] = tie_end
        doubled_placement_sum += tie_start + tie_end

    def add_powers(sums: _PowerSums, deviation: float, count: float) -> _PowerSums:
        square = count * deviation * deviation
        return (
            sums[0] + square,
            sums[1] + square * deviation,
            sums[2] + square * deviation * deviation,
        )

    positive_mean = float(doubled_placement_sum) / 2 / max(m, 1)
    negative_mean = m - float(doubled_placement_sum) / 2 / max(n, 1)
    positive_sums = negative_sums = (0.0, 0.0, 0.0)
    processed_negative_count = 0.0
    first_tied_positive = 0
    for i in range(m):
        start = float(tie_ranges[i, 0])
        end = float(tie_ranges[i, 1])
        positive_sums = add_powers(positive_sums, (start + end) / 2 - positive_mean, 1.0)
        untied_count = max(start - processed_negative_count, 0.0)
        negative_sums = add_powers(negative_sums, i - negative_mean, untied_count)
        processed_negative_count = end
        if end == start or i + 1 == m or positives[i + 1] != positives[i]:
            if end > start:
                placement = (first_tied_positive + i + 1) / 2
                negative_sums = add_powers(negative_sums, placement - negative_mean, end - start)
            first_tied_positive = i + 1
    negative_sums = add_powers(negative_sums, m - negative_mean, n - processed_negative_count)
    return np.array(
        ((float(m), positive_mean, *positive_sums), (float(n), negative_mean, *negative_sums))
    )
