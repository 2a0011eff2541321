"""Tests the wrappers of Slurm's commands against stub executables with scripted replies."""

import os
import subprocess
from pathlib import Path

import pytest

from rocflow.workflow.execution.tasks import load_status
from rocflow.workflow.snakemake_adapter import slurm, slurm_wrappers
from rocflow.workflow.snakemake_adapter.slurm_submissions import SubmissionStore
from rocflow.workflow.snakemake_adapter.slurm_wrappers import SlurmWrappers
from unit.workflow.jobs import make_job

JOB_ID = "0123456789abcdef"
COMMENT = f"rule_fit_wildcards_{JOB_ID}"
SBATCH_ARGUMENTS = ["--parsable", "--job-name", "run", "--comment", COMMENT]
USER_SBATCH_ARGUMENTS = [*SBATCH_ARGUMENTS[:-1], f"rule_profit_wildcards_{JOB_ID}"]
SOCKET_TIMEOUT = "Batch job submission failed: Socket timed out on send/recv operation"
FAIL_WITH_TIMEOUT = f"echo '{SOCKET_TIMEOUT}' >&2; exit 1"


def write_stub(name, script):
    """Write an executable that appends its arguments to NAME.calls, then runs `script`."""
    path = Path("bin", name)
    path.write_text(f'#!/bin/sh\necho "$*" >>{name}.calls\n{script}\n')
    path.chmod(0o755)


def count_calls(name):
    return len(Path(f"{name}.calls").read_text().splitlines())


def get_failure_message():
    """Return the message that the task of the job `JOB_ID` gets if that job is lost."""
    slurm.fail_lost_job(make_job("fit", job_id=JOB_ID))
    return load_status("fit").message


@pytest.fixture
def wrappers(tmp_path, monkeypatch):
    monkeypatch.setattr(slurm_wrappers.time, "sleep", lambda seconds: None)
    Path("bin").mkdir()
    scripts = {"sbatch": "echo 7", "squeue": "", "sacct": "exit 1"}
    for name, script in scripts.items():
        write_stub(name, script)
    executables = {name: str(tmp_path / "bin" / name) for name in scripts}
    return SlurmWrappers(executables, ["fit"], SubmissionStore(Path(".rocflow/slurm/submissions")))


def test_sbatch_is_retried_after_socket_timeout(wrappers, capsys):
    write_stub("sbatch", f"[ -e tried ] && echo 7 && exit; touch tried; {FAIL_WITH_TIMEOUT}")
    assert wrappers.submit_job(SBATCH_ARGUMENTS) == 0
    assert capsys.readouterr() == ("7\n", "")  # the plugin fails on "submission failed" in stderr


def test_job_queued_despite_timeout_is_not_submitted_twice(wrappers, capsys):
    write_stub("sbatch", FAIL_WITH_TIMEOUT)
    write_stub("squeue", f"echo '8|rule_other'; echo '9|{COMMENT}'")
    assert wrappers.submit_job(SBATCH_ARGUMENTS) == 0
    assert capsys.readouterr().out == "9\n"
    assert count_calls("sbatch") == 1


def test_persistent_timeout_is_reported_and_allows_next_attempt(wrappers):
    write_stub("sbatch", FAIL_WITH_TIMEOUT)
    assert wrappers.submit_job(SBATCH_ARGUMENTS) == 1
    assert SOCKET_TIMEOUT in get_failure_message()
    write_stub("sbatch", "echo 7")
    assert wrappers.submit_job(SBATCH_ARGUMENTS) == 0


def test_rejected_job_is_submitted_once(wrappers):
    write_stub("sbatch", "echo 'Invalid partition name specified' >&2; exit 1")
    assert [wrappers.submit_job(SBATCH_ARGUMENTS) for _ in range(2)] == [1, 1]
    assert count_calls("sbatch") == 1
    assert "Invalid partition" in get_failure_message()


def test_user_job_is_not_resubmitted(wrappers):
    write_stub("sbatch", FAIL_WITH_TIMEOUT)
    assert wrappers.submit_job(USER_SBATCH_ARGUMENTS) == 1
    assert count_calls("sbatch") == 1


def test_cancelled_job_is_not_resubmitted(wrappers):
    wrappers.submit_job(SBATCH_ARGUMENTS)
    write_stub("sacct", "echo '7|CANCELLED by 1000'")
    assert wrappers.get_states("sacct", "run") == {"7": "CANCELLED"}
    assert wrappers.submit_job(SBATCH_ARGUMENTS) == 1
    assert count_calls("sbatch") == 1


@pytest.mark.parametrize("command_name", ["squeue", "sacct"])
@pytest.mark.parametrize(
    ("arguments", "sacct_script", "expected_state"),
    [
        (SBATCH_ARGUMENTS, "echo '7|TIMEOUT'", "TIMEOUT"),
        (SBATCH_ARGUMENTS, "exit 1", "COMPLETED"),  # Snakemake then looks for the marker
        (USER_SBATCH_ARGUMENTS, "echo '7|COMPLETED'", "COMPLETED"),
        (USER_SBATCH_ARGUMENTS, "exit 1", "FAILED"),  # its output may be partial
    ],
)
def test_purged_job_gets_final_state(
    wrappers, command_name, arguments, sacct_script, expected_state
):
    wrappers.submit_job(arguments)
    write_stub("sacct", sacct_script)
    assert wrappers.get_states(command_name, "run") == {"7": expected_state}


def test_job_on_another_cluster_is_queried_there(wrappers):
    write_stub("sbatch", "echo '7;west'")
    write_stub("squeue", """case "$*" in *"--clusters west"*) echo '7|RUNNING';; esac""")
    wrappers.submit_job([*SBATCH_ARGUMENTS, "--clusters", "east,west"])
    assert wrappers.get_states("squeue", "run") == {"7": "RUNNING"}


def test_failed_query_repeats_last_state(wrappers):
    wrappers.submit_job(SBATCH_ARGUMENTS)
    write_stub("squeue", "echo '7|RUNNING'")
    wrappers.get_states("squeue", "run")
    write_stub("squeue", FAIL_WITH_TIMEOUT)
    assert wrappers.get_states("squeue", "run") == {"7": "RUNNING"}


def test_installed_wrappers_handle_only_plugin_calls(wrappers, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    write_stub("squeue", "echo '7|PREEMPTED'")
    slurm.install_wrappers(["fit"])
    assert subprocess.check_output(["sbatch", *SBATCH_ARGUMENTS], text=True) == "7\n"
    plugin_query = ["squeue", "--format=%i|%T", "--states=all", "--noheader", "--name", "run"]
    assert subprocess.check_output(plugin_query, text=True) == "7|FAILED\n"
    assert subprocess.check_output(["squeue", "--me"], text=True) == "7|PREEMPTED\n"
