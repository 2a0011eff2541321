"""Loader for Keras 2 and Keras 3 files: complete models, or weights for a `network`."""

import os
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from rocflow.config.schema import ModelConfig
from rocflow.models.base import ModelContext
from rocflow.models.loaders.keras.metadata import read_metadata
from rocflow.models.loaders.keras.network import load_keras_network
from rocflow.models.networks.backends import Network
from rocflow.models.networks.tensorflow import TensorFlowLoader


class KerasLoader(TensorFlowLoader):
    """Loads an HDF5 or .keras file with the major version of Keras that saved it."""

    name = "keras"
    engine = "keras"
    framework_name = "Keras"
    suffixes = (".h5", ".hdf5", ".keras")
    supported_options = ("head", "custom_objects", "network", "precision")
    required_modules = ("tensorflow", "keras", "tf_keras", "h5py")

    def get_code_references(self, model: ModelConfig) -> dict[str, str]:
        references = {
            f"custom_objects.{name}": reference for name, reference in model.custom_objects.items()
        }
        if model.network:
            references["network"] = model.network
        return references

    def validate_file(self, model_name: str, model: ModelConfig) -> None:
        if find_spec("h5py"):  # with conda, it may be installed only in the job's environment
            read_metadata(model_name, model)

    def import_tensorflow(self, context: ModelContext) -> Any:
        """Import and return TensorFlow, with `tf.keras` set to the version that the file needs.

        `tf.keras` is Keras 2 for a file saved by Keras 1 or 2, and Keras 3 otherwise. This matters
        because custom layers often import `tf.keras`. The choice is made by setting
        TF_USE_LEGACY_KERAS and KERAS_BACKEND in `os.environ`, so it takes effect only if `tf.keras`
        has not been loaded yet.
        """
        is_legacy = read_metadata(context.name, context.model).is_legacy
        os.environ |= {"TF_USE_LEGACY_KERAS": str(int(is_legacy)), "KERAS_BACKEND": "tensorflow"}
        return super().import_tensorflow(context)

    def load_network(self, context: ModelContext, use_gpu: bool) -> Network:
        self.import_tensorflow(context)
        metadata = read_metadata(context.name, context.model)
        network = load_keras_network(context, metadata)
        return replace(network, runtime_info={"saved_by": f"Keras {metadata.version}"})


LOADER = KerasLoader()
