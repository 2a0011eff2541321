"""Passes a part to `rocflow.models`, and builds its fitted or converted model artifact."""

from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path

from rocflow.io.atomic import write_atomically
from rocflow.io.images import ImageRows
from rocflow.io.rows import RowSource
from rocflow.models import runner
from rocflow.models.base import ModelArtifact, ModelContext
from rocflow.records import IntArray, PartId
from rocflow.workflow.planning.plan import Plan
from rocflow.workflow.planning.specs import PartSpec
from rocflow.workflow.steps.common.context import TaskContext
from rocflow.workflow.steps.common.scores import PredictionMetadata, save_metadata


def build_model_context(
    plan: Plan,
    model_name: str,
    part: PartSpec,
    *,
    dataset_name: str,
    fold_id: PartId | None,
    model_x: RowSource | None,
    thread_count: int,
) -> ModelContext:
    """Return the `ModelContext` for running the model of `part` on the dataset `dataset_name`.

    `fold_id` selects the fold, and is None for a fit on all rows. `model_x` has the model's own
    inputs, and is None if the model reads the dataset's `x`. `model_name` is the name that messages
    use.
    """
    data = plan.load_dataset(dataset_name)
    x = model_x or data.x
    assert x is not None
    return ModelContext(
        name=model_name,
        model=part.model,
        x=x,
        split=data.get_split(fold_id) if fold_id else data.get_full_split(),
        train_x=data.train_x or x,
        thread_count=thread_count,
        file_digests=plan.get_digests(part.dependencies.files.values()),
        seed=part.seed,
    )


def list_input_files(x: RowSource, row_indices: IntArray | None) -> Iterable[Path]:
    """Return the files that are read to get the rows `row_indices` of the model inputs `x`.

    If `x` is a set of image files, return only the images of those rows. Return all of `x.files`
    for any other kind of input, or if `row_indices` is None.
    """
    if isinstance(x, ImageRows) and row_indices is not None:
        return map(Path, x.get_file_paths(row_indices))
    return x.files


def build_artifact(
    context: TaskContext, should_cache: bool
) -> tuple[ModelArtifact, PredictionMetadata]:
    """Fit or convert the model of `context.part`, and return the built model and its metadata.

    If `should_cache` is True, also write the model and the metadata to the cache. Raise InputError
    if a model file or data file has changed since planning.
    """
    build = context.part.build
    assert build
    model_context = build_model_context(
        context.plan,
        context.spec.name,
        context.part,
        dataset_name=build.dataset,
        fold_id=build.fold_id,
        model_x=build.model_x,
        thread_count=context.thread_count,
    )
    split = model_context.split
    if build.step == "fit" and model_context.train_x:
        data_paths = list_input_files(model_context.train_x, split.train_indices)
    else:
        data_paths = list_input_files(model_context.x, split.validation_indices)
    writer = write_atomically(build.artifact_path) if should_cache else nullcontext()
    # The inputs are verified before the writer renames the artifact into the cache.
    with (
        writer as output_path,
        context.plan.verify_inputs([*model_context.file_digests, *data_paths]),
    ):
        artifact = runner.build_artifact(model_context, output_path)
    metadata = PredictionMetadata(
        findings=tuple(artifact.findings),
        runtime_info=artifact.runtime_info,
        library_versions=artifact.library_versions,
        timings={build.step: context.elapsed_seconds},
    )
    if should_cache:
        save_metadata(build.metadata_path, metadata)
    return artifact, metadata
