"""Formatting of tables as LaTeX, with all user-supplied text escaped."""

import re
import unicodedata
from collections.abc import Sequence

from rocflow.figures.display_names import estimate_text_width

_ESCAPES = {character: "\\" + character for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\texttt{\char18}",
    "[": "{[}",  # at the start of a row, [ and * would be arguments of the preceding \\
    "*": "{*}",
    "\N{NO-BREAK SPACE}": "~",
    "\N{EN DASH}": "--",
    "\N{EM DASH}": "---",
    "\N{HORIZONTAL ELLIPSIS}": r"\dots{}",
    "\N{MINUS SIGN}": "$-$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{MICRO SIGN}": r"$\mu$",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "∞": r"$\infty$",
}
_ESCAPES |= {letter: letter for letter in "ßæÆøØœŒłŁ"}
_GREEK_LETTER_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi - pi rho varsigma"
    " sigma tau upsilon phi chi psi omega"
)
_ESCAPES |= {
    chr(code): f"$\\{name}$"
    for code, name in enumerate(_GREEK_LETTER_NAMES.split(), 0x3B1)
    if name != "-"
}
_ACCENT_COMMANDS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_MAX_WORD_LENGTH = 16  # characters; a longer word gets break points
_MAX_TEXT_WIDTH_EM = 15
_DIGIT_WIDTH_EM = 0.55
_MAX_ROWS_PER_FLOAT = 18  # fits on a page at two lines per row

_PREAMBLE = r"""
% Compile this file by itself, or \input it after loading array, booktabs and graphicx.
\expandafter\ifx\csname @nodocument\endcsname\relax\def\rocflowend{}\else
  \documentclass{article}\usepackage{array,booktabs,graphicx}\usepackage[margin=2cm]{geometry}
  \def\rocflowend{\end{document}}\begin{document}
\fi
""".lstrip()
# If no font has a character, pdfLaTeX fails, and XeLaTeX and LuaLaTeX silently drop it.
_FALLBACK_CHARACTER_MACRO = r"""\ifdefined\Umathcode
  \providecommand\rocflowchar[2]{\iffontchar\font"#2 #1\else[U+#2]\fi}
\else\providecommand\rocflowchar[2]{[U+#2]}\fi
"""


def _escape_character(character: str) -> str:
    """Return the LaTeX source that prints `character`, or a space if `character` is unprintable.

    A non-ASCII character with no LaTeX command is wrapped in the `rocflowchar` macro. That macro
    prints "[U+XXXX]" instead of the character under pdfLaTeX, or if the font lacks the glyph.
    """
    if character in _ESCAPES:
        return _ESCAPES[character]
    if not character.isprintable():
        return " "
    if character.isascii():
        return character
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENT_COMMANDS:
        return f"\\{_ACCENT_COMMANDS[marks[0]]}{{{letter}}}"
    return f"\\rocflowchar{{{character}}}{{{ord(character):04X}}}\\allowbreak{{}}"


def _split_long_word(word: str) -> list[str]:
    """Split `word` into segments of about `_MAX_WORD_LENGTH` characters, for line breaking.

    A segment ends earlier if it reaches "_", "/", "=" or "-". `word` is returned as a single
    segment if it has at most `_MAX_WORD_LENGTH` characters or contains a no-break space.
    """
    if len(word) <= _MAX_WORD_LENGTH or "\N{NO-BREAK SPACE}" in word:
        return [word]
    pattern = rf"(?s).{{1,{_MAX_WORD_LENGTH}}}?(?:[_/=-]|\Z)|.{{{_MAX_WORD_LENGTH}}}"
    return re.findall(pattern, word)


def _escape_segment(segment: str) -> str:
    """Escape the text `segment` for LaTeX.

    "{}" is inserted between repeated hyphens and between repeated apostrophes, so that LaTeX does
    not combine them into a dash or a double quote.
    """
    runs = re.split("(?<=-)(?=-)|(?<=')(?=')", segment)
    return "{}".join("".join(map(_escape_character, run)) for run in runs)


def escape_latex(text: str) -> str:
    """Return the LaTeX source that prints `text` literally, with break points in long words."""
    words = unicodedata.normalize("NFC", text).split(" ")
    return " ".join(
        r"\allowbreak{}".join(map(_escape_segment, _split_long_word(word))) for word in words
    )


def _format_column_spec(cells: Sequence[str], is_numeric: bool) -> str:
    """Return the LaTeX `tabular` column specifier for a column that contains the texts `cells`.

    If `is_numeric`, the column is right-aligned and as wide as its widest word, so that a
    confidence interval wraps below its value. Otherwise the column is left-aligned and as wide as
    its widest cell, up to `_MAX_TEXT_WIDTH_EM` em.
    """
    if is_numeric:
        width = _DIGIT_WIDTH_EM * max(
            estimate_text_width(word) for cell in cells for word in cell.split(" ")
        )
        return rf">{{\raggedleft\arraybackslash}}p{{{width + 0.5:.1f}em}}"
    width = min(_MAX_TEXT_WIDTH_EM, _DIGIT_WIDTH_EM * max(map(estimate_text_width, cells)) + 0.5)
    return rf">{{\raggedright\arraybackslash}}p{{{width:.1f}em}}"


def format_latex_table(
    caption: str,
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    numeric_flags: Sequence[bool],
) -> str:
    """Return the LaTeX source of a table, which compiles alone or inside another document.

    `caption`, `header` and `rows` are plain text, which this function escapes. `numeric_flags` has
    one flag for each column, and True right-aligns the column. A new `table*` environment starts
    after every `_MAX_ROWS_PER_FLOAT` rows. A table that is wider than the line width is scaled
    down.
    """
    columns = zip(zip(header, *rows, strict=True), numeric_flags, strict=True)
    column_specs = "\n  ".join(
        _format_column_spec(cells, is_numeric) for cells, is_numeric in columns
    )
    header_line, *row_lines = (
        " & ".join(map(escape_latex, row)) + r" \\" for row in (header, *rows)
    )
    lines = []
    for start in range(0, len(row_lines), _MAX_ROWS_PER_FLOAT):
        if start == 0:
            caption_line = f"\\caption{{{escape_latex(caption)}}}"
        else:
            caption_line = r"\addtocounter{table}{-1}\caption{Continued.}"
        lines += [
            r"\begin{table*}[tp]\centering\footnotesize\setlength{\tabcolsep}{3pt}",
            r"\renewcommand{\arraystretch}{1.3}",
            caption_line,
            r"\smallskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            f"\\begin{{tabular}}{{\n  {column_specs}}}",
            r"\toprule",
            header_line,
            r"\midrule",
            *row_lines[start : start + _MAX_ROWS_PER_FLOAT],
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table*}",
        ]
        if len(row_lines) > _MAX_ROWS_PER_FLOAT:
            lines.append(r"\clearpage")  # LaTeX limits the number of pending floats
    body = "\n".join(lines)
    macros = _FALLBACK_CHARACTER_MACRO if r"\rocflowchar" in body else ""
    return _PREAMBLE + macros + body + "\n\\rocflowend\n"
