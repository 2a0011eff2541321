"""Loader for ONNX files, which run in ONNX Runtime."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from rocflow.config.schema import ModelConfig
from rocflow.data.score_columns import ColumnMetadata
from rocflow.formatting import quote_value
from rocflow.io.files import check_input_file, translate_parse_errors
from rocflow.io.names import format_label
from rocflow.models.base import (
    Batch,
    InputSpec,
    ModelContext,
    ModelLoader,
    Scorer,
    build_file_error,
    build_multiple_inputs_error,
    get_model_path,
    summarise_error,
)
from rocflow.models.estimators.column_types import ColumnType, ModelInputs
from rocflow.models.estimators.features import select_features_by_name
from rocflow.models.estimators.scorers import negate_detector_scores
from rocflow.models.inputs import choose_batch_size
from rocflow.models.loaders.onnx.classifier_outputs import (
    compute_decision_function,
    find_class_labels,
    has_margin_output,
    has_pairwise_output,
    unpack_zipmap,
)
from rocflow.models.loaders.onnx.external_data import iter_external_data_locations
from rocflow.models.networks.input_scaling import has_unscaled_onnx_input


class OnnxLoader(ModelLoader):
    """Loads an .onnx file: a neural network, or a classical model converted by skl2onnx."""

    name = "onnx"
    suffixes = (".onnx",)
    supported_options = ("head",)
    environment = "onnx"
    required_modules = ("onnxruntime",)

    def list_files(self, model: ModelConfig) -> dict[str, Path]:
        """Return the paths of the .onnx file `model.file` and of its external weight files.

        The key is "file" for the .onnx file, and "external_data/0", "external_data/1" and so on for
        the weight files. Raises InputError if any of the files is missing, empty or unreadable, or
        if the .onnx file is corrupt.
        """
        files = super().list_files(model)
        model_path = get_model_path(model)
        with translate_parse_errors(model_path, "an ONNX file"):
            locations = dict.fromkeys(iter_external_data_locations(model_path))
        for index, location in enumerate(locations):
            data_path = model_path.parent / location
            check_input_file(data_path)
            files[f"external_data/{index}"] = data_path
        return files

    def load_scorer(self, context: ModelContext, state: Any) -> Scorer:
        import onnx

        with translate_parse_errors(context.model.file, "an ONNX file"):
            graph = onnx.load(get_model_path(context.model), load_external_data=False).graph
        session = _create_session(context)
        inputs = session.get_inputs()
        output_names = [output.name for output in session.get_outputs()]
        element_types = {item.name: item.type.tensor_type.elem_type for item in graph.input}
        dtypes = [onnx.helper.tensor_dtype_to_np_dtype(element_types[item.name]) for item in inputs]
        input_shape = _get_static_shape(inputs[0])
        is_classical = any(node.domain == "ai.onnx.ml" for node in graph.node)
        is_on_cpu = session.get_providers()[0] == "CPUExecutionProvider"

        class_labels = None
        if is_classical and context.split.labels.codes.ndim == 1:
            class_labels = find_class_labels(graph)
        # A converted classifier has two outputs: the predicted labels, and the scores.
        has_margins = bool(class_labels) and len(output_names) == 2 and has_margin_output(graph)
        is_pairwise = has_margins and has_pairwise_output(graph)

        def score_batch(batch: Batch) -> dict[str, Any]:
            arrays = [batch] if len(inputs) == 1 else _split_columns(context, batch, inputs, dtypes)
            feed = {item.name: array for item, array in zip(inputs, arrays, strict=True)}
            outputs = [
                unpack_zipmap(item, class_labels) for item in session.run(output_names, feed)
            ]
            if has_margins and class_labels:
                predicted_labels, margins = outputs
                outputs[1] = compute_decision_function(
                    predicted_labels, margins, class_labels, is_pairwise
                )
            return dict(zip(output_names, outputs, strict=True))

        fixed_batch_size = _get_fixed_batch_size(graph, input_shape)
        max_value_count = 2**18 if is_on_cpu else 2**24
        max_row_count = 1024 if is_classical else 256
        column_names = None if class_labels is None else tuple(map(str, class_labels))
        scorer = Scorer(
            score_batch=score_batch,
            input_spec=InputSpec(
                shape=input_shape[1:] if input_shape else None,
                dtype=dtypes[0],
                uses_float64=is_classical,
                is_flat=is_classical and len(input_shape) == 2,
                requires_finite=not is_classical,
            ),
            columns=ColumnMetadata(column_names, decision_function=has_margins, last_class=True),
            batch_size=fixed_batch_size
            or choose_batch_size(context, max_value_count, max_row_count),
            min_batch_size=fixed_batch_size or 1,
            is_thread_safe=is_on_cpu,
            lacks_input_scaling=not is_classical and has_unscaled_onnx_input(graph, inputs[0].name),
            runtime_info={"engine": "onnxruntime", "device": "cpu" if is_on_cpu else "gpu"},
        )
        scorer = _adapt_table_inputs(context, scorer, graph, inputs, dtypes)
        # skl2onnx writes an outlier detector with these outputs and no class labels.
        if is_classical and not class_labels and output_names == ["label", "scores"]:
            return negate_detector_scores(_select_output(scorer, "scores"))
        return scorer


def _create_session(context: ModelContext) -> Any:
    """Load the model's ONNX file, and return an `InferenceSession` with one thread per operator.

    The session prefers the CUDA provider, with TF32 arithmetic disabled, if the installed ONNX
    Runtime has that provider. Otherwise the session uses the CPU. Raises InputError if ONNX Runtime
    cannot load the file.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # The providers are explicit, because the default list includes one that calls a cloud service.
    providers: list[Any] = ["CPUExecutionProvider"]
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        if hasattr(onnxruntime, "preload_dlls"):  # since 1.21
            onnxruntime.preload_dlls()  # needed to find the CUDA libraries that pip installed
        providers.insert(0, ("CUDAExecutionProvider", {"use_tf32": 0}))
    try:
        return onnxruntime.InferenceSession(get_model_path(context.model), options, providers)
    except Exception as error:
        raise build_file_error(
            context.name,
            context.model,
            f"cannot be loaded by ONNX Runtime {onnxruntime.__version__}"
            f" ({summarise_error(error)})",
            "If the file is incomplete, copy it again with its external data files. Otherwise"
            " export the model with the standard operators of an older opset.",
        ) from None


