"""The `convert` rule, which converts a network for OpenVINO."""

from rocflow.workflow.steps.common.artifacts import build_artifact
from rocflow.workflow.steps.common.context import TaskContext


def run_convert(context: TaskContext) -> None:
    """Convert the neural network of `context.part` to the OpenVINO format, and cache the result."""
    build_artifact(context, should_cache=True)
