"""Reading and validation of a configured model's inputs and scores against a dataset."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from rocflow.config.schema import ArraySource, ModelConfig
from rocflow.data.alignment import align_array
from rocflow.data.column_values import convert_to_floats
from rocflow.data.dataset_reader import open_x
from rocflow.data.loaded_dataset import LoadedDataset, Split
from rocflow.data.output_types import reshape_to_matrix
from rocflow.data.parts import build_parts
from rocflow.data.row_selection import scatter_rows
from rocflow.data.score_columns import (
    ColumnMetadata,
    RawScores,
    ScoreOptions,
    infer_column_metadata,
    match_columns,
)
from rocflow.data.thresholds import get_configured_thresholds
from rocflow.errors import InputError
from rocflow.hashing import hash_arrays, hash_json
from rocflow.io import npy
from rocflow.io.array import InputArray, RowIds
from rocflow.io.row_digests import hash_ids
from rocflow.io.rows import RowSource
from rocflow.io.sources import detect_file_type, read_array
from rocflow.records import Finding, IntArray, Part, PartId

MAX_PRECHECK_SIZE_BYTES = 2**24  # only the shape of a larger .npy of scores is checked in planning


def open_inputs(model: ModelConfig, data: LoadedDataset, model_name: str = "NAME") -> RowSource:
    """Return the inputs of `model`: `model.x` opened if that is set, and otherwise `data.x`.

    Raises InputError if neither is set, or if the inputs are invalid. `model_name` is used only in
    error messages.
    """
    sources = data.sources
    if model.x and sources:
        y_source = sources.get_source("y") if sources.dataset.y else None
        source = sources.resolve_source(model.x, f"models.{model_name}.x")
        return open_x(source, y_source, data.row_index, data.filtered_indices)
    if data.x is not None:
        return data.x
    if data.inputs_error:
        raise InputError(data.inputs_error)
    label_options = data.labels.options
    raise InputError(
        f'model "{model_name}" requires inputs, but {label_options.subject} has no `x`.\nSet'
        f" {label_options.format_key('x')} to the model inputs, or restrict the model to other"
        f" datasets with models.{model_name}.datasets."
    )


def _resolve_scores_source(model_name: str, model: ModelConfig, data: LoadedDataset) -> ArraySource:
    assert model.scores is not None
    assert data.sources is not None
    return data.sources.resolve_source(model.scores, f"models.{model_name}.scores")


def _read_scores_array(source: ArraySource, model: ModelConfig, data: LoadedDataset) -> InputArray:
    class_names = list(dict.fromkeys(data.labels.classes + data.labels.stored_names))
    is_in_table = bool(model.scores and data.is_table_column(model.scores))
    allows_missing = model.missing == "drop" and not is_in_table
    return read_array(source, "scores", data.row_index.ids, class_names, allows_missing)


def compute_scores_digest(
    model: ModelConfig, data: LoadedDataset, file_digests: Mapping[Path, str]
) -> str:
    """Return a hash of the values, column names and ids that `model.scores` selects.

    Other columns of the same table do not affect the hash. A NumPy file is not read: the hash is
    computed from the file's digest in `file_digests` and, for an .npz archive, the array's name.
    """
    source = _resolve_scores_source("NAME", model, data)
    if detect_file_type(source) in ("npy", "npz"):
        return hash_json([file_digests[source.file], source.key])
    array = _read_scores_array(source, model, data)
    ids_digest = ""
    if array.ids and array.ids.is_declared:
        ids_digest = hash_arrays(hash_ids(array.ids.values))
    return hash_json([hash_arrays(convert_to_floats(array)), array.header, ids_digest])


def _find_rows_by_id(
    model: ModelConfig, data: LoadedDataset, split: Split, ids: RowIds
) -> IntArray | None:
    """Return the indices of the rows of `data` whose id is in `ids`, the ids of a scores file.

    Returns None if `data` has no ids. All validation rows of `split` are added to the result unless
    `model.missing` is "drop" and at least one id matches. Aligning the scores with the result then
    raises an error for any validation row that has no score.
    """
    if data.case_digests is None:
        return None
    row_mask = np.isin(data.case_digests, hash_ids(ids.values))
    if model.missing is None or not row_mask.any():
        row_mask[split.validation_indices] = True
    return np.flatnonzero(row_mask)


def _infer_scored_rows(
    model_name: str,
    model: ModelConfig,
    data: LoadedDataset,
    split: Split,
    scores: InputArray,
    is_per_fold_file: bool,
) -> IntArray | None:
    """Return the indices of the dataset rows that `scores` covers, or None if it covers all rows.

    If the config sets `id` for `scores`, returns the result of `_find_rows_by_id`. Otherwise
    `scores` must have as many rows as the dataset, as the validation rows, or as the labelled
    validation rows. With cross-validation, the validation rows are those of `split` if
    `is_per_fold_file` is true, and otherwise those of all folds. The indices are ascending if
    `model.order` is "file", and otherwise in the order in which the split produced them.

    Raises InputError for any other row count, if `model.order` is "split" but `scores` also covers
    non-validation rows, or if `model.order` is None for only the validation rows of a seeded
    holdout.
    """
    if scores.ids is not None and scores.ids.is_declared:
        return _find_rows_by_id(model, data, split, scores.ids)
    order_key = f"models.{model_name}.order"
    is_out_of_fold = len(data.folds) > 1 and not is_per_fold_file
    if is_out_of_fold:
        sampled_indices = data.resolve_indices(data.filtered_indices)
        labelled_indices = data.resolve_indices(data.get_evaluated_indices())
    else:
        sampled_indices = split.sampled_indices
        labelled_indices = split.validation_indices
    sampled_count = len(sampled_indices)

    if len(scores) == data.row_count:
        if model.order == "split" and sampled_count < data.row_count:
            raise InputError(
                f"{order_key} is `split`, which applies to a file of only the {sampled_count}"
                f" validation rows, but {scores.name} has all {data.row_count} rows.\nRemove"
                f" {order_key} if the rows are in the order of the labels."
            )
        return None
    if len(scores) == sampled_count:
        row_indices = sampled_indices
    elif len(scores) == len(labelled_indices):
        row_indices = labelled_indices
    else:
        detail = ""
        if sampled_count < data.row_count:
            detail = f", of which {sampled_count} are validation rows"
            if not is_out_of_fold:
                detail += "".join(f" of {name}" for name in split.id.slice_names)
        raise data.row_index.make_row_count_error(scores, detail)
    if model.order is None and split.is_seeded and len(data.folds) == 1:
        raise InputError(
            f"{scores.name} has the {len(row_indices)} validation rows of a seeded split, but"
            f" their order is ambiguous.\nSet {order_key} to `split` (scikit-learn's shuffled"
            " order) or `file` (ascending row indices)."
        )
    return np.sort(row_indices) if model.order == "file" else row_indices


def read_scores(
    model_name: str,
    model: ModelConfig,
    data: LoadedDataset,
    split: Split,
    is_per_fold_file: bool = False,
) -> RawScores:
    """Read `model.scores`, and return the scores of the rows `split.validation_indices`, in order.

    `is_per_fold_file` is true if the file belongs to the fold of `split`, and so may hold only that
    fold's rows. With `missing: drop`, a row whose id is not in the file gets NaN. Raises InputError
    if the file is invalid, or if its rows or header do not match the labels.
    """
    assert model.scores is not None
    array = _read_scores_array(_resolve_scores_source(model_name, model, data), model, data)
    scored_indices = None
    if not data.is_table_column(model.scores):
        scored_indices = _infer_scored_rows(model_name, model, data, split, array, is_per_fold_file)
        key = f"models.{model_name}.order"
        hint = ""
        if scored_indices is not None:
            hint = f"Correct {key}, or save the table without an index if its order is correct."
        elif model.order is None:
            hint = (
                "Sort the table by its index. If its rows are already in the order of the labels,"
                f" set {key} to `file`."
            )
        array = align_array(array, data.row_index, scored_indices, hint)
    scores = reshape_to_matrix(convert_to_floats(array), array.name)
    positions = split.validation_indices
    if scored_indices is not None:
        position_by_row = scatter_rows(
            np.arange(len(scored_indices)), scored_indices, data.row_count, fill_value=-1
        )
        positions = position_by_row[split.validation_indices]
    if not np.array_equal(positions, np.arange(len(scores))):
        scores = scores.take(positions, axis=0)
        scores[positions < 0] = np.nan  # ids that the file lacks
    options = ScoreOptions.from_model(model_name, model)
    return RawScores(split.id, scores, infer_column_metadata(array, split.labels, options))


def build_model_parts(
    model_name: str,
    model: ModelConfig,
    data: LoadedDataset,
    raw_scores: Sequence[RawScores],
    case_digests: IntArray | None = None,
) -> tuple[list[Part], list[Finding]]:
    """Return a configured model's `raw_scores` as validated parts, and findings on excluded rows.

    This calls `build_parts` with the settings of `model`. `case_digests` has a hash of every row of
    `data`, which identifies that row across versions.
    """
    return build_parts(data, raw_scores, ScoreOptions.from_model(model_name, model), case_digests)


def check_columns(
    model_name: str, model: ModelConfig, split: Split, column_count: int, columns: ColumnMetadata
) -> None:
    """Raise InputError if `column_count` score columns do not match the classes of `split`.

    `columns` has any class names that the model reports for its score columns. Also raises if
    `model.threshold` is invalid for those classes.
    """
    options = ScoreOptions.from_model(model_name, model)
    labels, _ = match_columns(split.labels, column_count, columns, options)
    get_configured_thresholds(labels, options)


def _check_scores(
    model_name: str, model: ModelConfig, data: LoadedDataset, fold: PartId | None
) -> None:
    """Read `model.scores`, and raise InputError if the scores are invalid for `data`.

    `fold` is the fold that the scores file belongs to, or None if the file covers all folds. For a
    NumPy array larger than `MAX_PRECHECK_SIZE_BYTES`, the values are not read or validated.
    """
    source = _resolve_scores_source(model_name, model, data)
    is_per_fold_file = fold is not None
    fold_ids = data.folds if fold is None else (fold,)
    splits = [data.get_split(fold_id) for fold_id in fold_ids]
    file_type = detect_file_type(source)
    if file_type in ("npy", "npz"):
        stored_array = npy.read_array_header(source, is_archive=file_type == "npz")
        if stored_array.size_bytes > MAX_PRECHECK_SIZE_BYTES:
            stub = InputArray(stored_array.name, np.broadcast_to(0.0, stored_array.shape))
            _infer_scored_rows(model_name, model, data, splits[0], stub, is_per_fold_file)
            column_count = reshape_to_matrix(stub.values, stored_array.name).shape[1]
            check_columns(model_name, model, splits[0], column_count, ColumnMetadata())
            return
    raw_scores = [read_scores(model_name, model, data, split, is_per_fold_file) for split in splits]
    build_model_parts(model_name, model, data, raw_scores)


def _check_training_data(
    model_name: str, model: ModelConfig, data: LoadedDataset, split: Split
) -> None:
    """Raise InputError if the estimator `model` cannot be fitted on the training rows of `split`.

    The error is raised in these cases:

    - The config does not say which rows are the training rows (`data.fit_error` is set).
    - There are no labelled training rows, or the separate training files have no inputs.
    - The training rows are in separate files, and `model` sets its own `x`.
    """
    label_options = data.labels.options
    if data.fit_error:
        raise InputError(f'model "{model_name}" must be fitted, but {data.fit_error}')
    if split.train_labels is None or (data.separate_training and data.train_x is None):
        raise InputError(
            f'model "{model_name}" must be fitted, but {label_options.subject} has no training'
            f" rows.\nSet {label_options.format_key('split')} to a holdout such as"
            f" `{{validation: 0.2}}`, to cross-validation such as `{{folds: 5}}`, or to separate"
            f" training files with `{{train: {{x: FILE, y: FILE}}}}`."
        )
    if model.x and data.separate_training:
        raise InputError(
            f"models.{model_name}.x has no training rows, because {label_options.subject} reads"
            " its training inputs from split.train.x, which a model cannot override.\nRemove"
            f" models.{model_name}.x, and define a separate dataset that has the model's"
            " validation inputs as `x` and its training inputs as split.train.x."
        )


def check_model(
    model_name: str,
    model: ModelConfig,
    data: LoadedDataset,
    is_fitted_elsewhere: bool = False,
    fold: PartId | None = None,
) -> None:
    """Raise InputError if the config shows that `model` cannot be evaluated on `data`.

    If `model.scores` is set, that file is validated. `fold` is the fold that the file belongs to,
    or None if the file covers all folds. For other models, the inputs, the training rows, `classes`
    and `threshold` are checked where they apply, without loading the model. `is_fitted_elsewhere`
    is true if the estimator is fitted on another dataset, and skips the check of the training rows.
    """
    if model.scores:
        _check_scores(model_name, model, data, fold)
        return
    split = data.get_split(data.folds[0])
    if model.ensemble is None:
        open_inputs(model, data, model_name)
    if model.estimator and not is_fitted_elsewhere:
        _check_training_data(model_name, model, data, split)
    if model.classes:
        check_columns(model_name, model, split, len(model.classes), ColumnMetadata())
    elif len(split.labels.classes) > 1:
        get_configured_thresholds(split.labels, ScoreOptions.from_model(model_name, model))
