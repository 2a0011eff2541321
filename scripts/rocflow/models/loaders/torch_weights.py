"""Loader for the PyTorch weights of a `network`: a state_dict, checkpoint or safetensors file."""

import zipfile
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rocflow.config.schema import ModelConfig
from rocflow.errors import InputError
from rocflow.io.files import translate_parse_errors
from rocflow.io.pixels import infer_image_axes
from rocflow.models import user_code
from rocflow.models.base import (
    InputSpec,
    ModelContext,
    build_file_error,
    get_model_path,
    summarise_error,
)
from rocflow.models.inputs import BatchLoader
from rocflow.models.networks.backends import Network, NetworkInterface
from rocflow.models.networks.checkpoints import SAVE_STATE_DICT_CODE, load_checkpoint
from rocflow.models.networks.pytorch import PyTorchLoader, configure_device, wrap_module
from rocflow.models.outputs import select_output

_LEGACY_MAGIC_NUMBER = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # the first pickled value
_OTHER_LOADER_SUFFIXES = (".h5", ".hdf5", ".keras", ".onnx", ".pt2")


class TorchWeightsLoader(PyTorchLoader):
    """Builds the configured `network`, and loads a file of PyTorch weights into it."""

    name = "torchweights"
    suffixes = (".pt", ".pth", ".ckpt", ".safetensors", ".bin")
    supported_options = ("head", "network", "checkpoint_key", "precision")
    optional_modules = ("openvino", "safetensors")

    def can_load(self, model: ModelConfig) -> bool:
        if model.network and model.file and not model.file.is_dir():
            # A checkpoint may have any suffix.
            return model.file.suffix.lower() not in _OTHER_LOADER_SUFFIXES
        return super().can_load(model)

    def get_code_references(self, model: ModelConfig) -> dict[str, str]:
        return {"network": model.network} if model.network else {}

    def validate_file(self, model_name: str, model: ModelConfig) -> None:
        """Raise InputError if `model.network` is unset or `model.file` has an unsupported format.

        `_check_archive_format` defines the formats that are rejected.
        """
        _check_archive_format(model_name, model)
        if not model.network:
            raise build_file_error(
                model_name,
                model,
                "is read as a state_dict, which has weights but no architecture",
                f"Set models.{model_name}.network to the class of the model, such as nets.py:Net."
                " For a Hugging Face model, set `file` to its directory. For any other model, set"
                " `function` to a function that loads the model.",
            )

    def load_network(self, context: ModelContext, use_gpu: bool) -> Network:
        device = configure_device(use_gpu)
        module = _load_module(context, device)
        first_row_batch = BatchLoader(context, InputSpec(), context.x)(
            context.split.validation_indices[:1]
        )
        input_spec = InputSpec(
            shape=first_row_batch.shape[1:],
            dtype=_infer_input_dtype(module, first_row_batch),
            requires_finite=True,
        )

        def call_module(tensor: Any) -> Any:
            return select_output(context, module(tensor), tensor.shape[0])

        interface = NetworkInterface(input_spec=input_spec)
        network = wrap_module(context, module, call_module, device, interface)
        sample_batch = BatchLoader(context, input_spec, context.x)(
            context.split.validation_indices[:2]
        )
        lacks_input_scaling = _has_unscaled_input(context, module, network, sample_batch)
        _check_no_random_state(context, network, sample_batch, device)
        interface = replace(interface, lacks_input_scaling=lacks_input_scaling)
        return replace(network, interface=interface)


