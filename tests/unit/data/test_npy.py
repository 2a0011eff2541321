"""Tests of reading labels, scores and input rows from .npy and .npz files."""

import io
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from rocflow.config.schema import ArraySource
from rocflow.io import npy_rows as rows_module
from rocflow.io.sources import open_rows

LABELS = np.array([0, 1, 2, 1, 0, 2])
STRING_LABELS = np.array(["cat", "dög", "eel"])[LABELS]
SCORES = np.arange(18).reshape(6, 3) / 32


def build_npy_header(shape, descr):
    file = io.BytesIO()
    fields = {"shape": shape, "descr": descr, "fortran_order": False}
    np.lib.format.write_array_header_1_0(file, fields)
    return file.getvalue()


@pytest.mark.parametrize(
    "dtype", ["i1", "u1", ">i2", "u8", ">u4", "f2", ">f8", "g", "O", "S1", ">U1"]
)
@pytest.mark.parametrize("shape", [(6,), (6, 1)])
def test_labels_are_read_from_any_dtype(files, dtype, shape):
    assert files.read_scores(LABELS.astype(dtype).reshape(shape), SCORES).labels == list("012102")


@pytest.mark.parametrize(
    "y",
    [
        np.char.encode(STRING_LABELS),
        np.char.encode(STRING_LABELS).astype(object),
        STRING_LABELS.astype(object),
        np.array(list(STRING_LABELS), object),
        np.asarray(pd.Series(STRING_LABELS)),
    ],
)
def test_string_labels_are_read_from_any_string_dtype(files, y):
    assert files.read_scores(y, SCORES).labels == STRING_LABELS.tolist()


@pytest.mark.parametrize("dtype", ["f2", ">f4", ">f8", "g", "O", "U10"])
@pytest.mark.parametrize("order", "CF")
def test_scores_are_read_from_any_dtype_and_order(files, dtype, order):
    assert files.read_scores(LABELS, SCORES.astype(dtype, order=order)).scores == SCORES.tolist()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_array_is_selected_by_key(files, assert_input_error, save):
    two_array_path, single_array_path = (
        str(files.directory / name) for name in ("both.npz", "one.npz")
    )
    save(two_array_path, y=STRING_LABELS.astype(object), p=SCORES)
    save(single_array_path, SCORES)
    result = files.read_scores({"file": two_array_path, "key": "y"}, single_array_path)
    assert (result.labels, result.scores) == (STRING_LABELS.tolist(), SCORES.tolist())
    assert_input_error(["2 arrays", "y, p"], files.load_split, two_array_path)
    assert_input_error('no array "z"', files.load_split, {"file": two_array_path, "key": "z"})
    assert_input_error(
        "key `column` does not apply", files.load_split, {"file": single_array_path, "column": "z"}
    )


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_object_array_pickle_executes_no_code(files, assert_input_error):
    marker_path = files.directory / "ran"
    assert_input_error(
        "could run code", files.load_split, np.array([FileCreatingPickle(marker_path), 1], object)
    )
    assert not marker_path.exists()


@pytest.mark.parametrize("item", [[1], {"a": 1}, (1,), np.zeros(2), 1j, np.datetime64("2020")])
def test_object_array_with_unsupported_item_is_rejected(files, assert_input_error, item):
    y = np.array([0, 1, None])
    y[2] = item
    assert_input_error("items other than strings and numbers", files.load_split, y)


@pytest.mark.parametrize("missing_value", [None, np.nan, pd.NA, "", " ", "nan"])
def test_missing_label_error_names_its_row(files, assert_input_error, missing_value):
    assert_input_error(
        ["missing", "row 2"], files.load_split, np.array(["a", "b", missing_value, "c"], object)
    )


