"""Shortened names fit their width and stay distinct."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rocflow.figures.display_names import estimate_text_width, shorten_name, shorten_names

HYPOTHESIS_SETTINGS = settings(derandomize=True, max_examples=200)


@HYPOTHESIS_SETTINGS
@given(st.text(max_size=80), st.integers(6, 60))
def test_shortened_name_is_one_line_within_width(name, max_width):
    label = shorten_name(name, max_width)
    assert estimate_text_width(label) <= max_width + 1e-9 and len(label.splitlines()) <= 1
    if name.isprintable() and estimate_text_width(name) <= max_width:
        assert label == name


@HYPOTHESIS_SETTINGS
@given(
    st.text("ab_-W", max_size=40),
    st.sets(st.text("ab_-1 ", max_size=30), max_size=9),
    st.integers(10, 40),
)
def test_distinct_names_get_distinct_labels_within_width(affix, middles, max_width):
    labels = shorten_names([affix + middle + affix for middle in middles], max_width)
    assert len(set(labels.values())) == len(middles)
    assert all(estimate_text_width(label) <= max_width + 1e-9 for label in labels.values())


@pytest.mark.parametrize(
    ("pattern", "middles", "max_width"),
    [
        ("resnet50_imagenet_pretrained_{}_batch256_cosine_final", ("lr1e-3", "lr1e-4"), 28),
        ("Tomato_{}_blight", ("Early", "Late"), 13),
        ("EfficientNetPretrained{}WithCosineSchedule", ("Small", "Large"), 20),
    ],
)
def test_shortened_names_retain_differing_substring(pattern, middles, max_width):
    labels = shorten_names(map(pattern.format, middles), max_width)
    assert all(middle in labels[pattern.format(middle)] for middle in middles)
