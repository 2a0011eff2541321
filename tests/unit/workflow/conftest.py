"""Fixtures for the tests of the workflow engine."""

import pytest


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run each test in an empty directory, because the cache and run state have relative paths."""
    monkeypatch.chdir(tmp_path)
