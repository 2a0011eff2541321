"""Formatting of numbers for the HTML report and for a paper, and the scale of inline charts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from rocflow.records import Estimate

DASH = "\N{EN DASH}"
MINUS = "\N{MINUS SIGN}"


def _choose_decimal_count(estimate: Estimate) -> int:
    """Return the number of decimal places with which to display `estimate`.

    The number depends on the largest finite absolute value among `value`, `low` and `high`. The
    result is 4 if that magnitude is nonzero and below 0.01, 1 if the magnitude is at least 100, and
    otherwise 3.
    """
    values = (estimate.value, estimate.low, estimate.high)
    magnitude = max((abs(value) for value in values if math.isfinite(value)), default=0)
    if 0 < magnitude < 0.01:
        return 4
    return 3 if magnitude < 100 else 1


def format_number(value: float, decimal_count: int = 3, is_signed: bool = False) -> str:
    """Format `value` with `decimal_count` decimal places, or as an en dash if `value` is NaN.

    If `is_signed`, a value that is positive after rounding gets a plus sign.
    """
    if math.isnan(value):
        return DASH
    text = f"{value:z,.{decimal_count}f}".replace("-", MINUS).replace("inf", "∞")
    return f"+{text}" if is_signed and round(value, decimal_count) > 0 else text


def format_value(estimate: Estimate, is_signed: bool = False) -> str:
    """Format `estimate.value` with the same number of decimals that `format_interval` uses.

    NaN gives a dash. `is_signed` adds a plus sign to a positive value.
    """
    return format_number(estimate.value, _choose_decimal_count(estimate), is_signed)


def format_interval(estimate: Estimate, is_signed: bool = False) -> str:
    """Format the confidence interval of `estimate` in parentheses, as "(LOW to HIGH)".

    An en dash replaces " to ", unless `is_signed` is True or the lower bound is negative. If
    `is_signed`, positive bounds get a plus sign. Returns "" if the lower bound is NaN.
    """
    if math.isnan(estimate.low):
        return ""
    decimal_count = _choose_decimal_count(estimate)
    low = format_number(estimate.low, decimal_count, is_signed)
    high = format_number(estimate.high, decimal_count, is_signed)
    separator = " to " if is_signed or estimate.low < 0 else DASH
    return f"({low}{separator}{high})"


def format_p_value(p_value: float) -> str:
    """Format `p_value` with three decimals, as "<0.001" below 0.001, or as a dash if NaN."""
    return "<0.001" if p_value < 0.001 else format_number(p_value)


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Return `count` followed by `noun` if `count` is 1, or else by `plural`.

    `plural` defaults to `noun` + "s".
    """
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or noun + 's'}"


def format_tick(value: float) -> str:
    """Format `value` as the label of an axis tick, with up to four significant digits."""
    return f"{value:z.4g}".replace("-", MINUS)


def format_timestamp(iso_timestamp: str) -> str:
    """Format the ISO 8601 time `iso_timestamp` as "YYYY-MM-DD HH:MM:SS UTC".

    The time must already be in UTC, because no time zone conversion is applied.
    """
    return f"{datetime.fromisoformat(iso_timestamp):%Y-%m-%d %H:%M:%S} UTC"


@dataclass(frozen=True)
class ChartScale:
    """The value range of a small inline chart."""

    low: float
    high: float

    @classmethod
    def from_estimates(cls, estimates: Iterable[Estimate], *reference_values: float) -> ChartScale:
        """Return an axis range that contains `estimates` and their confidence intervals.

        `reference_values` are further numbers that the range must contain, such as 0 for a chart of
        differences. The limits are rounded outwards to multiples of a power of ten. Non-finite
        numbers are ignored, and the range is 0 to 1 if no number is finite.
        """
        values = list(reference_values)
        for estimate in estimates:
            values += [estimate.value, estimate.low, estimate.high]
        finite_values = [value for value in values if math.isfinite(value)]
        min_value = min(finite_values, default=0)
        max_value = max(finite_values, default=1)
        step = 10 ** math.floor(math.log10(max(max_value - min_value, 0.002) / 2))
        low = math.floor(min_value / step + 1e-9) * step
        high = math.ceil(max_value / step - 1e-9) * step
        return cls(min(low, high - step), high)

    def to_percent(self, value: float) -> float:
        """Map `value` linearly to a percentage, with 0 at `self.low` and 100 at `self.high`.

        The result is clamped to the range 0 to 100, and rounded to one decimal place.
        """
        return round(min(100, max(0, 100 * (value - self.low) / (self.high - self.low))), 1)
