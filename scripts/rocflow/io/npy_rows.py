"""Random access to the rows of a .npy or .npz array, with bounded memory use."""

import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from rocflow.errors import InputError
from rocflow.hashing import hash_json
from rocflow.io.npy import StoredArray
from rocflow.io.rows import RowSource, validate_row_indices
from rocflow.records import IntArray

MAX_IN_MEMORY_BYTES = 2**27  # an array up to this size is loaded once and stays in memory
MAX_READ_BYTES = 2**22  # of one read that covers several short rows
SYSTEM_CALL_COST_BYTES = 2**13  # a system call takes about as long as copying this many bytes


class NpyRows(RowSource):
    """A row source backed by a .npy or .npz array.

    The data is not read until the first call of `take_rows`, except that of an object array.
    """

    def __init__(self, stored_array: StoredArray) -> None:
        self._stored_array = stored_array
        self._lock = threading.Lock()
        self._read_rows: Callable[[IntArray], NDArray[Any]] | None = None
        self.name = stored_array.name
        self.shape = stored_array.shape
        self.header = None
        self.dtype = stored_array.dtype.newbyteorder("=")
        if stored_array.dtype.hasobject:
            values = _convert_objects_to_floats(stored_array.load_values())
            self.dtype = values.dtype
            self._read_rows = partial(values.take, axis=0)

    def __reduce__(self) -> tuple[Any, ...]:
        return NpyRows, (self._stored_array,)

    @property
    def files(self) -> tuple[Path, ...]:
        return (self._stored_array.path,)

    def compute_digest(self, file_digests: Mapping[Path, str]) -> str:
        """Return a hash of the file's content and, for a .npz archive, of the array's name.

        `file_digests` must map the file's path to the hash of its content.
        """
        return hash_json([file_digests[self._stored_array.path], self._stored_array.archive_member])

    def take_rows(self, row_indices: IntArray) -> NDArray[Any]:
        """Return the rows at `row_indices` as a C-contiguous array in native byte order."""
        row_indices = validate_row_indices(row_indices, len(self))
        if not len(row_indices):
            return np.empty((0, *self.shape[1:]), self.dtype)
        with self._lock:
            if self._read_rows is None:
                self._read_rows = self._create_reader()
        return np.ascontiguousarray(self._read_rows(row_indices), self.dtype)

    def _create_reader(self) -> Callable[[IntArray], NDArray[Any]]:
        """Return a function that takes row indices and returns those rows of the array.

        An array of up to `MAX_IN_MEMORY_BYTES` is loaded into memory immediately. For a larger
        array, the returned function reads the requested rows from disk on each call.
        """
        if self._stored_array.size_bytes > MAX_IN_MEMORY_BYTES:
            return _RowFileReader(self._stored_array).read_rows
        return partial(np.ascontiguousarray(self._stored_array.load_values()).take, axis=0)


def _convert_objects_to_floats(objects: NDArray[Any]) -> NDArray[Any]:
    """Return the object array `objects` as float64, with NaN for None.

    Returns `objects` unchanged if it contains a string, or an integer too large for float64.
    """
    if {str, bytes}.isdisjoint(map(type, objects.flat)):
        with suppress(OverflowError):
            return objects.astype(np.float64)
    return objects


