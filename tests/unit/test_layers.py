"""Checks the source against docs/architecture.md: its import order and the files that it names."""

import ast
import re

import pytest

from project import ROOT

PACKAGE_DIRECTORY = ROOT / "scripts/rocflow"
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()


def read_layer_indices():
    """Map each name in the first column of the table of packages to its row index, from 1."""
    table = ARCHITECTURE.partition("| Package |")[2].partition("\n\n")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return {
        name: index
        for index, cell in enumerate(first_cells, start=1)
        for name in re.findall(r"`(\w+)", cell)
    }


def iter_imported_modules(path):
    """Yield the dotted name of everything that the file `path` imports, at any depth."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_module_imports_from_a_later_layer():
    layer_indices = read_layer_indices()
    assert layer_indices["stats"] < layer_indices["workflow"]
    layer_indices |= dict.fromkeys(["__init__", "__main__"], layer_indices["cli"])
    violations = []
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        importer = path.relative_to(PACKAGE_DIRECTORY).parts[0].removesuffix(".py")
        for module in iter_imported_modules(path):
            package, imported, *_ = f"{module}.".split(".")
            is_upward = layer_indices.get(imported, 0) > layer_indices.get(importer, 0)
            if package == "rocflow" and is_upward:
                violations.append(f"{path.name} imports {module}")
    assert violations == []


def test_only_the_adapter_imports_snakemake():
    directory_names = {
        path.parent.name
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if any(module.startswith("snakemake") for module in iter_imported_modules(path))
    }
    assert directory_names == {"snakemake_adapter"}


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_source_files_in_developer_pages_exist(page):
    file_names = re.findall(r"`([a-z_/]+\.py)`", (ROOT / "docs" / page).read_text())
    assert file_names
    directories = [ROOT, PACKAGE_DIRECTORY, PACKAGE_DIRECTORY / "workflow"]
    missing_names = [
        name
        for name in file_names
        if not any((directory / name).exists() for directory in directories)
    ]
    assert missing_names == []
