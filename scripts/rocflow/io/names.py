"""Canonical text, matching and missing-value tokens for class and column names."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal

# Text with leading zeros (007) or an unsigned exponent (12E3) is an identifier, not a number.
_NUMBER_PATTERN = re.compile(r"[-+]?(0|[1-9][0-9]{0,30})(\.[0-9]*)?([eE][-+][0-9]{1,3})?")
_BOOLEAN_VALUES = {"false": Decimal(0), "true": Decimal(1)}
# Tokens that mean a missing value in any column.
MISSING_TOKENS = frozenset(
    {"", "nan", "NaN", "NaT", "<NA>", "#N/A", "#VALUE!", "#DIV/0!", "#REF!", "\\N"}
)
# Lower-case tokens that mean a missing value only in a numeric column.
MISSING_NUMBER_TOKENS = frozenset(
    {"na", "n/a", "nan", "none", "null", "missing", "?", "-", "--", "."}
)


def is_missing_number(text: str) -> bool:
    """Return whether the cell `text` denotes a missing number, as "", "NA" and "?" do."""
    return text in MISSING_TOKENS or text.lower() in MISSING_NUMBER_TOKENS


def format_label(value: object) -> str:
    """Return `value` as a string, with a whole float written as an integer: 1.0 gives "1"."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def parse_number(text: str) -> Decimal | None:
    """Parse `text` as a `Decimal`, or return None if `text` is not a number.

    "true" and "false", in any letter case, give 1 and 0. Text with leading zeros ("007") or an
    unsigned exponent ("12E3") is treated as an identifier, and gives None.
    """
    if _NUMBER_PATTERN.fullmatch(text):
        return Decimal(text)
    return _BOOLEAN_VALUES.get(text.lower())


def normalize_text(text: str) -> str:
    """Return `text` case-folded and in Unicode NFKC, with each run of whitespace as one space.

    Surrounding whitespace, unprintable characters and trailing dots are removed.
    """
    normalized = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    if not normalized.isprintable():
        normalized = "".join(filter(str.isprintable, normalized))
    return normalized.rstrip(".")


def _get_match_key(name: str) -> Decimal | str:
    """Return a key that is equal for different spellings of `name`.

    If `name` is a number, the key is its value, so "1" matches "1.0". Otherwise the key is the
    result of `normalize_text` without spaces and underscores, so "Big cat" matches "big_cat".
    """
    number = parse_number(name.strip())
    if number is not None:
        return number
    return re.sub(r"[\s_]+", "", normalize_text(name))


def match_names(requested_names: Iterable[str], names: Sequence[str]) -> list[int | None]:
    """Return a list with the index in `names` of each item of `requested_names`.

    An exact match is preferred. Otherwise letter case, spaces and underscores are ignored, and
    numbers are compared by value. The list has None for a requested name that then matches no entry
    of `names`, or several entries.
    """
    requested_names = list(requested_names)
    index_by_name = {name: index for index, name in enumerate(names)}
    if all(name in index_by_name for name in requested_names):
        return [index_by_name[name] for name in requested_names]

    index_by_key: dict[Decimal | str, int | None] = {}
    for index, key in enumerate(map(_get_match_key, names)):
        is_ambiguous = key in index_by_key
        index_by_key[key] = None if is_ambiguous else index
    return [
        index_by_name[name] if name in index_by_name else index_by_key.get(_get_match_key(name))
        for name in requested_names
    ]


def has_reordered_names(indices: Iterable[int | None]) -> bool:
    """Return whether `indices[i] != i` for any position i, ignoring entries that are None.

    For a result of `match_names`, true means that some name is at different positions in the two
    lists of names.
    """
    return any(index not in (None, position) for position, index in enumerate(indices))


def make_index_names(column_count: int) -> tuple[str, ...]:
    """Return the default names "0", "1", ... of `column_count` unnamed columns."""
    return tuple(map(str, range(column_count)))
