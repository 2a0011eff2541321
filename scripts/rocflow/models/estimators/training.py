"""Fits a user's estimator deterministically, so that the result is the same at any core count."""

import random
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import get_tags

from rocflow.config.schema import TABULAR_PREPROCESS
from rocflow.data.labels import Labels
from rocflow.errors import InputError
from rocflow.formatting import format_list
from rocflow.io.names import format_label
from rocflow.io.tables.rows import TableRows
from rocflow.models import user_code
from rocflow.models.base import Batch, ModelArtifact, ModelContext, Scorer, summarise_error
from rocflow.models.estimators import cross_validation
from rocflow.models.estimators.column_types import ColumnType, ModelInputs, get_frame_types
from rocflow.models.estimators.features import select_features_by_name
from rocflow.models.estimators.introspection import (
    FOREST_CLASSES,
    get_class_name,
    get_library_name,
    get_shallow_params,
    is_frozen,
    walk_estimators,
)
from rocflow.models.estimators.scorers import (
    ESTIMATOR_INPUT_SPEC,
    build_estimator_scorer,
    diagnose_input_error,
    get_response_method,
)
from rocflow.models.estimators.tabular import build_tabular_pipeline
from rocflow.models.inputs import BatchLoader
from rocflow.records import Finding, IntArray

DEFAULT_SEED = 0
MAX_WARNING_COUNT = 5
_BLOCK_VALUE_COUNT = 2**22
_MAX_IMAGES_PER_BLOCK = 64
# These meta-estimators re-encode the labels before they fit their inner estimators.
_LABEL_RECODING_CLASSES = {
    f"{name}Classifier" for name in ("OneVsRest", "OneVsOne", "Bagging", "Voting", "Stacking")
}
# These concern a library's code or its next release, not the fit.
_IGNORED_WARNING_CATEGORIES = (
    DeprecationWarning,
    PendingDeprecationWarning,
    FutureWarning,
    ResourceWarning,
)
# XGBoost or LightGBM rejects these characters in a feature name.
_BOOSTER_INVALID_NAME_PATTERN = re.compile(r'[][<{}:,"]')


@dataclass(frozen=True)
class FittedEstimator:
    """A fitted estimator, with the classes and input columns that it was fitted on."""

    estimator: Any
    classes: tuple[str, ...]  # the class of each score column
    labels: tuple[Any, ...] = ()  # `classes` as values of y; empty for multi-label data
    feature_names: tuple[str, ...] = ()  # empty unless x was a table
    accepts_dataframe: bool = False
    column_types: dict[int, ColumnType] = field(default_factory=dict)  # of the text columns


def fit_estimator(context: ModelContext) -> ModelArtifact:
    """Create the estimator that `context.model` configures, and fit it on the training rows.

    Returns a `ModelArtifact` whose `state` is a `FittedEstimator`, and whose findings report up to
    `MAX_WARNING_COUNT` warnings from the fit. The global random generators are seeded first. Raises
    InputError if the estimator cannot be created, rejects its parameters or data, or has no method
    that returns scores.
    """
    labels = context.split.train_labels
    assert labels is not None
    _seed_libraries(context)
    user_estimator = _build_estimator(context)
    x = _load_training_inputs(context, user_estimator)
    estimator = user_estimator
    if context.model.preprocess == TABULAR_PREPROCESS:
        estimator = build_tabular_pipeline(user_estimator, x)
    fit_function = _fit_multilabel if labels.codes.ndim == 2 else _fit_single_label
    with (
        warnings.catch_warnings(record=True, action="always") as caught_warnings,
        _translate_fit_errors(context, x),
    ):
        fitted = fit_function(context, estimator, x, labels)
    get_response_method(context, fitted.estimator)  # raises if the estimator cannot give scores
    if hasattr(x, "columns"):
        fitted = replace(
            fitted,
            feature_names=tuple(x.columns),
            accepts_dataframe=True,
            column_types=get_frame_types(x),
        )
    elif isinstance(context.train_x, TableRows) and x.ndim == 2:
        fitted = replace(fitted, feature_names=tuple(context.train_x.header or ()))
    runtime_info = {"estimator": get_class_name(user_estimator), "training_rows": len(x)}
    if best_params := cross_validation.collect_best_params(context, fitted.estimator):
        runtime_info["best_params"] = best_params
    return ModelArtifact(fitted, runtime_info, _convert_warnings(caught_warnings))


