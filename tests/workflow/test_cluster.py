"""Unattended runs: on a real Slurm cluster, from cron, and in conda environments."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import joblib
import numpy as np
import pytest

from project import BIN, ROOT, Project, create_parent_workflow, wait_until

SLURM_SCRIPTS_DIRECTORY = Path(__file__).parent / "slurm"
SLURM_OPTIONS = [
    "--profile",
    "slurm",
    "--slurm-no-account",
    "--slurm-init-seconds-before-status-checks",
    "1",
    "--seconds-between-status-checks",
    "1",
]

pytestmark = pytest.mark.xdist_group("cluster")


def read_documented_script(name):
    """Return the shell script in docs/clusters.md whose first comment is `name`."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)
    (script,) = (block for block in blocks if f"# {name}" in block)
    return script


@pytest.fixture(scope="module")
def slurm():
    with tempfile.TemporaryDirectory(
        dir="/tmp"
    ) as state_directory:  # short enough for a socket's address
        subprocess.run([SLURM_SCRIPTS_DIRECTORY / "up.sh", state_directory], check=True)
        try:
            yield f"{state_directory}/enter"
        finally:
            subprocess.run([SLURM_SCRIPTS_DIRECTORY / "down.sh", state_directory], check=True)


@pytest.fixture
def cluster(project, slurm):
    project.command_prefix = [slurm]
    return project.create_binary_example()


def list_slurm_jobs(project, columns="%i", states="all"):
    """Return the `columns` that squeue prints for each job of `project`, oldest first."""
    output = project.run_command(
        "squeue", "-h", "-t", states, "-S", "i", "-o", f"%Z {columns}"
    ).stdout
    return [
        line.split(" ", 1)[1]
        for line in output.splitlines()
        if line.startswith(f"{project.directory} ")
    ]


@pytest.mark.cluster
def test_sharded_slurm_run_matches_local_run(cluster, tmp_path_factory):
    cluster.add_scores_model("small")
    local_project = Project(
        shutil.copytree(cluster.directory, tmp_path_factory.mktemp("local") / "copy")
    )
    resources = {"mem_mb": 1234, "runtime": "1h", "threads": 2}
    cluster.config["models"]["m"] |= {"shard_rows": 200, "resources": resources}
    cluster.write_config()

    local_project.run_workflow()
    cluster.run_workflow(*SLURM_OPTIONS)

    assert (
        list_slurm_jobs(cluster, "%m %l %C") == ["1234M 1:00:00 2"] * 2
    )  # the small steps stayed local
    assert cluster.read_table("summary.csv").equals(local_project.read_table("summary.csv"))
    assert cluster.read_manifest()["outputs"] == local_project.read_manifest()["outputs"]


@pytest.mark.cluster
def test_cancelled_job_fails_only_its_model(cluster):
    cluster.add_scores_model("valid")
    (cluster / "hold").touch()
    with cluster.start_workflow(*SLURM_OPTIONS) as process:
        wait_until(lambda: cluster.loader_pids)
        cluster.run_command("scancel", *list_slurm_jobs(cluster))
        assert process.wait(180) == 1
    assert list(cluster.read_table("summary.csv").status) == ["failed", "ok"]
    assert "CANCELLED" in (cluster.results / "report.html").read_text()
    assert len(list_slurm_jobs(cluster)) == 1
    assert (cluster / "run.log").read_text().count("error: ") == 1


@pytest.mark.cluster
def test_sbatch_rejection_is_reported_and_other_models_use_default_resources(cluster):
    invalid_partition_model = cluster.config["models"]["m"] | {
        "resources": {"slurm_partition": "nowhere"}
    }
    cluster.config["models"]["rejected"] = invalid_partition_model | {"preprocess": {"divide": 2}}
    cluster.write_config()
    cluster.run_command("scontrol", "create", "PartitionName=other", "Nodes=node")
    result = cluster.run_workflow(
        *SLURM_OPTIONS, "--default-resources", "slurm_partition=other", expect_success=False
    )
    assert "invalid partition" in result.stderr.lower()
    assert "memory" not in result.stderr
    assert list(cluster.read_table("summary.csv").status) == ["ok", "failed"]
    assert list_slurm_jobs(cluster, "%P") == ["other"]


