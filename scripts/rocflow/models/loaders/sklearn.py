"""Loader for fitted scikit-learn-compatible models in skops, joblib or pickle files."""

import warnings
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from rocflow.config.schema import ModelConfig
from rocflow.errors import InputError
from rocflow.formatting import join_list
from rocflow.io.files import translate_parse_errors
from rocflow.io.names import format_label
from rocflow.models.base import (
    ModelContext,
    ModelLoader,
    Scorer,
    build_file_error,
    build_untrusted_error,
    get_model_path,
    summarise_error,
)
from rocflow.models.estimators.boosters import build_booster_scorer
from rocflow.models.estimators.features import get_feature_names
from rocflow.models.estimators.introspection import (
    get_class_name,
    get_library_name,
    iter_input_chain,
)
from rocflow.models.estimators.recorded_types import adapt_inputs
from rocflow.models.estimators.scorers import build_estimator_scorer

_ESTIMATOR_LIBRARIES = ("sklearn", "xgboost", "lightgbm", "catboost")
_ZIP_SIGNATURE = b"PK\x03\x04"
_MAX_LISTED_TYPE_COUNT = 5


class ScikitLearnLoader(ModelLoader):
    """Loads a fitted estimator or booster that was saved with skops, joblib or pickle."""

    name = "scikitlearn"
    suffixes = (".skops", ".joblib", ".pkl", ".pickle", ".sav")
    supported_options = ("missing_value",)  # for a pickled XGBoost Booster
    required_modules = ("sklearn",)
    optional_modules = ("xgboost", "lightgbm", "catboost")  # unknown until the pickle is loaded

    def can_load(self, model: ModelConfig) -> bool:
        return super().can_load(model) and not model.network

    def list_preload_modules(self, model: ModelConfig) -> Iterable[str]:
        return ("sklearn.base",)

    def validate_file(self, model_name: str, model: ModelConfig) -> None:
        """Check `model.file` without deserialising it, and raise InputError if it is unusable.

        A .skops file must be a readable ZIP archive that contains schema.json. A file with any
        other suffix is treated as a pickle: the file must not be a ZIP archive, and `model.trust`
        must be true.
        """
        path = get_model_path(model)
        if _is_skops_file(path):
            with translate_parse_errors(path, "a skops file"), zipfile.ZipFile(path) as archive:
                archive.getinfo("schema.json")
        elif _has_zip_signature(path):
            cause = "is a ZIP archive, such as torch.save writes for a state_dict, not a pickle"
            hint = f"Set models.{model_name}.network to the network that these weights belong to."
            raise build_file_error(model_name, model, cause, hint)
        elif not model.trust:
            alternative = "save it with skops or as ONNX"
            raise build_untrusted_error(model_name, model, "is a pickle", alternative)

    def load_scorer(self, context: ModelContext, state: Any) -> Scorer:
        estimator = _load_estimator(context.name, context.model)
        is_booster = get_class_name(estimator) == "Booster"
        is_xgboost_booster = is_booster and get_library_name(estimator) == "xgboost"
        if context.model.missing_value is not None and not is_xgboost_booster:
            raise build_file_error(
                context.name,
                context.model,
                "does not contain an XGBoost Booster, so `missing_value` does not apply",
                f"Remove models.{context.name}.missing_value. An XGBClassifier stores its own"
                " missing-value marker.",
            )
        if is_booster:
            return build_booster_scorer(context, estimator)
        _check_fitted_classifier(context, estimator)
        scorer = build_estimator_scorer(context, estimator, _get_class_labels(context, estimator))
        return _match_training_inputs(context, scorer, estimator)


def _check_fitted_classifier(context: ModelContext, estimator: Any) -> None:
    """Raise InputError if `estimator` is a dict, or if `_is_unfitted` reports it as unfitted."""
    if isinstance(estimator, dict):
        cause = "contains a dictionary, such as a state_dict, not a classifier"
        hint = (
            f"Set models.{context.name}.function to a function that builds the model from this"
            " dictionary, and list the file under `depends`."
        )
        raise build_file_error(context.name, context.model, cause, hint)
    if _is_unfitted(estimator):
        cause = "contains an estimator that is not fitted"
        hint = (
            f"Save the estimator after calling fit(), or set models.{context.name}.estimator"
            " instead of `file`, so that rocflow fits the model."
        )
        raise build_file_error(context.name, context.model, cause, hint)


def _get_class_labels(context: ModelContext, estimator: Any) -> tuple[str, ...] | None:
    """Return the labels in `estimator.classes_` as strings, in the order of the score columns.

    Returns None if the dataset is multi-label, or if `classes_` is absent or empty. Raises
    InputError if the dataset is single-label but `classes_` contains arrays, which means that
    `estimator` was fitted on several target columns.
    """
    if context.split.labels.codes.ndim != 1:
        return None
    classes = getattr(estimator, "classes_", ())
    if any(getattr(label, "ndim", 0) for label in classes):
        cause = "was fitted on one-hot rows or on several targets, but `y` has one label per row"
        hint = (
            f"Fit the model on one label per row, or set models.{context.name}.function to a"
            " function that combines the model's outputs."
        )
        raise build_file_error(context.name, context.model, cause, hint)
    return tuple(map(format_label, classes)) or None


