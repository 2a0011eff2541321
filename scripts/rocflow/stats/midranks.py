"""Ranks with ties averaged. Imports only NumPy, so that a model's conda environment can use it."""

import numpy as np

from rocflow.records import FloatArray


def compute_midranks(scores: FloatArray) -> FloatArray:
    """Return the ascending rank of each value of the 1-D array `scores`, averaging tied ranks.

    Each result is the number of lower scores plus half the number of equal scores, counting the
    score itself. That equals the one-based rank minus 0.5, so `[10, 20, 20]` gives `[0.5, 2, 2]`.
    """
    sorted_scores = np.sort(scores)
    lower_counts = sorted_scores.searchsorted(scores)
    return np.asarray(lower_counts + sorted_scores.searchsorted(scores, "right")) / 2
