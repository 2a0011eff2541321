"""The report stays under 5 MB, and states what it omitted."""

import numpy as np
import pytest

from rocflow.figures.model_comparison import extract_model_curves
from rocflow.records import Categorical
from rocflow.report.html_renderer import render_report
from rocflow.report.model_details import load_model_details
from unit.figures.helpers import make_part
from unit.report.helpers import make_image_rows, make_run_summary, repeat_models, store_version


@pytest.fixture(scope="module", params=[2, 10])
def base_summary(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    models = {f"m{n}": make_part(request.param, row_count=5000, seed=n) for n in range(2)}
    return make_run_summary(directory, {"data": models})


def test_fifty_models_fit_with_all_figures(base_summary, open_report):
    html = render_report(repeat_models(base_summary, 50, 100), {}, 0)["report.html"]
    assert len(html) < 5_000_000
    assert open_report(html).locator("#figures .panel").count() == 50


@pytest.mark.parametrize("base_summary", [10], indirect=True)
def test_two_hundred_models_have_all_metrics_and_limited_images(
    base_summary, open_report, tmp_path
):
    summary = repeat_models(base_summary, 200, 1000)
    noise = np.random.default_rng(0).integers(0, 255, (5000, 32, 32), dtype=np.uint8)
    inputs = {("data", f"epoch-{n}"): make_image_rows(tmp_path, noise) for n in range(12)}
    html = render_report(summary, inputs, 200)["report.html"]
    assert len(html) < 5_000_000

    page = open_report(html)
    assert page.locator(".leaderboard tbody tr").count() == 200
    omitted_count = 200 - page.locator("#figures .panel").count()
    assert (
        0 < omitted_count < 190
        and f"last {omitted_count} models" in page.locator("#figures").inner_text()
    )
    assert " of 200, to keep" in page.locator("#weak-spots").inner_text()
    assert "The last 200 of 1,000 changes" in page.locator("#history").inner_text()
    assert "the best 100 of 200 models" in page.locator("#metrics").inner_text()
    assert page.locator(".leaderboard tbody tr:visible").count() == 25
    page.locator("#leaderboard").get_by_role("button", name="Show all").click()
    assert page.locator(".leaderboard tbody tr:visible").count() == 200


def test_slice_filter_finds_one_of_many_slices(open_report, tmp_path):
    sites = {"site": Categorical(np.arange(1200) % 300, tuple(f"h{n}" for n in range(300)))}
    summary = make_run_summary(tmp_path, {"data": {"m": make_part(row_count=1200, slices=sites)}})
    html = render_report(repeat_models(summary, 9, 1), {}, 0)["report.html"]
    assert len(html) < 5_000_000
    page = open_report(html)
    page.get_by_label("Find a slice").fill("H287")
    assert page.locator(".slices tbody th:visible").all_inner_texts() == ["site=h287"]
    assert "the slices of the last 2 models" in page.locator("#weak-spots").inner_text()


def test_thousand_classes_give_small_page(open_report, tmp_path):
    summary = make_run_summary(tmp_path, {"data": {"model": make_part(1000, row_count=3000)}})
    html = render_report(summary, {}, 0)["report.html"]
    assert len(html) < 500_000
    assert open_report(html).locator(".worst td").count() == 5


@pytest.mark.parametrize("classes", [("macro", "micro", "a,b"), ("a", "b", "c\nmacro,,0,9,9")])
def test_reading_only_average_rows_gives_same_curves(tmp_path, classes):
    version = store_version(tmp_path, make_part(classes))
    all_tables = {name: version.load_table(name) for name in version.table_names}
    for curve_type, expected in extract_model_curves(all_tables, None).by_type.items():
        curve = load_model_details(version, "roc_auc", 1).curves.by_type[curve_type]
        assert len(curve.x) > 10 and (curve.x == expected.x).all() and (curve.y == expected.y).all()
