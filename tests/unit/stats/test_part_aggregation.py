"""Tests intervals and paired tests over folds and seeds against the explicit formulas."""

import numpy as np
import pytest
from scipy import stats

from rocflow.records import Categorical, PartId
from rocflow.stats.auc import estimate_roc_auc
from rocflow.stats.comparison import compute_differences, evaluate_selection
from rocflow.stats.evaluation import evaluate_parts
from rocflow.stats.settings import MetricId, Settings, UserMetric
from unit.stats.samples import (
    TASK_TYPES,
    compute_concordance,
    compute_delong_variance,
    compute_metric_rows,
    filter_table,
    make_part,
    simulate_scores,
)

AUC = MetricId("roc_auc", class_="1")


def make_fold_parts(labels, scores, row_folds, repeat=None, seed=None, groups=None):
    """Split the rows into one part for each distinct value of `row_folds`."""
    parts = []
    for fold in np.unique(row_folds):
        rows = np.flatnonzero(row_folds == fold)
        fields = {
            "rows": rows,
            "groups": None if groups is None else groups[rows],
            "id": PartId(str(fold), repeat, seed),
        }
        parts.append(make_part(labels[rows], scores[rows], **fields))
    return parts


def make_repeated_folds(labels, scores_by_repeat):
    """Return the parts of five random folds for each array in `scores_by_repeat`."""
    parts = []
    for repeat, scores in enumerate(scores_by_repeat):
        row_folds = np.random.default_rng(repeat).permutation(len(labels)) % 5
        parts += make_fold_parts(labels, scores, row_folds, repeat)
    return parts


def make_seed_parts(labels, scores_by_seed, **fields):
    return [
        make_part(labels, scores, id=PartId(seed=str(seed)), **fields)
        for seed, scores in enumerate(scores_by_seed)
    ]


def compute_difference(first, second, metric_id=AUC, **settings):
    """Return the parts `first` minus the parts `second`, in `metric_id`."""
    models = {"a": first, "b": second}
    differences = compute_differences(models.get, [("a", "b")], Settings(**settings), metric_id)
    return differences["a", "b"][metric_id.metric]


def compute_part_concordance(part):
    return compute_concordance(part.labels == 1, part.scores[:, 0])


def compute_delong_covariance(first, second):
    """Return DeLong's covariance of two AUCs, from their concordance matrices on the same rows."""
    return (compute_delong_variance(first + second) - compute_delong_variance(first - second)) / 4


def simulate_model(model_index, shift=1.2):
    return simulate_scores("binary", model_index=model_index, shift=shift)[1]


LABELS = simulate_scores("binary")[0]
FOLDS = np.arange(300) % 5


def test_single_repeat_uses_fixed_fold_factors():
    first, second = (
        make_fold_parts(LABELS, simulate_model(model_index), FOLDS) for model_index in (0, 1)
    )
    row = compute_metric_rows(first)[AUC]
    assert row["value"] == pytest.approx(
        np.mean([compute_part_concordance(part).mean() for part in first])
    )
    assert row["se"] ** 2 == pytest.approx(
        2.4 * sum(compute_delong_variance(compute_part_concordance(p)) for p in first) / 25
    )
    assert row["method"] == "folds-score"
    variance = sum(
        compute_delong_variance(compute_part_concordance(a) - compute_part_concordance(b))
        for a, b in zip(first, second, strict=True)
    )
    assert compute_difference(first, second).se ** 2 == pytest.approx(3.6 * variance / 25)


def test_fold_factor_grows_with_learner_instability():
    def compute_fold_factor(parts):
        independent_variance = (
            sum(compute_delong_variance(compute_part_concordance(part)) for part in parts) / 25 / 5
        )
        return estimate_roc_auc(parts, "macro", Settings()).se ** 2 / independent_variance

    assert compute_fold_factor(
        make_repeated_folds(LABELS, [simulate_model(0)] * 5)
    ) == pytest.approx(1.2)
    assert compute_fold_factor(
        make_repeated_folds(LABELS, [simulate_model(repeat) for repeat in range(5)])
    ) == pytest.approx(2.016)
    assert (
        1.2
        < compute_fold_factor(
            make_repeated_folds(
                LABELS, [simulate_model(0) + simulate_model(repeat + 1) / 8 for repeat in range(5)]
            )
        )
        < 1.6
    )


