"""Gate verdicts: reference selection, case pairing, series, grids and `rocflow accept`."""

import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import brier_score_loss, roc_auc_score

from rocflow.analysis.comparisons import run_paired_test
from rocflow.analysis.finalization import load_run_summary
from rocflow.cli import log_commands
from rocflow.config.schema import EvaluationConfig, GateConfig
from rocflow.records import Categorical, PartId, ScoreLayout
from rocflow.stats.settings import OperatingPoint, UserMetric
from rocflow.store.log_records import ModelResult

AGAINST_BEST = GateConfig(metric="roc_auc", against="best", margin=0.01)
AGAINST_BASELINE = GateConfig(metric="roc_auc", against="baseline", margin=0.01)


def append_row(y, scores, cases):
    return np.r_[y, 1], np.r_[scores, 0.5], np.r_[cases, 9999], {}


def edit_first_label(y, scores, cases):
    return np.r_[1 - y[0], y[1:]], scores, cases, {}


def shuffle_rows(y, scores, cases):
    order = np.random.default_rng(1).permutation(len(y))
    return y[order], scores[order], cases[order], {}


def rename_classes(y, scores, cases):
    return y, scores, cases, {"classes": ("benign", "malignant")}


def swap_class_order(y, scores, cases):
    layout = ScoreLayout(("1", "0"), (0, None), 0, "probabilities", (0.5,))
    return 1 - y, scores, cases, {"layout": layout}


def apply_all_edits(y, scores, cases):
    y, scores, cases, _ = shuffle_rows(*append_row(y, scores, cases)[:3])
    return 1 - y, 1 - scores, cases, {"classes": ("ill", "well")}


@pytest.mark.parametrize("case_source", ["id", "x", None])
@pytest.mark.parametrize(
    "edit_data",
    [
        append_row,
        edit_first_label,
        shuffle_rows,
        rename_classes,
        swap_class_order,
        apply_all_edits,
    ],
)
def test_regression_fails_and_unchanged_model_passes_after_data_edit(store, edit_data, case_source):
    y = store.make_labels()
    cases = np.arange(400)
    good_scores = store.make_scores(y, 0.93)
    bad_scores = store.make_scores(y, 0.52)

    def publish_version(y, scores, cases, part_fields):
        case_fields = {"cases": cases} if case_source else {}
        part = store.make_part(y, scores, **case_fields, **part_fields)
        return store.publish_parts(part, cases_from=case_source)

    reference = publish_version(y, good_scores, cases, {})
    assert store.evaluate_gate(AGAINST_BEST, reference).verdict == "skipped"
    regressed = store.evaluate_gate(AGAINST_BEST, publish_version(*edit_data(y, bad_scores, cases)))
    unchanged = store.evaluate_gate(
        AGAINST_BEST, publish_version(*edit_data(y, good_scores, cases))
    )

    assert (regressed.verdict, regressed.stops) == ("fail", True)
    assert regressed.against == ("net", reference.manifest.version)
    assert re.match(r"net is worse than its version of \d+ \w+ by 0\.[34]", regressed.reason)
    assert not unchanged.stops
    is_paired = case_source is not None or edit_data not in (shuffle_rows, apply_all_edits)
    assert ("the data may be the cause" in regressed.reason) != is_paired
    if is_paired:
        shared_rows = slice(1 if edit_data is edit_first_label else 0, None)
        bad_auc = roc_auc_score(y[shared_rows], bad_scores[shared_rows])
        good_auc = roc_auc_score(y[shared_rows], good_scores[shared_rows])
        assert regressed.estimate.value == pytest.approx(bad_auc - good_auc, abs=1e-12)
        assert unchanged.verdict == "pass"
        assert unchanged.estimate.value == pytest.approx(0, abs=1e-12)


