"""Selection of rows by index or by value, and scattering of results back to all rows."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from rocflow.config.schema import BLANK_LABEL
from rocflow.data.column_values import (
    compute_membership_mask,
    compute_missing_mask,
    factorize_column,
    require_single_column,
)
from rocflow.errors import InputError
from rocflow.formatting import format_list, quote_value
from rocflow.io.array import InputArray
from rocflow.io.names import normalize_text
from rocflow.records import BoolArray, Categorical, IntArray


def take_rows[Rows: InputArray | NDArray[Any]](array: Rows, row_indices: IntArray | None) -> Rows:
    """Return the rows `row_indices` of `array`, or `array` itself if `row_indices` is None."""
    if row_indices is None:
        return array
    if isinstance(array, np.ndarray):
        return cast("Rows", array[row_indices])
    return cast("Rows", array.take_rows(row_indices))


def scatter_rows[Values: NDArray[Any]](
    values: Values, row_indices: IntArray | None, row_count: int, fill_value: int = 0
) -> Values:
    """Return `row_count` rows, with `values` at `row_indices` and `fill_value` elsewhere.

    This is the inverse of `take_rows`. Returns `values` itself if `row_indices` is None.
    """
    if row_indices is None:
        return values
    dtype = np.int32 if values.dtype.kind in "iu" else values.dtype
    scattered = np.full((row_count, *values.shape[1:]), fill_value, dtype)
    scattered[row_indices] = values
    return scattered  # type: ignore[return-value]


def match_values(array: InputArray, values: Sequence[str]) -> BoolArray:
    """Return a mask of the entries of `array` that match any of `values`.

    Entries are compared as in `compute_membership_mask`. If `values` contains "blank", missing
    entries match too.
    """
    mask = compute_membership_mask(array, values)
    if BLANK_LABEL in values:
        return mask | compute_missing_mask(array)
    return mask


def select_rows_by_value(array: InputArray, values: Sequence[str], key: str) -> BoolArray:
    """Return a mask of the rows of the column `array` whose value is in `values`.

    Raises InputError, naming the config `key`, if a value matches no row, or if an unselected row
    has another spelling of a value, such as "Test" for "test".
    """
    selected_mask = np.zeros(len(array), bool)
    for value in values:
        value_mask = match_values(require_single_column(array), [value]).reshape(-1)
        if not value_mask.any():
            raise InputError(
                f"{key} selects {quote_value(value)}, but {array.name} has only"
                f" {format_list(encode_with_blanks(array).categories)}.\nSet {key} to one or more"
                " of those values."
            )
        selected_mask |= value_mask
    if array.values.dtype.kind in "OU":
        _reject_spelling_variants(array, values, selected_mask, key)
    return selected_mask


def _reject_spelling_variants(
    array: InputArray, values: Sequence[str], selected_mask: BoolArray, key: str
) -> None:
    """Raise InputError if a row outside `selected_mask` has another spelling of one of `values`.

    An example is a row of `array` with "Test" when `values` has "test". `key` is the config key
    that lists `values`, for the error message.
    """
    items, codes = array.factorize_values()
    normalized_values = set(map(normalize_text, values))
    item_mask = np.array([normalize_text(str(item)) in normalized_values for item in items])
    variant_mask = item_mask[codes] & ~selected_mask
    if variant_mask.any():
        row = variant_mask.argmax()
        raise InputError(
            f"{key} selects {format_list(values)}, but {array.name} also has the variant"
            f" {quote_value(items[codes[row]])} in {array.format_row(row)}, which would not be"
            f" selected.\nUse one spelling in every row, or list both spellings under {key}."
        )


def encode_with_blanks(array: InputArray, literal_values: Sequence[str] = ()) -> Categorical:
    """Return the column `array` as codes and category names, with missing values named "blank".

    Raises InputError for two spellings of one value, such as "cat" and "Cat", unless both are in
    `literal_values`.
    """
    missing_mask = compute_missing_mask(require_single_column(array)).reshape(-1)
    if missing_mask.all():
        return Categorical(np.zeros(len(array), np.int32), (BLANK_LABEL,))
    if not missing_mask.any():
        column = factorize_column(array, literal_values)
        return Categorical(column.codes, column.names)
    present_indices = np.flatnonzero(~missing_mask)
    column = factorize_column(array.take_rows(present_indices), literal_values)
    names = column.names
    if BLANK_LABEL not in names:
        names = (*names, BLANK_LABEL)
    codes = scatter_rows(column.codes, present_indices, len(array), names.index(BLANK_LABEL))
    return Categorical(codes, names)
