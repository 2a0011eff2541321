"""Assignment of the columns of a model's scores to the classes of the labels."""

from dataclasses import dataclass, replace

import numpy as np

from rocflow.config.schema import ModelConfig, ScoreConfig
from rocflow.data.column_values import convert_to_floats, map_codes
from rocflow.data.headers import match_header
from rocflow.data.labels import (
    Labels,
    check_class_count,
    check_unique_classes,
    format_unknown_label_hint,
)
from rocflow.errors import InputError
from rocflow.formatting import format_list, quote_value
from rocflow.io.array import InputArray
from rocflow.io.names import make_index_names, match_names, parse_number
from rocflow.records import FloatArray, OutputType, PartId

_ROW_SUM_TOLERANCE = 0.02  # relative, for rounded probabilities and percentages


@dataclass(frozen=True)
class ColumnMetadata:
    """The metadata that a model or a file header provides about its score columns.

    The field names are keys in stored manifests, so they must not change.
    """

    names: tuple[str, ...] | None = None
    decision_function: bool = False
    last_class: bool = False  # a single column scores the last class, not the positive class
    output: OutputType | None = None
    # The model predicts `threshold_class`, by default the positive one, at or above `threshold`,
    # which is in the units of the scores.
    threshold: float | None = None
    threshold_class: str | None = None
    anomaly_scores: bool = False  # an outlier detector's one column, which is high for anomalies
    loose_names: bool = False  # ignore `names` if they do not match numeric class names


@dataclass(frozen=True)
class RawScores:
    """The unvalidated scores of one part, with a row for each validation row of its fold."""

    id: PartId
    scores: FloatArray
    columns: ColumnMetadata = ColumnMetadata()


@dataclass(frozen=True)
class ScoreOptions:
    """The user's settings for a model's scores, with the names that error messages use."""

    subject: str  # the model, as messages name it
    keys: ScoreConfig
    key_prefix: str = ""  # such as "models.NAME."; empty in a Python call
    classes: tuple[str, ...] | None = None
    is_fitted_on_labels: bool = False  # if so, it lacks a class only if its training rows did

    @classmethod
    def from_model(cls, name: str, model: ModelConfig) -> ScoreOptions:
        """Create the options for the config entry `models.<name>`."""
        is_fitted_on_labels = model.estimator is not None
        return cls(f'model "{name}"', model, f"models.{name}.", model.classes, is_fitted_on_labels)

    def format_key(self, key: str) -> str:
        """Return the setting `key` as messages name it: models.NAME.<key> for a configured model.

        In a call of the Python API, the result is `key` in backticks.
        """
        return f"{self.key_prefix}{key}" if self.key_prefix else f"`{key}`"


def _make_class_mismatch_error(options: ScoreOptions, labels: Labels, cause: str) -> InputError:
    """Return the InputError for score columns that do not match the classes of `labels`.

    `cause` is a verb phrase about the model, such as "has 3 score columns".
    """
    label_options = labels.options
    class_count = len(labels.classes)
    noun = "class" if class_count == 1 else "classes"
    hint = f"List the model's classes under {label_options.format_key('classes')}"
    if options.key_prefix:
        hint += f", or restrict the model to other datasets with {options.key_prefix}datasets"
    hint += "."
    negative_labels = [name for name in labels.classes if (parse_number(name) or 0) < 0]
    if negative_labels and class_count > 2:
        hint += f" {format_unknown_label_hint(label_options, negative_labels[0])}"
    return InputError(
        f"{options.subject} {cause}, but {label_options.subject} has {class_count} {noun}"
        f" ({format_list(labels.classes)}).\n{hint}"
    )


def _reject_non_score_columns(table: InputArray, is_multilabel: bool) -> None:
    """Raise InputError if the scores in `table` have a non-constant column of integers.

    Such a column probably holds labels or ids. No error is raised if all rows have the same sum, if
    all rows sum to about 1 or about 100, or if `is_multilabel` is true and all columns hold
    integers.
    """
    values = convert_to_floats(table)
    if not (values[0] == np.rint(values[0])).any():
        return
    integer_mask = (values == np.rint(values)).all(axis=0)
    suspect_mask = integer_mask & (values != values[0]).any(axis=0)
    with np.errstate(invalid="ignore", over="ignore"):
        row_sums = values.sum(axis=1)
    has_constant_sum = (row_sums == row_sums[0]).all() or any(
        np.allclose(row_sums, total, rtol=_ROW_SUM_TOLERANCE) for total in (1, 100)
    )
    if not suspect_mask.any() or has_constant_sum or (is_multilabel and integer_mask.all()):
        return
    column_index = int(np.where(suspect_mask, values.max(axis=0), np.inf).argmin())
    column_name = f"{column_index + 1} (counting from 1)"
    if table.header:
        column_name = quote_value(table.header[column_index])
    raise InputError(
        f"{table.name} has only integers in column {column_name}, which look like labels or ids"
        " rather than scores.\nSelect only the score columns. In the config, use `column: NAME` or"
        " `columns: [...]`, and declare any id column with `id: NAME`. If all columns are scores,"
        " name the columns after the classes."
    )


