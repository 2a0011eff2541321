"""Conversion of stored thresholds to the units of a model's scores, and their formatting."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from rocflow.records import FloatArray, ScoreLayout
from rocflow.stats.logits import compute_sigmoid

GREATER_OR_EQUAL = "\N{GREATER-THAN OR EQUAL TO}"
LESS_OR_EQUAL = "\N{LESS-THAN OR EQUAL TO}"
ARGMAX_RULE = "the class with the largest score"  # the one rule that has no threshold


@dataclass(frozen=True)
class ScoreUnits:
    """The quantity that a user compares with a threshold, and how stored thresholds map to it."""

    name: str
    is_lower_positive: bool = False  # a row is positive at or below the threshold
    is_logit: bool = False  # the tables store the threshold as a probability
    is_negated: bool = False  # the score column is that of the negative class

    @property
    def operator(self) -> str:
        """The operator in "score OPERATOR threshold" for a positive prediction: "≥" or "≤"."""
        return LESS_OR_EQUAL if self.is_lower_positive else GREATER_OR_EQUAL

    def convert_thresholds(self, stored_thresholds: FloatArray) -> FloatArray:
        """Convert `stored_thresholds` from a version's tables to the scale of the model's scores.

        If `is_logit`, the stored probabilities become logits, lowered slightly so that a row
        exactly at the threshold stays positive. If `is_negated`, the result is negated.
        """
        values = np.asarray(stored_thresholds, dtype=float)
        if self.is_logit:
            # Subtract two ULPs for the sigmoid's rounding, so the row at the threshold is selected.
            probabilities = np.nextafter(np.nextafter(values, 0), 0)
            with np.errstate(divide="ignore", invalid="ignore"):
                logits = np.log(probabilities) - np.log1p(-probabilities)
            values = np.where(np.isinf(values), values, logits - 1e-12)
        return -values if self.is_negated else values


def get_score_units(layout: ScoreLayout) -> ScoreUnits:
    """Return the quantity that a user compares with a threshold, for scores with this `layout`.

    The quantity is a probability, a logit, a plain score, a softmax probability, or the difference
    between two columns of scores or logits. The returned `ScoreUnits` also states whether values
    above or below the threshold are predicted positive.
    """
    if layout.direction == "lower":
        return ScoreUnits("score", is_lower_positive=True)
    if layout.difference:
        return ScoreUnits("difference of scores")
    if layout.output == "probabilities":
        return ScoreUnits("probability")
    is_negated = layout.positive is not None and layout.columns[layout.positive] is None
    if layout.output == "scores":
        return ScoreUnits("score", is_lower_positive=is_negated, is_negated=is_negated)
    if None in layout.columns or (layout.positive is None and layout.thresholds):
        return ScoreUnits(
            "logit", is_lower_positive=is_negated, is_logit=True, is_negated=is_negated
        )
    if layout.positive is not None:
        return ScoreUnits("difference of logits", is_logit=True)
    return ScoreUnits("softmax probability")


def round_down_within(values: FloatArray, lower_bounds: FloatArray) -> FloatArray:
    """Return a copy of `values` with each value rounded down to as few decimals as possible.

    A rounded value must stay above the corresponding element of `lower_bounds`. It must also change
    by less than 0.1% of the distance from the value to 0 or to 1, whichever is nearer. A value is
    returned unchanged if no rounding meets both conditions, or if the value is not finite.
    """
    rounded = values.copy()
    pending_indices = np.flatnonzero(np.abs(values) < 1e15)
    for decimal_count in range(23):  # 1e22 is the largest exact power of ten in float64
        exact = values[pending_indices]
        # Probabilities cluster near 1, where the significant digits are those after the nines.
        max_error = 1e-3 * np.minimum(abs(exact), abs(1 - exact))
        floor = np.fmax(lower_bounds[pending_indices], exact - max_error)
        scale = 10.0**decimal_count
        scaled = np.round(exact * scale)
        candidates = (scaled - (scaled / scale > exact)) / scale
        accepted_mask = (candidates == exact) | ((floor < candidates) & (candidates < exact))
        rounded[pending_indices[accepted_mask]] = candidates[accepted_mask]
        pending_indices = pending_indices[~accepted_mask]
    return rounded


def format_threshold(value: float) -> str:
    """Format `value` with all its digits and an ASCII minus sign, for pasting into code.

    A trailing ".0" is dropped. Infinity is formatted as "∞", and NaN as a dash.
    """
    return repr(value + 0.0).removesuffix(".0").replace("inf", "∞").replace("nan", "\N{EN DASH}")


def _format_inequality(units: ScoreUnits, value: float, lower_bound: float) -> str:
    """Format the threshold `value` as an inequality in `units`, such as "score ≥ 0.25".

    `value` is rounded down, or up if `units.is_lower_positive`, so that a score equal to `value` is
    still predicted positive. About five significant digits are kept, or more if the rounded
    threshold would otherwise not exceed `lower_bound`. If `units.is_lower_positive`, the negated
    threshold is compared with `lower_bound`.
    """
    sign = -1 if units.is_lower_positive else 1
    exact = np.array([sign * value])
    with np.errstate(invalid="ignore"):
        five_digit_bound = exact - 2e-5 * np.minimum(abs(exact), abs(1 - exact))
        (rounded,) = round_down_within(exact, np.fmax(five_digit_bound, lower_bound))
    return f"{units.name} {units.operator} {format_threshold(sign * float(rounded))}"


def format_condition(layout: ScoreLayout, threshold: float, lower_bound: float = np.inf) -> str:
    """Format the condition for a positive prediction, such as "probability ≥ 0.5".

    `threshold` is the value that a version's manifest or tables store. For logits that value is a
    probability, and the equivalent logit condition follows in parentheses.

    The displayed threshold is rounded, but stays above `lower_bound`, so that the same rows are
    predicted positive. `lower_bound` is on the scale of the model's scores. If lower scores are
    positive, the negated threshold is compared with `lower_bound`. The default, infinity, disables
    rounding.
    """
    units = get_score_units(layout)
    if units.is_logit and threshold == 0.5:
        score_threshold = 0.0
    else:
        score_threshold = float(units.convert_thresholds(np.array(threshold)))
    score_condition = _format_inequality(units, score_threshold, lower_bound)
    if not units.is_logit:
        return score_condition
    probability_bound = float(compute_sigmoid(np.array(lower_bound)))
    probability_units = ScoreUnits("probability")
    probability_condition = _format_inequality(probability_units, threshold, probability_bound)
    return f"{probability_condition} ({score_condition})"


def merge_part_thresholds(
    layout: ScoreLayout, thresholds_by_part: Iterable[tuple[float, ...] | None]
) -> ScoreLayout:
    """Return a copy of `layout` whose `thresholds` are the distinct values in `thresholds_by_part`.

    `thresholds_by_part` has the decision thresholds, or None, of each fold's or seed's model. The
    copy is only for display. `layout` itself is returned if it is not binary, or if there are fewer
    than two distinct values.
    """
    distinct_thresholds = dict.fromkeys(
        value for thresholds in thresholds_by_part for value in thresholds or ()
    )
    if layout.positive is None or len(distinct_thresholds) < 2:
        return layout
    return replace(layout, thresholds=tuple(distinct_thresholds))


def format_decision_rule(layout: ScoreLayout, lower_bound: float = np.inf) -> str | None:
    """Describe how scores with this `layout` are converted to predicted classes.

    If `layout` has one distinct threshold, the result is a condition such as "probability ≥ 0.5".
    `format_condition` formats that condition, and uses `lower_bound` to limit the rounding. If
    `layout` has several distinct thresholds, the result is "each label's own threshold" for
    multi-label data, and "each fitted model's own threshold" for binary data.

    If `layout` has no threshold, the result is:

    - None for a single column of scores, because no class can be predicted.
    - "probability > 0.5" for two columns of binary probabilities or logits.
    - `ARGMAX_RULE` in every other case.
    """
    if layout.thresholds is None:
        if None in layout.columns:
            return None
        if layout.positive is not None and layout.output != "scores":
            return "probability > 0.5"
        return ARGMAX_RULE
    if len(set(layout.thresholds)) > 1:
        return f"each {'label' if layout.positive is None else 'fitted model'}'s own threshold"
    return format_condition(layout, layout.thresholds[0], lower_bound)
