"""Reading, validation and splitting of a dataset that the config describes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rocflow.config.schema import BLANK_LABEL, ArraySource, DatasetConfig
from rocflow.data.alignment import RowIndex, align_array, align_inputs
from rocflow.data.column_values import compute_missing_mask, factorize_column
from rocflow.data.dataset_builder import create_dataset, finalize_dataset
from rocflow.data.dataset_sources import DatasetSources, format_inputs_note
from rocflow.data.default_inputs import find_quantity_example
from rocflow.data.labels import LabelOptions, compute_strata, encode_labels
from rocflow.data.loaded_dataset import LoadedDataset, TrainingSet
from rocflow.data.row_selection import take_rows
from rocflow.data.splits import (
    split_by_fold_arrays,
    split_by_row_list,
    split_by_value,
    split_randomly,
)
from rocflow.data.time_splits import split_by_time
from rocflow.errors import InputError
from rocflow.formatting import format_list, quote_value
from rocflow.io.array import ArrayRole, InputArray, ParsingAssumptions
from rocflow.io.images import ImageRows
from rocflow.io.names import has_reordered_names, match_names
from rocflow.io.rows import RowSource, TableBackedRows
from rocflow.io.sources import detect_file_type, list_selected_columns, open_rows, read_array
from rocflow.io.tables.rows import TableRows
from rocflow.records import IntArray


def read_dataset(name: str, dataset: DatasetConfig) -> LoadedDataset:
    """Read, validate and split the config entry `datasets.<name>`, and return the dataset.

    Numeric NumPy arrays and image files in `x` are opened, but their values are not read. Raises
    InputError for a missing or invalid file, or a split that cannot be applied.
    """
    sources = DatasetSources.from_config(name, dataset)
    label_options = LabelOptions.from_config(name, dataset)
    filtered_indices = sources.apply_where_filter()
    row_index, y = _read_row_index_and_labels(sources, label_options)

    def read_column(key: str, role: ArrayRole = "labels") -> InputArray:
        array = read_array(sources.get_source(key), role, row_index.ids)
        if sources.is_table_column(dataset.get_arrays()[key]):
            return array
        return align_array(array, row_index)

    groups = read_column("groups") if dataset.groups else None
    data = create_dataset(row_index, y, label_options, groups, filtered_indices)
    if len(data.labels.classes) > 1:  # otherwise a model's columns may still add the second class
        data.labels.get_positive_index()  # raises if `positive` is invalid or ambiguous
    data = _attach_inputs(replace(data, sources=sources), sources)

    rule = dataset.split
    train_group_names: tuple[str, ...] = ()
    if rule.is_random:
        strata = None
        if rule.stratify:
            strata = compute_strata(take_rows(y, filtered_indices), label_options)
        data = split_randomly(data, rule, strata)
    elif rule.folds:
        data = split_by_fold_arrays(data, [read_column("split.folds")])
    elif rule.by and rule.is_:
        data = split_by_value(data, rule, read_column("split.by"))
    elif rule.by:
        data = split_by_time(data, rule, read_column("split.by"))
    elif rule.rows:
        row_list = read_array(sources.get_source("split.rows"), "labels", row_index.ids)
        data = split_by_row_list(data, row_list)
    elif rule.separate_training_data:
        data, train_group_names = _attach_separate_training(data, sources)

    slices = {}
    for slice_name, slice_config in dataset.slices.items():
        role: ArrayRole = "scores" if slice_config.bins else "labels"
        slices[slice_name] = (read_column(f"slices.{slice_name}", role), slice_config.bins)
    weights = read_column("weights", "scores") if dataset.weights else None
    return _attach_notes(finalize_dataset(data, weights, slices, frozenset(train_group_names)))


def _read_y(source: ArraySource, options: LabelOptions, is_in_table: bool = False) -> InputArray:
    """Read and return the labels in `source`, without encoding them.

    `is_in_table` is true if `source` selects columns of the dataset's `table` file. Otherwise an
    empty line of the file is read as a missing label if `options.unknown_labels` contains "blank".
    """
    label_names = (*(options.classes or ()), *options.unknown_labels)
    # An empty line of the dataset's table is skipped for all of its columns, so it is no label.
    allows_missing = BLANK_LABEL in options.unknown_labels and not is_in_table
    return read_array(source, "labels", classes=label_names, allows_missing=allows_missing)


def _read_row_index_and_labels(
    sources: DatasetSources, options: LabelOptions
) -> tuple[RowIndex, InputArray]:
    """Return the dataset's row count and ids as a RowIndex, and its labels in that row order.

    The rows are those of the dataset's table if it has one, and otherwise those of the labels. If
    `y` is not set, the labels are the names of the image subdirectories.
    """
    dataset = sources.dataset
    is_in_table = dataset.y is not None and sources.is_table_column(dataset.y)
    if dataset.y:
        y = _read_y(sources.get_source("y"), options, is_in_table)
    else:
        images = open_rows(sources.get_source("x"))
        assert isinstance(images, ImageRows)
        y = images.get_directory_labels()
    if dataset.table is None or is_in_table:
        return RowIndex.from_array(y), y
    last_column = read_array(replace(sources.table, column=sources.columns[-1]), "labels")
    row_index = replace(RowIndex.from_array(last_column), name=str(sources.table.file))
    return row_index, align_array(y, row_index)


def open_x(
    source: ArraySource,
    y_source: ArraySource | None,
    row_index: RowIndex | None,
    required_indices: IntArray | None = None,
) -> RowSource:
    """Open and return the model inputs in `source`.

    `row_index` has the row count and ids of the labels, and the inputs are returned in that row
    order. If `row_index` is None, the inputs keep their file order. `y_source` is the source of the
    labels, or None to skip the check that the labels are not among the inputs.

    Raises InputError if the rows do not match `row_index`, or if the inputs contain the labels. If
    `source` is a table of image paths, also raises if a file in the rows `required_indices` (None
    means all rows) does not exist.
    """
    x = open_rows(source, row_index.ids if row_index else None)
    if row_index:
        x = align_inputs(x, row_index)
    if isinstance(x, ImageRows):
        return x if source.column is None else x.require_files(required_indices)
    if y_source and isinstance(x, TableRows):
        _reject_labels_in_inputs(source, y_source)
    elif y_source and _is_same_array(source, y_source):
        raise InputError(
            f"{y_source.file} is set both as `x` and as `y`, so the labels would be model"
            " inputs.\nSet `x` to the file of the inputs."
        )
    return x


def _is_same_array(x_source: ArraySource, y_source: ArraySource) -> bool:
    return x_source.file.samefile(y_source.file) and x_source.key == y_source.key


def _reject_labels_in_inputs(x_source: ArraySource, y_source: ArraySource) -> None:
    """Raise InputError if a column of `x_source` has the name and values of a `y_source` column.

    Does nothing if `y_source` is a NumPy file, which has no column names.
    """
    if detect_file_type(y_source) in ("npy", "npz"):
        return
    x_columns = list_selected_columns(x_source)
    y_columns = list_selected_columns(y_source, "labels")
    for y_column, x_index in zip(y_columns, match_names(y_columns, x_columns), strict=True):
        if x_index is None:
            continue
        x_column = x_columns[x_index]
        if _are_columns_equal(x_source, y_source, x_column, y_column):
            raise InputError(
                f"{x_source.file} is set as `x`, but the labels are among its columns, as"
                f" {quote_value(x_column)}.\nList only the input columns under `x`, with `columns:"
                " [...]`."
            )


def _are_columns_equal(
    x_source: ArraySource, y_source: ArraySource, x_column: str, y_column: str
) -> bool:
    """Return whether `x_column` of `x_source` has the same values as `y_column` of `y_source`.

    Rows in which `y_column` is missing are ignored. If both sources are the same table, only the
    two column names are compared.
    """
    if _is_same_array(x_source, y_source):
        return x_column == y_column
    inputs = read_array(replace(x_source, column=x_column, columns=None), "labels")
    labels = read_array(replace(y_source, column=y_column, columns=None), "labels")
    if x_source.id and y_source.id:
        inputs = align_array(inputs, RowIndex.from_array(labels))
    if inputs.values.shape != labels.values.shape:
        return False
    return bool(((inputs.values == labels.values) | compute_missing_mask(labels)).all())


def _attach_inputs(data: LoadedDataset, sources: DatasetSources) -> LoadedDataset:
    """Return `data` with its model inputs, `data.x`, opened.

    If the dataset's config does not set `x`, the inputs are the table columns that
    `DatasetSources.get_default_x_source` selects, and a message that lists those columns is stored
    in `data.notes`. If those columns are invalid as inputs, the error message is stored in
    `data.inputs_error` instead of being raised. Returns `data` unchanged if there are no inputs.
    """
    y_source = sources.get_source("y") if sources.dataset.y else None
    if sources.dataset.x:
        x = open_x(sources.get_source("x"), y_source, data.row_index, data.filtered_indices)
        if isinstance(x, TableBackedRows) and x.row_metadata.assumptions.rows_after_empty_lines:
            return replace(data, x=x)
        # The row count of x confirms any assumption that was made in parsing the labels.
        row_index = replace(data.row_index, assumptions=ParsingAssumptions())
        return replace(data, x=x, row_index=row_index)
    source = sources.get_default_x_source() if sources.dataset.table else None
    if source is None:
        return data
    try:
        x = _open_default_x(source, y_source, data, sources)
    except InputError as error:  # deferred, because `scores` models need no inputs
        return replace(data, inputs_error=str(error))
    return replace(data, x=x, notes=(format_inputs_note(sources.name, source.columns or ()),))


def _open_default_x(
    source: ArraySource, y_source: ArraySource | None, data: LoadedDataset, sources: DatasetSources
) -> RowSource:
    """Open and return the table columns in `source`, which are the inputs if `x` is not set.

    `y_source` is the source of the labels, which must not be among the inputs. Raises InputError
    for a text column with no repeated value, because such a column is probably an id. The column is
    accepted if the dataset's `include` key lists it, or if it holds numbers with a unit or currency
    sign.
    """
    x = open_x(source, y_source, data.row_index)
    assert isinstance(x, TableRows)
    row_indices = data.resolve_indices(data.filtered_indices)
    unique_columns = set(x.find_unique_text_columns(row_indices))
    unique_columns.difference_update(sources.get_included_columns())
    id_columns = [
        column.name
        for column in x.columns
        if column.name in unique_columns and not find_quantity_example(column, row_indices)
    ]
    if id_columns:
        key = f"datasets.{sources.name}"
        raise InputError(
            f"{source.file} has a unique string in every row of {format_list(id_columns)}, which"
            f" is probably an id.\nList each such column under {key}.exclude, or set one as"
            f" {key}.table.id. If a column is a model input, list it under {key}.include."
        )
    return x


def _attach_notes(data: LoadedDataset) -> LoadedDataset:
    """Return `data` with informational messages for the user appended to `data.notes`.

    A message is added for each of these cases:

    - Some labels are unknown.
    - The check for duplicate rows is skipped, because the default inputs are invalid.
    - The image files or their classes are ordered differently than in torchvision's ImageFolder.
    """
    notes = list(data.notes)
    subject = data.labels.options.subject
    known_mask = data.labels.known_mask
    if known_mask is not None:
        unknown_count = np.count_nonzero(~known_mask[data.resolve_indices(data.filtered_indices)])
        if unknown_count:
            notes.append(f"Unknown labels excluded from {subject}: {unknown_count:,}.")
    if data.inputs_error and (data.has_training_rows or data.train_x):
        cause = data.inputs_error.replace("\n", " ")
        notes.append(f"Without inputs, {subject} is not checked for duplicate rows: {cause}")
    if isinstance(data.x, ImageRows) and data.x.scanned_directories:
        notes += _iter_image_order_notes(data, data.x)
    return replace(data, notes=tuple(notes))


def _iter_image_order_notes(data: LoadedDataset, images: ImageRows) -> Iterator[str]:
    """Yield a message for each way in which torchvision would order `images` differently.

    rocflow sorts names in natural order, with 2 before 10, whereas torchvision's ImageFolder puts
    10 before 2. A different file order is reported only if `data` has a seeded random split. A
    different class order is reported only if the dataset does not set `classes`.
    """
    labels = data.labels
    paths = [name.split("/") for name in images.row_metadata.values]
    if data.is_seeded and paths != sorted(paths):
        yield (
            f"The files of {labels.options.subject} are in natural order, with 2 before 10. A"
            " network that was trained in ImageFolder's order, with the same seed, had different"
            " validation rows: to reproduce them, list the files in a table."
        )
    if labels.options.classes is None and list(labels.classes) != sorted(labels.classes):
        yield (
            f"The classes of {labels.options.subject} are in natural order, with 2 before 10. For"
            " a network that was trained in ImageFolder's order, set the model's `classes`."
        )


def _attach_separate_training(
    data: LoadedDataset, sources: DatasetSources
) -> tuple[LoadedDataset, tuple[str, ...]]:
    """Read the files under `split.train`, and add their inputs, labels and groups to `data`.

    Returns the updated dataset and the names of the training groups. Training rows with an unknown
    label are omitted. Raises InputError if the training labels share no class with the validation
    labels, if the training files have mismatched rows, or if the training inputs do not match
    `data.x` in row shape or column order.
    """
    train_config = sources.dataset.split.separate_training_data
    assert train_config is not None
    y_source = None
    row_index = None
    labels = None
    if train_config.y:
        y_source = sources.get_source("split.train.y")
        y = _read_y(y_source, data.labels.options)
        row_index = RowIndex.from_array(y)
        labels = encode_labels(y, data.labels.options)
        if set(data.labels.find_classes(labels.classes)) <= {None}:
            raise InputError(
                f"{y.name} shares no class with the validation labels: it has"
                f" {format_list(labels.classes)}, and they have {format_list(data.labels.classes)}."
                "\nUse the same class names in both."
            )

    train_x = None
    if train_config.x:
        train_x = _open_train_x(data, sources, y_source, row_index)
        if row_index is None:
            row_index = RowIndex(train_x.name, len(train_x))

    row_indices = None
    if labels is not None and labels.labelled_mask is not None:
        row_indices = np.flatnonzero(labels.labelled_mask)
    elif row_index is not None:
        row_indices = np.arange(row_index.row_count)

    group_codes = None
    group_names: tuple[str, ...] = ()
    if train_config.groups:
        ids = row_index.ids if row_index else None
        array = read_array(sources.get_source("split.train.groups"), "labels", ids)
        groups = factorize_column(align_array(array, row_index) if row_index else array)
        group_codes = take_rows(groups.codes, row_indices)
        group_names = groups.names

    train_labels = None if labels is None else labels.take_rows(row_indices)
    training_set = TrainingSet(row_indices, train_labels, group_codes)
    return replace(data, train_x=train_x, separate_training=training_set), group_names


def _open_train_x(
    data: LoadedDataset,
    sources: DatasetSources,
    y_source: ArraySource | None,
    row_index: RowIndex | None,
) -> RowSource:
    """Open and return the training inputs, `split.train.x`.

    `y_source` and `row_index` describe the training labels, and are None if there are none. The
    inputs are returned in the row order of those labels. If the dataset does not set `x` and
    `split.train.x` selects no columns, the columns of `data.x` are selected. Raises InputError if
    the row shape or the column order differs from that of `data.x`.
    """
    source = sources.get_source("split.train.x")
    x = data.x
    if x and sources.dataset.x is None and source.column is None and source.columns is None:
        source = replace(source, columns=x.header)  # the same columns as the table's default
    train_x = open_x(source, y_source, row_index)
    if not x:
        return train_x
    if x.shape[1:] != train_x.shape[1:]:
        raise InputError(
            f"{source.file} has rows of shape {train_x.shape[1:]}, but the rows of `x` have the"
            f" shape {x.shape[1:]}.\nProvide training inputs (split.train.x) and validation inputs"
            " (`x`) with the same row shape."
        )
    if x.header and train_x.header and has_reordered_names(match_names(train_x.header, x.header)):
        raise InputError(
            f"{source.file} has the columns of `x` in another order. Its columns are"
            f" {format_list(train_x.header)}, but the columns of `x` are"
            f" {format_list(x.header)}.\nSet `columns: [...]` to the same list on both `x` and"
            " split.train.x."
        )
    return train_x
