"""The confusion figure: a matrix, per-label counts, or the most frequent misclassifications."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from rocflow.figures.axes import draw_message, label_axes, set_axis_limits, set_fixed_ticks
from rocflow.figures.curves import is_weighted
from rocflow.figures.display_names import shorten_names
from rocflow.figures.palette import MUTED_COLOUR, PRIMARY_COLOUR, TEXT_COLOUR
from rocflow.figures.thresholds import ARGMAX_RULE, format_decision_rule
from rocflow.records import FloatArray, ScoreLayout, Table

_MAX_ROW_COUNT = 12  # of a matrix, or of the list of misclassifications
_MAX_NAME_WIDTH = 13  # in digit widths
_OUTCOME_LABELS = {"11": "TP", "10": "FN", "01": "FP", "00": "TN"}


def _format_count(count: float, max_length: int = 9) -> str:
    """Format `count` as an integer with thousands separators, such as "12,345".

    If that text exceeds `max_length` characters and `count` is at least 1,000, the text is
    abbreviated, as in "12k" or "1.2M". A fractional `count` below 10, such as a sum of weights,
    keeps two significant digits.
    """
    if count < 10 and count != round(count):
        return f"{count:.2g}"
    full_text = f"{count:,.0f}"
    if len(full_text) <= max_length or count < 1000:
        return full_text
    divisor, suffix = (1e3, "k") if count < 999_500 else (1e6, "M")
    scaled_count = count / divisor
    decimal_count = 1 if scaled_count < 9.95 else 0
    return f"{scaled_count:.{decimal_count}f}{suffix}"


def _normalize_counts(counts: FloatArray) -> FloatArray:
    """Divide `counts` by their totals along the last axis. A zero total gives zeros."""
    totals = counts.sum(axis=-1, keepdims=True)
    return np.asarray(counts / np.where(totals > 0, totals, 1))


def _draw_cells(
    ax: Axes,
    counts: FloatArray,
    fractions: FloatArray,
    row_labels: Sequence[str],
    column_labels: Sequence[str],
) -> None:
    """Draw a heatmap on `ax`, with each cell shaded by `fractions` and labelled with `counts`.

    Both arrays have the shape (rows, columns), and `fractions` ranges from 0 to 1. If there are
    more than four columns, cells with a zero count have no text.
    """
    row_count, column_count = counts.shape
    set_axis_limits(ax, (-0.5, column_count - 0.5), (row_count - 0.5, -0.5))
    set_fixed_ticks(ax.xaxis, range(column_count), column_labels)
    set_fixed_ticks(ax.yaxis, range(row_count), row_labels)
    # The exponent keeps small off-diagonal fractions visible next to a dominant diagonal.
    colours = 1 - fractions[..., None] ** 0.7 * (1 - np.array(to_rgb(PRIMARY_COLOUR)))
    ax.pcolormesh(
        np.arange(column_count + 1) - 0.5, np.arange(row_count + 1) - 0.5, colours, zorder=2
    )
    if column_count <= 3:
        font_size = 12.0
    elif column_count <= 6:
        font_size = 9.0
    else:
        font_size = 7.5
    for row_index, column_index in np.argwhere((counts > 0) | (column_count <= 4)).tolist():
        text = _format_count(counts[row_index, column_index], 40 // column_count)
        colour = "white" if fractions[row_index, column_index] > 0.5 else TEXT_COLOUR
        ax.text(
            column_index, row_index, text, color=colour, size=font_size, ha="center", va="center"
        )


def _draw_matrix(ax: Axes, table: Table, classes: Sequence[str]) -> None:
    """Draw the confusion `table` on `ax` as a matrix, with a row for each actual class.

    `classes` gives the order of the rows and columns. Each cell shows its count, and is shaded by
    that count's fraction of the row total.
    """
    class_indices = {name: index for index, name in enumerate(classes)}
    actual_indices = [class_indices[name] for name in table["actual"]]
    predicted_indices = [class_indices[name] for name in table["predicted"]]
    counts = np.zeros((len(classes), len(classes)))
    counts[actual_indices, predicted_indices] = table["count"]
    labels = list(shorten_names(classes, _MAX_NAME_WIDTH).values())
    _draw_cells(ax, counts, _normalize_counts(counts), labels, labels)
    label_axes(ax, "Predicted", "Actual")


def _draw_multilabel_counts(ax: Axes, table: Table, classes: Sequence[str]) -> None:
    """Draw a heatmap of the TP, FN, FP and TN counts in the multi-label confusion `table`.

    Each label in `classes` gets a row. The TP and FN cells are shaded by their fraction of the
    label's positives, and the FP and TN cells by their fraction of its negatives. Only the
    `_MAX_ROW_COUNT` labels with the largest FN + FP are shown if there are more labels than that.
    """
    class_indices = {name: index for index, name in enumerate(classes)}
    counts = np.zeros((len(classes), len(_OUTCOME_LABELS)))
    outcome_indices = [
        list(_OUTCOME_LABELS).index(outcome) for outcome in table["actual"] + table["predicted"]
    ]
    counts[[class_indices[name] for name in table["class"]], outcome_indices] = table["count"]
    names = list(shorten_names(classes, _MAX_NAME_WIDTH).values())
    label_axes(ax, "Rows, one label at a time", "")
    if len(classes) > _MAX_ROW_COUNT:
        worst_indices = np.argsort(-counts[:, 1:3].sum(axis=1), kind="stable")[:_MAX_ROW_COUNT]
        ax.set_xlabel(f"The {_MAX_ROW_COUNT} of {len(classes):,} labels most often wrong")
        counts = counts[worst_indices]
        names = [names[index] for index in worst_indices]
    fractions = _normalize_counts(counts.reshape(-1, 2, 2)).reshape(counts.shape)
    _draw_cells(ax, counts, fractions, names, list(_OUTCOME_LABELS.values()))


def _draw_top_misclassifications(ax: Axes, table: Table, classes: Sequence[str]) -> None:
    """Draw a bar on `ax` for each of the most frequent (actual, predicted) class errors.

    At most `_MAX_ROW_COUNT` bars are drawn. Each bar is labelled with the two classes, the error
    count, and the total count of the actual class. If the confusion `table` has no errors, the plot
    says "No errors".
    """
    actual = table["actual"]
    predicted = table["predicted"]
    counts = table["count"]
    error_indices = np.flatnonzero(actual != predicted)
    top_indices = error_indices[np.argsort(-counts[error_indices], kind="stable")[:_MAX_ROW_COUNT]]
    x_max = 1.02 * max(counts[top_indices], default=1)
    set_axis_limits(ax, (0, x_max), (_MAX_ROW_COUNT - 0.3, -0.7))
    set_fixed_ticks(ax.xaxis, (), ())
    set_fixed_ticks(ax.yaxis, (), ())
    label_axes(ax, f"The most frequent errors among {len(classes):,} classes", "Actual → predicted")
    if not len(top_indices):
        draw_message(ax, "No errors")
    ax.hlines(
        np.arange(len(top_indices)) + 0.27,
        0,
        counts[top_indices],
        color=PRIMARY_COLOUR,
        linewidth=4,
    )
    names = shorten_names(classes, 16)
    for rank, row_index in enumerate(top_indices.tolist()):
        pair_text = f"{names[actual[row_index]]} → {names[predicted[row_index]]}"
        class_total = counts[actual == actual[row_index]].sum()
        count_text = f"{_format_count(counts[row_index])} of {_format_count(class_total)}"
        ax.text(0.01 * x_max, rank - 0.17, pair_text, size=7.5, va="center", color=TEXT_COLOUR)
        ax.text(
            0.99 * x_max,
            rank - 0.17,
            count_text,
            size=7.5,
            va="center",
            ha="right",
            color=MUTED_COLOUR,
        )


def draw_confusion(
    ax: Axes, tables: Mapping[str, Table], layout: ScoreLayout, confidence: float
) -> str:
    """Draw `tables["confusion"]` on `ax`, and return a title that states how classes are predicted.

    Multi-label data is drawn as TP, FN, FP and TN counts for each label. Other data is drawn as a
    confusion matrix or, with more than 12 classes, as bars for the most frequent errors. The title
    has a further line if the counts are sums of weights, or are fractional means over repeats or
    seeds. `confidence` is unused; `FigureSpec.draw` requires the parameter.
    """
    table = tables["confusion"]
    if any(table["class"]):
        _draw_multilabel_counts(ax, table, layout.classes)
    elif len(layout.classes) <= _MAX_ROW_COUNT:
        _draw_matrix(ax, table, layout.classes)
    else:
        _draw_top_misclassifications(ax, table, layout.classes)
    rule = str(format_decision_rule(layout)).replace(" (", "\n(")
    title = f"Predicted: {rule}" if rule == ARGMAX_RULE else f"Positive at {rule}"
    if is_weighted(tables):
        return f"{title}\nCounts are sums of weights"
    if "parts" in tables["metrics"] and (table["count"] % 1).any():
        return f"{title}\nCounts are means over repeats or seeds"
    return title
