"""Selects a model's loader, lists its dependencies and validates it, for the planner.

Nothing here imports a framework or executes user code.
"""

import dataclasses
import math
import os
import pkgutil
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from rocflow.config.schema import TABULAR_PREPROCESS, ModelConfig, PreprocessConfig
from rocflow.errors import InputError
from rocflow.io.files import check_input_file
from rocflow.models import distributions, loaders, source_files
from rocflow.models.base import ModelLoader

REVISION = 3  # increment this when a change to fitting or prediction changes any score


@dataclass(frozen=True)
class ModelDependencies:
    """The files, settings and libraries that, with the data, determine a model's raw scores."""

    files: dict[str, Path]
    settings: dict[str, Any]
    libraries: tuple[str, ...]


@cache
def _list_loaders() -> list[ModelLoader]:
    modules = pkgutil.iter_modules(loaders.__path__, f"{loaders.__name__}.")
    return [import_module(module.name).LOADER for module in modules]


def get_loader(model: ModelConfig) -> ModelLoader:
    """Return the `ModelLoader` for the format of `model`.

    Raises InputError if `model.file` has an unsupported suffix, or is a directory that does not
    contain a supported model.
    """
    for loader in _list_loaders():
        if loader.can_load(model):
            return loader
    assert model.file
    if (model.file / "adapter_config.json").exists():
        raise InputError(
            f"{model.file} contains a PEFT adapter, but not its base model.\nSave the base model"
            " into that directory, or save the result of merge_and_unload() in a new directory."
        )
    if model.file.is_dir():
        raise InputError(
            f"{model.file} is a directory with no config.json (Hugging Face) or saved_model.pb"
            " (TensorFlow).\nSet `file` to the directory that contains one of those, or to a model"
            " file."
        )
    check_input_file(model.file)
    supported_suffixes = [suffix for loader in _list_loaders() for suffix in loader.suffixes]
    raise InputError(
        f"{model.file} is not a supported model format: expected one of the suffixes"
        f" {', '.join(supported_suffixes)}.\n"
        "Instead of `file`, set the model's `function` to code that loads the file, or set `scores`"
        " to the model's saved predictions."
    )


def find_dependencies(
    model_name: str, model: ModelConfig, results_directory: Path = Path("results")
) -> ModelDependencies:
    """Return the files, settings and libraries that are hashed into the version id of `model`.

    The files are those that store the model, the source files that `model` references, the matches
    of `model.depends`, and any file or directory that `model.params` names. A directory in
    `model.params` is skipped if it contains `results_directory` or the working directory. Raises
    InputError, naming `model_name`, for an invalid code reference, and also raises InputError for a
    missing file. Changing the format of the returned settings would change existing version ids.
    """
    loader = get_loader(model)
    files = loader.list_files(model)
    references = loader.get_code_references(model)
    if isinstance(model.preprocess, str) and model.preprocess != TABULAR_PREPROCESS:
        references["preprocess"] = model.preprocess
    code_locations = {
        key: source_files.locate_code(f"models.{model_name}.{key}", key, reference)
        for key, reference in references.items()
    }
    for location in code_locations.values():
        files |= location.files
    for index, entry in enumerate(model.depends or ()):
        files |= source_files.expand_depends_entry(model_name, f"depends/{index}", entry)
    preprocess: Any = model.preprocess
    if isinstance(preprocess, PreprocessConfig):
        preprocess = _get_non_default_steps(preprocess)
    settings = {
        "kind": loader.name,
        "params": _serialize_setting(model.params, "params", files, results_directory),
        "preprocess": preprocess,
        **{key: location.name for key, location in code_locations.items()},
        "head": model.head,
        "precision": model.precision,
    }
    if model.checkpoint_key is not None:
        settings["checkpoint_key"] = model.checkpoint_key
    if model.missing_value is not None:
        settings["missing_value"] = _serialize_setting(
            model.missing_value, "missing_value", files, results_directory
        )
    referenced_modules = {
        location.module for location in code_locations.values() if location.module
    }
    libraries = source_files.find_libraries(
        {*loader.required_modules, *loader.optional_modules, *referenced_modules}, files.values()
    )
    has_user_code = any(path.suffix == ".py" for path in files.values())
    has_unknown_library = not distributions.PUBLISHED_DISTRIBUTIONS.issuperset(libraries)
    if model.trust or has_user_code or has_unknown_library:
        # User code, a pickle or an unknown library may import these in a way that the scan misses.
        libraries = tuple(sorted({*libraries, *distributions.list_local_distributions()}))
    return ModelDependencies(files, settings, libraries)


