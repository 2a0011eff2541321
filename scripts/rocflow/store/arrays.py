"""Converts between a model's parts and the concatenated arrays that a version stores."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.records import Categorical, IntArray, Part, ScoreLayout
from rocflow.store.manifest import Manifest

Array = NDArray[Any]

# Each array is stored under the name of its field in `Part`. These fields may be None.
_OPTIONAL_ARRAY_NAMES = ("groups", "weights", "cases", "days")


def get_row_indices(part: Part) -> IntArray:
    """Return the index in the dataset of each row of `part`.

    If `part.rows` is None, the part has all rows in order, so the result is 0, 1, 2 and so on.
    """
    if part.rows is None:
        return np.arange(len(part.labels))
    return part.rows


def concatenate_arrays(arrays: Sequence[Array]) -> Array:
    """Concatenate `arrays` along the first axis. A single array is returned without a copy."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def find_unique_row_positions(row_indices: IntArray) -> IntArray | slice:
    """Return an index that sorts `row_indices` and removes its duplicates.

    The index is an array with the position of the first occurrence of each value. If `row_indices`
    is already strictly increasing, the index is `slice(None)`, so that indexing makes no copy.
    """
    if (row_indices[1:] > row_indices[:-1]).all():
        return slice(None)
    return np.unique(row_indices, return_index=True)[1]


def pack_parts(parts: Sequence[Part]) -> dict[str, Array]:
    """Concatenate `parts` into the arrays that a version stores, keyed by file name without .npy.

    The result has these arrays:

    - `scores`, `labels` and `rows` (the row indices), always;
    - `groups`, `weights`, `cases`, `days` and `known`, if those fields of `Part` are set;
    - `slice-0`, `slice-1` and so on, with the category codes of each slice column;
    - `parts`, with the index of each row's part, if there are several parts.

    If every class has a score column, a class label is stored as the index of that column. Class
    labels, indices and codes are cast to a small integer dtype.
    """
    labels = concatenate_arrays([part.labels for part in parts])
    column_indices = _get_class_column_indices(parts[0].layout, labels)
    if column_indices is not None:
        labels = column_indices[labels]
    row_indices = concatenate_arrays([get_row_indices(part) for part in parts])
    arrays = {
        "scores": concatenate_arrays([part.scores for part in parts]),
        "labels": labels if labels.ndim == 2 else _cast_to_smallest_integer(labels),
        # Users add offsets to row indices, and a type smaller than int32 would silently overflow.
        "rows": _cast_to_smallest_integer(row_indices, np.int32),
    }
    for array_name in _OPTIONAL_ARRAY_NAMES:
        if getattr(parts[0], array_name) is not None:
            arrays[array_name] = concatenate_arrays([getattr(part, array_name) for part in parts])
    if "groups" in arrays:
        arrays["groups"] = _cast_to_smallest_integer(arrays["groups"])
    if any(part.known is not None for part in parts):
        arrays["known"] = concatenate_arrays([_get_known_mask(part) for part in parts])
    for slice_index, slice_name in enumerate(parts[0].slices):
        codes = concatenate_arrays([part.slices[slice_name].codes for part in parts])
        arrays[f"slice-{slice_index}"] = _cast_to_smallest_integer(codes)
    if len(parts) > 1:
        part_indices = _cast_to_smallest_integer(np.arange(len(parts)))
        arrays["parts"] = part_indices.repeat([len(part.labels) for part in parts])
    return arrays


def unpack_parts(manifest: Manifest, load_array: Callable[[str], Array]) -> list[Part]:
    """Split a version's stored arrays into the parts that `manifest` lists, and return them.

    This is the inverse of `pack_parts`. `load_array` must return the stored array for a file name
    without the .npy suffix, such as "scores".
    """
    labels = load_array("labels")
    column_indices = _get_class_column_indices(manifest.layout, labels)
    if column_indices is not None:
        class_index_by_column = np.zeros(column_indices.max() + 1, dtype=np.int64)
        class_index_by_column[column_indices] = np.arange(len(column_indices))
        labels = class_index_by_column[labels]
    arrays = {"labels": labels}
    for array_name in ("scores", "rows", "known", *_OPTIONAL_ARRAY_NAMES):
        if f"{array_name}.npy" in manifest.outputs:
            arrays[array_name] = load_array(array_name)
    for array_name in ("labels", "rows", "groups"):
        if array_name in arrays and arrays[array_name].ndim == 1:
            arrays[array_name] = arrays[array_name].astype(np.int64, copy=False)
    slice_codes = {
        slice_name: load_array(f"slice-{slice_index}").astype(np.int32, copy=False)
        for slice_index, slice_name in enumerate(manifest.slices)
    }

    parts = []
    start_index = 0
    for stored_part in manifest.parts:
        row_range = slice(start_index, start_index + stored_part.rows)
        start_index += stored_part.rows
        fields: dict[str, Any] = {name: array[row_range] for name, array in arrays.items()}
        slices = {
            slice_name: Categorical(slice_codes[slice_name][row_range], categories)
            for slice_name, categories in manifest.slices.items()
        }
        layout = replace(manifest.layout, thresholds=stored_part.thresholds)
        parts.append(Part(**fields, layout=layout, slices=slices, id=stored_part.id))
    return parts


def _get_known_mask(part: Part) -> Array:
    return np.ones_like(part.labels) if part.known is None else part.known


def _cast_to_smallest_integer(
    values: Array, min_dtype: type[np.signedinteger[Any]] = np.int8
) -> Array:
    """Return `values` cast to the smallest signed integer dtype that can hold their maximum.

    The dtype is never smaller than `min_dtype`. The minimum is not checked, so the caller must
    ensure that no value is below -1.
    """
    required_dtype = np.min_scalar_type(-int(values.max(initial=0)) - 1)
    return values.astype(np.promote_types(required_dtype, min_dtype), copy=False)


def _get_class_column_indices(layout: ScoreLayout, labels: Array) -> Array | None:
    """Return the index of the score column of each class in `layout`.

    A `Part` holds each label as a class index, but labels.npy stores the index of the class's score
    column. The result converts between the two. Returns None if no conversion applies: `labels` is
    a multi-label matrix, some class has no score column, or the score columns are already in class
    order.
    """
    is_identity_mapping = layout.columns == tuple(range(len(layout.columns)))
    if labels.ndim == 2 or None in layout.columns or is_identity_mapping:
        return None
    return np.array(layout.columns)
