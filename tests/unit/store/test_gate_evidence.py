"""Gates with blocking findings, leaking rows, operating points and inconclusive drops."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import f1_score, recall_score, roc_auc_score, roc_curve

from rocflow.cli import log_commands
from rocflow.config.schema import EvaluationConfig, GateConfig
from rocflow.records import Categorical, Finding, PartId
from rocflow.stats.settings import OperatingPoint

MIN_AUC_GATE = GateConfig(metric="roc_auc", at_least=0.8)
AGAINST_BEST = GateConfig(metric="roc_auc", against="best", margin=0.01)
AGAINST_BASELINE = GateConfig(metric="roc_auc", against="baseline", margin=0.01)
HIGH_SPECIFICITY = OperatingPoint(specificity=0.99)
LABEL_LEAK = Finding("label-leak", "Filled in one class.", column="reason")


@pytest.mark.parametrize(
    ("finding", "allow", "should_stop"),
    [
        (LABEL_LEAK, (), True),
        (LABEL_LEAK, ("label-leak:other",), True),
        (LABEL_LEAK, ("label-leak:reason",), False),
        (LABEL_LEAK, ("label-leak",), False),
        (Finding("unknown-labels", "Many.", share=0.11), (), True),
        (Finding("unknown-labels", "Few.", share=0.1), (), False),
        (Finding("missing-scores", "Many.", share=0.5), ("unknown-labels",), True),
        (Finding("missing-scores", "Many.", share=0.5), ("missing-scores",), False),
    ],
)
def test_invalidating_finding_stops_a_gate_unless_allowed(store, finding, allow, should_stop):
    version = store.publish_with_auc(store.make_labels(), 0.99, findings=[finding])
    verdict = store.evaluate_gate(replace(MIN_AUC_GATE, allow=allow, inconclusive="pass"), version)
    assert verdict.stops == should_stop
    assert (finding.check in verdict.reason) == should_stop


def test_version_with_label_leak_is_not_a_reference(store):
    y = store.make_labels()
    leaking_version = store.publish_with_auc(y, 0.999, findings=[LABEL_LEAK])
    assert store.evaluate_gate(AGAINST_BEST, leaking_version).stops
    log_commands.run_accept(store.make_cli_options(model="net"))
    assert store.get_stopping_verdicts(leaking_version)
    assert not store.evaluate_gate(AGAINST_BEST, store.publish_with_auc(y, 0.8)).stops


def test_baseline_with_many_missing_scores_stops_the_gate(store):
    store.evaluation = EvaluationConfig(baseline="old")
    y = store.make_labels()
    findings = [Finding("missing-scores", "Many.", share=0.9)]
    baseline = store.publish_with_auc(y, 0.6, "old", findings=findings)
    verdict = store.evaluate_gate(AGAINST_BASELINE, store.publish_with_auc(y, 0.9), baseline)
    assert verdict.stops
    assert "old has the finding missing-scores" in verdict.reason


@pytest.mark.parametrize("unseen_group_count", [4, 80])
def test_group_leak_is_gated_on_unseen_groups(store, unseen_group_count):
    y = store.make_labels(1000)
    groups = np.arange(1000) // 5
    seen_mask = groups >= unseen_group_count
    scores = np.where(seen_mask, y, store.make_scores(y, 0.5))
    leak_column = Categorical(seen_mask.astype(np.int8), ("unseen", "seen-group"))
    part = store.make_part(y, scores, groups=groups, slices={"leak": leak_column})
    version = store.publish_parts(part, findings=[Finding("group-leak", "Groups recur.")])

    verdict = store.evaluate_gate(MIN_AUC_GATE, version)
    allowed_verdict = store.evaluate_gate(replace(MIN_AUC_GATE, allow=("group-leak",)), version)

    assert verdict.stops
    assert "group-leak" in verdict.reason
    if unseen_group_count > 10:
        expected = roc_auc_score(y[~seen_mask], scores[~seen_mask])
        assert verdict.estimate.value == pytest.approx(expected)
    assert allowed_verdict.verdict == "pass"
    assert allowed_verdict.estimate.value == pytest.approx(roc_auc_score(y, scores))


def test_allowing_seen_groups_still_excludes_copies(store):
    y = store.make_labels(900)
    codes = np.arange(900) % 3 - 1
    scores = np.where(codes < 0, y, store.make_scores(y, 0.7))
    part = store.make_part(y, scores, slices={"leak": Categorical(codes, ("unseen", "seen-group"))})
    findings = [Finding("group-leak", "Groups recur."), Finding("duplicate-rows", "Rows recur.")]
    gate = replace(MIN_AUC_GATE, allow=("group-leak",))
    verdict = store.evaluate_gate(gate, store.publish_parts(part, findings=findings))
    assert verdict.estimate.value == pytest.approx(roc_auc_score(y[codes >= 0], scores[codes >= 0]))


def predict_at_high_specificity(y, scores):
    fpr, tpr, thresholds = roc_curve(y, scores, drop_intermediate=False)
    return scores >= thresholds[np.where(fpr <= 0.01 + 1e-12, tpr, 0).argmax()]


@pytest.mark.parametrize("operating_points", [(), (HIGH_SPECIFICITY,)])
@pytest.mark.parametrize(("metric", "oracle"), [("recall", recall_score), ("f1", f1_score)])
def test_gate_is_evaluated_at_its_operating_point(store, operating_points, metric, oracle):
    store.evaluation = EvaluationConfig(operating_points=operating_points)
    y = store.make_labels(2000)
    scores = store.make_scores(y, 0.88)
    version = store.publish_scores(y, scores)
    gate = GateConfig(metric=metric, at_least=0.6)

    verdict_without_at = store.evaluate_gate(gate, version)
    verdict = store.evaluate_gate(replace(gate, at=HIGH_SPECIFICITY), version)

    assert verdict_without_at.stops == bool(operating_points)
    assert ("at: {specificity: 0.99}" in verdict_without_at.reason) == bool(operating_points)
    assert verdict.verdict == "fail"
    assert verdict.estimate.value == pytest.approx(
        oracle(y, predict_at_high_specificity(y, scores))
    )


def test_threshold_is_set_on_the_rows_that_do_not_leak(store):
    y = store.make_labels(2000)
    seen_mask = np.arange(2000) >= 200
    scores = np.where(seen_mask, y, store.make_scores(y, 0.5))
    leak_column = Categorical(-seen_mask.astype(np.int8), ("unseen",))
    store.evaluation = EvaluationConfig(operating_points=(HIGH_SPECIFICITY,))
    version = store.publish_scores(y, scores, slices={"leak": leak_column})

    verdict = store.evaluate_gate(
        GateConfig(metric="recall", at=HIGH_SPECIFICITY, at_least=0.1), version
    )

    predicted = predict_at_high_specificity(y[~seen_mask], scores[~seen_mask])
    assert verdict.estimate.value == pytest.approx(recall_score(y[~seen_mask], predicted))


def test_comparison_selects_threshold_for_each_version(store):
    y = store.make_labels(2000)
    old_scores, new_scores = (
        store.make_scores(y, 0.97),
        store.make_scores(y, 0.85) ** 0.2,
    )  # more predicted positives
    gate = replace(AGAINST_BEST, metric="recall", at=HIGH_SPECIFICITY)
    store.evaluate_gate(gate, store.publish_scores(y, old_scores))

    verdict = store.evaluate_gate(gate, store.publish_scores(y, new_scores))

    old_recall, new_recall = (
        recall_score(y, predict_at_high_specificity(y, scores))
        for scores in (old_scores, new_scores)
    )
    assert verdict.verdict == "fail"
    assert verdict.estimate.value == pytest.approx(new_recall - old_recall)


def test_slice_gate_stops_on_a_dataset_that_spells_the_value_differently(store):
    y = store.make_labels()
    codes = np.arange(400) % 2
    versions = [
        store.publish_parts(
            store.make_part(
                y, store.make_scores(y, 0.95), slices={name: Categorical(codes, values)}
            ),
            dataset=dataset,
        )
        for dataset, name, values in [("a", "sex", ("F", "M")), ("b", "Sex", ("female", "male"))]
    ]
    verdicts = store.record_run(*versions, gates=[replace(MIN_AUC_GATE, slice="sex=F")]).verdicts
    assert [verdict.stops for verdict in verdicts] == [False, True]
    assert "Sex=female" in verdicts[1].reason


@pytest.mark.parametrize("gate", [AGAINST_BEST, AGAINST_BASELINE])
@pytest.mark.parametrize(
    ("drop_range", "gate_fields", "should_stop"),
    [
        ((0.08, 0.12), {}, True),
        ((0.08, 0.12), {"inconclusive": "pass"}, False),
        ((0.08, 0.12), {"margin": 0.13}, False),
        ((0.02, 0.045), {}, False),
    ],
)
def test_large_inconclusive_drop_stops_by_default(
    store, gate, drop_range, gate_fields, should_stop
):
    y = np.arange(40) % 2
    while True:
        old_scores = store.make_scores(y, 0.8)
        new_scores = store.make_scores(y, 0.72)
        if (
            drop_range[0]
            < roc_auc_score(y, old_scores) - roc_auc_score(y, new_scores)
            < drop_range[1]
        ):
            break
    store.evaluation = EvaluationConfig(baseline="old")
    gate = replace(gate, **gate_fields)
    store.evaluate_gate(AGAINST_BEST, store.publish_scores(y, old_scores))
    versions = [store.publish_scores(y, new_scores)]
    if gate.against == "baseline":
        versions.append(store.publish_parts(store.make_part(y, old_scores), "old"))

    verdict = store.evaluate_gate(gate, *versions)

    assert (verdict.verdict, verdict.stops) == ("inconclusive", should_stop)


def test_two_unstable_seeds_do_not_pass_against_the_baseline(store):
    store.evaluation = EvaluationConfig(baseline="old")
    y = store.make_labels(2000)
    seed_parts = [
        store.make_part(y, store.make_scores(y, auc), id=PartId(seed=str(seed)))
        for seed, auc in enumerate([0.5, 0.76])
    ]
    verdict = store.evaluate_gate(
        AGAINST_BASELINE, store.publish_parts(seed_parts), store.publish_with_auc(y, 0.95, "old")
    )
    assert (verdict.verdict, verdict.stops) == ("inconclusive", True)


def evaluate_rolling_windows(store, aucs, row_count):
    verdicts = []
    for window_index, auc in enumerate(aucs):
        y = store.make_labels(row_count)
        cases = np.arange(row_count) + window_index * row_count
        version = store.publish_scores(y, store.make_scores(y, auc), cases=cases)
        verdicts.append(store.evaluate_gate(AGAINST_BEST, version))
    return verdicts


def test_slow_decline_on_a_rolling_window_is_stopped(store):
    verdicts = evaluate_rolling_windows(store, np.linspace(0.9, 0.7, 18), 400)
    assert any("earlier versions that passed" in verdict.reason for verdict in verdicts)
    assert all(verdict.stops for verdict in verdicts[-2:])


def test_steady_rolling_window_shows_no_decline(store):
    verdicts = evaluate_rolling_windows(store, [0.85] * 18, 400)
    assert not any("earlier versions that passed" in verdict.reason for verdict in verdicts)
