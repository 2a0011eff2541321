"""Traverses and identifies the estimators nested in pipelines and meta-estimators."""

from collections.abc import Callable, Iterator
from typing import Any

FOREST_CLASSES = ("RandomForestClassifier", "ExtraTreesClassifier")
THRESHOLD_CLASSES = ("FixedThresholdClassifier", "TunedThresholdClassifierCV")
_SINGLE_ESTIMATOR_WRAPPERS = (*THRESHOLD_CLASSES, "FrozenEstimator")
_MULTI_ESTIMATOR_WRAPPERS = tuple(
    f"{name}Classifier" for name in ("MultiOutput", "OneVsRest", "Stacking", "Voting")
)


def walk_estimators(
    estimator: Any, should_descend: Callable[[Any], bool] = lambda estimator: True
) -> Iterator[Any]:
    """Yield `estimator` and each fitted or unfitted estimator that is nested in its attributes.

    A nested estimator is any instance with a `get_params` method, also inside a list, tuple or
    dict. An estimator's attributes are not searched if its class is in `FOREST_CLASSES`, or if
    `should_descend` returns False for that estimator.
    """
    visited_ids = set()
    stack = [estimator]
    while stack:
        item = stack.pop()
        if id(item) in visited_ids or isinstance(item, type):
            continue
        visited_ids.add(id(item))
        if isinstance(item, list | tuple):
            stack += item
        elif isinstance(item, dict):
            stack += item.values()
        elif item is estimator or hasattr(item, "get_params"):
            yield item
            if get_class_name(item) not in FOREST_CLASSES and should_descend(item):
                stack += getattr(item, "__dict__", {}).values()


def iter_prediction_chain(estimator: Any) -> Iterator[Any]:
    """Yield `estimator`, then each successively nested estimator to which prediction is delegated.

    The chain follows the last step of a pipeline, the `best_estimator_` of a hyperparameter search,
    and the estimator inside a FrozenEstimator. The chain ends at any other kind of estimator.
    """
    yield estimator
    attributes = getattr(estimator, "__dict__", {})
    if "steps" in attributes:
        yield from iter_prediction_chain(estimator.steps[-1][1])
    elif "best_estimator_" in attributes:
        yield from iter_prediction_chain(estimator.best_estimator_)
    elif is_frozen(estimator):
        yield from iter_prediction_chain(estimator.estimator)


def iter_input_chain(estimator: Any) -> Iterator[Any]:
    """Yield `estimator`, then each successively nested estimator that receives the same input.

    At each level, the chain follows the first item of `list_input_estimators`, such as the first
    step of a pipeline.
    """
    yield estimator
    if inner_estimators := list_input_estimators(estimator):
        yield from iter_input_chain(inner_estimators[0])


def list_input_estimators(estimator: Any) -> list[Any]:
    """Return the direct children of the fitted `estimator` that receive its input unchanged.

    Examples are the first step of a pipeline, the `best_estimator_` of a hyperparameter search, and
    the voters of a VotingClassifier. The result is empty if `estimator` is not one of the
    scikit-learn wrappers that this function recognises.
    """
    attributes = getattr(estimator, "__dict__", {})
    if "steps" in attributes:
        return [step for _, step in estimator.steps if step not in (None, "passthrough")][:1]
    if "best_estimator_" in attributes:
        return [estimator.best_estimator_]
    if get_class_name(estimator) in _SINGLE_ESTIMATOR_WRAPPERS:
        return [attributes.get("estimator_", estimator.estimator)]
    if get_class_name(estimator) in _MULTI_ESTIMATOR_WRAPPERS:
        return list(attributes.get("estimators_", []))
    if get_class_name(estimator) == "CalibratedClassifierCV":
        return [calibrated.estimator for calibrated in estimator.calibrated_classifiers_]
    if get_class_name(estimator) == "FeatureUnion":
        return [
            transformer
            for _, transformer in estimator.transformer_list
            if not isinstance(transformer, str)
        ]
    return []


def get_shallow_params(estimator: Any) -> dict[str, Any]:
    """Return `estimator.get_params(deep=False)`, or {} if `estimator` has no such method.

    Use this function instead of reading attributes, because CatBoost does not expose its parameters
    as attributes. For CatBoost, the result has only the parameters that were set explicitly.
    """
    return estimator.get_params(deep=False) if hasattr(estimator, "get_params") else {}


def is_frozen(estimator: Any) -> bool:
    """Return whether `estimator` is a scikit-learn FrozenEstimator, which is never refitted."""
    return get_class_name(estimator) == "FrozenEstimator"


def get_class_name(instance: Any) -> str:
    """Return the class name of `instance`, for a type check that needs no import of the class."""
    return type(instance).__name__


def get_library_name(instance: Any) -> str:
    """Return the top-level package that defines the class of `instance`, such as "sklearn"."""
    return type(instance).__module__.partition(".")[0]
