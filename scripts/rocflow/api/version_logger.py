"""Implements `rocflow.log`, which evaluates in-memory scores and stores them as a version."""

import inspect
import math
import os
import time
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from numbers import Real
from typing import Any, Unpack

import matplotlib
import numpy as np

from rocflow import __version__
from rocflow.api.arguments import (
    EvaluationKeywords,
    ParsedModel,
    build_argument_error,
    parse_model,
    validate_keywords,
)
from rocflow.api.evaluation import build_result, evaluate_model
from rocflow.api.result import FIGURE_LOCK, Result
from rocflow.config.field_types import coerce_directory, coerce_text, validate_directory_name
from rocflow.config.schema import LEAK_SLICE_NAME, LabelConfig, ScoreConfig
from rocflow.errors import InputError
from rocflow.figures.version_figures import render_version_figures
from rocflow.hashing import hash_arrays, hash_json
from rocflow.stats.evaluation import Evaluation
from rocflow.store.arrays import get_row_indices
from rocflow.store.history import record_logged_version
from rocflow.store.manifest import VersionInputs, compute_inputs_key
from rocflow.store.repository import RESERVED_NAMES, ResultsRepository
from rocflow.store.version import Version
from rocflow.store.version_writer import Provenance, has_same_results, publish_version


def log(
    y: Any,
    scores: Any,
    *,
    dataset: str,
    model: str,
    step: float | None = None,
    meta: Mapping[str, Any] | Namespace | None = None,
    results: str | os.PathLike[str] = "results",
    **keywords: Unpack[EvaluationKeywords],
) -> Result:
    """Evaluate one model's scores, and store the result as a version in a results directory.

    The version becomes the model's latest version. If the same arrays, names and keywords are
    logged again and give the same results, the stored version is reused and its `meta` is
    replaced. Several processes may log to one directory at the same time.

    Parameters
    ----------
    y : array-like of shape (rows,) or (rows, classes)
        The true labels, or a 0/1 indicator matrix. A list of batches is concatenated.
    scores : array-like of shape (rows,) or (rows, classes)
        The model's scores. A single column is the score of the positive class.
    dataset : str
        The dataset name to store the version under.
    model : str
        The model name to store the version under.
    step : int or float, optional
        A training step, such as the epoch. The version is then stored as the model `{model}-{step}`
        in the series `model`, which the report draws as a learning curve.
    meta : mapping or argparse.Namespace, optional
        Hyperparameters and notes to record with the version, which do not affect the version id.
        Secrets and absolute paths are redacted.
    results : str or path-like, default "results"
        The results directory. config.yaml is not read.
    **keywords
        Options for the labels, rows, scores and statistics, as listed for `rocflow.evaluate`.

    Returns
    -------
    Result
        The same as `rocflow.evaluate` returns, with `name` and `version` set.

    Raises
    ------
    InputError
        If an argument is invalid, or `results` has files that rocflow would overwrite.
    """
    start_time = time.perf_counter()
    arguments = validate_keywords(keywords, "step", "meta", "results")
    dataset = _validate_name("dataset", dataset)
    model_name = _validate_name("model", model)
    series = None
    if step is not None:
        step = _parse_step(step)
        series = model_name
        model_name = _validate_name("model", f"{series}-{step}")
    if isinstance(meta, Namespace):
        meta = vars(meta)
    if not isinstance(meta, Mapping | None):
        raise build_argument_error("meta", meta, 'a dictionary, such as {"lr": 0.01}')
    repository = ResultsRepository(_parse_argument("results", coerce_directory, results))
    repository.check_ownership()

    parsed_model = parse_model(y, scores, arguments)
    if LEAK_SLICE_NAME in parsed_model.dataset.slices:
        raise InputError(
            f'`slices` has the key "{LEAK_SLICE_NAME}", which is reserved for the slice that'
            " rocflow adds when training data leaks into the validation rows.\n"
            "Rename that key of `slices`."
        )
    evaluation = evaluate_model(parsed_model)
    identifiers: dict[str, Any] = {"dataset": dataset, "model": model_name}
    if series:
        identifiers["step"] = step
    provenance = Provenance(
        dataset=dataset,
        model=model_name,
        series=series,
        step=step,
        version_inputs=_build_version_inputs(parsed_model, identifiers),
        dataset_row_count=parsed_model.dataset.row_count,
        libraries={"matplotlib": matplotlib.__version__},
        timings={"metrics": time.perf_counter() - start_time},
    )
    version = _get_or_publish_version(repository, provenance, parsed_model, evaluation)
    record_logged_version(repository, version, meta)
    return build_result(parsed_model, evaluation, version.name)


def _parse_argument[Value](parameter: str, parse: Callable[[Any], Value], value: Any) -> Value:
    """Return `parse(value)`, converting a ValueError to an InputError that names `parameter`."""
    try:
        return parse(value)
    except ValueError as error:
        raise InputError(f"{parameter}: {error}.") from None


