"""Bootstrap kernels. Each processes a batch of resamples at once, one per SIMD lane.

`multiplicities` has shape (rows, resamples), and counts how often each resample drew each row.
"""

import numpy as np

from rocflow.records import FloatArray, IntArray
from rocflow.stats.kernels.jit import compile_lazily

SEED = 20_240_229
_DRAW_BLOCK_SIZE = 1024
_TRANSPOSE_BLOCK_SIZE = 256


@compile_lazily
def draw_multiplicities(unit_count: int, first_resample: int, resample_count: int) -> IntArray:
    """Draw `resample_count` bootstrap resamples of `unit_count` rows or groups.

    Return how often each row or group was drawn, with shape (`unit_count`, `resample_count`). The
    resamples are numbered from `first_resample`. Each reads its own segment of a SplitMix64 stream
    with a fixed seed, so its draws depend only on its number and on `unit_count`.
    """
    u64 = np.uint64
    gamma = u64(0x9E3779B97F4A7C15)
    upper_bound = u64(unit_count)
    by_resample = np.zeros((resample_count, unit_count), np.uint8)
    drawn_units = np.empty(_DRAW_BLOCK_SIZE, np.uint32)
    for lane in range(resample_count):
        state = u64(SEED) + (u64(first_resample + lane) << u64(32)) * gamma
        counts = by_resample[lane]
        for start in range(0, unit_count, len(drawn_units)):
            draw_count = min(len(drawn_units), unit_count - start)
            for i in range((draw_count + 1) // 2):
                state += gamma
                z = (state ^ (state >> u64(30))) * u64(0xBF58476D1CE4E5B9)
                z = (z ^ (z >> u64(27))) * u64(0x94D049BB133111EB)
                z ^= z >> u64(31)
                # Each 32-bit half of the output selects one unit.
                drawn_units[2 * i] = (z >> u64(32)) * upper_bound >> u64(32)
                drawn_units[2 * i + 1] = (z & u64(0xFFFFFFFF)) * upper_bound >> u64(32)
            for i in range(draw_count):
                counts[drawn_units[i]] += 1

    multiplicities = np.empty((unit_count, resample_count), np.uint8)
    for start in range(0, unit_count, _TRANSPOSE_BLOCK_SIZE):
        block = multiplicities[start : start + _TRANSPOSE_BLOCK_SIZE]
        for lane in range(resample_count):
            counts = by_resample[lane, start:]
            for i in range(len(block)):
                block[i, lane] = counts[i]
    return multiplicities


@compile_lazily
def accumulate_sums(
    multiplicities: IntArray | FloatArray,
    row_indices: IntArray,
    cell_indices: IntArray,
    values: FloatArray,
    sums: FloatArray,
) -> None:
    """Add weighted rows of `multiplicities` to rows of `sums`, in place.

    For each `i`, `values[i] * multiplicities[row_indices[i]]` is added to `sums[cell_indices[i]]`.
    Both `multiplicities` and `sums` have one column per bootstrap resample. `multiplicities` counts
    how often each data row was drawn.
    """
    for entry in range(len(row_indices)):
        row = row_indices[entry]
        cell = cell_indices[entry]
        value = values[entry]
        for lane in range(multiplicities.shape[1]):
            sums[cell, lane] += value * multiplicities[row, lane]


@compile_lazily
def scan_ranking(
    multiplicities: IntArray | FloatArray,
    row_indices: IntArray,
    weights: FloatArray,
    run_ends: IntArray,
    fp_limits: FloatArray,
) -> FloatArray:
    """Return the sums that determine AUC and average precision in each bootstrap resample.

    `multiplicities` has shape (rows, resamples), and counts how often each row was drawn.
    `row_indices` and `weights` have the row and the weight of each score, ordered by descending
    threshold. Each threshold has three consecutive ranges in those arrays: the negatives between
    the previous threshold and this threshold, the negatives equal to this threshold, and the
    positives equal to this threshold. `run_ends`, of shape (thresholds, 3), has the end index of
    each range. `fp_limits` has each resample's maximum false positive weight for the partial AUC.

    The result has shape (5, resamples). Row 0 is the weight of the positives, and row 1 is the
    weight of the negatives. Row 2 is the weight of the (positive, negative) pairs in which the
    negative has the higher score, plus half the weight of the tied pairs. Row 3 is the weighted sum
    of the precision at each positive. Row 4 is like row 2, but counts only the highest-scoring
    negatives, up to a total weight of `fp_limits`.
    """
    lane_count = multiplicities.shape[1]
    has_fp_limits = fp_limits.any()
    tp = np.zeros(lane_count)
    fp = np.zeros(lane_count)
    tied_negatives = np.zeros(lane_count)
    tied_positives = np.zeros(lane_count)
    discordant = np.zeros(lane_count)
    precision_sums = np.zeros(lane_count)
    partial_discordant = np.zeros(lane_count)
    start = 0
    for threshold_index in range(len(run_ends)):
        above_end, tied_end, positive_end = run_ends[threshold_index]
        for entry in range(start, above_end):
            row = row_indices[entry]
            weight = weights[entry]
            for lane in range(lane_count):
                fp[lane] += weight * multiplicities[row, lane]
        for entry in range(above_end, tied_end):
            row = row_indices[entry]
            weight = weights[entry]
            for lane in range(lane_count):
                tied_negatives[lane] += weight * multiplicities[row, lane]
        for entry in range(tied_end, positive_end):
            row = row_indices[entry]
            weight = weights[entry]
            for lane in range(lane_count):
                tied_positives[lane] += weight * multiplicities[row, lane]
        start = positive_end
        if has_fp_limits:
            for lane in range(lane_count):
                remaining_fp = max(fp_limits[lane] - fp[lane], 0.0)
                included_ties = min(remaining_fp, tied_negatives[lane])
                if tied_negatives[lane] == 0:
                    concordant = remaining_fp
                else:
                    tie_fraction = included_ties / tied_negatives[lane]
                    concordant = tie_fraction * (remaining_fp - included_ties / 2)
                partial_discordant[lane] += tied_positives[lane] * (fp_limits[lane] - concordant)
        for lane in range(lane_count):
            added_tp = tied_positives[lane]
            next_tp = tp[lane] + added_tp
            next_fp = fp[lane] + tied_negatives[lane]
            discordant[lane] += added_tp * (next_fp - tied_negatives[lane] / 2)
            precision_sums[lane] += added_tp * next_tp / max(next_tp + next_fp, 1e-300)
            tp[lane] = next_tp
            fp[lane] = next_fp
            tied_positives[lane] = 0.0
            tied_negatives[lane] = 0.0

    sums = np.empty((5, lane_count))
    for lane in range(lane_count):
        sums[0, lane] = tp[lane]
        sums[1, lane] = fp[lane]
        sums[2, lane] = discordant[lane]
        sums[3, lane] = precision_sums[lane]
        sums[4, lane] = partial_discordant[lane]
    return sums
