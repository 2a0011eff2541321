"""Benchmarks of end-to-end runs against the scripts that they replace."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from projects import ROCFLOW_EXECUTABLE, RUN_COMMAND, generate_softmax_scores, write_config
from sklearn.datasets import load_breast_cancer, load_digits
from timing import BenchmarkResult, Command, ProcessResult, compare_processes, time_command

ESTIMATORS = {
    "logistic": ("sklearn.linear_model.LogisticRegression", {"max_iter": 1000}),
    "forest": ("sklearn.ensemble.RandomForestClassifier", {"random_state": 0}),
    "neighbours": ("sklearn.neighbors.KNeighborsClassifier", {}),
}

MLFLOW_SCRIPT = f"""
import json, os, pkgutil
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
import mlflow, numpy as np, pandas as pd
from sklearn.model_selection import train_test_split
x, y = np.load("x.npy"), np.load("y.npy")
x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.25, random_state=666)
mlflow.set_tracking_uri("sqlite:///mlflow.db")
aucs = []
for name, (path, params) in {ESTIMATORS}.items():
    model = pkgutil.resolve_name(path)(**params).fit(x_train, y_train)
    with mlflow.start_run(run_name=name):
        info = mlflow.sklearn.log_model(
            model, name=name, pip_requirements=["scikit-learn"], serialization_format="cloudpickle"
        )
        config = {{"average": "macro", "log_model_explainability": False}}
        result = mlflow.models.evaluate(
            info.model_uri, x_test, targets=y_test, model_type="classifier", evaluator_config=config
        )
    aucs.append(result.metrics["roc_auc"])
print(json.dumps(aucs))
"""

SKLEARN_SCRIPT = """
import json
import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import auc, classification_report, roc_curve
y, aucs = np.load("y.npy"), []
for name in "abc":
    scores = np.load(name + ".npy")
    truth, ax, areas = y[:, None] == np.arange(scores.shape[1]), Figure().subplots(), []
    for labels, column in [*zip(truth.T, scores.T), (truth.ravel(), scores.ravel())]:
        fpr, tpr, _ = roc_curve(labels, column)
        areas.append(auc(fpr, tpr))
        ax.plot(fpr, tpr)
    ax.figure.savefig(name + ".png")
    classification_report(y, scores.argmax(axis=1))
    aucs.append(np.mean(areas[:-1]))
print(json.dumps(aucs))
"""

FIGURES_SCRIPT = """
import json
import numpy as np
from matplotlib.figure import Figure
from sklearn import metrics
from sklearn.calibration import CalibrationDisplay
y, aucs = np.load("y.npy"), []
for name in [f"m{index}" for index in range(MODEL_COUNT)]:
    scores = np.load(name + ".npy")[:, 1]
    axes = [Figure().subplots() for _ in range(6)]
    metrics.RocCurveDisplay.from_predictions(y, scores, ax=axes[0])
    metrics.PrecisionRecallDisplay.from_predictions(y, scores, ax=axes[1])
    CalibrationDisplay.from_predictions(y, scores, n_bins=10, ax=axes[2])
    axes[3].hist([scores[y == 0], scores[y == 1]], bins=40, histtype="step", label=["0", "1"])
    thresholds = np.linspace(0.01, 0.99, 99)
    predicted = scores >= thresholds[:, None]
    odds = thresholds / (1 - thresholds)
    axes[4].plot(thresholds, (predicted * y).mean(1) - (predicted * (1 - y)).mean(1) * odds)
    metrics.ConfusionMatrixDisplay.from_predictions(y, scores >= 0.5, ax=axes[5], colorbar=False)
    for index, ax in enumerate(axes):
        ax.figure.savefig(f"{name}-{index}.svg")
    axes[0].figure.savefig(name + ".png")
    aucs.append(metrics.roc_auc_score(y, scores))
