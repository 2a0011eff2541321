"""A threshold shown in the report, applied to the user's scores, gives the rates next to it."""

import re
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect
from sklearn.metrics import confusion_matrix, recall_score, roc_curve

from rocflow.report.html_renderer import render_report
from rocflow.stats.settings import OperatingPoint
from unit.figures.helpers import make_part, to_raw_scores
from unit.report.helpers import get_column_texts, get_column_values, make_run_summary

PART = replace(make_part(), groups=np.arange(300) // 3)
LOGITS = np.log(PART.scores).astype(np.float32)
ONE_LOGIT = LOGITS[:, 1:] - LOGITS[:, :1]
POINTS = (OperatingPoint(sensitivity=0.95), OperatingPoint(specificity=0.9))


def with_scores(scores, **layout):
    return replace(PART, scores=scores, layout=replace(PART.layout, **layout))


LOWER_SCORES = to_raw_scores(PART, direction="lower", thresholds=(150,))
# Each model's part, and the values that its displayed threshold applies to.
MODELS = {
    "probability": (with_scores(PART.scores, thresholds=(0.3,)), PART.scores[:, 1]),
    "logit": (
        with_scores(ONE_LOGIT, columns=(None, 0), output="logits", thresholds=(0.3,)),
        ONE_LOGIT[:, 0],
    ),
    "other logit": (with_scores(-ONE_LOGIT, columns=(0, None), output="logits"), -ONE_LOGIT[:, 0]),
    "difference of logits": (with_scores(LOGITS, output="logits"), ONE_LOGIT[:, 0]),
    "lower score": (LOWER_SCORES, LOWER_SCORES.scores[:, 0]),
    "other score": (
        with_scores(LOWER_SCORES.scores, columns=(0, None), output="scores"),
        LOWER_SCORES.scores[:, 0],
    ),
}


def predict_positive(model, sign, threshold):
    scores = MODELS[model][1].astype(float)
    return scores >= float(threshold) if sign == "≥" else scores <= float(threshold)


@pytest.fixture(scope="module")
def html(tmp_path_factory):
    models = {name: part for name, (part, _) in MODELS.items()}
    summary = make_run_summary(
        tmp_path_factory.mktemp("run"), {"data": models}, operating_points=POINTS
    )
    return render_report(summary, {}, 0)["report.html"]


@pytest.fixture
def page(open_report, html):
    return open_report(html)


def read_slider_counts(page):
    outputs = (page.locator(f"output[name={name}]") for name in ("tn", "fp", "fn", "tp"))
    return [float(output.inner_text().replace(",", "")) for output in outputs]


def test_operating_point_threshold_is_in_score_units(page):
    table = page.locator(".operating")
    headings = ("Model", "Positive at", "Sensitivity", "Specificity")
    rows = list(zip(*(get_column_values(table, heading) for heading in headings), strict=True))
    assert len(rows) == 12 and "biased upwards" in page.locator(".thresholds").inner_text()
    for model, condition, sensitivity, specificity in rows:
        unit, sign, threshold = condition.rsplit(" ", 2)
        rates = recall_score(PART.labels, predict_positive(model, sign, threshold), average=None)
        assert model.endswith(unit) and [specificity, sensitivity] == [
            f"{rate:.3f}" for rate in rates
        ]


@pytest.mark.parametrize("model", MODELS)
def test_slider_counts_match_its_threshold(page, model):
    form = page.locator(".slider")
    form.locator("select").select_option(model)
    sign = form.locator("[name=unit]").inner_text()[-1]
    threshold_input = form.locator("[name=threshold]")
    fpr, tpr, _ = roc_curve(PART.labels, MODELS[model][1] * (1 if sign == "≥" else -1))
    _, fp, _, tp = read_slider_counts(page)
    assert tp / 100 - fp / 200 == pytest.approx(max(tpr - fpr))
    thresholds = []
    for position in (1, 37, 150, 270):
        form.locator("[type=range]").fill(str(position))
        thresholds.append(float(threshold_input.input_value()))
        expected = confusion_matrix(PART.labels, predict_positive(model, sign, thresholds[-1]))
        assert read_slider_counts(page) == expected.ravel().tolist()
        point = [float(form.locator("circle").get_attribute(name)) for name in ("cx", "cy")]
        assert point == pytest.approx([expected[0, 1] / 2, 100 - expected[1, 1]])
    assert thresholds in (sorted(thresholds), sorted(thresholds, reverse=True))
    input_text = str(round(np.median(MODELS[model][1]), 1))
    threshold_input.fill(input_text)
    assert (
        read_slider_counts(page)
        == confusion_matrix(PART.labels, predict_positive(model, sign, input_text)).ravel().tolist()
    )


def test_clicking_operating_point_moves_slider(open_report, tmp_path):
    """This holds even if the simplified stored curve lacks that point."""
    models = {name: make_part(row_count=30_000, seed=n) for n, name in enumerate("ab")}
    page = open_report(make_run_summary(tmp_path, {"data": models}, operating_points=POINTS))
    table = page.locator(".operating")
    for row in (3, 0):
        table.locator("tbody th").nth(row).click()
        expect(page.locator("select")).to_have_value(get_column_texts(table, "Model")[row])
        input_text = page.locator("[name=threshold]").input_value()
        assert get_column_texts(table, "Positive at")[row] == f"probability ≥ {input_text}"
        for rate in ("Sensitivity", "Specificity", "PPV", "NPV"):
            expect(page.locator(f"[name={rate.lower()}]")).to_have_text(
                get_column_values(table, rate)[row]
            )
    table.get_by_role("button", name=re.compile("probability")).nth(1).press("Enter")
    expect(page.locator("[name=specificity]")).to_have_text("0.900")


def test_page_states_decision_rules_and_grouped_intervals(page):
    facts = page.locator(".facts").inner_text()
    table = page.locator("#metrics table").first
    assert "intervals by group (100 groups)" in facts and "its own threshold" in facts
    rules = dict(
        zip(get_column_texts(table, "Model"), get_column_texts(table, "Threshold"), strict=True)
    )
    assert rules["probability"] == "probability ≥ 0.3" and rules["lower score"] == "score ≤ 150"
    assert rules["logit"] == f"probability ≥ 0.3 (logit ≥ {np.log(0.3 / 0.7):.4f})"
    assert rules["other score"] == "none is set"


def test_common_threshold_is_shown_in_viewport_and_confusion_matrix(open_report, tmp_path):
    page = open_report(make_run_summary(tmp_path, {"data": {"m": MODELS["probability"][0]}}))
    expect(page.get_by_text("threshold: probability ≥ 0.3")).to_be_in_viewport()
    svg = page.get_by_alt_text("Confusion matrix").evaluate(
        "async i => (await fetch(i.src)).text()"
    )
    assert "Positive at probability ≥ 0.3" in svg


def test_slider_counts_are_weighted(open_report, tmp_path):
    weights = np.random.default_rng(0).random(300) / 100
    page = open_report(make_run_summary(tmp_path, {"data": {"m": replace(PART, weights=weights)}}))
    page.locator("[name=threshold]").fill("0.4")
    expected = confusion_matrix(PART.labels, PART.scores[:, 1] >= 0.4, sample_weight=weights)
    assert read_slider_counts(page) == pytest.approx(expected.ravel(), rel=1e-3)
    assert "sampling weights" in page.locator(".facts").inner_text()
    assert "Weighted" in page.locator(".slider").inner_text()
