"""Tests of the keys for tables, folds, seeds, grids and ensembles, from YAML and from Python."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from rocflow import InputError
from rocflow.config.grids import expand_grid
from rocflow.config.load import load_config, parse_config, parse_keywords, read_config
from rocflow.config.paths import list_literal_paths

EXPERIMENT_CONFIG = """\
datasets:
  cv:
    table: t.csv
    y: ill
    unknown: [-1, blank]
    split: {folds: 5, seed: 1}
  test:
    table: {file: test.csv, id: case}
    x: {images: photos, column: path}
    y: labels.npy
    split: {by: day, from: 2024-01-01}
models:
  trees: {estimator: "own.py:Trees", grid: {depth: [2, 4]}, seeds: 3}
  net: {file: "net{fold}.pt", network: "nets.py:Net", meta: net.yaml}
  marker: {scores: crp, direction: lower}
  epochs: {scores: "epoch*.npy", datasets: test}
  both: {ensemble: [net, trees-depth=2]}
evaluation:
  choose_on: cv
  metrics: {cost: {function: "cost.py:cost", better: lower}, gain: "cost.py:gain"}
  rank_by: cost
gates:
  - {metric: gain, model: epochs-3, at_least: 0}
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_config_text(config_text):
    Path("config.yaml").write_text(config_text)
    return load_config(Path("config.yaml"))


def test_yaml_and_dictionary_give_equal_configs():
    config = load_config_text(EXPERIMENT_CONFIG)
    assert (
        config
        == parse_config(read_config("config.yaml"))
        == parse_config(yaml.safe_load(EXPERIMENT_CONFIG))
    )
    assert config.models["trees"].seeds == (0, 1, 2)
    assert config.datasets["cv"].unknown == ("-1", "blank")


def test_literal_paths_exclude_columns_patterns_and_placeholders():
    expected_paths = "t.csv test.csv photos labels.npy own.py nets.py net.yaml cost.py"
    assert sorted(map(str, list_literal_paths(load_config_text(EXPERIMENT_CONFIG)))) == sorted(
        expected_paths.split()
    )


@pytest.mark.parametrize(
    ("original", "replacement", "expected_text"),
    [
        ('"net{fold}.pt"', "net{fold}.pt", "Put quotes"),
        ('"net{fold}.pt"', "{fold}", "models.net.file: YAML parses this placeholder as a mapping"),
        (
            "seeds: 3",
            "seeds: 3, params: {state: {seed}}",
            "params.state: YAML parses this placeholder as a mapping",
        ),
        ('"net{fold}.pt"', "net.pt", 'dataset "cv" has folds'),
        ("seed: 1}", "seed: 1, repeats: 2}", "repeats its folds"),
        ("folds: 5, seed: 1", "folds: 5", "`seed` is missing"),
        ("folds: 5", "folds: 1", "at least 2 folds"),
        ("folds: 5", "folds: site", "`seed` does not apply when `folds` is an array"),
        (
            "folds: 5",
            "folds: 5, validation: 0.1",
            "`validation` and `folds` are mutually exclusive",
        ),
        ("y: ill", "y: ill\n    groups: patient", "requires `split.by_group`"),
        ("y: ill", "y: ill\n    aggregate: max", "requires the dataset's `groups`"),
        ("y: ill", "y: {column: ill, bins: 3}", "only to slices"),
        ("    table: t.csv\n    y: ill", "    y: [a, b]", "the dataset's `table`"),
        ("    y: labels.npy\n", "", "`y` is missing"),
        ("from: 2024-01-01", "last: 3 months", "such as 7d"),
        ("from: 2024-01-01", "from: 1, is: 2", "exactly one of `is`, `from` and `last`"),
        ("seeds: 3", "seeds: [1, 1]", "each once"),
        ("seeds: 3", "seeds: 3, params: {random_state: 1}", "Remove the `random_state` parameter"),
        ("direction: lower", "seeds: 2", "the seeds are unused"),
        ("direction: lower", "grid: {a: [1]}", "does not apply"),
        ("seeds: 3", "params: {depth: 1}", "also in `params`"),
        ("[2, 4]", "[2, 4, 2]", "twice"),
        ("[2, 4]", "[]", "0 combinations"),
        ("meta: net.yaml", "preprocess: tabular", "only for an estimator"),
        ("meta: net.yaml", "preprocess: {resze: 3}", "did you mean resize"),
        ("meta: net.yaml", "preprocess: {resize: [1, 2, 3]}", "preprocess.resize"),
        ("trees-depth=2", "trees-depth=3", "did you mean trees-depth="),
        ("trees-depth=2", "trees", "is a series"),
        ("trees-depth=2", "nothing", 'no model "nothing"'),
        ("trees-depth=2", "both", "contains itself"),
        ("trees-depth=2", "epochs-1", 'not evaluated on "cv"'),
        ("model: epochs-3", "model: marker-3", 'no model "marker-3"'),
        ("choose_on: cv", "choose_on: val", 'no dataset "val"'),
        ("rank_by: cost", "rank_by: costs", "did you mean cost"),
        ("rank_by: cost", "rank_by: calibration_slope", "neither higher nor lower"),
        ("metric: gain", "metric: gain, class: a", "one value for all classes"),
        ("metric: gain", "metric: calibration_error", "no confidence interval"),
        ("metric: gain", "metric: partial_auc", "max_fpr"),
    ],
)
def test_invalid_config_reports_a_single_issue(original, replacement, expected_text):
    assert original in EXPERIMENT_CONFIG
    with pytest.raises(InputError) as error_info:
        load_config_text(EXPERIMENT_CONFIG.replace(original, replacement))
    assert expected_text in str(error_info.value)
    assert str(error_info.value).startswith("config.yaml, line")


