"""A version's figure files are reproducible, for any names and any matplotlib settings."""

import io
import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pytest
from PIL import Image

from rocflow.figures.version_figures import render_version_figures
from unit.figures.helpers import (
    SPECIAL_NAMES,
    compute_tables,
    draw_figure,
    get_legend_labels,
    make_part,
    to_raw_scores,
)

pytestmark = pytest.mark.filterwarnings("error")
BASE_FILE_NAMES = {"roc.png", "roc.svg", "precision_recall.svg", "distribution.svg"}


def extract_svg_texts(svg):
    return [text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")]


def render_files(part, title="title"):
    return render_version_figures(compute_tables(part), title, part.layout, 0.95)


def test_each_plotted_table_gives_a_file():
    assert render_files(to_raw_scores(make_part())).keys() == BASE_FILE_NAMES
    files = render_files(make_part())
    assert files.keys() == BASE_FILE_NAMES | {"confusion.svg", "calibration.svg", "decision.svg"}
    assert Image.open(io.BytesIO(files["roc.png"])).width == 800


def test_renderer_retains_no_state_between_plots():
    parts = [make_part(), make_part(SPECIAL_NAMES), make_part(20), make_part(4, is_multilabel=True)]
    expected = list(map(render_files, parts))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(render_files, parts[::-1])) == expected[::-1]


def test_renderer_positions_ticks_labels_and_legend():
    svg = ElementTree.fromstring(render_files(make_part())["roc.svg"])
    labels = [
        (element.text, float(element.get("x")), float(element.get("y")))
        for element in svg.findall(".//{*}text")
    ]
    chance = svg.find(".//*[@id='chance']/{*}path").get("d")
    left, bottom, right, top = map(float, chance.strip("M \n").replace("L", " ").split())
    (_, x0, _), (_, _, y0) = [label for label in labels if label[0] == "0.0"]
    (_, x1, _), (_, _, y1) = [label for label in labels if label[0] == "1.0"]
    assert (x0, x1, y0 - 3, y1 - 3) == pytest.approx((left, right, bottom, top), abs=0.3)
    footer_texts = [
        text for text, _, y in sorted(labels, key=lambda label: label[2]) if y > bottom + 20
    ]
    assert (
        footer_texts[0].startswith("False positive rate")
        and footer_texts[1] == "AUC (95% interval)"
    )
    assert footer_texts[3] == "n = 300, of which 100 positive"


def test_long_title_is_wrapped_without_elision():
    title = "lesions · efficientnet_v2_large_imagenet21k_lr1e-3_wd0.05_cosine_warmup_final"
    assert title in "".join(extract_svg_texts(render_files(make_part(), title)["roc.svg"]))


def test_output_is_identical_in_subprocess_with_custom_matplotlibrc(tmp_path):
    arguments = compute_tables(make_part(3)), "title", make_part(3).layout, 0.95
    (tmp_path / "matplotlibrc").write_text(
        "backend: TkAgg\ntext.usetex: True\nfont.size: 30\nfont.family: serif\nlines.marker: x\n"
        "savefig.bbox: tight\nfigure.autolayout: True\nimage.origin: lower\nsvg.image_inline: False"
    )
    script = (
        "import pickle, sys; from rocflow.figures.version_figures import render_version_figures;"
        "pickle.dump(render_version_figures(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer);"
        "assert 'matplotlib.pyplot' not in sys.modules"
    )
    process = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps(arguments),
        cwd=tmp_path,
        env=os.environ | {"DISPLAY": ""},
        capture_output=True,
        check=True,
    )
    assert pickle.loads(process.stdout) == render_version_figures(*arguments)


def test_special_characters_in_names_are_drawn_literally():
    names = (*SPECIAL_NAMES, "tab\tand\x00null", 'd="1.2345"')
    files = render_files(make_part(names), "$a$ <b> & _c")
    roc = extract_svg_texts(files["roc.svg"])
    for name in (*SPECIAL_NAMES[:-1], "end", "tab and null", 'd="1.2345"'):
        assert sum(f"{name}, 3" in text for text in roc) == 1
    assert "$a$ <b> & _c" in roc
    assert {"_hidden", "$5 or $6", "黑色素瘤"} <= set(extract_svg_texts(files["confusion.svg"]))


def test_long_names_stay_inside_figure():
    names = ("W" * 200, "黑" * 200, "n" * 200, "i" * 200, "MELANOMA " * 20)
    files = render_files(make_part(names, row_count=6000), "HOD " * 80)
    pixels = np.array(Image.open(io.BytesIO(files["roc.png"])))
    assert (pixels[[0, -1]] == 255).all() and (pixels[:, [0, -2, -1]] == 255).all()


@pytest.mark.parametrize("name", ["黑色素瘤", "\N{EGYPTIAN HIEROGLYPH A001}\U0002fa1d", "$\\bad{$"])
def test_any_script_is_drawn_on_user_axes_without_warning(ax, name):
    draw_figure(ax, "roc", make_part(("other", name)))
    ax.figure.canvas.draw()
    assert name in get_legend_labels(ax)[0]


@pytest.mark.font
def test_chinese_text_uses_fallback_font(ax):
    draw_figure(ax, "roc", make_part(("other", "猫")))
    primary_family, *fallbacks = ax.get_legend().get_texts()[0].get_fontfamily()
    assert primary_family == "sans-serif" and set(fallbacks) - {"DejaVu Sans"}
    assert not any("Last Resort" in family for family in fallbacks)


@pytest.mark.font
def test_font_missing_from_matplotlib_cache_is_discovered(tmp_path):
    for cache_path in Path(mpl.get_cachedir()).glob("fontlist-*.json"):
        fonts = json.loads(cache_path.read_text())
        fonts["ttflist"] = [
            font for font in fonts["ttflist"] if not Path(font["fname"]).is_absolute()
        ]
        (tmp_path / cache_path.name).write_text(json.dumps(fonts))
    script = (
        "from matplotlib.font_manager import fontManager, findfont, get_font;"
        "from rocflow.figures.fonts import find_fallback_families;"
        "before = fontManager.get_font_names();"
        "(family,) = find_fallback_families(chr(0x732B));"
        "assert family not in before and get_font(findfont(family)).get_char_index(0x732B)"
    )
    environment = os.environ | {"MPLCONFIGDIR": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0
