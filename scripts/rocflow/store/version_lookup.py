"""Resolves a reference of the form [DATASET/]MODEL[@VERSION] to a stored version."""

from collections.abc import Sequence
from pathlib import Path

from rocflow.config.references import format_suggestion
from rocflow.console import format_names
from rocflow.errors import InputError
from rocflow.store.history import read_history
from rocflow.store.log_records import HistoryEntry
from rocflow.store.repository import LATEST, ResultsRepository
from rocflow.store.version import format_version_name

_PREVIOUS = "previous"
_HISTORY_HINT = "Run `rocflow history` to list the stored versions."


def resolve_reference(
    repository: ResultsRepository,
    reference: str,
    default_version: str | None = LATEST,
    context_reference: str | None = None,
) -> Path:
    """Return the directory of the stored version that `reference` names.

    `reference` has the form [DATASET/]MODEL[@VERSION], where VERSION is `latest`, `previous` or a
    prefix of a version id. If VERSION is omitted, `default_version` is used. If `default_version`
    is None, VERSION is required.

    `context_reference` is an optional second reference, such as the other argument of a comparison.
    If VERSION is `latest` or `previous` and MODEL exists on several datasets, the dataset of
    `context_reference` is preferred. Raises InputError unless exactly one version matches.
    """
    model_directories, version_specifier = _parse_reference(repository, reference)
    version_specifier = version_specifier or default_version
    if not version_specifier:
        raise InputError(
            f'The reference "{reference}" does not specify a version.\n'
            "Write it as MODEL@VERSION, where VERSION is `latest`, `previous` or the start of a"
            f" version id. {_HISTORY_HINT}"
        )
    if version_specifier not in (LATEST, _PREVIOUS):
        return _resolve_id_prefix(repository, reference, model_directories, version_specifier)

    if context_reference and len(model_directories) > 1:
        context_directories, _ = _parse_reference(repository, context_reference)
        dataset_directories = {directory.parent for directory in context_directories}
        preferred_directories = [
            directory for directory in model_directories if directory.parent in dataset_directories
        ]
        if preferred_directories:
            model_directories = preferred_directories
    if len(model_directories) > 1:
        raise InputError(
            f'The reference "{reference}" is ambiguous: the model is in several datasets.\n'
            f"Write one of: {', '.join(map(_format_model_label, model_directories))}."
        )
    return _resolve_alias(repository, model_directories[0], version_specifier)


def find_model_directories(repository: ResultsRepository, name: str) -> list[Path]:
    """Return the model directories in `repository` that match `name`.

    `name` is either DATASET/MODEL, or MODEL alone to match that model on every dataset.
    """
    return [
        directory
        for directory in repository.list_model_directories()
        if name in (directory.name, _format_model_label(directory))
    ]


def _parse_reference(
    repository: ResultsRepository, reference: str
) -> tuple[list[Path], str | None]:
    """Parse `reference`, which has the form [DATASET/]MODEL[@VERSION].

    Returns the matching model directories in `repository`, and the VERSION text or None if there is
    none. A model's name may itself contain `@`, so the whole of `reference` is first tried as a
    model name. Raises InputError if no model matches.
    """
    model_name = reference
    version_specifier = None
    model_directories = find_model_directories(repository, reference)
    if not model_directories and "@" in reference:
        model_name, version_specifier = reference.rsplit("@", 1)
        model_directories = find_model_directories(repository, model_name)
    if not model_directories:
        raise _make_unknown_model_error(repository, model_name)
    return model_directories, version_specifier


def _resolve_id_prefix(
    repository: ResultsRepository, reference: str, model_directories: Sequence[Path], prefix: str
) -> Path:
    """Return the version directory in `model_directories` whose id starts with `prefix`.

    Raises InputError, quoting `reference`, if no version or more than one version matches.
    """
    matches = []
    for model_directory in model_directories:
        dataset = model_directory.parent.name
        version_directories = repository.list_version_directories(dataset, model_directory.name)
        matches += [path for path in version_directories if path.name.startswith(prefix)]
    if not matches:
        raise InputError(
            f'The reference "{reference}" matches no stored versions: no version id of that model'
            f' starts with "{prefix}".\n{_HISTORY_HINT}'
        )
    if len(matches) > 1:
        names = format_names([format_version_name(path) for path in matches])
        raise InputError(
            f'The reference "{reference}" matches {len(matches)} stored versions: {names}.\n'
            "Specify one of these names in full."
        )
    return matches[0]


def _resolve_alias(repository: ResultsRepository, model_directory: Path, alias: str) -> Path:
    """Return the directory of the version in `model_directory` that `alias` names.

    `alias` is "latest", or "previous" for the version before the latest. Raises InputError if the
    model has no such version, or if that version has been deleted.
    """
    model_key = (model_directory.parent.name, model_directory.name)
    version_id = repository.get_latest_version_id(*model_key)
    if alias == _PREVIOUS:
        entries = [entry for entry in read_history(repository) if entry.key[:2] == model_key]
        version_id = _find_previous_version(entries, version_id)
    label = _format_model_label(model_directory)
    if not version_id:
        raise InputError(
            f"{label} has no stored {alias} version, so `@{alias}` cannot be resolved.\n"
            f"{_HISTORY_HINT}"
        )
    if not (model_directory / version_id).is_dir():
        raise InputError(
            f"{label} has no stored {alias} version: `@{alias}` refers to version {version_id},"
            f" which has been deleted.\n{_HISTORY_HINT}"
        )
    return model_directory / version_id


def _find_previous_version(entries: Sequence[HistoryEntry], latest_id: str | None) -> str | None:
    """Return the id of the version that was the model's latest before `latest_id`.

    `entries` is the history of one model, oldest first. A version is skipped if the next entry only
    stored the same results again in a newer storage format. Returns None if there is no earlier
    version.
    """
    is_same_as_latest = False
    for entry in reversed(entries):
        if entry.version != latest_id and not is_same_as_latest:
            return entry.version
        is_same_as_latest = entry.is_upgrade
    return None


def _make_unknown_model_error(repository: ResultsRepository, name: str) -> InputError:
    """Return the InputError for the model name `name`, which is not in `repository`.

    If stored model names start with `name` and a hyphen, as the members of a series do, the message
    lists those names. Otherwise the message suggests a similar stored name, if there is one.
    """
    stored_names = dict.fromkeys(
        _format_model_label(directory) if "/" in name else directory.name
        for directory in repository.list_model_directories()
    )
    problem = f'{repository.root_directory} has no model "{name}"'
    member_names = [model for model in stored_names if model.startswith(f"{name}-")]
    if member_names:
        return InputError(
            f'{problem}, but has models whose names start with "{name}-", such as the members of a'
            f" series.\nSpecify one of {format_names(member_names)}."
        )
    return InputError(f"{problem}{format_suggestion(name, stored_names)}.\n{_HISTORY_HINT}")


def _format_model_label(model_directory: Path) -> str:
    return f"{model_directory.parent.name}/{model_directory.name}"
