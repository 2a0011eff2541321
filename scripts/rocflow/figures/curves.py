"""Extraction of ROC and precision-recall curves, with their areas, from an evaluation's tables."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rocflow.records import Estimate, FloatArray, Table

AVERAGES = ("macro", "micro")  # the first is the headline curve of a multiclass model

Points = tuple[FloatArray, FloatArray]


@dataclass(frozen=True)
class CurveType:
    """The table, columns and area metric that define a type of curve: ROC or precision-recall."""

    heading: str
    table_name: str
    x_column: str
    y_column: str
    area_metric: str  # name of the metric that is the area under the curve
    area_label: str
    is_stepped: bool


ROC = CurveType("ROC", "roc", "fpr", "tpr", "roc_auc", "AUC", is_stepped=False)
PRECISION_RECALL = CurveType(
    "Precision and recall",
    "precision_recall",
    "recall",
    "precision",
    "average_precision",
    "Average precision",
    is_stepped=True,
)


@dataclass(frozen=True)
class Curve:
    """The points, area and row counts of one class's or average's curve.

    `x` and `y` are empty if the curve is undefined.
    """

    name: str
    x: FloatArray
    y: FloatArray
    area: Estimate
    row_count: int
    positive_count: int | None  # None for an average
    part_curves: tuple[Points, ...] = ()  # one per fold and seed, if this curve is their mean
    is_weighted: bool = False


def _find_area_row_indices(
    metrics: Table, curve_type: CurveType, group_column: str
) -> dict[str, int]:
    """Find the rows of the `metrics` table that hold the area under a curve of `curve_type`.

    `group_column` is "class" or "average". The result maps each name in that column, such as a
    class name or "macro", to a row index. Rows that describe a slice are ignored.
    """
    area_mask = (metrics["metric"] == curve_type.area_metric) & (metrics["slice"] == "")
    area_mask &= metrics[group_column] != ""
    return {metrics[group_column][index]: index for index in np.flatnonzero(area_mask).tolist()}


def _compute_step_points(recall: FloatArray, precision: FloatArray) -> Points:
    """Return the (recall, precision) points of the step function whose area is average precision.

    Only the points at which `recall` increases are kept, preceded by a point at recall 0.
    """
    gain_indices = np.flatnonzero(np.diff(recall, prepend=0) > 0)
    return np.append(0, recall[gain_indices]), precision[np.append(gain_indices[:1], gain_indices)]


def _iter_curve_points(
    table: Table, curve_type: CurveType, *key_columns: str
) -> Iterator[tuple[str, Points]]:
    """Yield (name, (x coordinates, y coordinates)) for each curve of `curve_type` in `table`.

    A curve is a run of consecutive rows that have equal values in the columns `key_columns`. The
    curve's name is the value in the first of those columns. Curves with an empty name are skipped.
    A precision-recall curve is reduced by `_compute_step_points`.
    """
    names = table.get(key_columns[0], ())
    if not len(names):
        return
    boundary_mask = np.any([table[key][1:] != table[key][:-1] for key in key_columns], axis=0)
    for start, end in pairwise([0, *(np.flatnonzero(boundary_mask) + 1), len(names)]):
        if not names[start]:
            continue
        # Copy the slices, so that a reference to one curve does not retain the entire table.
        x = table[curve_type.x_column][start:end].copy()
        y = table[curve_type.y_column][start:end].copy()
        points = _compute_step_points(x, y) if curve_type.is_stepped else (x, y)
        yield names[start], points


def extract_curves(
    group_column: str, tables: Mapping[str, Table], curve_type: CurveType
) -> dict[str, Curve]:
    """Return the curves of `curve_type` from a model's result `tables`, by curve name.

    If `group_column` is "class", there is a curve for each class name. If it is "average", the
    curves are "macro" and "micro". The order is that of `tables["metrics"]`. `Curve.x` and
    `Curve.y` are empty for a curve whose area is NaN or that has no stored points.
    """
    metrics = tables["metrics"]
    curve_table = tables.get(curve_type.table_name, {})
    points_by_name = dict(_iter_curve_points(curve_table, curve_type, group_column))
    part_table = tables.get(f"{curve_type.table_name}_parts", {})
    part_curves: dict[str, list[Points]] = {}
    for name, points in _iter_curve_points(part_table, curve_type, group_column, "part"):
        part_curves.setdefault(name, []).append(points)

    curves = {}
    has_weights = is_weighted(tables)
    for name, row_index in _find_area_row_indices(metrics, curve_type, group_column).items():
        area = Estimate(*(float(metrics[key][row_index]) for key in ("value", "se", "low", "high")))
        is_defined = name in points_by_name and not math.isnan(area.value)
        x, y = points_by_name[name] if is_defined else (np.empty(0), np.empty(0))
        positive_count = int(metrics["positives"][row_index]) if group_column == "class" else None
        curves[name] = Curve(
            name=name,
            x=x,
            y=y,
            area=area,
            row_count=int(metrics["rows"][row_index]),
            positive_count=positive_count,
            part_curves=tuple(part_curves.get(name, ())),
            is_weighted=has_weights,
        )
    return curves


def extract_headline_curve(
    tables: Mapping[str, Table], curve_type: CurveType, positive_class: str | None
) -> Curve:
    """Return the `curve_type` curve of `positive_class` from a model's result `tables`.

    If `positive_class` is None, the macro-average curve is returned.
    """
    if positive_class is None:
        return extract_curves("average", tables, curve_type)[AVERAGES[0]]
    return extract_curves("class", tables, curve_type)[positive_class]


def is_weighted(tables: Mapping[str, Table]) -> bool:
    """Return whether the metrics in a model's result `tables` used sampling weights."""
    return any("weighted" in method for method in set(tables["metrics"]["method"]))


def compute_prevalence(tables: Mapping[str, Table]) -> float:
    """Return the fraction of positives, which is the precision of a random classifier.

    The fraction is computed from `tables["distribution"]`, so any sampling weights apply. For a
    model that is not binary, the fraction is over all (row, class) pairs.
    """
    counts = tables["distribution"]["count"]
    positive_mask = tables["distribution"]["outcome"] == "positive"
    return float(counts[positive_mask].sum() / counts.sum())
