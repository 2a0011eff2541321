"""Tests of tables as model inputs, mostly against what pandas reads from the same file."""

import pickle
import subprocess
import sys
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv as arrow_csv

from rocflow.config.schema import ArraySource
from rocflow.data.column_values import factorize_column
from rocflow.data.duplicates import compute_case_digests
from rocflow.io.sources import list_selected_columns, open_rows, read_array, resolve_table_header

FRAME = pd.DataFrame(
    {
        "age": [61, 45, 38, 70, 52, 45],
        "bmi": [21.5, np.nan, 30.25, 27.0, np.nan, 19.75],
        "visits": [1, np.nan, 3, 0, 2, 2],
        "smoker": [True, False, False, True, False, True],
        "city": ["Köln", None, "São Paulo, SP", "Köln", 'the "Bay"', "Oslo"],
        "grade": ["1", "2", "3+", "2", "1", "1"],
        "seen": pd.to_datetime([f"2024-0{month}-1{month}" for month in range(1, 6)] + [None]),
    }
)
ALL_ROWS = np.arange(6)


@pytest.mark.parametrize(
    ("suffix", "writer_name", "reader_name"),
    [
        ("csv", "to_csv", "read_csv"),
        ("pq", "to_parquet", "read_parquet"),
        ("xlsx", "to_excel", "read_excel"),
    ],
)
def test_dataframe_matches_pandas_names_dtypes_and_missing_values(
    tmp_path, suffix, writer_name, reader_name
):
    path = tmp_path / f"t.{suffix}"
    getattr(FRAME, writer_name)(path, index=False)
    x = pickle.loads(pickle.dumps(open_rows(ArraySource(file=path))))
    row_indices = np.array([4, 1, 5, 2])
    options = {"engine": "openpyxl"} if suffix == "xlsx" else {}
    expected = getattr(pd, reader_name)(path, **options).iloc[row_indices].reset_index(drop=True)
    pd.testing.assert_frame_equal(x.take_dataframe(row_indices), expected)
    assert x.column_kinds[:6] == ("number", "number", "number", "boolean", "text", "text")
    assert repr(x.take_rows(row_indices)[1, :6].tolist()) == "[45, nan, nan, False, nan, '2']"


def test_missing_value_tokens_match_pandas(save_source):
    source = save_source("n,t\n1.5,a\nNA,NA\n?,N/A\n2,b\n#N/A,None\n3,a\n")
    frame = open_rows(source).take_dataframe(ALL_ROWS)
    expected = pd.read_csv(source.file, na_values={"n": ["?"]})
    pd.testing.assert_frame_equal(frame, expected)


def test_numeric_columns_form_matrix_and_text_column_forms_vector(save_source):
    source = save_source("a,b,t\n1,,x y\n3,4.5,z\n")
    matrix = open_rows(replace(source, columns=("b", "a"))).take_rows(np.array([1, 0]))
    np.testing.assert_array_equal(matrix, [[4.5, 3.0], [np.nan, 1.0]], strict=True)
    texts = open_rows(replace(source, column="t"))
    assert (texts.shape, texts.take_rows(np.array([1, 0])).tolist()) == ((2,), ["z", "x y"])
    assert (x := open_rows(source)).find_unique_text_columns(np.arange(len(x))) == ["t"]


def test_text_preserves_commas_quotes_and_line_breaks(save_source):
    texts = ['Fine, "really"', "Two\n\nparagraphs, a; b", ' lead, "and" trail', "plain"] * 2
    frame = pd.DataFrame(
        {"text": [f"{text} {index}" for index, text in enumerate(texts)], "y": [0, 1] * 4}
    )
    for columns in ["text", "y"], ["text"]:
        x = open_rows(save_source(frame[columns].to_csv(index=False), column="text"))
        assert x.take_rows(np.arange(8)).tolist() == frame["text"].tolist()


