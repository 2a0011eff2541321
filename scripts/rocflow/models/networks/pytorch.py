"""The base loader and the OpenVINO export for PyTorch and Hugging Face models."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rocflow.models.base import Batch, ModelContext, summarise_error
from rocflow.models.networks.backends import (
    Network,
    NetworkInterface,
    NetworkLoader,
    NotConvertibleError,
)
from rocflow.models.networks.openvino_graph import VOCABULARY_HINT
from rocflow.models.networks.pruning import prune_unused_tokens

_MIN_TOKEN_COUNT = 3  # one token between two special tokens


@dataclass(frozen=True)
class TokenInput:
    """The input of a network whose batches vary in row count and token count."""

    example_batch: Batch  # if it has one row, then so has every batch
    max_token_count: int | None


class PyTorchLoader(NetworkLoader):
    """Base loader for the formats that run in PyTorch."""

    engine = "torch"
    framework_name = "PyTorch"
    environment = "torch"
    required_modules: tuple[str, ...] = ("torch",)

    def has_gpu(self, context: ModelContext) -> bool:
        import torch

        return bool(torch.cuda.is_available())


def configure_device(use_gpu: bool) -> str:
    """Configure PyTorch for reproducible scores, and return "cuda" if `use_gpu`, or else "cpu".

    For the whole process, each CPU operation is limited to one thread, and cuDNN's
    reduced-precision TF32 arithmetic is disabled.
    """
    import torch

    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    return "cuda" if use_gpu else "cpu"


def wrap_module(
    context: ModelContext,
    module: Any,
    call_module: Callable[..., Any],
    device: str,
    interface: NetworkInterface,
    token_input: TokenInput | None = None,
) -> Network:
    """Return a `Network` that scores batches with a PyTorch `module` and converts it to OpenVINO.

    `call_module` takes one tensor for each array of a batch, runs `module`, and returns the scores.
    The tensors are created on `device`, which is "cpu" or "cuda". `interface` describes the
    accepted inputs, and is stored in the result. `token_input` is given for a text model, whose
    batches vary in shape. If it is None, the converted graph accepts only the shape of the example
    batch passed to `Network.to_openvino`. Gradients are disabled for the parameters of `module`.
    """
    import torch

    module.requires_grad_(False)

    def to_tensors(batch: Batch) -> tuple[Any, ...]:
        arrays = batch if isinstance(batch, tuple) else (batch,)
        return tuple(torch.tensor(array, device=device) for array in arrays)

    def score_batch(batch: Batch) -> Any:
        try:
            with torch.no_grad():  # tensors that a module caches in inference_mode break the export
                return call_module(*to_tensors(batch))
        except IndexError as error:
            if "index out of range in self" not in str(error):  # the message of nn.Embedding
                raise
            values = batch[0] if isinstance(batch, tuple) else batch
            raise context.build_error(
                "has an embedding table, but `x` produces a token index outside that table: a batch"
                f" has values from {values.min()} to {values.max()}",
                VOCABULARY_HINT,
            ) from None

    class ExportWrapper(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.module = module

        def forward(self, inputs: tuple[Any, ...]) -> Any:
            return call_module(*inputs)

    def to_openvino(example_batch: Batch) -> Any:
        import openvino as ov

        inputs = to_tensors(token_input.example_batch if token_input else example_batch)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            model = ov.convert_model(_export_program(ExportWrapper(), inputs, token_input))
        prune_unused_tokens(model)
        return model

    return Network(forward=score_batch, to_openvino=to_openvino, interface=interface)


def _export_program(module: Any, inputs: tuple[Any, ...], token_input: TokenInput | None) -> Any:
    """Trace `module(inputs)` with `torch.export`, and return the `ExportedProgram`.

    If `token_input` is None, all the shapes are static. Otherwise axis 1 of each input, the token
    count, is dynamic up to `token_input.max_token_count`. Axis 0, the row count, is then dynamic
    too if `inputs` has more than one row. Raises NotConvertibleError if tracing fails, for example
    because the code branches on tensor values.
    """
    import torch
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    dynamic_shapes = None
    if token_input:
        axes = {
            1: torch.export.Dim("tokens", min=_MIN_TOKEN_COUNT, max=token_input.max_token_count)
        }
        if len(inputs[0]) > 1:
            axes[0] = torch.export.Dim("rows")
        dynamic_shapes = {"inputs": (axes,) * len(inputs)}
    try:
        return torch.export.export(module, (inputs,), dynamic_shapes=dynamic_shapes)
    except GuardOnDataDependentSymNode as error:
        raise NotConvertibleError("the network's code branches on the values of tensors") from error
    except Exception as error:
        cause = summarise_error(error)
        raise NotConvertibleError(f"torch.export cannot trace the network ({cause})") from error
