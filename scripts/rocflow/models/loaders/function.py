"""Loader for a `function`: a user's factory that returns a callable from a batch to scores."""

import os
from typing import Any

from rocflow.config.schema import ModelConfig
from rocflow.data.score_columns import ColumnMetadata
from rocflow.errors import InputError
from rocflow.models import user_code
from rocflow.models.base import ModelContext, ModelLoader, Scorer
from rocflow.models.environment import build_thread_variables
from rocflow.models.inputs import SMALL_BATCH_SIZE, choose_batch_size
from rocflow.models.source_files import find_existing_file

_MAX_BATCH_VALUE_COUNT = 2**22
_MAX_NUMERIC_BATCH_SIZE = 1024


class FunctionLoader(ModelLoader):
    """Calls the configured `function` with `params`, and scores with the callable it returns."""

    name = "function"
    config_key = "function"
    supported_options = ("head",)

    def get_code_references(self, model: ModelConfig) -> dict[str, str]:
        return {"function": str(model.function)}

    def get_environment_variables(self, context: ModelContext) -> dict[str, str]:
        """Return the environment variables to set while the user's `function` runs.

        The thread pools of numerical libraries are set to `context.thread_count` threads. Those
        libraries can use all the threads because rocflow scores one batch at a time: the user's
        code may not be thread-safe. If the user's Keras directory ($KERAS_HOME, or ~/.keras)
        contains keras.json, KERAS_HOME is set to that directory, so that Keras finds its cached
        weights.
        """
        variables = build_thread_variables(context.thread_count)
        keras_home = os.environ.get("KERAS_HOME", "~/.keras")
        if keras_config_path := find_existing_file(f"{keras_home}/keras.json"):
            variables["KERAS_HOME"] = str(keras_config_path.parent)  # it has Keras's cached weights
        return variables

    def load_scorer(self, context: ModelContext, state: Any) -> Scorer:
        reference = str(context.model.function)
        score_batch = user_code.call_factory(context, "function", reference, context.model.params)
        if not callable(score_batch):
            raise InputError(
                f'model "{context.name}": {reference} returned {type(score_batch).__name__};'
                f" expected a callable.\nChange {reference} to return a callable that maps a batch"
                " of `x` to scores."
            )
        is_numeric = context.x.dtype.kind in "biuf"
        max_batch_size = _MAX_NUMERIC_BATCH_SIZE if is_numeric else SMALL_BATCH_SIZE
        return Scorer(
            score_batch=score_batch,
            columns=ColumnMetadata(),
            batch_size=choose_batch_size(context, _MAX_BATCH_VALUE_COUNT, max_batch_size),
            # Texts are padded to the longest in their batch, which changes the rounding errors.
            batch_tolerance=1e-6 if is_numeric else 1e-4,
            runtime_info={"engine": "function"},
        )


LOADER = FunctionLoader()