def _match_training_inputs(context: ModelContext, scorer: Scorer, estimator: Any) -> Scorer:
    """Return `scorer` adapted to pass the columns of `x` as `estimator` saw them in training.

    If `estimator` records feature names, the columns are selected by those names. Values are
    converted to any types that `estimator` records, such as an encoder's categories. If there are
    no feature names and the first pipeline step is a user-defined class without `n_features_in_`, a
    table with a header is passed as a DataFrame.
    """
    first_step = list(iter_input_chain(estimator))[-1]
    feature_names = get_feature_names(estimator)
    scorer = adapt_inputs(context, scorer, estimator, feature_names)
    if feature_names:
        return scorer
    # A user-defined first step does not record its input, so it gets a DataFrame if x is a table.
    is_library_step = get_library_name(first_step) in _ESTIMATOR_LIBRARIES
    is_input_unknown = not is_library_step and not hasattr(first_step, "n_features_in_")
    if is_input_unknown and context.x.header and len(context.x.shape) == 2:
        return replace(scorer, input_spec=replace(scorer.input_spec, accepts_dataframe=True))
    return scorer


def _is_unfitted(estimator: Any) -> bool:
    """Return True if scikit-learn's `check_is_fitted` reports that `estimator` is not fitted.

    Only classes from scikit-learn, XGBoost and LightGBM are checked; the result is False for any
    other class. For a `FixedThresholdClassifier`, the wrapped estimator is checked instead.
    """
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    if get_class_name(estimator) == "FixedThresholdClassifier":  # only the inner one needs a fit
        estimator = getattr(estimator, "estimator_", estimator.estimator)
    try:
        if get_library_name(estimator) in ("sklearn", "xgboost", "lightgbm"):
            check_is_fitted(estimator)
    except NotFittedError:
        return True
    return False


def _has_zip_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE


def _is_skops_file(path: Path) -> bool:
    return path.suffix.lower() == ".skops"


def _load_estimator(model_name: str, model: ModelConfig) -> Any:
    """Deserialise `model.file` with skops or joblib, and return the object in the file.

    skops is used if the suffix is .skops. Any failure raises InputError with the likely cause.
    scikit-learn's warning that a different version saved the file is treated as a failure too.
    """
    import joblib
    from sklearn.exceptions import InconsistentVersionWarning

    path = get_model_path(model)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", InconsistentVersionWarning)
            return _load_skops(model_name, model) if _is_skops_file(path) else joblib.load(path)
    except InputError:
        raise
    except Exception as error:
        raise build_file_error(
            model_name, model, *_diagnose_load_error(model_name, error)
        ) from None


def _diagnose_load_error(model_name: str, error: Exception) -> tuple[str, str]:
    """Return the `cause` and `hint` arguments of `build_file_error` for a failed load.

    `error` is the exception that deserialising the file of the model `model_name` raised. The cause
    is inferred from the exception's type and text: a different scikit-learn version, code that
    cannot be imported, or a corrupt file.
    """
    import sklearn
    from sklearn.exceptions import InconsistentVersionWarning

    alternatives = (
        "or use that version to export the model as ONNX or to write a `scores` file. To have"
        f" rocflow fit the model again, set models.{model_name}.estimator instead of `file`."
    )
    if isinstance(error, InconsistentVersionWarning):
        saved_version = error.original_sklearn_version
        return (
            f"was saved by scikit-learn {saved_version}, and may give incorrect scores in the"
            f" installed version {sklearn.__version__}",
            f"Install scikit-learn=={saved_version}, {alternatives}",
        )
    summary = summarise_error(error)
    if not isinstance(error, ImportError | AttributeError):
        return (
            f"is truncated, or from another version of scikit-learn ({summary})",
            "Copy the file again. If the error persists, install the scikit-learn version that"
            f" saved the file, {alternatives}",
        )
    if "sklearn" in str(error) or "numpy" in str(error):
        return (
            f"was saved by another version of scikit-learn ({summary})",
            f"Install that version, {alternatives}",
        )
    return (
        f"refers to code that cannot be imported ({summary})",
        "Install the package that defines this code, or list the source file under"
        f" models.{model_name}.depends. Move any class or function from the training script"
        " (__main__) to a module, and save the model again.",
    )


def _load_skops(model_name: str, model: ModelConfig) -> Any:
    """Load the skops file `model.file`, and return the object in the file.

    Unless `model.trust` is true, raises InputError if the file refers to a type or function that
    neither skops trusts by default nor `_is_safe_sklearn_object` accepts.
    """
    import skops.io

    path = get_model_path(model)
    type_names = skops.io.get_untrusted_types(file=path)
    if not model.trust:
        unsafe_names = [name for name in type_names if not _is_safe_sklearn_object(name)]
        if unsafe_names:
            cause = f"refers to {join_list(unsafe_names, _MAX_LISTED_TYPE_COUNT)}"
            raise build_untrusted_error(model_name, model, cause, "export it as ONNX")
    return skops.io.load(path, trusted=type_names)


def _is_safe_sklearn_object(qualified_name: str) -> bool:
    """Return whether the dotted path `qualified_name` is safe to load from a skops file.

    The path must name an object that is defined in that scikit-learn module, not merely imported
    into it. The object must be a class, or else belong to a submodule of `sklearn.metrics` or
    `sklearn.feature_selection`. By default skops rejects some of these objects, such as the `Tree`
    class that every random forest contains.
    """
    module_name, _, attribute_name = qualified_name.rpartition(".")
    if module_name.partition(".")[0] != "sklearn":
        return False
    definition = getattr(import_module(module_name), attribute_name, None)
    if getattr(definition, "__module__", "") != module_name:  # imported there from elsewhere
        return False
    is_score_function = module_name.startswith(("sklearn.metrics.", "sklearn.feature_selection."))
    return isinstance(definition, type) or is_score_function


LOADER = ScikitLearnLoader()
