"""Assigns scores to bins between thresholds, for the counts behind every curve and its area.

The thresholds are the positives' distinct scores, plus a few more for curves, so only those are
sorted. The bins form a grid of three rows, with a column for each threshold and a last column for
the scores above all thresholds. A bin index is an index into the flattened grid.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.records import FloatArray, IntArray
from rocflow.stats.kernels.jit import as_readonly, compile_lazily

# The rows of the grid: negatives strictly between a threshold and the next lower one, negatives
# tied with the threshold, and positives, which always equal a threshold.
BELOW, TIED, POSITIVE = range(3)
_CELL_COUNT = 1 << 12
_BLOCK_SIZE = 512
_NO_WEIGHTS = as_readonly(np.empty(0))


@dataclass(frozen=True)
class ThresholdBins:
    """The sorted, distinct thresholds that define the bins of a grid."""

    edges: FloatArray  # the thresholds in ascending order, then a NaN sentinel that ends a search
    search_index: tuple[IntArray, IntArray, IntArray] | None  # None: search with NumPy

    @classmethod
    def from_scores(cls, scores: FloatArray, is_large: bool) -> ThresholdBins:
        """Return bins with a threshold at each distinct value of `scores`.

        If `is_large` is true and `scores` is not empty, also build the lookup table with which
        `assign_bins` searches in a Numba kernel instead of NumPy.
        """
        sorted_scores = np.full(len(scores) + 1, np.nan, scores.dtype)
        sorted_scores[:-1] = scores
        sorted_scores[:-1].sort()
        distinct_mask = np.ones(len(sorted_scores), dtype=bool)
        distinct_mask[1:] = sorted_scores[1:] != sorted_scores[:-1]
        edges = sorted_scores[distinct_mask]
        search_index = _build_search_index(edges) if is_large and len(scores) else None
        return cls(edges, search_index)

    @property
    def excluded_bin_index(self) -> int:
        """The index of the bin that holds the scores of weight 0, in the flattened grid of bins.

        This bin is in the `TIED` row, in the column of the NaN at the end of `edges`. No score
        equals NaN, so the bin is otherwise unused.
        """
        return (TIED + 1) * len(self.edges) - 1

    def allocate_bin_indices(self, score_count: int) -> IntArray:
        """Return an uninitialised array of `score_count` bin indices, for `assign_bins`.

        The dtype is uint32 if `search_index` is set, and intp otherwise. This module's functions
        choose between a compiled kernel and NumPy by that dtype.
        """
        return np.empty(score_count, np.intp if self.search_index is None else np.uint32)

    def assign_bins(self, scores: FloatArray, bin_indices: IntArray) -> IntArray:
        """Write the bin index of each of `scores` to `bin_indices`, and return `bin_indices`.

        A bin index refers to the flattened grid of bins, which has the rows `BELOW`, `TIED` and
        `POSITIVE`, and a column for each of `edges`. A score that equals a threshold is assigned to
        that threshold's column in the `TIED` row. Any other score is assigned to the `BELOW` row,
        in the column of the next higher threshold, or in the last column if there is none. Labels
        are not used, so the caller must move the scores of positives to the `POSITIVE` row.
        """
        if self.search_index is None:
            order = scores.argsort()  # searchsorted is much faster on sorted queries
            bin_indices[order] = self.edges.searchsorted(scores[order])
            bin_indices += (self.edges[bin_indices] == scores) * len(self.edges)
        else:
            _assign_bins(self.edges, *self.search_index, as_readonly(scores), bin_indices)
        return bin_indices

    def allocate_grid(self) -> FloatArray:
        """Return an array of zeros with one element for each bin.

        The shape is (3, len(edges)), and the rows are `BELOW`, `TIED` and `POSITIVE`.
        """
        return np.zeros((3, len(self.edges)))

    def accumulate_counts(
        self, grid: FloatArray, bin_indices: IntArray, weights: FloatArray | None
    ) -> FloatArray:
        """Add each score's weight to the flattened `grid` at `bin_indices`, and return `grid`.

        `grid` is modified in place. If `weights` is None, each weight is 1.
        """
        if self.search_index is None:
            np.add.at(grid.ravel(), bin_indices, 1.0 if weights is None else weights)
        else:
            kernel_weights = _NO_WEIGHTS if weights is None else as_readonly(weights)
            _accumulate_counts(grid.ravel(), bin_indices, kernel_weights)
        return grid


def gather_bin_values(grid: NDArray[Any], bin_indices: IntArray) -> NDArray[Any]:
    """Return the elements of the flattened `grid` at `bin_indices`."""
    if bin_indices.dtype != np.uint32:  # not from the compiled search, so avoid importing Numba
        return grid.take(bin_indices)
    values = np.empty(len(bin_indices), grid.dtype)
    _gather_bin_values(values, grid.ravel(), bin_indices)
    return values


def add_bin_values(
    totals: FloatArray, grid: FloatArray, bin_indices: IntArray, factors: FloatArray
) -> None:
    """Add `factors[i] * grid.take(bin_indices)` to `totals[i]` in place, for each `i`.

    `grid` has one value per bin, and `bin_indices` has each score's index into the flattened
    `grid`. `totals` has shape (len(factors), len(bin_indices)).
    """
    if bin_indices.dtype != np.uint32:
        totals += factors[:, None] * grid.take(bin_indices)
    else:
        _add_bin_values(totals, grid.ravel(), bin_indices, factors)


def gather_weighted_bin_values(
    grid: FloatArray,
    bin_indices: IntArray,
    weights: FloatArray,
    leverage_rates: tuple[float, float],
) -> FloatArray:
    """Return `grid.take(bin_indices) * weights / (1 - weights * rate)`, with one value per score.

    `grid` has one value per `ThresholdBins` bin, and `bin_indices` has each score's index into the
    flattened `grid`. `rate` is `leverage_rates[0]` for a positive score, whose bin is in
    `grid[POSITIVE]`, and `leverage_rates[1]` for any other score. A rate is 1 divided by the total
    weight of the class, or 0 for no leverage correction.
    """
    first_positive_bin = POSITIVE * grid.shape[1]
    if bin_indices.dtype != np.uint32:
        rates = np.where(bin_indices >= first_positive_bin, *leverage_rates)
        return np.asarray(grid.take(bin_indices) * (weights / (1 - weights * rates)))
    values = np.empty(len(bin_indices))
    _gather_weighted_bin_values(
        values, grid.ravel(), bin_indices, as_readonly(weights), first_positive_bin, *leverage_rates
    )
    return values


@compile_lazily
def _accumulate_counts(grid: FloatArray, bin_indices: IntArray, weights: FloatArray) -> None:
    """Add `weights[i]` to `grid[bin_indices[i]]` in place, or 1 if `weights` is empty."""
    for row in range(len(bin_indices)):
        grid[bin_indices[row]] += weights[row] if len(weights) else 1.0


@compile_lazily
def _gather_bin_values(values: NDArray[Any], grid: NDArray[Any], bin_indices: IntArray) -> None:
    """Write `grid[bin_indices]` to `values`."""
    for row in range(len(bin_indices)):
        values[row] = grid[bin_indices[row]]


@compile_lazily
def _gather_weighted_bin_values(
    values: FloatArray,
    grid: FloatArray,
    bin_indices: IntArray,
    weights: FloatArray,
    first_positive_bin: int,
    positive_rate: float,
    negative_rate: float,
) -> None:
    """Write `grid[bin_indices] * weights / (1 - weights * rate)` to `values`, elementwise.

    `rate` is `positive_rate` for an element whose bin index is at least `first_positive_bin`, and
    `negative_rate` for any other element.
    """
    for row in range(len(bin_indices)):
        values[row] = grid[bin_indices[row]]
    for row in range(len(bin_indices)):  # a separate loop, so that the division is vectorised
        rate = positive_rate if bin_indices[row] >= first_positive_bin else negative_rate
        values[row] *= weights[row] / (1 - weights[row] * rate)


@compile_lazily
def _add_bin_values(
    totals: FloatArray, grid: FloatArray, bin_indices: IntArray, factors: FloatArray
) -> None:
    """Add `factors[i] * grid[bin_indices]` to `totals[i]` in place, for each `i`.

    `grid` is one-dimensional, and `totals` has shape (len(factors), len(bin_indices)).
    """
    values = np.empty(_BLOCK_SIZE)
    for start in range(0, len(bin_indices), _BLOCK_SIZE):
        block = bin_indices[start:][:_BLOCK_SIZE]
        for i in range(len(block)):
            values[i] = grid[block[i]]
        for factor_index in range(len(factors)):
            destination = totals[factor_index, start:]
            factor = factors[factor_index]
            for i in range(len(block)):
                destination[i] += factor * values[i]


def _build_search_index(edges: FloatArray) -> tuple[IntArray, IntArray, IntArray]:
    """Build a two-level lookup table that speeds up searches in the sorted thresholds `edges`.

    Each float is converted to an integer key that has the same order. The range of the keys of
    `edges` is divided into `_CELL_COUNT` equal intervals, called cells. Each cell is divided into
    equal buckets, whose number grows with the number of thresholds in the cell.

    Return three arrays. The first holds the minimum key and the left shift that scales the key
    range to 64 bits. The second holds the index of each cell's first bucket. The third holds the
    index in `edges` at which each bucket starts.
    """
    key_transform = np.empty(2, np.uint64)  # the lowest key, and the shift that fills 64 bits
    cell_starts = np.zeros(_CELL_COUNT + 1, np.uint32)
    buckets_per_edge = 2 if len(edges) > 2**14 else 8
    bucket_starts = np.zeros(buckets_per_edge * len(edges) + _CELL_COUNT + 1, np.uint32)
    _fill_search_index(edges, key_transform, cell_starts, bucket_starts, buckets_per_edge)
    return key_transform, cell_starts, bucket_starts


@compile_lazily
def _fill_search_index(
    edges: FloatArray,
    key_transform: IntArray,
    cell_starts: IntArray,
    bucket_starts: IntArray,
    buckets_per_edge: int,
) -> None:
    """Write the lookup table for the sorted thresholds `edges` into three preallocated arrays.

    `_build_search_index` describes the table, which divides integer keys into cells, and cells into
    buckets. A cell gets one bucket, plus `buckets_per_edge` buckets for each threshold in the cell.

    `key_transform` receives the minimum key and the left shift that scales the key range to 64
    bits. `cell_starts` receives the index of each cell's first bucket. `bucket_starts` receives the
    index in `edges` at which each bucket starts. `cell_starts` and `bucket_starts` must contain
    zeros on input.
    """
    u64 = np.uint64
    keys = np.empty(len(edges) - 1, u64)
    for i in range(len(keys)):
        bits = np.float64(edges[i] + 0.0).view(np.int64)  # adding 0 turns -0 into 0
        keys[i] = u64(bits ^ ((bits >> 63) | (-1 << 63)))
    min_key = keys[0]
    max_key = keys[-1]
    shift = 0
    while shift < 63 and not (max_key - min_key) << u64(shift) >> u64(63):
        shift += 1
    key_transform[0] = min_key
    key_transform[1] = shift
    # The top 12 bits of a shifted key select its cell, and the next 32 its bucket in that cell.
    for key in keys:
        cell_starts[((key - min_key) << u64(shift) >> u64(52)) + u64(1)] += buckets_per_edge
    for cell in range(_CELL_COUNT):
        cell_starts[cell + 1] += cell_starts[cell] + 1
    for key in keys:
        offset = (key - min_key) << u64(shift)
        first_bucket = u64(cell_starts[offset >> u64(52)])
        bucket_count = u64(cell_starts[(offset >> u64(52)) + u64(1)]) - first_bucket
        bucket_offset = (offset << u64(12) >> u64(32)) * bucket_count >> u64(32)
        bucket_starts[first_bucket + bucket_offset + u64(1)] += 1
    for bucket in range(len(bucket_starts) - 1):
        bucket_starts[bucket + 1] += bucket_starts[bucket]


@compile_lazily
def _assign_bins(
    edges: FloatArray,
    key_transform: IntArray,
    cell_starts: IntArray,
    bucket_starts: IntArray,
    scores: FloatArray,
    bin_indices: IntArray,
) -> None:
    """Search the sorted thresholds `edges` for each of `scores`, and write to `bin_indices`.

    A score that equals `edges[j]` gets the bin index `len(edges) + j`, which is in the `TIED` row
    of the grid. Any other score gets the index `j` of the next higher threshold, which is in the
    `BELOW` row. The last element of `edges` is a NaN that counts as higher than every score.
    `key_transform`, `cell_starts` and `bucket_starts` are the lookup table that
    `_build_search_index` returns.
    """
    u64 = np.uint64  # unsigned indices avoid Numba's wraparound check
    min_key = key_transform[0]
    shift = key_transform[1]
    edge_count = u64(len(edges))
    min_edge = edges[0]
    max_edge = edges[-2]
    buckets = np.empty(_BLOCK_SIZE, u64)
    candidate_indices = np.empty(_BLOCK_SIZE, np.uint32)
    # One short loop per step lets the CPU overlap many cache misses.
    for start in range(0, len(scores), _BLOCK_SIZE):
        block = scores[start:][:_BLOCK_SIZE]
        destination = bin_indices[start:]
        for i in range(len(block)):
            score = block[i] if block[i] > min_edge else min_edge
            bits = np.float64((score if score < max_edge else max_edge) + 0.0).view(np.int64)
            buckets[i] = (u64(bits ^ ((bits >> 63) | (-1 << 63))) - min_key) << shift
        for i in range(len(block)):
            offset = buckets[i]
            first_bucket = u64(cell_starts[offset >> u64(52)])
            bucket_count = u64(cell_starts[(offset >> u64(52)) + u64(1)]) - first_bucket
            buckets[i] = first_bucket + ((offset << u64(12) >> u64(32)) * bucket_count >> u64(32))
        for i in range(len(block)):
            candidate_indices[i] = bucket_starts[buckets[i]]
        for i in range(len(block)):
            candidate_indices[i] += u64(edges[candidate_indices[i]] < block[i])
        for i in range(len(block)):
            score = block[i]
            edge_index = u64(candidate_indices[i])
            if edges[edge_index] < score:  # the bucket has several edges, so bisect it
                end = u64(bucket_starts[buckets[i] + u64(1)])
                while edge_index < end:
                    middle = (edge_index + end) >> u64(1)
                    if edges[middle] < score:
                        edge_index = middle + u64(1)
                    else:
                        end = middle
            destination[i] = u64(edges[edge_index] == score) * edge_count + edge_index
