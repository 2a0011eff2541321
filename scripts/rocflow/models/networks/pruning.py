"""Removes from an OpenVINO graph the work on tokens that the classifier discards.

BERT, ViT and their relatives classify from the first token. The operations after the last attention
treat each token separately, so they need to run on that token alone.
"""

from typing import Any

import numpy as np

_ELEMENTWISE_TYPES = ("Add", "Gelu", "Multiply", "Relu", "Swish", "Tanh")
_RANK = 3  # rows, tokens, features
_TOKEN_AXIS = 1


def prune_unused_tokens(model: Any) -> None:
    """Modify the OpenVINO `model` in place so that its last layers compute only the first token.

    Transformer classifiers such as BERT read only the first token of their final activations. Where
    the preceding operations process each token independently, and nothing else reads their results,
    their inputs are reduced to the first token. The scores are mathematically unchanged. A model
    without this structure is not modified.
    """
    from openvino import opset13

    # Names of the nodes that read only the first token of their inputs. Consumers come first.
    first_token_readers: set[str] = set()
    pruned_nodes: dict[str, Any] = {}
    for node in reversed(model.get_ordered_ops()):
        if _is_first_token_gather(node):
            first_token_readers.add(node.get_name())
        elif _is_tokenwise(node) and _get_consumer_names(node) <= first_token_readers:
            first_token_readers.add(node.get_name())
            pruned_nodes[node.get_name()] = node

    for node in pruned_nodes.values():
        for node_input in node.inputs():
            source = node_input.get_source_output()
            if _get_rank(source) == _RANK and source.get_node().get_name() not in pruned_nodes:
                first_token = opset13.gather(source, np.array([0]), np.array(_TOKEN_AXIS))
                node_input.replace_source_output(first_token.output(0))
    model.validate_nodes_and_infer_types()


def _is_first_token_gather(node: Any) -> bool:
    """Return whether the OpenVINO `node` is a Gather of index 0 on axis 1 of a 3-D tensor.

    For activations of shape (rows, tokens, features), such a node selects the first token.
    """
    if node.get_type_name() != "Gather":
        return False
    data, indices, axis = node.input_values()
    return (
        _get_rank(data) == _RANK
        and _get_constant(indices) == [0]
        and _get_constant(axis) == [_TOKEN_AXIS]
    )


def _is_tokenwise(node: Any) -> bool:
    """Return whether the OpenVINO `node` is known to process each token independently.

    `node` must have one output, of shape (rows, tokens, features). The recognised operations are
    those in `_ELEMENTWISE_TYPES`, normalisation over the feature axis, and multiplication by a 2-D
    matrix. The result is False for any other operation.
    """
    if node.get_output_size() != 1 or _get_rank(node.output(0)) != _RANK:
        return False
    inputs = node.input_values()
    if node.get_type_name() in _ELEMENTWISE_TYPES:
        return all(_get_rank(value) in (0, 1, _RANK) for value in inputs)
    if node.get_type_name() == "MVN":
        return _get_constant(inputs[1]) in ([-1], [_RANK - 1])
    if node.get_type_name() == "MatMul":
        return _get_rank(inputs[1]) == 2 and not node.get_attributes()["transpose_a"]
    return False


def _get_consumer_names(node: Any) -> set[str]:
    return {target.get_node().get_name() for target in node.output(0).get_target_inputs()}


def _get_rank(value: Any) -> int | None:
    """Return the number of axes of `value`, an OpenVINO node's output, or None if it is unknown."""
    rank = value.get_partial_shape().rank
    return int(rank.get_length()) if rank.is_static else None


def _get_constant(value: Any) -> list[Any] | None:
    """Return the elements of the OpenVINO node output `value` as a flat list.

    Returns None if the node that produces `value` is not a Constant.
    """
    node = value.get_node()
    return list(node.get_vector()) if node.get_type_name() == "Constant" else None
