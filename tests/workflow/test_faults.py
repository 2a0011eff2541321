"""Model failures, killed processes and invalid input lose no stored result."""

import os
import random
import shutil
import signal
import sys
import time
from contextlib import suppress

import numpy as np
import pytest

from project import BIN, Project, wait_until

KILL_COUNT = int(os.environ.get("ROCFLOW_KILLS", "4"))
VERSION_FILES_PATTERN = "*/*/[0-9a-f]*/*"


def test_failing_models_do_not_stop_other_models(project):
    project.create_binary_example().run_workflow()
    first_version = project.get_latest_directory()
    (project / "weight.txt").write_text("bad")
    (project / "crash.py").write_text("import ctypes\ndef load(): ctypes.string_at(0)")
    (project / "undefined.py").write_text("def load(): return lambda x: x[:, 0] * float('nan')")
    project.config["models"] |= {
        name: {"function": f"{name}.py:load", "depends": []} for name in ("crash", "undefined")
    }
    project.add_scores_model("valid")

    result = project.run_workflow(expect_success=False)

    summary = project.read_table("summary.csv").set_index("model")
    assert dict(summary.status) == {
        "m": "failed",
        "crash": "failed",
        "undefined": "failed",
        "valid": "ok",
    }
    assert summary.loc["m", ["version", "rows", "roc_auc"]].isna().all()
    assert project.get_latest_directory() == first_version
    for cause in ("could not convert string to float", "crashed or was killed", "NaN"):
        assert cause in result.stderr
        assert cause in (project.results / "report.html").read_text()


def test_only_killed_job_is_retried(project):
    project.create_binary_example()
    (project / "once.py").write_text(
        "import os\ndef load():\n"
        "    if not os.path.exists('tried'):\n"
        "        open('tried', 'w'); os.kill(os.getpid(), 9)\n"
        "    return lambda x: x[:, 0]"
    )
    (project / "model.py").write_text("def load(weights): open('calls', 'a').write('1 '); 1 / 0")
    project.config["models"]["once"] = {"function": "once.py:load", "depends": []}
    project.write_config()
    project.run_workflow("--retries", "2", expect_success=False)
    assert list(project.read_table("summary.csv").status) == ["failed", "ok"]
    assert len(project.loader_pids) == 1


def test_lost_job_is_reported_despite_slurm_records_of_earlier_release(project):
    project.create_binary_example().add_scores_model("valid")
    (project / "model.py").write_text(
        "import os\ndef load(weights): os.kill(os.getppid(), 9); os._exit(1)"
    )
    record_path = project / ".rocflow/slurm/submissions/7.submission"
    record_path.parent.mkdir(parents=True)
    record_path.write_text(
        '{"run_name": "r", "job_id": "7", "cluster": null, "job_name": "ab", "state": "COMPLETED"}'
    )
    assert "crashed or was killed" in project.run_workflow(expect_success=False).stderr
    assert list(project.read_table("summary.csv").status) == ["failed", "ok"]


def test_leftover_model_processes_and_threads_do_not_block_run(project):
    project.create_binary_example()
    (project / "model.py").write_text(
        "import joblib, threading\ndef load(weights):\n"
        "    threading.Thread(target=threading.Event().wait).start()\n"
        "    joblib.Parallel(n_jobs=2)(joblib.delayed(abs)(n) for n in range(4))\n"
        "    return lambda x: x[:, 0]"
    )
    with project.start_workflow() as process:
        assert process.wait(120) == 0


def test_hung_model_is_terminated_at_runtime_limit(project):
    project.create_binary_example().config["models"]["m"]["resources"] = {"runtime": "1h"}
    project.add_scores_model("valid")
    (project / "hold").touch()
    # A runtime is a whole number of minutes, so the job gets a shorter one than Snakemake gives it.
    (project / "sitecustomize.py").write_text(
        "import sys\nif 'predict' in sys.argv: sys.argv[sys.argv.index('60')] = '0.01'"
    )
    project.env["PYTHONPATH"] = str(project.directory)
    assert (
        "predict was stopped after its runtime" in project.run_workflow(expect_success=False).stderr
    )
    assert list(project.read_table("summary.csv").status) == ["failed", "ok"]