def test_long_text_under_header_with_space_is_one_column(save_source):
    texts = ["so\nlong " * 20_000 + "end", "It was fine", "Never", "I liked it"]
    x = open_rows(save_source(pd.DataFrame({"review text": texts}).to_csv(index=False)))
    assert x.take_rows(np.arange(len(x))).tolist() == texts


def test_non_numeric_cell_among_measurements_is_rejected(save_source, assert_input_error):
    source = save_source("crp,b\n1.5,1\n<0.5,2\n7.25,3\n3.5,4\n")
    assert_input_error(['"<0.5"', "row 1 (line 3)", '"crp"'], open_rows, source)


def test_parquet_preserves_categories_float32_and_lists(tmp_path):
    path = tmp_path / "t.parquet"
    frame = pd.DataFrame(
        {"c": pd.Categorical(["b", None, "a"], ["b", "z", "a"]), "f": np.float32([1, 2, 3])}
    )
    frame.assign(e=[[1.0, 2.0], None, [3.0, 4.0]]).to_parquet(path)
    actual = open_rows(ArraySource(file=path, columns=("c", "f"))).take_dataframe(np.arange(3))
    pd.testing.assert_frame_equal(actual, pd.read_parquet(path)[["c", "f"]])
    lists = open_rows(ArraySource(file=path, column="e")).take_rows(np.arange(3))
    np.testing.assert_array_equal(lists, [[1, 2], [np.nan, np.nan], [3, 4]])


def test_default_inputs_exclude_index_id_and_empty_columns(save_source):
    source = save_source(",key,a,b,\n7,k1,1,2,\n3,k2,3,4,\n", id="key")
    assert resolve_table_header(source)[1] == ("key", "a", "b")
    assert list_selected_columns(source) == ("a", "b")
    assert resolve_table_header(save_source("k1,.5\nk2,.25\n"))[1] == ("0", "1")


def test_digest_depends_only_on_selected_columns(save_source):
    def compute_digest(frame):
        return open_rows(
            save_source(frame.to_csv(index=False), columns=("bmi", "city"))
        ).compute_digest({})

    equivalent_frames = [FRAME, FRAME.assign(age=0, new=1), FRAME.iloc[:, ::-1]]
    changed_frames = [
        FRAME.fillna({"bmi": 1}),
        FRAME.replace("Oslo", "Rome"),
        FRAME[::-1],
        FRAME[:-1],
    ]
    assert len(set(map(compute_digest, equivalent_frames))) == 1
    assert len(set(map(compute_digest, [FRAME, *changed_frames]))) == 5


def test_file_is_parsed_once_for_several_arrays(save_source, monkeypatch):
    calls = []
    read_csv = arrow_csv.read_csv

    def record_and_read_csv(*arguments):
        calls.append(arguments)
        return read_csv(*arguments)

    monkeypatch.setattr(arrow_csv, "read_csv", record_and_read_csv)
    source = save_source(FRAME.to_csv(index=False))
    open_rows(source)
    read_array(replace(source, column="city"), "labels")
    read_array(replace(source, column="bmi"), "scores")
    assert len(calls) == 1


def test_table_reader_does_not_import_pandas(save_source):
    code = """
import pathlib, sys
from rocflow.config.schema import ArraySource
from rocflow.data.duplicates import compute_case_digests
from rocflow.data.column_values import factorize_column
from rocflow.io.sources import open_rows, read_array
file = pathlib.Path(sys.argv[1])
open_rows(ArraySource(file=file)).take_rows([0, 1])
read_array(ArraySource(file=file, column="city", id="index"), "labels")
read_array(ArraySource(file=file, columns=("bmi", "age")), "scores")
print("pandas" in sys.modules)
"""
    file = save_source(FRAME.to_csv() + "\n").file
    process = subprocess.run([sys.executable, "-c", code, file], capture_output=True, text=True)
    assert process.stdout == "False\n", process.stderr


