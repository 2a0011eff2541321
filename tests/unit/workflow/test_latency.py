"""Tests that a job waits for the files that other nodes have written."""

import threading
import time
from pathlib import Path

import pytest

from rocflow.workflow.execution.latency import wait_for_dependencies
from rocflow.workflow.execution.tasks import Schedule, TaskStatus, load_status, save_status
from unit.workflow.jobs import make_job


def wait_for_predict_task(latency_wait_seconds):
    """Wait as an evaluate job does for the task "predict", whose output is scores.npy."""
    predict_job = make_job("predict", output_paths=["scores.npy"])
    evaluate_job = make_job(
        "evaluate", dependency_ids=["predict"], latency_wait_seconds=latency_wait_seconds
    )
    wait_for_dependencies(Schedule("", [predict_job, evaluate_job]), evaluate_job)


def test_job_waits_for_late_status_and_scores():
    threading.Timer(0.1, save_status, ["predict", TaskStatus("done")]).start()
    threading.Timer(0.5, Path("scores.npy").write_text, ["scores"]).start()
    wait_for_predict_task(latency_wait_seconds=60)
    assert Path("scores.npy").exists()
    assert load_status("predict").state == "done"


@pytest.mark.parametrize(("state", "latency_wait_seconds"), [("failed", 600), ("done", 0.1)])
def test_wait_ends_on_failed_dependency_or_timeout(state, latency_wait_seconds):
    save_status("predict", TaskStatus(state))
    start_time = time.monotonic()
    wait_for_predict_task(latency_wait_seconds)
    assert time.monotonic() - start_time < 60