def test_pass_marker_survives_only_passing_run(project):
    project.create_binary_example(results="output").run_workflow()
    marker, backup = project / "output/passed", project / "passed.backup"
    shutil.copy2(marker, backup)
    project.run_workflow("--dry-run")
    project.run_workflow()
    assert marker.stat().st_mtime_ns == backup.stat().st_mtime_ns

    (project / "killer").mkdir()
    (project / "killer/snakemake.py").write_text("import os; os.kill(os.getpid(), 9)")
    project.command_prefix = ["env", "PYTHONPATH=killer"]
    project.run_command(BIN / "rocflow", "run", expect_success=False, expect_error_message=False)
    assert not marker.exists()

    project.command_prefix = []
    shutil.copy2(backup, marker)
    (project / ".rocflow/.lock").unlink()
    (project / ".rocflow/.lock").mkdir()  # unlike a mode, this also denies root the file
    project.run_workflow(
        "--scheduler", "greedy", expect_success=False
    )  # with this option, the Snakefile removes it
    assert not marker.exists()

    shutil.copy2(backup, marker)
    (project / "config.yaml").write_text("results: [")
    project.run_workflow(expect_success=False)
    assert not marker.exists()


def test_model_that_loads_once_per_process_runs_for_every_seed(project):
    project.create_binary_example()
    (project / "model.py").write_text(
        "import builtins\nassert not hasattr(builtins, 'ONCE')\nbuiltins.ONCE = True\n"
        "def load(seed): return lambda x: x @ [1, seed]"
    )
    project.config["models"]["m"] |= {"params": {"seed": "{seed}"}, "seeds": 3}
    project.write_config()
    project.run_workflow("--cores", "1")
    assert len(project.read_manifest()["parts"]) == 3


def test_invalid_inputs_give_one_error_before_any_job(project):
    project.create_binary_example()
    project.save_arrays(short=np.zeros(399), continuous=project.x[:, 0])
    (project / "cut.npy").write_bytes((project / "x.npy").read_bytes()[:-8])
    project.config["datasets"] |= {
        "cut": {"x": "cut.npy", "y": "y.npy", "split": "none"},
        "continuous": {"x": "x.npy", "y": "continuous.npy", "split": "none"},
    }
    project.config["models"]["short"] = {"scores": "short.npy", "datasets": ["d"]}
    project.write_config()
    message = project.run_workflow(expect_success=False).stderr
    assert message.count("error:") == 1
    assert all(f"{name}.npy" in message for name in ("cut", "continuous", "short"))
    assert not project.loader_pids
    assert not project.results.exists()


def test_concurrent_run_is_rejected_and_interrupted_run_resumes(project):
    project.create_binary_example()
    (project / "hold").touch()
    with project.start_workflow() as process:
        wait_until(lambda: project.loader_pids)
        assert "another run" in project.run_workflow(expect_success=False).stderr
        assert "another run" in project.run_cli("prune", "--yes", expect_success=False).stderr
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
    assert "Traceback" not in (project / "run.log").read_text()
    (project / "hold").unlink()
    assert project.run_workflow().steps >= {"predict", "evaluate"}


def test_orphaned_job_does_not_corrupt_next_run(project):
    project.create_binary_example()
    (project / "hold").touch()
    with project.start_workflow() as killed_process:
        wait_until(lambda: project.loader_pids)
        killed_process.kill()
        killed_process.wait()
        with project.start_workflow() as second_process:
            wait_until(lambda: len(project.loader_pids) == 2)
            (project / "hold").unlink()
            assert second_process.wait(120) == 0
    project.run_cli("verify")


@pytest.mark.parametrize("file_name", ["x.npy", "weight.txt"])
def test_input_modified_during_run_stores_no_version(project, file_name):
    project.create_binary_example()
    (project / "hold").touch()
    with project.start_workflow() as process:
        wait_until(lambda: project.loader_pids)
        with (project / file_name).open("r+b") as opened_file:
            opened_file.seek(-1, os.SEEK_END)
            opened_file.write(b"7")
        (project / "hold").unlink()
        assert process.wait(120) == 1
    assert f"{file_name} changed during the run" in (project / "run.log").read_text()
    assert not project.list_versions()


def test_failed_write_stores_no_partial_version(project):
    project.create_binary_example(row_count=30_000).run_workflow("--until", "predict", "duplicates")
    set_limit_code = (
        "import os, resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (200_000,) * 2)"
    )
    project.command_prefix = [
        sys.executable,
        "-c",
        f"{set_limit_code}; os.execv(sys.argv[1], sys.argv[1:])",
    ]
    assert "File too large" in project.run_workflow(expect_success=False).stderr
    assert not list((project.results / "d/m").iterdir())
    project.command_prefix = []
    assert project.run_workflow().steps == {"evaluate"}


