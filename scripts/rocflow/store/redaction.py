"""Redacts secrets and absolute paths from everything that is stored, displayed or uploaded."""

import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

REDACTED = "***"
_MIN_SECRET_LENGTH = 4  # a shorter secret would also match ordinary words
_MIN_ENVIRONMENT_SECRET_LENGTH = 8
_MIN_RANDOM_KEY_LENGTH = 20
_USER_FIELDS = ("params", "meta")  # the fields of a record whose keys the user chooses

_SECRET_NAME_PATTERN = re.compile(
    r"passw(or)?d|passphrase|secret(?!ion|or|ar)|credential|authorization"
    r"|(^|_)((db|pg|sql|user|admin|root)?(pw|pwd|psw|pswd|pass)|auth|cookie|sig|signature)$"
    r"|(api|access|private|account|license|subscription)_?key"
    r"|(?<!pad_)(?<![eb]os_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)token$"
)
_ASSIGNMENT_PATTERN = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]{2,64})(?P<sign>["']?[ \t]?(?:=|:(?!//))[ \t]?)"""
    r"""(?=(?P<value>"[^"\n]*"|'[^'\n]*'|(?:Bearer |Basic )?[^\s&;,"')}]+))"""
)
_SPACE_SEPARATED_SECRET_PATTERN = re.compile(
    r"""(?<!\S)--(?:[a-z]+-)*(?:password|passwd|pwd|pw|token|secret|api-key) (?!-)([^\s"']+)"""
    r"""|\b(?i:password) ['"]([^'"\n]+)['"]"""
)
# A URI's password may contain @ or /. A user name without a password may be an access token.
_URI_PASSWORD_PATTERN = re.compile(r"://[^\s/:@]*:(?!\d+/)([^\s\"']+)@")
_URI_USER_PATTERN = re.compile(r"https?://([^\s/:@]{16,})@")
# A connection string with no scheme: user:password@host, or Oracle's user/password@host.
_LOGIN_PASSWORD_PATTERN = re.compile(
    r"""
    (?<![^\s"'`=,;(\[{<]) (?!(?i:mailto|e?mail):) (?:[\w+.-]{1,32}:){0,3}?
    [\w.$@-]{1,64} (?: :(?!\d+/) | /(?![^\s@]*/) )
    (?!//) ((?:(?!://)[^\s"']){1,256}) @
    # Exclude text whose @ does not introduce a host name:
    (?! (?:latest|previous|main|master|HEAD|VERSION|refs|sha256|v\d+)(?![\w-])  # org/model@main
      | (?!db)[0-9a-f]{4,64}(?![\w-]|\.\w)  # dataset/model@3fa1
      | (?:top)?(?:k|\d+(?:\.\d+){0,2}x?)(?![\w-]|\.\w)  # val/recall@5
      | [\w.-]+\.(?:png|jpe?g|csv|npy|npz|pth?|ckpt|onnx|keras|json)(?![\w-]|\.\w)  # a/b@2x.png
    )
    [\w/(\[]
    """,
    re.VERBOSE,
)
_TOKEN_PATTERN = re.compile(
    r"\b(hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}"
    r"|sk-[\w-]{20,}|xox[abps]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)|\bBearer ([\w.~+/=-]{8,})"
)
_PATH_PATTERN = re.compile(
    r"""(?:(?<![\w.~/<*})\]])|(?<=://)|(?<=:///))(?:/[^\s/"'`:,;()\[\]<>]+){2,}"""
)
# These count as directories even if they do not exist: a cluster may mount them only on its nodes.
_ROOT_DIRECTORY_NAMES = (
    "home",
    "Users",
    "users",
    "scratch",
    "work",
    "data",
    "gpfs",
    "lustre",
    "nfs",
)
_HOME_PATTERN = re.compile(r"/(home|Users)/[^/]+/?")


def redact_value(value: Any, *sources: Any) -> Any:
    """Return `value` converted to JSON types, with secrets replaced and absolute paths shortened.

    A secret is a password or an access token, and is replaced by `REDACTED`. A secret is recognised
    by its dictionary key, such as `password`, or by its format, such as `hf_...`.

    `sources` are other objects to search for secrets, such as a model's `params`. A secret that is
    found in `value`, in `sources` or in an environment variable is also replaced where it occurs as
    a whole word in any string of `value`, unless the secret is very short.
    """
    secrets = _add_environment_secrets(_find_secrets([value, *sources], ""))
    return _redact_named_value(value, "", secrets)


def redact_record(record: Any, version_inputs: Mapping[str, Any] | None = None) -> Any:
    """Return a copy of `record` with secrets and absolute paths redacted.

    `record` is a message, or nested data of rocflow's own such as a manifest. Unlike in
    `redact_value`, a key such as `token` marks its value as a secret only inside a `params` or
    `meta` mapping. Any other key is the name of a field, a column or a class.

    `version_inputs` are the inputs of the version that `record` belongs to. Secrets that are found
    there are also redacted from the strings in `record`.
    """
    data_names = set(_find_data_names(version_inputs or record))
    secrets = _add_environment_secrets(_find_record_secrets([record, version_inputs], data_names))

    def redact_field(value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            if name in _USER_FIELDS:
                return _redact_named_value(value, name, secrets)
            return {_redact_key(key): redact_field(item, str(key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [redact_field(item, name) for item in value]
        return _redact_named_value(value, "field" if name else "", secrets, data_names)

    return redact_field(record, "")


def _find_data_names(record: Any) -> Iterator[str]:
    """Yield the names of the data columns, slice columns and classes that `record` mentions.

    `record` is searched recursively, and nothing is yielded if it is not a mapping. A message may
    contain such a name in the form `name=value`, as in the slice `token=yes`, and that value must
    not be mistaken for a secret.
    """
    if not isinstance(record, Mapping):
        return
    for key, item in record.items():
        if key in ("where", "slices", "classes") and isinstance(item, Collection):
            yield from map(str, item)
        elif str(key).startswith("slice "):
            yield key.removeprefix("slice ")
        elif key not in _USER_FIELDS:
            yield from _find_data_names(item)


def _find_record_secrets(value: Any, data_names: Collection[str]) -> Iterator[str]:
    """Yield the passwords and access tokens in the nested data `value`.

    Inside a `params` or `meta` mapping, a secret is recognised by its key or by its format.
    Elsewhere, a secret is recognised only by `_find_secret_spans`. `data_names` are the names of
    the dataset's columns and classes, which that function does not treat as names of secrets.
    """
    if isinstance(value, Mapping):
        for key, item in value.items():
            if key in _USER_FIELDS:
                yield from _find_secrets(item, key)
            else:
                yield from _find_record_secrets(item, data_names)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_record_secrets(item, data_names)
    elif isinstance(value, str):
        yield from (value[start:end] for start, end in _find_secret_spans(value, data_names))


def _add_environment_secrets(secrets: Iterable[str]) -> list[str]:
    """Return the passwords and tokens in `secrets`, together with those in environment variables.

    The list has no duplicates and is sorted longest first. A secret with fewer than
    `_MIN_SECRET_LENGTH` characters is omitted.
    """
    all_secrets = {*secrets, *_find_environment_secrets(tuple(os.environb.items()))}
    long_secrets = [secret for secret in all_secrets if len(secret) >= _MIN_SECRET_LENGTH]
    return sorted(long_secrets, key=len, reverse=True)


def redact_path(path: str | Path) -> str:
    """Return `path` in a form that does not reveal its absolute location.

    A relative path is returned unchanged. An absolute path inside the working directory is made
    relative, unless the working directory is `/`. The path of a home directory itself becomes `~`.
    Any other absolute path becomes `.../` followed by its last component.
    """
    parsed_path = Path(path)
    if not parsed_path.is_absolute():
        return str(path)
    if parsed_path.is_relative_to(Path.cwd()) and Path.cwd().name:
        return str(parsed_path.relative_to(Path.cwd()))
    if parsed_path == Path.home() or _HOME_PATTERN.fullmatch(str(parsed_path)):
        return "~"
    return f".../{parsed_path.name}"


def _redact_key(key: Any) -> str:
    return _redact_text(str(key), [])


def _redact_named_value(
    value: Any, name: str, secrets: list[str], data_names: Collection[str] = ()
) -> Any:
    """Return `value` converted to JSON types, with secrets and absolute paths redacted.

    `name` is the key under which `value` is stored, or "" if there is none. None and booleans are
    returned unchanged. Otherwise the result is `REDACTED` if `_is_secret(name, value)` is true. If
    not, containers are processed recursively and finite numbers are kept. Any other value is
    converted to a string and passed to `_redact_text`.

    `secrets` are known secret strings to replace. `data_names` are the names of the dataset's
    columns and classes, which do not mark a secret in text of the form `name=value`.
    """
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers and arrays
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    if _is_secret(name, value):
        return REDACTED
    if isinstance(value, Mapping):
        return {
            _redact_key(key): _redact_named_value(item, _get_item_name(name, key), secrets)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_redact_named_value(item, name, secrets) for item in value]
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    text = str(value)
    if name and _is_absolute_path(text) and "\n" not in text:  # The path may contain spaces.
        text = redact_path(text)
    return _redact_text(text, secrets, data_names)


def _get_item_name(mapping_name: str, key: Any) -> str:
    """Return the name by which `_is_secret` should judge the item at `key` of a mapping.

    `mapping_name` is the key under which the mapping itself is stored. The result is normally
    `key`, as a string. If `mapping_name` ends with `class_weight`, the mapping's keys are class
    names, which never mark a secret, so the result is `mapping_name`.
    """
    return mapping_name if mapping_name.endswith("class_weight") else str(key)


def _is_secret(name: str, value: Any) -> bool:
    """Return whether `value`, stored under the key `name`, appears to be a password or token.

    The result depends mainly on whether `name` contains a word such as `password` or `api_key`.
    Fewer words count if `value` is a number. Under any other name that ends with the word `key`, a
    string is a secret if it has a digit, no whitespace and at least `_MIN_RANDOM_KEY_LENGTH`
    characters.
    """
    snake_case_name = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
    if snake_case_name == "key" or snake_case_name.endswith("_key"):
        looks_random = isinstance(value, str) and re.fullmatch(r"(?=.*\d)\S+", value)
        if looks_random and len(value) >= _MIN_RANDOM_KEY_LENGTH:
            return True
    # Fewer names mark a number as secret, so that loss_per_token and n_pass are not redacted.
    if isinstance(value, int) and len(str(value)) >= _MIN_SECRET_LENGTH:
        return bool(re.search("passw|pwd|secret$|(^|_)pw$|db_?(pw|pass)$", snake_case_name))
    if isinstance(value, int | float):
        # A `pw` that is a float or a small integer is a positive-class weight.
        return bool(re.search("passw|pwd|secret$", snake_case_name))
    return bool(_SECRET_NAME_PATTERN.search(snake_case_name))


def _find_secrets(value: Any, name: str) -> Iterator[str]:
    """Yield each password or access token that is detected in `value`, as a string.

    `name` is the key under which `value` is stored, or "" if there is none. Mappings, lists and
    tuples are searched recursively.
    """
    if isinstance(value, Mapping):
        is_secret_mapping = _is_secret(name, value)
        for key, item in value.items():
            item_name = name if is_secret_mapping else _get_item_name(name, key)
            yield from _find_secrets(item, item_name)
    elif isinstance(value, list | tuple):
        # In a list of command-line arguments, an option such as --password names the next item.
        for previous_item, item in pairwise(["", *value]):
            is_option = isinstance(previous_item, str) and previous_item.startswith("--")
            option_name = previous_item if is_option else ""
            yield from _find_secrets(item, option_name if _is_secret(option_name, item) else name)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        text = str(value)
        if _is_secret(name, value):
            yield text
        yield from (text[start:end] for start, end in _find_secret_spans(text))


@lru_cache(maxsize=1)
def _find_environment_secrets(variables: tuple[tuple[bytes, bytes], ...]) -> list[str]:
    """Return the passwords and tokens in `variables`, the environment's (name, value) pairs.

    The variable `PWD` is ignored, because it holds the working directory. A secret with fewer than
    `_MIN_ENVIRONMENT_SECRET_LENGTH` characters is omitted.
    """
    environment = {
        os.fsdecode(name): os.fsdecode(value) for name, value in variables if name != b"PWD"
    }
    secrets = _find_secrets(environment, "")
    return [secret for secret in secrets if len(secret) >= _MIN_ENVIRONMENT_SECRET_LENGTH]


def _find_secret_spans(text: str, data_names: Collection[str] = ()) -> Iterator[tuple[int, int]]:
    """Yield the (start, end) character offsets of each password or token detected in `text`.

    Regular expressions detect credentials in URIs, known token formats, options such as
    `--password`, and assignments such as `token=abc`. The spans are unsorted and may overlap.
    `data_names` are the names of the dataset's columns and classes, and an assignment to such a
    name is not treated as a secret.
    """
    for pattern in (
        _URI_PASSWORD_PATTERN,
        _URI_USER_PATTERN,
        _LOGIN_PASSWORD_PATTERN,
        _TOKEN_PATTERN,
        _SPACE_SEPARATED_SECRET_PATTERN,
    ):
        yield from (match.span(match.lastindex or 0) for match in pattern.finditer(text))
    for match in _ASSIGNMENT_PATTERN.finditer(text):
        if match["name"] not in data_names and _is_secret(match["name"], match["value"]):
            start, end = match.span("value")
            quote_length = int(match["value"][0] in "\"'")
            yield start + quote_length, end - quote_length


def _is_absolute_path(text: str) -> bool:
    """Return whether `text` appears to be an absolute file system path.

    `text` must start with `/NAME/`, where NAME is an existing top-level directory or is in
    `_ROOT_DIRECTORY_NAMES`. The result is therefore False for a class name such as /m/01g317 or a
    URL route such as /v1/predict.
    """
    match = re.match(r"/([^/\0]{1,255})/", text)
    if match is None:
        return False
    return match[1] in _ROOT_DIRECTORY_NAMES or Path(match[0]).is_dir()


def _redact_text(text: str, secrets: list[str], data_names: Collection[str] = ()) -> str:
    """Return `text` with secrets replaced by `REDACTED` and absolute paths shortened.

    The secrets are those that `_find_secret_spans` detects, and each whole-word occurrence of a
    string in `secrets`. `data_names` are the names of the dataset's columns and classes, which do
    not mark a secret in text of the form `name=value`.
    """
    fragments = []
    offset = 0
    for start, end in sorted(_find_secret_spans(text, data_names)):
        if start >= offset:
            fragments += [text[offset:start], REDACTED]
        offset = max(offset, end)
    text = "".join([*fragments, text[offset:]])
    for secret in secrets:
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", REDACTED, text)
    if "/" not in text:
        return text
    # The working directory is removed first: it may contain spaces, where _PATH_PATTERN stops.
    if Path.cwd().name:
        text = re.sub(rf"(?<![\w.]){re.escape(str(Path.cwd()))}/", "", text)
    return _PATH_PATTERN.sub(_redact_path_match, text)


def _redact_path_match(match: re.Match[str]) -> str:
    return redact_path(match[0]) if _is_absolute_path(match[0]) else match[0]
