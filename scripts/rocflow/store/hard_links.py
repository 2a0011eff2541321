"""Writes a version's files, as hard links where a recent version has identical content."""

import hashlib
import heapq
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from rocflow.errors import InputError
from rocflow.hashing import hash_file
from rocflow.store.arrays import Array
from rocflow.store.version import open_version

_MIN_LINK_SIZE_BYTES = 2**15
# How many of the dataset's models, and how many versions of each, are searched for identical files.
_RECENT_DIRECTORY_COUNT = 4


class DeduplicatingWriter:
    """A file writer that hard-links to identical files of recent versions on the same dataset."""

    def __init__(self, model_directory: Path) -> None:
        self.model_directory = model_directory

    def write_file(self, path: Path, content: bytes | Array) -> str:
        """Write `content` to `path`, and return the file's SHA-256 in hexadecimal.

        An array is written in .npy format. If `content` has at least `_MIN_LINK_SIZE_BYTES` bytes
        and a recent version on the same dataset has an identical file, `path` is instead created as
        a hard link to that file, if the file system allows it.
        """
        hasher = hashlib.sha256()
        _stream_content(hasher.update, content)
        sha256 = hasher.hexdigest()
        size_bytes = len(content) if isinstance(content, bytes) else content.nbytes
        if size_bytes < _MIN_LINK_SIZE_BYTES or not self._try_link(path, sha256):
            with path.open("wb") as file:
                _stream_content(file.write, content)
        return sha256

    def _try_link(self, path: Path, sha256: str) -> bool:
        """Try to create `path` as a hard link to a file whose SHA-256 is `sha256`.

        Only the files in `_paths_by_digest` are searched. Returns whether the link was created.
        """
        for existing_path in self._paths_by_digest.get(sha256, ()):
            # The file may have been pruned, or the file system may not support hard links.
            with suppress(OSError):
                # Hash it again, so that a corrupted file is not linked into the new version.
                if hash_file(existing_path) == sha256:
                    os.link(existing_path, path)
                    return True
        return False

    @cached_property
    def _paths_by_digest(self) -> dict[str, list[Path]]:
        """The paths of the files of recent versions, keyed by the SHA-256 in their manifests.

        The search covers this writer's model and the `_RECENT_DIRECTORY_COUNT` most recently
        modified models on the same dataset, and that many of the newest versions of each model.
        """
        paths_by_digest: dict[str, list[Path]] = {}
        recent_model_directories = _list_recent_directories(self.model_directory.parent)
        for model_directory in dict.fromkeys([self.model_directory, *recent_model_directories]):
            for version_directory in _list_recent_directories(model_directory):
                with suppress(InputError, OSError):
                    manifest = open_version(version_directory).manifest
                    for file_name, sha256 in manifest.outputs.items():
                        paths_by_digest.setdefault(sha256, []).append(version_directory / file_name)
        return paths_by_digest


def _stream_content(write: Callable[[bytes], object], content: bytes | Array) -> None:
    """Pass the bytes of `content` to `write`, in .npy format if it is an array."""
    if isinstance(content, bytes):
        write(content)
    else:
        # With a real file object, NumPy's error for a full disk would not name the cause.
        np.save(SimpleNamespace(write=write), content)


def _list_recent_directories(parent_directory: Path) -> list[Path]:
    """Return up to `_RECENT_DIRECTORY_COUNT` subdirectories of `parent_directory`, newest first.

    They are ordered by modification time. Hidden directories and symbolic links are skipped.
    """
    mtimes_and_names = []
    with os.scandir(parent_directory) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                    mtimes_and_names.append((entry.stat().st_mtime_ns, entry.name))
    newest_entries = heapq.nlargest(_RECENT_DIRECTORY_COUNT, mtimes_and_names)
    return [parent_directory / name for _, name in newest_entries]
