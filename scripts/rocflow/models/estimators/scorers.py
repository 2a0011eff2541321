"""Builds scorers for scikit-learn-style classifiers, whether fitted by rocflow or loaded."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.config.schema import TABULAR_PREPROCESS
from rocflow.data.score_columns import ColumnMetadata
from rocflow.errors import InputError
from rocflow.formatting import format_list
from rocflow.io.tables.rows import TableRows
from rocflow.models.base import (
    DEFAULT_BATCH_TOLERANCE,
    Batch,
    InputSpec,
    ModelContext,
    Scorer,
    summarise_error,
)
from rocflow.models.estimators.introspection import (
    THRESHOLD_CLASSES,
    get_class_name,
    get_library_name,
    iter_prediction_chain,
    walk_estimators,
)
from rocflow.models.inputs import choose_batch_size

# Scaling uses float64 to match a user's training script, in which `x / 255` is float64.
ESTIMATOR_INPUT_SPEC = InputSpec(uses_float64=True, is_flat=True)
_THREAD_SAFE_LIBRARIES = ("sklearn", "xgboost", "lightgbm")
_MAX_BATCH_SCORE_COUNT = 2**20


def get_response_method(context: ModelContext, estimator: Any) -> str:
    """Return the name of the method of `estimator` that computes its scores.

    The result is "predict_proba" if that method exists, and otherwise "decision_function". A
    threshold classifier whose `response_method` is "decision_function" always gives that name.
    Raises InputError if `estimator` has neither method.
    """
    threshold_classifier = _find_threshold_classifier(estimator)
    if threshold_classifier and threshold_classifier.response_method == "decision_function":
        return "decision_function"
    for method in ("predict_proba", "decision_function"):
        if hasattr(estimator, method):
            return method
    raise context.build_error(
        f"is a {get_class_name(estimator)}, which has neither predict_proba nor decision_function",
        "Use a classifier that has one of those methods, or define the model as a `function` that"
        " returns scores.",
    )


def build_estimator_scorer(
    context: ModelContext, estimator: Any, classes: tuple[str, ...] | None
) -> Scorer:
    """Return a `Scorer` that computes the scores of the fitted scikit-learn-style `estimator`.

    `classes` has the class name of each score column of `estimator`, or is None if the names are
    unknown. `estimator` and its nested estimators are modified in place by
    `_configure_for_prediction`, which sets `n_jobs` to 1. The scores of an outlier detector are
    negated, so that anomalies score high. Raises InputError if `estimator` has neither
    `predict_proba` nor `decision_function`.
    """
    method = get_response_method(context, estimator)
    components = list(walk_estimators(estimator))
    for component in components:
        _configure_for_prediction(component)
    class_count = len(context.split.labels.classes)
    is_multilabel = context.split.labels.codes.ndim == 2
    is_fitted_on_two_of_many = class_count > 2 and not is_multilabel and len(classes or ()) == 2
    predict = getattr(estimator, method)

    def score_batch(batch: Batch) -> Any:
        try:
            scores = predict(batch)
        except Exception as error:
            if input_error := diagnose_input_error(context, batch, "cannot score `x`", error):
                raise input_error from error
            raise
        if is_multilabel and isinstance(scores, list):
            return _stack_multilabel_scores(scores, estimator.classes_)
        if is_fitted_on_two_of_many and np.ndim(scores) == 1:
            return np.column_stack([-scores, scores])
        return scores

    # Tree ensembles have a per-call overhead for each tree, so they get large batches. The memory
    # of a kernel method grows with the batch, so other estimators get small ones.
    has_trees = any(
        hasattr(component, "max_depth") or get_library_name(component) == "catboost"
        for component in components
    )
    max_row_count = min(2**15 if has_trees else 2**11, _MAX_BATCH_SCORE_COUNT // class_count)
    feature_count = getattr(estimator, "n_features_in_", None)
    is_stateless = all(map(_is_stateless_predictor, components))
    scorer = Scorer(
        score_batch=score_batch,
        input_spec=replace(ESTIMATOR_INPUT_SPEC, shape=(feature_count,) if feature_count else None),
        columns=_build_columns(estimator, method, classes),
        batch_size=choose_batch_size(context, max_value_count=2**21, max_row_count=max_row_count),
        is_thread_safe=is_stateless,
        batch_tolerance=None if is_stateless else DEFAULT_BATCH_TOLERANCE,
        runtime_info={"engine": "scikit-learn", "device": "cpu", "method": method},
    )
    return negate_detector_scores(scorer) if _is_outlier_detector(estimator) else scorer


def _configure_for_prediction(estimator: Any) -> None:
    """Set `n_jobs` of `estimator` to 1, and change a `decision_function_shape` of "ovo" to "ovr".

    The first change makes the scores reproducible, and the second gives one score column for each
    class. An `n_jobs` of None is changed only for XGBoost and LightGBM, where None means all cores.
    """
    attributes = getattr(estimator, "__dict__", {})
    defaults_to_all_cores = get_library_name(estimator) in ("xgboost", "lightgbm")
    if attributes.get("n_jobs") or ("n_jobs" in attributes and defaults_to_all_cores):
        estimator.set_params(n_jobs=1)  # a forest sums its trees in thread completion order
    if attributes.get("decision_function_shape") == "ovo":
        estimator.decision_function_shape = "ovr"  # "ovo" has a column for each pair of classes


def _is_stateless_predictor(estimator: Any) -> bool:
    """Return whether `estimator` is known to be thread-safe and to score rows independently."""
    if get_class_name(estimator) in ("FunctionTransformer", "DummyClassifier"):
        return False
    return (
        get_library_name(estimator) in _THREAD_SAFE_LIBRARIES
        and getattr(estimator, "booster", None) != "gblinear"
    )


def _find_threshold_classifier(estimator: Any) -> Any:
    """Return the first FixedThresholdClassifier or TunedThresholdClassifierCV in `estimator`.

    Only the estimators from `iter_prediction_chain` are searched. Returns None if there is no
    match.
    """
    for component in iter_prediction_chain(estimator):
        if get_class_name(component) in THRESHOLD_CLASSES:
            return component
    return None


def _build_columns(estimator: Any, method: str, classes: tuple[str, ...] | None) -> ColumnMetadata:
    """Return the `ColumnMetadata` for the scores that the `method` of `estimator` returns.

    `method` is "predict_proba" or "decision_function". `classes` has the class name of each score
    column, or is None if the names are unknown. With two classes, the result includes any decision
    threshold that a scikit-learn threshold classifier or a CatBoost model stores.
    """
    columns = ColumnMetadata(classes, method == "decision_function", last_class=True)
    if classes is None or len(classes) != 2:
        return columns
    threshold_classifier = _find_threshold_classifier(estimator)
    if threshold_classifier is None:
        return _add_catboost_threshold(columns, estimator, classes[1])
    threshold, label = _get_threshold_and_label(threshold_classifier)
    if threshold == "auto":
        return columns
    class_index = 1 if label is None else list(threshold_classifier.classes_).index(label)
    if class_index == 0 and columns.decision_function:
        # The threshold applies to the negated score column. Restate it for the second class.
        threshold = np.nextafter(-threshold, np.inf)
        class_index = 1
    return replace(columns, threshold=float(threshold), threshold_class=classes[class_index])


def _add_catboost_threshold(
    columns: ColumnMetadata, estimator: Any, last_class: str
) -> ColumnMetadata:
    """Return `columns` with the decision threshold of the CatBoost model in `estimator` added.

    CatBoost predicts `last_class`, the second of two classes, above the threshold that
    `set_probability_threshold` stored. `columns` is returned unchanged if the final estimator is
    not a CatBoost model, or the threshold is the default 0.5.
    """
    classifier = list(iter_prediction_chain(estimator))[-1]
    if not hasattr(classifier, "get_probability_threshold"):
        return columns
    threshold = classifier.get_probability_threshold()
    if threshold == 0.5:
        return columns
    return replace(columns, threshold=threshold, threshold_class=last_class)


def _get_threshold_and_label(classifier: Any) -> tuple[Any, Any]:
    """Return the threshold of `classifier`, and the label predicted for scores at or above it.

    `classifier` is a FixedThresholdClassifier or a fitted TunedThresholdClassifierCV. For a
    FixedThresholdClassifier, the threshold may be "auto", and the label may be None, which means
    the second class.
    """
    from sklearn.dummy import DummyClassifier

    if get_class_name(classifier) == "FixedThresholdClassifier":
        return classifier.threshold, classifier.pos_label
    # A tuned classifier takes the label from its scorer, and has no public attribute for it.
    # A copy with the threshold 0 predicts that label for any row.
    probe = copy.copy(classifier).set_params(response_method="predict_proba")
    probe.estimator_ = DummyClassifier().fit([[0], [0]], classifier.classes_)
    probe.best_threshold_ = 0
    return classifier.best_threshold_, probe.predict([[0]])[0]


def _is_outlier_detector(estimator: Any) -> bool:
    """Return whether a scikit-learn outlier detector makes the predictions of `estimator`."""
    final_estimator = list(iter_prediction_chain(estimator))[-1]
    if get_library_name(final_estimator) != "sklearn":
        return False
    return bool(final_estimator.__sklearn_tags__().estimator_type == "outlier_detector")


def negate_detector_scores(scorer: Scorer) -> Scorer:
    """Return a copy of an outlier detector's `scorer` whose scores are multiplied by -1.

    scikit-learn gives anomalies low scores, whereas the copy gives anomalies high scores. The copy
    also has a note that tells the user about the change.
    """
    negated = replace(
        scorer,
        score_batch=lambda batch: -np.asarray(scorer.score_batch(batch)),
        columns=ColumnMetadata(decision_function=True, anomaly_scores=True),
    )
    note = (
        "This outlier detector scores anomalies low, so its scores are negated. The anomalies are"
        " the positive class, or -1 where the labels are -1 and 1."
    )
    return negated.with_note(note, negated=True)


def diagnose_input_error(
    context: ModelContext, x: Batch, cause: str, error: Exception
) -> InputError | None:
    """Return an InputError attributing `error` to text, dates or missing values in the batch `x`.

    `error` is the exception that a model raised on `x`. `cause` starts the message and names the
    failed operation, such as "cannot score `x`". Returns None if `x` has no such values or has more
    than two axes, if the model has `preprocess: tabular`, or if `error` is an InputError, a
    MemoryError or scikit-learn's InvalidParameterError.
    """
    import pandas as pd

    is_parameter_error = get_class_name(error) == "InvalidParameterError"
    if is_parameter_error or isinstance(error, InputError | MemoryError) or np.ndim(x) > 2:
        return None
    if context.model.preprocess == TABULAR_PREPROCESS:
        return None
    frame = pd.DataFrame(x).infer_objects()
    header = context.x.header if isinstance(context.x, TableRows) else None
    if header and not isinstance(x, pd.DataFrame) and frame.shape[1] == len(header):
        frame = frame.set_axis(header, axis=1)
    text_columns = [name for name, dtype in frame.dtypes.items() if dtype.kind not in "biuf"]
    incomplete_columns = list(frame.columns[frame.isna().any()])
    problems = []
    for problem, names in (("text or dates", text_columns), ("missing values", incomplete_columns)):
        if names:
            noun = "column" if len(names) == 1 else "columns"
            problems.append(f"{problem} in {noun} {format_list(names)}")
    if not problems:
        return None
    if context.model.file:
        hint = (
            "Save the model in a pipeline that imputes and encodes those columns, or let rocflow"
            " fit the model as an `estimator` with `preprocess: tabular`"
        )
    else:
        hint = (
            f"Set models.{context.name}.preprocess to `tabular`, which imputes, encodes and scales"
            " the columns"
        )
    return context.build_error(
        f"{cause}, which has {' and '.join(problems)} ({summarise_error(error)})",
        f"{hint}. Or exclude those columns from `x`.",
    )


def _stack_multilabel_scores(
    scores_by_label: list[NDArray[Any]], classes_by_label: list[NDArray[Any]]
) -> NDArray[Any]:
    """Return a (rows, labels) matrix with each label's probability of being 1.

    `scores_by_label[i]` is a multi-output classifier's probability matrix for label `i`, and
    `classes_by_label[i]` gives the class, 0 or 1, of each column of that matrix. A label that was
    never 1 in training has no column for class 1, and gets the probability 0.
    """
    pairs = zip(scores_by_label, classes_by_label, strict=True)
    return np.column_stack([scores @ (np.asarray(classes) == 1) for scores, classes in pairs])
