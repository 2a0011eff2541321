"""Loader for .pt2 programs that `torch.export.save` wrote."""

import json
import pickle
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from rocflow.config.schema import ModelConfig
from rocflow.errors import InputError
from rocflow.io.files import translate_parse_errors
from rocflow.models.base import (
    InputSpec,
    ModelArtifact,
    ModelContext,
    build_file_error,
    build_multiple_inputs_error,
    build_untrusted_error,
    get_model_path,
    summarise_error,
)
from rocflow.models.inputs import BatchLoader
from rocflow.models.networks.backends import UNLIMITED_BATCH_SIZE, Network, NetworkInterface
from rocflow.models.networks.input_scaling import get_fx_operator_type, has_unscaled_fx_input
from rocflow.models.networks.pytorch import PyTorchLoader, configure_device, wrap_module
from rocflow.models.outputs import select_output

_TRUST_ALTERNATIVE = "export it again with plain tensors as its weights and example inputs"
_EXPORT_CODE = "torch.export.save(torch.export.export(model.cpu().eval(), (batch.cpu(),)), file)"
_SHAPE_EXPRESSION_PATTERN = re.compile(r'"expr_str": *("(?:[^"\\]|\\.)*")')
# Symbols, numbers and calls of SymPy classes, which is all that PyTorch writes in an expression.
_SAFE_EXPRESSION_PATTERN = re.compile(
    r"(?:'[\w.+-]*'|[A-Z]\w*+|[a-z]+=|[a-z]\d+\b|oo|\d[\d.]*+|[-+*/(), ])*+"
)
# Conditions on the shapes of inputs, such as (L['x'].size()[1] % 2) == 0.
_SAFE_GUARD_PATTERN = re.compile(
    r"(?:L(?:\[(?:'\w+'|\d+)\])++\.(?:size|stride)\(\)\[\d+\]|\b(?:and|or|not|min|max|abs|True|False)\b"
    r"|\bmath\.(?:floor|ceil|trunc|sqrt)\b|\d[\d.]*+|[-+*/%(),<>=! ])*+"
)
_CUDA_DEVICE_PATTERN = re.compile(rb'"type": *"cuda"')


