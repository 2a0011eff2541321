"""Reader for Excel workbooks. Calamine parses a worksheet, which is then read as CSV text."""

import csv
import io
import re
import zipfile
from collections.abc import Hashable
from dataclasses import replace
from datetime import date
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from python_calamine import CalamineWorkbook

from rocflow.errors import InputError
from rocflow.formatting import format_list, quote_value
from rocflow.io.files import check_compression_ratio, compute_file_signature, translate_parse_errors
from rocflow.io.names import format_label, match_names
from rocflow.io.tables.delimited import TextFile, read_text_table
from rocflow.io.tables.separator import MAX_TITLE_ROWS, is_number
from rocflow.io.tables.table import HEAD_ROW_COUNT, TABLE_CACHE_SIZE, ArrowTable, TableReadOptions

MAX_EMPTY_CELLS = 10_000_000  # of one worksheet
_READ_CHUNK_BYTES = 2**22
_XML_HEAD_BYTES = 999
_MAX_COLUMN_LETTERS = 9
# A cell element that is not self-closing, and so has a value. It captures the column and the row.
_CELL_PATTERN = re.compile(rb"""[<:]c\s[^<>]*?\br=["']([A-Z]+)(\d+)["'][^<>]*(?<!/)>""")
_STRING_COUNT_PATTERN = re.compile(rb"""uniqueCount=["'](\d+)""")


def _check_workbook_size(path: Path) -> None:
    """Raise InputError if loading the Excel workbook at `path` could exhaust the memory.

    The workbook is rejected if it fails `check_compression_ratio`, or if a sheet has more than
    `MAX_EMPTY_CELLS` empty cells up to its last used row and column. The parser, Calamine,
    allocates all of those cells, and aborts the process if the allocation fails.
    """
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        decompressed_bytes = sum(entry.file_size for entry in entries)
        check_compression_ratio(path, path.stat().st_size, decompressed_bytes, "the sheet as CSV")
        for entry in entries:
            row_count, column_count, value_count = _measure_sheet(archive, entry)
            if row_count * column_count > value_count + MAX_EMPTY_CELLS:
                raise InputError(
                    f"{path} has a sheet of {row_count:,} rows by {column_count:,} columns with"
                    f" only {value_count:,} values; the limit is {MAX_EMPTY_CELLS:,} empty cells.\n"
                    "Delete the cells outside the table, or save the table as CSV."
                )


