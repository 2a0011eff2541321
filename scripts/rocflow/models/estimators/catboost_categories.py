"""Finds the spelling of the categories that a CatBoost model was fitted on.

CatBoost stores only hashes of the category strings, so it treats 1, "01" and " 01" as unrelated.
The training spelling is the one that it scores differently from an unseen category.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rocflow.io.names import format_label
from rocflow.io.tables.rows import TableRows
from rocflow.models.base import Batch
from rocflow.models.estimators.categories import DistinctCells
from rocflow.models.estimators.column_types import ColumnType, ModelInputs
from rocflow.records import IntArray

_SAMPLE_ROW_COUNT = 1000
_UNSEEN_CATEGORY = "<unseen category>"


def find_catboost_types(
    model: Any, inputs: ModelInputs, column_indices: Sequence[int | None]
) -> dict[int, ColumnType]:
    """Return a `ColumnType` for each categorical feature whose values CatBoost needs converted.

    A feature needs conversion if its column has a float dtype, or if `model` recognises another
    string form of the values better than the form that pandas parses, such as "01" instead of 1.
    The string forms are compared by scoring a sample of rows.

    `column_indices[i]` is the index in `inputs` of the column that supplies feature `i` of `model`,
    or None if no column does. The result is keyed by `i`. The result is empty if the input data is
    not a table, or `column_indices` does not have one item for each feature.
    """
    x = inputs.context.x
    if not isinstance(x, TableRows) or len(column_indices) != len(model.feature_names_):
        return {}
    row_indices = np.linspace(0, len(x) - 1, min(len(x), _SAMPLE_ROW_COUNT)).astype(int)
    sample = _build_sample(model, inputs, column_indices, row_indices)

    def predict_with(position: int, strings: Any) -> Any:
        frame = sample.assign(**{model.feature_names_[position]: strings})
        return model.predict(frame, prediction_type="RawFormulaVal", thread_count=1)

    column_types = {}
    for position in model.get_cat_feature_indices():
        column_index = column_indices[position]
        if column_index is None:
            continue
        cells = inputs.get_cells(column_index)
        spellings = _list_spellings(cells)
        best_spelling = spellings[0]
        if len(spellings) > 1:
            unseen_scores = predict_with(position, _UNSEEN_CATEGORY)
            recognised_counts = []
            for spelling in spellings:
                scores = predict_with(position, np.array(spelling)[cells.codes[row_indices]])
                recognised_counts.append(np.count_nonzero(scores != unseen_scores))
            best_spelling = spellings[int(np.argmax(recognised_counts))]
        is_float = cells.column.values.dtype.kind == "f"  # CatBoost rejects float categories
        if best_spelling != spellings[0] or is_float:
            categories = sorted(set(best_spelling) - {_UNSEEN_CATEGORY})
            column_types[position] = ColumnType.from_categories(categories)
    return column_types


def _build_sample(
    model: Any, inputs: ModelInputs, column_indices: Sequence[int | None], row_indices: IntArray
) -> Batch:
    """Return the input rows at `row_indices` as a DataFrame that the CatBoost `model` can score.

    `column_indices[i]` is the index in `inputs` of the column that supplies feature `i`. A feature
    is filled with a constant if that index is None, or if the feature is numeric but the column
    contains text or dates.
    """
    import pandas as pd

    text_positions = {*model.get_cat_feature_indices(), *model.get_text_feature_indices()}
    sample = pd.DataFrame(index=row_indices)
    for position, name in enumerate(model.feature_names_):
        column_index = column_indices[position]
        if column_index is None:
            sample[name] = _UNSEEN_CATEGORY if position in text_positions else 0.0
            continue
        column = inputs.get_column(column_index)
        if position in text_positions:
            sample[name] = [format_label(value) for value in column.take_rows(row_indices).tolist()]
        elif column.kind in ("text", "date"):
            sample[name] = 0.0
        else:
            sample[name] = column.take_rows(row_indices)
    return sample


def _list_spellings(cells: DistinctCells) -> list[tuple[str, ...]]:
    """Return up to four alternative tuples of strings, each with one string for each distinct cell.

    The alternatives are, in order: the parsed values formatted by `format_label`, the parsed values
    formatted by `str`, the raw text, and the raw text without surrounding whitespace. Duplicate
    alternatives are removed. A missing value is always written as `_UNSEEN_CATEGORY`.
    """
    variants: list[tuple[Any, ...]] = []
    for cell, value in zip(cells.cells, cells.values, strict=True):
        if value is np.nan:
            variants.append((_UNSEEN_CATEGORY,) * 4)
        else:
            variants.append((format_label(value), str(value), cell, str(cell).strip()))
    return list(dict.fromkeys(zip(*variants, strict=True)))
