"""Tests standard errors, and the width and coverage of confidence intervals."""

import numpy as np
import pytest
from scipy import stats

from rocflow.stats.auc import estimate_roc_auc
from rocflow.stats.estimation import estimate_metrics
from rocflow.stats.intervals import (
    SamplingDesign,
    build_interval_columns,
    compute_p_value,
    compute_t_quantile,
)
from rocflow.stats.sample import Sample
from rocflow.stats.settings import MetricId, Settings, UserMetric
from unit.stats.samples import (
    TASK_TYPES,
    compute_concordance,
    compute_delong_variance,
    compute_metric_rows,
    compute_obuchowski_variance,
    make_part,
    simulate_scores,
)

AUC = MetricId("roc_auc", class_="1")


def estimate_auc(labels, scores, intervals="auto", **fields):
    part = make_part(labels, scores, "scores", **fields)
    return estimate_roc_auc([part], "macro", Settings(intervals=intervals))


@pytest.mark.parametrize("decimals", [None, 1])
def test_auc_standard_error_is_delong_or_obuchowski(decimals):
    labels, scores = simulate_scores("binary", 80, decimals=decimals)
    concordance = compute_concordance(labels == 1, scores)
    groups = np.random.default_rng(1).integers(0, 30, 80)
    for intervals in "auto", "delong", "bootstrap":
        assert estimate_auc(labels, scores, intervals).se ** 2 == pytest.approx(
            compute_delong_variance(concordance), 1e-12
        )
        grouped_se = estimate_auc(labels, scores, intervals, groups=groups).se
        assert grouped_se**2 == pytest.approx(
            compute_obuchowski_variance(concordance, labels == 1, groups), 1e-12
        )


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_standard_errors_match_bootstrap_standard_deviation(task_type, is_grouped):
    labels, scores = simulate_scores(task_type, 1500, decimals=2)
    # Group rows with similar scores, which changes the standard errors by up to a factor of two.
    groups = np.argsort(np.argsort(scores.reshape(1500, -1)[:, 0])) // 5 if is_grouped else None
    part = make_part(labels, scores, groups=groups)
    metric_rows = compute_metric_rows(part, max_fpr=0.2)
    settings = Settings(intervals="bootstrap", resamples=3000, max_fpr=0.2)
    estimates = estimate_metrics(Sample.from_part(part), settings)
    replicates = {
        metric_id: estimate.replicates
        for metric_id, estimate in estimates.items()
        if estimate.replicates is not None
    }
    assert set(replicates) == {metric_id for metric_id, row in metric_rows.items() if row["method"]}
    for metric_id, values in replicates.items():
        assert metric_rows[metric_id]["se"] == pytest.approx(values.std(), rel=0.06), metric_id


@pytest.mark.parametrize("tp_count", [0, 1, 2, 3, 20, 38, 40])
def test_proportions_get_wilson_interval(tp_count):
    labels = [1] * 40 + [0] * 5
    scores = [0.9] * tp_count + [0.1] * (45 - tp_count)
    row = compute_metric_rows(make_part(labels, scores), confidence=0.9)[
        MetricId("recall", class_="1")
    ]
    expected = stats.binomtest(tp_count, 40).proportion_ci(0.9, "wilson")
    assert (row["low"], row["high"], row["method"]) == (*map(pytest.approx, expected), "wilson")


def test_user_metric_gets_bootstrap_interval_of_built_in_equivalent():
    def compute_brier(y, scores):
        return np.mean((scores[:, 1] - y) ** 2)

    part = make_part(*simulate_scores("binary"))
    user_metrics = {"user": UserMetric(compute_brier, "lower")}
    row = compute_metric_rows(part, metrics=user_metrics)[MetricId("user")]
    expected = compute_metric_rows(part, intervals="bootstrap")[MetricId("brier")]
    assert row["method"] == "bootstrap"
    for column in "value", "se", "low", "high":
        assert row[column] == pytest.approx(expected[column])


