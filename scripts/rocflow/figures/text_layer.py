"""A single matplotlib artist that draws all the text of a figure.

Matplotlib's `Text` measures a string again for every output file, and lays it out several times.
That dominates the cost of a small plot, and `FigureRenderer` does not need it because it computes
fixed positions.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, cast, override

from matplotlib.artist import Artist
from matplotlib.backend_bases import RendererBase
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from matplotlib.typing import ColorType

from rocflow.figures.fonts import find_fallback_families
from rocflow.figures.palette import TEXT_COLOUR

FONT_SIZE = 8.5
_ANCHOR_FRACTIONS = {"left": 0, "center": 0.5, "right": 1}


@dataclass(frozen=True)
class TextLabel:
    """One line of text whose baseline is anchored at (`x`, `y`), in points from the lower left."""

    x: float
    y: float
    text: str
    alignment: Literal["left", "center", "right"] = "left"
    colour: ColorType = TEXT_COLOUR
    size: float = FONT_SIZE
    is_bold: bool = False
    is_vertical: bool = False  # reads from the bottom to the top


@lru_cache(maxsize=64)
def _get_font(extra_families: tuple[str, ...], size: float, is_bold: bool) -> FontProperties:
    weight = "bold" if is_bold else "normal"
    return FontProperties(family=["sans-serif", *extra_families], size=size, weight=weight)


@lru_cache(maxsize=4096)
def measure_text_width(text: str, size: float = FONT_SIZE, is_bold: bool = False) -> float:
    """Return the rendered width of `text` in points, at font size `size`."""
    font = _get_font(find_fallback_families(text), size, is_bold)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]


class TextLayer(Artist):
    """An artist that draws a list of `TextLabel`s directly with the backend's renderer."""

    def __init__(self) -> None:
        super().__init__()
        self.labels: list[TextLabel] = []
        self.set_zorder(10)
        # Sets each label's text-anchor in SVG output, because the viewer's font may differ.
        self._anchor = Text(rotation_mode="anchor")

    @override
    def draw(self, renderer: RendererBase) -> None:
        pixels_per_point = cast(float, renderer.points_to_pixels(1))
        _, canvas_height = renderer.get_canvas_width_height()
        context = renderer.new_gc()
        for label in self.labels:
            x = label.x * pixels_per_point
            y = label.y * pixels_per_point
            self._anchor.set_position((x, y))
            self._anchor.set_horizontalalignment(label.alignment)
            if anchor_fraction := _ANCHOR_FRACTIONS[label.alignment]:
                width = measure_text_width(label.text, label.size, label.is_bold)
                offset = anchor_fraction * pixels_per_point * width
                if label.is_vertical:
                    y -= offset
                else:
                    x -= offset
            if renderer.flipy():
                y = canvas_height - y
            context.set_foreground(label.colour)
            font = _get_font(find_fallback_families(label.text), label.size, label.is_bold)
            angle = 90 if label.is_vertical else 0
            renderer.draw_text(context, x, y, label.text, font, angle, mtext=self._anchor)
        context.restore()
