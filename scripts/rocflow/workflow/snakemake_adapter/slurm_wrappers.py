"""The program behind the wrappers of `sbatch`, `squeue` and `sacct`.

Snakemake's Slurm plugin waits indefinitely for a job that has an unknown state, that is missing
from the listing, or whose status query failed. It also resubmits cancelled and rejected jobs.
The wrappers handle the plugin's calls, and pass all other calls through unchanged.
"""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from rocflow.workflow.snakemake_adapter.slurm_submissions import (
    Submission,
    SubmissionError,
    SubmissionStore,
)

_RETRY_DELAYS_SECONDS = (1, 5, 20)
_QUERY_TIMEOUT_SECONDS = 25
_STATUS_TIMEOUT_SECONDS = 50  # for all queries of one call; the plugin's own timeout is 60
_TRANSIENT_ERROR = re.compile(
    "timed out|unable to contact|zero bytes|connection (failure|refused|reset)|standby mode"
    "|unexpected (message|missing socket)|try again|temporarily|MaxSubmit",
    re.IGNORECASE,
)
_STATUS_FORMATS = {"squeue": "--format=%i|%T", "sacct": "--format=JobIdRaw,State"}
_FINAL_STATES = frozenset(
    {
        "BOOT_FAIL",
        "CANCELLED",
        "COMPLETED",
        "DEADLINE",
        "FAILED",
        "NODE_FAIL",
        "OUT_OF_MEMORY",
        "TIMEOUT",
    }
)