def test_rolling_window_is_compared_with_last_passed_version(store):
    y = store.make_labels(4000)
    versions = []
    verdicts = []
    for start_index, auc in [(0, 0.93), (400, 0.93), (800, 0.52), (850, 0.52), (1600, 0.93)]:
        cases = np.arange(start_index, start_index + 400)
        version = store.publish_scores(y[cases], store.make_scores(y[cases], auc), cases=cases)
        versions.append(version)
        verdicts.append(store.evaluate_gate(AGAINST_BEST, version))

    assert [verdict.stops for verdict in verdicts] == [False, False, True, True, False]
    # The fourth window shares cases only with the third, whose AUC is equally low.
    for verdict in verdicts[2:]:
        assert verdict.against.version == versions[1].manifest.version
        assert "last version that passed" in verdict.reason
        assert "the data may be the cause" in verdict.reason
    assert not store.get_stopping_verdicts(versions[1])
    assert store.get_stopping_verdicts(versions[2])


@pytest.mark.parametrize("has_cases", [True, False])
def test_shuffled_labels_of_rare_class_fail_the_gate(store, has_cases):
    y = store.make_labels(3000, 0.03)
    scores = store.make_scores(y, 0.93)
    case_fields = {"cases": np.arange(3000)} if has_cases else {}
    store.evaluate_gate(AGAINST_BEST, store.publish_scores(y, scores, **case_fields))
    shuffled_y = store.rng.permutation(y)
    assert (shuffled_y == y).mean() > 0.93

    version = store.publish_scores(shuffled_y, scores, **case_fields)

    assert store.evaluate_gate(AGAINST_BEST, version).verdict == "fail"


@pytest.mark.parametrize("case_source", ["id", "x"])
def test_identified_cases_are_paired_after_many_label_corrections(store, case_source):
    y = store.make_labels()
    cases = np.arange(400)
    scores = store.make_scores(y, 0.93)
    corrected_y = np.r_[1 - y[:60], y[60:]]

    def evaluate_scores(labels, scores):
        part = store.make_part(labels, scores, cases=cases)
        return store.evaluate_gate(AGAINST_BEST, store.publish_parts(part, cases_from=case_source))

    evaluate_scores(y, scores)
    verdict = evaluate_scores(corrected_y, scores)
    assert (verdict.verdict, verdict.estimate.value) == ("pass", 0)
    assert "340 cases" in verdict.reason
    assert evaluate_scores(corrected_y, store.make_scores(y, 0.52)).verdict == "fail"


@pytest.mark.parametrize("aucs", [(0.5, 0.7), (0.93, 0.5), (0.5, 0.6, 0.7)])
def test_high_seed_variance_does_not_hide_regression(store, aucs):
    y = store.make_labels(2000)

    def evaluate_seeds(aucs):
        parts = [
            store.make_part(y, store.make_scores(y, auc), id=PartId(seed=str(seed)))
            for seed, auc in enumerate(aucs)
        ]
        return store.evaluate_gate(AGAINST_BEST, store.publish_parts(parts))

    assert not evaluate_seeds([0.93] * len(aucs)).stops
    assert evaluate_seeds(aucs).verdict == "fail"
    assert not evaluate_seeds([0.93] * len(aucs)).stops


def test_history_is_shared_between_model_and_series_of_same_name(store):
    y = store.make_labels()

    def publish_version(auc, model, dataset, series=None):
        return store.publish_with_auc(y, auc, model, dataset, series=series)

    store.evaluate_gate(AGAINST_BEST, publish_version(0.93, "net", "a"))
    assert (
        store.evaluate_gate(AGAINST_BEST, publish_version(0.52, "net-1", "a", "net")).verdict
        == "fail"
    )
    store.evaluate_gate(AGAINST_BEST, publish_version(0.93, "net-1", "b", "net"))
    assert store.evaluate_gate(AGAINST_BEST, publish_version(0.52, "net", "b")).verdict == "fail"


def test_new_grid_member_is_compared_with_earlier_members(store):
    y = store.make_labels()

    def publish_member(depth, auc):
        return store.publish_with_auc(y, auc, f"g-depth={depth}", series="g")

    first_grid = [publish_member(1, 0.7), publish_member(2, 0.95)]
    for _ in range(2):
        verdicts = store.record_run(*first_grid, gates=[AGAINST_BEST], is_grid=True).verdicts
        assert [verdict.verdict for verdict in verdicts] == ["skipped", "skipped"]

    replacement = publish_member(3, 0.7)
    for _ in range(2):
        verdict = store.evaluate_gate(AGAINST_BEST, replacement, is_grid=True)
        assert (verdict.verdict, verdict.against.model) == ("fail", "g-depth=2")

    log_commands.run_accept(store.make_cli_options(model="g"))
    assert not store.evaluate_gate(AGAINST_BEST, replacement, is_grid=True).stops


