"""Heuristics that detect the separator of a text table. docs/input-files.md documents them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from rocflow.errors import InputError
from rocflow.formatting import quote_value
from rocflow.io.array import ArrayRole
from rocflow.io.names import is_missing_number
from rocflow.io.tables.table import TableReadOptions

SEPARATORS = "\t;,| "  # in order of preference
NO_SEPARATOR = "\x1f"  # for a single-column file: a control character that text does not contain
MAX_LINE_CHARACTERS = 8_000_000
MAX_TITLE_ROWS = 50
_SAMPLE_LINE_COUNT = 4 * MAX_TITLE_ROWS
_MIN_CONSISTENT_ROW_FRACTION = 0.75
_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " ", "none": NO_SEPARATOR}

# M stands for the decimal mark, and G for the thousands separator.
_NUMBER_TEMPLATE = (
    r"[-+]?(?:(?:(?:\d+|[1-9]\d?\d?(?:G\d{3})+)(?:M\d*)?|M\d+)(?:[eE][-+]?\d+)?|[Ii]nf)"
)
# For each decimal mark, a regex for a thousands separator, and one for a number.
THOUSANDS_PATTERNS = {".": "[,' \xa0\u202f]", ",": "[.' \xa0\u202f]"}
NUMBER_PATTERNS = {
    mark: _NUMBER_TEMPLATE.replace("M", f"[{mark}]").replace("G", thousands_pattern)
    for mark, thousands_pattern in THOUSANDS_PATTERNS.items()
}
_ANY_NUMBER_PATTERN = re.compile("|".join([*NUMBER_PATTERNS.values(), "(?i:true|false)"]))
_DECIMAL_COMMA_PATTERN = re.compile(r"(-?\d+)(?:,(\d+)(?:[eE][-+]?\d+)?)?")


class Record(NamedTuple):
    """One CSV record, which spans several lines if a cell has a line break. Lines count from 1."""

    first_line: int
    last_line: int
    cells: list[str]


def is_number(cell: str) -> bool:
    """Return whether the text `cell` is "true", "false", or a number such as "0.5" or "0,5"."""
    return _ANY_NUMBER_PATTERN.fullmatch(cell.replace("\N{MINUS SIGN}", "-")) is not None


@contextmanager
def raise_field_size_limit() -> Iterator[None]:
    """Set the `csv` module's field size limit to `MAX_LINE_CHARACTERS` for the `with` block.

    The limit is process-wide, and is restored afterwards.
    """
    previous_limit = csv.field_size_limit(MAX_LINE_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def split_records(lines: Sequence[str], separator: str) -> list[Record]:
    """Parse `lines` as CSV with `separator`, and return the non-empty records, with cells stripped.

    Parsing stops silently at the first malformed record.
    """
    if separator == " ":
        lines = [line.strip() + "\n" for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    records = []
    previous_line = 0
    with raise_field_size_limit(), suppress(csv.Error):
        for cells in reader:
            stripped_cells = [cell.strip() for cell in cells]
            if any(stripped_cells):
                records.append(Record(previous_line + 1, reader.line_num, stripped_cells))
            previous_line = reader.line_num
    return records


def find_modal_width(rows: Sequence[list[str]]) -> int:
    """Return the most common number of cells per row in the second half of `rows`.

    A tie is resolved in favour of the larger number. The first half of `rows` is ignored because it
    may contain titles.
    """
    width_counts = Counter(map(len, rows[len(rows) // 2 :]))
    return max(width_counts, key=lambda width: (width_counts[width], width))


def _is_space_separated(
    rows: list[list[str]], last_line: str, role: ArrayRole, has_other_evidence: bool
) -> bool:
    """Return whether spaces separate a table's columns, rather than occur in values like "stage 2".

    `rows` are the table's first lines split at spaces, and `last_line` is the last of those lines
    before splitting. All rows in the second half of `rows` must have the same number of cells, and
    the first cell of the last row must not end with a comma or a semicolon. One of these conditions
    must also hold:

    - `has_other_evidence` is true: the caller found the requested header or a row of numbers.
    - The first column has distinct integers.
    - `last_line` starts or ends with a quote.
    - A column is numeric, and `role`, the kind of data in the table, is not "labels".
    """
    data_rows = rows[len(rows) // 2 :]
    if len(set(map(len, data_rows))) > 1 or data_rows[-1][0].endswith((",", ";")):
        return False
    first_column = [row[0] for row in data_rows]
    is_unique = len(set(first_column)) == len(first_column)
    has_row_numbers = is_unique and all(map(str.isdecimal, first_column))
    has_numeric_column = role != "labels" and any(
        all(map(is_number, cells)) for cells in zip(*data_rows, strict=True)
    )
    stripped_line = last_line.strip()
    has_quotes = stripped_line.startswith('"') or stripped_line.endswith('"')
    return has_other_evidence or has_row_numbers or has_quotes or has_numeric_column


class _SeparatorScore(NamedTuple):
    """The evidence for a candidate separator. Scores compare as tuples, and higher is better."""

    has_named_columns: bool
    ends_with_numbers: bool
    consistent_row_count: int


def _score_separator(
    lines: Sequence[str], separator: str, options: TableReadOptions
) -> _SeparatorScore | None:
    """Rate how well `separator` splits `lines` into columns, or return None if it is implausible.

    The rating is a tuple in which higher is better: whether a header has the columns that `options`
    requests, whether the last row is numeric, and how many rows have the most common width. The
    separator is implausible if it gives a single column or irregular row widths, if the requested
    column name fills a whole line, or if it is a space that appears to be part of the values.
    """
    rows = [record.cells for record in split_records(lines, separator)]
    if not rows:
        return None
    column_count = find_modal_width(rows)
    if column_count == 1:
        return None
    consistent_rows = [row for row in rows if len(row) == column_count]
    has_index_column = len({row[0] for row in consistent_rows}) == len(consistent_rows)
    # R writes no header cell for the column of row names.
    min_header_width = column_count - 1 if has_index_column else column_count
    header_widths = [len(row) for row in rows[:MAX_TITLE_ROWS] if options.matches_header(row)]
    has_named_columns = any(width >= min_header_width for width in header_widths)
    if 1 in header_widths and not has_named_columns:
        return None
    ends_with_numbers = all(is_missing_number(cell) or is_number(cell) for cell in rows[-1])
    if separator == " ":
        has_other_evidence = ends_with_numbers or has_named_columns
        if not _is_space_separated(rows, lines[-1], options.role, has_other_evidence):
            return None
    elif len(consistent_rows) < _MIN_CONSISTENT_ROW_FRACTION * (len(rows) - MAX_TITLE_ROWS):
        return None  # irregular, like the commas in a column of sentences
    return _SeparatorScore(has_named_columns, ends_with_numbers, len(consistent_rows))


def _has_decimal_commas(lines: Sequence[str], options: TableReadOptions) -> bool:
    """Return whether each of `lines`, such as "0,25", is one number with a decimal comma.

    False means that any commas are separators or text. The decision uses the configured `decimal`,
    the header, the values and `options.role`. Raises InputError if the table holds scores and both
    readings are plausible.
    """
    source = options.source
    matches = [_DECIMAL_COMMA_PATTERN.fullmatch(line.strip()) for line in lines]
    data_start = next((index for index, match in enumerate(matches) if match), len(lines))
    number_parts = [match.groups() for match in matches[data_start:] if match]
    if not number_parts or None in matches[data_start:] or source.decimal == ".":
        return False
    integer_parts, fraction_parts = map(set, zip(*number_parts, strict=True))
    if source.decimal or fraction_parts == {None}:
        return True
    if data_start > 0:
        has_single_name_header = "," not in lines[data_start - 1]
        return has_single_name_header and (options.role != "labels" or fraction_parts == {"0"})
    if options.role != "scores" or fraction_parts <= {"0", "1"}:
        return False
    if integer_parts <= {"0", "1"} or None in fraction_parts:
        return True
    raise InputError(
        f"{source.file} has ambiguous lines such as {quote_value(lines[-1].strip())}: each is"
        " either two numbers or one number with a decimal comma.\nNext to `file`, set"
        ' `separator: ","` for two numbers, or `decimal: ","` for one number.'
    )


def detect_separator(lines: Sequence[str], options: TableReadOptions) -> str:
    """Return the configured separator, or else the entry of `SEPARATORS` that best splits `lines`.

    Returns `NO_SEPARATOR` for a single-column table. Raises InputError if the configured separator
    is invalid, or if a comma may be either a separator or a decimal mark.
    """
    source = options.source
    if source.separator is not None:
        separator = _NAMED_SEPARATORS.get(source.separator.lower(), source.separator)
        if len(separator) != 1 or not separator.isascii() or separator in '"\r\n\0':
            raise InputError(
                f"{source.file} has the invalid separator {quote_value(separator)}.\n"
                "Set `separator` to one character (ASCII, not a quote or a line break), or to"
                " `tab`, `space` or `none`."
            )
        return separator
    lines = [line for line in lines[:_SAMPLE_LINE_COUNT] if line.strip()]
    scores = {}
    for separator in SEPARATORS:
        score = _score_separator(lines, separator, options)
        if score is not None:
            scores[separator] = score
    if not scores or _has_decimal_commas(lines, options):
        return NO_SEPARATOR
    return max(scores, key=scores.__getitem__)
