"""Snakemake's command-line options keep their usual behaviour under `rocflow run`."""

import itertools
import os
import pty
import re
import shutil
import subprocess
from contextlib import suppress

import pytest

from project import BIN, wait_until
from rocflow.parallel import get_cpu_count


@pytest.fixture
def estimator_project(project):
    project.create_binary_example(models={"m": {"estimator": "sklearn.naive_bayes.GaussianNB"}})
    project.config["datasets"]["d"]["split"] = {"validation": 0.5, "seed": 0}
    project.write_config()
    return project


def test_dry_run_until_forcerun_dag_and_report_options(estimator_project):
    steps = ["plan", "duplicates", "fit", "evaluate", "summarise", "gates"]
    dry_run_output = estimator_project.run_workflow("-n").stdout
    assert all(re.search(rf"^{step} +1$", dry_run_output, re.MULTILINE) for step in steps)
    assert "fit d/m" in dry_run_output
    assert not estimator_project.results.exists()

    assert estimator_project.run_workflow("--until", "predict").steps == {
        "fit"
    }  # a short fit also predicts
    assert not (estimator_project.results / "summary.csv").exists()
    assert estimator_project.run_workflow().steps == {"duplicates", "evaluate"}
    assert not re.search(
        r"^(fit|predict) ", estimator_project.run_workflow("-n").stdout, re.MULTILINE
    )
    assert estimator_project.run_workflow("-R", "predict").steps == {"predict", "evaluate"}

    dag = estimator_project.run_workflow("--dag", "dot").stdout
    assert set(re.findall(r'label = "([a-z]+)', dag)) == {*steps, "all"}
    rule_by_node = dict(re.findall(r'(\d+)\[label = "([a-z]+)', dag))
    edges = {(rule_by_node[a], rule_by_node[b]) for a, b in re.findall(r"(\d+) -> (\d+)", dag)}
    assert set(itertools.pairwise([steps[0], *steps[2:], "all"])) <= edges
    estimator_project.run_workflow("--report", "snakemake.html")
    assert "evaluate" in (estimator_project / "snakemake.html").read_text()


def test_profile_without_cores_uses_all_cores(project):
    (project / "custom").mkdir()
    (project / "custom/config.yaml").write_text("latency-wait: 9")
    project.create_binary_example().run_workflow("--profile", "custom", "--until", "plan")
    log = next((project / ".snakemake/log").iterdir()).read_text()
    assert f"Provided cores: {get_cpu_count()}" in log


def test_cores_from_snakemake_profile_variable_are_respected(project):
    (project / "site").mkdir()
    (project / "site/config.yaml").write_text("cores: 37")
    project.env["SNAKEMAKE_PROFILE"] = "site"
    project.create_binary_example().run_workflow("--until", "plan")
    assert "Provided cores: 37" in next((project / ".snakemake/log").iterdir()).read_text()


STORAGE_PLUGIN = """
from snakemake_interface_storage_plugins.storage_object import StorageObjectRead, StorageObjectWrite
from snakemake_interface_storage_plugins import storage_provider

class StorageProvider(storage_provider.StorageProviderBase):
    @classmethod
    def is_valid_query(cls, query):
        return storage_provider.StorageQueryValidationResult(query=query, valid=True)

    def use_rate_limiter(self):
        return False

class StorageObject(StorageObjectRead, StorageObjectWrite):
    def local_suffix(self):
        return self.query

StorageProvider.__abstractmethods__ = StorageObject.__abstractmethods__ = frozenset()
"""


def test_default_storage_provider_is_rejected_before_any_job(project):
    plugin_path = project / "plugins/snakemake_storage_plugin_stub/__init__.py"
    plugin_path.parent.mkdir(parents=True)
    plugin_path.write_text(STORAGE_PLUGIN)
    project.env["PYTHONPATH"] = str(project / "plugins")
    options = ["--default-storage-provider", "stub", "--default-storage-prefix", "bucket"]
    assert (
        "--default-storage-provider is stub"
        in project.create_binary_example().run_workflow(*options, expect_success=False).stderr
    )
    assert not project.loader_pids


def test_printed_rule_command_runs_standalone(estimator_project):
    commands = re.findall(
        r"exec (.*) > ", estimator_project.run_workflow("--until", "duplicates", "-p").stderr
    )
    shutil.rmtree(estimator_project / ".rocflow/duplicates")
    shutil.rmtree(estimator_project / ".rocflow/run/status")
    estimator_project.run_command("sh", "-c", *commands)
    assert list((estimator_project / ".rocflow/duplicates").iterdir())


def test_snakefile_passes_lint(estimator_project):
    assert "good condition" in estimator_project.run_workflow("--lint").text


@pytest.mark.parametrize(
    "options",
    [
        ["--slurm-array-jobs", "all", "--profile", "slurm"],
        ["--config", "results=elsewhere"],
        ["--configfile", "a", "b"],
        ["--cores", "0"],
    ],
)
def test_unsupported_options_are_rejected(estimator_project, options):
    assert options[0] in estimator_project.run_workflow(*options, expect_success=False).stderr
    assert not estimator_project.results.exists()


def test_snakemake_errors_are_printed(estimator_project):
    result = subprocess.run(
        [BIN / "rocflow", "run", "-R", "metric"],
        cwd=estimator_project.directory,
        capture_output=True,
    )
    assert result.returncode == 1
    assert b"No rule to produce metric" in result.stderr


def test_snakemake_output_goes_to_log_file_not_terminal(project):
    result = project.create_binary_example().run_workflow()
    assert "Select jobs" not in result.text
    assert "\x1b" not in result.text
    assert "Select jobs" in next((project / ".snakemake/log").iterdir()).read_text()


def test_terminal_shows_prediction_progress(project):
    project.create_binary_example()
    (project / "model.py").write_text(
        "import time\ndef load(weights): return lambda x: (time.sleep(0.1), x[:, 0])[1]"
    )
    project.config["models"]["m"]["batch_size"] = 20
    project.write_config()
    master_fd, slave_fd = pty.openpty()
    env = project.env | {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(
        [BIN / "rocflow", "run"], cwd=project.directory, env=env, stdout=slave_fd, stderr=slave_fd
    )
    os.close(slave_fd)
    terminal_output = b""
    with suppress(OSError):  # a closed pseudo-terminal raises EIO
        while chunk := os.read(master_fd, 65536):
            terminal_output += chunk
    assert process.wait() == 0
    assert re.search(rb"d/m +predict .* of 400 rows, \d+ rows/s, 0:00:\d\d left", terminal_output)


def test_thread_pools_are_limited_to_available_cores(project):
    project.create_binary_example()
    (project / "model.py").write_text(
        "import os\ndef load(weights):\n"
        "    open('threads', 'w').write(os.environ['OMP_NUM_THREADS'])\n"
        "    return lambda x: x[:, 0]"
    )
    project.run_workflow("--cores", "512")
    assert int((project / "threads").read_text()) == get_cpu_count()


def test_local_gpu_jobs_run_sequentially(project):
    project.create_binary_example()
    project.config["models"]["m"] |= {"shard_rows": 200, "resources": {"gpu": 1, "threads": 1}}
    project.write_config()
    (project / "hold").touch()
    with project.start_workflow("--cores", "4") as process:
        wait_until(lambda: project.loader_pids)
        log = next((project / ".snakemake/log").iterdir()).read_text()
        assert len(re.findall(r"Job \d+: predict", log)) == 1
        (project / "hold").unlink()
        assert process.wait() == 0
    assert len(project.loader_pids) == 2
