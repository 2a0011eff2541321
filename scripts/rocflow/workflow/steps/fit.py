"""The `fit` rule, which fits an estimator, and also predicts if the task has a `shard_index`."""

from rocflow.workflow.execution.task_cache import are_cached
from rocflow.workflow.steps.common.artifacts import build_artifact
from rocflow.workflow.steps.common.context import TaskContext
from rocflow.workflow.steps.predict import predict_shard, run_predict


def run_fit(context: TaskContext) -> None:
    """Fit the estimator of `context.part`, and cache the fitted estimator.

    If `context.task.shard_index` is set, also score that shard. Such a task reuses a fit that an
    earlier attempt cached. Such a task also does not cache an estimator that was fitted for one
    cross-validation fold, because no later task needs that estimator.
    """
    part = context.part
    assert part.build
    if context.task.shard_index is None:
        build_artifact(context, should_cache=True)
    elif not part.is_fold_fit and are_cached(part.build.output_paths):
        # An earlier attempt was killed after it had cached the fit.
        context.start_step("predict")
        run_predict(context)
    else:
        artifact, metadata = build_artifact(context, should_cache=not part.is_fold_fit)
        context.start_step("predict")
        predict_shard(context, artifact, metadata)
