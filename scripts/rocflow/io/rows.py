"""The protocol for the model inputs `x`, independent of their storage format.

To support a new format, implement `RowSource` and return it from `sources.open_rows`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from rocflow.io.array import InputArray
from rocflow.records import IntArray


class RowSource(Protocol):
    """Model inputs with random access by row index. It must be picklable and thread-safe."""

    name: str  # for messages
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    header: tuple[str, ...] | None

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def files(self) -> Sequence[Path]:
        """The paths of all files that the rows are read from."""

    def take_rows(self, row_indices: IntArray) -> NDArray[Any]:
        """Return the rows at `row_indices`, in that order, as a new C-contiguous array."""

    def compute_digest(self, file_digests: Mapping[Path, str]) -> str:
        """Return a hash that changes whenever the content of the rows changes.

        `file_digests` must map every path in `self.files` to the hash of that file's content.
        """


@runtime_checkable
class TableBackedRows(Protocol):
    """A row source whose rows are listed in a table, and so can be joined to the labels by id."""

    row_metadata: InputArray  # the line number and ids of each row

    def select_rows(self, row_indices: IntArray) -> RowSource:
        """Return a new `RowSource` that has only the rows at `row_indices`, in that order."""


def validate_row_indices(row_indices: IntArray, row_count: int) -> IntArray:
    """Return `row_indices` as int64, or raise IndexError if an index is outside `range(row_count)`.

    Negative indices are rejected, because NumPy would silently count them from the end.
    """
    row_indices = np.asarray(row_indices, np.int64)
    if len(row_indices) and (row_indices.min() < 0 or row_indices.max() >= row_count):
        raise IndexError(
            f"row indices {row_indices.min()} to {row_indices.max()} are out of range for"
            f" {row_count} rows"
        )
    return row_indices
