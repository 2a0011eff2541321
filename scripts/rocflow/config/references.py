"""Validation of the model and dataset names by which config sections refer to each other.

These checks run on the unvalidated data, so their issues are reported together with type errors.
"""

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from rocflow.config.document import QUOTE_PLACEHOLDERS_HINT, KeyPath, ValidationIssue
from rocflow.config.field_types import coerce_list, coerce_text
from rocflow.formatting import join_list

MAX_SUGGESTED_NAMES = 25


def format_suggestion(name: str, valid_names: Collection[str]) -> str:
    """Return a suffix for an error message about the unknown `name`, which suggests a valid name.

    The suffix is "; did you mean X", where X is the most similar item of `valid_names`. If no item
    is similar, the suffix is "; choose from " followed by up to `MAX_SUGGESTED_NAMES` of
    `valid_names`. If `valid_names` is empty, so is the suffix.
    """
    if not valid_names:
        return ""
    close_matches = difflib.get_close_matches(name.lower(), valid_names, n=1)
    if close_matches:
        return f"; did you mean {close_matches[0]}"
    return f"; choose from {join_list(list(valid_names), MAX_SUGGESTED_NAMES)}"


def format_unknown_name(entity_type: str, name: str, valid_names: Collection[str]) -> str:
    """Return an error message such as 'there is no model "cn"; did you mean cnn'.

    `entity_type` is the kind of thing that was looked up, such as "model", and `name` is the
    unknown name. If no item of `valid_names` is similar to `name`, the message lists valid names
    instead.
    """
    return f'there is no {entity_type} "{name}"{format_suggestion(name, valid_names)}'


def _list_items(data: Any) -> list[tuple[Any, Any]]:
    """Return the (key, value) pairs of a mapping, or the (index, item) pairs of a list or tuple.

    Returns an empty list for any other `data`.
    """
    if isinstance(data, Mapping):
        return list(data.items())
    return list(enumerate(data)) if isinstance(data, list | tuple) else []


def _get_nested(data: Any, *keys: str) -> Any:
    """Return `data[keys[0]][keys[1]]...`, or None if a level is absent or not a mapping."""
    for key in keys:
        data = data.get(key) if isinstance(data, Mapping) else None
    return data


def _iter_references(data: Any, models: Mapping[str, Any]) -> Iterator[tuple[KeyPath, Any, str]]:
    """Yield a tuple for each config value that refers to a model or a dataset by name.

    The tuple is (key path, value, kind), where the kind is "model" or "dataset", and the value is
    None if the key is not set. `data` is the whole unvalidated config, and `models` is the `models`
    section of that config.
    """
    for key, entity_type in ("baseline", "model"), ("choose_on", "dataset"):
        yield ("evaluation", key), _get_nested(data, "evaluation", key), entity_type
    for gate_index, gate in _list_items(_get_nested(data, "gates")):
        for key in ("model", "dataset"):
            yield ("gates", gate_index, key), _get_nested(gate, key), key
    for model_name, model in models.items():
        for key, entity_type in ("datasets", "dataset"), ("ensemble", "model"):
            for value in coerce_list(_get_nested(model, key)):
                yield ("models", model_name, key), value, entity_type


def iter_reference_issues(data: Any) -> Iterator[ValidationIssue]:
    """Yield a (key path, message) pair for each invalid reference in the unvalidated config `data`.

    A reference is invalid if it names an unknown model or dataset, or if it is a "{fold}" or
    "{seed}" placeholder without quotes. Names that may belong to a member of a series are left for
    `find_conflicts` to check.
    """
    dataset_names = [str(name) for name, _ in _list_items(_get_nested(data, "datasets"))]
    models = {str(name): model for name, model in _list_items(_get_nested(data, "models"))}
    for model_name, model in models.items():
        yield from _iter_unquoted_placeholder_issues(("models", model_name), model)
    series_prefixes = tuple(f"{model_name}-" for model_name in models)
    for key_path, value, entity_type in _iter_references(data, models):
        name = coerce_text(value)
        if not isinstance(name, str):
            continue
        if entity_type == "model" and name.startswith(series_prefixes):
            continue  # `find_conflicts` checks the members of a series, after type validation
        valid_names = models if entity_type == "model" else dataset_names
        if valid_names and name not in valid_names:
            yield key_path, format_unknown_name(entity_type, name, valid_names)


def _iter_unquoted_placeholder_issues(key_path: KeyPath, value: Any) -> Iterator[ValidationIssue]:
    """Yield a (key path, message) pair for each unquoted `{fold}` or `{seed}` nested in `value`.

    `value` is the unvalidated config data at `key_path`. YAML parses an unquoted `{fold}` as the
    mapping `{"fold": None}` instead of a string.
    """
    is_placeholder = isinstance(value, Mapping) and value in ({"fold": None}, {"seed": None})
    if is_placeholder and key_path[-1] != "params":  # `params: {seed}` sets a parameter to null
        yield key_path, f"YAML parses this placeholder as a mapping.\n{QUOTE_PLACEHOLDERS_HINT}"
    for key, item in _list_items(value):
        yield from _iter_unquoted_placeholder_issues((*key_path, key), item)
