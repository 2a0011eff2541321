"""Shortening of user-supplied names to a display width, keeping the text that distinguishes them.

Widths are measured in multiples of the width of a digit.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate, groupby, takewhile

# A word with the separators after it. A hyphen before a digit may be a sign, as in lr1e-3.
_WORD_PATTERN = re.compile(r".+?(?:(?:[_/ ,]|-(?!\d))+|\Z)")
_CONTEXT_LENGTH = 3  # characters retained around the substring in which names differ


@cache
def _estimate_character_width(character: str) -> float:
    if unicodedata.east_asian_width(character) in "WF" or character in "MWmw@%…":
        return 1.7
    if character in "fijlrtI .,:-/()'":
        return 0.6
    return 1.2 if character.isupper() else 1


def estimate_text_width(text: str) -> float:
    """Return the approximate width of `text` when it is drawn in a proportional font.

    The unit is the width of the character "0". A narrow character such as "i" counts as 0.6, and a
    wide character such as "W" counts as 1.7.
    """
    return sum(map(_estimate_character_width, text))


def _replace_unprintable(name: str) -> str:
    """Replace unprintable characters with spaces, except the zero-width joiner and non-joiner."""
    return "".join(
        character if character.isprintable() or character in "\u200c\u200d" else " "
        for character in name
    )


def _count_fitting_characters(text: str, max_width: float) -> int:
    """Return the number of characters in the longest prefix of `text` that fits in `max_width`.

    `max_width` is in multiples of the width of the character "0".
    """
    # Every character is wider than half a digit, so later characters cannot fit.
    widths = map(_estimate_character_width, text[: 2 * int(max_width) + 1])
    return sum(prefix_width <= max_width for prefix_width in accumulate(widths))


def shorten_name(name: str, max_width: float) -> str:
    """Shorten `name` to `max_width` by replacing its middle with "…", if `name` is too wide.

    `max_width` is in multiples of the width of the character "0". Unprintable characters, including
    line breaks, become spaces even if `name` fits.
    """
    text = _replace_unprintable(name)
    if _count_fitting_characters(text, max_width) == len(text):
        return text
    half_width = (max_width - _estimate_character_width("…")) / 2
    prefix_length = _count_fitting_characters(text, half_width)
    suffix_length = _count_fitting_characters(text[::-1], half_width)
    return f"{text[:prefix_length]}…{text[len(text) - suffix_length :]}"


def wrap_name(name: str, max_width: float, max_line_count: int) -> list[str]:
    """Wrap `name` into lines that are at most `max_width` wide, and return the lines.

    `max_width` is in multiples of the width of the character "0". If `name` would need more than
    about `max_line_count` lines, its middle is first replaced by "…". A line ends after its last
    space, "_" or "/", provided that the line then has more than 30 characters. Otherwise the line
    ends at `max_width`.
    """
    remaining_text = shorten_name(name, max_line_count * (max_width - 2))
    lines = []
    while remaining_text:
        line = remaining_text[: _count_fitting_characters(remaining_text, max_width)]
        # Break at a word boundary, unless that leaves the line with 30 characters or fewer.
        if line != remaining_text and (match := re.fullmatch(r"(.{30,}[ _/])[^ _/]*", line)):
            line = match[1]
        lines.append(line)
        remaining_text = remaining_text[len(line) :]
    return lines


def shorten_names(names: Iterable[str], max_width: float) -> dict[str, str]:
    """Map each of `names` to a distinct display label that is at most about `max_width` wide.

    `max_width` is in multiples of the width of the character "0". In a name that is too wide, the
    words that also occur in other names are replaced by "…" first. Names that then have the same
    label are reduced to the substring in which they differ. Labels that are still equal get the
    suffixes " (1)", " (2)" and so on.
    """
    words_by_name = {
        name: _WORD_PATTERN.findall(_replace_unprintable(name)) for name in dict.fromkeys(names)
    }
    word_counts = Counter(word for words in words_by_name.values() for word in set(words))
    labels = {
        name: _drop_common_words(words, word_counts, max_width)
        for name, words in words_by_name.items()
    }
    for colliding_names in _find_label_collisions(labels):
        prefix_length = max(0, _get_common_prefix_length(colliding_names) - _CONTEXT_LENGTH)
        reversed_names = [name[prefix_length:][::-1] for name in colliding_names]
        suffix_length = max(0, _get_common_prefix_length(reversed_names) - _CONTEXT_LENGTH)
        prefix = "…" if prefix_length else ""
        suffix = "…" if suffix_length else ""
        for name in colliding_names:
            distinct_text = name[prefix_length : len(name) - suffix_length]
            labels[name] = shorten_name(prefix + distinct_text + suffix, max_width)
    for colliding_names in _find_label_collisions(labels):
        for ordinal, name in enumerate(colliding_names, 1):
            labels[name] = f"{shorten_name(name, max_width - 4)} ({ordinal})"
    return labels


def _get_common_prefix_length(names: Sequence[str]) -> int:
    columns = zip(*names, strict=False)
    return len(list(takewhile(lambda characters: len(set(characters)) == 1, columns)))


def _find_label_collisions(labels: dict[str, str]) -> list[list[str]]:
    """Return each list of two or more names that have the same label.

    `labels` maps each name to its shortened display label.
    """
    names_by_label: dict[str, list[str]] = {}
    for name, label in labels.items():
        names_by_label.setdefault(label, []).append(name)
    return [names for names in names_by_label.values() if len(names) > 1]


def _drop_common_words(words: Sequence[str], word_counts: Counter[str], max_width: float) -> str:
    """Join the `words` of one name, replacing words with "…" until the text fits in `max_width`.

    `word_counts` maps each word to the number of names that contain the word. Only words that occur
    in several names are replaced, the most frequent first, and at least one word is kept. If the
    text is still too wide, `shorten_name` removes its middle. `max_width` is in multiples of the
    width of the character "0".
    """
    # Among equally common words the last is dropped first: a name's start is the most informative.
    shared_indices = [index for index, word in enumerate(words) if word_counts[word] > 1]
    droppable_indices = sorted(shared_indices, key=lambda index: (word_counts[words[index]], index))
    text = "".join(words)
    dropped_indices: set[int] = set()
    while (
        estimate_text_width(text) > max_width
        and droppable_indices
        and len(dropped_indices) < len(words) - 1
    ):
        dropped_indices.add(droppable_indices.pop())
        runs = groupby(range(len(words)), dropped_indices.__contains__)
        text = "".join(
            "…" if is_dropped else "".join(words[index] for index in indices).rstrip("_/ ,-")
            for is_dropped, indices in runs
        )
    return shorten_name(text, max_width)


def format_class_name(name: str) -> str:
    """Return "class NAME" if `name` is an integer, and otherwise return `name` unchanged.

    The prefix stops a reader from mistaking a class name such as "1" for a count.
    """
    return f"class {name}" if name.lstrip("-").isdecimal() else name
