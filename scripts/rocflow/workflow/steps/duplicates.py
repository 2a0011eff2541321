"""The `duplicates` rule, which reads all of a dataset's inputs once on behalf of its models."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rocflow.cache import read_cache_file
from rocflow.data.duplicates import (
    DuplicateResult,
    compute_case_digests,
    find_duplicates,
    make_label_keys,
)
from rocflow.data.loaded_dataset import LoadedDataset
from rocflow.errors import InputError
from rocflow.io.rows import RowSource
from rocflow.records import IntArray, PartId
from rocflow.workflow.execution.task_cache import save_pickle
from rocflow.workflow.steps.common.context import TaskContext
from rocflow.workflow.steps.common.dataset_overlap import Overlap, find_overlaps


@dataclass
class DuplicateSearchResult:
    """The output of a `duplicates` task."""

    case_digests: IntArray | None = None  # a digest of each row of x, unless the rows have ids
    duplicates_by_fold: dict[PartId, DuplicateResult] = field(default_factory=dict)
    # The overlap with the dataset of `choose_on`, for any model and for one that was fitted there.
    overlap: Overlap = field(default_factory=Overlap)
    overlap_if_fitted: Overlap = field(default_factory=Overlap)


def load_search_result(path: Path) -> DuplicateSearchResult:
    """Load the `DuplicateSearchResult` that is cached at `path`.

    If the file is missing or damaged, delete it and raise InputError.
    """
    result: DuplicateSearchResult | None = read_cache_file(path, pickle.load)
    if result is None:
        path.unlink(missing_ok=True)
        raise InputError(
            f"the cache file {path} was missing or damaged.\nRun again to recompute it."
        )
    return result


def run_duplicates(context: TaskContext) -> None:
    """Search the dataset of `context.spec` for duplicate rows, and cache a `DuplicateSearchResult`.

    The result lists each fold's validation rows that duplicate a training row, and any rows that
    also occur in the `choose_on` dataset. If the dataset has inputs but no row ids, the result also
    has a hash of each row's inputs.
    """
    plan = context.plan
    search = context.spec.duplicate_search
    assert search
    data = plan.load_dataset(context.spec.dataset)
    x = data.x or search.model_x
    row_sources = [x, data.train_x]
    if search.choice_dataset:
        choice_data = plan.load_dataset(search.choice_dataset)
        row_sources += [choice_data.x, choice_data.train_x]
    file_digests = plan.get_digests(
        path for source in row_sources if source for path in source.files
    )
    result = DuplicateSearchResult()
    with plan.verify_inputs(file_digests):
        if x and data.case_digests is None:
            row_indices = data.resolve_indices(data.filtered_indices)
            result.case_digests = np.zeros(data.row_count, np.uint64)
            result.case_digests[row_indices] = compute_case_digests(x, row_indices, file_digests)
        if x and (data.train_x or data.has_training_rows):
            result.duplicates_by_fold = _find_fold_duplicates(data, x)
        if search.choice_dataset:
            result.overlap, result.overlap_if_fitted = find_overlaps(
                data, choice_data, search.choice_dataset, file_digests
            )
    save_pickle(search.output_path, result)


def _find_fold_duplicates(data: LoadedDataset, x: RowSource) -> dict[PartId, DuplicateResult]:
    """Return, for each fold of `data`, the validation rows of `x` that duplicate a training row.

    The training rows are those of `data.train_x`, or else of `x`. Flipped and rotated images count
    as duplicates, and matches that chance can explain do not. A fold without training rows is
    omitted.
    """
    index_splits = {}
    label_keys = []
    for fold_id in data.folds:
        split = data.get_split(fold_id)
        if split.train_indices is not None:
            index_splits[split.id] = (split.validation_indices, split.train_indices)
            label_keys.append(make_label_keys(split))
    results = find_duplicates(x, data.train_x or x, list(index_splits.values()), label_keys)
    return dict(zip(index_splits, results, strict=True))
