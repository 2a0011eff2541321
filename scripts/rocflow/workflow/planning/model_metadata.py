"""Loads a model's `meta`, which the config gives inline or as a YAML or JSON file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from rocflow.config.schema import ModelConfig
from rocflow.errors import InputError
from rocflow.io.files import check_input_file, translate_parse_errors


def load_model_metadata(model: ModelConfig) -> Mapping[str, Any]:
    """Return the `meta` mapping of `model`, reading it from a file if `meta` is a path.

    Raise InputError if that file is missing, is not YAML or JSON, or does not contain a mapping.
    """
    if not isinstance(model.meta, Path):
        return model.meta
    check_input_file(model.meta)
    with translate_parse_errors(model.meta, "YAML or JSON"):
        metadata = yaml.load(model.meta.read_bytes(), _MetadataLoader)
    if not isinstance(metadata, dict):
        raise InputError(
            f"{model.meta}, which a model's `meta` names, does not contain a mapping.\n"
            "Write one key and value on each line, such as `lr: 0.01`."
        )
    return metadata


class _MetadataLoader(yaml.SafeLoader):
    """A safe YAML loader that ignores the Python type tags that training libraries write."""

    def construct_untagged(self, tag_suffix: str, node: yaml.Node) -> Any:
        """Convert a YAML `node` that has a `!!python/` tag to a plain dict, list or string.

        `tag_suffix` is the text of the tag after `!!python/`. For an empty scalar, that text is
        returned, without any "name:" prefix.
        """
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return node.value or tag_suffix.removeprefix("name:")


_MetadataLoader.add_multi_constructor(
    "tag:yaml.org,2002:python/", _MetadataLoader.construct_untagged
)
# JSON and YAML 1.2 write floats such as 1e-05, which PyYAML would otherwise parse as strings.
_MetadataLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[0-9.]*[0-9]\.?[eE][-+]?[0-9]+$"), "-+.0123456789"
)
