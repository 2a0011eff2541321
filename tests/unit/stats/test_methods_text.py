"""Tests that the methods text describes exactly the methods that were used."""

import numpy as np
import pytest

from rocflow.records import PartId
from rocflow.stats.evaluation import evaluate_parts
from rocflow.stats.methods_text import StudyDesign, describe_method, describe_study
from rocflow.stats.settings import Settings, UserMetric
from unit.stats.samples import make_part, simulate_scores

USER_METRICS = {"user": UserMetric(lambda y, scores, sample_weight=None: scores[:, 1].mean())}


def collect_methods(seed_count=1, is_grouped=False, is_weighted=False, **settings):
    """Evaluate a model with this design, and return the distinct values of its `method` columns."""
    fields = {
        "groups": np.arange(60) // 2 if is_grouped else None,
        "weights": np.arange(1.0, 61) if is_weighted else None,
    }
    parts = []
    for seed in range(seed_count):
        labels, scores = simulate_scores("binary", 60, model_index=seed)
        parts.append(make_part(labels, scores, id=PartId(seed=str(seed)), **fields))
    tables = evaluate_parts(parts, Settings(resamples=100, **settings)).tables
    return {*tables["metrics"]["method"], *tables["operating_points"]["method"]} - {""}


@pytest.mark.parametrize("intervals", ["auto", "delong", "bootstrap"])
@pytest.mark.parametrize(
    "design", [{}, {"is_grouped": True, "is_weighted": True}, {"seed_count": 2}]
)
def test_every_method_is_described(design, intervals):
    for method in collect_methods(intervals=intervals, metrics=USER_METRICS, **design):
        assert describe_method(method)[:1].isalpha(), method
    assert describe_method("") == ""


@pytest.mark.parametrize(
    ("design", "expected_phrases", "absent_phrases"),
    [
        ({}, ["rocflow's own", "chosen by simulation", "DeLong"], ["bootstrap", "seeds", "group"]),
        ({"metrics": USER_METRICS}, ["rocflow's own", "user-defined"], ["percentiles"]),
        ({"intervals": "delong"}, ["normal intervals"], ["floor"]),
        ({"intervals": "bootstrap"}, ["percentiles of 100 bootstrap"], ["DeLong", "user-defined"]),
        (
            {"is_grouped": True, "is_weighted": True},
            ["Obuchowski 1997", "Kish"],
            ["Plain proportions"],
        ),
        ({"seed_count": 2}, ["Hillis"], ["factor"]),
    ],
)
def test_methods_text_matches_design(design, expected_phrases, absent_phrases):
    study = StudyDesign(
        collect_methods(**design),
        intervals=design.get("intervals", "auto"),
        resamples=100,
        is_grouped=design.get("is_grouped", False),
        is_weighted=design.get("is_weighted", False),
        seed_count=design.get("seed_count", 0),
        model_count=2,
        has_user_metrics="metrics" in design,
    )
    text = " ".join(describe_study(study))
    assert all(phrase in text for phrase in expected_phrases), text
    assert not any(phrase in text for phrase in absent_phrases), text
