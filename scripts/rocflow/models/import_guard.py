"""Restricts the imports of user code to installed packages and files with a known SHA-256.

Those *tracked* files are the ones that are hashed into the id of a model's version.
"""

import hashlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, chdir, contextmanager
from importlib.machinery import (
    ExtensionFileLoader,
    ModuleSpec,
    SourceFileLoader,
    SourcelessFileLoader,
)
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from rocflow.errors import InputError
from rocflow.models.distributions import is_installed


class ImportGuard:
    """Rejects the import of a non-installed file unless its SHA-256 equals that in `digests`.

    The guard overrides methods of importlib's file loaders, which every form of import calls.
    A `sys.meta_path` hook would miss a module that is loaded with `spec_from_file_location`. The
    guard compiles the verified source itself, because Python trusts any .pyc with a matching size
    and mtime. Modules that libraries generate under `scratch_directory` are exempt.

    Guarded modules are in `sys.modules` only while the guard is active, so other code cannot import
    them unchecked. They keep their state from one activation to the next.
    """

    def __init__(
        self,
        subject: str,
        depends_key: str,
        digests: Mapping[Path, str],
        search_path: Sequence[str],
        scratch_directory: Path,
    ) -> None:
        self._subject = subject
        self._depends_key = depends_key
        self._digests = {file.resolve(): digest for file, digest in digests.items()}
        self._sys_path = [*sys.path, *search_path]
        self._scratch_directory = scratch_directory
        self._module_names: set[str] = set()
        self._inactive_modules: dict[str, ModuleType] = {}
        self._first_error: InputError | None = None

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Verify each imported file against its expected SHA-256 until the `with` block exits.

        Files of installed packages and files in the guard's `scratch_directory` are exempt. Inside
        the block, `sys.path` also includes the guard's `search_path`.

        On exit, `sys.path` and the working directory are restored, and the imported modules that
        are not from installed packages are removed from `sys.modules`. If any import was rejected,
        the first such InputError is raised again, even if the importing code caught that error.
        """
        sys.modules.update(self._inactive_modules)
        try:
            with (
                self._patch_source_loader(),
                self._patch_binary_loader(SourcelessFileLoader, "get_code"),
                self._patch_binary_loader(ExtensionFileLoader, "create_module"),
                _replace_attribute(sys, "path", self._sys_path),
                chdir(Path.cwd()),
            ):
                yield
        finally:
            names = self._module_names & sys.modules.keys()
            self._inactive_modules = {name: sys.modules.pop(name) for name in names}
            if self._first_error:  # also if the importing code caught it and continued
                raise self._first_error from None

    def _patch_source_loader(self) -> AbstractContextManager[None]:
        """Return a context manager that patches `SourceFileLoader.get_code` to verify .py files.

        The patched method checks the file with `_read_tracked_bytes`, and compiles the verified
        bytes instead of loading any .pyc file. Files of installed packages and files in
        `_scratch_directory` load as usual.
        """
        original_get_code = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            source = self._read_tracked_bytes(loader)
            if source is None:
                return original_get_code(loader, name)
            return loader.source_to_code(source, loader.path)

        return _replace_attribute(SourceFileLoader, "get_code", get_code)

    def _patch_binary_loader(
        self, loader_class: type, method_name: str
    ) -> AbstractContextManager[None]:
        """Return a context manager that patches `loader_class` to verify files before loading them.

        The patched method, `method_name`, calls `_read_tracked_bytes` and then the original method.
        """
        original_method = getattr(loader_class, method_name)

        def check_and_load(loader: Any, module: str | ModuleSpec) -> Any:
            self._read_tracked_bytes(loader)
            return original_method(loader, module)

        return _replace_attribute(loader_class, method_name, check_and_load)

    def _read_tracked_bytes(self, loader: Any) -> bytes | None:
        """Return the content of `loader.path` after checking its SHA-256 against `_digests`.

        `loader` is an importlib file loader. Returns None, without a check, for a file of an
        installed package or a file in `_scratch_directory`. The name of each accepted module that
        is not installed is recorded, so that `activate` can unload the module. Raises InputError if
        `_digests` has no entry for the file or has a different digest; the first such error is also
        saved for `activate` to raise again.
        """
        path = Path(loader.path)
        if is_installed(path):
            return None
        if path.is_relative_to(self._scratch_directory):
            self._module_names.add(loader.name)
            return None
        content = path.read_bytes()
        expected_digest = self._digests.get(path.resolve())
        if expected_digest == hashlib.sha256(content).hexdigest():
            self._module_names.add(loader.name)
            return content
        if path.is_relative_to(Path.cwd()):
            path = path.relative_to(Path.cwd())
        if expected_digest:
            error = InputError(
                f"{path} changed during the run: its SHA-256 differs from that at the start.\n"
                "Run again once nothing is modifying that file."
            )
        else:
            error = InputError(
                f"{self._subject} imports {path}, which is not in an installed package and not"
                f" part of the model's version.\nList the file or its directory under"
                f" {self._depends_key}, so that a change to it creates a new version."
            )
        if self._first_error is None:
            self._first_error = error
        raise error


@contextmanager
def _replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set the attribute `name` of the class or module `owner` to `value` in a `with` block."""
    is_inherited = name not in vars(owner)
    original_value = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original_value)
