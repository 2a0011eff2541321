"""Loader for TensorFlow SavedModel directories."""

from pathlib import Path
from typing import Any

from rocflow.config.schema import ModelConfig
from rocflow.io.files import check_input_file, translate_parse_errors
from rocflow.models.base import (
    ModelContext,
    build_file_error,
    build_multiple_inputs_error,
    build_untrusted_error,
    get_model_path,
)
from rocflow.models.networks.backends import Network
from rocflow.models.networks.tensorflow import TensorFlowLoader, get_input_signature, trace_network
from rocflow.models.source_files import list_directory_files

_GRAPH_FILE_NAME = "saved_model.pb"
_DEFAULT_SIGNATURE = "serving_default"
# These access files or call Python.
_UNSAFE_OPERATIONS = ("ReadFile", "WriteFile", "MatchingFiles", "PyFunc", "EagerPyFunc", "PrintV2")
_OP_FIELD_TAG = 0x12  # the protobuf tag of NodeDef.op


class SavedModelLoader(TensorFlowLoader):
    """Loads the serving signature of a directory that contains saved_model.pb."""

    name = "savedmodel"
    engine = "tensorflow"
    framework_name = "TensorFlow"
    supported_options = ("head", "precision")
    required_modules = ("tensorflow",)

    def can_load(self, model: ModelConfig) -> bool:
        return model.file is not None and (model.file / _GRAPH_FILE_NAME).exists()

    def list_files(self, model: ModelConfig) -> dict[str, Path]:
        """Return the paths of saved_model.pb and of the files under variables/ and assets/.

        Each key is "file/" followed by the path relative to the directory `model.file`. Raises
        InputError if saved_model.pb is empty or unreadable, or if a subdirectory has more than
        `MAX_DIRECTORY_FILE_COUNT` files.
        """
        directory = get_model_path(model)
        check_input_file(directory / _GRAPH_FILE_NAME)
        files = {f"file/{_GRAPH_FILE_NAME}": directory / _GRAPH_FILE_NAME}
        for subdirectory in ("variables", "assets"):
            files |= list_directory_files(f"file/{subdirectory}", directory / subdirectory)
        return files

    def validate_file(self, model_name: str, model: ModelConfig) -> None:
        """Raise InputError if the graph in saved_model.pb uses any of `_UNSAFE_OPERATIONS`.

        Those TensorFlow operations can access files or call Python code. Nothing is checked if
        `model.trust` is true.
        """
        if model.trust:
            return
        graph = (get_model_path(model) / _GRAPH_FILE_NAME).read_bytes()
        for operation in _UNSAFE_OPERATIONS:
            if bytes([_OP_FIELD_TAG, len(operation)]) + operation.encode() in graph:
                cause = f"contains a graph with the operation {operation}"
                alternative = "save it with a signature that takes arrays"
                raise build_untrusted_error(model_name, model, cause, alternative)

    def load_network(self, context: ModelContext, use_gpu: bool) -> Network:
        tf = self.import_tensorflow(context)
        with translate_parse_errors(context.model.file, "a SavedModel"):
            saved_model = tf.saved_model.load(str(get_model_path(context.model)))
        signature_name = _choose_signature(context, list(saved_model.signatures))
        _, inputs = saved_model.signatures[signature_name].structured_input_signature
        if len(inputs) != 1:
            raise build_multiple_inputs_error(context, len(inputs))
        [(input_name, tensor_spec)] = inputs.items()

        def compute_outputs(batch: Any) -> dict[Any, Any]:
            # The closure refers to `saved_model`, which keeps its variables alive.
            return dict(saved_model.signatures[signature_name](**{input_name: batch}))

        return trace_network(context, compute_outputs, *get_input_signature(tensor_spec))


def _choose_signature(context: ModelContext, signature_names: list[str]) -> str:
    """Return the name of the SavedModel signature to run, from `signature_names`.

    "serving_default" is returned if it is in the list. Otherwise the list must have exactly one
    name, which is returned; InputError is raised if the list is empty or has several names.
    """
    if _DEFAULT_SIGNATURE in signature_names:
        return _DEFAULT_SIGNATURE
    if len(signature_names) == 1:
        return signature_names[0]
    raise build_file_error(
        context.name,
        context.model,
        f"has {len(signature_names)} signatures ({', '.join(signature_names)}), and none is named"
        f" {_DEFAULT_SIGNATURE}",
        f"Save the model with a {_DEFAULT_SIGNATURE} signature, or with model.export() from Keras.",
    )


LOADER = SavedModelLoader()
