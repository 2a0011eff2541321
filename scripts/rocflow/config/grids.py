"""Expansion of a model's parameter `grid` into the named members of a series."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rocflow.config.schema import ModelConfig

MAX_LABEL_LENGTH = 40


def expand_grid(name: str, model: ModelConfig) -> dict[str, dict[str, Any]]:
    """Return the keyword arguments for each combination of the parameter values in `model.grid`.

    Each dictionary of arguments is `model.params` plus one combination. Its key is a generated
    model name that starts with `name`, such as `boosted-max_depth=2,eta=0.1` for the name
    "boosted".
    """
    axes = []
    for key, values in model.grid.items():
        labels = [f"{key}={label}" for label in _format_labels(values)]
        axes.append(list(zip(labels, values, strict=True)))
    params_by_member = {}
    for combination in itertools.product(*axes):
        member_labels, member_values = zip(*combination, strict=True)
        grid_params = dict(zip(model.grid, member_values, strict=True))
        params_by_member[f"{name}-{','.join(member_labels)}"] = model.params | grid_params
    return params_by_member


def _format_labels(values: Sequence[Any]) -> list[str]:
    """Return a distinct string for each of a grid parameter's `values`, for a directory name.

    Each string is the result of `_format_value`, with unsafe characters replaced by `_`. If two
    strings are equal ignoring case, or any string is empty or longer than `MAX_LABEL_LENGTH`
    characters, all of the strings are replaced by `option0`, `option1`, ...
    """
    labels = [re.sub(r"[^\w.+-]+", "_", _format_value(value)).strip("_") for value in values]
    are_distinct = len({label.casefold() for label in labels}) == len(labels)
    if are_distinct and all(0 < len(label) <= MAX_LABEL_LENGTH for label in labels):
        return labels
    return [f"option{index}" for index in range(len(values))]


def _format_value(value: Any) -> str:
    """Return the text that represents the grid parameter `value` in a generated model name.

    None and booleans become `null`, `true` and `false`. The items of a list or a mapping are joined
    with `_`. Text that contains slashes is shortened to its last path component.
    """
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, Mapping):
        return "_".join(f"{key}_{_format_value(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return "_".join(map(_format_value, value))
    return str(value).rstrip("/").rpartition("/")[2]
