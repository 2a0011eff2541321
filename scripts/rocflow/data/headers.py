"""Fuzzy matching of a table's column names, such as `p_cat`, with class or feature names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rocflow.io.names import has_reordered_names, make_index_names, match_names, normalize_text

# Runs of letters or of digits, and signs such as those of HER2+ and -1, but not hyphens.
_WORD_PATTERN = re.compile(r"[^\W\d_]+|\d+|[+<>]|(?<![^\W_])-|-(?![^\W_])")
_SCORE_WORD_PATTERN = re.compile(
    r"\b(?:p|prob(?:a|ability)?|pred(?:icted|iction)?|score|logit|class)s?\b"
)
_NEGATION_PATTERN = re.compile(r"\b(?:no|non|not|minus|vs|versus)\b")
_MIN_MENTION_LENGTH = 3  # a shorter name may occur in a column name by chance


@dataclass(frozen=True)
class HeaderMatch:
    """The result of matching the columns of a header with a list of names."""

    name_indices: list[int | None]  # for each column, the index of the name that it matches
    is_complete: bool  # whether every name has a column
    is_numbered: bool  # whether the header may only number the columns, as V1, V2 does

    @property
    def is_matched_by_name(self) -> bool:
        """Whether every name matches a column, and the header is not a numbering such as V1, V2."""
        return self.is_complete and not self.is_numbered

    @property
    def conflict(self) -> str:
        """The reason why the columns cannot be assigned by name or position, or "" if they can.

        The reason is a verb phrase, such as "only partly match", for a message of the form "the
        columns ... <reason> the classes ...".
        """
        if self.is_matched_by_name or not has_reordered_names(self.name_indices):
            return ""
        if not self.is_numbered:
            return "only partly match"
        return "may be either column positions or a reordering of" if self.is_complete else ""


def _normalize_words(name: str) -> str:
    """Return the words of `name`, case-folded and joined by spaces.

    For example, "a_b", "a.b" and "aB" all give "a b", and "a1" gives "a 1".
    """
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\d)\.0\b", " ", name)
    return " ".join(_WORD_PATTERN.findall(normalize_text(name)))


def _extract_class_name(column_name: str) -> str:
    """Return the class name in `column_name`: "cat" for p_cat, probCat or cat_score.

    The class name is the text after the last word that matches `_SCORE_WORD_PATTERN`, such as
    "prob", or else the text before the first such word. The result is normalised by
    `_normalize_words`. Returns `column_name` unchanged if both texts are empty.
    """
    segments = [text.strip() for text in _SCORE_WORD_PATTERN.split(_normalize_words(column_name))]
    return segments[-1] or segments[0] or column_name


def _find_mentioned_name(column_name: str, names: Sequence[str]) -> int | None:
    """Return the index of the entry of `names` that is a word of `column_name`, or None.

    For example, mean_cat_prob mentions "cat". Only alphabetic names of at least
    `_MIN_MENTION_LENGTH` letters count. Returns None unless exactly one name occurs, and
    `column_name` has a score word such as "prob" and no negation such as "not".
    """
    words = f" {_normalize_words(column_name)} "
    if not _SCORE_WORD_PATTERN.search(words) or _NEGATION_PATTERN.search(words):
        return None
    mentioned_indices = []
    for index, name in enumerate(names):
        is_distinctive = len(name) >= _MIN_MENTION_LENGTH and name.isalpha()
        if is_distinctive and f" {_normalize_words(name)} " in words:
            mentioned_indices.append(index)
    return mentioned_indices[0] if len(mentioned_indices) == 1 else None


def _strip_common_affixes(names: Sequence[str]) -> list[str]:
    """Return `names` without the prefix and the suffix that all of the names share.

    The names are first case-folded, and separators such as spaces and underscores are removed.
    """
    stems = [_normalize_words(name).replace(" ", "") for name in names]
    for _ in "prefix", "suffix":  # each pass reverses the strings
        prefix_length = _count_shared_prefix(stems)
        stems = [stem[prefix_length:][::-1] for stem in stems]
    return stems


def _count_shared_prefix(texts: Sequence[str]) -> int:
    """Return the length of the longest prefix that all `texts` share."""
    length = 0
    for characters in zip(*texts, strict=False):
        if len(set(characters)) > 1:
            break
        length += 1
    return length


def _count_matches(name_indices: list[int | None]) -> int:
    return len(set(name_indices) - {None})


def match_header(header: Sequence[str], names: Sequence[str]) -> HeaderMatch:
    """Match the column names in `header` with `names`, such as class names, and return the result.

    These comparisons are tried in order:

    1. The full names.
    2. The names without words such as "p", "prob" or "score", so that "p_cat" matches "cat".
    3. For one column, each of `names` as a word of the column name. For several columns, the names
       without their shared prefix and suffix, provided that all of `names` then match.

    The `HeaderMatch` comes from the earliest comparison that matches the most names.
    """
    column_count = len(header)
    name_indices = match_names(header, names)
    if _count_matches(name_indices) == len(names):
        return HeaderMatch(name_indices, is_complete=True, is_numbered=False)

    class_names = list(map(_extract_class_name, names))
    class_matches = match_names(map(_extract_class_name, header), class_names)
    name_indices = max(name_indices, class_matches, key=_count_matches)
    if column_count == 1:
        mention = [_find_mentioned_name(header[0], names)]
        name_indices = max(name_indices, mention, key=_count_matches)
        is_complete = _count_matches(name_indices) == len(names)
        return HeaderMatch(name_indices, is_complete, is_numbered=False)

    stems = _strip_common_affixes(header)
    if _count_matches(name_indices) < len(names):
        # Stems can match by chance, so they count only if all of them do.
        stem_matches = match_names(stems, _strip_common_affixes(names))
        if _count_matches(stem_matches) == len(names):
            name_indices = stem_matches
    is_complete = _count_matches(name_indices) == len(names)
    has_name_suffixes = is_complete and all(  # as in p_0, p_1
        index is None or re.search(rf"[\W_]{re.escape(names[index])}\W*$", column_name)
        for column_name, index in zip(header, name_indices, strict=True)
    )
    unpadded_stems = tuple(stem.lstrip("0") or "0" for stem in stems)
    numberings = (make_index_names(column_count), make_index_names(column_count + 1)[1:])
    is_numbered = unpadded_stems in numberings and not has_name_suffixes
    return HeaderMatch(name_indices, is_complete, is_numbered)
