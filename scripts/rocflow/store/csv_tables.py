"""Reads and writes tables as CSV, escaping cells that a spreadsheet would run as formulas."""

import csv
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.records import Table

# Matches text that a spreadsheet treats as a formula. It also matches such text after leading
# apostrophes, so that the escaping is reversible.
_FORMULA_PATTERN = re.compile(r"'*(?![-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?\Z)[-+=@\t\r]")


def serialize_rows(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> bytes:
    """Return the column names `header` and the cells in `rows` as UTF-8 CSV.

    None and NaN become empty cells. Text that a spreadsheet would run as a formula, such as `=1+1`,
    is prefixed with an apostrophe.
    """
    return _encode_csv(map(_escape_cell, header), (map(_escape_cell, row) for row in rows))


def serialize_table(table: Table) -> bytes:
    """Return `table` as UTF-8 CSV with a header row.

    Booleans become 0 and 1, NaN becomes an empty cell, and a text cell that a spreadsheet would run
    as a formula is prefixed with `'`.
    """
    escaped_columns = map(_escape_column, table.values())
    return _encode_csv(table, zip(*escaped_columns, strict=True))


def read_table(path: Path, text_column_names: Collection[str]) -> Table:
    """Read a CSV file that `serialize_table` wrote, and return its columns by name.

    Columns in `text_column_names` become object arrays of strings, with the formula escaping
    removed. All other columns are parsed as floats, with NaN for an empty cell.
    """
    with path.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    columns = zip(*rows, strict=True) if rows else [()] * len(header)
    table = {}
    for name, cells in zip(header, columns, strict=True):
        if name in text_column_names:
            table[name] = _parse_text_column(cells)
        else:
            table[name] = np.array([cell or "nan" for cell in cells], dtype=float)
    return table


def get_text_column_names(table: Table) -> list[str]:
    """Return the names of the columns of `table` that have a string or object dtype."""
    return [name for name, column in table.items() if column.dtype.kind in "OU"]


def convert_table_to_records(table: Table) -> list[Mapping[str, Any]]:
    """Return one dictionary for each row of `table`, with None for an empty string or NaN."""
    rows = zip(*(column.tolist() for column in table.values()), strict=True)
    return [
        {
            name: None if cell == "" or cell != cell else cell
            for name, cell in zip(table, row, strict=True)
        }
        for row in rows
    ]


def _encode_csv(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> bytes:
    """Return `header` and the already escaped `rows` as UTF-8 CSV with LF line endings."""
    lines: list[str] = []
    # With `lineterminator="\n"` the writer would not quote a cell that contains "\r", so it
    # writes "\r\n", which is replaced here.
    writer = csv.writer(SimpleNamespace(write=lambda line: lines.append(line[:-2] + "\n")))
    writer.writerow(header)
    writer.writerows(rows)
    return "".join(lines).encode(errors="backslashreplace")


def _escape_cell(value: Any) -> Any:
    """Return `value` in the form in which it is written to a CSV cell.

    NaN becomes None, which is written as an empty cell. Text that a spreadsheet would run as a
    formula is prefixed with an apostrophe. Any other value is returned unchanged.
    """
    if isinstance(value, str):
        return "'" + value if _FORMULA_PATTERN.match(value) else value
    return None if value != value else value


def _escape_column(column: NDArray[Any]) -> list[Any]:
    """Return the values of `column` as a list of CSV cells.

    Booleans become 0 and 1. NaN and text are converted as in `_escape_cell`.
    """
    if column.dtype.kind in "OU":
        escaped_by_cell = {cell: _escape_cell(cell) for cell in set(column.tolist())}
        return [escaped_by_cell[cell] for cell in column.tolist()]
    if column.dtype == bool:
        column = column.astype(int)
    cells: list[Any] = column.tolist()
    for row_index in np.flatnonzero(column != column).tolist():
        cells[row_index] = None
    return cells


def _parse_text_column(cells: Sequence[str]) -> NDArray[Any]:
    """Return `cells` as an object array, without the `'` that `_escape_cell` added."""
    unescaped_by_cell = {}
    for cell in set(cells):
        is_escaped = cell.startswith("'") and _FORMULA_PATTERN.match(cell)
        unescaped_by_cell[cell] = cell[1:] if is_escaped else cell
    return np.array([unescaped_by_cell[cell] for cell in cells], dtype=object)