def test_constant_replicates_give_user_metric_no_interval():
    user_metrics = {"user": UserMetric(lambda y, scores: 1.0)}
    row = compute_metric_rows(
        make_part(*simulate_scores("binary", 40)), metrics=user_metrics, resamples=100
    )[MetricId("user")]
    assert (row["value"], row["method"]) == (1, "")
    assert np.isnan(row["low"])


@pytest.mark.parametrize("intervals", ["auto", "bootstrap"])
def test_perfect_auc_interval_has_width_that_shrinks_with_rows(intervals):
    estimates = [
        estimate_auc(np.arange(n) * 2 // n, np.arange(n) / n, intervals) for n in (10, 100, 1000)
    ]
    assert all(estimate.value == estimate.high == 1 for estimate in estimates)
    assert 0.4 < estimates[0].low < 0.8 < estimates[1].low < estimates[2].low < 1


def test_default_interval_converges_to_delong():
    labels, scores = simulate_scores("binary", 50_000, shift=2)
    default = estimate_auc(labels, scores)
    delong = estimate_auc(labels, scores, "delong")
    assert delong.high - delong.value == pytest.approx(stats.norm.ppf(0.975) * delong.se)
    assert default.high - default.low == pytest.approx(delong.high - delong.low, rel=0.01)


def test_default_interval_covers_where_delong_undercovers():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1], [90, 10])
    shift = stats.norm.ppf(0.95) * np.sqrt(5)
    estimates = [estimate_auc(labels, rng.normal(shift * labels, 1 + labels)) for _ in range(600)]
    assert np.mean([estimate.low <= 0.95 <= estimate.high for estimate in estimates]) > 0.92
    assert (
        np.mean([abs(estimate.value - 0.95) <= 1.96 * estimate.se for estimate in estimates]) < 0.75
    )


@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_duplicated_rows_within_groups_do_not_narrow_intervals(task_type):
    labels, scores = simulate_scores(task_type, 120)
    repeated_rows = np.arange(120).repeat(10)
    original_rows = compute_metric_rows(make_part(labels, scores))
    for metric_id, row in compute_metric_rows(
        make_part(labels[repeated_rows], scores[repeated_rows], groups=repeated_rows)
    ).items():
        if row["method"]:
            assert row["se"] == pytest.approx(original_rows[metric_id]["se"], rel=0.04), metric_id
            if metric_id.metric not in (
                "average_precision",
                "log_loss",
                "brier",
            ):  # these also depend on a bias term or a prior variance
                assert row["high"] - row["low"] > 0.85 * (
                    original_rows[metric_id]["high"] - original_rows[metric_id]["low"]
                ), metric_id


def test_macro_variance_allows_for_singleton_classes():
    rng = np.random.default_rng(0)
    labels = np.repeat(range(40), [1] * 25 + [2] * 10 + [30] * 5)
    trials = []
    for _ in range(150):
        logits = rng.normal(size=(len(labels), 40)) + 2 * np.eye(40)[labels]
        sample = Sample.from_part(make_part(labels, logits, "logits"))
        metric_ids = MetricId("roc_auc", "macro"), MetricId("recall", "macro")
        estimates = estimate_metrics(sample, Settings(), metric_ids)
        trials.append(
            [
                (estimates[metric_id].value, estimates[metric_id].variance)
                for metric_id in metric_ids
            ]
        )
    values, variances = np.transpose(trials)
    ratios = np.sqrt(variances.mean(axis=1)) / values.std(axis=1)
    assert ((ratios > 0.9) & (ratios < 1.5)).all(), ratios


def compute_coverage(parts, true_values):
    """Return the fraction of `parts` whose interval covers each of `true_values`."""
    covered_masks = []
    for part in parts:
        estimates = estimate_metrics(Sample.from_part(part), Settings(), true_values)
        columns = build_interval_columns(
            {metric_id: estimates[metric_id] for metric_id in true_values},
            Settings(),
            SamplingDesign(),
        )
        targets = np.array(list(true_values.values()))
        covered_masks.append((columns["low"] <= targets) & (targets <= columns["high"]))
    return np.mean(covered_masks, axis=0)