def build_fitted_scorer(context: ModelContext, fitted: FittedEstimator) -> Scorer:
    """Return a `Scorer` that applies `fitted` to rows of `context.x`.

    `context.x` may belong to a different dataset than the training rows, so table columns are
    matched to the training columns by name and converted to their types. The scorer has a note for
    the user if a class of the dataset did not occur in training.
    """
    scorer = build_estimator_scorer(context, fitted.estimator, fitted.classes)
    if fitted.feature_names:
        scorer = _apply_training_types(context, scorer, fitted)
        scorer = select_features_by_name(context, scorer, fitted.feature_names)
    labels = context.split.labels
    trained_indices = labels.find_classes(fitted.classes)
    unseen_classes = [
        name for index, name in enumerate(labels.classes) if index not in trained_indices
    ]
    if not unseen_classes:
        return scorer
    return scorer.with_note(
        f"No training row has the class {format_list(unseen_classes)}, so it is never predicted."
    )


def _apply_training_types(context: ModelContext, scorer: Scorer, fitted: FittedEstimator) -> Scorer:
    """Return a scorer that converts each DataFrame batch to its training form and calls `scorer`.

    If `fitted` was trained on an array, the batch is converted to an array. Otherwise the columns
    are converted to `fitted.column_types`.
    """
    if not fitted.accepts_dataframe:
        return replace(scorer, score_batch=lambda frame: scorer.score_batch(frame.to_numpy()))
    # In another table, a text column may contain only digits or blanks and be parsed as numeric.
    return ModelInputs(context, fitted.feature_names).apply_types(scorer, fitted.column_types)


def _seed_libraries(context: ModelContext) -> None:
    """Seed the global random generators of Python and NumPy, and of PyTorch if it is imported.

    The seed is `context.seed`, or `DEFAULT_SEED` if that is None. The estimator's module is
    imported before the check for PyTorch. Global seeds cover code that has no `random_state` to
    set, such as a shuffling KFold inside a GridSearchCV.
    """
    seed = (context.seed or DEFAULT_SEED) % 2**32
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    user_code.resolve_model_reference(context, "estimator", str(context.model.estimator))
    if torch := sys.modules.get("torch"):  # imported by the line above, if the estimator uses it
        torch.manual_seed(seed)


def _build_estimator(context: ModelContext) -> Any:
    """Call the model's `estimator` class or function with its `params`, and return the result.

    The parameters from `_get_deterministic_params` are set on the result and on each nested
    estimator, except inside a FrozenEstimator. Raises InputError if the result is not an instance
    with a `fit` method.
    """
    reference = str(context.model.estimator)
    estimator = user_code.call_factory(context, "estimator", reference, context.model.params)
    if not hasattr(estimator, "fit") or isinstance(estimator, type):
        raise InputError(
            f'model "{context.name}": {reference} returned a {get_class_name(estimator)}, which'
            " cannot be fitted: expected an instance with a `fit` method.\nSet"
            f" models.{context.name}.estimator to a classifier, or to a function that returns one."
        )
    for component in list(walk_estimators(estimator, lambda inner: not is_frozen(inner))):
        if is_frozen(component):
            continue
        if changes := _get_deterministic_params(context, component):
            component.set_params(**changes)
    return estimator


