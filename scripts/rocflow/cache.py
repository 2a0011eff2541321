"""Reading and writing cache files, which hold values that can be computed again.

A missing or corrupt file is a cache miss. A file that cannot be written is skipped, so that results
can be read on a read-only file system.
"""

import json
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

from rocflow.io.atomic import write_atomically

# What parsing raises for a truncated file, or for one that another release wrote.
_CORRUPT_FILE_ERRORS = (
    AttributeError,
    BadZipFile,
    EOFError,
    ImportError,
    LookupError,
    TypeError,
    ValueError,
    pickle.UnpicklingError,
)


def read_cache_file[T](path: Path, parse: Callable[[IO[bytes]], T]) -> T | None:
    """Open `path` in binary mode and return `parse(file)`, or None on a cache miss.

    A miss is any `OSError`, such as a missing file, or an exception in `_CORRUPT_FILE_ERRORS`.
    """
    with suppress(OSError, *_CORRUPT_FILE_ERRORS), path.open("rb") as file:
        return parse(file)
    return None


def write_cache_file(path: Path, serialize: Callable[[IO[bytes]], object]) -> None:
    """Replace `path` atomically with the bytes that `serialize` writes to an open binary file.

    An `OSError`, such as from a read-only file system, is ignored and leaves `path` unchanged.
    """
    with (
        suppress(OSError),
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        serialize(file)


def read_cached_json(path: Path) -> Any:
    """Parse the JSON cache file `path`. Return None if it is missing, unreadable or corrupt."""
    return read_cache_file(path, json.load)


def write_cached_json(path: Path, value: object) -> None:
    """Write `value` atomically to the cache file `path` as JSON, ignoring any `OSError`."""
    write_cache_file(path, lambda file: file.write(json.dumps(value).encode()))
