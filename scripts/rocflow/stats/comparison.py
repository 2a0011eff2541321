"""Model comparison: chooses pairs, tests their differences, and finds the possible best models."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import TYPE_CHECKING

from rocflow.records import Difference, Estimate, Part
from rocflow.stats.settings import HEADLINE_METRICS, MetricId, Settings, get_metric_definitions

# The functions import `model_estimates` and `intervals` lazily, because those import SciPy.
if TYPE_CHECKING:
    from rocflow.stats.model_estimates import CacheReader, ModelComparator

MAX_ALL_PAIRS_MODEL_COUNT = 10
_NUMERIC_COLUMNS = ("difference", "se", "low", "high", "p_value", "p_adjusted")
COMPARISON_COLUMNS = ("dataset", "model", "against", "metric", *_NUMERIC_COLUMNS)
_MAX_RETAINED_INFLUENCE_BYTES = 2**29  # for all models of a selection together

PartsLoader = Callable[[str], Sequence[Part]]  # takes a model's name


def choose_pairs(
    values: Mapping[str, float], baseline: str | None, better: str | None = "higher"
) -> list[tuple[str, str]]:
    """Return the pairs of model names on which to run paired tests.

    `values` maps each model's name to its value of one metric. If `baseline` is a key of `values`,
    return (name, `baseline`) for every other model. Otherwise, if there are at most
    `MAX_ALL_PAIRS_MODEL_COUNT` models, return every unordered pair once.

    With more models, return (name, best model) for every other model. The best model has the lowest
    value if `better` is "lower", and the highest value if `better` is "higher" or None. If every
    value is NaN, the first model takes that role.
    """
    if baseline is not None and baseline in values:
        reference = baseline
    elif len(values) <= MAX_ALL_PAIRS_MODEL_COUNT:
        return list(itertools.combinations(values, 2))
    else:
        ranked_names = _sort_best_first(values, better)
        reference = ranked_names[0] if ranked_names else next(iter(values))
    return [(name, reference) for name in values if name != reference]


def _sort_best_first(values: Mapping[str, float], better: str | None) -> list[str]:
    """Return the keys of `values`, sorted from the best value to the worst value.

    The order is ascending if `better` is "lower", and descending if `better` is "higher" or None. A
    key whose value is NaN is omitted.
    """
    defined_names = (name for name, value in values.items() if not math.isnan(value))
    return sorted(defined_names, key=values.__getitem__, reverse=better != "lower")


def compute_differences(
    load_parts: PartsLoader,
    pairs: Sequence[tuple[str, str]],
    settings: Settings,
    metric_id: MetricId | None = None,
    *,
    rank_by: str = "roc_auc",
    read_cache: CacheReader | None = None,
) -> dict[tuple[str, str], dict[str, Difference]]:
    """Run paired tests on each (first, second) pair of model names in `pairs`.

    Return the differences, first minus second, keyed by pair and then by metric name. If
    `metric_id` is given, only that row of the metrics table is tested. Otherwise the tests cover
    `HEADLINE_METRICS`, the metric named `rank_by`, and each user-defined metric in `settings` whose
    function has been imported. A pair is compared on the rows that both models scored, with the
    groups, weights and slices of the first model.

    `load_parts` takes a model's name and returns its predictions. `read_cache`, if given, reads a
    model's stored estimates, which avoids recomputing them.
    """
    from rocflow.stats.model_estimates import ModelComparator

    user_metrics = [name for name, metric in settings.metrics.items() if callable(metric.function)]
    metric_names = list(dict.fromkeys([*HEADLINE_METRICS, rank_by, *user_metrics]))
    metrics = metric_names if metric_id is None else metric_id
    return ModelComparator(load_parts, settings, metrics, read_cache).compare_pairs(pairs)


def iter_adjusted_differences(
    pairs: Sequence[tuple[str, str]],
    pair_differences: Sequence[Mapping[str, Difference]],
    baseline: str | None,
) -> Iterator[tuple[str, str, str, Difference, float]]:
    """Yield (first model, second model, metric name, difference, Holm-adjusted p-value).

    There is one tuple for each metric of each pair of model names in `pairs`. `pair_differences[i]`
    maps metric names to the differences of `pairs[i]`. A metric that is missing for any pair is
    skipped for all pairs.

    Each metric is adjusted separately. If the model named `baseline` occurs in `pairs`, the
    adjustment counts only the tests in `pairs`. Otherwise the adjustment counts every possible pair
    of the models, including untested pairs.
    """
    if not pair_differences:
        return
    model_names = {name for pair in pairs for name in pair}
    # Selecting the best model as the reference implicitly compares every pair.
    untested_count = 0
    if baseline not in model_names:
        untested_count = math.comb(len(model_names), 2) - len(pairs)
    adjusted_p_values = {}
    for metric in pair_differences[0]:
        if all(metric in differences for differences in pair_differences):
            p_values = [differences[metric].p_value for differences in pair_differences]
            adjusted_p_values[metric] = adjust_holm(p_values, untested_count)
    for pair_index, (model, reference) in enumerate(pairs):
        for metric, p_values in adjusted_p_values.items():
            difference = pair_differences[pair_index][metric]
            yield model, reference, metric, difference, p_values[pair_index]


def adjust_holm(p_values: Sequence[float], untested_count: int = 0) -> list[float]:
    """Return `p_values` adjusted for multiple testing by Holm's method, in the same order.

    `untested_count` is the number of further hypotheses that have no p-value, but that count
    towards the number of tests. A NaN in `p_values` stays NaN, and does not count as a test.
    """
    adjusted_p_values = [math.nan] * len(p_values)
    tests = sorted((p, index) for index, p in enumerate(p_values) if not math.isnan(p))
    running_max = 0.0
    for rank, (p_value, index) in enumerate(tests):
        running_max = max(running_max, (len(tests) + untested_count - rank) * p_value)
        adjusted_p_values[index] = min(running_max, 1.0)
    return adjusted_p_values


def compute_bonferroni_confidence(confidence: float, test_count: int) -> float:
    """Return the Bonferroni-adjusted confidence level for each of `test_count` intervals.

    Their joint coverage is then at least `confidence`. Return `confidence` unchanged if
    `test_count` is at most 1.
    """
    return confidence if test_count <= 1 else 1 - (1 - confidence) / test_count


def compute_unpaired_difference(
    first: Estimate, second: Estimate, confidence: float, input_confidence: float | None = None
) -> Difference:
    """Return `first` minus `second` for independent samples, with an interval and a p-value.

    The interval is at the level `confidence`, and combines the intervals of `first` and `second` by
    Newcombe's square-and-add method. `input_confidence` is the level of those two intervals, and
    defaults to `confidence`.
    """
    if input_confidence is None:
        input_confidence = confidence
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    input_z = NormalDist().inv_cdf((1 + input_confidence) / 2)
    value = first.value - second.value
    # The standard errors that the asymmetric intervals imply, below and above the difference.
    lower_error = math.hypot(first.value - first.low, second.high - second.value) / input_z
    upper_error = math.hypot(first.high - first.value, second.value - second.low) / input_z
    error_towards_zero = lower_error if value > 0 else upper_error
    if error_towards_zero:
        p_value = math.erfc(abs(value) / error_towards_zero / math.sqrt(2))
    else:
        p_value = 1.0 if value == 0 else 0.0
    se = math.hypot(first.se, second.se)
    return Difference(value, se, value - z * lower_error, value + z * upper_error, p_value)


@dataclass(frozen=True)
class SelectionResult:
    """One model's confidence limit and paired tests, adjusted for the number of models."""

    low: float  # the Bonferroni-adjusted limit on the worse side: the upper limit for a loss
    could_be_best: bool | None  # None without a value, or if the metric has no test
    compared_with: tuple[str, ...] = ()  # the models against which it has a paired test
    beaten_by: tuple[str, ...] = ()  # those of them that are significantly better


