"""Reads and validates a Keras file's metadata, without importing Keras or running its code."""

import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocflow.config.schema import ModelConfig
from rocflow.models.base import (
    build_file_error,
    build_unreadable_error,
    build_untrusted_error,
    get_model_path,
)
from rocflow.models.networks.input_scaling import has_unscaled_keras_input

_TRUSTED_PACKAGES = ("keras", "tf_keras", "builtins")
_TRAINING_STATE_PATTERN = re.compile("optimizer|metric|loss")
_ZIP_SIGNATURE = b"PK"

type _ConfigEntry = tuple[str, dict[str, Any]]  # a layer's name, and a mapping inside its config


@dataclass(frozen=True)
class KerasMetadata:
    """The properties of a Keras file that determine how to load it."""

    version: str  # of the Keras that saved it
    suffix: str  # the suffix of its format, which may differ from that of its file name
    bytecode_layers: tuple[str, ...] = ()  # Lambda layers that custom_objects does not replace
    lacks_input_scaling: bool = False

    @property
    def is_legacy(self) -> bool:
        """Whether Keras 1 or 2 saved the file, which must then be loaded with `tf_keras`.

        Keras 3 misreads some such files without raising an error.
        """
        return self.version.partition(".")[0] in ("1", "2")


@dataclass(frozen=True)
class _FileHeader:
    """The unvalidated metadata of a Keras file in either container format."""

    version: str
    suffix: str
    config: Any  # the architecture, or None in a file of weights
    has_pickled_weights: bool = False


def read_metadata(model_name: str, model: ModelConfig) -> KerasMetadata:
    """Read the Keras file `model.file` without importing Keras, and return its metadata.

    Raises InputError if the file is unreadable, or if the file has no architecture and
    `model.network` is not set. Unless `model.trust` is true, also raises InputError if loading the
    file would unpickle weights, run the bytecode of a Lambda layer, or import a third-party module.
    If `model.network` is set, the architecture in the file is ignored, and only `version` and
    `suffix` are filled in.
    """
    try:
        header = _read_header(get_model_path(model))
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise build_unreadable_error(model_name, model, "a Keras file", error) from None
    if header.has_pickled_weights and not model.trust:
        cause = "stores its weights in a pickle"
        raise build_untrusted_error(model_name, model, cause, "save it again")
    if model.network:  # only the weights are read
        return KerasMetadata(header.version, header.suffix)
    if header.config is None:
        raise build_file_error(
            model_name,
            model,
            "contains weights only, with no architecture",
            f"Set models.{model_name}.network to the function or class that builds the model, or"
            " save the complete model with model.save().",
        )
    entries = list(_iter_config_entries(header.config, model.custom_objects, ""))
    bytecode_layers = dict.fromkeys(name for name, entry in entries if _has_bytecode(entry))
    metadata = KerasMetadata(
        version=header.version,
        suffix=header.suffix,
        bytecode_layers=tuple(bytecode_layers),
        lacks_input_scaling=has_unscaled_keras_input(header.config),
    )
    if not model.trust:
        _reject_executable_content(model_name, model, metadata, entries)
    return metadata


def format_custom_objects_hint(model_name: str, object_names: Iterable[str]) -> str:
    """Return part of an error hint that shows how to list `object_names` in `custom_objects`.

    The caller puts the word "provide" before the result. For the model "m" and the name "Gate", the
    result is "the source code as models.m.custom_objects: {Gate: layers.py:Gate}".
    """
    # A registered name has the form "package>name".
    entries = ", ".join(f"{name}: layers.py:{name.rpartition('>')[2]}" for name in object_names)
    return f"the source code as models.{model_name}.custom_objects: {{{entries}}}"


def count_stored_weights(path: Path, metadata: KerasMetadata) -> int:
    """Return the total number of elements in the floating-point arrays of the Keras file `path`.

    Scalars are not counted, and neither are arrays whose HDF5 path contains "optimizer", "metric"
    or "loss". `metadata` gives the file's format. The result is 0 for a .keras archive without
    model.weights.h5.
    """
    import h5py

    sizes = []

    def record_size(dataset_path: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset) or _TRAINING_STATE_PATTERN.search(dataset_path):
            return
        if item.shape and item.dtype.kind in "fV":  # bfloat16 is stored as an opaque type
            sizes.append(item.size)

    with ExitStack() as stack:
        source: Any = stack.enter_context(path.open("rb"))
        if metadata.suffix == ".keras":
            archive = stack.enter_context(zipfile.ZipFile(source))
            if "model.weights.h5" not in archive.namelist():
                return 0
            source = stack.enter_context(archive.open("model.weights.h5"))
        stack.enter_context(h5py.File(source)).visititems(record_size)
    return sum(sizes)


