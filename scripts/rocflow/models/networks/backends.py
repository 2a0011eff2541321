"""Selects the inference backend of a neural network: OpenVINO, or its native framework.

The convert step translates the network and verifies the result on sample rows. The predict step
uses the framework on a GPU or if the conversion was rejected, and OpenVINO otherwise.

The reason for a rejection is stored in the version, as `why_<engine>`.
"""

import ctypes
import os
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.models.base import (
    Batch,
    InputSpec,
    ModelArtifact,
    ModelContext,
    ModelLoader,
    Scorer,
    summarise_error,
)
from rocflow.models.inputs import BatchLoader, choose_batch_size, compute_rows_per_batch
from rocflow.models.networks import openvino_graph
from rocflow.models.networks.openvino_graph import OpenVinoGraph
from rocflow.models.outputs import compute_scores
from rocflow.parallel import make_chunks, map_parallel
from rocflow.records import FloatArray, IntArray
from rocflow.stats.midranks import compute_midranks

MAX_RELATIVE_DIFFERENCE = 1e-4  # between the backends' scores, relative to the largest score
MAX_RANK_SHIFT = 1e-3  # mean change in rank, as a fraction of the row count
SIGMOID_SATURATION_THRESHOLD = 1 - 1e-6  # float32 has 16 values from here to 1
SAMPLE_TEXT_COUNT = 7
UNLIMITED_BATCH_SIZE = 2**31

# Limits on a default batch: the number of input values, and the number of rows.
_GPU_BATCH_LIMITS = (2**24, 256)
_CPU_BATCH_LIMITS = (2**20, 256)
_OPENVINO_BATCH_LIMITS = (2**16, 128)
_MIN_SAMPLE_ROW_COUNT = 4
_BFLOAT16_BATCH_TOLERANCE = 0.05
_BFLOAT16_UNSUPPORTED = "needs OpenVINO on a CPU that supports it"


@dataclass(frozen=True, kw_only=True)
class NetworkInterface:
    """The input requirements of a network, which are the same for every backend."""

    input_spec: InputSpec  # with the complete shape of a row, or no shape if it varies
    batch_size_range: tuple[int, int] = (1, UNLIMITED_BATCH_SIZE)  # inclusive
    needs_full_batches: bool = False  # whether every batch must have the same row count
    lacks_input_scaling: bool = False


@dataclass(frozen=True, kw_only=True)
class Network:
    """A network that is loaded in its native framework."""

    forward: Callable[[Batch], Any]  # returns the one output to evaluate
    to_openvino: Callable[[Batch], Any]  # converts the network, given an example batch
    interface: NetworkInterface
    runtime_info: dict[str, Any] = field(default_factory=dict)


class NotConvertibleError(Exception):
    """OpenVINO cannot replace the framework. The message is a clause that follows "because"."""


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """The output of the convert step: an OpenVINO graph, and the sample that verified it."""

    graph: OpenVinoGraph
    interface: NetworkInterface
    sample_batch: NDArray[Any]  # preprocessed rows of x
    expected_scores: FloatArray  # from the native framework


