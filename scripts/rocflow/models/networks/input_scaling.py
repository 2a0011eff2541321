"""Detects networks whose input reaches a weighted layer without being scaled first.

This is the model's half of the finding `unscaled-input`. The range of the input is not enough,
because raw pixels are correct for a network that starts with a scaling layer. A `torch.nn.Module`
has no graph to inspect, so `loaders/torch_weights.py` observes it with forward hooks instead.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _OperatorPatterns:
    """Patterns that classify the operator types of one model format."""

    value_preserving: str  # operators that rearrange or cast values, but do not scale them
    weighted: str

    def is_value_preserving(self, operator_type: str) -> bool:
        return re.fullmatch(self.value_preserving, operator_type) is not None

    def is_first_weighted(self, operator_types: Iterable[str]) -> bool:
        """Return whether the first item of `operator_types` that can scale values has weights.

        Items that match the pattern `value_preserving`, such as a reshape, are skipped. The result
        is whether the next item matches the pattern `weighted`, as a convolution or a dense layer
        does. The result is False if every item is skipped.
        """
        for operator_type in operator_types:
            if not self.is_value_preserving(operator_type):
                return re.fullmatch(self.weighted, operator_type) is not None
        return False


_KERAS_LAYERS = _OperatorPatterns(
    value_preserving=r"InputLayer|Reshape|Flatten|Permute|Dropout|Resizing|CenterCrop"
    r"|(ZeroPadding|Cropping)\dD|Random(Flip|Rotation|Zoom|Translation|Crop)",
    weighted=r"(Separable|Depthwise)?Conv\dD|Dense|LSTM|GRU|SimpleRNN",
)
_ONNX_OPERATORS = _OperatorPatterns(
    value_preserving="Cast|Flatten|Identity|Pad|Reshape|Squeeze|Transpose|Unsqueeze",
    weighted="Conv|Gemm|MatMul",
)
_ATEN_OPERATORS = _OperatorPatterns(
    value_preserving="flatten|view|reshape|permute|transpose|contiguous|to|unsqueeze",
    weighted="conv[123]d|convolution|linear|addmm",
)
_KERAS_MODEL_CLASSES = ("Model", "Functional", "Sequential")


def has_unscaled_keras_input(config: dict[str, Any]) -> bool:
    """Return whether a Keras model passes its input to a layer with weights without scaling it.

    `config` is the model's architecture in Keras's JSON form. Layers are examined in their listed
    order, skipping those that do not scale values, such as Reshape and Dropout. The result is True
    if the first remaining layer is convolutional, dense or recurrent.
    """
    return _KERAS_LAYERS.is_first_weighted(_iter_keras_layer_types(config))


def has_unscaled_onnx_input(graph: Any, input_name: str) -> bool:
    """Return whether the ONNX `graph` passes an input to Conv, Gemm or MatMul without scaling it.

    `input_name` is the name of that input. Only the first consumer of each value is followed, and
    operators that do not scale values, such as Cast and Reshape, are skipped.
    """
    return _ONNX_OPERATORS.is_first_weighted(_iter_onnx_operator_types(graph, input_name))


def has_unscaled_fx_input(node: Any) -> bool:
    """Return whether the output of the torch.fx `node` reaches a linear or convolution unscaled.

    The result is True if, on at least one path from `node` to such an operator, all intermediate
    operators only reshape, transpose or cast the values.
    """
    for consumer in node.users:
        operator_type = get_fx_operator_type(consumer)
        if _ATEN_OPERATORS.is_first_weighted([operator_type]):
            return True
        if _ATEN_OPERATORS.is_value_preserving(operator_type) and has_unscaled_fx_input(consumer):
            return True
    return False


def get_fx_operator_type(node: Any) -> str:
    """Return the name of the operator that the torch.fx `node` calls, without its overload.

    For example, the result is "conv2d" for aten.conv2d.default. The result is "" for a node that
    calls no function, such as an input.
    """
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def _iter_keras_layer_types(config: dict[str, Any]) -> Iterator[str]:
    """Yield the class name of each layer in `config`, the JSON form of a Keras model or layer.

    Layers are yielded in their listed order. A nested model is replaced by its own layers.
    """
    if config["class_name"] not in _KERAS_MODEL_CLASSES:
        yield str(config["class_name"])
        return
    layers = config["config"]
    if not isinstance(layers, list):
        layers = layers.get("layers", ())
    for layer in layers:
        yield from _iter_keras_layer_types(layer)


def _iter_onnx_operator_types(graph: Any, value_name: str) -> Iterator[str]:
    """Yield the type of each operator on one path through the ONNX `graph`.

    The path starts at the tensor named `value_name`. Each step takes the first node that reads the
    current tensor, ignoring Shape nodes, and continues from that node's first output.
    """
    for node in graph.node:
        if value_name in node.input and node.op_type != "Shape":
            yield node.op_type
            value_name = node.output[0]
