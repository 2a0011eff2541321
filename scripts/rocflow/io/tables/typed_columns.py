"""Conversion of typed Arrow columns, such as those of a Parquet file, to NumPy."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rocflow.errors import InputError
from rocflow.io.array import EncodedColumn
from rocflow.io.tables.rows import ColumnKind, InputColumn
from rocflow.io.tables.table import to_numpy
from rocflow.io.tables.text_columns import (
    MAX_EXACT_FLOAT_INTEGER,
    factorize_cells,
    reshape_list_values,
    to_object_array,
)

_COLUMN_KIND_BY_DTYPE_KIND: dict[str, ColumnKind] = {"b": "boolean", "M": "date"}


def _is_numeric_type(data_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or data_type == pa.bool_()
    )


def _convert_without_precision_loss(column: pa.Array) -> NDArray[Any] | EncodedColumn:
    """Convert an Arrow `column` of decimals or nullable integers without rounding large integers.

    The result is a float64 array, with NaN for null, if every magnitude is below 2**53. Otherwise
    the result is an int64 array if every value is an integer that fits, or else an `EncodedColumn`
    of Python objects.
    """
    # Arrow's direct cast of a decimal is not correctly rounded: it gives 0.35000000000000003.
    castable = column.cast(pa.large_string()) if pa.types.is_decimal(column.type) else column
    floats = to_numpy(castable.cast("float64", safe=False))
    if not (np.abs(floats) >= MAX_EXACT_FLOAT_INTEGER).any():
        return floats
    distinct_numbers, codes = factorize_cells(column)
    numbers = [
        int(number) if number is not None and number == int(number) else number
        for number in distinct_numbers.to_pylist()
    ]
    if all(isinstance(number, int) and abs(number) < 2**63 for number in numbers):
        return np.array(numbers, np.int64)[codes]
    categories = np.array(numbers, object)
    return EncodedColumn(categories[codes], categories, codes)


def convert_column(column_description: str, column: pa.Array) -> NDArray[Any] | EncodedColumn:
    """Convert the typed Arrow `column` to a NumPy array or a dictionary-encoded `EncodedColumn`.

    Numbers and booleans give an array, dates give a `datetime64[us]` array, and lists of numbers
    give a matrix. Strings, categorical values, other scalar types, and numbers that no NumPy dtype
    holds exactly give an `EncodedColumn`. Raises InputError for lists of unequal length, and for
    any other nested or extension type. `column_description` identifies the column in that message.
    """
    data_type = column.type
    if pa.types.is_decimal(data_type) or (pa.types.is_integer(data_type) and column.null_count):
        return _convert_without_precision_loss(column)
    if pa.types.is_null(data_type):
        return to_numpy(column.cast("float64"))
    if _is_numeric_type(data_type):
        return to_numpy(column)
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        timestamps = column.cast(pa.timestamp("us"), safe=False)
        return np.asarray(timestamps.to_numpy(zero_copy_only=False))
    if hasattr(column, "value_lengths") and _is_numeric_type(data_type.value_type):
        return reshape_list_values(column_description, column, to_numpy(column.flatten()))
    if pa.types.is_nested(data_type) or isinstance(data_type, pa.BaseExtensionType):
        raise InputError(
            f"{column_description} has the unsupported type {data_type}.\n"
            "Save the column as numbers, strings, dates or lists of numbers."
        )
    if not pa.types.is_dictionary(data_type):
        column = column.dictionary_encode()
    categories = to_object_array(column.dictionary)
    codes = to_numpy(column.indices)
    if column.null_count:
        codes = np.nan_to_num(codes, nan=len(categories)).astype(np.int32)
        categories = np.append(categories, np.array([None]))
    return EncodedColumn(categories[codes], categories, codes)


def convert_input_column(
    column_description: str,
    column_name: str,
    column: pa.Array,
    is_categorical: bool,
    is_ordered: bool,
) -> list[InputColumn]:
    """Convert the typed Arrow `column` to a list of model features named `column_name`.

    The list has one feature, except that a column of numeric lists of length N gives N features.
    `is_categorical` and `is_ordered` say whether the file declares the column as categorical and as
    ordered, and are copied to a text feature. Raises InputError for a type other than numbers,
    booleans, dates, strings or lists of numbers. `column_description` identifies the column in that
    message.
    """
    if pa.types.is_timestamp(column.type):
        dates = np.asarray(column.to_numpy(zero_copy_only=False))
        return [InputColumn(column_name, "date", dates, time_zone=column.type.tz)]
    if pa.types.is_integer(column.type):
        return [InputColumn(column_name, "number", to_numpy(column))]
    converted = convert_column(column_description, column)
    if not isinstance(converted, EncodedColumn):
        kind = _COLUMN_KIND_BY_DTYPE_KIND.get(converted.dtype.kind, "number")
        matrix = converted.reshape(len(converted), -1)
        return [InputColumn(column_name, kind, values) for values in matrix.T]
    is_text = {str, type(None)}.issuperset(map(type, converted.categories))
    if not is_text and not pa.types.is_decimal(column.type):
        raise InputError(
            f"{column_description} has the type {column.type}, which is not supported as a model"
            " input.\nSave the column as numbers, strings or dates, or leave it out of `x`."
        )
    null_mask = np.equal(converted.categories, np.array(None))
    categories = np.where(null_mask, np.nan, converted.categories)
    return [
        InputColumn(column_name, "text", converted.codes, categories, is_categorical, is_ordered)
    ]
