"""The workflow's entry points for fitting, converting, running and exporting a model."""

import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from rocflow.config.schema import ModelConfig
from rocflow.data.model_scores import check_columns
from rocflow.data.score_columns import ColumnMetadata
from rocflow.errors import InputError
from rocflow.models import prediction_checks
from rocflow.models.base import ModelArtifact, ModelContext, ModelLoader, Scorer
from rocflow.models.distributions import PYTHON_VERSION, get_installed_versions
from rocflow.models.environment import configure_environment
from rocflow.models.inputs import BatchLoader
from rocflow.models.out_of_memory import translate_out_of_memory
from rocflow.models.outputs import compute_scores
from rocflow.models.registry import find_dependencies, get_loader, validate_model
from rocflow.models.user_code import enable_import_guard, resolve_lazy_imports
from rocflow.parallel import make_chunks, map_parallel
from rocflow.records import Finding, FloatArray, IntArray
from rocflow.sklearn_config import get_sklearn_config, set_sklearn_config


@dataclass(frozen=True)
class PredictionResult:
    """A model's raw scores for some rows, with metadata about how they were computed."""

    scores: FloatArray
    columns: ColumnMetadata
    runtime_info: dict[str, Any]
    library_versions: dict[str, str]
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]  # messages to print in the terminal


def preload_modules(models: Iterable[ModelConfig]) -> None:
    """Import the modules that `models` need, so that forked workers inherit them.

    ImportError and InputError are suppressed, because each model's own task reports them.
    """
    with configure_environment(1, {}):
        for model in models:
            with contextlib.suppress(ImportError, InputError):  # the model's task reports it
                for module in get_loader(model).list_preload_modules(model):
                    import_module(module)


def build_artifact(context: ModelContext, output_path: Path | None) -> ModelArtifact:
    """Fit or convert the model in `context`, and return its `ModelArtifact`.

    The artifact records the library versions and the global scikit-learn config. If `output_path`
    is not None, the artifact's `state` and that config are also pickled to `output_path`, for
    `predict_rows` and `export_estimator` to load.
    """
    with _setup_model_environment(context) as loader:
        artifact = loader.build_artifact(context)
        artifact = replace(artifact, sklearn_config=get_sklearn_config())
        if output_path:
            resolve_lazy_imports(context)
            with output_path.open("wb") as file:
                cloudpickle.dump(artifact.state, file)  # a pipeline may contain a lambda
                pickle.dump(artifact.sklearn_config, file)
    return replace(artifact, library_versions=_get_library_versions(context))


def predict_rows(
    context: ModelContext,
    artifact: ModelArtifact | Path | None,
    row_indices: IntArray,
    on_progress: Callable[[int], None],
) -> PredictionResult:
    """Load the model, score the rows of `context.x` at `row_indices`, and return the result.

    `artifact` is the result of `build_artifact`, the `output_path` of that call, or None for a
    model that needs neither fitting nor conversion. `on_progress` is called after each batch with
    the number of rows scored so far. The model is first checked with `validate_sample_batch`, which
    may raise InputError. The result includes any findings about unscaled pixels or ignored EXIF
    orientations.
    """
    with _setup_model_environment(context) as model_loader:
        scorer = model_loader.load_scorer(context, _load_state(model_loader, context, artifact))
        batch_loader = BatchLoader(context, scorer.input_spec, context.x)
        prediction_checks.validate_sample_batch(context, scorer, batch_loader)
        monitor = prediction_checks.OrientationMonitor()
        monitored_loader = monitor.wrap_loader(batch_loader)
        scores = _score_rows(context, scorer, monitored_loader, row_indices, on_progress)
        findings = (
            *prediction_checks.detect_unscaled_input(context, scorer, batch_loader),
            *monitor.get_findings(),
        )
    if context.model.precision != "float32" and "precision" not in model_loader.supported_options:
        scorer = scorer.with_note(
            f"`precision: {context.model.precision}` was ignored, because it applies only to Keras"
            " and PyTorch networks. This model ran in the precision it was saved with."
        )
    return PredictionResult(
        scores,
        scorer.columns,
        scorer.runtime_info,
        _get_library_versions(context),
        findings,
        scorer.notes,
    )


