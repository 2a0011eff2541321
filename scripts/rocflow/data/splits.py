"""Division of a dataset into training and validation rows: at random, by a column or by a list."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rocflow.config.schema import MAX_FOLDS, SplitConfig
from rocflow.data.alignment import RowIndex, align_array, check_row_list_header
from rocflow.data.column_values import (
    factorize_column,
)
from rocflow.data.loaded_dataset import Folds, LoadedDataset, SplitIndices
from rocflow.data.row_selection import (
    encode_with_blanks,
    scatter_rows,
    select_rows_by_value,
    take_rows,
)
from rocflow.errors import InputError
from rocflow.formatting import format_list, quote_value
from rocflow.io.array import InputArray
from rocflow.records import SINGLE_PART, BoolArray, Categorical, IntArray, PartId


def split_randomly(
    data: LoadedDataset, rule: SplitConfig, strata: IntArray | None
) -> LoadedDataset:
    """Return `data` with a seeded random holdout or cross-validation split, as `rule` configures.

    Only the rows `data.filtered_indices` (None means all rows) are split. `strata` has the stratum
    of each of those rows, from `compute_strata`, or is None for an unstratified split. Raises
    InputError if scikit-learn rejects the split, for example because there are too few rows.
    """
    row_indices = data.resolve_indices(data.filtered_indices)
    groups = data.groups.codes[row_indices] if data.groups and rule.by_group else None
    split_indices: Mapping[PartId, SplitIndices]
    try:
        with warnings.catch_warnings():
            # A class with fewer rows than folds is reported later, as absent from those folds.
            warnings.filterwarnings("ignore", "The least populated class|The number of unique")
            if isinstance(rule.folds, int):
                split_indices = _sample_folds(rule, row_indices, data.row_count, strata, groups)
            else:
                split_indices = {SINGLE_PART: _sample_holdout(rule, row_indices, strata, groups)}
    except ValueError as error:
        population = f"{len(row_indices):,} rows"
        if groups is not None:
            population = f"{len(np.unique(groups)):,} groups"
        hint = "Use fewer folds" if rule.folds else "Change the validation size"
        alternative = (
            ("remove `stratify`") if rule.stratify else ("set `split: none` to use every row")
        )
        raise InputError(
            f"{data.labels.options.format_key('split')} cannot be sampled from {population}:"
            f" {error}\n{hint}, or {alternative}."
        ) from None
    return replace(data, split_indices=split_indices, is_seeded=True)


def _sample_holdout(
    rule: SplitConfig, row_indices: IntArray, strata: IntArray | None, groups: IntArray | None
) -> SplitIndices:
    """Divide `row_indices` randomly into validation and training indices, seeded by `rule.seed`.

    `rule.validation` is the validation size: a fraction if below 1, and otherwise a count. `strata`
    and `groups` have an entry for each of `row_indices`, or are None if unused. The splitter is
    scikit-learn's GroupShuffleSplit if `rule.by_group` is true, else StratifiedShuffleSplit if
    `rule.stratify` is true, else ShuffleSplit.
    """
    from sklearn.model_selection import GroupShuffleSplit, ShuffleSplit, StratifiedShuffleSplit

    assert rule.validation is not None
    test_size = rule.validation if rule.validation < 1 else int(rule.validation)
    if rule.by_group:
        splitter_class = GroupShuffleSplit
    else:
        splitter_class = StratifiedShuffleSplit if rule.stratify else ShuffleSplit
    splitter = splitter_class(n_splits=1, test_size=test_size, random_state=rule.seed)
    train_positions, validation_positions = next(splitter.split(row_indices, strata, groups))
    return SplitIndices(row_indices[validation_positions], row_indices[train_positions])


def _sample_folds(
    rule: SplitConfig,
    row_indices: IntArray,
    row_count: int,
    strata: IntArray | None,
    groups: IntArray | None,
) -> Folds:
    """Divide `row_indices` randomly into `rule.folds` folds, once for each of `rule.repeats`.

    `rule.by_group` and `rule.stratify` select the scikit-learn k-fold splitter, and `rule.seed`
    seeds the shuffling. `strata` and `groups` have an entry for each of `row_indices`, or are None
    if unused. `row_count` is the dataset's row count. Rows outside `row_indices` are in no fold.
    """
    from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

    if rule.by_group:
        splitter_class = StratifiedGroupKFold if rule.stratify else GroupKFold
    else:
        splitter_class = StratifiedKFold if rule.stratify else KFold
    assert isinstance(rule.folds, int)
    fold_names = tuple(map(str, range(rule.folds)))
    random_state = np.random.RandomState(rule.seed)  # shared by all repeats, as in RepeatedKFold
    assignments = []
    for _ in range(rule.repeats or 1):
        codes = np.full(row_count, -1, np.int16)
        splitter = splitter_class(rule.folds, shuffle=True, random_state=random_state)
        for fold_index, (_, positions) in enumerate(splitter.split(row_indices, strata, groups)):
            codes[row_indices[positions]] = fold_index
        assignments.append(Categorical(codes, fold_names))
    return _build_folds(assignments)


def _build_folds(assignments: Sequence[Categorical]) -> Folds:
    """Return a `Folds` for `assignments`, which has one item for each cross-validation repeat.

    Each item has the fold of every row. The repeats are numbered from 0, except that a single
    repeat has the key None.
    """
    if len(assignments) == 1:
        return Folds({None: assignments[0]})
    return Folds(dict(enumerate(assignments)))


def split_by_fold_arrays(data: LoadedDataset, arrays: Sequence[InputArray]) -> LoadedDataset:
    """Return `data` with the cross-validation folds that `arrays` assigns.

    `arrays` has one array for each repetition of the cross-validation, with the name or number of
    each row's fold. Raises InputError unless each array has 2 to `MAX_FOLDS` distinct values and no
    missing value.
    """
    assignments = []
    for array in arrays:
        column = factorize_column(take_rows(array, data.filtered_indices))
        fold_count = len(column.unique_values)
        if not 2 <= fold_count <= MAX_FOLDS:
            raise InputError(
                f"{array.name} defines {fold_count:,} folds ({format_list(column.names)}); expected"
                f" 2 to {MAX_FOLDS:,}.\nProvide an array with the name or number of each row's"
                " fold."
            )
        codes = scatter_rows(column.codes, data.filtered_indices, data.row_count, fill_value=-1)
        assignments.append(Categorical(codes, column.names))
    return replace(data, split_indices=_build_folds(assignments))


def split_by_masks(
    data: LoadedDataset, validation_mask: BoolArray, train_mask: BoolArray
) -> LoadedDataset:
    """Return `data` with the validation and training rows that the two masks select.

    Each mask has an entry for each row in `data.filtered_indices`, or for every row if that is
    None.
    """
    row_indices = data.resolve_indices(data.filtered_indices)
    indices = SplitIndices(row_indices[validation_mask], row_indices[train_mask])
    return replace(data, split_indices={SINGLE_PART: indices})


def split_by_value(data: LoadedDataset, rule: SplitConfig, array: InputArray) -> LoadedDataset:
    """Return `data` split by each row's value in `array`, which is the column `split.by`.

    The validation rows have a value in `rule.is_`. The training rows have a value in `rule.train`,
    or are all other rows if `rule.train` is not set. If those other rows have several distinct
    values, they may include a test set, so the result's `fit_error` is set to a message that is
    raised if an estimator is to be fitted.

    Raises InputError if a listed value matches no row, or is in both `rule.is_` and `rule.train`.
    """
    key = data.labels.options.format_key("split")
    array = take_rows(array, data.filtered_indices)
    validation_mask = select_rows_by_value(array, rule.is_ or (), f"{key}.is")
    if isinstance(rule.train, tuple):
        train_mask = select_rows_by_value(array, rule.train, f"{key}.train")
        if (train_mask & validation_mask).any():
            shared_value = array.values.reshape(-1)[(train_mask & validation_mask).argmax()]
            raise InputError(
                f"{key}.is and {key}.train share a value, {quote_value(shared_value)}, so its rows"
                " would be both validation and training rows.\nList each value under only one of"
                " the two keys."
            )
        return split_by_masks(data, validation_mask, train_mask)
    encoded = encode_with_blanks(array)
    remaining_codes = np.unique(encoded.codes[~validation_mask])
    remaining_values = [encoded.categories[code] for code in remaining_codes]
    if len(remaining_values) > 1:
        fit_error = (
            f"{key} does not specify which of {format_list(remaining_values)} are the training"
            f" rows.\nList the values of the training rows under {key}.train, so that no model is"
            " fitted on a test set."
        )
        data = replace(data, fit_error=fit_error)
    return split_by_masks(data, validation_mask, ~validation_mask)


def split_by_row_list(data: LoadedDataset, array: InputArray) -> LoadedDataset:
    """Return `data` with the validation rows that `array` selects, and all others as training rows.

    `array` holds zero-based row indices, or a boolean or 0/1 mask. Rows that the dataset's `where`
    filter excludes are in neither set. Raises InputError if `array` is invalid, or if no validation
    row remains.
    """
    validation_indices = _parse_row_list(array, data.row_index)
    row_indices = data.resolve_indices(data.filtered_indices)
    if data.filtered_indices is not None:
        validation_indices = validation_indices[np.isin(validation_indices, row_indices)]
    if not len(validation_indices):
        detail = "" if data.filtered_indices is None else " among the rows that satisfy `where`"
        raise InputError(
            f"{array.name} selects no validation row{detail}.\nSelect at least one row, or set"
            " `split: none` to use every row."
        )
    train_indices = row_indices[~np.isin(row_indices, validation_indices)]
    indices = SplitIndices(validation_indices, train_indices)
    return replace(data, split_indices={SINGLE_PART: indices})


def _parse_row_list(array: InputArray, row_index: RowIndex) -> IntArray:
    """Return the row indices that `array` selects, either as a list of indices or as a mask.

    A mask has a boolean, or a 0 or 1, for every row of the dataset. `row_index` has the dataset's
    row count and ids. Raises InputError if a mask does not match those rows, if an index is
    repeated, out of range or not an integer, or if the first line of an index file may be a header.
    """
    column = factorize_column(array)
    row_count = row_index.row_count
    is_integer_mask = set(column.unique_values) <= {0, 1} and len(array) == row_count > 2
    if isinstance(column.unique_values[0], bool) or is_integer_mask:
        column = factorize_column(align_array(array, row_index))
        return np.flatnonzero(np.array(column.unique_values, bool)[column.codes])
    for code, value in enumerate(column.unique_values):
        if isinstance(value, str) or not (0 <= value < row_count and value % 1 == 0):
            is_integer = not isinstance(value, str) and value % 1 == 0
            cause = "out of range" if is_integer else "not an integer"
            raise InputError(
                f"{array.name} has the row index {quote_value(value)} in"
                f" {array.format_row(column.find_first_row(code))}, which is {cause}:"
                f" {row_index.name} has the rows 0 to {row_count - 1}.\nProvide zero-based integer"
                " row indices, or a boolean mask."
            )
    check_row_list_header(array)
    if len(column.unique_values) < len(array):
        raise InputError(
            f"{array.name} has repeated row indices, such as"
            f" {column.names[np.bincount(column.codes).argmax()]}.\nList each row once, or provide"
            f" a mask of {row_count} booleans."
        )
    row_indices: IntArray = np.array(column.unique_values, np.int64)[column.codes]
    return row_indices
