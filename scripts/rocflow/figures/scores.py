"""Plots of one model's score values: calibration, score distributions and the decision curve."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from rocflow.figures.axes import (
    draw_polygon,
    draw_reference_line,
    label_axes,
    set_axis_limits,
    set_unit_square,
)
from rocflow.figures.display_names import format_class_name, shorten_name
from rocflow.figures.palette import MUTED_COLOUR, PRIMARY_COLOUR, REFERENCE_COLOUR
from rocflow.records import ScoreLayout, Table


def _format_positive_class(layout: ScoreLayout) -> str | None:
    """Return the positive class's shortened name, or None if `layout` is not binary."""
    if layout.positive is None:
        return None
    return shorten_name(format_class_name(layout.classes[layout.positive]), 18)


def draw_calibration(
    ax: Axes, tables: Mapping[str, Table], layout: ScoreLayout, confidence: float
) -> None:
    """Draw a reliability diagram of `tables["calibration"]` on `ax`.

    Each probability bin is a marker at (predicted probability, observed frequency), sized by the
    bin's row count. A vertical bar shows the confidence interval of the observed frequency.
    `layout` determines the axis labels. `confidence` is the level, such as 0.95, that the legend
    states.
    """
    bins = tables["calibration"]
    positive_class = _format_positive_class(layout)
    if positive_class is not None:
        set_unit_square(ax, f"Predicted probability of {positive_class}", "Observed share")
    elif "confusion" in tables and not any(tables["confusion"]["class"]):  # not multi-label
        set_unit_square(ax, "Probability of the predicted class", "Share predicted correctly")
    else:
        set_unit_square(ax, "Predicted probability, all labels pooled", "Observed share")
    marker_sizes = 6 + 54 * np.sqrt(bins["rows"] / bins["rows"].max())
    ax.scatter(
        bins["predicted"],
        bins["observed"],
        marker_sizes,
        color=PRIMARY_COLOUR,
        linewidth=0,
        zorder=3,
    )
    interval_segments = np.column_stack(
        [bins["low"], bins["high"], np.full(len(marker_sizes), np.nan)]
    )
    ax.plot(
        bins["predicted"].repeat(3),
        interval_segments.ravel(),
        color=(PRIMARY_COLOUR, 0.25),
        linewidth=2.5,
        solid_capstyle="butt",
        label=f"{100 * confidence:g}% interval; a larger dot holds more rows",
    )
    draw_reference_line(ax, (0, 1), (0, 1), "perfect", "perfect calibration")


def draw_distribution(
    ax: Axes, tables: Mapping[str, Table], layout: ScoreLayout, confidence: float
) -> None:
    """Draw histograms of the negative and the positive rows' scores on `ax`.

    The bins come from `tables["distribution"]`. If `layout` is not binary, one histogram has the
    scores of each row's true classes, and the other has the scores of the remaining classes. Each
    histogram is normalised to sum to 1, so that a rare class remains visible. An empty histogram is
    skipped. `confidence` is unused; `FigureSpec.draw` requires the parameter.
    """
    table = tables["distribution"]
    positive_class = _format_positive_class(layout)
    if positive_class is None:
        labels = ("scores given to wrong classes", "scores given to right classes")
    else:
        labels = (f"rows that are not {positive_class}", f"rows that are {positive_class}")
    colours = (REFERENCE_COLOUR, PRIMARY_COLOUR)
    max_fraction = 0.01
    for outcome, colour, label in zip(("negative", "positive"), colours, labels, strict=True):
        bin_mask = table["outcome"] == outcome
        total = table["count"][bin_mask].sum()
        if not total:
            continue
        fractions = table["count"][bin_mask] / total
        max_fraction = max(max_fraction, fractions.max())
        bin_edges = np.column_stack([table["left"][bin_mask], table["right"][bin_mask]]).ravel()
        x = np.pad(bin_edges, 1, "edge")
        y = np.pad(fractions.repeat(2), 1)
        draw_polygon(ax, x, y, fc=(colour, 0.35), ec=colour, linewidth=1, label=label, gid=outcome)
    min_score = table["left"].min()
    max_score = table["right"].max()
    margin = 0.015 * (max_score - min_score) if max_score != min_score else 0.5
    set_axis_limits(ax, (min_score - margin, max_score + margin), (0, 1.05 * max_fraction))
    x_label = "Score" if layout.output == "scores" else "Predicted probability"
    if layout.direction == "lower":
        x_label += " (lower is positive)"
    label_axes(ax, x_label, "Share")


def draw_decision_curve(
    ax: Axes, tables: Mapping[str, Table], layout: ScoreLayout, confidence: float
) -> None:
    """Draw net benefit against threshold probability on `ax` (Vickers and Elkin's decision curve).

    The values come from `tables["decision"]`. Two reference lines show the net benefit of treating
    every row as positive, and of treating no row as positive. The y axis ends just below zero,
    because a strategy with negative net benefit is never useful. `layout` and `confidence` are
    unused; `FigureSpec.draw` requires the parameters.
    """
    table = tables["decision"]
    max_benefit = max(np.max(table["net_benefit"]), np.max(table["treat_all"]), 0.001)
    set_axis_limits(ax, (0, 1), (-0.2 * max_benefit, 1.08 * max_benefit))
    label_axes(ax, "Threshold probability", "Net benefit")
    ax.plot(
        table["threshold"],
        table["net_benefit"],
        color=PRIMARY_COLOUR,
        lw=1.8,
        label="act on the model",
    )
    draw_reference_line(
        ax, table["threshold"], table["treat_all"], "all", "treat every row as positive"
    )
    ax.plot((0, 1), (0, 0), color=MUTED_COLOUR, linewidth=0.8, label="treat none as positive")
