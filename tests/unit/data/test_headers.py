"""Headers that name the classes, and first lines that may be either a header or data."""

import numpy as np
import pandas as pd
import pytest

Y = np.array([0, 1, 1, 0, 1, 0])
P = np.array([0.125, 0.75, 0.625, 0.25, 0.5, 0.375])
TWO_COLUMNS = np.c_[1 - P, P]
TEXT_LABELS = np.array(["healthy", "cancer"])[Y]
NAMED_CLASSES = {"classes": ["healthy", "cancer"], "positive": "cancer"}


@pytest.fixture
def write_csv(files):
    def write_columns(columns, name="p.csv"):
        return files.write_file(name, pd.DataFrame(columns).to_csv(index=False))

    return write_columns


def get_positive_scores(result):
    return [row[result.layout.positive] for row in result.scores]


@pytest.mark.parametrize(
    ("negative", "positive", "header"),
    [
        ("healthy", "cancer", "healthy_prob,cancer_prob"),
        ("healthy", "cancer", "probHealthy,probCancer"),
        ("healthy", "cancer", "yhealthy,ycancer"),
        ("healthy", "cancer", "prob_healthy_mean,prob_cancer_mean"),
        ("healthy", "cancer", "Healthy (%),Cancer (%)"),
        ("healthy", "cancer", "p_healthy,cancer_score"),
        ("non-smoker", "heavy smoker", "non.smoker,heavy.smoker"),
        ("normal", "abnormal", "net_normal,net_abnormal"),
        ("HER2-", "HER2+", "p_HER2-,p_HER2+"),
        (-1, 1, "p_-1,p_1"),
        (0, 1, "p0,p1"),
        (0, 1, "X0,X1"),
        (0, 1, "class0,class1"),
        (0, 1, "p_0.0,p_1.0"),
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_header_with_class_names_orders_columns(files, write_csv, negative, positive, header, step):
    path = write_csv(pd.DataFrame(TWO_COLUMNS, columns=header.split(",")).iloc[:, ::step])
    result = files.read_scores(np.array([negative, positive])[Y], path, positive=str(positive))
    assert get_positive_scores(result) == P.tolist()


@pytest.mark.parametrize("header", ["V1,V2", "score_1,score_2", "1,2", "b,a", "p,p.1"])
def test_header_without_class_names_uses_positions(files, write_csv, header):
    frame = pd.DataFrame(TWO_COLUMNS, columns=header.split(","))
    path = files.write_file("p.csv", frame.to_csv())
    for keys in {}, NAMED_CLASSES:
        assert files.read_scores(Y, path, **keys).scores == TWO_COLUMNS.tolist()


@pytest.mark.parametrize("header", [("p_1", "p_0"), ("1", "0")])
def test_header_may_use_stored_labels(files, write_csv, header):
    path = write_csv(dict(zip(header, (P, 1 - P), strict=True)))
    assert files.read_scores(Y, path, **NAMED_CLASSES).scores == TWO_COLUMNS.tolist()


def test_header_numbers_that_may_be_positions_are_rejected(files, write_csv, assert_input_error):
    assert_input_error(
        "either column positions",
        files.read_scores,
        Y + 1,
        write_csv({"V1": P, "V2": P}),
        classes=["2", "1"],
    )
    result = files.read_scores(Y + 1, write_csv({"p_1": 1 - P, "p_2": P}), classes=["2", "1"])
    assert get_positive_scores(result) == P.tolist()


@pytest.mark.parametrize(
    ("header", "delimiter"), [("healthy,cancer", " "), ("healthy cancer", ",")]
)
def test_header_may_use_different_separator(files, header, delimiter):
    np.savetxt(path := files.directory / "p.txt", TWO_COLUMNS, header=header, delimiter=delimiter)
    assert (
        get_positive_scores(files.read_scores(TEXT_LABELS, str(path), positive="cancer"))
        == P.tolist()
    )


def test_title_lines_are_not_parsed_as_header(files):
    text = "Cancer study\nthe scores of the first model\n" + pd.DataFrame(TWO_COLUMNS).to_csv(
        index=False
    )
    assert (
        files.read_scores(Y, files.write_file("p.csv", text), **NAMED_CLASSES).scores
        == TWO_COLUMNS.tolist()
    )


def test_label_and_score_columns_match_despite_prefixes(files, write_csv):
    y = write_csv({"true_a": Y, "true_b": 1 - Y, "true_c": Y}, "y.csv")
    result = files.read_scores(
        y, write_csv({"pred_a": P, "pred_c": P / 2, "pred_b": 1 - P}), multilabel=True
    )
    assert result.scores == np.c_[P, 1 - P, P / 2].tolist()
    y = write_csv(pd.get_dummies(TEXT_LABELS, prefix="label"), "y.csv")
    assert files.read_scores(y, TWO_COLUMNS, **NAMED_CLASSES).labels == TEXT_LABELS.tolist()


@pytest.mark.parametrize("name", ["p_healthy", ".pred_healthy", "Healthy (%)", "mean_healthy_prob"])
def test_single_column_named_after_negative_class_is_rejected(
    files, write_csv, assert_input_error, name
):
    assert_input_error(
        "positive class",
        files.read_scores,
        TEXT_LABELS,
        write_csv({name: 1 - P}),
        positive="cancer",
    )


@pytest.mark.parametrize("name", ["p_cancer", "p_not_healthy", "unhealthy", "0", "V0", "fold_0"])
def test_single_column_with_neutral_name_is_accepted(files, write_csv, name):
    assert files.read_scores(Y, write_csv({name: P}), **NAMED_CLASSES).scores == P[:, None].tolist()


def test_column_selected_from_two_must_be_positive_class(files, write_csv, assert_input_error):
    assert_input_error(
        "positive class", files.read_scores, Y, {"file": write_csv(TWO_COLUMNS), "column": "0"}
    )
    assert (
        files.read_scores(Y, {"file": write_csv(TWO_COLUMNS), "column": "1"}).scores
        == P[:, None].tolist()
    )


def test_integer_columns_that_may_be_labels_are_rejected(files, write_csv, assert_input_error):
    points = (P * 8).astype(int)
    for table in {"score": points, "label": Y}, {"pred": (P > 0.5) * 1, "label": Y}:
        assert_input_error("look like labels", files.read_scores, Y, write_csv(table))
    for table in {"p_0": Y, "p_1": points}, {"a": 8 - points, "b": points}:
        assert get_positive_scores(files.read_scores(Y, write_csv(table))) == points.tolist()
    assert_input_error("2**53", files.read_scores, Y, points + 2**60)


def test_only_unambiguous_array_confirms_row_count(files, write_csv, assert_input_error):
    y, groups, split = (
        write_csv(pd.Series(Y), "y.csv"),
        write_csv(pd.Series(Y), "g.csv"),
        {"rows": Y[:2] + 1},
    )
    assert_input_error(
        ["Ambiguous header", "7 data rows"], files.read_scores, y, P[:2], groups=groups, split=split
    )
    assert_input_error(
        ["Ambiguous header", "7 data rows"], files.read_scores, y, write_csv(pd.Series(Y))
    )
    np.savetxt(y, Y, fmt="%d")
    np.savetxt(groups, Y, fmt="%d")
    assert files.read_scores(y, P, groups=groups).labels == list("011010")
    assert files.read_scores(y, P[1:3], x=TWO_COLUMNS, split=split).labels == list("11")
    assert files.read_scores({"file": y, "header": False}, P[1:3], split=split).labels == list("11")


def test_row_list_starting_with_0_requires_header_key(files, write_csv, assert_input_error):
    split = {"rows": write_csv(pd.Series([3, 4]), "rows.csv")}
    assert_input_error("starts with 0", files.read_scores, Y, P, split=split)
    explicit_split = {"rows": {"file": split["rows"], "header": False}}
    assert files.read_scores(Y, P, split=explicit_split).rows.tolist() == [0, 3, 4]
    assert (
        files.read_scores(Y, P, split={"rows": {"file": split["rows"], "column": "0"}}).rows[0] == 3
    )
    np.savetxt(split["rows"], [0, 3, 4])
    assert files.read_scores(Y, P, split=split).rows.tolist() == [0, 3, 4]


def test_numeric_header_of_one_hot_table_names_classes(files, write_csv):
    labels = np.array([1, 2, 3, 3, 1, 2])
    result = files.load_split(write_csv(pd.get_dummies(labels).astype(int))).labels
    assert [result.classes[code] for code in result.codes] == list("123312")
