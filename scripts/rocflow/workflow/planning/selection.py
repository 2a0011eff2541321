"""Implements `choose_on`: selects each model's best member and thresholds on one dataset."""

import math
from collections.abc import Sequence
from itertools import groupby

from rocflow.analysis.gates.criteria import select_best_member
from rocflow.analysis.views import VersionView
from rocflow.stats.settings import OperatingPoint, get_metric_definitions
from rocflow.stats.tables import concatenate_tables
from rocflow.store.repository import ResultsRepository
from rocflow.store.version import Version
from rocflow.workflow.planning.plan import Plan
from rocflow.workflow.planning.specs import Choice

# The rule, class and threshold of each operating point.
_PointThresholds = tuple[tuple[str, str, float], ...]


def make_choices(plan: Plan) -> dict[str, Choice | str]:
    """Select each model's best series member and thresholds on the `evaluation.choose_on` dataset.

    `plan` is the plan of that dataset, and its jobs must have run. The members of a series are
    ranked by the metric `evaluation.rank_by`. The result maps each key under `models` that `plan`
    evaluates to a `Choice`. The value is an error message instead if the model has no stored
    version, or if the metric is undefined for every member of the series.
    """
    config = plan.options.config
    evaluation = config.evaluation
    repository = ResultsRepository(config.results)
    dataset_name = str(evaluation.choose_on)
    metric = get_metric_definitions(evaluation)[evaluation.rank_by]
    choices: dict[str, Choice | str] = {}
    for name, spec_group in groupby(plan.specs, lambda spec: spec.member.config_name):
        specs = list(spec_group)
        model_results = [plan.get_model_result(spec, repository) for spec in specs]
        versions = [result.version for result in model_results if result.version]
        is_series = specs[0].member.series is not None
        if is_series:
            best_version = select_best_member(versions, metric)
        else:
            best_version = next(iter(versions), None)
        if best_version is None:
            if versions:
                choices[name] = (
                    f"evaluation.choose_on cannot select a member, because {metric.name} is"
                    f' undefined for every member on dataset "{dataset_name}".\n'
                    "Set evaluation.rank_by to a metric that is defined on that dataset."
                )
            else:
                choices[name] = (
                    "evaluation.choose_on cannot select a member or threshold, because the model"
                    f' has no successful evaluation on dataset "{dataset_name}".\n'
                    "Fix any error of the model on that dataset, and run `rocflow run`."
                )
            continue
        point_thresholds = _load_point_thresholds(best_version, evaluation.operating_points)
        decision_thresholds: tuple[tuple[str, float], ...] = ()
        if evaluation.operating_points and config.models[name].threshold is None:
            decision_thresholds = _select_decision_thresholds(point_thresholds, best_version)
        choices[name] = Choice(
            dataset=dataset_name,
            member=best_version.manifest.model if is_series else None,
            thresholds=point_thresholds,
            threshold=decision_thresholds,
        )
    return choices


def _load_point_thresholds(version: Version, points: Sequence[OperatingPoint]) -> _PointThresholds:
    """Return the distinct (operating point name, class, threshold) tuples of `points` in `version`.

    The thresholds are those for the validation rows that are not leaks. If no such result exists
    for one of `points`, or `points` is empty, the thresholds come from the version's whole
    `operating_points` table instead. NaN thresholds are dropped. Return () if `version` has no such
    table.
    """
    if "operating_points" not in version.table_names:
        return ()
    tables = [VersionView(operating_point=point).load_operating_points(version) for point in points]
    if tables and all(tables):
        table = concatenate_tables(tables)
    else:
        table = version.load_table("operating_points")
    rows = zip(table["rule"], table["class"], table["threshold"].tolist(), strict=True)
    defined_rows = [
        (rule, class_name, threshold)
        for rule, class_name, threshold in rows
        if not math.isnan(threshold)
    ]
    return tuple(dict.fromkeys(defined_rows))


def _select_decision_thresholds(
    point_thresholds: _PointThresholds, version: Version
) -> tuple[tuple[str, float], ...]:
    """Return the (class, threshold) pairs of the first operating point in `point_thresholds`.

    `point_thresholds` has (operating point name, class, threshold) tuples. Return () if there are
    no tuples, or if `version` is multiclass, because a multiclass prediction is the class with the
    largest score and uses no threshold.
    """
    if not point_thresholds:
        return ()
    if version.manifest.layout.positive is None and version.load_array("labels").ndim == 1:
        return ()
    first_rule = point_thresholds[0][0]
    return tuple(
        (class_name, threshold)
        for rule, class_name, threshold in point_thresholds
        if rule == first_rule
    )
