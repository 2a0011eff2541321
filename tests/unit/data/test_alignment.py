"""Tables whose ids or indexes show that their rows cannot be aligned by position."""

import numpy as np
import pandas as pd
import pytest

Y = np.array([0, 1, 1, 0, 1, 0])
P = np.array([[0.125], [0.75], [0.625], [0.25], [0.5], [0.375]])
PERMUTATION = [4, 0, 5, 2, 1, 3]
FRAME = pd.DataFrame({"label": Y, "p": P[:, 0]})
NAMES = [f"im{row}.png" for row in range(6)]


@pytest.fixture(params=["csv", "parquet"])
def save_table(request, files):
    def save_table(name, frame, **keys):
        path = str(files.directory / f"{name}.{request.param}")
        getattr(frame, f"to_{request.param}")(path)
        return {"file": path, "column": name, **keys}

    return save_table


@pytest.mark.parametrize(
    ("frame", "key"),
    [
        (FRAME, "index"),
        (FRAME.assign(id=NAMES), "id"),
        (FRAME.assign(image=NAMES, note=["a", None] * 3), "image"),
        (FRAME.assign(patient_id=[70, 3, 12, 9, 41, 5]), "patient_id"),
        (FRAME.assign(image=NAMES).set_index("image"), "image"),
        (FRAME.set_axis(pd.RangeIndex(10, 16, name="pid")), "pid"),
    ],
)
def test_reordered_table_is_rejected_or_joined_by_id(
    files, assert_input_error, save_table, frame, key
):
    shuffled = (
        frame.iloc[PERMUTATION].reset_index(drop=True) if key in frame else frame.iloc[PERMUTATION]
    )
    assert (
        files.read_scores(save_table("label", frame), save_table("p", frame)).scores == P.tolist()
    )
    assert_input_error(
        ["disagree", f"id: {key}"],
        files.read_scores,
        save_table("label", frame),
        save_table("p", shuffled),
    )
    assert (
        files.read_scores(
            save_table("label", frame, id=key), save_table("p", shuffled, id=key)
        ).scores
        == P.tolist()
    )


def test_matching_ids_take_precedence_over_index(files, save_table):
    frame = FRAME.assign(image=NAMES)
    assert (
        files.read_scores(
            save_table("label", frame.set_axis(PERMUTATION)), save_table("p", frame)
        ).scores
        == P.tolist()
    )


def test_index_of_concatenated_batches_is_ignored(files, save_table):
    scores = save_table("p", FRAME.set_axis([0, 1, 2] * 2))
    labels = save_table("label", FRAME.assign(band=pd.interval_range(0, 6)))
    assert files.read_scores(labels, scores).scores == P.tolist()


def test_shuffled_index_is_rejected_when_labels_have_none(files, assert_input_error, save_table):
    scores = save_table("p", FRAME.iloc[PERMUTATION])
    assert_input_error(["another order", "models.m.order to `file`"], files.read_scores, Y, scores)
    assert (
        files.read_scores(Y[PERMUTATION], scores, {"order": "file"}).scores
        == P[PERMUTATION].tolist()
    )
    assert (
        files.read_scores(Y, save_table("p", FRAME.set_axis([9, 3, 7, 20, 1, 5]))).scores
        == P.tolist()
    )


def test_index_that_contradicts_order_key_is_rejected(files, assert_input_error, save_table):
    split = {"validation": 0.5, "seed": 0}
    rows = files.load_split(Y, split).validation_indices
    scores = save_table("p", FRAME.iloc[rows])
    assert files.read_scores(Y, scores, {"order": "split"}, split=split).scores == P[rows].tolist()
    assert_input_error(
        "Correct models.m.order", files.read_scores, Y, scores, {"order": "file"}, split=split
    )
