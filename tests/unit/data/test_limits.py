"""Tests that oversized files are rejected, and large valid ones read, under a memory limit."""

import io
import os
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

MEMORY_LIMIT_SCRIPT = (
    "import resource; resource.setrlimit(resource.RLIMIT_AS, (1500 * 2**20,) * 2)\n"
)
READ_LABELS_SCRIPT = """
import sys
from pathlib import Path
from rocflow import InputError
from rocflow.config.schema import DatasetConfig, ArraySource, SplitConfig
from rocflow.data.dataset_reader import read_dataset
try:
    read_dataset("d", DatasetConfig(y=ArraySource(file=Path(sys.argv[1])), split=SplitConfig()))
except InputError as error:
    print(error)
"""
TAKE_ROWS_SCRIPT = """
import sys
from pathlib import Path
import numpy as np
from rocflow.config.schema import ArraySource
from rocflow.io.sources import open_rows
x = open_rows(ArraySource(file=Path(sys.argv[1])), None)
rows = np.random.default_rng(0).permutation(x.shape[0] - 1)[: 2**24 // x.shape[1]]
print(x.take_rows(np.append(rows, x.shape[0] - 1)).sum())
"""


def run_with_memory_limit(code, path):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", MEMORY_LIMIT_SCRIPT + code, str(path)]
    process = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert process.returncode == 0, process.stderr
    return process.stdout


def build_npy_header(shape, descr):
    file = io.BytesIO()
    fields = {"shape": shape, "descr": descr, "fortran_order": False}
    np.lib.format.write_array_header_1_0(file, fields)
    return file.getvalue()


def write_npz_bomb(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("y.npy", build_npy_header((2**31,), "|u1") + bytes(100))
        archive.filelist[0].file_size = 2**31 + 128


def write_sparse_workbook(path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = 1
    workbook.save(path)


def write_parquet_bomb(path):
    table = pa.table({"y": np.zeros(2**20, bool)})
    with pq.ParquetWriter(path, table.schema, compression="zstd") as writer:
        for _ in range(200):
            writer.write_table(table)


@pytest.mark.parametrize(
    ("file_name", "write_file", "expected_text"),
    [
        ("y.npy", lambda path: np.save(path, np.arange(10**6)), "limit is 10,000"),
        ("y.npy", lambda path: path.write_bytes(build_npy_header((2**40,), "<f8")), "declares"),
        (
            "y.npy",
            lambda path: path.write_bytes(build_npy_header((1,), "|O") + b"Nr\xff\xff\xff\x7f."),
            "declares",
        ),
        ("y.npz", write_npz_bomb, "declares a decompressed size"),
        ("y.xlsx", write_sparse_workbook, "empty cells"),
        ("y.parquet", write_parquet_bomb, "declares a decompressed size"),
        ("y.csv", lambda path: path.write_text("1," * 10**7), "limit of 8,000,000"),
        ("y.csv", lambda path: path.write_text("1," * 10**6), "limit is 200,000"),
    ],
)
def test_oversized_file_is_rejected_within_memory_limit(
    tmp_path, file_name, write_file, expected_text
):
    write_file(tmp_path / file_name)
    assert expected_text in run_with_memory_limit(READ_LABELS_SCRIPT, tmp_path / file_name)


def test_slice_with_too_many_values_is_rejected(files, assert_input_error):
    assert_input_error(
        "limit is 1,000", files.load_split, np.arange(1001) % 2, slices={"s": np.arange(1001)}
    )


@pytest.mark.parametrize("width", [2**10, 2**18])
def test_six_gigabyte_input_is_read_within_memory_limit(tmp_path, width):
    with (tmp_path / "x.npy").open("wb") as file:
        file.write(build_npy_header((6 * 2**30 // width, width), "|u1"))
        file.seek(6 * 2**30 - 1, os.SEEK_CUR)  # a sparse file, which uses no disk space
        file.write(b"\7")
    assert run_with_memory_limit(TAKE_ROWS_SCRIPT, tmp_path / "x.npy") == "7\n"