@dataclass(frozen=True)
class SlurmWrappers:
    """The handlers for the Slurm plugin's job submissions and status queries."""

    executables: dict[str, str]  # the paths of the real commands, by name
    rule_names: list[str]  # rocflow's, as the workflow names them
    store: SubmissionStore

    def submit_job(self, arguments: Sequence[str]) -> int:
        """Run `sbatch` with `arguments`, forward its output, and return its exit status.

        An accepted job is recorded in `store`. The following applies only to jobs of the rules in
        `rule_names`. After a transient error, such as a timeout, the submission is retried after
        each delay in `_RETRY_DELAYS_SECONDS`. An error of the last attempt is recorded in `store`.
        If the job was cancelled or permanently rejected earlier, return 1 without running `sbatch`.
        """
        options = dict(pairwise(arguments))
        rule_name, _, wildcard = options["--comment"].removeprefix("rule_").partition("_wildcards_")
        job_id = wildcard if rule_name in self.rule_names else None
        final_error = self._find_final_error(job_id) if job_id else None
        if final_error:
            print(final_error, file=sys.stderr)
            return 1
        script = sys.stdin.read() if "/dev/stdin" in arguments else ""
        process = self._run_sbatch(arguments, script)
        # A duplicate of a user's job could corrupt its output, so only rocflow's are sent again.
        retry_delays = _RETRY_DELAYS_SECONDS if job_id else ()
        for delay_seconds in retry_delays:
            output = process.stdout + process.stderr
            if process.returncode == 0 or not _TRANSIENT_ERROR.search(output):
                break
            time.sleep(delay_seconds)
            process = self._retry_sbatch(arguments, script) or process
        if process.returncode == 0:
            self._record_submission(process.stdout, options, job_id)
        elif job_id:
            message = (process.stdout + process.stderr).strip()
            error = SubmissionError(message, is_final=not _TRANSIENT_ERROR.search(message))
            self.store.save_error(job_id, error)
        sys.stdout.write(process.stdout)
        sys.stderr.write(process.stderr)
        return process.returncode

    def _find_final_error(self, job_id: str) -> str | None:
        """Return a message that says why the rocflow job `job_id` must not be resubmitted, or None.

        A job must not be submitted again if it was cancelled, or if `sbatch` rejected it
        permanently.
        """
        if self.store.find_last_state(job_id) == "CANCELLED":
            return "The job was cancelled, so it is not submitted again."
        error = self.store.load_error(job_id)
        return error.message if error and error.is_final else None

    def _run_sbatch(
        self, arguments: Sequence[str], script: str
    ) -> subprocess.CompletedProcess[str]:
        command = [self.executables["sbatch"], *arguments]
        return subprocess.run(command, input=script, capture_output=True, text=True)

    def _retry_sbatch(
        self, arguments: Sequence[str], script: str
    ) -> subprocess.CompletedProcess[str] | None:
        """Rerun `sbatch` with `arguments` and the batch script `script`, and return the process.

        First query `squeue`, because the previous call may have queued the job although its reply
        was lost. If the job is queued, return a successful result with that job's Slurm id instead
        of submitting a duplicate. If `squeue` fails, return None without running `sbatch`.
        """
        options = dict(pairwise(arguments))
        run_name = options["--job-name"]
        cluster = options.get("--clusters")
        comments = self._query_column("squeue", ["--format=%i|%k"], run_name, cluster)
        if comments is None:
            return None
        recorded_ids = {submission.slurm_id for submission in self.store.load_submissions()}
        for slurm_id, comment in comments.items():
            if comment == options["--comment"] and slurm_id not in recorded_ids:
                return subprocess.CompletedProcess(arguments, 0, f"{slurm_id}\n", "")
        return self._run_sbatch(arguments, script)

    def _record_submission(self, output: str, options: dict[str, str], job_id: str | None) -> None:
        """Save a `Submission` in `store` with the Slurm job id that `sbatch` printed in `output`.

        `options` maps each `sbatch` option to its value. `job_id` is rocflow's `Job.id`, or None
        for a job of a user's rule. Any earlier submission error of `job_id` is deleted. An OSError
        is ignored.
        """
        match = re.search(r"^(?:Submitted batch job )?(\d+)(?:;(\S+))?(?: on .*)?$", output, re.M)
        with suppress(OSError):  # the job is queued, so the plugin must get its id
            if match:
                submission = Submission(
                    run_name=options["--job-name"],
                    slurm_id=match[1],
                    cluster=match[2] or options.get("--clusters"),
                    job_id=job_id,
                )
                self.store.save_submission(submission)
            if job_id:
                self.store.delete_error(job_id)

    def get_states(self, command_name: str, run_name: str) -> dict[str, str]:
        """Return the state of each job with the Slurm job name `run_name`, keyed by Slurm job id.

        `command_name` ("sacct" or "squeue") is queried first. The other command is queried if an
        unfinished job is missing from the first result. If the queries fail, each job keeps its
        last recorded state. Changed states are saved in `store`.
        """
        deadline = time.monotonic() + _STATUS_TIMEOUT_SECONDS
        # Read before the queries, so that a job that is submitted meanwhile is not seen as purged.
        submissions = [
            submission
            for submission in self.store.load_submissions()
            if submission.run_name == run_name
        ]
        states: dict[str, str] = {}
        for cluster in dict.fromkeys([None, *(submission.cluster for submission in submissions)]):
            cluster_submissions = [
                submission for submission in submissions if submission.cluster == cluster
            ]
            states |= self._get_cluster_states(
                command_name, run_name, cluster, cluster_submissions, deadline
            )
        for submission in submissions:
            state = states.setdefault(submission.slurm_id, submission.state)
            if state != submission.state:
                with suppress(OSError):  # the plugin needs the states on a full disk too
                    self.store.save_submission(replace(submission, state=state))
        return states

    def _get_cluster_states(
        self,
        command_name: str,
        run_name: str,
        cluster: str | None,
        submissions: Sequence[Submission],
        deadline: float,
    ) -> dict[str, str]:
        """Return the state of each job with the Slurm job name `run_name`, keyed by Slurm job id.

        `command_name` ("sacct" or "squeue") is queried first. `cluster` is the cluster's name, or
        None for the default cluster. `deadline` is the `time.monotonic` value at which queries time
        out.

        If `squeue` no longer lists an unfinished job in `submissions`, the job's state comes from
        `sacct`. Without a final state from `sacct`, a job of rocflow's rules is reported as
        COMPLETED, and a job of a user's rule as FAILED. If `squeue` fails, return only the states
        that `sacct` has already given.
        """
        active_submissions = [
            submission for submission in submissions if submission.state not in _FINAL_STATES
        ]
        accounting_states: dict[str, str] = {}
        if command_name == "sacct":
            accounting_states = self._query_states("sacct", run_name, cluster, deadline) or {}
            if all(submission.slurm_id in accounting_states for submission in active_submissions):
                return accounting_states
        queue_states = self._query_states("squeue", run_name, cluster, deadline)
        if queue_states is None:
            return accounting_states
        states = accounting_states | queue_states
        # The controller purges a job MinJobAge seconds after its end.
        purged_submissions = [
            submission for submission in active_submissions if submission.slurm_id not in states
        ]
        if purged_submissions and command_name != "sacct":
            accounting_states = self._query_states("sacct", run_name, cluster, deadline) or {}
        for submission in purged_submissions:
            if accounting_states.get(submission.slurm_id) in _FINAL_STATES:
                states[submission.slurm_id] = accounting_states[submission.slurm_id]
            else:
                # Snakemake then checks that the output exists. A user's output may be partial.
                states[submission.slurm_id] = "COMPLETED" if submission.job_id else "FAILED"
        return states

    def _query_states(
        self, command_name: str, run_name: str, cluster: str | None, deadline: float
    ) -> dict[str, str] | None:
        """Run `command_name` ("squeue" or "sacct"), and return each job's state by Slurm job id.

        The query covers the jobs named `run_name` on `cluster` (None for the default cluster), and
        each state is passed through `_normalize_state`. Return None if the command fails or times
        out. The timeout is `_QUERY_TIMEOUT_SECONDS`, or the `time.monotonic` value `deadline` if
        that is sooner.
        """
        timeout_seconds = min(_QUERY_TIMEOUT_SECONDS, deadline - time.monotonic())
        arguments = [_STATUS_FORMATS[command_name]]
        states = self._query_column(command_name, arguments, run_name, cluster, timeout_seconds)
        if states is None:
            return None
        return {slurm_id: _normalize_state(state) for slurm_id, state in states.items()}

    def _query_column(
        self,
        command_name: str,
        arguments: Sequence[str],
        run_name: str,
        cluster: str | None,
        timeout_seconds: float = _QUERY_TIMEOUT_SECONDS,
    ) -> dict[str, str] | None:
        """Run `command_name` ("squeue" or "sacct"), and return one field per job by Slurm job id.

        `arguments` must select an output format with two fields, of which the first is the job id.
        The query covers the jobs named `run_name` on `cluster` (None for the default cluster).
        Return None if the command is not installed, fails, or exceeds `timeout_seconds`.
        """
        if command_name not in self.executables:
            return None
        command = [self.executables[command_name], *arguments, "--noheader", "--name", run_name]
        if command_name == "sacct":
            command += ["-X", "--parsable2", "--starttime", "now-2days", "--endtime", "now"]
        else:
            command += ["--states=all", "--all"]  # --all includes hidden partitions
        if cluster:
            command += ["--clusters", cluster]
        # A user's default filter, such as SQUEUE_PARTITION, would make a running job look purged.
        env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        try:
            output = subprocess.check_output(
                command, env=env, stderr=subprocess.DEVNULL, text=True, timeout=timeout_seconds
            )
        except subprocess.SubprocessError:
            return None
        return dict(re.findall(r"^(\S+?)\|(.*)$", output, re.MULTILINE))


