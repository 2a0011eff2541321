"""Reader for CSV, TSV and other delimited text, which pyarrow parses once per file."""

import csv
import io
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from rocflow.errors import InputError
from rocflow.formatting import quote_value
from rocflow.io.array import ParsingAssumptions
from rocflow.io.files import compute_file_signature, translate_parse_errors
from rocflow.io.names import make_index_names
from rocflow.io.tables.layout import TableLayout, detect_layout
from rocflow.io.tables.separator import MAX_LINE_CHARACTERS, is_number, raise_field_size_limit
from rocflow.io.tables.table import (
    HEAD_ROW_COUNT,
    TABLE_CACHE_SIZE,
    ArrowTable,
    TableReadOptions,
    to_arrow_mask,
    to_numpy,
)
from rocflow.io.tables.text_columns import match_cells
from rocflow.records import BoolArray, IntArray

# The layout is detected from about this many characters, but from at least `MIN_HEAD_LINES` lines.
MAX_HEAD_CHARACTERS = 2**20
MIN_HEAD_LINES = 6
_MAX_QUOTE_SCAN_CHARACTERS = 10_000
_BYTE_ORDER_MARK = "\ufeff"
_QUOTED_PATTERN = r'"[^"]*"'  # a cell with an escaped quote matches as two of these in a row
# The header prefix of numpy.savetxt, and Excel's separator directive.
_PREAMBLE_PATTERN = re.compile(r"^# |^sep=.(?=\s*$)")
_TOTAL_ROW_LABELS = {"total", "totals", "total:", "grand total"}


class _NulByteError(Exception):
    """A NUL byte in decoded text. `TextFile.open_stream` converts it to an InputError."""


@dataclass(frozen=True)
class TextFile:
    """The text of a table: the file at `path`, or `content` for a worksheet converted to CSV.

    It is used as a cache key, which `signature` invalidates when the file changes.
    """

    path: Path
    encoding: str | None = None
    signature: Hashable = None
    content: str | None = None

    @contextmanager
    def open_stream(self) -> Iterator[TextIO]:
        """Yield a stream of the text, and convert decoding errors to InputError."""
        if self.content is not None:
            yield io.StringIO(self.content, newline="")
            return
        try:
            with self.path.open(encoding=self.encoding or "utf-8", newline="") as stream:
                yield stream
        except _NulByteError:
            raise InputError(
                f"{self.path} contains NUL bytes, so it is not {self.encoding or 'UTF-8'} text.\n"
                f"If the file is UTF-16 text, write `{{file: {self.path}, encoding: utf-16}}`. If"
                " the file is binary, save the data as .npy, .npz, .csv, .parquet or .xlsx."
            ) from None
        except UnicodeError:
            raise InputError(
                f"{self.path} is not {self.encoding or 'UTF-8'} text.\nSet `encoding` to the file's"
                f" encoding, as in `{{file: {self.path}, encoding: cp1252}}` (or gb18030,"
                " shift_jis, utf-16). If the file is binary, save the data as .npy, .npz, .csv,"
                " .parquet or .xlsx."
            ) from None
        except LookupError:
            raise InputError(
                f"{self.path} has the unknown encoding {quote_value(self.encoding)}.\n"
                "Set `encoding` to a Python codec name such as cp1252, gb18030 or utf-16."
            ) from None

    def read_head(self, skipped_line_count: int) -> list[str]:
        """Return the first lines of the text, from which the layout of the table is detected.

        The first `skipped_line_count` lines are returned as blank lines, which preserves the line
        numbers. At most `HEAD_ROW_COUNT` further lines follow. Reading stops earlier once there are
        `MIN_HEAD_LINES` further lines and more than `MAX_HEAD_CHARACTERS` characters.

        A byte order mark, the "# " that numpy.savetxt writes before a header, and Excel's "sep="
        directive are removed. Raises InputError for undecodable text, or for a line longer than
        `MAX_LINE_CHARACTERS`.
        """
        lines: list[str] = []
        character_count = 0
        is_in_preamble = True
        with self.open_stream() as stream:
            while line := stream.readline(MAX_LINE_CHARACTERS + 1):
                self._check_line(line)
                if len(lines) < skipped_line_count:
                    lines.append("\n")
                    continue
                if is_in_preamble:
                    line = line.removeprefix(_BYTE_ORDER_MARK)
                    is_in_preamble = line.startswith("# ")
                    line = _PREAMBLE_PATTERN.sub("", line)
                lines.append(line)
                character_count += len(line)
                line_count = len(lines) - skipped_line_count
                if line_count >= HEAD_ROW_COUNT:
                    break
                if character_count > MAX_HEAD_CHARACTERS and line_count >= MIN_HEAD_LINES:
                    break
        return lines

    def _check_line(self, line: str) -> None:
        if "\0" in line:
            raise _NulByteError
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{self.path} has a line longer than the limit of {MAX_LINE_CHARACTERS:,}"
                " characters.\nWrite one row per line, or save the array as .npy."
            )

    def read_from_line(self, start_line: int) -> str:
        """Return the text from `start_line`, which counts from 1, to the end of the file."""
        with self.open_stream() as stream:
            for _ in range(start_line - 1):
                stream.readline()
            content = stream.read()
            if "\0" in content:
                raise _NulByteError
        return content.removeprefix(_BYTE_ORDER_MARK)


