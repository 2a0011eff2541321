"""Dates, missing values and lists of values in a column."""

import numpy as np
import pandas as pd
import pytest

from rocflow.data.column_values import (
    compute_membership_mask,
    compute_missing_mask,
    convert_to_datetimes,
)
from rocflow.io.array import InputArray

TIMESTAMPS = pd.to_datetime(["2024-01-02 09:05", "2023-12-31 23:30", "2024-03-01 00:00"])


def make_object_array(*values):
    return InputArray("t", np.array(values, object))


@pytest.mark.parametrize(
    "date_format", ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%-m/%-d/%Y"]
)
@pytest.mark.parametrize("time_format", ["", " %-H:%M", "T%H:%M:%S.%f"])
def test_unambiguous_date_formats_are_parsed(date_format, time_format):
    expected = TIMESTAMPS if time_format else TIMESTAMPS.normalize()
    np.testing.assert_array_equal(
        convert_to_datetimes(make_object_array(*TIMESTAMPS.strftime(date_format + time_format))),
        expected,
    )


def test_time_zones_become_utc():
    actual = convert_to_datetimes(make_object_array("2024-01-01T01:00+02:00", "2023-12-31T23:00Z"))
    assert actual[0] == actual[1] == np.datetime64("2023-12-31T23:00")


def test_ambiguous_or_invalid_dates_are_rejected(assert_input_error):
    assert_input_error(
        ["01/02/2024", "day or the month"],
        convert_to_datetimes,
        make_object_array("01/02/2024", "03/04/2024"),
    )
    assert_input_error(
        ["not a date", "row 1"], convert_to_datetimes, make_object_array("13/02/2024", "02/13/2024")
    )
    assert_input_error(["not a date", "row 0"], convert_to_datetimes, make_object_array("13/02/24"))
    assert_input_error(
        ["missing", "row 1"], convert_to_datetimes, make_object_array("2024-01-01", None)
    )


def test_na_is_missing_only_among_numbers():
    assert compute_missing_mask(make_object_array("NA", "EU", None, "nan")).tolist() == [
        False,
        False,
        True,
        True,
    ]
    assert compute_missing_mask(make_object_array("NA", "1", 2, np.nan)).tolist() == [
        True,
        False,
        False,
        True,
    ]


def test_membership_matches_numbers_and_text():
    assert compute_membership_mask(InputArray("n", np.uint8([1, 255])), ["-1", "1.0"]).tolist() == [
        True,
        False,
    ]
    assert compute_membership_mask(
        make_object_array("Test", "train", 1), ["test", "1.0"]
    ).tolist() == [
        True,
        False,
        True,
    ]
    assert compute_membership_mask(make_object_array("a", "A"), ["a"]).tolist() == [True, False]
