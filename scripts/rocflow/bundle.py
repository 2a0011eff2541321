"""Paths of the files that ship with rocflow, and of its cache directory."""

from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent
# A wheel has the Snakefile, profiles and environments in `bundled`; a checkout, at its root.
_WHEEL_BUNDLE = PACKAGE_DIRECTORY / "bundled"
BUNDLE_DIRECTORY = _WHEEL_BUNDLE if _WHEEL_BUNDLE.is_dir() else PACKAGE_DIRECTORY.parents[1]
SNAKEFILE = str(BUNDLE_DIRECTORY / "Snakefile")

CACHE_DIRECTORY = Path(".rocflow")  # in the working directory, beside .snakemake
# The PYTHONPATH of jobs in conda environments. It contains only a symlink to this package.
CONDA_PYTHONPATH = CACHE_DIRECTORY / "package"
