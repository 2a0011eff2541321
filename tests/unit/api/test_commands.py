"""Tests the commands that read stored results, `rocflow init`, and the terminal summary."""

import io
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import yaml

import rocflow
from project import FIXTURES
from rocflow.config.load import parse_config


def find_version_ids(text):
    return re.findall(r"\b[0-9a-f]{12}\b", text)


@pytest.fixture
def sweep_versions(log_scores):
    """The version ids of three logged steps with different `meta`."""
    metas = [
        {"lr": 0.01, "optimizer": {"name": "adam"}, "batch": 64, "shuffle": True},
        {"lr": 0.1, "optimizer": {"name": "adam"}, "batch": 64, "shuffle": False},
        {"lr": 0.01, "optimizer": {"name": "=sgd"}, "batch": 64, "layers": [8, 4]},
    ]
    return [log_scores(3 - step, step=step, meta=meta).version for step, meta in enumerate(metas)]


def test_history_shows_the_columns_that_differ(sweep_versions, run_command, log_scores):
    log_scores(1, model="other")
    listing = run_command("history", "val/net")
    assert find_version_ids(listing) == sweep_versions[::-1]
    assert "meta.lr" in listing and "meta.optimizer.name" in listing and "batch" not in listing
    assert find_version_ids(run_command("history", "net-1")) == [sweep_versions[1]]
    assert "did you mean net" in run_command("history", "nett", expect_success=False)


@pytest.mark.parametrize(
    ("conditions", "expected_steps"),
    [
        (["lr=1e-2"], [2, 0]),
        (["meta.lr=0.01", "optimizer.name=adam"], [0]),
        (["lr=0.1", "lr=0.01"], [2, 1, 0]),
        (["shuffle=False"], [1]),
        (["layers=[8,4]", "optimizer.name==sgd"], [2]),
        (["batch=64.0", "lr=5"], []),
    ],
)
def test_history_where_filters_by_meta(sweep_versions, run_command, conditions, expected_steps):
    listing = run_command("history", *(f"--where={condition}" for condition in conditions))
    assert find_version_ids(listing) == [sweep_versions[step] for step in expected_steps]


def test_history_where_matches_a_float32_value(working_directory, run_command):
    rocflow.log([0, 1], [0.2, 0.7], dataset="d", model="m", meta={"lr": np.float32(0.01)})
    assert "d/m" in run_command("history", "--where", "lr=0.01")


def test_history_where_rejects_unknown_key_and_invalid_syntax(sweep_versions, run_command):
    assert "did you mean batch" in run_command(
        "history", "--where", "bacth=64", expect_success=False
    )
    assert "KEY=VALUE" in run_command("history", "--where", "lr", expect_success=False)


def test_history_csv_has_all_columns_and_escapes_formulas(sweep_versions, run_command):
    run_command("note", "net-1", "@boss: diverged")
    table = pd.read_csv(io.StringIO(run_command("history", "--csv")), dtype={"version": str})
    frame = rocflow.load().history
    assert list(table) == list(frame)
    assert list(table.roc_auc[::-1]) == pytest.approx(list(frame.roc_auc))
    assert list(table["meta.batch"]) == [64] * 3
    assert table["meta.optimizer.name"][0] == "'=sgd"
    assert table.notes[1] == "'@boss: diverged"


def test_note_is_displayed_and_creates_no_version(sweep_versions, run_command):
    run_command("note", f"net-0@{sweep_versions[0][:5]}", "warm start\x1b[2J\nfrom March")
    assert list(rocflow.load().history.version) == sweep_versions
    assert re.search(f"{sweep_versions[0]}.*warm start.\\[2J from March", run_command("history"))
    assert (
        "\x1b" not in (diff_output := run_command("diff", "net-0", "net-1"))
        and "warm start" in diff_output
    )
    assert "empty" in run_command("note", "net-0", " ", expect_success=False)
    assert "Specify one of net-0, net-1" in run_command("note", "net", "text", expect_success=False)


def test_diff_shows_changed_meta_and_paired_test(sweep_versions, run_command, working_directory):
    text = run_command("diff", "net-0", "net-1")
    scores = {
        n: np.load(working_directory / f"results/val/net-{n}/latest/scores.npy") for n in (1, 0)
    }
    expected = rocflow.compare(np.arange(300) % 3 == 0, scores).iloc[0]
    assert re.search(r"meta.lr +0.01 +0.1\n", text) and "batch" not in text
    assert "Paired test on the same 300 rows" in text
    assert f"{expected.difference:+.4f} [{expected.low:+.4f}, {expected.high:+.4f}]" in text
    assert "matches no stored" in run_command("diff", "net-0@zz", "net-1", expect_success=False)