def _get_deterministic_params(context: ModelContext, estimator: Any) -> dict[str, Any]:
    """Return the `set_params` arguments that make `estimator` fit reproducibly on any machine.

    `random_state` is set if it is None or `context.seed` is set. `n_jobs` is set so that the result
    does not depend on the number of cores. LightGBM and CatBoost get further library-specific
    parameters. Nested estimators are not considered.
    """
    params = get_shallow_params(estimator)
    library = get_library_name(estimator)
    changes: dict[str, Any] = {}
    if "random_state" in params and (context.seed is not None or params["random_state"] is None):
        changes["random_state"] = context.seed or DEFAULT_SEED
    if library == "sklearn" and "n_jobs" in params:
        # A forest seeds each tree separately, so its fit does not depend on the thread count.
        is_forest = get_class_name(estimator) in FOREST_CLASSES
        changes["n_jobs"] = context.thread_count if is_forest else None
    elif "n_jobs" in params:
        default_job_count = -1 if library in ("xgboost", "lightgbm") else 1
        if (params["n_jobs"] or default_job_count) < 1:  # negative values depend on the core count
            changes["n_jobs"] = 1
    if library == "lightgbm" and not params.get("force_row_wise"):
        changes["force_col_wise"] = True  # otherwise LightGBM chooses by timing both layouts
    if library == "catboost":
        changes |= _get_catboost_params(context, params)
    return {key: value for key, value in changes.items() if params.get(key, ...) is not value}


