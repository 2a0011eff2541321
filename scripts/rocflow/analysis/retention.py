"""Selects the versions that `rocflow prune --keep` may delete, using only the event log."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import PurePath

from rocflow.analysis.gates.criteria import get_metric_id, get_stored_value
from rocflow.analysis.gates.reference_versions import find_last_passed, select_since_acceptance
from rocflow.analysis.pairing import get_rows_key
from rocflow.analysis.ranking import sort_best_first
from rocflow.store.event_log import EventLog
from rocflow.store.log_records import Criterion
from rocflow.store.version import Version


def find_prunable_versions(
    event_log: EventLog, keep_count: int, criteria: Collection[Criterion] = ()
) -> Iterator[Version]:
    """Yield the stored versions that `rocflow prune --keep` may delete.

    Every version is yielded except for these versions of each model:

    - the latest version, and the `keep_count` newest versions;
    - the versions that `_find_gate_references` keeps for a later `against: best` gate;
    - the best version by ROC AUC, by each metric that a logged run used for ranking or in a gate,
      and by each additional metric in `criteria`;
    - a version whose directory has a file that the last run or any latest version used as an input;
    - a version that `event_log` does not record.
    """
    repository = event_log.repository
    positions = event_log.version_positions
    all_criteria = {Criterion("roc_auc"), *event_log.criteria, *criteria}
    model_keys = [
        (directory.parent.name, directory.name) for directory in repository.list_model_directories()
    ]
    in_use_keys = _find_versions_in_use(event_log, model_keys)
    for model_key in model_keys:
        # A version that the log lacks is never deleted, because a run may be about to record it.
        versions = [
            version for version in repository.list_versions(*model_key) if version.key in positions
        ]
        versions.sort(key=lambda version: positions[version.key], reverse=True)
        references = _find_gate_references(event_log, versions, all_criteria)
        retained_keys = {version.key for version in [*versions[:keep_count], *references]}
        for version in versions:
            if version.key not in retained_keys and version.key not in in_use_keys:
                yield version


def _find_versions_in_use(
    event_log: EventLog, model_keys: Sequence[tuple[str, str]]
) -> set[tuple[str, ...]]:
    """Return the (dataset, model, version id) keys of the versions that are still in use.

    A version is in use if `event_log` records it as a model's latest version, or if the `latest`
    link of a (dataset, model) pair in `model_keys` points to it. A version is also in use if its
    directory has a file that the last run or a latest version used as an input. The set may also
    have tuples that identify no version.
    """
    repository = event_log.repository
    latest_keys = {
        (*model_key, version_id) for model_key, version_id in event_log.latest_versions.items()
    }
    for model_key in model_keys:
        if version_id := repository.get_latest_version_id(*model_key):
            latest_keys.add((*model_key, version_id))
    in_use_keys: set[tuple[str, ...]] = {*latest_keys}
    in_use_keys.update(map(tuple, event_log.last_run.get("uses", ())))
    for version_key in latest_keys:
        if version := repository.get_version(*version_key):
            # The path of a file in a stored version ends with DATASET/MODEL/VERSION/FILE.
            in_use_keys.update(PurePath(path).parts[-4:-1] for path in version.manifest.inputs)
    return in_use_keys


def _find_gate_references(
    event_log: EventLog, versions: Sequence[Version], criteria: Collection[Criterion]
) -> list[Version]:
    """Return the versions in `versions` that a later `against: best` gate may compare with.

    `versions` must all belong to one model. The result may have duplicates, and consists of:

    - the version that `rocflow accept` last accepted;
    - the version that passed its gates most recently, unless it is older than the accepted version;
    - for each of `criteria` that has a direction, and each set of validation rows, the best of all
      versions and the best of the versions that are not older than the accepted version;
    - if the last run had an `against: best` gate, the version other than the latest that passed
      most recently. This version is omitted if a retained version that passed on the same rows can
      be used in its place.
    """
    eligible_versions = select_since_acceptance(event_log, versions)
    references = [
        version
        for version in versions
        if event_log.accepted_positions.get(version.model_key)
        == event_log.version_positions[version.key]
    ]
    if last_passed := find_last_passed(event_log, eligible_versions):
        references.append(last_passed)
    for criterion in criteria:
        if criterion.better:
            references += _find_best_per_validation_set(criterion, versions)
            references += _find_best_per_validation_set(criterion, eligible_versions)
    if not any(verdict.is_against_best for verdict in event_log.verdicts):
        return references

    # The latest version is compared with the last one that passed before it. That one is needed
    # unless a retained version on the same rows can replace it.
    earlier_versions = [
        version
        for version in eligible_versions
        if version.manifest.version != event_log.latest_versions.get(version.model_key)
    ]
    previous_passed = find_last_passed(event_log, earlier_versions)
    retained_keys = {version.key for version in references}
    replacement = find_last_passed(
        event_log, [version for version in earlier_versions if version.key in retained_keys]
    )
    if previous_passed is None:
        return references
    if replacement is None or get_rows_key(replacement) != get_rows_key(previous_passed):
        references.append(previous_passed)
    return references


def _find_best_per_validation_set(
    criterion: Criterion, versions: Sequence[Version]
) -> list[Version]:
    """Return the best of `versions` by `criterion` for each distinct set of validation rows.

    Versions with different positive classes compete separately. A version with no stored value for
    `criterion` is ignored.
    """
    best_versions: dict[object, Version] = {}
    get_value = partial(get_stored_value, criterion)
    for version in sort_best_first(versions, get_value, criterion.better):
        if not math.isnan(get_value(version)):
            group_key = (version.manifest.validation_key, get_metric_id(criterion, version))
            best_versions.setdefault(group_key, version)
    return list(best_versions.values())
