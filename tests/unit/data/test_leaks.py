"""Label leaks, and duplicates of rows that have few columns."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

from rocflow.config.load import parse_config
from rocflow.data.dataset_reader import read_dataset
from rocflow.data.duplicates import find_duplicates, make_label_keys
from rocflow.data.label_leaks import find_label_leaks

BUNDLED_LOADERS = [
    datasets.load_breast_cancer,
    datasets.load_digits,
    datasets.load_iris,
    datasets.load_wine,
]


@pytest.fixture
def read_table(tmp_path):
    def write_and_read(table):
        table.to_csv(tmp_path / "table.csv", index=False)
        split = {"validation": 0.25, "seed": 1}
        dataset = {"table": str(tmp_path / "table.csv"), "y": "target", "split": split}
        config = parse_config({"datasets": {"d": dataset}, "models": {"m": {"scores": "s.npy"}}})
        return read_dataset("d", config.datasets["d"])

    return write_and_read


def list_leaking_columns(data):
    return [
        leak.column for leak in find_label_leaks(data.x, data.labels, np.arange(data.row_count))
    ]


def find_copied_rows(data):
    split = data.get_split()
    splits = [(split.validation_indices, split.train_indices)]
    (leak,) = find_duplicates(data.x, data.x, splits, [make_label_keys(split)])
    return split.validation_indices[leak.duplicate_mask]


@pytest.mark.parametrize("load", BUNDLED_LOADERS)
def test_bundled_data_has_no_leak(read_table, load):
    data = read_table(load(as_frame=True).frame)
    assert list_leaking_columns(data) == []
    assert len(find_copied_rows(data)) == 0


def test_columns_recorded_after_outcome_are_reported(read_table):
    rng = np.random.default_rng(0)
    y = rng.random(2000) < 0.05
    is_reported = y & (rng.random(2000) < 0.4)
    table = pd.DataFrame(
        {
            "strong_marker": rng.normal(4 * y).round(3),
            "reason": np.where(is_reported, rng.choice(["stolen", "friendly"], 2000), ""),
            "refund": np.where(is_reported, rng.integers(1, 500, 2000), 0),
            "follow_up": np.where(y, np.nan, rng.random(2000).round(3)),
            "often_missing": np.where(rng.random(2000) < 0.1 + 0.4 * y, np.nan, 1.0),
            "target": y * 1,
        }
    )
    assert list_leaking_columns(read_table(table)) == ["reason", "refund", "follow_up"]


def test_recoded_label_is_reported(read_table):
    y = np.arange(600) % 3
    discharge = np.where(y == 0, "deceased", np.random.default_rng(0).choice(list("abcd"), 600))
    table = pd.DataFrame({"code": 10 * y, "discharge": discharge, "target": y})
    assert list_leaking_columns(read_table(table)) == ["code", "discharge"]


def test_repeated_rows_of_three_coarse_columns_are_detected(read_table):
    rng = np.random.default_rng(0)
    table = simulate_clinical_table(rng, 400)[["age", "sex", "target"]]
    table["bmi"] = rng.normal(27, 4, 400).round(1)
    data = read_table(pd.concat([table] * 4))
    assert len(find_copied_rows(data)) > 0.95 * len(data.get_split().validation_indices)


def simulate_clinical_table(rng, row_count):
    ranges = {"age": (30, 80), "sex": (0, 2), "pressure": (100, 170), "cholesterol": (150, 300)}
    ranges |= {"pulse": (55, 100), "smoker": (0, 2), "stage": (1, 5), "target": (0, 2)}
    return pd.DataFrame({name: rng.integers(*bounds, row_count) for name, bounds in ranges.items()})


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_continuous", [True, False])
def test_duplicates_in_narrow_table_are_detected(read_table, seed, is_continuous):
    rng = np.random.default_rng(seed)
    table = simulate_clinical_table(rng, 1000)
    if is_continuous:
        table = pd.DataFrame(rng.normal(size=(1000, 3)).round(4)).assign(target=table.target)
    table = pd.concat([table, table[:80]], ignore_index=True).rename(columns=lambda name: f"{name}")
    data = read_table(table.rename(columns={"0": "a", "1": "b", "2": "c"}))
    training = set(table.iloc[data.get_split().train_indices].itertuples(index=False))
    expected = [
        row for row in data.get_split().validation_indices if tuple(table.iloc[row]) in training
    ]
    assert list(find_copied_rows(data)) == expected


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("design", ["rule", "correlated", "derived"])
def test_chance_matches_in_narrow_table_are_not_duplicates(read_table, seed, design):
    rng = np.random.default_rng(seed)
    if design == "rule":  # few possible rows, and the label is a function of them
        values = rng.integers(0, 6, (3000, 5))
        y = values.sum(axis=1) > 12
    elif design == "correlated":
        values = (rng.normal(0, 20, (3000, 1)) + rng.normal(size=(3000, 4))).round()
        y = values[:, 0] > 0
    else:  # each column is a function of the first, so there are no near matches
        price = rng.integers(1, 2000, 3000)
        values = np.c_[price, np.log(price).round(6)]
        y = rng.random(3000) < price / 2000
    table = pd.DataFrame(values).add_prefix("x").assign(target=y * 1)
    assert len(find_copied_rows(read_table(table))) == 0
