"""Operating points and the data of the threshold slider, in the units of the model's scores."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from rocflow.figures.thresholds import round_down_within
from rocflow.records import Estimate, Table
from rocflow.report.cutoffs import CutoffFinder
from rocflow.stats.logits import compute_sigmoid

RATE_LABELS = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
}


@dataclass(frozen=True)
class OperatingPoint:
    """One class's threshold for a `rule` such as "sensitivity>=0.9", and the rates it gives."""

    rule: str
    class_name: str
    stored_threshold: float  # as in operating_points.csv
    threshold: float  # in the units of the model's scores, rounded
    strictest_threshold: float  # in those units, the strictest that selects the same rows
    probability: float  # for logits: `stored_threshold`, rounded like `threshold`
    rates: dict[str, Estimate]

    @property
    def rule_text(self) -> str:
        """The criterion that selected the threshold, for display, such as "sensitivity ≥ 0.9"."""
        return self.rule.replace(">=", " ≥ ").replace("youden", "Youden")


class SliderData(TypedDict):
    """The JSON that slider.js reads for the report's threshold slider.

    Each list has an item for each slider position, ordered from the threshold that predicts no row
    positive to the threshold that predicts all rows positive.
    """

    unit: str
    is_lower_positive: bool
    is_logit: bool  # the CSV files store the thresholds as probabilities
    thresholds: list[float | None]  # None for an infinite threshold
    strictest_thresholds: list[float | None]  # that give the same counts
    tp: list[float]
    fp: list[float]


def build_operating_points(
    table: Table, class_names: Sequence[str], finder: CutoffFinder
) -> list[OperatingPoint]:
    """Convert a version's operating_points `table` to a list of `OperatingPoint` objects.

    There is one object for each of `class_names` and each rule in `table`, such as
    "sensitivity>=0.9". `finder` converts the thresholds to the scale of the model's scores, and
    determines how far they may be rounded.
    """
    return [point for name in class_names for point in _iter_class_points(table, name, finder)]


def _iter_class_points(
    table: Table, class_name: str, finder: CutoffFinder
) -> Iterator[OperatingPoint]:
    thresholds_by_rule: dict[str, float] = {}
    rates_by_rule: dict[str, dict[str, Estimate]] = {}
    for row_index in np.flatnonzero(table["class"] == class_name).tolist():
        rule = table["rule"][row_index]
        thresholds_by_rule[rule] = float(table["threshold"][row_index])
        value, low, high = (float(table[column][row_index]) for column in ("value", "low", "high"))
        rates = rates_by_rule.setdefault(rule, {})
        rates[table["metric"][row_index]] = Estimate(value, math.nan, low, high)
    rate_sums = [
        rates["sensitivity"].value + 1 - rates["specificity"].value
        for rates in rates_by_rule.values()
    ]
    stored_thresholds = np.array([*thresholds_by_rule.values()])
    cutoffs = finder.find_cutoffs(class_name, stored_thresholds, np.array(rate_sums))
    thresholds = finder.sign * cutoffs.round_thresholds()
    strictest_thresholds = finder.sign * cutoffs.upper_bound
    probabilities = round_down_within(stored_thresholds, compute_sigmoid(cutoffs.lower_bound))
    for index, (rule, stored_threshold) in enumerate(thresholds_by_rule.items()):
        yield OperatingPoint(
            rule=rule,
            class_name=class_name,
            stored_threshold=stored_threshold,
            threshold=float(thresholds[index]),
            strictest_threshold=float(strictest_thresholds[index]),
            probability=float(probabilities[index]),
            rates=rates_by_rule[rule],
        )


def build_slider_data(
    roc_table: Table,
    class_name: str,
    operating_points: Sequence[OperatingPoint],
    finder: CutoffFinder,
    max_stop_count: int,
) -> SliderData:
    """Build the data for report.html's interactive threshold slider of a binary model.

    Each slider position has a threshold, a true positive count and a false positive count. The
    positions are the points in `roc_table`, plus the `operating_points` that are not NaN.
    `class_name` is the positive class. `finder` converts the thresholds to the scale of the model's
    scores.

    If `roc_table` has more than `max_stop_count` points, about `max(max_stop_count, 20)` evenly
    spaced points are kept, plus the point with the highest Youden's index.
    """
    row_indices = np.arange(len(roc_table["tp"]))
    rate_sums = roc_table["fpr"] + roc_table["tpr"]
    if len(row_indices) > max_stop_count:
        target_sums = np.linspace(0, rate_sums[-1], max(max_stop_count, 20))
        youden_index = np.argmax(roc_table["tpr"] - roc_table["fpr"])
        row_indices = np.union1d(np.searchsorted(rate_sums, target_sums), youden_index)
    cutoffs = finder.find_cutoffs(
        class_name, roc_table["threshold"][row_indices], rate_sums[row_indices]
    )

    # A stop (slider position) is keyed by its strictest threshold, to merge equivalent thresholds.
    stops = (finder.sign * cutoffs.upper_bound).tolist()
    rounded_thresholds = (finder.sign * cutoffs.round_thresholds()).tolist()
    thresholds_by_stop = dict(zip(stops, rounded_thresholds, strict=True))
    count_pairs = zip(roc_table["tp"][row_indices], roc_table["fp"][row_indices], strict=True)
    counts_by_stop = dict(zip(stops, count_pairs, strict=True))
    positive_total = roc_table["tp"][-1]
    negative_total = roc_table["fp"][-1]
    for point in operating_points:
        sensitivity = point.rates["sensitivity"].value
        specificity = point.rates["specificity"].value
        if not math.isnan(point.threshold + sensitivity + specificity):
            stop = point.strictest_threshold
            counts_by_stop[stop] = sensitivity * positive_total, (1 - specificity) * negative_total
            thresholds_by_stop[stop] = point.threshold

    units = finder.units
    stops = sorted(counts_by_stop, reverse=not units.is_lower_positive)
    # Keep enough decimals to compute the rates, whatever the scale of the weights.
    decimal_count = max(0, 5 - math.floor(math.log10(min(positive_total, negative_total))))
    counts = np.round([counts_by_stop[stop] for stop in stops], decimal_count).T
    if (counts % 1 == 0).all():
        counts = counts.astype(int)
    tp, fp = counts.tolist()
    return SliderData(
        unit=units.name,
        is_lower_positive=units.is_lower_positive,
        is_logit=units.is_logit,
        thresholds=[thresholds_by_stop[stop] if math.isfinite(stop) else None for stop in stops],
        strictest_thresholds=[stop if math.isfinite(stop) else None for stop in stops],
        tp=tp,
        fp=fp,
    )
