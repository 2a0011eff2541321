"""The `rocflow prune` command, which deletes the cache and, on request, stored versions."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from rocflow.analysis.gates.criteria import build_criterion
from rocflow.analysis.retention import find_prunable_versions
from rocflow.bundle import CACHE_DIRECTORY
from rocflow.config.load import DEFAULT_CONFIG_PATH, load_store_config
from rocflow.console import print_line
from rocflow.errors import InputError
from rocflow.io.atomic import TEMPORARY_PREFIX, lock_directory
from rocflow.stats.metrics import METRICS
from rocflow.store.event_log import EventLog
from rocflow.store.log_file import lock_log
from rocflow.store.repository import LATEST, ResultsRepository, delete_directory
from rocflow.store.version import format_version_name
from rocflow.store.version_lookup import resolve_reference
from rocflow.terminal import format_table


def run_prune(options: Namespace) -> None:
    """List the cache, leftover temporary files and selected versions; delete them with `--yes`.

    The versions in `options.versions` are always selected. With `--keep N`, every other version is
    also selected, except for the following:

    - Each model's N most recent versions, and the target of its `latest` link.
    - Each model's best versions, as determined by `find_prunable_versions`.
    - Versions that a gate, the last run, a latest version or the config file refers to.
    - Versions that the event log does not record.

    Raises `InputError` if N is negative, or if an item of `options.versions` cannot be resolved.
    With `--yes`, also raises `InputError` if another run has locked the cache or the results
    directory.
    """
    if options.keep is not None and options.keep < 0:
        raise InputError(
            f"--keep must be at least 0, but is {options.keep}.\n"
            "Pass the number of newest versions to keep for each model."
        )
    config = load_store_config(options.configfile)
    repository = ResultsRepository(options.results or config.results)
    if options.results:
        repository.require_results()
    with ExitStack() as locks:
        if options.yes and CACHE_DIRECTORY.is_dir():
            locks.enter_context(lock_directory(CACHE_DIRECTORY))
        if options.yes and repository.root_directory.is_dir():
            locks.enter_context(lock_directory(repository.root_directory))
            locks.enter_context(repository.lock_publishing(is_exclusive=True))
            locks.enter_context(lock_log(repository.root_directory))
        # This raises for a newer results format, whose best versions could not be identified.
        event_log = EventLog(repository)
        versions = [
            resolve_reference(repository, reference, default_version=None)
            for reference in options.versions
        ]
        if options.keep is not None:
            criteria = [build_criterion(gate, METRICS) for gate in config.gates]
            prunable_versions = find_prunable_versions(event_log, options.keep, criteria)
            paths = (version.path for version in prunable_versions)
            config_path = options.configfile or DEFAULT_CONFIG_PATH
            versions += _exclude_referenced_versions(config_path, paths)
        _remove_files(repository, list(dict.fromkeys(versions)), options.yes)


def _exclude_referenced_versions(config_path: Path, versions: Iterator[Path]) -> list[Path]:
    """Return the version directories in `versions` that the file `config_path` does not mention.

    A directory is mentioned if the file contains the directory's name between two slashes. This
    protects a version whose rows.npy is named in the config before any run has recorded that
    dependency. If `config_path` is missing, all `versions` are returned.
    """
    config_bytes = config_path.read_bytes() if config_path.is_file() else b""
    return [path for path in versions if f"/{path.name}/".encode() not in config_bytes]


def _remove_files(
    repository: ResultsRepository, versions: Sequence[Path], should_delete: bool
) -> None:
    """Print the sizes of the cache, leftover temporary files and the directories in `versions`.

    If `should_delete`, those files and directories are also deleted, except for the cache's lock
    file. Each `latest` link that points to a deleted version is deleted too.
    """
    cache_paths = [path for path in CACHE_DIRECTORY.glob("*") if path.name != ".lock"]
    temporary_paths = [
        path
        for depth in ("", "*/", "*/*/")
        for path in repository.root_directory.glob(f"{depth}{TEMPORARY_PREFIX}*")
    ]
    groups = {"the cache": cache_paths, "unfinished files of killed runs": temporary_paths}
    groups |= {format_version_name(path): [path] for path in versions}
    rows = [
        (name, f"{size_bytes / 1e6:,.1f} MB")
        for name, size_bytes in _iter_freed_bytes(groups)
        if groups[name]
    ]
    if not rows:
        print_line("There is nothing to remove.")
        return
    print_line(format_table(("removing" if should_delete else "would remove", "size"), rows))
    if not should_delete:
        print_line("Nothing was deleted. Add --yes to delete these.")
        return
    latest_links = [
        path.with_name(LATEST)
        for path in versions
        if repository.get_latest_version_id(path.parent.parent.name, path.parent.name) == path.name
    ]
    for path in [*cache_paths, *temporary_paths, *latest_links, *versions]:
        if _is_real_directory(path):
            delete_directory(path)
        else:
            path.unlink(missing_ok=True)


def _iter_freed_bytes(groups: Mapping[str, Sequence[Path]]) -> Iterator[tuple[str, int]]:
    """Yield (group name, bytes freed) for deleting each group of paths, in the order of `groups`.

    Nothing is deleted. A hard-linked file counts only for the group that contains its last
    remaining link. The file is not counted if it also has a link outside `groups`.
    """
    removed_link_counts: Counter[tuple[int, int]] = Counter()
    for name, paths in groups.items():
        size_bytes = 0
        for stat in (file.lstat() for path in paths for file in _list_files(path)):
            removed_link_counts[stat.st_dev, stat.st_ino] += 1
            if removed_link_counts[stat.st_dev, stat.st_ino] == stat.st_nlink:
                size_bytes += stat.st_size
        yield name, size_bytes


def _list_files(path: Path) -> list[Path]:
    """Return the files under `path`, or `path` itself if it is a file or a symbolic link."""
    if not _is_real_directory(path):
        return [path]
    return [directory / name for directory, _, file_names in path.walk() for name in file_names]


def _is_real_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
