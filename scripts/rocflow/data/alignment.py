"""Alignment of an array's rows with the rows of the labels, by id or by position."""

from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.data.row_selection import take_rows
from rocflow.errors import InputError
from rocflow.formatting import format_list, quote_value
from rocflow.io.array import InputArray, ParsingAssumptions, RowIds
from rocflow.io.names import format_label, match_names
from rocflow.io.rows import RowSource, TableBackedRows
from rocflow.records import IntArray

_MAX_HEADER_LINE_COUNT = 2  # a misread header and title change the row count by at most this


@dataclass(frozen=True)
class RowIndex:
    """The row count and ids of a dataset's labels, which every other array must match."""

    name: str
    row_count: int
    ids: RowIds | None = None
    assumptions: ParsingAssumptions = ParsingAssumptions()  # noqa: RUF009

    @classmethod
    def from_array(cls, array: InputArray) -> RowIndex:
        """Create a `RowIndex` with the name, row count, ids and `ParsingAssumptions` of `array`."""
        return cls(array.name, len(array), array.ids, array.assumptions)

    def make_row_count_error(self, array: InputArray | RowSource, detail: str = "") -> InputError:
        """Return the InputError for an `array` whose length differs from `row_count`.

        `detail` is appended to the message's first line. The second line may add how a header or
        empty lines of either file were parsed, if that could explain the difference.
        """
        all_assumptions = [self.assumptions]
        if isinstance(array, InputArray):
            all_assumptions.insert(0, array.assumptions)
        is_near = abs(len(array) - self.row_count) <= _MAX_HEADER_LINE_COUNT
        hints = ["Provide arrays with the same number of rows."]
        for assumptions in all_assumptions:
            if assumptions.note and (is_near or detail or assumptions.rows_after_empty_lines):
                hints.append(assumptions.note)
        return InputError(
            f"{array.name} has {len(array)} rows, but {self.name} has {self.row_count}{detail}.\n"
            + " ".join(hints)
        )


def check_row_list_header(array: InputArray) -> None:
    """Raise InputError if the first line of the `split.rows` file `array` may be a header.

    The file lists the indices of the validation rows. A first line of 0 is either a row index or
    the header that pandas writes for an unnamed column. The file may list any number of rows, so
    comparing its length with the number of labels cannot resolve the ambiguity.
    """
    if array.assumptions.ambiguous_header_role:
        raise InputError(
            f"Ambiguous header in {array.name}: it starts with 0, which is either row index 0 or a"
            f" default pandas header.\nSet `split.rows` to {{file: {array.name}, header: false}}"
            " if the 0 is a row index. Use `header: true` if the 0 is a header."
        )


def _check_row_count(array: InputArray, row_index: RowIndex, row_indices: IntArray | None) -> None:
    """Raise InputError if the rows of `array` cannot be paired with the labels by position.

    `row_index` describes the labels. `row_indices` has the dataset rows that `array` covers, or is
    None if `array` covers all rows. The error is raised in these cases:

    - `row_indices` is None, and the two row counts differ.
    - The first line of the label file may be a header, and `array` either covers only some rows or
      holds scores or inputs with the same ambiguity.
    - Empty lines were skipped in the label file, and `array` covers only some rows.
    - Both files have empty lines, but at different positions.
    """
    array_assumptions = array.assumptions
    label_assumptions = row_index.assumptions
    is_subset = row_indices is not None
    if not is_subset and len(array) != row_index.row_count:
        raise row_index.make_row_count_error(array)
    # Groups and slices may share the ambiguity, because scores or inputs are checked later.
    is_also_ambiguous = array_assumptions.ambiguous_header_role in ("scores", "inputs")
    if label_assumptions.ambiguous_header_role and (is_also_ambiguous or is_subset):
        raise InputError(
            f"Ambiguous header in {row_index.name}: line 1 is either the first of"
            f" {row_index.row_count} data rows or a default pandas header (0, 1, ...), and"
            f" {array.name} cannot confirm the row count.\nSet `y` to"
            f" {{file: {row_index.name}, header: true}} if line 1 is a header. Use `header: false`"
            " if line 1 is data."
        )
    label_gaps = label_assumptions.rows_after_empty_lines
    array_gaps = array_assumptions.rows_after_empty_lines
    if label_gaps and is_subset:
        raise InputError(
            f"Ambiguous row count in {row_index.name}: it has {row_index.row_count} rows only if"
            f" its empty lines are skipped, and {array.name} cannot confirm that count.\nFill or"
            f" remove the empty lines. {label_assumptions.note}"
        )
    if array_gaps and label_gaps and array_gaps != label_gaps:
        raise InputError(
            f"{array.name} and {row_index.name} have empty lines at different positions, so their"
            f" rows may be misaligned: above the rows {format_list(array_gaps)} in the first, and"
            f" above the rows {format_list(label_gaps)} in the second (counting from 0).\n"
            "Fill or remove the empty lines."
            f" {array_assumptions.note} {label_assumptions.note}"
        )


