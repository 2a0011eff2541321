"""Reduces the number of points of a curve, with a bound on the approximation error."""

from collections.abc import Callable

import numpy as np

from rocflow.records import FloatArray, IntArray

MAX_POINT_COUNT = 1000
# The total error allowed is 0.001. The remainder is for subsampling the curve before this step.
_TOLERANCE = 0.0007

# Takes the x and y offsets of points from the start of their chords, then each chord's dx and dy.
DistanceFunction = Callable[[FloatArray, FloatArray, FloatArray, FloatArray], FloatArray]


def simplify_curve(x: FloatArray, y: FloatArray) -> IntArray:
    """Return the indices of a subset of points that approximates the curve (`x`, `y`).

    `x` must be ascending. A curve of up to `MAX_POINT_COUNT` points is kept in full. For a longer
    curve, the Douglas-Peucker algorithm selects points until every omitted point is within the
    Euclidean distance `_TOLERANCE` of the approximation. That may take more than `MAX_POINT_COUNT`
    points. If it takes fewer, more points may be added, up to that limit, to reduce the largest
    vertical errors.
    """
    if len(x) <= MAX_POINT_COUNT:
        return np.arange(len(x))

    def split_to_tolerance(indices: IntArray) -> IntArray:
        return _split_chords(x, y, indices, _compute_euclidean_distance, _TOLERANCE, len(x))

    # If the point limit allows, start from evenly spaced points, so every segment has thresholds.
    path_lengths = np.cumsum(abs(np.diff(x, prepend=x[0])) + abs(np.diff(y, prepend=y[0])))
    even_lengths = np.linspace(0, path_lengths[-1], MAX_POINT_COUNT // 5)
    endpoints = np.array([0, len(x) - 1])
    required_indices = split_to_tolerance(
        np.union1d(endpoints, path_lengths.searchsorted(even_lengths))
    )
    if len(required_indices) > MAX_POINT_COUNT:
        required_indices = split_to_tolerance(endpoints)

    for reserve_count in 30, 100, 300:
        max_count = MAX_POINT_COUNT - reserve_count
        refined_indices = _split_chords(
            x, y, required_indices, _compute_vertical_distance, _TOLERANCE / 3, max_count
        )
        # A new point moves the adjacent chords, which may then need points from the reserve.
        refined_indices = split_to_tolerance(refined_indices)
        if len(refined_indices) <= MAX_POINT_COUNT:
            return refined_indices
    return required_indices


def _compute_euclidean_distance(
    x: FloatArray, y: FloatArray, dx: FloatArray, dy: FloatArray
) -> FloatArray:
    """Return the distance of (`x`, `y`) from the segment between (0, 0) and (`dx`, `dy`)."""
    projection = np.clip((x * dx + y * dy) / np.maximum(dx * dx + dy * dy, 1e-300), 0, 1)
    return np.asarray(np.sqrt((x - projection * dx) ** 2 + (y - projection * dy) ** 2))


def _compute_vertical_distance(
    x: FloatArray, y: FloatArray, dx: FloatArray, dy: FloatArray
) -> FloatArray:
    """Return the vertical distance of (`x`, `y`) from the line through (0, 0) and (`dx`, `dy`)."""
    return np.asarray(abs(y * dx - x * dy) / np.maximum(dx, 1e-300))


def _split_chords(
    x: FloatArray,
    y: FloatArray,
    indices: IntArray,
    compute_distance: DistanceFunction,
    tolerance: float,
    max_count: int,
) -> IntArray:
    """Add points to an approximation of the curve (`x`, `y`), and return their sorted indices.

    `indices` has the sorted indices of the points that are already selected, all of which are kept.
    A chord is the straight line between two consecutive selected points. `compute_distance`
    measures the distance of an unselected point from its chord. The most distant points are added
    in batches, until every distance is at most `tolerance` or at least `max_count` points are
    selected.
    """
    while len(indices) < max_count:
        chord_lengths = np.diff(indices)
        starts = indices[:-1].repeat(chord_lengths)
        ends = indices[1:].repeat(chord_lengths)
        errors = compute_distance(
            x[:-1] - x[starts], y[:-1] - y[starts], x[ends] - x[starts], y[ends] - y[starts]
        )
        chord_errors = np.maximum.reduceat(errors, indices[:-1])
        furthest_mask = errors == chord_errors.repeat(chord_lengths)
        min_error = max(tolerance, chord_errors.max() / 4)
        candidates = np.flatnonzero(furthest_mask & (errors > min_error))
        if not len(candidates):
            break
        candidates = candidates[np.append(True, np.diff(starts[candidates]) > 0)]  # one per chord
        # Use only part of the remaining budget, since splitting a chord may reveal a larger error.
        remaining_count = max_count - len(indices)
        batch_size = min(max(remaining_count // 4, 20), remaining_count)
        new_indices = candidates[np.argsort(-errors[candidates], kind="stable")[:batch_size]]
        indices = np.sort(np.concatenate([indices, new_indices]))
    return indices
