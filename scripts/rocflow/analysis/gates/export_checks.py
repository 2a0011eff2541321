"""Checks that the gates of a config allow a version to be exported."""

from collections.abc import Sequence
from dataclasses import replace

from rocflow.analysis.comparisons import VersionComparator
from rocflow.analysis.gates.evaluator import GateEvaluator
from rocflow.analysis.gates.messages import format_gate_rule
from rocflow.analysis.gates.scope import compute_gate_key, is_exempt_by_scope
from rocflow.analysis.views import VersionView
from rocflow.bundle import CACHE_DIRECTORY
from rocflow.config.schema import EvaluationConfig, GateConfig
from rocflow.errors import InputError
from rocflow.stats.settings import get_metric_definitions
from rocflow.store.event_log import EventLog
from rocflow.store.log_records import ModelResult


def select_covering_gates(
    gates: Sequence[GateConfig], evaluation: EvaluationConfig, model_result: ModelResult
) -> list[GateConfig]:
    """Return the gates in `gates` that must pass before `model_result` can be exported.

    A gate is included if its `dataset` is unset or is the result's dataset, and its `model` is
    unset or names the result's model or series. There are two exceptions:

    - A gate is omitted if the dataset lacks the class, average or slice column that the gate names.
    - If `model_result` is the baseline, a gate that has `against: baseline` and no `model` is
      omitted.
    """
    names = {model_result.model, model_result.series} - {None}
    covering_gates = []
    for gate in gates:
        if gate.dataset not in (None, model_result.dataset) or gate.model not in (None, *names):
            continue
        if gate.against == "baseline" and gate.model is None and evaluation.baseline in names:
            continue
        if model_result.version is None or not is_exempt_by_scope(gate, model_result.version):
            covering_gates.append(gate)
    return covering_gates


def check_gates_passed(
    gates: Sequence[GateConfig],
    model_result: ModelResult,
    baseline: ModelResult | None,
    event_log: EventLog,
) -> None:
    """Raise InputError unless `event_log` shows that `model_result` passed all of `gates`.

    A logged pass counts only if the gate's settings have not changed since then. For a gate with
    `against: baseline`, the pass must also have been against the version in `baseline`, the
    baseline model's current result. InputError is also raised if the log shows that any other gate
    stopped the version.
    """
    label = f"{model_result.dataset}/{model_result.model}"
    version_key = model_result.version.key if model_result.version else None
    if version_key in event_log.stopping_verdicts:
        description = event_log.stopping_verdicts[version_key][0].description
        raise InputError(
            f"Cannot export {label}: it was stopped by a gate, so no file was written.\n"
            f"{description}\nFix the model or change the gate, then run `rocflow run` again."
        )
    passed_keys = event_log.passed_gate_keys.get(version_key, set()) if version_key else set()
    for gate in gates:
        if compute_gate_key(gate, baseline) in passed_keys:
            continue
        hint = "Run `rocflow run` with this config first."
        if model_result.series:
            hint += (
                f" A gate on the series {model_result.series} may test only one of its members."
                f" To test this member, add a copy of the gate with `model: {model_result.model}`."
            )
        raise InputError(
            f"Cannot export {label}: it has not passed the gate {gate.metric}"
            f" {format_gate_rule(gate)} with the gate's current settings, so no file was written.\n"
            f"{hint}"
        )


def check_exported_model_passes(
    gates: Sequence[GateConfig],
    model_result: ModelResult,
    view: VersionView,
    run_results: Sequence[ModelResult],
    evaluation: EvaluationConfig,
    event_log: EventLog,
) -> None:
    """Raise InputError if the exported form of `model_result` would be stopped by a gate.

    An exported file has the model of one seed and one decision threshold, which `view` gives as
    `seed` and `operating_point`. The run may have evaluated `gates` on all seeds or at other
    thresholds, so each gate is evaluated again with the exported seed and threshold. A gate is
    skipped if the run already used both.

    `run_results` are the results of all the config's models, and must include the baseline.
    """
    assert model_result.version
    comparator = VersionComparator(evaluation, CACHE_DIRECTORY, evaluation.rank_by)
    metrics = get_metric_definitions(evaluation)
    seed = (model_result.version.key, view.seed[1]) if view.seed else None
    has_one_threshold = model_result.version.manifest.layout.positive is not None
    for gate in gates:
        operating_point = gate.at
        if has_one_threshold and (gate.at or metrics[gate.metric].is_thresholded):
            operating_point = view.operating_point
        if seed is None and operating_point == gate.at:
            continue
        exported_gate = replace(
            gate, model=model_result.model, dataset=model_result.dataset, at=operating_point
        )
        evaluator = GateEvaluator(
            exported_gate, evaluation, run_results, event_log, comparator, seed
        )
        for verdict in evaluator.iter_verdicts():
            if not verdict.stops:
                continue
            if seed and operating_point == gate.at:
                condition = f"with only seed {seed[1]}"
                hint = (
                    "Only the first seed is exported. Reduce the variance between seeds, or list"
                    " another seed first in `seeds`."
                )
            else:
                condition = "at the threshold that the exported file would use"
                hint = (
                    "An exported file has one threshold. Set the same `at` on every gate whose"
                    " metric depends on a threshold."
                )
            raise InputError(
                f"Cannot export {model_result.dataset}/{model_result.model}: the model passed its"
                f" gates in the run, but does not pass {condition}, so no file was written.\n"
                f"{verdict.description}\n{hint}"
            )
