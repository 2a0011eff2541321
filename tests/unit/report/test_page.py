"""The report of a run with several datasets, failures and special names, as Chromium shows it."""

import re
from dataclasses import replace

import numpy as np
import pytest
from jinja2 import UndefinedError
from playwright.sync_api import expect
from sklearn.metrics import roc_auc_score

from rocflow.records import Categorical, Estimate
from rocflow.report.html_renderer import _load_template, render_report
from rocflow.store.log_records import Verdict
from unit.figures.helpers import SPECIAL_NAMES, make_part
from unit.report.helpers import get_column_values, make_image_rows, make_run_summary

DATASET = "皮肤 <i>$x$"
POSITIVE = "<img src=x>"
ERROR_MESSAGE = "it raised <b>Error</b>\n</pre>"
SLICES = {
    "leak": Categorical(np.arange(300) % 2, ("unseen", "seen")),
    "site": Categorical(np.arange(300) // 50, SPECIAL_NAMES[:6]),
}
BINARY_MODELS = {
    name: make_part(("other", POSITIVE), separation=0.5 + 0.4 * index, seed=index, slices=SLICES)
    for index, name in enumerate(SPECIAL_NAMES[:5])
}
RANKED_MODELS = list(BINARY_MODELS)[::-1]
MULTICLASS_MODELS = {
    name: make_part(SPECIAL_NAMES, seed=index)
    for index, name in enumerate((SPECIAL_NAMES[1], "x" * 200))
}
ARE_IMAGES_LOADED = "images => images.every(image => image.complete && image.naturalWidth > 0)"


def compute_auc(part, row_selector=slice(None)):
    return roc_auc_score(part.labels[row_selector], part.scores[row_selector, 1])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    datasets = {
        DATASET: BINARY_MODELS | {"broken": ERROR_MESSAGE},
        "many": MULTICLASS_MODELS,
        "dead": {"broken": "killed"},
    }
    summary = make_run_summary(directory, datasets)
    verdict = Verdict(
        DATASET,
        "_hidden",
        "roc_auc",
        "at_least 0.9",
        Estimate(0.6, 0, 0.5, 0.7),
        "fail",
        True,
        "<u>Low.",
    )
    earlier_entry = replace(summary.history[0], model=RANKED_MODELS[0], changed="setting <s>")
    summary = replace(summary, verdicts=(verdict,), history=(earlier_entry, *summary.history))
    x = make_image_rows(directory, np.random.default_rng(0).random((300, 8, 8)))
    inputs = {("many", model): x for model in MULTICLASS_MODELS}
    files = render_report(summary, inputs, 4)
    assert render_report(summary, inputs, 4) == files
    return files


@pytest.fixture
def page(open_report, files):
    return open_report(files["report.html"], viewport={"width": 1280, "height": 800})


def test_only_evaluated_datasets_get_roc_png(files):
    assert files.keys() == {"report.html", f"{DATASET}/roc.png", "many/roc.png"}


def test_initial_viewport_shows_ranking_and_caveats(page):
    leaderboard = page.locator("#leaderboard .dataset").first
    table = leaderboard.locator(".leaderboard")
    assert get_column_values(table, "Model") == RANKED_MODELS
    assert get_column_values(table, "AUC") == [
        f"{compute_auc(BINARY_MODELS[name]):.3f}" for name in RANKED_MODELS
    ]
    assert get_column_values(table, "Unseen AUC") == [
        f"{compute_auc(BINARY_MODELS[name], slice(0, None, 2)):.3f}" for name in RANKED_MODELS
    ]
    for expected_text in (
        POSITIVE,
        "were also in training",
        "A gate stopped _hidden",
        "broken failed",
    ):
        expect(leaderboard.get_by_text(expected_text).first).to_be_in_viewport()
    assert leaderboard.locator(".failure pre").inner_text() == ERROR_MESSAGE
    expect(leaderboard.locator(".gates")).to_contain_text("<u>Low.", use_inner_text=True)
    expect(page.locator("#leaderboard .dataset").last).to_contain_text("No model was evaluated")


def test_names_are_html_escaped(page):
    assert page.locator("i, u, s, img[src=x]").count() == 0
    assert page.locator("h3 bdi").first.inner_text() == DATASET
    assert page.locator("select option").all_inner_texts() == RANKED_MODELS
    assert page.locator("[title]", has_text="xxx").first.get_attribute("title") == "x" * 200


def test_header_sorts_table_in_both_directions(page):
    table = page.locator(".leaderboard").first
    table.get_by_role("button", name="AUC").first.click()
    assert get_column_values(table, "Model") == RANKED_MODELS[::-1]
    table.get_by_role("button", name="Recall").press("Enter")
    recalls = get_column_values(table, "Recall")
    assert recalls == sorted(recalls, reverse=True) and len(set(recalls)) > 2
    assert table.locator("[aria-sort=descending]").all_text_contents() == ["Recall"]


def test_worst_classes_are_sorted_by_auc(page):
    classes = page.locator(".worst tbody tr").first
    part = max(
        MULTICLASS_MODELS.values(),
        key=lambda p: roc_auc_score(p.labels, p.scores, multi_class="ovr"),
    )
    class_aucs = roc_auc_score(np.eye(7)[part.labels], part.scores, average=None)
    assert classes.locator("td b").all_inner_texts() == [
        f"{auc:.3f}" for auc in sorted(class_aucs)[:5]
    ]


def test_history_has_a_point_for_each_version(page):
    row = page.locator("#history tbody tr").first
    (_, previous_y), (_, latest_y) = (
        p.split(",") for p in row.locator("polyline").get_attribute("points").split()
    )
    assert float(latest_y) < float(previous_y)  # higher on the page
    assert f"{compute_auc(BINARY_MODELS[RANKED_MODELS[-1]]):.3f}" in row.inner_text()


def test_model_has_same_colour_in_tables_and_plots(page):
    dots = page.locator(".model[style]", has_text=SPECIAL_NAMES[1])
    (style,) = set(dots.evaluate_all("dots => dots.map(dot => dot.getAttribute('style'))"))
    plots = page.locator("#curves img").evaluate_all(
        "images => images.map(i => atob(i.src.split(',')[1]))"
    )
    for svg in plots:
        assert re.search(r"\$5 or \$6", svg) and f"stroke: {style.removeprefix('--c:')}" in svg


def test_images_load_when_panel_opens(page):
    assert (
        page.locator("[data-gzip]").count() == 2 * 6 and page.locator(".gallery img").count() == 8
    )
    for summary in page.locator("#figures details:not([open]) summary").all()[::-1]:
        summary.click()
    page.wait_for_function(f"({ARE_IMAGES_LOADED})([...document.images])")
    assert page.locator("#figures img:visible").count() == 5 * 6 + 2 * 5


@pytest.mark.parametrize("width", [320, 390, 768])
def test_page_has_no_horizontal_overflow(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_tables_and_top_figures_show_without_javascript(open_report, files):
    page = open_report(files["report.html"], java_script_enabled=False)
    assert get_column_values(page.locator(".leaderboard").first, "Model") == RANKED_MODELS
    assert page.locator("#figures img[src]:visible").count() == 6 + 5
    expect(page.locator(".slider")).to_be_hidden()


def test_undefined_template_attribute_raises_even_if_only_tested():
    environment = _load_template().environment
    with pytest.raises(UndefinedError, match="misspelt"):
        environment.from_string("{{ record.misspelt is none }}").render(record=object())
