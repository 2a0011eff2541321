"""Builds scorers for XGBoost and LightGBM Boosters, which lack the scikit-learn interface."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.data.row_hashing import iter_index_batches
from rocflow.data.score_columns import ColumnMetadata
from rocflow.io.names import format_label
from rocflow.io.tables.rows import TableRows
from rocflow.models.base import Batch, InputSpec, ModelContext, Scorer
from rocflow.models.estimators.column_types import ModelInputs
from rocflow.models.estimators.features import discard_generated_names
from rocflow.models.estimators.introspection import get_library_name
from rocflow.models.estimators.recorded_types import adapt_inputs
from rocflow.models.estimators.scorers import diagnose_input_error
from rocflow.models.inputs import choose_batch_size

# These objectives predict labels, so their raw margins are requested instead.
_LABEL_OBJECTIVES = ("multi:softmax", "binary:hinge")

# Values that commonly stand for missing data.
_NINES = [10**digits - 1 for digits in range(3, 10)]
_LOW_PLACEHOLDERS = [-value for value in (*_NINES, 999.9, 999.99, 9999.9, 9999.99)]
# These can also be valid data, so they count only at over twice the magnitude of all other values.
_ISOLATED_PLACEHOLDERS = [-99, *_NINES]


def build_booster_scorer(context: ModelContext, booster: Any) -> Scorer:
    """Return a `Scorer` that runs an XGBoost or LightGBM `booster` on one CPU thread per batch.

    An XGBoost `booster` is modified to use one CPU thread. If it was trained with early stopping,
    the trees after its best iteration are ignored. The columns of `context.x` are selected and
    converted by `adapt_inputs`. Raises InputError if those columns do not suit `booster`, or if an
    XGBoost `booster` needs the config key `missing_value`.
    """
    library = get_library_name(booster)
    runtime_info: dict[str, Any] = {"engine": library, "device": "cpu"}
    columns = ColumnMetadata(last_class=True)
    if library == "lightgbm":
        feature_count = booster.num_feature()
        feature_names = discard_generated_names(booster.feature_name())
        predict = partial(booster.predict, num_threads=1)
        is_thread_safe = True
    else:
        booster.set_param({"nthread": 1, "device": "cpu"})
        learner = json.loads(booster.save_config())["learner"]
        objective = learner["objective"]["name"]
        booster_type = learner["gradient_booster"]["name"]
        feature_count = booster.num_features()
        feature_names = discard_generated_names(booster.feature_names or ())
        is_thread_safe = booster_type == "gbtree"
        keywords: dict[str, Any] = {"output_margin": objective in _LABEL_OBJECTIVES}
        best_iteration = booster.attr("best_iteration")
        if best_iteration is not None and booster_type != "gblinear":
            # After early stopping a Booster retains the later trees, which XGBClassifier ignores.
            round_count = int(best_iteration) + 1
            keywords["iteration_range"] = (0, round_count)
            runtime_info["rounds"] = round_count
        if objective in ("multi:softmax", "binary:logitraw"):
            columns = ColumnMetadata(last_class=True, output="logits")
        elif objective == "binary:hinge":
            columns = ColumnMetadata(last_class=True, decision_function=True)
        missing_value = _get_missing_value(context, feature_names)
        predict = partial(_predict_xgboost, booster, missing_value, **keywords)

    def score_batch(batch: Batch) -> Any:
        try:
            return predict(batch)
        except Exception as error:
            input_error = diagnose_input_error(context, batch, "cannot score `x`", error)
            raise input_error or error from None

    scorer = Scorer(
        score_batch=score_batch,
        input_spec=InputSpec(shape=(feature_count,), uses_float64=True, is_flat=True),
        columns=columns,
        batch_size=choose_batch_size(context, max_value_count=2**21, max_row_count=2**15),
        is_thread_safe=is_thread_safe,
        runtime_info=runtime_info,
    )
    return adapt_inputs(context, scorer, booster, feature_names)


def _predict_xgboost(booster: Any, missing_value: float, batch: Batch, **keywords: Any) -> Any:
    import xgboost

    matrix = xgboost.DMatrix(batch, missing=missing_value, nthread=1, enable_categorical=True)
    return booster.predict(matrix, **keywords)


def _get_missing_value(context: ModelContext, feature_names: Sequence[str]) -> float:
    """Return the input value that an XGBoost Booster must treat as missing data.

    The result is `context.model.missing_value` if that option is set, and otherwise NaN. A Booster
    does not record the value that was used in training. Therefore InputError is raised if the
    option is not set and a column of `context.x` appears to use a sentinel value such as -999.
    """
    if context.model.missing_value is not None:
        return context.model.missing_value
    for column_name, placeholder in _find_placeholders(context, feature_names):
        raise context.build_error(
            f"is an XGBoost Booster, which does not record XGBoost's `missing` parameter, and"
            f" column {column_name} of `x` has the extreme value {placeholder}, which may be a"
            " placeholder for missing data",
            f"If the model was trained with `missing={placeholder}`, set"
            f" models.{context.name}.missing_value: {placeholder}. If the model was trained with"
            " the default, set `missing_value: .nan`.",
        )
    return math.nan


def _find_placeholders(
    context: ModelContext, feature_names: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """Yield (column name, value as text) for each input column that has a value such as -999.

    `_get_placeholder` decides whether a numeric column of `context.x` has such a sentinel value for
    missing data. For a table, all rows are searched, in the columns that match the model's
    `feature_names`. For a two-dimensional array, only the validation rows are searched, and the
    column name is the zero-based column index. Other inputs yield nothing.
    """
    x = context.x
    if isinstance(x, TableRows):
        inputs = ModelInputs(context, feature_names)
        for column in map(inputs.get_column, range(inputs.column_count)):
            if column.kind == "number" and (placeholder := _get_placeholder(column.values)):
                yield column.name, placeholder
    elif len(x.shape) == 2 and x.dtype.kind in "iuf":
        sorted_indices = np.sort(context.split.validation_indices)
        index_batches = list(iter_index_batches(sorted_indices, x.shape[1] * x.dtype.itemsize))
        # Find the extremes in one pass, and read in full only the columns with a candidate.
        extremes = np.full((2, x.shape[1]), np.nan)
        for row_indices in index_batches:
            batch = x.take_rows(row_indices)
            extremes[0] = np.fmin(extremes[0], np.fmin.reduce(batch))
            extremes[1] = np.fmax(extremes[1], np.fmax.reduce(batch))
        candidates = np.array([*_LOW_PLACEHOLDERS, *_ISOLATED_PLACEHOLDERS], np.float32)
        with np.errstate(over="ignore"):
            candidate_mask = np.isin(extremes.astype(np.float32), candidates).any(axis=0)
        for column_index in np.flatnonzero(candidate_mask):
            values = np.concatenate(
                [x.take_rows(row_indices)[:, column_index] for row_indices in index_batches]
            )
            if placeholder := _get_placeholder(values):
                yield str(column_index), placeholder


def _get_placeholder(values: NDArray[Any]) -> str | None:
    """Return the number in `values` that appears to mark missing data, as text, or else None.

    The minimum qualifies if it is in `_LOW_PLACEHOLDERS`, such as -999. The minimum or the maximum
    also qualifies if it is in `_ISOLATED_PLACEHOLDERS`, such as 999, and its magnitude is more than
    twice that of every different value.
    """
    low = np.fmin.reduce(values)
    high = np.fmax.reduce(values)
    for placeholder in _LOW_PLACEHOLDERS:
        if math.isclose(low, placeholder, rel_tol=1e-7):
            return format_label(placeholder)
    for placeholder in _ISOLATED_PLACEHOLDERS:
        if placeholder in (float(low), float(high)):
            other_values = values[values != placeholder].astype(float)
            if not (np.abs(other_values) >= abs(placeholder) / 2).any():
                return format_label(placeholder)
    return None
