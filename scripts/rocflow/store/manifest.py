"""The manifest of a version, its JSON serialisation, and the ids derived from its inputs."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from rocflow.hashing import hash_json
from rocflow.records import Estimate, Finding, PartId, ScoreLayout
from rocflow.store.log_file import FORMAT, check_format

# Everything that determines a result, as {group: {name: value or digest}}.
# The groups are data, split, model, settings, rocflow and library.
VersionInputs = dict[str, dict[str, Any]]
# What identifies a case across versions: the id column, or the row's input values.
CaseSource = Literal["id", "x"]

_VERSION_ID_LENGTH = 12
_ESTIMATE_KEYS = ("value", "se", "low", "high")
# The JSON key of each `Manifest` field that is not stored under its own name.
_STORED_KEYS_BY_FIELD = {
    "version_inputs": "ingredients",
    "runtime_info": "ran",
    "layout": "reading",
}


@dataclass(frozen=True)
class StoredPart:
    """The consecutive rows of a version's arrays that belong to one fold and seed."""

    id: PartId
    rows: int  # the row count
    thresholds: tuple[float, ...] | None


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The metadata of a stored version, as held in its manifest.json.

    Field names are the stored JSON keys, except for those in `_STORED_KEYS_BY_FIELD`. A field that
    older formats lack must have a default.
    """

    format: int = FORMAT
    dataset: str
    model: str
    version: str
    series: str | None  # the config's name for the file pattern or grid that the model belongs to
    step: int | float | None = None  # the `step` argument of `rocflow.log`
    created: str  # ISO 8601, UTC
    version_inputs: VersionInputs  # with secrets and absolute paths redacted
    inputs_key: str  # equal for versions that differ only in rocflow's source code
    validation_key: str  # equal for versions with the same row indices and labels
    rows: int  # the count of distinct validation rows, however many parts contain each
    positives: int | None = None  # the count of positive rows; None unless there are two classes
    groups: int | None = None  # the count of distinct groups
    dataset_rows: int  # the row count of the dataset before it was split
    cases_from: CaseSource | None = None  # what the digests in cases.npy are computed from
    input_schema: dict[str, Any] | None = None  # from `build_input_schema`; None if not recorded
    parts: tuple[StoredPart, ...]
    slices: dict[str, tuple[str, ...]]  # the categories of each slice column
    chosen: dict[str, Any] | None = None  # {"on": dataset, "member": name, "thresholds": ...}
    headline: dict[str, Estimate]  # by metric name
    unseen: Estimate | None  # the headline AUC of the slice leak=unseen; None if there is no leak
    findings: tuple[Finding, ...]
    inputs: dict[str, str]  # the SHA-256 of each input file, by path
    outputs: dict[str, str]  # the SHA-256 of each other file of the version, by file name
    text_columns: dict[str, list[str]] = field(default_factory=dict)  # by table name
    runtime_info: dict[str, Any]  # such as the inference engine and the device
    libraries: dict[str, str]  # the version of each library that was used
    git_commit: str | None
    timings: dict[str, float]  # seconds, by workflow step
    scoring: dict[str, Any]  # what the workflow needs to reuse the stored scores
    layout: ScoreLayout

    @property
    def is_weighted(self) -> bool:
        """Whether the validation rows have sampling weights."""
        return "weights.npy" in self.outputs

    @property
    def params(self) -> dict[str, Any]:
        """A copy of the model's `params`, or an empty dictionary if it has none."""
        return dict(self.version_inputs.get("model", {}).get("params") or {})

    @property
    def chosen_member(self) -> str | None:
        """The name of the series member that was selected on the `evaluation.choose_on` dataset.

        The value is None if this version is not the result of such a selection.
        """
        return self.chosen.get("member") if self.chosen else None


def compute_version_id(version_inputs: VersionInputs) -> str:
    """Return the version id: the first 12 hexadecimal digits of the hash of `version_inputs`."""
    return hash_json(version_inputs)[:_VERSION_ID_LENGTH]


def compute_inputs_key(version_inputs: VersionInputs) -> str:
    """Return a hash, of 12 hexadecimal characters, of `version_inputs` without the key `rocflow`.

    That key identifies rocflow's own source code, so versions that differ only in that code have
    the same hash.
    """
    external_inputs = {
        group: values for group, values in version_inputs.items() if group != "rocflow"
    }
    return compute_version_id(external_inputs)


