"""Tests of reading labels and scores from text tables, workbooks and Parquet files."""

import csv
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rocflow import InputError
from rocflow.config.schema import ArraySource
from rocflow.io.sources import open_rows, read_array

LABELS = ["big cat", "dög", "dög", "big cat", "dög", "big cat"]
SCORES = [[0.9, 0.1], [0.25, 0.75], [0.4, 0.6], [0.875, 0.125], [0.3, 0.7], [0.55, 0.45]]
POSITIVE_SCORES = [[score_path] for _, score_path in SCORES]
BINARY_LABELS = [0, 1, 1, 0, 1, 0]
FRAME = pd.DataFrame(SCORES, columns=["big cat", "dög"]).assign(label=LABELS).iloc[:, ::-1]
COMMA_CSV = FRAME.to_csv(index=False)
SEMICOLON_CSV = FRAME.to_csv(index=False, sep=";", decimal=",")
deterministic_settings = settings(
    derandomize=True,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def format_like_r(frame, sep=" ", decimal="."):
    """Format `frame` like R's write.table: quoted strings, and no header for the row names."""
    lines = [sep.join(f'"{name}"' for name in frame)]
    for row_number, row in enumerate(frame.itertuples(index=False), 1):
        cells = [
            f'"{cell}"' if isinstance(cell, str) else str(cell).replace(".", decimal)
            for cell in row
        ]
        lines.append(sep.join([f'"{row_number}"', *cells]))
    return "\n".join(lines) + "\n"


def format_lines(values):
    return "".join(f"{value}\n" for value in values)


def read_named_columns(files, path, **keys):
    y = {"column": "label"}
    scores = {"columns": ["dög", "big cat"]}
    return files.read_scores(
        {"file": path, **y, **keys}, {"file": path, **scores, **keys}, positive="dög"
    )


TEXT_BY_DIALECT = {
    "commas": COMMA_CSV,
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "semicolons": SEMICOLON_CSV,
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "write.table": format_like_r(FRAME),
    "write.table with tabs": format_like_r(FRAME, "\t"),
    "write.table with decimal commas": format_like_r(FRAME, decimal=","),
    "all quoted": FRAME.to_csv(quoting=csv.QUOTE_ALL),
    "byte-order mark": "\ufeff" + COMMA_CSV,
    "CRLF": COMMA_CSV.replace("\n", "\r\n"),
    "CR": COMMA_CSV.replace("\n", "\r"),
    "index": FRAME.to_csv(),
    "title": "Results, final\n\n" + COMMA_CSV,
    "padded title": "Results;;\nRows;6;\n;;\n" + SEMICOLON_CSV,
    "separator line": "sep=;\n" + SEMICOLON_CSV,
    "empty rows": COMMA_CSV.replace("\ndög", "\n\n  \n,,\ndög") + "\n\n",
    "header in other case": COMMA_CSV.replace("label,dög,big cat", " LABEL ,Dög,Big  Cat"),
    "padded cells": COMMA_CSV.replace(",", " , "),
    "trailing separator": COMMA_CSV.replace("\n", ",\n"),
    "separate accents": COMMA_CSV.replace("\ndög", "\ndo\u0308g", 1),
}


@pytest.mark.parametrize("content", TEXT_BY_DIALECT.values(), ids=TEXT_BY_DIALECT)
def test_every_text_dialect_gives_same_labels_and_scores(files, content):
    result = read_named_columns(files, files.write_file("t.csv", content))
    assert (result.labels, result.scores) == (LABELS, SCORES)


WRITERS = {
    "parquet": lambda frame, path: frame.to_parquet(path + ".parquet"),
    "indexed parquet": lambda frame, path: frame.set_axis(list("uvwxyz")).to_parquet(path + ".pq"),
    "xlsx": lambda frame, path: frame.to_excel(path + ".xlsx", index=False),
    "indexed xlsx": lambda frame, path: frame.to_excel(path + ".xlsx"),
    "offset xlsx": lambda frame, path: frame.to_excel(path + ".xlsx", startrow=3, startcol=2),
    "csv": lambda frame, path: frame.to_csv(path + ".csv", index=False),
    "indexed csv": lambda frame, path: frame.set_axis([9, 3, 7, 20, 1, 5]).to_csv(path + ".csv"),
    "csv read back": lambda frame, path: frame.reset_index(names="Unnamed: 0").to_csv(
        path + ".csv"
    ),
    "counted csv": lambda frame, path: frame.to_csv(path + ".csv", index_label="index"),
    "bare csv": lambda frame, path: frame.to_csv(path + ".csv", index=False, header=False),
    "bare indexed csv": lambda frame, path: frame.to_csv(path + ".csv", header=False),
    "semicolons": lambda frame, path: frame.to_csv(
        path + ".csv", sep=";", decimal=",", index=False
    ),
    "write.table": lambda frame, path: Path(path + ".txt").write_text(
        format_like_r(frame), "utf-8"
    ),
    "title": lambda frame, path: Path(path + ".csv").write_text(
        "My results\n\n" + frame.to_csv(index=False), "utf-8"
    ),
}


def write_frame(files, writer_name, name, frame):
    WRITERS[writer_name](frame, str(files.directory / name))
    return str(next(files.directory.glob(f"{name}.*")))


@pytest.mark.parametrize("writer_name", WRITERS)
@pytest.mark.parametrize("labels", [LABELS, BINARY_LABELS, [bit == 1 for bit in BINARY_LABELS]])
@pytest.mark.parametrize("scores", [SCORES, POSITIVE_SCORES])
def test_single_array_table_needs_no_column_names(files, writer_name, labels, scores):
    y = write_frame(files, writer_name, "y", pd.DataFrame({"label": labels}))
    score_path = write_frame(files, writer_name, "p", pd.DataFrame(scores).add_prefix("V"))
    result = files.read_scores(y, score_path, positive=str(labels[1]))
    assert (result.labels, result.scores) == (list(map(str, labels)), scores)


@pytest.mark.parametrize("writer_name", WRITERS)
def test_table_and_npy_arrays_give_same_dataset(files, writer_name):
    x = np.random.default_rng(0).random((6, 3)).round(6)
    arrays = {
        "y": np.eye(2, dtype=int)[BINARY_LABELS],
        "x": x,
        "groups": np.array(["p1", "p2", "p10", "p2", "p3", "p4"]),
        "site": np.array([2, 10, 2, 10, 10, 2]),
        "rows": np.array([5, 0, 3]),
    }
    table_paths = {
        name: write_frame(files, writer_name, name, pd.DataFrame(values).add_prefix("c"))
        for name, values in arrays.items()
        if name != "rows"
    }
    table_paths["rows"] = files.write_file("rows.txt", format_lines(arrays["rows"]))

    def load_dataset(sources):
        return files.load_dataset(
            sources["y"],
            {"rows": sources["rows"]},
            x=sources["x"],
            groups=sources["groups"],
            slices={"s": sources["site"]},
            classes=["0", "1"],
        )

    expected = load_dataset(arrays)
    actual = load_dataset(table_paths)
    assert actual.digests == expected.digests
    assert repr(actual.slices) == repr(expected.slices)
    source = ArraySource(file=next(files.directory.glob("x.*")))
    np.testing.assert_array_equal(open_rows(source, None).take_rows(np.arange(6)), x)


@pytest.mark.parametrize(
    "options", [{}, {"delimiter": ","}, {"header": "first second"}, {"fmt": "%10.4f"}]
)
def test_numpy_savetxt_output_is_read(files, options):
    y = files.directory / "y.txt"
    score_path = files.directory / "p.txt"
    np.savetxt(y, BINARY_LABELS, **options)
    np.savetxt(score_path, SCORES, **options)
    result = files.read_scores(str(y), str(score_path))
    assert (result.labels, result.scores) == (list("011010"), SCORES)


@pytest.mark.parametrize("scores", [SCORES, POSITIVE_SCORES])
@pytest.mark.parametrize("index", [True, False])
def test_default_pandas_header_is_detected(files, scores, index):
    path = files.write_file("p.csv", pd.DataFrame(scores).to_csv(index=index))
    assert files.read_scores(np.array(BINARY_LABELS) + 1, path).scores == scores


def test_ambiguous_first_line_is_reported(files, assert_input_error):
    path = files.write_file("y.csv", pd.Series(BINARY_LABELS).to_csv(index=False))
    assert_input_error(
        ["6 rows", "line 1 (0)", "header"], files.read_scores, path, np.array(POSITIVE_SCORES)
    )
    split = {"rows": np.array([1, 2])}
    assert_input_error(
        "either the first of 7 data rows",
        files.read_scores,
        path,
        np.array(POSITIVE_SCORES[:2]),
        split=split,
    )
    for keys in {"column": "0"}, {"header": True}:
        assert files.read_scores({"file": path, **keys}, np.array(POSITIVE_SCORES)).labels == list(
            "011010"
        )


def test_string_labels_keep_their_spelling(files):
    labels = ["NA", "None", "007", "7", "NA", "007", "None"]
    for content in format_lines(labels), "label\n" + format_lines(labels):
        result = files.load_split(files.write_file("y.csv", content)).labels
        assert [result.classes[code] for code in result.codes] == labels


@pytest.mark.parametrize(
    ("content", "expected_fragments"),
    [
        ("id,label\n1,a\n2,\n3,b\n", ["missing", "row 1 (line 3)"]),
        ('label\na\n""\nb\n', ["missing", "row 1 (line 3)"]),
        ("label\n0\nNA\n1\n1\n", ["missing", "row 1 (line 3)"]),
        ('"","label"\n"1","a"\n"2",NA\n"3","b"\n', ["missing", "row 1 (line 3)"]),
        ("label\ncat\nCat\ndog\n", ['"Cat"', '"cat"', "letter case"]),
        ("label\n0.25\n0.5\n", ["continuous"]),
        ("id,label\n1,a\n2\n3,b\n4,b\n", ["line 3"]),
        ('id,label\n1,a\n2,"b\n', ["quotes"]),
        ("id,label\n1,a\nid,label\n3,b\n", ["repeats its header"]),
        ("label,n\na,1\nb,1\nTotal,2\n", ["totals"]),
        ("label,label\na,b\nb,a\n", ["more than one column"]),
        ("id,lable\n1,a\n2,b\n", ['no column "label"', "id, lable"]),
        ("label\n", ["empty"]),
        ("\n\n", ["empty"]),
        ("label\ndög\n".encode("cp1252"), ["encoding:"]),
        ("label\ncat\n".encode("utf-16-le"), ["encoding:"]),
    ],
)
def test_invalid_label_table_is_rejected(files, assert_input_error, content, expected_fragments):
    assert_input_error(
        expected_fragments,
        files.load_split,
        {"file": files.write_file("y.csv", content), "column": "label"},
    )


@pytest.mark.parametrize(
    ("content", "expected_fragments"),
    [
        ("a,b\n.1,.9\n.2,\n.3,.7\n", ["row 1"]),
        ("NA,NA\n.2,.8\n.3,.7\n", ["missing", "row 0"]),
        (",.9\n.2,.8\n.3,.7\n", ["missing", "row 0"]),
        ("p\n.1\n\n.3\n", ["line 3", "row 1"]),
        ("p\n.1\nabout .2\n.3\n", ["not a number", "row 1"]),
        ("label,p\n0,.1\n1,.6\n1,.3\n", ["only integers", '"label"']),
        ("p;q\n1,5;2.5\n1;2\n3;4\n", ["decimal mark", 'decimal: ","']),
        ('p\n"1,234"\n12\n5\n', ["thousands"]),
        ("3,25\n4,5\n12,75\n", ["two numbers", "separator:", "decimal:"]),
    ],
)
def test_invalid_score_table_is_rejected(files, assert_input_error, content, expected_fragments):
    assert_input_error(
        expected_fragments,
        files.read_scores,
        np.array([0, 1, 1]),
        files.write_file("p.csv", content),
    )


def test_empty_lines_that_misalign_rows_are_rejected(files, assert_input_error):
    y = files.write_file("y.csv", "y\n0\n\n1\n1\n")
    score_path = files.write_file("p.csv", "p\n.1\n.2\n\n.4\n")
    assert_input_error("empty lines at different positions", files.read_scores, y, score_path)
    assert_input_error(
        "empty line 3",
        files.read_scores,
        y,
        np.array([0.5, 0.25]),
        split={"rows": np.array([1, 2])},
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "gb18030"])
def test_configured_encoding_is_used(files, encoding):
    path = files.write_file("t.csv", COMMA_CSV.encode(encoding))
    assert read_named_columns(files, path, encoding=encoding).labels == LABELS


