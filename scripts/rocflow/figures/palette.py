"""Colours of the figures. Hues identify models or classes; other elements are neutral."""

import colorsys
from typing import Any

TEXT_COLOUR = "#1b1f24"
MUTED_COLOUR = "#59626d"
REFERENCE_COLOUR = "#8b949e"
BACKGROUND_CURVE_COLOUR = "#c3c9d0"
GRID_COLOUR = "#eceef1"
PRIMARY_COLOUR = "#24405e"

# Six of Okabe and Ito's colours, then four that colour-blind readers can distinguish from them.
COLOUR_BLIND_PALETTE = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"),
    *("#332288", "#882255", "#ddcc77", "#6b4a00"),
)


def get_colour(index: int) -> str:
    """Return the hex colour of the model or class at the zero-based `index`.

    Indices 0 to 9 select from `COLOUR_BLIND_PALETTE`. Higher indices get generated colours, which
    colour-blind readers may be unable to distinguish.
    """
    if index < len(COLOUR_BLIND_PALETTE):
        return COLOUR_BLIND_PALETTE[index]
    # Multiples of two independent irrational numbers never repeat a (hue, lightness) pair.
    hue = index * 0.6180339887 % 1
    lightness = 0.3 + index * 0.4142135624 % 1 * 0.35
    channels = colorsys.hls_to_rgb(hue, lightness, 0.6)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def get_line_style(colour: str) -> dict[str, Any]:
    """Return `Axes.plot` keywords for a line in `colour`.

    The line is solid if `colour` is in `COLOUR_BLIND_PALETTE`, and otherwise dashed.
    """
    line_style = "solid" if colour in COLOUR_BLIND_PALETTE else (0, (3, 1.2))
    return {"color": colour, "linestyle": line_style}
