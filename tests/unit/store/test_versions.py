"""Writing, reading and verifying stored versions."""

import json
import shutil
import subprocess
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from project import FIXTURES
from rocflow.cli import verify
from rocflow.config.schema import EvaluationConfig
from rocflow.errors import InputError
from rocflow.records import Categorical, Part, PartId, ScoreLayout
from rocflow.stats.evaluation import evaluate_parts
from rocflow.store import version_writer
from rocflow.store.arrays import pack_parts
from rocflow.store.version_writer import has_same_results


def test_parts_round_trip(store):
    parts = []
    for fold_index, rows in enumerate([np.arange(0, 300, 2), np.arange(299, 0, -2)]):
        layout = ScoreLayout(
            tuple("abc"), (2, 0, 1), None, "probabilities", (0.1 + fold_index / 2,) * 3
        )
        parts.append(
            store.make_part(
                store.rng.random((150, 3)) < 0.4,
                store.rng.random((150, 3), np.float32),
                layout=layout,
                groups=rows // 2,
                slices={"site": Categorical(rows % 3 - 1, ("=north", "南"))},
                weights=store.rng.random(150),
                known=store.rng.random((150, 3)) < 0.9,
                rows=rows,
                cases=rows,
                id=PartId(str(fold_index), 0, "7"),
            )
        )

    version = store.repository.open_version(store.publish_parts(parts).path)

    np.testing.assert_equal(list(map(asdict, version.load_parts())), list(map(asdict, parts)))
    assert (version.manifest.rows, version.manifest.groups) == (300, 150)
    np.testing.assert_array_equal(np.load(version.path / "parts.npy"), np.arange(300) // 150)
    for name, table in evaluate_parts(parts, store.evaluation).tables.items():
        np.testing.assert_equal(version.load_table(name), table)


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from([7, 15, 31]), st.integers(-2, 1))
def test_integer_downcast_is_lossless(bit_count, offset):
    values = np.array([0, 2**bit_count + offset])
    layout = ScoreLayout(("0", "1"), (None, 0), 1, "scores", None)
    slices = {"s": Categorical(values - [1, 0], ())}
    part = Part(np.arange(2), np.zeros((2, 1)), layout, values, slices, rows=values)

    arrays = pack_parts([part])

    assert arrays["rows"].tolist() == arrays["groups"].tolist() == values.tolist()
    assert arrays["slice-0"].tolist() == [-1, values[1]]
    assert arrays["groups"].itemsize * 8 == (bit_count + 1) * (1 if offset < 0 else 2)
    assert arrays["labels"].itemsize == 1


def test_identical_files_are_hard_linked_unless_corrupted(store):
    y = store.make_labels(40_000)
    part = store.make_part(y, store.make_scores(y, 0.8))
    first = store.publish_parts(part)
    with (first.path / "labels.npy").open("ab") as file:
        file.write(b"!")
    other_model = store.publish_with_auc(y, 0.7, "other")
    store.evaluation = EvaluationConfig(confidence=0.9)
    second = store.publish_parts(part)

    assert (second.path / "scores.npy").samefile(first.path / "scores.npy")
    assert (second.path / "rows.npy").stat().st_nlink == 3
    assert (second.path / "labels.npy").samefile(other_model.path / "labels.npy")
    assert list(first.find_integrity_errors()) == ["labels.npy was changed"]
    assert list(other_model.find_integrity_errors()) == []
    assert list(second.find_integrity_errors()) == []
    with (first.path / "scores.npy").open("ab") as file:
        file.write(b"!")
    with pytest.raises(InputError, match="2 integrity errors"):
        verify.run_verify(store.make_cli_options())


def test_metrics_json_omits_slices_only_above_row_limit(store, monkeypatch):
    y = store.make_labels()
    slices = {"site": Categorical(np.arange(400) % 4, tuple("abcd"))}
    for max_row_count in (version_writer.MAX_JSON_ROW_COUNT, 30):
        monkeypatch.setattr(version_writer, "MAX_JSON_ROW_COUNT", max_row_count)
        path = store.publish_scores(y, store.make_scores(y, 0.8), slices=slices).path
        table = pd.read_csv(path / "metrics.csv")
        records = pd.read_json(path / "metrics.json")

        assert table.slice.nunique() == 4
        expected = table[table.slice.isna()] if max_row_count == 30 else table
        assert list(records) == list(table)
        np.testing.assert_allclose(records.value, expected.value, atol=1e-9)


