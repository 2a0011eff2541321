"""Checks the manual's configs, links and quoted errors. test_guides.py executes the guides."""

import ast
import re
import shlex
import shutil

import numpy as np
import pytest
import yaml
from sklearn.model_selection import train_test_split

from pages import CODE_BLOCK_PATTERN, PAGES, assert_output_matches, read_code_blocks
from project import FIXTURES, ROOT
from rocflow.config.load import load_config


def mark_each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text())


def read_links(page):
    """Return the target file and the anchor of each relative link in `page`."""
    matches = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in matches]


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def fill_config(block):
    """Append to the partial config `block` the datasets and models that it refers to."""
    config = yaml.safe_load(block)
    evaluation = config.get("evaluation", {})
    datasets = [evaluation.get("choose_on", "d")]
    models = [evaluation.get("baseline", "m")]
    for model in config.get("models", {}).values():
        datasets += model.get("datasets", [])
    for gate in config.get("gates", []):
        models.append(gate.get("model", "m"))
    default_sections = {
        "datasets": {
            name: {"x": "x.npy", "y": "y.npy", "split": {"rows": "rows.npy"}} for name in datasets
        },
        "models": {name: {"scores": "scores.npy"} for name in models},
    }
    return block + "".join(
        yaml.safe_dump({key: default_sections[key]})
        for key in default_sections
        if key not in config
    )


@mark_each_page([page for page in PAGES if read_code_blocks(page, "yaml")])
def test_every_config_loads(page, tmp_path):
    for block in read_code_blocks(page, "yaml"):
        (tmp_path / "config.yaml").write_text(fill_config(block))
        assert load_config(tmp_path / "config.yaml").models


@mark_each_page([*PAGES, ROOT / "CHANGELOG.md"])
def test_every_link_resolves(page):
    broken_links = [
        f"{target.name}#{anchor}"
        for target, anchor in read_links(page)
        if not target.exists() or (anchor and anchor not in read_anchors(target))
    ]
    assert broken_links == []


def test_readme_links_to_every_page():
    readme, *pages = PAGES
    assert set(pages) - {target for target, _ in read_links(readme)} == set()


def test_troubleshooting_quotes_existing_messages():
    source_strings = [
        node.value
        for path in (ROOT / "scripts").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    errors_section = (ROOT / "docs/troubleshooting.md").read_text().partition("## Why")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", errors_section, re.MULTILINE)
    fragments = re.findall(r"`(.*?)`", " ".join(first_cells))
    assert fragments
    for fragment in fragments:
        assert any(fragment in string for string in source_strings), fragment


def test_output_mismatch_is_detected():
    actual_output = "m  0123456789ab  0.951 [0.909, 0.974]  yes\nTook 3 s."
    assert_output_matches("m ba9876543210 0.951 ...\nTook ...", actual_output)
    for expected_output in ["m ba9876543210 0.952 ...", "... 0.95 ...", "Took ... yes"]:
        with pytest.raises(AssertionError):
            assert_output_matches(expected_output, actual_output)


def test_readme_and_script_configs_match_keras_scores(project):
    for name, file in {
        "data/x.npy": "x.npy",
        "data/y.npy": "y5.npy",
        "model.h5": "nested.h5",
        "data/x_train.npy": "x.npy",
        "data/y_train.npy": "y5.npy",
        "model/inception.h5": "nested.h5",
    }.items():
        (project / name).parent.mkdir(exist_ok=True)
        shutil.copy(FIXTURES / "keras2" / file, project / name)
    rows = train_test_split(np.arange(400), test_size=0.1, random_state=666)[1]
    expected = np.load(FIXTURES / "keras2/nested.scores.npy")[rows]

    init = re.search("^rocflow (init .*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    project.run_cli(*shlex.split(init[1], comments=True))
    assert project.read_config()["models"] == {"model": {"file": "model.h5"}}
    for page in ["README.md", "docs/from-a-script.md"]:
        (config,) = read_code_blocks(ROOT / page, "yaml")
        (project / "config.yaml").write_text(config)
        project.run_workflow()
        scores = np.load(project.get_latest_directory("lesions/inception") / "scores.npy")
        np.testing.assert_allclose(scores, expected, atol=1e-5)
