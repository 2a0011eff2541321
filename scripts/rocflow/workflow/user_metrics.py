"""Loads the functions of `evaluation.metrics`, and checks stored values against them."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rocflow.config.schema import EvaluationConfig
from rocflow.errors import InputError
from rocflow.io.atomic import write_if_changed
from rocflow.models.import_guard import ImportGuard
from rocflow.models.user_code import resolve_reference
from rocflow.stats.evaluation import evaluate_parts
from rocflow.store.version import Version


@dataclass(frozen=True)
class _GuardedFunction:
    """A user metric's function, which is imported on first use and always runs under `guard`."""

    config_key: str
    reference: str
    guard: ImportGuard
    scratch_directory: str

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        function = self.__wrapped__
        with self._enable_import_guard():
            return function(*arguments, **keywords)

    @cached_property
    def __wrapped__(self) -> Any:
        """The imported function. `inspect.signature` reads its parameters from this attribute."""
        with self._enable_import_guard():
            return resolve_reference(self.config_key, self.reference)

    @contextmanager
    def _enable_import_guard(self) -> Iterator[None]:
        """Activate the `ImportGuard` in `guard` for the duration of the `with` block.

        Within the block, the `tempfile` module also uses `scratch_directory` as its default
        directory.
        """
        original_directory = tempfile.tempdir
        tempfile.tempdir = self.scratch_directory
        try:
            with self.guard.activate():
                yield
        finally:
            tempfile.tempdir = original_directory


@contextmanager
def load_metrics(
    evaluation: EvaluationConfig, file_digests: Mapping[Path, str]
) -> Iterator[EvaluationConfig]:
    """Yield a copy of `evaluation` in which each user-defined metric's `function` is a callable.

    Each function is imported on first use. The only files in the working directory that a function
    may import are the keys of `file_digests`, which maps paths to SHA-256 digests. The functions'
    temporary files are deleted when the `with` block ends. If `evaluation.metrics` is empty, yield
    `evaluation` itself.
    """
    if not evaluation.metrics:
        yield evaluation
        return
    with tempfile.TemporaryDirectory(prefix="rocflow-", ignore_cleanup_errors=True) as directory:
        metrics = {}
        for name, metric in evaluation.metrics.items():
            key = f"evaluation.metrics.{name}"
            guard = ImportGuard(
                f'metric "{name}"',
                f"{key}.depends",
                file_digests,
                [str(Path.cwd())],
                Path(directory),
            )
            function = _GuardedFunction(key, str(metric.function), guard, directory)
            metrics[name] = replace(metric, function=function)
        yield replace(evaluation, metrics=metrics)


def check_stored_metrics(
    version: Version, evaluation: EvaluationConfig, mismatch_marker: Path
) -> None:
    """Recompute each of `evaluation.metrics` from the scores of `version`, and verify the values.

    If a value differs from the stored value by more than rounding, create the file
    `mismatch_marker` and raise InputError. If all values agree, delete that file. While the file
    exists, every run repeats this check instead of accepting the stored values.
    """
    if not evaluation.metrics:
        return
    stored_table = version.load_table("metrics")
    recomputed_table = evaluate_parts(version.load_parts(), evaluation).tables["metrics"]
    for name in evaluation.metrics:
        stored_values = stored_table["value"][stored_table["metric"] == name]
        values = recomputed_table["value"][recomputed_table["metric"] == name]
        equal_mask = np.isclose(values, stored_values, rtol=1e-6, atol=1e-12, equal_nan=True)
        if not equal_mask.all():
            write_if_changed(mismatch_marker, b"")
            index = int(np.argmin(equal_mask))
            raise InputError(
                f'metric "{name}" is {values[index]:.7g}, but {stored_values[index]:.7g} is stored'
                f" in {version.name}, although its tracked inputs are the same.\nIf the metric's"
                " function reads an untracked file, list that file under"
                f" evaluation.metrics.{name}.depends. If the function draws random numbers, give it"
                " a fixed seed."
            )
    mismatch_marker.unlink(missing_ok=True)
