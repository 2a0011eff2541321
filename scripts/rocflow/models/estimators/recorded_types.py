"""Finds the column types that a saved model records, by tracing columns through its estimators."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rocflow.formatting import quote_value
from rocflow.io.tables.rows import TableRows
from rocflow.models.base import ModelContext, Scorer
from rocflow.models.estimators.catboost_categories import find_catboost_types
from rocflow.models.estimators.column_types import ColumnType, ModelInputs
from rocflow.models.estimators.features import get_feature_names, select_features_by_name
from rocflow.models.estimators.introspection import (
    get_class_name,
    get_library_name,
    list_input_estimators,
    walk_estimators,
)
from rocflow.models.estimators.lightgbm_categories import find_lightgbm_types

# For each input of an estimator, the index of the model's column that reaches it unchanged, if any.
ColumnIndices = list[int | None]

_ENCODER_CLASSES = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
_SAMPLE_ROW_COUNT = 100


def adapt_inputs(
    context: ModelContext, scorer: Scorer, model: Any, feature_names: Sequence[str]
) -> Scorer:
    """Return a scorer that is like `scorer`, but adapts `context.x` to the fitted `model`.

    If `context.x` is a table or a matrix, its columns are converted to the types that `model`
    records, such as an encoder's categories. If `feature_names`, the model's training column names,
    is not empty, those columns are selected in that order. Raises InputError if a column is missing
    or has an incompatible type.
    """
    if len(context.x.shape) == 2 or isinstance(context.x, TableRows):
        tracer = _ColumnTracer(ModelInputs(context, feature_names))
        tracer.trace_estimator(model, list(range(tracer.inputs.column_count)), is_direct=True)
        scorer = tracer.inputs.apply_types(scorer, tracer.column_types)
    return select_features_by_name(context, scorer, feature_names) if feature_names else scorer


class _ColumnTracer:
    """Follows each input column through a model, and collects the type that is expected of it."""

    def __init__(self, inputs: ModelInputs) -> None:
        self.inputs = inputs
        self.column_types: dict[int, ColumnType] = {}
        self._index_by_name = {name: index for index, name in enumerate(inputs.names)}

    def trace_estimator(
        self, estimator: Any, indices: ColumnIndices, is_direct: bool
    ) -> ColumnIndices:
        """Add the column types that `estimator` and its nested estimators expect to `column_types`.

        `indices[i]` is the index in `self.inputs` of the column that reaches input `i` of
        `estimator` unchanged, or None if no column does. If `indices` is empty, the inputs are
        identified by name. `is_direct` is False if an earlier pipeline step may have transformed
        the columns in an unknown way.

        Returns the corresponding list for the outputs of `estimator`, or [] if the outputs cannot
        be related to the columns.
        """
        if estimator is None or isinstance(estimator, str):
            return [] if estimator == "drop" else indices
        if "steps" in getattr(estimator, "__dict__", {}):
            return self._trace_pipeline(estimator, indices, is_direct)
        if not indices:  # after an unrecognised step, columns are identified by name
            indices = [self._index_by_name.get(name) for name in get_feature_names(estimator)]
        if not indices:
            return []
        if inner_estimators := list_input_estimators(estimator):
            for inner_estimator in inner_estimators:
                self.trace_estimator(inner_estimator, indices, is_direct)
            return []
        feature_count = getattr(estimator, "n_features_in_", None)
        if feature_count and feature_count != len(indices):
            return []
        if get_class_name(estimator) == "ColumnTransformer":
            return self._trace_column_transformer(estimator, indices, is_direct)
        if get_class_name(estimator) == "FunctionTransformer":
            return indices if _is_container_conversion(estimator) else []
        if get_class_name(estimator) == "SimpleImputer":
            return _trace_imputer(estimator, indices)
        if get_class_name(estimator) == "HistGradientBoostingClassifier":
            for inner in walk_estimators(estimator):
                # Its internal ColumnTransformer encodes the categorical columns.
                if get_class_name(inner) == "ColumnTransformer":
                    self.trace_estimator(inner, indices, is_direct)
            return []
        for position, column_type in self._find_types(estimator, indices, is_direct).items():
            if (index := indices[position]) is not None:
                self._record_type(index, replace(column_type, is_direct=is_direct))
        return []

    def _trace_pipeline(
        self, pipeline: Any, input_indices: ColumnIndices, is_direct: bool
    ) -> ColumnIndices:
        """Record in `column_types` the input types that each step of `pipeline` expects.

        `input_indices` and `is_direct` describe the inputs of the first step, as for
        `trace_estimator`. Returns the index in `self.inputs` of the source column of each output of
        the last step. Returns [] if `is_direct` is False or the outputs of any step cannot be
        related to the columns.
        """
        indices = input_indices
        is_step_direct = is_direct
        for step_index, (_, step) in enumerate(pipeline.steps):
            is_step_direct = is_step_direct and bool(indices)
            previous_indices = set(self.column_types)
            indices = self.trace_estimator(step, indices, is_step_direct)
            if is_direct and not is_step_direct:
                new_indices = self.column_types.keys() - previous_indices
                self._mark_unchanged(pipeline.steps[:step_index], input_indices, new_indices)
        return indices if is_step_direct else []

    def _mark_unchanged(
        self, steps: list[Any], input_indices: ColumnIndices, new_indices: set[int]
    ) -> None:
        """Set `is_direct` in `column_types` for columns that the pipeline `steps` do not modify.

        `steps` are (name, transformer) pairs, which are run on a sample of validation rows.
        `input_indices` lists the columns of `self.inputs` that the first step receives. Only the
        columns in `new_indices` that are not text, but whose recorded type is text, are considered.
        If a step fails on the sample, the columns are treated as unmodified.
        """
        import pandas as pd

        x = self.inputs.context.x
        names = self.inputs.names
        candidates = [
            index
            for index in new_indices
            if self.column_types[index].is_text and self.inputs.get_column(index).kind != "text"
        ]
        if not candidates or not isinstance(x, TableRows):
            return
        row_indices = self.inputs.context.split.validation_indices[:_SAMPLE_ROW_COUNT]
        used_indices = [index for index in input_indices if index is not None]
        sample = pd.DataFrame(
            {
                names[index]: self.inputs.get_column(index).take_pandas_array(row_indices)
                for index in used_indices
            }
        )
        output = sample.copy()
        try:
            for _, step in steps:
                if step not in (None, "passthrough"):
                    output = step.transform(output)
        except AttributeError, KeyError, TypeError, ValueError:
            output = sample  # the steps themselves fail on numbers, as `Series.str` does
        for index in candidates:
            name = names[index]
            if name in getattr(output, "columns", ()) and output[name].equals(sample[name]):
                self.column_types[index] = replace(self.column_types[index], is_direct=True)

    def _record_type(self, index: int, column_type: ColumnType) -> None:
        """Store `column_type` as `column_types[index]`, unless an earlier entry takes precedence.

        An earlier entry is replaced only if it has no `category_dtype` and `column_type.is_direct`
        is True.
        """
        previous = self.column_types.get(index)
        if previous is None or (previous.category_dtype is None and column_type.is_direct):
            self.column_types[index] = column_type

    def _trace_column_transformer(
        self, column_transformer: Any, indices: ColumnIndices, is_direct: bool
    ) -> ColumnIndices:
        """Call `trace_estimator` on each transformer in `column_transformer`, with its columns.

        `indices` and `is_direct` describe the inputs, as for `trace_estimator`. Returns, for each
        output of `column_transformer`, the index in `self.inputs` of the column that the output
        copies, or None if there is no such column.
        """
        feature_names = getattr(column_transformer, "feature_names_in_", ())
        position_by_name = {name: position for position, name in enumerate(feature_names)}
        output_slices = column_transformer.output_indices_
        output_count = max(output_slice.stop for output_slice in output_slices.values())
        outputs: ColumnIndices = [None] * output_count
        for name, transformer, selector in column_transformer.transformers_:
            positions = _resolve_selector(selector, position_by_name, len(indices))
            if not positions:
                continue
            selected_indices = [indices[position] for position in positions]
            output_indices = self.trace_estimator(transformer, selected_indices, is_direct)
            output_slice = output_slices[name]
            if len(output_indices) == output_slice.stop - output_slice.start:
                outputs[output_slice] = output_indices
        return outputs

    def _find_types(
        self, estimator: Any, indices: ColumnIndices, is_direct: bool
    ) -> dict[int, ColumnType]:
        """Return the `ColumnType` that `estimator` itself records per categorical input, by index.

        Only scikit-learn's encoders and LightGBM, XGBoost and CatBoost models are inspected; any
        other `estimator` gives {}. `indices` and `is_direct` describe the inputs, as for
        `trace_estimator`. A CatBoost model is inspected only if `is_direct` is True.
        """
        library = get_library_name(estimator)
        if library == "sklearn" and get_class_name(estimator) in _ENCODER_CLASSES:
            return dict(enumerate(map(ColumnType.from_categories, estimator.categories_)))
        if library == "lightgbm":
            booster = getattr(estimator, "booster_", estimator)
            return find_lightgbm_types(booster, self.inputs, indices)
        if library == "xgboost":
            booster = estimator.get_booster() if hasattr(estimator, "get_booster") else estimator
            if is_direct:
                _check_numeric_features(self.inputs, booster, indices)
            return _find_xgboost_types(self.inputs.context, booster, is_direct)
        if library == "catboost" and is_direct:
            return find_catboost_types(estimator, self.inputs, indices)
        return {}


def _resolve_selector(selector: Any, positions: dict[str, int], column_count: int) -> list[int]:
    """Return the indices of the input columns that a ColumnTransformer's `selector` selects.

    `selector` is a column name or index, a list of those, a boolean mask, or a slice. `positions`
    maps each input column's name to its index, and `column_count` is the number of input columns.
    """
    if isinstance(selector, slice):
        start = positions.get(selector.start, selector.start)
        stop = selector.stop
        if isinstance(stop, str):  # a slice by name includes its end
            stop = positions[stop] + 1
        return list(range(column_count)[start : stop : selector.step])
    keys = np.atleast_1d(selector)
    if keys.dtype == bool:
        keys = np.flatnonzero(keys)
    return [positions[key] if isinstance(key, str) else key for key in keys.tolist()]


def _is_container_conversion(transformer: Any) -> bool:
    """Return whether the FunctionTransformer `transformer` is known to leave all values unchanged.

    That holds for the identity function, and for a conversion to a DataFrame or an array with no
    dtype or with the dtype `object`.
    """
    import pandas as pd

    is_conversion = transformer.func in (None, pd.DataFrame, pd.DataFrame.to_numpy, np.asarray)
    return is_conversion and (transformer.kw_args or {}).get("dtype") in (None, "object", object)


def _trace_imputer(imputer: Any, indices: ColumnIndices) -> ColumnIndices:
    """Return, for each output of the fitted SimpleImputer `imputer`, its source column's index.

    `indices` has the source column's index for each input of `imputer`, or None if there is no
    source column. Inputs that were entirely missing in training are dropped, unless
    `keep_empty_features` is set. None is appended for each missing-value indicator that `imputer`
    adds.
    """
    pairs = zip(indices, imputer.statistics_, strict=True)
    outputs = [
        index
        for index, fill_value in pairs
        if fill_value == fill_value or imputer.keep_empty_features  # NaN marks an empty column
    ]
    indicator_count = 0 if imputer.indicator_ is None else len(imputer.indicator_.features_)
    return outputs + [None] * indicator_count


def _check_numeric_features(inputs: ModelInputs, booster: Any, indices: ColumnIndices) -> None:
    """Raise InputError if a categorical table column is a numeric feature of XGBoost's `booster`.

    XGBoost would silently use the category codes as the values. `indices[i]` is the index in
    `inputs` of the column that supplies feature `i`, or None if no column does.
    """
    if not isinstance(inputs.context.x, TableRows):
        return
    for index, feature_type in zip(indices, booster.feature_types or (), strict=False):
        if index is not None and feature_type != "c" and inputs.get_column(index).is_categorical:
            column_name = quote_value(inputs.get_column(index).name)
            raise inputs.context.build_error(
                f"was fitted on numbers in the column {column_name}, but that column of `x` is"
                " categorical",
                "Encode that column as in training, or define the model as a `function` that"
                " converts the column.",
            )


def _find_xgboost_types(
    context: ModelContext, booster: Any, is_direct: bool
) -> dict[int, ColumnType]:
    """Return a `ColumnType` for each categorical feature of an XGBoost `booster`, by feature index.

    A `booster` from before XGBoost 3.1 has categorical features but does not record their
    categories. InputError is then raised if `is_direct` says that `booster` receives the dataset's
    columns unchanged. Otherwise {} is returned, because an earlier pipeline step may encode the
    columns.
    """
    import pandas as pd

    if "c" not in (booster.feature_types or ()):
        return {}
    if not hasattr(booster, "get_categories") or booster.get_categories().empty():
        if not is_direct:  # an earlier pipeline step produces the codes
            return {}
        raise context.build_error(
            "has categorical columns, but its file does not record the mapping from categories"
            " to codes",
            "Fit and save the model with XGBoost 3.1 or later, or define the model as a `function`"
            " that encodes those columns as in training.",
        )
    column_types = {}
    for position, (_, array) in enumerate(booster.get_categories(export_to_arrow=True).to_arrow()):
        if array is not None:
            dtype = pd.CategoricalDtype(pd.Index(array.to_pandas()))
            column_types[position] = ColumnType.from_categories(
                dtype.categories, category_dtype=dtype, allows_unseen=False
            )
    return column_types
