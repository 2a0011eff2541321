"""The types that all table readers share, and conversions between Arrow and NumPy arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rocflow.config.schema import ArraySource
from rocflow.io.array import ArrayRole, ParsingAssumptions
from rocflow.io.names import make_index_names, match_names
from rocflow.records import IntArray

HEAD_ROW_COUNT = 1000  # the layout and the id columns are detected from this many rows
TABLE_CACHE_SIZE = 4  # parsed files that stay in memory, for other arrays in the same file


@dataclass(frozen=True)
class TableReadOptions:
    """The options for reading one array from a table.

    The requested columns and the classes also help to detect the separator and the header.
    """

    source: ArraySource
    role: ArrayRole
    classes: Sequence[str] = ()
    allows_missing: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        """The names in the config's `column` or `columns`; empty if neither is set."""
        if self.source.column is not None:
            return (self.source.column,)
        return self.source.columns or ()

    @property
    def required_columns(self) -> tuple[str, ...]:
        """The names that the header must contain: `self.columns`, and `source.id` if it is set."""
        return (*self.columns, self.source.id) if self.source.id else self.columns

    def matches_header(self, cells: Sequence[str]) -> bool:
        """Return whether the row `cells` contains every name in `required_columns`.

        Names are compared with `match_names`. Returns False if `required_columns` is empty.
        """
        required_columns = self.required_columns
        if not required_columns or len(cells) < len(set(required_columns)):
            return False
        return None not in match_names(required_columns, cells)


@dataclass(frozen=True)
class DecimalHints:
    """The evidence for whether a text table's decimal mark is a point or a comma."""

    configured_mark: str | None = None  # the config's `decimal`
    detected_marks: frozenset[str] = frozenset()  # of unambiguous numbers in the first rows
    has_semicolon_separator: bool = False  # usually implies a decimal comma


@dataclass(frozen=True)
class ArrowTable:
    """An open table of any file type, whose columns are read as Arrow arrays on demand.

    A text file or a worksheet has `line_numbers`, and all of its columns are strings. A Parquet
    file has no `line_numbers`, and typed columns.
    """

    name: str  # for messages
    header: tuple[str, ...] | None  # an unnamed index column has the name ""
    column_count: int
    row_count: int
    read_columns: Callable[[Sequence[int]], list[pa.Array]]
    # Returns the first values of a column, or an empty list if its type cannot hold ids.
    read_head: Callable[[int], list[Any]]
    index_column_count: int = 0  # leading columns that the file's metadata marks as its index
    header_line: int | None = None
    line_numbers: IntArray | None = None
    decimal_hints: DecimalHints = field(default_factory=DecimalHints)
    assumptions: ParsingAssumptions = field(default_factory=ParsingAssumptions)
    date_columns: frozenset[int] = frozenset()  # worksheet columns whose cells are dates
    categorical_columns: frozenset[int] = frozenset()  # Parquet columns of a dictionary type
    ordered_columns: frozenset[int] = frozenset()  # the ordered ones of `categorical_columns`
    id_column_cache: dict[int, NDArray[Any]] = field(default_factory=dict)  # by column index

    @cached_property
    def column_names(self) -> tuple[str, ...]:
        """The column names in the header, or "0", "1", ... for a table without a header."""
        return self.header or make_index_names(self.column_count)

    def describe_column(self, column_index: int) -> str:
        """Return the table's and the column's name for a message, such as "t.csv (column age)"."""
        return f"{self.name} (column {self.column_names[column_index]})"


def to_numpy(column: pa.Array) -> NDArray[Any]:
    """Convert the numeric or boolean `column` to NumPy, as floats with NaN if it has nulls.

    pyarrow's `to_numpy` imports pandas, as does any pyarrow call that receives a Python value in
    place of an array. That import takes longer than parsing a million rows.
    """
    if column.null_count:
        if not pa.types.is_floating(column.type):
            column = column.cast("float64", safe=False)
        without_validity_bitmap = pa.Array.from_buffers(
            column.type, len(column), [None, column.buffers()[1]], offset=column.offset
        )
        return np.where(to_numpy(column.is_null()), np.nan, np.from_dlpack(without_validity_bitmap))
    if pa.types.is_boolean(column.type):
        return np.from_dlpack(column.cast("uint8")).view(bool)
    return np.from_dlpack(column)


def to_arrow_mask(mask: NDArray[np.bool_]) -> pa.Array:
    """Convert `mask` to an Arrow boolean array without importing pandas."""
    bitmap = pa.py_buffer(np.packbits(mask, bitorder="little"))
    return pa.Array.from_buffers(pa.bool_(), len(mask), [None, bitmap])
