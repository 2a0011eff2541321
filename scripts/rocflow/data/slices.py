"""Encoding of slices: the values or quantile bins by which metrics are broken down."""

import numpy as np

from rocflow.config.schema import BLANK_LABEL
from rocflow.data.column_values import convert_to_floats, require_single_column
from rocflow.data.row_selection import encode_with_blanks
from rocflow.errors import InputError
from rocflow.io.array import InputArray
from rocflow.records import Categorical, FloatArray

MAX_SLICE_VALUES = 1_000
_MIN_DIGIT_COUNT = 3
_MAX_DIGIT_COUNT = 17  # enough to distinguish any two float64 values
_MAX_FIXED_POINT_VALUE = 1e15


def encode_slice(name: str, array: InputArray, bin_count: int | None) -> Categorical:
    """Return each row's category in the slice variable `name`, whose values are in `array`.

    If `bin_count` is None, each distinct value is a category, and more than `MAX_SLICE_VALUES`
    categories raise InputError. Otherwise the categories are up to `bin_count` quantile bins, and a
    non-numeric value raises InputError. Missing values form the category "blank".
    """
    if bin_count:
        return _encode_quantile_bins(array, bin_count)
    encoded = encode_with_blanks(array)
    if len(encoded.categories) > MAX_SLICE_VALUES:
        raise InputError(
            f'slice "{name}" ({array.name}) has {len(encoded.categories):,} distinct values; the'
            f" limit is {MAX_SLICE_VALUES:,}.\nIf the values are measurements, bin them, for"
            " example with `bins: 4` on the slice in the config. If the values are ids, use them"
            " as `groups` instead of as a slice."
        )
    return encoded


def _encode_quantile_bins(array: InputArray, bin_count: int) -> Categorical:
    """Return each row's bin among up to `bin_count` quantile bins of `array`, as in `pandas.qcut`.

    Each bin is named after its minimum and maximum, and NaN is in the category "blank". Equal
    values share a bin, so ties may reduce the number of bins.
    """
    column = require_single_column(array)
    values = (
        convert_to_floats(column, ("Provide numbers, or remove `bins` from the slice."))
        .reshape(-1)
        .astype(float)
    )
    present_mask = ~np.isnan(values)
    sorted_values = np.sort(values[present_mask])
    if not len(sorted_values):
        return Categorical(np.zeros(len(values), np.int32), (BLANK_LABEL,))
    # The value at or below each quantile ends its bin, so equal values always share a bin.
    quantile_positions = np.arange(1, bin_count + 1) * (len(sorted_values) - 1) // bin_count
    maxima = np.unique(sorted_values[quantile_positions])
    minima = sorted_values[np.r_[0, np.searchsorted(sorted_values, maxima[:-1], side="right")]]
    names = _format_bin_names(minima, maxima)
    if not present_mask.all():
        names = (*names, BLANK_LABEL)
    # NaN sorts last, and so gets the code after the last bin.
    return Categorical(np.searchsorted(maxima, values), names)


def _format_bin_names(minima: FloatArray, maxima: FloatArray) -> tuple[str, ...]:
    """Return the name "MIN to MAX" of each bin, with enough digits to keep all bounds distinct.

    A bin whose minimum equals its maximum is named by that one number.
    """
    bounds = np.unique([minima, maxima]).tolist()
    for digit_count in range(_MIN_DIGIT_COUNT, _MAX_DIGIT_COUNT + 1):
        texts = {bound: _format_bound(bound, digit_count) for bound in bounds}
        if len(set(texts.values())) == len(bounds):
            break
    return tuple(
        texts[low] if low == high else f"{texts[low]} to {texts[high]}"
        for low, high in zip(minima.tolist(), maxima.tolist(), strict=True)
    )


def _format_bound(value: float, digit_count: int) -> str:
    """Format the bin boundary `value` with `digit_count` significant digits.

    If the integer part has at least `digit_count` digits, `value` is instead rounded to an integer
    and written without an exponent, unless its magnitude is `_MAX_FIXED_POINT_VALUE` or more.
    """
    if 10 ** (digit_count - 1) <= abs(value) < _MAX_FIXED_POINT_VALUE:
        return f"{value:.0f}"
    return f"{value:.{digit_count}g}"
