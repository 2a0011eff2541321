"""Defines the `ModelLoader` interface, its input and output records, and shared model errors."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, Literal

from numpy.typing import DTypeLike

from rocflow.config.schema import ModelConfig, PreprocessConfig
from rocflow.data.loaded_dataset import Split
from rocflow.data.score_columns import ColumnMetadata
from rocflow.errors import InputError
from rocflow.io.files import check_input_file
from rocflow.io.rows import RowSource
from rocflow.records import Finding, IntArray

Shape = tuple[int | None, ...]  # None matches any length
Batch = Any  # an array of rows, or a DataFrame for a model that accepts tables

MAX_ERROR_SUMMARY_LENGTH = 300
DEFAULT_BATCH_TOLERANCE = 1e-6  # see Scorer.batch_tolerance

# Describes the score columns of a trained model that does not record its class names.
DEFAULT_COLUMNS = ColumnMetadata(last_class=True)


@dataclass(frozen=True)
class ModelContext:
    """A model's configuration, with the data and thread count to fit it or to predict with it."""

    name: str
    model: ModelConfig
    x: RowSource
    split: Split
    train_x: RowSource | None
    thread_count: int
    file_digests: dict[Path, str]  # the SHA-256 of each of the model's files at planning time
    seed: int | None = None  # from `seeds`; overrides every random_state of an estimator

    @property
    def preprocess_steps(self) -> PreprocessConfig:
        """The model's built-in `preprocess` steps, such as resizing and scaling.

        If `preprocess` is "tabular" or a function reference, this is a default `PreprocessConfig`.
        """
        preprocess = self.model.preprocess
        return PreprocessConfig() if isinstance(preprocess, str) else preprocess

    def build_error(self, cause: str, hint: str) -> InputError:
        """Return an InputError about this model, with the advice `hint` on its second line.

        The first line is `model "{self.name}" {cause}.`, so `cause` must be a predicate such as
        "cannot be fitted".
        """
        return InputError(f'model "{self.name}" {cause}.\n{hint}')


@dataclass(frozen=True)
class ModelArtifact:
    """A fitted or converted model, with the metadata and findings from building it."""

    state: Any  # a picklable value that is passed to ModelLoader.load_scorer
    runtime_info: dict[str, Any]
    findings: tuple[Finding, ...] = ()
    library_versions: dict[str, str] = field(default_factory=dict)
    sklearn_config: dict[str, Any] = field(default_factory=dict)  # as set by the model's code


@dataclass(frozen=True, kw_only=True)
class InputSpec:
    """The shape, dtype and container of the batches that a loaded model accepts."""

    shape: Shape | None = None  # of one row; None if the model does not declare it
    dtype: DTypeLike | None = None  # None accepts any dtype
    uses_float64: bool = False  # whether scaling converts integers to float64, not float32
    is_flat: bool = False  # whether each numeric row is flattened to one axis
    # A ReLU may turn NaN into 0, which would give a plausible but wrong score.
    requires_finite: bool = False
    accepts_dataframe: bool = False  # whether the rows of a table are passed as a DataFrame
    # The model's conversion from a Pillow image to an array, which replaces the built-in one.
    image_converter: Callable[[Any], Any] | None = None
    # Replaces x: the same table, with its columns in the types that the model was fitted on.
    converted_table: RowSource | None = None


@dataclass(frozen=True, kw_only=True)
class Scorer:
    """A loaded model: its scoring function, and how to batch rows for it.

    A library's internal threads sum floats in an order that depends on the thread count. For
    reproducible scores, a scorer uses one thread, and several batches are scored in parallel.
    """

    score_batch: Callable[[Batch], Any]  # returns an array, or a sequence or mapping of arrays
    input_spec: InputSpec = InputSpec()
    columns: ColumnMetadata = DEFAULT_COLUMNS
    batch_size: int
    min_batch_size: int = 1  # a shorter batch is padded to this many rows
    # Maps row indices to the positions among them of each batch. If None, batches are
    # consecutive chunks of `batch_size` rows.
    partition_rows: Callable[[IntArray], list[IntArray]] | None = None
    is_thread_safe: bool = False  # whether several threads may call `score_batch` at once
    # How much a row's score may vary with the rest of its batch, as a fraction of the largest
    # score. None skips that check, for a library that is known to score rows independently.
    batch_tolerance: float | None = DEFAULT_BATCH_TOLERANCE
    # True for a neural network that applies its first weights to the input without scaling it.
    lacks_input_scaling: bool = False
    runtime_info: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def with_note(self, note: str, **runtime_info: Any) -> Scorer:
        """Return a copy of this scorer with the terminal message `note` appended to `notes`.

        The keyword arguments are added to the copy's `runtime_info`, replacing entries with the
        same key.
        """
        return replace(
            self, notes=(*self.notes, note), runtime_info=self.runtime_info | runtime_info
        )