def test_diff_handles_different_rows_and_folds(log_scores, run_command):
    log_scores(1, rows=slice(250))
    log_scores(2, folds=np.arange(300) % 5)
    text = run_command("diff", "net@previous", "net")
    assert "300 rows, 5 folds" in text and "the 250 rows that both have" in text
    old_auc = log_scores(1).headline.value["roc_auc"]
    new_auc = log_scores(4, rows=slice(1, 200)).headline.value["roc_auc"]
    text = run_command("diff", "net@previous", "net")
    assert re.search(rf"Unpaired test.*\n.*\n +roc_auc +{new_auc - old_auc:+.4f} \[", text)


def test_format_1_is_listed_and_compared_with_a_new_version(working_directory, run_command):
    shutil.copytree(FIXTURES / "results-format-1", working_directory / "results")
    assert run_command("history").count("first version") == 2
    assert "Paired test on the same 60 rows" in run_command("diff", "m@previous", "m")
    y, scores = (np.load(f"results/d/m/latest/{name}.npy") for name in ("labels", "scores"))
    rocflow.log(y, scores**2, dataset="d", model="new")
    assert re.search(r"rocflow +format +1 +3\n", run_command("diff", "m", "new"))


def test_report_and_paper_need_no_config(
    sweep_versions, log_scores, run_command, working_directory
):
    log_scores(1, model="crossed", folds=np.arange(300) % 5)
    text = run_command("report")
    summary = pd.read_csv("results/summary.csv").set_index("model")
    assert list(summary.index) == ["net-0", "net-1", "net-2", "crossed"]
    assert "net-2" in (working_directory / "results/report.html").read_text()
    assert "val: 300 rows, positive class 1 (100 rows)" in text
    row = rocflow.load().get("crossed").headline.loc["roc_auc"]
    cells_pattern = rf"{row.value:.3f} \[{row.low:.3f}, {row.high:.3f}\] +{row.sd:.3f} +5 "
    assert re.search(rf"crossed +\w+ +{cells_pattern}", text)
    assert re.search(r"net-0 .* no\n", text) and not summary.could_be_best["net-0"]
    assert f"{summary.selection_low[summary.roc_auc.idxmax()]:.3f}" in text
    run_command("paper", "paper")
    assert list((working_directory / "paper").rglob("methods.md"))


def test_report_shows_row_count_and_positive_class_where_models_differ(log_scores, run_command):
    log_scores(1, model="all")
    log_scores(1, model="some", rows=slice(90), positive=0)
    text = run_command("report")
    assert "val: 300 rows, positive class 1 (100 rows)" in text
    assert re.search(r"all .*\] +300 +1 ", text) and re.search(r"some .*\] +90 +0 ", text)


def test_report_lists_forty_models_in_under_80_lines(log_scores, run_command):
    for index in range(40):
        log_scores(index / 10, model=f"model-{index}", rows=slice(60), threshold=0.99 - index / 1e4)
    lines = run_command("report").splitlines()
    assert len(lines) < 80
    assert all(any(line.startswith(f"  model-{n} ") for line in lines) for n in range(40))
    assert "  and 29 more in comparison.csv" in lines


@pytest.mark.parametrize(
    ("options", "dataset"),
    [
        ("--table t.csv --y outcome", {"table": "../t.csv", "y": "outcome"}),
        ("--images photos --model m.keras", {"x": {"images": "../photos"}}),
        ("--x t.csv --y t.csv --model m.keras t.csv", {"x": "../t.csv", "y": "../t.csv"}),
    ],
)
def test_init_config_is_valid_with_each_suggested_split(
    working_directory, run_command, options, dataset
):
    (working_directory / "photos").mkdir()
    (working_directory / "t.csv").touch()
    (working_directory / "m.keras").touch()
    run_command("init", "study", *options.split())
    text = (working_directory / "study/config.yaml").read_text()
    assert list(yaml.safe_load(text)["datasets"].values()) == [dataset]
    splits = re.findall("# (split: .*)", text)
    assert len(splits) > 1
    for split in splits:
        edited_config = text.replace(f"# {split}", split).replace("# preprocess", "preprocess")
        assert parse_config(yaml.safe_load(edited_config)).models


def test_init_suggests_positive_unknown_and_exclude_for_a_table(working_directory, run_command):
    (working_directory / "ward.csv").write_text(
        "case,age,fate\np1,50,well\np2,50,\np3,61,ill\np4,70,ill\n"
    )
    run_command("init", "--table", "ward.csv", "--y", "fate")
    text = re.sub("# (positive|unknown)", r"\1", (working_directory / "config.yaml").read_text())
    keys = {"y": "fate", "positive": "well", "unknown": "blank", "exclude": ["case"]}
    assert yaml.safe_load(text)["datasets"] == {"ward": {"table": "ward.csv", **keys}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--table t.csv", "labels are missing"),
        ("--y y.npy", "models are missing"),
        ("--y y.npy --model m.keras", "needs inputs"),
        ("--table t.csv --y a", "t.csv does not exist"),
    ],
)
def test_init_reports_missing_options_and_writes_nothing(
    working_directory, run_command, options, message
):
    assert message in run_command("init", *options.split(), expect_success=False)
    assert not list(working_directory.iterdir())