@pytest.mark.parametrize("header", ["dog,cat", "Dog , CAT", "p_dog,p_cat", "P(dog),P(cat)"])
def test_score_columns_are_matched_to_classes_by_name(files, header):
    path = files.write_file("p.csv", f"{header}\n.1,.9\n.8,.2\n")
    result = files.read_scores(np.array(["cat", "dog"]), path, positive="dog")
    assert result.scores == [[0.9, 0.1], [0.2, 0.8]]


def test_integer_column_names_are_matched_to_classes(files, assert_input_error):
    rows = ".1,.9\n.8,.2\n"
    assert files.read_scores(np.array([3, 7]), files.write_file("p.csv", "7,3\n" + rows)).scores[
        0
    ] == [
        0.9,
        0.1,
    ]
    y = np.array([0, 1])
    path = files.write_file("p.csv", "0,1\n" + rows)
    assert_input_error(
        "either column positions or a reordering", files.read_scores, y, path, classes=["1", "0"]
    )
    assert files.read_scores(y, path, {"classes": ["0", "1"]}, classes=["1", "0"]).scores[0] == [
        0.9,
        0.1,
    ]


def test_score_header_that_contradicts_config_is_rejected(files, assert_input_error):
    def read_score_text(content, model=None):
        files.read_scores(
            np.array(["cat", "dog"]), files.write_file("p.csv", content), model, positive="dog"
        )

    assert_input_error("only partly match", read_score_text, "dog,kat\n.1,.9\n.8,.2\n")
    assert_input_error("positive class", read_score_text, "cat\n.1\n.8\n")
    assert_input_error(
        "names its columns dog, cat",
        read_score_text,
        "dog,cat\n.1,.9\n.8,.2\n",
        {"classes": ["cat", "dog"]},
    )


