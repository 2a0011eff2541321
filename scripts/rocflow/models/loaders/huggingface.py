"""Loader for Hugging Face image and text classifiers, with their saved preprocessing."""

import inspect
import re
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rocflow.config.schema import ModelConfig, PreprocessConfig
from rocflow.data.score_columns import ColumnMetadata
from rocflow.errors import InputError
from rocflow.io.files import check_input_file
from rocflow.io.images import ImageRows, apply_exif_orientation
from rocflow.io.names import format_label
from rocflow.io.pixels import to_array
from rocflow.models.base import (
    Batch,
    InputSpec,
    ModelContext,
    Scorer,
    build_file_error,
    build_untrusted_error,
    get_model_path,
)
from rocflow.models.inputs import BatchLoader
from rocflow.models.networks.backends import Network, NetworkInterface
from rocflow.models.networks.pretrained import (
    ADAPTER_FILE_PREFIX,
    has_adapter,
    load_classifier,
    load_component,
    read_json_config,
)
from rocflow.models.networks.pytorch import PyTorchLoader, TokenInput, configure_device, wrap_module
from rocflow.models.outputs import to_numpy
from rocflow.parallel import make_chunks
from rocflow.records import IntArray

CPU_BATCH_TOKEN_COUNT = 512
GPU_BATCH_TOKEN_COUNT = 16_384
_MAX_SAMPLE_BATCH_SIZE = 3  # texts per batch in the checks before prediction
_TOKENIZER_CHUNK_SIZE = 1024
_UNLIMITED_TOKEN_COUNT = 10**9  # a tokenizer without a limit reports more than this
_CONFIG_FILE_NAMES = ("config.json", "tokenizer_config.json", "preprocessor_config.json")
_WEIGHT_SUFFIXES = (".safetensors", ".bin")
# In these model types, as in RoBERTa, position ids start after the padding token's id.
_OFFSET_POSITION_MODEL_TYPES = re.compile(
    r".*roberta.*|camembert|data2vec-text|esm|ibert|longformer|luke|mpnet|xmod"
)
# Training state, documentation and other export formats, which do not affect the scores.
_IGNORED_FILE_PATTERN = re.compile(
    r"\..*|.*\.(md|pt|pth|log|h5|msgpack|onnx|ot)|training_args\.bin|optimizer.*|scheduler.*"
    r"|trainer_state\.json|.*_results\.json|events\.out\..*"
)


