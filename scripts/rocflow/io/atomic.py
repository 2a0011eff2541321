"""Atomic file writes and advisory file locks."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from rocflow.errors import InputError

TEMPORARY_PREFIX = ".tmp-"  # of the name of a file or directory that is still being written


def make_temporary_path(path: Path) -> Path:
    """Return a random temporary path in the same directory as `path`, without creating it."""
    return path.with_name(TEMPORARY_PREFIX + os.urandom(8).hex())


def sync_to_disk(path: Path) -> None:
    """Flush the file or directory at `path` to disk with `fsync`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` when the block exits.

    Missing parent directories are created. If the block raises, the temporary file is removed and
    `path` is unchanged.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = make_temporary_path(path)
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_if_changed(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, unless the file already has that content."""
    if not path.is_file() or path.read_bytes() != content:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)


def lock_directory(directory: Path) -> IO[bytes]:
    """Take an exclusive lock on the file `.lock` in `directory`, and return the open file.

    The directory and the file are created if missing. The lock is released when the file is closed
    or the process exits, even by a crash. Raises InputError without waiting if the file is already
    locked.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock_file = (directory / ".lock").open("ab")
    try:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock_file.close()
        raise InputError(
            f"another run is using {directory}, and holds its lock.\n"
            "Wait for that run to finish, or stop it, and run again."
        ) from None
    return lock_file


@contextmanager
def acquire_file_lock(path: Path, is_shared: bool = False) -> Iterator[None]:
    """Block until the file at `path` can be locked, and hold the lock for the `with` block.

    The file and its directory are created if missing. The lock is exclusive unless `is_shared` is
    true.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX)
        yield
