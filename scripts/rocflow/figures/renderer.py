"""Layout and export of a plot as SVG, PNG or PDF, without pyplot, a display or matplotlibrc."""

import io
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.transforms import Affine2D
from PIL import Image

from rocflow.figures.axes import needs_label_rotation
from rocflow.figures.display_names import wrap_name
from rocflow.figures.palette import BACKGROUND_CURVE_COLOUR, GRID_COLOUR, MUTED_COLOUR
from rocflow.figures.text_layer import FONT_SIZE, TextLabel, TextLayer, measure_text_width

_STYLE: dict[Any, Any] = {
    "font.size": FONT_SIZE,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "text.hinting": "no_hinting",  # faster, with no visible effect at this resolution
    "path.simplify_threshold": 0.25,
    "svg.fonttype": "none",
    "svg.hashsalt": "rocflow",
    "pdf.fonttype": 42,  # many journals reject Type 3 fonts
}
# Lengths are in points. Scaled to a journal column of 85 mm, the smallest text exceeds 6 points.
FIGURE_WIDTH = 288
_RIGHT_MARGIN = 10
_PADDING = 6
_LEGEND_ROW_HEIGHT = 1.5 * FONT_SIZE
_HALF_DIGIT_HEIGHT = 0.36  # as a fraction of the font size
_LOCK = threading.Lock()

DrawFunction = Callable[[Axes], str | None]  # returns the title of the legend


