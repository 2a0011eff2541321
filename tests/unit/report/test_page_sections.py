"""Metrics, slices, folds, choices, settings, notes and gates, as Chromium shows them."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect
from sklearn.metrics import brier_score_loss, recall_score, roc_auc_score

from rocflow.analysis.finalization import load_run_summary
from rocflow.config.schema import GateConfig
from rocflow.records import Categorical
from rocflow.stats.settings import UserMetric
from rocflow.store.history import record_logged_version, record_note
from rocflow.store.repository import ResultsRepository
from unit.figures.helpers import make_part, split_into_folds
from unit.report.helpers import get_column_texts, get_column_values, make_run_summary, store_version

GOOD = make_part(separation=1.8)
POOR = make_part(separation=0.9, seed=1)
READ_IMAGE_SOURCE = "async image => (await fetch(image.src)).text()"


def compute_auc(part, row_selector=slice(None)):
    return roc_auc_score(part.labels[row_selector], part.scores[row_selector, 1])


def compute_cost(y, scores):
    return 1000 * float(np.mean(y != scores.argmax(axis=1)))


def test_page_shows_built_in_and_user_metrics(open_report, tmp_path):
    metrics = {"cost": UserMetric(compute_cost, "lower")}
    page = open_report(
        make_run_summary(tmp_path, {"data": {"a": GOOD, "b": POOR}}, metrics=metrics, resamples=100)
    )

    def read_first_value(section, heading):
        header_button = page.get_by_role("button", name=heading, exact=True)
        return get_column_values(page.locator(f"{section} table", has=header_button), heading)[0]

    predicted = GOOD.scores.argmax(axis=1)
    assert (
        read_first_value("#metrics", "Brier score")
        == f"{brier_score_loss(GOOD.labels, GOOD.scores[:, 1]):.3f}"
    )
    assert (
        read_first_value("#metrics", "Specificity")
        == f"{recall_score(GOOD.labels, predicted, pos_label=0):.3f}"
    )
    assert float(read_first_value("#metrics", "cost")) == pytest.approx(
        compute_cost(GOOD.labels, GOOD.scores), abs=0.05
    )
    for heading in ("Calibration slope", "Calibration intercept", "NPV"):
        assert re.search(r"\d\.\d{3}", read_first_value("#metrics", heading))
    cost_difference = compute_cost(POOR.labels, POOR.scores) - compute_cost(
        GOOD.labels, GOOD.scores
    )
    assert read_first_value("#differences", "cost") == f"\N{MINUS SIGN}{cost_difference:.1f}"


def test_significant_slices_come_first_and_missing_values_are_explained(open_report, tmp_path):
    part = make_part(row_count=1200, separation=1.8)
    site = np.arange(1200) % 6
    site[np.flatnonzero(part.labels == 0)[:40]] = 6
    tiny_slice_indices = np.r_[
        np.flatnonzero(part.labels == 1)[:1], np.flatnonzero(part.labels == 0)[50:55]
    ]
    site[tiny_slice_indices] = 7
    scores = np.where(
        (site == 2)[:, None], make_part(row_count=1200, separation=0.3).scores, part.scores
    )
    scores[tiny_slice_indices] = (
        1 - scores[tiny_slice_indices]
    )  # the lowest AUC of all, on six rows
    names = ("a", "b", "broken", "d", "e", "f", "healthy", "tiny", "unused")
    part = replace(part, scores=scores, slices={"site": Categorical(site, names)})
    page = open_report(make_run_summary(tmp_path, {"data": {"m": part}}))

    significant_table, table = page.locator("#weak-spots table").all()
    assert get_column_texts(significant_table, "Slice")[0] == "site=broken"
    assert get_column_values(significant_table, "AUC")[0] == f"{compute_auc(part, site == 2):.3f}"
    assert get_column_texts(table, "Slice") == [f"site={name}" for name in names]
    assert get_column_texts(table, "Rows") == [str(n) for n in np.bincount(site, minlength=9)]
    assert get_column_texts(table, "Positives") == [
        f"{n:.0f}" for n in np.bincount(site, part.labels, 9)
    ]
    assert get_column_values(table, "AUC")[:6] == [
        f"{compute_auc(part, site == n):.3f}" for n in range(6)
    ]
    assert get_column_texts(table, "Why a value is missing")[6::2] == [
        "no positives",
        "no validation rows",
    ]
    page.get_by_label("Find a slice").fill("heal")
    assert get_column_texts(table, "Slice") == ["site=healthy"]


def test_insignificant_slices_are_not_listed_as_differing(open_report, tmp_path):
    ages = {"age": Categorical(np.arange(300) % 50, tuple(map(str, range(50))))}
    page = open_report(
        make_run_summary(tmp_path, {"data": {"m": make_part(separation=1, slices=ages)}})
    )
    assert "No slice is shown to differ" in page.locator("#weak-spots").inner_text()
    assert page.locator(".differing").count() == 0


def test_folds_give_one_row_with_mean_and_sd(open_report, tmp_path):
    parts = split_into_folds(GOOD, 4)
    page = open_report(
        make_run_summary(tmp_path, {"data": {"a": parts, "b": split_into_folds(POOR, 4)}})
    )
    table = page.locator(".leaderboard")
    aucs = list(map(compute_auc, parts))
    assert get_column_values(table, "AUC")[0] == f"{np.mean(aucs):.3f}"
    assert get_column_texts(table, "SD")[0] == f"{np.std(aucs, ddof=1):.3f} (4 parts)"
    assert re.search("300 validation rows.*means over 4 folds", page.locator(".facts").inner_text())
    assert f"fold=2\N{NO-BREAK SPACE}{aucs[2]:.3f}" in page.locator(".record").first.text_content()
    assert page.locator("#weak-spots").count() == 0


def test_page_states_chosen_member_and_selection_dataset(open_report, tmp_path):
    points = [{"rule": "youden", "class": "c1", "threshold": 0.25}]
    chosen = {"on": "val", "member": "boosted-depth=2", "thresholds": points}
    page = open_report(
        make_run_summary(tmp_path, {"test": {"boosted": GOOD}}, store_options={"chosen": chosen})
    )
    assert get_column_texts(page.locator(".leaderboard"), "Model") == [
        "boosted (chosen: boosted-depth=2)"
    ]
    assert "choices made on val" in page.locator(".facts").inner_text()
    thresholds = page.locator(".thresholds").inner_text()
    assert "chosen on val" in thresholds and "biased upwards" not in thresholds
    assert get_column_texts(page.locator(".operating"), "Positive at") == ["probability ≥ 0.25"]


def test_tables_show_differing_parameters_and_provenance_shows_all(open_report, tmp_path):
    meta = {
        "a": {"lr": 1e-4, "optimizer": {"name": "adam"}},
        "b": {"lr": 0.01, "optimizer": {"name": "adam"}},
    }
    summary = make_run_summary(tmp_path, {"data": {"a": GOOD, "b": POOR}}, meta=meta)
    repository = ResultsRepository(tmp_path / "results")
    record_note(repository, summary.model_results[0].version, "<b>New scanner")
    page = open_report(load_run_summary(repository, None))
    for table in (page.locator("[data-name=data-settings]"), page.locator(".changes")):
        assert sorted(get_column_texts(table, "meta.lr")) == ["0.0001", "0.01"]
        assert "optimizer" not in table.inner_text()
    expect(page.locator(".changes q")).to_have_text("<b>New scanner")
    record = page.locator(".record").first.text_content()
    assert "meta.optimizer.name adam" in record and "<b>New scanner" in record


def test_failed_gate_links_to_reference_version_in_history(open_report, tmp_path):
    gates = [GateConfig(metric="roc_auc", against="best", margin=0.01)]
    best = make_run_summary(tmp_path, {"data": {"net": GOOD}}, gates).model_results[0].version
    summary = make_run_summary(tmp_path, {"data": {"net": POOR}}, gates)
    # The gate's reference version is listed, however many history entries follow it.
    later_entries = [replace(summary.history[1], version=f"{n:012}") for n in range(300)]
    page = open_report(
        replace(summary, history=(summary.history[0], *later_entries, summary.history[1]))
    )
    verdict = page.locator(".verdicts li")
    expect(verdict).to_contain_text(
        re.compile(r"net is worse than its version of \d+ \w+ by 0\.\d")
    )
    verdict.get_by_role("link").click()
    expect(page.locator("tr:target")).to_be_in_viewport()
    expect(page.locator("tr:target")).to_contain_text(best.manifest.version)


def test_logged_steps_give_learning_curve(open_report, tmp_path):
    repository = ResultsRepository(tmp_path / "results")
    for step in (1, 2, 10):
        part = make_part(separation=0.5 + step / 10)
        record_logged_version(
            repository,
            store_version(tmp_path, part, "val", f"cnn-{step}", series="cnn", step=step),
            {},
        )
    page = open_report(load_run_summary(repository, None))
    assert get_column_texts(page.locator(".leaderboard"), "Model") == ["cnn-10", "cnn-2", "cnn-1"]
    svg = page.get_by_alt_text("Learning curve").evaluate(READ_IMAGE_SOURCE)
    assert "3 steps: cnn" in svg and 'id="band"' in svg


def test_backticks_in_finding_become_code_elements(open_report, tmp_path):
    page = open_report(
        make_run_summary(tmp_path, {"data": {"m": replace(GOOD, scores=1 - GOOD.scores)}})
    )
    assert "`" not in page.locator("#findings").inner_text()
    assert "positive" in page.locator("#findings code").all_inner_texts()


def test_format_1_figures_show_row_count_as_n(open_report, tmp_path):
    fixture = Path(__file__).parents[2] / "fixtures/results-format-1"
    repository = ResultsRepository(shutil.copytree(fixture, tmp_path / "results", symlinks=True))
    page = open_report(load_run_summary(repository, None))
    assert get_column_texts(page.locator(".leaderboard"), "Model") == ["other", "m"]
    facts = page.locator(".facts").inner_text()
    assert "60 validation rows" in facts and "(30 groups)" in facts
    for image in page.get_by_alt_text("ROC", exact=True).all():
        assert "n = 60, of which 30 positive" in image.evaluate(READ_IMAGE_SOURCE)
    sizes = np.bincount(np.load(fixture / "d/other/fad6230a22b5/slice-0.npy"))
    assert get_column_texts(page.locator(".slices table").first, "Rows") == list(map(str, sizes))


def test_gates_that_could_not_be_evaluated_are_listed(open_report, tmp_path):
    gates = [
        GateConfig(metric="roc_auc", at_least=0.6),
        GateConfig(metric="f1", at_least=0.6, model="gone"),
    ]
    page = open_report(make_run_summary(tmp_path, {"data": {"m": "killed"}}, gates))
    expect(page.locator(".verdicts")).to_contain_text("it stops the run", use_inner_text=True)
    expect(page.get_by_text("applies to no model of this run")).to_be_visible()
