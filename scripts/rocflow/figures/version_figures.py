"""The registry of the figures that are stored with a version, and their rendering as files."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from matplotlib.axes import Axes

from rocflow.figures.axes import finalize_user_axes
from rocflow.figures.confusion import draw_confusion
from rocflow.figures.curve_plots import draw_precision_recall, draw_roc
from rocflow.figures.curves import PRECISION_RECALL, ROC
from rocflow.figures.renderer import FigureRenderer, open_renderer
from rocflow.figures.scores import draw_calibration, draw_decision_curve, draw_distribution
from rocflow.records import ScoreLayout, Table


@dataclass(frozen=True)
class FigureSpec:
    """The name, heading and draw function of one of a version's figures."""

    name: str  # also the name of the table that it plots
    heading: str
    # Takes the axes, tables, layout and confidence level, and returns the legend title.
    draw: Callable[[Axes, Mapping[str, Table], ScoreLayout, float], str | None]

    def is_applicable(self, tables: Mapping[str, Table]) -> bool:
        """Return whether this figure can be drawn: `tables[self.name]` must exist and have rows.

        The result is always True for the ROC figure, which shows a message if there is no curve.
        """
        has_rows = self.name in tables and all(map(len, tables[self.name].values()))
        return has_rows or self.name == "roc"

    def draw_on_user_axes(
        self, ax: Axes, tables: Mapping[str, Table], layout: ScoreLayout, confidence: float
    ) -> None:
        """Draw this figure of a model's result `tables`, with a legend, on the user's `ax`.

        The current matplotlib settings apply. `confidence` is the level, such as 0.95, that the
        legend states.
        """
        finalize_user_axes(ax, self.draw(ax, tables, layout, confidence))


FIGURE_SPECS = {
    figure.name: figure
    for figure in (
        FigureSpec("roc", ROC.heading, draw_roc),
        FigureSpec("precision_recall", PRECISION_RECALL.heading, draw_precision_recall),
        FigureSpec("calibration", "Calibration", draw_calibration),
        FigureSpec("distribution", "Score distributions", draw_distribution),
        FigureSpec("decision", "Decision curve", draw_decision_curve),
        FigureSpec("confusion", "Confusion matrix", draw_confusion),
    )
}


def iter_drawn_figures(
    renderer: FigureRenderer,
    tables: Mapping[str, Table],
    title: str | None,
    layout: ScoreLayout,
    confidence: float,
) -> Iterator[str]:
    """Draw a model's figures on `renderer` one at a time, and yield the name of each figure.

    The figures are those in `FIGURE_SPECS` that apply to the model's result `tables`. Each figure
    replaces the previous figure, so the caller must export it before advancing the iterator.
    `title` is shown under each figure's heading. If `title` is None, the heading is omitted too.
    `confidence` is the level, such as 0.95, that the legends state.
    """
    for name, spec in FIGURE_SPECS.items():
        if spec.is_applicable(tables):
            heading = None if title is None else spec.heading
            renderer.draw_plot(
                lambda ax: spec.draw(ax, tables, layout, confidence),  # noqa: B023
                heading,
                title or "",
            )
            yield name


def render_version_figures(
    tables: Mapping[str, Table], title: str, layout: ScoreLayout, confidence: float
) -> dict[str, bytes]:
    """Render the figures of a version's `tables`, and return the file contents by file name.

    Each figure in `FIGURE_SPECS` whose table has rows gives an SVG file. roc.svg and roc.png are
    always included. `title` is shown under each figure's heading. `confidence` is the level, such
    as 0.95, that the legends state.
    """
    files = {}
    with open_renderer() as renderer:
        for name in iter_drawn_figures(renderer, tables, title, layout, confidence):
            files[f"{name}.svg"] = renderer.to_svg()
            if name == "roc":
                files["roc.png"] = renderer.to_png()
    return files
