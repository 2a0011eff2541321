"""Passes groups to the cross-validation inside an estimator, and collects its best parameters."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import VotingClassifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from rocflow.models.base import Batch, ModelContext
from rocflow.models.estimators.introspection import get_class_name, is_frozen, walk_estimators
from rocflow.records import IntArray


def fit_with_groups(estimator: Any, x: Batch, y: NDArray[Any], groups: IntArray | None) -> None:
    """Fit `estimator` in place on `x` and `y`, making `groups` available to its cross-validation.

    `groups` has the group id of each row, or is None for a plain `fit(x, y)`. It is passed to `fit`
    if that method has a `groups` parameter. In addition, each group-based `cv` splitter of an
    estimator that receives all rows is replaced by its precomputed splits during the fit. That
    supports estimators without a `groups` parameter, such as LogisticRegressionCV.
    """
    if groups is None:
        estimator.fit(x, y)
        return
    splitters = [
        (component, component.cv)
        for component in _iter_full_data_estimators(estimator)
        if _has_group_splitter(component)
    ]
    for component, splitter in splitters:
        component.cv = list(splitter.split(x, y, groups))
    estimator.fit(x, y, **dict.fromkeys(_list_group_keywords(estimator), groups))
    for component, splitter in splitters:
        component.cv = splitter


def _list_group_keywords(estimator: Any) -> list[str]:
    """Return the keyword names under which `estimator.fit` accepts the group id of each row.

    For a Pipeline, the result has "STEP__groups" for each step whose `fit` has a `groups`
    parameter. For any other estimator, the result is ["groups"] or [].
    """
    if type(estimator) is Pipeline:
        steps = estimator.steps
        return [f"{name}__{key}" for name, step in steps for key in _list_group_keywords(step)]
    return ["groups"] if has_fit_parameter(estimator, "groups") else []


def _iter_full_data_estimators(estimator: Any) -> Iterator[Any]:
    """Yield `estimator`, then the nested estimators that are known to be fitted on the same rows.

    The search is recursive, and descends only into a Pipeline, a VotingClassifier or a
    FixedThresholdClassifier, but not their subclasses. Placeholders such as "passthrough" are
    yielded too.
    """
    yield estimator
    inner_estimators = []
    if type(estimator) is Pipeline:  # a subclass may resample the rows
        inner_estimators = [step for _, step in estimator.steps]
    elif type(estimator) is VotingClassifier:
        inner_estimators = [voter for _, voter in estimator.estimators]
    elif type(estimator) is FixedThresholdClassifier:
        inner_estimators = [estimator.estimator]
    for inner in inner_estimators:
        yield from _iter_full_data_estimators(inner)


def _has_group_splitter(estimator: Any) -> bool:
    """Return whether `estimator.cv` is a cross-validation splitter that may need group ids.

    A splitter qualifies if its class name contains "Group", or if its class is not from
    scikit-learn.
    """
    splitter = getattr(estimator, "__dict__", {}).get("cv")
    if isinstance(splitter, str) or not hasattr(splitter, "split"):
        return False
    return "Group" in get_class_name(splitter) or not type(splitter).__module__.startswith(
        "sklearn."
    )


def collect_best_params(context: ModelContext, estimator: Any) -> dict[str, Any]:
    """Return the `best_params_` of all hyperparameter searches in `estimator`, as one JSON dict.

    A search is a fitted estimator such as GridSearchCV. Searches inside a FrozenEstimator are
    ignored. If there are several searches, each key has a numeric prefix for its search, as in
    "0/C" and "1/C". Raises InputError if the `best_score_` of a search is NaN.
    """
    components = walk_estimators(estimator, lambda inner: not is_frozen(inner))
    searches = [
        component
        for component in components
        if "best_params_" in getattr(component, "__dict__", {})
    ]
    best_params: dict[str, Any] = {}
    for index, search in enumerate(reversed(searches)):
        if np.isnan(getattr(search, "best_score_", 0.0)):
            raise context.build_error(
                f"has a {get_class_name(search)} whose scores are all NaN, so it could not select"
                " parameters",
                'Pass `error_score="raise"` to the search to see the cause. Check that its'
                " `scoring` suits the labels, and that each fold has every class. A scorer such as"
                ' "f1" needs the label 1, or `make_scorer(..., pos_label=...)`.',
            )
        prefix = f"{index}/" if len(searches) > 1 else ""
        for name, value in search.best_params_.items():
            best_params[prefix + name] = _to_json_value(value)
    return best_params


def _to_json_value(value: Any) -> Any:
    """Return the hyperparameter `value` in a form that JSON can represent.

    Lists, tuples and dicts are converted recursively. None, strings, integers and finite floats are
    kept, and NumPy scalars become Python scalars. Any other object is replaced by its `__name__`,
    or by its repr if it has no `__name__`.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    is_finite_float = isinstance(value, float) and np.isfinite(value)
    if value is None or isinstance(value, str | int) or is_finite_float:
        return value
    return getattr(value, "__name__", None) or repr(value)