def _get_static_shape(session_input: Any) -> tuple[int | None, ...]:
    """Return the shape of `session_input`, an input of an ONNX Runtime session.

    The shape includes the batch axis, and has None for each axis without a fixed positive length.
    """
    return tuple(
        length if isinstance(length, int) and length > 0 else None for length in session_input.shape
    )


def _get_fixed_batch_size(graph: Any, input_shape: tuple[int | None, ...]) -> int | None:
    """Return the batch size that the ONNX `graph` requires, or None if any size is allowed.

    `input_shape` is the shape of the graph's first input, with None for dynamic axes. If its first
    axis is fixed, that length is returned. Otherwise the result is 1 if `graph` uses dynamic
    quantisation, because the rows of a batch would then affect each other's scores.
    """
    if input_shape and input_shape[0]:
        return input_shape[0]
    # Dynamic quantisation scales by the range of the batch, so rows would affect each other.
    if any(node.op_type == "DynamicQuantizeLinear" for node in graph.node):
        return 1
    return None


def _adapt_table_inputs(
    context: ModelContext, scorer: Scorer, graph: Any, inputs: list[Any], dtypes: list[Any]
) -> Scorer:
    """Return `scorer` adapted to an ONNX `graph` that has several inputs or a string input.

    `inputs` are the inputs of the ONNX Runtime session, and `dtypes` are their NumPy dtypes. If
    there are several inputs, each input receives the column of `x` with the same name; InputError
    is raised if an input takes more than one value per row. Columns for string inputs are converted
    by `_apply_text_types`. For a single numeric input, `scorer` is returned unchanged.
    """
    if len(inputs) > 1:
        if any(item.shape[1:] not in ([], [1]) for item in inputs):
            raise build_multiple_inputs_error(context, len(inputs))
        scorer = replace(scorer, input_spec=InputSpec(uses_float64=True, is_flat=True))
        feature_names = [item.name for item in inputs]
        scorer = _apply_text_types(ModelInputs(context, feature_names), scorer, graph, dtypes)
        return select_features_by_name(context, scorer, feature_names)
    if dtypes[0].kind == "O":
        model_inputs = ModelInputs(context, ())
        return _apply_text_types(model_inputs, scorer, graph, dtypes * model_inputs.column_count)
    return scorer


def _apply_text_types(inputs: ModelInputs, scorer: Scorer, graph: Any, dtypes: list[Any]) -> Scorer:
    """Return `scorer` adapted to convert columns to strings where the ONNX `graph` expects them.

    `dtypes` has the expected NumPy dtype of each column of `inputs`, and the object dtype marks a
    string column. The values in those columns are formatted to match the category names that the
    encoders in `graph` store.
    """
    # skl2onnx concatenates the inputs before it encodes them, so the categories are pooled.
    categories = dict.fromkeys(
        category.decode()
        for node in graph.node
        for attribute in node.attribute
        if attribute.name in ("cats_strings", "keys_strings")
        for category in attribute.strings
    )
    text_type = ColumnType(tuple(categories), is_text=True, is_checked=False)
    column_types = {index: text_type for index, dtype in enumerate(dtypes) if dtype.kind == "O"}
    return inputs.apply_types(scorer, column_types)


def _select_output(scorer: Scorer, output_name: str) -> Scorer:
    """Return a copy of `scorer` whose `score_batch` returns only the output `output_name`.

    `scorer.score_batch` must return a dict of outputs by name.
    """
    return replace(scorer, score_batch=lambda batch: scorer.score_batch(batch)[output_name])


def _split_columns(
    context: ModelContext, frame: Batch, inputs: list[Any], dtypes: list[Any]
) -> list[NDArray[Any]]:
    """Return one array for each ONNX input in `inputs`, from the DataFrame `frame`.

    Each array is the column with the input's name, cast to the corresponding item of `dtypes` and
    reshaped for the input. Missing values become "" for a string input. Raises InputError if a
    numeric input gets a non-numeric column, or if an integer input gets a fractional or missing
    value.
    """
    arrays = []
    for item, dtype in zip(inputs, dtypes, strict=True):
        column = frame[item.name]
        if dtype.kind == "O":  # skl2onnx's imputers treat "" as a missing string
            column = column.map(format_label, na_action="ignore").astype(object).fillna("")
        elif column.dtype.kind not in "biuf" or (dtype.kind != "f" and (column % 1 != 0).any()):
            invalid_values = column[column % 1 != 0] if column.dtype.kind == "f" else column
            raise context.build_error(
                f"expects {dtype} in the column {item.name}, but `x` has {column.dtype} values"
                f" there that cannot be cast to {dtype}, such as"
                f" {quote_value(invalid_values.iloc[0])}",
                "Correct those values, or export the model with the column types of `x`.",
            )
        arrays.append(column.to_numpy(dtype).reshape(-1, *item.shape[1:]))
    return arrays


LOADER = OnnxLoader()