class _ParsedRecords(NamedTuple):
    """The data records of a text table as string columns, including the empty records."""

    columns: list[pa.Array]
    line_numbers: IntArray
    nonempty_mask: BoolArray


def _normalize_whitespace(content: str, separator: str, column_count: int) -> str:
    """Return the CSV text `content` without the padding spaces that pyarrow would misparse.

    If `separator` is a space, repeated spaces and the spaces at both ends of each line are removed,
    except inside quotes. With any other separator, the spaces before a quoted cell are removed. In
    addition, if the table's `column_count` is 1, each line that is only `""` becomes the missing
    value `<NA>`.
    """
    if separator == " " and (
        " " in (content[0], content[-1]) or re.search(r"\s\s(?<!\r\n)", content)
    ):
        content = re.sub(rf"(?m)({_QUOTED_PATTERN})|^ +| +(?= |\r|$)", r"\1", content)
    elif '"' in content and (f'{separator} "' in content or '\n "' in content):
        padded_quote_pattern = rf"(?m)(?:^|(?<={re.escape(separator)})) *((?:{_QUOTED_PATTERN})+)"
        content = re.sub(padded_quote_pattern, r"\1", content)
    if column_count == 1 and '""' in content:
        # CSV writers quote a missing value in a single column, to distinguish it from a blank line.
        content = re.sub(r'(?m)^""(?=\r|$)', "<NA>", content)
    return content


def _find_record_lines(content: str, separator: str, start_line: int, path: Path) -> IntArray:
    """Return the line number at which each CSV record in `content` starts.

    A record spans several lines if a quoted cell contains a line break. `start_line` is the line
    number of the first line of `content` in the file at `path`. Raises InputError for malformed
    quoting, such as an unclosed quote, because pyarrow would silently merge the affected rows.
    """
    unpadded_content = re.sub(rf'" +(?={re.escape(separator)}|\r|\n|$)', '"', content)
    reader = csv.reader(io.StringIO(unpadded_content, newline=""), delimiter=separator, strict=True)
    line_offsets = [0]
    try:
        with raise_field_size_limit():
            line_offsets.extend(reader.line_num for _ in reader)
    except csv.Error as error:
        raise InputError(
            f"{path} cannot be parsed from line {start_line + line_offsets[-1]} on: {error}.\n"
            "Check that line for unbalanced quotes, and check that the file is not truncated."
        ) from None
    return np.add(line_offsets[:-1], start_line)


def _find_nonempty_rows(columns: list[pa.Array]) -> BoolArray:
    """Return a boolean mask that is false for the rows whose cells are all empty or whitespace.

    `columns` are the string columns of one table. A null cell does not count as empty.
    """
    empty_mask = np.ones(len(columns[0]), bool)
    for column in columns:
        if not empty_mask.any():
            break
        cells = column if empty_mask.all() else column.filter(to_arrow_mask(empty_mask))
        empty_mask[empty_mask] = to_numpy(pc.binary_length(pc.utf8_trim_whitespace(cells))) == 0
    return ~empty_mask


