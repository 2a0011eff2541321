"""Access to the results directory: lists and opens versions, and updates the `latest` links."""

import glob
import re
import shutil
from contextlib import AbstractContextManager
from pathlib import Path

from rocflow.errors import InputError
from rocflow.formatting import join_list
from rocflow.io.atomic import (
    acquire_file_lock,
    make_temporary_path,
    write_atomically,
    write_if_changed,
)
from rocflow.store.log_file import LOG_FILE_NAME, is_rocflow_log
from rocflow.store.version import Version, open_version

LATEST = "latest"
_REWRITTEN_FILE_NAMES = (
    "report.html",
    "summary.csv",
    "comparison.csv",
    "gates.csv",
    "history.csv",
    "passed",
)
# The directory of a dataset or model with one of these names would collide with a file.
RESERVED_NAMES = (*_REWRITTEN_FILE_NAMES, LOG_FILE_NAME, "roc.png")
_VERSION_ID_PATTERN = re.compile("[0-9a-f]{12}")
_MAX_LISTED_FILES = 5
_GITATTRIBUTES = f"""\
# A version's files are checked by their bytes, so git must not change their line ends.
/*/*/{"[0-9a-f]" * 12}/* -text
/*/*/{LATEST}/* -text
""".encode()


def _list_subdirectories(parent_directory: Path, name: str | None = None) -> list[Path]:
    """Return the sorted subdirectories of `parent_directory`, except for hidden directories.

    If `name` is set, only the subdirectory with that name can be returned. Returns an empty list if
    `parent_directory` does not exist.
    """
    if not parent_directory.is_dir():
        return []
    children = sorted(parent_directory.iterdir()) if name is None else [parent_directory / name]
    return [child for child in children if not child.name.startswith(".") and child.is_dir()]


def delete_directory(directory: Path) -> None:
    """Delete `directory` recursively.

    The directory is first renamed to a temporary name, so that an interrupted deletion does not
    leave an incomplete directory at the original path.
    """
    shutil.rmtree(directory.rename(make_temporary_path(directory)))