def test_text_preserves_whitespace_and_tokens_like_pandas(save_source):
    source = save_source("age,job\n 01, nurse\n2,nurse \n3,NaT\n4, NA\n5,NA\n6,-nan\n")
    x = open_rows(source)
    expected = pd.read_csv(source.file)
    pd.testing.assert_frame_equal(x.take_dataframe(ALL_ROWS), expected)
    pd.testing.assert_frame_equal(
        x.select_rows(ALL_ROWS[::-1]).take_dataframe(ALL_ROWS[::-1]), expected
    )
    assert x.take_rows(ALL_ROWS)[:2, 1].tolist() == [" nurse", "nurse "]


@pytest.mark.parametrize("row", ["1, a", "01,a"])
def test_spelling_changes_input_digest_but_not_case_digests(save_source, row):
    canonical = open_rows(save_source("code,job\n1,a\n2,b\n", "plain.csv"))
    respelled = open_rows(save_source(f"code,job\n{row}\n2,b\n"))
    assert canonical.compute_digest({}) != respelled.compute_digest({})
    np.testing.assert_array_equal(
        compute_case_digests(canonical, ALL_ROWS[:2]), compute_case_digests(respelled, ALL_ROWS[:2])
    )


def test_parquet_preserves_time_zone_unit_and_category_order(tmp_path):
    path = tmp_path / "t.parquet"
    digests = set()
    case_digests = set()
    grades = pd.Categorical(list("bcabca"), list("cab"), ordered=True)
    for unit, zone in ("us", None), ("us", "America/Los_Angeles"), ("ns", "+05:30"), ("ms", None):
        times = FRAME.seen.dt.as_unit(unit).dt.tz_localize("UTC").dt.tz_convert(zone)
        pd.DataFrame({"time": times, "grade": grades}).to_parquet(path)
        x = open_rows(ArraySource(file=path))
        expected = pd.read_parquet(path)
        pd.testing.assert_frame_equal(x.take_dataframe(ALL_ROWS), expected)
        assert repr(x.take_rows(ALL_ROWS)) == repr(expected.to_numpy())
        digests.add(x.compute_digest({}))
        case_digests.add(compute_case_digests(x, ALL_ROWS).tobytes())
    assert (len(digests), len(case_digests)) == (4, 1)


@pytest.mark.parametrize(("start", "scale"), [(10**18, 0), (10**25, 0), (10**18, 10)])
def test_large_parquet_decimals_stay_distinct(tmp_path, start, scale):
    path = tmp_path / "t.parquet"
    patients = list(range(start, start + 200))
    column = pa.array(list(map(Decimal, patients)), pa.decimal128(38, scale))
    pq.write_table(pa.table({"patient": column, "age": np.arange(200.0)}), path)
    assert (
        factorize_column(
            read_array(ArraySource(file=path, column="patient"), "labels")
        ).unique_values
        == patients
    )
    assert (
        read_array(ArraySource(file=path, id="patient"), "scores").ids.values.tolist() == patients
    )
    assert (
        open_rows(ArraySource(file=path)).take_dataframe(np.arange(200)).patient.tolist()
        == patients
    )


def test_parquet_decimals_are_correctly_rounded(tmp_path):
    decimals = [Decimal(cents) / 100 for cents in range(-100, 100)]
    pq.write_table(pa.table({"dose": decimals}), tmp_path / "t.parquet")
    values = open_rows(ArraySource(file=tmp_path / "t.parquet")).take_rows(np.arange(200))
    assert values.ravel().tolist() == list(map(float, decimals))


def test_large_parquet_integers_with_a_null_stay_distinct(tmp_path):
    patients = [2**60, 2**60 + 1, None]
    pq.write_table(pa.table({"patient": patients}), tmp_path / "t.parquet")
    assert (
        read_array(ArraySource(file=tmp_path / "t.parquet"), "labels").values.tolist() == patients
    )