def strip_lambda_code(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a Keras Lambda layer's `config` without the entries that can contain code.

    Only "name", "dtype", "arguments" and a non-empty "batch_input_shape" are kept. The result
    configures a Lambda layer whose function comes from the model's `custom_objects` instead of from
    the file.
    """
    keys = ["name", "dtype", "arguments"]
    if config.get("batch_input_shape"):
        keys.append("batch_input_shape")
    return {key: config[key] for key in keys if key in config}


def _read_header(path: Path) -> _FileHeader:
    """Return the Keras version, format and architecture config of the Keras file `path`.

    The file is read as a ZIP archive if it starts with "PK", and as HDF5 otherwise. The suffix of
    `path` is ignored.
    """
    with path.open("rb") as file:
        is_zip = file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
    return _read_zip_header(path) if is_zip else _read_hdf5_header(path)


def _read_zip_header(path: Path) -> _FileHeader:
    with zipfile.ZipFile(path) as archive:
        version = json.loads(archive.read("metadata.json"))["keras_version"]
        config = json.loads(archive.read("config.json"))
        config["compile_config"] = None  # the loss and metrics, which are never loaded
        return _FileHeader(version, ".keras", config, "model.weights.npz" in archive.namelist())


def _read_hdf5_header(path: Path) -> _FileHeader:
    import h5py

    with h5py.File(path, locking=False) as file:
        is_keras3_weights = "vars" in file or "layers" in file  # such a file records no version
        version = file.attrs.get("keras_version", "3" if is_keras3_weights else "2")
        config_json = file.attrs.get("model_config")
    return _FileHeader(
        version=version.decode() if isinstance(version, bytes) else str(version),
        suffix=".weights.h5" if is_keras3_weights else ".h5",
        config=None if config_json is None else json.loads(config_json),
    )


def _iter_config_entries(
    config: Any, custom_objects: dict[str, str], layer_name: str
) -> Iterator[_ConfigEntry]:
    """Yield (layer name, dict) for each dict in the Keras architecture `config`, at any depth.

    The name is that of the innermost enclosing layer; `layer_name` is the name to use outside any
    layer. If the name of a Lambda layer is a key of `custom_objects`, the layer's config is first
    reduced by `strip_lambda_code`, because its stored code will not be loaded.
    """
    if isinstance(config, list):
        for item in config:
            yield from _iter_config_entries(item, custom_objects, layer_name)
    elif isinstance(config, dict):
        layer_config = config.get("config")
        if isinstance(layer_config, dict):
            layer_name = str(layer_config.get("name", layer_name))
            if config.get("class_name") == "Lambda" and layer_name in custom_objects:
                config = config | {"config": strip_lambda_code(layer_config)}
        yield layer_name, config
        yield from _iter_config_entries(list(config.values()), custom_objects, layer_name)


def _reject_executable_content(
    model_name: str, model: ModelConfig, metadata: KerasMetadata, entries: list[_ConfigEntry]
) -> None:
    """Raise InputError if loading the Keras file would run bytecode or import third-party code.

    Bytecode is present if `metadata.bytecode_layers` is not empty. `entries` are the (layer name,
    dict) pairs from `_iter_config_entries`, and are checked for imports only if Keras 1 or 2 saved
    the file. An object that `model.custom_objects` provides is allowed.
    """
    if layer_names := metadata.bytecode_layers:
        cause = f"contains Python bytecode in its Lambda layers ({', '.join(layer_names)})"
        alternative = f"provide {format_custom_objects_hint(model_name, layer_names)}"
        raise build_untrusted_error(model_name, model, cause, alternative)
    # Keras 3 imports only Keras modules, but Keras 2 imports any module that a file names.
    if not metadata.is_legacy:
        return
    for _, entry in entries:
        object_name = _get_third_party_object_name(entry)
        if object_name and object_name not in model.custom_objects:
            cause = f"imports {object_name} from the module {entry['module']}"
            alternative = f"provide {format_custom_objects_hint(model_name, [object_name])}"
            raise build_untrusted_error(model_name, model, cause, alternative)


def _has_bytecode(entry: dict[str, Any]) -> bool:
    """Return whether `entry`, a dict in a Keras config, stores a Python lambda as bytecode.

    Keras 3 marks such a dict with the class name "__lambda__". Keras 2 uses the value "lambda"
    under a key that ends in "_type".
    """
    if entry.get("class_name") == "__lambda__":
        return True
    return any(key.endswith("_type") and value == "lambda" for key, value in entry.items())


def _get_third_party_object_name(entry: dict[str, Any]) -> str | None:
    """Return the name of the third-party class or function that the dict `entry` refers to.

    `entry` is part of a Keras architecture config. Returns None if `entry` lacks a module or a
    class name, or if the module belongs to one of `_TRUSTED_PACKAGES`.
    """
    module_name = entry.get("module")
    if not module_name or "class_name" not in entry:
        return None
    if str(module_name).partition(".")[0] in _TRUSTED_PACKAGES:
        return None
    if entry["class_name"] == "function":
        return str(entry.get("config"))
    return str(entry.get("registered_name") or entry["class_name"])
