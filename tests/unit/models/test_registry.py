"""Tests the dependencies and validation errors that the planner finds for a model."""

import json
import shutil
import subprocess
import sys
import zipfile
from hashlib import sha256
from importlib import metadata
from pathlib import Path

import pytest

from rocflow.config.schema import ModelConfig, PreprocessConfig
from rocflow.errors import InputError
from rocflow.models import base
from rocflow.models.registry import find_dependencies, get_loader, validate_model


def create_files(*files):
    for file in map(Path, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("# content")


def test_function_dependencies_include_depends_and_files_in_params():
    expected_files = ["f.py", "w/a.npy", "w/deep/b.npy", "t/1.txt", "t/2.txt", "named.json"]
    create_files(*expected_files, "w/__pycache__/x.pyc", "t/other.csv")
    Path("w/deep/loop").symlink_to("..")
    Path("w/deep/self").symlink_to("self")
    params = {"table": [{"file": "named.json"}], "mode": "r", "long": "x" * 5000, 1: float("nan")}
    model = ModelConfig(function="f.py:make", depends=(Path("w"), Path("t/*.txt")), params=params)
    dependencies = find_dependencies("m", model)
    assert sorted(map(str, dependencies.files.values())) == sorted(expected_files)
    assert "named.json" not in json.dumps(dependencies.settings, allow_nan=False, sort_keys=True)


def test_dependencies_are_independent_of_file_locations():
    create_files("a/net.h5", "a/layers.py", "a/side/x.txt")
    shutil.copytree("a", "b")
    Path("b/net.h5").rename("b/renamed.hdf5")
    first, second = (
        find_dependencies(
            name,
            ModelConfig(
                file=file,
                custom_objects={"L": f"{file.parent}/layers.py:L"},
                depends=(file.parent / "side",),
            ),
        )
        for name, file in {"m": Path("a/net.h5"), "n": Path("b/renamed.hdf5").absolute()}.items()
    )
    assert len(first.files) == 3
    assert (first.files.keys(), first.settings) == (second.files.keys(), second.settings)


def test_settings_include_only_keys_that_change_scores():
    create_files("m.h5", "l.py")

    def serialize_settings(**keys):
        return json.dumps(find_dependencies("m", ModelConfig(file=Path("m.h5"), **keys)).settings)

    changes = [
        {},
        {"head": "a"},
        {"precision": "bfloat16"},
        {"preprocess": PreprocessConfig(mean=(1.0,))},
        {"custom_objects": {"L": "l.py:A"}},
        {"custom_objects": {"L": "l.py:B"}},
    ]
    assert len({serialize_settings(**keys) for keys in changes}) == len(changes)
    assert (
        serialize_settings(trust=True, batch_size=2, threshold=0.1, classes=("a", "b"))
        == serialize_settings()
    )


def test_estimator_source_is_tracked_unless_installed(monkeypatch):
    dependencies = find_dependencies("m", ModelConfig(estimator="xgboost.XGBClassifier"))
    assert not dependencies.files
    assert {"scikit-learn", "xgboost", "xgboost-cpu"} <= set(dependencies.libraries)
    create_files(
        "src/editable/__init__.py", "src/editable/net.py", "src/editable/notes.txt", "local.py"
    )
    monkeypatch.syspath_prepend("src")
    files = find_dependencies("m", ModelConfig(estimator="editable.net.Net")).files
    assert [file.name for file in files.values()] == ["__init__.py", "net.py"]
    assert list(find_dependencies("m", ModelConfig(estimator="local.Net")).files) == [
        "estimator/local.py"
    ]


def test_function_libraries_are_derived_from_its_imports():
    Path("f.py").write_text("import os, numpy as np\ndef f():\n    from dateutil.tz import UTC")
    dependencies = find_dependencies("m", ModelConfig(function="f.py:f", depends=()))
    assert dependencies.libraries == ("numpy", "python-dateutil")


@pytest.mark.parametrize(
    "source",
    [
        "lazy import numpy",
        "lazy import os, numpy.linalg as linalg",
        "lazy from numpy.linalg import norm",
        "lazy from numpy import (\n    array,\n)",
        "\ufeffimport numpy",
        "import os; import numpy",
        "import os, \\\n    numpy",
        "try: import numpy\nexcept ImportError: pass",
        "import numpy\n'''\nfrom scipy we take nothing\n'''",
    ],
)
def test_import_scan_finds_every_statement_form(source):
    Path("f.py").write_text(source)
    assert find_dependencies("m", ModelConfig(function="f.py:f", depends=())).libraries == (
        "numpy",
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"function": "gone.py:f", "depends": ()}, "gone.py, which does not exist"),
        ({"function": "f.py", "depends": ()}, "file.py:name"),
        ({"function": "f.py:f", "depends": (Path("gone"),)}, "gone, which matches no file"),
        ({"function": "f.py:f", "depends": (Path(),)}, "contains the working directory"),
        ({"file": Path("f.py")}, r"not a supported model format.*\.onnx"),
        ({"file": Path("gone.h5")}, "does not exist"),
    ],
)
def test_invalid_reference_raises_input_error(keys, message):
    create_files("f.py")
    with pytest.raises(InputError, match=message):
        find_dependencies("m", ModelConfig(**keys))


