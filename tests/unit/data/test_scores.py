"""Encoding of labels, and the layout, output type and thresholds of scores."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy.special import log_softmax
from sklearn.metrics import roc_auc_score

import rocflow
from rocflow.data.labels import LabelOptions, encode_labels
from rocflow.data.model_scores import build_model_parts, check_model
from rocflow.data.score_columns import ColumnMetadata, RawScores
from rocflow.io.array import InputArray
from rocflow.records import SINGLE_PART, PartId

Y = np.array([0, 1, 1, 0])
ONE_COLUMN = np.array([0.1, 0.8, 0.6, 0.3])
TWO_COLUMNS = np.c_[1 - ONE_COLUMN, ONE_COLUMN]
THREE_COLUMNS = np.c_[TWO_COLUMNS, ONE_COLUMN] / 2
MULTILABEL_Y = np.array([[1, 0], [1, 1], [0, 0], [0, 1]])


@pytest.fixture
def infer_layout(files):
    def build_layout(y, scores, columns=None, model=None, **keys):
        model = files.build_model_config(**model or {"file": "m.onnx"})
        raw_scores = RawScores(SINGLE_PART, scores, columns or ColumnMetadata())
        return build_model_parts("m", model, files.load_dataset(y, **keys), [raw_scores])[0][
            0
        ].layout

    return build_layout


@settings(derandomize=True, deadline=None)
@given(
    st.data(),
    arrays.integer_dtypes(endianness="=") | arrays.unsigned_integer_dtypes(endianness="="),
)
def test_integer_labels_are_encoded_like_numpy_unique(data, dtype):
    y = data.draw(arrays.arrays(dtype, st.integers(1, 30)))
    labels = encode_labels(InputArray("y", y), LabelOptions(None))
    values, codes = np.unique(y, return_inverse=True)
    assert (labels.classes, labels.codes.tolist()) == (tuple(map(str, values)), codes.tolist())


@pytest.mark.parametrize("y", [Y, Y * 1.0, Y.astype(str), Y == 1, np.eye(2)[Y]])
@pytest.mark.parametrize(
    ("positive", "expected_index"), [("1", 1), ("1.0", 1), ("0", 0), ("false", 0), (None, 1)]
)
def test_positive_matches_label_of_any_dtype(infer_layout, y, positive, expected_index):
    assert infer_layout(y, ONE_COLUMN, positive=positive).positive == expected_index


def test_declared_classes_name_and_order_labels(files):
    assert files.read_scores(Y, TWO_COLUMNS, classes=["1", "0"]).layout.positive_name == "1"
    for positive in "ill", "1":
        result = files.read_scores(Y, TWO_COLUMNS, classes=["well", "ill"], positive=positive)
        assert (result.labels, result.layout.positive) == (["well", "ill", "ill", "well"], 1)
    letters = np.array(["a", "A", "nan", "a"])
    assert (
        files.read_scores(letters, THREE_COLUMNS, classes=["a", "A", "nan"]).labels
        == letters.tolist()
    )


@pytest.mark.parametrize(
    ("y", "keys", "expected_texts"),
    [
        (Y, {"classes": ["well", "ill"]}, "datasets.d.positive"),
        (Y, {"positive": "2"}, "one of those classes"),
        (Y + 1, {"classes": ["a", "b"]}, ['"2"', "row 1"]),
        (Y, {"classes": ["a", "a"]}, "2 times"),
        (np.arange(4), {"positive": "1"}, "only to two classes"),
        (ONE_COLUMN, {}, "continuous"),
        (TWO_COLUMNS, {}, "continuous"),
        (np.array([0, 1, np.nan]), {}, ["missing", "row 2"]),
        (np.array([0, 1, np.inf]), {}, "continuous"),
        (MULTILABEL_Y, {}, ["row 1", "multilabel"]),
        (Y, {"multilabel": True}, "0/1 matrix"),
        (np.eye(3), {"classes": ["a", "b"]}, "3 columns"),
        (Y, {"x": np.zeros(5)}, ["5 rows", "4"]),
        (Y, {"groups": MULTILABEL_Y}, "one value for each row"),
    ],
)
def test_invalid_dataset_is_rejected(files, assert_input_error, y, keys, expected_texts):
    assert_input_error(expected_texts, files.load_split, y, **keys)


def test_extra_score_columns_extend_only_index_labels(files, assert_input_error):
    assert files.read_scores(Y * 2, THREE_COLUMNS).labels == ["0", "2", "2", "0"]
    assert files.read_scores(Y * 0, TWO_COLUMNS).layout.classes == ("0", "1")
    for y in Y + 1, Y * 3, np.eye(2)[Y]:
        assert_input_error(
            ["has 3 score columns", "2 classes"], files.read_scores, y, THREE_COLUMNS
        )
    assert_input_error(
        "has 3 score columns", files.read_scores, Y, THREE_COLUMNS, classes=["0", "1"]
    )
    assert_input_error("1 class (1)", files.read_scores, Y * 0 + 1, ONE_COLUMN)


def test_single_column_is_assigned_to_positive_or_last_class(infer_layout):
    assert infer_layout(Y, ONE_COLUMN, positive="0").columns == (0, None)
    assert infer_layout(Y, ONE_COLUMN, ColumnMetadata(last_class=True), positive="0").columns == (
        None,
        0,
    )
    model = {"file": "m.onnx", "classes": ["1", "0"]}
    assert infer_layout(Y, ONE_COLUMN, ColumnMetadata(last_class=True), model).columns == (0, None)


def test_model_class_names_order_columns(infer_layout, assert_input_error):
    text_labels = np.array(list("abca"))
    assert infer_layout(text_labels, THREE_COLUMNS, ColumnMetadata(("c", "a", "b"))).columns == (
        1,
        2,
        0,
    )
    named_classes = {"classes": ["well", "ill"], "positive": "ill"}
    assert infer_layout(Y, TWO_COLUMNS, ColumnMetadata(("1", "0")), **named_classes).columns == (
        1,
        0,
    )
    assert_input_error(
        "has the classes a, b, z",
        infer_layout,
        text_labels,
        THREE_COLUMNS,
        ColumnMetadata(("a", "b", "z")),
    )
    assert_input_error(
        "has the classes a, c", infer_layout, text_labels, TWO_COLUMNS, ColumnMetadata(("a", "c"))
    )


def test_class_absent_from_training_scores_zero(files):
    data, model = (
        files.load_dataset(np.array(list("abca"))),
        files.build_model_config(estimator="any"),
    )
    (result,), _ = build_model_parts(
        "m", model, data, [RawScores(SINGLE_PART, TWO_COLUMNS, ColumnMetadata(("a", "c")))]
    )
    expected = np.c_[TWO_COLUMNS[:, 0], np.zeros(4), TWO_COLUMNS[:, 1]]
    np.testing.assert_array_equal(result.scores[:, result.layout.columns], expected)


def test_multilabel_model_may_list_extra_classes(files, assert_input_error):
    model = {"classes": ["b", "other", "a"], "threshold": {"a": 0.2, "other": 0.9}}
    result = files.read_scores(
        MULTILABEL_Y, THREE_COLUMNS, model, multilabel=True, classes=["a", "b"]
    ).layout
    assert (result.columns, result.thresholds) == ((2, 0), (0.2, 0.5))
    assert_input_error(
        "has the classes", files.read_scores, Y, THREE_COLUMNS, {"classes": ["0", "1", "2"]}
    )


def test_default_output_and_threshold(infer_layout):
    def infer_defaults(*arguments):
        result = infer_layout(Y, *arguments)
        return result.output, result.thresholds

    assert infer_defaults(ONE_COLUMN) == ("probabilities", (0.5,))
    assert infer_defaults(TWO_COLUMNS) == ("probabilities", None)
    assert infer_defaults(np.array([-np.inf, 2, np.inf, 0])) == ("scores", None)
    assert infer_defaults(ONE_COLUMN, ColumnMetadata(("0", "1"), decision_function=True)) == (
        "scores",
        (0,),
    )
    assert infer_defaults(ONE_COLUMN * 9, None, {"file": "m", "output": "logits"}) == (
        "logits",
        (0.5,),
    )
    assert infer_defaults(TWO_COLUMNS, None, {"file": "m", "threshold": {"1": 0.3}}) == (
        "probabilities",
        (0.3,),
    )


@pytest.mark.parametrize(
    ("scores", "model", "expected_texts"),
    [
        (ONE_COLUMN * 9, {"output": "probabilities"}, "range from"),
        (ONE_COLUMN, {"threshold": 50}, "a probability"),
        (ONE_COLUMN, {"threshold": 0, "output": "logits"}, "a probability"),
        (ONE_COLUMN, {"threshold": {"0": 0.5}}, 'names the class "0"'),
        (TWO_COLUMNS, {"direction": "lower"}, "one column"),
        (ONE_COLUMN, {"direction": "lower", "output": "logits"}, "plain scores"),
        (THREE_COLUMNS * 9, {}, ["3 columns", "models.m.output"]),
        (np.c_[ONE_COLUMN, ONE_COLUMN**2] * 9, {"threshold": 0.5}, "threshold (0.5) is ambiguous"),
        (TWO_COLUMNS * np.inf, {"output": "logits"}, "softmax of that row is undefined"),
        (np.array(list("abcd")), {}, "not a number"),
        (np.zeros((4, 2, 2)), {}, "shape"),
    ],
)
def test_invalid_scores_are_rejected(files, assert_input_error, scores, model, expected_texts):
    assert_input_error(expected_texts, files.read_scores, Y, scores, model)


def test_nan_error_names_dataset_row(files, assert_input_error):
    scores = np.array([np.nan, 0.5, 0.5, np.nan])
    assert_input_error(
        ["NaN", "row 3"], files.read_scores, Y, scores, split={"rows": np.array([3, 1])}
    )
    assert files.read_scores(Y, scores, split={"rows": np.array([2, 1])}).scores == [[0.5], [0.5]]


def test_check_model_requires_inputs_and_training_rows(files, assert_input_error):
    def check_config(model, **keys):
        check_model("m", files.build_model_config(**model), files.load_dataset(Y, **keys))

    assert_input_error("has no `x`", check_config, {"file": "m.h5"})
    assert_input_error("5 rows", check_config, {"file": "m.h5", "x": np.zeros(5)})
    assert_input_error("no training rows", check_config, {"estimator": "any"}, x=TWO_COLUMNS)
    assert_input_error(
        "no training rows",
        check_config,
        {"estimator": "any"},
        x=TWO_COLUMNS,
        split={"train": {"y": Y}},
    )
    assert_input_error(
        "has the classes a, b", check_config, {"file": "m.h5", "classes": ["a", "b"]}, x=TWO_COLUMNS
    )
    assert_input_error(
        "no training rows",
        check_config,
        {"estimator": "any"},
        x=TWO_COLUMNS,
        split={"rows": np.arange(4)},
    )
    check_config({"file": "m.h5"}, x=TWO_COLUMNS, split={"rows": np.arange(4)})


def test_third_column_preserves_positive_class(infer_layout, assert_input_error):
    result = infer_layout(Y, THREE_COLUMNS)
    assert (result.classes, result.positive_name) == (("0", "1", "2"), "1")
    assert infer_layout(Y * 2, THREE_COLUMNS).positive_name == "2"
    text_labels = np.array(list("acca"))
    assert (
        infer_layout(
            text_labels, THREE_COLUMNS, ColumnMetadata(("c", "b", "a")), positive="a"
        ).positive_name
        == "a"
    )
    model = {"file": "m", "threshold": 0.5}
    assert_input_error("3 classes", infer_layout, Y, THREE_COLUMNS, None, model)


def test_two_columns_of_logits_are_ranked_by_their_difference():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=300)
    margin, shared = rng.normal(2 * y), rng.normal(0, 4, 300)
    logits = np.c_[shared, shared + margin]
    assert rocflow.roc_auc(y, logits).value == pytest.approx(roc_auc_score(y, margin))
    auc_as_scores = rocflow.roc_auc(y, logits, output="scores").value
    assert auc_as_scores == pytest.approx(roc_auc_score(y, logits[:, 1]))


def test_output_type_of_columns_outside_unit_range(infer_layout):
    y, logits = np.array([0, 1, 2, 0]), THREE_COLUMNS * 9
    assert infer_layout(y, log_softmax(logits, axis=1)).output == "logits"
    with np.errstate(divide="ignore"):
        assert infer_layout(y, np.log(np.r_[np.eye(3), [[0.2, 0.3, 0.5]]])).output == "logits"
    assert infer_layout(y, logits, ColumnMetadata(decision_function=True)).output == "scores"
    assert infer_layout(y, logits, ColumnMetadata(output="logits")).output == "logits"
    assert infer_layout(MULTILABEL_Y, TWO_COLUMNS * 9, multilabel=True).output == "scores"
    percentages = infer_layout(Y, TWO_COLUMNS * 100, None, {"file": "m", "threshold": 30})
    assert (percentages.difference, percentages.thresholds) == (False, (30,))


@pytest.mark.parametrize("placeholder", [-1, -999, -999.9, 99, np.inf, -np.inf])
def test_placeholder_among_probabilities_is_rejected(files, assert_input_error, placeholder):
    for scores in ONE_COLUMN.copy(), TWO_COLUMNS.copy():
        scores[2] = placeholder
        assert_input_error(["placeholder", "row 2", "missing"], files.read_scores, Y, scores)
    scores = np.array([0.1, 0.8, placeholder, 0.3])
    assert files.read_scores(Y, scores, {"output": "scores"}).scores[2] == [placeholder]


def test_placeholder_among_predicted_labels_is_rejected(files, assert_input_error):
    assert_input_error(["placeholder", "row 2"], files.read_scores, Y, np.array([0, 1, -999, 1]))


@pytest.mark.parametrize(
    "scores", [[0.1, 1.3, 0.6, 0.3], [0.1, 2, 0.6, 0.3], [0.1, 0.7, -1, -0.4], [-1, 1, 0, -1]]
)
def test_ordinary_values_outside_unit_range_are_plain_scores(infer_layout, scores):
    assert infer_layout(Y, np.array(scores, float)).output == "scores"


def test_model_threshold_is_default_and_is_mirrored_for_negative_class(infer_layout):
    columns = ColumnMetadata(("0", "1"), threshold=0.25, threshold_class="1")
    assert infer_layout(Y, TWO_COLUMNS, columns).thresholds == (0.25,)
    assert infer_layout(Y, TWO_COLUMNS, columns, {"file": "m", "threshold": 0.6}).thresholds == (
        0.6,
    )
    # At exactly 0.25 the model says 1, so 0.75 must not count as class 0.
    (mirrored,) = infer_layout(Y, TWO_COLUMNS, columns, positive="0").thresholds
    assert 0.75 < mirrored < 0.75 + 1e-12


def test_direction_lower_sets_layout(files):
    table = files.write_file("s.csv", "p_0\n0.9\n0.2\n0.4\n0.7\n")
    result = files.read_scores(Y, table, {"direction": "lower", "threshold": 0.4}).layout
    assert (result.columns, result.output, result.thresholds) == ((None, 0), "scores", (0.4,))
    assert result.direction == "lower"


def test_rows_with_no_score_are_dropped_and_counted(files, assert_input_error):
    data = files.load_dataset(Y, weights=np.arange(1.0, 5))
    scores = np.array([0.1, np.nan, 0.6, 0.3])
    (part,), (finding,) = files.build_parts(data, scores, missing="drop")
    assert (part.rows.tolist(), part.labels.tolist()) == ([0, 2, 3], [0, 1, 0])
    assert (part.weights.tolist(), part.scores.ravel().tolist()) == ([1, 3, 4], [0.1, 0.6, 0.3])
    assert (finding.check, finding.message[:6]) == ("missing-scores", "1 of 4")
    assert_input_error("models.m.missing to `drop`", files.build_parts, data, scores)
    assert_input_error("4 of 4 rows", files.build_parts, data, scores * np.nan, missing="drop")


def test_all_parts_share_one_layout(files, assert_input_error):
    data = files.load_dataset(np.array(list("abcabc")), {"folds": np.arange(6) // 3})

    def build_parts(model, *fold_scores):
        raw_scores = [
            RawScores(PartId(str(fold)), *arguments) for fold, arguments in enumerate(fold_scores)
        ]
        return build_model_parts("m", files.build_model_config(**model), data, raw_scores)[0]

    all_classes = THREE_COLUMNS[:3], ColumnMetadata(("c", "b", "a"))
    first, second = build_parts(
        {"estimator": "any"}, all_classes, (TWO_COLUMNS[:3], ColumnMetadata(("a", "c")))
    )
    assert first.layout == second.layout
    np.testing.assert_array_equal(first.scores[:, first.layout.columns], THREE_COLUMNS[:3, ::-1])
    np.testing.assert_array_equal(second.scores[:, second.layout.columns[1]], 0)
    margins = THREE_COLUMNS[:3], ColumnMetadata(decision_function=True)
    assert_input_error(
        "inconsistent score columns", build_parts, {"file": "m"}, all_classes, margins
    )

    data = files.load_dataset(Y, {"folds": np.array([0, 0, 1, 1])})
    parts = build_parts({"file": "m"}, (ONE_COLUMN[:2],), (ONE_COLUMN[2:] * 2,))
    assert [part.layout.output for part in parts] == ["scores", "scores"]


@pytest.mark.parametrize("extreme", [1e-60, 1e60])
def test_weights_outside_supported_range_are_rejected(files, assert_input_error, extreme):
    assert_input_error("Rescale", files.load_dataset, Y, weights=np.array([1, 0, extreme, 1]))
