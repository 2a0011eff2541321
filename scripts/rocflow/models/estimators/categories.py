"""Matches the cells of a column to the categories that a model was fitted on."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np

from rocflow.io.array import factorize_array
from rocflow.io.tables.rows import PANDAS_NA_VALUES, InputColumn
from rocflow.records import IntArray

_NUMBER_PATTERN = re.compile(r"[-+]?(\d{1,40}\.?\d{0,40}|\.\d{1,40})([eE][-+]\d{1,3})?")
_BOOLEANS = {"false": Decimal(0), "true": Decimal(1)}


def is_missing(value: Any) -> bool:
    """Return whether the scalar `value` is None, NaN, NaT or `pandas.NA`."""
    import pandas as pd

    return bool(pd.isna(value))


def get_match_key(value: Any) -> Hashable:
    """Return a normalised form of `value`, so that values such as 1, "01" and True compare equal.

    `value` is converted to text, without surrounding whitespace, surrounding double quotes or a
    trailing " 00:00:00". The result is a Decimal if that text is a number, or is "true" or "false"
    in any letter case. Otherwise the result is the text.
    """
    text = str(value).strip().strip('"').removesuffix(" 00:00:00")
    if _NUMBER_PATTERN.fullmatch(text):
        return Decimal(text)
    return _BOOLEANS.get(text.lower(), text)


@dataclass(frozen=True)
class DistinctCells:
    """The distinct cells of a column, each as raw text from the file and as parsed by pandas."""

    column: InputColumn
    codes: IntArray  # for each row, an index into `cells` and `values`
    cells: list[str | None]
    values: list[Any]

    @classmethod
    def from_column(cls, column: InputColumn, is_text_file: bool) -> DistinctCells:
        """Return the distinct values of `column`, each in its raw text form and its parsed form.

        If `column` does not store its raw text, the text is `str(value)`. The text of a missing
        value is then "" if `is_text_file` says that the table was read from a file such as a CSV,
        and None otherwise.
        """
        encoded = column.raw_cells.codes if column.raw_cells else column.values
        _, first_rows, codes = np.unique(encoded, return_index=True, return_inverse=True)
        values = [
            np.nan if is_missing(item) else item for item in column.take_rows(first_rows).tolist()
        ]
        if column.raw_cells:
            cells = column.raw_cells.cells[encoded[first_rows]].tolist()
        else:
            empty_cell = "" if is_text_file else None
            cells = [empty_cell if value is np.nan else str(value) for value in values]
        return cls(column, codes, cells, values)

    def match_categories(self, categories: Sequence[Any], is_text: bool) -> list[Any]:
        """Return the matching item of a model's training `categories` for each of `self.cells`.

        An exact match of the raw text or the parsed value is preferred. Otherwise a cell matches
        the only category with the same `get_match_key`, unless that category also occurs exactly in
        the column. A missing cell without an exact match gives NaN.

        Any other cell gives its raw text if `is_text` says that the categories are strings and the
        column does not contain dates, and otherwise gives its parsed value. If the matches show
        that whitespace was stripped in training, such a cell gives its stripped text instead.
        """
        exact_categories = {category: category for category in categories}
        key_counts = Counter(map(get_match_key, exact_categories))
        absent_categories = exact_categories.keys() - {*self.cells, *self.values}
        category_by_key = {
            get_match_key(category): category
            for category in absent_categories
            if key_counts[get_match_key(category)] == 1
        }
        # If training used pandas.read_csv(skipinitialspace=True), unseen cells are stripped too.
        was_stripped = self.column.raw_cells is not None and any(
            cell and cell not in exact_categories and cell.strip() in absent_categories
            for cell in self.cells
        )
        matches: list[Any] = []
        for cell, value in zip(self.cells, self.values, strict=True):
            if cell in exact_categories:
                matches.append(cell)
            elif cell is None or value is np.nan:
                matches.append(np.nan)
            elif value in exact_categories:
                matches.append(exact_categories[value])
            elif (key := get_match_key(value)) in category_by_key:
                matches.append(category_by_key[key])
            elif was_stripped:
                matches.append(np.nan if cell.strip() in PANDAS_NA_VALUES else cell.strip())
            else:
                matches.append(cell if is_text and self.column.kind != "date" else value)
        return matches

    def build_column(self, values: Sequence[Any]) -> InputColumn:
        """Return a copy of `self.column` with every `self.cells[i]` replaced by `values[i]`.

        The copy has the kind "text", but keeps each item of `values` as a Python object of any
        type.
        """
        items, codes = factorize_array(np.fromiter(values, object, len(values)))
        texts = np.fromiter(items, object, len(items))
        return replace(
            self.column, kind="text", values=codes[self.codes], categories=texts, raw_cells=None
        )
