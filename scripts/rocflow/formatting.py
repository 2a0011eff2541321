"""Formatting of users' values and lists of names for messages."""

from collections.abc import Sequence

MAX_VALUE_LENGTH = 60
MAX_LIST_LENGTH = 10


def escape_value(value: object) -> str:
    """Return `str(value)` with backslashes and unprintable characters escaped, as in `repr`.

    Text after the first `MAX_VALUE_LENGTH` characters is replaced by "...".
    """
    text = str(value)
    escaped = repr(text[:MAX_VALUE_LENGTH])[1:-1]
    if len(text) > MAX_VALUE_LENGTH:
        return f"{escaped}..."
    return escaped


def quote_value(value: object) -> str:
    """Return `escape_value(value)` in double quotes, for use in a message."""
    return f'"{escape_value(value)}"'


def build_list_fragments(
    items: Sequence[str], max_count: int = MAX_LIST_LENGTH, last_separator: str = ", "
) -> list[str]:
    """Return the first `max_count` of `items`, with a separator string between each pair.

    The items are not copied or escaped. The separator is ", ", except that `last_separator`
    precedes the last item. If there are more than `max_count` items, `last_separator` is not used,
    and the list instead ends with " and " and a count such as "4 more".
    """
    visible_items = list(items[:max_count])
    if len(items) > max_count:
        visible_items.append(f"{len(items) - max_count:,} more")
        last_separator = " and "
    fragments = visible_items[:1]
    for index, item in enumerate(visible_items[1:], start=1):
        is_last = index == len(visible_items) - 1
        fragments += [last_separator if is_last else ", ", item]
    return fragments


def join_list(
    items: Sequence[str], max_count: int = MAX_LIST_LENGTH, last_separator: str = ", "
) -> str:
    """Join the first `max_count` of `items` with commas, without escaping them.

    Omitted items are counted, as in "a, b, c and 4 more". If none is omitted, `last_separator`
    precedes the last item.
    """
    return "".join(build_list_fragments(items, max_count, last_separator))


def format_list(values: Sequence[object], max_count: int = MAX_LIST_LENGTH) -> str:
    """Apply `escape_value` to the first `max_count` of `values`, and join them with commas.

    Any further values are counted, as in "a, b, c and 4 more".
    """
    items = [escape_value(value) for value in values[:max_count]]
    omitted_items = [""] * (len(values) - len(items))
    return join_list(items + omitted_items, max_count)
