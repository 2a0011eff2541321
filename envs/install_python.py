"""Install conda-forge's CPython: `install_python.py VERSION PREFIX`.

The Makefile runs this on a machine that lacks the version in .python-version.
"""

import asyncio
import sys
from pathlib import Path

import rattler


async def install_python(version: str, prefix: Path) -> None:
    """Install the latest patch release of Python `version`, such as 3.14, into `prefix`."""
    abi_tag = "cp" + version.replace(".", "")  # excludes the free-threaded build
    packages = await rattler.solve(
        ["conda-forge"],
        [f"python {version}.* *_{abi_tag}"],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(packages, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install_python(sys.argv[1], Path(sys.argv[2]).absolute()))
