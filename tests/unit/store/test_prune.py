"""The versions that `rocflow prune` retains, and the disk space that it reports."""

import re

import numpy as np
import pytest

from rocflow.cli import log_commands, prune, verify
from rocflow.config.schema import EvaluationConfig, GateConfig
from rocflow.store import log_file

AGAINST_BEST = GateConfig(metric="roc_auc", against="best", margin=0.01)


def prune_versions(store, keep_count):
    """Run `rocflow prune --keep`, verify the store, and return the remaining versions' keys."""
    prune.run_prune(store.make_cli_options(keep=keep_count, versions=[], yes=True))
    verify.run_verify(store.make_cli_options())
    return {version.key for version in store.repository.list_versions()}


def test_prune_retains_input_versions_and_best_by_logged_criteria(store, tmp_path, monkeypatch):
    y = store.make_labels()
    scores = [store.make_scores(y, auc) for auc in (0.6, 0.61, 0.9, 0.99, 0.62, 0.63)]
    scores[3] = 0.5 + scores[3] / 100  # the best AUC, with a poor Brier score
    source, unused, calibrated, ranked, named_in_config, latest = (
        store.publish_scores(y, model_scores) for model_scores in scores
    )
    for version in (source, unused, calibrated, ranked, named_in_config):
        store.record_run(version)
    gate = GateConfig(metric="brier", at_most=0.01)
    store.record_run(latest, gates=[gate], input_paths=[source.path / "rows.npy"])
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    config_path = tmp_path / "elsewhere/config.yaml"
    config_path.write_text(f"datasets: {{d: {{split: {{rows: {named_in_config.path}/rows.npy}}}}}}")

    assert prune_versions(store, 0) == {
        version.key for version in (source, calibrated, ranked, named_in_config, latest)
    }
    config_path.unlink()
    assert prune_versions(store, 0) == {
        version.key for version in (source, calibrated, ranked, latest)
    }


def test_newest_versions_follow_log_order_not_timestamps(store, monkeypatch):
    y = store.make_labels()
    versions = [store.publish_with_auc(y, auc) for auc in (0.99, 0.6, 0.7, 0.8)]
    for year, version in zip((2030, 2029, 2028, 2027), versions, strict=True):
        monkeypatch.setattr(
            log_file, "get_timestamp", lambda year=year: f"{year}-01-01T00:00:00+00:00"
        )
        store.record_run(version)
    assert prune_versions(store, 2) == {versions[0].key, versions[2].key, versions[3].key}


@pytest.mark.parametrize("gate_fields", [{"at_least": 0.5}, {"against": "best", "margin": 0.5}])
def test_passing_a_gate_does_not_retain_a_version(store, gate_fields):
    y = store.make_labels()
    versions = [store.publish_with_auc(y, auc) for auc in (0.95, 0.8, 0.8, 0.8)]
    for version in versions:
        assert not store.evaluate_gate(GateConfig(metric="roc_auc", **gate_fields), version).stops

    assert prune_versions(store, 1) == {versions[0].key, versions[-1].key}


def test_pruning_changes_no_verdict(store):
    y = store.make_labels()
    versions = [store.publish_with_auc(y, auc) for auc in (0.99, 0.7, 0.9, 0.55, 0.6)]
    for index, version in enumerate(versions):
        verdict_before = store.evaluate_gate(AGAINST_BEST, version)
        if index == 1:
            log_commands.run_accept(store.make_cli_options(model="net"))

    assert prune_versions(store, 0) == {version.key for version in versions} - {versions[3].key}
    verdict_after = store.evaluate_gate(AGAINST_BEST, versions[-1])
    assert (verdict_after.verdict, verdict_after.against) == ("fail", verdict_before.against)


def test_hard_linked_file_is_freed_only_with_its_last_version(store, capsys):
    y = store.make_labels(200_000)
    part = store.make_part(y, store.make_scores(y, 0.8))
    first = store.publish_parts(part)
    store.evaluation = EvaluationConfig(confidence=0.9)
    second = store.publish_parts(part)
    store.record_run(second)

    def get_freed_sizes_mb(*names, yes=False):
        prune.run_prune(store.make_cli_options(keep=None, versions=names, yes=yes))
        return list(map(float, re.findall(r"@\w+ +([\d.]+) MB", capsys.readouterr().out)))

    unshared_size_mb, shared_size_mb = get_freed_sizes_mb(first.name, second.name)
    assert unshared_size_mb < 0.5 < 2.5 < shared_size_mb
    get_freed_sizes_mb(first.name, yes=True)
    assert not first.path.exists()
    np.testing.assert_array_equal(
        store.repository.open_version(second.path).load_parts()[0].scores, part.scores
    )