def evaluate_selection(
    load_parts: PartsLoader,
    model_names: Sequence[str],
    settings: Settings,
    rank_by: str = "roc_auc",
    *,
    read_cache: CacheReader | None = None,
    baseline: str | None = None,
) -> dict[str, SelectionResult]:
    """Test which of `model_names` could be the best on one dataset, by the metric `rank_by`.

    Return a `SelectionResult` for each model name. Its `low` is the model's confidence limit on the
    worse side, Bonferroni-adjusted for the number of models. Its `could_be_best` is False if a
    Holm-adjusted paired test shows that any other model is better. `could_be_best` is None if the
    model's metric is NaN or cannot be tested, and is True otherwise.

    `load_parts` takes a model's name and returns its predictions. `read_cache`, if given, reads a
    model's stored estimates. `baseline` is the name of the baseline model, if any; tests against
    that model have the same adjusted p-values as in comparison.csv.
    """
    from rocflow.stats.intervals import compute_intervals
    from rocflow.stats.model_estimates import ModelComparator

    comparator = ModelComparator(load_parts, settings, [rank_by], read_cache)
    better = get_metric_definitions(settings)[rank_by].better
    estimates = {}
    for name in model_names:
        aggregate = comparator.get_estimates(name).metrics[rank_by]
        estimates[name] = aggregate.to_estimate()
        size_bytes = 0 if aggregate.influence is None else aggregate.influence.nbytes
        if size_bytes * len(model_names) > _MAX_RETAINED_INFLUENCE_BYTES:
            comparator.release_model(name)
    values = {name: estimate.value for name, estimate in estimates.items()}
    ranked_names = _sort_best_first(values, better)
    results = dict.fromkeys(model_names, SelectionResult(math.nan, None))
    if not ranked_names:
        return results
    confidence = compute_bonferroni_confidence(settings.confidence, len(ranked_names))
    _, _, low, high = compute_intervals([estimates[name] for name in ranked_names], confidence)
    worse_limits = high if better == "lower" else low

    compared_with: dict[str, list[str]] = {name: [] for name in model_names}
    beaten_by: dict[str, list[str]] = {name: [] for name in model_names}
    tests = _test_ranking_pairs(comparator, values, rank_by, better, baseline)
    for model, reference, difference, p_adjusted in tests:
        compared_with[model].append(reference)
        compared_with[reference].append(model)
        if p_adjusted < 1 - settings.confidence:
            is_model_better = difference < 0 if better == "lower" else difference > 0
            if is_model_better:
                beaten_by[reference].append(model)
            else:
                beaten_by[model].append(reference)

    for name, limit in zip(ranked_names, worse_limits, strict=True):
        is_best_with_interval = name == ranked_names[0] and not math.isnan(limit)
        is_tested = bool(compared_with[name]) or is_best_with_interval
        results[name] = SelectionResult(
            low=float(limit),
            could_be_best=not beaten_by[name] if is_tested else None,
            compared_with=tuple(compared_with[name]),
            beaten_by=tuple(beaten_by[name]),
        )
    return results


