"""Stores the submitted jobs and `sbatch` errors that the Slurm wrappers record."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from rocflow.workflow.execution.task_cache import save_json

# Change this with the fields of `Submission`. A local run also reads the records of the last
# cluster run, which an earlier release may have written.
_SUBMISSION_SUFFIX = ".submission_v2"


@dataclass(frozen=True, kw_only=True)
class Submission:
    """One job that `sbatch` accepted."""

    run_name: str  # the Slurm job name, which the plugin gives to all jobs of one run
    slurm_id: str
    cluster: str | None
    job_id: str | None  # of rocflow's `Job`; None for a job of a user's rule
    state: str = "PENDING"  # as last reported


@dataclass(frozen=True)
class SubmissionError:
    """The output of a failed `sbatch` call."""

    message: str
    is_final: bool  # whether another attempt would fail in the same way


@dataclass(frozen=True)
class SubmissionStore:
    """A directory of submissions and errors.

    Each record has its own file, because the plugin submits and polls on separate threads.
    """

    directory: Path

    def save_submission(self, submission: Submission) -> None:
        """Write `submission` to a JSON file in `directory`.

        Any existing file for the same Slurm job id is replaced.
        """
        path = self.directory / f"{submission.slurm_id}{_SUBMISSION_SUFFIX}"
        save_json(path, asdict(submission))

    def load_submissions(self) -> list[Submission]:
        """Return all submissions, in ascending order of Slurm id."""
        paths = sorted(
            self.directory.glob(f"*{_SUBMISSION_SUFFIX}"), key=lambda path: int(path.stem)
        )
        return [Submission(**json.loads(path.read_bytes())) for path in paths]

    def find_last_state(self, job_id: str) -> str | None:
        """Return the recorded Slurm state, such as "FAILED", of a rocflow job's last submission.

        `job_id` is the `Job.id`, not the Slurm job id. Return None if no submission of that job is
        recorded.
        """
        states = [
            submission.state
            for submission in self.load_submissions()
            if submission.job_id == job_id
        ]
        return states[-1] if states else None

    def save_error(self, job_id: str, error: SubmissionError) -> None:
        """Record that submitting the job `job_id` failed with `error`."""
        save_json(self._get_error_path(job_id), asdict(error))

    def load_error(self, job_id: str) -> SubmissionError | None:
        """Return the recorded submission error of the job `job_id`, or None."""
        with suppress(FileNotFoundError):
            return SubmissionError(**json.loads(self._get_error_path(job_id).read_bytes()))
        return None

    def delete_error(self, job_id: str) -> None:
        """Delete the recorded submission error of the job `job_id`, if there is one."""
        self._get_error_path(job_id).unlink(missing_ok=True)

    def _get_error_path(self, job_id: str) -> Path:
        return self.directory / f"{job_id}.error"
