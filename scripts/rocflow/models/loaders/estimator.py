"""Loader for an `estimator`: a scikit-learn-compatible classifier that rocflow fits."""

from collections.abc import Iterable
from typing import IO, Any

from rocflow.config.schema import ModelConfig
from rocflow.errors import InputError
from rocflow.models import source_files, user_code
from rocflow.models.base import ModelArtifact, ModelContext, ModelLoader, Scorer

_FORK_SAFE_PACKAGES = ("sklearn", "xgboost", "lightgbm")  # importing them starts no threads


class EstimatorLoader(ModelLoader):
    """Fits the configured `estimator` on the training rows, and scores with the fitted model."""

    name = "estimator"
    config_key = "estimator"
    build_step = "fit"
    required_modules = ("sklearn",)

    def get_code_references(self, model: ModelConfig) -> dict[str, str]:
        return {"estimator": str(model.estimator)}

    def list_preload_modules(self, model: ModelConfig) -> Iterable[str]:
        yield "rocflow.models.estimators.training"
        source, _ = source_files.parse_reference(str(model.estimator))
        if isinstance(source, str) and source.partition(".")[0] in _FORK_SAFE_PACKAGES:
            yield source

    def check_installed(self, model_name: str, model: ModelConfig) -> None:
        """Raise InputError if `model.estimator` is in a top-level package that cannot be found.

        Nothing is checked if `model.estimator` refers to a Python file, as "models.py:build" does.
        """
        source, _ = source_files.parse_reference(str(model.estimator))
        if not isinstance(source, str):  # the path of a Python file
            return
        package_name = source.partition(".")[0]
        if not source_files.find_module(package_name):
            raise InputError(
                f"models.{model_name}.estimator is {model.estimator}, but there is no module named"
                f" {package_name}.\nCheck the spelling, or install its package."
            )

    def build_artifact(self, context: ModelContext) -> ModelArtifact:
        from rocflow.models.estimators.training import fit_estimator

        return fit_estimator(context)

    def deserialize_state(self, context: ModelContext, file: IO[bytes]) -> Any:
        """Unpickle and return the fitted state that the `fit` job wrote to `file`.

        The module that defines the configured `estimator` is imported first, because the pickle may
        refer to classes in that module.
        """
        user_code.resolve_model_reference(context, "estimator", str(context.model.estimator))
        return super().deserialize_state(context, file)

    def load_scorer(self, context: ModelContext, state: Any) -> Scorer:
        from rocflow.models.estimators.training import build_fitted_scorer

        return build_fitted_scorer(context, state)


LOADER = EstimatorLoader()
