"""Results directories as each release wrote them, which must all stay readable.

The fixtures must never be modified.
"""

import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from project import FIXTURES
from rocflow.analysis.finalization import load_run_summary
from rocflow.analysis.summary_files import write_summary_files
from rocflow.cli import verify
from rocflow.config.schema import GateConfig
from rocflow.stats.evaluation import evaluate_parts
from rocflow.store.event_log import EventLog
from rocflow.store.log_records import Criterion
from rocflow.store.training_records import load_training_record
from rocflow.store.version_lookup import resolve_reference
from rocflow.store.version_writer import Provenance, publish_version


def copy_fixture(store, format_number):
    fixture_directory = FIXTURES / f"results-format-{format_number}"
    shutil.copytree(fixture_directory, store.root_directory, symlinks=True)


@pytest.mark.parametrize("format_number", [1, 2, 3])
def test_every_version_opens_and_summary_files_are_reproduced(store, format_number):
    copy_fixture(store, format_number)
    names = ("summary", "history", "gates")
    original_tables = {name: pd.read_csv(store.root_directory / f"{name}.csv") for name in names}
    verify.run_verify(store.make_cli_options())

    write_summary_files(store.repository, load_run_summary(store.repository, None))

    for name, table in original_tables.items():
        columns = [column for column in table if column not in ("could_be_best", "selection_low")]
        pd.testing.assert_frame_equal(
            pd.read_csv(store.root_directory / f"{name}.csv")[columns], table[columns]
        )
    for version in store.repository.list_versions():
        aucs = [
            roc_auc_score(part.labels, part.scores[:, -1], sample_weight=part.weights)
            for part in version.load_parts()
        ]
        assert version.manifest.format == format_number
        assert version.get_headline_estimate("roc_auc").value == pytest.approx(np.mean(aucs))
        tables = {name: version.load_table(name) for name in version.table_names}
        assert tables["metrics"]["rows"][0] == version.manifest.rows == 60
        assert tables["metrics"]["positives"][0] == 30


def test_format_2_keeps_its_parts_meta_notes_and_verdicts(store):
    copy_fixture(store, 2)
    summary = load_run_summary(store.repository, None)
    marker, logged = (result.version for result in summary.model_results)

    assert [part.id.fold for part in marker.load_parts()] == ["0", "1"]
    assert (marker.manifest.cases_from, logged.manifest.step) == ("id", 3)
    assert [result.meta for result in summary.model_results] == [{"assay": "B"}, {"lr": 0.01}]
    assert [note.text for note in summary.notes] == ["before the new assay"]
    assert [verdict.rule for verdict in store.get_stopping_verdicts(marker)] == ["at_least 0.9"]


def test_format_3_keeps_its_schema_findings_and_exports(store):
    copy_fixture(store, 3)
    (version,) = store.repository.list_versions()
    (record_path,) = (store.root_directory / ".exports").iterdir()

    assert version.manifest.input_schema["columns"] == {"amount": "float64", "reason": "text"}
    assert [finding.column for finding in version.manifest.findings] == ["reason"]
    assert len(np.unique(version.load_parts()[0].days)) == 10
    assert list(load_training_record(store.repository, record_path.stem).rows) == list(range(60))


def test_previous_skips_version_added_by_format_upgrade(store):
    copy_fixture(store, 2)
    older, latest = (
        store.repository.get_version(*entry.key)
        for entry in EventLog(store.repository).history
        if entry.model == "marker"
    )
    version_inputs = latest.manifest.version_inputs | {"rocflow": {"code": "upgraded"}}
    provenance = Provenance(
        dataset="d",
        model="marker",
        version_inputs=version_inputs,
        dataset_row_count=60,
        inputs=latest.manifest.inputs,
    )
    evaluation = evaluate_parts(latest.load_parts(), latest.get_settings())

    summary = store.record_run(
        publish_version(store.repository, provenance, latest.load_parts(), evaluation, {})
    )

    assert summary.history[-1].changed == "rocflow (format 3)"
    assert resolve_reference(store.repository, "marker@previous") == older.path


def test_format_1_version_is_a_gate_reference(store):
    copy_fixture(store, 1)
    best = max(
        store.repository.list_versions("d", "m"),
        key=lambda version: version.get_headline_estimate("roc_auc").value,
    )
    y = np.r_[best.load_parts()[0].labels, 1]
    regressed_version = store.publish_parts(
        store.make_part(y, store.make_scores(y, 0.5), cases=np.arange(61)), "m"
    )

    verdict = store.evaluate_gate(
        GateConfig(metric="roc_auc", against="best", margin=0.01), regressed_version
    )

    assert (verdict.verdict, verdict.against.version) == ("fail", best.manifest.version)
    assert "the 60 cases that they share" in verdict.reason


def test_format_1_verdicts_are_read_from_gates_csv(store):
    copy_fixture(store, 1)
    latest = store.get_latest_version("m")
    with (store.root_directory / "gates.csv").open("a") as gates_file:
        gates_file.write(
            'd,m,recall,"at_least 1, class 0, slice site=north",0.9,0.8,0.95,fail,True,No.\n'
        )
    assert [verdict.reason for verdict in store.get_stopping_verdicts(latest)] == ["No."]
    assert EventLog(store.repository).criteria == {
        Criterion("recall", "higher", None, "0", "site=north")
    }
