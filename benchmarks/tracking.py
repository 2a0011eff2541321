"""Benchmarks of `rocflow.log` against MLflow, and of the commands on many logged versions."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from projects import ROCFLOW_EXECUTABLE, generate_softmax_scores
from timing import BenchmarkResult, time_command

# The script logs once in a new process, then repeatedly with new scores, as a training loop does.
LOOP_TEMPLATE = """
import json, time
import numpy as np
y, scores = np.load("y.npy"), np.load("scores.npy")
{setup}
times, aucs = [], []
for step in range({step_count}):
    start = time.perf_counter()
    aucs.append(log_step(step))
    times.append(time.perf_counter() - start)
print(json.dumps([times, aucs]))
"""

ROCFLOW_SETUP = """
import rocflow
def log_step(step):
    meta = {"lr": 0.1 / (1 + step % 7)}
    result = rocflow.log(y, scores[step], dataset="val", model="net", step=step, meta=meta)
    return result.headline.value["roc_auc"]
"""

# MLflow computes an AUC and curves only for a model with predict_proba, so this model returns its
# input. It is saved once, outside the timed call.
MLFLOW_SETUP = """
import os
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
import mlflow
from sklearn.base import BaseEstimator, ClassifierMixin

class IdentityClassifier(ClassifierMixin, BaseEstimator):
    classes_ = np.unique(y)
    def predict_proba(self, x):
        return np.asarray(x)
    def predict(self, x):
        return np.asarray(x).argmax(axis=1)

mlflow.set_tracking_uri("sqlite:///mlflow.db")
mlflow.sklearn.save_model(
    IdentityClassifier(), "identity", pip_requirements=[], serialization_format="cloudpickle"
)
model = mlflow.pyfunc.load_model("identity")
config = {"average": "macro", "log_model_explainability": False}
def log_step(step):
    with mlflow.start_run(run_name=f"net-{step}"):
        mlflow.log_params({"lr": 0.1 / (1 + step % 7)})
        result = mlflow.models.evaluate(
            model, scores[step], targets=y, model_type="classifier", evaluator_config=config
        )
    return result.metrics["roc_auc"]
"""


@dataclass(frozen=True)
class LoopResult:
    """The measurements of one process that ran `LOOP_TEMPLATE`."""

    process_seconds: float
    peak_mb: float
    call_seconds: list[float]
    aucs: list[float]

    @property
    def first_result_seconds(self) -> float:
        """The time of the process without the calls after the first."""
        return self.process_seconds - sum(self.call_seconds[1:])

    @property
    def warm_call_seconds(self) -> float:
        """The median time of the calls after the first."""
        return float(np.median(self.call_seconds[1:]))


def run_logging_loop(
    directory: Path, setup_source: str, row_count: int, class_count: int, step_count: int
) -> LoopResult:
    """Log `step_count` sets of random scores in a new process, and return its measurements.

    `setup_source` defines the function `log_step`, which logs one set and returns its AUC.
    """
    directory.mkdir(exist_ok=True)
    y = np.random.default_rng(0).integers(class_count, size=row_count)
    np.save(directory / "y.npy", y)
    scores = [
        generate_softmax_scores(y, class_count, 1 + step / step_count, step)
        for step in range(step_count)
    ]
    np.save(directory / "scores.npy", scores)
    script = LOOP_TEMPLATE.format(setup=setup_source, step_count=step_count)
    process = time_command([sys.executable, "-c", script], directory)
    return LoopResult(process.seconds, process.peak_mb, *process.parse_last_line())


def compare_with_mlflow(
    directory: Path, class_count: int, is_quick: bool
) -> Iterator[BenchmarkResult]:
    """Yield the warm and the cold time of `rocflow.log` against `mlflow.models.evaluate`."""
    sizes = (10_000, class_count, 3 if is_quick else 8)
    rocflow_loop = run_logging_loop(directory / "rocflow_run", ROCFLOW_SETUP, *sizes)
    mlflow_loop = run_logging_loop(directory / "mlflow_run", MLFLOW_SETUP, *sizes)
    np.testing.assert_allclose(rocflow_loop.aucs, mlflow_loop.aucs, atol=1e-6)
    workload = f"`rocflow.log`, 10,000 x {class_count}"
    peer = "`mlflow.models.evaluate`"
    yield BenchmarkResult(
        f"{workload}, each call after the first",
        rocflow_loop.warm_call_seconds,
        peer=peer,
        peer_seconds=mlflow_loop.warm_call_seconds,
        target_speedup=2,
    )
    yield BenchmarkResult(
        f"{workload}, a new process to its first result",
        rocflow_loop.first_result_seconds,
        rocflow_loop.peak_mb,
        peer,
        mlflow_loop.first_result_seconds,
        mlflow_loop.peak_mb,
        target_speedup=2,
    )


def measure_many_versions(directory: Path, is_quick: bool) -> Iterator[BenchmarkResult]:
    """Yield the time of `rocflow.log` as versions accumulate, and of the commands on them."""
    step_count = 30 if is_quick else 1000
    loop = run_logging_loop(directory, ROCFLOW_SETUP, 2000, 2, step_count)
    early_seconds = float(np.median(loop.call_seconds[1:11]))
    late_seconds = float(np.median(loop.call_seconds[-10:]))
    yield BenchmarkResult("`rocflow.log`, 2,000 x 2, calls 2 to 11", early_seconds)
    yield BenchmarkResult(f"The same, the last ten of {step_count:,}", late_seconds, loop.peak_mb)
    load_script = f"import rocflow; assert len(rocflow.load().history) == {step_count}"
    commands = {
        "`rocflow.load().history`": [sys.executable, "-c", load_script],
        "`rocflow history`": [ROCFLOW_EXECUTABLE, "history"],
        "`rocflow history --where --csv`": [
            ROCFLOW_EXECUTABLE,
            "history",
            "--where=lr=0.1",
            "--csv",
        ],
        "`rocflow diff`": [ROCFLOW_EXECUTABLE, "diff", "net-0", f"net-{step_count - 1}"],
        "`rocflow report`": [ROCFLOW_EXECUTABLE, "report"],
        "`rocflow report` again": [ROCFLOW_EXECUTABLE, "report"],
        "`rocflow verify`": [ROCFLOW_EXECUTABLE, "verify"],
    }
    for name, command in commands.items():
        process = time_command(command, directory)
        workload = f"{name}, {step_count:,} logged versions"
        yield BenchmarkResult(workload, process.seconds, process.peak_mb)


def run_benchmarks(is_quick: bool) -> Iterator[BenchmarkResult]:
    """Yield the result of each tracking benchmark, run in a temporary directory."""
    for class_count in (2, 10):
        with TemporaryDirectory() as directory:
            yield from compare_with_mlflow(Path(directory), class_count, is_quick)
    with TemporaryDirectory() as directory:
        yield from measure_many_versions(Path(directory), is_quick)
