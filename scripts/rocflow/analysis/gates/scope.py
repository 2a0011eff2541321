"""Selects the models and datasets of a run that a gate applies to."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from rocflow.analysis.gates.criteria import get_metric_id, select_best_member
from rocflow.config.schema import EvaluationConfig, GateConfig
from rocflow.hashing import hash_json
from rocflow.io.names import match_names
from rocflow.stats.settings import get_metric_definitions
from rocflow.store.event_log import EventLog
from rocflow.store.log_records import Criterion, ModelKey, ModelResult
from rocflow.store.version import Version

_GATE_KEY_LENGTH = 12


def find_chosen_members(
    model_results: Sequence[ModelResult], evaluation: EvaluationConfig
) -> dict[ModelKey, str]:
    """Return the model name of the best member of each series, keyed by (dataset, series).

    Members are ranked by the metric `evaluation.rank_by`. Only results on the dataset
    `evaluation.choose_on` are considered, so the dictionary is empty if `choose_on` is unset. A
    series is omitted if none of its members has a value for the metric.
    """
    chosen_members = {}
    for (dataset, series), members in _group_by_series(model_results).items():
        if dataset != evaluation.choose_on:
            continue
        versions = [member.version for member in members if member.version]
        metric = get_metric_definitions(evaluation)[evaluation.rank_by]
        if best_version := select_best_member(versions, metric):
            chosen_members[dataset, series] = best_version.manifest.model
    return chosen_members


def select_gated_results(
    gate: GateConfig,
    model_results: Sequence[ModelResult],
    event_log: EventLog,
    chosen_members: Mapping[ModelKey, str],
) -> list[ModelResult]:
    """Return the results in `model_results` that `gate` must be evaluated on.

    A result must match the gate's `dataset` and `model` keys, where those are set. A series member
    that `gate.model` names directly is always included. Otherwise a series is represented as
    follows:

    - If `chosen_members`, from `find_chosen_members`, has the series, only that member is included.
    - Otherwise, if the series is a `grid`, every member is included.
    - Otherwise only the member that `event_log` shows was added or changed last is included.
    """
    representative_keys = {result.model_key for result in model_results if not result.series}
    for (dataset, series), members in _group_by_series(model_results).items():
        member_keys = [member.model_key for member in members]
        if (dataset, series) in chosen_members:
            representative_keys.add((dataset, chosen_members[dataset, series]))
        elif members[0].is_grid:
            representative_keys.update(member_keys)
        else:
            representative_keys.add(max(member_keys, key=event_log.model_arrivals.__getitem__))

    def is_gated(result: ModelResult) -> bool:
        if gate.dataset not in (None, result.dataset):
            return False
        if gate.model == result.model:
            return True
        return gate.model in (None, result.series) and result.model_key in representative_keys

    return [result for result in model_results if is_gated(result)]


def is_exempt_by_scope(gate: GateConfig, version: Version) -> bool:
    """Return whether `gate` names a class, average or slice column that `version` lacks.

    The gate then does not apply to the dataset of `version`. For a slice such as `site=north`, only
    a missing column `site` counts. A missing value `north` does not count, because the value may be
    misspelt and must be reported.
    """
    manifest = version.manifest
    criterion = Criterion(gate.metric, None, gate.average, gate.class_, gate.slice)
    metric_id = get_metric_id(criterion, version)
    if metric_id.slice and version.get_estimate(metric_id) is None:
        slice_column = metric_id.slice.partition("=")[0]
        if match_names([slice_column], list(manifest.slices)) == [None]:
            return True
    if gate.class_:
        return match_names([gate.class_], manifest.layout.classes) == [None]
    return bool(gate.average) and version.get_estimate(metric_id._replace(slice="")) is None


def find_baseline(
    model_results: Sequence[ModelResult], evaluation: EvaluationConfig, dataset: str
) -> ModelResult | None:
    """Return the result of the model `evaluation.baseline` on `dataset`.

    If the baseline is a series, returns the result of the member that `find_chosen_members`
    selects. Returns None if `model_results` has no such result.
    """
    chosen_members = find_chosen_members(model_results, evaluation)
    model = chosen_members.get((dataset, evaluation.baseline or ""), evaluation.baseline)
    return next((result for result in model_results if result.model_key == (dataset, model)), None)


def compute_gate_key(gate: GateConfig, baseline: ModelResult | None) -> str:
    """Return a hash of all the settings of `gate` except `model` and `dataset`.

    For a gate with `against: baseline`, the hash also covers the version in `baseline`, the
    baseline model's result. The hash is stored in the event log, so renaming a field of
    `GateConfig` changes the storage format.
    """
    condition = asdict(replace(gate, model=None, dataset=None))
    baseline_key = None
    if gate.against == "baseline" and baseline and baseline.version:
        baseline_key = baseline.version.key
    return hash_json([condition, baseline_key])[:_GATE_KEY_LENGTH]


def _group_by_series(model_results: Sequence[ModelResult]) -> dict[ModelKey, list[ModelResult]]:
    """Return those `model_results` that are members of a series, keyed by (dataset, series)."""
    members_by_series: dict[ModelKey, list[ModelResult]] = {}
    for result in model_results:
        if result.series:
            members_by_series.setdefault((result.dataset, result.series), []).append(result)
    return members_by_series
