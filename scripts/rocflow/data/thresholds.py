"""Resolution of decision thresholds from the config, the model and the output type."""

import math

from rocflow.data.labels import Labels
from rocflow.data.score_columns import ColumnMetadata, ScoreOptions
from rocflow.errors import InputError
from rocflow.formatting import format_list, quote_value
from rocflow.records import OutputType


def get_configured_thresholds(labels: Labels, options: ScoreOptions) -> list[float | None]:
    """Return the user's `threshold` setting in `options` as a list.

    The list has one entry for each class if `labels` are multi-label, and otherwise a single entry.
    An entry is None if no threshold is set for it. Raises InputError if `threshold` is set for
    multiclass labels, or if `threshold` is a mapping that repeats a class, names an unknown class,
    or names the negative class of binary labels.
    """
    threshold = options.keys.threshold
    key = options.format_key("threshold")
    positive_index = labels.get_positive_index()
    target_indices: list[int | None] = [positive_index]
    if labels.options.is_multilabel:
        target_indices = list(range(len(labels.classes)))
    if threshold is None:
        return [None] * len(target_indices)
    if None in target_indices:
        raise InputError(
            f"{key} applies only to two classes or multi-label data, but {labels.options.subject}"
            f" has {len(labels.classes)} classes.\nRemove {key}. With more than two classes, the"
            " class with the largest score is predicted."
        )
    if not isinstance(threshold, dict):
        return [threshold] * len(target_indices)
    threshold_by_class: dict[int | None, float] = {}
    for name, class_index in zip(threshold, labels.find_classes(tuple(threshold)), strict=True):
        if class_index is None and positive_index is None and name in (options.classes or ()):
            continue  # a class of the model that this dataset does not use
        if class_index not in target_indices or class_index in threshold_by_class:
            valid_names = [labels.classes[index] for index in target_indices if index is not None]
            if class_index is None:
                cause = f"is not a class of {labels.options.subject}"
            elif class_index in threshold_by_class:
                cause = f"repeats the class {quote_value(labels.classes[class_index])}"
            else:
                cause = "is not the positive class"
            raise InputError(
                f"{key} names the class {quote_value(name)}, which {cause}.\nIn {key}, name only"
                f" these classes, each at most once: {format_list(valid_names)}."
            )
        threshold_by_class[class_index] = threshold[name]
    return [threshold_by_class.get(index) for index in target_indices]


def _convert_model_threshold(
    labels: Labels, output: OutputType, columns: ColumnMetadata
) -> float | None:
    """Return the model's built-in `columns.threshold` as a threshold for the positive class.

    If `output` is "logits", the threshold is converted to a probability. A threshold t for the
    negative class becomes the next float above 1 - t, or above -t if `output` is "scores". Returns
    None if the model has no threshold or `labels` are not binary.
    """
    threshold = columns.threshold
    positive_index = labels.get_positive_index()
    if threshold is None or positive_index is None:
        return None
    if output == "logits":
        threshold = 0.5 + math.tanh(threshold / 2) / 2  # the sigmoid, without overflow
    if columns.threshold_class is None:
        return threshold
    if labels.find_classes((columns.threshold_class,)) == [positive_index]:
        return threshold
    # The negative class is predicted at or above the threshold, so the positive class is predicted
    # strictly above its complement.
    complement = -threshold if output == "scores" else 1 - threshold
    return math.nextafter(complement, math.inf)


def resolve_thresholds(
    labels: Labels,
    output: OutputType,
    columns: ColumnMetadata,
    options: ScoreOptions,
    uses_argmax: bool,
) -> tuple[float, ...] | None:
    """Return the decision threshold of the positive class, or of each class if multi-label.

    The user's `threshold` setting in `options` takes precedence over the model's built-in
    `columns.threshold`. The default is 0.5 if `output` is "probabilities" or "logits", and 0 for a
    decision function. Other plain scores have no default.

    If neither the user nor the model sets a threshold, the result is None if there is no default or
    if `uses_argmax` is true, which means that the class with the largest score is predicted.

    Raises InputError for a probability threshold outside 0..1, or if there is no default and the
    user sets a threshold for only some classes.
    """
    key = options.format_key("threshold")
    thresholds = get_configured_thresholds(labels, options)
    configured_values = [value for value in thresholds if value is not None]
    for value in configured_values:
        is_probability = 0 < value < 1 if output == "logits" else 0 <= value <= 1
        if output != "scores" and not is_probability:
            bounds = "between 0 and 1"
            if output == "logits":
                bounds += (
                    ", exclusive, because it applies to the probabilities derived from the logits"
                )
            raise InputError(
                f"{key} is {value:g}, but {options.subject} outputs {output}, so the threshold"
                f" must lie {bounds}.\nSet {key} to a probability such as 0.5."
            )
    default_threshold = None
    if output != "scores":
        default_threshold = 0.5
    elif columns.decision_function:
        default_threshold = 0.0
    if not configured_values:
        model_threshold = _convert_model_threshold(labels, output, columns)
        if model_threshold is not None:
            return (model_threshold,)
        if uses_argmax or default_threshold is None:
            return None
    resolved_thresholds = []
    for class_index, configured_threshold in enumerate(thresholds):
        threshold = default_threshold if configured_threshold is None else configured_threshold
        if threshold is None:
            raise InputError(
                f"{key} has no value for the class {quote_value(labels.classes[class_index])}, and"
                f" plain scores have no default threshold.\nAdd a value for every class to {key}."
            )
        resolved_thresholds.append(float(threshold))
    return tuple(resolved_thresholds)
