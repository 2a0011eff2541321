"""Reader for .npy and .npz files, which validates the header before it allocates any memory."""

import math
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from rocflow.config.schema import ArraySource
from rocflow.errors import InputError
from rocflow.formatting import format_list, quote_value
from rocflow.io.array import check_shape
from rocflow.io.files import check_compression_ratio, translate_parse_errors
from rocflow.io.object_arrays import read_object_array

# Unpacks the last two fields: the lengths of the file name and of the extra field.
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")
_READ_CHUNK_BYTES = 2**24
_SUPPORTED_DTYPE_KINDS = "biufSUOMm"


@dataclass(frozen=True)
class StoredArray:
    """The location, shape and dtype of an array in a .npy or .npz file, without its data."""

    name: str  # for messages
    path: Path
    archive_member: str | None  # None for a .npy file
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran_order: bool
    header_bytes: int
    data_offset: int | None  # from the start of the file; None if the data is compressed

    @property
    def size_bytes(self) -> int:
        """The number of bytes that the array's elements occupy in memory, like `ndarray.nbytes`."""
        return math.prod(self.shape) * self.dtype.itemsize

    @contextmanager
    def open_data(self) -> Iterator[IO[bytes]]:
        """Yield a binary stream that is positioned at the start of the array's data."""
        with _open_stream(self.path, self.archive_member) as stream:
            stream.read(self.header_bytes)
            yield stream

    def load_values(self) -> NDArray[Any]:
        """Read the entire array into memory, and return it in native byte order.

        Raises InputError if the file is corrupt, or if an object array has unsupported items.
        """
        with self.open_data() as stream:
            if self.dtype.hasobject:
                return read_object_array(self.name, stream.read(), self.shape)
            buffer = np.empty(self.size_bytes, np.uint8)
            for start in range(0, len(buffer), _READ_CHUNK_BYTES):
                chunk = buffer[start : start + _READ_CHUNK_BYTES]
                if stream.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
                    raise EOFError("unexpected end of file")
        values = buffer.view(self.dtype).reshape(
            self.shape, order="F" if self.is_fortran_order else "C"
        )
        return values.astype(self.dtype.newbyteorder("="), copy=False)


@contextmanager
def _open_stream(path: Path, archive_member: str | None) -> Iterator[IO[bytes]]:
    """Yield a binary stream of the file at `path`, or of one member if the file is a ZIP archive.

    `archive_member` is the name of that member, or None to read the file itself. An exception in
    the `with` block is converted to an InputError that names `path`.
    """
    with translate_parse_errors(path, "a NumPy file"):
        if archive_member is None:
            with path.open("rb") as file:
                yield file
        else:
            with zipfile.ZipFile(path) as archive, archive.open(archive_member) as file:
                yield file


def _find_archive_entry(source: ArraySource) -> zipfile.ZipInfo:
    """Return the ZIP entry of the array named `source.key` in the .npz archive `source.file`.

    If `source.key` is None, the archive must have exactly one entry, which is returned. Raises
    InputError if the archive is corrupt, or if no single entry is identified.
    """
    with (
        translate_parse_errors(source.file, "a .npz file"),
        zipfile.ZipFile(source.file) as archive,
    ):
        entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
    if source.key is None and len(entries) == 1:
        return entries.popitem()[1]
    if source.key is None or source.key not in entries:
        if source.key:
            cause = f"no array {quote_value(source.key)}"
        else:
            cause = f"{len(entries)} arrays, and `key` is not set"
        raise InputError(
            f"{source.file} contains {cause}.\nWrite `{{file: {source.file}, key: KEY}}`, where KEY"
            f" is one of: {format_list(list(entries))}."
        )
    return entries[source.key]


def _find_entry_offset(path: Path, entry: zipfile.ZipInfo) -> int | None:
    """Return the byte offset at which the content of `entry` starts in the ZIP file at `path`.

    Returns None if `entry` is compressed.
    """
    if entry.compress_type != zipfile.ZIP_STORED:
        return None
    with _open_stream(path, None) as file:
        file.seek(entry.header_offset)
        field_lengths: tuple[int, int] = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
    return entry.header_offset + _ZIP_LOCAL_HEADER.size + sum(field_lengths)


def read_array_header(source: ArraySource, is_archive: bool) -> StoredArray:
    """Return the shape, dtype and location of the array in `source.file`, without reading its data.

    `is_archive` is true for a .npz archive, in which `source.key` selects the array, and false for
    a .npy file. Raises InputError if the file is corrupt, if `source.key` identifies no array, if
    the array is empty or has an unsupported dtype, if the data size contradicts the header, or if
    the archive fails `check_compression_ratio`.
    """
    path = source.file
    name = f"{path} (key {source.key})" if source.key else str(path)
    available_bytes = path.stat().st_size
    archive_member = None
    header_offset: int | None = 0
    if is_archive:
        entry = _find_archive_entry(source)
        check_compression_ratio(name, min(available_bytes, entry.compress_size), entry.file_size)
        archive_member = entry.filename
        header_offset = _find_entry_offset(path, entry)
        if header_offset is None:
            available_bytes = entry.file_size
        else:
            available_bytes = min(entry.file_size, available_bytes - header_offset)
    with _open_stream(path, archive_member) as stream:
        if npy_format.read_magic(stream) == (1, 0):
            shape, is_fortran_order, dtype = npy_format.read_array_header_1_0(stream)
        else:
            shape, is_fortran_order, dtype = npy_format.read_array_header_2_0(stream)
        header_bytes = stream.tell()
        if min(shape, default=0) < 0 or not dtype.itemsize:
            raise ValueError(f"its header declares shape {shape} and dtype {dtype}")
    if dtype.kind not in _SUPPORTED_DTYPE_KINDS:
        raise InputError(
            f"{name} has the unsupported dtype {dtype}.\n"
            "Save an array of real numbers, booleans, dates or strings, without named fields."
        )
    check_shape(name, shape)
    data_offset = None if header_offset is None else header_offset + header_bytes
    stored_array = StoredArray(
        name, path, archive_member, shape, dtype, is_fortran_order, header_bytes, data_offset
    )
    _check_data_size(stored_array, available_bytes - header_bytes)
    return stored_array


def _check_data_size(stored_array: StoredArray, data_bytes: int) -> None:
    """Raise InputError if the file has too few or too many bytes for the shape of `stored_array`.

    `data_bytes` is the number of bytes that follow the .npy header. An object array has no fixed
    size, so it is only required to have at least one byte per element.
    """
    shape = stored_array.shape
    is_pickled = stored_array.dtype.hasobject
    # A pickled item has no fixed size, but takes at least one byte.
    min_bytes = math.prod(shape) if is_pickled else stored_array.size_bytes
    if data_bytes < min_bytes:
        raise InputError(
            f"{stored_array.name} is truncated: its header declares shape {shape}, but only"
            f" {data_bytes:,} bytes of data follow.\nSave or copy the file again."
        )
    if data_bytes > min_bytes and not is_pickled:
        raise InputError(
            f"{stored_array.name} has {data_bytes - min_bytes:,} trailing bytes after the array of"
            f" shape {shape}, as when numpy.save is called twice on one open file.\n"
            "Concatenate the arrays and save them with one call."
        )
