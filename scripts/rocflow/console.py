"""Printing of sanitised text to standard output and standard error.

This module must stay fast to import: it uses no third-party package.
"""

import re
import sys
from collections.abc import Iterable, Sequence

from rocflow.errors import format_error
from rocflow.formatting import join_list

_MAX_LISTED_NAMES = 4


def replace_control_characters(text: str) -> str:
    """Return `text` with each control character except newline replaced by U+FFFD.

    This stops user-supplied text from sending escape sequences to the terminal.
    """
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def print_line(text: str = "") -> None:
    """Print `replace_control_characters(text)` to standard output, and flush the stream.

    Characters that the stream's encoding cannot represent are printed as backslash escapes.
    """
    # Standard error already uses backslashreplace, so `print_warning` does not need this.
    encoding = sys.stdout.encoding
    encoded_text = replace_control_characters(text).encode(encoding, "backslashreplace")
    print(encoded_text.decode(encoding), flush=True)


def print_warning(text: str) -> None:
    """Print `replace_control_characters(text)` to standard error, and flush the stream."""
    print(replace_control_characters(text), file=sys.stderr, flush=True)


def format_names(names: Sequence[str]) -> str:
    """Join `names` with commas. Names after the fourth are counted: "a, b, c, d and 3 more"."""
    return join_list(names, _MAX_LISTED_NAMES)


def print_failures(failures: Iterable[tuple[str, str]]) -> None:
    """Print the error messages of failed models to standard error.

    `failures` holds (model label, error message) pairs. Each distinct message is printed once, in
    the form "error: LABEL, LABEL: MESSAGE".
    """
    labels_by_message: dict[str, list[str]] = {}
    for label, message in failures:
        labels_by_message.setdefault(message, []).append(label)
    for message, labels in labels_by_message.items():
        print_warning(format_error(f"{format_names(labels)}: {message}"))
