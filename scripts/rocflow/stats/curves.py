"""ROC, precision-recall and decision curves, and score histograms."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rocflow.records import FloatArray, IntArray, Table
from rocflow.stats.curve_simplification import MAX_POINT_COUNT, simplify_curve
from rocflow.stats.kernels.threshold_bins import BELOW, POSITIVE
from rocflow.stats.ranking import Ranking
from rocflow.stats.sample import Sample
from rocflow.stats.tables import build_table, concatenate_tables

# A long curve is first sampled at this many even steps of recall, each 0.00025. More are added at
# low recall, where the precision changes fastest.
_RECALL_GRID_SIZE = 4000
# Extra thresholds per axis between the corners of a long curve, for the report's slider.
_SLIDER_THRESHOLD_COUNT = 150
_HISTOGRAM_BIN_COUNT = 40

Polyline = tuple[FloatArray, FloatArray]  # ascending x, and y


@dataclass(frozen=True)
class Curve:
    """Weighted true and false positive counts at descending thresholds, starting from zero."""

    thresholds: FloatArray  # on the user's scale
    tp: FloatArray
    fp: FloatArray

    @classmethod
    def from_ranking(cls, sample: Sample, ranking: Ranking) -> Curve:
        """Return the weighted true and false positive counts of `ranking` at a list of thresholds.

        The first point is the origin, at which no row is predicted positive. If `ranking` has a
        threshold for every distinct score, and at most `MAX_POINT_COUNT` thresholds, each threshold
        gives a point. Otherwise `_select_curve_points` selects a subset of the points. `sample`
        converts the thresholds to probabilities, or to the original units of plain scores.
        """
        edges = ranking.bins.edges
        edge_indices, is_on_edge = np.divmod(_select_curve_points(ranking)[::-1], 2)
        thresholds = edges[edge_indices]
        # A point below an edge has the lowest score of that edge's BELOW bin as its threshold.
        below_mask = is_on_edge == 0
        below_indices = edge_indices[below_mask]
        negative_scores = np.sort(ranking.scores[ranking.find_negatives_below(below_indices)])
        bin_starts = negative_scores.searchsorted(edges[below_indices - 1], "right")
        thresholds[below_mask] = negative_scores[np.where(below_indices > 0, bin_starts, 0)]

        counts = ranking.counts
        below_weights = below_mask * counts.grid[BELOW, edge_indices]
        fp = np.maximum.accumulate(counts.fp[edge_indices] + below_weights)
        origin_threshold = -np.inf if sample.scale == "reversed" else np.inf
        return cls(
            thresholds=np.append(origin_threshold, sample.to_user_scale(thresholds)),
            tp=np.append(0, counts.tp[edge_indices]),
            fp=np.append(0, fp),
        )

    @property
    def roc(self) -> Polyline:
        """The ROC curve, as arrays of the false and true positive rates at each threshold."""
        return self.fp / self.fp[-1], self.tp / self.tp[-1]

    @property
    def precision_recall(self) -> Polyline:
        """The precision-recall curve, as arrays of the recall and precision at each threshold.

        At the origin, where precision is undefined, the next point's precision is repeated.
        """
        precision = self.tp[1:] / (self.tp + self.fp)[1:]
        return self.tp / self.tp[-1], np.append(precision[0], precision)

    def to_roc_table(self, average: str, class_name: str) -> Table:
        """Return the ROC curve as a `roc` table with one row per point.

        `average` ("micro", or "" for one class) and `class_name` ("" for an average) are repeated
        in every row. The confidence limits `tpr_low` and `tpr_high` are NaN. If the curve has more
        than `MAX_POINT_COUNT` thresholds, `simplify_curve` selects a subset of the points.
        """
        fpr, tpr = self.roc
        indices = _select_point_indices(fpr, tpr)
        line = fpr[indices], tpr[indices]
        table = build_roc_table(average, class_name, line, self.thresholds[indices])
        return table | {"tp": self.tp[indices], "fp": self.fp[indices]}

    def to_precision_recall_table(self, average: str, class_name: str) -> Table:
        """Return the precision-recall curve as a `precision_recall` table with one row per point.

        `average` ("micro", or "" for one class) and `class_name` ("" for an average) are repeated
        in every row. If the curve has more than `MAX_POINT_COUNT` thresholds, `simplify_curve`
        selects a subset of the points.
        """
        recall, precision = self.precision_recall
        indices = _select_point_indices(recall, precision)
        line = recall[indices], precision[indices]
        return build_precision_recall_table(average, class_name, line, self.thresholds[indices])


def _select_curve_points(ranking: Ranking) -> IntArray:
    """Select the points to keep on the curve of `ranking`, and return them as sorted integers.

    The integer `2 * j + 1` denotes the point at `ranking.thresholds[j]`. The integer `2 * j`
    denotes the point at the lowest negative score strictly between thresholds `j - 1` and `j`.

    If there are at most `MAX_POINT_COUNT` thresholds and every score equals a threshold, all
    thresholds are selected. Otherwise the selection has the thresholds from
    `_select_threshold_indices`, the point at the lowest score, and the bottom of each selected
    vertical ROC step that adds more than `1 / _RECALL_GRID_SIZE` of the true positives at that
    step.
    """
    counts = ranking.counts
    below_weights = counts.grid[BELOW]
    threshold_count = len(ranking.thresholds)
    if threshold_count <= MAX_POINT_COUNT and not below_weights.any():
        return 2 * np.arange(threshold_count) + 1
    step_tops = _select_threshold_indices(ranking)
    # A vertical step that is high enough to be visible also needs the point at its base.
    visible_mask = counts.grid[POSITIVE, step_tops] > counts.tp[step_tops] / _RECALL_GRID_SIZE
    next_indices = step_tops[visible_mask] + 1
    step_bases = 2 * next_indices + (below_weights[next_indices] == 0)
    lowest_point = int(below_weights[0] == 0)
    codes = np.unique(np.concatenate([[lowest_point], 2 * step_tops + 1, step_bases]))
    return codes[codes <= 2 * threshold_count]


def _select_threshold_indices(ranking: Ranking) -> IntArray:
    """Return indices into `ranking.thresholds` that suffice to draw a curve with many points.

    Every threshold that equals the score of a positive row is selected. If there are more than
    `_RECALL_GRID_SIZE` such thresholds, only those on a grid of recall values are selected.
    Thresholds at evenly spaced true positive rates and false positive rates are added in both
    cases. The result is unsorted, and may contain duplicates.
    """
    positive_weights = ranking.counts.grid[POSITIVE]
    step_tops: IntArray = np.flatnonzero(positive_weights)
    if len(step_tops) > _RECALL_GRID_SIZE:
        min_recall = positive_weights[step_tops[-1]] / ranking.positive_weight
        low_recall_count = int(_RECALL_GRID_SIZE / 4 * abs(np.log(4 * min_recall)))
        low_recalls = np.geomspace(min_recall, 1 / 4, low_recall_count)
        even_recalls = np.linspace(0, 1, _RECALL_GRID_SIZE + 1)[1:]
        recalls = np.concatenate([[min_recall], low_recalls, even_recalls])
        step_tops = _find_highest_thresholds(ranking.tp, recalls * ranking.positive_weight)
    rates = np.linspace(0, 1, _SLIDER_THRESHOLD_COUNT)
    slider_indices = [
        _find_highest_thresholds(counts, rates * counts[0]) for counts in (ranking.tp, ranking.fp)
    ]
    return np.concatenate([step_tops, *slider_indices])


def _find_highest_thresholds(counts: FloatArray, targets: FloatArray) -> IntArray:
    """Return, for each of `targets`, the last index at which `counts` is at least the target.

    `counts` must be non-increasing. The index is 0 if no element reaches the target.
    """
    return np.maximum(len(counts) - 1 - counts[::-1].searchsorted(targets), 0)


def _select_point_indices(x: FloatArray, y: FloatArray) -> IntArray:
    """Return the indices of the points of the curve (`x`, `y`) to store in a table.

    A curve of up to `MAX_POINT_COUNT` thresholds, plus its origin, is kept in full. A longer curve
    is reduced by `simplify_curve`.
    """
    if len(x) <= MAX_POINT_COUNT + 1:
        return np.arange(len(x))
    return simplify_curve(x, y)


def average_roc_curves(lines: Sequence[Polyline]) -> Polyline:
    """Average ROC curves vertically, and return the mean curve as (FPR array, TPR array).

    Each of `lines` is also a pair of false positive rates (FPR) and true positive rates (TPR). The
    TPR is averaged at each FPR. At a vertical step of any input curve, the mean curve has two
    points with the same FPR. `simplify_curve` then reduces the number of points.
    """
    # The rising segments of all curves.
    starts = np.concatenate([fpr[:-1] for fpr, _ in lines])
    ends = np.concatenate([fpr[1:] for fpr, _ in lines])
    rises = np.concatenate([np.diff(tpr) for _, tpr in lines]) / len(lines)
    rising_mask = rises > 0
    starts = starts[rising_mask]
    ends = ends[rising_mask]
    rises = rises[rising_mask]
    # Treat a nearly vertical segment as vertical, or its slope would cancel the others' precision.
    ends = np.where(ends - starts < 1e-9, starts, ends)

    x = np.unique(np.concatenate([[0, 1], starts, ends]))
    start_indices = x.searchsorted(starts)
    end_indices = x.searchsorted(ends)
    jumps = np.bincount(start_indices, rises * (start_indices == end_indices), len(x))
    segment_slopes = np.zeros(len(rises))
    np.divide(rises, ends - starts, out=segment_slopes, where=end_indices > start_indices)
    added_slopes = np.bincount(start_indices, segment_slopes, len(x))
    removed_slopes = np.bincount(end_indices, segment_slopes, len(x))
    slopes = np.cumsum(added_slopes - removed_slopes)
    linear_rises = np.append(0, np.maximum(slopes[:-1], 0) * np.diff(x))

    # Each x has a point before its jump, and another after it if the jump is nonzero.
    y = np.cumsum(np.column_stack([linear_rises, jumps]))
    point_mask = np.column_stack([np.ones(len(x), dtype=bool), jumps > 0]).ravel()
    x = x.repeat(2)[point_mask]
    y = y[point_mask] / y[-1]
    indices = simplify_curve(x, y)
    return x[indices], y[indices]


def average_precision_recall_curves(lines: Sequence[Polyline]) -> Polyline:
    """Average precision-recall curves, and return the mean as (recall array, precision array).

    Each of `lines` is also such a pair of arrays, and is treated as a step function. The precision
    is averaged at every recall that occurs in `lines`, so the area under the result is the mean of
    the areas. If more than `MAX_POINT_COUNT` distinct recalls occur, `MAX_POINT_COUNT` evenly
    spaced recalls are used instead, and the area is approximate.
    """
    recalls = np.unique(np.concatenate([recall for recall, _ in lines]))
    if len(recalls) > MAX_POINT_COUNT:
        recalls = np.linspace(0, 1, MAX_POINT_COUNT)
    precisions = [precision[recall.searchsorted(recalls)] for recall, precision in lines]
    return recalls, np.mean(precisions, axis=0)


def build_roc_table(
    average: str, class_name: str, line: Polyline, thresholds: FloatArray | float = np.nan
) -> Table:
    """Return a `roc` table with a row for each point of the ROC curve `line`.

    `line` is a pair of arrays: the false positive rates and the true positive rates. `thresholds`
    has the threshold of each point, or is NaN for an averaged curve. `average` ("micro", "macro",
    or "" for one class) and `class_name` ("" for an average) are repeated in every row. The columns
    `tp`, `fp`, `tpr_low` and `tpr_high` are filled with NaN.
    """
    fpr, tpr = line
    columns = {
        "average": average,
        "class": class_name,
        "threshold": thresholds,
        "fpr": fpr,
        "tpr": tpr,
    }
    return build_table(columns | dict.fromkeys(("tp", "fp", "tpr_low", "tpr_high"), np.nan))


def build_precision_recall_table(
    average: str, class_name: str, line: Polyline, thresholds: FloatArray | float = np.nan
) -> Table:
    """Return a `precision_recall` table with a row for each point of the curve `line`.

    `line` is a pair of arrays: the recalls and the precisions. `thresholds` has the threshold of
    each point, or is NaN for an averaged curve. `average` ("micro", "macro", or "" for one class)
    and `class_name` ("" for an average) are repeated in every row.
    """
    recall, precision = line
    return build_table(
        {
            "average": average,
            "class": class_name,
            "threshold": thresholds,
            "recall": recall,
            "precision": precision,
        }
    )


def build_decision_curve_table(sample: Sample, ranking: Ranking) -> Table:
    """Return the decision curve of `ranking` at the probability thresholds 0.01 to 0.99.

    The columns are `threshold`, `net_benefit` (Vickers and Elkin's) and `treat_all`, which is the
    net benefit of predicting every row positive. `sample` must have probabilities.
    """
    thresholds = np.arange(1, 100) / 100
    tp, fp = ranking.count_at_thresholds(sample.to_ranking_scale(thresholds))
    odds = thresholds / (1 - thresholds)
    total_weight = ranking.positive_weight + ranking.negative_weight
    return {
        "threshold": thresholds,
        "net_benefit": (tp - fp * odds) / total_weight,
        "treat_all": (ranking.positive_weight - ranking.negative_weight * odds) / total_weight,
    }


def build_distribution_table(sample: Sample, ranking: Ranking, class_name: str) -> Table:
    """Return a table of two histograms: of the positives' and the negatives' scores.

    There are `_HISTOGRAM_BIN_COUNT` equal bins over [0, 1] for probabilities, or over the range of
    the finite scores in `ranking` for plain scores. Scores outside the range count in the outermost
    bins. Counts are weighted, and `class_name` fills the column `class`.
    """
    low, high = (0.0, 1.0) if sample.has_probabilities else _compute_finite_range(sample, ranking)
    fractions = np.arange(_HISTOGRAM_BIN_COUNT + 1) / _HISTOGRAM_BIN_COUNT
    edges = low * (1 - fractions) + high * fractions
    direction = -1 if sample.scale == "reversed" else 1
    tp, fp = ranking.count_at_thresholds(sample.to_ranking_scale(edges[1:-1][::direction]))

    def build_histogram(outcome: str, total_weight: float, weights_above: FloatArray) -> Table:
        bin_weights = np.append(total_weight, weights_above) - np.append(weights_above, 0)
        return build_table(
            {
                "class": class_name,
                "outcome": outcome,
                "left": edges[:-1],
                "right": edges[1:],
                "count": sample.to_counts(np.maximum(bin_weights, 0)[::direction]),
            }
        )

    return concatenate_tables(
        [
            build_histogram("positive", ranking.positive_weight, tp),
            build_histogram("negative", ranking.negative_weight, fp),
        ]
    )


def _compute_finite_range(sample: Sample, ranking: Ranking) -> tuple[float, float]:
    """Return the minimum and maximum finite score in `ranking`, in the model's original units.

    Scores of weight 0 are ignored. If the minimum equals the maximum, the range is widened on each
    side by `0.5 * max(1, abs(minimum))`. If there is no finite score, return (-0.5, 0.5).
    """
    included_mask = np.isfinite(ranking.scores)
    if ranking.weights is not None:
        included_mask &= ranking.weights > 0
    scores = ranking.scores if included_mask.all() else ranking.scores.compress(included_mask)
    extremes = np.array([scores.min(), scores.max()] if len(scores) else [0, 0], dtype=float)
    low, high = sorted(sample.to_user_scale(extremes).tolist())
    margin = 0.5 * max(1, abs(low)) if low == high else 0
    return low - margin, high + margin
