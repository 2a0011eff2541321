"""Finds which columns of a LightGBM model were pandas categoricals in training.

The model stores their category lists in column order, but not which columns they belong to. Its
list of categorical features does not identify them: `categorical_feature` may include a plain
integer column and omit a pandas categorical, and an ordered categorical is a numeric feature.
Each list is therefore assigned to the column whose recorded range matches its codes, and whose
values in x match its categories.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rocflow.formatting import format_list
from rocflow.models.estimators.categories import get_match_key
from rocflow.models.estimators.column_types import ColumnType, ModelInputs
from rocflow.records import FloatArray

_TEXT_EVIDENCE = 4.0  # a text column can only have been a category
_RANGE_EVIDENCE = 0.5  # a categorical feature, or a range that is exactly that of the codes
_TIE_TOLERANCE = 1e-9


def find_lightgbm_types(
    booster: Any, inputs: ModelInputs, column_indices: Sequence[int | None]
) -> dict[int, ColumnType]:
    """Return a `ColumnType` for each feature of `booster` trained as a pandas categorical.

    LightGBM stores the category lists but not their features, so each list is assigned to the
    feature that matches it best. `column_indices[i]` is the index in `inputs` of the column that
    supplies feature `i`, or None if no column does. The result is keyed by `i`, and is empty if
    `column_indices` does not have one item for each feature.

    Raises InputError if a list matches two features equally well and the choice could change the
    predictions.
    """
    import pandas as pd

    category_lists = booster.pandas_categorical
    feature_names = booster.feature_name()
    if not category_lists or len(feature_names) != len(column_indices):
        return {}
    feature_infos = booster.dump_model(num_iteration=1)["feature_infos"]
    evidence = np.array(
        [
            _compute_column_evidence(feature_infos.get(name), category_lists, inputs, index)
            for name, index in zip(feature_names, column_indices, strict=True)
        ]
    ).T
    positions = _assign_in_order(evidence)
    # Solve it again with ties broken towards the last columns, to detect ambiguous assignments.
    mirrored_positions = _assign_in_order(evidence[::-1, ::-1])
    alternatives = [len(feature_names) - 1 - position for position in reversed(mirrored_positions)]
    column_types = {}
    for categories, position, alternative in zip(
        category_lists, positions, alternatives, strict=True
    ):
        is_identity = categories == list(range(len(categories)))
        # The choice is irrelevant if both features were constant, or the codes equal the values.
        is_used = any(feature_names[index] in feature_infos for index in (position, alternative))
        is_ambiguous = position != alternative and is_used and not is_identity
        if is_ambiguous and column_indices[position] is not None:
            raise inputs.context.build_error(
                f"does not record which column had the pandas categories {format_list(categories)},"
                f" and both {feature_names[position]} and {feature_names[alternative]} match them",
                "Define the model as a `function` that loads the file and casts each categorical"
                " column to the pandas dtype that was used in training.",
            )
        dtype = pd.CategoricalDtype(categories)
        column_types[position] = ColumnType.from_categories(categories, category_dtype=dtype)
    return column_types


def _compute_column_evidence(
    feature_info: Mapping[str, Any] | None,
    category_lists: Sequence[Sequence[Any]],
    inputs: ModelInputs,
    column_index: int | None,
) -> list[float]:
    """Rate how well each of `category_lists` matches one feature of a LightGBM model.

    Returns one number for each list. A higher number is a better match, and -inf means that the
    feature's training range cannot be the category codes of that list. `feature_info` is the
    feature's entry in the "feature_infos" of `Booster.dump_model`, or None if the feature was
    constant in training. `column_index` is the index in `inputs` of the column that supplies the
    feature, or None if no column does.
    """
    low = feature_info["min_value"] if feature_info else 0
    high = feature_info["max_value"] if feature_info else 0
    # Category codes are integers from -1, for a missing value, to the last index of a list.
    if low < -1 or low % 1 or high % 1 or high >= max(map(len, category_lists)):
        return [-np.inf] * len(category_lists)
    weights = []
    for categories in category_lists:
        weight = -np.inf if high >= max(1, len(categories)) else 0.0
        if feature_info and (feature_info["values"] or (low, high) == (0, len(categories) - 1)):
            weight += _RANGE_EVIDENCE
        weights.append(weight)
    if column_index is None:
        return weights
    cells = inputs.get_cells(column_index)
    present_mask = np.array([value is not np.nan for value in cells.values])
    row_fractions = np.bincount(cells.codes) * present_mask
    row_fractions = row_fractions / max(1, row_fractions.sum())
    keys = [get_match_key(value) for value in cells.values]
    if cells.column.kind == "text":
        baseline = -_TEXT_EVIDENCE
    elif feature_info is None or cells.column.kind == "date":
        baseline = 1 - _RANGE_EVIDENCE / 2
    else:  # the fraction of rows that are within the feature's recorded numeric range
        baseline = row_fractions @ [low <= value <= high for value in cells.values]
    for list_index, categories in enumerate(category_lists):
        category_keys = set(map(get_match_key, categories))
        weights[list_index] += row_fractions @ [key in category_keys for key in keys] - baseline
    return weights


def _assign_in_order(evidence: FloatArray) -> list[int]:
    """Choose one column for each row of the matrix `evidence`, and return the column indices.

    The indices increase strictly from row to row, and maximise the sum of the chosen entries. Among
    equally good choices, the lowest indices are returned.
    """
    totals = evidence.copy()
    for row in range(1, len(totals)):
        totals[row, 0] = -np.inf
        totals[row, 1:] += np.maximum.accumulate(totals[row - 1])[:-1]
    columns = []
    limit = totals.shape[1]
    for row_totals in totals[::-1]:
        candidates = row_totals[:limit]
        limit = int(np.argmax(candidates >= candidates.max() - _TIE_TOLERANCE))
        columns.append(limit)
    return columns[::-1]