@pytest.mark.cluster
@pytest.mark.parametrize("state", ["PREEMPTED", "CANCELLED by 0"])
def test_job_state_unknown_to_plugin_ends_polling(cluster, state):
    """The test cluster has no accounting and no preemption, so squeue's output is edited."""
    (cluster / "bin").mkdir()
    squeue_script = f'#!/bin/sh\n{shutil.which("squeue")} "$@" | sed "s/|CANCELLED/|{state}/"'
    (cluster / "bin/squeue").write_text(squeue_script)
    (cluster / "bin/squeue").chmod(0o755)
    cluster.env["PATH"] = f"{cluster / 'bin'}:{cluster.env['PATH']}"
    (cluster / "hold").touch()
    with cluster.start_workflow(*SLURM_OPTIONS, "--retries", "0") as process:
        wait_until(lambda: cluster.loader_pids)
        cluster.run_command("scancel", *list_slurm_jobs(cluster))
        assert process.wait(120) == 1
    assert list(cluster.read_table("summary.csv").status) == ["failed"]


@pytest.mark.cluster
def test_run_finishes_after_sbatch_timeout_and_purged_job(cluster):
    """sbatch queues the job but reports a timeout, and squeue lists no finished job."""
    timeout_message = "Batch job submission failed: Socket timed out on send/recv operation"
    scripts = {
        "sbatch": f'{shutil.which("sbatch")} "$@" >/dev/null; echo {timeout_message} >&2; exit 1',
        "squeue": f'{shutil.which("squeue")} "$@" | sed /COMPLETED/d',
    }
    (cluster / "bin").mkdir()
    for name, script in scripts.items():
        (cluster / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (cluster / "bin" / name).chmod(0o755)
    cluster.env["PATH"] = f"{cluster / 'bin'}:{cluster.env['PATH']}"
    cluster.run_workflow(*SLURM_OPTIONS, "--retries", "0")
    assert list(cluster.read_table("summary.csv").status) == ["ok"]
    assert len(list_slurm_jobs(cluster)) == 1


@pytest.mark.cluster
def test_small_fits_share_one_job_in_parent_workflow(cluster):
    create_parent_workflow(cluster).config["datasets"]["d"]["split"] = {"folds": 4, "seed": 0}
    cluster.config["models"]["m"] = {"estimator": "sklearn.naive_bayes.GaussianNB", "seeds": 3}
    cluster.write_config()
    options = ["--profile", ROOT / "profiles/slurm", *SLURM_OPTIONS[2:]]
    cluster.run_command(BIN / "snakemake", "deploy", *options)
    assert cluster.get_latest_directory().name in (cluster / "deployed.csv").read_text()
    assert len(list_slurm_jobs(cluster)) == 1


@pytest.mark.cluster
def test_model_modified_while_queued_stores_no_version(cluster):
    cluster.run_command("scontrol", "update", "PartitionName=test", "State=DOWN")
    with cluster.start_workflow(*SLURM_OPTIONS) as process:
        try:
            wait_until(lambda: list_slurm_jobs(cluster, states="PENDING"))
            (cluster / "weight.txt").write_text("0.9")
        finally:
            cluster.run_command("scontrol", "update", "PartitionName=test", "State=UP")
        assert process.wait(180) == 1
    assert "weight.txt changed during the run" in (cluster / "run.log").read_text()
    assert not cluster.list_versions()
    assert len(list_slurm_jobs(cluster)) == 1  # an input error is not retried


@pytest.mark.cluster
def test_killed_job_is_retried_with_double_memory_and_runtime(cluster):
    cluster.config["models"]["m"]["resources"] = {"mem_mb": 1000, "runtime": 5}
    cluster.write_config()
    (cluster / "hold").touch()
    with cluster.start_workflow(*SLURM_OPTIONS) as process:
        os.kill(wait_until(lambda: cluster.loader_pids)[0], signal.SIGKILL)  # as the kernel would
        (cluster / "hold").unlink()
        assert process.wait(180) == 0
    assert list_slurm_jobs(cluster, "%m %l") == ["1000M 5:00", "2000M 10:00"]


@pytest.mark.cluster
def test_documented_single_sbatch_script_succeeds(cluster):
    (cluster / ".venv").symlink_to(BIN.parent)
    (cluster / "single_job.sh").write_text(read_documented_script("single_job.sh"))
    cluster.run_command("sbatch", "--wait", "single_job.sh")
    assert list(cluster.read_table("summary.csv").status) == ["ok"]


@pytest.mark.cluster
def test_documented_nightly_script_runs_with_empty_environment_and_read_only_home(
    cluster, tmp_path_factory
):
    home = tmp_path_factory.mktemp("home")
    (cluster / ".venv").symlink_to(BIN.parent)
    (cluster / "nightly.sh").write_text(read_documented_script("nightly.sh"))
    mount_commands = " && ".join(
        f"mount --bind -o ro {path} {path}" for path in (home, ROOT / "scripts", BIN.parent)
    )
    cluster.command_prefix += [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'{mount_commands} && exec "$@"',
        "sh",
    ]
    cluster.command_prefix += [
        "sh",
        "-c",
        f'exec env -i HOME={home} PATH="${{PATH%%:*}}:/usr/bin:/bin" SLURM_CONF="$SLURM_CONF" "$@"',
        "sh",
    ]
    cluster.run_command("sh", "nightly.sh", *SLURM_OPTIONS[2:])
    log = (cluster / "nightly.log").read_text()
    assert "d/m: predict took" in log
    assert "\x1b" not in log
    assert list(cluster.read_table("summary.csv").status) == ["ok"]


@pytest.mark.conda
def test_conda_deployment_runs_model_in_separate_environment(project):
    project.create_binary_example()
    (project / "model.py").write_text(
        "import importlib.util, sys\nimport sklearn\ndef load(weights):\n"
        "    print(sys.prefix, importlib.util.find_spec('snakemake'), file=open('where', 'w'))\n"
        "    return lambda x: x[:, 0]"
    )
    project.run_workflow("--sdm", "conda")

    prefix, snakemake = (project / "where").read_text().split()
    assert ".snakemake/conda" in prefix
    assert snakemake == "None"
    sklearn_version = project.read_manifest()["libraries"]["scikit-learn"]
    assert f"scikit-learn=={sklearn_version}\n" in (ROOT / "envs/core.yaml").read_text()

    # The same environment fits the boosters, and the main one exports their fits.
    project.config["datasets"]["d"]["split"] = {"validation": 0.5, "seed": 1}
    project.config["models"] = {
        "xgboost": {"estimator": "xgboost.XGBClassifier", "params": {"n_estimators": 2}},
        "lightgbm": {"estimator": "lightgbm.LGBMClassifier", "params": {"n_estimators": 2}},
        "catboost": {"estimator": "catboost.CatBoostClassifier", "params": {"iterations": 2}},
    }
    project.write_config()
    project.run_workflow("--sdm", "conda")
    for name in project.config["models"]:
        project.run_cli("export", name, "exported.joblib")
        version = project.get_latest_directory(f"d/{name}")
        row_indices = np.load(version / "rows.npy")
        scores = joblib.load(project / "exported.joblib").predict_proba(project.x[row_indices])
        np.testing.assert_allclose(scores, np.load(version / "scores.npy"), atol=1e-6)

    metadata = project / "other_site/scikit_learn-1.0.dist-info/METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Name: scikit-learn\nVersion: 1.0\n")
    project.env["PYTHONPATH"] = str(project / "other_site")
    error = project.run_cli("export", "xgboost", "mismatched.joblib", expect_success=False).stderr
    assert f"scikit-learn {sklearn_version} (here: 1.0)" in error
    assert f"pip install scikit-learn=={sklearn_version}" in error
    assert not (project / "mismatched.joblib").exists()
