"""One model's ROC and precision-recall plots."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from rocflow.figures.axes import draw_message, draw_polygon, draw_reference_line, set_unit_square
from rocflow.figures.curves import PRECISION_RECALL, ROC, compute_prevalence, extract_headline_curve
from rocflow.figures.lines import (
    draw_class_curves,
    draw_positive_class_curve,
    format_legend_title,
    simplify_curve,
)
from rocflow.figures.palette import PRIMARY_COLOUR, get_colour
from rocflow.records import ScoreLayout, Table


def setup_roc_axes(ax: Axes) -> None:
    """Configure `ax` for ROC curves, and draw the chance diagonal."""
    set_unit_square(
        ax, "False positive rate (1 \N{MINUS SIGN} specificity)", "True positive rate (sensitivity)"
    )
    draw_reference_line(ax, (0, 1), (0, 1), "chance")


def _draw_confidence_band(ax: Axes, roc_table: Table, colour: str) -> None:
    """Shade the area between the `tpr_low` and `tpr_high` columns of `roc_table` in `colour`.

    Those columns are the confidence bounds of the true positive rate. Nothing is drawn if any
    `tpr_low` value is not finite.
    """
    if not np.isfinite(roc_table["tpr_low"]).all():
        return
    lower_edge = simplify_curve(roc_table["fpr"], roc_table["tpr_low"], grid_size=150)
    upper_edge = simplify_curve(roc_table["fpr"], roc_table["tpr_high"], grid_size=150)
    x, y = np.hstack([lower_edge, upper_edge[:, ::-1]])
    draw_polygon(ax, x, y, color=colour, alpha=0.14, linewidth=0, gid="band")


def draw_roc(ax: Axes, tables: Mapping[str, Table], layout: ScoreLayout, confidence: float) -> str:
    """Draw one model's ROC curves and the chance diagonal on `ax`, and return the legend title.

    `tables` holds the model's result tables by name. If `layout` is binary, the positive class's
    curve is drawn, with its confidence band if `tables` has one. Otherwise `draw_class_curves`
    draws the per-class and average curves. If the headline AUC is undefined, a message on the plot
    says that positive and negative rows are needed. `confidence` is the level, such as 0.95, that
    the legend title states.
    """
    # A user may draw several results on the same axes; each then gets a different colour.
    existing_curve_count = len(ax.get_legend_handles_labels()[0])
    setup_roc_axes(ax)
    curve = extract_headline_curve(tables, ROC, layout.positive_name)
    if not len(curve.x):
        draw_message(ax, "No curve: it needs positive and negative rows")
    if layout.positive is None:
        return draw_class_curves(ax, tables, ROC, confidence)
    curve_colour = get_colour(existing_curve_count) if existing_curve_count else PRIMARY_COLOUR
    draw_positive_class_curve(ax, ROC, curve, curve_colour)
    if len(curve.x):
        _draw_confidence_band(ax, tables["roc"], curve_colour)
    return format_legend_title(ROC, confidence, curve)


def setup_precision_recall_axes(ax: Axes, prevalence: float, is_pooled: bool) -> None:
    """Configure `ax` for precision-recall curves, and draw a horizontal line at `prevalence`.

    `prevalence` is the fraction of positives, from 0 to 1. If `is_pooled`, the line's legend label
    ends with "all classes pooled".
    """
    set_unit_square(ax, "Recall (sensitivity)", "Precision")
    label = f"prevalence {prevalence:.3g}" + (", all classes pooled" if is_pooled else "")
    draw_reference_line(ax, (0, 1), (prevalence, prevalence), "prevalence", label)


def draw_precision_recall(
    ax: Axes, tables: Mapping[str, Table], layout: ScoreLayout, confidence: float
) -> str:
    """Draw one model's precision-recall curves on `ax`, and return the legend title.

    `tables` holds the model's result tables by name. If `layout` is binary, the positive class's
    curve is drawn. Otherwise `draw_class_curves` draws the per-class and average curves. A dashed
    line marks the fraction of positives. `confidence` is the level, such as 0.95, that the legend
    title states.
    """
    if layout.positive is None:
        title = draw_class_curves(ax, tables, PRECISION_RECALL, confidence)
    else:
        curve = extract_headline_curve(tables, PRECISION_RECALL, layout.positive_name)
        draw_positive_class_curve(ax, PRECISION_RECALL, curve, PRIMARY_COLOUR)
        title = format_legend_title(PRECISION_RECALL, confidence, curve)
    setup_precision_recall_axes(ax, compute_prevalence(tables), is_pooled=layout.positive is None)
    return title
