"""Table columns as model inputs. They are NumPy arrays, so a job can use them without pyarrow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rocflow.hashing import hash_arrays, hash_json
from rocflow.io.array import InputArray
from rocflow.io.rows import RowSource, validate_row_indices
from rocflow.records import IntArray

if TYPE_CHECKING:
    import pandas as pd

ColumnKind = Literal["number", "boolean", "text", "date"]

# The default `na_values` of pandas.read_csv.
PANDAS_NA_VALUES = frozenset(
    {"", "NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "NULL", "null", "None"}
    | {"nan", "-nan", "NaN", "-NaN", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
)


class RawCells(NamedTuple):
    """The unparsed cells of a text table's column, dictionary-encoded.

    A model that was fitted on the file needs its categories exactly as the file spells them.
    """

    codes: IntArray
    cells: NDArray[Any]  # distinct strings, and None for R's unquoted NA

    def parse_like_pandas(self) -> NDArray[Any]:
        """Return `cells` with NaN for each one that `pandas.read_csv` treats as missing."""
        values = (
            np.nan if cell is None or cell in PANDAS_NA_VALUES else cell for cell in self.cells
        )
        return np.fromiter(values, object, len(self.cells))


@dataclass(frozen=True)
class InputColumn:
    """One typed column of the model inputs.

    For a text table, `values` and `categories` are normalised, so that checks and row digests
    ignore whitespace. Models receive the result of `take_rows` or `take_pandas_array`, which is
    not normalised.
    """

    name: str
    kind: ColumnKind
    values: NDArray[Any]  # for the kind "text", each row's index in `categories`
    categories: NDArray[Any] | None = None  # distinct strings, with NaN for a missing value
    is_categorical: bool = False  # whether a Parquet file declares it as categorical
    is_ordered: bool = False  # whether it is an ordered categorical
    time_zone: str | None = None  # of dates, whose `values` are then in UTC
    raw_cells: RawCells | None = None  # only if `values` and `categories` lose their spelling

    @cached_property
    def _pandas_encoding(self) -> tuple[IntArray, NDArray[Any]]:
        """The (codes, categories) of a text column, such that `categories[codes]` gives the cells.

        For a text file, the categories are the strings that `pandas.read_csv` would return:
        whitespace is kept, and missing values are NaN.
        """
        assert self.categories is not None
        if self.raw_cells is None:
            return self.values, self.categories
        return self.raw_cells.codes, self.raw_cells.parse_like_pandas()

    def take_rows(self, row_indices: IntArray) -> NDArray[Any]:
        """Return the values at `row_indices`, with text and dates as Python objects."""
        if self.kind == "date":
            return np.asarray(self.take_pandas_array(row_indices).astype(object))
        if self.categories is None:
            return self.values[row_indices]
        codes, categories = self._pandas_encoding
        return categories[codes[row_indices]]

    def take_pandas_array(self, row_indices: IntArray) -> Any:
        """Return the values at `row_indices` as an array to use as a DataFrame column.

        The result is a `pandas.Categorical` for a categorical column, a pandas datetime array in
        the column's time zone for dates, and otherwise a NumPy array.
        """
        import pandas as pd

        if self.is_categorical:
            categories = pd.Index(self.categories).dropna()
            return pd.Categorical(self.take_rows(row_indices), categories, self.is_ordered)
        if self.kind != "date":
            return self.take_rows(row_indices)
        dates = pd.DatetimeIndex(self.values[row_indices])
        if self.time_zone:
            dates = dates.tz_localize("UTC").tz_convert(self.time_zone)
        return dates.array

    def select_rows(self, row_indices: IntArray) -> InputColumn:
        """Return a copy of this column with only the rows at `row_indices`."""
        raw_cells = self.raw_cells
        if raw_cells is not None:
            raw_cells = RawCells(raw_cells.codes[row_indices], raw_cells.cells)
        return replace(self, values=self.values[row_indices], raw_cells=raw_cells)

    def collect_digest_details(self) -> dict[str, Any]:
        """Return the properties besides `values` and `categories` to include in the column's hash.

        These properties affect what a model receives. The dictionary has the key "cells" if the
        original spelling of the cells is stored, "dates" for dates with a time zone or a unit other
        than microseconds, and "ordered" for an ordered categorical column. The dictionary is empty
        if none of these conditions holds.
        """
        details: dict[str, Any] = {}
        if self.raw_cells:
            details["cells"] = [list(self.raw_cells.cells), hash_arrays(self.raw_cells.codes)]
        if self.kind == "date" and (self.time_zone or self.values.dtype != "datetime64[us]"):
            details["dates"] = [self.values.dtype.str, self.time_zone]
        if self.is_ordered:
            details["ordered"] = True
        return details


class TableRows(RowSource):
    """A row source of table columns.

    Its rows form a numeric matrix if every column is numeric, and else an object matrix. A single
    text column is one-dimensional.
    """

    def __init__(
        self,
        path: Path,
        row_metadata: InputArray,
        columns: Sequence[InputColumn],
        dtype: np.dtype[Any],
    ) -> None:
        self._path = path
        self.row_metadata = row_metadata  # the line number and ids of each row
        self.columns = tuple(columns)
        self.dtype = dtype
        self.name = row_metadata.name
        self.header = row_metadata.header
        row_count = len(row_metadata)
        self.shape = (row_count,) if self.column_kinds == ("text",) else (row_count, len(columns))

    def __reduce__(self) -> tuple[Any, ...]:
        row_metadata = replace(self.row_metadata, ids=None)
        return TableRows, (self._path, row_metadata, self.columns, self.dtype)

    @property
    def column_kinds(self) -> tuple[ColumnKind, ...]:
        """The kind of each column: "number", "boolean", "text" or "date"."""
        return tuple(column.kind for column in self.columns)

    @property
    def files(self) -> tuple[Path, ...]:
        return (self._path,)

    def compute_digest(self, file_digests: Mapping[Path, str]) -> str:
        """Return a hash of the names, types and values of `self.columns`.

        `file_digests` is not used, so a change to any other column of the file does not alter the
        hash.
        """
        arrays = []
        column_types = []
        for column in self.columns:
            arrays.append(column.values.view(np.int64) if column.kind == "date" else column.values)
            categories = None if column.categories is None else list(column.categories)
            column_types.append((column.kind, column.is_categorical, categories))
        content = [self.header, self.dtype.str, column_types, hash_arrays(*arrays)]
        details = [column.collect_digest_details() for column in self.columns]
        return hash_json([content, details] if any(details) else content)

    @cached_property
    def _matrix(self) -> NDArray[Any]:
        return np.stack([column.values for column in self.columns], axis=1, dtype=self.dtype)

    def take_rows(self, row_indices: IntArray) -> NDArray[Any]:
        """Return the rows at `row_indices` as a new array with the dtype `self.dtype`."""
        row_indices = validate_row_indices(row_indices, len(self))
        if self.dtype != object:
            return self._matrix.take(row_indices, axis=0)
        rows = np.empty((len(row_indices), len(self.columns)), object)
        for column_index, column in enumerate(self.columns):
            rows[:, column_index] = column.take_rows(row_indices)
        return rows.reshape(len(row_indices), *self.shape[1:])

    def take_dataframe(self, row_indices: IntArray) -> pd.DataFrame:
        """Return the rows at `row_indices` as a DataFrame with the columns' names and dtypes."""
        import pandas as pd

        row_indices = validate_row_indices(row_indices, len(self))
        arrays = {
            index: column.take_pandas_array(row_indices)
            for index, column in enumerate(self.columns)
        }
        frame = pd.DataFrame(arrays, copy=False)
        return frame.set_axis(self.header, axis=1) if self.header else frame

    def find_unique_text_columns(self, row_indices: IntArray) -> list[str]:
        """Return the names of the text columns with no duplicate in the rows at `row_indices`."""
        return [
            column.name
            for column in self.columns
            if column.kind == "text" and np.bincount(column.values[row_indices]).max() == 1
        ]

    def replace_columns(self, replacements: Mapping[int, InputColumn]) -> TableRows:
        """Return a copy of this table in which some columns are replaced.

        `replacements` maps a column index to the new column. The `dtype` of the copy is always
        `object`.
        """
        columns = [replacements.get(index, column) for index, column in enumerate(self.columns)]
        return TableRows(self._path, self.row_metadata, columns, np.dtype(object))

    def select_rows(self, row_indices: IntArray) -> TableRows:
        """Return a new `TableRows` that has only the rows at `row_indices`, in that order."""
        columns = [column.select_rows(row_indices) for column in self.columns]
        return TableRows(self._path, self.row_metadata.take_rows(row_indices), columns, self.dtype)
