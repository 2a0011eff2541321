"""The annotated types of config fields, and the coercers that accept their shorthand forms.

The YAML parser provides every scalar as a string. Python and Snakemake also provide numbers,
booleans and paths. A coercer returns a value that it does not recognise unchanged, so that
pydantic reports the type error.
"""

import datetime
import os
import re
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, get_args

MAX_MODELS = 5000
MAX_SEEDS = 1000
MAX_NAME_BYTES = 200
SEED_LIMIT = 2**32  # the exclusive upper bound of a NumPy `RandomState` seed

# The tags of union members. They appear in the locations of pydantic errors.
MAPPING_TAG = "[mapping]"
LIST_TAG = "[list]"
SCALAR_TAG = "[single]"
UNION_TAGS = (MAPPING_TAG, LIST_TAG, SCALAR_TAG)

JSON_SCALAR_TYPES = ("string", "number", "boolean")


@dataclass(frozen=True)
class Coercer:
    """A pydantic annotation that applies `coerce` to a value before its type is validated.

    `extra_json_types` are the shorthand types that `coerce` accepts, for the JSON Schema.
    """

    coerce: Callable[[Any], Any]
    extra_json_types: tuple[str, ...] = ()

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(self.coerce, handler(source))

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        json_schema = handler(schema)
        if not self.extra_json_types:
            return json_schema
        return {"anyOf": [json_schema, {"type": list(self.extra_json_types)}]}


