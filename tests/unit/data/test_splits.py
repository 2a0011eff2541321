"""Every form of `split`, checked against scikit-learn where it has an equivalent."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import (
    GroupKFold,
    GroupShuffleSplit,
    KFold,
    RepeatedKFold,
    RepeatedStratifiedKFold,
    StratifiedGroupKFold,
    StratifiedKFold,
    train_test_split,
)

from rocflow.data.model_scores import check_model, read_scores

RNG = np.random.default_rng(0)
CODES = RNG.permutation(np.arange(157) % 12)
LABELS_BY_FORM = {
    "integers": CODES,
    "floats": CODES - 3.0,
    "column": CODES[:, None],
    "digits as text": CODES.astype(str),
    "objects": np.array([f"c{code}" for code in CODES], object),
    "one-hot": np.eye(12, dtype=np.float32)[CODES],
    "boolean one-hot": np.eye(12, dtype=bool)[CODES],
}
Y = np.arange(10) % 2


def assert_split_equals(split, train, validation):
    assert (split.validation_indices.tolist(), split.train_indices.tolist()) == (
        list(validation),
        list(train),
    )


@pytest.mark.parametrize("y", LABELS_BY_FORM.values(), ids=LABELS_BY_FORM)
@pytest.mark.parametrize("stratify", [False, True])
def test_seeded_holdout_matches_scikit_learn(files, y, stratify):
    for seed, size in [(666, 0.1), (0, 0.33), (2**32 - 1, 0.8), (1, 24)]:
        split = files.load_split(y, {"validation": size, "seed": seed, "stratify": stratify})
        options = {"test_size": size, "random_state": seed, "stratify": y if stratify else None}
        assert_split_equals(split, *train_test_split(np.arange(len(y)), **options))


@pytest.mark.parametrize("form", ["table", "multilabel", "declared"])
def test_strata_follow_the_stored_labels(files, form):
    bits = CODES[:, None] >> np.arange(9) & 1
    stored, y, keys = {
        "table": (CODES, files.write_file("y.csv", "\n".join(["y", *map(str, CODES)])), {}),
        "multilabel": (bits, bits, {"multilabel": True}),
        "declared": (CODES, CODES, {"classes": list(map(str, range(12)))[::-1]}),
    }[form]
    split = files.load_split(y, {"validation": 0.3, "seed": 5, "stratify": True}, **keys)
    assert_split_equals(
        split, *train_test_split(range(157), test_size=0.3, random_state=5, stratify=stored)
    )


@pytest.mark.parametrize("form", ["integers", "floats", "digits as text", "objects"])
def test_holdout_by_group_matches_scikit_learn(files, form):
    split = files.load_split(
        CODES, {"validation": 0.3, "seed": 7, "by_group": True}, groups=LABELS_BY_FORM[form]
    )
    oracle = GroupShuffleSplit(1, test_size=0.3, random_state=7)
    assert_split_equals(split, *next(oracle.split(CODES, groups=LABELS_BY_FORM[form])))
    assert split.findings == ()


def test_group_in_training_and_validation_is_reported(files):
    def get_findings(split):
        return files.load_split(Y, split, groups=np.arange(10) // 2).findings

    (leak,) = get_findings({"rows": np.array([0, 1, 2])})
    assert leak.check == "group-leak"
    assert "1 of 2 validation groups (1 of 3 rows)" in leak.message
    assert "1 of 5" in get_findings({"train": {"groups": np.array([4.0, 9])}})[0].message
    assert get_findings({"train": {"groups": np.array([8, 9])}}) == get_findings("none") == ()


def test_rows_accept_indices_and_masks(files):
    assert_split_equals(
        files.load_split(Y, {"rows": np.array([9, 2, 5])}), [0, 1, 3, 4, 6, 7, 8], [9, 2, 5]
    )
    for mask in Y == 1, Y, files.write_file("mask.csv", "test\n" + "FALSE\nTRUE\n" * 5):
        assert_split_equals(files.load_split(Y, {"rows": mask}), [0, 2, 4, 6, 8], [1, 3, 5, 7, 9])


@pytest.mark.parametrize(
    ("split", "expected_texts"),
    [
        ({"rows": np.array([1, 10])}, ['"10"', "out of range"]),
        ({"rows": np.array([-1])}, "out of range"),
        ({"rows": np.array([1.5])}, "not an integer"),
        ({"rows": np.array([3, 4, 3])}, "repeated"),
        ({"rows": np.zeros(10, bool)}, "selects no validation row"),
        ({"rows": np.ones(9, bool)}, ["9 rows", "10"]),
        ({"validation": 0.99, "seed": 0}, "10 rows"),
        ({"validation": 0.1, "seed": 0, "stratify": True}, "remove `stratify`"),
        ({"folds": 11, "seed": 0}, "fewer folds"),
        ({"folds": np.zeros(10)}, "1 folds"),
        ({"by": Y, "is": "2"}, ['"2"', "only 0, 1"]),
        ({"by": Y, "is": "1", "train": [0, 1]}, "share a value"),
        ({"by": Y, "from": 5}, "selects no row"),
        ({"by": Y, "from": "2024-01-01"}, "holds numbers"),
        ({"by": Y, "last": "7d"}, "a plain number"),
        ({"train": {"x": np.zeros((4, 2)), "y": Y}}, ["4 rows", "10"]),
        ({"train": {"x": np.zeros((4, 3))}}, "same row shape"),
        ({"train": {"y": np.array(["a", "b"])}}, "shares no class"),
    ],
)
def test_invalid_split_is_rejected(files, assert_input_error, split, expected_texts):
    assert_input_error(expected_texts, files.load_split, Y, split, x=np.zeros((10, 2)))


def test_slices_and_groups_follow_the_rows(files):
    site = np.array(list("aabbccddee"))
    data = files.load_dataset(Y, {"rows": np.array([9, 2, 3])}, slices={"site": site}, groups=site)
    (part,), _ = files.build_parts(data, Y / 2)
    assert (part.slices["site"].codes.tolist(), part.slices["site"].categories) == (
        [1, 0, 0],
        ("b", "e"),
    )
    assert part.groups.tolist() == [4, 1, 1]


def test_validation_only_scores_follow_order_key(files, assert_input_error):
    rule, scores = {"validation": 0.4, "seed": 1}, np.arange(10) / 10
    rows = files.load_split(Y, rule).validation_indices
    for file_scores, model in [
        (scores, {}),
        (scores[rows], {"order": "split"}),
        (scores[np.sort(rows)], {"order": "file"}),
    ]:
        assert (
            files.read_scores(Y, file_scores, model, split=rule).scores
            == scores[rows, None].tolist()
        )
    assert_input_error("models.m.order", files.read_scores, Y, scores[rows], split=rule)
    assert_input_error("all 10 rows", files.read_scores, Y, scores, {"order": "split"}, split=rule)
    assert_input_error(
        ["5 rows", "10", "4 are validation"], files.read_scores, Y, scores[:5], split=rule
    )


GROUPS = RNG.integers(40, size=157)
SHUFFLED = {"n_splits": 4, "shuffle": True, "random_state": 3}
REPEATED = {"n_splits": 4, "n_repeats": 3, "random_state": 3}


@pytest.mark.parametrize(
    ("keys", "oracle"),
    [
        ({}, KFold(**SHUFFLED)),
        ({"stratify": True}, StratifiedKFold(**SHUFFLED)),
        ({"by_group": True}, GroupKFold(**SHUFFLED)),
        ({"stratify": True, "by_group": True}, StratifiedGroupKFold(**SHUFFLED)),
        ({"repeats": 3}, RepeatedKFold(**REPEATED)),
        ({"repeats": 3, "stratify": True}, RepeatedStratifiedKFold(**REPEATED)),
    ],
)
@pytest.mark.parametrize("form", ["integers", "objects"])
def test_folds_match_scikit_learn(files, keys, oracle, form):
    groups = np.char.add("p", GROUPS.astype(str)) if "by_group" in keys else None
    data = files.load_dataset(LABELS_BY_FORM[form], {"folds": 4, "seed": 3, **keys}, groups=groups)
    for fold, expected_indices in zip(
        data.folds, oracle.split(CODES, LABELS_BY_FORM[form], groups), strict=True
    ):
        assert_split_equals(data.get_split(fold), *expected_indices)
    assert data.folds[-1].slice_names == ("fold=2.3" if "repeats" in keys else "fold=3",)
    assert data.findings == ()


def test_repeated_group_folds_differ_and_never_split_groups(files):
    data = files.load_dataset(
        CODES, {"folds": 2, "seed": 0, "repeats": 2, "by_group": True}, groups=GROUPS
    )
    splits = [data.get_split(fold) for fold in data.folds]
    assert len({tuple(split.validation_indices) for split in splits}) == 4
    for split in splits:
        assert not set(GROUPS[split.validation_indices]) & set(GROUPS[split.train_indices])
        np.testing.assert_array_equal(split.train_groups, data.groups.codes[split.train_indices])


def test_folds_from_array_report_group_leaks(files):
    site = np.array(list("bbbaaacccc"))
    data = files.load_dataset(Y, {"folds": site}, groups=np.arange(10) // 2)
    assert [fold.fold for fold in data.folds] == ["a", "b", "c"]
    assert_split_equals(data.get_split(data.folds[0]), [0, 1, 2, 6, 7, 8, 9], [3, 4, 5])
    assert_split_equals(data.get_full_split(), range(10), range(10))
    assert "1 of 5 validation groups (2 of 10 rows)" in data.findings[0].message
    assert "in 2 of 3 folds" in data.findings[0].message


def test_out_of_fold_and_per_fold_scores_are_aligned(files, assert_input_error):
    data, scores = files.load_dataset(Y, {"folds": 2, "seed": 1}), np.arange(10) / 10
    for part in files.build_parts(data, scores)[0]:
        assert (
            part.scores.ravel().tolist()
            == scores[data.get_split(part.id).validation_indices].tolist()
        )
    split = data.get_split(data.folds[1])
    model = files.build_model_config(scores=scores[split.validation_indices])
    raw_scores = read_scores("m", model, data, split, is_per_fold_file=True)
    assert raw_scores.scores.ravel().tolist() == scores[split.validation_indices].tolist()
    assert_input_error(["5 rows", "10"], check_model, "m", model, data)  # it would fit every fold


def test_split_by_value_never_fits_on_test_set(files, assert_input_error):
    part, model = np.array(["train"] * 6 + ["val", "val", "test", "test"]), {"estimator": "any"}
    data = files.load_dataset(Y, {"by": part, "is": "val"}, x=np.zeros((10, 2)))
    assert_input_error(
        ["test, train", "split.train"], check_model, "m", files.build_model_config(**model), data
    )
    check_model("m", files.build_model_config(file="m.h5"), data)
    assert_split_equals(
        files.load_split(Y, {"by": part, "is": "val", "train": "train"}), range(6), [6, 7]
    )
    data = files.load_dataset(Y, {"by": part, "is": ["val", "test"]}, x=np.zeros((10, 2)))
    check_model("m", files.build_model_config(**model), data)
    assert_split_equals(data.get_split(), range(6), range(6, 10))


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_split_by_date_selects_latest_rows(files, form):
    days = pd.Series(pd.date_range("2024-01-27", periods=10)[::-1])
    frame, table = pd.DataFrame({"y": Y, "day": days}), files.directory / f"t.{form}"
    getattr(frame, f"to_{form}")(table, index=False)

    def load_split(**rule):
        return files.load_split("y", {"by": "day", **rule}, table=table)

    assert_split_equals(load_split(**{"from": "2024-02-02"}), range(4, 10), range(4))
    assert_split_equals(load_split(last="3d"), range(3, 10), range(3))
    assert_split_equals(load_split(last="49h"), range(3, 10), range(3))


def test_split_by_number_selects_largest_values(files):
    year = np.arange(2010, 2020)
    assert_split_equals(files.load_split(Y, {"by": year, "from": 2018}), range(8), [8, 9])
    assert_split_equals(files.load_split(Y, {"by": year, "last": 3}), range(7), [7, 8, 9])
