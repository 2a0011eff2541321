"""Selects subsets of rows: a named slice, or the rows that two models share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.hashing import hash_arrays, hash_json
from rocflow.records import IntArray, Part

# The fields of `Part` that have one element per row, apart from `rows` and `slices`.
_PART_ROW_FIELDS = ("labels", "scores", "groups", "weights", "known", "cases", "days")
# The fields that both models of a pair take from the first.
_SHARED_FIELDS = ("groups", "weights", "known", "days")
_HASHED_FIELDS = ("rows", "labels", "groups", "weights", "known", "cases", "days")

RowArrays = Mapping[str, NDArray[Any] | None]  # by field name


def get_row_arrays(record: object, field_names: Iterable[str]) -> RowArrays:
    """Return a dict that maps each of `field_names` to the attribute of `record` with that name.

    `record` is a `Part` or a `Sample`. Each attribute is an array with one entry per row, or is
    None.
    """
    return {name: getattr(record, name) for name in field_names}


def take_array_rows(arrays: RowArrays, row_indices: IntArray) -> dict[str, Any]:
    """Return a dict with the keys of `arrays`, and only the rows at `row_indices` of each array.

    A value of None in `arrays` remains None in the result.
    """
    return {
        name: None if array is None else array.take(row_indices, axis=0)
        for name, array in arrays.items()
    }


def concatenate_optional(arrays: Sequence[NDArray[Any] | None]) -> Any:
    """Return the concatenation of `arrays`, or None if any of them is None."""
    present_arrays = [array for array in arrays if array is not None]
    return np.concatenate(present_arrays) if len(present_arrays) == len(arrays) else None


def get_row_indices(part: Part) -> IntArray:
    """Return the index in the dataset of each row of `part`."""
    return np.arange(len(part.labels)) if part.rows is None else part.rows


def hash_rows(parts: Sequence[Part]) -> str:
    """Return a hash of the row indices, labels and other `_HASHED_FIELDS` arrays of `parts`.

    Two models with equal hashes have the same rows in the same order, so a paired test need not
    align their rows. The scores are not hashed. Parts with identical rows are hashed once, so the
    number of seeds does not affect the result.
    """

    def hash_part(part: Part) -> str:
        arrays = get_row_arrays(part, _HASHED_FIELDS).values()
        return hash_json([None if array is None else hash_arrays(array) for array in arrays])

    return hash_json(list(dict.fromkeys(map(hash_part, parts))))


def select_slice(parts: Sequence[Part], slice_name: str) -> list[Part]:
    """Return `parts` restricted to `slice_name`, a value of the `slice` column of metrics.csv.

    An empty `slice_name` selects all rows. The name of a fold or a seed, such as "seed=1", selects
    the entire parts that belong to that fold or seed. Any other name, such as "site=north", selects
    the matching rows within each part. A part with no matching row is then returned with zero rows.
    """
    if not slice_name:
        return list(parts)
    matching_parts = [part for part in parts if slice_name in part.id.slice_names]
    if matching_parts:
        return matching_parts
    return [_take_part_rows(part, _find_slice_rows(part, slice_name)) for part in parts]


def _find_slice_rows(part: Part, slice_name: str) -> IntArray:
    """Return the indices of the rows of `part` in `slice_name`, which is `variable=value`.

    The result is empty if `part` has no such variable or value.
    """
    for variable, column in part.slices.items():
        prefix = f"{variable}="
        value = slice_name.removeprefix(prefix)
        if slice_name.startswith(prefix) and value in column.categories:
            return np.flatnonzero(column.codes == column.categories.index(value))
    return np.arange(0)


def select_shared_rows(
    first: Sequence[Part], second: Sequence[Part]
) -> tuple[list[Part], list[Part]]:
    """Restrict two models' parts, `first` and `second`, to the dataset rows that both scored.

    Return the two lists of restricted parts. The rows of each part are sorted by dataset index, and
    the slice variables are dropped. The fields `groups`, `weights`, `known` and `days` of both
    results are taken from `first`.
    """
    first_rows, first_positions = np.unique(
        np.concatenate(list(map(get_row_indices, first))), return_index=True
    )
    shared_mask = np.isin(first_rows, np.concatenate(list(map(get_row_indices, second))))
    shared_rows = first_rows[shared_mask]
    first_arrays = {
        name: concatenate_optional([getattr(part, name) for part in first])
        for name in _SHARED_FIELDS
    }
    shared_arrays = take_array_rows(first_arrays, first_positions[shared_mask])

    def take_shared_rows(part: Part) -> Part:
        _, part_positions, shared_positions = np.intersect1d(
            get_row_indices(part), shared_rows, assume_unique=True, return_indices=True
        )
        subset = _take_part_rows(part, part_positions)
        return replace(subset, **take_array_rows(shared_arrays, shared_positions))

    return list(map(take_shared_rows, first)), list(map(take_shared_rows, second))


def _take_part_rows(part: Part, row_indices: IntArray) -> Part:
    """Return a copy of `part` with only the rows at `row_indices`, and no slice variables."""
    arrays = take_array_rows(get_row_arrays(part, _PART_ROW_FIELDS), row_indices)
    return replace(part, rows=get_row_indices(part)[row_indices], slices={}, **arrays)