class AllowsNan:
    """A pydantic annotation that exempts a float from the rule that config numbers are finite."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.float_schema(allow_inf_nan=True)


class ShapeDiscriminator:
    """A pydantic annotation that selects a union member for a mapping, a list or a scalar.

    Only that member is validated, so an invalid value gives one error and not one per member.
    """

    def __init__(self, *tags: str) -> None:
        self.tags = tags  # one per member, in the order of the union

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        member_schemas = map(handler.generate_schema, get_args(source))
        schema_by_tag = dict(zip(self.tags, member_schemas, strict=True))
        return core_schema.tagged_union_schema(schema_by_tag, self._get_tag)

    def _get_tag(self, value: Any) -> str:
        """Return the tag of the union member against which pydantic is to validate `value`.

        The tag is `MAPPING_TAG` for a mapping or a dataclass, `LIST_TAG` for a list or a tuple, and
        otherwise `SCALAR_TAG`. If the union has no member with that tag, the tag of the first
        member is returned.
        """
        if isinstance(value, Mapping) or hasattr(value, "__dataclass_fields__"):
            tag = MAPPING_TAG
        elif isinstance(value, list | tuple):
            tag = LIST_TAG
        else:
            tag = SCALAR_TAG
        return tag if tag in self.tags else self.tags[0]


def coerce_text(value: Any) -> Any:
    """Convert a number, boolean, date or path to a string, and return any other `value` unchanged.

    An integral float is formatted as an integer, so 1.0 becomes "1".
    """
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if isinstance(value, int | float | datetime.date | Path) else value


def coerce_number_or_nan(value: Any) -> Any:
    """Return NaN if `value` is the YAML text ".nan", and otherwise return `value` unchanged.

    Raises ValueError if `value` is a boolean.
    """
    return float("nan") if str(value).lower() == ".nan" else reject_boolean(value)


def reject_boolean(value: Any) -> Any:
    """Return `value`, or raise ValueError for a boolean, which pydantic would accept as 0 or 1."""
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not the boolean {value}.\nPass an int or a float")
    return value


def coerce_sequence(value: Any) -> Any:
    """Convert an ordered iterable, such as an array or a range, to a list.

    A string, mapping or scalar is returned unchanged. Raises ValueError for a set.
    """
    if isinstance(value, Set):
        raise ValueError("expected a list, not a set, which has no order.\nPass a list or a tuple")
    is_sequence = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    is_numpy_scalar = getattr(value, "ndim", None) == 0
    return list(value) if is_sequence and not is_numpy_scalar else value


def coerce_list(value: Any) -> Any:
    """Return `value` as a list: a sequence is converted, and a string or scalar is wrapped.

    A mapping is returned unchanged. Raises ValueError for a set, which has no order.
    """
    value = coerce_sequence(value)
    return value if isinstance(value, list | Mapping) else [value]


def coerce_path(value: Any) -> Path:
    """Convert `value` to a path with `~` expanded. Raises ValueError if empty or not path-like."""
    if not isinstance(value, str | os.PathLike) or not value:
        raise ValueError(f"expected a path, not {value!r:.60}.\nWrite a non-empty string")
    return Path(os.path.expanduser(value))  # noqa: PTH111 (pathlib raises on the file "~old.npy")


def coerce_directory(value: Any) -> Path:
    """Convert `value` to a path with `~` expanded. The directory need not exist.

    Raises ValueError if `value` is empty, is not path-like, or names an existing file.
    """
    path = coerce_path(value)
    if path.is_file():
        raise ValueError(f"{path} is a file; expected a directory.\nUse another path")
    return path


def coerce_percentage(value: Any) -> Any:
    """Rewrite a percentage string in scientific notation, so that "7%" becomes "7e-2".

    pydantic then parses the result as a float. Any other `value` is returned unchanged.
    """
    if isinstance(value, str) and value.endswith("%"):
        return value[:-1].strip() + "e-2"  # 7 / 100 and 0.07 may differ in the last bit
    return value


def is_integer(value: Any) -> bool:
    """Return whether `value` is an integer, or a string of up to 18 digits with an optional minus.

    Returns False for a boolean.
    """
    if isinstance(value, str):
        return re.fullmatch("-?[0-9]{1,18}", value) is not None
    return isinstance(value, Integral) and not isinstance(value, bool)


def coerce_seeds(value: Any) -> Any:
    """Convert the config value `seeds` to a list of seeds.

    An integer N is a count, and gives the seeds 0 to N-1. A sequence is converted to a list, and
    any other `value` is returned unchanged. Raises ValueError for a set, or if N is not from 1 to
    `MAX_SEEDS`.
    """
    if not is_integer(value):
        return coerce_sequence(value)
    seed_count = int(value)
    if not 0 < seed_count <= MAX_SEEDS:
        raise ValueError(
            f"the seed count is {seed_count:,}; expected 1 to {MAX_SEEDS:,}.\nA single number is a"
            f" count. To use this number as a seed, write it as a list: [{seed_count}]"
        )
    return list(range(seed_count))


def validate_entry_count(value: Any) -> Any:
    """Check the size of the config's `datasets` or `models` mapping, and return `value` unchanged.

    Raises ValueError if `value` is a mapping with no entries or more than `MAX_MODELS` entries.
    """
    if isinstance(value, Mapping) and not 0 < len(value) <= MAX_MODELS:
        hint = "Move some entries to another config file" if value else "Add at least one entry"
        raise ValueError(f"expected 1 to {MAX_MODELS:,} entries, not {len(value):,}.\n{hint}")
    return value


def validate_resources(value: Any) -> Any:
    """Check `value`, a model's mapping of Snakemake resource names to amounts, and return it.

    Raises ValueError unless every name is a Python identifier and every amount is a number or a
    string. The names `mem`, `mem_mib` and `mem_gb` are rejected in favour of `mem_mb`. The amounts
    of `threads`, `mem_mb` and `gpu` must be non-negative integers. A `value` that is not a mapping
    is returned unchecked.
    """
    if not isinstance(value, Mapping):
        return value
    for name, amount in value.items():
        if not str(name).isidentifier() or not isinstance(amount, int | float | str):
            raise ValueError(
                f"`{name}: {amount}` is not a valid Snakemake resource.\n"
                "Write an identifier with a number or a string, such as `mem_mb: 8000`"
            )
        if name in ("mem", "mem_mib", "mem_gb"):
            raise ValueError(
                f"the resource `{name}` is not supported.\n"
                "Set the memory with `mem_mb`, in megabytes"
            )
        if name in ("threads", "mem_mb", "gpu") and not (isinstance(amount, int) and amount >= 0):
            raise ValueError(
                f"`{name}` is {amount!r}; expected a non-negative integer.\n"
                "Write an integer of 0 or more, without quotes or a unit"
            )
    return value


def validate_directory_name(value: Any) -> str:
    """Check that the dataset or model name `value` can name a directory, and return the name.

    Raises ValueError if the name is empty, is longer than `MAX_NAME_BYTES` in UTF-8, starts with a
    dot, has surrounding whitespace, or contains a slash, a backslash or a control character. The
    error message starts with the quoted name.
    """
    name = str(coerce_text(value))
    has_forbidden_character = any(
        character in "/\\" or (character.isascii() and not character.isprintable())
        for character in name
    )
    if (
        not name
        or name != name.strip()
        or name.startswith(".")
        or len(name.encode(errors="replace")) > MAX_NAME_BYTES
        or has_forbidden_character
    ):
        raise ValueError(
            f"{name!r} is not a valid directory name.\nUse 1 to {MAX_NAME_BYTES} bytes, with no"
            " slash, backslash or control character, no leading dot, and no leading or trailing"
            " space"
        )
    return name


PathField = Annotated[Path, Coercer(coerce_path)]
DirectoryField = Annotated[Path, Coercer(coerce_directory)]
NameField = Annotated[str, Coercer(validate_directory_name)]
TextField = Annotated[str, Coercer(coerce_text, ("number", "boolean"))]
NumberField = Annotated[float, Coercer(reject_boolean)]
NumberOrNanField = Annotated[float, AllowsNan(), Coercer(coerce_number_or_nan)]
TextListField = Annotated[tuple[TextField, ...], Coercer(coerce_sequence)]
# These accept a single value as shorthand for a list of one.
TextOrListField = Annotated[tuple[TextField, ...], Coercer(coerce_list, JSON_SCALAR_TYPES)]
NumberOrListField = Annotated[tuple[NumberField, ...], Coercer(coerce_list, ("number",))]
PathOrListField = Annotated[tuple[PathField, ...], Coercer(coerce_list, ("string",))]
