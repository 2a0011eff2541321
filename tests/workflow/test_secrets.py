"""Secrets in the config appear in no output, and the cache that holds them is private."""

import stat

import numpy as np
import pandas as pd
import pytest

from rocflow.bundle import CACHE_DIRECTORY
from rocflow.workflow.execution.task_cache import save_pickle

MODEL_SOURCE = """
def load(dsn, login, db_pw, fails=False):
    print("connecting to", dsn)
    if fails:
        raise RuntimeError(f"{login} rejected {db_pw}")
    return lambda x: x
"""
PARAMS = {"dsn": "ann:hunter2@db/x", "login": "scott/hunter3@orcl", "db_pw": "hunter4"}


def test_secrets_appear_only_in_private_cache_and_where_filter_is_not_redacted(project):
    labels = np.arange(200) % 2
    signal = np.random.default_rng(0).normal(labels)
    quality = np.where(np.arange(200) < 160, "good", "poor")
    table = pd.DataFrame({"y": labels, "signal": signal, "qc_pass": quality})
    table.to_csv(project / "table.csv", index=False)
    (project / "model.py").write_text(MODEL_SOURCE)
    model = {"function": "model.py:load", "params": PARAMS, "depends": []}
    dataset = {"table": "table.csv", "x": "signal", "y": "y", "split": "none"}
    dataset["where"] = {"qc_pass": "good"}
    models = {"m": model, "broken": model | {"params": PARAMS | {"fails": True}}}
    project.set_config(datasets={"d": dataset}, models=models)
    (project / CACHE_DIRECTORY).mkdir(mode=0o755)
    project.command_prefix = ["sh", "-c", 'umask 022; exec "$@"', "sh"]

    output = project.run_workflow(expect_success=False).text
    project.run_cli("paper", "paper")

    assert "rejected ***" in output and "hunter" not in output
    files = [path for path in project.directory.rglob("*") if path.is_file()]
    with_secrets = [path for path in files if b"hunter" in path.read_bytes()]
    locations = {path.relative_to(project.directory).parts[0] for path in with_secrets}
    assert locations == {"config.yaml", CACHE_DIRECTORY.name}
    assert stat.S_IMODE((project / CACHE_DIRECTORY).stat().st_mode) & 0o777 == 0o700
    assert project.read_manifest()["ingredients"]["split"]["where"] == {"qc_pass": ["good"]}
    assert "in which qc_pass was good were used" in (project / "paper/methods.md").read_text()


@pytest.mark.parametrize(("mode", "expected"), [(0o755, 0o700), (0o2775, 0o2770)])
def test_cache_is_accessible_only_to_group_with_write_permission(
    tmp_path, monkeypatch, mode, expected
):
    monkeypatch.chdir(tmp_path)
    CACHE_DIRECTORY.mkdir()
    CACHE_DIRECTORY.chmod(mode)
    save_pickle(CACHE_DIRECTORY / "value.pkl", PARAMS)
    assert stat.S_IMODE(CACHE_DIRECTORY.stat().st_mode) == expected
    assert not (CACHE_DIRECTORY / "value.pkl").stat().st_mode & stat.S_IRWXO