@lru_cache(TABLE_CACHE_SIZE)
def _parse_records(
    text_file: TextFile,
    separator: str,
    start_line: int,
    column_count: int,
    is_unquoted_na_null: bool,
) -> _ParsedRecords:
    """Parse the data rows of `text_file`, from the 1-based line `start_line` to the end.

    Returns the columns as strings, the line number of each row, and a mask of the non-empty rows.
    The result is cached. If `is_unquoted_na_null` is true, a cell that is NA without quotes becomes
    null. A row that does not have exactly `column_count` cells is skipped if blank, and otherwise
    raises InputError.
    """
    content = text_file.read_from_line(start_line) or "\n"
    content = _normalize_whitespace(content, separator, column_count)
    skipped_indices: list[int] = []
    invalid_rows: list[Any] = []

    def handle_invalid_row(row: Any) -> str:
        if row.text.replace(separator, "").replace('"', "").strip():
            invalid_rows.append(row)
            return "error"
        skipped_indices.append(row.number - 1)
        return "skip"

    column_names = make_index_names(column_count)
    has_quotes = '"' in content
    with translate_parse_errors(text_file.path, "a text table"):
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(content.encode()),
                arrow_csv.ReadOptions(
                    column_names=column_names,
                    use_threads=False,
                    block_size=4 * MAX_LINE_CHARACTERS,  # UTF-8 has up to 4 bytes per character
                ),
                arrow_csv.ParseOptions(
                    delimiter=separator,
                    newlines_in_values=has_quotes,
                    ignore_empty_lines=False,
                    invalid_row_handler=handle_invalid_row,
                ),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(column_names, pa.large_string()),
                    null_values=["NA"],
                    strings_can_be_null=is_unquoted_na_null,
                    quoted_strings_can_be_null=False,
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            if not invalid_rows:
                raise
            invalid_row = invalid_rows[0]
            record_lines = _find_record_lines(content, separator, start_line, text_file.path)
            raise InputError(
                f"{text_file.path} has {invalid_row.actual_columns} cells in line"
                f" {record_lines[invalid_row.number - 1]}; expected {column_count}, as in its other"
                " rows.\nCheck that line for a missing value, an extra separator or a comment, and"
                " that the file is not truncated. If the layout was detected incorrectly, set"
                " `separator` to the column separator (`none` for one column), or `skip` to the"
                " number of lines above the table."
            ) from None
    record_count = len(table) + len(skipped_indices)
    line_numbers: IntArray = np.arange(start_line, start_line + record_count)
    if has_quotes and (content.count('"') % 2 or content.count("\n", 0, -1) + 1 != record_count):
        line_numbers = _find_record_lines(content, separator, start_line, text_file.path)
    if skipped_indices:
        line_numbers = np.delete(line_numbers, skipped_indices)
    columns = [
        column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        for column in table.columns
    ]
    return _ParsedRecords(columns, line_numbers, _find_nonempty_rows(columns))


def _check_data_rows(table: ArrowTable, options: TableReadOptions) -> None:
    """Raise InputError if a data row of `table` repeats the header, or the last row holds totals.

    The last row holds totals if its first cell is a word such as "Total" that occurs only once in
    the column and is not one of `options.classes`. A single-column table is not checked.
    """
    assert table.line_numbers is not None
    if table.column_count == 1:
        return
    first_column, last_column = table.read_columns([0, table.column_count - 1])
    header = table.header
    if header and header[-1] and not is_number(header[-1]):
        header_mask = to_numpy(pc.starts_with(last_column, header[-1])) == 1
        if header_mask.any():
            header_mask &= match_cells(last_column, re.escape(header[-1]))
            header_mask &= match_cells(first_column, re.escape(header[0]))
        if header_mask.any():
            line_number = table.line_numbers[header_mask.argmax()]
            raise InputError(
                f"{table.name} repeats its header in line {line_number}.\nRemove that line."
            )
    last_label = (first_column[-1].as_py() or "").strip()
    if (
        last_label.lower() in _TOTAL_ROW_LABELS
        and last_label not in options.classes
        and match_cells(first_column, last_label).sum() < 2
    ):
        raise InputError(
            f"{table.name} has a row of totals in line {table.line_numbers[-1]}, whose first cell"
            f" is {quote_value(last_label)}.\nRemove that line."
        )


def _is_written_by_r(head_lines: list[str], layout: TableLayout) -> bool:
    """Return whether every cell in the table's first line is quoted, as in a CSV file written by R.

    `head_lines` are the first lines of the file, and `layout` locates the header or the first data
    row among them. R quotes all strings, so an unquoted NA in such a file is a missing value and
    not a label.
    """
    line_number = layout.first_data_line - 1 if layout.header else layout.first_data_line
    line = head_lines[line_number - 1][:_MAX_QUOTE_SCAN_CHARACTERS]
    return bool(re.fullmatch(rf"(?:{_QUOTED_PATTERN}{re.escape(layout.separator)}?)+\s*", line))


