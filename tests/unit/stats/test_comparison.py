"""Tests paired and unpaired differences between models, and the selection of the best."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from rocflow.cache import read_cache_file, write_cache_file
from rocflow.records import Categorical, Difference, Estimate
from rocflow.stats import model_estimates
from rocflow.stats.comparison import (
    adjust_holm,
    choose_pairs,
    compute_bonferroni_confidence,
    compute_differences,
    compute_unpaired_difference,
    evaluate_selection,
    iter_adjusted_differences,
)
from rocflow.stats.evaluation import evaluate_parts
from rocflow.stats.settings import HEADLINE_METRICS, MetricId, Settings, UserMetric
from unit.stats.samples import (
    TASK_TYPES,
    compute_concordance,
    compute_delong_variance,
    compute_metric_rows,
    compute_obuchowski_variance,
    make_part,
    simulate_scores,
)


@pytest.fixture
def read_cache(tmp_path):
    """Return a `CacheReader` for the files in `tmp_path`, which are named after their models."""
    return lambda name, parse: read_cache_file(tmp_path / name, parse)


def simulate_two_models(*args, **keywords):
    """Return labels, and the scores of two independent models for them."""
    labels, first = simulate_scores(*args, model_index=0, **keywords)
    _, second = simulate_scores(*args, model_index=1, **keywords)
    return labels, first, second


def compare_parts(first, second, metric_id=None, **settings):
    """Return the differences of the part `first` minus the part `second`, by metric name."""
    models = {"a": [first], "b": [second]}
    return compute_differences(models.get, [("a", "b")], Settings(**settings), metric_id)["a", "b"]


def test_delong_paired_test_matches_formula_with_and_without_groups():
    labels, first, second = simulate_two_models("binary", 90, decimals=1)
    concordance = compute_concordance(labels == 1, first) - compute_concordance(labels == 1, second)
    groups = np.random.default_rng(0).integers(0, 40, 90)
    variances = (
        compute_delong_variance(concordance),
        compute_obuchowski_variance(concordance, labels == 1, groups),
    )
    for model_groups, variance in zip((None, groups), variances, strict=True):
        models = make_part(labels, first, groups=model_groups), make_part(labels, second)
        actual = compare_parts(*models, intervals="delong")["roc_auc"]
        assert (actual.value, actual.se**2) == pytest.approx((concordance.mean(), variance))
        assert actual.p_value == pytest.approx(2 * stats.norm.sf(abs(actual.value) / actual.se))


@pytest.mark.parametrize("intervals", ["auto", "delong", "bootstrap"])
@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_model_minus_itself_is_exactly_zero(task_type, intervals):
    model = make_part(*simulate_scores(task_type))
    actual = compare_parts(model, model, intervals=intervals)
    assert actual == dict.fromkeys(HEADLINE_METRICS, Difference(0, 0, 0, 0, 1))


def test_two_perfect_models_on_few_rows_keep_wide_interval():
    models = (make_part([0, 0, 1, 1] * 3, [0.1, x, 0.8, 0.9] * 3) for x in (0.2, 0.3))
    for actual in compare_parts(*models).values():
        assert actual.low < -0.05
        assert actual.high > 0.05
        assert actual.p_value == 1


@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_every_metric_row_is_comparable_and_matches_bootstrap(task_type):
    labels, first, second = simulate_two_models(task_type, 1600)
    fields = {"slices": {"half": Categorical(np.arange(1600) % 2, ("a", "b"))}}
    models = make_part(labels, first, **fields), make_part(labels, (first + second) / 2, **fields)
    tables = [compute_metric_rows(model, max_fpr=0.3) for model in models]
    for metric_id in tables[0]:
        if metric_id.slice != "half=b" or metric_id.class_ not in ("", "1"):
            continue
        actual = compare_parts(*models, metric_id, max_fpr=0.3)[metric_id.metric]
        expected = tables[0][metric_id]["value"] - tables[1][metric_id]["value"]
        assert actual.value == pytest.approx(expected, nan_ok=True), metric_id
        if tables[0][metric_id]["method"]:
            assert (actual.p_value < 0.05) == (not actual.low <= 0 <= actual.high)
            differences = compare_parts(*models, metric_id, max_fpr=0.3, intervals="bootstrap")
            resampled = differences[metric_id.metric]
            bootstrap_se = (resampled.high - resampled.low) / 3.92
            assert bootstrap_se == pytest.approx(actual.se, 0.15), metric_id


@pytest.mark.parametrize("intervals", ["auto", "bootstrap"])
@pytest.mark.parametrize(
    "metric_id",
    [
        MetricId("roc_auc", "macro"),
        MetricId("roc_auc", "micro"),
        MetricId("recall", class_="cat"),
        MetricId("partial_auc", class_="1"),
        MetricId("f1", "ovo"),
        MetricId("accuracy", slice="site=none"),
    ],
)
def test_nonexistent_metric_row_has_undefined_difference(metric_id, intervals):
    models = (make_part(*simulate_scores("binary", model_index=model)) for model in (0, 1))
    difference = compare_parts(*models, metric_id, intervals=intervals)[metric_id.metric]
    assert np.isnan(list(vars(difference).values())).all()


def test_class_lists_may_differ_in_length():
    labels, scores = simulate_scores("multiclass")
    wider = make_part(labels, np.column_stack([scores, np.zeros(300)]))
    for actual in compare_parts(make_part(labels, scores), wider).values():
        assert (actual.value, actual.se, actual.p_value) == pytest.approx((0, 0, 1), abs=1e-12)


def test_type_one_error_is_controlled_for_crossing_curves():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1], [400, 30])
    shift = stats.norm.ppf(0.95)
    metric_id = MetricId("roc_auc", class_="1")
    rejections = []
    for _ in range(500):
        noise = rng.normal(size=430)
        first = noise + labels * shift * 2**0.5
        second = noise * (1 + labels) + labels * shift * 5**0.5
        models = (make_part(labels, scores, "scores") for scores in (first, second))
        rejections.append(compare_parts(*models, metric_id)["roc_auc"].p_value < 0.05)
    assert np.mean(rejections) <= 0.065


def test_each_model_is_loaded_once_and_released():
    model = make_part(*simulate_scores("binary", 50))
    references = []
    live_counts = []

    def load_parts(name):
        scores = model.scores.copy()
        references.append(weakref.ref(scores))
        live_counts.append(sum(reference() is not None for reference in references))
        return [replace(model, scores=scores)]

    compute_differences(load_parts, [(str(index), "best") for index in range(20)], Settings())
    assert len(live_counts) == 21
    assert max(live_counts) == 1


def test_choose_pairs_uses_baseline_all_pairs_or_best():
    assert choose_pairs({"a": 0.7, "b": 0.9, "c": 0.8}, "b") == [("a", "b"), ("c", "b")]
    assert choose_pairs({"a": 0.7, "b": 0.9, "c": 0.8}, "x") == [("a", "b"), ("a", "c"), ("b", "c")]
    many_models = {"failed": np.nan} | {str(index): index / 10 for index in range(10)}
    assert choose_pairs(many_models, None) == [(name, "9") for name in many_models if name != "9"]
    assert {reference for _, reference in choose_pairs(many_models, None, "lower")} == {"0"}


def test_data_selected_reference_is_adjusted_for_all_pairs():
    pairs = [(str(index), "best") for index in range(19)]
    pair_differences = [{"roc_auc": Difference(0.1, 0.03, 0.04, 0.16, 0.001)}] * 19
    for baseline, test_count in ("best", 19), (None, 190), ("absent", 190):
        adjusted = [row[-1] for row in iter_adjusted_differences(pairs, pair_differences, baseline)]
        assert adjusted == pytest.approx([0.001 * test_count] * 19)


def test_holm_adjustment_ignores_nan():
    np.testing.assert_allclose(
        adjust_holm([0.04, np.nan, 0.01, 0.03, 0.9]), [0.09, np.nan, 0.04, 0.09, 0.9]
    )


def to_array(differences):
    return np.array([list(vars(difference).values()) for difference in differences.values()])


def test_power_is_close_to_delong_test():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1], 50)
    differences = []
    for noise, independent_noise in rng.normal(size=(300, 2, 100)):
        scores = 0.7 * noise + 0.71 * independent_noise + 3.29 * labels, noise + 2.33 * labels
        models = (make_part(labels, column, "scores") for column in scores)
        differences.append(compare_parts(*models, MetricId("roc_auc", class_="1"))["roc_auc"])
    power = np.mean([difference.p_value < 0.05 for difference in differences])
    delong_power = np.mean([difference.value > 1.96 * difference.se for difference in differences])
    assert power > delong_power - 0.08 > 0.55


def test_bootstrap_p_value_is_not_limited_by_resample_count():
    models = (
        make_part(*simulate_scores("binary", model_index=model_index, shift=2.5 - 2 * model_index))
        for model_index in (0, 1)
    )
    assert compare_parts(*models, intervals="bootstrap")["roc_auc"].p_value < 1e-9


@pytest.mark.parametrize("intervals", ["auto", "bootstrap"])
@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_models_are_compared_on_shared_rows(task_type, intervals):
    rng = np.random.default_rng(0)
    labels, first, second = simulate_two_models(task_type)
    groups = np.arange(300) // 3
    weights = rng.random(300)

    def take_rows(scores, rows):
        fields = {"groups": groups[rows], "weights": weights[rows], "rows": rows}
        return make_part(labels[rows], scores[rows], **fields)

    first_rows = rng.permutation(300)[:250]
    second_rows = rng.permutation(300)[:260]
    shared_rows = np.intersect1d(first_rows, second_rows)
    actual = compare_parts(
        take_rows(first, first_rows), take_rows(second, second_rows), intervals=intervals
    )
    expected = compare_parts(
        take_rows(first, shared_rows), take_rows(second, shared_rows), intervals=intervals
    )
    assert to_array(actual) == pytest.approx(to_array(expected))


def test_models_without_shared_rows_have_undefined_difference():
    models = (
        make_part(*simulate_scores("binary"), rows=np.arange(300) + start) for start in (0, 300)
    )
    assert np.isnan(to_array(compare_parts(*models))).all()


def test_slice_is_taken_from_first_model():
    labels, first, second = simulate_two_models("binary")
    slices = {"half": Categorical(np.arange(300) % 2, ("a", "b"))}
    models = make_part(labels, first, slices=slices), make_part(labels, second)
    halves = (make_part(labels[1::2], scores[1::2]) for scores in (first, second))
    actual = compare_parts(*models, MetricId("accuracy", slice="half=b"))
    assert actual == compare_parts(*halves, MetricId("accuracy"))


def test_lower_direction_marker_compares_as_its_negation():
    labels, first, second = simulate_two_models("binary")
    marker = make_part(labels, -first, "scores", thresholds=(-0.5,))
    marker = replace(marker, layout=replace(marker.layout, direction="lower"))
    reference = make_part(labels, second)
    assert compare_parts(marker, reference) == compare_parts(make_part(labels, first), reference)


def test_user_metric_test_matches_built_in_equivalent():
    user_metrics = {"user": UserMetric(lambda y, scores: np.mean((scores[:, 1] - y) ** 2), "lower")}
    models = [make_part(*simulate_scores("binary", model_index=model)) for model in (0, 1)]
    actual = compare_parts(*models, metrics=user_metrics)
    expected = compare_parts(*models, MetricId("brier"))["brier"]
    assert list(actual) == [*HEADLINE_METRICS, "user"]
    assert actual["user"].value == pytest.approx(expected.value)
    assert vars(actual["user"]) == pytest.approx(vars(expected), rel=0.1)
    without_function = compare_parts(*models, MetricId("user"), metrics={"user": UserMetric("")})
    assert np.isnan(to_array(without_function)).all()


@pytest.mark.parametrize("intervals", ["auto", "bootstrap"])
def test_cached_estimates_avoid_loading_scores(tmp_path, read_cache, monkeypatch, intervals):
    monkeypatch.setattr(model_estimates, "LARGE_SCORE_COUNT", 0)
    settings = Settings(intervals=intervals)
    pairs = [("0", "1")]
    models = {
        str(model_index): [make_part(*simulate_scores("multiclass", model_index=model_index))]
        for model_index in (0, 1)
    }
    for name, parts in models.items():
        write_cache_file(tmp_path / name, evaluate_parts(parts, settings).model_estimates.save_npz)
    expected = compute_differences(models.get, pairs, settings)
    assert compute_differences(pytest.fail, pairs, settings, read_cache=read_cache) == expected
    for metric_id, load_parts in (
        (MetricId("f1", "macro"), pytest.fail),
        (MetricId("f1", "micro"), models.get),
    ):
        actual = compute_differences(load_parts, pairs, settings, metric_id, read_cache=read_cache)
        assert actual == compute_differences(models.get, pairs, settings, metric_id)
    selection = evaluate_selection(pytest.fail, list(models), settings, read_cache=read_cache)
    assert selection == evaluate_selection(models.get, list(models), settings)

    # A file that is empty, truncated, missing or from other settings is a cache miss.
    other_settings = Settings(intervals="auto" if intervals == "bootstrap" else "bootstrap")
    actual = compute_differences(models.get, pairs, other_settings, read_cache=read_cache)
    assert actual == compute_differences(models.get, pairs, other_settings)
    (tmp_path / "1").unlink()
    for content in (tmp_path / "0").read_bytes()[:2000], b"":
        (tmp_path / "0").write_bytes(content)
        assert compute_differences(models.get, pairs, settings, read_cache=read_cache) == expected


def test_unpaired_proportions_get_newcombes_interval():
    def make_wilson_estimate(success_count, trial_count):
        return Estimate(
            success_count / trial_count,
            0.05,
            *stats.binomtest(success_count, trial_count).proportion_ci(0.95, "wilson"),
        )

    actual = compute_unpaired_difference(
        make_wilson_estimate(56, 70), make_wilson_estimate(48, 80), 0.95
    )
    assert (actual.value, actual.low, actual.high) == pytest.approx((0.2, 0.0524, 0.3339), abs=1e-4)
    at_p_value_level = compute_unpaired_difference(
        make_wilson_estimate(56, 70),
        make_wilson_estimate(48, 80),
        1 - actual.p_value,
        input_confidence=0.95,
    )
    assert at_p_value_level.low == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(("rank_by", "limit_column"), [("roc_auc", "low"), ("brier", "high")])
def test_selection_excludes_worse_model_and_adjusts_limits(rank_by, limit_column):
    shifts = {"good": 1.4, "as good": 1.6, "poor": 0.4}
    models = {
        name: [make_part(*simulate_scores("binary", model_index=index, shift=shift))]
        for index, (name, shift) in enumerate(shifts.items())
    }
    results = evaluate_selection(models.get, list(models), Settings(), rank_by)
    assert [results[name].could_be_best for name in shifts] == [True, True, False]
    assert compute_bonferroni_confidence(0.95, 3) == pytest.approx(1 - 0.05 / 3)
    for name, parts in models.items():
        rows = compute_metric_rows(parts, confidence=1 - 0.05 / 3)
        row = next(row for metric_id, row in rows.items() if metric_id.metric == rank_by)
        assert results[name].low == pytest.approx(row[limit_column])


def test_model_with_undefined_value_is_excluded_from_selection():
    labels, scores = simulate_scores("binary")
    models = {"a": [make_part(labels, scores)], "b": [make_part(labels, scores, "scores")]}
    results = evaluate_selection(models.get, list(models), Settings(), "brier")
    assert results["a"].could_be_best
    assert results["b"].could_be_best is None
    assert results["a"].low == pytest.approx(
        compute_metric_rows(models["a"])[MetricId("brier")]["high"]
    )


def test_other_threshold_widens_recall_interval_but_not_auc():
    labels = np.arange(40) % 2
    scores = np.where(np.arange(40) % 2, 0.9, 0.1)
    actual = compare_parts(make_part(labels, scores), make_part(labels, scores, thresholds=(0.7,)))
    assert actual["recall"].low < actual["recall"].value == 0 < actual["recall"].high
    assert actual["roc_auc"].low == actual["roc_auc"].high == 0


def test_gate_on_user_metric_ignores_values_stored_by_an_earlier_function(tmp_path, read_cache):
    def make_settings(price):
        cost = UserMetric(lambda y, scores: price * scores[:, 1].mean())
        return Settings(metrics={"cost": cost}, resamples=100)

    parts = [make_part(*simulate_scores("binary"))]
    for name, price in ("old", 1), ("new", 5):
        write_cache_file(
            tmp_path / name, evaluate_parts(parts, make_settings(price)).model_estimates.save_npz
        )
    pair = "new", "old"
    result = compute_differences(
        lambda name: parts,
        [pair],
        make_settings(5),
        MetricId("cost"),
        read_cache=read_cache,
    )
    assert result[pair]["cost"].value == 0