def _measure_sheet(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> tuple[int, int, int]:
    """Scan the XML file `entry` of the workbook `archive`, and return the size of its worksheet.

    Returns (last used row number, last used column number, number of cells with a value). Rows and
    columns count from 1, and all three numbers are 0 if `entry` is not a worksheet. Raises
    ValueError if `entry` declares a number of shared strings that exceeds its own size in bytes.
    """
    row_count = column_count = value_count = 0
    with archive.open(entry) as stream:
        while chunk := stream.read(_READ_CHUNK_BYTES):
            string_counts = _STRING_COUNT_PATTERN.findall(chunk[:_XML_HEAD_BYTES])
            if any(int(string_count) > entry.file_size for string_count in string_counts):
                raise ValueError("it declares more shared strings than it contains")
            cells = _CELL_PATTERN.findall(chunk)
            value_count += len(cells)
            row_count = max([row_count, *(int(row_number) for _, row_number in cells)])
            column_letters = {letters for letters, _ in cells}
            column_count = max([column_count, *map(_parse_column_letters, column_letters)])
    return row_count, column_count, value_count


def _parse_column_letters(letters: bytes) -> int:
    """Return the number of the spreadsheet column `letters`: 1 for A, 27 for AA."""
    column_number = 0
    for letter in letters[:_MAX_COLUMN_LETTERS]:
        column_number = 26 * column_number + letter - ord("A") + 1
    return column_number


class _Sheet:
    """The cell values of one worksheet, as a list of rows."""

    def __init__(self, cells: list[list[Any]]) -> None:
        self.cells = cells
        string_rows = (list(map(format_label, row)) for row in cells[:HEAD_ROW_COUNT])
        self.head_rows = [row for row in string_rows if any(row)]

    def is_table(self, options: TableReadOptions) -> bool:
        """Return whether this worksheet appears to hold the table that `options` requests.

        If `options.required_columns` is not empty, one of the first `MAX_TITLE_ROWS` non-empty rows
        must contain all of those names. Otherwise the first rows must look like data rather than
        notes, by containing a repeated value or at least two numbers.
        """
        if options.required_columns:
            return any(map(options.matches_header, self.head_rows[:MAX_TITLE_ROWS]))
        cells = [cell for row in self.head_rows for cell in row if cell]
        return len(set(cells)) < len(cells) or sum(map(is_number, cells)) > 1

    @cached_property
    def csv_text(self) -> str:
        """The sheet as CSV, with a blank line for each empty row."""
        buffer = io.StringIO()
        rows = (list(map(format_label, row)) for row in self.cells)
        csv.writer(buffer, lineterminator="\n").writerows(row if any(row) else () for row in rows)
        return buffer.getvalue()

    def find_date_columns(self, row_count: int) -> frozenset[int]:
        """Return the indices of the columns that contain at least one date and no other values.

        Empty cells are ignored. Only the last `row_count` non-empty rows are examined, which
        excludes the titles and the header.
        """
        data_rows = [row for row in self.cells if any(cell != "" for cell in row)][-row_count:]
        return frozenset(
            column_index
            for column_index, cells in enumerate(zip(*data_rows, strict=True))
            if all(isinstance(cell, date) or cell == "" for cell in cells) and any(cells)
        )


@lru_cache(TABLE_CACHE_SIZE)
def _load_sheets(
    path: Path, sheet_name: str | None, _signature: Hashable
) -> tuple[list[str], dict[str, _Sheet]]:
    """Return all sheet names of the workbook at `path`, and the loaded sheets by name.

    Every sheet is loaded if `sheet_name` is None, and otherwise only the matching sheet, if any.
    The result is cached, and `_signature` invalidates it when the file changes. Raises InputError
    for a corrupt or oversized workbook.
    """
    sheets = {}
    with translate_parse_errors(path, "an xlsx workbook"):
        _check_workbook_size(path)
        with CalamineWorkbook.from_path(path) as workbook:
            all_names = workbook.sheet_names
            selected_names = all_names
            if sheet_name is not None:
                [sheet_index] = match_names([sheet_name], all_names)
                selected_names = [] if sheet_index is None else [all_names[sheet_index]]
            for name in selected_names:
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
                sheets[name] = _Sheet([] if sheet.start is None else list(sheet.iter_rows()))
    return all_names, sheets


def open_table(options: TableReadOptions) -> ArrowTable:
    """Return a worksheet of the Excel workbook `options.source.file` as a table of string columns.

    `options.source.key` is the name of the sheet. If the name is None, the candidates are the
    sheets that pass `_Sheet.is_table`. If no sheet passes, the candidates are the non-empty sheets.
    Raises InputError if the named sheet does not exist, if there are several candidates, or if the
    workbook or the table is invalid.
    """
    path = options.source.file
    sheet_name = options.source.key
    all_names, sheets = _load_sheets(path, sheet_name, compute_file_signature(path))
    candidate_names = [name for name, sheet in sheets.items() if sheet.is_table(options)]
    if not candidate_names:
        candidate_names = [name for name, sheet in sheets.items() if sheet.head_rows]
    if not candidate_names:
        candidate_names = list(sheets)[:1]
    if len(candidate_names) != 1:
        if candidate_names:
            cause = f"{len(candidate_names)} sheets that could be the table"
        else:
            cause = f"no sheet {quote_value(sheet_name)}"
        raise InputError(
            f"{path} has {cause}; its sheets are {format_list(all_names)}.\n"
            "Set `key` next to `file` to the name of the sheet to read."
        )
    sheet = sheets[candidate_names[0]]
    table = read_text_table(TextFile(path, content=sheet.csv_text), options, separator=",")
    if options.role == "inputs":
        return replace(table, date_columns=sheet.find_date_columns(table.row_count))
    return table
