"""Encoding of labels (one per row, one-hot or multi-label) as indices into a list of classes."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rocflow.config.schema import LabelConfig
from rocflow.data.column_values import (
    Factorization,
    compute_missing_mask,
    convert_to_floats,
    factorize_column,
    format_column,
    map_codes,
)
from rocflow.data.headers import match_header
from rocflow.data.row_selection import encode_with_blanks, match_values, scatter_rows, take_rows
from rocflow.errors import InputError
from rocflow.formatting import format_list, quote_value
from rocflow.io.array import InputArray
from rocflow.io.names import make_index_names, match_names, parse_number
from rocflow.records import BoolArray, IntArray

MAX_CLASSES = 10_000


@dataclass(frozen=True)
class LabelOptions:
    """The user's settings for a dataset's labels, with the name that error messages use."""

    dataset_name: str | None  # None in a Python call
    classes: tuple[str, ...] | None = None
    positive: str | None = None
    is_multilabel: bool = False
    unknown_labels: tuple[str, ...] = ()
    aggregate: str | None = None

    @classmethod
    def from_config(cls, dataset_name: str | None, keys: LabelConfig) -> LabelOptions:
        """Create the options from the label settings in `keys`, such as `classes` and `positive`.

        `dataset_name` is the dataset's name in the config, or None in a call of the Python API.
        """
        return cls(
            dataset_name, keys.classes, keys.positive, keys.multilabel, keys.unknown, keys.aggregate
        )

    @property
    def subject(self) -> str:
        """The name of the labels in messages: `dataset "NAME"`, or `y` in the Python API."""
        return "y" if self.dataset_name is None else f'dataset "{self.dataset_name}"'

    def format_key(self, key: str) -> str:
        """Return the setting `key` as messages name it: the config path datasets.NAME.<key>.

        In a call of the Python API, the result is `key` in backticks.
        """
        return f"`{key}`" if self.dataset_name is None else f"datasets.{self.dataset_name}.{key}"


@dataclass(frozen=True)
class Labels:
    """The encoded ground truth of a dataset, with its class names."""

    codes: IntArray | BoolArray  # (rows,) class indices, or (rows, classes) bool for multi-label
    classes: tuple[str, ...]
    stored_names: tuple[str, ...]  # for each class, its label in y or the index of its column there
    options: LabelOptions
    has_all_classes: bool  # whether `classes` is complete, including classes that have no rows
    typed_values: tuple[Any, ...] = ()  # for each class, its label with the type that it has in y
    known_mask: BoolArray | None = None  # shaped like `codes` (0 where unknown); None: all known
    headline_class: int | None = None  # the positive one of two, if a model's columns added more

    @cached_property
    def labelled_mask(self) -> BoolArray | None:
        """For each row, whether it has at least one known label. None if all labels are known."""
        if self.known_mask is None:
            return None
        return np.asarray(self.known_mask.reshape(len(self.known_mask), -1).any(axis=1))

    def take_rows(self, row_indices: IntArray | None) -> Labels:
        """Return the labels of the rows `row_indices`, or of all rows if that is None."""
        if row_indices is None:
            return self
        known_mask = None if self.known_mask is None else self.known_mask[row_indices]
        if known_mask is not None and known_mask.all():
            known_mask = None
        return replace(self, codes=self.codes[row_indices], known_mask=known_mask)

    def find_classes(self, names: tuple[str, ...]) -> list[int | None]:
        """Return the class index of each of `names`, or None for a name that matches no class.

        `names` is looked up in `classes` and in `stored_names`, which has each class's label as
        stored in `y`, before any renaming by the config. The lookup that matches more names is
        returned, with `classes` preferred in a tie.
        """
        by_class_name = match_names(names, self.classes)
        by_stored_name = match_names(names, self.stored_names)
        return min(by_class_name, by_stored_name, key=lambda indices: indices.count(None))

    def get_positive_index(self) -> int | None:
        """Return the index of the positive class, or None unless the labels are binary.

        The positive class is `options.positive`. If that is None, the class whose name is the
        larger number is positive. Raises InputError if `options.positive` names no class, is set
        for labels that are not binary, or is None for two classes whose names are not both numbers.
        """
        positive = self.options.positive
        key = self.options.format_key("positive")
        subject = self.options.subject
        is_binary = len(self.classes) == 2 and not self.options.is_multilabel
        if not is_binary and positive is None:
            return None
        if self.options.is_multilabel:
            raise InputError(
                f"{key} applies only to two classes, but {subject} is multi-label.\nRemove {key}:"
                " each class of multi-label data is evaluated as its own positive class."
            )
        description = f"{subject} has {len(self.classes)} classes ({format_list(self.classes)})"
        if not is_binary:
            raise InputError(
                f"{key} applies only to two classes, but {description}.\nRemove {key}."
                f" {format_unknown_label_hint(self.options, 'one of the classes')}"
            )
        if positive is not None:
            (class_index,) = self.find_classes((positive,))
            if class_index is None:
                raise InputError(
                    f"{key} is {quote_value(positive)}, but {description}.\nSet {key} to one of"
                    " those classes."
                )
            return class_index
        first_number, second_number = map(parse_number, self.classes)
        if first_number is None or second_number is None:
            raise InputError(
                f"{description}, and the positive class cannot be inferred from their names.\nSet"
                f" {key} to the class that is to be detected."
            )
        return int(second_number > first_number)


def check_unique_classes(names: tuple[str, ...], key: str) -> None:
    """Raise InputError if a class name occurs more than once in `names`.

    `key` is the config key or the file that lists `names`, for the error message.
    """
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(
                f"{key} lists {quote_value(name)} {count} times.\nList each class once."
            )


def check_class_count(class_count: int, subject: str) -> None:
    """Raise InputError if `class_count` exceeds `MAX_CLASSES`.

    `subject` is the file, config key or model that has the classes, for the error message.
    """
    if class_count > MAX_CLASSES:
        raise InputError(
            f"{subject} has {class_count:,} classes; the limit is {MAX_CLASSES:,}.\nCheck that"
            " the values are class labels, not ids or measurements. If they are labels, merge or"
            " remove classes."
        )


def encode_labels(
    y: InputArray, options: LabelOptions, filtered_indices: IntArray | None = None
) -> Labels:
    """Validate `y`, and return its labels as class indices, or as a boolean matrix if multi-label.

    `y` holds one label per row, one-hot rows, or a multi-label 0/1 matrix. `filtered_indices` has
    the rows that satisfy the dataset's `where` filter, or is None for all rows. The result's
    `known_mask` is false for the other rows, which are not validated, and for labels that are in
    `options.unknown_labels`.

    Raises InputError for an invalid shape, label or `options.classes`, or if every label is
    unknown.
    """
    if options.classes is not None:
        key = options.format_key("classes")
        check_class_count(len(options.classes), key)
        check_unique_classes(options.classes, key)
        min_class_count = 1 if options.is_multilabel else 2
        if len(options.classes) < min_class_count:
            raise InputError(
                f"{key} lists too few classes: {len(options.classes)}, expected at least"
                f" {min_class_count}.\nList every class of the labels under {key}."
            )
    if y.values.ndim > 2 or (options.is_multilabel and y.values.ndim == 1):
        if options.is_multilabel:
            requirement = f"{options.format_key('multilabel')} requires 2 dimensions"
            expected_form = "a 0/1 matrix of shape (rows, classes)"
        else:
            requirement = "labels may have at most 2 dimensions"
            expected_form = "one label per row, or one-hot rows"
        raise InputError(
            f"{y.name} has the shape {y.values.shape}, but {requirement}.\nProvide {expected_form}."
        )
    is_matrix = options.is_multilabel or y.values.size > len(y)
    encode = _encode_label_matrix if is_matrix else _encode_label_column
    if not options.unknown_labels and filtered_indices is None:
        return encode(y, options)

    row_count = len(y)
    y = take_rows(y, filtered_indices)
    known_mask = ~match_values(y, options.unknown_labels)
    if not options.is_multilabel:
        known_mask = np.asarray(known_mask.reshape(len(y), -1).all(axis=1))
    if not known_mask.any():
        key = options.format_key("unknown")
        raise InputError(
            f"{y.name} has no known label: every row has a value that is listed under {key}"
            f" ({format_list(options.unknown_labels)}).\nList under {key} only the values that"
            " mark a missing label, and no class names."
        )
    if options.is_multilabel:
        filled_values = np.where(known_mask, y.values, _get_zero_value(y))
        labels = encode(replace(y, values=filled_values), options)
        codes = labels.codes
    else:
        known_indices = np.flatnonzero(known_mask)
        labels = encode(y.take_rows(known_indices), options)
        codes = scatter_rows(labels.codes, known_indices, len(y))
    known_mask = scatter_rows(known_mask, filtered_indices, row_count)
    return replace(
        labels,
        codes=scatter_rows(codes, filtered_indices, row_count),
        known_mask=None if known_mask.all() else known_mask,
    )


def _get_zero_value(y: InputArray) -> Any:
    return "0" if y.values.dtype.kind in "US" else y.values.dtype.type(0)


def compute_strata(y: InputArray, options: LabelOptions) -> IntArray:
    """Return an integer for each row of `y` that identifies its stratum in a stratified split.

    A stratum is a distinct label, or a distinct row of a label matrix. Values in
    `options.unknown_labels` count as distinct from every class. The strata are numbered in the
    order in which scikit-learn sorts the labels, so that a seed gives the same split as in
    scikit-learn.
    """
    if y.values.size == len(y):
        encoded = encode_with_blanks(y, (*(options.classes or ()), *options.unknown_labels))
        if y.values.ndim == 1:
            return encoded.codes
        # scikit-learn sorts the rows of a matrix as text, even if it has one column.
        return map_codes(encoded.codes, np.argsort(np.argsort(encoded.categories)))
    if options.unknown_labels:
        unknown_mask = match_values(y, options.unknown_labels)
        filled_y = replace(y, values=np.where(unknown_mask, _get_zero_value(y), y.values))
        # 0 is unknown, 1 is negative and 2 is positive.
        states = (parse_indicator_matrix(filled_y, options) + 1) * ~unknown_mask
        return np.unique(states.astype(np.int8), axis=0, return_inverse=True)[1].reshape(-1)
    packed_rows = np.ascontiguousarray(np.packbits(parse_indicator_matrix(y, options), axis=1))
    return np.unique(packed_rows.view(f"V{packed_rows.shape[1]}").ravel(), return_inverse=True)[1]


def format_unknown_label_hint(options: LabelOptions, label: object) -> str:
    """Return a sentence for an error message that suggests listing `label` under `unknown`."""
    return f"If {label} marks an unknown label, list it under {options.format_key('unknown')}."


def _format_blank_label_hint(options: LabelOptions) -> str:
    return f" To exclude missing labels, list `blank` under {options.format_key('unknown')}."


def _encode_label_column(y: InputArray, options: LabelOptions) -> Labels:
    """Encode `y`, which has one label per row, as class indices.

    If `options.classes` is set, each label must be a name in that list or a zero-based index into
    that list. Otherwise the classes are the sorted distinct labels, and non-integer numbers are
    rejected. Raises InputError for a missing or invalid label, or for more than `MAX_CLASSES`
    classes.
    """
    key = options.format_key("classes")
    classes = options.classes
    literal_hint = f" If these values are distinct classes, list every class under {key}."
    try:
        column = factorize_column(y, classes or (), literal_hint)
    except InputError as error:
        if compute_missing_mask(y).any():
            raise InputError(f"{error}{_format_blank_label_hint(options)}") from None
        raise
    if classes is None:
        _check_discrete(y, column, key)
    check_class_count(len(column.unique_values), y.name)
    names = column.names
    if classes is None:
        return Labels(
            codes=column.codes,
            classes=names,
            stored_names=names,
            options=options,
            has_all_classes=False,
            typed_values=tuple(column.unique_values),
        )

    # The labels are either the class names, or indices into the list of classes.
    class_indices = match_names(names, classes)
    stored_names = make_index_names(len(classes))
    is_text = isinstance(column.unique_values[0], str)
    if None not in class_indices:
        if not is_text:
            stored_names = classes
    elif not is_text or class_indices.count(None) == len(class_indices):
        by_position = match_names(names, stored_names)
        class_indices = min(class_indices, by_position, key=lambda indices: indices.count(None))
    if None in class_indices:
        code = class_indices.index(None)
        location = y.format_row(column.find_first_row(code))
        raise InputError(
            f"{y.name} has the label {quote_value(names[code])} in {location}, but {key} is"
            f" [{format_list(classes)}].\nList every label under {key}. If the labels are the"
            " indices 0, 1, 2, ..., list one class name for each index."
            f" {format_unknown_label_hint(options, names[code])}"
        )
    value_by_class = dict(zip(class_indices, column.unique_values, strict=True))
    typed_values = []
    for class_index, name in enumerate(classes):
        default_value = name if is_text else _parse_label(stored_names[class_index])
        typed_values.append(value_by_class.get(class_index, default_value))
    return Labels(
        codes=map_codes(column.codes, [index for index in class_indices if index is not None]),
        classes=classes,
        stored_names=stored_names,
        options=options,
        has_all_classes=True,
        typed_values=tuple(typed_values),
    )


def _parse_label(name: str) -> int | str:
    """Return `name` as an int if it denotes an integer, and otherwise unchanged."""
    number = parse_number(name)
    return int(number) if number is not None and number % 1 == 0 else name


def _check_discrete(y: InputArray, column: Factorization, classes_key: str) -> None:
    """Raise InputError if the labels are all numbers and at least one is not an integer.

    `column` is the factorization of the labels `y`. The error message suggests listing the values
    under the config key `classes_key`.
    """
    values = column.unique_values
    if isinstance(values[0], str):
        values = [parse_number(text.replace(",", ".")) for text in values]
        if None in values:
            return
    for code, value in enumerate(values):
        if not float(value).is_integer():
            raise InputError(
                f"{y.name} has continuous values, such as {column.unique_values[code]} in"
                f" {y.format_row(column.find_first_row(code))}; expected class labels.\nCheck that"
                " labels and scores are not swapped. If these values are the classes, list them"
                f" under {classes_key}."
            )


def parse_indicator_matrix(y: InputArray, options: LabelOptions) -> BoolArray:
    """Return the 0/1 label matrix `y` as booleans, or raise InputError for any other value.

    `options` affects only the wording of the error message.
    """
    if y.values.dtype.kind == "b":
        return y.values
    hint = "Provide one label per row, or a matrix of 0 and 1; continuous values are not labels."
    if y.header:
        header = format_list(y.header)
        if options.is_multilabel:
            hint += (
                f" Select the label columns from {header} with `columns: [...]`, or declare an id"
                " column with `id: NAME`."
            )
        else:
            hint += f" To select one column of labels, set the `column` key to one of {header}."
    values = y.values if y.values.dtype.kind in "iuf" else convert_to_floats(y, hint)
    indicators: BoolArray = values == 1
    if np.count_nonzero(indicators) != np.count_nonzero(values):
        row, column = np.unravel_index(np.argmax(~indicators & (values != 0)), values.shape)
        value = values[row, column]
        if np.isnan(value):
            raise y.build_missing_value_error(row, "NaN", _format_blank_label_hint(options))
        if value < 0 and value % 1 == 0:
            hint = format_unknown_label_hint(options, f"{value:g}")
        reason = f"labels with {values.shape[1]} columns are read as one-hot rows"
        if options.is_multilabel:
            reason = "multi-label data is read as an indicator matrix"
        raise InputError(
            f"{y.name} has {value:g} in {y.format_row(row)}, {format_column(y, int(column))}, but"
            f" each value must be 0 or 1, because {reason}.\n{hint}"
        )
    return indicators


def _encode_label_matrix(y: InputArray, options: LabelOptions) -> Labels:
    """Encode the 0/1 matrix `y` as booleans if `options.is_multilabel`, or else as class indices.

    The class names are `options.classes` if set, otherwise the header of `y`, and otherwise "0",
    "1" and so on. If the header names the classes in another order, the columns are reordered.
    Raises InputError if the columns do not match the class names, if a value is not 0 or 1, or if
    the labels are not multi-label and a row does not have exactly one 1.
    """
    key = options.format_key("classes")
    column_count = y.values.shape[1]
    check_class_count(column_count, y.name)
    indicators = parse_indicator_matrix(y, options)
    stored_names = make_index_names(column_count)
    classes = options.classes or y.header or stored_names
    if len(classes) != column_count:
        raise InputError(
            f"{y.name} has {column_count} columns, but {key} lists {len(classes)} classes.\nList"
            f" one class for each column under {key}, in column order."
        )
    check_unique_classes(classes, y.name)
    if y.header and y.header != classes:
        match = match_header(y.header, classes)
        if match.is_matched_by_name:
            indicators = indicators[:, np.argsort(np.array(match.name_indices))]
        elif match.conflict:
            raise InputError(
                f"{y.name} has the columns {format_list(y.header)}, which {match.conflict} {key}"
                f" ({format_list(classes)}).\nUse the same class names in the header and in {key}."
            )
    codes: IntArray | BoolArray
    if options.is_multilabel:
        codes = np.ascontiguousarray(indicators)
    else:
        row_indices, class_indices = np.divmod(np.flatnonzero(indicators), column_count)
        if not np.array_equal(row_indices, np.arange(len(y))):
            label_counts = indicators.sum(axis=1)
            row = np.argmax(label_counts != 1)
            raise InputError(
                f"{y.name} is not one-hot: {y.format_row(row)} has {label_counts[row]} labels,"
                " expected 1.\nPut a 1 in exactly one column of that row, or set"
                f" {options.format_key('multilabel')} to `true` if a row may have any number of"
                " labels."
            )
        codes = class_indices.astype(np.int32)
    return Labels(
        codes=codes,
        classes=classes,
        stored_names=stored_names,
        options=options,
        has_all_classes=True,
        typed_values=tuple(range(column_count)) if classes == stored_names else classes,
    )
