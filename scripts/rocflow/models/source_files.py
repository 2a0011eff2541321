"""Finds the files and libraries that user code depends on, without importing that code."""

import codecs
import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, all_suffixes
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from rocflow.config.paths import is_pattern
from rocflow.errors import InputError
from rocflow.io.directories import walk_directory
from rocflow.models import distributions

MAX_DIRECTORY_FILE_COUNT = 100_000

_IGNORED_NAMES = {"__pycache__", ".git", ".ipynb_checkpoints", ".snakemake", ".DS_Store"}
# `ast` is not used: the planner's Python may not parse the job's syntax, such as `lazy import`.
_IMPORT_PATTERN = re.compile(
    rb"(?:^|[;:])[ \t]*(?:lazy[ \t]+)?(?:from[ \t]+(\w+)[\w.]*[ \t\\\r\n]+import\b"
    rb"|import[ \t]+((?:[\w., \t]|\\\r?\n)+))",
    re.MULTILINE,
)


@dataclass(frozen=True)
class CodeLocation:
    """The source files or installed module of a class or function that the config references."""

    name: str  # the reference, without any file path
    files: dict[str, Path]
    module: str | None = None  # the top-level module of an import path, if `files` is empty


def find_existing_file(text: str) -> Path | None:
    """Return `text` as a path, with `~` expanded, if it is an existing file, or else None."""
    path = _expand_user(text)
    return path if path.is_file() else None


def find_existing_directory(text: str) -> Path | None:
    """Return `text` as a path, with `~` expanded, if it is an existing directory, or else None."""
    path = _expand_user(text)
    return path if text and path.is_dir() else None


def _expand_user(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises on an unknown ~user)


def list_directory_files(role: str, directory: Path) -> dict[str, Path]:
    """Return the files under `directory`, recursively, keyed by `{role}/{relative path}`.

    `role` is a label for `directory` that omits its location, such as "params/weights". Files and
    directories whose name is in `_IGNORED_NAMES`, such as .git, are skipped. Raises InputError if
    there are more than `MAX_DIRECTORY_FILE_COUNT` files.
    """
    files = sorted(islice(_iter_files(directory), MAX_DIRECTORY_FILE_COUNT + 1))
    if len(files) > MAX_DIRECTORY_FILE_COUNT:
        raise InputError(
            f"{directory} contains more than {MAX_DIRECTORY_FILE_COUNT:,} files, all of which would"
            " be hashed into the model's version id.\nMove the files that the model does not read"
            " out of that directory, or specify a directory that contains only the model's files."
        )
    return {f"{role}/{file.relative_to(directory)}": file for file in files}


def parse_reference(reference: str) -> tuple[Path | str, str]:
    """Split `reference`, which names a class or function, into (file or module, attribute name).

    For "path/file.py:name", the first item is a Path with `~` expanded. For "package.module.name"
    and "package.module:name", the first item is the string "package.module".
    """
    separator = ":" if ":" in reference else "."
    source, _, attribute = reference.rpartition(separator)
    if source.endswith(".py"):
        return Path(source).expanduser(), attribute
    return source, attribute


def find_module(module_name: str) -> ModuleSpec | None:
    """Return the `ModuleSpec` of the top-level `module_name`, or None if it is not found.

    `sys.path` is searched first, and then the working directory.
    """
    return find_spec(module_name) or PathFinder.find_spec(module_name, [str(Path.cwd())])


def locate_code(config_key: str, role: str, reference: str) -> CodeLocation:
    """Return the `CodeLocation` of the class or function `reference`, without importing any code.

    For `file.py:name`, the result's `files` has that file under the key `role`. For an import path
    into the user's own package, `files` has every module file of the top-level package, under keys
    that start with `{role}/`. If the package is installed or cannot be found, `files` is empty and
    `module` is the package name.

    Raises InputError if `reference` is malformed or its file does not exist. The error names
    `config_key`, the full config key that contains `reference`.
    """
    source, attribute = parse_reference(reference)
    if isinstance(source, Path) and attribute.isidentifier():
        if not source.is_file():
            raise InputError(
                f"{config_key} references {source}, which does not exist.\n"
                f"Correct the path, which is relative to {Path.cwd()}."
            )
        return CodeLocation(attribute, {role: source})
    components = [*str(source).split("."), attribute]
    if reference.endswith(".py") or not all(component.isidentifier() for component in components):
        raise InputError(
            f"{config_key} is {reference!r}, which is not a reference to a class or function.\n"
            "Write path/to/file.py:name, or an import path such as sklearn.svm.SVC."
        )
    module_name = components[0]
    files: dict[str, Path] = {}
    if spec := find_module(module_name):
        for location in map(Path, spec.submodule_search_locations or [spec.origin or ""]):
            if location.exists() and not _is_versioned(module_name, location):
                files |= {
                    f"{role}/{path.relative_to(location.parent)}": path
                    for path in sorted(_iter_files(location))
                    if path.name.endswith(tuple(all_suffixes()))
                }
    return CodeLocation(reference, files, None if files else module_name)


