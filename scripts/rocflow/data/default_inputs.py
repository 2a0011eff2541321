"""Validation of the table columns that are the model inputs when a dataset does not set `x`.

A column that is probably not a feature must be listed under `include` or `exclude`.
"""

import re
from collections.abc import Iterator

import numpy as np

from rocflow.config.schema import ArrayConfig, ColumnOrFile, Config, DatasetConfig
from rocflow.data.loaded_dataset import LoadedDataset
from rocflow.formatting import quote_value
from rocflow.io.names import match_names
from rocflow.io.tables.rows import InputColumn, TableRows
from rocflow.records import IntArray

MIN_ID_COUNT = 10
# Below 1, so that the ids of several concatenated files count. In random order it is 0.5.
MIN_ORDERED_FRACTION = 0.9
# One-hot encoding loses little of a column with fewer values, such as "36 months" and "60 months".
MIN_QUANTITY_COUNT = 11
MIN_QUANTITY_FRACTION = 0.8  # of the distinct values; the others may be "unknown" or "free"
MAX_UNIT_COUNT = 3  # more suffixes indicate codes, such as the seats 12A to 12F
_MAX_SAMPLED_TEXTS = 1000

_CURRENCY = r"[A-Z]{0,3}[$¢£¤¥₠-⃀]|USD|EUR|GBP|CHF|JPY|CNY|INR|AUD|CAD|Rs\.?"
_NUMBER = r"\d+(?:[.,'\s]\d+)*|\.\d+"
_UNIT = r"(?:[^\W\d_]|[%‰°/$¢£¤¥₠-⃀]){1,12}[23]?\.?"
_QUANTITY_PATTERN = re.compile(
    rf"\(?[-+]?(?P<currency>{_CURRENCY})?\s?[-+]?(?:{_NUMBER})\s?(?P<unit>{_UNIT})?\)?"
)
_ESCAPED_PLACEHOLDER_PATTERN = re.compile(r"\\\{(?:fold|seed)\\\}")


def list_default_input_errors(
    config: Config, dataset_name: str, data: LoadedDataset
) -> Iterator[str]:
    """Yield an error message for each table column that may be a model input by mistake.

    Such a column holds a model's scores, a probable row id, or text such as "3 kg". Columns in the
    dataset's `include` setting are not checked. Yields nothing if the dataset sets `x`, or if no
    estimator is fitted on the dataset's table.
    """
    if config.datasets[dataset_name].x or data.sources is None or not isinstance(data.x, TableRows):
        return
    estimator_names = _list_estimators_on_default_x(config, dataset_name)
    if not estimator_names:
        return
    included_columns = data.sources.get_included_columns()
    model_by_score_column = _find_score_columns(
        config, dataset_name, estimator_names, data.sources.columns
    )
    row_indices = data.resolve_indices(data.filtered_indices)
    key = f"datasets.{dataset_name}"
    for column in data.x.columns:
        if column.name in included_columns:
            continue
        subject = (
            f'column {quote_value(column.name)} would be an input of model "{estimator_names[0]}"'
        )
        if column.name in model_by_score_column:
            scores_model_name = model_by_score_column[column.name]
            yield (
                f'{subject}, but it also holds the scores of model "{scores_model_name}".\nList'
                f" the column under {key}.exclude to fit without it, or under {key}.include to fit"
                " with it."
            )
        elif _is_row_id(column, row_indices):
            yield (
                f"{subject}, but its distinct integers follow the row order, so it is probably an"
                f" id.\nList the column under {key}.exclude, or set it as {key}.table.id. If the"
                f" column is a model input, list it under {key}.include."
            )
        elif example := find_quantity_example(column, row_indices):
            yield (
                f"{subject} as text, but it holds numbers with a unit or currency sign, such as"
                f" {quote_value(example)}.\nSave the column as plain numbers, or list it under"
                f" {key}.exclude. To keep the column as text, list it under {key}.include."
            )


def _list_estimators_on_default_x(config: Config, dataset_name: str) -> list[str]:
    """Return the names of the estimators that are fitted on `dataset_name` and set no `x` key."""
    choose_on = config.evaluation.choose_on
    estimator_names = []
    for name, model in config.models.items():
        dataset_names = config.get_dataset_names(model)
        training_dataset_names = (choose_on,) if choose_on in dataset_names else dataset_names
        if model.estimator and model.x is None and dataset_name in training_dataset_names:
            estimator_names.append(name)
    return estimator_names


