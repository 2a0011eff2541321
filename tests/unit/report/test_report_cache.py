"""The report is rendered only if its inputs changed, or one of its files is missing or modified."""

import pytest

from rocflow.report import html_renderer
from rocflow.report.page import write_report
from rocflow.store.repository import ResultsRepository
from unit.figures.helpers import make_part
from unit.report.helpers import make_run_summary


@pytest.fixture
def run_workflow(tmp_path, monkeypatch):
    """Return a function that simulates a run of one model, and returns whether it rendered."""
    calls = []
    render_report = html_renderer.render_report

    def record_call(*args):
        calls.append(args)
        return render_report(*args)

    monkeypatch.setattr(html_renderer, "render_report", record_call)

    def run_model(predictions, **options):
        calls.clear()
        summary = make_run_summary(tmp_path, {"data": {"m": predictions}}, **options)
        write_report(ResultsRepository(tmp_path / "results"), summary, {}, 0, tmp_path / "cache")
        return bool(calls)

    return run_model


def test_report_is_rendered_again_only_after_change(run_workflow):
    assert run_workflow(make_part()) and not run_workflow(make_part())
    assert run_workflow(make_part(), meta={"m": {"lr": 1}})
    assert run_workflow(make_part(seed=1))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cache/report.json", b""),
        ("cache/report.json", b'{"files": 3}'),
        ("results/report.html", b"edited"),
        ("results/data/roc.png", None),
    ],
)
def test_missing_or_corrupt_file_is_regenerated(run_workflow, tmp_path, name, content):
    run_workflow(make_part(row_count=30))
    path = tmp_path / name
    original_content = path.read_bytes()
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    assert run_workflow(make_part(row_count=30)) and path.read_bytes() == original_content


def test_roc_png_is_deleted_if_all_models_failed(run_workflow, tmp_path):
    run_workflow(make_part())
    run_workflow("it raised Error")
    assert not (tmp_path / "results/data/roc.png").exists()
    assert "it raised Error" in (tmp_path / "results/report.html").read_text()
