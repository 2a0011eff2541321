"""The `predict` rule, which scores one shard of a part's validation rows."""

from dataclasses import replace
from pathlib import Path

from rocflow.models import runner
from rocflow.models.base import ModelArtifact
from rocflow.workflow.planning.cache_keys import hash_row_indices
from rocflow.workflow.steps.common.artifacts import build_model_context, list_input_files
from rocflow.workflow.steps.common.context import TaskContext
from rocflow.workflow.steps.common.scores import PredictionMetadata, load_metadata, save_scores


def run_predict(context: TaskContext) -> None:
    """Score the validation rows of `context.shard`, and cache the scores.

    If the model needs a fit or a conversion, the result of that step must already be in the cache.
    """
    build = context.part.build
    if build is None:
        predict_shard(context, None, PredictionMetadata())
        return
    build_metadata = load_metadata(build.metadata_path)
    if context.task.shard_index != 0:  # the time of the build counts only once
        build_metadata = replace(build_metadata, timings={})
    predict_shard(context, build.artifact_path, build_metadata)


def predict_shard(
    context: TaskContext, artifact: ModelArtifact | Path | None, build_metadata: PredictionMetadata
) -> None:
    """Score the validation rows of `context.shard`, and cache the scores with their metadata.

    `artifact` is the fitted or converted model, the path of its cache file, or None for a model
    that needs no fit or conversion. `build_metadata` is the metadata of that fit or conversion, and
    is merged into the cached metadata.
    """
    plan = context.plan
    part = context.part
    model_context = build_model_context(
        plan,
        context.spec.name,
        part,
        dataset_name=context.spec.dataset,
        fold_id=part.fold_id,
        model_x=part.model_x,
        thread_count=context.thread_count,
    )
    row_indices = model_context.split.validation_indices[context.shard.row_range]
    on_progress = context.make_progress_callback(len(row_indices))
    input_paths = [*model_context.file_digests, *list_input_files(model_context.x, row_indices)]
    with plan.verify_inputs(input_paths):
        prediction = runner.predict_rows(model_context, artifact, row_indices, on_progress)
    context.notes += prediction.notes
    metadata = PredictionMetadata(
        row_indices_digest=hash_row_indices(row_indices),
        columns=prediction.columns,
        findings=prediction.findings,
        runtime_info=prediction.runtime_info,
        library_versions=prediction.library_versions,
        timings={"predict": context.elapsed_seconds},
    )
    save_scores(context.shard, prediction.scores, build_metadata.merge_with(metadata))
