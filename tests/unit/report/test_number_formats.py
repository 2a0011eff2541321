"""Rounding and formatting of thresholds and estimates, chart scales, and the slider's stops."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rocflow.figures.thresholds import format_condition, round_down_within
from rocflow.records import Estimate
from rocflow.report.cutoffs import CutoffFinder
from rocflow.report.number_formats import ChartScale, format_interval, format_value
from rocflow.report.operating_points import build_slider_data
from unit.figures.helpers import make_part
from unit.report.helpers import store_version

HYPOTHESIS_SETTINGS = settings(derandomize=True, max_examples=300)


@HYPOTHESIS_SETTINGS
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=2, unique=True)
)
def test_rounded_threshold_separates_adjacent_scores(scores):
    lower_score, score = np.sort(scores)[:, None]
    assert lower_score < round_down_within(score, lower_score) <= score


@pytest.mark.parametrize(
    ("exact", "expected"),
    [(0.29, 0.29), (0.69049, 0.6904), (0.99999912345, 0.999999123), (math.inf, math.inf)],
)
def test_rounded_threshold_retains_significant_digits(exact, expected):
    assert round_down_within(np.array([exact]), np.array([-np.inf])) == expected


@pytest.mark.parametrize(
    ("value_and_limits", "is_signed", "text"),
    [
        ((0.852, 0.827, 0.873), False, "0.852 (0.827~0.873)"),
        ((0.002, -0.001, 0.005), True, "+0.0020 (-0.0010 to +0.0050)"),
        ((1234.56, 1000, math.inf), False, "1,234.6 (1,000.0~∞)"),
    ],
)
def test_estimate_decimals_depend_on_magnitude(value_and_limits, is_signed, text):
    estimate = Estimate(value_and_limits[0], math.nan, *value_and_limits[1:])
    expected = text.replace("~", "\N{EN DASH}").replace("-", "\N{MINUS SIGN}")
    assert f"{format_value(estimate, is_signed)} {format_interval(estimate, is_signed)}" == expected


@HYPOTHESIS_SETTINGS
@given(st.lists(st.floats(-1, 1) | st.just(math.nan), max_size=4))
def test_chart_scale_contains_every_value(values):
    scale = ChartScale.from_estimates(Estimate(value, math.nan, value, value) for value in values)
    assert scale.low < scale.high
    assert all(0 <= scale.to_percent(value) <= 100 for value in values if not math.isnan(value))


def test_subsampled_slider_retains_endpoints_and_youden_point(tmp_path):
    version = store_version(tmp_path, make_part(row_count=900))
    roc = version.load_table("roc")
    points = build_slider_data(roc, "c1", [], CutoffFinder(version, 10_000), 50)
    tp = np.array(points["tp"])
    fp = np.array(points["fp"])
    assert len(tp) <= 51 and (tp[0], fp[0], tp[-1], fp[-1]) == (0, 0, 300, 600)
    assert max(tp / 300 - fp / 600) == pytest.approx(max(roc["tpr"] - roc["fpr"]))


@pytest.mark.parametrize(
    ("threshold", "layout", "text"),
    [
        (2 / 3, {}, "probability ≥ 0.66666"),
        (1 / 3, {"direction": "lower"}, "score ≤ 0.333334"),
        (0.5, {"output": "logits"}, "probability ≥ 0.5 (difference of logits ≥ 0)"),
        (150, {"output": "scores"}, "score ≥ 150"),
    ],
)
def test_formatted_threshold_selects_tied_rows(threshold, layout, text):
    assert format_condition(replace(make_part().layout, **layout), threshold, -math.inf) == text
