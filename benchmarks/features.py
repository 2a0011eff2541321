"""Benchmarks of each feature through the command line, and of scaling with models and versions."""

import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from projects import ROCFLOW_EXECUTABLE, RUN_COMMAND, generate_softmax_scores, write_config
from timing import BenchmarkResult, Command, time_command

from rocflow.store.event_log import EventLog
from rocflow.store.history import build_run_entry
from rocflow.store.log_file import append_entry
from rocflow.store.log_records import ModelResult
from rocflow.store.manifest import compute_version_id, serialize_manifest
from rocflow.store.repository import ResultsRepository
from rocflow.store.version import Version

QUICK_SIZE_DIVISOR = 10


def measure_command(
    workload: str, directory: Path, command: Command = RUN_COMMAND
) -> BenchmarkResult:
    """Run `command` once in `directory`, and return its time and peak memory as `workload`."""
    process = time_command(command, directory)
    return BenchmarkResult(workload, process.seconds, process.peak_mb)


def write_scores_project(
    directory: Path,
    row_count: int,
    class_count: int,
    model_count: int,
    dataset: dict | None = None,
    **sections: object,
) -> None:
    """Write labels, random scores for the models m0, m1, ..., and their config in `directory`."""
    y = np.arange(row_count) % class_count
    np.save(directory / "y.npy", y)
    models = {}
    for index in range(model_count):
        np.save(directory / f"m{index}.npy", generate_softmax_scores(y, class_count, 2, index))
        models[f"m{index}"] = {"scores": f"m{index}.npy"}
    write_config(directory, dataset or {}, models, **sections)


def measure_first_use(directory: Path, size_divisor: int) -> Iterator[BenchmarkResult]:
    """Time the first commands after installation, and `evaluate` with a cold and a warm JIT."""
    yield measure_command("`rocflow --help`", directory, [ROCFLOW_EXECUTABLE, "--help"])
    yield measure_command("`rocflow init`", directory, [ROCFLOW_EXECUTABLE, "init"])
    yield measure_command("The example: 2 datasets, 3 estimators", directory)
    for row_count in (1000, 2_000_000):
        script = (
            f"import numpy, rocflow; y = numpy.arange({row_count});"
            " rocflow.evaluate(y % 2, y % 7 / 7)"
        )
        cache_directory = directory / str(row_count)  # empty before the first process
        command = ["env", f"NUMBA_CACHE_DIR={cache_directory}", sys.executable, "-c", script]
        workload = f"Python, first `evaluate` after installing, {row_count:,} rows"
        yield measure_command(workload, directory, command)
        yield measure_command("The same, in the next process", directory, command)


