"""Construction of a dataset from arrays, which may come from files or from a Python call.

A dataset is built in three steps: `create_dataset`, an optional `split_*` function, and
`finalize_dataset`.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.data.alignment import RowIndex
from rocflow.data.column_values import (
    Factorization,
    convert_to_floats,
    factorize_column,
    require_single_column,
)
from rocflow.data.labels import LabelOptions, encode_labels
from rocflow.data.loaded_dataset import LoadedDataset, SplitIndices
from rocflow.data.row_selection import scatter_rows, take_rows
from rocflow.data.slices import encode_slice
from rocflow.data.time_splits import index_group_days
from rocflow.errors import InputError
from rocflow.formatting import quote_value
from rocflow.io.array import InputArray, compute_min_max
from rocflow.records import SINGLE_PART, Categorical, Finding, FloatArray, IntArray

MAX_WEIGHT = 1e50  # a variance takes its fourth power


def create_dataset(
    row_index: RowIndex,
    y: InputArray,
    label_options: LabelOptions,
    groups: InputArray | None,
    filtered_indices: IntArray | None = None,
) -> LoadedDataset:
    """Encode the labels `y` and the `groups`, and return a dataset that has no training rows yet.

    `row_index` has the dataset's row count and ids. `filtered_indices` has the rows that satisfy
    the dataset's `where` filter, or is None for all rows. All of those rows become validation rows.
    Raises InputError for invalid labels or groups, or if `label_options.aggregate` is set and
    `groups` is None.
    """
    labels = encode_labels(y, label_options, filtered_indices)
    split_indices = {SINGLE_PART: SplitIndices(filtered_indices)}
    data = LoadedDataset(row_index, labels, filtered_indices, split_indices=split_indices)
    if groups is None:
        if label_options.aggregate:
            groups_key = label_options.format_key("groups")
            raise InputError(
                f"{label_options.format_key('aggregate')} requires groups, because it combines the"
                f" rows of each group, but {groups_key} is not set.\nSet {groups_key} to a column"
                " or array with each row's group, or remove `aggregate`."
            )
        return data
    filtered_groups = factorize_column(take_rows(groups, filtered_indices))
    group_codes = scatter_rows(filtered_groups.codes, filtered_indices, len(y))
    all_groups = Factorization(filtered_groups.unique_values, group_codes)
    return replace(data, groups=all_groups, days=index_group_days(all_groups))


def finalize_dataset(
    data: LoadedDataset,
    weights: InputArray | None,
    slices: Mapping[str, tuple[InputArray, int | None]],
    train_group_names: Collection[str] = (),
) -> LoadedDataset:
    """Return `data`, which is already split, with its weights, slices and any `group-leak` finding.

    `slices` maps each slice variable's name to a pair: the variable's values, and a number of
    quantile bins or None for one slice per distinct value. `weights` and the slice values have an
    entry for every row, but only the labelled validation rows are used. `train_group_names` has the
    groups of the training rows if those rows are in separate files.

    Raises InputError if a fold has no labelled validation row, if a weight or slice is invalid, or
    if the `aggregate` setting is used and a label, slice or weight varies within a group.
    """
    for fold in data.folds:
        validation_indices = data.get_validation_indices(fold)
        if validation_indices is not None and not len(validation_indices):
            location = "".join(f" in {name}" for name in fold.slice_names)
            raise InputError(
                f"{data.labels.options.subject} has no validation row with a known label{location}."
                "\nChange the split so that it selects rows whose label is not listed under"
                f" {data.labels.options.format_key('unknown')}."
            )
    evaluated_indices = data.get_evaluated_indices()
    encoded_slices = {}
    for name, (array, bin_count) in slices.items():
        encoded = encode_slice(name, take_rows(array, evaluated_indices), bin_count)
        codes = scatter_rows(encoded.codes, evaluated_indices, data.row_count, fill_value=-1)
        encoded_slices[name] = Categorical(codes, encoded.categories)
    data = replace(data, slices=encoded_slices)
    data = _mark_group_leaks(data, train_group_names)
    if weights is not None:
        values = _parse_weights(take_rows(weights, evaluated_indices))
        data = replace(data, weights=scatter_rows(values, evaluated_indices, data.row_count))
    if data.labels.options.aggregate:
        _check_constant_in_groups(data, data.resolve_indices(evaluated_indices))
    return data


def _parse_weights(array: InputArray) -> FloatArray:
    """Return the single column `array` as float64 sampling weights.

    Raises InputError if a weight is missing, negative or non-numeric, if a positive weight is
    outside 1 / `MAX_WEIGHT` to `MAX_WEIGHT`, or if all weights are 0.
    """
    column = require_single_column(array)
    values = convert_to_floats(column, "Provide weights that are at least 0.").reshape(-1)
    low, high = compute_min_max(values)
    if np.isnan(low):
        raise array.build_missing_value_error(np.isnan(values).argmax())
    if low < 0 or np.isinf(high):
        row = np.argmax((values < 0) | np.isinf(values))
        raise InputError(
            f"{array.name} has the invalid weight {values[row]:g} in {array.format_row(row)}.\n"
            "Provide finite weights that are at least 0."
        )
    smallest_positive = float(values.min(initial=np.inf, where=values > 0))
    if high > MAX_WEIGHT or smallest_positive < 1 / MAX_WEIGHT:
        weight = high if high > MAX_WEIGHT else smallest_positive
        raise InputError(
            f"{array.name} has a positive weight outside the supported range, {1 / MAX_WEIGHT:g}"
            f" to {MAX_WEIGHT:g}: {weight:g} in {array.format_row(np.argmax(values == weight))}.\n"
            "Rescale the weights so that every positive weight is in that range."
        )
    if high == 0:
        raise InputError(
            f"{array.name} has the weight 0 in every validation row.\nProvide a positive weight"
            " for at least one validation row."
        )
    return values.astype(np.float64, copy=False)


def _mark_group_leaks(data: LoadedDataset, train_group_names: Collection[str]) -> LoadedDataset:
    """Return `data` with a `group-leak` finding if a group has both training and validation rows.

    The result's `group_leak_indices` has each fold's validation rows in such groups. If the
    training rows are in separate files, `train_group_names` has the names of their groups.
    Otherwise `train_group_names` is empty, and the training rows of each fold are used. Returns
    `data` unchanged if there is no such group.
    """
    if data.groups is None or not (train_group_names or data.has_training_rows):
        return data
    codes = data.groups.codes
    leak_mask = np.zeros(data.row_count, bool)
    leak_indices_by_fold = {}
    for fold, indices in data.split_indices.items():
        train_group_mask = np.zeros(len(data.groups.unique_values), bool)
        if train_group_names:
            train_group_mask[:] = [name in train_group_names for name in data.group_names]
        else:
            train_group_mask[codes[data.filter_labelled(indices.train)]] = True
        validation_indices = data.resolve_indices(data.get_validation_indices(fold))
        leak_indices = validation_indices[train_group_mask[codes[validation_indices]]]
        if len(leak_indices):
            leak_indices_by_fold[fold] = leak_indices
            leak_mask[leak_indices] = True
    if not leak_indices_by_fold:
        return data
    evaluated_codes = codes[data.resolve_indices(data.get_evaluated_indices())]
    fold_count = len(data.split_indices)
    location = f" in {len(leak_indices_by_fold)} of {fold_count} folds" if fold_count > 1 else ""
    # With separate training groups this text is hashed into a version's inputs, so rewording it
    # would add a version to users' histories.
    message = (
        f"{len(np.unique(codes[leak_mask])):,} of {len(np.unique(evaluated_codes)):,} validation"
        f" groups ({leak_mask.sum():,} of {len(evaluated_codes):,} rows) also have training"
        f" rows{location}, so the metrics are likely too good. Keep each group on one side, as"
        " by_group: true does, and train again."
    )
    findings = (Finding("group-leak", message),)
    return replace(data, findings=findings, group_leak_indices=leak_indices_by_fold)


def _check_constant_in_groups(data: LoadedDataset, row_indices: IntArray) -> None:
    """Raise InputError if two rows of one group differ in their label, slice value or weight.

    Only the rows `row_indices` of `data` are compared.
    """
    assert data.groups is not None
    labels = data.labels
    columns: list[tuple[str, IntArray, NDArray[Any]]] = []
    if labels.codes.ndim == 1:
        columns.append(("label", row_indices, labels.codes))
    else:
        for class_index, name in enumerate(labels.classes):
            known_indices = row_indices
            if labels.known_mask is not None:
                known_indices = row_indices[labels.known_mask[row_indices, class_index]]
            description = f"label {quote_value(name)}"
            columns.append((description, known_indices, labels.codes[:, class_index]))
    for name, encoded in data.slices.items():
        columns.append((f'slice "{name}"', row_indices, encoded.codes))
    if data.weights is not None:
        columns.append(("weight", row_indices, data.weights))

    for description, indices, values in columns:
        group_codes = data.groups.codes[indices]
        reference_rows = np.empty(len(data.groups.unique_values), np.int64)
        reference_rows[group_codes] = indices
        mismatch_mask = values[indices] != values[reference_rows[group_codes]]
        if mismatch_mask.any():
            position = mismatch_mask.argmax()
            group_code = group_codes[position]
            raise InputError(
                f"{labels.options.format_key('aggregate')} reduces each group to one row, but the"
                f" {description} varies in the group {quote_value(data.group_names[group_code])}:"
                f" rows {indices[position]} and {reference_rows[group_code]} (counting from 0)"
                f" differ.\nGive all rows of that group the same {description}, or remove"
                " `aggregate`."
            )
