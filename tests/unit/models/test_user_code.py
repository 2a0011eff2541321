"""Tests that user code is executed only from the bytes that were hashed into the version."""

import os
import pickle
import py_compile
import sys
from pathlib import Path

import numpy as np
import pytest

from rocflow.errors import InputError
from rocflow.models import runner

X = np.random.default_rng(0).random((40, 2))
Y = np.arange(40) % 2
FACTORY_SOURCE = "\ndef make():\n    return lambda x: x * helper.FACTOR\n"
ESTIMATOR_SOURCE = """
from sklearn.linear_model import LogisticRegression
from .scale import FACTOR

class Scaled(LogisticRegression):
    def predict_proba(self, x):
        return super().predict_proba(x) * FACTOR
"""


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    "statement",
    [
        "import helper",
        "from code_ import helper",
        "try:\n    import helper\nexcept Exception:\n    class helper: FACTOR = 1",
        "from importlib import util\nspec = util.spec_from_file_location('h', 'code_/helper.py')\n"
        "spec.loader.exec_module(helper := util.module_from_spec(spec))",
    ],
)
def test_untracked_import_is_rejected_until_listed_in_depends(harness, statement):
    write_file("code_/helper.py", "open('ran', 'w').close()\nFACTOR = 2")
    write_file("code_/f.py", statement + FACTORY_SOURCE)
    with pytest.raises(InputError, match=r"(?s)imports code_/helper\.py.*models\.m\.depends"):
        harness(X, Y, function="code_/f.py:make")
    assert not Path("ran").exists()
    for depends in ("code_/helper.py", "code_", "code_/*.py"):
        prediction = harness(X, Y, function="code_/f.py:make", depends=[depends])
        np.testing.assert_array_equal(prediction.scores, 2 * X)


def test_late_import_from_an_editable_install_is_rejected(harness, monkeypatch, tmp_path_factory):
    editable_directory = tmp_path_factory.mktemp("editable")
    write_file(editable_directory / "mylab.py", "FACTOR = 2")
    monkeypatch.syspath_prepend(editable_directory)
    write_file("f.py", "def make():\n    return lambda x: x * __import__('mylab').FACTOR")
    with pytest.raises(InputError, match=r"mylab\.py"):
        harness(X, Y, function="f.py:make")


def test_stale_bytecode_with_the_same_size_and_mtime_is_ignored(harness, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    write_file("helper.py", "FACTOR = 2")
    write_file("f.py", "import helper" + FACTORY_SOURCE)
    original_stat = Path("helper.py").stat()
    bytecode_path = Path(py_compile.compile("helper.py"))
    write_file("helper.py", "FACTOR = 3")
    os.utime("helper.py", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    prediction = harness(X, Y, function="f.py:make", depends=["helper.py"])
    np.testing.assert_array_equal(prediction.scores, 3 * X)
    assert list(bytecode_path.parent.iterdir()) == [bytecode_path]


def test_code_modified_after_planning_is_not_executed(harness):
    write_file("f.py", "def make():\n    return lambda x: x")
    context = harness.build_context(X, Y, function="f.py:make")
    write_file("f.py", "open('ran', 'w').close()")
    with pytest.raises(InputError, match=r"f\.py changed during the run"):
        harness.run_model(context)
    assert not Path("ran").exists()


@pytest.mark.parametrize("file", ["json.py", "my model.v2.py", "模型/numpy.py"])
def test_source_file_may_have_any_name(harness, file):
    write_file(
        file,
        "import json, numpy\ndef make():\n    return lambda x: numpy.sqrt(x) * json.loads('2')",
    )
    np.testing.assert_array_equal(harness(X, Y, function=f"{file}:make").scores, 2 * np.sqrt(X))


def test_file_named_like_a_library_can_import_that_library(harness):
    write_file(
        "own/colorsys.py", "from colorsys import ONE_THIRD\ndef make():\n    return lambda x: x"
    )
    np.testing.assert_array_equal(harness(X, Y, function="own/colorsys.py:make").scores, X)


def test_estimator_package_in_the_working_directory_is_reimported(harness):
    write_file("lab/__init__.py", "")
    write_file("lab/linear.py", ESTIMATOR_SOURCE)
    for factor in (2, 3):
        write_file("lab/scale.py", f"FACTOR = {factor}")
        prediction = harness(X, Y, estimator="lab.linear.Scaled")
        np.testing.assert_allclose(prediction.scores.sum(axis=1), factor)


def test_run_restores_environment_and_sys_path(harness):
    write_file("f.py", "def make():\n    return lambda x: x")
    original_state = os.environ.copy(), sys.path.copy()
    harness(X, Y, function="f.py:make")
    assert (os.environ, sys.path) == original_state


@pytest.mark.parametrize(
    "statement",
    ["__lazy_modules__ = ['helper']\nimport helper"]
    + (["lazy import helper"] if sys.version_info >= (3, 15) else []),
)
def test_lazy_import_is_guarded_and_exported(harness, statement):
    write_file("helper.py", "def double(x):\n    return 2 * x")
    write_file(
        "f.py",
        f"{statement}\n"
        "from sklearn.linear_model import LogisticRegression\n"
        "class Doubled(LogisticRegression):\n"
        "    def predict_proba(self, x):\n"
        "        return super().predict_proba(helper.double(x))\n",
    )
    with pytest.raises(InputError, match=r"imports helper\.py"):
        harness(X, Y, estimator="f.py:Doubled")

    prediction = harness(X, Y, estimator="f.py:Doubled", depends=["helper.py"])
    runner.export_estimator(harness.last_context, Path("artifact"), Path("exported.joblib"))

    Path("helper.py").unlink()
    exported = pickle.loads(Path("exported.joblib").read_bytes())
    np.testing.assert_allclose(
        exported.predict_proba(X[harness.last_context.split.validation_indices]), prediction.scores
    )
