"""Sizes the shards of a prediction, and estimates the memory and time of each task."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rocflow.io.images import ImageRows
from rocflow.io.rows import RowSource
from rocflow.models import registry
from rocflow.workflow.execution.tasks import Task
from rocflow.workflow.planning.specs import DuplicateSearchSpec, PartSize, PartSpec

_BYTES_PER_MB = 2**20
_FLOAT64_SIZE_BYTES = 8
_IMAGE_SIZE_BYTES = 224 * 224 * 3  # the assumed size of a decoded image file
# InceptionV3 scores this much input in about a minute on two cores, which amortises a job's start.
_MAX_SHARD_SIZE_BYTES = 768 * _BYTES_PER_MB
_MAX_SHARD_ROW_COUNT = 2**20
_SHARD_ROW_MULTIPLE = 1024  # batches then start at the same rows, whatever the shard size
_GPU_RESOURCES = frozenset(
    {"gpu", "gres", "gpu_model", "gpu_manufacturer", "cpus_per_gpu", "nvidia_gpu"}
)


def estimate_row_size(x: RowSource | None) -> tuple[int, int]:
    """Return the number of values and the number of bytes in one row of the model inputs `x`.

    Both numbers are 0 if `x` is None. For image files, both are the fixed estimate
    `_IMAGE_SIZE_BYTES`.
    """
    if x is None:
        return 0, 0
    if isinstance(x, ImageRows):
        return _IMAGE_SIZE_BYTES, _IMAGE_SIZE_BYTES
    value_count = math.prod(x.shape[1:])
    return value_count, value_count * x.dtype.itemsize


def split_into_shards(size: PartSize, shard_row_count: int | None) -> list[slice]:
    """Split `size.row_count` rows into consecutive ranges of at most `shard_row_count` rows.

    If `shard_row_count` is None, the limit is the largest multiple of `_SHARD_ROW_MULTIPLE` rows
    that exceeds neither `_MAX_SHARD_ROW_COUNT` rows nor `_MAX_SHARD_SIZE_BYTES` of input. That
    default is never below `_SHARD_ROW_MULTIPLE`.
    """
    if not shard_row_count:
        row_limit = min(_MAX_SHARD_ROW_COUNT, _MAX_SHARD_SIZE_BYTES // max(size.row_size_bytes, 1))
        shard_row_count = max(row_limit // _SHARD_ROW_MULTIPLE, 1) * _SHARD_ROW_MULTIPLE
    return [
        slice(start, min(start + shard_row_count, size.row_count))
        for start in range(0, size.row_count, shard_row_count)
    ]


def with_model_resources(task: Task, part: PartSpec, has_gpu: bool) -> Task:
    """Return a copy of `task` with the resources that are needed to fit, convert or run a model.

    Memory and time are estimated from the sizes of the data and model files of `part`. The model's
    configured `resources` and conda environment are added, but a `convert` task drops any GPU
    request. `has_gpu` says whether this machine has a GPU. If so, a `fit` or `predict` task
    requests one GPU by default, provided that the model's loader can use a GPU for that step.
    """
    size = part.size
    if part.model.estimator:
        train_mb = size.train_row_count * size.row_value_count * _FLOAT64_SIZE_BYTES / _BYTES_PER_MB
        memory_mb = 2000 + 4 * train_mb
        minutes = 0.5 + train_mb / 5
        is_large = train_mb > 20
    else:
        shard_mb = size.row_count / len(part.shards) * size.row_size_bytes / _BYTES_PER_MB
        model_files = part.dependencies.files.values()
        weights_mb = sum(path.stat().st_size for path in model_files) / _BYTES_PER_MB
        memory_mb = 3000 + 10 * weights_mb
        minutes = 0.5 + shard_mb / 20
        is_large = weights_mb > 20 or shard_mb > 30

    resources = dict(part.model.resources)
    if task.step == "convert":  # it would leave idle the GPU that is meant for the prediction
        resources = _remove_gpu_resources(resources)
    elif has_gpu and task.step in registry.get_loader(part.model).gpu_steps:
        resources.setdefault("gpu", 1)
    is_sharded = task.step == "predict" and len(part.shards) > 1
    environment = part.dependencies.conda_environment
    return replace(
        task,
        estimated_memory_mb=memory_mb,
        estimated_minutes=minutes,
        is_large=is_large or is_sharded or "runtime" in resources,
        requires_submission=True,
        configured_resources=resources,
        conda_environment=str(environment) if environment else None,
    )


def _remove_gpu_resources(resources: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `resources` without the keys in `_GPU_RESOURCES`.

    If any key is removed, `slurm_partition` is removed too, because that setting may name a GPU
    partition.
    """
    if _GPU_RESOURCES.isdisjoint(resources):
        return dict(resources)
    removed_names = _GPU_RESOURCES | {"slurm_partition"}
    return {name: value for name, value in resources.items() if name not in removed_names}


def with_duplicates_resources(task: Task, search: DuplicateSearchSpec) -> Task:
    """Return a copy of the `duplicates` task `task` with estimates of its memory and time.

    The estimates come from the row count and row size in `search`. If the rows total more than
    1,000 MB, the copy also has `is_large` and `requires_submission` set.
    """
    input_mb = search.row_count * search.row_size_bytes / _BYTES_PER_MB
    is_large = input_mb > 1000
    return replace(
        task,
        estimated_memory_mb=1000 + search.row_count * 100 / _BYTES_PER_MB,
        estimated_minutes=input_mb / 500,
        is_large=is_large,
        requires_submission=is_large,
    )


def with_evaluate_resources(task: Task, parts: Sequence[PartSpec], resample_count: int) -> Task:
    """Return a copy of the `evaluate` task `task` with estimates of its memory and time.

    The estimates come from the number of scores (rows times classes) in `parts`. `resample_count`
    is the number of bootstrap resamples, or 0 without a bootstrap. If the estimated time exceeds
    0.4 minutes, the copy also has `is_large` and `requires_submission` set.
    """
    score_count = sum(part.size.row_count * part.size.class_count for part in parts)
    scores_mb = score_count * _FLOAT64_SIZE_BYTES / _BYTES_PER_MB
    minutes = 0.02 + scores_mb * (1 + resample_count / 20) / 100
    is_large = minutes > 0.4
    return replace(
        task,
        estimated_memory_mb=1000 + 8 * scores_mb,
        estimated_minutes=minutes,
        is_large=is_large,
        requires_submission=is_large,
    )
