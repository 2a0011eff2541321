"""The subset of one version's tables that the report shows.

The full tables are too large to hold in memory for every model.
"""

from dataclasses import dataclass

import numpy as np

from rocflow.figures.curves import AVERAGES, PRECISION_RECALL, ROC, CurveType
from rocflow.figures.model_comparison import ModelCurves, extract_model_curves
from rocflow.figures.thresholds import ScoreUnits
from rocflow.records import Estimate, ScoreLayout, Table
from rocflow.report.cutoffs import CutoffFinder
from rocflow.report.operating_points import (
    OperatingPoint,
    SliderData,
    build_operating_points,
    build_slider_data,
)
from rocflow.report.slices import (
    SliceResult,
    build_slice_results,
    find_headline_row_indices,
    get_estimate,
)
from rocflow.store.version import Version

_WORST_CLASS_COUNT = 5
SLICE_METRICS = ("roc_auc", "average_precision", "accuracy", "recall", "specificity", "precision")
# These two totals are divided among a run's models, which bounds the size of the page.
_MAX_SLIDER_POINTS = 20_000
_MAX_OPERATING_CLASSES = 300
_MAX_MODEL_OPERATING_CLASSES = 20
# Scores that are read to round thresholds, in total and per model. Above that, none is rounded.
_MAX_SCORE_COUNT = 20_000_000
_MAX_MODEL_SCORE_COUNT = 2_000_000


@dataclass(frozen=True)
class ClassResult:
    """One class's one-vs-rest AUC and its number of positive rows."""

    name: str
    auc: Estimate
    positive_count: int


@dataclass(frozen=True)
class ModelDetails:
    """The curves, slices and operating points that the report shows for one model."""

    curves: ModelCurves
    units: ScoreUnits
    part_estimates: dict[str, Estimate]  # the ranking metric, by slice name such as "fold=0"
    worst_classes: list[ClassResult]  # lowest AUC first; empty if there is a positive class
    slices: list[SliceResult]
    operating_points: list[OperatingPoint]
    slider: SliderData | None
    threshold_lower_bound: float  # for rounding the decision threshold; see `format_condition`
    interval_methods: frozenset[str]  # `method` values of the metrics over all rows


def _rank_classes_by_auc(metrics: Table) -> list[ClassResult]:
    """Return the classes that have a defined AUC in `metrics`, lowest AUC first."""
    auc_mask = (metrics["metric"] == "roc_auc") & (metrics["slice"] == "")
    auc_mask &= (metrics["class"] != "") & ~np.isnan(metrics["value"])
    class_results = [
        ClassResult(
            name=metrics["class"][row_index],
            auc=get_estimate(metrics, row_index),
            positive_count=int(metrics["positives"][row_index]),
        )
        for row_index in np.flatnonzero(auc_mask).tolist()
    ]
    return sorted(class_results, key=lambda result: result.auc.value)


def _read_average_curve(version: Version, curve_type: CurveType) -> Table:
    """Read the macro-average curve of `curve_type` from its CSV file in `version`.

    The returned table has the columns "average", `curve_type.x_column` and `curve_type.y_column`.
    For speed, the per-class rows of the file are not parsed.
    """
    path = version.get_verified_path(f"{curve_type.table_name}.csv")
    header, *lines = path.read_text("utf-8").split("\n")
    column_names = header.split(",")
    average = AVERAGES[0]
    rows = [line.split(",") for line in lines if line.startswith(f"{average},,")]
    table: Table = {"average": np.full(len(rows), average, dtype=object)}
    for name in (curve_type.x_column, curve_type.y_column):
        column_index = column_names.index(name)
        table[name] = np.array([row[column_index] for row in rows], dtype=float)
    return table


