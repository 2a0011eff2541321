"""Tests the comparison of each slice with the other slices of its variable."""

import numpy as np
import pytest
from scipy import stats

from rocflow.records import Categorical
from rocflow.stats.evaluation import evaluate_parts
from rocflow.stats.settings import Settings
from unit.stats.samples import filter_table, make_part, simulate_scores


def compute_slice_tests(labels, scores, **codes_by_variable):
    """Return the `slice_tests` table, or None, for slices that are given as integer codes."""
    slices = {
        variable: Categorical(codes, tuple(map(str, range(codes.max() + 1))))
        for variable, codes in codes_by_variable.items()
    }
    evaluation = evaluate_parts([make_part(labels, scores, slices=slices)], Settings())
    return evaluation.tables.get("slice_tests")


def test_accuracies_of_two_slices_match_g_test():
    labels, scores = simulate_scores("binary", 500)
    site = (np.arange(500) < 120).astype(int)
    correct_mask = (scores >= 0.5) == labels
    tests = filter_table(compute_slice_tests(labels, scores, site=site), metric="accuracy")
    counts = stats.contingency.crosstab(site, correct_mask).count
    expected = stats.chi2_contingency(counts, correction=False, lambda_="log-likelihood").pvalue
    assert tests["p_value"] == pytest.approx([expected] * 2, rel=1e-3)
    assert tests["rest"] == pytest.approx(
        [correct_mask[site == 1].mean(), correct_mask[site == 0].mean()]
    )
    assert tests["rows"].tolist() == [380, 120]


def test_only_the_worse_slice_is_significant():
    labels, scores = simulate_scores("binary", 3000, shift=2)
    site = np.arange(3000) % 12
    scores = np.where(site == 7, simulate_scores("binary", 3000, shift=0.6)[1], scores)
    tests = filter_table(
        compute_slice_tests(labels, scores, site=site, sex=np.arange(3000) // 1500),
        metric="roc_auc",
    )
    significant_mask = tests["p_adjusted"] < 0.05
    assert tests["slice"][significant_mask].tolist() == ["site=7"]
    assert tests["high"][significant_mask] < 0
    assert tests["p_adjusted"][significant_mask] == pytest.approx(
        14 * tests["p_value"][significant_mask]
    )


def test_risk_factor_bins_do_not_differ_by_range_restriction():
    rng = np.random.default_rng(1)
    age = np.arange(4000) % 4
    labels = (rng.random(4000) < 0.1 + 0.25 * age).astype(int)
    scores = stats.norm.cdf(rng.normal(labels + age) / 4)
    assert (
        filter_table(compute_slice_tests(labels, scores, age=age), metric="roc_auc")["p_adjusted"]
        > 0.05
    ).all()


def test_single_or_undefined_slice_is_not_tested():
    labels, scores = simulate_scores("binary")
    assert compute_slice_tests(labels, scores, leak=np.arange(300) % 2 - 1) is None
    site = np.where((labels == 0) & (np.arange(300) < 30), 2, np.arange(300) % 2)
    tests = filter_table(compute_slice_tests(labels, scores, site=site), metric="roc_auc")
    assert tests["slice"].tolist() == ["site=0", "site=1"]
