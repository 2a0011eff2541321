"""Enumeration of the paths that a config refers to, without reading any of those files."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from rocflow.config.schema import ArrayConfig, ColumnOrFile, Config, DatasetConfig, ModelConfig

DATA_SUFFIXES = frozenset(
    {".npy", ".npz", ".csv", ".tsv", ".tab", ".txt", ".dat", ".gz", ".parquet", ".pq"}
    | {".xlsx", ".xlsm", ".json", ".jsonl"}
)
PLACEHOLDERS = ("{fold}", "{seed}")


def is_pattern(path: Path | str) -> bool:
    """Return whether `path` has glob wildcards and is not the literal name of an existing file."""
    return re.search(r"[*?[]", str(path)) is not None and not os.path.lexists(path)


def has_placeholder(value: object) -> bool:
    """Return whether the string form of `value` contains `{fold}` or `{seed}`."""
    return any(placeholder in str(value) for placeholder in PLACEHOLDERS)


def is_file_reference(array: ColumnOrFile) -> bool:
    """Return whether the config string `array` looks like a path rather than a column name.

    The string looks like a path if its suffix is in `DATA_SUFFIXES`, or if a file with that name
    exists.
    """
    return array.file.suffix.lower() in DATA_SUFFIXES or array.is_file


def _list_array_paths(
    array: ArrayConfig | None, datasets: Iterable[DatasetConfig]
) -> list[Path | None]:
    """Return the paths `[array.file, array.images]` of a configured array. Either may be None.

    Returns an empty list if `array` is None. Also returns an empty list if `array` is probably a
    column name: `array` is a plain string that does not look like a path, and one of `datasets` has
    a `table`.
    """
    if array is None:
        return []
    may_be_column = isinstance(array, ColumnOrFile) and not is_file_reference(array)
    if may_be_column and any(dataset.table for dataset in datasets):
        return []
    return [array.file, array.images]


def _get_code_path(reference: object) -> Path | None:
    """Return the file path in `reference` if it has the form `file.py:name`, and else None."""
    if not isinstance(reference, str):
        return None
    file_name = reference.rpartition(":")[0]
    return Path(file_name).expanduser() if file_name.endswith(".py") else None


def _list_model_paths(model: ModelConfig, datasets: list[DatasetConfig]) -> list[Path | None]:
    """Return the paths that the config of `model` refers to, with None for some unset keys.

    The paths come from `file`, `meta`, `depends`, `scores`, `x`, and code references of the form
    `file.py:name`. `datasets` are the datasets on which the model is evaluated. A `scores` or `x`
    that may be a column name in the `table` of such a dataset is omitted.
    """
    code_references = [model.estimator, model.function, model.network, model.preprocess]
    code_references += model.custom_objects.values()
    return [
        model.file,
        model.meta if isinstance(model.meta, Path) else None,
        *(model.depends or ()),
        *_list_array_paths(model.scores, datasets),
        *_list_array_paths(model.x, datasets),
        *map(_get_code_path, code_references),
    ]


def list_literal_paths(config: Config) -> list[Path]:
    """Return the distinct input paths that the datasets, models and metrics of `config` refer to.

    Paths with glob wildcards, `{fold}` or `{seed}` are omitted.
    """
    paths: list[Path | None] = []
    for dataset in config.datasets.values():
        if dataset.table:
            paths.append(dataset.table.file)
        for array in dataset.get_arrays().values():
            paths += _list_array_paths(array, [dataset])
    for metric in config.evaluation.metrics.values():
        paths += [_get_code_path(metric.function), *metric.depends]
    for model in config.models.values():
        datasets = [config.datasets[name] for name in config.get_dataset_names(model)]
        paths += _list_model_paths(model, datasets)
    return [
        path
        for path in dict.fromkeys(paths)
        if path and not is_pattern(path) and not has_placeholder(path)
    ]