def _record_skipped_lines(
    assumptions: ParsingAssumptions, skipped_mask: BoolArray, line_numbers: IntArray
) -> ParsingAssumptions:
    """Return a copy of `assumptions` that records the empty lines that were skipped in a table.

    `skipped_mask` marks the skipped records, and `line_numbers` gives the line of every record. In
    the copy, `rows_after_empty_lines` has the index of the data row that follows each skipped line,
    and `note` also mentions the first skipped line. Returns `assumptions` itself if no line was
    skipped.
    """
    skipped_indices = np.flatnonzero(skipped_mask)
    if not skipped_indices.size:
        return assumptions
    row_indices = tuple((skipped_indices - np.arange(len(skipped_indices))).tolist())
    note = (
        f"{assumptions.note} The empty line {line_numbers[skipped_indices[0]]} was skipped; it may"
        f" be the missing value of row {row_indices[0]}."
    )
    return replace(assumptions, note=note, rows_after_empty_lines=row_indices)


@lru_cache(TABLE_CACHE_SIZE)
def _build_table(
    text_file: TextFile,
    layout: TableLayout,
    is_unquoted_na_null: bool,
    should_keep_empty_rows: bool,
) -> ArrowTable:
    """Parse `text_file` according to `layout`, and return a table of string columns.

    Empty rows at the end of the file are always dropped. Other empty rows are kept only if
    `should_keep_empty_rows` is true. If `is_unquoted_na_null` is true, a cell that is NA without
    quotes becomes null. The result is cached. Raises InputError if a row is malformed, or if there
    is no data row.
    """
    records = _parse_records(
        text_file,
        layout.separator,
        layout.first_data_line,
        layout.column_count,
        is_unquoted_na_null,
    )
    row_mask = records.nonempty_mask
    assumptions = layout.assumptions
    if not row_mask.any():
        raise InputError(
            f"{text_file.path} has a header and is otherwise empty.\n"
            f"Save the file with its data rows. {assumptions.note}"
        )
    trailing_empty_count = row_mask[::-1].argmax()
    non_trailing_mask = np.arange(len(row_mask)) < len(row_mask) - trailing_empty_count
    if should_keep_empty_rows:
        row_mask = non_trailing_mask
    elif layout.column_count == 1:
        skipped_mask = non_trailing_mask & ~row_mask
        assumptions = _record_skipped_lines(assumptions, skipped_mask, records.line_numbers)
    has_all_records = row_mask.all()

    @cache
    def read_column(column_index: int) -> pa.Array:
        column = records.columns[column_index]
        return column if has_all_records else column.filter(to_arrow_mask(row_mask))

    return ArrowTable(
        name=str(text_file.path),
        header=layout.header,
        column_count=layout.column_count,
        row_count=int(row_mask.sum()),
        read_columns=lambda column_indices: list(map(read_column, column_indices)),
        read_head=lambda column_index: read_column(column_index)[:HEAD_ROW_COUNT].to_pylist(),
        header_line=layout.header_line,
        line_numbers=records.line_numbers[row_mask],
        decimal_hints=layout.decimal_hints,
        assumptions=assumptions,
    )


def read_text_table(
    text_file: TextFile, options: TableReadOptions, separator: str | None = None
) -> ArrowTable:
    """Detect the header and the separator of `text_file`, and parse it into string columns.

    If `separator` is None, the separator in `options.source` is used, or else the separator is
    detected. Raises InputError if the text is malformed or empty, repeats its header, or ends with
    a row of totals.
    """
    head_lines = text_file.read_head(options.source.skip or 0)
    layout = detect_layout(head_lines, options, separator)
    # In a table that also holds other arrays, an empty row belongs to none of them.
    has_single_array = layout.column_count == 1 or not options.columns
    should_keep_empty_rows = options.allows_missing and has_single_array
    is_unquoted_na_null = _is_written_by_r(head_lines, layout)
    table = _build_table(text_file, layout, is_unquoted_na_null, should_keep_empty_rows)
    _check_data_rows(table, options)
    return table


def open_table(options: TableReadOptions) -> ArrowTable:
    """Return the delimited text file `options.source.file` as a table of string columns.

    The parsed rows are cached until the file changes. Raises InputError for an invalid file.
    """
    source = options.source
    text_file = TextFile(source.file, source.encoding, compute_file_signature(source.file))
    return read_text_table(text_file, options)
