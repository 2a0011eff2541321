"""Reads one stored version, and verifies its files against the digests in its manifest."""

import hashlib
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.errors import InputError
from rocflow.hashing import hash_file
from rocflow.records import NO_ESTIMATE, Estimate, Part, Table
from rocflow.stats.settings import MetricId, Settings, get_headline_id
from rocflow.stats.tables import find_estimate
from rocflow.store.arrays import unpack_parts
from rocflow.store.csv_tables import read_table
from rocflow.store.formats import migrate_manifest, migrate_table
from rocflow.store.log_file import NewerFormatError
from rocflow.store.manifest import Manifest, deserialize_manifest, read_manifest_document

MANIFEST_FILE_NAME = "manifest.json"
_TEXT_FILE_SUFFIXES = (".csv", ".json", ".svg")


@dataclass(frozen=True)
class Version:
    """An immutable stored evaluation of one model on one dataset.

    Each of its files is verified against the manifest when it is first read.
    """

    path: Path  # the directory RESULTS/DATASET/MODEL/VERSION
    manifest: Manifest
    _verified_file_names: set[str] = field(
        default_factory=set, init=False, repr=False, compare=False
    )

    @property
    def name(self) -> str:
        """The version's name in commands and messages, in the form DATASET/MODEL@VERSION."""
        return format_version_name(self.path)

    @property
    def key(self) -> tuple[str, str, str]:
        """The dataset, model and version id, which identify the version in the event log."""
        return self.manifest.dataset, self.manifest.model, self.manifest.version

    @property
    def model_key(self) -> tuple[str, str]:
        """The dataset name and the model name."""
        return self.manifest.dataset, self.manifest.model

    @property
    def table_names(self) -> list[str]:
        """The names of the version's CSV files, without the suffix."""
        return [name.removesuffix(".csv") for name in self.manifest.outputs if ".csv" in name]

    def load_table(self, name: str) -> Table:
        """Read the version's file `name`.csv, and return its columns in the current storage format.

        Raises InputError if the file is missing or does not match its digest in the manifest.
        """
        path = self.get_verified_path(f"{name}.csv")
        table = read_table(path, self.manifest.text_columns[name])
        return migrate_table(self.manifest, name, table)

    @cached_property
    def _metrics(self) -> Table:
        return self.load_table("metrics")

    def get_estimate(self, metric: MetricId) -> Estimate | None:
        """Return the stored estimate of `metric`, or None if the version has no such estimate.

        A headline estimate is taken from the manifest. Any other estimate is read from metrics.csv.
        """
        headline = self.manifest.headline
        if metric.metric in headline and metric == self.get_headline_id(metric.metric):
            return headline[metric.metric]
        return find_estimate(self._metrics, metric)

    def get_headline_id(self, metric: str) -> MetricId:
        """Return the id of the metrics.csv row that has the headline value of `metric`.

        That is the row of the positive class for a binary dataset, and otherwise the macro average.
        """
        return get_headline_id(metric, self.manifest.layout.positive_name)

    def get_headline_estimate(self, metric: str) -> Estimate:
        """Return the headline estimate of `metric`, or an all-NaN estimate if none is stored."""
        return self.get_estimate(self.get_headline_id(metric)) or NO_ESTIMATE

    def get_settings(self) -> Settings:
        """Return the evaluation settings with which the version was computed.

        Only `confidence`, `intervals`, `resamples` and `max_fpr` are read from the manifest. Every
        other field of `Settings` has its default value, as does any of these four that the manifest
        lacks.
        """
        stored_settings = self.manifest.version_inputs.get("settings", {})
        keys = ("confidence", "intervals", "resamples", "max_fpr")
        return Settings(**{key: stored_settings[key] for key in keys if key in stored_settings})

    def load_array(self, name: str) -> NDArray[Any]:
        """Return the array that is stored as `name`.npy, memory-mapped and read-only.

        Raises InputError if the file is missing or does not match its digest in the manifest.
        """
        return np.asarray(np.load(self.get_verified_path(f"{name}.npy"), mmap_mode="r"))

    def load_parts(self) -> list[Part]:
        """Return the stored labels and scores, as one `Part` for each fold and seed."""
        return unpack_parts(self.manifest, self.load_array)

    def get_verified_path(self, name: str) -> Path:
        """Return the path of the version's file `name`, after checking its SHA-256.

        Raises InputError if the file is missing or does not match the manifest.
        """
        if name not in self._verified_file_names:
            if cause := self._verify_file(name, hash_file):
                raise make_damaged_version_error(self.path, cause)
            self._verified_file_names.add(name)
        return self.path / name

    def find_integrity_errors(
        self, compute_digest: Callable[[Path], str] = hash_file
    ) -> Iterator[str]:
        """Yield a message for each file of the version that does not match the manifest.

        A file is reported if it is missing, was modified, or is not listed in the manifest.
        Unlisted hidden files are ignored. `compute_digest` must return the hexadecimal SHA-256 of
        the file at a path.
        """
        for file_name in self.manifest.outputs:
            if cause := self._verify_file(file_name, compute_digest):
                yield cause
        expected_names = {MANIFEST_FILE_NAME, *self.manifest.outputs}
        for path in sorted(self.path.iterdir()):
            if path.name not in expected_names and not path.name.startswith("."):
                yield f"{path.name} is not in the manifest"

    def _verify_file(self, file_name: str, compute_digest: Callable[[Path], str]) -> str | None:
        """Check the version's file `file_name` against its SHA-256 in the manifest.

        Returns a message if the file is missing or was changed, and otherwise None.
        `compute_digest` must return the hexadecimal SHA-256 of the file at a path. A CSV, JSON or
        SVG file is also accepted if it matches after converting CRLF line endings to LF.
        """
        path = self.path / file_name
        expected_digest = self.manifest.outputs[file_name]
        if not path.is_file():
            return f"{file_name} is missing"
        if compute_digest(path) == expected_digest:
            return None
        if path.suffix in _TEXT_FILE_SUFFIXES:  # Git's autocrlf may have changed the line endings.
            normalized_content = path.read_bytes().replace(b"\r\n", b"\n")
            if hashlib.sha256(normalized_content).hexdigest() == expected_digest:
                return None
        return f"{file_name} was changed"