def test_restored_checkpoint_is_not_the_gated_member(store):
    y = store.make_labels()
    old_version, new_version = (
        store.publish_with_auc(y, auc, f"net-{epoch}", series="net")
        for epoch, auc in enumerate([0.95, 0.6])
    )
    store.evaluate_gate(AGAINST_BEST, old_version)
    assert store.evaluate_gate(AGAINST_BEST, new_version).stops

    verdict = store.evaluate_gate(AGAINST_BEST, old_version, new_version)

    assert (verdict.model, verdict.stops) == ("net-1", True)


def test_accept_applies_to_every_dataset_unless_one_is_specified(store):
    store.evaluation = EvaluationConfig(choose_on="val")
    y = store.make_labels()

    def publish_versions(auc):
        part = store.make_part(y, store.make_scores(y, auc))
        member = store.publish_parts(part, "net-1", "val", series="net")
        return member, store.publish_parts(part, "net", "a"), store.publish_parts(part, "net", "b")

    store.record_run(*publish_versions(0.95), gates=[AGAINST_BEST])
    worse_versions = publish_versions(0.6)
    for reference, expected_datasets in [("a/net", ["val", "b"]), ("net", [])]:
        store.record_run(*worse_versions, gates=[AGAINST_BEST])
        log_commands.run_accept(store.make_cli_options(model=reference))
        verdicts = store.record_run(*worse_versions, gates=[AGAINST_BEST]).verdicts
        assert [verdict.dataset for verdict in verdicts if verdict.stops] == expected_datasets


def test_duplicate_inputs_are_paired_after_reordering(store):
    cases = store.rng.integers(0, 12, 600)
    y = (store.rng.random(600) < cases / 12).astype(int)
    reference = store.publish_scores(y, cases / 12, cases=cases)
    y, scores, cases, _ = shuffle_rows(y, cases / 12, cases)

    test = run_paired_test(store.publish_scores(y, scores, cases=cases), reference)

    assert (test.shared_case_count, test.matched_by) == (600, "x")
    assert test.differences["roc_auc"].value == 0


def test_changed_inputs_are_paired_by_row_index_unless_ids_differ(store):
    y = store.make_labels()
    for case_source, expected_identifier in [("x", "number"), ("id", None)]:
        old_version, new_version = (
            store.publish_parts(
                store.make_part(y, store.make_scores(y, 0.9), cases=cases), cases_from=case_source
            )
            for cases in (np.arange(400), np.arange(400, 800))
        )
        test = run_paired_test(new_version, old_version)
        assert (test and test.matched_by) == expected_identifier


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_renamed_and_reordered_classes_are_matched_by_their_cases(store, is_multilabel):
    y = store.rng.random((300, 4)) < 0.3 if is_multilabel else store.rng.integers(0, 4, 300)
    indicators = y if is_multilabel else np.eye(4)[y]
    old_scores, new_scores = (
        indicators * separation + store.rng.normal(size=(300, 4))
        for separation in ([3, 2, 1, 0], 1)
    )
    class_order = np.array([2, 0, 3, 1])
    layout = ScoreLayout(tuple("abcd"), (0, 1, 2, 3), None, "scores", None)
    gate = replace(AGAINST_BEST, class_="x")  # The class x has the cases of the old class a.
    store.record_run(store.publish_scores(y, old_scores, layout=layout))
    reordered_y = y[:, class_order] if is_multilabel else class_order.argsort()[y]
    layout = replace(layout, classes=tuple("wxyz"))

    verdict = store.evaluate_gate(
        gate, store.publish_scores(reordered_y, new_scores[:, class_order], layout=layout)
    )

    expected = roc_auc_score(indicators[:, 0], new_scores[:, 0]) - roc_auc_score(
        indicators[:, 0], old_scores[:, 0]
    )
    assert (verdict.verdict, verdict.estimate.value) == ("fail", pytest.approx(expected))