def _validate_name(parameter: str, value: Any) -> str:
    """Validate `value`, a dataset name or a model name, and return it as a string.

    Raises InputError if `value` is not a valid directory name or is one of `RESERVED_NAMES`. The
    error names `parameter`, the argument that `value` was passed as.
    """
    if not isinstance(coerce_text(value), str):
        raise build_argument_error(parameter, value, "a name as a string")
    name = _parse_argument(parameter, validate_directory_name, value)
    if name in RESERVED_NAMES:
        raise InputError(
            f"`{parameter}` is {name!r}, which is reserved for a file in the results directory.\n"
            f"Pass another name as `{parameter}`."
        )
    return name


def _parse_step(step: Any) -> float:
    """Return the number or scalar tensor `step` as an int if it is integral, or else as a float.

    Raises InputError if `step` is a bool, is not a number, or is not finite.
    """
    value = step.item() if getattr(step, "ndim", None) == 0 else step
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise build_argument_error("step", step, "a number, such as the epoch")
    return int(float(value)) if float(value).is_integer() else float(value)


def _build_version_inputs(model: ParsedModel, identifiers: dict[str, Any]) -> VersionInputs:
    """Return the values that are hashed into the version id of the logged `model`.

    The values are `identifiers` (the dataset name, the model name and any training step),
    `model.options`, rocflow's version, and digests of the data, the scores and the source of each
    custom metric. Changing the format of the result would change existing version ids.
    """
    data_digests = dict(model.dataset.digests)
    options = model.options
    split = {"rows": data_digests.pop("split")}
    fold_counts = {
        "folds": len({fold.fold for fold in model.dataset.folds}),
        "repeats": len({fold.repeat for fold in model.dataset.folds}),
    }
    score_digests = [
        (part.id, part.layout.columns, hash_arrays(part.scores, get_row_indices(part)))
        for part in model.parts
    ]
    non_default_options = {
        field.name: getattr(options, field.name)
        for field in (*fields(LabelConfig), *fields(ScoreConfig))
        if getattr(options, field.name) != field.default
    }
    metric_digests = {
        f"metric {name}": _hash_source(metric.function) for name, metric in options.metrics.items()
    }
    return {
        "data": data_digests,
        "split": split | fold_counts if fold_counts["folds"] > 1 else {},
        "model": {"kind": "logged", "scores": hash_json(score_digests)},
        "settings": identifiers | non_default_options | options.to_json() | metric_digests,
        "rocflow": {"version": __version__},
        "library": {},
    }


def _hash_source(function: Any) -> str | None:
    """Return a digest of the source code of `function`, or None if the source is unavailable."""
    try:
        return hash_json(inspect.getsource(function))
    except OSError, TypeError:  # defined interactively, or not a plain Python function
        return None


def _get_or_publish_version(
    repository: ResultsRepository,
    provenance: Provenance,
    model: ParsedModel,
    evaluation: Evaluation,
) -> Version:
    """Return a stored version with the same version inputs and results, or store a new version.

    Two stored versions are considered for reuse: the model's latest version, and the version whose
    id is `provenance.version`. If the second has the same inputs but results that differ from
    `evaluation`, a digest of the metric values is added to the inputs, so that the new version gets
    a distinct id.
    """
    inputs_key = compute_inputs_key(provenance.version_inputs)
    latest_id = repository.get_latest_version_id(provenance.dataset, provenance.model)
    for version_id in filter(None, [latest_id, provenance.version]):
        version = repository.get_version(provenance.dataset, provenance.model, version_id)
        if not version or version.manifest.inputs_key != inputs_key:
            continue
        if has_same_results(version, model.parts, evaluation):
            return version
        if version_id == provenance.version:
            # The same inputs gave other results, as when a metric reads a changed global variable.
            provenance = _add_results_digest(provenance, evaluation)
    title = f"{provenance.model} on {provenance.dataset}"
    layout = model.parts[0].layout
    with FIGURE_LOCK:
        figures = render_version_figures(evaluation.tables, title, layout, model.options.confidence)
    return publish_version(repository, provenance, model.parts, evaluation, figures)


def _add_results_digest(provenance: Provenance, evaluation: Evaluation) -> Provenance:
    """Return a copy of `provenance` whose version inputs include a digest of the metric values.

    The digest covers the estimates and intervals in `evaluation`, and changes the version id.
    """
    metrics = evaluation.tables["metrics"]
    values = np.column_stack([metrics[column] for column in ("value", "low", "high")])
    rocflow_inputs = provenance.version_inputs["rocflow"] | {"numbers": hash_arrays(values)}
    version_inputs = provenance.version_inputs | {"rocflow": rocflow_inputs}
    return replace(provenance, version_inputs=version_inputs)