def _is_versioned(module_name: str, path: Path) -> bool:
    """Return whether a version number identifies the code of `module_name`, located at `path`.

    That is true for the standard library, rocflow and installed distributions.
    """
    if not distributions.is_installed(path):
        return False
    return (
        module_name in sys.stdlib_module_names
        or module_name == "rocflow"
        or bool(distributions.find_distributions(module_name))
    )


def expand_depends_entry(
    name: str, role: str, entry: Path, section: str = "models"
) -> dict[str, Path]:
    """Return the files that match `entry`, an item of the config key `{section}.{name}.depends`.

    `entry` is a file, a directory or a glob pattern. `name` is the name of the model or custom
    metric, and `section` is the config section that defines `name`. Each key of the result is
    `{role}/{relative path}`, where `role` is a label such as "depends/0".

    Paths with a component in `_IGNORED_NAMES`, such as .git, are skipped unless `entry` names the
    file itself. Raises InputError if `entry` matches no file, or matches the working directory or
    one of its parents.
    """
    config_key = f"{section}.{name}.depends"
    if is_pattern(entry):
        matches = sorted(map(Path, glob.glob(str(entry), recursive=True)))  # noqa: PTH207
        base_directory = next(parent for parent in entry.parents if not is_pattern(parent))
    else:
        matches = [entry]
        base_directory = entry if entry.is_dir() else entry.parent
    if any(Path.cwd().is_relative_to(match.resolve()) for match in matches):
        raise InputError(
            f"{config_key} lists {entry}, which contains the working directory and therefore the"
            " results.\nList only the files or directories that the code uses, or a pattern such"
            ' as "*.py".'
        )
    files = {}
    for match in matches:
        for path in sorted(_iter_files(match)):
            relative_path = path.relative_to(base_directory)
            if path == entry or _IGNORED_NAMES.isdisjoint(relative_path.parts):
                files[f"{role}/{relative_path}"] = path
    if not files:
        raise InputError(
            f"{config_key} lists {entry}, which matches no file.\n"
            f"Correct the path, which is relative to {Path.cwd()}."
        )
    return files


def _iter_files(path: Path) -> Iterator[Path]:
    """Yield each regular file at or under `path`, unsorted, following symbolic links.

    Entries below `path` whose name is in `_IGNORED_NAMES` are skipped.
    """
    if path.is_file():
        yield path
    elif path.is_dir():
        for directory, file_names in walk_directory(path, lambda name: name in _IGNORED_NAMES):
            yield from filter(Path.is_file, (directory / name for name in file_names))


def find_libraries(module_names: set[str], files: Iterable[Path]) -> tuple[str, ...]:
    """Return the sorted names of the distributions that may provide a model's imported modules.

    The modules are the top-level `module_names`, and the modules that any .py file in `files`
    imports. The standard library and rocflow are excluded.
    """
    imported_names = set(module_names)
    for path in files:
        if path.suffix == ".py":
            imported_names |= _scan_imports(path)
    third_party_names = imported_names - sys.stdlib_module_names - {"", "rocflow", "__main__"}
    distribution_names: set[str] = set()
    for module_name in third_party_names:
        distribution_names.update(distributions.find_distributions(module_name))
    return tuple(sorted(distribution_names))


def _scan_imports(file: Path) -> set[str]:
    """Return the top-level names of the modules that the Python source `file` imports.

    Relative imports are ignored. The file is searched with a regular expression, so an import
    statement inside a string may also be counted.
    """
    modules = set()
    for match in _IMPORT_PATTERN.finditer(file.read_bytes().removeprefix(codecs.BOM_UTF8)):
        for clause in (match[1] or match[2]).split(b","):
            if module := re.search(rb"\w+", clause):
                modules.add(module[0].decode())
    return modules
