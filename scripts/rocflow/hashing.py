"""SHA-256 digests of values, files and arrays."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rocflow.bundle import PACKAGE_DIRECTORY

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SOURCE_SUFFIXES = (".py", ".html", ".css", ".js")


def hash_json(value: Any) -> str:
    """Return the SHA-256 hex digest of `value` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of the contents of `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_arrays(*arrays: NDArray[Any]) -> str:
    """Return one SHA-256 hex digest of the dtypes, shapes and values of the numeric `arrays`."""
    sha256 = hashlib.sha256()
    for array in arrays:
        sha256.update(f"{array.dtype.str}{array.shape}".encode())
        sha256.update(array.ravel().data)
    return sha256.hexdigest()


@cache
def hash_package_source() -> str:
    """Return a SHA-256 hex digest of rocflow's own .py, .html, .css and .js files.

    Cache keys include this digest, so that a change to rocflow's code invalidates cached results.
    """
    source_files = []
    for path in PACKAGE_DIRECTORY.rglob("*.*"):
        is_bundled = "bundled" in path.relative_to(PACKAGE_DIRECTORY).parts
        if path.suffix in _SOURCE_SUFFIXES and not is_bundled:
            source_files.append(path)
    return hash_json([hash_file(path) for path in sorted(source_files)])
