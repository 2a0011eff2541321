"""The in-memory form of an input array, with the metadata that error messages need."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rocflow.errors import InputError
from rocflow.records import IntArray

# What an array is read as. The cells of a text table are parsed differently for each role.
ArrayRole = Literal["inputs", "scores", "labels"]

_CPU_CACHE_BYTES = 2**19


@dataclass(frozen=True)
class RowIds:
    """The columns of a table that may identify its rows, by name ("" for an unnamed index).

    Rows are joined only on a column that the config declares with `id`. The other columns are
    used to detect that two arrays are in different row orders.
    """

    columns: Mapping[str, NDArray[Any]]
    # The column that is declared, named or stored as an id. None if all are only candidates.
    primary_name: str | None
    is_declared: bool = False

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def values(self) -> NDArray[Any]:
        """The values of the id column named `primary_name`. `primary_name` must not be None."""
        assert self.primary_name is not None
        return self.columns[self.primary_name]

    def take_rows(self, row_indices: IntArray) -> RowIds:
        """Return the ids of the rows at `row_indices`."""
        columns = {name: ids[row_indices] for name, ids in self.columns.items()}
        return replace(self, columns=columns)


@dataclass(frozen=True)
class ParsingAssumptions:
    """The heuristic decisions that determined the row count of a text table.

    `rocflow.data` verifies them against the row counts of the dataset's other arrays.
    """

    note: str = ""  # for error messages: what was assumed, and which key overrides it
    # The array's role if its first line is 0, 1, ..., which may be a default pandas header.
    ambiguous_header_role: ArrayRole | None = None
    # In a single-column table, the indices of the rows that follow a skipped empty line.
    rows_after_empty_lines: tuple[int, ...] = ()


class EncodedColumn(NamedTuple):
    """A column with its dictionary encoding, such that `values` equals `categories[codes]`."""

    values: NDArray[Any]
    categories: NDArray[Any]
    codes: IntArray


@dataclass(frozen=True)
class InputArray:
    """A non-empty array of numbers, booleans or strings, with the origin of its rows.

    `values` is in native byte order. A missing value is NaN in a numeric array, and None in an
    object array.
    """

    name: str  # for messages
    values: NDArray[Any]
    header: tuple[str, ...] | None = None
    ids: RowIds | None = None
    line_numbers: IntArray | None = None  # the line of each row in a text file, from 1
    assumptions: ParsingAssumptions = ParsingAssumptions()
    table_header: tuple[str, ...] = ()  # all column names, if the config selected columns
    encoded_column: EncodedColumn | None = None
    file_row_indices: IntArray | None = None  # after `take_rows`, each row's index in the file

    def __post_init__(self) -> None:
        check_shape(self.name, self.values.shape)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def _current_encoding(self) -> EncodedColumn | None:
        """The dictionary encoding of `values` that is stored in `encoded_column`, or None.

        The result is None if no encoding is stored, or if the stored encoding belongs to another
        array because `values` has been replaced.
        """
        if self.encoded_column is not None and self.encoded_column.values is self.values:
            return self.encoded_column
        return None

    def take_rows(self, row_indices: IntArray) -> InputArray:
        """Return an InputArray of the rows at `row_indices`, with their ids and line numbers.

        Error messages about the result still cite each row's position in the original file.
        """
        values = self.values[row_indices]
        encoding = self._current_encoding
        if encoding is not None:
            encoding = EncodedColumn(values, encoding.categories, encoding.codes[row_indices])
        file_row_indices = row_indices
        if self.file_row_indices is not None:
            file_row_indices = self.file_row_indices[row_indices]
        return replace(
            self,
            values=values,
            ids=None if self.ids is None else self.ids.take_rows(row_indices),
            line_numbers=None if self.line_numbers is None else self.line_numbers[row_indices],
            encoded_column=encoding,
            file_row_indices=file_row_indices,
        )

    def factorize_values(self) -> tuple[list[Any], IntArray]:
        """Return a list of the distinct items of `values`, and a one-dimensional array of codes.

        The code of each element of the flattened `values` is the index of that element in the list.
        """
        encoding = self._current_encoding
        if encoding is None:
            return factorize_array(self.values.reshape(-1))
        used_mask = np.bincount(encoding.codes, minlength=len(encoding.categories)) > 0
        if used_mask.all():
            return encoding.categories.tolist(), encoding.codes
        compacted_codes = np.cumsum(used_mask, dtype=np.int32) - 1
        return encoding.categories[used_mask].tolist(), compacted_codes[encoding.codes]

    def format_row(self, row_index: int | np.integer[Any]) -> str:
        """Return the location in the file of the row at `row_index`, such as "row 2 (line 4)".

        Rows count from 0, and lines from 1. The line is omitted for a binary file.
        """
        return format_row_location(row_index, self.line_numbers, self.file_row_indices)

    def build_missing_value_error(
        self, row_index: int | np.integer[Any], value_text: str = "", hint: str = ""
    ) -> InputError:
        """Return an InputError that reports a missing value in the row at `row_index`.

        `value_text` is the text that the file has in that cell, such as "NA", and is shown unless
        empty. `hint` is extra advice to append to the message.
        """
        value_suffix = f" ({value_text})" if value_text else ""
        return InputError(
            f"{self.name} has a missing value{value_suffix} in {self.format_row(row_index)}.\n"
            f"Fill in the value, or remove that row from every array of the dataset.{hint}"
        )


def format_row_location(
    row_index: int | np.integer[Any],
    line_numbers: IntArray | None,
    file_row_indices: IntArray | None = None,
) -> str:
    """Return the location of the row at `row_index` for a message, such as "row 2 (line 4)".

    Rows count from 0. `line_numbers` holds the line of each row in a text file, counting from 1. If
    `line_numbers` is None, as for a binary file, the result has the form "row 2 (counting from 0)".
    If the array is a subset of the file's rows, `file_row_indices` holds the index of each row in
    the file, and that index is shown instead of `row_index`.
    """
    file_row_index = row_index if file_row_indices is None else file_row_indices[row_index]
    if line_numbers is None:
        return f"row {file_row_index} (counting from 0)"
    return f"row {file_row_index} (line {line_numbers[row_index]})"


def check_shape(name: str, shape: tuple[int, ...]) -> None:
    """Raise InputError if `shape` has no axes, or has an axis of length 0.

    `name` identifies the array in the error message.
    """
    if not shape:
        raise InputError(
            f"{name} is a scalar; expected an array.\nProvide an array with one entry per row."
        )
    if 0 in shape:
        raise InputError(
            f"{name} is empty: its shape is {shape}.\nProvide an array with at least one row and"
            " no axis of length 0."
        )


def factorize_array(values: NDArray[Any]) -> tuple[list[Any], IntArray]:
    """Return the distinct items of the one-dimensional array `values`, and an array of codes.

    The distinct items are listed in order of first appearance. The code of each element of `values`
    is the index of that element in the list.
    """
    items = values.tolist()
    code_by_item = {item: code for code, item in enumerate(dict.fromkeys(items))}
    codes = np.fromiter(map(code_by_item.__getitem__, items), np.int32, len(items))
    return list(code_by_item), codes


def iter_row_chunks(values: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield consecutive chunks of the rows of `values`, of about `_CPU_CACHE_BYTES` each.

    A chunk has at least one row. Several passes over a chunk that fits in the CPU cache cost little
    more than a single pass.
    """
    row_bytes = max(1, values[:1].nbytes)
    rows_per_chunk = max(1, _CPU_CACHE_BYTES // row_bytes)
    for start in range(0, len(values), rows_per_chunk):
        yield values[start : start + rows_per_chunk]


def compute_min_max(values: NDArray[Any]) -> tuple[Any, Any]:
    """Return the minimum and maximum of `values`. Both are NaN if any element is NaN."""
    chunk_extrema = np.array([(chunk.min(), chunk.max()) for chunk in iter_row_chunks(values)])
    return chunk_extrema.min().item(), chunk_extrema.max().item()
