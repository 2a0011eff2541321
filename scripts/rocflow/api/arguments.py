"""Validates the public functions' arguments, and converts the arrays to `Part` records.

A `Part` holds the labels and scores of one fold and seed of a model.
"""

import difflib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, TypedDict

from rocflow.config import schema
from rocflow.config.field_types import coerce_list
from rocflow.config.load import parse_keywords
from rocflow.data.array_conversion import (
    ArrayConverter,
    concatenate_label_batches,
    is_library_instance,
    is_nested,
)
from rocflow.data.in_memory import build_dataset_from_arrays, build_parts_from_arrays
from rocflow.data.loaded_dataset import LoadedDataset
from rocflow.errors import InputError
from rocflow.io.array import InputArray
from rocflow.records import Finding, OutputType, Part, PartId


class EvaluationKeywords(TypedDict, total=False):
    """The keyword arguments shared by the public functions, documented in `rocflow.evaluate`.

    Each has the meaning of the same key in config.yaml. None selects the default.
    """

    classes: Iterable[Any] | None
    positive: Any
    multilabel: bool | None
    unknown: Any
    groups: Any
    weights: Any
    slices: Mapping[str, Any] | None
    aggregate: Literal["mean", "max"] | None
    folds: Any
    seeds: bool | None
    output: OutputType | Mapping[Any, OutputType] | None
    threshold: float | Mapping[Any, float] | None
    direction: Literal["higher", "lower"] | Mapping[Any, str] | None
    missing: Literal["drop"] | Mapping[Any, str] | None
    confidence: float | None
    intervals: Literal["auto", "delong", "bootstrap"] | None
    resamples: int | None
    max_fpr: float | None
    operating_points: Sequence[Mapping[str, float]] | None
    metrics: Mapping[str, Callable[..., float] | Mapping[str, Any]] | None


# These are validated here. The config schema validates all other keywords.
_ARRAY_KEYWORDS = ("groups", "weights", "slices", "folds", "seeds")
_SKLEARN_KEYWORD_NAMES = {"pos_label": "positive", "labels": "classes", "sample_weight": "weights"}


@dataclass(frozen=True)
class ParsedModel:
    """The validated dataset, options and scores of one model passed to a public function."""

    dataset: LoadedDataset
    options: schema.KeywordConfig
    parts: list[Part]
    findings: list[Finding]


def build_argument_error(name: str, value: object, expected: str) -> InputError:
    """Return an InputError saying that the argument `name` has the invalid `value`.

    The repr of `value` is truncated to 60 characters. `expected` describes the valid values, and
    completes the hint "Pass {expected}.".
    """
    return InputError(f"invalid value for {name}: {value!r:.60}.\nPass {expected}.")


def validate_keywords(keywords: Mapping[str, Any], *parameter_names: str) -> dict[str, Any]:
    """Return the items of `keywords` whose value is not None.

    Raises InputError for a name that is not in `EvaluationKeywords`. The error suggests a similar
    name from that class or from `parameter_names`, the calling function's other parameters.
    """
    if unknown_names := keywords.keys() - EvaluationKeywords.__optional_keys__:
        name = min(unknown_names)
        valid_names = [*EvaluationKeywords.__annotations__, *parameter_names]
        query = _SKLEARN_KEYWORD_NAMES.get(name, name)
        if suggestions := difflib.get_close_matches(query, valid_names, n=1, cutoff=0.7):
            hint = f"Did you mean `{suggestions[0]}`?"
        else:
            hint = "See help(rocflow.evaluate) for the valid keywords."
        raise InputError(f"unknown keyword argument `{name}`.\n{hint}")
    return {name: value for name, value in keywords.items() if value is not None}


def parse_model(y: Any, scores: Any, keywords: Mapping[str, Any]) -> ParsedModel:
    """Validate the labels `y`, one model's `scores` and `keywords`, and return a `ParsedModel`.

    Raises InputError if an array or a keyword is invalid.
    """
    return parse_models(y, {"scores": scores}, keywords, {})["scores"]


def parse_models(
    y: Any,
    scores: Mapping[str, Any],
    keywords: Mapping[str, Any],
    model_keywords: Mapping[str, dict[str, Any]],
) -> dict[str, ParsedModel]:
    """Validate the labels `y` and several models' `scores`, and return a `ParsedModel` for each.

    `keywords` apply to all models, and `model_keywords` override them for one model. `scores`,
    `model_keywords` and the result are keyed by the name that error messages use for each model.
    Raises InputError if an array or a keyword is invalid.
    """
    shared_keywords = {
        name: value for name, value in keywords.items() if name not in _ARRAY_KEYWORDS
    }
    options = _parse_options(shared_keywords)
    slices = keywords.get("slices", {})
    if not isinstance(slices, Mapping) and not _is_dataframe(slices):
        raise build_argument_error("slices", slices, "a dictionary from names to arrays")
    seed_scores_by_model = _split_by_seed(scores, keywords.get("seeds", False))
    first_seed_scores = next(iter(seed_scores_by_model.values()))
    example_scores = next(iter(first_seed_scores.values()))
    is_multilabel = options.multilabel if "multilabel" in keywords else None
    converter = ArrayConverter(concatenate_label_batches(y, example_scores, is_multilabel))
    folds = _read_folds(converter, keywords.get("folds"))
    part_scores_by_model = {
        name: _read_part_scores(converter, name, seed_scores, len(folds))
        for name, seed_scores in seed_scores_by_model.items()
    }

    def convert_keyword(name: str) -> InputArray | None:
        return converter.convert_array(name, keywords[name]) if name in keywords else None

    dataset = build_dataset_from_arrays(
        converter.y,
        options,
        groups=convert_keyword("groups"),
        weights=convert_keyword("weights"),
        slices=converter.convert_mapping("slices", slices),
        folds=folds,
    )
    models = {}
    for name, part_scores in part_scores_by_model.items():
        model_options = options
        if overrides := model_keywords.get(name):
            model_options = _parse_options(shared_keywords | overrides)
        parts, findings = build_parts_from_arrays(dataset, name, part_scores, model_options)
        models[name] = ParsedModel(dataset, model_options, parts, findings)
    return models