def test_grid_member_names_encode_parameter_values():
    def expand_members(grid):
        config = load_config_text(
            EXPERIMENT_CONFIG.replace("{depth: [2, 4]}", grid).replace("trees-depth=2", "marker")
        )
        return expand_grid("trees", config.models["trees"])

    assert expand_members("{depth: [2, null], rate: 1e-3}") == {
        "trees-depth=2,rate=0.001": {"depth": 2, "rate": 0.001},
        "trees-depth=null,rate=0.001": {"depth": None, "rate": 0.001},
    }
    assert list(expand_members("{layers: [[8, 4], [8]]}")) == ["trees-layers=8_4", "trees-layers=8"]
    assert list(expand_members("{start: [a/w.pt, b/w.pt]}")) == [
        "trees-start=option0",
        "trees-start=option1",
    ]


def test_keywords_are_validated_by_config_schema():
    keywords = parse_keywords(
        {"classes": np.arange(2), "positive": True, "threshold": {1.0: np.float32(0.5)}}
        | {"metrics": {"most": max}, "confidence": None}
    )
    assert (keywords.classes, keywords.positive, keywords.threshold) == (
        ("0", "1"),
        "True",
        {"1": 0.5},
    )
    assert (keywords.metrics["most"].function, keywords.confidence) == (max, 0.95)
    for invalid_keywords, expected_text in [
        ({"classes": {"a", "b"}}, "no order"),
        ({"threshold": True}, "threshold: expected a number"),
        ({"confidence": 95}, "such as 0.95"),
        ({"direction": "down"}, "'higher' or 'lower'"),
        ({"postive": None}, "did you mean positive"),
    ]:
        with pytest.raises(InputError, match=expected_text):
            parse_keywords(invalid_keywords)


def test_call_without_keywords_does_not_import_pydantic():
    code = "import rocflow, sys; rocflow.roc_auc([0, 1], [0.2, 0.7]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pydantic", "pandas", "sklearn"} & set(modules)


def test_single_model_ensemble_requires_several_parts():
    def build_config(model_file):
        dataset = {"x": "x.npy", "y": "y.npy", "split": "none"}
        models = {"net": {"file": model_file}, "mean": {"ensemble": ["net"]}}
        return parse_config({"datasets": {"d": dataset}, "models": models})

    assert build_config("fold{fold}.pt").models["mean"].ensemble == ("net",)
    with pytest.raises(InputError, match="at least two models"):
        build_config("net.pt")
