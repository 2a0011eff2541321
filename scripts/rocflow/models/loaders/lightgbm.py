"""Loader for LightGBM's native text format."""

from typing import Any

from rocflow.config.schema import ModelConfig
from rocflow.io.files import translate_parse_errors
from rocflow.models.base import ModelContext, ModelLoader, Scorer, build_file_error, get_model_path


class LightGBMLoader(ModelLoader):
    """Loads a .txt file that LightGBM's `save_model()` wrote."""

    name = "lightgbm"
    suffixes = (".txt",)
    gpu_steps = ()
    required_modules = ("lightgbm",)

    def validate_file(self, model_name: str, model: ModelConfig) -> None:
        """Raise InputError unless `model.file` starts with "tree" and contains "end of trees".

        These strings are the header and the end marker of LightGBM's text format.
        """
        content = get_model_path(model).read_bytes()
        if not content.startswith(b"tree"):
            cause = 'is not a LightGBM model: it does not start with "tree"'
            hint = (
                "Save the model with save_model(). If the file contains predictions, set"
                f" models.{model_name}.scores instead of `file`."
            )
            raise build_file_error(model_name, model, cause, hint)
        if b"end of trees" not in content:  # LightGBM would terminate the process
            cause = 'is truncated: the line "end of trees" is missing'
            raise build_file_error(model_name, model, cause, "Copy or save the file again.")

    def load_scorer(self, context: ModelContext, state: Any) -> Scorer:
        import lightgbm

        from rocflow.models.estimators.boosters import build_booster_scorer

        with translate_parse_errors(context.model.file, "a LightGBM model"):
            # Read as text, because the file's byte offsets are wrong if its line endings changed.
            model_text = get_model_path(context.model).read_text("utf-8")
            booster = lightgbm.Booster(model_str=model_text)
        return build_booster_scorer(context, booster)


LOADER = LightGBMLoader()
