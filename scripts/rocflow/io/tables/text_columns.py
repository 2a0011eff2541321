"""Parsing of a text table's string columns into scores, labels, ids or model inputs, with Arrow."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rocflow.errors import InputError
from rocflow.formatting import quote_value
from rocflow.io.array import EncodedColumn, format_row_location
from rocflow.io.names import MISSING_NUMBER_TOKENS, MISSING_TOKENS
from rocflow.io.tables.rows import PANDAS_NA_VALUES, InputColumn, RawCells
from rocflow.io.tables.separator import NUMBER_PATTERNS, THOUSANDS_PATTERNS
from rocflow.io.tables.table import ArrowTable, DecimalHints, to_arrow_mask, to_numpy
from rocflow.records import BoolArray, FloatArray, IntArray

SAMPLE_ROW_COUNT = 100
# A numeric column with up to this many distinct non-numeric values is not treated as text.
MAX_NON_NUMERIC_VALUES = 10
MAX_CATEGORICAL_LEVELS = 20  # more distinct integers than this are treated as measurements
MAX_EXACT_FLOAT_INTEGER = 2**53

_INTEGER_PATTERN = r"0|-?[1-9]\d{0,17}"
# Excludes leading zeros (007) and unsigned exponents (12E3), which indicate an identifier.
_CANONICAL_NUMBER_PATTERN = r"[-+]?(0|[1-9]\d{0,17})([.,]\d*)?([eE][-+]\d{1,3})?"
_THOUSANDS_PATTERN = r"[-+]?[1-9]\d{0,2},\d{3}"
_LIST_PATTERN = r"(?s)\s*[\[(].*[\])]\s*"
_BOOLEAN_PATTERN = "(?i:true|false)"
_TRUE_PATTERN = "(?i:true)"
_MISSING_NUMBER_PATTERN = (
    "(?i:" + "|".join(map(re.escape, sorted(MISSING_TOKENS | MISSING_NUMBER_TOKENS))) + ")"
)
_MISSING_INPUT_PATTERN = "|".join(
    map(re.escape, sorted(MISSING_TOKENS | {"NA", "N/A", "n/a", "NULL", "null", "None"}))
)
# For each NumPy dtype kind, the cells that equal `str` of their parsed value.
_CANONICAL_PATTERN_BY_KIND = {
    "b": "True|False",
    "i": _INTEGER_PATTERN,
    "f": r"(-?(0|[1-9]\d*)\.(0|\d*[1-9]))?",
}


def match_cells(cells: pa.Array, pattern: str) -> BoolArray:
    """Return a mask of the `cells` that fully match the regex `pattern`. Nulls do not match."""
    return np.asarray(to_numpy(pc.match_substring_regex(cells, f"^(?:{pattern})$")) == 1)


def _mask_cells(cells: pa.Array, keep_mask: BoolArray) -> pa.Array:
    """Return `cells` with null wherever `keep_mask` is False."""
    return pc.if_else(to_arrow_mask(keep_mask), cells, pa.nulls(len(cells), cells.type))


def _find_missing_cells(cells: pa.Array) -> BoolArray:
    """Return a mask of the `cells` that are null or denote a missing number, such as "NA"."""
    return np.asarray(match_cells(cells, _MISSING_NUMBER_PATTERN) | to_numpy(cells.is_null()))


def _try_cast(cells: pa.Array, cast: Callable[[pa.Array], pa.Array]) -> NDArray[Any] | None:
    """Return `cast(cells)` as a NumPy array, or None if any cell cannot be cast."""
    with suppress(pa.ArrowInvalid):
        cast(cells[:SAMPLE_ROW_COUNT])  # Arrow processes the entire array before it raises
        return to_numpy(cast(cells))
    return None


def factorize_cells(cells: pa.Array) -> tuple[pa.Array, IntArray]:
    """Return the distinct values of `cells`, including null, and an array of codes.

    The code of each cell is the index of its value in the array of distinct values.
    """
    encoded_cells = cells.dictionary_encode(null_encoding="encode")
    return encoded_cells.dictionary, to_numpy(encoded_cells.indices)


def to_object_array(cells: pa.Array) -> NDArray[Any]:
    """Convert `cells` to a NumPy array of Python objects, with None for null."""
    return np.fromiter(cells.to_pylist(), object, len(cells))


def _choose_decimal_mark(
    cells: pa.Array,
    number_masks: dict[str, BoolArray],
    decimal_hints: DecimalHints,
    column_description: str,
) -> str:
    """Return the decimal mark, "." or ",", that the numbers in the string column `cells` use.

    `number_masks` maps each mark to a mask of the cells that are valid numbers with that mark. A
    mark that the config sets is always used. Otherwise the mark must be valid for all numbers in
    the column. If both marks are valid, as for 1,234, the decision uses `decimal_hints`, which has
    the marks found in the table's first rows and whether the separator is a semicolon.

    Raises InputError if the meaning of a comma remains ambiguous. `column_description` identifies
    the file and the column in that message.
    """
    if decimal_hints.configured_mark:
        return decimal_hints.configured_mark
    detected_marks = decimal_hints.detected_marks
    numeric_mask = number_masks["."] | number_masks[","]
    valid_marks = {
        mark for mark, mask in number_masks.items() if np.array_equal(mask, numeric_mask)
    }
    is_ambiguous = len(valid_marks) == 2
    comma_mask = numeric_mask & match_cells(cells, ".*,.*")
    if is_ambiguous and len(detected_marks) == 1:  # 1,234 or 1.234: use the other columns' mark
        return next(iter(detected_marks))
    if valid_marks == {"."} or (is_ambiguous and not comma_mask.any()):
        return "."
    is_comma_possible = "," in valid_marks and "." not in detected_marks
    if is_comma_possible and (not is_ambiguous or decimal_hints.has_semicolon_separator):
        return ","
    example = cells[int(comma_mask.argmax())].as_py()
    raise InputError(
        f"{column_description} has the ambiguous number {quote_value(example)}: the comma is"
        ' either a decimal mark or a thousands separator.\nSet `decimal: ","` or `decimal: "."`'
        " next to `file`, and use that decimal mark throughout the file."
    )


def _parse_numbers(
    cells: pa.Array, decimal_hints: DecimalHints, column_description: str
) -> tuple[FloatArray, BoolArray]:
    """Parse the strings `cells` as floats, and return (values, mask of the non-numeric cells).

    "true" and "false" become 1 and 0. Missing cells such as "NA" and non-numeric cells both become
    NaN, but the mask is true only for the non-numeric cells. `decimal_hints` helps to choose
    between a decimal point and a decimal comma. Raises InputError if that choice is ambiguous;
    `column_description` identifies the column in the message.
    """
    cells = pc.replace_substring(pc.utf8_trim_whitespace(cells), "\N{MINUS SIGN}", "-")
    number_masks = {mark: match_cells(cells, pattern) for mark, pattern in NUMBER_PATTERNS.items()}
    boolean_mask = match_cells(cells, _BOOLEAN_PATTERN)
    candidate_mask = ~(boolean_mask | _find_missing_cells(cells))
    numeric_count = (number_masks["."] | number_masks[","]).sum()
    if 2 * numeric_count < candidate_mask.sum():  # mostly text, so do not report an ambiguous mark
        mark = "."
    else:
        mark = _choose_decimal_mark(cells, number_masks, decimal_hints, column_description)
    numeric_cells = _mask_cells(cells, number_masks[mark])
    numeric_cells = pc.replace_substring_regex(numeric_cells, THOUSANDS_PATTERNS[mark], "")
    values = to_numpy(pc.replace_substring(numeric_cells, ",", ".").cast("float64"))
    if boolean_mask.any():
        values = np.where(boolean_mask, match_cells(cells, _TRUE_PATTERN), values)
    return values, candidate_mask & ~number_masks[mark]


def _try_cast_numbers(cells: pa.Array, decimal_hints: DecimalHints) -> FloatArray | None:
    """Cast the strings `cells` to floats, with NaN for missing cells, or return None on failure.

    This is a faster alternative to `_parse_numbers`, which fails on thousands separators,
    surrounding whitespace, booleans and other text. The decimal mark is a comma if `decimal_hints`
    has a configured comma or has detected only commas, and is otherwise a point.
    """
    if decimal_hints.configured_mark is None:
        has_decimal_comma = decimal_hints.detected_marks == {","}
    else:
        has_decimal_comma = decimal_hints.configured_mark == ","

    def normalize_and_cast(chunk: pa.Array) -> pa.Array:
        chunk = _mask_cells(chunk, ~match_cells(chunk, _MISSING_NUMBER_PATTERN))
        if has_decimal_comma:
            chunk = pc.replace_substring(chunk, ".", "?")  # makes the cast fail on any point
            chunk = pc.replace_substring(chunk, ",", ".")
        return chunk.cast("float64")

    if not has_decimal_comma:
        values = _try_cast(cells, lambda chunk: chunk.cast("float64"))
        if values is not None:
            return values
    return _try_cast(cells, normalize_and_cast)


def _build_non_numeric_error(
    table: ArrowTable, column_index: int, non_numeric_mask: BoolArray, hint: str
) -> InputError:
    """Return an InputError about the first non-numeric cell in the column at `column_index`.

    `non_numeric_mask` marks the rows of `table` that have such a cell. The message gives the cell's
    value, row and column, and ends with the advice `hint`.
    """
    [cells] = table.read_columns([column_index])
    row_index = int(non_numeric_mask.argmax())
    return InputError(
        f"{table.name} has {quote_value(cells[row_index].as_py())} in"
        f" {format_row_location(row_index, table.line_numbers)}, column"
        f" {quote_value(table.column_names[column_index])}, which is not a number.\n{hint}"
    )


def _parse_lists(cells: pa.Array, column_description: str) -> tuple[FloatArray, BoolArray]:
    """Parse strings such as "[0.1, 0.9]" in `cells`, and return (matrix, mask of invalid rows).

    pandas writes a column of lists or arrays in this form. The matrix has one row per cell. A row
    is invalid if its list has a non-numeric item, or if the cell is neither a list nor missing.
    Raises InputError if the lists differ in length; `column_description` identifies the column in
    the message.
    """
    list_mask = match_cells(cells, _LIST_PATTERN)
    space_separated_cells = pc.replace_substring(_mask_cells(cells, list_mask), ",", " ")
    lists = pc.ascii_split_whitespace(pc.utf8_trim(space_separated_cells, "[]() \r\n"))
    flat_values, flat_non_numeric_mask = _parse_numbers(
        lists.flatten(), DecimalHints("."), column_description
    )
    values = reshape_list_values(column_description, lists, flat_values)
    non_numeric_flags = reshape_list_values(column_description, lists, flat_non_numeric_mask)
    non_list_mask = ~(list_mask | _find_missing_cells(cells))
    return values, (non_numeric_flags == 1).any(axis=1) | non_list_mask


def parse_score_column(table: ArrowTable, column_index: int, cells: pa.Array) -> FloatArray:
    """Parse `cells`, the strings in column `column_index` of `table`, as floats.

    Missing cells become NaN. Cells that hold lists, such as "[0.1, 0.9]", give a matrix with one
    row per cell. Raises InputError for a non-numeric cell, an ambiguous decimal mark, or lists of
    different lengths.
    """
    values = _try_cast_numbers(cells, table.decimal_hints)
    if values is not None:
        return values
    column_description = table.describe_column(column_index)
    if match_cells(cells[:SAMPLE_ROW_COUNT], _LIST_PATTERN).any():
        values, non_numeric_mask = _parse_lists(cells, column_description)
    else:
        values, non_numeric_mask = _parse_numbers(cells, table.decimal_hints, column_description)
    if not non_numeric_mask.any():
        return values
    if 2 * non_numeric_mask.sum() > len(non_numeric_mask):
        hint = (
            "Write numbers only, or select other columns with `columns: [...]`. If this column"
            f" identifies the rows, set `id: {table.column_names[column_index]}`, and set `id` for"
            " the labels `y` too."
        )
        if table.header is None:
            hint += " Without a header, columns are selected by their index from 0."
    else:
        hint = (
            "Correct the value, or leave the cell empty if it is missing. If that line is not a"
            " data row, remove the line, or set `skip` to the number of lines above the table."
        )
    raise _build_non_numeric_error(table, column_index, non_numeric_mask, hint)


def reshape_list_values(
    column_description: str, lists: pa.Array, values: NDArray[Any]
) -> NDArray[Any]:
    """Reshape `values`, the flattened items of `lists`, into a matrix with one row per list.

    A null list gives a row of NaN. Raises InputError if the lists differ in length or are all null.
    `column_description` identifies the file and the column in that message.
    """
    lengths = np.unique(to_numpy(lists.value_lengths().drop_null()))
    if not len(lengths):
        raise InputError(
            f"{column_description} contains only null lists.\nWrite a list of numbers in every row."
        )
    if len(lengths) > 1:
        row_lengths = to_numpy(lists.value_lengths())
        raise InputError(
            f"{column_description} contains lists of different lengths, from {lengths[0]} in row"
            f" {np.nanargmin(row_lengths)} to {lengths[-1]} in row {np.nanargmax(row_lengths)}"
            " (counting from 0).\nWrite the same number of values in every row."
        )
    if not lists.null_count:
        return values.reshape(len(lists), -1)
    matrix = np.full((len(lists), lengths[0]), np.nan, np.result_type(values, np.float32))
    matrix[to_numpy(lists.is_valid())] = values.reshape(-1, lengths[0])
    return matrix


def _try_parse_canonical(cells: pa.Array) -> NDArray[Any] | None:
    """Parse the strings `cells` as booleans, integers or floats, or return None if that is unsafe.

    The result is None if any cell is not a number, or might be an identifier whose spelling
    matters. This covers leading zeros (007), an unsigned exponent (12E3), a possible thousands
    separator (1,234), and a trailing zero among numbers with differing decimal places (1.10 and
    1.9). The result is also None for integers that are too large to convert exactly.
    """
    if match_cells(cells, _BOOLEAN_PATTERN).all():
        return match_cells(cells, _TRUE_PATTERN)
    if match_cells(cells, _INTEGER_PATTERN).all():
        return to_numpy(cells.cast("int64"))
    if not match_cells(cells, _CANONICAL_NUMBER_PATTERN).all():
        return None
    if match_cells(cells, _THOUSANDS_PATTERN).any():
        return None
    values = to_numpy(pc.replace_substring(cells, ",", ".").cast("float64"))
    if (values == np.rint(values)).all():
        is_exact = np.abs(values).max() <= MAX_EXACT_FLOAT_INTEGER
        return values.astype(np.int64) if is_exact else None
    # Next to 1.9, the cell 1.10 may be a version or an identifier. Next to 1.05 it is a number.
    fraction_lengths = pc.utf8_length(pc.replace_substring_regex(cells, r"^[^.,]*|[eE].*", ""))
    if len(fraction_lengths.unique()) > 1 and match_cells(cells, r".*[.,]\d+0").any():
        return None
    return values


def parse_label_column(cells: pa.Array) -> EncodedColumn:
    """Parse the strings `cells` as labels, and return them with their dictionary encoding.

    The labels become booleans or numbers if their spelling is unambiguous, and otherwise remain
    strings without surrounding whitespace. A numeric column may also contain up to
    `MAX_NON_NUMERIC_VALUES` distinct strings such as "unsure", and then has the dtype `object`. An
    empty cell becomes NaN in a float result, and None in an `object` result.
    """
    distinct_cells, codes = factorize_cells(cells)
    distinct_cells = pc.utf8_trim_whitespace(distinct_cells)
    nonempty_mask = match_cells(distinct_cells, "(?s).+")
    numeric_mask = match_cells(distinct_cells, f"{_CANONICAL_NUMBER_PATTERN}|{_BOOLEAN_PATTERN}")
    text_mask = nonempty_mask & ~numeric_mask
    # A few strings such as "?" or "unsure" may stay among the numbers, as `unknown` may list them.
    is_mostly_numeric = (
        text_mask.sum() <= MAX_NON_NUMERIC_VALUES
        and not match_cells(distinct_cells, r"[-+]?\d.*")[text_mask].any()
    )
    numbers = None
    if is_mostly_numeric and numeric_mask.any():
        numbers = _try_parse_canonical(distinct_cells.filter(to_arrow_mask(numeric_mask)))
    if numbers is not None and numeric_mask.all():
        return EncodedColumn(numbers[codes], numbers, codes)
    categories = to_object_array(_mask_cells(distinct_cells, nonempty_mask))
    if numbers is not None:
        categories[numeric_mask] = numbers.tolist()
        fits_float = numbers.dtype != bool and np.abs(numbers).max() <= MAX_EXACT_FLOAT_INTEGER
        if fits_float and not text_mask.any():
            categories = categories.astype(float)
    return EncodedColumn(categories[codes], categories, codes)


def parse_id_column(cells: pa.Array) -> NDArray[Any]:
    """Parse the strings `cells` as row ids, and return them as a NumPy array.

    The ids become numbers if every cell is unambiguously a number, which "007" is not. Otherwise
    the ids remain strings, without surrounding whitespace.
    """
    cells = pc.utf8_trim_whitespace(cells)
    if match_cells(cells[:SAMPLE_ROW_COUNT], _CANONICAL_NUMBER_PATTERN).all():
        numbers = _try_parse_canonical(cells)
        if numbers is not None:
            return numbers
    return to_object_array(cells)


def parse_input_column(table: ArrowTable, column_index: int, cells: pa.Array) -> InputColumn:
    """Parse `cells`, the strings in column `column_index` of `table`, as one feature for a model.

    The column's type is inferred as number, boolean, date or text. The original strings are kept in
    the result's `raw_cells` if `_needs_raw_cells` is true. Raises InputError for an ambiguous
    decimal mark, or if a column of measurements has up to `MAX_NON_NUMERIC_VALUES` distinct
    non-numeric values.
    """
    column = _infer_input_column(table, column_index, cells)
    if not _needs_raw_cells(column, cells):
        return column
    distinct_cells, codes = factorize_cells(cells)
    codes = codes.astype(np.min_scalar_type(len(distinct_cells)))
    return replace(column, raw_cells=RawCells(codes, to_object_array(distinct_cells)))


def _needs_raw_cells(column: InputColumn, cells: pa.Array) -> bool:
    """Return whether the original strings `cells` must be stored alongside the parsed `column`.

    The strings are needed if parsing changed their spelling, as when "007" became 7 or whitespace
    was trimmed, because a model that treats the column as categorical expects the original
    spelling. Always returns False for dates, and for floats that are mostly distinct and not all
    whole.
    """
    if column.kind == "date":
        return False
    if column.categories is not None:
        unchanged_cells = (set(column.categories) - PANDAS_NA_VALUES) | {""}
        return not unchanged_cells.issuperset(cells.unique().to_pylist())
    if column.values.dtype.kind == "f":
        sample = column.values[: 10 * SAMPLE_ROW_COUNT]
        sample = sample[np.isfinite(sample)]
        is_continuous = (sample % 1).any() and 2 * len(np.unique(sample)) > len(sample)
        if is_continuous:
            return False
    canonical_pattern = _CANONICAL_PATTERN_BY_KIND[column.values.dtype.kind]
    return not match_cells(cells.unique(), canonical_pattern).all()


def _infer_input_column(table: ArrowTable, column_index: int, cells: pa.Array) -> InputColumn:
    """Infer the type of `cells`, the strings in column `column_index` of `table`, and parse them.

    The type is number, boolean or text, or date for a worksheet column of dates. Raises InputError
    for an ambiguous decimal mark, and for probable typos in a numeric column: most cells are
    numbers that do not look like category codes, and the other cells have at most
    `MAX_NON_NUMERIC_VALUES` distinct values.
    """
    name = table.column_names[column_index]
    values = _try_cast(cells, lambda chunk: chunk.cast("int64"))
    if values is None:
        values = _try_cast_numbers(cells, table.decimal_hints)
    if values is not None and not np.isnan(values).all():
        return InputColumn(name, "number", values)

    distinct_cells, codes = factorize_cells(cells)
    distinct_cells = pc.utf8_trim_whitespace(distinct_cells)
    missing_mask = match_cells(distinct_cells, _MISSING_INPUT_PATTERN)
    distinct_cells = _mask_cells(distinct_cells, ~missing_mask)
    if column_index in table.date_columns:
        dates = np.array(distinct_cells.to_pylist(), "datetime64[us]")
        return InputColumn(name, "date", dates[codes])
    if match_cells(distinct_cells, _BOOLEAN_PATTERN).all():
        return InputColumn(name, "boolean", match_cells(distinct_cells, _TRUE_PATTERN)[codes])
    if match_cells(distinct_cells, r"-?\d{1,18}").all():
        return InputColumn(name, "number", to_numpy(distinct_cells.cast("int64"))[codes])

    values, non_numeric_mask = _parse_numbers(
        distinct_cells, table.decimal_hints, table.describe_column(column_index)
    )
    finite_mask = np.isfinite(values)
    is_all_missing = distinct_cells.null_count == len(distinct_cells)
    if is_all_missing or (finite_mask.any() and not non_numeric_mask.any()):
        return InputColumn(name, "number", values[codes])
    has_measurements = finite_mask.sum() > MAX_CATEGORICAL_LEVELS or (values[finite_mask] % 1).any()
    if (
        has_measurements
        and non_numeric_mask.sum() <= MAX_NON_NUMERIC_VALUES
        and finite_mask[codes].sum() > non_numeric_mask[codes].sum()
    ):
        hint = (
            "Correct the value, leave the cell empty if it is missing, or exclude the column. To"
            " read the entire column as text, save the table as Parquet."
        )
        raise _build_non_numeric_error(table, column_index, non_numeric_mask[codes], hint)

    # Trimming may have made some cells equal.
    distinct_cells, merged_codes = factorize_cells(distinct_cells)
    categories = to_object_array(distinct_cells)
    categories[to_numpy(distinct_cells.is_null())] = np.nan
    return InputColumn(name, "text", merged_codes[codes], categories)
