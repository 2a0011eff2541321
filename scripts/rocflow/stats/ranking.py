"""Ranks scores once, and counts the true and false positives at every relevant threshold."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rocflow.parallel import make_chunks, map_parallel
from rocflow.records import BoolArray, FloatArray, IntArray
from rocflow.stats.curve_simplification import MAX_POINT_COUNT
from rocflow.stats.influence import compute_dot
from rocflow.stats.kernels.threshold_bins import (
    BELOW,
    POSITIVE,
    TIED,
    ThresholdBins,
    gather_bin_values,
)
from rocflow.stats.sample import Sample
from rocflow.stats.sampling_units import EffectiveSampleSize, SamplingUnits

_CHUNK_SIZE = 2**18  # scores that one thread assigns to bins at a time


class ThresholdCounts:
    """The total weight in each bin of a `ThresholdBins` grid, and its cumulative sums.

    Each array has an element per threshold, in ascending order, and a last element for the scores
    above all thresholds.
    """

    def __init__(self, grid: FloatArray, typical_positive_weight: float = 1.0) -> None:
        self.grid = grid
        self.typical_positive_weight = typical_positive_weight
        self.tp = grid[POSITIVE, ::-1].cumsum()[::-1]  # positives at or above each threshold
        cumulative_negatives = np.zeros(grid.shape[1] + 1)
        np.add(grid[BELOW], grid[TIED], out=cumulative_negatives[:-1])
        np.cumsum(cumulative_negatives[::-1], out=cumulative_negatives[::-1])
        self.negatives_above = cumulative_negatives[1:]  # strictly above each threshold
        self.positive_weight = float(self.tp[0])
        self.negative_weight = float(cumulative_negatives[0])

    @cached_property
    def fp(self) -> FloatArray:
        """The total weight of negatives scoring at or above each threshold (false positives)."""
        return np.asarray(self.negatives_above + self.grid[TIED])

    def compute_concordant_weights(self) -> FloatArray:
        """Return, for each bin of `grid`, the weight of the scores in correctly ordered pairs.

        For a bin of positives, that is the total weight of the negatives with a lower score. For a
        bin of negatives, that is the total weight of the positives with a higher score. A tied
        score of the opposite class counts with half of its weight. The result has the shape of
        `grid`.
        """
        concordant = np.empty_like(self.grid)
        np.multiply(self.grid[POSITIVE], -0.5, out=concordant[TIED])
        np.multiply(self.grid[TIED], -0.5, out=concordant[POSITIVE])
        concordant[BELOW] = self.tp
        concordant[TIED] += self.tp
        concordant[POSITIVE] -= self.negatives_above
        concordant[POSITIVE] += self.negative_weight
        return concordant


@dataclass(frozen=True)
class Ranking:
    """Scores, the threshold bin of each score, and the counts at every threshold."""

    scores: FloatArray
    weights: FloatArray | None
    bins: ThresholdBins
    bin_indices: IntArray
    counts: ThresholdCounts
    thread_count: int | None

    @property
    def positive_weight(self) -> float:
        """The total weight of the positives, or their count without weights."""
        return self.counts.positive_weight

    @property
    def negative_weight(self) -> float:
        """The total weight of the negatives, or their count without weights."""
        return self.counts.negative_weight

    @property
    def has_both_classes(self) -> bool:
        """Whether both the positives and the negatives have a nonzero total weight."""
        return bool(self.positive_weight and self.negative_weight)

    @property
    def thresholds(self) -> FloatArray:
        """The distinct thresholds in ascending order, on the scale of `scores`.

        The score of every positive with a nonzero weight is one of the thresholds.
        """
        return self.bins.edges[:-1]

    @property
    def tp(self) -> FloatArray:
        """The weight of the positives at or above each of `thresholds`."""
        return self.counts.tp[:-1]

    @property
    def fp(self) -> FloatArray:
        """The weight of the negatives at or above each of `thresholds`."""
        return self.counts.fp[:-1]

    def find_negatives_below(self, threshold_indices: IntArray) -> IntArray:
        """Return the indices in `scores` of the negatives just below each of the given thresholds.

        Those are the negatives whose score is strictly between the threshold at one of
        `threshold_indices` and the next lower threshold. Scores of weight 0 are excluded.
        """
        bin_mask = np.zeros(self.counts.grid.shape, bool)
        bin_mask[BELOW, threshold_indices] = self.counts.grid[BELOW, threshold_indices] > 0
        if not bin_mask[BELOW, threshold_indices].any():
            return np.zeros(0, np.intp)

        def search_chunk(chunk: slice) -> IntArray:
            score_mask = gather_bin_values(bin_mask, self.bin_indices[chunk])
            return np.flatnonzero(score_mask) + int(chunk.start)

        chunks = make_chunks(len(self.bin_indices), _CHUNK_SIZE)
        return np.concatenate(list(map_parallel(search_chunk, chunks, self.thread_count)))

    def count_at_thresholds(self, thresholds: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return two arrays: the weighted true and false positive counts at each of `thresholds`.

        A score is predicted positive if it is at or above the threshold. The given `thresholds`
        need not occur in `self.thresholds`, but must have the scale and dtype of `self.scores`.
        """
        edge_indices = self.thresholds.searchsorted(thresholds)
        # Add the negatives between each threshold and the next bin edge at or above it.
        negative_indices = self.find_negatives_below(edge_indices)
        negative_indices = negative_indices[self.scores[negative_indices].argsort()]
        sorted_scores = self.scores[negative_indices]
        weights: FloatArray
        if self.weights is None:
            weights = np.ones(len(negative_indices))
        else:
            weights = self.weights[negative_indices]
        cumulative_weights = np.append(0, weights.cumsum())
        extra_fp = cumulative_weights[sorted_scores.searchsorted(self.bins.edges[edge_indices])]
        extra_fp -= cumulative_weights[sorted_scores.searchsorted(thresholds)]
        return self.counts.tp[edge_indices], self.counts.fp[edge_indices] + extra_fp


