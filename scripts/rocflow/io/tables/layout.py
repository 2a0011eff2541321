"""Heuristics that detect the header and the first data row of a text table.

docs/input-files.md documents them. A wrong result changes the row count, which
`rocflow.data.alignment` then detects and reports.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rocflow.errors import InputError
from rocflow.formatting import format_list
from rocflow.io.array import ParsingAssumptions
from rocflow.io.files import check_column_count
from rocflow.io.names import is_missing_number, make_index_names, match_names
from rocflow.io.tables.separator import (
    MAX_TITLE_ROWS,
    NUMBER_PATTERNS,
    Record,
    detect_separator,
    find_modal_width,
    is_number,
    split_records,
)
from rocflow.io.tables.table import DecimalHints, TableReadOptions

_INTEGER_PATTERN = re.compile(r"-?\d+")
# Column types are inferred from a sample of rows, which is smaller for a wide table.
_MIN_SAMPLE_ROWS = 3
_MAX_SAMPLE_ROWS = 20
_MAX_SAMPLE_CELLS = 20_000
_MAX_DECIMAL_SAMPLE_CELLS = 5000
_MAX_FULL_WIDTH_TITLE_ROWS = 10


@dataclass(frozen=True)
class TableLayout:
    """The separator, header, first data line and number format of a text table."""

    separator: str
    header: tuple[str, ...] | None
    header_line: int | None  # line numbers count from 1
    first_data_line: int
    column_count: int
    decimal_hints: DecimalHints
    assumptions: ParsingAssumptions


def _mask_digits(cell: str) -> str:
    """Return `cell` with each run of digits replaced by "0", so "p1" and "p23" both give "p0"."""
    return re.sub(r"\d+", "0", cell)


def _are_integers(cells: Iterable[str]) -> bool:
    return all(map(_INTEGER_PATTERN.fullmatch, cells))


def _are_mostly_numbers(cells: Sequence[str]) -> bool:
    """Return whether more than half of the non-missing `cells` are numbers."""
    return 2 * sum(map(is_number, cells)) > len(cells) - sum(map(is_missing_number, cells))


class _TableHead:
    """The first records of a text table, with tests for title rows and the header.

    The type of each column is inferred from the last few of these records.
    """

    def __init__(self, records: list[Record], options: TableReadOptions) -> None:
        self.records = records
        self.options = options
        self.rows = [record.cells for record in records]
        self.column_count = find_modal_width(self.rows)
        check_column_count(options.source.file, self.column_count)

        data_rows = [row for row in self.rows[len(records) // 2 :] if len(row) == self.column_count]
        sample_size = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // self.column_count)
        sample_size = max(_MIN_SAMPLE_ROWS, sample_size)
        columns = list(zip(*data_rows[-sample_size:], strict=True))
        # The indices of the columns with no empty cell, and of those with mostly numbers.
        self.complete_columns = [index for index, cells in enumerate(columns) if all(cells)]
        self.numeric_columns = [
            index for index, cells in enumerate(columns) if _are_mostly_numbers(cells)
        ]
        self.is_last_column_empty = not any(columns[-1])

        first_column = columns[0]
        is_unique = all(first_column) and len(set(first_column)) == len(first_column)
        has_id_type = 0 not in self.numeric_columns or _are_integers(first_column)
        self.is_first_column_id = is_unique and has_id_type
        self.has_index_column = self.is_first_column_id and self.column_count > 1

    def get_aligned_cells(self, row_index: int) -> list[str]:
        """Return the cells of the row at `row_index`, adjusted to the table's width where possible.

        - A row that is one cell short gets an empty cell at the end if the last column is empty, or
        else at the start if the first column holds row ids.
        - A single cell directly above an all-numeric table is split into column names, if the split
        gives `column_count` names. For a table of labels, this also requires known classes.
        - The cells beyond `column_count` are removed if all of them are empty.

        Any other row is returned unchanged.
        """
        row = self.rows[row_index]
        if len(row) == self.column_count - 1 and self.is_last_column_empty:
            return [*row, ""]
        if len(row) == self.column_count - 1 and self.has_index_column:
            return ["", *row]  # R writes no header cell for the column of row names
        is_numeric_matrix = len(self.numeric_columns) == self.column_count > 1
        if len(row) == 1 and is_numeric_matrix and self.has_number(row_index + 1):
            # A header from numpy.savetxt may use a different separator than the data.
            separator_pattern = r"\s*[,;\t]\s*" if set(row[0]) & set(",;\t") else r"\s+"
            names = re.split(separator_pattern, row[0])
            accepts_names = self.options.role != "labels" or self.options.classes
            if len(names) == self.column_count and accepts_names:
                return names
        return row if any(row[self.column_count :]) else row[: self.column_count]

    def has_number(self, row_index: int) -> bool:
        """Return whether the row at `row_index` exists and has a number in any numeric column."""
        if row_index >= len(self.rows):
            return False
        row = self.rows[row_index]
        return any(is_number(row[index]) for index in self.numeric_columns if index < len(row))

    def _get_rows_below(self, row_index: int) -> list[list[str]]:
        """Return the rows after `row_index` that have exactly `column_count` cells."""
        return [row for row in self.rows[row_index + 1 :] if len(row) == self.column_count]

    def _is_data_cell(self, row_index: int, column_index: int) -> bool:
        """Return whether the cell at `row_index` and `column_index` looks like data, not a name.

        A cell looks like data if it is a known class name in a table of labels, denotes a missing
        value, or occurs again lower in the same column. For the last test, cells that differ only
        in their digits, such as "p1" and "p23", count as equal.
        """
        cell = self.get_aligned_cells(row_index)[column_index]
        is_class = self.options.role == "labels" and cell in self.options.classes
        if is_class or is_missing_number(cell):
            return True
        cells_below = {_mask_digits(row[column_index]) for row in self._get_rows_below(row_index)}
        return _mask_digits(cell) in cells_below

    def _is_integer_header(self, row_index: int) -> bool:
        """Return whether the row at `row_index` is a header whose column names are integers.

        The row's non-empty cells in the numeric columns must be distinct integers. The first of
        these rules that applies then decides:

        1. The row is a header if its first cell is empty above a column of row ids, or if the
        integers are 0, 1, 2, ... in three or more columns.
        2. In a table of labels with several such columns and several lower rows, if the integers
        are not just 0 and 1, the row is a header exactly when the lower rows look one-hot encoded.
        3. The row is a header if the integers count up from 0 or are several class names, and every
        lower row contains a non-integer.
        """
        row = self.get_aligned_cells(row_index)
        column_indices = [index for index in self.numeric_columns if row[index]]
        names = tuple(row[index] for index in column_indices)
        if not names or len(set(names)) < len(names) or not _are_integers(names):
            return False
        is_default_header = names == make_index_names(len(names))
        if (not row[0] and self.has_index_column) or (is_default_header and len(names) > 2):
            return True
        cell_sets_below = [
            {lower_row[index] for index in column_indices}
            for lower_row in self._get_rows_below(row_index)
        ]
        binary_cells = {"0", "1"}
        if (
            self.options.role == "labels"
            and min(len(names), len(cell_sets_below)) > 1
            and not binary_cells.issuperset(names)
        ):  # it is a header if the rows below are one-hot
            return all(
                cells <= binary_cells or not any(map(str.isdecimal, cells))
                for cells in cell_sets_below
            )
        are_classes = len(names) > 1 and None not in match_names(names, self.options.classes)
        is_above_fractions = bool(cell_sets_below) and not any(map(_are_integers, cell_sets_below))
        return (is_default_header or are_classes) and is_above_fractions

    def is_header(self, row_index: int) -> bool:
        """Return whether the row at `row_index` looks like column names rather than data.

        In a table with numeric columns, the row must have text in one of those columns, or pass
        `_is_integer_header`. In a table without numeric columns, no cell of a fully populated
        column may pass `_is_data_cell`. An empty first cell above a column of row ids also marks a
        header, if no other column is numeric. Returns False if the row does not exist or has the
        wrong number of cells.
        """
        if row_index >= len(self.rows):
            return False
        row = self.get_aligned_cells(row_index)
        if len(row) != self.column_count:
            return False
        if not row[0] and self.has_index_column and self.numeric_columns in ([], [0]):
            return True  # the header of an unnamed index
        if not self.numeric_columns:
            return not any(self._is_data_cell(row_index, index) for index in self.complete_columns)
        cells = (row[index] for index in self.numeric_columns)
        has_text = not all(is_number(cell) or is_missing_number(cell) for cell in cells)
        return has_text or self._is_integer_header(row_index)

    def is_title(self, row_index: int) -> bool:
        """Return whether the row at `row_index` is a title or a comment above the table."""
        cells = self.get_aligned_cells(row_index)
        if len(cells) != self.column_count:
            return True
        if all(cells[index] for index in self.complete_columns if index > 0):
            return self._can_be_full_width_title(row_index) and self.is_header(row_index + 1)
        is_mostly_filled = 2 * sum(map(bool, cells)) > self.column_count
        is_incomplete_header = is_mostly_filled and self.is_header(row_index)
        return self.is_header(row_index + 1) or not is_incomplete_header

    def _can_be_full_width_title(self, row_index: int) -> bool:
        """Return whether the row at `row_index` may be a title even though it has no missing cells.

        In a table with several columns, the row may be a title if its original cell count differs
        from `column_count`. The row also qualifies if the table has a numeric column, the row is
        among the first `_MAX_FULL_WIDTH_TITLE_ROWS`, and a blank line follows.

        In a table with one column, the row must pass `is_header`. In addition, the row must contain
        a space, be followed by a blank line, or be above a numeric column. A row above a column of
        distinct sentences never qualifies.
        """
        row = self.rows[row_index]
        has_numbers = bool(self.numeric_columns)
        next_record = self.records[row_index + 1]
        has_blank_line_below = next_record.first_line > self.records[row_index].last_line + 1
        if self.column_count > 1:
            if len(row) != self.column_count:
                return True
            return has_blank_line_below and has_numbers and row_index < _MAX_FULL_WIDTH_TITLE_ROWS
        if self.is_first_column_id and not has_numbers and " " in next_record.cells[0]:
            return False  # a column of sentences
        return (has_blank_line_below or " " in row[0] or has_numbers) and self.is_header(row_index)

    def find_requested_header(self) -> int | None:
        """Return the index of the first header row that contains all of `options.required_columns`.

        Only the first `MAX_TITLE_ROWS` rows are searched. If all of the required names are numbers,
        the row must also look like a header. Returns None if no column is required or no row
        qualifies.
        """
        has_text_name = not all(map(is_number, self.options.required_columns))
        for row_index in range(min(MAX_TITLE_ROWS, len(self.rows))):
            cells = self.get_aligned_cells(row_index)
            if len(cells) == self.column_count and self.options.matches_header(cells):
                is_default_header = row_index == 0 and tuple(cells) == make_index_names(
                    self.column_count
                )
                if has_text_name or is_default_header or self.is_header(row_index):
                    return row_index
        return None

    def detect_decimal_marks(self, start_index: int) -> frozenset[str]:
        """Return the set of decimal marks, "." or ",", that the numeric columns use.

        A sample of rows is examined, beginning with the row at `start_index`. A number that is
        valid with either mark, such as 1,234, is ignored, so the set may be empty.
        """
        sample_size = 1 + _MAX_DECIMAL_SAMPLE_CELLS // self.column_count
        cells: set[str] = set()
        for row in self.rows[start_index : start_index + sample_size]:
            if len(row) == self.column_count:
                cells.update(row[index] for index in self.numeric_columns)
        detected_marks = set()
        for cell in cells:
            valid_marks = [
                mark for mark, pattern in NUMBER_PATTERNS.items() if re.fullmatch(pattern, cell)
            ]
            if len(valid_marks) == 1:
                detected_marks.add(valid_marks[0])
        return frozenset(detected_marks)


def _find_table_start(head: _TableHead) -> tuple[int, bool]:
    """Return the index in `head.rows` at which the table starts, and whether that row is a header.

    Title rows above the table are detected and passed over, unless the config sets `skip`. Whether
    the row is a header is detected, unless the config sets `header`.
    """
    source = head.options.source
    header_index = None if source.header is False else head.find_requested_header()
    if source.skip is not None:
        start_index = 0
    elif header_index is not None:
        start_index = header_index
    else:
        candidate_indices = range(min(MAX_TITLE_ROWS, len(head.rows) - 1))
        start_index = next((index for index in candidate_indices if not head.is_title(index)), 0)
    has_header = source.header
    if has_header is None:
        has_header = start_index == header_index or head.is_header(start_index)
    if not has_header:
        # A first data row with an empty cell resembles a title, but has a number.
        for row_index in range(start_index):
            if head.has_number(row_index):
                return row_index, False
    return start_index, has_header


def _check_header_row(head: _TableHead, header_index: int) -> None:
    """Raise InputError if the header, `head.rows[header_index]`, does not fit the rows below.

    The header must have as many cells as the data rows. In a table with several numeric columns,
    the next row must not look like a second header.
    """
    path = head.options.source.file
    record = head.records[header_index]
    name_count = len(head.get_aligned_cells(header_index))
    if name_count != head.column_count:
        raise InputError(
            f"{path} has {name_count} column names in {_format_record(record)}, but its rows have"
            f" {head.column_count} cells.\nCorrect the header. If the layout was detected"
            " incorrectly, set `separator` to the column separator, or `skip` to the number of"
            " lines above the header."
        )
    next_index = header_index + 1
    if (
        len(head.numeric_columns) > 1
        and head.is_header(next_index)
        and not head.has_number(next_index)
    ):
        raise InputError(
            f"{path} has a second header, or a row of units, in"
            f" {_format_record(head.records[next_index])}.\nKeep one row of column names. If line"
            f" {record.first_line} is a title, set `skip: {record.last_line}` next to `file`."
        )


def _format_record(record: Record) -> str:
    return f"line {record.first_line} ({format_list(record.cells)})"


def detect_layout(
    lines: Sequence[str], options: TableReadOptions, separator: str | None = None
) -> TableLayout:
    """Detect and return the separator, header, first data line and decimal marks of a text table.

    `lines` are the first lines of the file, with blank lines in place of the lines that the
    config's `skip` omits. If `separator` is None, the separator in `options.source` is used, or
    else the separator is detected. Raises InputError if all `lines` are blank, if the separator is
    invalid or ambiguous, or if the header does not fit the data rows.
    """
    source = options.source
    separator = separator or detect_separator(lines, options)
    records = split_records(lines, separator)
    if not records:
        if source.skip:
            raise InputError(
                f"{source.file} is empty after the {source.skip} lines that `skip` omits.\nReduce"
                " `skip`, or save the file with its data rows."
            )
        raise InputError(
            f"{source.file} is empty except for blank lines.\nSave the file with its data rows."
        )
    head = _TableHead(records, options)
    start_index, has_header = _find_table_start(head)
    record = records[start_index]
    cells = tuple(head.get_aligned_cells(start_index))
    detected_marks = head.detect_decimal_marks(start_index + 1 if has_header else start_index)
    is_ambiguous = source.header is None and cells == make_index_names(head.column_count)

    if has_header:
        _check_header_row(head, start_index)
        interpretation = "the header; set `header: false` if it is a data row"
        # If it is a header only because a column was requested by number, 0,1 may also be data.
        is_ambiguous = is_ambiguous and head.column_count > 1 and not head.is_header(start_index)
        first_data_line = record.last_line + 1
    else:
        interpretation = "a data row; set `header: true` if it is the header"
        first_data_line = record.first_line
        # Leading lines of "" are missing values, although `split_records` omits them.
        while (
            start_index == 0 and first_data_line > 1 and lines[first_data_line - 2].strip() == '""'
        ):
            first_data_line -= 1
    return TableLayout(
        separator=separator,
        header=cells if has_header else None,
        header_line=record.first_line if has_header else None,
        first_data_line=first_data_line,
        column_count=head.column_count,
        decimal_hints=DecimalHints(source.decimal, detected_marks, separator == ";"),
        assumptions=ParsingAssumptions(
            note=f"In {source.file}, {_format_record(record)} was read as {interpretation}.",
            ambiguous_header_role=options.role if is_ambiguous else None,
        ),
    )
