"""Builds the job records that the tests of the workflow engine share."""

from rocflow.workflow.execution.tasks import Job, Task


def make_job(step, *, job_id=None, latency_wait_seconds=0, **task_fields):
    """Return a job with one task, whose id is `step` and whose other fields are `task_fields`."""
    task = Task(id=step, step=step, label="d/m", spec_label="d/m", process_group="", **task_fields)
    return Job(
        id=job_id or step,
        step=step,
        tasks=[task],
        dependency_ids={},
        thread_count=1,
        worker_count=1,
        resources=task.configured_resources,
        max_retry_count=0,
        latency_wait_seconds=latency_wait_seconds,
    )