def measure_evaluation_options(directory: Path, size_divisor: int) -> Iterator[BenchmarkResult]:
    """Time two models with groups, slices, the bootstrap, multi-label data and many classes."""
    row_count = 1_000_000 // size_divisor
    np.save(directory / "groups.npy", np.arange(row_count) // 7)
    np.save(directory / "site.npy", np.random.default_rng(0).integers(0, 20, row_count))
    datasets = {
        "": {},
        ", in groups of 7": {"groups": "groups.npy"},
        ", 20 slices": {"slices": {"site": "site.npy"}},
    }
    for suffix, dataset in datasets.items():
        write_scores_project(directory, row_count, 10, 2, dataset)
        yield measure_command(f"2 models, {row_count:,} x 10{suffix}", directory)

    row_count = 100_000 // size_divisor
    write_scores_project(directory, row_count, 2, 2, evaluation={"intervals": "bootstrap"})
    yield measure_command(f"2 models, {row_count:,} x 2, bootstrap", directory)
    write_scores_project(directory, row_count, 20, 2, {"multilabel": True})
    summed_scores = np.load(directory / "m0.npy") + np.load(directory / "m1.npy")
    np.save(directory / "y.npy", summed_scores > 0.2)
    yield measure_command(f"2 models, {row_count:,} x 20, multi-label", directory)

    row_count = 50_000 // size_divisor
    write_scores_project(directory, row_count, 1000, 2)
    yield measure_command(f"2 models, {row_count:,} x 1,000", directory)


def measure_leak_check(directory: Path, size_divisor: int) -> Iterator[BenchmarkResult]:
    """Time the duplicate search and the gallery on images, half of which are rotated copies."""
    row_count = 10_000 // size_divisor
    shape = (row_count // 2, 224, 224, 3)
    images = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    np.save(directory / "x.npy", np.concatenate([images, np.rot90(images, axes=(1, 2))]))
    del images
    dataset = {"x": "x.npy", "split": {"validation": 0.2, "seed": 0}}
    write_scores_project(directory, row_count, 2, 1, dataset, report={"examples": 12})
    workload = f"Leak check and gallery, {row_count:,} images of 224 x 224, half of them copies"
    yield measure_command(workload, directory)


def measure_image_files(directory: Path, size_divisor: int) -> Iterator[BenchmarkResult]:
    """Time a first run and an up-to-date run on many small JPEG files."""
    file_count = 100_000 // size_divisor
    rng = np.random.default_rng(0)
    for index in range(file_count):
        label = index % 2
        class_directory = directory / "images" / str(label)
        class_directory.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 200 + 50 * label, (32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(class_directory / f"{index}.jpg")
    (directory / "serve.py").write_text("def load(): return lambda x: x.mean(axis=(1, 2, 3))")
    model = {"function": "serve.py:load", "depends": [], "preprocess": {"divide": 255}}
    dataset = {"x": {"images": "images"}, "y": None, "split": {"validation": 0.5, "seed": 0}}
    write_config(directory, dataset, {"m": model})
    workload = f"{file_count:,} small JPEG files: leak check, and scores for half"
    yield measure_command(workload, directory)
    yield measure_command("The same, with nothing to do", directory)


def measure_many_models(directory: Path, size_divisor: int) -> Iterator[BenchmarkResult]:
    """Time a first run and an up-to-date run at two model counts."""
    for model_count in (20 // size_divisor, 200 // size_divisor):
        project_directory = directory / str(model_count)
        project_directory.mkdir()
        write_scores_project(project_directory, 2000, 2, model_count)
        yield measure_command(f"{model_count} models, 2,000 x 2", project_directory)
        yield measure_command("The same, with nothing to do", project_directory)


def fill_repository(repository: ResultsRepository, original: Version, version_count: int) -> None:
    """Store and log copies of `original` under new ids, until there are `version_count`."""
    event_log = EventLog(repository)
    for index in range(len(repository.list_version_directories()), version_count):
        version_inputs = original.manifest.version_inputs | {"model": {"copy": index}}
        version_id = compute_version_id(version_inputs)
        manifest = replace(original.manifest, version_inputs=version_inputs, version=version_id)
        version_directory = shutil.copytree(original.path, original.path.with_name(version_id))
        (version_directory / "manifest.json").write_bytes(serialize_manifest(manifest))
        model_result = ModelResult("d", "m0", repository.open_version(version_directory))
        entry = build_run_entry(event_log, [model_result])
        event_log.add_entry(append_entry(repository.root_directory, "run", entry))


def measure_many_versions(directory: Path, size_divisor: int) -> Iterator[BenchmarkResult]:
    """Time a gated run and the history commands at two counts of stored versions."""
    gate = {"metric": "roc_auc", "against": "best", "margin": 0.1}
    write_scores_project(directory, 2000, 2, 1, gates=[gate])
    time_command(RUN_COMMAND, directory)
    repository = ResultsRepository(directory / "results")
    (original,) = repository.list_versions()
    for version_count in (100 // size_divisor, 1000 // size_divisor):
        fill_repository(repository, original, version_count)
        time_command(RUN_COMMAND, directory)
        (directory / "results/gates.csv").unlink()  # otherwise the next run is up to date
        prefix = f"{version_count:,} stored versions"
        yield measure_command(f"{prefix}: a run with a gate against the best", directory)
        for arguments in ("history", "diff m0@previous m0", "verify", "prune --keep 5"):
            command = [ROCFLOW_EXECUTABLE, *arguments.split()]
            yield measure_command(f"{prefix}: `{arguments}`", directory, command)


def run_benchmarks(is_quick: bool) -> Iterator[BenchmarkResult]:
    """Yield the result of each feature benchmark, run in a temporary directory."""
    for benchmark in (
        measure_first_use,
        measure_evaluation_options,
        measure_leak_check,
        measure_image_files,
        measure_many_models,
        measure_many_versions,
    ):
        with TemporaryDirectory() as directory:
            yield from benchmark(Path(directory), QUICK_SIZE_DIVISOR if is_quick else 1)
