"""Defines `Result`, which presents one model's tables and figures in a script or notebook."""

import base64
import html
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rocflow.errors import InputError
from rocflow.records import ScoreLayout, Table
from rocflow.stats.settings import get_headline_id

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

# Serialises the drawing of a version's figures, which changes matplotlib's global settings.
FIGURE_LOCK = threading.Lock()

_COUNT_COLUMNS = ("rows", "positives", "parts", "count", "tp", "fp")
_EMPTY_ROC_TABLE = {
    **{name: np.empty(0, object) for name in ("average", "class")},
    **{name: np.empty(0) for name in ("threshold", "fpr", "tpr", "tp", "fp")},
}


def _to_dataframe(table: Table) -> DataFrame:
    """Convert `table` to a DataFrame, replacing empty strings with None.

    A column in `_COUNT_COLUMNS` is cast to int64 if all of its values are integers.
    """
    import pandas as pd

    def convert_column(name: str, values: Any) -> Any:
        if values.dtype == object:
            return pd.Series(np.where(values == "", np.array(None), values))
        # A stored table has only float columns, so the counts are cast back.
        is_integer_count = name in _COUNT_COLUMNS and (values % 1 == 0).all()
        return values.astype(np.int64) if is_integer_count else values

    return pd.DataFrame({name: convert_column(name, values) for name, values in table.items()})


class _LazyDataFrame:
    """A descriptor that converts the `Result` table named after its attribute to a DataFrame.

    The conversion runs on first access and is cached. A missing table gives None, except that a
    missing `roc` table gives an empty DataFrame.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, result: Result | None, owner: type) -> Any:
        if result is None:
            return self
        table = ({"roc": _EMPTY_ROC_TABLE} | result._tables).get(self.name)
        frame = None if table is None else _to_dataframe(table)
        # The instance attribute takes precedence over this descriptor from now on.
        return vars(result).setdefault(self.name, frame)


class Result:
    """One model's metrics, curves and findings, as returned by `evaluate`, `log` and `Store.get`.

    The tables are DataFrames with the same columns as the CSV files of a stored version.

    Attributes
    ----------
    metrics : DataFrame
        Every metric with its confidence interval, for each class, average and slice.
    findings : DataFrame
        The id and message of each check that found a problem.
    roc : DataFrame
        The points of the ROC curves. It is empty if no class has both positives and negatives.
    roc_parts, precision_recall, confusion, calibration : DataFrame or None
        The table of that name, or None if it does not apply to these scores.
    decision, distribution, operating_points, slice_tests : DataFrame or None
        The table of that name, or None if it does not apply to these scores.
    positive : str or None
        The name of the positive class, or None for multi-class and multi-label data.
    name : str or None
        DATASET/MODEL@VERSION, or None if the result is not stored.
    version : str or None
        The version id, or None if the result is not stored.
    """

    metrics = _LazyDataFrame()
    findings = _LazyDataFrame()
    roc = _LazyDataFrame()
    roc_parts = _LazyDataFrame()
    precision_recall = _LazyDataFrame()
    confusion = _LazyDataFrame()
    calibration = _LazyDataFrame()
    decision = _LazyDataFrame()
    distribution = _LazyDataFrame()
    operating_points = _LazyDataFrame()
    slice_tests = _LazyDataFrame()

    def __init__(
        self, tables: Mapping[str, Table], layout: ScoreLayout, confidence: float, name: str | None
    ) -> None:
        self.positive = layout.positive_name
        self.name = name
        self.version = name.rpartition("@")[2] if name else None
        self._tables = dict(tables)
        self._layout = layout
        self._confidence = confidence

    @property
    def headline(self) -> DataFrame:
        """The headline value of each metric, computed on the whole dataset rather than a slice.

        For a metric that is computed for each class, the headline is the positive class's value,
        or the macro average if `positive` is None.

        Returns
        -------
        DataFrame
            Indexed by metric name. The columns are `value` and its confidence limits, `low` and
            `high`. With several folds or seeds, `sd` is the standard deviation across them.
        """
        table = self._tables["metrics"]
        row_ids = zip(
            table["metric"], table["average"], table["class"], table["slice"], strict=True
        )
        headline_mask = [row_id == get_headline_id(row_id[0], self.positive) for row_id in row_ids]
        columns = [name for name in ("metric", "value", "low", "high", "sd") if name in table]
        headline_table: Table = {name: table[name][headline_mask] for name in columns}
        return _to_dataframe(headline_table).set_index("metric")

    def plot(self, name: str, ax: Axes | None = None) -> Axes:
        """Draw one of the result's figures.

        Parameters
        ----------
        name : str
            The figure: "roc", "precision_recall", "calibration", "distribution" (of the scores),
            "decision" (the decision curve) or "confusion" (the confusion matrix).
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, a new pyplot figure is created.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.

        Raises
        ------
        InputError
            If `name` is not one of those figures, or if the result has no data for the figure, as
            for "calibration" with plain scores.
        """
        from rocflow.figures.version_figures import FIGURE_SPECS

        available_names = [
            key for key, figure in FIGURE_SPECS.items() if figure.is_applicable(self._tables)
        ]
        if name not in available_names:
            cause = "does not apply to these scores" if name in FIGURE_SPECS else "does not exist"
            raise InputError(
                f'the figure "{name}" {cause}.\nPass one of {", ".join(available_names)}.'
            )
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(figsize=(5.5, 5.5), layout="constrained")[1]
        FIGURE_SPECS[name].draw_on_user_axes(ax, self._tables, self._layout, self._confidence)
        return ax

    def plot_roc(self, ax: Axes | None = None) -> Axes:
        """Draw the ROC curve, as `plot("roc", ax)` does.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, a new pyplot figure is created.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        return self.plot("roc", ax)

    def _format_title(self) -> str:
        description = f"positive class {self.positive}"
        if self.positive is None:
            description = f"macro average of {len(self._layout.classes)} classes"
        return f"{self.name or 'Result'}: {description}, {100 * self._confidence:g}% intervals"

    def _format_findings(self) -> list[str]:
        table = self._tables["findings"]
        return [f"{check}: {message}" for check, message in zip(*table.values(), strict=True)]

    def __repr__(self) -> str:
        table = self.headline.to_string(float_format="%.3f", na_rep="-", index_names=False)
        return "\n".join([self._format_title(), table, *self._format_findings()])

    def _repr_html_(self) -> str:
        """Return the HTML that a notebook displays: the `headline` table, ROC plot and findings."""
        from rocflow.figures.version_figures import render_version_figures

        table_names = self._tables.keys() & {"metrics", "roc", "roc_parts"}
        with FIGURE_LOCK:
            tables = {name: self._tables[name] for name in table_names}
            png = render_version_figures(tables, self.name or "", self._layout, self._confidence)[
                "roc.png"
            ]
        table = self.headline.to_html(float_format="{:.3f}".format, na_rep="-", index_names=False)
        findings = "".join(
            f"<li>{html.escape(finding)}</li>" for finding in self._format_findings()
        )
        return (
            f"<p><b>{html.escape(self._format_title())}</b></p>"
            f'<div style="display: flex; flex-wrap: wrap; gap: 2em; align-items: start">{table}'
            '<img alt="ROC plot" width="380"'
            f' src="data:image/png;base64,{base64.b64encode(png).decode()}"></div>'
            f"<ul>{findings}</ul>"
        )
