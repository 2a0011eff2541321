"""The base loader and the graph tracing for Keras files and SavedModel directories."""

from collections.abc import Callable
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from rocflow.models.base import InputSpec, ModelContext
from rocflow.models.inputs import BatchLoader
from rocflow.models.networks.backends import (
    UNLIMITED_BATCH_SIZE,
    Network,
    NetworkInterface,
    NetworkLoader,
)
from rocflow.models.networks.openvino_graph import VOCABULARY_HINT
from rocflow.models.outputs import choose_head


class TensorFlowLoader(NetworkLoader):
    """Base loader for the formats that run in TensorFlow."""

    environment = "keras"

    def import_tensorflow(self, context: ModelContext) -> Any:
        """Import and return TensorFlow, after disabling its reduced-precision TF32 arithmetic."""
        import tensorflow as tf

        tf.config.experimental.enable_tensor_float_32_execution(False)
        return tf

    def has_gpu(self, context: ModelContext) -> bool:
        return bool(self.import_tensorflow(context).config.list_physical_devices("GPU"))


def get_input_signature(tensor: Any) -> tuple[int | None, InputSpec]:
    """Return the batch size and the `InputSpec` that a TensorFlow model's input declares.

    `tensor` is the symbolic tensor or `tf.TensorSpec` of that input. The batch size is None unless
    the first axis has a fixed length. The `InputSpec` has the dtype and the shape of one row, and
    requires finite values. Its shape is None if `tensor` is a scalar or has an unknown rank.
    """
    import tensorflow as tf

    dtype = tf.as_dtype(tensor.dtype).as_numpy_dtype
    shape = tf.TensorShape(tensor.shape)
    if not shape.rank:
        return None, InputSpec(dtype=dtype, requires_finite=True)
    fixed_batch_size, *row_shape = shape.as_list()
    return fixed_batch_size, InputSpec(shape=tuple(row_shape), dtype=dtype, requires_finite=True)


def trace_network(
    context: ModelContext,
    compute_outputs: Callable[[Any], dict[Any, Any]],
    fixed_batch_size: int | None,
    declared_spec: InputSpec,
    lacks_input_scaling: bool = False,
) -> Network:
    """Trace a TensorFlow model into a graph, and return a `Network` that runs the graph.

    `compute_outputs` maps a batch tensor to a dict of the model's output tensors, keyed by name or
    by index. The graph returns only the output that `choose_head` selects. `declared_spec` has the
    dtype and row shape that the model declares; the graph is traced for the shape of the first
    validation row after preprocessing. `fixed_batch_size` is the row count that the model requires,
    or None if any count is allowed. `lacks_input_scaling` is true if the model applies its first
    weights to unscaled input, and is stored in the result's `interface`.
    """
    import tensorflow as tf

    def compute_head(batch: Any) -> Any:
        outputs = compute_outputs(batch)
        placeholders = {key: _make_placeholder(tensor) for key, tensor in outputs.items()}
        return outputs[choose_head(context, placeholders)]

    first_row_batch = BatchLoader(context, declared_spec, context.x)(
        context.split.validation_indices[:1]
    )
    row_shape = first_row_batch.shape[1:]
    signature = tf.TensorSpec((fixed_batch_size, *row_shape), declared_spec.dtype)
    graph = tf.function(compute_head, autograph=False).get_concrete_function(signature)
    graph.owner = compute_outputs  # a concrete function has only weak references to its variables

    def score_batch(batch: NDArray[Any]) -> NDArray[Any]:
        try:
            return np.asarray(graph(batch))
        except tf.errors.InvalidArgumentError as error:
            range_errors = [line for line in error.message.splitlines() if "is not in" in line]
            if not range_errors:
                raise
            raise context.build_error(
                "has an embedding table, but `x` produces a token index outside that table"
                f" ({range_errors[0].strip()})",
                VOCABULARY_HINT,
            ) from None

    batch_size_range = (1, UNLIMITED_BATCH_SIZE)
    if fixed_batch_size:
        batch_size_range = (fixed_batch_size, fixed_batch_size)
    interface = NetworkInterface(
        input_spec=InputSpec(shape=row_shape, dtype=declared_spec.dtype, requires_finite=True),
        batch_size_range=batch_size_range,
        lacks_input_scaling=lacks_input_scaling,
    )
    return Network(
        forward=score_batch,
        to_openvino=lambda example_batch: _convert_to_openvino(graph),
        interface=interface,
    )


def _make_placeholder(tensor: Any) -> NDArray[Any]:
    """Return a NumPy array with no rows that represents the output `tensor` for `choose_head`.

    The axes after the first have the lengths of the symbolic `tensor`, with 2 for any unknown
    length. The dtype is float if `tensor` is floating-point, and int otherwise.
    """
    row_shape = [length or 2 for length in tensor.shape[1:]]  # an unknown length may exceed 1
    return np.empty([0, *row_shape], float if tensor.dtype.is_floating else int)


def _convert_to_openvino(graph: Any) -> Any:
    """Convert the TensorFlow concrete function `graph` to an `openvino.Model`."""
    import openvino as ov
    from openvino.frontend.tensorflow.node_decoder import TFGraphNodeDecoder as Decoder

    # Without a cache, OpenVINO scans all the variables a dozen times for each one, which takes
    # most of a conversion's time. It has no option for this.
    with patch.object(Decoder, "get_variable", staticmethod(cache(Decoder.get_variable))):
        return ov.convert_model(graph)