class ResultsRepository:
    """A results directory, which stores each version in DATASET/MODEL/VERSION/."""

    def __init__(self, root_directory: Path) -> None:
        self.root_directory = root_directory
        self._version_cache: dict[Path, Version] = {}

    def list_model_directories(
        self, dataset: str | None = None, model: str | None = None
    ) -> list[Path]:
        """Return the sorted DATASET/MODEL directories, filtered by `dataset` and `model` if set."""
        return [
            model_directory
            for dataset_directory in _list_subdirectories(self.root_directory, dataset)
            for model_directory in _list_subdirectories(dataset_directory, model)
        ]

    def list_version_directories(
        self, dataset: str | None = None, model: str | None = None
    ) -> list[Path]:
        """Return the sorted version directories, filtered by `dataset` and `model` if set.

        No manifest is read, so damaged versions are included.
        """
        return [
            directory
            for model_directory in self.list_model_directories(dataset, model)
            for directory in _list_subdirectories(model_directory)
            if _VERSION_ID_PATTERN.fullmatch(directory.name)
        ]

    def list_versions(self, dataset: str | None = None, model: str | None = None) -> list[Version]:
        """Open and return the stored versions, filtered by `dataset` and `model` if set.

        Raises InputError if a version's manifest is damaged or has a newer format.
        """
        directories = self.list_version_directories(dataset, model)
        return [self.open_version(directory) for directory in directories]

    def open_version(self, version_directory: Path) -> Version:
        """Return the version in `version_directory`, reading its manifest once and then caching it.

        Raises InputError if the manifest is damaged or has a newer format.
        """
        if version_directory not in self._version_cache:
            self._version_cache[version_directory] = open_version(version_directory)
        return self._version_cache[version_directory]

    def list_series_versions(self, dataset: str, series: str) -> list[Version]:
        """Return the stored versions of every member of `series` on `dataset`.

        Members whose model files no longer exist are included.
        """
        model_directories = (self.root_directory / dataset).glob(f"{glob.escape(series)}-*")
        return [
            version
            for directory in sorted(model_directories)
            for version in self.list_versions(dataset, directory.name)
            if version.manifest.series == series
        ]

    def get_version(self, dataset: str, model: str, version: str) -> Version | None:
        """Return the stored version of `model` on `dataset` whose id is `version`.

        Returns None if there is no such version. Raises InputError if the version's manifest is
        damaged or has a newer storage format than this release supports.
        """
        directory = self.root_directory / dataset / model / version
        return self.open_version(directory) if directory.is_dir() else None

    def find_containing_version(self, path: Path) -> tuple[str, str, str] | None:
        """Return the (dataset, model, version id) of the version directory that contains `path`.

        Symbolic links are resolved first. The result is taken from the directory names, without
        reading a manifest. Returns None unless `path` has the form
        RESULTS/DATASET/MODEL/VERSION/FILE, where RESULTS is `root_directory`.
        """
        version_directory = path.resolve().parent
        model_directory = version_directory.parent
        dataset_directory = model_directory.parent
        if dataset_directory.parent != self.root_directory.resolve():
            return None
        return dataset_directory.name, model_directory.name, version_directory.name

    def get_latest_version_id(self, dataset: str, model: str) -> str | None:
        """Return the id of the version that the `latest` link of `model` on `dataset` points to.

        Returns None if there is no link. A link that git or a copy has turned into a text file or a
        directory is also read.
        """
        link_path = self.root_directory / dataset / model / LATEST
        if link_path.is_symlink():
            return link_path.readlink().name
        if link_path.is_file():  # Git checks a link out as a text file if it cannot create links.
            return link_path.read_text(errors="replace").strip()
        if link_path.is_dir():  # Copying a results directory often dereferences the link.
            return open_version(link_path).manifest.version
        return None

    def set_latest(self, version: Version) -> None:
        """Atomically make the `latest` symbolic link of the model of `version` point to `version`.

        Copying a results directory may have turned `latest` into a real directory that holds a
        version. That directory is first renamed to the id of the version that it holds, or is
        deleted if a directory with that id already exists.
        """
        link_path = version.path.parent / LATEST
        if link_path.is_symlink() and link_path.readlink() == Path(version.path.name):
            return
        if link_path.is_dir() and not link_path.is_symlink():
            # The link was replaced by a copy of a version, which may be the only copy.
            original_directory = link_path.with_name(open_version(link_path).manifest.version)
            if original_directory.exists():
                delete_directory(link_path)
            else:
                link_path.rename(original_directory)
        with write_atomically(link_path) as temporary_path:
            temporary_path.symlink_to(version.path.name)

    def check_ownership(self) -> None:
        """Raise InputError if rocflow would overwrite or append to another program's files.

        The error is raised if `root_directory` has a runs.jsonl that is not rocflow's event log.
        The error is also raised if `root_directory` has no runs.jsonl, but has a file with the name
        of a rocflow output, such as summary.csv.
        """
        log_path = self.root_directory / LOG_FILE_NAME
        if log_path.is_file():
            foreign_paths = [] if is_rocflow_log(log_path) else [log_path]
        else:
            output_paths = [self.root_directory / name for name in _REWRITTEN_FILE_NAMES]
            foreign_paths = [path for path in output_paths if path.exists()]
            foreign_paths += self.root_directory.glob("*/roc.png")
        if foreign_paths:
            relative_paths = [str(path.relative_to(self.root_directory)) for path in foreign_paths]
            file_names = join_list(relative_paths, _MAX_LISTED_FILES)
            raise InputError(
                f"{self.root_directory} contains files that rocflow would modify ({file_names}),"
                f" but it is not a rocflow results directory: it has no {LOG_FILE_NAME} written by"
                " rocflow.\nMove those files out of the directory, or set `results` to another"
                " directory."
            )

    def prepare_directory(self) -> None:
        """Create the results directory and its .gitattributes file, if they do not exist.

        Raises InputError if the directory has another program's files that rocflow would modify.
        """
        self.check_ownership()
        gitattributes_path = self.root_directory / ".gitattributes"
        if not gitattributes_path.exists():
            write_if_changed(gitattributes_path, _GITATTRIBUTES)

    def lock_publishing(self, is_exclusive: bool = False) -> AbstractContextManager[None]:
        """Return a context manager that holds the file lock for writing or deleting versions.

        A process that writes a version holds the lock in shared mode, which is the default.
        `rocflow prune` passes `is_exclusive=True`, so that it waits for all writers and cannot
        delete their temporary directories.
        """
        return acquire_file_lock(self.root_directory / ".publish.lock", is_shared=not is_exclusive)

    def require_results(self) -> None:
        """Raise InputError unless the directory contains a stored version or an event log."""
        log_path = self.root_directory / LOG_FILE_NAME
        if not (self.list_version_directories() or log_path.exists()):
            raise InputError(
                f"{self.root_directory} holds no results: it has no stored version and no"
                f" {LOG_FILE_NAME}.\n"
                "Run `rocflow run` first, or specify the directory that has the results: with"
                " `--results`, the config's `results` key, or the argument of the Python call."
            )