def test_one_hot_columns_are_matched_by_name(files):
    path = files.write_file("y.csv", pd.get_dummies(pd.Series(LABELS)).to_csv(index=False))
    for keys in {}, {"classes": ["dög", "big cat"]}:
        assert (
            files.read_scores(path, np.array(POSITIVE_SCORES), positive="dög", **keys).labels
            == LABELS
        )


class TestIds:
    @pytest.fixture
    def y(self, files):
        return {"file": files.write_file("y.csv", "id,y\n10,0\n11,1\n12,1\n13,0\n"), "id": "id"}

    def write_scores(self, files, ids, **keys):
        content = "ID,p\n" + "".join(f"{row_id},0.{row_id or 1}\n" for row_id in ids)
        return {"file": files.write_file("p.csv", content), **(keys or {"id": "id"})}

    def test_rows_are_joined_by_id(self, files, y):
        x = {"file": files.directory / "x.parquet", "id": "id"}
        pd.DataFrame({"id": ["13", "12", "10", "11"], "v": [3, 2, 0, 1]}).set_index(
            "id"
        ).to_parquet(x["file"])
        result = files.read_scores(y, self.write_scores(files, [12, 10, 13, 11]))
        assert result.scores == [[0.10], [0.11], [0.12], [0.13]]
        rows = files.load_dataset(y, x=x).x
        assert rows.take_rows(np.arange(4)).ravel().tolist() == [0, 1, 2, 3]

    def test_validation_scores_are_joined_in_any_order(self, files, y):
        result = files.read_scores(
            y, self.write_scores(files, [11, 13]), split={"rows": np.array([3, 1])}
        )
        assert result.scores == [[0.13], [0.11]]

    @pytest.mark.parametrize(
        ("ids", "expected_fragments"),
        [
            ([10, 11, 12], ["missing", '"13"']),
            ([10, 11, 12, 13, 14], ["missing", '"14"']),
            ([10, 11, 11, 13], ["repeated", '"11"']),
            ([10, "", 12, 13], ["missing", "row 1"]),
        ],
    )
    def test_missing_or_duplicate_ids_are_rejected(
        self, files, assert_input_error, y, ids, expected_fragments
    ):
        assert_input_error(expected_fragments, files.read_scores, y, self.write_scores(files, ids))

    def test_ids_declared_for_one_table_only_are_rejected(self, files, assert_input_error, y):
        assert_input_error(
            "Set the `id` key for the labels",
            files.read_scores,
            np.array([0, 1]),
            self.write_scores(files, [1, 2]),
        )
        assert_input_error(
            "disagree", files.read_scores, y, self.write_scores(files, [13, 12, 11, 10], column="p")
        )

    def test_unnamed_indexes_are_compared_or_joined(self, files, assert_input_error):
        y = files.write_file("y.csv", pd.Series(BINARY_LABELS, name="y").to_csv())
        score_path = files.write_file(
            "p.csv", pd.DataFrame(POSITIVE_SCORES, columns=["p"])[::-1].to_csv()
        )
        assert_input_error("disagree", files.read_scores, y, score_path)
        assert (
            files.read_scores(
                {"file": y, "id": "index"}, {"file": score_path, "id": "index"}
            ).scores
            == POSITIVE_SCORES
        )