class TorchExportLoader(PyTorchLoader):
    """Loads a .pt2 archive, which contains both the graph and the weights."""

    name = "torchexport"
    suffixes = (".pt2",)
    supported_options = ("head", "precision")

    def get_environment_variables(self, context: ModelContext) -> dict[str, str]:
        # Without this, example inputs that are not plain tensors are unpickled with no restriction.
        return {} if context.model.trust else {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"}

    def validate_file(self, model_name: str, model: ModelConfig) -> None:
        """Raise InputError if `model.file` is not a .pt2 archive that may be loaded.

        The file is rejected if it is not a readable ZIP archive, or if `torch.save` or TorchScript
        wrote it. Unless `model.trust` is true, the file is also rejected if
        `_iter_executable_content` finds anything in it that can execute code.
        """
        path = get_model_path(model)
        with translate_parse_errors(path, "a .pt2 file"), zipfile.ZipFile(path) as archive:
            if any(member.endswith("/data.pkl") for member in archive.namelist()):
                raise build_file_error(
                    model_name,
                    model,
                    "was saved by torch.save or TorchScript, not by torch.export.save",
                    f"Save the model with {_EXPORT_CODE}. If the file is a state_dict, change its"
                    f" suffix to .pt and set models.{model_name}.network to the model's class.",
                )
            if model.trust:
                return
            if content := next(_iter_executable_content(archive), None):
                cause = f"contains {content}"
                raise build_untrusted_error(model_name, model, cause, _TRUST_ALTERNATIVE)

    def build_artifact(self, context: ModelContext) -> ModelArtifact:
        if _is_gpu_export(context.model):  # conversion runs on the CPU, where it would not load
            return ModelArtifact("it was exported on a GPU", {})
        return super().build_artifact(context)

    def load_network(self, context: ModelContext, use_gpu: bool) -> Network:
        import torch
        from torch.export.passes import move_to_device_pass

        if not use_gpu and _is_gpu_export(context.model):
            cause = "was exported on a GPU, and cannot be loaded without one"
            hint = f"Export the model on the CPU with {_EXPORT_CODE}."
            raise build_file_error(context.name, context.model, cause, hint)
        device = configure_device(use_gpu)
        program = _load_program(context)
        input_names = program.graph_signature.user_inputs
        if len(input_names) != 1:
            raise build_multiple_inputs_error(context, len(input_names))
        input_node = next(node for node in program.graph.nodes if node.name == input_names[0])
        example = input_node.meta["val"]
        declared_spec = _get_input_spec(example)
        first_row_batch = BatchLoader(context, declared_spec, context.x)(
            context.split.validation_indices[:1]
        )
        input_tree = program.call_spec.in_spec
        if not program.example_inputs:  # without them, PyTorch does not check the input's shape
            program.example_inputs = input_tree.unflatten([torch.tensor(first_row_batch)])
        module = move_to_device_pass(program, device).module()

        def call_module(tensor: Any) -> Any:
            args, kwargs = input_tree.unflatten([tensor.to(example.dtype)])
            try:
                return select_output(context, module(*args, **kwargs), len(tensor))
            except AssertionError as error:
                raise build_file_error(
                    context.name,
                    context.model,
                    f"was not exported for the shape {tuple(tensor.shape)}"
                    f" ({summarise_error(error)})",
                    "Export the model with a batch of `x` as the example input, or set"
                    f" models.{context.name}.batch_size to the row count of the example input.",
                ) from None

        interface = NetworkInterface(
            input_spec=InputSpec(
                shape=first_row_batch.shape[1:], dtype=declared_spec.dtype, requires_finite=True
            ),
            batch_size_range=_get_batch_size_range(program, example.shape[0]),
            needs_full_batches=True,  # a guard may require, for example, an even row count
            lacks_input_scaling=has_unscaled_fx_input(input_node),
        )
        return wrap_module(context, module, call_module, device, interface)


def _is_gpu_export(model: ModelConfig) -> bool:
    """Return whether the .pt2 archive `model.file` was exported on a GPU.

    The result is True if any .json file in the archive refers to a device of type "cuda".
    """
    with zipfile.ZipFile(get_model_path(model)) as archive:
        members = [member for member in archive.namelist() if member.endswith(".json")]
        return any(_CUDA_DEVICE_PATTERN.search(archive.read(member)) for member in members)


def _iter_executable_content(archive: zipfile.ZipFile) -> Iterator[str]:
    """Yield a phrase for each file in the .pt2 `archive` that can execute code when loaded.

    The phrases are for an error message: "a compiled library", "a pickle", or "Python source in its
    shape expressions". Pickled example inputs are not reported;
    `TorchExportLoader.get_environment_variables` restricts how those are unpickled.
    """
    for member in archive.namelist():
        if "/aotinductor/" in member:
            yield "a compiled library"
        elif member.endswith(("weights_config.json", "constants_config.json")):
            payloads = json.loads(archive.read(member))["config"].values()
            if any(payload["use_pickle"] for payload in payloads):
                yield "a pickle"
        elif re.search(r"/(opaque|custom)_obj_", member):
            yield "a pickle"
        elif member.endswith(".json") and not _has_safe_shapes(json.loads(archive.read(member))):
            yield "Python source in its shape expressions"


def _has_safe_shapes(document: Any) -> bool:
    """Return whether the code strings in `document`, a parsed JSON file, are safe to evaluate.

    PyTorch evaluates two kinds of string in a .pt2 archive as Python code: symbolic shape
    expressions (the key "expr_str"), and conditions on input shapes (the key "guards_code"). Each
    expression must match `_SAFE_EXPRESSION_PATTERN`, and each condition must match
    `_SAFE_GUARD_PATTERN`. The result is True if `document` has no such strings.
    """
    # Serialising again normalises any escape sequences that would hide the key from the pattern.
    literals = _SHAPE_EXPRESSION_PATTERN.findall(json.dumps(document))
    expressions = {json.loads(literal) for literal in literals}
    guards = document.get("guards_code", ()) if isinstance(document, dict) else ()
    are_expressions_safe = all(map(_SAFE_EXPRESSION_PATTERN.fullmatch, expressions))
    return are_expressions_safe and all(map(_SAFE_GUARD_PATTERN.fullmatch, guards))


def _load_program(context: ModelContext) -> Any:
    """Load the model's .pt2 file, and return the `torch.export.ExportedProgram`.

    Raises InputError if PyTorch cannot load the file, or if the program has a dropout or batch
    normalisation operation that was exported in training mode.
    """
    import torch

    try:
        with get_model_path(context.model).open("rb") as file:
            program = torch.export.load(file)
    except InputError:
        raise
    except pickle.UnpicklingError:
        cause = "contains a pickle"
        raise build_untrusted_error(
            context.name, context.model, cause, _TRUST_ALTERNATIVE
        ) from None
    except Exception as error:
        cause = f"cannot be loaded by PyTorch {torch.__version__} ({summarise_error(error)})"
        hint = f"Export the model again in that version with {_EXPORT_CODE}."
        raise build_file_error(context.name, context.model, cause, hint) from error
    for node in program.graph.nodes:
        if _is_in_training_mode(node):
            cause = f"was exported in training mode, with {get_fx_operator_type(node)} active"
            hint = f"Export the model in evaluation mode with {_EXPORT_CODE}."
            raise build_file_error(context.name, context.model, cause, hint)
    return program


def _is_in_training_mode(node: Any) -> bool:
    """Return whether the torch.fx `node` is dropout or batch normalisation in training mode.

    The result is False for dropout with probability 0, and for batch normalisation without a
    running mean.
    """
    if not re.search("dropout|batch_norm", get_fx_operator_type(node)):
        return False
    names = [argument.name for argument in node.target._schema.arguments]
    arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
    is_dropout_active = arguments.get("train") and arguments["p"]
    # Instance and group normalisation are exported as batch normalisation with no running mean.
    is_batch_norm_training = arguments.get("training") and arguments.get("running_mean")
    return bool(is_dropout_active or is_batch_norm_training)


def _get_input_spec(example: Any) -> InputSpec:
    """Return an `InputSpec` with the row shape and NumPy dtype of the tensor `example`.

    `example` is the symbolic tensor that an exported program records for its input. The row shape
    omits the batch axis, and has None for each dynamic axis. bfloat16 is mapped to float32.
    """
    import torch

    # NumPy has no bfloat16.
    torch_dtype = torch.float32 if example.dtype == torch.bfloat16 else example.dtype
    return InputSpec(
        shape=tuple(length if isinstance(length, int) else None for length in example.shape[1:]),
        dtype=torch.empty(0, dtype=torch_dtype).numpy().dtype,
    )


def _get_batch_size_range(program: Any, batch_dimension: Any) -> tuple[int, int]:
    """Return the smallest and largest batch size, inclusive, that the exported `program` accepts.

    `batch_dimension` is the length of the first axis of the program's input. If that length is an
    int, both results equal it. If the length is symbolic, the results are its bounds in
    `program.range_constraints`, clamped to the range from 1 to `UNLIMITED_BATCH_SIZE`.
    """
    if isinstance(batch_dimension, int):
        return batch_dimension, batch_dimension
    bounds = program.range_constraints[batch_dimension.node.expr]
    return max(1, int(bounds.lower)), int(min(bounds.upper, UNLIMITED_BATCH_SIZE))


LOADER = TorchExportLoader()