def _get_non_default_steps(steps: PreprocessConfig) -> dict[str, Any]:
    """Return the fields of `steps` that differ from their defaults, as JSON values."""
    defaults = dataclasses.asdict(PreprocessConfig())
    return {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in dataclasses.asdict(steps).items()
        if value != defaults[key]
    }


def _serialize_setting(
    value: Any, role: str, files: dict[str, Path], results_directory: Path
) -> Any:
    """Recursively convert a config `value` to JSON types, with existing paths replaced by labels.

    `role` is the key path of `value`, such as "params/weights". Each string or path is converted by
    `_serialize_string`, which adds the files that the string names to `files`, and ignores a
    directory that contains `results_directory`. A value that JSON cannot represent becomes its repr
    in angle brackets, such as "<nan>".
    """
    if isinstance(value, dict):
        # Mark non-string keys, because JSON would map 1 and "1" to the same key.
        keys = [key if isinstance(key, str) else f"<{key}>" for key in value]
        return {
            key: _serialize_setting(item, f"{role}/{key}", files, results_directory)
            for key, item in zip(keys, value.values(), strict=True)
        }
    if isinstance(value, list | tuple):
        return [
            _serialize_setting(item, f"{role}/{index}", files, results_directory)
            for index, item in enumerate(value)
        ]
    if isinstance(value, str | Path):
        return _serialize_string(str(value), role, files, results_directory)
    is_finite_float = isinstance(value, float) and math.isfinite(value)
    if value is None or isinstance(value, int) or is_finite_float:
        return value
    return f"<{value!r}>"


def _serialize_string(
    value: str, role: str, files: dict[str, Path], results_directory: Path
) -> str:
    """Return the text to hash for the config string `value`, and add any files it names to `files`.

    `role` is the key path of `value`, such as "params/weights". The path of an existing file
    becomes "<file {role}>", and the path of a directory with files becomes "<folder {role}>".

    A directory that contains the working directory or `results_directory` is an exception, because
    every run changes its contents. No files are added, and the result is "<folder {relative path}>"
    if `value` has several path components. In all other cases, `value` is returned unchanged.
    Changing these labels would change existing version ids.
    """
    if path := source_files.find_existing_file(value):
        files[role] = path
        return f"<file {role}>"
    directory = source_files.find_existing_directory(value)
    if directory is None:
        return value
    output_directories = (Path(), results_directory)
    if any(path.resolve().is_relative_to(directory.resolve()) for path in output_directories):
        # Every run writes into this directory, so its digest would change on every run.
        return f"<folder {os.path.relpath(directory)}>" if len(Path(value).parts) > 1 else value
    directory_files = source_files.list_directory_files(role, directory)
    files |= directory_files
    return f"<folder {role}>" if directory_files else value


def validate_model(model_name: str, model: ModelConfig, check_libraries: bool) -> None:
    """Raise InputError if `model` has an unsupported format or option, or an unusable file.

    A file is unusable if it is missing or invalid, or can execute code without `trust: true`. With
    `check_libraries`, also raises InputError if a required library is not installed.
    """
    loader = get_loader(model)
    options = ("head", "custom_objects", "network", "checkpoint_key")
    configured_options = [option for option in options if getattr(model, option)]
    if model.missing_value is not None:  # 0 is a valid value
        configured_options.append("missing_value")
    for option in configured_options:
        if option not in loader.supported_options:
            raise InputError(
                f"models.{model_name}.{option} does not apply to {model.file}: that model format"
                " does not support the option.\nRemove that key."
            )
    if model.file and not model.file.is_dir():
        check_input_file(model.file)
    if check_libraries:
        loader.check_installed(model_name, model)
    loader.validate_file(model_name, model)