def infer_column_metadata(
    scores: InputArray, labels: Labels, options: ScoreOptions
) -> ColumnMetadata:
    """Return a `ColumnMetadata` whose `names` are the classes that the header of `scores` names.

    `names` is None if the header does not name every class of `labels`, and the columns are then
    assigned to classes by position. Raises InputError in these cases:

    - The header suggests another order than the class order, and `options.classes` is not set.
    - The only column is named after the negative class, and `direction` is "higher".
    - `scores` is an entire table, and one of its columns seems to hold labels or ids.
    """
    header = scores.header or ()
    is_multilabel = labels.options.is_multilabel
    match = match_header(header, labels.classes)
    if set(match.name_indices) == {None}:  # `classes` may have renamed the labels in y
        match = match_header(header, labels.stored_names)

    if len(header) == 1 and len(labels.classes) == 2 and not is_multilabel:
        # pandas writes the header "0" for an unnamed Series.
        is_unnamed = header == ("0",) and "1" not in scores.table_header
        is_negative_class = match.name_indices[0] not in (None, labels.get_positive_index())
        if is_negative_class and not is_unnamed and options.keys.direction == "higher":
            positive_name = quote_value(labels.classes[1 - (match.name_indices[0] or 0)])
            raise InputError(
                f"{scores.name} has one column, {header[0]}, which is named after the negative"
                f" class; expected the scores of the positive class {positive_name}.\nProvide that"
                f" class's column or both columns, set {options.format_key('direction')} to"
                f" `lower`, or correct {labels.options.format_key('positive')}. If the column does"
                f" score {positive_name}, rename the column."
            )
        return ColumnMetadata()

    is_table = bool(header) or scores.line_numbers is not None
    is_entire_table = is_table and not scores.table_header
    is_fully_named = match.is_complete and None not in match.name_indices
    if is_entire_table and not is_fully_named and scores.values.size > len(scores):
        _reject_non_score_columns(scores, is_multilabel)
    if header == make_index_names(len(header)):  # the default pandas header
        match = replace(match, is_complete=is_fully_named, is_numbered=True)
    if match.is_matched_by_name and (is_fully_named or is_multilabel):
        names = tuple(
            column_name if class_index is None else labels.classes[class_index]
            for column_name, class_index in zip(header, match.name_indices, strict=True)
        )
        return ColumnMetadata(names)
    conflict = replace(match, is_complete=is_fully_named).conflict
    if conflict and not options.classes:
        raise InputError(
            f"{scores.name} has the columns {format_list(header)}, which {conflict} the classes"
            f" {format_list(labels.classes)}.\nProvide only the columns that are named after the"
            f" classes, or list the class of each column under {options.format_key('classes')}."
        )
    return ColumnMetadata()


def _extend_classes(labels: Labels, classes: tuple[str, ...], options: ScoreOptions) -> Labels:
    """Return `labels` re-encoded as indices into `classes`, a model's longer list of classes.

    If binary labels gain classes, the index of their positive class, if known, is stored in
    `headline_class`. Returns `labels` unchanged if any of `labels.classes` is not in `classes`.
    Raises InputError if `classes` has more than `MAX_CLASSES` entries.
    """
    new_indices = [index for index in match_names(labels.classes, classes) if index is not None]
    if len(set(new_indices)) < len(labels.classes):
        return labels
    check_class_count(len(classes), options.subject)
    codes = map_codes(labels.codes, new_indices)  # type: ignore[arg-type]
    extended = replace(
        labels, codes=codes, classes=classes, stored_names=classes, typed_values=classes
    )
    if len(new_indices) != 2 or len(classes) == 2:
        return extended
    # The headline stays on the positive class, so that it is comparable with other models'.
    has_positive = labels.options.positive is not None or _are_numeric(labels.classes)
    positive_index = labels.get_positive_index() if has_positive else None
    headline_class = None if positive_index is None else new_indices[positive_index]
    label_options = replace(labels.options, positive=None)
    return replace(extended, options=label_options, headline_class=headline_class)


def _are_numeric(names: tuple[str, ...]) -> bool:
    return None not in map(parse_number, names)


