"""Serialises and runs OpenVINO graphs, which need neither TensorFlow nor PyTorch."""

import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.models.base import Batch, ModelContext

VOCABULARY_HINT = "Encode `x` with the vocabulary that the model was trained with."
_PRECISION_HINTS = {"float32": "f32", "bfloat16": "bf16"}


@dataclass(frozen=True)
class OpenVinoGraph:
    """A network in OpenVINO's intermediate representation, which can be pickled.

    Its first output is the scores. Each further output is the ids for one embedding table.
    """

    topology: bytes  # the XML file
    weights: bytes  # float32
    table_sizes: tuple[int, ...]  # the row count of each embedding table
    has_float_ids: bool  # whether it casts floating-point inputs to integers
    has_sigmoid_output: bool


def serialize_graph(model: Any) -> OpenVinoGraph:
    """Serialise `model`, an `openvino.Model`, and return it as a picklable `OpenVinoGraph`.

    The first output of `model`, the scores, is kept. An output is added for each embedding lookup,
    and contains the indices that the lookup reads, so that `compile_graph` can detect out-of-range
    indices.
    """
    import openvino as ov

    scores = model.get_results()[0].input_value(0)
    dependent_nodes = _find_input_dependent_nodes(model)
    # For an id outside an embedding table OpenVINO returns zeros, where the frameworks raise an
    # error. So the ids become outputs, which `compile_graph` validates.
    outputs = [scores]
    table_sizes = []
    for node in dependent_nodes.values():
        if table_size := _get_embedding_table_size(node, dependent_nodes):
            outputs.append(node.input_value(1))
            table_sizes.append(table_size)
    with tempfile.TemporaryDirectory() as directory:
        xml_path = Path(directory, "network.xml")
        extended_model = ov.Model(outputs, model.get_sinks(), model.get_parameters())
        ov.save_model(extended_model, xml_path, compress_to_fp16=False)
        return OpenVinoGraph(
            topology=xml_path.read_bytes(),
            weights=xml_path.with_suffix(".bin").read_bytes(),
            table_sizes=tuple(table_sizes),
            has_float_ids=any(map(_is_float_to_integer_cast, dependent_nodes.values())),
            has_sigmoid_output=scores.get_node().get_type_name() == "Sigmoid",
        )


def _find_input_dependent_nodes(model: Any) -> dict[str, Any]:
    """Return the nodes of the OpenVINO `model` that depend on input values, keyed by node name.

    The input nodes themselves are included. Nodes that depend only on constants or on the shape of
    an input are excluded.
    """
    nodes = {}
    for node in model.get_ordered_ops():
        node_type = node.get_type_name()
        is_dependent = any(value.get_node().get_name() in nodes for value in node.input_values())
        if node_type == "Parameter" or (is_dependent and node_type != "ShapeOf"):
            nodes[node.get_name()] = node
    return nodes


def _get_embedding_table_size(node: Any, dependent_nodes: dict[str, Any]) -> int | None:
    """Return the number of entries in the embedding table that the OpenVINO `node` reads.

    `dependent_nodes` has, by name, the nodes that depend on the model's input values. Returns None
    unless `node` is an embedding lookup: a Gather along a constant axis, from a tensor that has a
    static shape and does not come from any of `dependent_nodes`.
    """
    if node.get_type_name() != "Gather":
        return None
    table, _, axis = node.input_values()
    axis_node = axis.get_node()
    if table.get_node().get_name() in dependent_nodes or axis_node.get_type_name() != "Constant":
        return None
    if table.get_partial_shape().is_dynamic:
        return None
    axis_index = int(axis_node.get_vector()[0])
    return int(list(table.get_shape())[axis_index])


def _is_float_to_integer_cast(node: Any) -> bool:
    if node.get_type_name() not in ("Convert", "ConvertLike"):
        return False
    return bool(
        node.get_input_element_type(0).is_real() and node.get_element_type().is_integral_number()
    )


def has_bfloat16() -> bool:
    """Return whether OpenVINO reports that this CPU supports bfloat16."""
    import openvino as ov

    return "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def compile_graph(
    context: ModelContext, graph: OpenVinoGraph, batch_shape: tuple[int, ...] | None, precision: str
) -> Callable[[Batch], NDArray[Any]]:
    """Compile `graph` for the CPU, and return a thread-safe function from a batch to its scores.

    `precision` is "float32" or "bfloat16". If `batch_shape` is given, every batch must have exactly
    that shape, including the row axis. If `batch_shape` is None, the graph keeps the input shapes
    that it was converted with, which may be dynamic. The returned function raises InputError if a
    batch produces an index that is out of range for an embedding table.
    """
    import openvino as ov

    core = ov.Core()
    weights = ov.Tensor(np.frombuffer(graph.weights, np.uint8).copy())
    model = core.read_model(graph.topology, weights)
    if batch_shape:
        model.reshape(list(batch_shape))
    settings = {
        # By default, OpenVINO uses bfloat16 on every CPU that supports it.
        "INFERENCE_PRECISION_HINT": _PRECISION_HINTS[precision],
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "INFERENCE_NUM_THREADS": context.thread_count,
        "NUM_STREAMS": context.thread_count,
        "ENABLE_CPU_PINNING": False,  # otherwise all jobs pin themselves to the same cores
    }
    compiled_model = core.compile_model(model, "CPU", settings)
    thread_state = threading.local()

    def score_batch(batch: Batch) -> NDArray[Any]:
        if not hasattr(thread_state, "request"):
            thread_state.request = compiled_model.create_infer_request()
        scores, *table_ids = thread_state.request.infer(batch, share_inputs=True).to_tuple()
        for ids, table_size in zip(table_ids, graph.table_sizes, strict=True):
            invalid_ids = ids[(ids < 0) | (ids >= table_size)]
            if len(invalid_ids):
                raise context.build_error(
                    f"has an embedding table of {table_size:,} rows, but `x` produces the"
                    f" token index {invalid_ids[0]}, outside the range 0 to {table_size - 1}",
                    VOCABULARY_HINT,
                )
        return np.asarray(scores)

    return score_batch
