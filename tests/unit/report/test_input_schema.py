"""The input schema, from a dataset to the manifest, the page and the methods paragraph."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd

from rocflow.config.load import parse_config
from rocflow.data.dataset_reader import read_dataset
from rocflow.data.input_schema import build_input_schema
from rocflow.report.datasets import build_dataset_reports
from rocflow.report.input_schema import list_schema_entries
from rocflow.report.methods import format_methods_markdown
from rocflow.store.repository import ResultsRepository
from unit.figures.helpers import make_part
from unit.report.helpers import make_run_summary


def load_dataset(**keys):
    config = parse_config({"datasets": {"d": keys}, "models": {"m": {"scores": "scores.npy"}}})
    return read_dataset("d", config.datasets["d"])


def test_table_schema_appears_in_report_and_methods(tmp_path):
    days = pd.date_range("2026-01-01", periods=10)
    table = pd.DataFrame(
        {
            "day": days,
            "seen": days.tz_localize("Europe/Paris").as_unit("ms"),
            "region": range(10),
            "a*b": pd.Categorical(list("uv") * 5),
            "embedding": [[1.0, 2.0]] * 10,
            "unused": 0.5,
            "y": [0, 1] * 4 + [0, -1],
        }
    )
    table.to_parquet(file := tmp_path / "t.parquet")
    data = load_dataset(table=file, y="y", unknown=-1, split={"by": "day", "last": "4d"})
    runtime_info = {
        "input_columns": ["seen", "region", "a*b", "embedding"],
        "read_as_text": ["region"],
    }
    schema = build_input_schema(data, data.x, [runtime_info])
    summary = make_run_summary(
        tmp_path, {"d": {"m": make_part()}}, store_options={"input_schema": schema}
    )
    [report] = build_dataset_reports(summary)
    assert report.manifest.input_schema == schema
    dates = (
        "training rows from 2026-01-01 to 2026-01-06, and validation rows from 2026-01-07 to"
        " 2026-01-09"
    )
    columns = (
        "4 columns: seen (datetime64[ms, Europe/Paris]), region (text), a*b (category), embedding"
        " (float64[2])"
    )
    entries = list_schema_entries(report.manifest)
    assert entries == [("Input schema", columns), ("Split by time", dates)]
    methods = format_methods_markdown([report])
    assert r"a\*b" in methods
    assert f"This gave {dates}. The inputs were {columns}." in methods.replace("\\", "")


def test_array_schema_has_row_shape_and_dtype(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((4, 8, 8), np.uint8))
    np.save(tmp_path / "y.npy", [0, 1, 0, 1])
    data = load_dataset(x=tmp_path / "x.npy", y=tmp_path / "y.npy", split="none")
    expected = {"kind": "array", "row_shape": [8, 8], "dtype": "uint8"}
    assert build_input_schema(data, data.x, [{}]) == expected
    assert build_input_schema(data, None, []) == {}


def test_older_version_reports_schema_not_recorded(tmp_path):
    fixture = Path(__file__).parents[2] / "fixtures" / "results-format-2"
    repository = ResultsRepository(shutil.copytree(fixture, tmp_path / "results", symlinks=True))
    [(_, text)] = list_schema_entries(repository.list_versions("d", "marker")[0].manifest)
    assert text.startswith("not recorded")