class FigureRenderer:
    """A reusable matplotlib figure with a heading, square axes, and a legend below the axes.

    Creating axes is slower than drawing a plot, so one renderer draws successive plots. Also for
    speed, the renderer reads the ticks, labels and legend entries from the axes and lays them out
    without matplotlib's layout code.
    """

    def __init__(self) -> None:
        self.figure = Figure()
        self.ax = self.figure.add_axes((0, 0, 1, 1))
        self.ax.set_axis_off()
        self._points_transform = Affine2D().scale(1 / 72) + self.figure.dpi_scale_trans
        self._text_layer = TextLayer()
        self._grid = Line2D(
            [], [], color=GRID_COLOUR, linewidth=0.6, zorder=-1, transform=self._points_transform
        )
        self._frame = Rectangle(
            (0, 0),
            1,
            1,
            fill=False,
            edgecolor=BACKGROUND_CURVE_COLOUR,
            lw=0.6,
            transform=self.ax.transAxes,
        )
        self._frame.set_zorder(-1)
        self._legend_handles: list[Line2D | Rectangle] = []
        for artist in (self._text_layer, self._grid, self._frame):
            self.figure.add_artist(artist)
        self.height = 0.0
        self.axes_box = (0.0, 0.0, 0.0)  # left, bottom and side length, in points

    def draw_plot(self, draw: DrawFunction, heading: str | None = None, subtitle: str = "") -> None:
        """Clear the previous plot, call `draw` on the axes, and lay out the figure.

        `draw` must set the axis limits, the ticks and the axis labels, and must return the legend
        title or None. `heading` is drawn above the axes, and `subtitle` below `heading`. Without a
        `heading`, neither is drawn. The figure is resized to fit the legend, and `self.height` and
        `self.axes_box` are updated.
        """
        ax = self.ax
        for artist in (*ax.lines, *ax.collections, *ax.patches, *ax.texts, *self._legend_handles):
            artist.remove()
        self._legend_handles = []
        self._text_layer.labels = []
        legend_title = draw(ax)
        legend_height = self._draw_legend(legend_title)

        x_ticks = _get_tick_labels(ax.xaxis)
        y_ticks = _get_tick_labels(ax.yaxis)
        is_rotated = needs_label_rotation(list(x_ticks.values()))
        x_tick_height = max(map(measure_text_width, x_ticks.values())) if is_rotated else 10
        y_tick_width = max(map(measure_text_width, y_ticks.values()), default=0)
        left = max(40, 26 + y_tick_width)
        bottom = legend_height + 24 + x_tick_height
        size = FIGURE_WIDTH - left - _RIGHT_MARGIN
        subtitle_lines = wrap_name(subtitle, max_width=46, max_line_count=3)
        header_height = 26 + 12 * len(subtitle_lines) if heading else 8
        self.axes_box = (left, bottom, size)
        self.height = bottom + size + header_height
        self.figure.set_size_inches(FIGURE_WIDTH / 72, self.height / 72)
        ax.set_position(
            (left / FIGURE_WIDTH, bottom / self.height, size / FIGURE_WIDTH, size / self.height)
        )

        self._draw_ticks(x_ticks, y_ticks, is_rotated)
        self._add_label(left + size / 2, legend_height + 9, ax.get_xlabel(), "center", size=9)
        self._add_label(14, bottom + size / 2, ax.get_ylabel(), "center", size=9, is_vertical=True)
        self._move_texts_to_layer()
        if heading:
            self._add_label(_PADDING, self.height - 15, heading, size=10.5, is_bold=True)
            for line_index, line in enumerate(subtitle_lines):
                y = self.height - 28 - 12 * line_index
                self._add_label(_PADDING, y, line, colour=MUTED_COLOUR, size=9)

    def _add_label(self, x: float, y: float, text: str, *args: Any, **kwargs: Any) -> None:
        """Add a `TextLabel` for `text` to the text layer, unless `text` is empty.

        `x` and `y` are in points from the figure's lower left corner. `args` and `kwargs` are
        passed to `TextLabel`.
        """
        if text:
            label = TextLabel(round(x, 1), round(y, 1), text, *args, **kwargs)
            self._text_layer.labels.append(label)

    def _draw_legend(self, title: str | None) -> float:
        """Draw the legend at the bottom of the figure, with any `title` above the entries.

        Returns the height of the legend in points, including the title and the bottom padding.
        """
        y: float = _PADDING + 2
        for handle, label in reversed(list(zip(*self.ax.get_legend_handles_labels(), strict=True))):
            for line in reversed(label.split("\n")):
                self._add_label(_PADDING + 21, y, line)
                y += _LEGEND_ROW_HEIGHT
            baseline = y - _LEGEND_ROW_HEIGHT
            swatch: Line2D | Rectangle
            if isinstance(handle, Line2D):
                swatch = Line2D((_PADDING, _PADDING + 15), (baseline + 3, baseline + 3))
                swatch.update_from(handle)
            else:
                face_colour = np.ravel(handle.get_facecolor())[:4]
                swatch = Rectangle(
                    (_PADDING, baseline), 15, 6, facecolor=tuple(face_colour), linewidth=0
                )
            swatch.set_transform(self._points_transform)
            swatch.set_clip_on(False)
            self._legend_handles.append(swatch)
            self.figure.add_artist(swatch)
        for line in reversed((title or "").splitlines()):
            self._add_label(_PADDING, y, line, colour=MUTED_COLOUR)
            y += _LEGEND_ROW_HEIGHT
        return y

    def _draw_ticks(
        self, x_ticks: dict[float, str], y_ticks: dict[float, str], is_rotated: bool
    ) -> None:
        """Draw a label and a grid line for each tick in `x_ticks` and `y_ticks`.

        Each dict maps a tick's position, as a fraction of the axis length, to the tick's label. If
        `is_rotated`, the x-axis labels are vertical.
        """
        left, bottom, size = self.axes_box
        centring_offset = _HALF_DIGIT_HEIGHT * FONT_SIZE
        grid_points = []
        for fraction, text in x_ticks.items():
            x = left + fraction * size
            if is_rotated:
                self._add_label(
                    x + centring_offset, bottom - 4, text, "right", MUTED_COLOUR, is_vertical=True
                )
            else:
                self._add_label(x, bottom - 11, text, "center", MUTED_COLOUR)
            grid_points += [(x, bottom), (x, bottom + size), (np.nan, np.nan)]
        for fraction, text in y_ticks.items():
            y = bottom + fraction * size
            self._add_label(left - 4, y - centring_offset, text, "right", MUTED_COLOUR)
            grid_points += [(left, y), (left + size, y), (np.nan, np.nan)]
        self._grid.set_data(np.reshape(grid_points, (-1, 2)).T)

    def _move_texts_to_layer(self) -> None:
        """Replace each `Text` artist on the axes with a `TextLabel`, which is faster to draw.

        Each label is vertically centred on the position of the artist that it replaces.
        """
        for text in list(self.ax.texts):
            x, y = (text.get_transform() - self._points_transform).transform(text.get_position())
            size = float(text.get_fontsize())
            style = text.get_horizontalalignment(), text.get_color(), size
            self._add_label(x, y - _HALF_DIGIT_HEIGHT * size, text.get_text(), *style)
            text.remove()

    def to_png(self, dpi: int = 200) -> bytes:
        """Return the current plot as an RGB PNG file at `dpi` dots per inch."""
        self.figure.set_dpi(dpi)
        canvas = FigureCanvasAgg(self.figure)
        file = io.BytesIO()
        canvas.draw()  # type: ignore[no-untyped-call]
        pixels = Image.fromarray(np.asarray(canvas.buffer_rgba()))  # type: ignore[no-untyped-call]
        pixels.convert("RGB").save(file, "PNG", compress_level=1, dpi=(dpi, dpi))
        return file.getvalue()

    def to_svg(self) -> bytes:
        """Return the current plot as a compact SVG file with no date or creator metadata."""
        file = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        FigureCanvasSVG(self.figure).print_svg(file, metadata=metadata)  # type: ignore[no-untyped-call]
        return _compress_svg(file.getvalue()).encode()

    def to_pdf(self) -> bytes:
        """Return the current plot as a PDF file with no creation date."""
        file = io.BytesIO()
        self.figure.savefig(file, format="pdf", metadata={"CreationDate": None})
        return file.getvalue()


