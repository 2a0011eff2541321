"""Files saved as users save them: each gives the expected value or an error with a valid hint."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

INPUTS = Path(__file__).parents[2] / "fixtures" / "inputs"


def test_headerless_columns_are_selected_by_position(files, assert_input_error):
    y = {"file": INPUTS / "headerless-ids/truth.csv", "columns": ["rash", "mole"]}
    scores = {"file": INPUTS / "headerless-ids/submission.txt"}
    assert_input_error(["columns:", "index from 0"], files.read_scores, y, scores, multilabel=True)
    result = files.read_scores(y, scores | {"columns": [1, 2]}, multilabel=True)
    assert roc_auc_score(result.labels, result.scores) == pytest.approx(0.827707, abs=1e-6)


def test_list_in_each_cell_is_parsed_as_scores(files):
    y, scores = (
        {"file": INPUTS / "list-in-cell/preds.csv", "column": name}
        for name in ("label", "activity")
    )
    result = files.read_scores(y, scores)
    auc = roc_auc_score(np.eye(3)[np.array(result.labels, int)], result.scores)
    assert auc == pytest.approx(0.981458, abs=1e-6)


def test_pickled_array_is_rejected(files, assert_input_error):
    y = files.save_array("y.npy", np.array([0, 1]))
    np.array([0.25, 0.5]).dump(files.directory / "scores.npy")
    assert_input_error(
        ["is a pickle", "numpy.save"], files.read_scores, y.file, files.directory / "scores.npy"
    )
