"""Conversion of lists, pandas objects and tensors to arrays, without importing their libraries."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.data.alignment import RowIndex, align_array
from rocflow.errors import InputError
from rocflow.io.array import InputArray, RowIds
from rocflow.io.names import format_label, make_index_names


def is_library_instance(value: object, library: str, *class_names: str) -> bool:
    """Return whether `value` is an instance of any of `class_names` in the module `library`.

    Does not import `library`: if it is not imported yet, no such instance can exist.
    """
    module = sys.modules.get(library)
    if module is None:
        return False
    return isinstance(value, tuple(getattr(module, name) for name in class_names))


def is_nested(value: Any) -> bool:
    """Return whether `value` is a list or tuple whose first item is a list, tuple or array.

    An array is any object with at least one dimension, such as a tensor or a pandas Series.
    """
    if not isinstance(value, list | tuple) or not value:
        return False
    return isinstance(value[0], list | tuple) or getattr(value[0], "ndim", 0) > 0


def _convert_to_numpy(value: Any) -> NDArray[Any]:
    """Convert a list, array, pandas object or tensor to a NumPy array in native byte order.

    The masked entries of a masked array become None, as do missing values in pandas data of dtype
    `object`. bfloat16 values, and PyTorch floats of less than 32 bits, become float32. A Series of
    lists becomes a matrix.
    """
    if is_library_instance(value, "torch", "Tensor"):
        if value.is_floating_point() and value.element_size() < 4:  # NumPy has no bfloat16
            value = value.float()
        return np.asarray(value.numpy(force=True))
    if is_library_instance(value, "numpy.ma", "MaskedArray") and value.mask.any():
        return np.array(value.tolist(), object)
    is_sequence = isinstance(value, list | tuple)
    if is_sequence and value and is_library_instance(value[0], "torch", "Tensor"):
        value = list(map(_convert_to_numpy, value))
    array = np.asarray(value)
    if array.dtype.name == "bfloat16":  # from JAX and TensorFlow
        return array.astype(np.float32)
    if array.dtype == object and hasattr(value, "isna"):
        if array.size and isinstance(array.flat[0], list | np.ndarray):  # a row in each cell
            return np.array(array.tolist())
        return np.where(value.isna(), np.array(None), array)
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    return array


@contextmanager
def _translate_conversion_errors(name: str) -> Iterator[None]:
    """Convert a TypeError, ValueError or RuntimeError in the `with` block to an InputError.

    The message says that the argument called `name` cannot be converted to an array.
    """
    try:
        yield
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} cannot be converted to an array ({error}).\nProvide a dense array or a list of"
            " numbers or strings, with rows of equal length."
        ) from None


def _concatenate_batches(name: str, batches: Any) -> Any:
    with _translate_conversion_errors(name):
        if is_library_instance(batches[0], "pandas", "Series", "DataFrame"):
            return sys.modules["pandas"].concat(batches)
        return np.concatenate([np.atleast_1d(_convert_to_numpy(batch)) for batch in batches])


def _get_batch_lengths(batches: Any) -> list[int]:
    """Return the length of each item of `batches`. A scalar item counts as length 1."""
    return [len(batch) if is_nested([batch]) else 1 for batch in batches]


def _are_label_batches(y: Any, scores: Any, multilabel: bool | None) -> bool:
    """Return whether the items of the nested list `y` are batches rather than rows of a matrix.

    `scores` is one model's scores as the caller passed them, and `multilabel` is the caller's
    argument, or None if it was omitted. The first rule that applies decides:

    1. Items of unequal length, or with several dimensions, are batches.
    2. Items are rows if `multilabel` is True, if they have length 1, or if they are all one-hot.
    3. If `scores` is not a nested list, the items are batches exactly if `scores` has one entry for
       each value in `y`.
    4. Items are batches if `multilabel` is False, or if the items of `scores` are matrices.

    Raises InputError if no rule applies.
    """
    if len(set(_get_batch_lengths(y))) > 1:
        return True
    with _translate_conversion_errors("y"):
        matrix = _convert_to_numpy(y)
    if matrix.ndim > 2:
        return True
    one_hot_mask = ((matrix == 1).sum(axis=1) == 1) & ((matrix == 0) | (matrix == 1)).all(axis=1)
    if multilabel or matrix.shape[1] == 1 or one_hot_mask.all():
        return False
    if not is_nested(scores):
        return hasattr(scores, "__len__") and len(scores) == matrix.size
    if multilabel is False or is_nested(scores[0]) or getattr(scores[0], "ndim", 1) > 1:
        return True
    raise InputError(
        f"y is ambiguous: its {len(y):,} items of {matrix.shape[1]:,} labels each are not one-hot"
        " rows, and may be batches or rows of multi-label data.\nPass `multilabel=False` if the"
        " items are batches, or `multilabel=True` if the items are rows."
    )


def concatenate_label_batches(y: Any, scores: Any, multilabel: bool | None) -> Any:
    """Return the labels `y` concatenated if they are a list of batches, and otherwise unchanged.

    A nested list may also be the rows of a label matrix. The two forms are distinguished by the
    shape of one model's `scores`, and by `multilabel`, which is the caller's argument or None if it
    was omitted. Raises InputError if the form is ambiguous, or if the batches cannot be
    concatenated.
    """
    if is_nested(y) and _are_label_batches(y, scores, multilabel):
        return _concatenate_batches("y", y)
    return y


def _concatenate_if_batched(name: str, value: Any, row_count: int) -> Any:
    """Return `value` concatenated if it is a list of batches, and otherwise unchanged.

    A nested list counts as batches if its length is not `row_count`, and the lengths of its items
    either differ or sum to `row_count`. `name` is the argument's name in error messages.
    """
    if not is_nested(value) or len(value) == row_count:
        return value
    lengths = _get_batch_lengths(value)
    if sum(lengths) == row_count or len(set(lengths)) > 1:
        return _concatenate_batches(name, value)
    return value


def _convert_to_input_array(name: str, value: Any) -> InputArray:
    """Convert `value` to an `InputArray` that error messages call `name`.

    The column names of a DataFrame, or the name of a Series, become the array's header, unless they
    are the pandas defaults. Raises InputError if `value` is not array-like, is empty, or has a
    complex or structured dtype.
    """
    with _translate_conversion_errors(name):
        values = _convert_to_numpy(value)
    if values.dtype.kind in "cV":
        raise InputError(
            f"{name} has the unsupported dtype {values.dtype}.\nProvide real numbers or strings."
        )
    if not values.ndim:
        raise InputError(
            f"{name} is of type {type(value).__name__}, which is not array-like.\nProvide a list,"
            " an array, a pandas object or a tensor, with one entry for each row."
        )
    header = None
    if is_library_instance(value, "pandas", "DataFrame"):
        header = tuple(map(format_label, value.columns))
        has_range_columns = is_library_instance(value.columns, "pandas", "RangeIndex")
        if has_range_columns and header == make_index_names(len(header)):
            header = None
    elif is_library_instance(value, "pandas", "Series"):
        is_named_column = values.ndim == 1 and isinstance(value.name, str)
        header = (value.name,) if is_named_column else None
    return InputArray(name, values, header)


class ArrayConverter:
    """A converter of one Python call's arguments to arrays that are aligned with its labels `y`."""

    def __init__(self, y: Any) -> None:
        self.y = _convert_to_input_array("y", y)
        self._first_indexed: tuple[InputArray, Any] | None = None  # an array and its pandas index
        self._check_index(self.y, y)

    def convert_array(self, name: str, value: Any) -> InputArray:
        """Convert `value` to an `InputArray` that error messages call `name`.

        A list of batches is concatenated first. Raises InputError if `value` is not array-like, if
        its row count differs from that of the labels `y`, or if its pandas index shows a different
        row order from the index of an earlier argument.
        """
        value = _concatenate_if_batched(name, value, len(self.y))
        array = _convert_to_input_array(name, value)
        align_array(array, RowIndex.from_array(self.y))
        self._check_index(array, value)
        return array

    def convert_mapping(self, name: str, values_by_key: Mapping[Any, Any]) -> dict[str, InputArray]:
        """Return `values_by_key` with string keys, and each value converted by `convert_array`.

        `name` is the argument's name in error messages.
        """
        return {
            str(key): self.convert_array(f"{name}[{key!r}]", value)
            for key, value in values_by_key.items()
        }

    def _check_index(self, array: InputArray, value: Any) -> None:
        """Raise InputError if the pandas index of `value` conflicts with an earlier index.

        `array` is `value` after conversion. The first Series or DataFrame that this method receives
        is stored, and each later index is compared with the stored index. Two indexes conflict if
        they have the same entries in different rows. Does nothing if `value` is not a Series or
        DataFrame.
        """
        if not is_library_instance(value, "pandas", "Series", "DataFrame"):
            return
        if self._first_indexed is None:
            self._first_indexed = (array, value.index)
        first_array, first_index = self._first_indexed
        if not value.index.equals(first_index):
            row_index = RowIndex.from_array(_attach_index(first_array, first_index))
            align_array(_attach_index(array, value.index), row_index)


def _attach_index(array: InputArray, index: Any) -> InputArray:
    return replace(array, ids=RowIds({"": index.to_numpy()}, ""))
