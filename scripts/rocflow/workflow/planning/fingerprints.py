"""Hashes input files once for the planner, and verifies them in each task that reads them."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from rocflow.bundle import CACHE_DIRECTORY
from rocflow.cache import read_cache_file, write_cached_json
from rocflow.errors import InputError
from rocflow.hashing import hash_file
from rocflow.io.directories import walk_directory
from rocflow.parallel import map_parallel

_DIGEST_CACHE_PATH = CACHE_DIRECTORY / "digests.json"
# File times may be this coarse, so a younger file could change again and keep its signature.
_TIMESTAMP_RESOLUTION_SECONDS = 2
# For a larger file, waiting until its signature is reliable is faster than hashing it in each job.
_MAX_REHASH_SIZE_BYTES = 2**28
_HASH_THREAD_COUNT = 4


class StatSignature(NamedTuple):
    """The fields of `os.stat` that reveal a change to a file."""

    size_bytes: int
    mtime_ns: int
    inode: int
    ctime_ns: int
    link_count: int


@dataclass(frozen=True)
class Fingerprint:
    """A file's SHA-256, and the stat signature that the file had when it was hashed."""

    sha256: str
    signature: StatSignature | None  # None if the file was too new for a reliable signature


def _read_signature(path: Path) -> StatSignature:
    stat = path.stat()
    return StatSignature(
        stat.st_size, stat.st_mtime_ns, stat.st_ino, stat.st_ctime_ns, stat.st_nlink
    )


def _is_unmodified(before: StatSignature, after: StatSignature) -> bool:
    """Return whether two stat signatures of one file, `before` and `after`, show no modification.

    Adding or removing a hard link changes a file's link count and ctime, but not its content. If
    the link counts differ, only the size, mtime and inode are therefore compared. Such links occur
    because stored versions share their rows.npy files.
    """
    if before.link_count != after.link_count:
        after = after._replace(ctime_ns=before.ctime_ns, link_count=before.link_count)
    return before == after


def _make_changed_file_error(path: Path) -> InputError:
    return InputError(
        f"{path} changed during the run.\nRun again once no other process is writing to that file."
    )


def _compute_fingerprint(path: Path) -> Fingerprint:
    """Hash the file at `path`, and return its SHA-256 with its `StatSignature`.

    The signature of a file that changed within the last `_TIMESTAMP_RESOLUTION_SECONDS` is
    unreliable. If such a file is larger than `_MAX_REHASH_SIZE_BYTES`, sleep until that interval
    has passed. Otherwise the returned signature is None. Raise InputError if the file changes while
    it is hashed.
    """
    signature = _read_signature(path)
    wait_seconds = signature.ctime_ns / 1e9 + _TIMESTAMP_RESOLUTION_SECONDS - time.time()
    is_large = signature.size_bytes > _MAX_REHASH_SIZE_BYTES
    if is_large and 0 < wait_seconds <= _TIMESTAMP_RESOLUTION_SECONDS:
        time.sleep(wait_seconds)
        wait_seconds = 0
    sha256 = hash_file(path)
    if not _is_unmodified(signature, _read_signature(path)):
        raise _make_changed_file_error(path)
    return Fingerprint(sha256, None if wait_seconds > 0 else signature)


def compute_fingerprints(paths: Iterable[Path]) -> dict[Path, Fingerprint]:
    """Return the `Fingerprint` (SHA-256 and `os.stat` fields) of each file in `paths`, by path.

    A file is not read if its `os.stat` fields match its entry in the cache at `_DIGEST_CACHE_PATH`.
    The other files are hashed in parallel, and that cache is updated. Raise InputError if a file
    changes while it is hashed.
    """
    digest_cache = read_cache_file(_DIGEST_CACHE_PATH, _parse_digest_cache) or {}
    fingerprints = {}
    uncached_paths = []
    for path in dict.fromkeys(paths):
        cached = digest_cache.get(str(path))
        if cached and cached.signature == _read_signature(path):
            fingerprints[path] = cached
        else:
            uncached_paths.append(path)
    if not uncached_paths:
        return fingerprints

    def hash_batch(batch: list[Path]) -> dict[Path, Fingerprint]:
        return {path: _compute_fingerprint(path) for path in batch}

    batches = [uncached_paths[start::_HASH_THREAD_COUNT] for start in range(_HASH_THREAD_COUNT)]
    for batch_fingerprints in map_parallel(hash_batch, batches, _HASH_THREAD_COUNT):
        fingerprints |= batch_fingerprints
    digest_cache |= {str(path): fingerprints[path] for path in uncached_paths}
    _save_digest_cache(digest_cache)
    return fingerprints