def test_secrets_and_paths_are_redacted_but_change_version_id(store, tmp_path):
    y = store.make_labels()
    part = store.make_part(y, store.make_scores(y, 0.8))
    inputs = {"/home/ann/a/x.npy": "1", "/home/ann/b/x.npy": "2", str(tmp_path / "y.npy"): "3"}
    for password in ("hunter2", "hunter3"):
        params = {"uri": f"mysql://db:{password}@host/x", "out": "/home/ann/cache"}
        version = store.publish_parts(
            part, params=params, inputs=inputs, runtime_info={"as": password}
        )
        failed_result = replace(
            store.record_run(version).model_results[0], model="bad", version=None, params=params
        )
        error = f"login {password} refused in /home/ann/net.py"
        summary = store.record_run(
            version, replace(failed_result, error=error, meta={"token": "hunter4"})
        )

    assert len(store.repository.list_versions()) == 2
    assert summary.history[-1].changed == "model (a secret or a path)"
    assert sorted(version.manifest.inputs.values()) == ["1", "2", "3"]
    for file in (path for path in store.root_directory.rglob("*") if path.is_file()):
        for sensitive_text in ("hunter", "/ann", str(tmp_path)):
            assert sensitive_text.encode() not in file.read_bytes(), file


def test_has_same_results_tolerates_only_rounding_error(store):
    y = store.make_labels()
    parts = [store.make_part(y, store.make_scores(y, 0.8))]
    version = store.publish_parts(parts)
    evaluation = evaluate_parts(parts, store.evaluation)

    def scale_lower_limits(factor):
        metrics = evaluation.tables["metrics"]
        tables = evaluation.tables | {"metrics": metrics | {"low": metrics["low"] * factor}}
        return replace(evaluation, tables=tables)

    assert has_same_results(version, parts, scale_lower_limits(1 + 1e-13))
    assert not has_same_results(version, parts, scale_lower_limits(1.0001))
    assert not has_same_results(version, [replace(parts[0], rows=np.arange(400) + 1)], evaluation)


@pytest.mark.parametrize("name", ["summary.csv", "report.html", "d/roc.png", "runs.jsonl"])
def test_directory_with_foreign_files_is_rejected(store, name):
    (store.root_directory / name).parent.mkdir(parents=True)
    (store.root_directory / name).write_text('{"mine": 1}')
    y = store.make_labels()

    with pytest.raises(InputError, match=name):
        store.publish_with_auc(y, 0.8)

    assert [path for path in store.root_directory.rglob("*") if path.is_file()] == [
        store.root_directory / name
    ]
    (store.root_directory / name).rename(store.root_directory / "notes.txt")
    store.record_run(store.publish_with_auc(y, 0.8))
    store.repository.check_ownership()


@pytest.mark.parametrize("is_format_1", [False, True])
def test_results_are_readable_after_git_autocrlf_without_symlinks(store, tmp_path, is_format_1):
    def run_git(*arguments):
        settings = ["core.autocrlf=true", "core.symlinks=false", "user.name=a", "user.email=a@b"]
        options = [part for setting in settings for part in ("-c", setting)]
        subprocess.run(["git", *options, *arguments], check=True, capture_output=True)

    if is_format_1:
        shutil.copytree(FIXTURES / "results-format-1", store.root_directory, symlinks=True)
    else:
        y = store.make_labels()
        store.record_run(
            store.publish_parts(store.make_part(y, store.make_scores(y, 0.8), ("a\r\nb", "c")), "m")
        )
    original_version = store.get_latest_version("m")
    run_git("init", ".")
    run_git("add", "results")
    run_git("commit", "-m", "Keep the results")
    run_git("clone", ".", "clone")
    store.root_directory = tmp_path / "clone/results"

    verify.run_verify(store.make_cli_options())
    cloned_version = store.get_latest_version("m")
    np.testing.assert_equal(
        cloned_version.load_table("confusion"), original_version.load_table("confusion")
    )
    assert (b"\r\n" in (cloned_version.path / "manifest.json").read_bytes()) == is_format_1
    assert store.record_run(cloned_version).history[-1].version == original_version.manifest.version
    manifest_path = store.root_directory / "d/m/latest/manifest.json"
    assert json.loads(manifest_path.read_bytes())["model"] == "m"