def test_inputs_that_contain_label_column_are_rejected(files, assert_input_error):
    path = files.write_file("t.csv", "a,y\n.5,0\n.7,1\n")
    assert_input_error("labels are among", files.load_split, {"file": path, "column": "y"}, x=path)


def test_reordered_training_columns_are_rejected(files, assert_input_error):
    x = files.write_file("x.csv", "a,b\n.5,.1\n.7,.2\n")
    train = files.write_file("t.csv", "b,a\n.1,.3\n")
    assert_input_error(
        "another order", files.load_split, np.arange(2), {"train": {"x": train}}, x=x
    )


@pytest.mark.parametrize("title_lines", ["sep=,\n", 'Results\n""\n', "Results\n\n", "My results\n"])
def test_title_lines_above_single_column_are_skipped(files, title_lines):
    y = files.write_file("y.csv", title_lines + format_lines(["label", *LABELS]))
    result = files.read_scores(
        y,
        files.write_file("p.csv", title_lines + format_lines(["p", *np.ravel(POSITIVE_SCORES)])),
        positive="dög",
    )
    assert (result.labels, result.scores) == (LABELS, POSITIVE_SCORES)


def test_multi_column_label_table_requires_column_key(files, assert_input_error):
    assert_input_error(
        ["set the `column` key", "n, label"],
        files.load_split,
        files.write_file("y.csv", "n,label\n5,a\n9,b\n"),
    )


