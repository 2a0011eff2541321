"""Conversion of an array's entries to floats, datetimes or category codes, with validation."""

import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.errors import InputError
from rocflow.formatting import quote_value
from rocflow.io.array import InputArray, compute_min_max
from rocflow.io.dates import parse_dates
from rocflow.io.names import (
    MISSING_TOKENS,
    format_label,
    is_missing_number,
    match_names,
    normalize_text,
    parse_number,
)
from rocflow.records import BoolArray, FloatArray, IntArray

_MAX_COUNTING_RANGE = 2**16  # integers in a smaller range are factorized by counting, not sorting
_MAX_EXACT_INTEGER = 2**53  # in float64
_BINARY_SAMPLE_SIZE = 1024


@dataclass(frozen=True)
class Factorization:
    """The sorted distinct values of a column, and each row's index into them.

    Unlike `Categorical`, it keeps the values' types and formats them only on demand.
    """

    unique_values: list[Any]  # all strings, all booleans or all numbers
    codes: IntArray

    @property
    def names(self) -> tuple[str, ...]:
        """The distinct values as strings."""
        return tuple(map(format_label, self.unique_values))

    def find_first_row(self, code: int) -> int:
        """Return the index of the first row whose value is `unique_values[code]`."""
        return int(np.argmax(self.codes == code))


def require_single_column(array: InputArray) -> InputArray:
    """Return `array` if it has one value per row, and otherwise raise InputError."""
    if array.values.size != len(array):
        raise InputError(
            f"{array.name} has the shape {array.values.shape}; expected a single column.\nProvide"
            " one value for each row."
        )
    return array


def format_column(array: InputArray, column_index: int) -> str:
    """Return a column of `array` as messages name it: by its header, or else by `column_index`."""
    if array.header and len(array.header) == array.values.shape[1]:
        return f"column {quote_value(array.header[column_index])}"
    return f"column {column_index} (counting from 0)"


def map_codes(codes: IntArray, mapping: Sequence[int] | IntArray) -> IntArray:
    """Return `mapping[codes]`, or `codes` itself if `mapping` is the identity."""
    if np.array_equal(mapping, np.arange(len(mapping))):
        return codes
    return np.asarray(mapping, np.int32)[codes]


def _factorize_by_counting(values: NDArray[Any], low: int, high: int) -> Factorization:
    """Return the distinct integer `values` and each entry's index among them, in linear time.

    `low` and `high` are the minimum and maximum of `values`.
    """
    if low or values.dtype == np.uint64:
        wide_values = values if values.dtype == np.uint64 else values.astype(np.int64, copy=False)
        values = (wide_values - low).astype(np.int32)
    present_mask = np.bincount(values) > 0 if high - low > 1 else np.ones(high - low + 1, bool)
    unique_values = [low + offset for offset in np.flatnonzero(present_mask).tolist()]
    codes = map_codes(values, np.cumsum(present_mask, dtype=np.int32) - 1)
    return Factorization(unique_values, codes)


def _is_binary(values: NDArray[Any]) -> bool:
    """Return whether the integer `values` are all 0 or 1, and include both a 0 and a 1.

    Returns False unless both occur among the first `_BINARY_SAMPLE_SIZE` entries. This test detects
    0/1 labels in one pass, whereas computing a minimum and a maximum takes two passes.
    """
    sample = values[:_BINARY_SAMPLE_SIZE]
    return bool(sample.min() == 0 and sample.max() == 1 and np.bitwise_or.reduce(values) == 1)


def _factorize_numbers(array: InputArray, values: NDArray[Any]) -> Factorization:
    """Return the sorted distinct `values`, and each entry's index among them.

    `values` are the flattened numbers or booleans of `array`. Raises InputError if any is NaN.
    """
    if values.dtype.kind == "b":
        if values.all() or not values.any():
            return Factorization([bool(values[0])], np.zeros_like(values, np.uint8))
        return Factorization([False, True], values.view(np.uint8))
    is_float = values.dtype.kind == "f"
    if not is_float and _is_binary(values):
        return _factorize_by_counting(values, 0, 1)
    low, high = compute_min_max(values)
    if low != low:
        raise array.build_missing_value_error(np.isnan(values).argmax(), "NaN")
    if high - low < _MAX_COUNTING_RANGE and abs(low) < _MAX_EXACT_INTEGER:
        integer_dtype = np.uint8 if low >= 0 and high < 256 else np.int64
        integers = values.astype(integer_dtype) if is_float else values
        if not is_float or np.array_equal(integers, values):
            return _factorize_by_counting(integers, int(low), int(high))
    unique_values, codes = np.unique(values, return_inverse=True)
    if is_float:  # via strings, so that a float32 0.1 becomes 0.1
        unique_values = unique_values.astype(str).astype(float)
    return Factorization(unique_values.tolist(), codes)