def test_accept_resets_gate_reference_and_keeps_versions(store):
    y = store.make_labels()
    good_version, worse_version, worst_version = (
        store.publish_with_auc(y, auc) for auc in (0.97, 0.8, 0.5)
    )
    store.evaluate_gate(AGAINST_BEST, good_version)
    assert store.evaluate_gate(AGAINST_BEST, worse_version).reason.endswith(
        "`rocflow accept d/net`."
    )

    log_commands.run_accept(store.make_cli_options(model="net"))

    assert store.get_stopping_verdicts(worse_version) == []
    # `worst_version` was stored before the acceptance, but no run has recorded it.
    accepted_verdict = store.evaluate_gate(AGAINST_BEST, worse_version)
    assert (accepted_verdict.verdict, accepted_verdict.stops) == ("skipped", False)
    assert "just accepted" in accepted_verdict.reason
    later_verdict = store.evaluate_gate(AGAINST_BEST, worst_version)
    assert (later_verdict.verdict, later_verdict.against.version) == (
        "fail",
        worse_version.manifest.version,
    )
    assert len(store.repository.list_versions()) == 3


def test_accept_unblocks_older_member_after_better_one_is_removed(store):
    y = store.make_labels()
    older_member, better_member = (
        store.publish_with_auc(y, auc, f"net-{epoch}", series="net")
        for epoch, auc in enumerate([0.7, 0.95])
    )
    store.evaluate_gate(AGAINST_BEST, older_member, better_member)
    assert store.evaluate_gate(AGAINST_BEST, older_member).stops

    log_commands.run_accept(store.make_cli_options(model="net"))

    assert store.evaluate_gate(AGAINST_BEST, older_member).verdict == "skipped"


def test_limit_verdict_is_cleared_by_gate_removal_but_not_by_accept(store):
    y = store.make_labels()
    version = store.publish_with_auc(y, 0.6)
    store.evaluate_gate(GateConfig(metric="roc_auc", at_least=0.9), version)
    log_commands.run_accept(store.make_cli_options(model="net"))
    assert [verdict.rule for verdict in store.get_stopping_verdicts(version)] == ["at_least 0.9"]
    store.record_run(version)
    assert store.get_stopping_verdicts(version) == []


def test_skipped_verdict_lists_models_removed_from_config(store):
    y = store.make_labels()
    part = store.make_part(y, store.make_scores(y, 0.9))
    store.record_run(
        store.publish_parts(part, "old"), store.publish_parts(part, "old", "yesterday")
    )

    reason = store.evaluate_gate(AGAINST_BEST, store.publish_parts(part, "new")).reason

    assert "model old on dataset d" in reason
    assert "dataset yesterday" in reason


@pytest.mark.parametrize("gate_fields", [{"at_least": 0.5}, {"against": "best", "margin": 0}])
def test_undefined_metric_stops_the_run(store, gate_fields):
    version = store.publish_scores(np.zeros(50, int), store.rng.random(50))
    verdict = store.evaluate_gate(
        GateConfig(metric="roc_auc", inconclusive="pass", **gate_fields), version
    )
    assert verdict.stops
    assert "not defined" in verdict.reason


def test_failed_or_missing_baseline_stops_the_run(store):
    store.evaluation = EvaluationConfig(baseline="champion")
    y = store.make_labels()
    version = store.publish_with_auc(y, 0.9)
    assert store.evaluate_gate(AGAINST_BASELINE, version).stops
    assert store.evaluate_gate(
        AGAINST_BASELINE, version, ModelResult("d", "champion", None, "no file")
    ).stops
    baseline = store.publish_with_auc(y, 0.7, "champion")
    verdict = store.evaluate_gate(AGAINST_BASELINE, version, baseline)
    assert (verdict.model, verdict.verdict) == ("net", "pass")
    assert verdict.reason.startswith("net is better than champion by")


def test_slice_gate_skips_datasets_without_slice_and_stops_if_none_has_it(store):
    y = store.make_labels()
    slices = {"site": Categorical(np.arange(400) % 2, ("north", "south"))}
    sliced_version = store.publish_scores(y, store.make_scores(y, 0.9), slices=slices)
    unsliced_version = store.publish_with_auc(y, 0.9, dataset="other")
    gate = GateConfig(metric="roc_auc", slice="site=north", at_least=0.7)
    assert store.evaluate_gate(gate, sliced_version, unsliced_version).verdict == "pass"
    assert store.evaluate_gate(replace(gate, slice="site=nroth"), sliced_version).stops


