"""Copying of the thread-local settings of `sklearn.set_config` to other threads and processes."""

import sys
from typing import Any


def get_sklearn_config() -> dict[str, Any]:
    """Return this thread's scikit-learn config, or {} if scikit-learn has not been imported."""
    sklearn = sys.modules.get("sklearn")
    return sklearn.get_config() if sklearn else {}


def set_sklearn_config(config: dict[str, Any]) -> None:
    """Apply `config`, a result of `get_sklearn_config`, to the current thread.

    An empty `config` does nothing, and does not import scikit-learn.
    """
    if config:
        import sklearn

        sklearn.set_config(**config)
