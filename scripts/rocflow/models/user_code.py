"""Imports and calls the user code that a config references, under an `ImportGuard`."""

import inspect
import sys
from contextlib import AbstractContextManager, chdir, suppress
from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from rocflow.errors import InputError
from rocflow.models import source_files
from rocflow.models.base import ModelContext
from rocflow.models.import_guard import ImportGuard


def enable_import_guard(
    context: ModelContext, scratch_directory: Path
) -> AbstractContextManager[None]:
    """Return a context manager that activates an `ImportGuard` for the model in `context`.

    Inside the `with` block, importing a file raises InputError unless the file belongs to an
    installed package, is in `scratch_directory`, or has the SHA-256 recorded in
    `context.file_digests`.
    """
    guard = ImportGuard(
        subject=f'model "{context.name}"',
        depends_key=f"models.{context.name}.depends",
        digests=context.file_digests,
        search_path=_get_search_path(context),
        scratch_directory=scratch_directory,
    )
    return guard.activate()


def list_user_modules(context: ModelContext) -> list[ModuleType]:
    """Return the imported modules whose source is a .py file in `context.file_digests`.

    Call this function inside `enable_import_guard`, which removes those modules from `sys.modules`
    on exit.
    """
    source_paths = {path.resolve() for path in context.file_digests if path.suffix == ".py"}
    file_names = {path.name for path in source_paths}
    user_modules = []
    for module in list(sys.modules.values()):
        origin = getattr(module, "__dict__", {}).get("__file__")
        # Compare the file name first, because resolving the path of every module is slow.
        if origin and Path(origin).name in file_names and Path(origin).resolve() in source_paths:
            user_modules.append(module)
    return user_modules


def resolve_lazy_imports(context: ModelContext) -> None:
    """Execute the pending `lazy import` statements in the modules from `list_user_modules`.

    An unresolved lazy import cannot be pickled. User modules that those imports load are processed
    too. An ImportError is ignored.
    """
    resolved: set[ModuleType] = set()
    while pending := set(list_user_modules(context)) - resolved:
        for module in pending:
            for name in list(vars(module)):
                with suppress(ImportError):  # an optional dependency that the model does not use
                    getattr(module, name)
        resolved |= pending


def _get_search_path(context: ModelContext) -> list[str]:
    """Return the directories to append to `sys.path` for the model's imports.

    The result contains only the working directory if the model sets `trust: true` or
    `context.file_digests` has a .py file. Otherwise the result is empty.
    """
    if not (context.model.trust or any(file.suffix == ".py" for file in context.file_digests)):
        return []
    return [str(Path.cwd())]


def resolve_model_reference(context: ModelContext, key: str, reference: str) -> Any:
    """Import and return the class or function `reference` (an import path or `file.py:name`).

    Call this function inside `enable_import_guard`. Raises InputError if the module or the callable
    does not exist. The error names `key`, the model's config key that contains `reference`, such as
    "estimator".
    """
    return resolve_reference(f"models.{context.name}.{key}", reference)


def resolve_reference(config_key: str, reference: str) -> Any:
    """Import and return the class or function `reference` (an import path or `file.py:name`).

    Call this function while an `ImportGuard` is active. Raises InputError if the module or the
    callable does not exist. The error names `config_key`, the full config key that contains
    `reference`.
    """
    source, attribute = source_files.parse_reference(reference)
    try:
        with _restore_working_directory():
            module = _import_file(source) if isinstance(source, Path) else import_module(source)
    except ModuleNotFoundError as error:
        if f"{source}.".startswith(f"{error.name}.") and not isinstance(source, Path):
            hint = "Check the spelling, or install the package that provides that module."
        else:
            hint = f"Loading {source} requires that module. Install it, or correct the import."
        raise InputError(
            f"{config_key} is {reference}, but there is no module named {error.name}.\n{hint}"
        ) from error
    if not callable(getattr(module, attribute, None)):
        suggestions = get_close_matches(attribute, dir(module), n=1)
        hint = f"Did you mean {suggestions[0]}?" if suggestions else "Check the spelling."
        raise InputError(
            f"{config_key} is {reference}, but {source} has no class or function {attribute}.\n"
            f"{hint}"
        )
    return getattr(module, attribute)


def _import_file(path: Path) -> ModuleType:
    """Import the Python file at `path` and return its module, reusing an earlier import.

    The module is named after the file, and the file's directory is inserted at the start of
    `sys.path`. If a different module already has that name, underscores are appended to the name,
    and the directory is added at the end of `sys.path` instead.
    """
    path = path.absolute()
    module_name = stem = path.stem.replace(".", "_")
    while (existing_spec := find_spec(module_name)) and Path(existing_spec.origin or "") != path:
        module_name += "_"  # do not shadow another module of the same name
    if module_name not in sys.modules:
        # On a name clash, append the directory: `import xgboost` in xgboost.py means the library.
        sys.path.insert(0 if module_name == stem else len(sys.path), str(path.parent))
        spec = spec_from_file_location(module_name, path)
        assert spec and spec.loader
        sys.modules[module_name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[module_name])
        except BaseException:
            del sys.modules[module_name]  # a later call must not use the partly initialised module
            raise
    return sys.modules[module_name]


def call_factory(context: ModelContext, key: str, reference: str, params: dict[str, Any]) -> Any:
    """Import the class or function `reference`, call it with `**params`, and return the result.

    `key` is the model's config key that contains `reference`, such as "estimator", and is used in
    errors. If the call changes the working directory, the change is undone. Raises InputError if
    `reference` does not exist or `params` do not match its signature.
    """
    factory = resolve_model_reference(context, key, reference)
    try:
        inspect.signature(factory).bind(**params)
    except TypeError as error:
        raise InputError(
            f"models.{context.name}.params do not match the signature of {reference}: {error}.\n"
            f"Correct `params` or the signature: {reference} is called once, with `params` as"
            " keyword arguments, to create the model."
        ) from None
    except ValueError:
        pass  # a callable in an extension module may have no signature
    with _restore_working_directory():
        return factory(**params)


def _restore_working_directory() -> chdir[Path]:
    """Return a context manager that restores the current working directory on exit.

    User code may call `os.chdir`, but rocflow's paths are relative to the working directory.
    """
    return chdir(Path.cwd())
