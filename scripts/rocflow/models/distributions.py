"""Maps modules to the installed distributions that provide them, and reads their versions."""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from rocflow.hashing import hash_json

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"

# The directories of the standard library and of rocflow.
_BUILTIN_DIRECTORIES = (Path(os.__file__).parent, Path(__file__).parents[1])
# A shortcut for common modules: `packages_distributions` reads every distribution's file list.
_DISTRIBUTIONS_BY_MODULE = {
    "keras": ("keras", "tensorflow", "tensorflow-cpu"),
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu"),
    "PIL": ("pillow",),
    "sklearn": ("scikit-learn",),
    "tensorflow": ("tensorflow", "tensorflow-cpu"),
    "tf_keras": ("tf-keras", "tensorflow", "tensorflow-cpu"),
    "xgboost": ("xgboost", "xgboost-cpu"),
    "yaml": ("pyyaml",),
}
# Distributions whose version number identifies their code. Any other distribution may be rebuilt
# and reinstalled under the same version number.
PUBLISHED_DISTRIBUTIONS = frozenset(
    {name for names in _DISTRIBUTIONS_BY_MODULE.values() for name in names}
    | {"catboost", "h5py", "joblib", "lightgbm", "matplotlib", "numba", "numpy", "onnx", "openvino"}
    | {"pandas", "pyarrow", "safetensors", "scipy", "skops", "snakemake", "timm", "tokenizers"}
    | {"peft", "torch", "torchvision", "transformers"}
)


def is_installed(file: Path) -> bool:
    """Return whether `file` belongs to an installed package, the standard library or rocflow.

    The files of an editable install do not count as installed.
    """
    if not {"site-packages", "dist-packages"}.isdisjoint(file.parts):
        return True
    return any(map(file.is_relative_to, _BUILTIN_DIRECTORIES))


@cache
def find_distributions(module_name: str) -> Iterable[str]:
    """Return the names of the distributions that may provide the top-level module `module_name`.

    Common modules are looked up in `_DISTRIBUTIONS_BY_MODULE`. A module that cannot be imported is
    assumed to come from a distribution of the same name. The result is empty for an importable
    module that belongs to no installed distribution, such as a user's file, and for a module of an
    editable install.
    """
    if module_name in _DISTRIBUTIONS_BY_MODULE:
        return _DISTRIBUTIONS_BY_MODULE[module_name]
    spec = find_spec(module_name)
    if not spec:
        return (module_name,)  # it may be installed in the job's conda environment
    locations = spec.submodule_search_locations or [spec.origin or ""]
    module_path = Path(next(iter(locations)))
    if not is_installed(module_path):
        return ()
    if any(module_path.parent.glob(f"{module_name}-*-info")):
        return (module_name,)
    return _load_distribution_index().get(module_name, ())


@cache
def _load_distribution_index() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()


@cache
def list_local_distributions() -> tuple[str, ...]:
    """Return the names of the distributions installed from a directory, wheel or repository URL.

    Editable installs, conda packages, rocflow and `PUBLISHED_DISTRIBUTIONS` are excluded.
    """
    names = []
    for directory in dict.fromkeys(sys.path):
        for direct_url_path in Path(directory).glob("*.dist-info/direct_url.json"):
            distribution = metadata.Distribution.at(direct_url_path.parent)
            direct_url = json.loads(direct_url_path.read_bytes())
            if direct_url.get("dir_info", {}).get("editable"):
                continue
            installer = distribution.read_text("INSTALLER") or ""
            if installer.strip() != "conda":
                names.append(distribution.name)
    return tuple(
        name for name in names if name != "rocflow" and name not in PUBLISHED_DISTRIBUTIONS
    )


def get_installed_versions(distribution_names: Iterable[str]) -> dict[str, str]:
    """Return the version of each of `distribution_names` that is installed, keyed by name.

    A distribution that is not in `PUBLISHED_DISTRIBUTIONS` may be rebuilt without a new version
    number. If its RECORD file lists file hashes, a digest of those hashes follows the number, as in
    "1.2 (0123456789ab)".
    """
    return {name: version for name in distribution_names if (version := _get_version(name))}


@cache
def _get_version(name: str) -> str | None:
    try:
        distribution = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None
    if name in PUBLISHED_DISTRIBUTIONS:
        return distribution.version
    # Skip scripts and metadata files, which contain paths that are specific to this installation.
    record_lines = sorted(
        line
        for line in (distribution.read_text("RECORD") or "").splitlines()
        if ",sha" in line and not line.startswith("..") and ".dist-info/" not in line
    )
    return (
        f"{distribution.version} ({hash_json(record_lines)[:12]})"
        if record_lines
        else distribution.version
    )
