"""Exports a fitted estimator, with its preprocessing, labels and threshold, for standalone use."""

import math
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from scipy.special import logit
from sklearn.ensemble import VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from rocflow.data.score_columns import ScoreOptions
from rocflow.data.thresholds import get_configured_thresholds
from rocflow.io.tables.rows import TableRows
from rocflow.models import user_code
from rocflow.models.base import ModelContext
from rocflow.models.estimators.scorers import (
    ESTIMATOR_INPUT_SPEC,
    build_estimator_scorer,
    get_response_method,
)
from rocflow.models.estimators.training import FittedEstimator
from rocflow.models.inputs import BatchLoader, has_scaling


def write_standalone_estimator(
    context: ModelContext, fitted: FittedEstimator, output_path: Path
) -> None:
    """Pickle `fitted` to `output_path` as a scikit-learn estimator that loads without rocflow.

    Where needed, `fitted.estimator` is wrapped to apply the numeric `preprocess` steps and a binary
    decision threshold. An estimator with `predict_proba` that was fitted on class indices is also
    wrapped to predict the dataset's original labels. Image steps such as `resize` are not included.
    Classes and functions from the user's own source files are embedded with cloudpickle.
    """
    estimator = _restore_original_labels(fitted)
    if threshold_classifier := _wrap_with_threshold(context, fitted, estimator):
        estimator = threshold_classifier
    if estimator is not fitted.estimator and fitted.accepts_dataframe:
        estimator.feature_names_in_ = np.array(fitted.feature_names, object)
    if steps := _build_preprocessing_steps(context, fitted):
        estimator = make_pipeline(*steps, estimator)
    # Embed the user's classes and functions by value. Without any, the file is a plain pickle.
    user_code.resolve_lazy_imports(context)
    user_modules = user_code.list_user_modules(context)
    for module in user_modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        with output_path.open("wb") as file:
            cloudpickle.dump(estimator, file)
    finally:
        for module in user_modules:
            cloudpickle.unregister_pickle_by_value(module)


def _restore_original_labels(fitted: FittedEstimator) -> Any:
    """Return `fitted.estimator`, wrapped if necessary so that `predict` gives `fitted.labels`.

    The wrapper is needed if the estimator was fitted on substitute labels; XGBoost, for example, is
    fitted on class indices. A multi-label estimator, or an estimator without `predict_proba`, is
    never wrapped.
    """
    estimator = fitted.estimator
    if not fitted.labels or not hasattr(estimator, "predict_proba"):
        return estimator
    labels = np.array(fitted.labels)
    fitted_labels = np.asarray(getattr(estimator, "classes_", labels))
    is_same_type = (labels.dtype == bool) == (fitted_labels.dtype == bool)
    if np.array_equal(fitted_labels, labels) and is_same_type:
        return estimator
    # A one-member VotingClassifier maps column indices to labels using only scikit-learn classes.
    wrapper = VotingClassifier([("estimator", FrozenEstimator(estimator))], voting="soft")
    wrapper.fit(np.zeros((len(labels), 1)), np.arange(len(labels)))
    wrapper.classes_ = labels
    wrapper.le_.classes_ = labels
    wrapper.estimators_ = [estimator]
    return wrapper


def _wrap_with_threshold(context: ModelContext, fitted: FittedEstimator, estimator: Any) -> Any:
    """Return a FixedThresholdClassifier around `estimator`, or None if no threshold is needed.

    `estimator` is the result of `_restore_original_labels(fitted)`. The model's configured
    `threshold` is used if it is set. Otherwise, if `estimator` is a wrapper, any built-in threshold
    of `fitted.estimator` is used, because the wrapper would ignore that threshold. The result is
    always None if the dataset is not binary or `estimator` has no `classes_`.
    """
    labels = context.split.labels
    # An outlier detector has no `classes_`.
    if labels.get_positive_index() is None or not hasattr(estimator, "classes_"):
        return None
    columns = build_estimator_scorer(context, fitted.estimator, fitted.classes).columns
    score_options = ScoreOptions.from_model(context.name, context.model)
    [threshold] = get_configured_thresholds(labels, score_options)
    if threshold is not None:
        class_index = labels.find_classes(fitted.classes).index(labels.get_positive_index())
        if context.model.output == "logits":  # the threshold is then a probability
            threshold = float(logit(threshold))
    elif columns.threshold is not None and estimator is not fitted.estimator:
        threshold = columns.threshold
        class_index = fitted.classes.index(str(columns.threshold_class))
    else:
        return None
    classifier = FixedThresholdClassifier(
        estimator,
        threshold=threshold,
        pos_label=fitted.labels[class_index],
        response_method=get_response_method(context, fitted.estimator),
    )
    classifier.estimator_ = estimator
    return classifier


def _build_preprocessing_steps(context: ModelContext, fitted: FittedEstimator) -> list[Any]:
    """Return scikit-learn transformers that reproduce the model's numeric preprocessing.

    The transformers flatten each row and apply the `preprocess` options `divide`, `mean`, `std` and
    `channels_first`. They accept rows in their original shape, or already flattened. Image options
    such as `resize` are not reproduced. The list is empty if no step is needed or the training
    inputs are not numeric.
    """
    x = context.train_x
    train_indices = context.split.train_indices
    assert x is not None and train_indices is not None
    loader = BatchLoader(context, ESTIMATOR_INPUT_SPEC, x)
    sample = loader.read_rows(train_indices[:1])
    if sample.dtype.kind not in "biuf":
        return []
    row_shape = sample.shape[1:]
    value_count = math.prod(row_shape)
    preprocess = context.preprocess_steps
    steps: list[Any] = []
    if len(row_shape) != 1:
        steps.append(FunctionTransformer(np.reshape, kw_args={"shape": (-1, value_count)}))
    if has_scaling(context):
        example = sample.reshape(1, value_count)
        container = "default"
        if isinstance(x, TableRows) and fitted.accepts_dataframe:
            example = x.take_dataframe(train_indices[:1])
            container = "pandas"
        divisor = np.full(1, preprocess.divide or 1.0)
        mean = loader.expand_channel_values(
            "mean", preprocess.mean or (0.0,), row_shape, np.float64
        )
        std = loader.expand_channel_values("std", preprocess.std or (1.0,), row_shape, np.float64)
        for shift, scale in [(np.zeros(1), divisor), (mean, std)]:
            scaler = StandardScaler().fit(example)
            scaler.mean_ = np.broadcast_to(shift, row_shape).ravel().copy()
            scaler.scale_ = np.broadcast_to(scale, row_shape).ravel().copy()
            steps.append(scaler.set_output(transform=container))
    if preprocess.channels_first and len(row_shape) > 1:
        value_indices = np.arange(value_count).reshape(1, *row_shape)
        permutation = loader.reshape_batch(value_indices).ravel()
        steps.append(FunctionTransformer(np.take, kw_args={"indices": permutation, "axis": 1}))
    return steps