def _parse_options(keywords: Mapping[str, Any]) -> schema.KeywordConfig:
    """Validate `keywords`, the keyword arguments other than arrays, and return a `KeywordConfig`.

    The keyword `unknown` lists the labels to exclude; None, NaN and `pandas.NA` in that list are
    replaced by `BLANK_LABEL`, which stands for a missing label. Raises InputError if a value is
    invalid, or a function in the keyword `metrics` is not callable.
    """
    if "unknown" in keywords:
        unknown_labels = [
            schema.BLANK_LABEL if _is_missing_label(label) else label
            for label in coerce_list(keywords["unknown"])
        ]
        keywords = {**keywords, "unknown": unknown_labels}
    options = parse_keywords(keywords)
    for name, metric in options.metrics.items():
        if not callable(metric.function):
            raise build_argument_error(
                f"metrics[{name!r}]", metric.function, "the function itself, not a reference to it"
            )
    return options


def _is_missing_label(label: Any) -> bool:
    """Return whether `label` is None, `pandas.NA` or NaN."""
    return label is None or str(label) == "<NA>" or (isinstance(label, Real) and math.isnan(label))


def _is_dataframe(value: Any) -> bool:
    return is_library_instance(value, "pandas", "DataFrame")


def _split_by_seed(scores: Mapping[str, Any], has_seeds: Any) -> dict[str, dict[Any, Any]]:
    """Return `scores`, which is keyed by model name, as {model name: {training seed: scores}}.

    `has_seeds` is the user's `seeds` argument. If `has_seeds` is True and a model's scores are a
    mapping, its keys are the seeds; if the scores are a list of arrays, the list indices are the
    seeds. In all other cases, the model's only seed is None. Raises InputError if `has_seeds` is
    not a bool, or is True although no model has a mapping or a list of arrays.
    """
    if not isinstance(has_seeds, bool):
        expected = "True if `scores` is a list with an array for each seed, or else False"
        raise build_argument_error("seeds", has_seeds, expected)
    seed_scores_by_model: dict[str, dict[Any, Any]] = {}
    for name, model_scores in scores.items():
        if has_seeds and isinstance(model_scores, Mapping) and model_scores:
            seed_scores_by_model[name] = dict(model_scores)
        elif has_seeds and is_nested(model_scores):
            seed_scores_by_model[name] = dict(enumerate(model_scores))
        else:
            seed_scores_by_model[name] = {None: model_scores}
    if has_seeds and all(None in seed_scores for seed_scores in seed_scores_by_model.values()):
        raise InputError(
            f"`seeds` is True, but `{next(iter(scores))}` is not a list of arrays.\n"
            "Pass a list with an array of scores for each seed."
        )
    return seed_scores_by_model


def _read_folds(converter: ArrayConverter, folds: Any) -> list[InputArray]:
    """Return the `folds` argument as a list with an array for each repeat of the cross-validation.

    Each array has the fold id of each row. A single array gives a list of one item, and None gives
    []. Raises InputError unless each array has as many rows as the labels, `converter.y`.
    """
    if folds is None:
        return []
    if is_nested(folds) and len(folds[0]) == len(converter.y):
        return list(converter.convert_mapping("folds", dict(enumerate(folds))).values())
    try:
        return [converter.convert_array("folds", folds)]
    except InputError as error:
        raise InputError(
            f"{error}\n`folds` must be an array with each row's fold or, for repeated"
            " cross-validation, a list of such arrays."
        ) from None


def _read_part_scores(
    converter: ArrayConverter, model_name: str, seed_scores: Mapping[Any, Any], repeat_count: int
) -> dict[PartId, InputArray]:
    """Convert one model's scores to an `InputArray` for each training seed and repeat, by `PartId`.

    `seed_scores` maps each seed, or None if there are no seeds, to its scores. `repeat_count` is
    the number of repeats of the cross-validation. If `repeat_count` exceeds 1, each seed's scores
    must be a list of that many arrays, or InputError is raised. `model_name` identifies the
    argument in errors.
    """
    part_scores = {}
    for seed_key, scores in seed_scores.items():
        if seed_key is None:
            name = model_name
            seed = None
        else:
            name = f"{model_name}[{seed_key!r}]"
            seed = str(seed_key)
        if repeat_count <= 1:
            part_scores[PartId(seed=seed)] = converter.convert_array(name, scores)
            continue
        if not is_nested(scores) or len(scores) != repeat_count:
            raise InputError(
                f"`folds` has {repeat_count} repeats, but `{name}` is not a list of {repeat_count}"
                " arrays.\nPass one array of out-of-fold scores for each repeat."
            )
        for repeat, repeat_scores in enumerate(scores):
            part_id = PartId(repeat=repeat, seed=seed)
            part_scores[part_id] = converter.convert_array(f"{name}[{repeat}]", repeat_scores)
    return part_scores
