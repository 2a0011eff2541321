"""Write the lock files and conda environments in this directory from pyproject.toml: `make lock`.

Each file is resolved by itself, so a library is held back only where a requirement needs that.
"""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

ENVS_DIRECTORY = Path(__file__).parent
PYTHON_VERSION = (ENVS_DIRECTORY.parent / ".python-version").read_text().strip()
HEADER = "# Written by `make lock` from pyproject.toml.\n"
# torch pins these itself, and a CPU build of it needs none of them.
CUDA_PACKAGE = re.compile(r"nvidia-|cuda-|triton=")


def resolve_pins(requirements: list[str], *options: str | Path) -> list[str]:
    """Return the newest versions that satisfy `requirements`. `options` are passed to uv."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet"]
    command += ["--no-header", "--no-annotate", "--python-version", PYTHON_VERSION]
    output = subprocess.check_output([*command, *options], input="\n".join(requirements), text=True)
    return [line for line in output.splitlines() if not CUDA_PACKAGE.match(line)]


def write_lock_file(name: str, requirements: list[str]) -> None:
    """Resolve `requirements` for all platforms, and write the pins to envs/`name`.txt."""
    pins = resolve_pins(requirements, "--universal")
    (ENVS_DIRECTORY / f"{name}.txt").write_text(HEADER + "\n".join(pins) + "\n")


def write_conda_environment(name: str, requirements: list[str]) -> None:
    """Resolve `requirements`, and write the conda environment file envs/`name`.yaml.

    The pins are constrained to those of run.txt, because the main environment unpickles the models
    that jobs fit in this one.
    """
    pins = resolve_pins(requirements, "--constraints", ENVS_DIRECTORY / "run.txt")
    lines = ["channels:", "  - conda-forge", "dependencies:", f"  - python={PYTHON_VERSION}"]
    lines += ["  - pip", "  - pip:"]
    lines += [f"      - {pin}" for pin in pins]
    (ENVS_DIRECTORY / f"{name}.yaml").write_text(HEADER + "\n".join(lines) + "\n")


def main() -> None:
    pyproject = tomllib.loads((ENVS_DIRECTORY.parent / "pyproject.toml").read_text())
    core_requirements = pyproject["project"]["dependencies"]
    extras = pyproject["project"]["optional-dependencies"]
    groups = pyproject["dependency-groups"]
    all_extras = [requirement for extra in extras.values() for requirement in extra]

    write_lock_file("installer", groups["installer"])
    write_lock_file("run", core_requirements)
    write_lock_file("test-core", core_requirements + groups["test-core"])
    test_groups = groups["test-core"] + groups["test-extras"] + groups["boosters"]
    write_lock_file("test", core_requirements + all_extras + test_groups)
    write_conda_environment("core", groups["jobs"] + groups["boosters"])
    for name in ("keras", "onnx", "torch", "transformers"):
        write_conda_environment(name, groups["jobs"] + extras[name])


if __name__ == "__main__":
    main()