@pytest.mark.parametrize("labels", [["a;b", "c;d"], ["a|b", "c|d"], ["18 39", "40 64"]])
def test_separator_inside_every_label_does_not_split_it(files, labels):
    y = {"file": files.write_file("y.csv", format_lines(["label", *labels * 2])), "column": "label"}
    assert files.load_split(y, positive=labels[0]).labels.classes == tuple(labels)


def test_headerless_labels_ending_in_number_are_not_split(files):
    y = files.write_file("y.txt", format_lines(["stage 1", "stage 2"] * 3))
    assert files.load_split(y, positive="stage 2").labels.classes == ("stage 1", "stage 2")


def test_unquoted_r_write_table_output_is_read(files):
    groups = files.write_file("g.txt", "x\n1 a\n2 b\n3 a\n")
    assert files.load_dataset(np.arange(3), groups=groups).groups.codes.tolist() == [0, 1, 0]


def test_labels_with_decimal_commas_are_one_column(files):
    path = files.write_file(
        "y.csv", format_lines(["label", *(f"{bit},0" for bit in BINARY_LABELS)])
    )
    assert files.read_scores(path, np.array(POSITIVE_SCORES)).labels == list("011010")


def test_trailing_zeros_are_preserved_unless_they_are_padding(files):
    def read_slice_values(*cells):
        site = files.write_file("s.csv", format_lines(["site", *cells]))
        return files.load_dataset(np.arange(3), slices={"s": site}).slices["s"].categories

    assert read_slice_values("10.50", "2.10", "1.05") == ("1.05", "2.1", "10.5")
    assert read_slice_values("1.9", "1.10", "1.1") == ("1.1", "1.10", "1.9")