class HuggingFaceLoader(PyTorchLoader):
    """Loads a directory that `save_pretrained()` wrote for an image or sequence classifier."""

    name = "huggingface"
    environment = "transformers"
    supported_options = ("network", "precision")
    required_modules = ("transformers", "torch")
    optional_modules = ("openvino", "tokenizers", "torchvision", "PIL", "peft")

    def can_load(self, model: ModelConfig) -> bool:
        directory = model.file
        if directory is None or (directory / "saved_model.pb").exists():
            return False
        return (directory / "config.json").exists()

    def list_files(self, model: ModelConfig) -> dict[str, Path]:
        """Return the paths of the files in the directory `model.file`, keyed by "file/NAME".

        Files that match `_IGNORED_FILE_PATTERN`, such as documentation and optimizer state, are
        omitted because they do not affect the scores. Subdirectories are omitted too, because a
        Transformers `Trainer` writes its checkpoints and logs there.
        """
        return {
            f"file/{path.name}": path
            for path in sorted(get_model_path(model).iterdir())
            if path.is_file() and not _IGNORED_FILE_PATTERN.fullmatch(path.name)
        }

    def get_code_references(self, model: ModelConfig) -> dict[str, str]:
        return {"network": model.network} if model.network else {}

    def get_environment_variables(self, context: ModelContext) -> dict[str, str]:
        return {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "TOKENIZERS_PARALLELISM": "false",
            "TRANSFORMERS_VERBOSITY": "error",
        }

    def check_installed(self, model_name: str, model: ModelConfig) -> None:
        super().check_installed(model_name, model)
        if has_adapter(model) and not find_spec("peft"):
            raise build_file_error(
                model_name,
                model,
                "contains a PEFT adapter, but peft is not installed",
                "Run `pip install peft`, or call merge_and_unload() on the PEFT model and save the"
                " result in a new directory.",
            )

    def validate_file(self, model_name: str, model: ModelConfig) -> None:
        """Raise InputError if the directory `model.file` cannot be evaluated as configured.

        The directory must contain an image or text classifier, and readable weight files other than
        those of a PEFT adapter. `model.preprocess` must not be set, because the directory has its
        own tokenizer or image processor. Unless `model.trust` is true, the JSON configs in the
        directory must not refer to custom Python code with the key `auto_map`.
        """
        _is_image_classifier(model_name, model)  # raises for a model that is not a classifier
        if model.preprocess != PreprocessConfig():
            raise InputError(
                f"models.{model_name}.preprocess does not apply to {model.file}, which includes its"
                " tokenizer or image processor.\nRemove that key."
            )
        paths = self.list_files(model).values()
        weight_paths = [path for path in paths if path.suffix in _WEIGHT_SUFFIXES]
        if not weight_paths:
            cause = "contains no weights (a .safetensors or .bin file)"
            hint = "Save the model in that directory with save_pretrained()."
            raise build_file_error(model_name, model, cause, hint)
        if all(path.name.startswith(ADAPTER_FILE_PREFIX) for path in weight_paths):
            cause = "contains a PEFT adapter, but not the weights of its base model"
            hint = "Save the base model in that directory with save_pretrained()."
            raise build_file_error(model_name, model, cause, hint)
        for path in weight_paths:
            check_input_file(path)
        if model.trust:
            return
        if any("auto_map" in read_json_config(model, name) for name in _CONFIG_FILE_NAMES):
            cause = "refers to a custom Python module (auto_map)"
            raise build_untrusted_error(model_name, model, cause, "export the model as ONNX")

    def load_network(self, context: ModelContext, use_gpu: bool) -> Network:
        device = configure_device(use_gpu)
        if _is_image_classifier(context.name, context.model):
            auto_class_name = "AutoModelForImageClassification"
            image_spec = InputSpec(dtype=np.float32, image_converter=_load_image_processor(context))
            first_row_batch = BatchLoader(context, image_spec, context.x)(
                context.split.validation_indices[:1]
            )
            input_spec = InputSpec(shape=first_row_batch.shape[1:], dtype=np.float32)
            input_names = ["pixel_values"]
            token_input = None
        else:
            auto_class_name = "AutoModelForSequenceClassification"
            encoder = _TextEncoder(context, CPU_BATCH_TOKEN_COUNT)
            input_spec = InputSpec()
            input_names = encoder.input_names
            token_input = TokenInput(encoder.build_example_batch(), encoder.max_token_count)
        module = load_classifier(context, auto_class_name)
        module.eval().to(device)
        parameters = inspect.signature(module.forward).parameters
        accepts_any_keyword = any(item.kind is item.VAR_KEYWORD for item in parameters.values())

        def call_module(*tensors: Any) -> Any:
            # As in a Trainer, a subclass gets only the inputs that its forward() declares.
            inputs = {
                name: tensor
                for name, tensor in zip(input_names, tensors, strict=True)
                if accepts_any_keyword or name in parameters
            }
            return _get_logits(module(**inputs))

        interface = NetworkInterface(input_spec=input_spec)
        return wrap_module(context, module, call_module, device, interface, token_input)

    def adapt_scorer(self, context: ModelContext, scorer: Scorer) -> Scorer:
        """Return a copy of `scorer` that uses the model's saved preprocessing and class names.

        For an image classifier, the copy converts images with the saved image processor. For a text
        classifier, the copy tokenises each batch, and groups texts of similar length into batches.
        The copy also converts logits to probabilities in the cases that `_apply_trained_activation`
        describes.
        """
        scorer = replace(scorer, columns=_read_column_metadata(context.model))
        scorer = _apply_trained_activation(context, scorer)
        if _is_image_classifier(context.name, context.model):
            input_spec = replace(scorer.input_spec, image_converter=_load_image_processor(context))
            return replace(scorer, input_spec=input_spec)
        is_on_gpu = scorer.runtime_info["device"] == "gpu"
        encoder = _TextEncoder(
            context, GPU_BATCH_TOKEN_COUNT if is_on_gpu else CPU_BATCH_TOKEN_COUNT
        )
        # Only the checks use this size, because `partition_rows` defines the other batches.
        sample_batch_size = 1
        if encoder.can_pad:
            requested_size = context.model.batch_size or _MAX_SAMPLE_BATCH_SIZE
            sample_batch_size = min(requested_size, _MAX_SAMPLE_BATCH_SIZE)
        return replace(
            scorer,
            score_batch=lambda batch: scorer.score_batch(encoder.encode_batch(batch)),
            batch_size=sample_batch_size,
            partition_rows=encoder.partition_rows,
            batch_tolerance=1e-4,  # padding changes the order of summation
            runtime_info=scorer.runtime_info | {"max_tokens": encoder.max_token_count},
        )


