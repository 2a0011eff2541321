"""Loads a Hugging Face directory into the class that saved it, with its PEFT adapter."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from rocflow.config.schema import ModelConfig
from rocflow.errors import InputError
from rocflow.formatting import format_list
from rocflow.io.files import translate_parse_errors
from rocflow.models import user_code
from rocflow.models.base import ModelContext, build_file_error, get_model_path, summarise_error
from rocflow.models.networks.checkpoints import is_training_state

ADAPTER_FILE_PREFIX = "adapter_"
# Earlier releases of Transformers saved these in classifiers that did not use them.
_OBSOLETE_WEIGHT_PATTERN = re.compile(
    r"\.pooler\.dense\.|\.masked_bias$|^(?:cls\.predictions|cls\.seq_relationship|lm_head)\."
)


def read_json_config(model: ModelConfig, file_name: str) -> dict[str, Any]:
    """Parse the JSON file `file_name` in the directory `model.file`, and return it as a dict.

    Returns {} if the file does not exist. Raises InputError if the file cannot be parsed.
    """
    path = get_model_path(model) / file_name
    with translate_parse_errors(path, "JSON"):
        return dict(json.loads(path.read_bytes())) if path.exists() else {}


def has_adapter(model: ModelConfig) -> bool:
    """Return whether the directory `model.file` has a PEFT adapter, such as LoRA weights.

    The adapter is detected by its file adapter_config.json.
    """
    return (get_model_path(model) / "adapter_config.json").exists()


def load_component(context: ModelContext, auto_class_name: str) -> Any:
    """Load and return the config, tokenizer or image processor in the model's directory.

    `auto_class_name` is the Transformers class to load it with: "AutoConfig", "AutoTokenizer" or
    "AutoImageProcessor". Nothing is downloaded, and Python code in the directory runs only if the
    model's `trust` option is set. Raises InputError if loading fails.
    """
    import transformers

    with _wrap_load_call(context, auto_class_name):
        return getattr(transformers, auto_class_name).from_pretrained(
            get_model_path(context.model).absolute(),
            local_files_only=True,
            trust_remote_code=context.model.trust,
        )


def load_classifier(context: ModelContext, auto_class_name: str) -> Any:
    """Load the Hugging Face model in float32, apply any PEFT adapter, and return the module.

    The model is loaded by the class that the config key `network` names. Without that key, it is
    loaded by the Transformers class `auto_class_name`, such as "AutoModelForImageClassification".
    Raises InputError if loading fails, if `_check_loaded_class` rejects the class, or if a weight
    is missing. Stored weights that the class does not use raise InputError too, as
    `_check_no_unused_weights` defines, unless `network` names a class of Transformers itself.
    """
    import torch

    model_class = _resolve_model_class(context, auto_class_name)
    with _wrap_load_call(context, model_class.__name__):
        module, loading_info = model_class.from_pretrained(
            _get_base_directory(context.model),
            local_files_only=True,
            trust_remote_code=context.model.trust,
            dtype=torch.float32,
            output_loading_info=True,
            **context.model.params,
        )
    _check_loaded_class(context, module, auto_class_name)
    missing_names = set(loading_info["missing_keys"])
    unused_names = set(loading_info["unexpected_keys"])
    if context.model.network and model_class.__module__.startswith("transformers."):
        unused_names.clear()  # `network` states that the stock class is correct
    if has_adapter(context.model):
        missing_names = _apply_adapter(context, module, missing_names)
    _check_no_unused_weights(context, module, unused_names)
    if missing_names:
        names = format_list(sorted(missing_names))
        cause = f"lacks the weights {names}, which would be initialised randomly"
        hint = "Save the model after it is fine-tuned."
        raise build_file_error(context.name, context.model, cause, hint)
    return module


def _apply_adapter(context: ModelContext, module: Any, missing_names: set[str]) -> set[str]:
    """Load the model's PEFT adapter into `module`, and return the names of the missing weights.

    `missing_names` are the names of the weights that the base model's files lack. The result omits
    the names that the adapter supplies, and adds any that the adapter itself lacks. Raises
    InputError if the adapter cannot be loaded, or has weights that match no layer of `module`.
    """
    with _wrap_load_call(context, "load_adapter"):
        loading_info = module.load_adapter(str(get_model_path(context.model).absolute()))
    if loading_info.unexpected_keys:
        names = format_list(sorted(loading_info.unexpected_keys))
        cause = f"has an adapter whose weights {names} match no layer of the base model"
        hint = "Call merge_and_unload() on the PEFT model, and save the result in a new directory."
        raise build_file_error(context.name, context.model, cause, hint)
    # The adapter has a copy of each of its `modules_to_save`, such as the classifier.
    replaced_names = {
        name.replace(".modules_to_save.default", "")
        for name in module.state_dict()
        if ".modules_to_save." in name
    }
    return (missing_names - replaced_names) | set(loading_info.missing_keys)


def _resolve_model_class(context: ModelContext, auto_class_name: str) -> Any:
    """Return the class whose `from_pretrained` method should load the Hugging Face model.

    The result is the class that the config key `network` names or, if that key is not set, the
    class named `auto_class_name` in the `transformers` package. Raises InputError if `network` does
    not name a class with `from_pretrained`.
    """
    import transformers

    if context.model.network is None:
        return getattr(transformers, auto_class_name)
    model_class = user_code.resolve_model_reference(context, "network", context.model.network)
    if not (isinstance(model_class, type) and hasattr(model_class, "from_pretrained")):
        raise InputError(
            f"models.{context.name}.network is {context.model.network}, which is not a class with"
            f" from_pretrained().\nTo load {context.model.file}, set `network` to a subclass of"
            " PreTrainedModel."
        )
    return model_class


def _get_base_directory(model: ModelConfig) -> Path:
    """Return a directory from which Transformers loads the model without its PEFT adapter.

    If there is no adapter, the result is the absolute path of `model.file`. Otherwise a temporary
    directory is created, with a symlink to each entry of `model.file` whose name does not start
    with "adapter_". The adapter is hidden because Transformers does not report the base model's
    missing weights when it finds an adapter.
    """
    directory = get_model_path(model).absolute()
    if not has_adapter(model):
        return directory
    base_directory = Path(tempfile.mkdtemp())  # inside the job's temporary directory
    for path in directory.iterdir():
        if not path.name.startswith(ADAPTER_FILE_PREFIX):
            (base_directory / path.name).symlink_to(path)
    return base_directory


def _check_loaded_class(context: ModelContext, module: Any, auto_class_name: str) -> None:
    """Raise InputError if the class of `module` is not under `architectures` in config.json.

    That key lists the class that saved the model, and a different class may compute different
    scores. The check is skipped if the class was chosen explicitly: by the config key `network`, or
    by an `auto_map` entry in config.json for `auto_class_name`, the Transformers class that loaded
    `module`.
    """
    config = read_json_config(context.model, "config.json")
    saved_classes = config.get("architectures") or []
    loaded_class = type(module).__name__
    is_explicit = context.model.network or auto_class_name in config.get("auto_map", {})
    if not is_explicit and loaded_class not in saved_classes:
        raise build_file_error(
            context.name,
            context.model,
            f"was saved by the class {format_list(saved_classes)}, but Transformers would run it as"
            f" {loaded_class}",
            f"Set models.{context.name}.network to the class that saved the model, such as"
            f" nets.py:{saved_classes[0]}. If that class computes the same scores as"
            f" {loaded_class}, set `network: transformers.{loaded_class}`.",
        )


def _check_no_unused_weights(context: ModelContext, module: Any, unused_names: set[str]) -> None:
    """Raise InputError if the model's files have weights that the loaded `module` does not use.

    `unused_names` are the names of those weights. A name is ignored if `is_training_state` accepts
    it, or if it matches `_OBSOLETE_WEIGHT_PATTERN`, which covers unused weights that earlier
    releases of Transformers saved.
    """
    names = [
        name
        for name in sorted(unused_names)
        if not is_training_state(name) and not _OBSOLETE_WEIGHT_PATTERN.search(name)
    ]
    if not names:
        return
    loaded_class = type(module).__name__
    hint = f"Set models.{context.name}.network to the model's own class, such as nets.py:Net."
    if type(module).__module__.startswith("transformers."):
        hint += (
            " If those weights are not used in prediction, set"
            f" `network: transformers.{loaded_class}`."
        )
    cause = f"has the weights {format_list(names)}, which {loaded_class} does not use"
    raise build_file_error(context.name, context.model, cause, hint)


@contextmanager
def _wrap_load_call(context: ModelContext, loader_name: str) -> Iterator[None]:
    """Convert any exception from a Transformers loading call in the `with` block to InputError.

    The message names `loader_name` as the class or method that failed. An InputError propagates
    unchanged. Within the block, Transformers also caches a model's custom Python code in the
    temporary directory instead of the user's home directory.
    """
    import transformers

    # Transformers imports a copy of the directory's code, which it would cache in the home
    # directory. It reads the variable HF_MODULES_CACHE only on import, which may precede this task.
    with patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", tempfile.gettempdir()):
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            raise build_file_error(
                context.name,
                context.model,
                f"cannot be loaded by {loader_name} in Transformers {transformers.__version__}"
                f" ({summarise_error(error)})",
                "Save the model and its tokenizer or image processor in that directory with"
                " save_pretrained().",
            ) from error
