"""Loader for XGBoost's native JSON and UBJSON formats."""

from typing import Any

from rocflow.config.schema import ModelConfig
from rocflow.io.files import translate_parse_errors
from rocflow.models.base import ModelContext, ModelLoader, Scorer, build_file_error, get_model_path

_HEADER_SIZE_BYTES = 256


class XGBoostLoader(ModelLoader):
    """Loads a .json or .ubj file that XGBoost's `save_model()` wrote."""

    name = "xgboost"
    suffixes = (".json", ".ubj")
    supported_options = ("missing_value",)
    gpu_steps = ()
    required_modules = ("xgboost",)

    def validate_file(self, model_name: str, model: ModelConfig) -> None:
        """Raise InputError unless "learner" occurs in the first 256 bytes of `model.file`.

        "learner" is the first key in both of XGBoost's model formats, JSON and UBJSON.
        """
        with get_model_path(model).open("rb") as file:
            header = file.read(_HEADER_SIZE_BYTES)
        if b"learner" not in header:
            raise build_file_error(
                model_name,
                model,
                'is not an XGBoost model: it does not start with the key "learner"',
                "Save the model with save_model(), not dump_model(). For a Hugging Face model, set"
                " `file` to its directory. If the file contains predictions, set"
                f" models.{model_name}.scores instead of `file`.",
            )

    def load_scorer(self, context: ModelContext, state: Any) -> Scorer:
        import xgboost

        from rocflow.models.estimators.boosters import build_booster_scorer

        with translate_parse_errors(context.model.file, "an XGBoost model"):
            content = bytearray(get_model_path(context.model).read_bytes())
            booster = xgboost.Booster(model_file=content)
        return build_booster_scorer(context, booster)


LOADER = XGBoostLoader()