def _get_catboost_params(context: ModelContext, params: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters to set on a CatBoost model whose current parameters are `params`.

    The result sets `random_seed` to `context.seed`, if that is not None and `params` has no
    `random_state`. Unless `params` specifies otherwise, the result also sets `thread_count` to
    `context.thread_count`, and disables log files and console output.
    """
    changes: dict[str, Any] = {}
    if context.seed is not None and "random_state" not in params:
        changes["random_seed"] = context.seed
    if "allow_writing_files" not in params:
        changes["allow_writing_files"] = False  # otherwise it creates catboost_info/
    if params.get("thread_count", -1) < 1:
        changes["thread_count"] = context.thread_count
    if not {"verbose", "silent", "logging_level"} & set(params):
        changes["silent"] = True
    return changes


@contextmanager
def _translate_fit_errors(context: ModelContext, x: Batch) -> Iterator[None]:
    """Convert an exception from fitting an estimator inside the `with` block to an InputError.

    An exception is converted if it reports missing groups, if `diagnose_input_error` attributes it
    to the training inputs `x`, or if it is a ValueError, LightGBMError or CatBoostError. Other
    exceptions propagate unchanged.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if "'groups' parameter should not be None" in str(error):
            raise _build_missing_groups_error(context) from error
        if input_error := diagnose_input_error(context, x, "cannot be fitted on `x`", error):
            raise input_error from error
        # Estimators raise these exception types for invalid params or data.
        if isinstance(error, ValueError) or get_class_name(error) in (
            "LightGBMError",
            "CatBoostError",
        ):
            raise context.build_error(
                f"cannot be fitted: {summarise_error(error)}",
                f"Check models.{context.name}.params, and that the estimator supports the"
                " dataset's inputs (`x`) and labels (`y`).",
            ) from error
        raise


def _build_missing_groups_error(context: ModelContext) -> InputError:
    """Return the error for a group-based splitter that received no groups during the fit."""
    if context.split.train_groups is None:
        return context.build_error(
            "uses a group-based `cv` splitter, but the dataset has no groups",
            "Set `groups` in the dataset, or use a `cv` that does not need groups.",
        )
    return context.build_error(
        "uses a group-based `cv` splitter inside a meta-estimator that passes it only a subset of"
        " the rows, so it cannot receive the groups",
        "Make the estimator that has the `cv` splitter the outermost estimator, or a step of a"
        " Pipeline.",
    )


def _convert_warnings(caught_warnings: list[warnings.WarningMessage]) -> tuple[Finding, ...]:
    """Return a `fit-warning` finding for each distinct warning, up to `MAX_WARNING_COUNT` findings.

    Warnings in `_IGNORED_WARNING_CATEGORIES`, such as deprecations, are skipped.
    """
    findings = []
    for warning in caught_warnings:
        is_ignored = issubclass(warning.category, _IGNORED_WARNING_CATEGORIES)
        if is_ignored or not isinstance(warning.message, Warning):
            continue
        category_name = warning.category.__name__
        summary = summarise_error(warning.message).rstrip(":")
        message = f"Fitting emitted a {category_name}: {summary}."
        if category_name == "ConvergenceWarning":
            message += (
                " Increase `max_iter` in the model's `params`, or scale the inputs, for example"
                " with `preprocess: tabular`."
            )
        findings.append(Finding("fit-warning", message))
    return tuple(dict.fromkeys(findings))[:MAX_WARNING_COUNT]


def _fit_multilabel(
    context: ModelContext, estimator: Any, x: Batch, labels: Labels
) -> FittedEstimator:
    """Fit `estimator` on the inputs `x` and multi-label `labels`, and return a `FittedEstimator`.

    `estimator` is fitted in place on the whole label matrix, unless some labels are unknown or its
    scikit-learn tags rule out multi-label targets. In those cases, a separate clone is fitted for
    each label.
    """
    y = labels.codes.astype(np.int8)
    groups = context.split.train_groups
    if labels.known_mask is None and not _is_single_label_only(estimator):
        cross_validation.fit_with_groups(estimator, x, y, groups)
        return FittedEstimator(estimator, labels.classes)
    known_mask = np.ones(y.shape, bool) if labels.known_mask is None else labels.known_mask
    return FittedEstimator(_fit_per_label(estimator, x, y, known_mask, groups), labels.classes)


def _is_single_label_only(estimator: Any) -> bool:
    """Return whether the scikit-learn tags of `estimator` rule out a label matrix as the target.

    That is the case for a classifier with neither the `multi_label` nor the `multi_output` tag. An
    estimator without classifier tags gives False.
    """
    tags = get_tags(estimator) if hasattr(estimator, "__sklearn_tags__") else None
    if tags is None or tags.classifier_tags is None:
        return False
    return not (tags.classifier_tags.multi_label or tags.target_tags.multi_output)


def _fit_per_label(
    estimator: Any, x: Batch, y: NDArray[Any], known_mask: NDArray[Any], groups: IntArray | None
) -> Any:
    """Return a OneVsRestClassifier with a clone of `estimator` fitted on each 0/1 column of `y`.

    `known_mask` has the shape of `y`, and each clone is fitted only on the rows that are True in
    its column. A label that has only one value in those rows gets a constant DummyClassifier
    instead of a clone. `groups` has each row's group id for any inner cross-validation, or is None.
    """
    one_vs_rest = OneVsRestClassifier(estimator)
    one_vs_rest.label_binarizer_ = LabelBinarizer(sparse_output=True).fit(y)
    one_vs_rest.classes_ = one_vs_rest.label_binarizer_.classes_
    one_vs_rest.estimators_ = []
    for label_index in range(y.shape[1]):
        row_indices = np.flatnonzero(known_mask[:, label_index])
        label_x = x if len(row_indices) == len(x) else x.take(row_indices, axis=0)
        label_y = y[row_indices, label_index]
        label_groups = None if groups is None else groups[row_indices]
        if len(np.unique(label_y)) < 2:
            classifier = DummyClassifier(strategy="constant", constant=int(label_y.any()))
            classifier.fit([[0], [0]], [0, 1])
        else:
            classifier = clone(estimator)
            cross_validation.fit_with_groups(classifier, label_x, label_y, label_groups)
        one_vs_rest.estimators_.append(classifier)
    return one_vs_rest


def _fit_single_label(
    context: ModelContext, estimator: Any, x: Batch, labels: Labels
) -> FittedEstimator:
    """Fit `estimator` in place on `x` and the binary or multiclass `labels`.

    Returns a `FittedEstimator`, which records the class of each score column. Raises InputError if
    the training rows have only one class.
    """
    present_indices = np.flatnonzero(np.bincount(labels.codes, minlength=len(labels.classes)))
    if len(present_indices) < 2:
        only_class = labels.classes[present_indices[0]]
        raise context.build_error(
            f"cannot be fitted: every training row has the class {only_class}",
            "Use a `split` that leaves at least two classes in the training rows.",
        )
    target_values = _choose_target_values(context, estimator, labels, present_indices)
    _translate_class_params(context, estimator, labels, target_values, present_indices)
    y = target_values[labels.codes]
    cross_validation.fit_with_groups(estimator, x, y, context.split.train_groups)
    index_by_target = {target_values[index]: index for index in present_indices}
    column_targets = getattr(estimator, "classes_", sorted(index_by_target))
    class_indices = [index_by_target[target] for target in column_targets]
    return FittedEstimator(
        estimator,
        classes=tuple(labels.classes[index] for index in class_indices),
        labels=tuple(labels.typed_values[index] for index in class_indices),
    )


def _translate_class_params(
    context: ModelContext,
    estimator: Any,
    labels: Labels,
    target_values: NDArray[Any],
    present_indices: NDArray[Any],
) -> None:
    """Rewrite, in place, the parameters of `estimator` that name classes, to use `target_values`.

    `target_values[i]` is the label that `estimator` is fitted on for `labels.classes[i]`. The
    parameters are the keys of a `class_weight` dict, a DummyClassifier's `constant` and a
    FixedThresholdClassifier's `pos_label`. Nested estimators are rewritten too, unless they are
    frozen or their wrapper re-encodes the labels.

    `present_indices` has the indices of the classes that occur in the training rows; the weights of
    other classes are removed. Raises InputError if a parameter names an unknown class.
    """

    def should_descend(component: Any) -> bool:
        return get_class_name(component) not in _LABEL_RECODING_CLASSES and not is_frozen(component)

    def get_target_value(class_name: object) -> Any:
        return target_values[_find_class_index(context, labels, class_name)].item()

    for component in walk_estimators(estimator, should_descend):
        class_weight = getattr(component, "__dict__", {}).get("class_weight")
        if isinstance(class_weight, dict):
            weight_by_index = {
                _find_class_index(context, labels, class_name): weight
                for class_name, weight in class_weight.items()
            }
            component.class_weight = {
                target_values[index].item(): weight
                for index, weight in weight_by_index.items()
                if index in present_indices
            }
        component_type = get_class_name(component)
        if component_type == "DummyClassifier" and component.constant is not None:
            component.constant = get_target_value(component.constant)
        if component_type == "FixedThresholdClassifier" and component.pos_label is not None:
            component.pos_label = get_target_value(component.pos_label)


def _choose_target_values(
    context: ModelContext, estimator: Any, labels: Labels, present_indices: NDArray[Any]
) -> NDArray[Any]:
    """Return, for each class in `labels.classes`, the label to pass to `estimator.fit`.

    By default that is the class's original label, with float labels converted to integers or
    strings. If the dataset is binary and the estimator sets `scale_pos_weight`, the positive class
    is 1 and the other class is 0. Otherwise, if the estimator needs class indices, the classes that
    occur in training, whose indices are `present_indices`, are numbered from 0 in sorted order.
    """
    values = np.array(labels.typed_values)
    if values.dtype.kind == "f":  # scikit-learn treats fractional labels as a regression target
        values = values.astype(np.int64 if (values % 1 == 0).all() else str)
    components = list(walk_estimators(estimator, lambda inner: not is_frozen(inner)))
    has_positive_weight = any(
        get_shallow_params(component).get("scale_pos_weight")
        for component in components
        if get_library_name(component) != "sklearn"
    )
    if has_positive_weight:
        validation_labels = context.split.labels
        positive_index = validation_labels.get_positive_index()
        if positive_index is not None:
            [train_index] = labels.find_classes((validation_labels.classes[positive_index],))
            return np.array([int(index == train_index) for index in range(len(values))])
    if any(map(_requires_index_labels, components)):
        return np.searchsorted(np.sort(values[present_indices]), values)
    return values


def _requires_index_labels(estimator: Any) -> bool:
    """Return whether `estimator` must be fitted on class indices (0, 1, ...) instead of labels.

    That holds for XGBoost, and for a HistGradientBoostingClassifier whose `class_weight` is a dict.
    """
    if get_class_name(estimator) == "HistGradientBoostingClassifier":
        return isinstance(estimator.class_weight, dict)
    return get_library_name(estimator) == "xgboost"


def _find_class_index(context: ModelContext, labels: Labels, class_name: object) -> int:
    """Return the index in `labels.classes` of `class_name`, a label from an estimator parameter.

    Raises InputError if there is no such class.
    """
    [class_index] = labels.find_classes((format_label(class_name),))
    if class_index is None:
        raise context.build_error(
            f"has a parameter that refers to the class {class_name}, but the classes are"
            f" {format_list(labels.classes)}",
            f"Correct `class_weight`, `constant` or `pos_label` in models.{context.name}.params.",
        )
    return class_index


def _load_training_inputs(context: ModelContext, estimator: Any) -> Batch:
    """Return the training rows of `context.train_x`, after the model's image and scaling steps.

    The result is a DataFrame if the data is a table and `_should_use_dataframe` is True for
    `estimator`, and otherwise an array. A large array is filled in blocks of rows, to limit peak
    memory.
    """
    train_indices = context.split.train_indices
    x = context.train_x
    assert train_indices is not None and x is not None
    if isinstance(x, TableRows) and _should_use_dataframe(context, estimator, x):
        input_spec = replace(ESTIMATOR_INPUT_SPEC, accepts_dataframe=True)
        return BatchLoader(context, input_spec, x)(train_indices)
    row_count = len(train_indices)
    loader = BatchLoader(context, ESTIMATOR_INPUT_SPEC, x)
    first_row = loader(train_indices[:1])
    max_block_size = _MAX_IMAGES_PER_BLOCK if loader.image_converter else row_count
    block_size = min(max(1, _BLOCK_VALUE_COUNT // first_row.size), max_block_size)
    if block_size == row_count:
        return loader(train_indices)
    # Require the first row's shape in every block, because image files may differ in size.
    row_shape = first_row.shape[1:]
    loader = BatchLoader(context, replace(ESTIMATOR_INPUT_SPEC, shape=row_shape), x)
    matrix = np.empty((row_count, *row_shape), first_row.dtype)
    read_order = np.argsort(train_indices, kind="stable")  # reads the file once, sequentially
    for start in range(0, row_count, block_size):
        positions = read_order[start : start + block_size]
        block = loader(train_indices[positions])
        matrix = matrix.astype(np.promote_types(matrix.dtype, block.dtype), copy=False)
        matrix[positions] = block
    return matrix


def _should_use_dataframe(context: ModelContext, estimator: Any, x: TableRows) -> bool:
    """Return whether to pass the table `x` to `estimator` as a DataFrame rather than an array.

    A table without column names is always passed as an array. Unless the model has `preprocess:
    tabular`, so is a one-dimensional table, and a table with a column name that an XGBoost or
    LightGBM `estimator` may reject.
    """
    if not x.header:
        return False
    if context.model.preprocess == TABULAR_PREPROCESS:
        return True
    if len(x.shape) == 1:  # a text vectoriser expects a one-dimensional sequence
        return False
    is_booster = get_library_name(estimator) in ("xgboost", "lightgbm")
    return not (is_booster and any(map(_BOOSTER_INVALID_NAME_PATTERN.search, x.header)))
