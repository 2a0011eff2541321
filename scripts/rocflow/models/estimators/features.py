"""Selects and orders the columns of x to match the feature names that a model was fitted on."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rocflow.data.input_schema import INPUT_COLUMNS
from rocflow.formatting import format_list
from rocflow.io.names import make_index_names, match_names
from rocflow.io.tables.rows import TableRows
from rocflow.models.base import Batch, ModelContext, Scorer
from rocflow.models.estimators.introspection import get_library_name, iter_input_chain


def get_feature_names(estimator: Any) -> tuple[str, ...]:
    """Return the column names that `estimator`, or its nested input estimator, was fitted on.

    Returns () if no names are recorded, or if the names are only a default numbering such as
    "Column_0", "Column_1".
    """
    for component in iter_input_chain(estimator):
        is_catboost = get_library_name(component) == "catboost"
        names = getattr(component, "feature_names_" if is_catboost else "feature_names_in_", None)
        if names is not None:
            return discard_generated_names(names)
    return ()


def discard_generated_names(names: Sequence[str]) -> tuple[str, ...]:
    """Return `names` as a tuple of strings, or () if the names are only a default numbering.

    CatBoost numbers unnamed columns "0", "1", ..., and LightGBM numbers them "Column_0",
    "Column_1", and so on.
    """
    suffixes = tuple(str(name).removeprefix("Column_") for name in names)
    return () if suffixes == make_index_names(len(names)) else tuple(map(str, names))


def locate_features(context: ModelContext, feature_names: Sequence[str]) -> list[int] | None:
    """Return the column index in `context.x` of each of a model's `feature_names`.

    Returns None if the names cannot be matched because the model or `context.x` has no real column
    names; the caller must then use the columns in their stored order. Raises InputError if both
    have names and a feature has no matching column.
    """
    header = context.x.header or ()
    indices = _match_names(feature_names, header)
    if feature_names and None not in indices:
        return [index for index in indices if index is not None]
    if not discard_generated_names(feature_names):
        return None
    if discard_generated_names(header):
        missing_names = [
            name for name, index in zip(feature_names, indices, strict=True) if index is None
        ]
    else:
        missing_names = _list_misplaced_features(context, feature_names)
    if not missing_names:
        return None
    raise context.build_error(
        "was fitted on columns that are missing from its inputs: `x` lacks"
        f" {format_list(missing_names)}",
        f"Rename or add those columns in {context.x.name}, and do not list them in `exclude`. Or"
        f" set models.{context.name}.x to this model's inputs.",
    )


def _match_names(feature_names: Sequence[str], header: Sequence[str]) -> list[int | None]:
    """Return the index in `header` of each of `feature_names`, or None where there is no match.

    `header` lists a table's column names. An exact match is preferred. Otherwise letter case,
    spaces, underscores and punctuation in `header` are ignored, provided that only one column then
    matches. If several features match one column, only an exact match is kept.
    """
    indices = match_names(feature_names, header)
    if None in indices:  # skl2onnx replaces punctuation by underscores
        sanitized_header = [re.sub(r"\W", "_", name) for name in header]
        name_counts = Counter(sanitized_header)
        for position, index in enumerate(match_names(feature_names, sanitized_header)):
            if indices[position] is None and index is not None:
                indices[position] = index if name_counts[sanitized_header[index]] == 1 else None
    use_counts = Counter(indices)
    return [
        index if index is None or use_counts[index] == 1 or header[index] == name else None
        for name, index in zip(feature_names, indices, strict=True)
    ]


def _list_misplaced_features(context: ModelContext, feature_names: Sequence[str]) -> list[str]:
    """Return the `feature_names` that do not match the column at the same index of `context.x`.

    This check is for a table that has no `header` because some of its columns contain lists. Only
    columns with a unique name are compared. The result is empty if `context.x` is not a table.
    """
    if not isinstance(context.x, TableRows):
        return []
    column_names = [column.name for column in context.x.columns]
    name_counts = Counter(discard_generated_names(column_names))
    return [
        feature
        for feature, name in zip(feature_names, column_names, strict=False)
        if name_counts[name] == 1 and _match_names([feature], [name]) == [None]
    ]


def select_features_by_name(
    context: ModelContext, scorer: Scorer, feature_names: Sequence[str]
) -> Scorer:
    """Return a copy of `scorer` that passes the model a DataFrame with the columns `feature_names`.

    If `context.x` has column names, the columns are selected and ordered by name, and InputError is
    raised if a feature is missing. Otherwise the columns are assumed to be in the order of
    `feature_names`, and the copy has a note that tells the user so.
    """
    import pandas as pd

    header = tuple(context.x.header or ())
    if isinstance(context.x, TableRows) and header == tuple(feature_names):
        return replace(scorer, input_spec=replace(scorer.input_spec, accepts_dataframe=True))
    column_indices = locate_features(context, feature_names)
    column_order = list(range(len(feature_names))) if column_indices is None else column_indices

    def score_batch(batch: Batch) -> Any:
        frame = batch if isinstance(batch, pd.DataFrame) else pd.DataFrame(batch).infer_objects()
        return scorer.score_batch(frame.iloc[:, column_order].set_axis(list(feature_names), axis=1))

    if column_indices is not None:
        input_spec = replace(scorer.input_spec, accepts_dataframe=True, shape=None)
        runtime_info = dict(scorer.runtime_info)
        if len(column_indices) < len(header):
            runtime_info[INPUT_COLUMNS] = [header[index] for index in column_indices]
        return replace(
            scorer, score_batch=score_batch, input_spec=input_spec, runtime_info=runtime_info
        )
    input_spec = replace(scorer.input_spec, accepts_dataframe=False, shape=(len(feature_names),))
    return replace(scorer, score_batch=score_batch, input_spec=input_spec).with_note(
        f"The model was fitted on {format_list(feature_names)}; the columns of `x` are assumed to"
        " be in that order."
    )
