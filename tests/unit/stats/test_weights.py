"""Tests sampling weights and unknown labels in every result table."""

import numpy as np
import pytest
from scipy.special import logit
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression

from rocflow.records import Categorical
from rocflow.stats.estimation import estimate_metrics
from rocflow.stats.kernels import bootstrap
from rocflow.stats.misclassifications import find_confident_misclassifications
from rocflow.stats.sample import Sample
from rocflow.stats.settings import MetricId, Settings
from unit.stats.oracle import compute_sklearn_value
from unit.stats.samples import (
    TASK_TYPES,
    compute_metric_rows,
    compute_weighted_auc_and_variance,
    filter_table,
    make_part,
    run_evaluation,
    simulate_scores,
)

AUC = MetricId("roc_auc", class_="1")


def simulate_weights(row_count, seed=0):
    rng = np.random.default_rng(seed)
    return rng.lognormal(0, 0.7, row_count) * (rng.random(row_count) > 0.1)


def simulate_known_mask(labels):
    return np.random.default_rng(1).random(labels.shape) < [0.5, 0.7, 0.9]


@pytest.mark.parametrize(
    ("row_count", "decimals", "weight_scale"), [(300, 1, 1), (5000, None, 1e-7)]
)
@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_weighted_values_equal_scikit_learn(task_type, row_count, decimals, weight_scale):
    labels, scores = simulate_scores(task_type, row_count, decimals=decimals)
    weights = simulate_weights(row_count) * weight_scale
    parities = np.arange(row_count) % 2
    part = make_part(
        labels, scores, weights=weights, slices={"odd": Categorical(parities, ("no", "yes"))}
    )
    for metric_id, row in compute_metric_rows(part, max_fpr=0.2).items():
        if metric_id.metric.startswith("calibration") or metric_id.slice == "odd=no":
            continue
        row_mask = (parities == 1) | (not metric_id.slice)
        expected = compute_sklearn_value(
            metric_id, labels[row_mask], scores[row_mask], weights[row_mask]
        )
        assert row["value"] == pytest.approx(expected, abs=1e-11, nan_ok=True), metric_id
        assert row["rows"] == np.count_nonzero(weights[row_mask])
        assert np.isnan(expected) or row["low"] < row["value"] < row["high"], metric_id


@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_integer_weights_equal_repeated_rows(task_type):
    labels, scores = simulate_scores(task_type, decimals=2)
    weights = np.random.default_rng(0).integers(0, 4, 300)
    repeated_rows = np.arange(300).repeat(weights)
    actual = run_evaluation(make_part(labels, scores, weights=weights.astype(float))).tables
    expected = run_evaluation(make_part(labels[repeated_rows], scores[repeated_rows])).tables
    assert set(actual) == set(expected)
    sample_size_columns = {
        "se",
        "low",
        "high",
        "tpr_low",
        "tpr_high",
        "method",
        "rows",
        "positives",
    }
    for name, table in expected.items():
        for column in table.keys() - sample_size_columns:
            assert actual[name][column] == pytest.approx(table[column], nan_ok=True), (name, column)


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_equal_weights_have_no_effect_and_zero_weight_excludes_row(task_type, is_grouped):
    labels, scores = simulate_scores(task_type)
    included_mask = np.arange(300) % 7 > 0
    groups = np.arange(300) // 4 if is_grouped else None
    weighted_rows = compute_metric_rows(
        make_part(labels, scores, weights=included_mask * 2.5, groups=groups), max_fpr=0.2
    )
    subset_part = make_part(
        labels[included_mask],
        scores[included_mask],
        groups=groups[included_mask] if is_grouped else None,
    )
    for metric_id, row in compute_metric_rows(subset_part, max_fpr=0.2).items():
        for column in "value", "se", "rows", "positives":
            assert weighted_rows[metric_id][column] == pytest.approx(row[column], nan_ok=True), (
                metric_id,
                column,
            )


