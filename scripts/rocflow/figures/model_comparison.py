"""Plots that compare all of a dataset's models, and the assignment of colours to models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from matplotlib.axes import Axes

from rocflow.figures.axes import UNIT_LIMITS, set_axis_limits
from rocflow.figures.curve_plots import setup_precision_recall_axes, setup_roc_axes
from rocflow.figures.curves import (
    PRECISION_RECALL,
    ROC,
    Curve,
    CurveType,
    compute_prevalence,
    extract_headline_curve,
)
from rocflow.figures.display_names import shorten_names
from rocflow.figures.lines import (
    LEGEND_NAME_WIDTH,
    draw_background_curves,
    draw_curve,
    format_legend_title,
)
from rocflow.figures.palette import get_colour, get_line_style
from rocflow.records import Table

_MAX_FULL_LEGEND_MODELS = 16
_TRUNCATED_LEGEND_MODELS = 10  # legend entries if there are more than `_MAX_FULL_LEGEND_MODELS`
_MIN_CORNER_PLOT_AUC = 0.97
_MIN_SMALL_CORNER_AUC = 0.995


@dataclass(frozen=True)
class ModelCurves:
    """One model's headline ROC and precision-recall curves, and the prevalence in its rows."""

    by_type: dict[CurveType, Curve]
    prevalence: float


def extract_model_curves(tables: Mapping[str, Table], positive_class: str | None) -> ModelCurves:
    """Return a model's ROC curve, precision-recall curve and fraction of positives from `tables`.

    The curves are those of `positive_class`, or the macro averages if `positive_class` is None. The
    curves of individual folds and seeds are not included.
    """
    by_type = {
        curve_type: replace(
            extract_headline_curve(tables, curve_type, positive_class), part_curves=()
        )
        for curve_type in (ROC, PRECISION_RECALL)
    }
    if positive_class is not None and positive_class not in tables["distribution"]["class"]:
        # The headline is one class of a multiclass model, but the distribution pools all classes.
        roc_curve = by_type[ROC]
        return ModelCurves(by_type, (roc_curve.positive_count or 0) / roc_curve.row_count)
    return ModelCurves(by_type, compute_prevalence(tables))


def _select_legend_models(ranking: Sequence[str]) -> Sequence[str]:
    """Return the model names in `ranking` (best first) that get a colour and a legend entry.

    If there are at most `_MAX_FULL_LEGEND_MODELS` models, all are returned. Otherwise the first
    `_TRUNCATED_LEGEND_MODELS` are returned.
    """
    if len(ranking) <= _MAX_FULL_LEGEND_MODELS:
        return ranking
    return ranking[:_TRUNCATED_LEGEND_MODELS]


def assign_model_colours(
    models_by_dataset: Sequence[Sequence[str]], rankings: Sequence[Sequence[str]]
) -> dict[str, str]:
    """Map each model that can appear in a legend to a hex colour that is used on every plot.

    Both arguments have one list of model names for each dataset. The lists are in config order in
    `models_by_dataset`, and in rank order (best first) in `rankings`. Colours are assigned in
    config order, so that a change of rank does not swap colours. Models with no dataset in common
    may share a colour.
    """
    legend_models = {model for ranking in rankings for model in _select_legend_models(ranking)}
    colour_indices: dict[str, int] = {}
    for models in models_by_dataset:
        for model in models:
            needs_colour = model in legend_models or len(models) <= _MAX_FULL_LEGEND_MODELS
            if model in colour_indices or not needs_colour:
                continue
            used_indices = {
                colour_indices.get(neighbour)
                for dataset_models in models_by_dataset
                if model in dataset_models
                for neighbour in dataset_models
            }
            colour_indices[model] = next(index for index in count() if index not in used_indices)
    return {model: get_colour(index) for model, index in colour_indices.items()}