def test_invalid_npy_files_are_rejected(files, assert_input_error):
    valid_content = files.save_array("whole.npy", LABELS).file.read_bytes()
    for expected_text, content in [
        ("empty", b""),
        ("Git LFS", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
        ("truncated", valid_content[:-1]),
        ("truncated", valid_content[:20]),
        ("called twice", valid_content + valid_content),
        ("is a pickle", pickle.dumps(LABELS)),
        ("not a NumPy file", b"1,2,3"),
        ("declares shape", build_npy_header((10**12,), "<i8") + bytes(80)),
        ("declares shape", build_npy_header((-1,), "<i8") + bytes(80)),
        ("declares shape", build_npy_header((3,), "|O") + pickle.dumps(LABELS.astype(object))),
    ]:
        assert_input_error(
            [expected_text, "y.npy"], files.load_split, files.write_file("y.npy", content)
        )
    assert_input_error(
        "does not exist", open_rows, ArraySource(file=files.directory / "none.npy"), None
    )
    assert_input_error("is a directory", open_rows, ArraySource(file=files.directory), None)
    assert_input_error("is a scalar", files.load_split, np.array(1))
    assert_input_error("is empty", files.load_split, np.zeros(0))
    assert_input_error("complex", files.load_split, np.zeros(3, complex))


def test_corrupt_npz_is_rejected(files, assert_input_error):
    path = files.directory / "y.npz"
    np.savez(path, np.zeros(2000, int))
    content = bytearray(path.read_bytes())
    assert_input_error(
        "truncated", files.load_split, files.write_file("cut.npz", bytes(content[:-30]))
    )
    content[9000] = 1
    assert_input_error("CRC", files.load_split, files.write_file("flipped.npz", bytes(content)))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("y.npy", build_npy_header((10**12,), "<i8"))
    assert_input_error("declares shape", files.load_split, str(path))


@pytest.mark.parametrize("shape", [(5000,), (3000, 5), (40, 60, 50, 3)])
@pytest.mark.parametrize("layout", ["npy", "swapped", "fortran", "npz", "compressed"])
@pytest.mark.parametrize("max_in_memory_bytes", [2**27, 5000])
def test_take_rows_returns_requested_rows_for_any_layout(
    files, monkeypatch, shape, layout, max_in_memory_bytes
):
    monkeypatch.setattr(rows_module, "MAX_IN_MEMORY_BYTES", max_in_memory_bytes)
    monkeypatch.setattr(rows_module, "MAX_READ_BYTES", 4096)
    rng = np.random.default_rng(0)
    x = rng.integers(1000, size=shape, dtype=np.int16)
    if layout in ("npz", "compressed"):
        source = ArraySource(file=files.directory / "x.npz", key="x")
        (np.savez if layout == "npz" else np.savez_compressed)(source.file, y=LABELS, x=x)
    else:
        arrays_by_layout = {"npy": x, "swapped": x.astype(">i2"), "fortran": np.asfortranarray(x)}
        source = files.save_array("x.npy", arrays_by_layout[layout])
    row_source = open_rows(source, None)
    assert (row_source.shape, row_source.dtype) == (shape, np.int16)
    index_batches = [rng.integers(len(x), size=size) for size in (0, 1, 2, 30, 900)]
    with ThreadPoolExecutor(2) as pool:
        for row_indices, batch in zip(
            index_batches, pool.map(row_source.take_rows, index_batches), strict=True
        ):
            assert batch.flags.c_contiguous
            np.testing.assert_array_equal(batch, x[row_indices], strict=True)


def test_file_truncated_during_read_raises_input_error(files, assert_input_error, monkeypatch):
    monkeypatch.setattr(rows_module, "MAX_IN_MEMORY_BYTES", 0)
    source = files.save_array("x.npy", np.zeros((10, 10)))
    row_source = open_rows(source, None)
    source.file.write_bytes(source.file.read_bytes()[:300])
    assert_input_error("truncated", row_source.take_rows, np.array([9]))


@pytest.mark.filterwarnings("ignore:Custom dtypes")
def test_variable_width_strings_are_read_as_labels(files):
    y = np.array(["dög", "cat", "dög"], np.dtypes.StringDType())
    assert files.read_scores(y, np.zeros(3), positive="cat").labels == y.tolist()