@pytest.mark.parametrize(
    ("content", "keys", "expected"),
    [
        ("3,25\n4,5\n", {"separator": ","}, [[3, 25], [4, 5]]),
        ("3,25\n4,5\n", {"decimal": ","}, [[3.25], [4.5]]),
        ("3,25\n4,5\n", {"separator": "none"}, [[3.25], [4.5]]),
        ('p\n"1,234"\n12\n', {"decimal": "."}, [[1234], [12]]),
        ('p\n"1,234"\n12\n', {"decimal": ","}, [[1.234], [12]]),
        ("1:2\n3:4\n", {"separator": ":"}, [[1, 2], [3, 4]]),
        ("1\t2\n3\t4\n", {"separator": "tab", "header": True}, [[3, 4]]),
        ("0\n.5\n.25\n", {"header": False}, [[0], [0.5], [0.25]]),
        ("2024,3\n7,1\na,b\n1,2\n", {"skip": 2}, [[1, 2]]),
        ("2024,3\n1.5,2\n", {"skip": 1}, [[1.5, 2]]),
        ('a,b\n"1,234.5",.5\n12,"2,000"\n', {}, [[1234.5, 0.5], [12, 2000]]),
        ("a;b\n1.234;0,5\n12;1 000,5\n", {}, [[1234, 0.5], [12, 1000.5]]),
        ("a;b\n1.234;0.5\n12;7\n", {}, [[1.234, 0.5], [12, 7]]),
        ("Run,7\n\na,b\n1,2\n3,4\n5,6\n7,8\n", {}, [[1, 2], [3, 4], [5, 6], [7, 8]]),
        ('p\n[0.5 1. ]\n""\n"[0.25\n 2.  ]"\n', {}, [[0.5, 1], [np.nan] * 2, [0.25, 2]]),
    ],
)
def test_number_format_is_configured_or_detected(files, content, keys, expected):
    source = ArraySource(file=Path(files.write_file("p.csv", content)), **keys)
    np.testing.assert_array_equal(read_array(source, "scores").values, expected)


def test_numeric_header_requires_header_key_or_named_column(files, assert_input_error):
    path = files.write_file("t.csv", "kind,400.5,401.5\n" + "a,.1,.2\nb,.3,.4\n" * 2)
    assert_input_error("header: true", files.load_dataset, ["kind"], table=path)
    for y, table in ("kind", path), (["kind"], {"file": path, "header": True}):
        data = files.load_dataset(y, table=table, positive="b")
        assert (data.row_count, data.x.header) == (4, ("400.5", "401.5"))


def test_invalid_format_keys_are_rejected(files, assert_input_error):
    path = files.write_file("y.csv", "y\n0\n1\n")
    assert_input_error("one character", files.load_split, {"file": path, "separator": "::"})
    assert_input_error("empty", files.load_split, {"file": path, "skip": 9})
    assert_input_error("`skip` does not apply", files.load_split, {"file": np.arange(2), "skip": 1})


def test_line_numbers_include_line_breaks_and_empty_lines(files, assert_input_error):
    content = 'note,label\n"two\nlines",a\n \n\nx,b\n'
    for last_lines, expected_fragments in (
        ("y,\n", "row 2 (line 7)"),
        ("y\nz,a\nw,b\n", "1 cells in line 7"),
    ):
        assert_input_error(
            expected_fragments,
            files.load_split,
            {"file": files.write_file("y.csv", content + last_lines), "column": "label"},
        )


def test_unbalanced_quotes_are_rejected(files, assert_input_error):
    content = 'label\ttext\n0\t"Hello\n1\tfine\n0\t"Bye\n1\tok\n'
    assert_input_error(
        ["quotes", "line 2"],
        files.load_split,
        {"file": files.write_file("y.tsv", content), "column": "label"},
    )


@pytest.mark.parametrize("missing_cell", ["", '""', "?", "unsure"])
def test_unknown_label_excludes_its_row(files, missing_cell):
    y = files.write_file("y.csv", format_lines(["y", 10, missing_cell, 2, 2, 10, 2]))
    result = files.read_scores(
        y, np.array(POSITIVE_SCORES), unknown=[missing_cell.strip('"') or "blank"]
    )
    assert (result.labels, result.rows.tolist()) == (["10", "2", "2", "10", "2"], [0, 2, 3, 4, 5])
    assert result.layout.classes == ("2", "10")


