"""Selects the earlier versions that an `against: best` gate compares a version with."""

from collections.abc import Collection, Sequence

from rocflow.store.event_log import EventLog
from rocflow.store.log_records import ModelKey, ModelResult
from rocflow.store.version import Version


def select_since_acceptance(
    event_log: EventLog, versions: Sequence[Version], models: Collection[ModelKey] | None = None
) -> list[Version]:
    """Return `versions` oldest first, omitting any that is older than the accepted version.

    The accepted version is the newest version that `rocflow accept` recorded in `event_log` for any
    of `models`. If `models` is None, the models of `versions` are used. If none of the models has
    an accepted version, nothing is omitted.
    """
    if models is None:
        models = {version.model_key for version in versions}
    accepted_positions = (event_log.accepted_positions.get(model_key, -1) for model_key in models)
    start_position = max(accepted_positions, default=-1)

    def get_position(version: Version) -> int:
        return event_log.version_positions.get(version.key, -1)

    return sorted(
        (version for version in versions if get_position(version) >= start_position),
        key=lambda version: (get_position(version), version.manifest.created),
    )


def find_last_passed(event_log: EventLog, versions: Sequence[Version]) -> Version | None:
    """Return the version in `versions` that passed its gates most recently, or None if none passed.

    If several passed in the same run, the last in `versions` is returned.
    """
    line_numbers = event_log.passed_line_numbers
    passed_versions = [version for version in reversed(versions) if version.key in line_numbers]
    return max(passed_versions, key=lambda version: line_numbers[version.key], default=None)


def list_related_versions(
    event_log: EventLog,
    model_results: Sequence[ModelResult],
    model_result: ModelResult,
    is_chosen: bool,
) -> list[Version]:
    """Return the stored versions from which an `against: best` gate selects reference versions.

    The result has every version, including the current version, that was stored for the same key
    under `models` in the config as `model_result`. It does not matter whether that key defined a
    single model or a series when the version was stored. `model_results` are all the results of the
    current run.

    `is_chosen` is true if `evaluation.choose_on` selects one member of the series of
    `model_result`. There are two exceptions to the rule above:

    - If `is_chosen` is true, the current version of any other member is omitted, unless that
      version has passed its gates.
    - If `is_chosen` is false and the series is a `grid`, the result has only the member's own
      versions, and the versions that the grid had before the member was added.
    """
    repository = event_log.repository
    dataset = model_result.dataset
    series = model_result.series
    if model_result.is_grid and not is_chosen:
        member_versions = repository.list_versions(dataset, model_result.model)
        return [*_get_predecessors(event_log, model_result), *member_versions]

    config_name = series or model_result.model
    model_versions = repository.list_versions(dataset, config_name)
    series_versions = repository.list_series_versions(dataset, config_name)
    if series is None:
        return model_versions + [
            version
            for version in series_versions
            if version.model_key not in event_log.logged_models
        ]

    current_versions = [
        result.version
        for result in model_results
        if result.version and (result.dataset, result.series) == (dataset, series)
    ]
    versions_by_key = {
        version.key: version for version in [*model_versions, *series_versions, *current_versions]
    }
    if is_chosen:
        # A member that this run did not choose is no earlier version, unless it once passed.
        for version in current_versions:
            is_other_member = version.manifest.model != model_result.model
            if is_other_member and version.key not in event_log.passed_line_numbers:
                versions_by_key.pop(version.key, None)
    return list(versions_by_key.values())


def _get_predecessors(event_log: EventLog, model_result: ModelResult) -> list[Version]:
    """Return the versions that a `grid` had before the member `model_result` was added to it.

    These versions appear in `event_log` before the member's first version. A version is omitted if
    `rocflow accept` has accepted a newer version of the same model, or if `rocflow.log` stored the
    model.
    """
    assert model_result.series
    first_line_numbers = event_log.first_line_numbers
    start_line_number = min(
        (number for key, number in first_line_numbers.items() if key[:2] == model_result.model_key),
        default=event_log.entry_count,
    )
    repository = event_log.repository
    grid_versions = repository.list_versions(model_result.dataset, model_result.series)
    grid_versions += repository.list_series_versions(model_result.dataset, model_result.series)
    return [
        version
        for version in grid_versions
        if first_line_numbers.get(version.key, event_log.entry_count) < start_line_number
        # Acceptance is per member: accepting one must not hide the best version of another.
        and select_since_acceptance(event_log, [version])
        and version.model_key not in event_log.logged_models
    ]


def select_reference_versions(
    event_log: EventLog,
    related_versions: Sequence[Version],
    model_result: ModelResult,
    is_chosen: bool,
) -> list[Version]:
    """Return the versions in `related_versions` to compare `model_result` with, oldest first.

    The result omits the version of `model_result` itself, and every version that is older than the
    last version accepted with `rocflow accept`. `is_chosen` is true if `evaluation.choose_on`
    selects one member of the series of `model_result`.

    In a `grid` for which `is_chosen` is false, the acceptances of other members are ignored. In a
    series that is not a grid, the result also omits every member that was last added or changed
    before the accepted member was.
    """
    gated_key = model_result.version.key if model_result.version else None
    related_models = {version.model_key for version in related_versions}
    accepted_models = related_models & event_log.accepted_positions.keys()
    if model_result.is_grid and not is_chosen:
        accepted_models &= {model_result.model_key}
    references = [
        version
        for version in select_since_acceptance(event_log, related_versions, accepted_models)
        if version.key != gated_key
    ]
    if model_result.is_grid or not accepted_models:
        return references
    # A changed setting gives every member a new version, so members that arrived before the
    # accepted one are excluded by their arrival, and not by the position of their version.
    last_accepted_model = max(accepted_models, key=event_log.accepted_positions.__getitem__)
    accepted_arrival = event_log.model_arrivals.get(last_accepted_model, (0, 0))
    return [
        version
        for version in references
        if event_log.model_arrivals.get(version.model_key, accepted_arrival) >= accepted_arrival
    ]