def _is_image_classifier(model_name: str, model: ModelConfig) -> bool:
    """Return True if `model.file` contains an image classifier, and False for a text one.

    The result comes from the class names under `architectures` and `auto_map` in config.json. If
    those names indicate neither kind and `model.network` is set, the result is whether the
    directory contains preprocessor_config.json. If `model.network` is not set either, InputError is
    raised.
    """
    config = read_json_config(model, "config.json")
    architectures = " ".join(config.get("architectures") or ["unnamed"])
    class_names = " ".join([architectures, *config.get("auto_map", {})])
    if "ForImageClassification" in class_names:
        return True
    if "ForSequenceClassification" in class_names:
        return False
    if model.network:
        return (get_model_path(model) / "preprocessor_config.json").exists()
    raise build_file_error(
        model_name,
        model,
        f"contains a model of class {architectures}, not an image or sequence classifier",
        "Save a fine-tuned classifier with save_pretrained(). If this class is a classifier, set"
        f" models.{model_name}.network to the class, such as nets.py:Net.",
    )


def _get_logits(output: Any) -> Any:
    """Return the logits in `output`, the result of calling a Transformers model without labels.

    The logits are the "logits" item of a mapping, or the first item of a tuple. An `output` of any
    other type is returned unchanged.
    """
    if isinstance(output, Mapping):
        return output["logits"]
    return output[0] if isinstance(output, tuple) else output


def _apply_trained_activation(context: ModelContext, scorer: Scorer) -> Scorer:
    """Wrap `scorer` to apply the model's training activation, if the default would be wrong.

    By default, rocflow applies a sigmoid to logits if the dataset is multi-label, and a softmax
    otherwise. The returned scorer outputs probabilities in two cases, which depend on
    `problem_type` in the model's config.json. A multi-label model on single-label data gets a
    sigmoid, and a single-label model on multi-label data gets a softmax. In all other cases, and
    for a model with only one output column, `scorer` is returned unchanged.
    """
    from scipy.special import expit, softmax

    config = read_json_config(context.model, "config.json")
    if len(config.get("id2label") or ()) == 1:
        return scorer
    problem_type = config.get("problem_type")
    is_multilabel_data = context.split.labels.codes.ndim == 2
    activation: Callable[[Any], Any]
    if problem_type == "multi_label_classification" and not is_multilabel_data:
        activation = expit
    elif problem_type == "single_label_classification" and is_multilabel_data:
        activation = partial(softmax, axis=1)
    else:
        return scorer

    def score_probabilities(batch: Batch) -> Any:
        (logits,) = scorer.score_batch(batch).values()
        return activation(to_numpy(logits).astype(np.float64))

    columns = replace(scorer.columns, output="probabilities")
    return replace(scorer, score_batch=score_probabilities, columns=columns)


def _read_column_metadata(model: ModelConfig) -> ColumnMetadata:
    """Return the class names and output type of the model's columns, from its config.json.

    The names come from `id2label`, through `_get_class_names`. The output type is "scores" if
    `problem_type` is "regression", and "logits" otherwise.
    """
    config = read_json_config(model, "config.json")
    return ColumnMetadata(
        names=_get_class_names(config.get("id2label") or {}),
        last_class=True,
        output="scores" if config.get("problem_type") == "regression" else "logits",
        loose_names=True,
    )


