"""rocflow as a module of a user's workflow, run with plain snakemake."""

import re

import pytest

from project import BIN, PARENT_SNAKEFILE, create_parent_workflow


def run_snakemake(project, *arguments, expect_success=True):
    return project.run_command(
        BIN / "snakemake",
        "--cores",
        "2",
        *arguments,
        expect_success=expect_success,
        expect_error_message=False,
    )


def test_module_runs_between_train_and_deploy_rules(project):
    create_parent_workflow(project)
    assert "rocflow_plan" in run_snakemake(project, "-n", "deploy").text
    run_snakemake(project, "deploy")
    first_summary = (project / "deployed.csv").read_text()
    assert project.get_latest_directory().name in first_summary
    assert "Nothing to be done" in run_snakemake(project, "deploy").text

    (project / "recipe.txt").write_text("0.3")
    run_snakemake(project, "deploy")
    second_summary = (project / "deployed.csv").read_text()
    assert first_summary != second_summary == (project.results / "summary.csv").read_text()

    (project / "recipe.txt").write_text("30")
    result = run_snakemake(project, "deploy", expect_success=False)
    assert re.search(r"^error: d/m: gate roc_auc at_least 0.9: fail", result.stderr, re.MULTILINE)
    assert not (project.results / "passed").exists()
    assert (project / "deployed.csv").read_text() == second_summary
    assert project.get_latest_directory().name in (project.results / "report.html").read_text()
    assert "gate roc_auc" in run_snakemake(project, "rocflow_all", expect_success=False).stderr
    (project.results / "passed").touch()  # as a git checkout may
    assert "gate roc_auc" in run_snakemake(project, "deploy", expect_success=False).stderr


def test_rule_that_outputs_checkpoint_directory_runs_before_plan(project):
    create_parent_workflow(project).save_arrays(first=project.x[:, 0], second=project.x @ [1, 0.1])
    project.config["models"] = {"net": {"scores": "out/*.npy"}}
    project.write_config()
    rule = 'rule run:\n input: "first.npy"\n output: temp(directory("out"))\n'
    rule += ' shell: "mkdir out; cp {input} out"'
    (project / "Snakefile").write_text(PARENT_SNAKEFILE + rule)
    run_snakemake(project, "deploy")
    (project / "first.npy").write_bytes((project / "second.npy").read_bytes())
    run_snakemake(project, "deploy")
    assert len(project.list_versions("d/net-first")) == 2
    assert (project.results / "passed").exists()


def test_failing_user_rule_is_reported_and_pass_marker_is_removed(project):
    run_snakemake(create_parent_workflow(project), "rocflow_all")
    # A kill during the rule must find the marker removed already.
    (project / "Snakefile").write_text(
        PARENT_SNAKEFILE.replace("grep -v", "ls results > listing; grep -v")
    )
    (project / "recipe.txt").write_text("broken")
    result = run_snakemake(project, "deploy", expect_success=False)
    assert "the recipe is broken" in result.stderr
    assert "Error in rule train" in result.stderr
    assert "passed" not in (project / "listing").read_text()
    assert not (project.results / "passed").exists()


def test_failing_model_writes_summary_with_dictionary_config(project):
    create_parent_workflow(project).add_scores_model("valid")
    (project / "recipe.txt").write_text("no number")
    text = PARENT_SNAKEFILE.replace('rocflow.read_config("config.yaml")', repr(project.config))
    (project / "Snakefile").write_text(text)
    (project / "config.yaml").unlink()
    assert "could not convert" in run_snakemake(project, "rocflow_all", expect_success=False).stderr
    assert list(project.read_table("summary.csv").status) == ["failed", "ok"]
    assert not (project.results / "passed").exists()


TWO_MODULES_SNAKEFILE = """
import rocflow

config = rocflow.read_config("config.yaml")

module lenient:
    snakefile: rocflow.SNAKEFILE
    config: config

module strict:
    snakefile: rocflow.SNAKEFILE
    config: config | {"gates": [{"metric": "roc_auc", "at_least": 0.9999}]}
    prefix: "strict"

use rule * from lenient as lenient_*
use rule * from strict as *_strict
use rule predict from lenient as lenient_predict with:
    priority: 5

rule profit:
    output: touch("profit.txt")
"""


def test_two_modules_keep_separate_results_and_verdicts(project):
    project.create_binary_example(models={"m": {"estimator": "sklearn.naive_bayes.GaussianNB"}})
    project.config["datasets"]["d"]["split"] = {"validation": 0.5, "seed": 0}
    project.write_config()
    (project / "Snakefile").write_text(TWO_MODULES_SNAKEFILE)
    targets = ["results/passed", "strict/results/passed"]
    process = run_snakemake(project, "--keep-going", *targets, expect_success=False)
    assert "gate roc_auc at_least 0.9999" in process.stderr
    assert [(project / target).exists() for target in targets] == [True, False]
    assert (project / "strict/results/d/m/latest").resolve(
        strict=True
    ).name == project.get_latest_directory().name

    mtime_ns = (project.results / "passed").stat().st_mtime_ns
    output = run_snakemake(
        project, "results/passed", "strict/results/summary.csv", "-R", "profit"
    ).text
    assert re.findall(r"(?:rule|checkpoint) (\w+):", output) == ["profit"]
    assert (project.results / "passed").stat().st_mtime_ns == mtime_ns


def test_two_modules_with_one_results_directory_are_rejected(project):
    (project.create_binary_example() / "Snakefile").write_text(
        TWO_MODULES_SNAKEFILE.replace('prefix: "strict"', "")
    )
    assert (
        "its own `results`" in run_snakemake(project, "results/passed", expect_success=False).stderr
    )


@pytest.mark.parametrize("target", ["results/report.html", "results/summary.csv"])
def test_summary_target_is_rebuilt_when_input_has_older_mtime(project, target):
    create_parent_workflow(project)
    run_snakemake(project, target)
    first_version = project.get_latest_directory().name
    project.save_arrays(y=1 - project.y)
    project.run_command("touch", "-d", "2001-01-01", "y.npy")
    run_snakemake(project, target)
    assert first_version != project.get_latest_directory().name
    assert project.get_latest_directory().name in (project / target).read_text()