@dataclass(frozen=True)
class ComparisonPlot:
    """A ROC or precision-recall plot with one curve for each of a dataset's models."""

    name: str
    heading: str
    curve_type: CurveType
    models: Mapping[str, ModelCurves]  # in rank order
    colours: Mapping[str, str]
    positive_class: str | None
    confidence: float
    corner_size: float | None = None  # if set, only the top left square of this size is shown

    @property
    def limits(self) -> tuple[tuple[float, float], tuple[float, float]]:
        """The axis limits, as ((left, right), (bottom, top)).

        The limits enclose the unit square or, if `corner_size` is set, only its top left corner.
        """
        if self.corner_size is None:
            return UNIT_LIMITS, UNIT_LIMITS
        margin = 0.015 * self.corner_size
        return (-margin, self.corner_size), (1 - self.corner_size, 1 + margin)

    def draw_curves(self, ax: Axes) -> str:
        """Draw the models' curves on `ax`, with better models on top, and return the legend title.

        With more than `_MAX_FULL_LEGEND_MODELS` models, only the best `_TRUNCATED_LEGEND_MODELS`
        are coloured and labelled. The other curves are grey. They are omitted if the plot shows
        only the enlarged top left corner, that is, if `corner_size` is set.
        """
        curves = {name: model.by_type[self.curve_type] for name, model in self.models.items()}
        best_curve = next(iter(curves.values()))
        has_equal_row_counts = all(
            curve.row_count == best_curve.row_count for curve in curves.values()
        )
        legend_models = _select_legend_models(list(curves))
        name_width = LEGEND_NAME_WIDTH if has_equal_row_counts else LEGEND_NAME_WIDTH - 9
        labels = shorten_names(curves, name_width)
        for rank, name in enumerate(legend_models):
            label = labels[name]
            if not has_equal_row_counts:
                label += f", n = {curves[name].row_count:,}"
            style = get_line_style(self.colours[name]) | {"zorder": 3 - rank / len(legend_models)}
            draw_curve(ax, self.curve_type, curves[name], label, **style)
        background_curves = list(curves.values())[len(legend_models) :]
        # Background curves are simplified too much to be shown enlarged.
        if background_curves and self.corner_size is None:
            label = f"{len(background_curves)} more, ranked lower"
            draw_background_curves(ax, self.curve_type, background_curves, label)

        if self.curve_type is ROC:
            setup_roc_axes(ax)
        else:
            prevalence = self.models[legend_models[0]].prevalence
            setup_precision_recall_axes(ax, prevalence, is_pooled=self.positive_class is None)
        if self.corner_size is not None:
            set_axis_limits(ax, *self.limits)
        details = ["macro average"] if self.positive_class is None else []
        title = format_legend_title(self.curve_type, self.confidence, best_curve, *details)
        if has_equal_row_counts:
            title += f"\nn = {best_curve.row_count:,}"
            if self.positive_class is not None:
                title += f", of which {best_curve.positive_count:,} positive"
        return title


def build_comparison_plots(
    models: Mapping[str, ModelCurves],
    colours: Mapping[str, str],
    positive_class: str | None,
    confidence: float,
) -> list[ComparisonPlot]:
    """Return the ROC plot and the precision-recall plot that compare `models`.

    `models` must be in rank order, best first. `colours` maps model names to hex colours.
    `positive_class` is None if the curves are macro averages. `confidence` is the level, such as
    0.95, that the legends state.

    If the first two models both have an AUC of at least 0.97, a third plot is inserted after the
    ROC plot. The third plot enlarges the top left corner of the ROC plot.
    """
    roc_plot = ComparisonPlot(
        ROC.table_name, ROC.heading, ROC, models, colours, positive_class, confidence
    )
    plots = [roc_plot]
    top_aucs = [model.by_type[ROC].area.value for model in models.values()][:2]
    if len(top_aucs) == 2 and all(auc >= _MIN_CORNER_PLOT_AUC for auc in top_aucs):
        corner_size = 0.1 if min(top_aucs) >= _MIN_SMALL_CORNER_AUC else 0.25
        heading = "ROC, top left corner"
        plots.append(replace(roc_plot, name="roc_corner", heading=heading, corner_size=corner_size))
    precision_recall_plot = replace(
        roc_plot,
        name=PRECISION_RECALL.table_name,
        heading=PRECISION_RECALL.heading,
        curve_type=PRECISION_RECALL,
    )
    return [*plots, precision_recall_plot]