def _get_class_names(id2label: dict[str, Any]) -> tuple[str, ...] | None:
    """Return the class names in `id2label`, which maps column indices to names, in index order.

    A name that occurs more than once gets its index appended, as in "crane (134)". Returns None if
    there are fewer than two names, or if all the names are the Transformers defaults LABEL_0,
    LABEL_1 and so on.
    """
    labels = sorted((int(index), str(name)) for index, name in id2label.items())
    if len(labels) < 2 or all(name == f"LABEL_{index}" for index, name in labels):
        return None
    name_counts = Counter(name for _, name in labels)  # ImageNet has two classes named "crane"
    return tuple(name if name_counts[name] == 1 else f"{name} ({index})" for index, name in labels)


def _load_image_processor(context: ModelContext) -> Callable[[Image.Image], NDArray[Any]]:
    """Load the model's saved image processor, and return a function that applies it to an image.

    The function takes a Pillow image, applies its EXIF orientation, converts it to greyscale if the
    model has one channel and to RGB otherwise, and returns the processor's `pixel_values` array
    without a batch axis. The function raises InputError if the pixels are not 8-bit.
    """
    processor = load_component(context, "AutoImageProcessor")
    channel_count = read_json_config(context.model, "config.json").get("num_channels")

    def convert_image(image: Image.Image) -> NDArray[Any]:
        image = apply_exif_orientation(image)  # as the Transformers pipeline does
        pixels = to_array(image, "grey" if channel_count == 1 else "rgb")
        if pixels.dtype != np.uint8:
            raise context.build_error(
                f"has an image processor for 8-bit images, but `x` has {pixels.dtype} pixels",
                "Save the images with the bit depth used in training, or set"
                f" models.{context.name}.function to a function that loads and runs the model.",
            )
        inputs = processor(Image.fromarray(pixels), return_tensors="np")
        return np.asarray(inputs["pixel_values"][0])

    return convert_image


