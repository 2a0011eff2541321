"""Splits by time, and the day of each row, from which the statistics select the sampling unit."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.config.schema import DURATION_PATTERN, SplitConfig
from rocflow.data.column_values import (
    Factorization,
    convert_to_datetimes,
    convert_to_floats,
    require_single_column,
)
from rocflow.data.loaded_dataset import LoadedDataset
from rocflow.data.row_selection import scatter_rows, take_rows
from rocflow.data.splits import split_by_masks
from rocflow.errors import InputError
from rocflow.formatting import quote_value
from rocflow.io.array import InputArray
from rocflow.io.names import format_label
from rocflow.records import BoolArray, IntArray

SECONDS_PER_UNIT = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")


def split_by_time(data: LoadedDataset, rule: SplitConfig, array: InputArray) -> LoadedDataset:
    """Return `data` with its latest rows as validation rows, and all earlier rows as training rows.

    `array` has a date or a number for each row. The validation rows are those at or after
    `rule.from_`, or else those less than the duration `rule.last` before the latest row. The result
    also has `time_ranges` set and, if `array` holds dates, `days`.

    Raises InputError if a value of `array` is missing or invalid, if there is no validation row, or
    if the setting is for dates while `array` holds numbers, or the reverse.
    """
    key = data.labels.options.format_key("split")
    array = require_single_column(take_rows(array, data.filtered_indices))
    has_dates = array.values.dtype.kind not in "iuf"
    convert_times = convert_to_datetimes if has_dates else convert_to_floats
    times: Any = convert_times(array).reshape(-1)
    if np.isnan(times).any():
        raise array.build_missing_value_error(np.isnan(times).argmax())
    if rule.from_ is not None:
        start = InputArray(f"{key}.from", np.array([rule.from_], object))
        try:
            validation_mask = times >= convert_times(start)
        except InputError:
            raise _make_time_format_error(
                f"{key}.from", rule.from_, array, has_dates, "a date such as 2024-03-31"
            ) from None
    else:
        duration = DURATION_PATTERN.fullmatch(rule.last or "")
        assert duration is not None
        amount = float(duration[1])
        unit = duration[2]
        if has_dates != bool(unit):
            raise _make_time_format_error(
                f"{key}.last", rule.last, array, has_dates, "a duration with a unit, such as 7d"
            )
        ages = times.max() - times
        if has_dates:
            ages = ages / np.timedelta64(SECONDS_PER_UNIT[unit], "s")
        validation_mask = ages < amount
    if not validation_mask.any():
        if rule.from_ is not None:
            hint = f"Set {key}.from, which is {quote_value(rule.from_)}, to a value in that range."
        else:
            hint = f"Set {key}.last, which is {quote_value(rule.last)}, to a longer duration."
        raise InputError(
            f"{key} selects no row: {array.name} ranges from {times.min()} to {times.max()}.\n"
            f"{hint}"
        )
    data = replace(data, time_ranges=_compute_time_ranges(data, times, validation_mask))
    if has_dates:
        days = scatter_rows(_index_days(times), data.filtered_indices, data.row_count)
        data = replace(data, days=days)
    return split_by_masks(data, validation_mask, ~validation_mask)


def _make_time_format_error(
    key: str, value: str | None, array: InputArray, has_dates: bool, date_form: str
) -> InputError:
    """Return the InputError for a config `key` whose `value` does not suit the times in `array`.

    `has_dates` is true if `array` holds dates, and the message then asks for `date_form`, such as
    "a date such as 2024-03-31". Otherwise the message asks for a plain number.
    """
    content = "dates" if has_dates else "numbers"
    expected_form = date_form if has_dates else "a plain number"
    return InputError(
        f"{key} is {quote_value(value)}, but {array.name} holds {content}.\nSet {key} to"
        f" {expected_form}."
    )


def _compute_time_ranges(
    data: LoadedDataset, times: NDArray[Any], validation_mask: BoolArray
) -> dict[str, tuple[str, str]]:
    """Return the earliest and latest of `times` for the training rows and for the validation rows.

    The result maps "training" and "validation" to pairs of strings. Only labelled rows count, and a
    key is omitted if it has no labelled row. `times` and `validation_mask` have an entry for each
    row in `data.filtered_indices`, or for every row if that is None.
    """
    masks = {"training": ~validation_mask, "validation": validation_mask}
    if data.labels.labelled_mask is not None:
        labelled_mask = data.labels.labelled_mask[data.resolve_indices(data.filtered_indices)]
        masks = {name: mask & labelled_mask for name, mask in masks.items()}
    if times.dtype.kind == "M":
        days = times.astype("datetime64[D]")
        times = days if np.array_equal(days, times) else times.astype("datetime64[s]")
    time_ranges = {}
    for name, mask in masks.items():
        selected_times = times[mask]
        if len(selected_times):
            start = format_label(selected_times.min().item())
            end = format_label(selected_times.max().item())
            time_ranges[name] = (start, end)
    return time_ranges


def _index_days(times: NDArray[np.datetime64]) -> IntArray:
    """Return the zero-based index of each time's date among the sorted distinct dates.

    Results store these indices instead of the dates.
    """
    return np.unique(times.astype("datetime64[D]"), return_inverse=True)[1].astype(np.int32)


def index_group_days(groups: Factorization) -> IntArray | None:
    """Return each row's zero-based day index if every group name is an ISO date, or else None.

    The day index is the position of the row's date among the sorted distinct dates. ISO dates sort
    chronologically, so the day indices equal `groups.codes`.
    """
    values = groups.unique_values
    if all(isinstance(value, str) and _ISO_DATE_PATTERN.fullmatch(value) for value in values):
        return groups.codes.astype(np.int32)
    return None