def _find_score_columns(
    config: Config, dataset_name: str, estimator_names: list[str], columns: tuple[str, ...]
) -> dict[str, str]:
    """Map each of `columns` that a model reads as its `scores` to the name of that model.

    `columns` are the column names of the table of `dataset_name`. The models that are evaluated on
    that dataset are searched. If that dataset is `evaluation.choose_on`, the search also covers the
    models of every other dataset on which any of `estimator_names` is evaluated.
    """
    # With `choose_on`, one fit is also compared with the models of the other datasets.
    compared_datasets = {dataset_name}
    if dataset_name == config.evaluation.choose_on:
        for name in estimator_names:
            compared_datasets.update(config.get_dataset_names(config.models[name]))
    model_by_score_column: dict[str, str] = {}
    for name, model in config.models.items():
        if model.scores is None:
            continue
        for compared_name in compared_datasets.intersection(config.get_dataset_names(model)):
            for template in _list_table_columns(model.scores, config.datasets[compared_name]):
                model_by_score_column |= dict.fromkeys(_match_columns(template, columns), name)
    return model_by_score_column


def _list_table_columns(scores: ArrayConfig, dataset: DatasetConfig) -> tuple[str, ...]:
    """Return the column names that `scores` selects from the table of `dataset`.

    The result is empty if `dataset` has no table, or if `scores` selects from another file.
    """
    if dataset.table is None:
        return ()
    if isinstance(scores, ColumnOrFile):
        return (scores.name,)
    if scores.file and scores.file.resolve() != dataset.table.file.resolve():
        return ()
    return (scores.column,) if scores.column else scores.columns or ()


def _match_columns(template: str, columns: tuple[str, ...]) -> list[str]:
    """Return the entries of `columns` that match the column name `template`.

    The placeholders {fold} and {seed} in `template` match any non-empty text.
    """
    (index,) = match_names([template], columns)
    if index is not None:
        return [columns[index]]
    pattern = _ESCAPED_PLACEHOLDER_PATTERN.sub(".+", re.escape(template))
    return [column for column in columns if re.fullmatch(pattern, column)]


def _is_row_id(column: InputColumn, row_indices: IntArray) -> bool:
    """Return whether `column` has distinct, mostly monotonic integers in the rows `row_indices`.

    Missing values are ignored, and at least `MIN_ID_COUNT` values must remain. "Mostly monotonic"
    means that at least the fraction `MIN_ORDERED_FRACTION` of the differences between consecutive
    values have the same sign.
    """
    if column.kind != "number":
        return False
    values = column.take_rows(row_indices)
    if values.dtype.kind == "f":
        values = values[~np.isnan(values)]
        if not np.array_equal(values, np.rint(values)):
            return False
    if len(values) < MIN_ID_COUNT:
        return False
    ascending_fraction = np.mean(values[1:] > values[:-1])
    descending_fraction = np.mean(values[1:] < values[:-1])
    if max(ascending_fraction, descending_fraction) < MIN_ORDERED_FRACTION:
        return False
    return len(np.unique(values)) == len(values)


def find_quantity_example(column: InputColumn, row_indices: IntArray) -> str | None:
    """Return an example value if the text `column` holds quantities such as "$12" or "3 kg".

    A quantity is a number with a unit or currency sign. Up to `_MAX_SAMPLED_TEXTS` distinct values
    in the rows `row_indices` are examined. Returns None unless the quantities number at least
    `MIN_QUANTITY_COUNT`, are at least the fraction `MIN_QUANTITY_FRACTION` of the examined values,
    and use at most `MAX_UNIT_COUNT` different units.
    """
    if column.categories is None:
        return None
    distinct_texts = column.categories[np.unique(column.values[row_indices])][:_MAX_SAMPLED_TEXTS]
    texts = [text.strip() for text in distinct_texts if isinstance(text, str)]
    matches = filter(None, map(_QUANTITY_PATTERN.fullmatch, texts))
    quantities = [match for match in matches if match["currency"] or match["unit"]]
    if len(quantities) < max(MIN_QUANTITY_COUNT, MIN_QUANTITY_FRACTION * len(texts)):
        return None
    units = {match["unit"].lower() for match in quantities if match["unit"]}
    return quantities[0][0] if len(units) <= MAX_UNIT_COUNT else None