class ModelLoader(ABC):
    """The interface for validating, building and loading the models of one format.

    Each module in `loaders/` defines one instance, named LOADER. The planner imports all of these
    modules, possibly without their frameworks installed. A loader must therefore import its
    framework only in `build_artifact` and `load_scorer`.
    """

    name: str  # hashed into each version's id, so a change would refit and store every model again
    config_key: Literal["file", "estimator", "function"] = "file"
    suffixes: tuple[str, ...] = ()
    # The supported optional config keys, of: head, custom_objects, network, checkpoint_key,
    # missing_value and precision.
    supported_options: tuple[str, ...] = ()
    build_step: Literal["fit", "convert"] | None = None
    gpu_steps: tuple[str, ...] = ("fit", "predict")  # can use a GPU; never includes "convert"
    environment = "core"  # the name of a file in envs/, and of the pip extra
    required_modules: tuple[str, ...] = ()
    optional_modules: tuple[str, ...] = ()  # used if they are installed

    def can_load(self, model: ModelConfig) -> bool:
        """Return whether this loader handles `model`.

        If `model.file` is set, the result is True if that path has one of `self.suffixes` and is
        not a directory. Otherwise the result is True if `model` sets the field that
        `self.config_key` names, such as `estimator`.
        """
        if model.file is None:
            return getattr(model, self.config_key) is not None
        return model.file.suffix.lower() in self.suffixes and not model.file.is_dir()

    def list_files(self, model: ModelConfig) -> dict[str, Path]:
        """Return the files that store `model`, keyed by path-independent labels such as "file".

        The default is `model.file` alone, or {} if that is None. Raises InputError if the file is
        missing, empty or unreadable.
        """
        if model.file is None:
            return {}
        check_input_file(model.file)
        return {"file": model.file}

    def get_code_references(self, model: ModelConfig) -> dict[str, str]:
        """Return the references to Python code in `model`, by config key, such as "estimator".

        A reference is an import path or has the form `file.py:name`. The base implementation
        returns {}. A `preprocess` function is not included, because `find_dependencies` adds that
        reference for every model format.
        """
        return {}

    def list_preload_modules(self, model: ModelConfig) -> Iterable[str]:
        """Return the names of modules that the parent process may import before forking a worker.

        The worker that runs `model` then inherits the modules. The base implementation returns ().
        """
        return ()

    def get_environment_variables(self, context: ModelContext) -> dict[str, str]:
        """Return the environment variables to set while the model is built or run.

        They override the defaults of `configure_environment`. The base implementation returns {}.
        """
        return {}

    def validate_file(self, model_name: str, model: ModelConfig) -> None:  # noqa: B027
        """Raise InputError if `model.file` is invalid, or can execute code without `trust: true`.

        The base implementation checks nothing. An override must be fast, and must not execute code
        from the file.
        """

    def check_installed(self, model_name: str, model: ModelConfig) -> None:
        """Raise InputError if any of `required_modules` is not installed."""
        missing_modules = [module for module in self.required_modules if not find_spec(module)]
        if not missing_modules:
            return
        if self.environment == "core":
            hint = f"Install it: pip install {missing_modules[0]}"
        else:
            hint = f'In rocflow\'s source directory, run: pip install ".[{self.environment}]"'
        raise InputError(
            f'model "{model_name}" needs {missing_modules[0]}, which is not installed.\n{hint}'
        )

    def build_artifact(self, context: ModelContext) -> ModelArtifact:
        """Fit the model if `build_step` is "fit", or convert it if `build_step` is "convert".

        Returns the result as a `ModelArtifact`. A loader that sets `build_step` must override this
        method, because the base implementation raises NotImplementedError.
        """
        raise NotImplementedError

    def deserialize_state(self, context: ModelContext, file: IO[bytes]) -> Any:
        """Unpickle from `file` the `ModelArtifact.state` that an earlier job saved."""
        return pickle.load(file)

    @abstractmethod
    def load_scorer(self, context: ModelContext, state: Any) -> Scorer:
        """Load the model, and return a `Scorer` that computes its output for a batch of rows.

        `state` is the `ModelArtifact.state` from `build_artifact`, or None without a `build_step`.
        """


def get_model_path(model: ModelConfig) -> Path:
    """Return `model.file`, which must be set."""
    assert model.file is not None
    return model.file


def build_file_error(model_name: str, model: ModelConfig, cause: str, hint: str) -> InputError:
    """Return an InputError about `model.file`, with the advice `hint` on its second line.

    The first line is `model "{model_name}": {model.file} {cause}.`, so `cause` must be a predicate
    such as "is empty".
    """
    return InputError(f'model "{model_name}": {model.file} {cause}.\n{hint}')


def build_unreadable_error(
    model_name: str, model: ModelConfig, format_name: str, error: BaseException
) -> InputError:
    """Return an InputError saying that `model.file` cannot be read in the format `format_name`.

    The message includes the first line of `error`, the exception that the read raised.
    """
    return build_file_error(
        model_name,
        model,
        f"cannot be read as {format_name} ({summarise_error(error)})",
        "The file may be truncated or still being written. Copy or save it again.",
    )


def build_untrusted_error(
    model_name: str, model: ModelConfig, cause: str, alternative: str
) -> InputError:
    """Return an InputError saying that `model.file` can execute code and so needs `trust: true`.

    `cause` follows the file name and describes the executable content, such as "is a pickle".
    `alternative` is an imperative clause that tells the user how to avoid that content.
    """
    return build_file_error(
        model_name,
        model,
        f"{cause}, which can execute arbitrary code when it is loaded",
        f"If you trust its source, set models.{model_name}.trust: true. Or {alternative}.",
    )


def build_multiple_inputs_error(context: ModelContext, input_count: int) -> InputError:
    """Return the InputError for a model that has `input_count` inputs instead of one."""
    cause = f"takes {input_count} inputs, but only models with one input are supported"
    hint = (
        f"Set models.{context.name}.function to a function that loads the file and builds the"
        f" {input_count} inputs from each batch of `x`."
    )
    return build_file_error(context.name, context.model, cause, hint)


def summarise_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its class name if the message is empty.

    The line is truncated to `MAX_ERROR_SUMMARY_LENGTH` characters, and trailing periods are
    removed.
    """
    first_line = str(error).strip().partition("\n")[0]
    summary = first_line[:MAX_ERROR_SUMMARY_LENGTH].rstrip(".")
    return summary or type(error).__name__