def test_seeds_follow_obuchowski_rockette_and_hillis():
    first = make_seed_parts(
        LABELS, [simulate_model(0) + simulate_model(seed, 1 + seed / 4) for seed in (1, 2, 3)]
    )
    second = make_seed_parts(
        LABELS, [simulate_model(0) + simulate_model(seed) for seed in (4, 5, 6, 7)]
    )

    def compute_seed_variance(parts):
        return np.var([compute_part_concordance(part).mean() for part in parts], ddof=1) / len(
            parts
        )

    def compute_mean_covariance(first_parts, second_parts):
        return np.mean(
            [
                compute_delong_covariance(compute_part_concordance(a), compute_part_concordance(b))
                for a in first_parts
                for b in second_parts
                if a is not b
            ]
        )

    row = compute_metric_rows(first)[AUC]
    assert row["se"] ** 2 == pytest.approx(
        compute_seed_variance(first) + compute_mean_covariance(first, first)
    )
    assert row["method"] == "seeds-score"
    row_variance = (
        compute_mean_covariance(first, first)
        + compute_mean_covariance(second, second)
        - 2 * compute_mean_covariance(first, second)
    )
    expected = compute_seed_variance(first) + compute_seed_variance(second) + max(row_variance, 0)
    assert compute_difference(first, second).se ** 2 == pytest.approx(expected)

    single = [make_part(LABELS, simulate_model(8))]
    row_variance = (
        compute_mean_covariance(first, first)
        + compute_delong_variance(compute_part_concordance(single[0]))
        - 2 * compute_mean_covariance(first, single)
    )
    assert compute_difference(first, single).se ** 2 == pytest.approx(
        compute_seed_variance(first) + row_variance
    )


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_identical_seeds_do_not_change_standard_errors(task_type, is_grouped):
    labels, scores = simulate_scores(task_type)
    groups = np.arange(300) // 3 if is_grouped else None
    actual = compute_metric_rows(make_seed_parts(labels, [scores] * 3, groups=groups))
    for metric_id, row in compute_metric_rows(make_part(labels, scores, groups=groups)).items():
        assert actual[metric_id]["se"] == pytest.approx(row["se"], nan_ok=True), metric_id
        assert actual[metric_id]["low"] == pytest.approx(row["low"], abs=0.01, nan_ok=True), (
            metric_id
        )


def test_identical_seeds_do_not_change_fold_interval():
    parts = [
        part
        for seed in "012"
        for part in make_fold_parts(LABELS, simulate_model(0), FOLDS, seed=seed)
    ]
    actual = compute_metric_rows(parts)[AUC]
    expected = compute_metric_rows(parts[:5])[AUC]
    assert (actual["low"], actual["method"]) == (
        pytest.approx(expected["low"]),
        "folds-seeds-score",
    )


def test_group_split_across_folds_counts_once():
    repeated_rows = np.arange(300).repeat(5)
    parts = make_fold_parts(
        LABELS[repeated_rows],
        simulate_model(0)[repeated_rows],
        np.arange(1500) % 5,
        groups=repeated_rows,
    )
    unsplit_row = compute_metric_rows(make_part(LABELS, simulate_model(0)))[AUC]
    assert compute_metric_rows(parts)[AUC]["se"] == pytest.approx(
        unsplit_row["se"] * np.sqrt(2.4), rel=0.01
    )


def test_fold_mean_needs_one_positive_in_each_fold():
    labels = (np.arange(300) < 4).astype(int)
    scores = simulate_model(0)
    parts = make_fold_parts(labels, scores, FOLDS)
    assert np.isnan(compute_metric_rows(parts)[AUC]["value"])
    assert np.isnan(compute_difference(parts, parts).value)
    labels[4] = 1
    row = compute_metric_rows(make_fold_parts(labels, scores, FOLDS))[AUC]
    assert row["high"] - row["low"] > 0.4


@pytest.mark.parametrize("intervals", ["auto", "bootstrap"])
@pytest.mark.parametrize(
    ("metric_id", "folds"), [(AUC, np.arange(300) % 6), (MetricId("accuracy"), np.arange(60))]
)
def test_singleton_folds_use_between_fold_variance(metric_id, folds, intervals):
    groups = folds if metric_id == AUC else None
    first, second = (
        make_fold_parts(LABELS, simulate_model(model_index), folds, groups=groups)
        for model_index in (0, 1)
    )
    rows_by_model = [
        compute_metric_rows(parts, intervals=intervals, resamples=100) for parts in (first, second)
    ]
    values = [
        [metric_rows[metric_id._replace(slice=f"fold={fold}")]["value"] for fold in set(folds)]
        for metric_rows in rows_by_model
    ]
    assert rows_by_model[0][metric_id]["se"] == pytest.approx(np.sqrt(2.4) * stats.sem(values[0]))
    actual = compute_difference(first, second, metric_id, intervals=intervals, resamples=100)
    assert actual.se == pytest.approx(np.sqrt(3.6) * stats.sem(np.subtract(*values)))


def test_models_with_different_or_no_folds_are_comparable():
    first = make_repeated_folds(LABELS, [simulate_model(0)] * 2)
    for second in (
        make_fold_parts(LABELS, simulate_model(1), np.arange(300) % 3),
        [make_part(LABELS, simulate_model(1))],
    ):
        expected = (
            compute_metric_rows(first)[AUC]["value"] - compute_metric_rows(second)[AUC]["value"]
        )
        for intervals in "auto", "bootstrap":
            actual = compute_difference(first, second, intervals=intervals)
            assert actual.value == pytest.approx(expected)
            assert 0.03 < actual.se < 0.09


def test_one_fold_can_be_compared_as_a_slice():
    first, second = (
        make_fold_parts(LABELS, simulate_model(model_index), FOLDS) for model_index in (0, 1)
    )
    assert compute_difference(first, second, AUC._replace(slice="fold=2")) == compute_difference(
        first[2:3], second[2:3]
    )