@pytest.mark.parametrize("missing_cell", ["", '""', "NA"])
def test_missing_score_drops_its_row(files, missing_cell):
    score_path = files.write_file(
        "p.csv", format_lines(["p", 0.5, missing_cell, 0.25, 0.75, 0.5, 0.125, ""])
    )
    assert files.read_scores(
        np.array(BINARY_LABELS), score_path, {"missing": "drop"}
    ).rows.tolist() == [
        0,
        2,
        3,
        4,
        5,
    ]


def test_worksheet_is_detected_or_selected_by_key(files, assert_input_error):
    workbook = openpyxl.Workbook()
    path = str(files.directory / "t.xlsx")
    workbook.active.append(["Notes on the study"])
    for title in "first", "second":
        sheet = workbook.create_sheet(title)
        for row in [["A title"], [], list(FRAME), *FRAME.to_numpy().tolist()]:
            sheet.append(row)
        workbook.save(path)
        if title == "first":
            assert read_named_columns(files, path).scores == SCORES
    assert_input_error("first, second", read_named_columns, files, path)
    sheet_source = ArraySource(file=Path(path), key="first")
    assert read_array(sheet_source, "labels").values[:, 0].tolist() == LABELS
    workbook.remove(workbook["first"])
    sheet["A6"] = None
    workbook.save(path)
    assert_input_error(["missing", "row 2 (line 6)"], read_named_columns, files, path)


def test_parquet_categorical_list_and_nullable_columns_are_read(files, assert_input_error):
    path = str(files.directory / "t.parquet")
    frame = pd.DataFrame({"y": pd.Categorical(LABELS, ["unused", "dög", "big cat"]), "p": SCORES})
    frame.assign(gaps=pd.array([1, 0, None, 1, 0, 1])).to_parquet(path)
    y, scores = ({"file": path, "column": name} for name in "yp")
    result = files.read_scores(y, scores, positive="dög")
    assert (result.labels, result.scores) == (LABELS, SCORES)
    assert_input_error(["missing", "row 2"], files.load_split, {"file": path, "column": "gaps"})
    for name in "t.parquet", "t.xlsx":
        assert_input_error(
            "truncated",
            files.load_split,
            files.write_file("cut" + name, Path(path).read_bytes()[:-9]),
        )


@deterministic_settings
@given(
    names=st.lists(
        st.from_regex(r"k([a-zé中,;\"'| ]{0,5}[a-z])?", fullmatch=True),
        min_size=3,
        max_size=5,
        unique_by=lambda name: name.replace(" ", ""),
    ),
    data=st.data(),
    sep=st.sampled_from(",;\t"),
    index=st.booleans(),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL]),
)
def test_arbitrary_labels_and_scores_round_trip_through_csv(
    files, names, data, sep, index, quoting
):
    labels = data.draw(st.permutations(names * 2))
    row = st.lists(st.floats(allow_nan=False), min_size=len(names), max_size=len(names))
    scores = data.draw(st.lists(row, min_size=len(labels), max_size=len(labels)))
    frame = pd.DataFrame(scores, columns=names).assign(label=labels)
    decimal = "," if sep == ";" else "."
    path = files.write_file(
        "t.csv", frame.to_csv(sep=sep, index=index, quoting=quoting, decimal=decimal)
    )
    y = read_array(ArraySource(file=Path(path), column="label"), "labels")
    result = read_array(ArraySource(file=Path(path), columns=tuple(names)), "scores")
    assert (y.values.tolist(), result.values.tolist()) == (labels, scores)


@deterministic_settings
@given(st.text('01.,;"\n\t -#eaNA', max_size=40))
def test_arbitrary_text_is_read_or_raises_input_error(files, content):
    path = files.write_file("t.csv", content)
    for y, scores in (path, np.zeros(3)), (np.array([0, 1, 1]), path):
        try:
            assert len(files.read_scores(y, scores).labels) == 3
        except InputError as error:
            assert "\n" in str(error)