class _RowFileReader:
    """A reader of individual rows of a large array on disk.

    It uses `preadv` rather than `mmap`: a mapping counts against the address space limit, its
    pages count as resident memory, and it kills the process if the file shrinks. A compressed or
    Fortran-ordered array is first copied to a temporary file in C order.
    """

    def __init__(self, stored_array: StoredArray) -> None:
        self._stored_array = stored_array
        self._row_bytes = stored_array.size_bytes // stored_array.shape[0]
        if stored_array.data_offset is None:
            self._set_file(self._copy_to_uncompressed_file(), data_offset=0)
        else:
            self._set_file(stored_array.path.open("rb", buffering=0), stored_array.data_offset)
        if stored_array.is_fortran_order:
            self._set_file(self._transpose_to_temporary_file(), data_offset=0)

    def _set_file(self, file: IO[bytes], data_offset: int) -> None:
        """Make `file` the file to read, with the array's data starting at byte `data_offset`.

        `file` is closed when this reader is garbage-collected.
        """
        self._file = file
        self._data_offset = data_offset
        weakref.finalize(self, file.close)

    def _copy_to_uncompressed_file(self) -> IO[bytes]:
        temporary_file = tempfile.TemporaryFile()  # noqa: SIM115
        with self._stored_array.open_data() as stream:
            shutil.copyfileobj(stream, temporary_file, MAX_READ_BYTES)
        temporary_file.flush()
        return temporary_file

    def _transpose_to_temporary_file(self) -> IO[bytes]:
        """Copy the Fortran-ordered data to a temporary file in C order, and return that file.

        In Fortran order the elements of each row are scattered across the entire file.
        """
        row_count, *row_shape = self._stored_array.shape
        dtype = self._stored_array.dtype
        temporary_file = tempfile.TemporaryFile()  # noqa: SIM115
        rows_per_chunk = max(1, MAX_IN_MEMORY_BYTES // self._row_bytes)
        for start in range(0, row_count, rows_per_chunk):
            chunk = np.empty((math.prod(row_shape), min(rows_per_chunk, row_count - start)), dtype)
            byte_offsets = (np.arange(len(chunk)) * row_count + start) * dtype.itemsize
            self._read_into_buffers(chunk.view(np.uint8), byte_offsets)
            transposed_chunk = chunk.reshape(*row_shape[::-1], -1).T
            temporary_file.write(np.ascontiguousarray(transposed_chunk).view(np.uint8).data)
        temporary_file.flush()
        return temporary_file

    def _read_into_buffers(self, buffers: NDArray[np.uint8], byte_offsets: IntArray) -> None:
        """Fill each `buffers[i]` with the bytes that start at `byte_offsets[i]`.

        The offsets are relative to the start of the array's data in the file. Raises InputError if
        the file ends before a buffer is full.
        """
        descriptor = self._file.fileno()
        file_offsets = (byte_offsets + self._data_offset).tolist()
        for buffer, file_offset in zip(buffers, file_offsets, strict=True):
            if os.preadv(descriptor, [buffer], file_offset) != len(buffer):
                raise InputError(
                    f"{self._stored_array.name} was truncated while it was being read.\n"
                    "Run again when the file is completely written."
                )

    def read_rows(self, row_indices: IntArray) -> NDArray[Any]:
        """Read the rows at `row_indices` from disk, and return them in the file's dtype.

        `row_indices` must not be empty.
        """
        row_bytes = self._row_bytes
        output = np.empty((len(row_indices), row_bytes), np.uint8)
        if (
            row_bytes >= SYSTEM_CALL_COST_BYTES
            or np.ptp(row_indices) * row_bytes >= len(row_indices) * SYSTEM_CALL_COST_BYTES
        ):
            self._read_into_buffers(output, row_indices * row_bytes)
        else:
            self._read_coalesced_rows(output, row_indices)
        shape = (len(row_indices), *self._stored_array.shape[1:])
        return output.view(self._stored_array.dtype).reshape(shape)

    def _read_coalesced_rows(self, output: NDArray[np.uint8], row_indices: IntArray) -> None:
        """Fill `output[i]` with the bytes of the row at `row_indices[i]`, combining nearby reads.

        The file is divided into blocks of about `MAX_READ_BYTES`, and all requested rows in a block
        are fetched with one read. For short rows that are close together, this is faster than one
        system call per row.
        """
        row_bytes = self._row_bytes
        sort_order = np.argsort(row_indices)
        block_ids = row_indices[sort_order] // max(1, MAX_READ_BYTES // row_bytes)
        for output_indices in np.split(sort_order, np.flatnonzero(np.diff(block_ids)) + 1):
            block_rows = row_indices[output_indices]
            block = np.empty((block_rows[-1] - block_rows[0] + 1, row_bytes), np.uint8)
            self._read_into_buffers(block.reshape(1, -1), block_rows[:1] * row_bytes)
            output[output_indices] = block.take(block_rows - block_rows[0], axis=0)
