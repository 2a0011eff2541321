"""ROC analysis with confidence intervals, from Python or as a Snakemake workflow."""

import importlib
from typing import TYPE_CHECKING

from rocflow.errors import InputError

if TYPE_CHECKING:
    from rocflow.api.auc import roc_auc
    from rocflow.api.comparison import compare
    from rocflow.api.evaluation import evaluate
    from rocflow.api.store import load
    from rocflow.api.version_logger import log
    from rocflow.bundle import SNAKEFILE
    from rocflow.config.load import read_config

__version__ = "0.3.0"
__all__ = [
    "SNAKEFILE",
    "InputError",
    "compare",
    "evaluate",
    "load",
    "log",
    "read_config",
    "roc_auc",
]

# Every workflow job imports this package, so the exports are imported lazily for a fast start.
_MODULE_BY_EXPORT = {
    "SNAKEFILE": "rocflow.bundle",
    "compare": "rocflow.api.comparison",
    "evaluate": "rocflow.api.evaluation",
    "load": "rocflow.api.store",
    "log": "rocflow.api.version_logger",
    "read_config": "rocflow.config.load",
    "roc_auc": "rocflow.api.auc",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_EXPORT[name]), name)


def __dir__() -> list[str]:
    return __all__
