"""Tests of docs/keys.md and the JSON Schema, which are generated from the config schema."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from rocflow.config.load import load_config
from rocflow.config.manual import JSON_SCHEMA, SECTION_HEADINGS, generate_files

REPOSITORY_ROOT = Path(__file__).parents[3]
SCHEMA = json.loads(JSON_SCHEMA.read_text())
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)


def test_generated_files_are_current_and_cover_every_section():
    for path, content in generate_files().items():
        assert (REPOSITORY_ROOT / path).read_text() == content, (
            "run: python -m rocflow.config.manual"
        )
    assert {section.__name__ for section in SECTION_HEADINGS} == {"Config", *SCHEMA["$defs"]}
    VALIDATOR.check_schema(SCHEMA)


@pytest.mark.parametrize(
    "path",
    [REPOSITORY_ROOT / "config.yaml", *REPOSITORY_ROOT.glob("examples/*/config.yaml")],
    ids=lambda path: path.parent.name,
)
def test_example_configs_pass_loader_and_json_schema(path):
    load_config(path)
    VALIDATOR.validate(yaml.safe_load(path.read_text()))


def test_documented_configs_pass_json_schema():
    blocks = re.findall(
        r"```yaml\n(.*?)```", (REPOSITORY_ROOT / "docs/configuration.md").read_text(), re.S
    )
    assert blocks
    for block in blocks:
        VALIDATOR.validate({"datasets": {}, "models": {}} | yaml.safe_load(block))


@pytest.mark.parametrize(
    "dataset",
    [
        {"y": "y.npy"},
        {"y": "y.npy", "split": "none", "postive": 1},
        {"y": {"file": "t.csv", "colum": "y"}, "split": "none"},
        {"y": "y.npy", "split": {"folds": 5, "seed": "one"}},
        {"y": "y.npy", "split": "none", "aggregate": "median"},
    ],
)
def test_json_schema_rejects_invalid_dataset(dataset):
    assert not VALIDATOR.is_valid({"datasets": {"d": dataset}, "models": {}})
