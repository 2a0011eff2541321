"""Implements `preprocess: tabular` with scikit-learn classes only, so that it can be exported."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from rocflow.models.base import Batch

MAX_CATEGORY_COUNT = 100  # per column; beyond this, the rarest categories share one code
_NAT_AS_FLOAT = float(np.iinfo(np.int64).min)  # NaT after a cast to int64


def build_tabular_pipeline(estimator: Any, x: Batch) -> Pipeline:
    """Return an unfitted Pipeline that preprocesses the columns of `x` and ends with `estimator`.

    Numeric and date columns are imputed with the median and standardised, with indicator columns
    for missing values. All other columns are one-hot encoded. `x` is used only for its column names
    and dtypes.
    """
    pipelines = {
        "numbers": _build_numeric_pipeline(),
        "dates": _build_date_pipeline(),
        "texts": _build_text_pipeline(),
    }
    columns_by_type: dict[str, list[Any]] = {}
    for name, dtype in pd.DataFrame(x).infer_objects().dtypes.items():
        if dtype.kind in "biuf":
            column_type = "numbers"
        elif dtype.kind == "M":
            column_type = "dates"
        else:
            column_type = "texts"
        columns_by_type.setdefault(column_type, []).append(name)
    transformers = [
        (column_type, pipeline, columns_by_type[column_type])
        for column_type, pipeline in pipelines.items()
        if column_type in columns_by_type
    ]
    return Pipeline([("tabular", ColumnTransformer(transformers)), ("estimator", estimator)])


def _build_imputer(missing_value: float) -> SimpleImputer:
    return SimpleImputer(
        missing_values=missing_value,
        strategy="median",
        add_indicator=True,
        keep_empty_features=True,
    )


def _build_cast_step(dtype: str) -> FunctionTransformer:
    return FunctionTransformer(np.asarray, kw_args={"dtype": dtype})


def _build_nan_normalizer(dtype: str) -> list[FunctionTransformer]:
    """Return pipeline steps that convert input to a `dtype` array with NaN for missing values.

    The steps are needed because the input of an exported model may mark missing values with None or
    `pandas.NA`.
    """
    keywords = {"dtype": dtype, "na_value": np.nan}
    return [
        FunctionTransformer(pd.DataFrame),
        FunctionTransformer(pd.DataFrame.to_numpy, kw_args=keywords),
    ]


def _build_numeric_pipeline() -> Pipeline:
    return make_pipeline(
        *_build_nan_normalizer("float64"), _build_imputer(np.nan), StandardScaler()
    )


def _build_date_pipeline() -> Pipeline:
    return make_pipeline(
        _build_cast_step("datetime64[s]"),
        _build_cast_step("int64"),
        _build_imputer(_NAT_AS_FLOAT),
        StandardScaler(),
    )


def _build_text_pipeline() -> Pipeline:
    """Return a one-hot encoding pipeline that treats a missing value as a separate category."""
    encoder = OneHotEncoder(
        handle_unknown="infrequent_if_exist", max_categories=MAX_CATEGORY_COUNT, sparse_output=False
    )
    return make_pipeline(*_build_nan_normalizer("object"), encoder)
