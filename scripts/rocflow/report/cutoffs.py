"""The range of thresholds that select the same rows as a stored threshold.

The stored curves omit points, so only a version's scores show how far a threshold may be rounded.
"""

from dataclasses import dataclass

import numpy as np

from rocflow.figures.thresholds import ScoreUnits, get_score_units, round_down_within
from rocflow.records import FloatArray, IntArray
from rocflow.stats.sample import Sample
from rocflow.store.version import Version


@dataclass(frozen=True)
class Cutoffs:
    """An array of thresholds, and the range within which each threshold may be rounded.

    Any number in (`lower_bound`, `upper_bound`] predicts the same rows positive as `exact`. All
    fields are in the units of the model's scores, negated if lower scores are positive.
    """

    exact: FloatArray
    lower_bound: FloatArray
    upper_bound: FloatArray

    def round_thresholds(self) -> FloatArray:
        """Return the thresholds in `exact`, rounded down to shorter decimals for display.

        Each result stays above `lower_bound`, so the same rows are predicted positive.
        `round_down_within` also limits the relative change.
        """
        return round_down_within(self.exact, self.lower_bound)


class CutoffFinder:
    """Finds the scores adjacent to a version's thresholds, which bound their rounding."""

    def __init__(self, version: Version, max_score_count: int) -> None:
        """Load the scores of all parts of `version`, and pool them into one sample.

        No scores are loaded if the total row count of the parts, multiplied by the class count,
        exceeds `max_score_count`. `find_cutoffs` then returns bounds that allow no rounding.
        """
        manifest = version.manifest
        self.units: ScoreUnits = get_score_units(manifest.layout)
        self._sample: Sample | None = None
        row_count = sum(part.rows for part in manifest.parts)
        if row_count * len(manifest.layout.classes) <= max_score_count:
            parts = version.load_parts()
            self._sample = Sample.from_pooled_parts(
                parts, [Sample.from_part(part) for part in parts]
            )

    @property
    def sign(self) -> int:
        """The factor that converts the values in a `Cutoffs` to the scale of the model's scores.

        The factor is -1 if lower scores predict the positive class, and otherwise 1.
        """
        return -1 if self.units.is_lower_positive else 1

    def find_cutoffs(
        self, class_name: str, stored_thresholds: FloatArray, rate_sums: FloatArray | None = None
    ) -> Cutoffs:
        """Convert `stored_thresholds` to the scale of the model's scores, with rounding bounds.

        `stored_thresholds` are thresholds for the class `class_name`, from a version's tables or
        manifest. Any number between a threshold's two bounds predicts the same rows positive. If
        the scores were not loaded, both bounds equal the converted threshold. All results are
        negated if lower scores are positive.

        Logit thresholds are stored as probabilities, so all large logits are stored as 1. If
        `rate_sums` is passed, the original logits are recovered from it. `rate_sums` holds the true
        positive rate plus the false positive rate at each threshold.
        """
        exact = self.sign * self.units.convert_thresholds(stored_thresholds)
        sample = self._sample
        if sample is None:
            return Cutoffs(exact, exact, exact)
        class_index = sample.classes.index(class_name)
        sorted_scores = np.sort(
            sample.ranking_scores[:, sample.ranked_class_indices.index(class_index)]
        )
        order_sign = -1 if sample.scale == "reversed" else 1
        comparable_scores = order_sign * sample.to_user_scale(sorted_scores)
        with np.errstate(over="ignore"):  # in the scores' precision, as in `Sample.apply_threshold`
            targets = (order_sign * stored_thresholds).astype(comparable_scores.dtype)
        start_indices = comparable_scores.searchsorted(targets)
        scores = (sorted_scores if self.units.is_logit else comparable_scores).astype(float)
        if self.units.is_logit and rate_sums is not None and len(scores):
            end_indices = comparable_scores.searchsorted(targets, "right")
            match_mask = start_indices < end_indices
            start_indices[match_mask] = _find_by_rate_sum(
                sample,
                class_index,
                rate_sums[match_mask],
                start_indices[match_mask],
                end_indices[match_mask],
            )
            exact[match_mask] = scores[start_indices[match_mask]]
        padded_scores = np.concatenate([[-np.inf], scores, [np.inf]])
        highest_excluded = padded_scores[start_indices]
        lowest_included = padded_scores[start_indices + 1]
        # The midpoint leaves a margin for scores that the user holds in single precision.
        with np.errstate(invalid="ignore"):
            lower_bound = np.where(np.isinf(exact), exact, highest_excluded / 2 + exact / 2)
        upper_bound = np.where(
            np.isfinite(lowest_included), np.maximum(lowest_included, exact), exact
        )
        return Cutoffs(exact, lower_bound, upper_bound)


def _find_by_rate_sum(
    sample: Sample, class_index: int, rate_sums: FloatArray, start: IntArray, end: IntArray
) -> IntArray:
    """Find the threshold whose true plus false positive rate is closest to each of `rate_sums`.

    The rates are those of the class `class_index` in `sample`. Each threshold is returned as an
    index into that class's scores, sorted in ascending order. For `rate_sums[i]`, the index is
    clipped to the range from `start[i]` to `end[i] - 1`, and is then moved to the first of any tied
    scores. If `rate_sums[i]` is NaN, `start[i]` is used.
    """
    scores = sample.ranking_scores[:, sample.ranked_class_indices.index(class_index)]
    order = np.argsort(scores)
    positive_mask = sample.get_class_mask(class_index)[order]
    weights = sample.get_row_weights(class_index)
    weights = np.ones(len(order)) if weights is None else weights[order]
    with np.errstate(invalid="ignore", divide="ignore"):
        totals = np.where(
            positive_mask, weights[positive_mask].sum(), weights[~positive_mask].sum()
        )
        # For each index, the rate sum of the rows before it: 2 minus that of the selected rows.
        excluded_sums = np.append(0, np.cumsum(weights / totals))
    midpoints = (excluded_sums[:-1] + excluded_sums[1:]) / 2
    indices = np.where(np.isnan(rate_sums), start, midpoints.searchsorted(2 - rate_sums))
    sorted_scores = scores[order]
    return sorted_scores.searchsorted(sorted_scores[np.clip(indices, start, end - 1)])
