"""Parsing of a YAML config into Python containers, with line numbers and unconverted scalars.

Scalars stay strings so that the schema determines their types. PyYAML's default YAML 1.1 resolver
would turn the class name `no` into False, and leave the learning rate `1e-4` a string.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rocflow.errors import InputError

MAX_CONFIG_BYTES = 500_000
MAX_NODE_COUNT = 200_000  # with every alias expanded

KeyPath = tuple[Any, ...]  # the mapping keys and list indices that lead from the root to a value
ValidationIssue = tuple[KeyPath, str]  # the message has no final full stop

QUOTE_PLACEHOLDERS_HINT = (
    'Put quotes around a value that contains {fold} or {seed}, as in "fold{fold}.pt"'
)
_SYNTAX_HINT = "Indent with spaces, and quote a value that starts with * or contains ': '"

_UNTYPED_MODEL_KEYS = ("params", "grid", "resources", "meta")  # their values may have any type
_NULL_LITERALS = ("", "~", "null", "Null", "NULL")
# The patterns and converters of the YAML 1.2 core schema, for the values of untyped keys.
_CORE_SCHEMA_RESOLVERS: tuple[tuple[str, Callable[[str], Any]], ...] = (
    ("true|True|TRUE|false|False|FALSE", lambda literal: literal.lower() == "true"),
    (r"[-+]?[0-9]{1,400}", int),
    (r"0o[0-7]+|0x[0-9a-fA-F]+", lambda literal: int(literal, 0)),
    (r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?", float),
    (r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)", lambda literal: float(literal.replace(".", ""))),
)


@dataclass
class ConfigDocument:
    """Unvalidated config data, with the line number of each key if it came from a file."""

    data: Any = None
    path: Path | None = None  # None for a dictionary passed from Python
    line_numbers: dict[KeyPath, int] = field(default_factory=dict)
    duplicate_keys: list[KeyPath] = field(default_factory=list)

    def get_line_number(self, key_path: KeyPath) -> int:
        """Return the 1-based line of the key or list item `key_path` in the config file.

        If `key_path` has no recorded line, the line of the nearest enclosing key is returned, or
        else 1.
        """
        if key_path in self.line_numbers:
            return self.line_numbers[key_path]
        return self.get_line_number(key_path[:-1]) if key_path else 1


def read_document(path: Path) -> ConfigDocument:
    """Parse the YAML file at `path`, and return the unvalidated data and each key's line number.

    Raises InputError if the file is missing, is not valid UTF-8 YAML, is larger than
    `MAX_CONFIG_BYTES`, or has more than `MAX_NODE_COUNT` values after its aliases are expanded.
    """
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise InputError(
            f"{path} {problem}.\nCheck the config's path, or create one with: rocflow init"
        )
    size_bytes = path.stat().st_size
    if size_bytes > MAX_CONFIG_BYTES:
        raise InputError(
            f"{path} has {size_bytes:,} bytes, which is over the limit of {MAX_CONFIG_BYTES:,} for"
            " a config.\nCheck that this is the intended file. To shorten a config, replace similar"
            " models with one model that has a `grid`, or a glob pattern in `file`."
        )
    converter = _NodeConverter(path)
    try:
        root_node = yaml.compose(path.read_bytes(), Loader=yaml.BaseLoader)
        if root_node:
            converter.document.data = converter.convert_node(root_node, ())
    except yaml.MarkedYAMLError as error:
        raise _build_syntax_error(path, error) from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}).\nSave it as UTF-8.") from None
    except RecursionError:
        raise InputError(
            f"{path} is nested too deeply to be parsed.\nReduce the nesting of lists and mappings."
        ) from None
    return converter.document


def _build_syntax_error(path: Path, error: yaml.MarkedYAMLError) -> InputError:
    """Return the InputError for the YAML `error`, with its line numbers and a likely fix."""
    lines = path.read_bytes().splitlines()
    descriptions = []
    offending_text = b""
    for mark, message in (error.problem_mark, error.problem), (error.context_mark, error.context):
        if mark is None:
            continue
        if message:
            descriptions.append(f"line {mark.line + 1}: {message}")
        if mark.line < len(lines):
            offending_text += lines[mark.line]
    has_placeholder = re.search(rb"\{(fold|seed)\}", offending_text)
    hint = QUOTE_PLACEHOLDERS_HINT if has_placeholder else _SYNTAX_HINT
    return InputError(f"{path}, {', '.join(descriptions)}.\n{hint}.")


def _is_untyped(key_path: KeyPath) -> bool:
    """Return whether `key_path` is at or below a model's `params`, `grid`, `resources` or `meta`.

    The schema declares no types for the values of these keys, so YAML's own typing rules apply.
    """
    return len(key_path) > 2 and key_path[0] == "models" and key_path[2] in _UNTYPED_MODEL_KEYS


class _NodeConverter:
    """A converter of YAML nodes to Python values, which records line numbers in `document`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.document = ConfigDocument(path=path)
        self.remaining_node_count = MAX_NODE_COUNT
        self.enclosing_nodes: set[yaml.Node] = set()  # the lists and mappings being converted

    def convert_node(self, node: yaml.Node, key_path: KeyPath) -> Any:
        """Convert the YAML `node` recursively to a dictionary, a list or a scalar.

        `key_path` is the sequence of keys and list indices from the document's root to `node`. The
        line number of `node` is recorded in `self.document`. Raises InputError if `node` contains
        an alias to itself, or once more than `MAX_NODE_COUNT` nodes have been converted.
        """
        self.remaining_node_count -= 1
        if self.remaining_node_count < 0:
            raise InputError(
                f"{self.path} is over the limit of {MAX_NODE_COUNT:,} values when its YAML aliases"
                " are expanded.\nUse fewer nested aliases, or shorter lists."
            )
        self.document.line_numbers.setdefault(key_path, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            # A list item is a name, so that a class may be called `null`.
            is_nullable = not key_path or isinstance(key_path[-1], str)
            return self.convert_scalar(node, _is_untyped(key_path), is_nullable)
        if node in self.enclosing_nodes:
            raise InputError(
                f"{self.path}, line {node.start_mark.line + 1}: this value refers to itself through"
                " a YAML alias.\nRemove the alias (*name) from the value that defines its anchor"
                " (&name)."
            )
        self.enclosing_nodes.add(node)
        try:
            if isinstance(node, yaml.MappingNode):
                return self.convert_mapping(node, key_path)
            return [
                self.convert_node(item, (*key_path, index)) for index, item in enumerate(node.value)
            ]
        finally:
            self.enclosing_nodes.remove(node)

    def convert_scalar(self, node: yaml.ScalarNode, is_untyped: bool, is_nullable: bool) -> Any:
        """Return the Python value of the YAML scalar `node`, which by default is a string.

        A quoted scalar is always a string. If `is_nullable` is true, an unquoted `null`, `~` or
        empty value becomes None. `is_untyped` means that the config schema declares no type for the
        value; unquoted nulls, booleans and numbers are then all converted by the rules of YAML 1.2.
        """
        if node.style is not None:  # quoted, or a block scalar
            return node.value
        if node.value in _NULL_LITERALS and (is_untyped or is_nullable):
            return None
        if is_untyped:
            for pattern, convert in _CORE_SCHEMA_RESOLVERS:
                if re.fullmatch(pattern, node.value):
                    return convert(node.value)
        return node.value

    def convert_mapping(self, node: yaml.MappingNode, key_path: KeyPath) -> dict[Any, Any]:
        """Convert `node`, which is at `key_path`, to a dictionary, applying `<<` merge keys.

        Line numbers and duplicate keys are recorded in `self.document`. Raises
        `yaml.MarkedYAMLError` if a key is not a scalar.
        """
        explicit_items: dict[Any, Any] = {}
        merged_items: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(
                    problem="a key must be a scalar, not a list or a mapping",
                    problem_mark=key_node.start_mark,
                )
            if key_node.value == "<<":
                for base_node in _list_merged_nodes(value_node):
                    merged_items = self.convert_node(base_node, key_path) | merged_items
                continue
            key = self.convert_scalar(key_node, _is_untyped(key_path), is_nullable=False)
            if key in explicit_items:
                self.document.duplicate_keys.append((*key_path, key))
            self.document.line_numbers[*key_path, key] = key_node.start_mark.line + 1
            explicit_items[key] = self.convert_node(value_node, (*key_path, key))
        return merged_items | explicit_items


def _list_merged_nodes(value_node: yaml.Node) -> list[yaml.Node]:
    """Return the mapping nodes in `value_node`, the value of a `<<` merge key.

    Raises `yaml.MarkedYAMLError` unless `value_node` is a mapping or a list of mappings.
    """
    is_list = isinstance(value_node, yaml.SequenceNode)
    base_nodes: list[yaml.Node] = value_node.value if is_list else [value_node]
    for base_node in base_nodes:
        if not isinstance(base_node, yaml.MappingNode):
            raise yaml.MarkedYAMLError(
                problem="the merge key << requires a mapping or a list of mappings",
                problem_mark=base_node.start_mark,
            )
    return base_nodes
