"""Traversal of directory trees that may contain symbolic links."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path


def walk_directory(
    directory: Path,
    is_ignored: Callable[[str], bool] = lambda name: False,
    on_cycle: Callable[[Path], None] = lambda link: None,
) -> Iterator[tuple[Path, list[str]]]:
    """Yield a (directory path, file names) pair for `directory` and each directory below it.

    Neither the pairs nor the names are sorted. A file or subdirectory is skipped if `is_ignored`
    returns true for its name. Symbolic links are followed, and a broken link counts as a file. If a
    link leads back to a directory that is being traversed, `on_cycle` is called with the path, and
    that directory is not entered again. Raises OSError if a directory cannot be read.
    """
    pending: list[tuple[Path, frozenset[Path]]] = [(directory, frozenset())]
    while pending:
        current_directory, ancestors = pending.pop()
        real_path = current_directory.resolve()
        if real_path in ancestors:
            on_cycle(current_directory)
            continue
        file_names = []
        with os.scandir(current_directory) as entries:
            for entry in entries:
                if is_ignored(entry.name):
                    continue
                # DirEntry.is_dir raises OSError for a link that points to itself.
                is_directory = Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()
                if is_directory:
                    pending.append((current_directory / entry.name, ancestors | {real_path}))
                else:
                    file_names.append(entry.name)
        yield current_directory, file_names