_get_shared_renderer = cache(FigureRenderer)


@contextmanager
def open_renderer() -> Iterator[FigureRenderer]:
    """Yield the process-wide `FigureRenderer`, holding a lock that excludes other threads.

    Until the context exits, the user's `rcParams` are replaced by matplotlib's defaults plus
    `_STYLE`, and warnings about missing glyphs are suppressed.
    """
    defaults = {key: value for key, value in mpl.rcParamsDefault.items() if key != "backend"}
    with _LOCK, mpl.rc_context(defaults | _STYLE), warnings.catch_warnings():
        # An SVG file stores the character as text, and the viewer's fonts may have the glyph.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield _get_shared_renderer()


def _get_tick_labels(axis: Axis) -> dict[float, str]:
    """Map each visible tick's position, as a fraction of the length of `axis`, to its label."""
    start, end = axis.get_view_interval()
    positions = list(axis.get_major_locator()())
    labels = axis.get_major_formatter().format_ticks(positions)
    fractions = ((position - start) / (end - start) for position in positions)
    return {
        fraction: label
        for fraction, label in zip(fractions, labels, strict=True)
        if -1e-9 <= fraction <= 1 + 1e-9
    }


def _compress_svg(svg: str) -> str:
    """Return a minified copy of the SVG text `svg`.

    The XML prolog and the indentation are removed, and path coordinates are truncated to one
    decimal. This typically halves the size.
    """

    def truncate_coordinates(path: re.Match[str]) -> str:
        return re.sub(r"(?<=\.\d)\d+", "", path[0]).replace(" \n", "").replace("L ", "L")

    svg = re.sub(r'(?<=<path d=")[^"]*', truncate_coordinates, svg[svg.index("<svg") :])
    return re.sub(r">\n *<", "><", svg)