def test_leaking_model_is_gated_on_unseen_rows(store):
    y = store.make_labels(2000)
    seen_mask = np.arange(2000) < 1800
    north_mask = np.arange(2000) % 2 == 0
    slices = {
        "leak": Categorical(-seen_mask.astype(np.int8), ("unseen",)),
        "site": Categorical(1 - north_mask, ("north", "south")),
    }
    scores = np.where(seen_mask, y, store.make_scores(y, 0.43))
    leak_free_scores = store.make_scores(y, 0.85)
    leaking_version = store.publish_scores(y, scores, slices=slices)
    assert leaking_version.get_headline_estimate("roc_auc").value > 0.99

    for slice_name, row_mask in [(None, ~seen_mask), ("site=north", ~seen_mask & north_mask)]:
        verdict = store.evaluate_gate(
            GateConfig(metric="roc_auc", slice=slice_name, at_least=0.9), leaking_version
        )
        assert verdict.verdict == "fail"
        assert verdict.estimate.value == pytest.approx(roc_auc_score(y[row_mask], scores[row_mask]))
    # The value that a leak inflated must not fail the version that removes the leak.
    leak_free_version = store.publish_scores(y, leak_free_scores)
    assert store.evaluate_gate(AGAINST_BEST, leak_free_version).verdict == "pass"
    store.evaluation = EvaluationConfig(baseline="base")
    baseline = store.publish_parts(store.make_part(y, leak_free_scores, slices=slices), "base")
    assert store.evaluate_gate(AGAINST_BASELINE, leaking_version, baseline).verdict == "fail"


def test_series_is_gated_on_newest_member(store):
    y = store.make_labels()
    scores = {"f3a9": store.make_scores(y, 0.95), "b71c": store.make_scores(y, 0.6)}
    scores["a000"] = store.make_scores(y, 0.62)

    def publish_members(*names):
        return [
            store.publish_parts(store.make_part(y, scores[name]), f"run-{name}", series="run")
            for name in names
        ]

    assert store.evaluate_gate(AGAINST_BEST, *publish_members("f3a9")).verdict == "skipped"
    for confidence in (0.95, 0.95, 0.9):  # A changed setting gives every member a new version.
        store.evaluation = EvaluationConfig(confidence=confidence)
        verdict = store.evaluate_gate(AGAINST_BEST, *publish_members("b71c", "f3a9"))
        assert (verdict.model, verdict.verdict) == ("run-b71c", "fail")
        assert verdict.reason.startswith("run-b71c is worse than run-f3a9 by")

    log_commands.run_accept(store.make_cli_options(model="run"))
    store.evaluation = EvaluationConfig(confidence=0.99)
    assert not store.evaluate_gate(AGAINST_BEST, *publish_members("b71c", "f3a9")).stops
    verdict = store.evaluate_gate(AGAINST_BEST, *publish_members("a000", "b71c", "f3a9"))
    assert (verdict.model, verdict.against.model) == ("run-a000", "run-b71c")


def test_grid_is_gated_on_chosen_member_or_on_every_member(store):
    y = store.make_labels()
    members = [
        store.publish_with_auc(y, auc, f"g-depth={depth}", series="g")
        for depth, auc in enumerate([0.6, 0.9, 0.7])
    ]
    verdicts = store.record_run(*members, gates=[AGAINST_BEST], is_grid=True).verdicts
    assert [verdict.verdict for verdict in verdicts] == ["skipped"] * 3

    store.evaluation = EvaluationConfig(choose_on="d")
    limit_gate = GateConfig(metric="roc_auc", model="g", at_least=0.8)
    verdict = store.evaluate_gate(limit_gate, *members, is_grid=True)
    assert (verdict.model, verdict.verdict) == ("g-depth=1", "pass")
    members[1] = store.publish_with_auc(y, 0.5, "g-depth=1", series="g")
    verdict = store.evaluate_gate(AGAINST_BEST, *members, is_grid=True)
    assert (verdict.model, verdict.against.model, verdict.stops) == ("g-depth=2", "g-depth=1", True)


