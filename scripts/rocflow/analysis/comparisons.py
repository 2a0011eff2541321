"""Computes paired differences between stored versions, and caches the results on disk."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from rocflow.analysis.pairing import CaseIdentifier, align_versions, get_rows_key
from rocflow.analysis.views import VersionView, remove_leaking_rows
from rocflow.cache import read_cache_file, read_cached_json, write_cache_file, write_cached_json
from rocflow.hashing import hash_json, hash_package_source
from rocflow.records import NO_ESTIMATE, Difference, Estimate
from rocflow.stats import comparison
from rocflow.stats.settings import HEADLINE_METRICS, MetricId, Settings, get_metric_definitions
from rocflow.stats.tables import find_estimate
from rocflow.store.version import Version

if TYPE_CHECKING:
    from rocflow.stats.evaluation import Evaluation

VersionPair = tuple[Version, Version]


@dataclass(frozen=True)
class PairedTest:
    """The differences in metrics between two versions, on the cases with the same label in both."""

    differences: dict[str, Difference]  # the first version minus the second, by metric name
    shared_case_count: int
    matched_by: CaseIdentifier
    is_partial: bool = False  # see `Pairing.is_partial`


def run_paired_test(first: Version, second: Version) -> PairedTest | None:
    """Run a paired test of `first` against `second` in each of `HEADLINE_METRICS`.

    Each difference in the result is the value of `first` minus the value of `second`. The test uses
    the cases that both versions share, and the evaluation settings of `first`. Returns None if
    `align_versions` cannot pair the versions, for example because fewer than half of the cases of
    the smaller version are in the other version.
    """
    return VersionComparator(first.get_settings()).run_paired_test(first, second)


def save_influence_values(cache_directory: Path, version: Version, evaluation: Evaluation) -> None:
    """Write the influence values in `evaluation` to a file under `cache_directory`.

    `evaluation` must be the evaluation of `version`. The file lets a later paired test of `version`
    run without reading the scores. Does nothing if the file already exists, or if `evaluation` has
    no influence values, as for a small dataset.
    """
    path = _get_influence_path(cache_directory, version)
    if evaluation.model_estimates and not path.exists():
        write_cache_file(path, evaluation.model_estimates.save_npz)


def prune_influence_values(cache_directory: Path, retained_versions: Iterable[Version]) -> None:
    """Delete the files of influence values in `cache_directory` that are no longer needed.

    Only the files of `retained_versions` are kept. Influence values can take more disk space than
    the version itself, and can be recomputed from the scores.
    """
    retained_paths = {
        _get_influence_path(cache_directory, version) for version in retained_versions
    }
    for path in set((cache_directory / "influence").glob("*.npz")) - retained_paths:
        path.unlink(missing_ok=True)


def _get_influence_path(cache_directory: Path, version: Version) -> Path:
    return cache_directory / "influence" / f"{hash_json(_get_content_key(version))[:24]}.npz"


def _get_result_path(cache_directory: Path, cache_key: str) -> Path:
    return cache_directory / "differences" / f"{cache_key}.json"


def _get_content_key(version: Version) -> tuple[str, str]:
    """Return the name of `version` and the SHA-256 of its scores, for use in cache keys.

    The name alone is not enough. If a version of a nondeterministic model is deleted and stored
    again, the name is the same but the scores differ.
    """
    return version.name, version.manifest.outputs["scores.npy"]


@dataclass(frozen=True)
class VersionComparator:
    """A calculator of statistical comparisons between versions, under fixed `settings`.

    Results are cached in `cache_directory`, so that adding a model computes only its own pairs.
    """

    settings: Settings
    cache_directory: Path | None = None
    rank_by: str = "roc_auc"
    # Part of each cache key. It changes with the code of the user's metrics, for comparisons of
    # versions whose own ids do not.
    user_metrics_key: str = ""
    view: VersionView = field(default_factory=VersionView)

    def with_confidence(self, confidence: float) -> VersionComparator:
        """Return a copy of this comparator that uses the confidence level `confidence`."""
        return replace(self, settings=replace(self.settings, confidence=confidence))

    def compute_differences(
        self, pairs: Sequence[VersionPair], metric: MetricId | None = None
    ) -> list[dict[str, Difference]]:
        """Return one dictionary of paired differences, by metric name, for each of `pairs`.

        Each difference is the value of the pair's first version minus the value of its second
        version. The two versions must have the same row indices. If `metric` is None, each
        dictionary has the headline value of every metric in `HEADLINE_METRICS`. Otherwise each
        dictionary has `metric`, and may have other metrics too. Results are cached if
        `cache_directory` is set.
        """
        versions = [version for pair in pairs for version in pair]
        if metric and all(self._has_influence(version, metric) for version in versions):
            metric = None  # Cached influence values are used only for all headline metrics at once.
        cache_keys = [self._compute_cache_key("differences", pair, metric) for pair in pairs]
        serialized_results = [self._read_cache(key) for key in cache_keys]
        missing_indices = [
            index for index, result in enumerate(serialized_results) if result is None
        ]
        if missing_indices:
            missing_pairs = [pairs[index] for index in missing_indices]
            versions_by_name = {version.name: version for pair in missing_pairs for version in pair}
            name_pairs = [(first.name, second.name) for first, second in missing_pairs]
            differences_by_pair = comparison.compute_differences(
                lambda name: self.view.load_parts(versions_by_name[name]),
                name_pairs,
                self.settings,
                metric,
                rank_by=self.rank_by,
                read_cache=lambda name, parse: self._read_influence_values(
                    versions_by_name[name], parse
                ),
            )
            for index, name_pair in zip(missing_indices, name_pairs, strict=True):
                serialized_results[index] = _serialize_differences(differences_by_pair[name_pair])
                self._write_cache(cache_keys[index], serialized_results[index])
        return [_deserialize_differences(result) for result in serialized_results]

    def run_paired_test(
        self,
        first: Version,
        second: Version,
        metric: MetricId | None = None,
        exclude_leaks: bool = False,
    ) -> PairedTest | None:
        """Run a paired test of `first` against `second` on the cases that both versions share.

        Each difference in the result is the value of `first` minus the value of `second`. The test
        covers `metric`, or all of `HEADLINE_METRICS` if `metric` is None. If `exclude_leaks` is
        true, a case is omitted if it leaks in either version. The result is cached if
        `cache_directory` is set.

        Returns None if `align_versions` cannot pair the versions, for example because fewer than
        half of the cases of the smaller version are in the other version.
        """
        if get_rows_key(first) == get_rows_key(second) and not exclude_leaks:
            (differences,) = self.compute_differences([(first, second)], metric)
            matched_by = first.manifest.cases_from or "number"
            return PairedTest(differences, first.manifest.rows, matched_by)

        def compute_test() -> list[Any]:
            pairing = align_versions(first, second, exclude_leaks, self.view.load_parts)
            if pairing is None:
                return []
            parts_by_name = {"first": pairing.first_parts, "second": pairing.second_parts}
            name_pair = ("first", "second")
            differences_by_pair = comparison.compute_differences(
                parts_by_name.__getitem__, [name_pair], self.settings, metric
            )
            return [
                _serialize_differences(differences_by_pair[name_pair]),
                pairing.shared_case_count,
                pairing.matched_by,
                pairing.is_partial,
            ]

        cache_key = self._compute_cache_key("paired", (first, second), metric, exclude_leaks)
        serialized_test = self._get_or_compute(cache_key, compute_test)
        if not serialized_test:
            return None
        serialized_differences, *other_fields = serialized_test
        return PairedTest(_deserialize_differences(serialized_differences), *other_fields)

    def compute_selection(
        self, versions: Sequence[Version], baseline: Version | None = None
    ) -> list[comparison.SelectionResult]:
        """Test which of `versions` could be the best by the metric `self.rank_by`.

        Returns one `SelectionResult` for each version, in order. The result says whether a paired
        test shows that any other version is better. The result also has a confidence limit for the
        metric, adjusted for the bias of selecting the best of `versions`. `baseline` is the version
        of the baseline model, or None, and is passed to `evaluate_selection` to choose the pairs to
        test. The results are cached if `cache_directory` is set.
        """
        versions_by_name = {version.name: version for version in versions}
        baseline_name = baseline.name if baseline else None

        def compute_rows() -> list[Any]:
            results_by_name = comparison.evaluate_selection(
                lambda name: versions_by_name[name].load_parts(),
                list(versions_by_name),
                self.settings,
                self.rank_by,
                read_cache=lambda name, parse: self._read_influence_values(
                    versions_by_name[name], parse
                ),
                baseline=baseline_name,
            )
            rows = []
            for name, version in versions_by_name.items():
                limit, *other_fields = astuple(results_by_name[name])
                rows.append((self._clamp_to_interval(version, limit), *other_fields))
            return rows

        cache_key = self._compute_cache_key("selection", versions, baseline_name)
        rows = self._get_or_compute(cache_key, compute_rows)
        return [
            comparison.SelectionResult(limit, could_be_best, tuple(compared_with), tuple(beaten_by))
            for limit, could_be_best, compared_with, beaten_by in rows
        ]

    def _clamp_to_interval(self, version: Version, limit: float) -> float:
        """Return the more pessimistic of `limit` and the stored confidence limit of `version`.

        Both are limits for the metric `self.rank_by`. They are lower limits if higher values are
        better, and upper limits if lower values are better. `limit` is adjusted for model
        selection, so it should never be more optimistic than the unadjusted limit, as can happen if
        the stored bootstrap interval is skewed.
        """
        estimate = version.get_headline_estimate(self.rank_by)
        if get_metric_definitions(self.settings)[self.rank_by].better == "lower":
            return estimate.high if estimate.high > limit else limit
        return estimate.low if estimate.low < limit else limit

    def compute_estimate(self, version: Version, metric: MetricId) -> Estimate:
        """Compute the estimate of `metric` from the stored scores of `version`, and return it.

        Only the rows, seed and thresholds that `self.view` selects are used, so leaking rows are
        excluded. Returns `NO_ESTIMATE` if the metric is undefined, or if all the rows of some part
        are excluded. The result is cached if `cache_directory` is set.
        """

        def compute_fields() -> list[Any]:
            from rocflow.stats.evaluation import evaluate_parts

            parts = remove_leaking_rows(self.view.load_parts(version))
            if not all(len(part.labels) for part in parts):
                return list(astuple(NO_ESTIMATE))
            metrics_table = evaluate_parts(parts, self.settings).tables["metrics"]
            return list(astuple(find_estimate(metrics_table, metric) or NO_ESTIMATE))

        cache_key = self._compute_cache_key("estimate", [version], metric)
        return Estimate(*self._get_or_compute(cache_key, compute_fields))

    def _locate_influence_values(self, version: Version) -> Path | None:
        """Return the cache path for the influence values of `version`, whether or not it exists.

        Returns None if `cache_directory` is None. Also returns None if `self.view` replaces the
        thresholds of `version` or selects only one of its seeds, because the cached values then do
        not apply.
        """
        if self.cache_directory is None or self.view.has_modified_parts(version):
            return None
        return _get_influence_path(self.cache_directory, version)

    def _read_influence_values[T](
        self, version: Version, parse: Callable[[IO[bytes]], T]
    ) -> T | None:
        """Open the cache file with the influence values of `version`, and return `parse(file)`.

        Returns None if the file is missing or corrupt, or if `_locate_influence_values` returns
        None.
        """
        path = self._locate_influence_values(version)
        return None if path is None else read_cache_file(path, parse)

    def _has_influence(self, version: Version, metric: MetricId) -> bool:
        """Return whether the cache has the influence values of `version` for `metric`."""
        path = self._locate_influence_values(version)
        headline_ids = map(version.get_headline_id, HEADLINE_METRICS)
        return metric in headline_ids and path is not None and path.exists()

    def _compute_cache_key(
        self, operation: str, versions: Iterable[Version], *arguments: object
    ) -> str:
        """Return the cache key for the result of the computation named `operation` on `versions`.

        The key is a hash of `operation`, the names and scores of `versions`, the computation's
        other `arguments`, `settings` except its `operating_points`, `rank_by`, `user_metrics_key`,
        `view`, and rocflow's source code.
        """
        # No difference depends on operating points, and a report without the config lacks them.
        settings = replace(self.settings, operating_points=()).to_json()
        context = [
            settings,
            self.rank_by,
            self.user_metrics_key,
            repr(self.view),
            hash_package_source(),
        ]
        return hash_json([operation, list(map(_get_content_key, versions)), arguments, context])

    def _get_or_compute(self, cache_key: str, compute_value: Callable[[], Any]) -> Any:
        """Return the value cached under `cache_key`, or compute it with `compute_value`.

        A newly computed value is written to the cache.
        """
        value = self._read_cache(cache_key)
        if value is None:
            value = compute_value()
            self._write_cache(cache_key, value)
        return value

    def _read_cache(self, cache_key: str) -> Any:
        """Return the JSON value cached under `cache_key`.

        Returns None if there is no cache directory, or the cache file is missing or corrupt.
        """
        if self.cache_directory is None:
            return None
        return read_cached_json(_get_result_path(self.cache_directory, cache_key))

    def _write_cache(self, cache_key: str, value: Any) -> None:
        """Write the JSON value `value` to the cache under `cache_key`.

        Does nothing if there is no cache directory, or if the function of a user-defined metric is
        not loaded, because `value` then lacks that metric.
        """
        # Without the functions of the user's metrics, `value` lacks metrics that a run expects.
        is_complete = all(callable(metric.function) for metric in self.settings.metrics.values())
        if self.cache_directory and is_complete:
            write_cached_json(_get_result_path(self.cache_directory, cache_key), value)


def _serialize_differences(differences: Mapping[str, Difference]) -> dict[str, Any]:
    return {
        metric: list(map(float, astuple(difference))) for metric, difference in differences.items()
    }


def _deserialize_differences(fields_by_metric: Mapping[str, Any]) -> dict[str, Difference]:
    return {metric: Difference(*fields) for metric, fields in fields_by_metric.items()}
