"""Assigns probabilities to ten equal bins, for the calibration error and reliability curve."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rocflow.records import BoolArray, FloatArray, IntArray
from rocflow.stats.sample import Sample

BIN_COUNT = 10


class BinnedForecasts(NamedTuple):
    """The predicted probabilities (forecasts) whose calibration is assessed, with their bins.

    Each array has shape (rows, forecasts per row).
    """

    bin_indices: IntArray
    probabilities: FloatArray
    event_mask: BoolArray  # whether the forecast class is a true class of its row
    weights: FloatArray


def bin_forecasts(sample: Sample, chunk: slice) -> BinnedForecasts:
    """Assign the predicted probabilities in a range of rows to `BIN_COUNT` equal-width bins.

    `chunk` selects the rows of `sample`. A binary row contributes the probability of the positive
    class, a multiclass row contributes its largest probability, and a multi-label row contributes
    the probability of every label.

    Return the bin index of each probability, the probability itself, whether its class is a true
    class of the row, and its weight. The weight is the row's weight (1 by default), or 0 for an
    unknown label.
    """
    scores = sample.ranking_scores[chunk]
    if sample.is_multiclass:
        top_classes = sample.argmax_classes[chunk, None]
        scores = np.take_along_axis(scores, top_classes, 1)
        event_mask = top_classes == sample.labels[chunk, None]
        weights = None if sample.weights is None else sample.weights[chunk, None]
    else:
        event_mask = sample.get_true_class_mask(chunk)
        weights = sample.get_score_weights(chunk)
    probabilities = sample.to_probabilities(scores)
    bin_indices = np.maximum(np.ceil(probabilities * BIN_COUNT).astype(np.int8) - 1, 0)
    if weights is None:
        weights = np.ones(bin_indices.shape)
    return BinnedForecasts(bin_indices, probabilities, event_mask, weights)


def compute_bin_totals(sample: Sample) -> FloatArray:
    """Return three sums for each equal-width probability bin, as a (3, `BIN_COUNT`) array.

    `bin_forecasts` selects the predicted probabilities of `sample` and assigns their bins. Index 0
    of the result is the total weight of the probabilities in each bin. Index 1 is their weighted
    sum. Index 2 is the total weight of the probabilities that are for a true class of their row.
    """

    def sum_chunk(chunk: slice) -> list[NDArray[Any]]:
        bin_indices, probabilities, event_mask, weights = (
            array.ravel() for array in bin_forecasts(sample, chunk)
        )
        bin_indices = bin_indices.astype(np.intp)
        if sample.weights is None and sample.known_mask is None:
            summands = [None, probabilities, event_mask]
        else:
            summands = [weights, probabilities * weights, event_mask * weights]
        return [np.bincount(bin_indices, values, BIN_COUNT) for values in summands]

    if sample.is_multiclass:
        _ = sample.argmax_classes  # fill the cached property before several threads read it
    return np.asarray(np.sum(sample.map_row_chunks(sum_chunk), axis=0), float)
