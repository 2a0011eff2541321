"""Makes docs/keys.md and the JSON Schema for editors from the schema.

Run `python -m rocflow.config.manual` at the top of the repository after changing a key.
"""

import ast
import inspect
import itertools
import json
from pathlib import Path
from typing import Any

from rocflow.config.load import get_type_adapter
from rocflow.config.schema import (
    ArrayConfig,
    Config,
    DatasetConfig,
    EvaluationConfig,
    GateConfig,
    ModelConfig,
    PreprocessConfig,
    ReportConfig,
    SplitConfig,
    TableConfig,
    TrackingConfig,
    TrainingDataConfig,
)
from rocflow.stats.settings import OperatingPoint, UserMetric

JSON_SCHEMA = Path(__file__).with_name("config.schema.json")
KEYS_PAGE_PATH = Path("docs/keys.md")

SECTION_HEADINGS: dict[type, str] = {
    Config: "The top level",
    DatasetConfig: "A dataset",
    SplitConfig: "split",
    TrainingDataConfig: "split.train",
    TableConfig: "table",
    ArrayConfig: "An array",
    ModelConfig: "A model",
    PreprocessConfig: "preprocess",
    EvaluationConfig: "evaluation",
    OperatingPoint: "An operating point",
    UserMetric: "Your own metric",
    GateConfig: "A gate",
    ReportConfig: "report",
    TrackingConfig: "tracking",
}
TYPE_NAMES = {
    "string": "text",
    "integer": "whole number",
    "number": "number",
    "boolean": "true or false",
}
INTRODUCTION = """\
<!-- Made by `python -m rocflow.config.manual`. Edit scripts/rocflow/config/schema.py instead. -->

# Keys

Every key of `config.yaml`. [Configuration](configuration.md) and [Models](models.md) show how they
work together.

An editor with a YAML language server completes and checks these keys if the config starts with
`# yaml-language-server: $schema=PATH`. This command prints the path:

```
python -c "from rocflow.config.manual import JSON_SCHEMA; print(JSON_SCHEMA)"
```
"""


def _extract_field_docstrings(section_type: type) -> dict[str, str]:
    """The docstring under each field. Pydantic's own reading misses those that are inherited."""
    found: dict[str, str] = {}
    for base in section_type.__mro__[:-1]:
        (definition,) = ast.parse(inspect.getsource(base)).body
        assert isinstance(definition, ast.ClassDef)
        for field, after in itertools.pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                name = ast.unparse(field.target).rstrip("_")
                found.setdefault(name, " ".join(ast.literal_eval(after.value).split()))
    return found


def build_json_schema() -> dict[str, Any]:
    sections = get_type_adapter(Config).json_schema()["$defs"]
    for section in SECTION_HEADINGS:
        keys = sections[section.__name__]["properties"]
        for name, description in _extract_field_docstrings(section).items():
            key = keys[name] = keys.pop(name) | {"description": description}  # own keys go first
            key.pop("title", None)
            if "default" in key and isinstance(key["default"], dict | list | None):
                del key["default"]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **sections.pop("Config"),
        "$defs": sections,
    }


def _list_accepted_types(property_schema: dict[str, Any]) -> list[str]:
    """In words, what a key takes. Its description names the shorthands."""
    if choices := property_schema.get("anyOf") or property_schema.get("oneOf"):
        own = [choice for choice in choices if not isinstance(choice.get("type"), list)]
        return [form for choice in own for form in _list_accepted_types(choice)]
    if "$ref" in property_schema:
        headings = {
            f"#/$defs/{section.__name__}": text for section, text in SECTION_HEADINGS.items()
        }
        heading = headings[property_schema["$ref"]]
        anchor = heading.lower().replace(" ", "-").replace(".", "")
        return [f"[{heading[0].lower()}{heading[1:]}](#{anchor})"]
    if "enum" in property_schema or "const" in property_schema:
        return [f"`{value}`" for value in property_schema.get("enum") or [property_schema["const"]]]
    if property_schema.get("type") in ("array", "object"):
        inner = property_schema.get("items") or property_schema.get("additionalProperties")
        links = (
            [form for form in _list_accepted_types(inner) if "[" in form]
            if isinstance(inner, dict)
            else []
        )
        kind = "list" if property_schema["type"] == "array" else "mapping"
        return [f"{kind}, each {links[0]}" if links else kind]
    if property_schema.get("format") == "path":
        return ["path"]
    return (
        [TYPE_NAMES[property_schema["type"]]] if property_schema.get("type") in TYPE_NAMES else []
    )


def _format_default(name: str, section_schema: dict[str, Any]) -> str:
    if name in section_schema.get("required", ()):
        return "required"
    value = section_schema["properties"][name].get("default")
    return "" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def render_keys_page(schema: dict[str, Any]) -> str:
    sections, lines = {"Config": schema, **schema["$defs"]}, [INTRODUCTION]
    for kind, heading in SECTION_HEADINGS.items():
        section = sections[kind.__name__]
        lines += [f"## {heading}", "", " ".join(section["description"].split()), ""]
        lines += ["| Key | Value | Default | Meaning |", "|---|---|---|---|"]
        for name, key in section["properties"].items():
            cells = [
                f"`{name}`",
                ", ".join(_list_accepted_types(key)),
                _format_default(name, section),
            ]
            lines.append(f"| {' | '.join(cells)} | {key['description']} |")
        lines.append("")
    return "\n".join(lines)


def generate_files() -> dict[Path, str]:
    schema = build_json_schema()
    return {
        JSON_SCHEMA: json.dumps(schema, indent=1) + "\n",
        KEYS_PAGE_PATH: render_keys_page(schema),
    }


if __name__ == "__main__":
    for path, content in generate_files().items():
        path.write_text(content, encoding="utf-8")
