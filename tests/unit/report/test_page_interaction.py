"""Copying, saving, highlighting and layout of a report of 14 models: desktop, phone and print."""

import csv
import io
import re
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from sklearn.metrics import roc_auc_score

from rocflow.config.schema import GateConfig
from rocflow.records import Categorical
from rocflow.report.html_renderer import render_report
from rocflow.stats.settings import OperatingPoint
from unit.figures.helpers import make_part
from unit.report.helpers import get_column_texts, make_run_summary

NAMES = [f"efficientnet_v2_large_imagenet21k_lr1e-{n}_cosine_warmup_augmented" for n in range(13)]
NAMES.append("=1+1")
SITES = {"site": Categorical(np.arange(300) % 3, ("north", "south", "west"))}
MODELS = {
    name: make_part(separation=0.8 + 0.06 * n, seed=n, slices=SITES) for n, name in enumerate(NAMES)
}
AUCS = {name: roc_auc_score(part.labels, part.scores[:, 1]) for name, part in MODELS.items()}
RANKED_MODELS = sorted(AUCS, key=AUCS.get, reverse=True)
ESTIMATE_PATTERN = re.compile(r"\d\.\d{3} \(\d\.\d{3}\N{EN DASH}\d\.\d{3}\)")
FIND_CLIPPED_TABLES = (
    "all => all.filter(box => box.scrollWidth > box.clientWidth).map(box => box.ariaLabel)"
)


@pytest.fixture(scope="module")
def html(tmp_path_factory):
    points = (OperatingPoint(sensitivity=0.95), OperatingPoint(specificity=0.9))
    gates = [GateConfig(metric="roc_auc", at_least=0.75)]
    directory = tmp_path_factory.mktemp("run")
    summary = make_run_summary(directory, {"skin": MODELS}, gates, operating_points=points)
    earlier_entries = [replace(summary.history[0], version=f"{n:012}") for n in range(40)]
    summary = replace(summary, history=(*earlier_entries, *summary.history))
    return render_report(summary, {}, 0)["report.html"]


@pytest.fixture
def page(open_report, html):
    permissions = ["clipboard-read", "clipboard-write"]
    return open_report(html, viewport={"width": 1280, "height": 800}, permissions=permissions)


def read_clipboard_cells(page):
    """Return the text of the cells in the clipboard's HTML table, by row."""
    return page.evaluate(
        """async () => {
            const [item] = await navigator.clipboard.read();
            const html = await (await item.getType("text/html")).text();
            const rows = new DOMParser().parseFromString(html, "text/html").querySelectorAll("tr");
            return [...rows].map(row => [...row.cells].map(cell => cell.textContent.trim()));
        }"""
    )


@pytest.mark.parametrize("copy_method", ["selection", "button"])
def test_copied_leaderboard_has_header_and_estimates(page, copy_method):
    if copy_method == "button":
        page.locator("#leaderboard").get_by_role("button", name="Copy").click()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
    else:
        page.locator(".leaderboard").select_text()
        page.keyboard.press("Control+c")
    header, *rows = read_clipboard_cells(page)
    assert header[:7] == [
        "Model",
        "AUC",
        "Average precision",
        "Accuracy",
        "Precision",
        "Recall",
        "F1",
    ]
    assert header[7:] == ["Best?", "Gates"] and len(rows) == 14
    for row, name in zip(rows, RANKED_MODELS, strict=True):
        assert row[1].startswith(f"{AUCS[name]:.3f} (") and all(
            map(ESTIMATE_PATTERN.fullmatch, row[1:7])
        )
        assert row[0] == name or copy_method == "selection"


def download_file(page, button):
    with page.expect_download() as download:
        button.click()
    return download.value.suggested_filename, download.value.path().read_bytes()


