"""The cache of task outputs: files named by key under `.rocflow/`, and written atomically.

`planning/cache_keys.py` defines the keys. This module imports only the standard library.
"""

import json
import pickle
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rocflow.bundle import CACHE_DIRECTORY
from rocflow.io.atomic import write_atomically

# Part of the file name of each fitted or converted model. Those pickles name rocflow's classes by
# module, and their keys outlive a release, so increment this when such a class moves or changes.
ARTIFACT_FORMAT = 2

_KEY_PREFIX_LENGTH = 24


def get_cache_path(namespace: str, key: str, suffix: str) -> Path:
    """Return the path of the cache file for the hexadecimal digest `key`.

    `namespace` is a subdirectory of `CACHE_DIRECTORY`, such as "fit". The file name is the first
    `_KEY_PREFIX_LENGTH` characters of `key`, followed by `suffix`, such as ".json".
    """
    return CACHE_DIRECTORY / namespace / f"{key[:_KEY_PREFIX_LENGTH]}{suffix}"


def is_nonempty_file(path: Path | str) -> bool:
    """Return whether `path` exists and has at least one byte.

    The size is checked because a power failure can leave even an atomically written file empty.
    """
    try:
        return Path(path).stat().st_size > 0
    except FileNotFoundError:
        return False


def are_cached(paths: Iterable[Path | str]) -> bool:
    """Return whether every one of the cache entries `paths` exists and is not empty."""
    return all(is_nonempty_file(path) for path in paths)


def delete_entries(paths: Iterable[Path]) -> None:
    """Delete the cache files at `paths`, ignoring any that do not exist."""
    for path in paths:
        path.unlink(missing_ok=True)


def save_json(path: Path, value: Any) -> None:
    """Write `value` to `path` as JSON, atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value))


def save_pickle(path: Path, value: Any) -> None:
    """Pickle `value` to `path` atomically, and restrict access to `path` and `CACHE_DIRECTORY`.

    The permissions of "other" users are removed, and so are the group's permissions unless the
    group can write. Access is restricted because pickles, fitted models and job logs in that
    directory may contain secrets from the config.
    """
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        _limit_permissions(CACHE_DIRECTORY)
        _limit_permissions(temporary_path)
        pickler = pickle.Pickler(file, protocol=5)
        # A conda environment may have another Python version, with Path in another module.
        pickler.dispatch_table = {type(path): lambda value: (_restore_path, (str(value),))}
        pickler.dump(value)


def _limit_permissions(path: Path) -> None:
    """Remove all permissions on `path` from "other" users, and from the group unless it can write.

    A PermissionError from `chmod` is ignored.
    """
    mode = stat.S_IMODE(path.stat().st_mode)
    denied_bits = stat.S_IRWXO
    if not mode & stat.S_IWGRP:
        denied_bits |= stat.S_IRWXG
    # Only the owner may change a mode, and some network file systems allow nobody to.
    with suppress(PermissionError):
        path.chmod(mode & ~denied_bits)


def _restore_path(path_string: str) -> Path:
    return Path(path_string)
