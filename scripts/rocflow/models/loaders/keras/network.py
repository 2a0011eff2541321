"""Deserialises a Keras model with the major version of Keras that saved it."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from rocflow.errors import InputError
from rocflow.models import user_code
from rocflow.models.base import (
    InputSpec,
    ModelContext,
    build_file_error,
    build_multiple_inputs_error,
    get_model_path,
    summarise_error,
)
from rocflow.models.inputs import BatchLoader
from rocflow.models.loaders.keras.metadata import (
    KerasMetadata,
    count_stored_weights,
    format_custom_objects_hint,
    strip_lambda_code,
)
from rocflow.models.networks.backends import Network
from rocflow.models.networks.input_scaling import has_unscaled_keras_input
from rocflow.models.networks.tensorflow import get_input_signature, trace_network

# Captures the name in Keras's errors for an unregistered layer, function or activation.
_UNKNOWN_OBJECT_PATTERN = re.compile(
    r"(?:Unknown [a-z_ ]+:|Unknown activation function|identifier:"
    r"|Could not (?:locate|deserialize) \w+|object of type) ['`]?([\w>]+)"
)
# For a subclassed model, which declares no input.
_DEFAULT_INPUT_SPEC = InputSpec(dtype="float32", requires_finite=True)


def load_keras_network(context: ModelContext, metadata: KerasMetadata) -> Network:
    """Load the model's Keras file, trace the model with TensorFlow, and return a `Network`.

    If the config key `network` is set, the user's code builds the model, and only the weights come
    from the file. Otherwise the architecture comes from the file too. `metadata` is the result of
    `read_metadata`. Raises InputError if the model has more than one input, uses an unknown custom
    object, or does not match the weights.
    """
    import tensorflow as tf

    if context.model.network:
        model = _load_weights_into_network(context, metadata)
    else:
        model = _load_complete_model(context, metadata)
    inputs = getattr(model, "inputs", None) or ()
    if len(inputs) > 1:
        raise build_multiple_inputs_error(context, len(inputs))
    fixed_batch_size = None
    input_spec = _DEFAULT_INPUT_SPEC
    if inputs:
        fixed_batch_size, input_spec = get_input_signature(inputs[0])

    def compute_outputs(batch: Any) -> dict[Any, Any]:
        outputs = model(batch, training=False)
        if isinstance(outputs, dict):
            return outputs
        tensors = tf.nest.flatten(outputs)
        names = getattr(model, "output_names", None) or ()
        if len(set(names)) == len(tensors):
            return dict(zip(names, tensors, strict=True))
        return dict(enumerate(tensors))

    lacks_input_scaling = metadata.lacks_input_scaling
    if context.model.network and inputs:
        config = {"class_name": "Model", "config": _describe_layers(model)}
        lacks_input_scaling = has_unscaled_keras_input(config)
    with _translate_keras_errors(context, metadata):
        return trace_network(
            context, compute_outputs, fixed_batch_size, input_spec, lacks_input_scaling
        )


def _describe_layers(model: Any) -> list[dict[str, Any]]:
    """Return a dict for each layer of the Keras `model`, for `has_unscaled_keras_input`.

    In each dict, "class_name" is the name of the layer's class, and "config" is a list that
    describes the layer's sublayers in the same way. The result is empty if `model` has no `layers`
    attribute.
    """
    return [
        {"class_name": type(layer).__name__, "config": _describe_layers(layer)}
        for layer in getattr(model, "layers", ())
    ]


def _load_complete_model(context: ModelContext, metadata: KerasMetadata) -> Any:
    """Load the architecture and weights from the model's file, and return the uncompiled model.

    The file is read by `tf_keras` if `metadata.is_legacy` is true, and by Keras 3 otherwise. The
    configured `custom_objects` are passed to Keras, and Keras's safe mode is enabled unless `trust`
    is set.
    """
    keras = import_module("tf_keras" if metadata.is_legacy else "keras")
    custom_objects = _resolve_custom_objects(context, metadata, keras)
    with (
        _translate_keras_errors(context, metadata),
        _patch_lambda_deserializer(keras, custom_objects),
        _patch_activation_lookup(keras) if metadata.is_legacy else nullcontext(),
        _link_with_format_suffix(context, metadata) as path,
    ):
        return keras.models.load_model(
            path, custom_objects=custom_objects, compile=False, safe_mode=not context.model.trust
        )


def _load_weights_into_network(context: ModelContext, metadata: KerasMetadata) -> Any:
    """Build a Keras model with the user's code, load the file's weights, and return the model.

    The class or function that the config key `network` names is called with the model's `params`.
    Raises InputError if the result is not a Keras model, if Keras rejects the weights, or if the
    file has more weight values than the built model.
    """
    reference = str(context.model.network)
    model = user_code.call_factory(context, "network", reference, context.model.params)
    if not hasattr(model, "load_weights"):
        raise InputError(
            f"models.{context.name}.network is {reference}, which returns a {type(model).__name__}."
            f"\n{context.model.file} contains Keras weights, so {reference} must return a Keras"
            " model."
        )
    if not getattr(model, "inputs", None):  # a subclassed model creates its weights on first call
        model(
            BatchLoader(context, _DEFAULT_INPUT_SPEC, context.x)(
                context.split.validation_indices[:1]
            )
        )
    hint = (
        f"Check that models.{context.name}.network and models.{context.name}.params build the"
        " architecture that saved the weights."
    )
    with _link_with_format_suffix(context, metadata) as path:
        try:
            model.load_weights(path)
        except (ValueError, KeyError, OSError) as error:
            cause = f"does not match the network {reference} ({summarise_error(error)})"
            raise build_file_error(context.name, context.model, cause, hint) from error
    # Keras silently ignores layers that are in the file but not in the network.
    stored_count = count_stored_weights(get_model_path(context.model), metadata)
    loaded_count = sum(int(np.prod(weight.shape)) for weight in model.weights if len(weight.shape))
    if stored_count > loaded_count:
        cause = (
            f"does not match the network {reference}: the file has {stored_count:,} weights, but"
            f" the network has {loaded_count:,}"
        )
        raise build_file_error(context.name, context.model, cause, hint)
    return model


def _resolve_custom_objects(
    context: ModelContext, metadata: KerasMetadata, keras: Any
) -> dict[str, Any]:
    """Import the classes and functions in the config key `custom_objects`; return them by name.

    `keras` is the module that will load the file: Keras 3 or `tf_keras`. Raises InputError if a
    custom layer class does not derive from `keras.layers.Layer`, which means that the class was
    written for the other major version of Keras.
    """
    custom_objects = {}
    for name, reference in context.model.custom_objects.items():
        definition = user_code.resolve_model_reference(context, f"custom_objects.{name}", reference)
        is_layer = any(base.__name__ == "Layer" for base in getattr(definition, "__mro__", ()))
        if is_layer and not issubclass(definition, keras.layers.Layer):
            raise build_file_error(
                context.name,
                context.model,
                f"was saved by Keras {metadata.version}, but {reference} subclasses the Layer of"
                " another major version of Keras",
                f"In that source file, import from {keras.__name__} or tensorflow.keras.",
            )
        custom_objects[name] = definition
    return custom_objects


def _patch_lambda_deserializer(
    keras: Any, functions: dict[str, Any]
) -> AbstractContextManager[Any]:
    """Return a context manager that makes `keras` load Lambda layers with the user's functions.

    `functions` maps layer names to functions. While the context is active, a Lambda layer whose
    name is a key of `functions` is built with the corresponding function, and its stored bytecode
    is not loaded. Other Lambda layers load as usual. A patch is needed because Keras ignores a
    Lambda subclass in `custom_objects` when it reads a .keras file.
    """
    original_from_config = keras.layers.Lambda.from_config

    def from_config(config: dict[str, Any], custom_objects: Any = None) -> Any:
        if config.get("name") not in functions:
            return original_from_config(config, custom_objects)
        layer_config = strip_lambda_code(config)
        arguments = layer_config.get("arguments") or {}
        layer_config["arguments"] = {
            name: _deserialize_argument(keras, value) for name, value in arguments.items()
        }
        return keras.layers.Lambda(functions[config["name"]], **layer_config)

    return patch.object(keras.layers.Lambda, "from_config", staticmethod(from_config))


def _patch_activation_lookup(keras: Any) -> AbstractContextManager[Any]:
    """Return a context manager that lets Keras 2 load custom activation functions from HDF5.

    `keras` is the `tf_keras` module. Since version 2.13, Keras 2 saves a custom activation as a
    dict that its HDF5 reader does not accept. While the context is active, such a dict is replaced
    by the function name that the dict contains.
    """
    original_get = keras.activations.get

    def get_activation(identifier: Any) -> Any:
        if isinstance(identifier, dict) and identifier.get("class_name") == "function":
            identifier = identifier["config"]
        return original_get(identifier)

    return patch.object(import_module(original_get.__module__), "get", get_activation)


def _deserialize_argument(keras: Any, value: Any) -> Any:
    """Decode `value`, the stored JSON form of one keyword argument of a Keras Lambda layer.

    A dict whose "type" is "ndarray" becomes a NumPy array. A dict with a "class_name" is
    deserialised by the module `keras`. Any other value is returned unchanged.
    """
    if isinstance(value, dict) and value.get("type") == "ndarray":
        return np.array(value["value"])
    if isinstance(value, dict) and "class_name" in value:
        return keras.saving.deserialize_keras_object(value)
    return value


@contextmanager
def _link_with_format_suffix(context: ModelContext, metadata: KerasMetadata) -> Iterator[str]:
    """Yield the path of a temporary symlink to the model's file, ending in `metadata.suffix`.

    That suffix matches the file's actual format. Keras selects its reader by the suffix, but old
    versions of Keras wrote HDF5 under any file name. The symlink is deleted on exit.
    """
    with tempfile.TemporaryDirectory() as directory:
        link_path = Path(directory, f"model{metadata.suffix}")
        link_path.symlink_to(get_model_path(context.model).absolute())
        yield str(link_path)


@contextmanager
def _translate_keras_errors(context: ModelContext, metadata: KerasMetadata) -> Iterator[None]:
    """Convert exceptions in the `with` block to an InputError that suggests `custom_objects`.

    An exception is converted if Keras reports an unknown class or function, or if the file has
    Lambda layers with bytecode (`metadata.bytecode_layers`), which is then assumed to be the cause.
    An InputError, and any exception that meets neither condition, propagates unchanged.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if unknown_name := _find_unknown_object_name(error):
            object_names = [unknown_name]
            cause = f"uses {unknown_name}, which is neither part of Keras nor in `custom_objects`"
        elif metadata.bytecode_layers:
            object_names = list(metadata.bytecode_layers)
            cause = (
                "has Lambda layers whose bytecode fails in this Python environment"
                f" ({summarise_error(error)})"
            )
        else:
            raise
        hint = f"Provide {format_custom_objects_hint(context.name, object_names)}."
        raise build_file_error(context.name, context.model, cause, hint) from error


def _find_unknown_object_name(error: BaseException) -> str | None:
    """Return the name of the class or function that Keras could not find, according to `error`.

    The messages of `error` and of its chained exceptions are searched, and the last match, which is
    nearest to the root cause, is returned. Returns None if no message matches
    `_UNKNOWN_OBJECT_PATTERN`.
    """
    names: list[str] = []
    current_error: BaseException | None = error
    while current_error:
        names += _UNKNOWN_OBJECT_PATTERN.findall(str(current_error))
        current_error = current_error.__cause__ or current_error.__context__
    return names[-1] if names else None