def test_saved_csv_has_table_name_and_numeric_columns(page):
    name, content = download_file(
        page, page.locator("#leaderboard").get_by_role("button", name="Save CSV")
    )
    rows = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))
    assert name == "skin-leaderboard.csv"
    assert [row["Model"] for row in rows] == [name.replace("=", "'=") for name in RANKED_MODELS]
    assert [float(row["AUC"]) for row in rows] == pytest.approx(
        [AUCS[name] for name in RANKED_MODELS]
    )
    assert all(float(row["AUC low"]) < float(row["AUC"]) < float(row["AUC high"]) for row in rows)


def test_saved_figure_has_figure_name(page):
    name, content = download_file(
        page, page.locator("#curves").get_by_role("button", name="Save SVG").first
    )
    assert name == "skin-roc.svg" and "ROC" in ElementTree.fromstring(content).itertext()
    compressed_panel = page.locator("#figures .panel").nth(5)
    compressed_panel.locator("summary").click()
    expect(compressed_panel.locator("img").last).to_have_js_property("naturalWidth", 384)
    name, content = download_file(
        page, compressed_panel.get_by_role("button", name="Save PNG").last
    )
    assert name == f"skin-{RANKED_MODELS[5]}-confusion.png"
    assert Image.open(io.BytesIO(content)).width == 1200  # four inches


def test_copy_and_csv_hold_only_filtered_slices(page):
    page.get_by_label("Find a slice").fill("south")
    panel = page.locator(".slices .panel").first
    panel.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert [row[0] for row in read_clipboard_cells(page)] == ["Slice", "site=south"]
    _, content = download_file(page, panel.get_by_role("button", name="Save CSV"))
    rows = csv.reader(io.StringIO(content.decode("utf-8-sig")))
    assert [row[0] for row in rows] == ["Slice", "site=south"]


def test_saved_figure_includes_highlighted_line(page):
    figure = page.locator("#curves figure").first
    model_button = page.locator(".model-selector button").last
    model_button.click()
    _, svg = download_file(page, figure.get_by_role("button", name="Save SVG"))
    root = ElementTree.fromstring(svg)
    (line,) = root.findall(".//{*}polyline")
    assert line.get("points") == figure.locator(".highlighted").get_attribute("points")
    assert root.findall(".//{*}text")[-1].text == model_button.inner_text()
    _, png = download_file(page, figure.get_by_role("button", name="Save PNG"))
    image = Image.open(io.BytesIO(png)).convert("RGB")
    x, y = np.array(line.get("points").split(), float).reshape(-1, 2)[10]
    left, top, size = (float(root.find("{*}svg").get(key)) for key in ("x", "y", "width"))
    scale = image.width / float(root.get("viewBox").split()[2])
    pixel = image.getpixel((scale * (left + size * x / 1000), scale * (top + size * y / 1000)))
    assert line.get("stroke") == f"rgb{pixel}"


def test_model_names_stay_visible_when_tables_scroll_on_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    measure_names = """box => {
        box.scrollLeft = box.scrollWidth;
        const name = box.querySelector("tbody th");
        name.scrollIntoView({block: "center", inline: "nearest"});
        box.scrollLeft = box.scrollWidth;
        const {left, right, top} = name.getBoundingClientRect();
        const isOnTop = name.contains(document.elementFromPoint(left + 20, top + 8));
        return {scrollLeft: box.scrollLeft, left, right, isOnTop};
    }"""
    boxes = [box.evaluate(measure_names) for box in page.locator(".scroll:visible").all()]
    assert sum(box["scrollLeft"] > 100 for box in boxes) >= 4
    assert all(box["isOnTop"] and 0 <= box["left"] < box["right"] < 180 for box in boxes)


def test_shortened_names_retain_differing_substring(page):
    for selector in (".leaderboard", ".model-selector", "#leaderboard p", ".differences"):
        names = page.locator(f"{selector} bdi[title]")
        pairs = names.evaluate_all("all => all.map(name => [name.title, name.textContent])")
        assert pairs and all(re.search(r"lr1e-\d+", name)[0] in label for name, label in pairs)


