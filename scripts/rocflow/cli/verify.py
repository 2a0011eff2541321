"""The `rocflow verify` command, which checks the integrity of the stored versions."""

from argparse import Namespace
from functools import partial
from pathlib import Path

from rocflow.cli.options import open_repository
from rocflow.console import print_line
from rocflow.errors import InputError, combine_messages
from rocflow.hashing import hash_file
from rocflow.parallel import map_parallel
from rocflow.store.history import read_history
from rocflow.store.repository import LATEST
from rocflow.store.version import make_damaged_version_error, open_version


def _verify_version(
    digest_cache: dict[tuple[int, int], str], version_directory: Path
) -> str | None:
    """Check the files in `version_directory` against their manifest; return any error message.

    Returns None if the version is intact. `digest_cache` maps (device, inode) to a file's SHA-256
    digest. It is updated in place, so that a hard-linked file need not be hashed again.
    """

    def compute_digest(file: Path) -> str:
        stat = file.stat()
        if (inode := (stat.st_dev, stat.st_ino)) not in digest_cache:
            digest_cache[inode] = hash_file(file)
        return digest_cache[inode]

    try:
        errors = list(open_version(version_directory).find_integrity_errors(compute_digest))
    except InputError as error:
        return str(error)
    return str(make_damaged_version_error(version_directory, ", ".join(errors))) if errors else None


def run_verify(options: Namespace) -> None:
    """Check that the event log is readable, and that each stored version matches its manifest.

    Each model's `latest` link is checked too. Raises a single `InputError` that lists the damaged
    versions and broken links, or prints a confirmation if there are none.
    """
    repository = open_repository(options)
    read_history(repository)
    version_directories = repository.list_version_directories()
    latest_links = [directory / LATEST for directory in repository.list_model_directories()]
    verify_version = partial(_verify_version, {})
    errors = list(filter(None, map_parallel(verify_version, version_directories)))
    for link in latest_links:
        if link.is_dir() and not link.is_symlink() and verify_version(link):
            errors.append(
                f"{link} is a copied directory, not a symbolic link, and its files do not match its"
                " manifest.json.\n"
                "Delete the directory, then run `rocflow run` to recreate the link."
            )
        if link.is_symlink() and not link.exists():
            errors.append(
                f"{link} is a broken symbolic link: its target, the version directory"
                f" {link.readlink()}, does not exist.\n"
                "Restore that directory from a backup, or evaluate the model with `rocflow run`."
            )
    if errors:
        raise InputError(combine_messages(errors, "integrity errors"))
    print_line(f"All {len(version_directories):,} stored versions match their manifests.")
