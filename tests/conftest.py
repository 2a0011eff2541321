"""Shared fixtures, and deselection of the tests whose system requirements are not installed."""

import os
import shutil
from pathlib import Path

import pytest

from project import Project
from rocflow import InputError

REQUIREMENTS_BY_MARKER = {
    "browser": ("chromium", bool(shutil.which("chromium"))),
    "cluster": ("root and slurm-wlm", os.geteuid() == 0 and bool(shutil.which("sbatch"))),
    "conda": ("conda", bool(shutil.which("conda"))),
    "latex": ("pdflatex and pdftotext", all(map(shutil.which, ("pdflatex", "pdftotext")))),
    "font": ("fonts-noto-cjk", any(Path("/usr/share/fonts").rglob("*CJK*"))),
}


def pytest_addoption(parser):
    parser.addoption("--everything", action="store_true", help="deselect no test, as in CI")


def get_unmet_requirements(config):
    """Map each marker whose tests cannot run here to its requirement. Empty with --everything."""
    if config.getoption("--everything"):
        return {}
    return {
        marker: requirement
        for marker, (requirement, is_met) in REQUIREMENTS_BY_MARKER.items()
        if not is_met
    }


def pytest_collection_modifyitems(config, items):
    unmet_markers = get_unmet_requirements(config).keys()
    selected_items = []
    deselected_items = []
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker("browser")
        if unmet_markers & {marker.name for marker in item.iter_markers()}:
            deselected_items.append(item)
        else:
            selected_items.append(item)
    config.hook.pytest_deselected(items=deselected_items)
    items[:] = selected_items


def pytest_terminal_summary(terminalreporter, config):
    for marker, requirement in get_unmet_requirements(config).items():
        terminalreporter.write_line(f"Deselected the {marker} tests: they require {requirement}.")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def assert_input_error():
    """Return `assert_input_error(expected_texts, function, *args, **kwargs)`.

    It asserts that the call raises an InputError that contains each of `expected_texts` (a string
    or a list of strings), and has a hint on a second line.
    """

    def check_call(expected_texts, function, /, *args, **kwargs):
        with pytest.raises(InputError) as exception_info:
            function(*args, **kwargs)
        message = str(exception_info.value)
        assert "\n" in message
        if isinstance(expected_texts, str):
            expected_texts = [expected_texts]
        for expected_text in expected_texts:
            assert expected_text in message

    return check_call
