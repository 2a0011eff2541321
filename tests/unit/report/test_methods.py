"""The methods paragraph on leaks, libraries and the models of several folds."""

from dataclasses import replace

import pytest

from rocflow.records import Finding, PartId
from rocflow.report.datasets import build_dataset_reports
from rocflow.report.methods import format_methods_markdown
from rocflow.report.paper_tables import iter_paper_tables
from rocflow.terminal import format_part_counts
from unit.figures.helpers import make_part
from unit.report.helpers import make_run_summary


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    models = {"a": make_part(), "b": make_part(seed=1)}
    return make_run_summary(tmp_path_factory.mktemp("run"), {"data": models})


def replace_first_manifest(summary, **fields):
    """Return `summary` with `fields` replaced in the manifest of its first model."""
    first, *others = summary.model_results
    version = replace(first.version, manifest=replace(first.version.manifest, **fields))
    return replace(summary, model_results=(replace(first, version=version), *others))


def render_methods(summary):
    return format_methods_markdown(build_dataset_reports(summary))


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ("duplicate-rows", "For a, some validation rows were copies of training rows"),
        ("group-leak", "For a, some groups had rows in both the training and the validation"),
        ("choice-leak", "For a, some rows or groups were also in the dataset that was used"),
        ("label-leak", "For a, an input column revealed the label (paid_at)"),
        ("unknown-labels", "For a, rows were left out because their label was not known"),
    ],
)
def test_methods_states_each_leak(summary, check, expected):
    finding = Finding(check, "Details.", column="paid_at" if check == "label-leak" else None)
    text = render_methods(replace_first_manifest(summary, findings=(finding,)))
    assert expected in text and text.count("too optimistic") == 1


@pytest.mark.parametrize(
    ("engine", "is_credited"),
    [("torch", False), ("openvino", True), ({"seed=0": "torch", "seed=1": "openvino"}, True)],
)
def test_methods_credits_openvino_only_if_it_scored(summary, engine, is_credited):
    libraries = {"rocflow": "1.0", "openvino": "2026.1", "torch": "2.9", "python": "3.14"}
    text = render_methods(
        replace_first_manifest(summary, libraries=libraries, runtime_info={"engine": engine})
    )
    assert ("openvino 2026.1" in text) == is_credited
    assert "Python 3.14" in text and "torch 2.9" in text


@pytest.mark.parametrize(
    ("part_seeds", "expected"),
    [("0 1 2", "3 fold models"), ("0.7 0.8 1.7 1.8 2.7 2.8", "3 fold models x 2 seeds")],
)
def test_fold_models_are_not_described_as_seeds(tmp_path, part_seeds, expected):
    seeds = part_seeds.split()
    parts = [replace(make_part(seed=n), id=PartId(seed=seed)) for n, seed in enumerate(seeds)]
    summary = make_run_summary(tmp_path, {"data": {"cnn": parts}})
    model = {"seeds": seeds, "fold models": ["0", "1", "2"]}
    summary = replace_first_manifest(summary, version_inputs={"model": model})
    text = render_methods(summary)
    assert "the models of 3 training folds each scored every row" in text
    assert format_part_counts(summary.model_results[0].version.manifest) == expected
    caption = next(iter_paper_tables(build_dataset_reports(summary)[0])).caption
    assert ("seed" in text + caption) == ("There were 2 seeds of cnn" in text) == (len(seeds) == 6)
