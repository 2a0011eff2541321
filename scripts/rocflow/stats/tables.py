"""Builds and concatenates column-oriented tables, and looks up rows of the metrics table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rocflow.records import Estimate, Table

ID_COLUMNS = ("metric", "average", "class", "slice")
_ESTIMATE_COLUMNS = ("value", "se", "low", "high")


def build_table(columns: Mapping[str, Any]) -> Table:
    """Convert `columns` to a dict of NumPy arrays, repeating each scalar to fill its column.

    At least one column must be an array, a list or a tuple, and all such columns must have the same
    length. A Python string, or a list or tuple of strings, becomes an array of dtype object.
    """
    arrays = {
        name: np.asarray(column, dtype=object if _is_string_column(column) else None)
        for name, column in columns.items()
    }
    row_count = next(len(array) for array in arrays.values() if array.ndim)
    return {
        name: array if array.ndim else array.repeat(row_count) for name, array in arrays.items()
    }


def _is_string_column(column: Any) -> bool:
    first_value = column[0] if isinstance(column, list | tuple) else column
    return isinstance(first_value, str)


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Return one table with the rows of all `tables`, in order.

    The result has the columns of `tables[0]`, and every other table must have those columns too.
    """
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def read_estimate(table: Table, row_index: int) -> Estimate:
    """Return the value, standard error and interval in row `row_index` of `table`."""
    return Estimate(*(float(table[name][row_index]) for name in _ESTIMATE_COLUMNS))


def find_estimate(metrics_table: Table, metric_id: tuple[str, str, str, str]) -> Estimate | None:
    """Return the value, standard error and interval in the row `metric_id` of `metrics_table`.

    `metric_id` has the row's values in the columns `metric`, `average`, `class` and `slice`, with
    "" for a column that does not apply. Return None if no row matches.
    """
    row_indices = np.arange(len(metrics_table["metric"]))
    for column, value in zip(ID_COLUMNS, metric_id, strict=True):
        row_indices = row_indices[metrics_table[column][row_indices] == value]
    if not len(row_indices):
        return None
    return read_estimate(metrics_table, int(row_indices[0]))