def test_any_model_line_can_be_highlighted(page):
    highlighted_line = page.locator(".overlay").first.locator("polyline:visible")
    expect(highlighted_line).to_have_count(0)
    for rank in (13, 4):
        page.locator(".model-selector button").nth(rank).press("Enter")
        x, y = np.array(highlighted_line.get_attribute("points").split(), float).reshape(-1, 2).T
        area = np.trapezoid(y[0] - y, x - x[0]) / (x[-1] - x[0]) / (y[0] - y[-1])
        assert area == pytest.approx(AUCS[RANKED_MODELS[rank]], abs=0.003)
    # The overlay line has the same endpoints as the image's chance line.
    endpoints = page.locator("#curves figure").first.evaluate(
        """figure => {
            const svg = atob(figure.querySelector("img").src.split(",")[1]);
            const box = figure.querySelector(".highlighted").getBoundingClientRect();
            const image = figure.querySelector("img").getBoundingClientRect();
            const chance = svg.match(/id="chance"><path d="([^"]*)/)[1].match(/[\\d.]+/g);
            const endpoints = [box.left - image.left, box.bottom - image.top,
                           box.right - image.left, box.top - image.top];
            return [chance.map(Number), endpoints.map(n => n * 288 / image.width)];
        }"""
    )
    assert endpoints[1] == pytest.approx(endpoints[0], abs=1.5)
    page.locator(".model-selector button").nth(4).press("Enter")
    expect(highlighted_line).to_have_count(0)


@pytest.mark.parametrize("width", [1024, 1280, 1920])
def test_desktop_viewport_does_not_clip_tables(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    boxes = page.locator(".scroll:visible")
    assert boxes.evaluate_all(FIND_CLIPPED_TABLES) == []
    assert boxes.evaluate_all("all => all.every(box => box.scrollHeight <= box.clientHeight)")
    assert page.locator(".leaderboard tbody tr:visible").count() == 14
    gaps = (
        page.locator(".differences tbody tr")
        .first.locator("td small")
        .evaluate_all(
            """all => all.map(small => {
            const range = new Range();
            range.selectNodeContents(small);
            const cell = small.parentElement.getBoundingClientRect();
            return range.getBoundingClientRect().left - cell.left;
        })"""
        )
    )
    assert len(gaps) == 6 and min(gaps) >= 10


def test_gate_reason_and_focused_header_are_unobscured_on_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    is_unobscured = """element => {
        const box = element.getBoundingClientRect();
        const at = x => element.contains(document.elementFromPoint(x, box.top + 6));
        return box.left >= 0 && box.right <= 360 && at(box.left + 2) && at(box.right - 2);
    }"""
    reason = page.locator(".verdicts p").first
    reason.scroll_into_view_if_needed()
    assert reason.evaluate(is_unobscured)
    page.locator(".leaderboard [role=button]").first.focus()
    for key in ["Tab"] * 6 + ["Shift+Tab"] * 6:
        page.keyboard.press(key)
        assert page.locator(".leaderboard :focus").evaluate(is_unobscured)


@pytest.mark.latex
def test_print_has_all_provenance_and_marks_collapsed_sections(page):
    pdf = page.pdf(format="A4")
    text = subprocess.run(["pdftotext", "-", "-"], input=pdf, capture_output=True, check=True)
    printed_text = " ".join(text.stdout.decode().split())
    assert printed_text.count("SHA-256") == 14
    assert "All 54 changes (collapsed, and omitted from this print)" in printed_text
    assert "000000000017" not in printed_text
    page.set_viewport_size({"width": 688, "height": 1000})  # A4 within its margins
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") == 688


def test_history_sorts_within_one_second(page):
    page.get_by_text("All 54 changes").click()
    table = page.locator(".changes")
    newest_first = get_column_texts(table, "Version")
    table.get_by_role("button", name="Time").click()
    assert get_column_texts(table, "Version") == newest_first[::-1] and newest_first[-1] == "0" * 12
