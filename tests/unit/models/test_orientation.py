"""Tests the handling of EXIF orientation for a model that has no image processor."""

from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

UPRIGHT = np.random.default_rng(0).integers(256, size=(4, 6, 6), dtype=np.uint8)
STORED = np.rot90(UPRIGHT, axes=(1, 2))


def score_corner_pixels(harness, exif, suffix="png", **steps):
    """Run a model that returns each image's top-left pixel. Return the scores and finding ids."""
    Path("photos").mkdir()
    for index, pixels in enumerate(STORED):
        Image.fromarray(pixels).save(f"photos/{index}.{suffix}", exif=exif)
    Path("model.py").write_text("def load():\n    return lambda batch: batch[:, 0, 0]\n")
    keys = {"function": "model.py:load", "preprocess": {"color": "grey", **steps}}
    prediction = harness({"images": "photos"}, np.arange(4) % 2, **keys)
    return prediction.scores.ravel().tolist(), [finding.check for finding in prediction.findings]


@pytest.mark.parametrize(
    ("orientation", "keys", "expected_pixels", "expected_findings"),
    [
        (6, {}, STORED, ["exif-orientation"]),
        (6, {"exif_orientation": "ignore"}, STORED, []),
        (6, {"exif_orientation": "apply"}, UPRIGHT, []),
        (1, {}, STORED, []),
        (6, {"suffix": "tif"}, UPRIGHT, []),
        (6, {"suffix": "tif", "exif_orientation": "apply"}, UPRIGHT, []),
    ],
)
def test_exif_orientation_is_applied_ignored_or_reported(
    harness, orientation, keys, expected_pixels, expected_findings
):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    scores, findings = score_corner_pixels(harness, exif, **keys)
    assert (scores, findings) == (expected_pixels[:, 0, 0].tolist(), expected_findings)


def test_corrupt_exif_data_is_treated_as_no_orientation(harness):
    assert score_corner_pixels(harness, b"Exif\0\0corrupt!") == (STORED[:, 0, 0].tolist(), [])
