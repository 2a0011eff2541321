"""The entry point of a full evaluation: every table and finding for one model's predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rocflow.records import NO_ESTIMATE, Estimate, Finding, Part, Table
from rocflow.stats.checks import run_checks
from rocflow.stats.confusion import Confusion
from rocflow.stats.curve_tables import CurveCollector, ThresholdTableCollector, average_part_curves
from rocflow.stats.estimation import estimate_metrics
from rocflow.stats.metrics_table import build_metrics_tables
from rocflow.stats.model_estimates import ModelEstimates
from rocflow.stats.reliability import build_reliability_table
from rocflow.stats.sample import Sample
from rocflow.stats.settings import MetricId, Settings
from rocflow.stats.tables import find_estimate
from rocflow.stats.time_blocks import compute_dated_influence, group_by_blocks, select_blocks


@dataclass(frozen=True)
class Evaluation:
    """The result tables and findings of one model on one dataset."""

    tables: dict[str, Table]  # by name; a table that does not apply is omitted
    findings: tuple[Finding, ...]
    model_estimates: ModelEstimates | None = None  # for comparisons, if recomputing would be slow

    def get_estimate(self, metric_id: MetricId) -> Estimate:
        """Return the estimate in the row `metric_id` of the metrics table.

        If there is no such row, return `NO_ESTIMATE`, whose fields are all NaN.
        """
        estimate = find_estimate(self.tables["metrics"], metric_id)
        return NO_ESTIMATE if estimate is None else estimate


def evaluate_parts(
    parts: Sequence[Part],
    settings: Settings,
    frozen_thresholds: Mapping[tuple[str, str], float] | None = None,
) -> Evaluation:
    """Return all result tables and findings for `parts`, which are one model's predictions.

    With several parts, the metrics and the ROC and precision-recall curves are means over the
    parts. The confusion matrix, operating points, decision curve, score histograms and calibration
    table use the pooled rows of all parts. If the rows have dates and `select_blocks` detects
    variation between days, the intervals use days or blocks of days as sampling units.

    `frozen_thresholds` maps (operating-point rule, class name) to a threshold that was selected on
    another dataset. The rule is a string such as "sensitivity>=0.9" or "youden". If
    `frozen_thresholds` is None, the operating points select their thresholds on `parts`.
    """
    original_parts = parts
    blocks = select_blocks(compute_dated_influence(parts))
    parts = group_by_blocks(parts, blocks.block_count)
    samples = [Sample.from_part(part) for part in parts]
    pooled_sample = Sample.from_pooled_parts(parts, samples)

    threshold_collector = ThresholdTableCollector(pooled_sample, settings, frozen_thresholds)
    if len(parts) == 1:  # the metrics and all other tables share one ranking per class
        curve_collector = CurveCollector(pooled_sample, settings.confidence)
        callbacks = [curve_collector.add_ranking, threshold_collector.add_ranking]
        part_estimates = [estimate_metrics(pooled_sample, settings, ranking_callbacks=callbacks)]
        curve_tables = curve_collector.build_tables()
    else:
        part_estimates = []
        curve_collectors = {}
        for part, sample in zip(parts, samples, strict=True):
            curve_collectors[part.id] = CurveCollector(sample, confidence=None)
            callbacks = [curve_collectors[part.id].add_ranking]
            part_estimates.append(estimate_metrics(sample, settings, ranking_callbacks=callbacks))
        curve_tables = average_part_curves(curve_collectors)
        threshold_collector.rank_sample()

    tables = build_metrics_tables(parts, samples, part_estimates, settings, original_parts)
    tables |= curve_tables
    tables |= threshold_collector.build_tables()
    if pooled_sample.predicted_labels is not None:
        confusion = Confusion.from_sample(pooled_sample, pooled_sample.predicted_labels)
        tables["confusion"] = confusion.to_table()
    if pooled_sample.has_probabilities:
        tables["calibration"] = build_reliability_table(pooled_sample, settings.confidence)

    if blocks.block_count:  # too few blocks are reported as `few-days`, not as `few-rows`
        pooled_sample = replace(pooled_sample, groups=None)
    saturated_fractions = threshold_collector.list_saturated_fractions()
    findings = run_checks(parts, samples, pooled_sample, tables["metrics"], saturated_fractions)
    model_estimates = ModelEstimates.from_evaluation(
        original_parts, settings, part_estimates, blocks.block_count
    )
    return Evaluation(tables, (*findings, *blocks.list_findings()), model_estimates)
