"""Fixtures that log scores and run commands in a temporary working directory."""

import signal
import sys

import numpy as np
import pytest

import rocflow
from rocflow.cli.main import main


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def log_scores(working_directory, monkeypatch):
    """A function that logs 300 synthetic scores, whose AUC falls as `noise_scale` grows.

    Figure rendering is stubbed out, for speed.
    """
    monkeypatch.setattr(
        "rocflow.api.version_logger.render_version_figures",
        lambda *arguments: {"roc.svg": b"<svg/>"},
    )
    rng = np.random.default_rng(0)
    y = np.arange(300) % 3 == 0
    clean_scores = rng.normal(2 * y - 1)
    noise = rng.normal(size=300)

    def log_scores(noise_scale, rows=slice(None), **keywords):
        scores = clean_scores + noise_scale * noise
        default_keywords = {"dataset": "val", "model": "net", "output": "logits"}
        return rocflow.log(y[rows].astype(int), scores[rows], **default_keywords | keywords)

    return log_scores


@pytest.fixture
def run_command(working_directory, monkeypatch, capsys):
    """A function that runs the CLI in this process, and returns its stdout or its error message."""

    def run_command(*arguments, expect_success=True):
        monkeypatch.setattr(sys, "argv", ["rocflow", *map(str, arguments)])
        if expect_success:
            main()
            return capsys.readouterr().out
        with pytest.raises(SystemExit) as exit_info:
            main()
        return str(exit_info.value.code)

    original_handler = signal.getsignal(signal.SIGPIPE)
    yield run_command
    signal.signal(signal.SIGPIPE, original_handler)
