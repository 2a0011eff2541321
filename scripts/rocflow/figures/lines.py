"""Drawing of ROC and precision-recall curves as labelled lines, background lines or bands."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import pts_to_prestep

from rocflow.figures.curves import AVERAGES, ROC, Curve, CurveType, Points, extract_curves
from rocflow.figures.display_names import (
    estimate_text_width,
    format_class_name,
    shorten_name,
    shorten_names,
)
from rocflow.figures.palette import (
    BACKGROUND_CURVE_COLOUR,
    COLOUR_BLIND_PALETTE,
    MUTED_COLOUR,
    TEXT_COLOUR,
)
from rocflow.records import Estimate, FloatArray, Table

LEGEND_NAME_WIDTH = 28  # in digit widths, after the area and its interval
_MAX_LEGEND_CLASSES = 10
_WORST_CLASS_COUNT = 5  # legend entries if there are more than `_MAX_LEGEND_CLASSES` classes
_MAX_DRAWN_CLASSES = 100  # more are summarised by a percentile band
_MAX_PART_CURVES = 120  # faint curves of folds and seeds on one plot
_AVERAGE_STYLES: dict[str, dict[str, Any]] = {
    "macro": {"color": TEXT_COLOUR, "linewidth": 2.2},
    "micro": {"color": MUTED_COLOUR, "linewidth": 2.2, "linestyle": (0, (2.5, 1))},
}


def format_legend_title(
    curve_type: CurveType, confidence: float, curve: Curve, *details: str
) -> str:
    """Return a legend title such as "AUC (95% interval)" for a plot of `curve_type`.

    `confidence` is the confidence level, such as 0.95. Each of `details` is appended after a comma.
    A further line is added if `curve` uses sampling weights, and another line if `curve` is a mean
    over folds or seeds.
    """
    title = ", ".join([f"{curve_type.area_label} ({100 * confidence:g}% interval)", *details])
    if curve.is_weighted:
        title += "\nWith sampling weights"
    if curve.part_curves:
        title += f"\nThe mean of {len(curve.part_curves)} curves, one for each fold or seed"
    return title


def _format_area(area: Estimate) -> str:
    if math.isnan(area.value):
        return "not defined:"
    interval = "" if math.isnan(area.low) else f" ({area.low:.3f}\N{EN DASH}{area.high:.3f})"
    return f"{area.value:.3f}{interval}"


def simplify_curve(x: FloatArray, y: FloatArray, grid_size: int) -> FloatArray:
    """Downsample the curve with coordinates `x` and `y`, and return a (2, n) array of points.

    The unit square is divided into `grid_size` by `grid_size` cells. The curve's first and last
    points are kept, and so is the last point before the curve leaves each cell.
    """
    points = np.array([x, y])
    cell_exit_mask = np.diff(np.floor(points * grid_size), append=-1).any(axis=0)
    return points[:, cell_exit_mask | (np.arange(len(x)) == 0)]


def compute_polyline(
    curve_type: CurveType, x: FloatArray, y: FloatArray, grid_size: int
) -> FloatArray:
    """Return a (2, n) array of polyline vertices for the curve with coordinates `x` and `y`.

    For a precision-recall `curve_type`, which is a step function, a vertex is inserted at the
    corner of each step. `simplify_curve` then downsamples the vertices on a grid of `grid_size` by
    `grid_size` cells.
    """
    if curve_type.is_stepped:
        x, y = pts_to_prestep(x, y)
    return simplify_curve(x, y, grid_size)


def draw_curve(ax: Axes, curve_type: CurveType, curve: Curve, name: str, **style: Any) -> None:
    """Draw `curve` on `ax` as a line with a legend entry.

    The entry has the area under the curve, any confidence interval of the area, and `name`. `style`
    is passed to `Axes.plot`. A precision-recall curve is downsampled and drawn as steps.
    """
    draw_style = "steps-pre" if curve_type.is_stepped else "default"
    label = f"{_format_area(curve.area)}\u2002{name}"
    # Matplotlib simplifies straight segments, but not a sequence of small steps.
    x, y = simplify_curve(curve.x, curve.y, 200) if curve_type.is_stepped else (curve.x, curve.y)
    ax.plot(x, y, drawstyle=draw_style, label=label, **{"linewidth": 1.4, **style})


def draw_merged_curves(
    ax: Axes, curve_type: CurveType, curves: Iterable[Points], **style: Any
) -> None:
    """Downsample `curves`, and draw them on `ax` as one thin `Line2D` artist.

    Each curve is a pair of x and y coordinate arrays. NaN points separate the curves, so that they
    are not connected. One artist is faster to draw, and gives a smaller file, than an artist for
    each curve. `style` is passed to `Axes.plot`.
    """
    gap = np.full((2, 1), np.nan)
    polylines = (
        np.hstack([compute_polyline(curve_type, x, y, 70), gap]) for x, y in curves if len(x)
    )
    ax.plot(*np.hstack([gap, *polylines]), linewidth=0.6, zorder=1.5, **style)


def draw_background_curves(
    ax: Axes, curve_type: CurveType, curves: Sequence[Curve], label: str
) -> None:
    """Draw `curves` in grey behind the labelled curves, with the single legend entry `label`."""
    draw_merged_curves(
        ax,
        curve_type,
        ((c.x, c.y) for c in curves),
        color=BACKGROUND_CURVE_COLOUR,
        label=label,
        gid="crowd",
    )


def _draw_part_curves(ax: Axes, curve_type: CurveType, curve: Curve, colour: str) -> None:
    if curve.part_curves:
        draw_merged_curves(ax, curve_type, curve.part_curves, color=(colour, 0.3), gid="parts")


def draw_positive_class_curve(ax: Axes, curve_type: CurveType, curve: Curve, colour: str) -> None:
    """Draw the positive class's `curve` of a binary model on `ax`, in `colour`.

    The legend entry has the area under the curve, the class name, and the numbers of rows and of
    positive rows. If `curve` is a mean over folds or seeds, the curve of each fold or seed is also
    drawn faintly.
    """
    name = shorten_name(format_class_name(curve.name), LEGEND_NAME_WIDTH)
    counts = f"n = {curve.row_count:,}, of which {curve.positive_count:,} positive"
    draw_curve(ax, curve_type, curve, f"{name}\n{counts}", color=colour, linewidth=1.8)
    _draw_part_curves(ax, curve_type, curve, colour)


def _interpolate_curve(curve_type: CurveType, curve: Curve, grid: FloatArray) -> FloatArray:
    """Return the y coordinate of `curve` at each x coordinate in `grid`.

    A ROC curve is interpolated linearly, and a precision-recall curve as a step function.
    """
    if curve_type.is_stepped:
        return curve.y[np.minimum(np.searchsorted(curve.x, grid), len(curve.x) - 1)]
    return np.interp(grid, curve.x, curve.y)


def _draw_percentile_band(ax: Axes, curve_type: CurveType, curves: Sequence[Curve]) -> None:
    """Shade the area between the pointwise 5th and 95th percentiles of `curves`."""
    grid = np.linspace(0, 1, 101) ** (1 if curve_type.is_stepped else 2)  # ROC: denser near 0
    low, high = np.percentile(
        [_interpolate_curve(curve_type, curve, grid) for curve in curves], [5, 95], axis=0
    )
    label = f"5th to 95th percentile of {len(curves):,} classes"
    ax.fill_between(
        grid, low, high, color=BACKGROUND_CURVE_COLOUR, alpha=0.6, linewidth=0, label=label
    )


def _assign_class_colours(tables: Mapping[str, Table]) -> dict[str, str]:
    """Return a hex colour, by class name, for each class in `tables` that gets a legend entry.

    If there are at most `_MAX_LEGEND_CLASSES` classes, every class gets an entry. Otherwise only
    the `_WORST_CLASS_COUNT` classes with the lowest AUC get an entry. A class's colour depends on
    the class index, so that the colour is the same for every model. If a class with a lower AUC
    already has that colour, the next unused colour in the palette is taken.
    """
    curves = extract_curves("class", tables, ROC)
    if len(curves) <= _MAX_LEGEND_CLASSES:
        return dict(zip(curves, COLOUR_BLIND_PALETTE, strict=False))
    class_indices = {name: index for index, name in enumerate(curves)}
    defined_classes = (name for name, curve in curves.items() if len(curve.x))
    classes_by_auc = sorted(defined_classes, key=lambda name: curves[name].area.value)
    colours: dict[str, str] = {}
    for name in classes_by_auc[:_WORST_CLASS_COUNT]:
        start = class_indices[name] % len(COLOUR_BLIND_PALETTE)
        candidates = COLOUR_BLIND_PALETTE[start:] + COLOUR_BLIND_PALETTE[:start]
        colours[name] = next(colour for colour in candidates if colour not in colours.values())
    return colours


def draw_class_curves(
    ax: Axes, tables: Mapping[str, Table], curve_type: CurveType, confidence: float
) -> str:
    """Draw a model's macro, micro and per-class curves on `ax`, and return the legend title.

    With more than 10 classes, only the 5 classes with the lowest AUC are coloured and labelled, and
    the other classes are grey. With more than 100 classes, the grey curves are replaced by a band
    from the 5th to the 95th percentile of all classes.

    The curves of individual folds and seeds are drawn faintly for the macro average. They are also
    drawn for the labelled classes, unless that would add more than `_MAX_PART_CURVES` curves.
    `confidence` is the level, such as 0.95, that the legend title states.
    """
    average_curves = extract_curves("average", tables, curve_type)
    class_curves = extract_curves("class", tables, curve_type)
    macro_curve = average_curves[AVERAGES[0]]
    colours = _assign_class_colours(tables)
    for name in AVERAGES:
        style = _AVERAGE_STYLES[name]
        draw_curve(ax, curve_type, average_curves[name], f"{name} average", zorder=3, **style)
    _draw_part_curves(ax, curve_type, macro_curve, TEXT_COLOUR)

    count_suffixes = {}
    for name in colours:
        curve = class_curves[name]
        count_suffixes[name] = f", {curve.positive_count:,} positive"
        # A class with unknown labels has fewer rows than the legend title states.
        if curve.row_count != macro_curve.row_count:
            count_suffixes[name] += f" of {curve.row_count:,}"
    suffix_width = max(map(estimate_text_width, count_suffixes.values()), default=0)
    name_width = max(LEGEND_NAME_WIDTH + 2 - suffix_width, 10)
    labels = shorten_names(map(format_class_name, class_curves), name_width)
    for name, colour in colours.items():
        label = labels[format_class_name(name)] + count_suffixes[name]
        draw_curve(ax, curve_type, class_curves[name], label, color=colour, linewidth=1.1)
        if len(colours) * len(macro_curve.part_curves) <= _MAX_PART_CURVES:
            _draw_part_curves(ax, curve_type, class_curves[name], colour)

    defined_curves = [curve for curve in class_curves.values() if len(curve.x)]
    if unlabelled_curves := [curve for curve in defined_curves if curve.name not in colours]:
        if len(class_curves) <= _MAX_DRAWN_CLASSES:
            label = f"the other {len(unlabelled_curves)} classes, with a higher AUC"
            draw_background_curves(ax, curve_type, unlabelled_curves, label)
        else:
            _draw_percentile_band(ax, curve_type, defined_curves)
    row_count_text = f"n = {macro_curve.row_count:,}"
    return format_legend_title(curve_type, confidence, macro_curve, row_count_text)
