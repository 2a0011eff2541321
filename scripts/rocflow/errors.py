"""The exception for invalid input, and the formatting of error messages."""

import errno

MAX_LISTED_ERRORS = 30


class InputError(ValueError):
    """Invalid data, configuration or arguments.

    The message's first line names the file or key and the cause. The next lines say how to fix it.
    """


def format_error(message: str) -> str:
    """Prefix `message` with "error: ", and indent its later lines by the width of the prefix."""
    return "error: " + message.replace("\n", "\n       ")


def combine_messages(messages: list[str], plural_noun: str = "errors") -> str:
    """Combine the distinct `messages` into one bulleted list, and return the text.

    The heading is the number of distinct messages followed by `plural_noun`, such as "4 errors:".
    Messages after the first `MAX_LISTED_ERRORS` are replaced by "...". If there is only one
    distinct message, that message is returned unchanged.
    """
    distinct_messages = list(dict.fromkeys(messages))
    if len(distinct_messages) == 1:
        return distinct_messages[0]
    lines = [f"{len(distinct_messages)} {plural_noun}:"]
    for message in distinct_messages[:MAX_LISTED_ERRORS]:
        lines.append("- " + message.replace("\n", "\n  "))
    if len(distinct_messages) > MAX_LISTED_ERRORS:
        lines.append("...")
    return "\n".join(lines)


def describe_error(error: InputError | OSError) -> str:
    """Return the user-facing message of `error`.

    An `OSError` with a `strerror` gives "FILENAME: STRERROR.", or "STRERROR." if the error has no
    file name. A hint is appended if the disk or the quota is full. Any other error gives
    `str(error)`.
    """
    if isinstance(error, InputError) or not error.strerror:
        return str(error)
    message = f"{error.strerror}."
    if error.filename:
        message = f"{error.filename}: {message}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        message += "\nFree some disk space and run again. `rocflow prune --yes` deletes the cache."
    return message