class NetworkLoader(ModelLoader):
    """Base loader that runs a network in OpenVINO if that reproduces the framework's scores."""

    build_step = "convert"
    optional_modules: tuple[str, ...] = ("openvino",)
    engine: str  # the framework's identifier in `runtime_info`
    framework_name: str  # its name in messages

    @abstractmethod
    def load_network(self, context: ModelContext, use_gpu: bool) -> Network:
        """Load the model in its native framework, on the GPU if `use_gpu` is true."""

    @abstractmethod
    def has_gpu(self, context: ModelContext) -> bool:
        """Return whether the framework can use a GPU on this machine."""

    def adapt_scorer(self, context: ModelContext, scorer: Scorer) -> Scorer:
        """Return `scorer` with any preprocessing and postprocessing that the model format needs.

        This hook is called for the scorers of both OpenVINO and the native framework. The base
        implementation returns `scorer` unchanged.
        """
        return scorer

    def build_artifact(self, context: ModelContext) -> ModelArtifact:
        """Try to convert the network to OpenVINO, and return the result as a `ModelArtifact`.

        The conversion is verified by comparing its scores with the native framework's on a sample
        of validation rows. If it passes, the artifact's `state` is a `Conversion`. If OpenVINO is
        not installed, or the conversion or verification fails, `state` is a string that gives the
        reason. Before loading the network, this method hides all GPUs by clearing
        CUDA_VISIBLE_DEVICES.
        """
        if not find_spec("openvino"):
            return ModelArtifact("OpenVINO is not installed", {})
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the node that predicts may have no GPU
        network = self.load_network(context, use_gpu=False)
        native_scorer = self._build_native_scorer(context, network, use_gpu=False)
        row_indices = _select_sample_rows(context, native_scorer)
        sample_batch = BatchLoader(context, native_scorer.input_spec, context.x)(row_indices)
        expected_scores = _score_sample(context, native_scorer, sample_batch)
        runtime_info = network.runtime_info | {"checked_rows": len(row_indices)}
        batch_size = _choose_batch_size(context, network.interface, _OPENVINO_BATCH_LIMITS)
        try:
            example_batch = sample_batch[np.arange(batch_size) % len(sample_batch)]
            conversion = Conversion(
                graph=openvino_graph.serialize_graph(network.to_openvino(example_batch)),
                interface=network.interface,
                sample_batch=sample_batch,
                expected_scores=expected_scores,
            )
            max_difference = self._verify_conversion(context, conversion)
        except Exception as error:
            return ModelArtifact(_describe_conversion_error(error), runtime_info)
        runtime_info[f"difference_from_{self.engine}"] = max_difference
        return ModelArtifact(conversion, runtime_info)

    def load_scorer(self, context: ModelContext, state: Conversion | str) -> Scorer:
        """Return a `Scorer` that runs the network in OpenVINO or in its native framework.

        `state` comes from `build_artifact`: a `Conversion`, or a string that says why there is
        none. If the native framework can use a GPU, the network runs on that GPU. Otherwise the
        network runs on the CPU: in OpenVINO if `state` is a `Conversion`, or else in the native
        framework, with the string in a note on the scorer.
        """
        use_gpu = _has_cuda() and self.has_gpu(context)
        if not use_gpu and isinstance(state, Conversion):
            return self._load_conversion(context, state)
        scorer = self._build_native_scorer(context, self.load_network(context, use_gpu), use_gpu)
        if not use_gpu:
            note = f"{self.framework_name} runs this model, because {state}."
            scorer = scorer.with_note(note, **{f"why_{self.engine}": state})
        return _add_float32_fallback_note(context, scorer, _BFLOAT16_UNSUPPORTED)

    def _verify_conversion(self, context: ModelContext, conversion: Conversion) -> float:
        """Check OpenVINO's scores against the native framework's; return the largest difference.

        The scores are computed on `conversion.sample_batch`, and the returned difference is
        absolute. Raises NotConvertibleError in three cases. First, the difference exceeds
        `MAX_RELATIVE_DIFFERENCE` times the largest absolute native score. Second, the graph ends in
        a sigmoid and a native score exceeds `SIGMOID_SATURATION_THRESHOLD`. Third, the mean
        absolute change in the ranks of the distinct rows exceeds `MAX_RANK_SHIFT` times their
        count.
        """
        scorer = self._build_openvino_scorer(context, conversion, "float32")
        scores = _score_sample(context, scorer, conversion.sample_batch)
        expected = conversion.expected_scores
        difference = float(np.abs(scores - expected).max())
        # The comparison is negated so that NaN fails it.
        if not difference <= MAX_RELATIVE_DIFFERENCE * np.abs(expected).max():
            raise NotConvertibleError(
                f"the scores of OpenVINO and {self.framework_name} differ by {difference:.2g}"
            )
        # An AUC depends only on the ranks, which can differ between nearly equal scores.
        if conversion.graph.has_sigmoid_output and expected.max() > SIGMOID_SATURATION_THRESHOLD:
            raise NotConvertibleError(
                "the network's sigmoid saturates, so OpenVINO's rounding would tie different rows"
            )
        # Duplicates are excluded, because the last bit of a score depends on the row's position.
        row_indices = _find_distinct_rows(conversion.sample_batch)
        rank_shifts = _compute_ranks(scores[row_indices]) - _compute_ranks(expected[row_indices])
        if np.abs(rank_shifts).mean() > MAX_RANK_SHIFT * len(row_indices):
            raise NotConvertibleError(
                f"OpenVINO ranks the sample rows in another order than {self.framework_name}"
            )
        return difference

    def _load_conversion(self, context: ModelContext, conversion: Conversion) -> Scorer:
        """Return a `Scorer` that runs the graph of `conversion` in OpenVINO.

        The scorer uses bfloat16 if the model's `precision` option requests it, the CPU supports it,
        and the graph does not cast floating-point inputs to integers. Otherwise the scorer uses
        float32. If bfloat16 was requested, a note on the scorer states either the largest change in
        the sample's scores or the reason for using float32.
        """
        has_float_ids = conversion.graph.has_float_ids
        is_bfloat16_requested = context.model.precision == "bfloat16"
        if is_bfloat16_requested and openvino_graph.has_bfloat16() and not has_float_ids:
            scorer = self._build_openvino_scorer(context, conversion, "bfloat16")
            scores = _score_sample(context, scorer, conversion.sample_batch)
            shift = float(np.abs(scores - conversion.expected_scores).max())
            note = f"bfloat16 changed the scores of {len(scores)} sample rows by up to {shift:.2g}."
            scorer = replace(scorer, batch_tolerance=_BFLOAT16_BATCH_TOLERANCE)
            return scorer.with_note(note, bfloat16_shift=shift)
        reason = _BFLOAT16_UNSUPPORTED
        if has_float_ids:
            reason = "would round the ids that this network receives as floats"
        scorer = self._build_openvino_scorer(context, conversion, "float32")
        return _add_float32_fallback_note(context, scorer, reason)

    def _build_native_scorer(
        self, context: ModelContext, network: Network, use_gpu: bool
    ) -> Scorer:
        """Return a `Scorer` that runs `network` in its native framework, such as PyTorch or Keras.

        `use_gpu` states whether `network` was loaded on a GPU, which determines the default batch
        size and whether batches may run in parallel. The result has been passed through
        `adapt_scorer`.
        """
        interface = network.interface
        limits = _GPU_BATCH_LIMITS if use_gpu else _CPU_BATCH_LIMITS
        batch_size = _choose_batch_size(context, interface, limits)
        min_batch_size, _ = interface.batch_size_range
        scorer = Scorer(
            score_batch=_label_output(context, network.forward),
            input_spec=interface.input_spec,
            batch_size=batch_size,
            min_batch_size=batch_size if interface.needs_full_batches else min_batch_size,
            is_thread_safe=not use_gpu,
            lacks_input_scaling=interface.lacks_input_scaling,
            runtime_info={
                "engine": self.engine,
                "device": "gpu" if use_gpu else "cpu",
                "precision": "float32",
            },
        )
        return self.adapt_scorer(context, scorer)

    def _build_openvino_scorer(
        self, context: ModelContext, conversion: Conversion, precision: str
    ) -> Scorer:
        """Compile `conversion.graph` for the CPU, and return a `Scorer` that runs it in OpenVINO.

        `precision` is "float32" or "bfloat16". The result has been passed through `adapt_scorer`.
        """
        interface = conversion.interface
        batch_size = _choose_batch_size(context, interface, _OPENVINO_BATCH_LIMITS)
        batch_shape = None
        if interface.input_spec.shape is not None:  # a graph with static shapes runs faster
            batch_shape = (batch_size, *conversion.sample_batch.shape[1:])
        forward = openvino_graph.compile_graph(context, conversion.graph, batch_shape, precision)
        scorer = Scorer(
            score_batch=_label_output(context, forward),
            input_spec=interface.input_spec,
            batch_size=batch_size,
            min_batch_size=batch_size if batch_shape else 1,
            is_thread_safe=True,
            lacks_input_scaling=interface.lacks_input_scaling,
            runtime_info={"engine": "openvino", "device": "cpu", "precision": precision},
        )
        return self.adapt_scorer(context, scorer)