def test_option_unsupported_by_the_loader_is_rejected():
    with pytest.raises(InputError, match=r"models\.m\.head does not apply"):
        validate_model("m", ModelConfig(file=Path("m.skops"), head="a"), check_libraries=True)


@pytest.mark.parametrize(
    ("file", "extra"), [("m.h5", "keras"), ("m.onnx", "onnx"), ("m.pt2", "torch")]
)
def test_missing_library_error_names_the_extra(monkeypatch, file, extra):
    create_files(file)
    monkeypatch.setattr(base, "find_spec", lambda module: None)
    assert get_loader(ModelConfig(file=Path(file))).environment == extra
    with pytest.raises(InputError, match=rf"\.\[{extra}\]"):
        validate_model("m", ModelConfig(file=Path(file)), check_libraries=True)


def test_directory_in_params_is_tracked():
    create_files("f.py", "a/weights/w.bin", "a/weights/deep/v.bin", "out/results/summary.csv")
    shutil.copytree("a/weights", "moved")

    def find_for_directory(directory):
        model = ModelConfig(function="f.py:f", depends=(), params={"where": directory})
        return find_dependencies("m", model, Path("out/results"))

    original = find_for_directory("a/weights")
    moved = find_for_directory(Path("moved").absolute())
    assert set(map(str, original.files.values())) == {
        "f.py",
        "a/weights/w.bin",
        "a/weights/deep/v.bin",
    }
    assert (original.files.keys(), original.settings) == (moved.files.keys(), moved.settings)
    for directory in (".", "", "/", "out", str(Path.cwd()), str(Path("out").absolute())):
        assert list(find_for_directory(directory).files) == ["function"]
        assert str(Path.cwd()) not in json.dumps(find_for_directory(directory).settings)


LIBRARY_VERSIONS_SCRIPT = """
import json, pathlib
from rocflow.config.schema import ModelConfig
from rocflow.models.distributions import get_installed_versions
from rocflow.models.registry import find_dependencies

models = [
    ModelConfig(estimator="mylab.Net"),
    ModelConfig(file=pathlib.Path("m.joblib"), trust=True),
    ModelConfig(estimator="sklearn.svm.SVC"),
]
libraries = [find_dependencies("m", model).libraries for model in models]
print(json.dumps([get_installed_versions(names) for names in libraries]))
"""


def test_rebuilt_package_with_the_same_number_gets_a_different_version():
    def install_and_get_versions(source, site_directory):
        dist_info = "mylab-1.0.dist-info"
        wheel = Path(site_directory, "mylab-1.0-py3-none-any.whl")
        create_files("m.joblib", wheel)
        members = {
            "mylab.py": source,
            f"{dist_info}/METADATA": "Metadata-Version: 2.1\nName: mylab\nVersion: 1.0\n",
            f"{dist_info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        record = [
            f"{name},sha256={sha256(text.encode()).hexdigest()},1" for name, text in members.items()
        ]
        members[f"{dist_info}/RECORD"] = "\n".join([*record, f"{dist_info}/RECORD,,"])
        with zipfile.ZipFile(wheel, "w") as archive:
            for name, text in members.items():
                archive.writestr(name, text)
        target = Path(site_directory, "site-packages").absolute()
        install_arguments = [
            "pip",
            "install",
            "-q",
            "--no-index",
            "--no-deps",
            "--target",
            target,
            wheel,
        ]
        subprocess.run([sys.executable, "-m", *install_arguments], check=True, capture_output=True)
        script = f"import sys; sys.path.append({str(target)!r})\n{LIBRARY_VERSIONS_SCRIPT}"
        return json.loads(subprocess.check_output([sys.executable, "-c", script]))

    original = install_and_get_versions("A = 1", "a")
    moved = install_and_get_versions("A = 1", "b")
    changed = install_and_get_versions("A = 2", "c")
    assert original == moved
    assert [old != new for old, new in zip(original, changed, strict=True)] == [True, True, False]
    assert original[2] == {"scikit-learn": metadata.version("scikit-learn")}
