"""Flattens a version's `meta` and `params` into table columns."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def flatten_parameters(meta: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten the nested mappings `meta` and `params` into one dictionary with dotted keys.

    For example, `meta["optimizer"]["lr"]` gets the key `meta.optimizer.lr`. If
    `meta["optimizer.lr"]` exists too, that value gets the key `meta."optimizer.lr"`, so that the
    two keys differ.
    """
    leaves = [*_iter_leaves(("meta",), meta), *_iter_leaves(("params",), params)]
    name_counts = Counter(".".join(keys) for keys, _ in leaves)
    columns = {}
    for keys, value in leaves:
        name = ".".join(keys)
        if name_counts[name] > 1:
            name = ".".join(f'"{key}"' if "." in key else key for key in keys)
        columns[name] = value
    return columns


def _iter_leaves(
    prefix: tuple[str, ...], values: Mapping[str, Any]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield a (keys, value) pair for each leaf of the nested mapping `values`.

    A leaf is any value other than a non-empty mapping. `keys` is `prefix`, followed by the keys
    that lead to the leaf, as strings.
    """
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from _iter_leaves((*prefix, str(key)), value)
        else:
            yield (*prefix, str(key)), value


def collect_column_names(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the distinct keys of `rows`, in order of first appearance."""
    return list(dict.fromkeys(name for row in rows for name in row))


def find_differing_columns(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose values are not equal in all `rows`, or that some rows lack."""
    missing = object()
    return [
        name
        for name in collect_column_names(rows)
        if any(row.get(name, missing) != rows[0].get(name, missing) for row in rows)
    ]


def format_parameter_value(value: Any) -> str:
    """Return `value` unchanged if it is a string, and otherwise encoded as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
