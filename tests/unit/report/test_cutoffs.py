"""A rounded threshold selects the rows that are counted next to it, also on a simplified curve."""

import re
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect
from scipy.special import softmax
from sklearn.metrics import confusion_matrix, recall_score

from rocflow.report import model_details
from rocflow.report.datasets import build_dataset_reports
from rocflow.stats.settings import OperatingPoint
from unit.figures.helpers import make_part, split_into_folds
from unit.report.helpers import make_run_summary

POINTS = (
    *(OperatingPoint(sensitivity=rate) for rate in (0.2, 0.5, 0.8, 0.95)),
    *(OperatingPoint(specificity=rate) for rate in (0.5, 0.9)),
)
PART = make_part(row_count=20_000, separation=0.9)
PROBABILITIES = PART.scores[:, 1]
LOGITS = np.log(PROBABILITIES / (1 - PROBABILITIES))


def make_single_column_part(scores, **layout):
    """Return PART with `scores` as its one column."""
    layout = {"columns": (None, 0)} | layout
    return replace(PART, scores=scores[:, None], layout=replace(PART.layout, **layout))


PARTS = {
    "probability": make_single_column_part(PROBABILITIES),
    "float32": make_single_column_part(PROBABILITIES.astype(np.float32)),
    "logit": make_single_column_part(LOGITS, output="logits"),
    "saturated logit": make_single_column_part(40 * LOGITS, output="logits"),
    "negative class logit": make_single_column_part(-LOGITS, output="logits", columns=(0, None)),
    "lower score": make_single_column_part(500 - LOGITS, output="scores", direction="lower"),
}


def build_report(directory, parts):
    summary = make_run_summary(directory, {"data": {"m": parts}}, operating_points=POINTS)
    return build_dataset_reports(summary)[0]


def assert_rates_match(point, is_positive, is_selected):
    expected = recall_score(is_positive, is_selected, average=None)
    actual = [point.rates[rate].value for rate in ("specificity", "sensitivity")]
    assert actual == pytest.approx(expected, abs=1e-9)


def assert_thresholds_match_counts(details, part):
    def select_rows(threshold):
        scores = part.scores[:, 0]
        return scores <= threshold if details.units.is_lower_positive else scores >= threshold

    slider = details.slider
    is_positive = part.labels == 1
    assert len(slider["tp"]) > 200
    for key in ("thresholds", "strictest_thresholds"):
        selections = [select_rows(threshold) for threshold in slider[key][1:]]
        assert [(rows & is_positive).sum() for rows in selections] == slider["tp"][1:]
        assert [(rows & ~is_positive).sum() for rows in selections] == slider["fp"][1:]
    for point in details.operating_points:
        assert_rates_match(point, is_positive, select_rows(point.threshold))


@pytest.mark.parametrize("name", PARTS)
def test_shortened_thresholds_give_displayed_counts(tmp_path, name):
    details = build_report(tmp_path, PARTS[name]).model_details["m"]
    assert_thresholds_match_counts(details, PARTS[name])
    for point in details.operating_points if name == "logit" else ():
        assert_rates_match(point, PART.labels == 1, 1 / (1 + np.exp(-LOGITS)) >= point.probability)
    assert np.median([len(str(value)) for value in details.slider["thresholds"]]) < 10


@pytest.mark.parametrize("name", ["float32", "negative class logit"])
def test_thresholds_give_displayed_counts_without_reading_scores(tmp_path, monkeypatch, name):
    monkeypatch.setattr(model_details, "_MAX_SCORE_COUNT", 0)
    assert_thresholds_match_counts(
        build_report(tmp_path, PARTS[name]).model_details["m"], PARTS[name]
    )


def test_operating_points_of_classes_and_folds_give_displayed_rates(tmp_path):
    part = make_part(3, row_count=20_000, separation=0.9)
    logits = np.log(part.scores)
    part = replace(part, scores=logits, layout=replace(part.layout, output="logits"))
    points = build_report(tmp_path, split_into_folds(part)).model_details["m"].operating_points
    assert len(points) == 3 * len(POINTS)
    for point in points:
        index = part.layout.classes.index(point.class_name)
        is_selected = softmax(logits, axis=1)[:, index] >= point.threshold
        assert_rates_match(point, part.labels == index, is_selected)


def test_decision_threshold_excludes_score_just_below_it(tmp_path):
    logits = np.append(np.log(1 / 2) - 1e-7, LOGITS[1:])
    rule = build_report(
        tmp_path, make_single_column_part(logits, output="logits", thresholds=(1 / 3,))
    ).decision_rules["m"]
    probability, logit = map(float, re.findall(r"≥ ([-\d.]+)", rule))
    probabilities = 1 / (1 + np.exp(-logits))
    assert np.array_equal(probabilities >= probability, probabilities >= 1 / 3)
    assert np.array_equal(logits >= logit, probabilities >= 1 / 3)


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("float32", "threshold"),
        ("lower score", "threshold"),
        ("logit", "probability"),
        ("negative class logit", "probability"),
    ],
)
def test_typed_csv_threshold_gives_csv_rates(open_report, tmp_path, name, field):
    summary = make_run_summary(tmp_path, {"data": {"m": PARTS[name]}}, operating_points=POINTS)
    table = summary.model_results[0].version.load_table("operating_points")
    page = open_report(summary)
    expect(page.locator("[name=probability]")).to_be_visible(visible=field == "probability")
    scores = PARTS[name].scores[:, 0].astype(float)
    if field == "probability":
        scores = 1 / (1 + np.exp(-LOGITS))
    for threshold in set(table["threshold"].tolist()):
        page.locator(f"[name={field}]").fill(repr(threshold))
        is_selected = scores <= threshold if name == "lower score" else scores >= threshold
        expected = confusion_matrix(PART.labels, is_selected).ravel()
        outputs = (page.locator(f"output[name={key}]") for key in ("tn", "fp", "fn", "tp"))
        assert [output.inner_text() for output in outputs] == [f"{n:,}" for n in expected]
        assert page.locator("[name=nearest]").inner_text() == ""