def test_file_pattern_with_choose_on_is_gated_on_chosen_checkpoint(store):
    store.evaluation = EvaluationConfig(choose_on="d")
    y = store.make_labels()

    def publish_epochs(*aucs):
        return [
            store.publish_with_auc(y, auc, f"net-{epoch}", series="net")
            for epoch, auc in enumerate(aucs)
        ]

    overfitted = store.evaluate_gate(AGAINST_BEST, *publish_epochs(0.7, 0.93, 0.6))
    assert (overfitted.model, overfitted.verdict) == ("net-1", "skipped")
    retrained = store.evaluate_gate(AGAINST_BEST, *publish_epochs(0.75, 0.6, 0.55))
    assert (retrained.model, retrained.against.model, retrained.stops) == ("net-0", "net-1", True)


def test_significance_level_is_corrected_for_number_of_references(store):
    y = store.make_labels(600)
    gate = replace(AGAINST_BEST, margin=0)
    reference = store.publish_scores(y, store.make_scores(y, 0.8))
    reference_auc = reference.get_headline_estimate("roc_auc").value
    scores = store.make_scores(y, 0.8)
    # Lower the positives' scores until a single test is just significant.
    while True:
        candidate = store.publish_parts(store.make_part(y, scores), "try")
        p_value = run_paired_test(candidate, reference).differences["roc_auc"].p_value
        if p_value <= 0.04 and candidate.get_headline_estimate("roc_auc").value <= reference_auc:
            break
        scores = scores * np.where(y, 0.98, 1)
    store.record_run(reference)
    version = store.publish_scores(y, scores)
    assert store.evaluate_gate(gate, version).verdict == "fail"

    for _ in range(19):
        store.record_run(store.publish_with_auc(y, 0.6))
    assert store.evaluate_gate(gate, version).verdict == "inconclusive"


def compute_cost(y, scores):
    return float(np.mean(np.abs(y - scores[:, 1])))


def test_gate_handles_lower_is_better_metrics(store):
    user_metrics = {"cost": UserMetric(compute_cost, "lower")}
    store.evaluation = EvaluationConfig(metrics=user_metrics, resamples=100)
    y = store.make_labels()
    good_scores = store.make_scores(y, 0.95)
    bad_scores = store.make_scores(y, 0.6)
    gates = [replace(AGAINST_BEST, metric=metric) for metric in ("brier", "cost")]
    store.record_run(store.publish_scores(y, good_scores), gates=gates)

    summary = store.record_run(store.publish_scores(y, bad_scores), gates=gates)

    brier_verdict, cost_verdict = summary.verdicts
    assert (brier_verdict.verdict, cost_verdict.verdict) == ("fail", "fail")
    expected_brier = brier_score_loss(y, bad_scores) - brier_score_loss(y, good_scores)
    expected_cost = np.abs(y - bad_scores).mean() - np.abs(y - good_scores).mean()
    assert brier_verdict.estimate.value == pytest.approx(expected_brier)
    assert cost_verdict.estimate.value == pytest.approx(expected_cost)
    summary = store.record_run(store.publish_with_auc(y, 0.9999), gates=gates)
    assert {verdict.verdict for verdict in summary.verdicts} == {"pass"}


def test_stored_summary_keeps_comparisons_of_user_metric(store):
    store.evaluation = EvaluationConfig(
        metrics={"cost": UserMetric(compute_cost, "lower")},
        resamples=100,
        operating_points=(OperatingPoint(sensitivity=0.9),),
    )
    y = store.make_labels()
    run_summary = store.record_run(*(store.publish_with_auc(y, 0.8, name) for name in "ab"))

    stored_summary = load_run_summary(store.repository, store.cache_directory)

    assert "cost" in {comparison.metric for comparison in stored_summary.comparisons}
    assert stored_summary.comparisons == run_summary.comparisons