def test_user_metric_over_folds_and_seeds_matches_built_in():
    user_metrics = {"user": UserMetric(lambda y, scores: np.mean((scores[:, 1] - y) ** 2), "lower")}
    first, second = (
        [
            part
            for seed in (1, 2)
            for part in make_fold_parts(
                LABELS,
                simulate_model(model_index) * 0.8 + simulate_model(model_index + seed) / 5,
                FOLDS,
                seed=str(seed),
            )
        ]
        for model_index in (0, 3)
    )
    rows = compute_metric_rows(first, metrics=user_metrics, resamples=300)
    assert rows[MetricId("user")]["se"] == pytest.approx(rows[MetricId("brier")]["se"], rel=0.1)
    assert rows[MetricId("user")]["method"] == "folds-seeds-wald"
    actual = compute_difference(
        first, second, MetricId("user"), metrics=user_metrics, resamples=300
    )
    assert actual.se == pytest.approx(
        compute_difference(first, second, MetricId("brier")).se, rel=0.1
    )


def test_selection_uses_the_interval_of_the_metrics_table():
    parts = make_repeated_folds(
        LABELS, [simulate_model(0) + simulate_model(repeat + 1) / 4 for repeat in range(3)]
    )
    actual = evaluate_selection({"a": parts}.get, ["a"], Settings())["a"]
    assert actual.low == pytest.approx(compute_metric_rows(parts)[AUC]["low"])


def test_seed_variance_controls_type_one_error():
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 2
    rejections = []
    single_seed_rejections = []
    for _ in range(200):
        noise = rng.normal(size=200)
        shifts = rng.normal(1.2, 0.3, size=(2, 3, 1))
        scores = stats.norm.cdf(noise + rng.normal(0, 0.3, (2, 3, 200)) + shifts * labels)
        first, second = (make_seed_parts(labels, scores_by_seed) for scores_by_seed in scores)
        rejections.append(compute_difference(first, second).p_value < 0.05)
        single_seed_rejections.append(compute_difference(first[:1], second[:1]).p_value < 0.05)
    assert np.mean(rejections) <= 0.07 < 0.5 < np.mean(single_seed_rejections)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", range(18))
def test_tiny_designs_give_valid_intervals_without_warnings(case):
    rng = np.random.default_rng(case)
    row_count = int(rng.integers(4, 30))
    task_type = TASK_TYPES[case % 3]
    fold_count, repeat_count, seed_count = rng.integers(1, [5, 3, 3])
    settings = Settings(intervals=rng.choice(["auto", "delong", "bootstrap"]), resamples=100)
    labels = simulate_scores(task_type, row_count, case)[0]
    fields = {
        "groups": rng.integers(0, 5, row_count),
        "weights": rng.integers(0, 3, row_count) + (np.arange(row_count) < 4) / 2,
        "known": rng.random(labels.shape) < 0.8 if task_type == "multilabel" else None,
    }
    fields = {
        name: array for name, array in fields.items() if array is not None and rng.random() < 0.5
    }
    site = rng.integers(0, 2, row_count)

    def make_model_parts(model_number):
        parts = []
        shape = seed_count, repeat_count if fold_count > 1 else 1, fold_count
        for seed, repeat, fold in np.ndindex(shape):
            rows = np.flatnonzero((np.arange(row_count) + repeat) % fold_count == fold)
            model_index = 4 * model_number + 2 * seed + repeat
            _, scores = simulate_scores(task_type, row_count, case, model_index, decimals=1)
            part = make_part(
                labels[rows],
                scores[rows],
                rows=rows,
                slices={"site": Categorical(site[rows], ("a", "b"))},
                id=PartId(str(fold), repeat, str(seed)),
                **{name: array[rows] for name, array in fields.items()},
            )
            parts.append(part)
        return parts

    models = {"a": make_model_parts(0), "b": make_model_parts(1)}
    tables = evaluate_parts(models["a"], settings).tables
    differences = [*compute_differences(models.get, [("a", "b")], settings)["a", "b"].values()]
    for name in {"metrics", "operating_points"} & set(tables):
        table = filter_table(tables[name], method="")
        assert np.isnan(table["low"]).all()
        assert np.isnan(table["high"]).all()
        interval_mask = tables[name]["method"] != ""
        value, low, high = (
            tables[name][column][interval_mask] for column in ("value", "low", "high")
        )
        assert (low <= value).all()
        assert (value <= high).all()
        # Only the plain normal interval shrinks to a point, as pROC's does.
        zero_width_methods = tables[name]["method"][interval_mask][low == high]
        assert all(method.endswith(("delong", "obuchowski")) for method in zero_width_methods), (
            zero_width_methods
        )
    for difference in (candidate for candidate in differences if not np.isnan(candidate.low)):
        assert (difference.p_value < 0.05) == (not difference.low <= 0 <= difference.high)
    assert set(evaluate_selection(models.get, list(models), settings)) == set(models)