def _get_column_classes(
    labels: Labels, columns: ColumnMetadata, options: ScoreOptions
) -> list[int | None] | None:
    """Return the class index of each score column, or None if the columns have no names.

    The column names are `options.classes` from the config, or else `columns.names` from the model.
    An entry is None for a name that matches no class. Raises InputError if `options.classes`
    repeats a name, or if `columns.names` covers every class and differs from `options.classes`.
    """
    model_order = labels.find_classes(columns.names) if columns.names else None
    if options.classes is None:
        return model_order
    key = options.format_key("classes")
    check_unique_classes(options.classes, key)
    configured_order = labels.find_classes(options.classes)
    covers_all_classes = model_order and set(model_order) >= set(range(len(labels.classes)))
    if covers_all_classes and model_order != configured_order:
        raise InputError(
            f"{key} is [{format_list(options.classes)}], but {options.subject} names its columns"
            f" {format_list(columns.names or ())}.\nRemove {key}, so that the columns' own names"
            " are used."
        )
    return configured_order


def _resolve_column_names(
    labels: Labels, columns: ColumnMetadata, options: ScoreOptions
) -> ColumnMetadata:
    """Return `columns` with its class `names` adapted to `labels`, in two special cases.

    If `columns.anomaly_scores` is true, `names` becomes the normal class followed by the anomalous
    class. If `columns.loose_names` is true, the class names of `labels` are numbers, and `names`
    lacks one of those classes, `names` becomes None. Otherwise `columns` is returned unchanged.
    This is done at evaluation, because stored predictions must not depend on the labels.
    """
    if columns.anomaly_scores:
        anomaly_index = _get_anomaly_class_index(labels, options)
        names = (labels.classes[1 - anomaly_index], labels.classes[anomaly_index])
        return replace(columns, names=names)
    if columns.loose_names and columns.names and _are_numeric(labels.classes):
        matched_indices = set(labels.find_classes(columns.names))
        if not matched_indices >= set(range(len(labels.classes))):
            return replace(columns, names=None)
    return columns


def _get_anomaly_class_index(labels: Labels, options: ScoreOptions) -> int:
    """Return the index of the class that an outlier detector's high scores indicate.

    If the labels are -1 and 1, this is the class with the label -1, as in scikit-learn. Otherwise
    it is the positive class. Raises InputError if `labels` are not binary.
    """
    positive_index = labels.get_positive_index()
    if positive_index is None:
        raise InputError(
            f"{options.subject} is an outlier detector, which requires binary labels, but"
            f" {labels.options.subject} has the classes {format_list(labels.classes)}.\nProvide"
            f" labels of two classes, and set {labels.options.format_key('positive')} to the"
            " anomalous class."
        )
    if set(labels.stored_names) == {"-1", "1"}:  # scikit-learn's detectors label anomalies -1
        return labels.stored_names.index("-1")
    return positive_index


def match_columns(
    labels: Labels, column_count: int, columns: ColumnMetadata, options: ScoreOptions
) -> tuple[Labels, tuple[int | None, ...]]:
    """Assign `column_count` score columns to the classes of `labels`, by name or else by position.

    Returns the labels, extended by any classes that only the model has, and the column index of
    each class, which is None for a class without a column. Raises InputError if the number or the
    names of the columns do not match the classes.
    """
    is_multilabel = labels.options.is_multilabel
    columns = _resolve_column_names(labels, columns, options)
    names = options.classes or columns.names
    model_class_count = len(names) if names else column_count
    if not labels.has_all_classes and model_class_count > len(labels.classes):
        if columns.names and not options.classes:
            labels = _extend_classes(labels, columns.names, options)
        elif names is None and "0" in labels.classes:
            labels = _extend_classes(labels, make_index_names(column_count), options)
    class_count = len(labels.classes)

    column_classes = _get_column_classes(labels, columns, options)
    if column_classes is not None:
        matched = [class_index for class_index in column_classes if class_index is not None]
        can_omit_classes = options.is_fitted_on_labels and column_count == len(column_classes)
        has_missing = len(matched) < class_count and not can_omit_classes
        has_duplicate = len(set(matched)) < len(matched)
        has_extra = None in column_classes and not is_multilabel
        if has_missing or has_duplicate or has_extra:
            cause = f"has the classes {format_list(names or ())}"
            raise _make_class_mismatch_error(options, labels, cause)
    if not column_classes:
        column_classes = list(range(class_count))

    if column_count == 1 and len(column_classes) == 2 and not is_multilabel:
        is_last_class = columns.last_class or columns.decision_function
        if is_last_class and options.keys.direction == "higher":
            column_classes = [column_classes[-1]]
        else:
            column_classes = [labels.get_positive_index()]
    if column_count != len(column_classes) or (class_count == 1 and not is_multilabel):
        noun = "column" if column_count == 1 else "columns"
        raise _make_class_mismatch_error(options, labels, f"has {column_count} score {noun}")
    column_by_class = {class_index: column for column, class_index in enumerate(column_classes)}
    return labels, tuple(column_by_class.get(class_index) for class_index in range(class_count))
