"""Selection of fallback fonts, so that user-supplied text in any script is drawn literally."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from matplotlib.font_manager import FontEntry, findSystemFonts, fontManager, get_font
from matplotlib.text import Text

# Tried first: the default font, then the Simplified Chinese variants of regional CJK fonts.
_PREFERRED_FAMILIES = ("DejaVu Sans", "Noto Sans CJK SC", "PingFang SC", "Microsoft YaHei")


def _get_font_sort_key(font: FontEntry) -> tuple[bool, bool, bool, str]:
    # Last Resort, which matplotlib ships, has a placeholder glyph for every character.
    name = font.name
    return "Last Resort" in name, name not in _PREFERRED_FAMILIES, "Sans" not in name, name


@cache
def _find_font_files() -> dict[str, str]:
    """Map the name of each installed font family to the path of its regular-weight font file.

    The families are ordered by `_get_font_sort_key`, most preferred first. As a side effect, system
    fonts that matplotlib's font manager does not know are registered with the manager.
    """
    # Matplotlib caches its font list on disk, so it misses fonts that were installed later.
    for path in set(findSystemFonts()) - {font.fname for font in fontManager.ttflist}:
        with suppress(OSError, RuntimeError):  # matplotlib cannot load every font format
            fontManager.addfont(path)
    regular_fonts = (
        font for font in fontManager.ttflist if font.style == "normal" and font.weight == 400
    )
    return {
        font.name: font.fname
        for font in sorted(regular_fonts, key=_get_font_sort_key)
        if Path(font.fname).exists()
    }


@cache
def _find_family_with_glyph(character: str) -> str | None:
    """Return the most preferred installed font family that has a glyph for `character`, or None."""
    files = _find_font_files()
    return next(
        (name for name in files if get_font(files[name]).get_char_index(ord(character))), None
    )


def find_fallback_families(text: str) -> tuple[str, ...]:
    """Return the names of installed font families that can draw the special characters in `text`.

    Characters up to U+04FF and from U+2000 to U+22FF are skipped, because the default font is
    assumed to cover them. Each other character adds the most preferred family that has its glyph,
    if there is such a family. The result has no duplicates.
    """
    # The default font covers Latin, Greek and Cyrillic letters, punctuation, arrows and symbols.
    uncovered_characters = (
        character for character in text if "\u04ff" < character < "\u2000" or character > "\u22ff"
    )
    return tuple(dict.fromkeys(filter(None, map(_find_family_with_glyph, uncovered_characters))))


def configure_plain_text(texts: Iterable[Text]) -> None:
    """Disable mathtext and TeX on each of `texts`, and add fallback fonts to any non-ASCII text."""
    for text in texts:
        text.set_parse_math(False)
        text.set_usetex(False)
        if not text.get_text().isascii():
            families = [
                *text.get_fontfamily(),
                _PREFERRED_FAMILIES[0],
                *find_fallback_families(text.get_text()),
            ]
            text.set_fontfamily(list(dict.fromkeys(families)))
