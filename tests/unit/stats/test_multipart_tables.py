"""Tests the result tables of a model with several folds or seeds."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

from rocflow.records import Categorical, PartId
from rocflow.stats.auc import estimate_roc_auc
from rocflow.stats.settings import MetricId, Settings
from unit.stats.samples import (
    TASK_TYPES,
    compute_metric_rows,
    filter_table,
    make_part,
    run_evaluation,
    simulate_scores,
)

AUC = MetricId("roc_auc", class_="1")
SITES = Categorical(np.arange(300) % 2, ("a", "b"))


def make_parts(task_type, fold_count=3, repeat_count=1, seed_count=1, row_folds=None):
    """Return a part for each seed, repeat and fold. `row_folds` replaces the random split."""
    parts = []
    for seed, repeat in np.ndindex(seed_count, repeat_count):
        labels, scores = simulate_scores(task_type, model_index=seed * repeat_count + repeat)
        random_folds = np.random.default_rng(repeat).permutation(300) % fold_count
        for fold in range(fold_count):
            rows = np.flatnonzero((random_folds if row_folds is None else row_folds) == fold)
            part_id = PartId(
                str(fold) if fold_count > 1 else None,
                repeat if repeat_count > 1 else None,
                str(seed) if seed_count > 1 else None,
            )
            slices = {"site": Categorical(SITES.codes[rows], SITES.categories)}
            part = make_part(labels[rows], scores[rows], rows=rows, id=part_id, slices=slices)
            parts.append(part)
    return parts


@pytest.mark.parametrize("design", [(3, 1, 1), (2, 2, 1), (1, 1, 3), (2, 1, 2)], ids=str)
@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_values_are_means_over_parts_and_each_part_is_a_slice(task_type, design):
    parts = make_parts(task_type, *design)
    mean_rows = compute_metric_rows(parts)
    rows_by_part = [compute_metric_rows(part) for part in parts]
    unsplit_part = make_part(*simulate_scores(task_type), slices={"site": SITES})
    for metric_id, unsplit_row in compute_metric_rows(unsplit_part).items():
        row = mean_rows[metric_id]
        values = [part_rows[metric_id]["value"] for part_rows in rows_by_part]
        assert row["value"] == pytest.approx(np.mean(values), nan_ok=True), metric_id
        assert row["sd"] == pytest.approx(np.std(values, ddof=1), nan_ok=True), metric_id
        assert row["parts"] == len(parts)
        for column in "rows", "positives":
            np.testing.assert_equal(row[column], unsplit_row[column])

    slice_names = {name for part in parts for name in part.id.slice_names}
    assert {metric_id.slice for metric_id in mean_rows} == {"", "site=a", "site=b", *slice_names}
    for name in slice_names:
        aucs = [
            part_rows[AUC]["value"]
            for part, part_rows in zip(parts, rows_by_part, strict=True)
            if name in part.id.slice_names
        ]
        assert mean_rows[AUC._replace(slice=name)]["value"] == pytest.approx(np.mean(aucs))
    headline = mean_rows[AUC if task_type == "binary" else MetricId("roc_auc", "macro")]
    for name, value in vars(estimate_roc_auc(parts, "macro", Settings())).items():
        assert value == pytest.approx(headline[name])


def test_single_part_has_no_part_columns_or_tables():
    tables = run_evaluation(make_part(*simulate_scores("binary"))).tables
    assert not {"sd", "parts"} & set(tables["metrics"])
    assert "roc_parts" not in tables


@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_area_under_mean_curve_equals_mean_metric(task_type):
    parts = make_parts(task_type)
    result = run_evaluation(parts)
    averages = [] if task_type == "binary" else [("macro", ""), ("micro", "")]
    for average, class_name in [("", "1"), *averages]:
        roc, pr_curve = (
            filter_table(result.tables[name], average=average, class_=class_name)
            for name in ("roc", "precision_recall")
        )
        auc = result.get_estimate(MetricId("roc_auc", average, class_name))
        assert np.trapezoid(roc["tpr"], roc["fpr"]) == pytest.approx(auc.value)
        precision = result.get_estimate(MetricId("average_precision", average, class_name))
        assert np.diff(pr_curve["recall"]) @ pr_curve["precision"][1:] == pytest.approx(
            precision.value
        )
    fold_roc = filter_table(result.tables["roc_parts"], part="fold=2", class_="1")
    assert fold_roc["tpr"] == pytest.approx(
        filter_table(run_evaluation(parts[2]).tables["roc"], class_="1")["tpr"]
    )


def test_fold_without_positives_gives_undefined_mean_and_finding():
    labels, _ = simulate_scores("binary")
    row_folds = np.where(labels == 1, np.arange(300) % 2, np.arange(300) % 3)
    result = run_evaluation(make_parts("binary", row_folds=row_folds))
    assert np.isnan(list(vars(result.get_estimate(AUC)).values())).all()
    assert result.get_estimate(AUC._replace(slice="fold=1")).value > 0.5
    assert result.get_estimate(MetricId("accuracy")).low > 0.5
    assert "roc" not in result.tables
    assert set(result.tables["roc_parts"]["part"]) == {
        "fold=0",
        "fold=1",
    }
    (finding,) = result.findings
    assert finding.check == "absent-class"
    assert "fold=2" in finding.message


def test_empty_fold_makes_every_mean_undefined():
    result = run_evaluation(make_parts("multiclass", row_folds=np.arange(300) % 2))
    assert np.isnan(filter_table(result.tables["metrics"], slice="")["value"]).all()
    assert "fold=2" in result.findings[0].message


def test_slice_within_one_fold_equals_that_fold():
    metric_rows = compute_metric_rows(make_parts("binary", 2, row_folds=SITES.codes))
    site, fold = (metric_rows[AUC._replace(slice=name)] for name in ("site=b", "fold=1"))
    assert (site["value"], site["parts"], site["rows"]) == (fold["value"], 1, 150)


@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_threshold_and_bin_tables_pool_the_folds(task_type):
    actual = run_evaluation(make_parts(task_type)).tables
    expected = run_evaluation(make_part(*simulate_scores(task_type))).tables
    for name in expected.keys() - {"metrics", "roc", "precision_recall"}:
        for column in expected[name].keys() - {"low", "high", "method"}:
            values = pytest.approx(expected[name][column], nan_ok=True)
            assert actual[name][column] == values, (name, column)


def test_identical_seeds_count_each_row_once():
    part = make_part(*simulate_scores("binary"))
    actual = run_evaluation([replace(part, id=PartId(seed=seed)) for seed in "012"]).tables
    expected = run_evaluation(part).tables
    for name in "confusion", "distribution":
        assert actual[name]["count"] == pytest.approx(expected[name]["count"])
    actual_bins = actual["calibration"]
    expected_bins = expected["calibration"]
    assert (actual_bins["rows"] == expected_bins["rows"]).all()
    assert (
        actual_bins["high"] - actual_bins["low"]
        > 0.9 * (expected_bins["high"] - expected_bins["low"])
    ).all()


def test_each_part_predicts_with_its_threshold():
    labels, scores = simulate_scores("binary")
    thresholds = np.array([0.3, 0.7])
    row_folds = np.arange(300) % 2
    parts = [
        make_part(
            labels[rows],
            scores[rows],
            thresholds=(threshold,),
            rows=rows,
            id=PartId(str(threshold)),
        )
        for threshold, rows in zip(
            thresholds, (np.arange(0, 300, 2), np.arange(1, 300, 2)), strict=True
        )
    ]
    expected = sk.confusion_matrix(labels, scores >= thresholds[row_folds]).ravel()
    assert (run_evaluation(parts).tables["confusion"]["count"] == expected).all()


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from(TASK_TYPES), st.integers(2, 14), st.integers(0, 1000), st.data())
def test_tiny_parts_give_valid_intervals_without_warnings(task_type, row_count, seed, data):
    rng = np.random.default_rng(seed)
    rows = np.arange(row_count)
    parts = []
    columns = {
        "weights": np.append(1, rng.choice([0, 0.1, 1, 70], row_count - 1)),
        "groups": rows // 3,
        "known": np.vstack([[True] * 3, rng.random((row_count - 1, 3)) < 0.7]),
    }
    names = ["weights", "groups", "known"] if task_type == "multilabel" else ["weights", "groups"]
    columns = {name: columns[name] for name in data.draw(st.sets(st.sampled_from(names)))}
    fold_count, seed_count = data.draw(st.sampled_from([(2, 1), (1, 2), (2, 2)]))
    for model_index, fold in np.ndindex(seed_count, fold_count):
        labels, scores = simulate_scores(task_type, row_count, seed, model_index, decimals=1)
        fold_rows = rows[fold::fold_count]
        part_id = PartId(
            str(fold) if fold_count > 1 else None,
            None,
            str(model_index) if seed_count > 1 else None,
        )
        fields = {name: column[fold_rows] for name, column in columns.items()}
        slices = {"site": Categorical(fold_rows % 3 % 2, ("a", "b"))}
        parts.append(
            make_part(
                labels[fold_rows],
                scores[fold_rows],
                rows=fold_rows,
                id=part_id,
                slices=slices,
                **fields,
            )
        )
    intervals = data.draw(st.sampled_from(["auto", "bootstrap"]))
    for metric_id, row in compute_metric_rows(parts, intervals=intervals, resamples=100).items():
        assert not row["method"] or row["low"] <= row["value"] <= row["high"], metric_id