def format_version_name(version_directory: Path) -> str:
    """Return the name DATASET/MODEL@VERSION of the version stored in `version_directory`."""
    model_directory = version_directory.parent
    return f"{model_directory.parent.name}/{model_directory.name}@{version_directory.name}"


def make_damaged_version_error(version_directory: Path, cause: str) -> InputError:
    """Return an InputError that says that the version in `version_directory` is damaged.

    `cause` describes the damage, as in "labels.npy is missing". The message ends with the `rocflow
    prune` command that deletes the version.
    """
    quoted_name = shlex.quote(format_version_name(version_directory))
    return InputError(
        f"{version_directory} is damaged: {cause}.\n"
        "Restore the directory from a backup, or remove it with:"
        f" rocflow prune {quoted_name} --yes"
    )


def open_version(version_directory: Path) -> Version:
    """Read the manifest in `version_directory`, and return the version.

    Raises InputError if the manifest is missing, was modified, belongs to another version or has
    a newer format.
    """
    try:
        document = read_manifest_document(version_directory / MANIFEST_FILE_NAME)
        manifest = deserialize_manifest(migrate_manifest(document))
    except NewerFormatError:
        raise
    except FileNotFoundError:
        cause = f"{MANIFEST_FILE_NAME} is missing"
        raise make_damaged_version_error(version_directory, cause) from None
    except ValueError, KeyError, TypeError:
        cause = f"{MANIFEST_FILE_NAME} was changed"
        raise make_damaged_version_error(version_directory, cause) from None
    if version_directory.name not in (manifest.version, "latest"):
        cause = f"its {MANIFEST_FILE_NAME} belongs to version {manifest.version}"
        raise make_damaged_version_error(version_directory, cause)
    return Version(version_directory, manifest)