def _select_sample_rows(context: ModelContext, scorer: Scorer) -> IntArray:
    """Return the indices of the validation rows on which to verify an OpenVINO conversion.

    The rows are evenly spaced over all the validation rows, because adjacent rows may all have the
    same class. For a text model, which has `scorer.partition_rows`, the rows are first sorted by
    length. The sample size is `SAMPLE_TEXT_COUNT` if `scorer` has no fixed row shape. Otherwise the
    size is the default CPU batch size, but at least `_MIN_SAMPLE_ROW_COUNT`. The size never exceeds
    the number of validation rows.
    """
    row_indices = context.split.validation_indices
    if scorer.partition_rows:
        # A trace may be valid for only some text lengths, so include the longest and the shortest.
        row_indices = row_indices[np.concatenate(scorer.partition_rows(row_indices))]
    row_shape = scorer.input_spec.shape
    if row_shape is None:
        sample_size = SAMPLE_TEXT_COUNT
    else:
        rows_per_batch = compute_rows_per_batch(row_shape, *_CPU_BATCH_LIMITS)
        sample_size = max(_MIN_SAMPLE_ROW_COUNT, rows_per_batch)
    positions = np.linspace(0, len(row_indices) - 1, min(sample_size, len(row_indices)))
    return row_indices[positions.astype(np.int64)]