def _factorize_objects(array: InputArray) -> tuple[list[Any], IntArray]:
    """Return the distinct entries of a non-numeric `array`, and each entry's index among them.

    Datetimes and durations become strings. Raises InputError for an unhashable entry, such as a
    list.
    """
    if array.values.dtype.kind in "Mm":
        times, codes = np.unique(array.values.reshape(-1), return_inverse=True)
        if times.dtype.kind == "M":
            days = times.astype("M8[D]")
            if (times == days)[~np.isnat(times)].all():
                times = days
        return times.astype(str).tolist(), codes
    try:
        return array.factorize_values()
    except TypeError:
        row, item = next(
            (index[0], item)
            for index, item in np.ndenumerate(array.values)
            if not _is_hashable(item)
        )
        raise InputError(
            f"{array.name} holds lists or other unhashable objects, such as {quote_value(item)} in"
            f" {array.format_row(row)}, which cannot be used as categories.\nProvide one number or"
            " string for each row."
        ) from None


def _is_hashable(item: object) -> bool:
    try:
        hash(item)
    except TypeError:
        return False
    return True


def _normalize_item(array: InputArray, item: object, codes: IntArray, code: int) -> object:
    """Return `item`, a distinct value of `array`, with NumPy scalars converted to Python types.

    Bytes are decoded as UTF-8. Strings are stripped and converted to Unicode NFC. Raises InputError
    for a missing value or invalid UTF-8. The error names the first row that holds `item`, which is
    the first row where `codes` equals `code`.
    """
    if isinstance(item, np.generic):
        item = item.item()
    if isinstance(item, bytes):
        try:
            item = item.decode()
        except UnicodeDecodeError:
            location = array.format_row(np.argmax(codes == code))
            raise InputError(
                f"{array.name} has bytes that are not UTF-8 in {location}.\n"
                "Decode them with numpy.char.decode, and save the array as strings."
            ) from None
    if item is None or str(item) == "<NA>" or item != item:
        raise array.build_missing_value_error(np.argmax(codes == code), str(item))
    return unicodedata.normalize("NFC", item.strip()) if isinstance(item, str) else item


def _find_missing_tokens(texts: Sequence[str]) -> set[str]:
    """Return the strings in `texts`, the distinct values of a column, that denote a missing value.

    A string in `MISSING_TOKENS` always denotes a missing value. A string in
    `MISSING_NUMBER_TOKENS`, such as "NA", does so only if `texts` has at least one number and no
    other text.
    """
    tokens = set(filter(is_missing_number, texts))
    is_numeric = all(parse_number(text) is not None for text in texts if text not in tokens)
    if is_numeric and len(tokens) < len(texts):
        return tokens
    return tokens & MISSING_TOKENS


def _check_text_values(
    array: InputArray, column: Factorization, literal_values: Collection[str], hint: str
) -> None:
    """Raise InputError if `column` has a missing value such as "#N/A", or two spellings of a value.

    `column` is the factorization of the strings in `array`. An example of two spellings is "cat"
    and "Cat". A string in `literal_values` never counts as missing, and two spellings are accepted
    if both are in `literal_values`. `hint` is appended to the error message, unless the error is
    about an empty cell.
    """
    texts = column.unique_values
    missing_tokens = _find_missing_tokens(texts).difference(literal_values)
    if missing_tokens:
        missing_codes = [texts.index(token) for token in missing_tokens]
        row = int(np.isin(column.codes, missing_codes).argmax())
        token = texts[column.codes[row]]
        raise array.build_missing_value_error(row, token, hint if token else "")
    code_by_normalized_text: dict[str, int] = {}
    for code, text in enumerate(texts):
        first_code = code_by_normalized_text.setdefault(normalize_text(text), code)
        first_text = texts[first_code]
        if first_code != code and not (text in literal_values and first_text in literal_values):
            first_location = array.format_row(column.find_first_row(first_code))
            location = array.format_row(column.find_first_row(code))
            raise InputError(
                f"{array.name} has {quote_value(first_text)} in {first_location} and"
                f" {quote_value(text)} in {location}, which differ only in letter case, whitespace,"
                f" Unicode form or a trailing period.\nUse one spelling in every row.{hint}"
            )


def factorize_column(
    array: InputArray, literal_values: Collection[str] = (), hint: str = ""
) -> Factorization:
    """Return the sorted distinct values of `array`, and each row's index among those values.

    Strings are stripped and converted to Unicode NFC. Raises InputError if `array` has several
    columns, a missing value, or two spellings of one value, such as "cat" and "Cat".

    A string in `literal_values` never counts as missing, and two spellings are accepted if both are
    in `literal_values`. `hint` is appended to the error for two spellings, or for a non-empty
    string that denotes a missing value.
    """
    values = require_single_column(array).values.reshape(-1)
    if values.dtype.kind in "biuf":
        return _factorize_numbers(array, values)
    items, codes = _factorize_objects(array)
    items = [_normalize_item(array, item, codes, code) for code, item in enumerate(items)]
    if not all(isinstance(item, Real) for item in items):
        items = [format_label(item) for item in items]
    code_by_item = {item: code for code, item in enumerate(sorted(set(items)))}
    sorted_codes = map_codes(codes, [code_by_item[item] for item in items])
    column = Factorization(list(code_by_item), sorted_codes)
    if isinstance(items[0], str):
        _check_text_values(array, column, literal_values, hint)
    return column


