"""Validation, size limits and change detection for input files of any format.

docs/input-files.md lists the limits.
"""

import stat
import zlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rocflow.errors import InputError

MAX_COLUMNS = 200_000
MAX_COMPRESSION_RATIO = 200
MIN_DECOMPRESSION_LIMIT_BYTES = 256 * 2**20  # up to this size, any compression ratio is accepted

_LFS_POINTER_PREFIX = b"version https://git-lfs."
_CHECKSUM_BYTES = 2**20
_MAX_CAUSE_LENGTH = 200


def check_input_file(path: Path) -> None:
    """Raise InputError unless `path` is a readable, non-empty regular file.

    A Git LFS pointer is also rejected.
    """
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise InputError(
                f"{path} is a directory; expected a file.\nSpecify the path of a file inside it."
            )
        if not stat.S_ISREG(mode):
            raise InputError(
                f"{path} is a pipe or a device; expected a regular file.\n"
                "Save its contents to a file."
            )
        with path.open("rb") as file:
            prefix = file.read(len(_LFS_POINTER_PREFIX))
    except FileNotFoundError:
        raise InputError(
            f"{path} does not exist.\n"
            f"Check the path. Relative paths are resolved against {Path.cwd()}."
        ) from None
    except OSError as error:
        raise InputError(
            f"{path} cannot be read: {error.strerror}.\nCheck the path and its permissions."
        ) from None
    if not prefix:
        raise InputError(f"{path} is empty (0 bytes).\nSave or copy the file again.")
    if prefix == _LFS_POINTER_PREFIX:
        raise InputError(f"{path} is a Git LFS pointer, not the file itself.\nRun: git lfs pull")


def check_column_count(name: object, column_count: int) -> None:
    """Raise InputError if a table's `column_count` exceeds `MAX_COLUMNS`.

    `name` identifies the table in the error message.
    """
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{name} has {column_count:,} columns; the limit is {MAX_COLUMNS:,}.\n"
            "Transpose the table if its columns are the examples, or save the array as .npy."
        )


def check_compression_ratio(
    name: object,
    compressed_bytes: int,
    decompressed_bytes: int,
    alternative: str = "the array uncompressed with numpy.save",
) -> None:
    """Raise InputError if a file is a possible decompression bomb.

    A file is rejected if `decompressed_bytes` exceeds both `MIN_DECOMPRESSION_LIMIT_BYTES` and
    `MAX_COMPRESSION_RATIO` times `compressed_bytes`. `name` identifies the file in the error
    message. `alternative` completes the advice "If the file is valid, save ...", as in "the sheet
    as CSV".
    """
    limit_bytes = max(MIN_DECOMPRESSION_LIMIT_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes)
    if decompressed_bytes > limit_bytes:
        raise InputError(
            f"{name} has {compressed_bytes:,} bytes but declares a decompressed size of"
            f" {decompressed_bytes:,} bytes; the limit is {MAX_COMPRESSION_RATIO} times the"
            f" compressed size.\nIf the file is valid, save {alternative}."
        )


def compute_file_signature(path: Path) -> Hashable:
    """Return a cache key that changes when the file at `path` is modified.

    The key combines the file's device, inode, size and ctime with a checksum of the first MiB. The
    checksum detects a change to that MiB even if the change is too recent to alter the ctime.
    """
    status = path.stat()
    with path.open("rb") as file:
        checksum = zlib.crc32(file.read(_CHECKSUM_BYTES))
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns, checksum


@contextmanager
def translate_parse_errors(file_name: object, format_description: str) -> Iterator[None]:
    """Convert exceptions in the `with` block into an InputError about `file_name`.

    A MemoryError is reported as a file that is too large, and any other exception as a corrupt
    file; an InputError passes through. `format_description` names the expected format, such as "a
    Parquet file".
    """
    try:
        yield
    except InputError:
        raise
    except MemoryError:
        raise InputError(
            f"{file_name} does not fit in memory.\n"
            "Save only the required rows and columns, as .npy."
        ) from None
    except Exception as error:
        cause = str(error).partition("\n")[0][:_MAX_CAUSE_LENGTH] or type(error).__name__
        raise InputError(
            f"{file_name} is truncated, corrupt or not {format_description} ({cause}).\n"
            "Save or copy the file again."
        ) from None