print(json.dumps(aucs))
"""

FOLDS_PREAMBLE = """
import json, pkgutil
import numpy as np
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
x, y = np.load("x.npy"), np.load("y.npy")
folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=REPEATS, random_state=1)
models = {name: pkgutil.resolve_name(path)(**params) for name, (path, params) in MODELS.items()}
"""
CROSS_VAL_SCORE_SCRIPT = """
values = [cross_val_score(m, x, y, cv=folds, scoring="roc_auc", n_jobs=2) for m in models.values()]
print(json.dumps([value.mean() for value in values]))
"""
SKORE_SCRIPT = """
from skore import CrossValidationReport
aucs = []
for name, model in models.items():
    report = CrossValidationReport(model, x, y, splitter=folds, n_jobs=2, pos_label=1)
    report.metrics.summarize().frame()
    report.metrics.roc().plot().savefig(name + ".png")
    aucs.append(float(np.ravel(report.metrics.roc_auc(aggregate="mean"))[0]))
print(json.dumps(aucs))
"""


def time_cold_runs(command: Command, directory: Path, repeat_count: int) -> ProcessResult:
    """Return the fastest of `repeat_count` runs, deleting the outputs of each before the next."""
    input_paths = set(directory.iterdir())
    runs = []
    for _ in range(repeat_count):
        for path in set(directory.iterdir()) - input_paths:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        runs.append(time_command(command, directory))
    return min(runs, key=lambda run: run.seconds)


def time_warm_runs(command: Command, directory: Path, repeat_count: int) -> ProcessResult:
    """Return the fastest of `repeat_count` runs, keeping the outputs between them."""
    runs = [time_command(command, directory) for _ in range(repeat_count)]
    return min(runs, key=lambda run: run.seconds)


def remove_outputs(directory: Path) -> None:
    """Delete the results and the caches of the project in `directory`."""
    for name in ("results", ".rocflow", ".snakemake"):
        shutil.rmtree(directory / name)


def compare_with_script(
    workload: str,
    directory: Path,
    peer: str,
    script: str,
    *,
    target_speedup: float,
    repeat_count: int,
) -> BenchmarkResult:
    """Time `rocflow run` and the Python source `script`, and check that their AUCs agree."""
    peer_run = time_cold_runs([sys.executable, "-c", script], directory, repeat_count)
    rocflow_run = time_cold_runs(RUN_COMMAND, directory, repeat_count)
    aucs = pd.read_csv(directory / "results/summary.csv").roc_auc
    np.testing.assert_allclose(aucs, peer_run.parse_last_line(), atol=1e-4)
    return compare_processes(workload, rocflow_run, peer, peer_run, target_speedup)


def build_model_configs(estimators: dict) -> dict:
    """Convert entries of `ESTIMATORS` to the `models` section of a config."""
    return {
        name: {"estimator": path, "params": params} for name, (path, params) in estimators.items()
    }


def measure_digits(directory: Path, is_quick: bool) -> Iterator[BenchmarkResult]:
    """Time three estimators on the digits dataset against MLflow."""
    x, y = load_digits(return_X_y=True)
    np.save(directory / "x.npy", x)
    np.save(directory / "y.npy", y)
    dataset = {"x": "x.npy", "split": {"validation": 0.25, "seed": 666}}
    write_config(directory, dataset, build_model_configs(ESTIMATORS))
    yield compare_with_script(
        "Three estimators on digits",
        directory,
        "`mlflow.models.evaluate`",
        MLFLOW_SCRIPT,
        target_speedup=2.5,
        repeat_count=1 if is_quick else 3,
    )


def measure_many_rows(directory: Path, is_quick: bool) -> Iterator[BenchmarkResult]:
    """Time the evaluation of three large score files against scikit-learn."""
    row_count = 200_000 if is_quick else 4_000_000
    y = np.random.default_rng(0).integers(0, 12, row_count)
    np.save(directory / "y.npy", y)
    for seed, name in enumerate("abc", 1):
        np.save(directory / f"{name}.npy", generate_softmax_scores(y, 12, 1.5 + seed / 4, seed))
    write_config(directory, {}, {name: {"scores": f"{name}.npy"} for name in "abc"})
    yield compare_with_script(
        f"Three models' scores, {row_count:,} x 12",
        directory,
        "A scikit-learn script",
        SKLEARN_SCRIPT,
        target_speedup=6,
        repeat_count=1,
    )


def measure_many_models(directory: Path, is_quick: bool) -> Iterator[BenchmarkResult]:
    """Time the evaluation of many small score files against a script that draws the figures."""
    model_count = 4 if is_quick else 40
    y = np.random.default_rng(0).integers(0, 2, 3000)
    np.save(directory / "y.npy", y)
    models = {}
    for index in range(model_count):
        scores = generate_softmax_scores(y, 2, 1 + index / 40, index + 1)
        np.save(directory / f"m{index}.npy", scores)
        models[f"m{index}"] = {"scores": f"m{index}.npy"}
    write_config(directory, {}, models)
    yield compare_with_script(
        f"{model_count} models' scores, 3,000 rows",
        directory,
        "A script that draws six figures for each",
        f"MODEL_COUNT = {model_count}\n{FIGURES_SCRIPT}",
        target_speedup=2,
        repeat_count=1 if is_quick else 2,
    )


def prepare_cross_validation(directory: Path, estimators: dict, repeat_count: int) -> str:
    """Write a project with repeated 5-fold splits; return the preamble of an equivalent script."""
    x, y = load_breast_cancer(return_X_y=True)
    np.save(directory / "x.npy", (x - x.mean(axis=0)) / x.std(axis=0))
    np.save(directory / "y.npy", y)
    split = {"folds": 5, "repeats": repeat_count, "seed": 1, "stratify": True}
    write_config(directory, {"x": "x.npy", "split": split}, build_model_configs(estimators))
    return f"MODELS = {estimators}\nREPEATS = {repeat_count}\n{FOLDS_PREAMBLE}"


def measure_cross_validation(directory: Path, is_quick: bool) -> Iterator[BenchmarkResult]:
    """Time 5 x 5 cross-validation of three estimators against skore."""
    preamble = prepare_cross_validation(directory, ESTIMATORS, 5)
    yield compare_with_script(
        "Three estimators on breast cancer, 5 x 5 folds",
        directory,
        "skore, `n_jobs=2`",
        preamble + SKORE_SCRIPT,
        target_speedup=1.3,
        repeat_count=1 if is_quick else 2,
    )


def measure_many_fits(directory: Path, is_quick: bool) -> Iterator[BenchmarkResult]:
    """Time many short fits against `cross_val_score`, which shows the overhead of each task."""
    split_repeat_count = 2 if is_quick else 200
    estimators = {"forest": ESTIMATORS["forest"]}
    preamble = prepare_cross_validation(directory, estimators, split_repeat_count)
    yield compare_with_script(
        f"{5 * split_repeat_count:,} fits of a forest",
        directory,
        "Bare `cross_val_score`, `n_jobs=2`",
        preamble + CROSS_VAL_SCORE_SCRIPT,
        target_speedup=1 / 1.15,
        repeat_count=1,
    )


def measure_csv_input(directory: Path, is_quick: bool) -> Iterator[BenchmarkResult]:
    """Time a run on one CSV table against a run on the same columns in .npy files."""
    row_count = 50_000 if is_quick else 1_000_000
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, row_count)
    site_names = np.array([f"site {index}" for index in range(8)])
    columns = {
        "y": y,
        "score": generate_softmax_scores(y, 2, 1.5, 1)[:, 1].astype(float),
        "patient": np.arange(row_count) // 4,
        "site": site_names[rng.integers(0, 8, row_count)],
    }
    pd.DataFrame(columns).to_csv(directory / "t.csv", index=False)
    for name, column in columns.items():
        np.save(directory / f"{name}.npy", column)
    runs = []
    aucs = []
    for suffix, table_config in (("", {"table": "t.csv"}), (".npy", {})):
        dataset = table_config | {
            "y": f"y{suffix}",
            "groups": f"patient{suffix}",
            "slices": {"site": f"site{suffix}"},
        }
        write_config(directory, dataset, {"m": {"scores": f"score{suffix}"}})
        runs.append(time_cold_runs(RUN_COMMAND, directory, 1 if is_quick else 3))
        aucs.append(pd.read_csv(directory / "results/summary.csv").roc_auc[0])
        remove_outputs(directory)
    np.testing.assert_allclose(*aucs, atol=1e-12)
    csv_run, npy_run = runs
    workload = f"{row_count:,} rows of CSV, with groups and slices"
    yield compare_processes(workload, csv_run, "The same from `.npy`", npy_run, 1 / 1.3)


def measure_slurm(directory: Path, is_quick: bool) -> Iterator[BenchmarkResult]:
    """Time the example on the tests' one-node Slurm against a local run.

    Yield nothing without root and `sbatch`, which that cluster needs.
    """
    if os.geteuid() != 0 or not shutil.which("sbatch"):
        return
    script_directory = Path(__file__).parents[1] / "tests/workflow/slurm"
    time_command([ROCFLOW_EXECUTABLE, "init"], directory)
    with TemporaryDirectory(dir="/tmp") as state_directory:
        start_command = [script_directory / "up.sh", state_directory]
        stop_command = [script_directory / "down.sh", state_directory]
        slurm_options = ["--profile", "slurm", "--slurm-no-account"]
        subprocess.run(start_command, check=True, capture_output=True)
        try:
            command = [f"{state_directory}/enter", *RUN_COMMAND, *slurm_options]
            slurm_run = time_cold_runs(command, directory, 1)
        finally:
            subprocess.run(stop_command, check=True, capture_output=True)
    remove_outputs(directory)
    local_run = time_cold_runs(RUN_COMMAND, directory, 2)
    workload = "The example with `--profile slurm`"
    yield compare_processes(workload, slurm_run, "The same run locally", local_run, 1 / 4)


def measure_up_to_date_run(directory: Path, is_quick: bool) -> Iterator[BenchmarkResult]:
    """Time a run whose results are up to date against Snakemake on an empty Snakefile."""
    row_count = 100 if is_quick else 10_000
    row_size_bytes = 1_000_000
    # This creates a sparse file, which takes no disk space.
    np.lib.format.open_memmap(directory / "x.npy", "w+", np.uint8, (row_count, row_size_bytes))
    y = np.arange(row_count) % 10
    np.save(directory / "y.npy", y)
    for seed, name in enumerate("abc"):
        np.save(directory / f"{name}.npy", generate_softmax_scores(y, 10, 2, seed))
    write_config(directory, {"x": "x.npy"}, {name: {"scores": f"{name}.npy"} for name in "abc"})
    time_command(RUN_COMMAND, directory)
    (directory / "empty.smk").touch()
    snakemake_executable = ROCFLOW_EXECUTABLE.with_name("snakemake")
    empty_command = [snakemake_executable, "--cores", "all", "--snakefile", "empty.smk"]
    rocflow_run = time_warm_runs(RUN_COMMAND, directory, 5)
    empty_run = time_warm_runs(empty_command, directory, 5)
    workload = f"Nothing to do, {row_count * row_size_bytes / 1e9:g} GB of input"
    yield compare_processes(workload, rocflow_run, "An empty Snakefile", empty_run, 1 / 1.2)


def run_benchmarks(is_quick: bool) -> Iterator[BenchmarkResult]:
    """Yield the result of each workflow benchmark, run in a temporary directory."""
    for benchmark in (
        measure_digits,
        measure_many_models,
        measure_cross_validation,
        measure_many_fits,
        measure_csv_input,
        measure_up_to_date_run,
        measure_many_rows,
        measure_slurm,
    ):
        with TemporaryDirectory() as directory:
            yield from benchmark(Path(directory), is_quick)