def _label_output(context: ModelContext, forward: Callable[[Batch], Any]) -> Callable[[Batch], Any]:
    """Return a function that maps a batch to the dict `{context.model.head: forward(batch)}`.

    `head` is the config option that names which model output to evaluate, and may be None.
    `forward` already returns only that output. The dict lets `select_output` look up `head` again
    without failing.
    """
    return lambda batch: {context.model.head: forward(batch)}


def _choose_batch_size(
    context: ModelContext, interface: NetworkInterface, limits: tuple[int, int]
) -> int:
    """Return the number of rows in each batch for the network that `interface` describes.

    The model's `batch_size` option is used if it is set. Otherwise the size is a power of two
    computed from `limits`, which is (maximum number of array elements, maximum number of rows) for
    a batch. In both cases the result is clamped to `interface.batch_size_range`.
    """
    row_shape = interface.input_spec.shape
    if context.model.batch_size or row_shape is None:
        batch_size = choose_batch_size(context, *limits)
    else:
        batch_size = compute_rows_per_batch(row_shape, *limits)
    min_batch_size, max_batch_size = interface.batch_size_range
    return min(max(batch_size, min_batch_size), max_batch_size)


def _score_sample(context: ModelContext, scorer: Scorer, sample: NDArray[Any]) -> FloatArray:
    """Run `scorer` on `sample`, an array of preprocessed rows, and return the scores in row order.

    Batches of `scorer.batch_size` rows are scored in parallel, on up to `context.thread_count`
    threads.
    """
    batches = [sample[chunk] for chunk in make_chunks(len(sample), scorer.batch_size)]
    score_batch = partial(compute_scores, context, scorer)
    return np.concatenate(list(map_parallel(score_batch, batches, context.thread_count)))


def _find_distinct_rows(sample: NDArray[Any]) -> list[int]:
    """Return the index of the last occurrence of each distinct row of `sample`."""
    index_by_content: dict[Any, int] = {}
    for index, row in enumerate(sample.reshape(len(sample), -1)):
        content = tuple(row) if sample.dtype == object else row.tobytes()
        index_by_content[content] = index
    return list(index_by_content.values())


def _compute_ranks(scores: FloatArray) -> FloatArray:
    """Return the ascending rank of each value within its column of the 2-D array `scores`.

    `scores` has shape (rows, columns), and the result is transposed, with shape (columns, rows).
    Without ties, the ranks are 0.5, 1.5, 2.5 and so on. Tied values get the mean of their ranks.
    """
    return np.array([compute_midranks(column) for column in scores.T])


def _add_float32_fallback_note(context: ModelContext, scorer: Scorer, reason: str) -> Scorer:
    """Return `scorer` with a note that it runs in float32, if `precision` requests bfloat16.

    `reason` completes a sentence that starts with "bfloat16", as in "needs OpenVINO on a CPU that
    supports it". The runtime information `bfloat16_shift` is set to 0. If the model's `precision`
    option is not "bfloat16", `scorer` is returned unchanged.
    """
    if context.model.precision != "bfloat16":
        return scorer
    note = f"bfloat16 {reason}; the model ran in float32, so its scores are unchanged."
    return scorer.with_note(note, bfloat16_shift=0.0)


def _describe_conversion_error(error: Exception) -> str:
    """Return the reason why the conversion to OpenVINO raised `error`, to follow "because".

    For a NotConvertibleError, the result is its message. For any other exception, the result is
    "OpenVINO cannot run it", followed by one line of the exception's message in parentheses.
    """
    if isinstance(error, NotConvertibleError):
        return str(error)
    # OpenVINO's messages start with locations in its source code, and end with the cause.
    cause_lines = [line for line in str(error).splitlines() if "No conversion rule" in line]
    cause = cause_lines[-1].strip("- ") if cause_lines else summarise_error(error)
    return f"OpenVINO cannot run it ({cause})"


def _has_cuda() -> bool:
    """Return whether the CUDA driver library can be loaded and initialised on this machine.

    This test is much faster than importing PyTorch or TensorFlow to look for a GPU.
    """
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False