def _normalize_state(state: str) -> str:
    """Map "CANCELLED by UID" to "CANCELLED" and "PREEMPTED" to "FAILED", and keep other states."""
    if state.startswith("CANCELLED"):  # sacct appends "by UID"
        return "CANCELLED"
    return "FAILED" if state == "PREEMPTED" else state  # a requeued job is PENDING again


def main(settings_json: str, command_name: str, *arguments: str) -> int:
    """Handle one call of `command_name` ("sbatch", "squeue" or "sacct"); return the exit status.

    `arguments` are the call's command-line arguments. `settings_json` is the JSON object that
    `install_wrappers` wrote, with the settings of `SlurmWrappers`. That class handles job
    submissions and status queries from Snakemake's Slurm plugin. Any other call, including the
    submission of a job array, replaces this process with the real Slurm command.
    """
    settings = json.loads(settings_json)
    store = SubmissionStore(Path(settings["store_directory"]))
    wrappers = SlurmWrappers(settings["executables"], settings["rule_names"], store)
    options = dict(pairwise(arguments))
    if command_name == "sbatch":
        is_array = any(argument.startswith("--array") for argument in arguments)
        is_from_plugin = (
            options.get("--comment", "").startswith("rule_") and "--job-name" in options
        )
        if is_from_plugin and not is_array:
            return wrappers.submit_job(arguments)
    elif _STATUS_FORMATS[command_name] in arguments and "--name" in options:
        for slurm_id, state in wrappers.get_states(command_name, options["--name"]).items():
            print(f"{slurm_id}|{state}")
        return 0
    executable = wrappers.executables[command_name]
    return os.execv(executable, [executable, *arguments])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
