"""Computes a single AUC with its interval, without a full evaluation."""

from collections.abc import Sequence

import numpy as np

from rocflow.records import Estimate, Part
from rocflow.stats.estimation import estimate_metrics
from rocflow.stats.influence import UNDEFINED_ESTIMATE, MetricEstimate
from rocflow.stats.intervals import SamplingDesign, build_interval_columns
from rocflow.stats.kernels.unweighted_auc import compute_unweighted_auc
from rocflow.stats.kernels.weighted_auc import compute_weighted_auc
from rocflow.stats.metrics.areas import ROC_AUC
from rocflow.stats.part_aggregation import PartAggregator
from rocflow.stats.sample import Sample
from rocflow.stats.sampling_units import EffectiveSampleSize
from rocflow.stats.settings import Average, MetricId, Settings
from rocflow.stats.tables import read_estimate
from rocflow.stats.time_blocks import compute_dated_influence, group_by_blocks, select_blocks

MIN_FAST_PATH_ROW_COUNT = 100_000


def estimate_roc_auc(parts: Sequence[Part], average: Average, settings: Settings) -> Estimate:
    """Return the mean AUC over `parts`, with its standard error and confidence interval.

    If the dataset has a positive class, the AUC is that of the positive class, and `average` is
    ignored. Otherwise `average` selects how the classes are averaged: "macro", "micro", "weighted"
    or "ovo" (one-vs-one). `settings` selects the method and the confidence level of the interval.

    The result is NaN if the AUC is undefined in any part, or if `average` is "ovo" and the data is
    multi-label.
    """
    blocks = select_blocks(compute_dated_influence(parts))
    parts = group_by_blocks(parts, blocks.block_count)
    samples = [Sample.from_part(part) for part in parts]
    positive_class = parts[0].layout.positive_name
    if positive_class is None:
        metric_id = MetricId("roc_auc", average)
    else:
        metric_id = MetricId("roc_auc", class_=positive_class)

    estimate = None
    if len(parts) == 1 and settings.intervals != "bootstrap":
        estimate = _try_fast_path(samples[0])
    if estimate is None:
        part_estimates = [
            estimate_metrics(sample, settings, [metric_id]).get(metric_id, UNDEFINED_ESTIMATE)
            for sample in samples
        ]
        estimate = PartAggregator.from_parts(parts).compute_mean(part_estimates)
    design = SamplingDesign.from_parts(parts)
    return read_estimate(build_interval_columns({metric_id: estimate}, settings, design), 0)


def _try_fast_path(sample: Sample) -> MetricEstimate | None:
    """Return the AUC of `sample` from a compiled kernel, or None if no kernel applies.

    The estimate has a variance, but no influence values. A kernel applies if `sample` is binary,
    has no groups, has at least `MIN_FAST_PATH_ROW_COUNT` rows in total, and has at least two rows
    of each class. If `sample` has weights, the nonzero weights must not all be equal.
    """
    is_binary_ungrouped = sample.positive_index is not None and sample.groups is None
    if not is_binary_ungrouped or len(sample) < MIN_FAST_PATH_ROW_COUNT:
        return None
    scores = sample.ranking_scores[:, 0]
    positive_mask = sample.get_class_mask(sample.ranked_class_indices[0])
    if sample.weights is None:
        result = compute_unweighted_auc(scores, positive_mask)
        if result is None:
            return None
        auc, variance, variance_sample_size = result
        positive_count = int(np.count_nonzero(positive_mask))
        positives = EffectiveSampleSize.from_independent_rows(positive_count)
        negatives = EffectiveSampleSize.from_independent_rows(len(sample) - positive_count)
    elif sample.has_unequal_weights:
        weighted_result = compute_weighted_auc(scores, positive_mask, sample.weights)
        if weighted_result is None:
            return None
        auc, variance, variance_sample_size, kish_sizes, row_counts = weighted_result
        negatives = EffectiveSampleSize(kish_sizes[0], row_counts[0], kish_sizes[0])
        positives = EffectiveSampleSize(kish_sizes[1], row_counts[1], kish_sizes[1])
    else:
        return None
    nominal_size = ROC_AUC.compute_nominal_size(auc, positives, negatives, 1.0)
    return MetricEstimate(auc, variance, variance_sample_size, nominal_size)
