"""Checks the columns of x against the types that a model was fitted on, and converts them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rocflow.data.input_schema import TEXT_COLUMNS, get_type_name
from rocflow.errors import InputError
from rocflow.formatting import format_list, quote_value
from rocflow.io.names import format_label
from rocflow.io.row_digests import get_input_columns
from rocflow.io.tables.rows import InputColumn, TableRows
from rocflow.models.base import Batch, ModelContext, Scorer
from rocflow.models.estimators.categories import DistinctCells, get_match_key, is_missing
from rocflow.models.estimators.features import locate_features

MAX_RECORDED_CATEGORIES = 2**16  # a training column with more values is free text


@dataclass(frozen=True)
class ColumnType:
    """The type and categories that a fitted model records for one input column."""

    categories: tuple[Any, ...] = ()  # without missing values; empty if they are not recorded
    is_text: bool = False
    is_checked: bool = True  # False if `categories` may include those of other columns
    is_direct: bool = True  # False if an unrecognised pipeline step may transform the column first
    category_dtype: Any = None  # the pandas CategoricalDtype, if the model needs that type
    allows_unseen: bool = True

    @classmethod
    def from_categories(cls, categories: Any, **fields: Any) -> ColumnType:
        """Return a `ColumnType` with the non-missing items of `categories`.

        `is_text` is set if any item is a string. `fields` gives values for the other fields of the
        class.
        """
        import pandas as pd

        values = tuple(pd.Index(categories).dropna().tolist())
        is_text = any(isinstance(value, str) for value in values)
        return cls(values, is_text, **fields)


def get_frame_types(frame: Batch) -> dict[int, ColumnType]:
    """Return a `ColumnType` for each string, object or categorical column of the DataFrame `frame`.

    The result is keyed by column index. The categories of a string or object column are its
    distinct values, which are omitted if there are more than `MAX_RECORDED_CATEGORIES`.
    """
    column_types = {}
    for index, dtype in enumerate(frame.dtypes):
        if dtype.name == "category":
            column_types[index] = ColumnType.from_categories(dtype.categories, category_dtype=dtype)
        elif dtype.kind == "O":
            column_type = ColumnType.from_categories(frame.iloc[:, index].unique())
            if len(column_type.categories) > MAX_RECORDED_CATEGORIES:
                column_type = replace(column_type, categories=())
            column_types[index] = column_type
    return column_types


class ModelInputs:
    """The columns of x that a model reads, indexed in the model's order."""

    def __init__(self, context: ModelContext, feature_names: Sequence[str]) -> None:
        self.context = context
        x_column_count = math.prod(context.x.shape[1:])
        self._x_indices = locate_features(context, feature_names) or range(x_column_count)
        self.column_count = len(self._x_indices)
        self.names = tuple(feature_names or context.x.header or ())
        self._cells: dict[int, DistinctCells] = {}

    @cached_property
    def _x_columns(self) -> Sequence[InputColumn]:
        return get_input_columns(self.context.x)

    def get_column(self, index: int) -> InputColumn:
        """Return the column of `context.x` that supplies the model's feature number `index`."""
        return self._x_columns[self._x_indices[index]]

    def get_cells(self, index: int) -> DistinctCells:
        """Return the `DistinctCells` of `get_column(index)`, cached for each `index`."""
        if index not in self._cells:
            x = self.context.x
            is_text_file = isinstance(x, TableRows) and x.row_metadata.line_numbers is not None
            self._cells[index] = DistinctCells.from_column(self.get_column(index), is_text_file)
        return self._cells[index]

    def apply_types(self, scorer: Scorer, column_types: Mapping[int, ColumnType]) -> Scorer:
        """Return a variant of `scorer` that converts input columns to their training types.

        `column_types` maps a feature's index in the model to the type that the feature had in
        training. `scorer` itself is returned if no column needs a conversion or a note, or if an
        index exceeds the available columns. Raises InputError if a column has only text where the
        model expects numeric categories, or the reverse.
        """
        x = self.context.x
        if any(index >= self.column_count for index in column_types):
            return scorer  # BatchLoader reports the wrong column count
        replacements = {}
        text_column_names = []
        for index, column_type in column_types.items():
            if not isinstance(x, TableRows) and column_type.category_dtype is None:
                continue  # an array stores its dtype, so there is no parsing to correct
            if _is_plain_numeric(self.get_column(index), column_type):
                continue
            cells = self.get_cells(index)
            values = cells.match_categories(column_type.categories, column_type.is_text)
            if column_type.is_checked and column_type.is_direct:
                scorer = self._check_categories(scorer, cells.column, values, column_type)
            if _needs_conversion(cells, values, column_type):
                replacements[self._x_indices[index]] = cells.build_column(values)
                if column_type.is_text and cells.column.kind != "text":
                    text_column_names.append(cells.column.name)
        if replacements and isinstance(x, TableRows):
            input_spec = replace(scorer.input_spec, converted_table=x.replace_columns(replacements))
            runtime_info = dict(scorer.runtime_info)
            if text_column_names:
                runtime_info[TEXT_COLUMNS] = text_column_names
            scorer = replace(scorer, input_spec=input_spec, runtime_info=runtime_info)
        return self._cast_categories(scorer, column_types)

    def _check_categories(
        self, scorer: Scorer, column: InputColumn, values: Sequence[Any], column_type: ColumnType
    ) -> Scorer:
        """Check that at least one of the distinct `values` of `column` was seen in training.

        Returns `scorer` unchanged if a value is in `column_type.categories`, or if there are no
        categories or no non-missing values. Raises InputError if all values are text and all
        categories are numbers, or the reverse. Otherwise returns a copy of `scorer` with a note for
        the user.
        """
        categories = column_type.categories
        values = [value for value in values if not is_missing(value)]
        if not categories or not values or not set(categories).isdisjoint(values):
            return scorer
        expected_types = {type(get_match_key(category)) for category in categories}
        if expected_types.isdisjoint(type(get_match_key(value)) for value in values):
            raise self.context.build_error(
                f"was fitted on {format_list(categories)} in the column {quote_value(column.name)},"
                f" but `x` has {format_list(values)} in that column ({get_type_name(column)})",
                "Encode that column as in training, or define the model as a `function` that"
                " converts the column.",
            )
        return scorer.with_note(
            f"No value of the column {quote_value(column.name)} ({format_list(values)}) is among"
            f" the categories that the model was fitted on ({format_list(categories)})."
        )

    def _cast_categories(self, scorer: Scorer, column_types: Mapping[int, ColumnType]) -> Scorer:
        """Return a scorer that casts columns to pandas categoricals and then calls `scorer`.

        `column_types` is keyed by feature index. A column is cast if its type has a
        `category_dtype` and `is_direct` is True. If there is no such column, `scorer` itself is
        returned. Without the cast, XGBoost and LightGBM would interpret plain numbers as category
        codes.

        When a batch is scored, a value that was not seen in training is added as a new category, or
        raises InputError if `allows_unseen` is False.
        """
        import pandas as pd

        categorical_types = {
            index: column_type
            for index, column_type in column_types.items()
            if column_type.category_dtype is not None and column_type.is_direct
        }

        def score_batch(batch: Batch) -> Any:
            frame = pd.DataFrame(batch).infer_objects()
            for index, column_type in categorical_types.items():
                values = pd.Index(frame.iloc[:, index].to_numpy())
                categories = column_type.category_dtype.categories
                unseen_values = values[categories.get_indexer(values) < 0].dropna().unique()
                if len(unseen_values):
                    if not column_type.allows_unseen:
                        raise self._build_unseen_error(index, unseen_values[0])
                    categories = categories.append(unseen_values)
                codes = categories.get_indexer(values)
                is_ordered = column_type.category_dtype.ordered
                frame.isetitem(index, pd.Categorical.from_codes(codes, categories, is_ordered))
            return scorer.score_batch(frame)

        return replace(scorer, score_batch=score_batch) if categorical_types else scorer

    def _build_unseen_error(self, index: int, value: Any) -> InputError:
        return self.context.build_error(
            f"was not fitted on the category {quote_value(format_label(value))} of the column"
            f" {quote_value(self.get_column(index).name)}, and XGBoost cannot score an"
            " unseen category",
            "Replace that category in `x` with a missing value, or define the model as a `function`"
            " that maps the category to a known category.",
        )


def _is_plain_numeric(column: InputColumn, column_type: ColumnType) -> bool:
    """Return whether `column` is numeric and `column_type` expects only int or float categories.

    Such a column needs no call to `DistinctCells.match_categories`.
    """
    is_numeric = all(type(category) in (int, float) for category in column_type.categories)
    return column.kind == "number" and is_numeric and not column_type.is_text


def _needs_conversion(cells: DistinctCells, values: Sequence[Any], column_type: ColumnType) -> bool:
    """Return whether a table column must be replaced by `values` before the model reads it.

    `values` is the result of `cells.match_categories`. The result is True if an item differs in
    type or value from the same item of `cells.values`, or if `column_type` expects text and the
    column is not text. If `column_type.is_direct` is False, only the text forms of the items are
    compared.
    """
    pairs = list(zip(cells.values, values, strict=True))
    if not column_type.is_direct:  # the unrecognised step may itself convert numbers to text
        return any(format_label(new) not in (format_label(old), str(old)) for old, new in pairs)
    if column_type.is_text and cells.column.kind != "text":
        return True
    return any(old is not new and (type(old) is not type(new) or old != new) for old, new in pairs)
