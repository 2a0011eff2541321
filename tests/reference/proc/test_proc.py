"""Tests the Python API against pROC's values on the example's data."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import rocflow
from rocflow.stats.settings import MetricId

TEST_DIRECTORY = Path(__file__).parent
EXPECTED_TABLE = pd.read_csv(TEST_DIRECTORY / "expected.csv", comment="#")
EXPECTED = {
    case: dict(zip(rows.quantity, rows.value, strict=True))
    for case, rows in EXPECTED_TABLE.groupby("case")
}


def with_cases(case_type):
    return pytest.mark.parametrize(
        "case", [case for case in EXPECTED if case.split()[0] == case_type]
    )


def load_example(name):
    return (
        np.load(TEST_DIRECTORY.parents[2] / f"examples/basic/{name}_{role}.npy") for role in "xy"
    )


def get_metric_row(result, metric_id):
    table = result.metrics.fillna(dict.fromkeys(["average", "class", "slice"], ""))
    return table.set_index(["metric", "average", "class", "slice"]).loc[tuple(metric_id)]


@with_cases("marker")
def test_single_marker_matches_proc(case):
    (x, y) = load_example("breast_cancer")
    (_, column, direction) = case.split()
    arrays = (y == 0).astype(int), x[:, int(column)]
    keywords = {"output": "scores", "direction": direction, "intervals": "delong", "max_fpr": 0.2}
    result = rocflow.evaluate(*arrays, **keywords)
    fixed_specificity = rocflow.evaluate(
        *arrays, **keywords, operating_points=[{"specificity": 0.9}]
    )
    auc = get_metric_row(result, MetricId("roc_auc", class_="1"))
    actual = {
        "auc": auc.value,
        "variance": auc.se**2,
        "low": auc.low,
        "high": auc.high,
        "partial_auc": get_metric_row(result, MetricId("partial_auc", class_="1")).value,
        "youden": result.operating_points.value[:2].sum() - 1,
        "sensitivity_at_specificity": fixed_specificity.operating_points.value[0],
    }
    assert actual == pytest.approx(EXPECTED[case], abs=1e-12)


@with_cases("pair")
def test_paired_test_matches_proc(case):
    x, y = load_example("breast_cancer")
    markers = {column: x[:, int(column)] for column in case.split()[1:]}
    table = rocflow.compare((y == 0).astype(int), markers, output="scores", intervals="delong")
    auc = table[table.metric == "roc_auc"].iloc[0]
    actual = {
        "z": auc.difference / auc.se,
        "p_value": auc.p_value,
        "low": auc.low,
        "high": auc.high,
    }
    assert actual == pytest.approx(EXPECTED[case], abs=1e-11)


def test_multiclass_aucs_with_ties_match_proc():
    x, y = load_example("digits")
    pixels = x.reshape(len(x), -1)[:, [30, 19, 62, 45, 33, 26, 46, 13, 27, 29]]
    result = rocflow.evaluate(y, pixels, output="scores")
    assert get_metric_row(result, MetricId("roc_auc", "ovo")).value == pytest.approx(
        EXPECTED["digits"]["ovo"]
    )
    for digit in "08":
        auc = get_metric_row(result, MetricId("roc_auc", class_=digit))
        actual = {"auc": auc.value, "variance": auc.se**2}
        assert actual == pytest.approx(EXPECTED[f"digit {digit}"], abs=1e-12)
