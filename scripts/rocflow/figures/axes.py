"""Helpers that configure matplotlib axes and draw the elements common to all plots."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.patches import Polygon
from matplotlib.ticker import FixedFormatter, FixedLocator, FuncFormatter, MaxNLocator
from numpy.typing import ArrayLike

from rocflow.figures.display_names import estimate_text_width
from rocflow.figures.fonts import configure_plain_text
from rocflow.figures.palette import MUTED_COLOUR, REFERENCE_COLOUR
from rocflow.figures.text_layer import FONT_SIZE

_UNIT_TICKS = (0, 0.2, 0.4, 0.6, 0.8, 1)
UNIT_LIMITS = (-0.015, 1.015)  # padded, so that a curve along an edge is not clipped
_MAX_TICK_LABELS_WIDTH = 38  # total width available under the x axis, in digit widths


def label_axes(ax: Axes, x_label: str, y_label: str) -> None:
    """Set the x-axis and y-axis labels of `ax`."""
    ax.set_xlabel(x_label)
    ax.set_ylabel(y_label)


def set_fixed_ticks(axis: Axis, positions: Sequence[float], labels: Sequence[str]) -> None:
    """Put ticks with `labels` at `positions` on `axis`.

    This is faster than `Axis.set_ticks`, which creates an artist for each tick.
    """
    axis.set_major_locator(FixedLocator(positions))
    axis.set_major_formatter(FixedFormatter(labels))


def set_unit_square(ax: Axes, x_label: str, y_label: str) -> None:
    """Make `ax` a square with ticks from 0 to 1 on both axes, and set the axis labels.

    The limits extend slightly beyond 0 and 1, so that a curve along an edge is not clipped.
    """
    ax.set_xlim(UNIT_LIMITS)
    ax.set_ylim(UNIT_LIMITS)
    ax.set_aspect("equal")
    for axis in (ax.xaxis, ax.yaxis):
        set_fixed_ticks(axis, _UNIT_TICKS, [f"{tick:.1f}" for tick in _UNIT_TICKS])
    label_axes(ax, x_label, y_label)


def _format_tick(value: float, _: int | None) -> str:
    return f"{value:z,.7g}".replace("-", "\N{MINUS SIGN}")


def set_axis_limits(ax: Axes, x_limits: tuple[float, float], y_limits: tuple[float, float]) -> None:
    """Set the limits of `ax`, with automatic tick positions and an unconstrained aspect ratio."""
    ax.set_xlim(x_limits)
    ax.set_ylim(y_limits)
    ax.set_aspect("auto")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(_format_tick))


def needs_label_rotation(labels: Sequence[str]) -> bool:
    """Return whether the x-axis tick `labels` are too wide to be drawn horizontally."""
    return len(labels) * max(map(estimate_text_width, labels), default=0) > _MAX_TICK_LABELS_WIDTH


def draw_reference_line(
    ax: Axes, x: ArrayLike, y: ArrayLike, gid: str, label: str | None = None
) -> None:
    """Draw a dashed grey line on `ax` through the points with coordinates `x` and `y`.

    An example is the chance diagonal of a ROC plot. `gid` is the line's id in SVG output. The line
    has a legend entry only if `label` is set.
    """
    ax.plot(
        x,
        y,
        color=REFERENCE_COLOUR,
        linewidth=0.9,
        linestyle=(0, (3, 3)),
        gid=gid,
        label=label,
        zorder=1.6,
    )


def draw_polygon(ax: Axes, x: ArrayLike, y: ArrayLike, **style: Any) -> None:
    """Add a filled polygon to `ax`, whose vertices have the coordinates `x` and `y`.

    `style` is passed to matplotlib's `Polygon`. Unlike `Axes.fill`, this function does not update
    the data limits of `ax`.
    """
    ax.add_artist(Polygon(np.column_stack([x, y]), **style))


def draw_message(ax: Axes, message: str) -> None:
    """Write `message` in the upper middle of `ax`, to explain why the plot is empty."""
    ax.text(0.5, 0.8, message, color=MUTED_COLOUR, ha="center", va="center", transform=ax.transAxes)


def finalize_user_axes(ax: Axes, legend_title: str | None) -> None:
    """Add a legend titled `legend_title` to `ax`, which is an `Axes` that the user supplied.

    If `ax` has no labelled artists, no legend is added, and any `legend_title` becomes the title of
    `ax`. Wide x-axis tick labels are rotated, and mathtext is disabled on the labels and the
    legend.

    Callers must not start an artist's label with a user-supplied name, because matplotlib omits
    labels that start with "_" from the legend.
    """
    tick_labels = ax.get_xticklabels()
    texts = [ax.xaxis.label, ax.yaxis.label, *ax.texts, *tick_labels, *ax.get_yticklabels()]
    if needs_label_rotation([tick.get_text() for tick in tick_labels]):
        ax.tick_params("x", labelrotation=90)
    if ax.get_legend_handles_labels()[0]:
        # Only curve plots have a legend title, and their lower right corner is empty.
        location: Literal["lower right", "best"] = "lower right" if legend_title else "best"
        legend = ax.legend(
            title=legend_title,
            loc=location,
            alignment="left",
            fontsize=FONT_SIZE,
            title_fontsize=FONT_SIZE,
        )
        legend.get_title().set_color(MUTED_COLOUR)
        texts += [legend.get_title(), *legend.get_texts()]
    elif legend_title:
        texts.append(ax.set_title(legend_title, color=MUTED_COLOUR, size=FONT_SIZE))
    configure_plain_text(texts)