@dataclass(frozen=True)
class OneVsRestRanking(Ranking):
    """The ranking of one class against all other classes, with one score per row."""

    positive_mask: BoolArray  # False where the weight is 0
    units: SamplingUnits
    sizes: tuple[EffectiveSampleSize, EffectiveSampleSize]  # of the positives and the negatives

    @classmethod
    def from_sample(
        cls, sample: Sample, class_index: int, scores: FloatArray, for_curves: bool = False
    ) -> OneVsRestRanking:
        """Return the ranking of the class at `class_index` against all other classes of `sample`.

        `scores` is that class's column of `sample.ranking_scores`. A row is not counted if its
        weight is 0 or its label is unknown.

        The thresholds are the scores of the positive rows. If `for_curves` is true, scores of
        negative rows may become thresholds too, so that the curves can be plotted.
        """
        positive_mask = sample.get_class_mask(class_index)
        weights = sample.get_row_weights(class_index)
        units = sample.units
        if sample.known_mask is None or weights is None:
            included_mask = units.included_mask
        else:
            included_mask = weights > 0
        if included_mask is not None:
            positive_mask = positive_mask & included_mask
        positive_indices = np.flatnonzero(positive_mask)
        ranking = _build_ranking(
            sample,
            scores,
            positive_indices,
            weights,
            included_mask,
            is_primary=sample.positive_index is not None,
            for_curves=for_curves,
        )
        sizes = units.compute_class_sizes(positive_indices, weights)
        return cls(**vars(ranking), positive_mask=positive_mask, units=units, sizes=sizes)


def build_micro_ranking(sample: Sample, for_curves: bool = False) -> Ranking:
    """Return one ranking of the scores of all rows and classes of `sample`, for the micro average.

    A score counts as positive if its class is a true class of its row. A score is not counted if
    its weight is 0 or its label is unknown.

    The thresholds are the scores of the positives. If `for_curves` is true, some or all scores of
    the negatives become thresholds too, so that the curves can be plotted.
    """
    if sample.is_multilabel:
        positive_indices = np.flatnonzero(sample.labels)
    else:
        positive_indices = np.arange(len(sample)) * len(sample.classes) + sample.labels
    weights = sample.get_score_weights(slice(None))
    included_mask = None
    if weights is not None:
        weights = weights.ravel()
        included_mask = None if weights.min() > 0 else weights > 0
        positive_indices = positive_indices[weights[positive_indices] > 0]
    return _build_ranking(
        sample,
        sample.ranking_scores.ravel(),
        positive_indices,
        weights,
        included_mask,
        is_primary=True,
        for_curves=for_curves,
    )


def _build_ranking(
    sample: Sample,
    scores: FloatArray,
    positive_indices: IntArray,
    weights: FloatArray | None,
    included_mask: BoolArray | None,
    is_primary: bool,
    for_curves: bool,
) -> Ranking:
    """Assign each of `scores` to a bin between thresholds, and return the resulting `Ranking`.

    `positive_indices` has the ascending indices of the positives in `scores`, whose scores are the
    thresholds. `weights` has the weight of each score, or is None for weights of 1. A score is not
    counted if `included_mask` is given and is False for that score. `is_primary` is true for the
    ranking of a binary `sample` and for the micro average, which use several threads if
    `sample.is_large`.

    If `for_curves` is true, an evenly spaced subsample of `scores` is inspected. If the subsample
    has at most `MAX_POINT_COUNT` distinct values, every counted score becomes a threshold.
    Otherwise, if `is_primary` is true, the subsample is added to the thresholds.
    """
    threshold_scores = scores[positive_indices]
    if for_curves:
        included_scores = scores if included_mask is None else scores.compress(included_mask)
        stride = len(included_scores) // (4 * MAX_POINT_COUNT) + 1
        subsample = np.unique(included_scores[::stride])
        if len(subsample) <= MAX_POINT_COUNT:  # a short curve has a point for every distinct score
            threshold_scores = included_scores
        elif is_primary:
            threshold_scores = np.concatenate([threshold_scores, subsample])
    bins = ThresholdBins.from_scores(threshold_scores, sample.is_large)
    bin_indices = bins.allocate_bin_indices(len(scores))
    thread_count = sample.thread_count if is_primary else 1

    def assign_chunk(chunk: slice) -> slice:
        bins.assign_bins(scores[chunk], bin_indices[chunk])
        start, stop = positive_indices.searchsorted([chunk.start, chunk.stop])
        # Move the positives from the TIED row of the grid to the POSITIVE row.
        bin_indices[positive_indices[start:stop]] += len(bins.edges)
        if included_mask is not None:
            bin_indices[chunk][~included_mask[chunk]] = bins.excluded_bin_index
        return chunk

    grid = bins.allocate_grid()
    for chunk in map_parallel(assign_chunk, make_chunks(len(scores), _CHUNK_SIZE), thread_count):
        chunk_weights = None if weights is None else weights[chunk]
        bins.accumulate_counts(grid, bin_indices[chunk], chunk_weights)
    typical_positive_weight = 1.0
    if weights is not None and len(positive_indices):
        positive_weights = weights[positive_indices]
        square_sum = compute_dot(positive_weights, positive_weights)
        typical_positive_weight = square_sum / float(positive_weights.sum())
    counts = ThresholdCounts(grid, typical_positive_weight)
    return Ranking(scores, weights, bins, bin_indices, counts, thread_count)