class _TextEncoder:
    """Tokenises the texts in `x`, and groups them into batches of similar token counts.

    `x` has one column of texts, or two columns of text pairs. `batch_token_count` is the target
    number of tokens in a batch, including padding.
    """

    def __init__(self, context: ModelContext, batch_token_count: int) -> None:
        config = load_component(context, "AutoConfig")
        _check_text_input(context)
        tokenizer = _load_tokenizer(context)
        self._context = context
        self._tokenizer = tokenizer
        self._batch_token_count = batch_token_count
        self._lock = threading.Lock()
        limits = (tokenizer.model_max_length, _get_position_count(config))
        self.max_token_count: int | None = min(
            (limit for limit in limits if 0 < limit < _UNLIMITED_TOKEN_COUNT), default=None
        )
        self.input_names = list(tokenizer("a"))
        # Padding preserves the scores only if it is masked and shifts no token's position, and if
        # the model knows its id, from which a decoder finds the last token of a text.
        self.can_pad = (
            "attention_mask" in self.input_names
            and tokenizer.padding_side == "right"
            and tokenizer.pad_token_id is not None
            and tokenizer.pad_token_id == getattr(config, "pad_token_id", None)
        )

    def build_example_batch(self) -> tuple[NDArray[Any], ...]:
        """Return a batch of tokenised dummy texts, as the example input for `torch.export`.

        If `can_pad` is true, the batch has two texts of different lengths, so that the exported
        graph includes the attention mask. Otherwise the batch has one text.
        """
        texts = ["a b c d e f g"]
        if self.can_pad:
            texts.append("a b")
        return self.encode_batch(np.array(texts))

    def encode_batch(self, batch: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        """Tokenise the texts in `batch`, and return the model's inputs in `input_names` order.

        Each input, such as `input_ids`, is an int64 array of shape (rows, tokens). Texts are
        truncated to `max_token_count` tokens if that is not None, and are padded to equal length if
        `can_pad` is true.
        """
        encoding = self._tokenize_texts(batch, padding=self.can_pad)
        return tuple(np.array(encoding[name], np.int64) for name in self.input_names)

    def partition_rows(self, row_indices: IntArray) -> list[IntArray]:
        """Group the rows `row_indices` of `x` into batches, in order of decreasing token count.

        Each returned array is one batch, and contains indices into `row_indices`, not into `x`.
        Sorting by token count minimises padding. If `can_pad` is false, every batch has one row.
        Otherwise a batch has up to the model's configured `batch_size` rows or, by default, as many
        rows as fit in `batch_token_count` tokens, and at least one.
        """
        token_counts = np.zeros(len(row_indices), np.int64)
        for chunk in make_chunks(len(row_indices), _TOKENIZER_CHUNK_SIZE):
            encoding = self._tokenize_texts(self._context.x.take_rows(row_indices[chunk]))
            token_counts[chunk] = list(map(len, encoding["input_ids"]))
        positions = np.argsort(-token_counts, kind="stable")
        if not self.can_pad:
            return list(positions[:, None])
        batches: list[IntArray] = []
        while len(positions):
            padded_length = max(1, token_counts[positions[0]])
            default_size = max(1, self._batch_token_count // padded_length)
            batch_size = self._context.model.batch_size or default_size
            batches.append(positions[:batch_size])
            positions = positions[batch_size:]
        return batches

    def _tokenize_texts(self, batch: NDArray[Any], padding: bool = False) -> Any:
        """Call the tokenizer on `batch`, an array of texts or text pairs, and return its result.

        Each row is truncated to `max_token_count` tokens, unless that is None. If `padding` is
        true, shorter rows are padded to the length of the longest row.
        """
        columns = [list(map(_to_text, column)) for column in batch.reshape(len(batch), -1).T]
        with self._lock:  # a tokenizer stores its padding option as mutable state
            return self._tokenizer(
                *columns,
                padding=padding,
                truncation=bool(self.max_token_count),
                max_length=self.max_token_count,
            )


def _check_text_input(context: ModelContext) -> None:
    """Raise InputError unless `context.x` has one or two columns with a string or object dtype.

    A set of image files is rejected too, whatever its dtype.
    """
    x = context.x
    has_strings = x.dtype.kind in "OUST" and not isinstance(x, ImageRows)
    if not has_strings or x.shape[1:] not in ((), (1,), (2,)):
        content = "images" if isinstance(x, ImageRows) else f"dtype {x.dtype} and shape {x.shape}"
        raise context.build_error(
            "is a text classifier, but `x` is not a column of text or a pair of such columns:"
            f" `x` has {content}",
            f"Set the dataset's `x` or models.{context.name}.x to the text column, or to two"
            " columns for text pairs.",
        )


def _load_tokenizer(context: ModelContext) -> Any:
    """Load and return the tokenizer that is saved in the model's directory.

    Raises InputError if loading fails, or if the tokenizer needs a vocabulary file and the
    directory has none.
    """
    tokenizer = load_component(context, "AutoTokenizer")
    directory = get_model_path(context.model)
    file_names = {*tokenizer.vocab_files_names.values(), "tokenizer.json"}
    has_vocabulary = any((directory / name).exists() for name in file_names)
    if tokenizer.vocab_files_names and not has_vocabulary:  # Transformers creates an empty one
        hint = "Save the tokenizer in that directory with tokenizer.save_pretrained()."
        raise build_file_error(context.name, context.model, "contains no tokenizer", hint)
    return tokenizer


def _get_position_count(config: Any) -> int:
    """Return the maximum number of tokens that the model's position embeddings allow.

    `config` is a Transformers model config. The result is its `max_position_embeddings`, minus the
    positions that RoBERTa-style models reserve. The result is zero or negative if `config` does not
    set that attribute.
    """
    position_count: int = getattr(config, "max_position_embeddings", None) or 0
    if _OFFSET_POSITION_MODEL_TYPES.fullmatch(config.model_type):
        position_count -= (config.pad_token_id or 0) + 1
    return position_count


def _to_text(cell: Any) -> str:
    """Convert `cell`, one value of the model input `x`, to the string to tokenise.

    Bytes are decoded as UTF-8, with invalid sequences replaced. None and NaN become the empty
    string. Any other value is formatted by `format_label`.
    """
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    is_missing = cell is None or cell != cell
    return "" if is_missing else format_label(cell)


LOADER = HuggingFaceLoader()
