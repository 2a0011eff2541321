"""Selection of a table's value and id columns, and their conversion to an array or a row source."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rocflow.errors import InputError
from rocflow.formatting import format_list, quote_value
from rocflow.io.array import EncodedColumn, InputArray, RowIds
from rocflow.io.names import MISSING_TOKENS, format_label, match_names
from rocflow.io.tables import text_columns, typed_columns
from rocflow.io.tables.rows import InputColumn, TableRows
from rocflow.io.tables.table import ArrowTable, TableReadOptions

MAX_ID_SEARCH_COLUMNS = 32  # only this many leading columns are searched for ids
MAX_CANDIDATE_ID_COLUMNS = 4
# An empty name, or the name that pandas gives an unnamed index when it reads it back.
_UNNAMED_COLUMN_PATTERN = re.compile(r"|Unnamed: \d+(\.\d+)?")
_ID_COLUMN_NAMES = ("id", "index")
_FRACTION_PATTERN = re.compile(r"[-+]?\d*[.,]0*[1-9][-+\deE]*")
_FRACTION_SAMPLE_SIZE = 20


@dataclass(frozen=True)
class ColumnSelection:
    """The columns of `table` that `options` selects.

    `label_ids` are the row ids of the dataset's labels, which help to find this table's id columns.
    """

    table: ArrowTable
    options: TableReadOptions
    label_ids: RowIds | None

    @cached_property
    def column_indices(self) -> list[int]:
        """The indices of the table columns that the config selects with `column` or `columns`.

        If neither key is set, these are all columns except index columns and the id column.
        """
        if self.options.columns:
            return self._locate_columns(self.options.columns)
        return self._find_default_columns()

    @property
    def _is_text_table(self) -> bool:
        """Whether the table is a text file or a worksheet, whose columns are all unparsed strings.

        False for a Parquet file, whose columns have types.
        """
        return self.table.line_numbers is not None

    def to_array(self) -> InputArray:
        """Parse the selected columns, and return them as an `InputArray`.

        The values are one-dimensional if the table holds labels and a single column of scalars is
        selected. Otherwise the values are a matrix. Raises InputError for an invalid column name,
        cell or id.
        """
        columns = [self._convert_column(index, column) for index, column in self._read_columns()]
        arrays = [_get_values(column) for column in columns]
        is_single_column = len(arrays) == 1 and arrays[0].size == len(arrays[0])
        if is_single_column and self.options.role == "labels":
            [column] = columns
            if isinstance(column, EncodedColumn):
                return replace(self._build_input_array(column.values), encoded_column=column)
            return self._build_input_array(column.ravel())
        has_mixed_types = len({array.dtype.kind in "biuf" for array in arrays}) > 1
        if has_mixed_types:
            arrays = [array.astype(object) for array in arrays]
        matrix = np.column_stack(arrays)
        return self._build_input_array(matrix, matrix.shape[1])

    def to_string_array(self) -> InputArray:
        """Return the selected column as strings without surrounding whitespace, with "" for null.

        Exactly one column must be selected.
        """
        [(_, column)] = self._read_columns()
        strings = [
            "" if cell is None else format_label(cell).strip() for cell in column.to_pylist()
        ]
        return self._build_input_array(np.array(strings, object))

    def to_rows(self) -> TableRows:
        """Return the selected columns as a `TableRows` of model inputs.

        The type of each column is read from a Parquet file, or inferred from the cells of a text
        table. Raises InputError for an invalid column name, cell or id.
        """
        table = self.table
        input_columns: list[InputColumn] = []
        for column_index, column in self._read_columns():
            if self._is_text_table:
                input_columns.append(text_columns.parse_input_column(table, column_index, column))
            else:
                input_columns += typed_columns.convert_input_column(
                    table.describe_column(column_index),
                    table.column_names[column_index],
                    column,
                    is_categorical=column_index in table.categorical_columns,
                    is_ordered=column_index in table.ordered_columns,
                )
        if not {"number", "boolean"}.issuperset(column.kind for column in input_columns):
            dtype = np.dtype(object)
        elif self._is_text_table:
            dtype = np.dtype(np.float64)
        else:
            dtype = np.result_type(*{column.values.dtype for column in input_columns})
        row_metadata = self._build_input_array(np.zeros(table.row_count, bool), len(input_columns))
        return TableRows(self.options.source.file, row_metadata, input_columns, dtype)

    def _read_columns(self) -> list[tuple[int, pa.Array]]:
        """Return the index and the Arrow array of each selected column."""
        columns = self.table.read_columns(self.column_indices)
        return list(zip(self.column_indices, columns, strict=True))

    def _convert_column(self, column_index: int, column: pa.Array) -> NDArray[Any] | EncodedColumn:
        """Convert `column`, the table column at `column_index`, to an array or `EncodedColumn`.

        A Parquet column is converted according to its type. A text column is parsed as labels if
        `options.role` is "labels", and otherwise as floats.
        """
        if not self._is_text_table:
            return typed_columns.convert_column(self.table.describe_column(column_index), column)
        if self.options.role == "labels":
            return text_columns.parse_label_column(column)
        return text_columns.parse_score_column(self.table, column_index, column)

    def _build_input_array(self, values: NDArray[Any], value_column_count: int = 1) -> InputArray:
        """Return `values` as an InputArray with the table's name, header, ids and line numbers.

        `value_column_count` is the number of columns in `values`. The header is omitted if that
        differs from the number of selected columns, as it does when a column holds lists.
        """
        table = self.table
        column_name = self.options.source.column
        header = None
        if table.header and value_column_count == len(self.column_indices):
            header = tuple(table.column_names[index] for index in self.column_indices)
        return InputArray(
            name=table.name if column_name is None else f"{table.name} (column {column_name})",
            values=values,
            header=header,
            ids=self._build_row_ids(),
            line_numbers=table.line_numbers,
            assumptions=table.assumptions,
            table_header=table.column_names if self.options.columns else (),
        )

    def _read_head_strings(self, column_index: int) -> list[str]:
        """Return the first `HEAD_ROW_COUNT` cells of column `column_index` as trimmed strings.

        Returns an empty list for a Parquet column that holds neither strings nor integers.
        """
        cells = self.table.read_head(column_index)
        return ["" if cell is None else str(cell).strip() for cell in cells]

    def _locate_columns(self, requested_names: tuple[str, ...]) -> list[int]:
        """Return the index of the table column with each of `requested_names`.

        Raises InputError if a name matches no column or several columns, or if two names select the
        same column.
        """
        table = self.table
        name_counts = Counter(table.column_names)
        has_index_column = table.index_column_count > 0 or not table.column_names[0]
        selected_indices: dict[int, None] = {}  # an ordered set
        located_indices = match_names(requested_names, table.column_names)
        for name, column_index in zip(requested_names, located_indices, strict=True):
            is_index_id = name == "index" and self.options.source.id == "index"
            if column_index is None and is_index_id and has_index_column:
                column_index = 0
            if column_index is None and table.header is None:
                raise InputError(
                    f"{table.name} has no header with the column {quote_value(name)}.\n"
                    f"Use a column index from 0 to {table.column_count - 1}. If the file does have"
                    " a header, set `separator` to the column separator, or `skip` to the number of"
                    f" lines above the header. {table.assumptions.note}"
                )
            if column_index is None or name_counts[name] > 1:
                quantity = "no" if column_index is None else "more than one"
                raise InputError(
                    f"{table.name} has {quantity} column {quote_value(name)}; its columns are"
                    f" {format_list(table.column_names)}.\n"
                    "Use a name that occurs exactly once. If the layout was detected incorrectly,"
                    " set `separator`, `header` or `skip`."
                )
            if column_index in selected_indices:
                raise InputError(
                    f"`columns` selects {quote_value(name)} of {table.name} twice.\n"
                    "List each column once."
                )
            selected_indices[column_index] = None
        return list(selected_indices)

    def _is_row_counter(self, column_index: int) -> bool:
        """Return whether the first cells of the column at `column_index` count up from 0 or 1.

        At least three cells are required. In a table of model inputs with a header, the column must
        also be named "id" or "index".
        """
        header = self.table.header
        has_feature_name = header and header[column_index].lower() not in _ID_COLUMN_NAMES
        if self.options.role == "inputs" and has_feature_name:
            return False
        cells = self._read_head_strings(column_index)
        if len(cells) <= 2:
            return False
        return any(cells == list(map(str, range(start, start + len(cells)))) for start in (0, 1))

    def _find_default_columns(self) -> list[int]:
        """Return the indices of the columns to read if neither `column` nor `columns` is set.

        All columns are read except these:

        - the pandas index columns of a Parquet file;
        - the column that the config names as the `id` of this table, or else of the labels;
        - unnamed columns at the start of the header, and empty unnamed columns of a text table;
        - a first column that numbers the rows, unless no other column would remain.

        Raises InputError if no column remains.
        """
        table = self.table
        label_ids = self.label_ids
        header = table.header or [""] * table.column_count
        excluded_indices: set[int | None] = set(range(table.index_column_count))
        if self.options.source.id:
            excluded_indices.add(self._id_column_index)
        elif label_ids and label_ids.is_declared and table.header:
            excluded_indices.add(match_names([label_ids.primary_name or ""], header)[0])
        is_leading_unnamed = table.header is not None
        for column_index, name in enumerate(header):
            is_unnamed = _UNNAMED_COLUMN_PATTERN.fullmatch(name) is not None
            is_leading_unnamed = is_leading_unnamed and is_unnamed
            if is_leading_unnamed or (
                is_unnamed and self._is_text_table and self._is_empty_column(column_index)
            ):
                excluded_indices.add(column_index)
        indices = [index for index in range(table.column_count) if index not in excluded_indices]
        if (
            len(indices) > 1
            and indices[0] == table.index_column_count
            and self._is_row_counter(indices[0])
        ):
            del indices[0]
        if not indices:
            raise InputError(
                f"{table.name} has only ids, and no column of {self.options.role}: its columns are"
                f" {format_list(list(map(quote_value, table.column_names)))}.\nAdd a column of"
                f" {self.options.role}, or select an existing one with `column: NAME`."
            )
        return indices

    def _is_empty_column(self, column_index: int) -> bool:
        [column] = self.table.read_columns([column_index])
        if (column[0].as_py() or "").strip():
            return False
        return bool(text_columns.match_cells(column, r"\s*").all())

    @cached_property
    def _id_column_index(self) -> int | None:
        """The index of the column that identifies the rows, or None if there is no such column.

        If the config sets `id`, that column is used. Otherwise the column is guessed, in this
        order: a column named like the id column of the labels, an unnamed first column, a column
        named "id" or "index", and a pandas index. A guessed column is used only to detect that two
        tables have different row orders.
        """
        if self.options.source.id:
            return self._locate_columns((self.options.source.id,))[0]
        header = self.table.header or ()
        candidate_names = ["", "Unnamed: 0", *_ID_COLUMN_NAMES]
        if self.label_ids and self.label_ids.primary_name:
            candidate_names.insert(0, self.label_ids.primary_name)
        for column_index in match_names(candidate_names, header):
            # Only the first column may be an id without a name.
            if column_index is not None and (column_index == 0 or header[column_index]):
                return column_index
        return 0 if self.table.index_column_count else None

    def _find_candidate_id_columns(self, excluded_indices: set[int | None]) -> list[int]:
        """Return the indices of up to `MAX_CANDIDATE_ID_COLUMNS` columns that pass `_can_hold_ids`.

        If `self.label_ids` is set, the columns with the same names as the labels' id columns are
        examined. Otherwise, if this table holds the labels, all columns are examined. An unnamed
        first column is examined in any case. The columns in `excluded_indices` and those beyond the
        first `MAX_ID_SEARCH_COLUMNS` are skipped. A table without a header gives an empty list.
        """
        header = (self.table.header or ())[:MAX_ID_SEARCH_COLUMNS]
        if self.label_ids:
            located_indices = match_names(self.label_ids.columns, header)
            indices = [index for index in located_indices if index is not None]
        elif self.options.role == "labels":
            indices = list(range(len(header)))
        else:
            indices = []
        if header and _UNNAMED_COLUMN_PATTERN.fullmatch(header[0]):
            indices.insert(0, 0)
        candidates = (index for index in dict.fromkeys(indices) if index not in excluded_indices)
        return list(islice(filter(self._can_hold_ids, candidates), MAX_CANDIDATE_ID_COLUMNS))

    def _can_hold_ids(self, column_index: int) -> bool:
        """Return whether the first cells of the column at `column_index` could be row ids.

        The cells must be distinct, and the first `_FRACTION_SAMPLE_SIZE` must include no
        non-integer number such as 0.25. A Parquet column must also have a string or integer type.
        """
        cells = self._read_head_strings(column_index)
        has_fractions = any(map(_FRACTION_PATTERN.fullmatch, cells[:_FRACTION_SAMPLE_SIZE]))
        return bool(cells) and not has_fractions and len(set(cells)) == len(cells)

    def _read_id_column(self, column_index: int) -> NDArray[Any]:
        """Return the column at `column_index` parsed as ids, and cache it on the table."""
        cache = self.table.id_column_cache
        if column_index not in cache:
            [column] = self.table.read_columns([column_index])
            if self._is_text_table:
                cache[column_index] = text_columns.parse_id_column(column)
            else:
                cache[column_index] = _get_values(self._convert_column(column_index, column))
        return cache[column_index]

    def _build_row_ids(self) -> RowIds | None:
        """Return the columns that may identify the table's rows, or None if there are none.

        The result has the column at `_id_column_index`, and the columns that
        `_find_candidate_id_columns` finds. Raises InputError if the column that the config names in
        `id` has a missing or repeated value.
        """
        table = self.table
        declared_name = self.options.source.id
        primary_index = self._id_column_index
        if primary_index in self.column_indices and self.options.columns and not declared_name:
            primary_index = None  # the config selects it as a value column
        id_indices = [] if primary_index is None else [primary_index]
        id_indices += self._find_candidate_id_columns({*self.column_indices, primary_index})
        columns: dict[str, NDArray[Any]] = {}
        for column_index in id_indices:
            name = table.column_names[column_index]
            if _UNNAMED_COLUMN_PATTERN.fullmatch(name):
                name = ""
            columns.setdefault(name, self._read_id_column(column_index))
        if not columns:
            return None
        primary_name = None if primary_index is None else next(iter(columns))
        if declared_name and primary_name is not None:
            array_name = f"{table.name} (id {declared_name})"
            _check_ids(
                InputArray(array_name, columns[primary_name], line_numbers=table.line_numbers)
            )
        return RowIds(columns, primary_name, is_declared=declared_name is not None)


def _get_values(column: NDArray[Any] | EncodedColumn) -> NDArray[Any]:
    return column.values if isinstance(column, EncodedColumn) else column


def _check_ids(ids: InputArray) -> None:
    """Raise InputError at the first missing or duplicate value in `ids`."""
    values = ids.values.tolist()
    distinct_values = set(values)
    has_nan = (ids.values != ids.values).any()
    has_missing_value = has_nan or not distinct_values.isdisjoint({None, *MISSING_TOKENS})
    if len(distinct_values) == len(values) and not has_missing_value:
        return
    first_row_by_id: dict[object, int] = {}
    for row_index, value in enumerate(values):
        if value is None or value in MISSING_TOKENS or value != value:
            raise ids.build_missing_value_error(row_index)
        first_row_index = first_row_by_id.setdefault(value, row_index)
        if first_row_index != row_index:
            raise InputError(
                f"{ids.name} has the repeated id {quote_value(value)}, in"
                f" {ids.format_row(first_row_index)} and {ids.format_row(row_index)}.\n"
                "Make the ids unique, or set `id` to a column with a different value in every row."
            )
