"""Tests of YAML parsing and of the validation errors of a minimal config."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from rocflow import InputError
from rocflow.config.document import MAX_CONFIG_BYTES, read_document
from rocflow.config.load import load_config, load_store_config

MINIMAL_CONFIG = """\
datasets:
  d:
    x: x.npy
    y: y.npy
    split: {validation: 0.1, seed: 666}
models:
  m:
    scores: y.npy
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("x", "y", "我的 数据"):
        np.save(f"{name}.npy", [0, 1])


def load_config_text(config_text, encoding="utf-8"):
    Path("config.yaml").write_bytes(config_text.encode(encoding))
    return load_config(Path("config.yaml"))


def get_load_error(config_text, encoding="utf-8"):
    with pytest.raises(InputError) as error_info:
        load_config_text(config_text, encoding)
    return str(error_info.value)


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ("0.1", "10%"),
        ("0.1", "1e-1"),
        ("0.1", '"0.1"'),
        ("666", "0666"),
        ("\n", "\r\n"),
        ("datasets", "\ufeffdatasets"),
        ("models:", "gates:\nevaluation:\nmodels:"),
        ("    scores: y.npy", "    <<: [{scores: y.npy}, {scores: x.npy}]"),
        ("    scores: y.npy", "    <<: {scores: x.npy}\n    scores: y.npy"),
    ],
)
def test_equivalent_yaml_spellings_give_equal_configs(original, replacement):
    assert load_config_text(MINIMAL_CONFIG.replace(original, replacement)) == load_config_text(
        MINIMAL_CONFIG
    )


def test_utf16_config_equals_utf8_config():
    assert load_config_text(MINIMAL_CONFIG, "utf-16") == load_config_text(MINIMAL_CONFIG)


def test_names_are_not_converted_to_yaml_types(tmp_path):
    config = load_config_text(
        "datasets:\n"
        "  1.10: {y: ~/我的 数据.npy, split: none, classes: [no, 007, null, 1.0], positive: no}\n"
        "models: {2024: {scores: y.npy, threshold: {no: 1e-4}}}\n"
        "evaluation: {baseline: 2024}\n"
        "gates: [{metric: f1, class: no, model: 2024, at_least: .5}]"
    )
    dataset = config.datasets["1.10"]
    assert dataset.classes == ("no", "007", "null", "1.0")
    assert dataset.y.file == tmp_path / "我的 数据.npy"
    assert config.models["2024"].threshold == {"no": 1e-4}
    assert (config.evaluation.baseline, config.gates[0].class_) == ("2024", "no")


def test_params_use_yaml_1_2_core_schema():
    params = "{a: 1e-4, b: no, c: 010, d: '1', e: null, f: [true, .inf], g: {0: 1.5}, h: 0x1F}"
    model = f"estimator: sklearn.svm.SVC\n    params: {params}"
    actual = load_config_text(MINIMAL_CONFIG.replace("scores: y.npy", model)).models["m"].params
    expected = {
        "a": 1e-4,
        "b": "no",
        "c": 10,
        "d": "1",
        "e": None,
        "f": [True, float("inf")],
        "g": {0: 1.5},
        "h": 31,
    }
    assert repr(actual) == repr(expected)


YAML_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("ab: #'é1.", min_size=1).map("x{}".format),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(YAML_VALUES)
def test_params_round_trip_through_yaml_dump(tmp_path_factory, value):
    path = tmp_path_factory.mktemp("yaml") / "config.yaml"
    config_data = {"models": {"m": {"params": {"value": value}}}}
    path.write_text(yaml.safe_dump(config_data, sort_keys=False))
    assert repr(read_document(path).data) == repr(config_data)