def _parse_digest_cache(file: IO[bytes]) -> dict[str, Fingerprint]:
    """Return the fingerprints that `_save_digest_cache` wrote to `file`, by path."""
    return {
        path: Fingerprint(sha256, StatSignature(*signature))
        for path, sha256, signature in json.load(file)
    }


def _save_digest_cache(fingerprints: Mapping[str, Fingerprint]) -> None:
    entries = [
        (path, fingerprint.sha256, fingerprint.signature)
        for path, fingerprint in fingerprints.items()
        if fingerprint.signature
    ]
    write_cached_json(_DIGEST_CACHE_PATH, entries)


class InputFiles:
    """The fingerprints of all the files that a plan depends on."""

    def __init__(self) -> None:
        self.fingerprints: dict[Path, Fingerprint] = {}
        self.digests: dict[Path, str] = {}

    def add_paths(self, paths: Iterable[Path]) -> None:
        """Hash each file in `paths` that is not yet in `fingerprints`.

        Each result is added to both `fingerprints` and `digests`.
        """
        new_paths = [path for path in paths if path not in self.fingerprints]
        if not new_paths:
            return
        for path, fingerprint in compute_fingerprints(new_paths).items():
            self.fingerprints[path] = fingerprint
            self.digests[path] = fingerprint.sha256


def _verify_fingerprint(path: Path, expected: Fingerprint) -> StatSignature:
    """Check that the file at `path` matches `expected`, and return its current `StatSignature`.

    The file is hashed only if that signature differs from `expected.signature`. Raise InputError if
    the file is missing, or if the new hash differs from `expected.sha256`.
    """
    if not path.is_file():
        raise InputError(
            f"{path} changed during the run: the file no longer exists.\n"
            "Restore the file, and run again."
        )
    signature = _read_signature(path)
    if signature != expected.signature and hash_file(path) != expected.sha256:
        raise _make_changed_file_error(path)
    return signature


@contextmanager
def verify_unchanged(fingerprints: Mapping[Path, Fingerprint]) -> Iterator[None]:
    """Check the files in `fingerprints` on entry to the `with` block, and again on exit.

    Raise InputError if a file is missing, has content that differs from its `Fingerprint`, or was
    modified while the block ran.
    """
    signatures = {
        path: _verify_fingerprint(path, expected) for path, expected in fingerprints.items()
    }
    try:
        yield
    finally:  # also after an exception, which the change may have caused
        for path, expected in fingerprints.items():
            if not _is_unmodified(signatures[path], _verify_fingerprint(path, expected)):
                raise _make_changed_file_error(path)


def list_directory_tree(directory: Path) -> list[tuple[str, list[str]]]:
    """Return a sorted list of (directory path, file names) for `directory` and its subdirectories.

    Names that start with a dot are omitted, as they are when a dataset's image directory is
    scanned. A symlink to an ancestor directory is listed with no files, so that adding such a link
    changes the list. After an OSError, return the entries that were found before the error.
    """
    entries: list[tuple[str, list[str]]] = []
    with suppress(OSError):  # the scan for images reports a missing or unreadable directory
        for parent, file_names in walk_directory(
            directory,
            is_ignored=lambda name: name.startswith("."),
            on_cycle=lambda link: entries.append((str(link), [])),
        ):
            entries.append((str(parent), sorted(file_names)))
    return sorted(entries)
