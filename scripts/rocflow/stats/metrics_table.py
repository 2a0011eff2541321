"""Builds the metrics table: every metric with its interval, for all rows and for each slice."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rocflow.records import IntArray, Part, Table
from rocflow.stats.estimation import MetricEstimates, estimate_metrics
from rocflow.stats.intervals import SamplingDesign, build_interval_columns
from rocflow.stats.part_aggregation import PartAggregator
from rocflow.stats.sample import Sample, count_row_copies, iter_slice_rows
from rocflow.stats.settings import HEADLINE_METRICS, Settings, get_headline_id
from rocflow.stats.slice_tests import build_slice_tests_table
from rocflow.stats.tables import ID_COLUMNS, build_table, concatenate_tables
from rocflow.stats.time_blocks import MIN_BLOCKS


@dataclass(frozen=True)
class _SliceEstimates:
    """A subset of a model's rows, with its sample and estimates in each part that contains it.

    The subset is a user-defined slice, one fold or seed, or all rows.
    """

    name: str  # "" for all rows
    parts: Sequence[Part]
    samples: Sequence[Sample]
    part_estimates: Sequence[MetricEstimates]
    row_indices: Sequence[IntArray] | None = None  # the slice's rows in each part; None: all

    def compute_means(self) -> MetricEstimates:
        """Return each metric's mean over `parts`, by metric id.

        The variance of each mean allows for the sampling of rows, and for folds and seeds if there
        are any.
        """
        aggregator = PartAggregator.from_parts(self.parts, self.row_indices)
        return {
            metric_id: aggregator.compute_mean(
                [estimates[metric_id] for estimates in self.part_estimates]
            )
            for metric_id in self.part_estimates[0]
        }

    def _count_distinct_rows(self, part_row_counts: Sequence[int]) -> int:
        """Return the number of distinct dataset rows, given a row count for each of `parts`.

        Each dataset row occurs once for every (cross-validation repeat, seed) pair. The sum of
        `part_row_counts` is therefore divided by the number of those pairs, and rounded.
        """
        return round(sum(part_row_counts) / count_row_copies(self.parts))

    def count_rows(self, class_index: int | None = None) -> int:
        """Count the slice's distinct rows of nonzero weight whose label for `class_index` is known.

        If `class_index` is None, a known label for any class suffices.
        """
        return self._count_distinct_rows(
            [sample.count_rows(class_index) for sample in self.samples]
        )

    def to_table(self, means: MetricEstimates, settings: Settings, has_parts: bool) -> Table:
        """Return this slice's portion of the metrics table, with one table row for each of `means`.

        `means` is the result of `compute_means`. `settings` selects the method and the level of the
        confidence intervals. Pass `has_parts=True` if the model has several parts, which adds two
        columns. The column `parts` is the number of parts that contain the slice. The column `sd`
        is the metric's standard deviation over those parts, or NaN if there is only one.
        """
        first_sample = self.samples[0]
        row_counts = {"": self.count_rows()}
        positive_counts = {"": math.nan}
        for class_index, class_name in enumerate(first_sample.classes):
            if first_sample.is_multilabel:
                row_counts[class_name] = self.count_rows(class_index)
            else:
                row_counts[class_name] = row_counts[""]
            supports = [sample.support[class_index] for sample in self.samples]
            positive_counts[class_name] = self._count_distinct_rows(supports)

        columns: dict[str, Any] = dict(zip(ID_COLUMNS, zip(*means, strict=True), strict=True))
        columns["slice"] = self.name
        columns |= build_interval_columns(means, settings, SamplingDesign.from_parts(self.parts))
        columns["rows"] = [row_counts[metric_id.class_] for metric_id in means]
        columns["positives"] = np.array(
            [positive_counts[metric_id.class_] for metric_id in means], dtype=float
        )
        if has_parts:
            part_values = np.array(
                [
                    [estimates[metric_id].value for metric_id in means]
                    for estimates in self.part_estimates
                ]
            )
            columns["sd"] = part_values.std(axis=0, ddof=1) if len(part_values) > 1 else math.nan
            columns["parts"] = len(part_values)
        return build_table(columns)


def build_metrics_tables(
    parts: Sequence[Part],
    samples: Sequence[Sample],
    part_estimates: Sequence[MetricEstimates],
    settings: Settings,
    original_parts: Sequence[Part],
) -> dict[str, Table]:
    """Return a model's `metrics` and `slice_tests` tables, by name.

    The `metrics` table has results for all rows together and for each slice. With several parts,
    that table also has results for each fold and each seed. The `slice_tests` table compares each
    slice with the other slices of its variable, and is omitted if no slice can be tested.

    `samples` has the `Sample` of each of `parts`, and `part_estimates` has the metrics that were
    estimated on each sample. `original_parts` are the same parts before `group_by_blocks` replaced
    their groups with blocks of days.
    """
    all_rows = _SliceEstimates("", parts, samples, part_estimates)
    has_parts = len(parts) > 1
    slice_tables = [all_rows.to_table(all_rows.compute_means(), settings, has_parts)]
    positive_class = parts[0].layout.positive_name
    headline_ids = [get_headline_id(name, positive_class) for name in HEADLINE_METRICS]
    slice_headlines = {}
    slice_row_counts = {}
    for user_slice in _iter_user_slices(all_rows, settings, original_parts):
        means = user_slice.compute_means()
        slice_tables.append(user_slice.to_table(means, settings, has_parts))
        slice_row_counts[user_slice.name] = user_slice.count_rows()
        for metric_id in headline_ids:
            # Drop the influence values, so that the slice's rows can be freed.
            estimate = replace(means[metric_id], get_influence=None)
            slice_headlines[metric_id._replace(slice=user_slice.name)] = estimate
    if has_parts:
        for part_slice in _iter_part_slices(all_rows):
            means = part_slice.compute_means()
            slice_tables.append(part_slice.to_table(means, settings, has_parts))

    tables = {"metrics": concatenate_tables(slice_tables)}
    slice_tests = build_slice_tests_table(slice_headlines, slice_row_counts, settings.confidence)
    if slice_tests is not None:
        tables["slice_tests"] = slice_tests
    return tables


def _iter_user_slices(
    all_rows: _SliceEstimates, settings: Settings, original_parts: Sequence[Part]
) -> Iterator[_SliceEstimates]:
    """Estimate every metric on each non-empty `variable=value` slice, and yield the results.

    `all_rows` holds the model's parts and samples before slicing, and its parts define the slice
    variables. `original_parts` are the same parts before `group_by_blocks` replaced their groups
    with blocks of days.
    """
    for variable, column in all_rows.parts[0].slices.items():
        part_slices = [
            dict(iter_slice_rows({variable: part.slices[variable]})) for part in all_rows.parts
        ]
        for value in column.categories:
            name = f"{variable}={value}"
            rows_by_part = {
                part_index: slices[name]
                for part_index, slices in enumerate(part_slices)
                if name in slices
            }
            if rows_by_part:
                yield _estimate_slice(name, rows_by_part, all_rows, settings, original_parts)


def _estimate_slice(
    name: str,
    rows_by_part: Mapping[int, IntArray],
    all_rows: _SliceEstimates,
    settings: Settings,
    original_parts: Sequence[Part],
) -> _SliceEstimates:
    """Estimate every metric on the slice `name`, separately in each part with rows of the slice.

    `all_rows` holds the model's parts and samples before slicing. `rows_by_part` maps an index into
    `all_rows.parts` to the indices of the slice's rows in that part. A user-defined metric whose
    function fails on the slice gets the value NaN.

    `original_parts` are the parts before their rows were grouped into blocks of days. If the rows
    are grouped in that way and the slice spans fewer than `MIN_BLOCKS` blocks,
    `_group_slice_by_day` derives new groups for the slice from `original_parts`.
    """
    row_indices = list(rows_by_part.values())
    parts = [all_rows.parts[index] for index in rows_by_part]
    samples = [all_rows.samples[index].take_rows(rows) for index, rows in rows_by_part.items()]
    if _has_too_few_blocks(all_rows.parts, original_parts, rows_by_part):
        parts = _group_slice_by_day([original_parts[index] for index in rows_by_part], row_indices)
        samples = [
            replace(sample, groups=None if part.groups is None else part.groups[rows])
            for sample, part, rows in zip(samples, parts, row_indices, strict=True)
        ]
    estimates = [estimate_metrics(sample, settings, raise_user_errors=False) for sample in samples]
    return _SliceEstimates(name, parts, samples, estimates, row_indices)


def _has_too_few_blocks(
    parts: Sequence[Part], original_parts: Sequence[Part], rows_by_part: Mapping[int, IntArray]
) -> bool:
    """Return whether the rows of a slice span fewer than `MIN_BLOCKS` blocks of days.

    `rows_by_part` maps an index into `parts` to the indices of the slice's rows in that part.
    `original_parts` are the same parts before `group_by_blocks` was applied. Return False if
    `parts` are not grouped into blocks of days, which is the case if they have no groups or have
    the same groups as `original_parts`.
    """
    blocks: set[int] = set()
    for part_index, row_indices in rows_by_part.items():
        groups = parts[part_index].groups
        if groups is None or groups is original_parts[part_index].groups:
            return False
        blocks.update(np.unique(groups[row_indices]).tolist())
    return len(blocks) < MIN_BLOCKS


def _group_slice_by_day(
    original_parts: Sequence[Part], row_indices: Sequence[IntArray]
) -> list[Part]:
    """Return copies of `original_parts` whose groups are the days, for estimating one slice.

    `row_indices` has the indices of the slice's rows in each part. If those rows span fewer than
    `MIN_BLOCKS` days, the parts are returned unchanged, so the slice's intervals exclude the
    variation between days. The returned parts keep all of their rows in both cases.
    """
    days = [
        part.days[rows]
        for part, rows in zip(original_parts, row_indices, strict=True)
        if part.days is not None
    ]
    if len(np.unique(np.concatenate(days))) < MIN_BLOCKS:
        return list(original_parts)
    return [replace(part, groups=part.days) for part in original_parts]


def _iter_part_slices(all_rows: _SliceEstimates) -> Iterator[_SliceEstimates]:
    """Yield a `_SliceEstimates` for each fold of `all_rows`, and then for each seed.

    Each result holds the parts that belong to that fold or seed, with their existing samples and
    estimates. If there are both folds and seeds, the result for a fold has one part per seed, and
    the result for a seed has one part per fold.
    """
    names = dict.fromkeys(name for part in all_rows.parts for name in part.id.slice_names)
    for name in sorted(names, key=lambda name: name.startswith("seed=")):
        part_indices = [
            index for index, part in enumerate(all_rows.parts) if name in part.id.slice_names
        ]
        yield _SliceEstimates(
            name,
            [all_rows.parts[index] for index in part_indices],
            [all_rows.samples[index] for index in part_indices],
            [all_rows.part_estimates[index] for index in part_indices],
        )
