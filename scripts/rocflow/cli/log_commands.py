"""The commands that append an entry to the event log: `rocflow note` and `rocflow accept`."""

from argparse import Namespace

from rocflow.cli.options import open_repository
from rocflow.console import print_line
from rocflow.errors import InputError
from rocflow.store.event_log import EventLog
from rocflow.store.history import record_acceptance, record_note
from rocflow.store.log_records import ModelKey
from rocflow.store.version_lookup import find_model_directories, resolve_reference


def run_note(options: Namespace) -> None:
    """Append `options.text` to the event log as a note on the version that `options.model` names.

    Raises `InputError` if the text is blank, or if `options.model` matches no version or several.
    """
    if not options.text.strip():
        raise InputError(
            "the TEXT argument of `rocflow note` is empty.\n"
            f'Pass the text of the note, as in: rocflow note {options.model} "Deployed on site A"'
        )
    repository = open_repository(options)
    version = repository.open_version(resolve_reference(repository, options.model))
    record_note(repository, version, options.text)
    print_line(f"Added the note to {version.name}.")


def run_accept(options: Namespace) -> None:
    """Append an `accept` event to the event log for each version that `options.model` names.

    From then on, `against: best` gates ignore the model's earlier versions. `options.model` has the
    form [DATASET/]MODEL[@VERSION]. Without @VERSION, it selects the latest version of each model
    that `_expand_model_reference` returns. Raises `InputError`, before logging anything, if a model
    or version cannot be resolved.
    """
    repository = open_repository(options)
    references = _expand_model_reference(EventLog(repository), options.model) or [options.model]
    # Resolve every reference first, so that an error leaves the log unchanged.
    versions = [
        repository.open_version(resolve_reference(repository, reference))
        for reference in references
    ]
    for version in versions:
        record_acceptance(repository, version)
        print_line(f"Accepted {version.name}.")
    print_line(
        "From the next run on, against: best ignores the earlier versions, and a seeded split may"
        " change its validation rows once. Nothing was deleted."
    )


def _expand_model_reference(event_log: EventLog, name: str) -> list[str]:
    """Return a "DATASET/MODEL" string for each stored model that `name` denotes.

    `name` is a model or a series, with an optional "DATASET/" prefix. A series denotes the members
    that an `against: best` gate evaluated in the last run. If there are no such members, the series
    denotes the result of `_find_newest_members`. Models with no `latest` version are omitted. The
    list is empty if `name` matches no model.
    """
    members = _find_gated_members(event_log, name) or _find_newest_members(event_log, name)
    # On these datasets, a plain model with the same name has been replaced by the series.
    series_datasets = {dataset for dataset, _ in members}
    repository = event_log.repository
    models = [
        (directory.parent.name, directory.name)
        for directory in find_model_directories(repository, name)
        if directory.parent.name not in series_datasets
    ]
    return [
        f"{dataset}/{model}"
        for dataset, model in [*members, *models]
        if repository.get_latest_version_id(dataset, model)
    ]


def _is_in_series(
    event_log: EventLog, dataset: str, model: str, version_id: str | None, name: str
) -> bool:
    """Return whether `event_log` records a version as a member of the series `name`.

    `dataset`, `model` and `version_id` identify the version. `name` has the form [DATASET/]SERIES.
    The result is False if `version_id` is None.
    """
    if version_id is None:
        return False
    series = event_log.version_details.get((dataset, model, version_id), {}).get("series")
    return bool(series) and name in (series, f"{dataset}/{series}")


def _find_gated_members(event_log: EventLog, name: str) -> list[ModelKey]:
    """Return the members of the series `name` that an `against: best` gate evaluated.

    Only the last run in `event_log` is considered. Each member is a (dataset, model) pair.
    """
    members = (
        (verdict.dataset, verdict.model)
        for verdict in event_log.verdicts
        if verdict.is_against_best
        and _is_in_series(event_log, verdict.dataset, verdict.model, verdict.version, name)
    )
    return list(dict.fromkeys(members))


def _find_newest_members(event_log: EventLog, name: str) -> list[ModelKey]:
    """Return a (dataset, model) pair for the newest member of the series `name` on each dataset.

    Only the members that the last run evaluated are considered. The newest member is the member
    that was added to `event_log` last.
    """
    evaluated_models = event_log.evaluated_models or ()
    newest_models = {}
    for key in sorted(event_log.latest_versions, key=event_log.model_arrivals.__getitem__):
        dataset, model = key
        version_id = event_log.latest_versions[key]
        if key in evaluated_models and _is_in_series(event_log, dataset, model, version_id, name):
            newest_models[dataset] = model
    return list(newest_models.items())