def _load_module(context: ModelContext, device: str) -> Any:
    """Build the model's `torch.nn.Module`, load its weights, and return it in evaluation mode.

    The class or function that the config key `network` names is called with the model's `params`.
    The module is moved to `device`, which is "cpu" or "cuda". Raises InputError if the call does
    not return a `torch.nn.Module`, or if the weights file is unreadable or does not match the
    module.
    """
    import torch

    checkpoint = _read_checkpoint(context)
    reference = str(context.model.network)
    module = user_code.call_factory(context, "network", reference, context.model.params)
    if not isinstance(module, torch.nn.Module):
        raise InputError(
            f"models.{context.name}.network is {reference}, which returns a"
            f" {type(module).__name__}.\n{context.model.file} contains PyTorch weights, so"
            f" {reference} must return a torch.nn.Module."
        )
    load_checkpoint(context, module, checkpoint)
    module.eval()
    module.to(device)
    return module


def _check_no_random_state(
    context: ModelContext, network: Network, batch: Any, device: str
) -> None:
    """Raise InputError if building and loading the model again changes its scores on `batch`.

    A second module is loaded on `device`, and its scores are compared with those of `network`,
    within a small tolerance. A difference means that the model has randomly initialised values that
    its state_dict omits, such as layers in a plain list or tensors that are not registered as
    buffers. Nothing is raised if the output of `network` is not a tensor, or itself varies between
    calls.
    """
    import torch

    with torch.no_grad():
        rebuilt_module = _load_module(context, device)
        rebuilt_output = rebuilt_module(torch.tensor(batch, device=device))
        rebuilt_scores = select_output(context, rebuilt_output, len(batch))
    scores = network.forward(batch)
    repeated_scores = network.forward(batch)
    are_close = partial(torch.allclose, rtol=1e-4, atol=1e-5, equal_nan=True)
    # If one instance is not deterministic, `validate_sample_batch` reports that instead.
    if not torch.is_tensor(scores) or not are_close(scores, repeated_scores):
        return
    if not are_close(scores, rebuilt_scores):
        raise context.build_error(
            f"returns different scores each time {context.model.network} is built, so the network"
            f" has random values that are not stored in {context.model.file}",
            "Put the network's layers in an nn.ModuleList, register its tensors with"
            " register_buffer(), and save the weights again. Or set the random seed in"
            f" {context.model.network} to the seed used in training.",
        )


