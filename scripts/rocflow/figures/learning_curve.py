"""The learning curve: a metric and its confidence band over the steps of training."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from rocflow.figures.axes import label_axes, set_axis_limits
from rocflow.figures.display_names import shorten_names
from rocflow.figures.palette import get_colour, get_line_style
from rocflow.records import Estimate, FloatArray

_MAX_MARKER_COUNT = 40


def draw_learning_curves(
    ax: Axes, series: Mapping[str, Mapping[float, Estimate]], metric_label: str, confidence: float
) -> str:
    """Plot a metric against the training step on `ax`, and return the legend title.

    `series` maps each series name to the metric's estimates by training step. Each series is drawn
    as a line with a confidence band. At least one estimate must be finite. `metric_label` labels
    the y axis. `confidence` is the level, such as 0.95, that the legend title states.
    """
    labels = shorten_names(series, 34)
    points_by_series = []
    for series_index, (name, estimates) in enumerate(series.items()):
        points = np.array(
            [
                (step, estimate.value, estimate.low, estimate.high)
                for step, estimate in sorted(estimates.items())
            ]
        )
        steps, values, low, high = points.T
        style = get_line_style(get_colour(series_index))
        style["marker"] = "o" if len(steps) <= _MAX_MARKER_COUNT else ""
        label = f"{len(steps):,} steps: {labels[name]}"
        ax.plot(steps, values, lw=1.4, ms=3, label=label, **style)
        ax.fill_between(steps, low, high, color=style["color"], alpha=0.16, linewidth=0, gid="band")
        points_by_series.append(points)
    all_points = np.vstack(points_by_series)
    y_values = all_points[:, 1:]
    x_limits = _compute_padded_limits(all_points[:, 0], default_margin=0.5)
    y_limits = _compute_padded_limits(y_values[np.isfinite(y_values)], default_margin=0.01)
    set_axis_limits(ax, x_limits, y_limits)
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    label_axes(ax, "Step", metric_label)
    return f"The band is each step's {100 * confidence:g}% interval"


def _compute_padded_limits(values: FloatArray, default_margin: float) -> tuple[float, float]:
    """Return (min - margin, max + margin) of `values`, for use as axis limits.

    The margin is 4% of max - min, or `default_margin` if all `values` are equal.
    """
    value_range = np.ptp(values)
    margin = 0.04 * value_range if value_range else default_margin
    return float(values.min() - margin), float(values.max() + margin)
