"""Tests `rocflow.evaluate` on small inputs that other ROC tools have computed incorrectly."""

from pathlib import Path

import numpy as np
import pytest
import yaml

import rocflow

CASES = yaml.safe_load((Path(__file__).parents[2] / "fixtures/cases.yaml").read_bytes())


def select_cases(*keys):
    """Parametrize a test over the cases that have at least one of `keys`."""
    selected_cases = [case for case in CASES if any(key in case for key in keys)]
    return pytest.mark.parametrize(
        "case", selected_cases, ids=[case["name"] for case in selected_cases]
    )


def evaluate_case(case):
    scores = np.array(case["scores"], case.get("dtype", "float64"))
    return rocflow.evaluate(case["y"], scores, **case.get("with", {}))


def get_metric_cell(result, column, metric, average=None, class_name=None):
    table = result.metrics.fillna({"average": "", "class": ""})
    (value,) = table[column][
        (table.metric == metric)
        & (table.average == (average or ""))
        & (table["class"] == ("" if class_name is None else str(class_name)))
        & table["slice"].isna()
    ]
    return value


@select_cases("metrics", "se", "defined")
def test_metrics_match_expected_values(case):
    result = evaluate_case(case)
    for key, column in [("metrics", "value"), ("se", "se")]:
        for *row_id, value in case.get(key, []):
            expected = pytest.approx(np.nan if value is None else value, abs=1e-6, nan_ok=True)
            assert get_metric_cell(result, column, *row_id) == expected, row_id
    for metric in case.get("defined", []):
        assert np.isfinite(get_metric_cell(result, "value", metric))


@select_cases("roc")
def test_roc_curve_matches_expected_points(case):
    np.testing.assert_allclose(evaluate_case(case).roc[["fpr", "tpr"]], case["roc"], atol=1e-6)


@select_cases("findings")
def test_expected_findings_are_reported(case):
    assert set(case["findings"]) <= set(evaluate_case(case).findings.check)


@select_cases("error")
def test_invalid_case_raises_expected_error(case):
    with pytest.raises(rocflow.InputError) as error_info:
        evaluate_case(case)
    for fragment in case["error"]:
        assert fragment in str(error_info.value)