@pytest.mark.parametrize("has_fixed_sizes", [True, False])
def test_macro_precision_and_f1_cover_with_many_small_classes(has_fixed_sizes):
    rng = np.random.default_rng(0)

    def simulate_part():
        labels = np.arange(500) % 100 if has_fixed_sizes else rng.integers(0, 100, 500)
        wrong_labels = (labels + rng.integers(1, 100, 500)) % 100
        return make_part(labels, np.eye(100)[np.where(rng.random(500) < 0.6, labels, wrong_labels)])

    true_values = {MetricId(metric, "macro"): 0.6 for metric in ("precision", "f1")}
    assert (compute_coverage((simulate_part() for _ in range(120)), true_values) >= 0.92).all()


def test_macro_precision_covers_where_rare_labels_are_never_predicted():
    rng = np.random.default_rng(0)
    prevalences = np.geomspace(0.02, 0.4, 20)
    thresholds = 0.75 - np.log(prevalences / (1 - prevalences)) / 1.5
    tp = prevalences * stats.norm.sf(thresholds - 1.5)
    fp = (1 - prevalences) * stats.norm.sf(thresholds)
    parts = (
        make_part(labels, rng.normal(1.5 * labels) - thresholds, "scores", thresholds=(0.0,) * 20)
        for labels in rng.random((100, 300, 20)) < prevalences
    )
    assert (
        compute_coverage(parts, {MetricId("precision", "macro"): np.mean(tp / (tp + fp))}) >= 0.92
    )


def test_multilabel_log_loss_interval_is_close_to_wald():
    rng = np.random.default_rng(0)
    labels = rng.random((500, 20)) < 0.2
    part = make_part(labels, rng.normal(2 * labels - 2), "logits")
    row = compute_metric_rows(part)[MetricId("log_loss")]
    assert 1 < (row["high"] - row["low"]) / (2 * 1.96 * row["se"]) < 1.25


def test_few_unequal_groups_give_informative_interval():
    groups = np.repeat(range(6), [500, 100, 30, 10, 5, 5])
    estimates = [
        estimate_auc(*simulate_scores("binary", 650, seed), groups=groups) for seed in range(20)
    ]
    assert np.median([estimate.high - estimate.low for estimate in estimates]) < 0.6


def test_weighted_auc_interval_has_nominal_coverage():
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 2
    shift = stats.norm.ppf(0.8) * np.sqrt(2)
    estimates = [
        estimate_auc(labels, rng.normal(shift * labels), weights=1000 * rng.lognormal(size=300))
        for _ in range(300)
    ]
    assert 0.92 <= np.mean([estimate.low <= 0.8 <= estimate.high for estimate in estimates]) < 0.995


def test_few_groups_widen_the_interval():
    labels, scores = simulate_scores("binary", 2000)
    estimates = [estimate_auc(labels, scores, groups=np.arange(2000) % count) for count in (3, 200)]
    half_widths = [(estimate.high - estimate.low) / 2 / estimate.se for estimate in estimates]
    assert half_widths[0] > 4
    assert half_widths[1] < 2.3
    assert np.isnan(estimate_auc(labels, scores, groups=np.zeros(2000, int)).se)


def test_method_column_names_the_interval():
    labels, scores = simulate_scores("binary")
    names = {
        compute_metric_rows(make_part(labels, scores, groups=groups), intervals=intervals)[AUC][
            "method"
        ]
        for groups in (None, np.arange(300) // 3)
        for intervals in ("auto", "delong", "bootstrap")
    }
    assert names == {"delong-score", "delong", "bootstrap"} | {
        "obuchowski-score",
        "obuchowski",
        "grouped-bootstrap",
    }


@pytest.mark.parametrize("degrees_of_freedom", [1, 2, 3, 5.5, 20, 1000, np.inf])
def test_t_quantile_and_p_value_match_scipy(degrees_of_freedom):
    assert compute_t_quantile(0.95, degrees_of_freedom) == pytest.approx(
        stats.t.ppf(0.975, degrees_of_freedom)
    )
    assert compute_p_value(-2.5, degrees_of_freedom) == pytest.approx(
        2 * stats.t.sf(2.5, degrees_of_freedom)
    )