def export_estimator(
    context: ModelContext, artifact: ModelArtifact | Path, output_path: Path
) -> None:
    """Write the fitted estimator in `artifact` to `output_path` as a pickle that needs no rocflow.

    `artifact` is the result of `build_artifact`, or the path of the file that `build_artifact`
    wrote.
    """
    from rocflow.models.estimators.export import write_standalone_estimator

    with _setup_model_environment(context) as loader:
        write_standalone_estimator(context, _load_state(loader, context, artifact), output_path)


@contextlib.contextmanager
def _setup_model_environment(context: ModelContext) -> Iterator[ModelLoader]:
    """Validate the model, and yield its `ModelLoader`.

    Inside the block, the model's environment variables are set, imports of user code are checked by
    an `ImportGuard`, and failed allocations are translated by `translate_out_of_memory`.
    """
    loader = get_loader(context.model)
    # The planner cannot check the libraries if it runs in another environment.
    validate_model(context.name, context.model, check_libraries=True)
    variables = loader.get_environment_variables(context)
    with (
        translate_out_of_memory(context),
        configure_environment(context.thread_count, variables) as scratch_directory,
        enable_import_guard(context, scratch_directory),
    ):
        yield loader


def _load_state(
    loader: ModelLoader, context: ModelContext, artifact: ModelArtifact | Path | None
) -> Any:
    """Return the `state` of `artifact`, reading it from disk if `artifact` is a path.

    Returns None if `artifact` is None. If `loader.build_step` is "fit", also sets scikit-learn's
    global config to the values that the model was fitted with.
    """
    if artifact is None:
        return None
    if isinstance(artifact, Path):
        with artifact.open("rb") as file:
            state = loader.deserialize_state(context, file)
            sklearn_config = pickle.load(file)
    else:
        state = artifact.state
        sklearn_config = artifact.sklearn_config
    if loader.build_step == "fit":  # `estimator`, which may call set_config, is not called again
        set_sklearn_config(sklearn_config)
    return state


def _score_rows(
    context: ModelContext,
    scorer: Scorer,
    loader: BatchLoader,
    row_indices: IntArray,
    on_progress: Callable[[int], None],
) -> FloatArray:
    """Score `row_indices` in batches, and return one matrix in the order of `row_indices`.

    `on_progress` is called after each batch with the number of rows scored so far. Raises
    InputError if the score columns do not match the dataset's classes, or their number varies
    between batches.
    """
    batch_positions: Sequence[IntArray | slice] = make_chunks(len(row_indices), scorer.batch_size)
    if scorer.partition_rows:
        batch_positions = scorer.partition_rows(row_indices)
    index_batches = [row_indices[positions] for positions in batch_positions]

    def load_and_score(batch_indices: IntArray) -> FloatArray:
        return compute_scores(context, scorer, loader(batch_indices))

    if scorer.is_thread_safe:
        score_batches = map_parallel(load_and_score, index_batches, context.thread_count)
    else:
        # Only loading is parallel: a user's function may rely on the state of its creating thread.
        batches = map_parallel(loader, index_batches, max(2, context.thread_count))
        score_batches = (compute_scores(context, scorer, batch) for batch in batches)
    scores = np.empty((0, 0), np.float32)
    scored_count = 0
    for positions, batch_scores in zip(batch_positions, score_batches, strict=True):
        column_count = batch_scores.shape[1]
        if scored_count == 0:
            check_columns(context.name, context.model, context.split, column_count, scorer.columns)
            scores = np.empty((len(row_indices), column_count), batch_scores.dtype)
        if column_count != scores.shape[1]:
            raise context.build_error(
                f"returned {scores.shape[1]} score columns for one batch and {column_count} for"
                " another",
                "Change the model to return the same columns, one for each class, for every batch.",
            )
        scores = scores.astype(np.promote_types(scores.dtype, batch_scores.dtype), copy=False)
        scores[positions] = batch_scores
        scored_count += len(batch_scores)
        on_progress(scored_count)
    return scores


def _get_library_versions(context: ModelContext) -> dict[str, str]:
    return get_installed_versions(list_libraries(context.name, context.model)) | {
        "python": PYTHON_VERSION
    }


def list_libraries(model_name: str, model: ModelConfig) -> tuple[str, ...]:
    """Return the names of the Python distributions that `model` may use, whether installed or not.

    `model_name` identifies the model in any InputError from `find_dependencies`.
    """
    # Omit `params`: they add no libraries, and a directory among them may be slow to list.
    return find_dependencies(model_name, replace(model, params={})).libraries