def compare_version_inputs(
    old_inputs: VersionInputs, new_inputs: VersionInputs
) -> dict[str, dict[str, tuple[Any, Any]]]:
    """Return the version inputs whose values differ between `old_inputs` and `new_inputs`.

    Both arguments have the form {section: {name: value}}, with sections such as `model` and
    `settings`. The result has the form {section: {name: (old value, new value)}}. An absent input
    is treated as having the value None.
    """
    differences: dict[str, dict[str, tuple[Any, Any]]] = {}
    for group in new_inputs | old_inputs:
        old_values = old_inputs.get(group, {})
        new_values = new_inputs.get(group, {})
        for name in new_values | old_values:
            old_value = old_values.get(name)
            new_value = new_values.get(name)
            if old_value != new_value:
                differences.setdefault(group, {})[name] = (old_value, new_value)
    return differences


def serialize_estimate(estimate: Estimate) -> dict[str, float | None]:
    """Return `estimate` as a JSON object, with None for NaN."""
    values = {key: float(getattr(estimate, key)) for key in _ESTIMATE_KEYS}
    return {key: None if math.isnan(value) else value for key, value in values.items()}


def deserialize_estimate(fields: Mapping[str, float | None]) -> Estimate:
    """Convert `fields`, a JSON object from `serialize_estimate`, back to an `Estimate`.

    Each None in `fields` becomes NaN.
    """
    values = (fields[key] for key in _ESTIMATE_KEYS)
    return Estimate(*(math.nan if value is None else value for value in values))


def convert_lists_to_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `fields` with each top-level list value converted to a tuple."""
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
    }


def serialize_manifest(manifest: Manifest) -> bytes:
    """Return the content of manifest.json for `manifest`, including its checksum."""
    fields = asdict(manifest) | {
        "parts": [asdict(part) | {"id": part.id._asdict()} for part in manifest.parts],
        "headline": {name: serialize_estimate(value) for name, value in manifest.headline.items()},
        "unseen": serialize_estimate(manifest.unseen) if manifest.unseen else None,
    }
    document = {_STORED_KEYS_BY_FIELD.get(name, name): value for name, value in fields.items()}
    # The checksum must be of the values that a reader gets, such as string keys for integer keys.
    document = json.loads(json.dumps(document))
    document["checksum"] = hash_json(document)
    return json.dumps(document, indent=2, ensure_ascii=False).encode(errors="backslashreplace")


def read_manifest_document(path: Path) -> dict[str, Any]:
    """Return the parsed JSON of the manifest at `path`, after verifying and removing its checksum.

    Raises NewerFormatError if the file has a newer storage format than this release supports.
    Raises ValueError, KeyError or TypeError if the file is corrupt or was edited.
    """
    document: dict[str, Any] = json.loads(path.read_bytes())
    check_format(path, document["format"])
    if document.pop("checksum") != hash_json(document):
        raise ValueError(
            f"The checksum in {path} does not match the file's content, so the file was edited or"
            " corrupted.\nRestore the file from a backup."
        )
    return document


def deserialize_manifest(document: Mapping[str, Any]) -> Manifest:
    """Convert `document`, the JSON of a manifest without its checksum, to a `Manifest`."""
    fields = dict(document)
    for field_name, stored_key in _STORED_KEYS_BY_FIELD.items():
        fields[field_name] = fields.pop(stored_key)
    fields["layout"] = ScoreLayout(**convert_lists_to_tuples(fields["layout"]))
    fields["parts"] = tuple(
        StoredPart(PartId(**part["id"]), part["rows"], part["thresholds"])
        for part in map(convert_lists_to_tuples, fields["parts"])
    )
    fields["slices"] = convert_lists_to_tuples(fields["slices"])
    fields["headline"] = {
        name: deserialize_estimate(value) for name, value in fields["headline"].items()
    }
    if fields["unseen"]:
        fields["unseen"] = deserialize_estimate(fields["unseen"])
    fields["findings"] = tuple(Finding(**finding) for finding in fields["findings"])
    return Manifest(**fields)
