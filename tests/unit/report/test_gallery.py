"""The gallery of misclassified rows, for image arrays, image files and texts."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from rocflow.config.schema import ArrayConfig, ArraySource
from rocflow.io.sources import open_rows
from rocflow.report.gallery import build_gallery
from rocflow.report.html_renderer import render_report
from unit.figures.helpers import make_part, split_into_folds
from unit.report.helpers import make_image_rows, make_run_summary, store_version

PART = make_part(3, row_count=30, separation=0.8)
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def version(tmp_path_factory):
    return store_version(tmp_path_factory.mktemp("run"), replace(PART, rows=np.arange(30)[::-1]))


def decode_thumbnail(example):
    return np.array(Image.open(io.BytesIO(example.image)))


@pytest.mark.parametrize("layout", ["grey", "last", "first"])
def test_top_misclassifications_have_matching_rows_and_thumbnails(version, tmp_path, layout):
    x = np.random.default_rng(0).integers(0, 2, (30, 8, 10, 3)[: 3 if layout == "grey" else 4])
    stored = np.moveaxis(x, 3, 1) if layout == "first" else x
    examples = build_gallery(version, make_image_rows(tmp_path, stored * 16.0 - 3), 4)

    predicted = PART.scores.argmax(axis=1)
    confidences = PART.scores.max(axis=1)
    positions = [
        position
        for position in np.argsort(-confidences)
        if predicted[position] != PART.labels[position]
    ][:4]
    for example, position in zip(examples, positions, strict=True):
        assert (example.row_index, example.score) == (29 - position, confidences[position])
        assert (example.actual, example.predicted) == (
            f"c{PART.labels[position]}",
            f"c{predicted[position]}",
        )
        assert (decode_thumbnail(example) == 255 * x[29 - position]).all()


@pytest.mark.parametrize("shape", [(64,), (500, 3), (8, 8, 5), (4, 8, 8, 3)])
def test_non_image_array_gives_empty_gallery(version, tmp_path, shape):
    assert build_gallery(version, make_image_rows(tmp_path, np.zeros((30, *shape))), 4) == []


@pytest.mark.parametrize("fill", [7, np.nan, np.inf])
def test_large_constant_image_gives_small_thumbnail(version, tmp_path, fill):
    (example,) = build_gallery(
        version, make_image_rows(tmp_path, np.full((30, 224, 112, 4), fill, "f2")), 1
    )
    assert decode_thumbnail(example).shape == (112, 56, 3) and len(example.image) < 2000


def find_top_misclassifications(count):
    error_indices = np.flatnonzero(PART.scores.argmax(axis=1) != PART.labels)
    return error_indices[np.argsort(-PART.scores[error_indices].max(axis=1))][:count].tolist()


def test_gallery_shows_file_names_and_merges_folds(open_report, tmp_path):
    (tmp_path / "photos/all").mkdir(parents=True)
    for row in range(30):
        pixels_12_bit = np.random.default_rng(row).integers(0, 4096, (300, 200), np.uint16)
        Image.fromarray(pixels_12_bit).save(tmp_path / f"photos/all/<b>scan {row}.png")
    inputs = {("data", "m"): open_rows(ArrayConfig(images=tmp_path / "photos"))}
    summary = make_run_summary(tmp_path, {"data": {"m": split_into_folds(PART, 2)}})
    page = open_report(render_report(summary, inputs, 4)["report.html"])
    names = page.locator(".gallery small bdi").all_inner_texts()
    assert names == [f"all/<b>scan {row}.png" for row in find_top_misclassifications(4)]
    assert page.locator(".gallery img").first.evaluate("image => image.naturalHeight") == 112


def test_text_inputs_are_shown_as_quotes(open_report, tmp_path):
    (tmp_path / "x.csv").write_text("text\n" + "".join(f"<i>review {n}\n" for n in range(30)))
    inputs = {("data", "m"): open_rows(ArraySource(file=tmp_path / "x.csv", column="text"))}
    page = open_report(
        render_report(make_run_summary(tmp_path, {"data": {"m": PART}}), inputs, 3)["report.html"]
    )
    assert page.locator("blockquote").all_inner_texts() == [
        f"<i>review {n}" for n in find_top_misclassifications(3)
    ]
