"""Tests the choice of sampling unit for dated rows: the row, the day, or a block of days."""

from dataclasses import astuple, replace

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

import rocflow
from rocflow.records import Categorical, PartId
from rocflow.stats.comparison import compute_differences
from rocflow.stats.evaluation import evaluate_parts
from rocflow.stats.row_subsets import select_slice
from rocflow.stats.settings import MetricId, Settings
from rocflow.stats.time_blocks import compute_dated_influence, select_blocks
from unit.stats.samples import make_part

AUC = MetricId("roc_auc", class_="1")
ALTERNATING = 0.8 * (-1.0) ** np.arange(30)
SLOW_WAVE = np.sin(np.arange(60) / 10)


def make_dated_part(day_effects, seed=0, rows_per_day=100):
    """Return predictions whose positives are shifted by their day's effect."""
    days = np.arange(len(day_effects)).repeat(rows_per_day)
    labels = np.arange(len(days)) % 2
    noise = np.random.default_rng(seed).normal(size=len(days))
    return make_part(labels, expit(noise + labels * (1.5 + day_effects[days]) - 0.75), days=days)


def estimate_auc(*parts, slice=""):
    return astuple(evaluate_parts(parts, Settings()).get_estimate(AUC._replace(slice=slice)))


def list_checks(part):
    return [finding.check for finding in evaluate_parts([part], Settings()).findings]


def subtract_auc(first, second):
    models = {"a": [first], "b": [second]}
    return astuple(
        compute_differences(models.get, [("a", "b")], Settings(), AUC)["a", "b"]["roc_auc"]
    )


def with_groups(part, groups):
    return replace(part, groups=groups, days=None)


def test_days_without_effect_keep_rows_as_units():
    parts = [make_dated_part(np.zeros(30), seed, rows_per_day=20) for seed in range(100)]
    block_counts = [select_blocks(compute_dated_influence([part])).block_count for part in parts]
    assert np.count_nonzero(block_counts) <= 15
    part = parts[block_counts.index(0)]
    assert estimate_auc(part) == estimate_auc(with_groups(part, None))


def test_days_with_effects_are_units():
    part = make_dated_part(ALTERNATING)
    assert estimate_auc(part) == estimate_auc(with_groups(part, part.days))
    daily_aucs = [
        stats.mannwhitneyu(scores[1::2], scores[::2]).statistic / 50**2
        for scores in part.scores.reshape(30, 100)
    ]
    assert estimate_auc(part)[1] == pytest.approx(stats.sem(daily_aucs), rel=0.1)
    assert list_checks(part) == []


@pytest.mark.parametrize("are_days_groups", [False, True])
def test_autocorrelated_days_are_blocked(are_days_groups):
    part = make_dated_part(SLOW_WAVE)
    part = replace(part, groups=part.days if are_days_groups else None)
    assert estimate_auc(part) == estimate_auc(with_groups(part, part.days // 12))
    assert list_checks(part) == ["few-days"]


def test_too_few_days_give_finding_and_row_intervals():
    part = make_dated_part(ALTERNATING[:3])
    assert estimate_auc(part) == estimate_auc(with_groups(part, None))
    assert list_checks(part) == ["few-days"]


def test_groups_that_span_days_stay_units():
    part = make_dated_part(ALTERNATING)
    groups = np.arange(len(part.labels)) % 51
    assert estimate_auc(replace(part, groups=groups)) == estimate_auc(with_groups(part, groups))


def test_seeds_and_unsorted_rows_share_blocks():
    parts = [
        replace(make_dated_part(SLOW_WAVE, seed), id=PartId(seed=str(seed))) for seed in range(2)
    ]
    expected = estimate_auc(*(with_groups(part, part.days // 12) for part in parts))
    order = np.random.default_rng(0).permutation(len(parts[0].labels))
    shuffled = [
        replace(p, labels=p.labels[order], scores=p.scores[order], days=p.days[order], rows=order)
        for p in parts
    ]
    assert estimate_auc(*shuffled) == pytest.approx(expected)


def test_slice_of_short_period_keeps_an_interval():
    part = make_dated_part(SLOW_WAVE)
    period = Categorical(np.digitize(part.days, [1, 10]), ("day", "week", "rest"))
    part = replace(part, slices={"period": period})
    for name, groups in ("period=day", None), ("period=week", part.days):
        expected = estimate_auc(with_groups(part, groups), slice=name)
        assert np.isfinite(expected).all()
        assert estimate_auc(part, slice=name) == expected


def test_paired_test_uses_day_effects_that_only_the_difference_shows():
    first = make_dated_part(np.zeros(30), seed=2)
    second = make_dated_part(ALTERNATING / 20, seed=2)
    assert not any(select_blocks(compute_dated_influence([p])).block_count for p in (first, second))
    expected = subtract_auc(with_groups(first, first.days), with_groups(second, first.days))
    assert subtract_auc(first, second) == expected


def test_paired_test_on_shared_rows_uses_days_in_either_order():
    first = make_dated_part(np.zeros(30), seed=1)
    second = make_dated_part(ALTERNATING, seed=2)
    subset = Categorical(np.where(np.arange(3000) % 100 < 90, 0, -1), ("yes",))
    (second,) = select_slice([replace(second, slices={"kept": subset})], "kept=yes")
    expected = subtract_auc(with_groups(first, first.days), second)
    assert subtract_auc(first, second) == pytest.approx(expected)
    assert subtract_auc(second, first)[-1] == pytest.approx(expected[-1])


def test_dates_as_groups_are_blocked_in_python_calls():
    part = make_dated_part(SLOW_WAVE)
    by_date, by_block = (
        rocflow.evaluate(part.labels, part.scores, groups=groups).headline
        for groups in (np.datetime64("2024-01-01") + part.days, part.days // 12)
    )
    assert by_date.equals(by_block)
    auc = rocflow.roc_auc(part.labels, part.scores, groups=np.datetime64("2024-01-01") + part.days)
    assert auc.low == pytest.approx(by_block.low["roc_auc"])