def _test_ranking_pairs(
    comparator: ModelComparator,
    values: Mapping[str, float],
    rank_by: str,
    better: str | None,
    baseline: str | None,
) -> list[tuple[str, str, float, float]]:
    """Run paired tests of the metric `rank_by`, and return one tuple for each tested pair.

    A tuple is (first model, second model, first minus second, Holm-adjusted p-value). A pair whose
    p-value is NaN is omitted. `values` maps each model's name to its value of `rank_by`. `better`
    is "lower" if lower values are better; "higher" and None both mean that higher values are
    better.

    The pairs are those that `choose_pairs` selects without a baseline, plus the pairs with the
    model named `baseline`, because tests against the baseline alone cannot rank the other models.
    The two sets of pairs are adjusted separately. A pair in both sets gets its p-value from the
    baseline set, as in comparison.csv.
    """
    baselines = [None, baseline] if baseline in values else [None]
    pairs_by_baseline = {name: choose_pairs(values, name, better) for name in baselines}
    # Grouping by the first model lets each one be released after its pairs.
    all_pairs = sorted({pair for pairs in pairs_by_baseline.values() for pair in pairs})
    differences = comparator.compare_pairs(all_pairs)
    tests = {}
    for pair_baseline, pairs in pairs_by_baseline.items():
        pair_differences = [differences[pair] for pair in pairs]
        rows = iter_adjusted_differences(pairs, pair_differences, pair_baseline)
        for model, reference, metric, difference, p_adjusted in rows:
            if metric == rank_by and not math.isnan(p_adjusted):
                unordered_pair = frozenset((model, reference))
                tests[unordered_pair] = model, reference, difference.value, p_adjusted
    return list(tests.values())
