"""Tests which threshold each operating point rule selects, and the coverage of its intervals."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk

from rocflow.records import PartId
from rocflow.stats.evaluation import evaluate_parts
from rocflow.stats.settings import OperatingPoint, Settings
from unit.stats.samples import filter_table, make_part, simulate_scores

RULES = OperatingPoint(specificity=0.9), OperatingPoint(sensitivity=0.8)


def compute_points(*parts, rules=(), thresholds=None):
    return evaluate_parts(parts, Settings(operating_points=rules), thresholds).tables[
        "operating_points"
    ]


def get_widths(table):
    return table["high"] - table["low"]


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("row_count", "decimals"), [(300, None), (300, 1), (30_000, None)])
def test_each_rule_selects_its_best_threshold(row_count, decimals, is_weighted):
    labels, scores = simulate_scores("binary", row_count, decimals=decimals)
    weights = np.random.default_rng(1).random(row_count) if is_weighted else None
    fpr, tpr, thresholds = sk.roc_curve(
        labels, scores, sample_weight=weights, drop_intermediate=False
    )
    expected_indices = {
        "youden": np.argmax(tpr - fpr),
        "specificity>=0.9": np.argmax(tpr * (fpr <= 0.1 + 1e-12)),
        "sensitivity>=0.8": np.argmax(tpr * (fpr <= fpr[tpr >= 0.8 - 1e-12].min())),
    }
    part = make_part(labels, scores, weights=weights)
    for rule, index in expected_indices.items():
        actual = filter_table(
            compute_points(part, rules=() if rule == "youden" else RULES), rule=rule
        )
        npv, ppv = sk.precision_score(
            labels, scores >= thresholds[index], average=None, sample_weight=weights
        )
        assert (actual["threshold"] == thresholds[index]).all()
        assert actual["value"] == pytest.approx([tpr[index], 1 - fpr[index], ppv, npv])
        assert (actual["low"] < actual["value"]).all()
        assert (actual["value"] < actual["high"]).all()


@pytest.mark.parametrize("weights", [None, np.array([1.0, 2, 2])])
def test_unreachable_specificity_predicts_no_positives(weights):
    part = make_part([1, 0, 0], [0.2, 0.1, 0.9], weights=weights)
    actual = compute_points(part, rules=(OperatingPoint(specificity=1),))
    np.testing.assert_array_equal(
        actual["value"], [0, 1, np.nan, 2 / 3 if weights is None else 0.8]
    )
    assert (actual["threshold"] == np.inf).all()


def test_intervals_cover_true_rates_with_width_near_wilson():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1], [400, 30])
    is_covered = []
    width_ratios = []
    for _ in range(200):
        part = make_part(labels, rng.normal(0.5 * labels), "scores")
        actual = compute_points(part)
        is_covered.append(
            actual["low"][0] <= stats.norm.sf(actual["threshold"][0] - 0.5) <= actual["high"][0]
        )
        wilson = stats.binomtest(round(actual["value"][0] * 30), 30).proportion_ci(0.95, "wilson")
        width_ratios.append(get_widths(actual)[0] / (wilson.high - wilson.low))
    assert np.mean(is_covered) >= 0.92
    assert np.mean(width_ratios) < 1.25


@pytest.mark.parametrize("output", ["probabilities", "logits"])
def test_frozen_thresholds_are_applied_unchanged(output):
    labels, scores = simulate_scores("binary")
    model_outputs = np.log(scores / (1 - scores)) if output == "logits" else scores
    thresholds = {("specificity>=0.9", "1"): 0.3}
    table = compute_points(
        make_part(labels, model_outputs, output), rules=RULES, thresholds=thresholds
    )
    actual = filter_table(table, rule="specificity>=0.9", metric="sensitivity")
    test = stats.binomtest(int((scores[labels == 1] >= 0.3).sum()), int(labels.sum()))
    expected = 0.3, test.statistic, *test.proportion_ci(0.95, "wilson")
    assert [actual[c][0] for c in ("threshold", "value", "low", "high")] == pytest.approx(expected)
    assert actual["method"][0] == "wilson"
    # A rule without a frozen threshold is not tuned on these rows.
    assert np.isnan(filter_table(table, rule="sensitivity>=0.8")["value"]).all()


@pytest.mark.parametrize("output", ["probabilities", "logits"])
def test_freezing_selected_thresholds_reproduces_rates(output):
    labels, scores = simulate_scores("multiclass")
    part = make_part(labels, scores.astype(np.float32), output)
    selected = compute_points(part, rules=RULES)
    thresholds = dict(
        zip(
            zip(selected["rule"], selected["class"], strict=True),
            selected["threshold"],
            strict=True,
        )
    )
    assert compute_points(part, rules=RULES, thresholds=thresholds)["value"] == pytest.approx(
        selected["value"]
    )


def test_lower_direction_thresholds_use_original_units():
    labels, scores = simulate_scores("binary")
    marker = make_part(labels, 100 - scores, "scores")
    marker = replace(marker, layout=replace(marker.layout, direction="lower"))
    actual = compute_points(marker, rules=RULES)
    expected = compute_points(make_part(labels, scores), rules=RULES)
    assert actual["threshold"] == pytest.approx(100 - expected["threshold"])
    assert actual["low"] == pytest.approx(expected["low"])


def test_unknown_labels_are_excluded():
    labels, scores = simulate_scores("multilabel")
    known_mask = np.random.default_rng(1).random(labels.shape) < 0.7
    actual = filter_table(compute_points(make_part(labels, scores, known=known_mask)), class_="2")
    expected = compute_points(
        make_part(labels[known_mask[:, 2], 2].astype(int), scores[known_mask[:, 2], 2])
    )
    for column in "threshold", "value", "low", "high", "rows", "positives":
        assert actual[column] == pytest.approx(expected[column], abs=1e-3)


def test_duplicated_rows_in_groups_or_seeds_do_not_narrow_intervals():
    labels, scores = simulate_scores("binary")
    part = make_part(labels, scores)
    repeated_rows = np.arange(300).repeat(5)
    grouped_table = compute_points(
        make_part(labels[repeated_rows], scores[repeated_rows], groups=repeated_rows)
    )
    seeded_table = compute_points(*(replace(part, id=PartId(seed=str(seed))) for seed in range(5)))
    for actual in grouped_table, seeded_table:
        assert actual["value"] == pytest.approx(compute_points(part)["value"])
        assert get_widths(actual) == pytest.approx(get_widths(compute_points(part)), rel=0.1)
    assert (grouped_table["method"][0], seeded_table["method"][0]) == (
        "grouped-threshold-score",
        "threshold-score",
    )
    assert (seeded_table["rows"] == 300).all()


def test_sensitivity_rule_reaches_perfect_point_on_separable_scores():
    part = make_part(np.repeat([0, 1], 50), np.linspace(0, 1, 100))
    table = compute_points(part, rules=(OperatingPoint(sensitivity=0.9),))
    assert list(table["value"]) == [1, 1, 1, 1]


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("decimals", [None, 1])
@pytest.mark.parametrize("rules", [(), RULES])
def test_operating_point_is_never_dominated(rules, decimals, is_weighted):
    for seed in range(10):
        labels, scores = simulate_scores("binary", 60, seed, decimals=decimals, shift=seed / 2)
        weights = np.random.default_rng(seed).integers(0, 4, 60) / 3 if is_weighted else None
        fpr, tpr, _ = sk.roc_curve(labels, scores, sample_weight=weights, drop_intermediate=False)
        table = compute_points(make_part(labels, scores, weights=weights), rules=rules)
        for sensitivity, specificity, *_ in table["value"].reshape(-1, 4):
            gains = np.round([tpr - sensitivity, 1 - fpr - specificity], 9)
            assert not ((gains >= 0).all(axis=0) & (gains > 0).any(axis=0)).any()