def _convert_to_text(ids: NDArray[Any]) -> NDArray[np.object_]:
    """Return `ids` unchanged if all are strings, and otherwise as an object array of strings."""
    items = ids.tolist()
    if set(map(type, items)) == {str}:
        return ids
    return np.array(list(map(format_label, items)), object)


def _coerce_to_common_type(
    left_ids: NDArray[Any], right_ids: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return both id arrays unchanged if both are numeric, and otherwise both as strings."""
    if left_ids.dtype.kind in "iuf" and right_ids.dtype.kind in "iuf":
        return left_ids, right_ids
    return _convert_to_text(left_ids), _convert_to_text(right_ids)


def _locate_ids(requested_ids: NDArray[Any], available_ids: NDArray[Any]) -> IntArray:
    """Return the index in `available_ids` of each of `requested_ids`, or -1 if it is absent."""
    requested_ids, available_ids = _coerce_to_common_type(requested_ids, available_ids)
    if np.array_equal(requested_ids, available_ids):
        return np.arange(len(available_ids))
    index_by_id = dict(zip(available_ids.tolist(), range(len(available_ids)), strict=True))
    indices = map(index_by_id.get, requested_ids.tolist(), repeat(-1))
    return np.fromiter(indices, np.int64, len(requested_ids))


def _is_default_index(ids: NDArray[Any]) -> bool:
    """Return whether `ids` count up from 0 or 1, as the default index of pandas or R does."""
    return any(np.array_equal(ids, np.arange(start, start + len(ids))) for start in (0, 1))


def _verify_row_order(array: InputArray, row_index: RowIndex, row_indices: IntArray | None) -> bool:
    """Return whether an id column confirms that `array` has the same row order as the labels.

    `row_index` has the id columns of the labels. Id columns with the same name in both are compared
    first. If none of those match, the column named by each side's `ids.primary_name` is compared.
    If `row_indices` is not None, `array` is compared with only those rows of the labels.

    Returns False if either side has no ids, or if the compared columns are unrelated. Raises
    InputError if the compared columns have the same ids in different rows.
    """
    array_ids = array.ids
    label_ids = row_index.ids
    if array_ids is None or label_ids is None:
        return False

    def compare_columns(array_column: str, label_column: str) -> bool:
        array_values = array_ids.columns[array_column]
        label_values = take_rows(label_ids.columns[label_column], row_indices)
        if array_values is label_values:  # both arrays are columns of one table
            return True
        actual, expected = _coerce_to_common_type(array_values, label_values)
        if np.array_equal(actual, expected):
            return True
        shared_mask = _locate_ids(actual, expected) >= 0
        is_informative = label_column == label_ids.primary_name and not (
            _is_default_index(array_values) or _is_default_index(label_values)
        )
        # Both directions are checked, because pandas.concat leaves an index that repeats a subset.
        is_permutation = shared_mask.all() and (_locate_ids(expected, actual) >= 0).all()
        if is_permutation or (shared_mask.any() and is_informative):
            row = np.argmax(actual != expected)
            description = f"{quote_value(array_column)} columns" if array_column else "indexes"
            raise InputError(
                f"the {description} of {array.name} and {row_index.name} disagree:"
                f" {array.format_row(row)} is {quote_value(actual[row])} in the first and"
                f" {quote_value(expected[row])} in the second.\nSort both in the same order, or"
                f" remove the {'column' if array_column else 'index'} from either to align the"
                " rows by position. Tables in the config can be joined by setting `id:"
                f" {array_column or 'index'}` on both."
            )
        return False

    label_columns = list(label_ids.columns)
    label_positions = match_names(array_ids.columns, label_columns)
    # Every pair is compared, so that a contradiction raises even after a confirmation.
    confirmations = [
        compare_columns(array_column, label_columns[position])
        for array_column, position in zip(array_ids.columns, label_positions, strict=True)
        if array_column and position is not None
    ]
    if any(confirmations):
        return True
    if array_ids.primary_name is None or label_ids.primary_name is None:
        return False
    return compare_columns(array_ids.primary_name, label_ids.primary_name)


def _check_index_order(array: InputArray, row_indices: IntArray, hint: str) -> None:
    """Raise InputError if the index column of `array` is a permutation of `row_indices`.

    The index column is the unnamed column that pandas or R writes, and may count from 0 or from 1.
    `row_indices` has the dataset rows that `array` is expected to hold, in the expected order,
    which is accepted. `hint` is the second line of the error message.

    Nothing is checked if the index column is absent, is not integer, or counts up consecutively
    from 0 or 1.
    """
    index = array.ids.columns.get("") if array.ids else None
    if index is None or index.dtype.kind not in "iu" or _is_default_index(index):
        return
    for expected in row_indices, row_indices + 1:  # pandas counts from 0, and R from 1
        if (index != expected).any() and np.array_equal(np.sort(index), np.sort(expected)):
            row = np.argmax(index != expected)
            raise InputError(
                f"{array.name} appears to be in another order than the labels:"
                f" {array.format_row(row)} has the index {index[row]}, expected {expected[row]}."
                f"\n{hint}"
            )


def _compute_order_by_id(
    array: InputArray, row_index: RowIndex, row_indices: IntArray | None
) -> IntArray:
    """Return, for each row of the labels, the index of the row of `array` with the same id.

    If `row_indices` is not None, only those rows of the labels are matched. Raises InputError if
    the labels declare no id, or if an id occurs in only one of `array` and those rows.
    """
    assert array.ids is not None
    if row_index.ids is None or not row_index.ids.is_declared:
        raise InputError(
            f"{array.name} has an id column, but the labels have no id to join it on.\nSet the"
            f" `id` key for the labels ({row_index.name}) too, or remove the `id` key of"
            f" {array.name} to align the rows by position."
        )
    label_ids = take_rows(row_index.ids.values, row_indices)
    order = _locate_ids(label_ids, array.ids.values)
    if order.min() < 0:
        raise InputError(
            f"{array.name} is missing {np.count_nonzero(order < 0)} of the ids in {row_index.name},"
            f" such as {quote_value(label_ids[order.argmin()])}.\nProvide a row for every id."
        )
    if len(array) > len(order):
        extra_row = np.setdiff1d(np.arange(len(array)), order)[0]
        raise InputError(
            f"{array.name} has the id {quote_value(array.ids.values[extra_row])} in"
            f" {array.format_row(extra_row)}, which is missing from {row_index.name}.\nUse the same"
            " set of ids in both."
        )
    return order


def align_array(
    array: InputArray,
    row_index: RowIndex,
    row_indices: IntArray | None = None,
    reorder_hint: str = "",
) -> InputArray:
    """Return `array` with its rows in the order of the labels, which `row_index` describes.

    If the config sets `id` for `array`, the rows are reordered by that id. Otherwise `array` is
    returned unchanged, after a check of its row count and of any detected id columns. `row_indices`
    has the dataset rows that `array` must hold, or is None for all rows. Raises InputError if the
    row counts or the ids do not match.

    A non-empty `reorder_hint` enables one more check if no id column confirms the order: the index
    column that pandas or R wrote must not show shuffled rows. `reorder_hint` is the second line of
    that error message.
    """
    if array.ids is not None and array.ids.is_declared:
        order = _compute_order_by_id(array, row_index, row_indices)
        return replace(array, ids=None).take_rows(order)
    _check_row_count(array, row_index, row_indices)
    is_confirmed = _verify_row_order(array, row_index, row_indices)
    if not is_confirmed and array.ids and reorder_hint:
        expected_indices = np.arange(row_index.row_count) if row_indices is None else row_indices
        _check_index_order(array, expected_indices, reorder_hint)
    return array


def align_inputs(x: RowSource, row_index: RowIndex) -> RowSource:
    """Return the model inputs `x` in the row order of the labels, which `row_index` describes.

    If `x` is a table whose `id` is set in the config, the rows are reordered by that id. Any other
    `x` is returned unchanged. Raises InputError if the row counts or the ids do not match.
    """
    if not isinstance(x, TableBackedRows):
        if len(x) != row_index.row_count:
            raise row_index.make_row_count_error(x)
    elif x.row_metadata.ids is not None and x.row_metadata.ids.is_declared:
        order = _compute_order_by_id(x.row_metadata, row_index, None)
        if (np.diff(order) != 1).any():
            return x.select_rows(order)
    else:
        align_array(x.row_metadata, row_index)
    return x
