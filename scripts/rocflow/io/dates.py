"""Parsing of date strings, including the inference of day-first or month-first order."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

from rocflow.errors import InputError
from rocflow.formatting import quote_value

_DATE_PATTERN = re.compile(r"(\d{1,4})[-/.](\d\d?)[-/.](\d{1,4})(?:[ T](\d\d?)(:.*))?")


def _to_iso_format(date_string: str, is_day_first: bool) -> str:
    """Rewrite `date_string`, such as "31/3/2024 9:05", in ISO 8601 format.

    If the year comes last, `is_day_first` says whether the day precedes the month. A string with
    only a year and a month, such as "2024-03", gives the first day of that month. A string in an
    unrecognised format is returned unchanged. The date is not validated.
    """
    match = _DATE_PATTERN.fullmatch(date_string)
    if match is None:
        is_year_and_month = re.fullmatch(r"\d{4}-\d\d", date_string)
        return f"{date_string}-01" if is_year_and_month else date_string
    *date_fields, hour, time_suffix = match.groups()
    if len(date_fields[0]) == 4:
        year, month, day = date_fields
    elif is_day_first:
        day, month, year = date_fields
    else:
        month, day, year = date_fields
    iso_date = f"{year}-{month:0>2}-{day:0>2}"
    return f"{iso_date}T{hour:0>2}{time_suffix}" if hour else iso_date


def _parse_date(date_string: str, is_day_first: bool) -> datetime | None:
    """Parse `date_string`, and return a naive datetime, or None if the date is invalid.

    A time with a UTC offset is converted to UTC. For a date that ends with the year, such as
    "03/04/2024", `is_day_first` says whether the day precedes the month.
    """
    try:
        timestamp = datetime.fromisoformat(_to_iso_format(date_string, is_day_first))
    except ValueError:
        return None
    if timestamp.tzinfo is None:
        return timestamp
    return timestamp.astimezone(UTC).replace(tzinfo=None)


def parse_dates(
    date_strings: Sequence[str], array_name: str, format_location: Callable[[int], str]
) -> NDArray[np.datetime64]:
    """Parse `date_strings` into a `datetime64[us]` array. Times with an offset become UTC.

    For dates that end with the year, both day-first and month-first order are tried, and the order
    that is valid for every string is used. Raises InputError if neither order is valid for every
    string, or if both orders are valid and give different dates.

    The error message identifies the array by `array_name`. `format_location` takes the index of the
    offending string and returns a location for the message, such as "row 2 (line 4)".
    """
    day_first_dates = [_parse_date(string, is_day_first=True) for string in date_strings]
    if all(string[:4].isdecimal() for string in date_strings):
        month_first_dates = day_first_dates
    else:
        month_first_dates = [_parse_date(string, is_day_first=False) for string in date_strings]
    dates, alternative_dates = sorted(
        (day_first_dates, month_first_dates), key=lambda candidate: candidate.count(None)
    )
    if None in dates:
        index = dates.index(None)
        raise InputError(
            f"{array_name} has {quote_value(date_strings[index])} in {format_location(index)},"
            " which is not a date.\nWrite dates as 2024-03-31, or with a time as 2024-03-31 14:30."
        )
    if None not in alternative_dates and alternative_dates != dates:
        index = next(index for index, date in enumerate(dates) if date != alternative_dates[index])
        raise InputError(
            f"{array_name} has the ambiguous date {quote_value(date_strings[index])} in"
            f" {format_location(index)}: no date shows whether the day or the month comes first.\n"
            "Write every date as year-month-day, such as 2024-03-31."
        )
    return np.array(dates, "datetime64[us]")