@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_rescaling_weights_changes_no_interval(task_type):
    labels, scores = simulate_scores(task_type)
    small_weight_rows, large_weight_rows = (
        compute_metric_rows(
            make_part(labels, scores, weights=simulate_weights(300) * scale), max_fpr=0.2
        )
        for scale in (1e-6, 1e6)
    )
    for metric_id, row in small_weight_rows.items():
        assert row == pytest.approx(large_weight_rows[metric_id], nan_ok=True), metric_id


def test_weighted_auc_variance_matches_formula():
    labels, scores = simulate_scores("binary", 120, decimals=1)
    weights = simulate_weights(120)
    expected = compute_weighted_auc_and_variance(labels == 1, scores, weights)
    row = compute_metric_rows(make_part(labels, scores, weights=weights))[AUC]
    assert (row["value"], row["se"] ** 2) == pytest.approx(expected)


def test_long_curve_histogram_and_calibration_slope_use_weights():
    labels, scores = simulate_scores("binary", 20_000)
    weights = simulate_weights(20_000)
    result = run_evaluation(make_part(labels, scores, weights=weights))
    roc = result.tables["roc"]
    predicted_mask = scores >= roc["threshold"][:, None]
    assert predicted_mask @ (weights * labels) == pytest.approx(roc["tp"])
    assert predicted_mask @ (weights * (1 - labels)) == pytest.approx(roc["fp"])
    assert np.trapezoid(roc["tpr"], roc["fpr"]) == pytest.approx(
        result.get_estimate(AUC).value, 1e-4
    )
    edges = np.linspace(0, 1, 41)
    expected = np.histogram(scores, edges, weights=weights * (1 - labels))[0]
    bins = filter_table(result.tables["distribution"], outcome="negative")
    assert bins["count"] == pytest.approx(expected, abs=1e-8)
    fit = LogisticRegression(C=np.inf, tol=1e-12).fit(logit(scores)[:, None], labels, weights)
    slope = result.get_estimate(MetricId("calibration_slope"))
    assert slope.value == pytest.approx(fit.coef_[0, 0], 1e-5)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_each_label_is_evaluated_on_its_known_rows(is_weighted, is_grouped):
    labels, scores = simulate_scores("multilabel", decimals=2)
    known_mask = simulate_known_mask(labels)
    fields = {"weights": simulate_weights(300)} if is_weighted else {}
    fields |= {"groups": np.arange(300) // 10} if is_grouped else {}
    result = run_evaluation(make_part(labels, scores, known=known_mask, **fields), max_fpr=0.2)
    multilabel_rows = compute_metric_rows(
        make_part(labels, scores, known=known_mask, **fields), max_fpr=0.2
    )
    rows_by_label = []
    for label, label_mask in enumerate(known_mask.T):
        label_fields = {name: array[label_mask] for name, array in fields.items()}
        part = make_part(
            labels[label_mask, label].astype(int), scores[label_mask, label], **label_fields
        )
        rows_by_label.append(compute_metric_rows(part, max_fpr=0.2))
        for metric_id, row in rows_by_label[-1].items():
            if metric_id.class_ == "1":
                multilabel_row = multilabel_rows[metric_id._replace(class_=str(label))]
                for column in "value", "se", "rows", "positives":
                    assert multilabel_row[column] == pytest.approx(row[column]), (metric_id, column)
        roc = filter_table(result.tables["roc"], class_=str(label))
        assert roc["tpr"] == pytest.approx(run_evaluation(part).tables["roc"]["tpr"])
    for metric in "roc_auc", "f1", "npv":
        mean = np.mean([rows[MetricId(metric, class_="1")]["value"] for rows in rows_by_label])
        assert multilabel_rows[MetricId(metric, "macro")]["value"] == pytest.approx(mean)
    for metric_id in MetricId("log_loss"), MetricId("brier"):
        assert multilabel_rows[metric_id]["value"] == pytest.approx(
            np.mean([rows[metric_id]["value"] for rows in rows_by_label])
        )
    weights = fields.get("weights", np.ones(300))
    sklearn_keywords = {"sample_weight": (known_mask * weights[:, None])[known_mask]}
    micro = sk.roc_auc_score(labels[known_mask], scores[known_mask], **sklearn_keywords)
    assert multilabel_rows[MetricId("roc_auc", "micro")]["value"] == pytest.approx(micro)
    correct_mask = (((scores >= 0.5) == labels) | ~known_mask).all(axis=1)
    accuracy = np.average(correct_mask, weights=weights * known_mask.any(axis=1))
    assert multilabel_rows[MetricId("accuracy")]["value"] == pytest.approx(accuracy)


@pytest.mark.parametrize("intervals", ["auto", "bootstrap"])
def test_results_ignore_values_of_unknown_labels_and_their_scores(intervals):
    labels, scores = simulate_scores("multilabel")
    known_mask = simulate_known_mask(labels)
    first = make_part(labels, scores, known=known_mask)
    second = make_part(
        labels ^ ~known_mask, np.where(known_mask, scores, 1 - scores), known=known_mask
    )
    tables = [
        run_evaluation(part, intervals=intervals, resamples=100).tables for part in (first, second)
    ]
    np.testing.assert_equal(*tables)
    np.testing.assert_equal(
        find_confident_misclassifications(first, 9), find_confident_misclassifications(second, 9)
    )


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_bootstrap_replicates_equal_scikit_learn_on_same_resamples(task_type, is_weighted):
    labels, scores = simulate_scores(task_type, decimals=2)
    groups = np.random.default_rng(0).permutation(300) % 70
    weights = simulate_weights(300)
    part = make_part(labels, scores, groups=groups, weights=weights if is_weighted else None)
    settings = Settings(intervals="bootstrap", resamples=100, max_fpr=0.2)
    resample_weights = bootstrap.draw_multiplicities(70, 99, 1)[groups, 0] * (
        weights if is_weighted else 1.0
    )
    for metric_id, estimate in estimate_metrics(Sample.from_part(part), settings).items():
        if not metric_id.metric.startswith("calibration"):
            value = np.nan if estimate.replicates is None else estimate.replicates[99]
            expected = compute_sklearn_value(metric_id, labels, scores, resample_weights)
            assert value == pytest.approx(expected, abs=1e-7, nan_ok=True), metric_id


@pytest.mark.parametrize(
    "field_names", ["", "groups", "weights", "groups weights", "weights known"]
)
@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_standard_errors_match_bootstrap_standard_deviation(task_type, field_names):
    labels, scores = simulate_scores(task_type, 2000, decimals=2)
    # Group rows with similar scores, which changes the standard errors by up to a factor of two.
    fields = {"groups": np.argsort(np.argsort(scores.reshape(2000, -1)[:, 0])) // 5}
    fields["weights"] = simulate_weights(2000)
    fields["known"] = simulate_known_mask(labels) if task_type == "multilabel" else None
    part = make_part(labels, scores, **{name: fields[name] for name in field_names.split()})
    settings = Settings(intervals="bootstrap", resamples=2000, max_fpr=0.2)
    estimates = estimate_metrics(Sample.from_part(part), settings)
    bootstrapped = {
        metric_id: estimate
        for metric_id, estimate in estimates.items()
        if estimate.replicates is not None
    }
    assert {metric_id.metric for metric_id in estimates.keys() - bootstrapped} <= {
        "calibration_error",
        *(("mcc", "balanced_accuracy") if task_type == "multilabel" else ()),
    }
    for metric_id, estimate in bootstrapped.items():
        assert estimate.variance**0.5 == pytest.approx(estimate.replicates.std(), rel=0.07), (
            metric_id
        )
        influence = estimate.get_influence()
        assert influence @ influence == pytest.approx(estimate.variance), metric_id


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_extreme_weight_range_gives_valid_results(task_type):
    labels, scores = simulate_scores(task_type, 60)
    weights = 10.0 ** np.random.default_rng(0).uniform(-50, 50, 60)
    metric_rows = compute_metric_rows(make_part(labels, scores, weights=weights))
    for metric_id, row in metric_rows.items():
        assert not row["method"] or row["low"] <= row["value"] <= row["high"], metric_id
    auc_id = AUC if task_type == "binary" else MetricId("roc_auc", "macro")
    assert metric_rows[auc_id]["value"] == pytest.approx(
        compute_sklearn_value(auc_id, labels, scores, weights), abs=1e-9
    )
