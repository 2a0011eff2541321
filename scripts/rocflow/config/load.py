"""Loading and validation of the config. All issues are reported together in one InputError."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Union, get_args, get_origin

from rocflow.config.conflicts import find_conflicts
from rocflow.config.document import ConfigDocument, KeyPath, ValidationIssue, read_document
from rocflow.config.field_types import UNION_TAGS
from rocflow.config.references import format_suggestion, iter_reference_issues
from rocflow.config.schema import SPLIT_EXAMPLES, Config, KeywordConfig, StoreConfig
from rocflow.errors import InputError, combine_messages

if TYPE_CHECKING:
    from pydantic import TypeAdapter
    from pydantic_core import ErrorDetails

DEFAULT_CONFIG_PATH = Path("config.yaml")

_EXPECTED_BY_ERROR_TYPE = {
    "dataclass_type": "a mapping of keys to values",
    "dict_type": "a mapping of names to values",
    "tuple_type": "a list, such as [a, b]",
    "string_type": "a string",
    "float_parsing": "a number",
    "float_type": "a number",
    "int_parsing": "an integer",
    "int_type": "an integer",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
}
_MISSING_KEY_MESSAGES = {
    "split": (
        "missing required key. It has no default, because a wrong split would evaluate a model on"
        f" its training rows.\nUse {SPLIT_EXAMPLES}"
    )
}


def load_config(path: Path) -> Config:
    """Read and validate the YAML config at `path`, and return it as a `Config`.

    Raises one InputError that lists the problems found. Conflicts between sections are checked only
    if there is no other problem.
    """
    return _validate_config(read_document(path))


def read_config(path: str | Path) -> dict[str, Any]:
    """Read a config file as a dictionary, for the `config:` directive of a Snakemake module.

    Unlike Snakemake's `configfile:`, it keeps names as written: the class `no` does not become
    False. The keys are validated later, when the workflow runs.

    Parameters
    ----------
    path : str or pathlib.Path
        The YAML file.

    Returns
    -------
    dict
        The content of the file. Scalars are strings or None, except under a model's `params`,
        `grid`, `resources` and `meta`, where they have their YAML 1.2 types.

    Raises
    ------
    InputError
        If the file is missing, is not a valid YAML mapping, or has a duplicate key.
    """
    document = read_document(Path(path))
    issues = _find_duplicate_key_issues(document)
    if not isinstance(document.data, dict):
        issues.append(((), "expected a mapping of keys to values at the top level"))
    if issues:
        raise _build_config_error(document, issues)
    return dict(document.data)


def parse_config(mapping: Mapping[str, Any]) -> Config:
    """Validate `mapping`, which has the keys of config.yaml, and return it as a `Config`.

    Raises InputError listing the invalid or conflicting keys.
    """
    return _validate_config(ConfigDocument(dict(mapping)))


def _validate_config(document: ConfigDocument) -> Config:
    config = _validate_section(Config, document, list(iter_reference_issues(document.data)))
    issues = find_conflicts(config)
    if issues:
        raise _build_config_error(document, issues)
    return config


def parse_keywords(mapping: Mapping[str, Any]) -> KeywordConfig:
    """Validate the keyword arguments of a public function such as `rocflow.evaluate`.

    `mapping` holds the arguments other than arrays, by name. An argument that is None takes its
    default. Returns the arguments as a `KeywordConfig`, or raises InputError listing the unknown
    names and invalid values.
    """
    valid_keys = _get_field_types(KeywordConfig)
    if all(value is None and key in valid_keys for key, value in mapping.items()):
        return KeywordConfig()  # avoids importing pydantic
    return _validate_section(KeywordConfig, ConfigDocument(dict(mapping)), [])


def load_store_config(path: Path | None) -> StoreConfig:
    """Load only the `results` and `gates` keys of the config file at `path`.

    The commands that read stored results need no other keys. If `path` is None, config.yaml in the
    working directory is read, and the defaults are returned if that file does not exist. Raises
    InputError if the file cannot be read or parsed, or if either key is invalid.
    """
    if path is None and not DEFAULT_CONFIG_PATH.exists():
        return StoreConfig()
    document = read_document(path or DEFAULT_CONFIG_PATH)
    if isinstance(document.data, dict):
        document.data = {key: document.data.get(key) for key in _get_field_types(StoreConfig)}
    return _validate_section(StoreConfig, document, [])


@functools.cache
def get_type_adapter(section_type: type) -> TypeAdapter[list[Any]]:
    """Return a cached pydantic validator for a list of instances of the dataclass `section_type`.

    The validator rejects unknown keys and non-finite numbers. The list wrapper is needed because
    pydantic's `TypeAdapter` accepts no `config` argument for a bare dataclass.
    """
    from pydantic import ConfigDict, TypeAdapter

    pydantic_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        alias_generator=lambda name: name.rstrip("_"),
    )
    return TypeAdapter(list[section_type], config=pydantic_config)  # type: ignore[valid-type]


def _validate_section[Section](
    section_type: type[Section], document: ConfigDocument, earlier_issues: list[ValidationIssue]
) -> Section:
    """Validate `document.data`, and return it as an instance of the dataclass `section_type`.

    `earlier_issues` are (key path, message) pairs that the caller has already found. If there are
    earlier issues, duplicate keys or invalid values, raises one InputError that reports them
    together.
    """
    from pydantic import ValidationError

    hashable_type: type = section_type
    issues = earlier_issues + _find_duplicate_key_issues(document)
    data = _drop_null_keys(document.data, section_type)
    try:
        (section,) = get_type_adapter(hashable_type).validate_python([data])
    except ValidationError as error:
        # An earlier issue at a key also explains any type error at or below that key.
        reported_paths = {key_path for key_path, _ in issues}
        for key_path, message in _iter_pydantic_issues(section_type, error.errors()):
            prefixes = (key_path[:depth] for depth in range(len(key_path) + 1))
            if reported_paths.isdisjoint(prefixes):
                issues.append((key_path, message))
    if issues:
        raise _build_config_error(document, issues)
    return section  # type: ignore[no-any-return]


def _find_duplicate_key_issues(document: ConfigDocument) -> list[ValidationIssue]:
    return [
        (key_path, "duplicate key.\nRemove or rename one of its occurrences")
        for key_path in document.duplicate_keys
    ]


def _build_config_error(document: ConfigDocument, issues: list[ValidationIssue]) -> InputError:
    """Return one InputError that reports the (key path, message) pairs `issues`.

    Each message is prefixed with its dotted key. If `document` was read from a file, the prefix
    also has the path and the line number, and the messages are sorted by line.
    """
    messages = []
    for key_path, message in sorted(issues, key=lambda issue: document.get_line_number(issue[0])):
        prefix = ""
        if document.path:
            prefix += f"{document.path}, line {document.get_line_number(key_path)}: "
        dotted_key = ".".join(map(str, key_path))
        if dotted_key:
            prefix += f"{dotted_key}: "
        messages.append(f"{prefix}{message}.")
    return InputError(combine_messages(messages))


def _iter_pydantic_issues(
    section_type: type, errors: list[ErrorDetails]
) -> Iterator[ValidationIssue]:
    """Yield a (key path, message) pair for each config key that has one of the pydantic `errors`.

    `section_type` is the dataclass that was validated. Only the first error of each key is
    reported.
    """
    reported_paths = set()
    for error in errors:
        # The first item of the location is the index into the list that wraps the section.
        key_path, parent_type = _resolve_error_location(section_type, error["loc"][1:])
        if key_path not in reported_paths:  # each member of a union reports its own error
            reported_paths.add(key_path)
            yield key_path, _format_pydantic_error(error, key_path, parent_type)


def _format_pydantic_error(error: ErrorDetails, key_path: KeyPath, parent_type: Any) -> str:
    """Return a message for users that describes the pydantic `error` at the config key `key_path`.

    `parent_type` is the type that contains the key. For an unknown key, the fields of `parent_type`
    provide the suggested alternatives.
    """
    match error["type"]:
        case "unexpected_keyword_argument":
            valid_keys = list(_get_field_types(parent_type))
            return "unknown key" + format_suggestion(str(key_path[-1]), valid_keys)
        case "missing":
            return _MISSING_KEY_MESSAGES.get(key_path[-1], "missing required key")
        case "value_error":
            return str(error["ctx"]["error"])
        case error_type:
            pydantic_wording = error["msg"].removeprefix("Input should be ")
            expected = _EXPECTED_BY_ERROR_TYPE.get(error_type, pydantic_wording)
            actual = "an empty value" if error["input"] is None else f"{error['input']!r:.60}"
            return f"expected {expected}, not {actual}"


def _resolve_error_location(section_type: type, location: KeyPath) -> tuple[KeyPath, Any]:
    """Convert the `location` of a pydantic error to the keys that the user wrote in the config.

    `section_type` is the dataclass that was validated. Returns the key path without the markers
    that pydantic inserts, such as union tags, and the type that contains the last key of that path.
    """
    key_path = tuple(key for key in location if key not in UNION_TAGS)
    parent_type = current_type = section_type
    for depth, key in enumerate(key_path):
        if key == "[key]" or not _is_container_type(current_type):
            return key_path[:depth], parent_type
        parent_type = current_type
        current_type = _get_child_type(current_type, key)
    return key_path, parent_type


def _get_field_types(section_type: Any) -> dict[str, Any]:
    """Return the type annotation of each field of the dataclass `section_type`, by config key.

    The config key is the field's name without a trailing underscore, so `class_` gives "class".
    """
    return {field.name.rstrip("_"): field.type for field in dataclasses.fields(section_type)}


def _is_container_type(annotation: Any) -> bool:
    return dataclasses.is_dataclass(annotation) or get_origin(annotation) in (dict, Mapping, tuple)


def _get_child_type(annotation: Any, key: Any) -> Any:
    """Return the container type of the item at `key` inside the type `annotation`, or None.

    A container is a dataclass, a tuple or a mapping. If the item's type is a union, the first
    container type in the union is returned. Returns None if `annotation` is not a container, or if
    the item cannot be a container.
    """
    if dataclasses.is_dataclass(annotation):
        child_type = _get_field_types(annotation).get(key)
    elif get_origin(annotation) is tuple:
        child_type = get_args(annotation)[0]
    elif _is_container_type(annotation):
        child_type = get_args(annotation)[1]
    else:
        return None
    return next(filter(_is_container_type, _flatten_union(child_type)), None)


def _flatten_union(annotation: Any) -> list[Any]:
    """Return the member types of `annotation`, with nested unions and `Annotated` unwrapped."""
    if get_origin(annotation) is Annotated:
        return _flatten_union(get_args(annotation)[0])
    if get_origin(annotation) is Union:
        return [member for argument in get_args(annotation) for member in _flatten_union(argument)]
    return [annotation]


def _drop_null_keys(data: Any, annotation: Any) -> Any:
    """Return the raw config `data` without the dataclass fields whose value is None.

    `annotation` is the type that `data` will be validated as, and nested values are processed
    recursively. A removed key takes its default, which helps when everything under a key is
    commented out. None values in free-form mappings, such as `params`, are kept.
    """
    if annotation is None:
        return data
    if isinstance(data, list):
        return [_drop_null_keys(item, _get_child_type(annotation, 0)) for item in data]
    if not isinstance(data, Mapping):
        return data
    schema_keys = _get_field_types(annotation) if dataclasses.is_dataclass(annotation) else {}
    return {
        key: _drop_null_keys(value, _get_child_type(annotation, key))
        for key, value in data.items()
        if value is not None or key not in schema_keys
    }
