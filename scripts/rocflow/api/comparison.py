"""Implements `rocflow.compare`, the paired comparison of several models on the same rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from math import nan
from typing import Any, Unpack

import pandas as pd

from rocflow.analysis.pairing import take_rows
from rocflow.api.arguments import (
    EvaluationKeywords,
    build_argument_error,
    parse_models,
    validate_keywords,
)
from rocflow.errors import InputError
from rocflow.records import Part
from rocflow.stats.auc import estimate_roc_auc
from rocflow.stats.comparison import (
    COMPARISON_COLUMNS,
    choose_pairs,
    compute_differences,
    iter_adjusted_differences,
)
from rocflow.stats.settings import Settings

# The value of each of these may be a dictionary keyed by model name.
_PER_MODEL_KEYWORDS = ("output", "direction", "missing")


def compare(
    y: Any, scores: Any, baseline: Any = None, **keywords: Unpack[EvaluationKeywords]
) -> pd.DataFrame:
    """Test the paired differences in each metric between models that scored the same rows.

    Parameters
    ----------
    y : array-like of shape (rows,) or (rows, classes)
        The true labels, or a 0/1 indicator matrix. A list of batches is concatenated.
    scores : mapping or DataFrame
        The scores of two or more models: a mapping from model name to scores, or a DataFrame
        with a column for each model. With two column levels, the first level names the model.
    baseline : str, optional
        The model that every other model is compared with. By default, every pair is compared if
        there are at most ten models. With more models, the default baseline is the model that has
        the highest AUC.
    **keywords
        Options for the labels, rows, scores and statistics, as listed for `rocflow.evaluate`.
        `output`, `direction` and `missing` may be dictionaries keyed by model name.

    Returns
    -------
    DataFrame
        A row for each pair of models and each metric, with the columns of the workflow's
        comparison.csv. The columns `model` and `against` name the two models, and `difference` is
        the first model's value minus the second's. `p_adjusted` is the p-value after Holm's
        correction for the number of pairs. The column `dataset` is empty.

        With `slices`, further rows give the same tests within each slice, which the column `slice`
        names. In those rows, `p_adjusted` is also multiplied by the number of slices, up to 1.

    Raises
    ------
    InputError
        If an array or a keyword is invalid.
    """
    arguments = validate_keywords(keywords, "baseline")
    scores_by_model = _get_scores_by_model(scores)
    if baseline is not None:
        if str(baseline) not in scores_by_model:
            raise build_argument_error("baseline", baseline, f"one of {', '.join(scores_by_model)}")
        baseline = str(baseline)
    models, settings = _parse_compared_models(y, scores_by_model, arguments)

    # Only the AUC values are needed to choose the pairs, so use the fastest interval method.
    fast_settings = replace(settings, intervals="delong")
    aucs = {
        name: estimate_roc_auc(parts, "macro", fast_settings).value
        for name, parts in models.items()
    }
    pairs = choose_pairs(aucs, baseline)
    overall_table = _build_comparison_table(models, pairs, baseline, settings)
    if "slices" not in arguments:
        return overall_table
    slice_tables = {}
    for slice_name, sliced_models in _iter_slices(models):
        if all(len(part.labels) for parts in sliced_models.values() for part in parts):
            table = _build_comparison_table(sliced_models, pairs, baseline, settings)
        else:  # a fold has no rows in this slice, and a mean of the others is another quantity
            table = overall_table.assign(**dict.fromkeys(COMPARISON_COLUMNS[4:], nan))
        slice_tables[slice_name] = table
    for slice_name, table in slice_tables.items():
        table["p_adjusted"] = (table.p_adjusted * len(slice_tables)).clip(upper=1)
        table["slice"] = slice_name
    return pd.concat([overall_table, *slice_tables.values()], ignore_index=True)


def _parse_compared_models(
    y: Any, scores_by_model: Mapping[str, Any], keywords: Mapping[str, Any]
) -> tuple[dict[str, list[Part]], Settings]:
    """Validate the arguments; return each model's `Part` list by name and the shared `Settings`.

    The keywords `output`, `direction` and `missing` may each be a mapping from model name to that
    model's value. Raises InputError if such a mapping has a name that is not in `scores_by_model`,
    or if an array or a keyword is invalid.
    """
    argument_names = {name: f"scores[{name!r}]" for name in scores_by_model}
    shared_keywords = dict(keywords)
    model_keywords: dict[str, dict[str, Any]] = {name: {} for name in argument_names.values()}
    for keyword in _PER_MODEL_KEYWORDS:
        if not isinstance(keywords.get(keyword), Mapping):
            continue
        for name, value in shared_keywords.pop(keyword).items():
            if str(name) not in scores_by_model:
                expected = f"one of {', '.join(scores_by_model)}"
                raise build_argument_error(f"a model name in {keyword}", name, expected)
            model_keywords[argument_names[str(name)]][keyword] = value
    named_scores = {argument_names[name]: scores for name, scores in scores_by_model.items()}
    parsed_models = parse_models(y, named_scores, shared_keywords, model_keywords)
    parts_by_model = {name: parsed_models[argument_names[name]].parts for name in scores_by_model}
    return parts_by_model, next(iter(parsed_models.values())).options


def _get_scores_by_model(scores: Any) -> dict[str, Any]:
    """Return the mapping or DataFrame `scores` as a dict from model name to scores.

    Each column of a DataFrame is one model. With multi-level columns, each value of the first level
    is one model. Names are converted to strings. Raises InputError if a name is repeated, if there
    are fewer than two models, or if `scores` has another type.
    """
    items = []
    if isinstance(scores, Mapping):
        items = list(scores.items())
    elif isinstance(scores, pd.DataFrame) and scores.columns.nlevels > 1:
        items = [(name, scores[name]) for name in scores.columns.unique(level=0)]
    elif isinstance(scores, pd.DataFrame):  # drop the names, which would be read as class names
        items = [(name, column.rename(None)) for name, column in scores.items()]
    scores_by_model = {str(name): values for name, values in items}
    if len(scores_by_model) < len(items):
        raise InputError(
            f"`scores` has duplicate model names: {', '.join(str(name) for name, _ in items)}.\n"
            "Pass two or more distinct model names as its keys or columns."
        )
    if len(scores_by_model) < 2:
        raise build_argument_error(
            "scores", scores, "a dictionary or DataFrame with two or more distinct model names"
        )
    return scores_by_model


def _build_comparison_table(
    models: Mapping[str, Sequence[Part]],
    pairs: Sequence[tuple[str, str]],
    baseline: str | None,
    settings: Settings,
) -> pd.DataFrame:
    """Run the paired tests for `pairs` of model names, and return a table of `COMPARISON_COLUMNS`.

    The table has a row for each pair and metric. `baseline` is the name of the model that the user
    chose as the reference, or None. With a `baseline`, the p-values are Holm-adjusted for the tests
    in `pairs`. Otherwise they are adjusted for all possible pairs of the models.
    """
    differences_by_pair = compute_differences(models.__getitem__, pairs, settings)
    rows = iter_adjusted_differences(pairs, [differences_by_pair[pair] for pair in pairs], baseline)
    records = [
        (None, *names, *astuple(difference), adjusted_p_value)
        for *names, difference, adjusted_p_value in rows
    ]
    return pd.DataFrame(records, columns=COMPARISON_COLUMNS)


def _iter_slices(
    models: Mapping[str, Sequence[Part]],
) -> Iterator[tuple[str, dict[str, list[Part]]]]:
    """Yield the name of each slice, such as "site=north", and `models` restricted to that slice.

    `models` maps each model name to its `Part` list. In the yielded dict, each `Part` has only the
    rows of the slice.
    """
    for key, slice_column in next(iter(models.values()))[0].slices.items():
        for code, value in enumerate(slice_column.categories):
            sliced_models = {
                name: [take_rows(part, part.slices[key].codes == code) for part in parts]
                for name, parts in models.items()
            }
            yield f"{key}={value}", sliced_models