def test_empty_cache_files_are_recomputed(project):
    project.create_binary_example().run_workflow("--until", "predict", "duplicates")
    for path in (project / ".rocflow").rglob("*"):
        if path.is_file():
            path.write_bytes(b"")
    assert project.run_workflow().steps == {"duplicates", "predict", "evaluate"}


def test_incompatible_dataset_fails_model_only_on_that_dataset(project):
    project.create_binary_example().save_arrays(three=np.arange(400) % 3)
    valid_dataset = project.config["datasets"].pop("d")
    project.config["datasets"] = {"three": valid_dataset | {"y": "three.npy"}, "d": valid_dataset}
    project.write_config()
    project.run_workflow(expect_success=False)
    assert list(project.read_table("summary.csv").status) == ["failed", "ok"]


def test_failing_model_writes_no_secret(project):
    project.create_binary_example()
    (project / "model.py").write_text("def load(password): raise OSError(f'{password} refused')")
    project.config["models"]["m"]["params"] = {"password": "hunter2hunter2"}
    project.write_config()
    assert "*** refused" in project.run_workflow(expect_success=False).stderr
    written_paths = [*project.results.rglob("*"), *(project / ".rocflow/logs").rglob("*")]
    assert not [
        path for path in written_paths if path.is_file() and b"hunter2" in path.read_bytes()
    ]


@pytest.mark.cluster
def test_full_disk_is_reported(project):
    project.create_binary_example(row_count=30_000).results.mkdir()
    mount = 'mount -t tmpfs -o size=300k none results && exec "$@"'
    project.command_prefix = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    assert "No space left on device" in project.run_workflow(expect_success=False).stderr


@pytest.mark.cluster
def test_full_working_directory_prints_one_error_and_removes_pass_marker(project):
    project.create_binary_example().results.mkdir()
    (project.results / "runs.jsonl").touch()
    (project.results / "passed").touch()
    script = (
        "mkdir disk && mount -t tmpfs -o size=100k none disk && cp -r *.* results disk && cd disk"
        ' && { cat /dev/zero >filler 2>&-; "$@"; status=$?; ls results; exit $status; }'
    )
    project.command_prefix = ["unshare", "--mount", "sh", "-c", script, "sh"]
    process = project.run_workflow(expect_success=False)
    assert process.stderr.count("error: No space left on device.") == 1
    assert process.stdout.split() == ["runs.jsonl"]


def collect_results(project):
    outputs = {model: project.read_manifest(f"d/{model}")["outputs"] for model in ("m", "other")}
    tables = [
        (project.results / name).read_text()
        for name in ("summary.csv", "comparison.csv", "gates.csv")
    ]
    return outputs, tables, project.read_table("history.csv").drop(columns="time").values.tolist()


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    """Return a project before a run, the results of that run uninterrupted, and its duration."""
    initial_project = Project(tmp_path_factory.mktemp("before"))
    initial_project.create_binary_example(
        gates=[{"metric": "roc_auc", "against": "best", "margin": 0.1}]
    ).run_workflow()
    (initial_project / "weight.txt").write_text("0.3")
    initial_project.config["models"]["m"]["shard_rows"] = 200
    initial_project.add_scores_model("other")
    completed_project = Project(
        shutil.copytree(
            initial_project.directory, tmp_path_factory.mktemp("after") / "copy", symlinks=True
        )
    )
    start = time.monotonic()
    completed_project.run_workflow()
    return initial_project, collect_results(completed_project), time.monotonic() - start


@pytest.mark.xdist_group("kills")
@pytest.mark.parametrize("seed", range(KILL_COUNT))
def test_run_killed_at_any_moment_is_completed_by_next_run(reference_run, tmp_path, seed):
    initial_project, expected, duration_seconds = reference_run
    project = Project(shutil.copytree(initial_project.directory, tmp_path / "copy", symlinks=True))
    existing_files = project.read_result_files(VERSION_FILES_PATTERN)
    rng = random.Random(seed)
    with project.start_workflow() as process:
        if seed % 4 == 0:  # while a version is being written
            wait_until(
                lambda: list(project.results.glob("d/*/.tmp-*")) or process.poll() is not None
            )
            time.sleep(rng.uniform(0, 0.01))
        else:
            time.sleep(rng.uniform(0, duration_seconds))
        with suppress(ProcessLookupError):
            if seed % 4 == 1:  # the main process alone, so that its jobs live on
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGINT if seed % 4 == 2 else signal.SIGKILL)
        process.wait(60)
        project.run_cli("verify")
        project.run_workflow()
    project.run_cli("verify")
    assert project.read_result_files(VERSION_FILES_PATTERN).items() >= existing_files.items()
    assert collect_results(project) == expected