def test_weighted_folds_are_paired_after_a_new_row_reshuffles_them(store):
    y = store.make_labels(601)
    weights = store.rng.uniform(1, 3, 601)
    scores_by_row_count = {600: store.make_scores(y, 0.93), 601: store.make_scores(y, 0.55)}
    mean_aucs = {}
    for row_count, scores in scores_by_row_count.items():
        parts = []
        fold_aucs = []
        for fold_index, indices in enumerate(np.array_split(store.rng.permutation(row_count), 3)):
            part_fields = {"weights": weights[indices], "rows": indices, "cases": indices}
            part_id = PartId(str(fold_index))
            parts.append(store.make_part(y[indices], scores[indices], id=part_id, **part_fields))
            shared = indices[indices < 600]
            fold_aucs.append(
                roc_auc_score(y[shared], scores[shared], sample_weight=weights[shared])
            )
        verdict = store.evaluate_gate(AGAINST_BEST, store.publish_parts(parts))
        mean_aucs[row_count] = np.mean(fold_aucs)

    assert verdict.verdict == "fail"
    assert verdict.estimate.value == pytest.approx(mean_aucs[601] - mean_aucs[600])
    assert "600 cases" in verdict.reason


def test_damaged_reference_stops_the_run_with_prune_hint(store):
    y = store.make_labels()
    reference, version = (store.publish_with_auc(y, 0.9) for _ in range(2))
    store.record_run(reference)
    (reference.path / "scores.npy").write_bytes(b"")
    verdict = store.evaluate_gate(AGAINST_BEST, version)
    assert verdict.stops
    assert f"rocflow prune {reference.name}" in verdict.reason


def test_versions_are_paired_after_a_class_was_added(store):
    y = np.r_[store.make_labels(), np.full(50, 2)]
    old_scores = store.make_scores(y[:400], 0.95)
    new_scores = np.eye(3)[y] / 2 + store.rng.normal(size=(450, 3))
    layout = ScoreLayout(("0", "1", "2"), (0, 1, 2), None, "scores", None)
    store.record_run(store.publish_scores(y[:400], old_scores))

    gate = replace(AGAINST_BEST, class_="1")
    verdict = store.evaluate_gate(gate, store.publish_scores(y, new_scores, layout=layout))

    expected = roc_auc_score(y[:400], new_scores[:400, 1]) - roc_auc_score(y[:400], old_scores)
    assert (verdict.verdict, verdict.estimate.value) == ("fail", pytest.approx(expected))


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_rows_with_corrupted_inputs_are_not_excluded_from_comparison(store, is_shuffled):
    y = store.make_labels(1000)
    cases = np.arange(1000)
    scores = store.make_scores(y, 0.95)
    corrupted_mask = cases % 5 < 2
    store.evaluate_gate(AGAINST_BEST, store.publish_scores(y, scores, cases=cases))
    scores = np.where(corrupted_mask, store.rng.random(1000), scores)
    cases = cases + 1000 * corrupted_mask
    if is_shuffled:
        y, scores, cases, _ = shuffle_rows(y, scores, cases)

    verdict = store.evaluate_gate(AGAINST_BEST, store.publish_scores(y, scores, cases=cases))

    assert verdict.verdict == "fail"
    assert "the data may be the cause" in verdict.reason
    assert ("unpaired" in verdict.reason) == is_shuffled


def test_overlapping_window_is_paired_on_shared_cases(store):
    y = np.arange(1200) % 2  # The labels also agree by row index, which must not be preferred.
    scores = store.make_scores(y, 0.9)
    for row_indices in (np.arange(1000), np.arange(200, 1200)):
        verdict = store.evaluate_gate(
            AGAINST_BEST,
            store.publish_scores(y[row_indices], scores[row_indices], cases=row_indices),
        )
    assert (verdict.verdict, verdict.estimate.value) == ("pass", 0)
    assert "the 800 cases" in verdict.reason


def test_lower_direction_scores_are_paired_after_positive_class_changes(store):
    y = store.make_labels()
    scores = -store.make_scores(y, 0.9)
    layout = ScoreLayout(("0", "1"), (None, 0), 1, "scores", None, "lower")
    reference = store.publish_scores(y, scores, layout=layout)
    flipped_layout = replace(layout, columns=(0, None), positive=0, direction="higher")

    test = run_paired_test(store.publish_scores(y, scores, layout=flipped_layout), reference)

    assert test.differences["roc_auc"].value == pytest.approx(0, abs=1e-12)
