"""Ensembles, and aggregation of scores to one row per group."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit, softmax

from rocflow.data.aggregation import build_ensemble_parts
from rocflow.data.parts import report_dropped_rows

RNG = np.random.default_rng(0)
GROUPS = RNG.permutation(np.arange(60) % 20)
Y = GROUPS % 2
A, B, C = RNG.random((3, 60))


def build_ensemble(files, data, members, **keys):
    return build_ensemble_parts(
        "both", files.build_model_config(ensemble=list(members), **keys), data, members
    )


@pytest.mark.parametrize("split", ["none", {"folds": 3, "seed": 0, "repeats": 2}])
def test_ensemble_weights_members_equally_across_seeds_and_output_types(files, split):
    data = files.load_dataset(Y, split)
    seed_parts = [
        part
        for seed, scores in enumerate([A, B])
        for part in files.build_parts(data, scores, str(seed))[0]
    ]
    logits = np.c_[logit(C) + 3, np.full(60, 3)]
    logit_parts = files.build_parts(data, logits, output="logits", classes=[1, 0])[0]
    parts = build_ensemble(files, data, {"seeds": seed_parts, "logits": logit_parts})
    assert tuple(part.id for part in parts) == data.folds
    for part in parts:
        expected = (((A + B) / 2 + C) / 2)[data.resolve_indices(part.rows)]
        np.testing.assert_allclose(part.scores[:, part.layout.columns[1]], expected)


def test_ensemble_rejects_plain_scores_and_drops_missing_rows(files, assert_input_error):
    data, scores_with_nan = files.load_dataset(Y), np.where(np.arange(60) < 5, np.nan, B)
    complete, incomplete = (
        files.build_parts(data, A)[0],
        files.build_parts(data, scores_with_nan, missing="drop")[0],
    )
    assert_input_error(
        "plain scores",
        build_ensemble,
        files,
        data,
        {"a": complete, "b": files.build_parts(data, B * 9)[0]},
    )
    (part,) = build_ensemble(files, data, {"a": complete, "b": incomplete})
    assert report_dropped_rows(data, [part])[0].message.startswith("5 of 60 ")
    np.testing.assert_allclose(part.scores[:, 1], ((A + B) / 2)[5:])


@pytest.mark.parametrize("method", ["mean", "max"])
def test_aggregate_gives_one_row_per_group(files, method):
    site = np.array(list("abcd"))[GROUPS % 4]
    data = files.load_dataset(
        Y, groups=GROUPS, aggregate=method, weights=GROUPS + 1, slices={"site": site}
    )
    expected = pd.Series(A).groupby(GROUPS).agg(method)
    for scores, keys in (A, {}), (np.c_[1 - A, A], {}), (logit(A), {"output": "logits"}):
        (part,), _ = files.build_parts(data, scores, **keys)
        actual = part.scores[:, -1]
        np.testing.assert_allclose(
            expit(actual) if part.layout.output == "logits" else actual, expected
        )
        assert part.scores.shape[1] == 1 or np.allclose(part.scores.sum(axis=1), 1)
    assert (part.labels.tolist(), part.groups) == ((expected.index % 2).tolist(), None)
    assert part.weights.tolist() == list(range(1, 21))
    assert part.slices["site"].codes.tolist() == (expected.index % 4).tolist()
    assert GROUPS[part.rows].tolist() == list(range(20))


def test_group_row_index_is_stable_when_first_row_is_dropped(files):
    data = files.load_dataset(Y, groups=GROUPS, aggregate="max")
    (complete,), _ = files.build_parts(data, A, direction="lower")
    (incomplete,), _ = files.build_parts(data, np.r_[np.nan, A[1:]], missing="drop")
    assert complete.rows.tolist() == incomplete.rows.tolist()
    assert complete.scores.ravel().tolist() == pd.Series(A).groupby(GROUPS).min().tolist()


def test_multiclass_maxima_are_plain_scores(files):
    data, logits = (
        files.load_dataset(GROUPS % 3, groups=GROUPS, aggregate="max"),
        np.c_[A, B, C] * 5,
    )
    (part,), _ = files.build_parts(data, logits, output="logits")
    assert part.layout.output == "scores"
    expected = pd.DataFrame(softmax(logits, axis=1)).groupby(GROUPS).max()
    np.testing.assert_allclose(part.scores, expected)


def test_group_label_is_known_if_any_row_has_it(files):
    y = np.array([[1, -1], [-1, -1], [-1, 0], [0, -1]])
    keys = {"multilabel": True, "unknown": -1, "aggregate": "mean"}
    data = files.load_dataset(y, groups=np.array([0, 0, 0, 1]), **keys)
    (part,), _ = files.build_parts(data, np.c_[A, B][:4])
    assert (part.labels.tolist(), part.known.tolist()) == ([[1, 0], [0, 0]], [[1, 1], [1, 0]])


@pytest.mark.parametrize(
    ("keys", "description"),
    [({"y": A < 0.5}, "label"), ({"weights": A}, "weight"), ({"slices": {"s": A < 0.5}}, '"s"')],
)
def test_value_varying_within_group_is_rejected(files, assert_input_error, keys, description):
    keys = {"y": Y, "groups": GROUPS, "aggregate": "mean", **keys}
    assert_input_error([f"{description} varies in the group"], files.load_dataset, **keys)