@pytest.mark.parametrize(
    ("original", "replacement", "expected_text"),
    [
        ("scores:", "score:", "line 8: models.m.score: unknown key; did you mean scores"),
        ("seed", "Seed", "did you mean seed"),
        ("    y: y.npy", "    y: y.npy\n    y: x.npy", "line 5: datasets.d.y: duplicate key"),
        ("    y: y.npy", "\ty: y.npy", "line 4"),
        ("666}", "666", "line 5"),
        (", seed: 666", "", "`seed` is missing"),
        ("{validation: 0.1, seed: 666}", "", "datasets.d.split: missing"),
        ("{validation: 0.1, seed: 666}", "{}", "datasets.d.split: expected a non-empty mapping"),
        ("0.1", "1.5", "expected a fraction"),
        ("0.1", "tenth", "expected a number, not 'tenth'"),
        ("x: x.npy", "groups: x.npy", "requires `split.by_group`"),
        ("x: x.npy", "slices: {leak: x.npy}", "`slices` has the name `leak`, which is reserved"),
        ("  m:", "  a/b:", "not a valid directory name"),
        ("  m:", "  ..:", "not a valid directory name"),
        ("scores: y.npy", "function: f.py:load", "requires `depends`"),
        ("scores: y.npy", "{scores: y.npy, file: x.npy}", "exactly one of"),
        ("scores: y.npy", "{scores: y.npy, preprocess: {divide: 255}}", "does not apply"),
        (
            "scores: y.npy",
            "{scores: y.npy, threshold: high}",
            "models.m.threshold: expected a number",
        ),
        ("scores: y.npy", "{scores: y.npy, datasets: [e]}", 'no dataset "e"'),
        ("scores: y.npy", "{scores: y.npy, resources: {mem: 8GB}}", "mem_mb"),
        (
            "    scores: y.npy",
            "",
            "models.m: expected a mapping of keys to values, not an empty value",
        ),
        ("models:", "evaluation: {confidence: 95}\nmodels:", "such as 0.95"),
        (
            "models:",
            "evaluation: {operating_points: [{specifity: 1}]}\nmodels:",
            "mean specificity",
        ),
        ("models:", "gates: [{metric: f1, against: best}]\nmodels:", "margin"),
        (
            "models:",
            "gates: [{metric: f1, against: baseline, margin: 0}]\nmodels:",
            "Set `evaluation.baseline`",
        ),
        ("models:", "results: y.npy\nmodels:", "results: y.npy is a file"),
        (MINIMAL_CONFIG, "", "expected a mapping of keys to values"),
        (MINIMAL_CONFIG, "- a list", "expected a mapping of keys to values"),
    ],
)
def test_invalid_config_error_names_the_problem(original, replacement, expected_text):
    assert expected_text in get_load_error(MINIMAL_CONFIG.replace(original, replacement))


def test_all_issues_are_reported_in_one_error():
    config_text = (
        MINIMAL_CONFIG.replace("x.npy", "{file: x.npy, colum: a}").replace("666", "many")
        + "    colour: red\nevaluation: {baseline: n}"
    )
    message = get_load_error(config_text)
    assert message.startswith("4 errors")
    assert all(word in message for word in ("colum:", "many", "colour", 'no model "n"'))


def test_non_utf8_config_error_mentions_utf8():
    assert "UTF-8" in get_load_error(MINIMAL_CONFIG.replace("x.npy", "我的 数据.npy"), "gbk")


def test_oversized_or_recursive_config_is_rejected():
    exponential_aliases = "a0: &a0 [x, x]\n" + "".join(
        f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)
    )
    assert "over the limit" in get_load_error(exponential_aliases)
    assert "over the limit" in get_load_error(MINIMAL_CONFIG + "#" * MAX_CONFIG_BYTES)
    assert "nested too deeply" in get_load_error("a: " + "[" * 2000)
    assert "refers to itself" in get_load_error("a: &a [*a]")


def test_store_config_loads_without_input_files():
    Path("config.yaml").write_text(MINIMAL_CONFIG.replace("y.npy", "gone.npy") + "results: out")
    assert load_store_config(None).results == Path("out")