def _read_tables(version: Version) -> dict[str, Table]:
    """Read the metrics, operating point, distribution and curve tables of `version`, by name.

    A table that `version` lacks is omitted. If there is no positive class, only the macro-average
    rows of the ROC and precision-recall tables are read. Those tables are still read in full if a
    class name has an unprintable character, because a CSV row may then span several lines.
    """
    layout = version.manifest.layout
    # Each line of a CSV file is one row, unless a class name contains a line break.
    can_filter_lines = layout.positive_name is None and "".join(layout.classes).isprintable()
    curve_types = {curve_type.table_name: curve_type for curve_type in (ROC, PRECISION_RECALL)}
    tables = {}
    for name in ("metrics", "operating_points", "distribution", *curve_types):
        if name not in version.table_names:
            continue
        if can_filter_lines and name in curve_types:
            tables[name] = _read_average_curve(version, curve_types[name])
        else:
            tables[name] = version.load_table(name)
    return tables


def _find_threshold_lower_bound(layout: ScoreLayout, finder: CutoffFinder) -> float:
    """Return how far the decision threshold of `layout` may be rounded down for display.

    Any number above the returned bound, up to the threshold, predicts the same rows positive. The
    bound is on the scale of the model's scores, and is negated if lower scores are positive.
    `finder` supplies the scores. If `layout` has no threshold or several distinct thresholds, the
    result is infinity, which disables rounding.
    """
    if not layout.thresholds or len(set(layout.thresholds)) > 1:
        return np.inf
    classes = layout.classes if layout.positive is None else [layout.classes[layout.positive]]
    stored_thresholds = np.array(layout.thresholds[:1], dtype=float)
    return max(
        float(finder.find_cutoffs(name, stored_thresholds).lower_bound[0]) for name in classes
    )


def load_model_details(version: Version, rank_by: str, model_count: int) -> ModelDetails:
    """Read the curves, slices and operating points of `version` that report.html shows.

    `rank_by` is the name of the metric that ranks the models. `model_count` is the number of models
    whose details are loaded for the report. Three limits for the whole report are divided by
    `model_count`:

    - The number of positions on the interactive threshold sliders.
    - The number of classes with operating points. The classes with the lowest AUC are kept.
    - The number of scores that are read to determine how far thresholds may be rounded.

    `ModelDetails.slider` is None unless the model is binary, has one part, and has a defined ROC
    curve.
    """
    tables = _read_tables(version)
    metrics = tables["metrics"]
    manifest = version.manifest
    positive_class = manifest.layout.positive_name
    curves = extract_model_curves(tables, positive_class)
    finder = CutoffFinder(version, min(_MAX_SCORE_COUNT // model_count, _MAX_MODEL_SCORE_COUNT))

    class_results = []
    if positive_class is None:
        class_results = _rank_classes_by_auc(metrics)
        classes_per_model = max(1, _MAX_OPERATING_CLASSES // model_count)
        max_class_count = min(_MAX_MODEL_OPERATING_CLASSES, classes_per_model)
        operating_classes = [result.name for result in class_results[:max_class_count]]
    else:
        operating_classes = [positive_class]
    operating_points = []
    if "operating_points" in tables:
        operating_points = build_operating_points(
            tables["operating_points"], operating_classes, finder
        )

    slider = None
    # The mean curve of several parts has no thresholds, so it cannot have a slider.
    is_single_binary_part = manifest.layout.positive is not None and len(manifest.parts) == 1
    if is_single_binary_part and len(curves.by_type[ROC].x) > 0:
        max_stop_count = _MAX_SLIDER_POINTS // model_count
        slider = build_slider_data(
            tables["roc"], operating_classes[0], operating_points, finder, max_stop_count
        )

    ranking_row_indices = find_headline_row_indices(version, metrics, rank_by)
    part_estimates = {
        name: get_estimate(metrics, ranking_row_indices.get(name))
        for part in manifest.parts
        for name in part.id.slice_names
    }
    slice_metrics = list(dict.fromkeys([rank_by, *SLICE_METRICS]))
    return ModelDetails(
        curves=curves,
        units=finder.units,
        part_estimates=part_estimates,
        worst_classes=class_results[:_WORST_CLASS_COUNT],
        slices=build_slice_results(version, metrics, slice_metrics),
        operating_points=operating_points,
        slider=slider,
        threshold_lower_bound=_find_threshold_lower_bound(manifest.layout, finder),
        interval_methods=frozenset(metrics["method"][metrics["slice"] == ""]) - {""},
    )