def _convert_to_strings(items: Sequence[Any]) -> list[str]:
    """Return each of `items` as a stripped string, with "" for None."""
    items = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in items]
    return ["" if item is None else format_label(item).strip() for item in items]


def compute_missing_mask(array: InputArray) -> BoolArray:
    """Return a mask of the missing entries of `array`: empty, None, NaN or text like #N/A."""
    values = array.values
    if values.dtype.kind == "f":
        return np.asarray(np.isnan(values))
    if values.dtype.kind in "biu":
        return np.zeros(values.shape, bool)
    items, codes = _factorize_objects(array)
    texts = _convert_to_strings(items)
    missing_tokens = _find_missing_tokens(texts)
    return np.array([text in missing_tokens for text in texts])[codes].reshape(values.shape)


def compute_membership_mask(array: InputArray, candidates: Sequence[str]) -> BoolArray:
    """Return a mask of the entries of `array` that equal any of `candidates`.

    Numbers match by value, so "1" matches 1.0. A candidate without an exact match may match one
    distinct string that differs only in letter case, spacing or underscores.
    """
    values = array.values
    if values.dtype.kind in "biuf":
        mask = np.zeros(values.shape, bool)
        for candidate in candidates:
            number = parse_number(candidate.strip())
            if number is not None:
                mask |= values == (int(number) if number == int(number) else float(number))
        return mask
    items, codes = _factorize_objects(array)
    texts = _convert_to_strings(items)
    names = list(dict.fromkeys(texts))
    matched_names = {names[index] for index in match_names(candidates, names) if index is not None}
    return np.array([text in matched_names for text in texts])[codes].reshape(values.shape)


def convert_to_floats(
    array: InputArray, hint: str = "Provide numbers, such as probabilities."
) -> FloatArray:
    """Return the values of `array` as float32 or float64, without a copy if they have either dtype.

    None becomes NaN. Raises InputError if an entry is not a number, or if an integer array has a
    magnitude above 2**53, which float64 cannot represent exactly. `hint` is the second line of the
    error for a non-numeric entry, unless that entry denotes a missing value.
    """
    values = array.values
    if values.dtype in (np.float32, np.float64):
        return values
    if values.dtype.kind in "iu" and max(map(abs, compute_min_max(values))) > _MAX_EXACT_INTEGER:
        index = np.unravel_index(np.abs(values.astype(np.float64)).argmax(), values.shape)
        raise InputError(
            f"{array.name} has integers beyond 2**53, such as {values[index]} in"
            f" {array.format_row(index[0])}. Conversion to float64 could round different integers"
            " to the same value.\nSubtract the minimum from all values, or replace the values with"
            " their ranks."
        )
    if values.dtype.kind in "biuf":
        return values.astype(np.float32 if values.dtype.itemsize <= 2 else np.float64)
    try:
        if values.dtype.kind not in "Mm":
            return values.astype(np.float64)
    except TypeError, ValueError, OverflowError:
        pass
    position, item = next(entry for entry in np.ndenumerate(values) if not _is_number(entry[1]))
    if str(item).strip() in MISSING_TOKENS:
        raise array.build_missing_value_error(position[0])
    location = array.format_row(position[0])
    if values.ndim == 2 and values.shape[1] > 1:
        location += f", {format_column(array, position[1])}"
    raise InputError(
        f"{array.name} has {quote_value(item)} in {location}, which is not a number.\n{hint}"
    )


def convert_to_datetimes(array: InputArray) -> NDArray[np.datetime64]:
    """Return the single column `array` as `datetime64[us]`.

    Times that have a time zone are converted to UTC. Raises InputError for several columns, a
    missing value, or an invalid or ambiguous date.
    """
    missing_mask = compute_missing_mask(require_single_column(array))
    if missing_mask.any():
        raise array.build_missing_value_error(missing_mask.argmax())
    if array.values.dtype.kind == "M":
        return array.values.reshape(-1).astype("datetime64[us]")
    items, codes = _factorize_objects(array)
    times = parse_dates(
        _convert_to_strings(items),
        array.name,
        lambda code: array.format_row(np.argmax(codes == code)),
    )
    return times[codes]


def _is_number(item: Any) -> bool:
    """Return whether `item` is None or converts to a float, and is not a datetime or duration."""
    try:
        float(0 if item is None else item)
    except TypeError, ValueError, OverflowError:
        return False
    return not isinstance(item, np.datetime64 | np.timedelta64)
