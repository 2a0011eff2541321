"""Computes each model's estimates once, and pairs them for comparisons."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import IO, Any

import numpy as np

from rocflow.hashing import hash_arrays, hash_json
from rocflow.records import Difference, FloatArray, Part
from rocflow.stats.estimation import MetricEstimates, estimate_metrics
from rocflow.stats.influence import UNDEFINED_ESTIMATE, MetricEstimate, NominalSampleSize
from rocflow.stats.kernels.jit import LARGE_SCORE_COUNT
from rocflow.stats.metrics import METRICS
from rocflow.stats.paired_difference import compute_paired_difference
from rocflow.stats.part_aggregation import AggregatedEstimate, PartAggregator
from rocflow.stats.row_subsets import hash_rows, select_shared_rows, select_slice
from rocflow.stats.sample import Sample
from rocflow.stats.settings import HEADLINE_METRICS, MetricId, Settings, get_headline_id
from rocflow.stats.time_blocks import (
    DatedInfluence,
    compute_dated_influence,
    group_by_blocks,
    select_blocks,
    select_paired_blocks,
)

_MIN_FLOAT32_UNIT_COUNT = 100_000  # this many influence values or more are stored as float32
_HASHED_ROW_COUNT = 10_000  # the approximate number of rows per part whose scores are hashed


@dataclass(frozen=True)
class ModelEstimates:
    """One model's metric estimates, influence values and data digests, for paired tests.

    A comparison needs nothing else, so the model's scores can be freed.
    """

    metrics: Mapping[str, AggregatedEstimate]
    positive_class: str | None  # the class of the headline metrics
    rows_digest: str  # of the rows and their labels
    scores_digest: str  # of a subsample of the scores
    thresholds_digest: str  # of the decision thresholds
    settings_digest: str  # of the settings that determine values and replicates
    is_dated: bool = False
    block_count: int = 0  # as in `TimeBlocks`

    @classmethod
    def from_evaluation(
        cls,
        parts: Sequence[Part],
        settings: Settings,
        part_estimates: Sequence[MetricEstimates],
        block_count: int = 0,
    ) -> ModelEstimates | None:
        """Return a model's mean estimates, to be cached for later paired tests, or None.

        `part_estimates` has the metrics that were estimated on each of `parts` under `settings`.
        The result has the mean over the parts of each of `HEADLINE_METRICS` and of each
        user-defined metric. `block_count` is the number of blocks of days that the estimates used
        as sampling units, or 0 if the rows were not grouped by time.

        Return None if `parts` have fewer than `LARGE_SCORE_COUNT` scores in total and no metric is
        bootstrapped, because the estimates are then cheap to recompute.
        """
        is_bootstrapped = bool(settings.metrics) or settings.intervals == "bootstrap"
        if not is_bootstrapped and sum(part.scores.size for part in parts) < LARGE_SCORE_COUNT:
            return None
        metric_ids = _list_headline_ids(parts, [*HEADLINE_METRICS, *settings.metrics])
        return cls._aggregate_parts(parts, settings, metric_ids, part_estimates, block_count)

    @classmethod
    def from_parts(
        cls,
        parts: Sequence[Part],
        settings: Settings,
        metric_ids: Sequence[MetricId],
        block_count: int = 0,
    ) -> ModelEstimates:
        """Estimate `metric_ids` on each of `parts`, and return each metric's mean over the parts.

        If `block_count` is not 0, the rows are first grouped into that many blocks of consecutive
        days. Every metric is NaN if any part has no rows. A user-defined metric is also NaN if its
        function in `settings` is still a `file.py:name` string that has not been imported.
        """
        unloaded_names = {
            name for name, metric in settings.metrics.items() if not callable(metric.function)
        }
        computable_ids = [
            metric_id for metric_id in metric_ids if metric_id.metric not in unloaded_names
        ]
        part_estimates: list[MetricEstimates] = []
        for part in group_by_blocks(parts, block_count):
            if len(part.labels):
                sample = Sample.from_part(part)
                part_estimates.append(estimate_metrics(sample, settings, computable_ids))
            else:
                part_estimates.append({})
        return cls._aggregate_parts(parts, settings, metric_ids, part_estimates, block_count)

    @classmethod
    def _aggregate_parts(
        cls,
        parts: Sequence[Part],
        settings: Settings,
        metric_ids: Sequence[MetricId],
        part_estimates: Sequence[MetricEstimates],
        block_count: int,
    ) -> ModelEstimates:
        """Average each of `metric_ids` over the parts, and return the means as `ModelEstimates`.

        `part_estimates` has the estimates of each of `parts`. `block_count` is the number of blocks
        of days that the estimates used as sampling units, or 0 if the rows were not grouped by
        time. The result also has hashes of the rows, the scores, the thresholds and `settings`. An
        array of at least `_MIN_FLOAT32_UNIT_COUNT` influence values is converted to float32 to save
        memory.
        """
        aggregator = PartAggregator.from_parts(group_by_blocks(parts, block_count))
        metrics = {}
        for metric_id in metric_ids:
            aggregate = aggregator.aggregate_estimates(
                [estimates.get(metric_id, UNDEFINED_ESTIMATE) for estimates in part_estimates]
            )
            influence = aggregate.influence
            if influence is not None and influence.size >= _MIN_FLOAT32_UNIT_COUNT:
                aggregate = replace(aggregate, influence=influence.astype(np.float32))
            metrics[metric_id.metric] = aggregate
        score_subsamples = [
            part.scores[:: len(part.scores) // _HASHED_ROW_COUNT + 1] for part in parts
        ]
        return cls(
            metrics,
            positive_class=parts[0].layout.positive_name,
            rows_digest=hash_rows(parts),
            scores_digest=hash_arrays(*score_subsamples),
            thresholds_digest=hash_json([part.layout.thresholds for part in parts]),
            settings_digest=_hash_settings(settings),
            is_dated=parts[0].days is not None,
            block_count=block_count,
        )

    def save_npz(self, file: IO[bytes]) -> None:
        """Write these estimates to `file` in NumPy's .npz format, which `load_npz` reads.

        The first array is a JSON string of all fields except the influence values. Each further
        array has the influence values of one metric, and is empty if the metric has none.
        """
        header_metrics = {}
        influence_arrays = []
        for name, aggregate in self.metrics.items():
            header_metrics[name] = replace(aggregate, influence=None)
            influence = aggregate.influence
            influence_arrays.append(np.zeros(0) if influence is None else influence)
        header = json.dumps(asdict(replace(self, metrics=header_metrics)), default=float)
        np.savez(file, header, *influence_arrays)

    @classmethod
    def load_npz(
        cls, file: IO[bytes], metric_names: Collection[str], settings: Settings
    ) -> ModelEstimates | None:
        """Read and return the estimates of `metric_names` from a `file` that `save_npz` wrote.

        Return None if `file` lacks any of `metric_names`. Also return None if the stored estimates
        used settings that differ from `settings` in `resamples`, in `max_fpr`, or in whether
        `intervals` is "bootstrap". Exceptions from parsing a corrupt file are not caught.
        """
        with np.load(file) as arrays:
            header = json.loads(str(arrays["arr_0"]))
            stored_names = list(header["metrics"])
            has_all_metrics = set(metric_names) <= set(stored_names)
            if header["settings_digest"] != _hash_settings(settings) or not has_all_metrics:
                return None
            metrics = {}
            for name in metric_names:
                influence = arrays[f"arr_{stored_names.index(name) + 1}"]
                metrics[name] = _deserialize_aggregate(header["metrics"][name], influence)
        return cls(**header | {"metrics": metrics})

    def compute_differences(
        self, other: ModelEstimates, settings: Settings
    ) -> dict[str, Difference]:
        """Return the paired difference, this model minus `other`, for each metric by name.

        Each difference has an interval and a p-value. Both models must be estimated on the same
        rows.
        """
        return {
            name: compute_paired_difference(
                aggregate,
                other.metrics[name],
                settings.confidence,
                use_delong_test=settings.intervals == "delong" and name == "roc_auc",
                has_same_predictions=self._has_same_predictions(other, name),
            )
            for name, aggregate in self.metrics.items()
        }

    def _has_same_predictions(self, other: ModelEstimates, metric_name: str) -> bool:
        """Return whether this model and `other` appear to give `metric_name` equal inputs.

        The hashes of the two models' scores must be equal. Those hashes cover at most about
        `_HASHED_ROW_COUNT` rows per part, so the check is approximate. If the metric is
        user-defined or is computed from predicted labels, the decision thresholds must be equal
        too.
        """
        if self.scores_digest != other.scores_digest:
            return False
        may_use_thresholds = metric_name not in METRICS or METRICS[metric_name].is_thresholded
        return not may_use_thresholds or self.thresholds_digest == other.thresholds_digest


def _deserialize_aggregate(fields: dict[str, Any], influence: FloatArray) -> AggregatedEstimate:
    """Rebuild an `AggregatedEstimate` from its JSON `fields` and its `influence` array.

    An empty `influence` array is restored as None.
    """
    nominal_size = NominalSampleSize(**fields["estimate"]["nominal_size"])
    estimate = MetricEstimate(**fields["estimate"] | {"nominal_size": nominal_size})
    aggregate = AggregatedEstimate(**fields)
    return replace(aggregate, estimate=estimate, influence=influence if influence.size else None)


def _list_headline_ids(parts: Sequence[Part], metric_names: Sequence[str]) -> list[MetricId]:
    return [get_headline_id(name, parts[0].layout.positive_name) for name in metric_names]


def _hash_settings(settings: Settings) -> str:
    """Return a digest of the `settings` that affect metric values and bootstrap replicates.

    Those are `resamples`, `max_fpr`, and whether `intervals` is "bootstrap".
    """
    return hash_json([settings.intervals == "bootstrap", settings.resamples, settings.max_fpr])


# Applies a parser to the named model's cache file. Returns None if that is missing or corrupt.
type CacheReader = Callable[[str, EstimatesParser], ModelEstimates | None]
type EstimatesParser = Callable[[IO[bytes]], ModelEstimates | None]


@dataclass
class ModelComparator:
    """Runs paired tests on named models, and keeps their estimates in memory until released.

    A pair is estimated again only if its two models have different rows, or if the pair needs other
    blocks of days than a model does alone.
    """

    load_parts: Callable[[str], Sequence[Part]]
    settings: Settings
    metrics: Sequence[str] | MetricId  # the names of metrics, for their headline rows, or one row
    read_cache: CacheReader | None
    _estimates_by_model: dict[str, ModelEstimates] = field(default_factory=dict)
    # For dated rows: a pair may need a coarser unit than one of its models does alone.
    _estimates_by_block_count: dict[str, dict[int, ModelEstimates]] = field(default_factory=dict)
    _dated_influence: dict[str, DatedInfluence | None] = field(default_factory=dict)

    def get_estimates(self, model_name: str) -> ModelEstimates:
        """Return the estimates of `model_name` from memory or `read_cache`, or else compute them.

        The result stays in memory until `release_model` is called.
        """
        if model_name not in self._estimates_by_model:
            estimates = self._load_cached_estimates(model_name)
            if estimates is None:
                estimates = self._estimate_single_model(model_name)
            self._estimates_by_model[model_name] = estimates
        return self._estimates_by_model[model_name]

    def release_model(self, model_name: str) -> None:
        """Free the estimates and influence values that are held in memory for `model_name`."""
        self._estimates_by_model.pop(model_name, None)
        self._estimates_by_block_count.pop(model_name, None)
        self._dated_influence.pop(model_name, None)

    def compare_pair(self, first: str, second: str) -> dict[str, Difference]:
        """Return the paired differences, model `first` minus model `second`, by metric name.

        If the two models have different rows, both are estimated again on the rows that they share.
        If the rows have dates, `select_paired_blocks` decides whether the test uses blocks of
        consecutive days as its sampling units, and how many blocks there are.
        """
        first_estimates = self.get_estimates(first)
        second_estimates = self.get_estimates(second)
        if first_estimates.rows_digest != second_estimates.rows_digest:
            first_estimates, second_estimates = self._estimate_shared_rows(first, second)
        elif first_estimates.is_dated:
            blocks = select_paired_blocks(
                self._get_dated_influence(first), self._get_dated_influence(second)
            )
            first_estimates = self._get_blocked_estimates(first, blocks.block_count)
            second_estimates = self._get_blocked_estimates(second, blocks.block_count)
        return first_estimates.compute_differences(second_estimates, self.settings)

    def compare_pairs(
        self, pairs: Sequence[tuple[str, str]]
    ) -> dict[tuple[str, str], dict[str, Difference]]:
        """Return the result of `compare_pair` for each of `pairs` of model names, keyed by pair.

        Each model's estimates are freed from memory after its last pair.
        """
        last_use = {name: index for index, pair in enumerate(pairs) for name in pair}
        differences = {}
        for index, pair in enumerate(pairs):
            differences[pair] = self.compare_pair(*pair)
            for name in pair:
                if last_use[name] == index:
                    self.release_model(name)
        return differences

    def _estimate_shared_rows(
        self, first: str, second: str
    ) -> tuple[ModelEstimates, ModelEstimates]:
        """Return the estimates of the models `first` and `second` on the rows that both scored.

        If `self.metrics` is a `MetricId` with a slice such as `site=north`, the slice variables of
        `first` determine the rows. If that slice is a fold or a seed, `first` is restricted to that
        fold or seed, and so is `second` if `second` has such a part. If dated rows are grouped into
        blocks of days, both models use the same blocks.
        """
        all_second_parts = self.load_parts(second)
        matching_parts = [
            part for part in all_second_parts if self._slice_name in part.id.slice_names
        ]
        first_parts, second_parts = select_shared_rows(
            self._load_slice_parts(first), matching_parts or all_second_parts
        )
        blocks = select_paired_blocks(
            compute_dated_influence(first_parts), compute_dated_influence(second_parts)
        )
        return (
            self._estimate_parts(first_parts, blocks.block_count),
            self._estimate_parts(second_parts, blocks.block_count),
        )

    def _get_dated_influence(self, model_name: str) -> DatedInfluence | None:
        if model_name not in self._dated_influence:
            parts = self._load_slice_parts(model_name)
            self._dated_influence[model_name] = compute_dated_influence(parts)
        return self._dated_influence[model_name]

    def _estimate_single_model(self, model_name: str) -> ModelEstimates:
        """Load the predictions of `model_name`, and compute and return the model's estimates.

        If the rows have dates, `select_blocks` decides from this model alone whether to group the
        rows into blocks of days. The result of `compute_dated_influence` is stored in
        `_dated_influence`, for reuse in paired tests.
        """
        parts = self._load_slice_parts(model_name)
        influence = compute_dated_influence(parts)
        self._dated_influence[model_name] = influence
        return self._estimate_parts(parts, select_blocks(influence).block_count)

    def _get_blocked_estimates(self, model_name: str, block_count: int) -> ModelEstimates:
        """Return the estimates of `model_name` with rows in `block_count` blocks of days.

        A `block_count` of 0 means no grouping by time. The result is computed once and kept in
        memory.
        """
        default_estimates = self.get_estimates(model_name)
        if default_estimates.block_count == block_count:
            return default_estimates
        cache = self._estimates_by_block_count.setdefault(model_name, {})
        if block_count not in cache:
            parts = self._load_slice_parts(model_name)
            cache[block_count] = self._estimate_parts(parts, block_count)
        return cache[block_count]

    @property
    def _slice_name(self) -> str:
        return self.metrics.slice if isinstance(self.metrics, MetricId) else ""

    def _load_slice_parts(self, model_name: str) -> list[Part]:
        return select_slice(self.load_parts(model_name), self._slice_name)

    def _load_cached_estimates(self, model_name: str) -> ModelEstimates | None:
        """Return the stored estimates of `model_name` from `read_cache`, or None if unusable.

        Return None if `read_cache` is None, or if the cache file is missing, is corrupt, was
        computed with different settings, or lacks a metric in `self.metrics`. If `self.metrics` is
        a single `MetricId`, also return None unless that id denotes the headline value of a
        built-in metric on all rows.
        """
        if self.read_cache is None:
            return None
        parse = partial(ModelEstimates.load_npz, settings=self.settings)
        if not isinstance(self.metrics, MetricId):
            return self.read_cache(model_name, partial(parse, metric_names=self.metrics))
        metric_id = self.metrics
        if metric_id.metric in self.settings.metrics:
            return None  # an earlier version's cached values may come from an earlier function
        estimates = self.read_cache(model_name, partial(parse, metric_names=[metric_id.metric]))
        # The cache holds only the headline row of each metric.
        if estimates and metric_id == get_headline_id(metric_id.metric, estimates.positive_class):
            return estimates
        return None

    def _estimate_parts(self, parts: Sequence[Part], block_count: int) -> ModelEstimates:
        if isinstance(self.metrics, MetricId):
            metric_ids = [self.metrics._replace(slice="")]
        else:
            metric_ids = _list_headline_ids(parts, self.metrics)
        return ModelEstimates.from_parts(parts, self.settings, metric_ids, block_count)
