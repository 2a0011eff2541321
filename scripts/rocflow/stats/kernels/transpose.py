"""Extracts contiguous columns from a row-major matrix."""

import numpy as np

from rocflow.records import FloatArray
from rocflow.stats.kernels.jit import as_readonly, compile_lazily

_BLOCK_ROW_COUNT = 64


def extract_columns(matrix: FloatArray, columns: slice, is_large: bool) -> FloatArray:
    """Return `matrix[:, columns].T` as a C-contiguous array.

    A compiled kernel does the copy if `is_large` and `matrix` has several columns.
    """
    if not is_large or matrix.shape[1] == 1:
        return np.ascontiguousarray(matrix[:, columns].T)
    transposed = np.empty((columns.stop - columns.start, len(matrix)), matrix.dtype)
    _transpose_columns(as_readonly(matrix), columns.start, transposed)
    return transposed


@compile_lazily
def _transpose_columns(matrix: FloatArray, first_column: int, transposed: FloatArray) -> None:
    """Copy column `first_column + i` of `matrix` to `transposed[i]`, for each `i`.

    The rows of `matrix` are processed in blocks of `_BLOCK_ROW_COUNT`, to reduce CPU cache misses.
    """
    for start in range(0, len(matrix), _BLOCK_ROW_COUNT):
        block = matrix[start : start + _BLOCK_ROW_COUNT]
        for column_offset in range(len(transposed)):
            destination = transposed[column_offset, start:]
            column = np.uint64(first_column + column_offset)
            for row in range(len(block)):
                destination[row] = block[row, column]