class _ObjectStub:
    """A placeholder for a pickled object in a checkpoint, so that its code is not run."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass


class _MappingStub:
    """A placeholder for a mapping class, which unpickles as an OrderedDict."""

    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


class _ListStub:
    """A placeholder for a sequence class, which unpickles as a list."""

    def __new__(cls, *args: Any) -> Any:
        return []


def _choose_stub_class(global_name: str) -> type:
    """Return a harmless class to unpickle in place of the class or function `global_name`.

    `global_name` is a dotted path in a checkpoint's pickle. The result is `_MappingStub` or
    `_ListStub` if the end of the name suggests a mapping or a list, and `_ObjectStub` otherwise.
    Containers need their own stubs because PyTorch's restricted unpickler adds items only to plain
    dictionaries and lists.
    """
    if global_name.lower().endswith(("dict", "cfgnode", "munch", "bunch")):
        return _MappingStub
    if global_name.lower().endswith(("list", "deque")):
        return _ListStub
    return _ObjectStub


def _check_archive_format(model_name: str, model: ModelConfig) -> None:
    """Raise InputError if `model.file` is in TorchScript format or the pre-1.6 PyTorch format.

    rocflow reads checkpoints without running their code, which is not supported for either format.
    A corrupt ZIP archive may raise InputError too.
    """
    path = get_model_path(model)
    with path.open("rb") as file:
        is_legacy_format = _LEGACY_MAGIC_NUMBER in file.read(32)
    if is_legacy_format:
        code = f'torch.save(torch.load("{path}", "cpu", weights_only=False), "converted.pt")'
        raise build_file_error(
            model_name,
            model,
            "is in the format from before PyTorch 1.6, which PyTorch loads only by running the"
            " code in it",
            f"If you trust its source, convert the file once and use the new file: {code}",
        )
    if not zipfile.is_zipfile(path):
        return
    with translate_parse_errors(path, "a PyTorch checkpoint"), zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    if any(member.endswith("/constants.pkl") for member in members):
        raise build_file_error(
            model_name,
            model,
            "is a TorchScript archive, which PyTorch 2.16 and later cannot load",
            f"Set models.{model_name}.network, and extract the weights with an earlier PyTorch:"
            f' torch.save(torch.jit.load("{path}").state_dict(), "weights.pt")',
        )


def _read_checkpoint(context: ModelContext) -> Any:
    """Load the model's weights file onto the CPU without running its code, and return the content.

    A .safetensors file gives a dict of tensors. Any other file is read by `torch.load`, and each
    pickled object that PyTorch considers unsafe is replaced by a stub from `_choose_stub_class`.
    Raises InputError if the file cannot be loaded.
    """
    import torch

    path = get_model_path(context.model)
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        global_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stubs = [(_choose_stub_class(name), name) for name in global_names]
        with torch.serialization.safe_globals(stubs):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        cause = "cannot be loaded as plain weights, without running code"
        summary = summarise_error(error)
        if "weights" not in summary.lower():  # otherwise it only repeats `cause`
            cause += f" ({summary})"
        hint = (
            "If the file is truncated, copy it again. Otherwise save the weights with"
            f" {SAVE_STATE_DICT_CODE}."
        )
        raise build_file_error(context.name, context.model, cause, hint) from error


def _infer_input_dtype(module: Any, batch: Any) -> Any:
    """Return the NumPy dtype in which to pass input arrays such as `batch` to `module`.

    The result is int64 if `module` has an embedding layer and `batch` is an integer array with at
    most three axes, because the values are then assumed to be embedding indices. Otherwise the
    result is float64 if any parameter of `module` is float64, and float32 if none is.
    """
    import torch

    embedding_classes = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    has_embedding = any(isinstance(layer, embedding_classes) for layer in module.modules())
    if has_embedding and batch.dtype.kind in "iu" and batch.ndim <= 3:
        return np.int64
    has_float64_weights = any(weight.dtype == torch.float64 for weight in module.parameters())
    return np.float64 if has_float64_weights else np.float32


def _has_unscaled_input(context: ModelContext, module: Any, network: Network, batch: Any) -> bool:
    """Return whether `batch` appears to reach the first linear or convolutional layer unscaled.

    `network`, which wraps the PyTorch `module`, is run on `batch`. The result is True if the
    largest input value of the first such layer to run equals the largest value in `batch`. The
    result is False if no such layer runs. This is the first forward pass of `network`, so a
    RuntimeError or IndexError from the pass is converted to InputError.
    """
    from torch import nn

    input_maxima: list[float] = []

    def record_maxima(layer: Any, inputs: tuple[Any, ...]) -> None:
        input_maxima.extend(float(tensor.max()) for tensor in inputs)

    hooks = [
        layer.register_forward_pre_hook(record_maxima)
        for layer in module.modules()
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
    ]
    try:
        network.forward(batch)
    except (RuntimeError, IndexError) as error:
        raise _build_forward_error(context, batch.shape[1:], error) from error
    finally:
        for hook in hooks:
            hook.remove()
    return bool(input_maxima) and input_maxima[0] == batch.max()


def _build_forward_error(
    context: ModelContext, row_shape: tuple[int, ...], error: Exception
) -> InputError:
    """Return an InputError that reports `error`, which the model raised in a forward pass.

    `row_shape` is the shape of one input row. The hint suggests setting `preprocess`. If the rows
    look like images whose channel axis is not first, and `channels_first` is not set, the hint
    suggests that option too.
    """
    hint = f"Set models.{context.name}.preprocess to the preprocessing used in training."
    axes = infer_image_axes(row_shape)
    if axes and axes.channels != 0 and not context.preprocess_steps.channels_first:
        hint += " For images, PyTorch needs `channels_first: true`."
    cause = f"fails on rows of shape {row_shape} ({summarise_error(error)})"
    return context.build_error(cause, hint)


LOADER = TorchWeightsLoader()
