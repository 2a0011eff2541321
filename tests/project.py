"""A temporary user project that tests drive through the real command line."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
FIXTURES = ROOT / "tests" / "fixtures"

# Scores x[:, 0] + weight * x[:, 1], where x[:, 1] is noise: a larger weight is a worse model.
# Loading appends the process id to the file `calls`, and blocks while the file `hold` exists.
MODEL_SOURCE = """
import os, pathlib, time
import numpy as np

def load(weights):
    weight = float(pathlib.Path(weights).read_text())
    with open("calls", "a") as calls:
        print(os.getpid(), file=calls)
    while os.path.exists("hold"):
        time.sleep(0.05)
    return lambda x: 1 / (1 + np.exp(-x[:, 0] - weight * x[:, 1]))
"""


PARENT_SNAKEFILE = """
import rocflow

module evaluation:
    snakefile: rocflow.SNAKEFILE
    config: rocflow.read_config("config.yaml")

use rule * from evaluation as rocflow_*

rule train:
    input: "recipe.txt"
    output: "{name}.txt"
    wildcard_constraints: name="weight"
    shell: "grep -v broken {input} > {output} || (echo the recipe is broken >&2; exit 1)"

rule deploy:
    input: "results/passed", summary="results/summary.csv"
    output: "deployed.csv"
    localrule: True
    shell: "cp {input.summary} {output}"
"""


def create_parent_workflow(project):
    """Write PARENT_SNAKEFILE, which imports rocflow as a module, and return `project`.

    Its rule `train` builds weight.txt from recipe.txt.
    """
    project.create_binary_example(gates=[{"metric": "roc_auc", "at_least": 0.9}])
    (project / "weight.txt").rename(project / "recipe.txt")
    (project / "Snakefile").write_text(PARENT_SNAKEFILE)
    return project


def wait_until(condition, timeout_seconds=120):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.01)
    return value


class Project:
    """A project directory, with helpers to write its inputs, run commands and read results."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.results = self.directory / "results"
        self.command_prefix = []
        # Let Python write .pyc files, as it does for a user, so that stale ones are tested.
        self.env = dict(os.environ)
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)

    def __truediv__(self, name):
        return self.directory / name

    def save_arrays(self, **arrays):
        """Save each keyword's array as `<keyword>.npy`."""
        for name, array in arrays.items():
            np.save(self / f"{name}.npy", array)

    def set_config(self, **config):
        """Replace `self.config`, and write it to config.yaml."""
        self.config = config
        self.write_config()

    def read_config(self):
        return yaml.safe_load((self / "config.yaml").read_bytes())

    def write_config(self):
        """Write `self.config` to config.yaml."""
        text = yaml.safe_dump(self.config, allow_unicode=True, sort_keys=False)
        (self / "config.yaml").write_text(text, encoding="utf-8")

    def create_binary_example(self, row_count=400, **config):
        """Create the binary dataset `d` and the model `m`, and return `self`.

        The model is MODEL_SOURCE, with its weight in weight.txt. `config` overrides top-level keys.
        """
        rng = np.random.default_rng(0)
        self.y = np.arange(row_count) % 2
        self.x = np.c_[rng.normal(3 * self.y - 1.5), rng.normal(size=row_count)]
        self.save_arrays(x=self.x, y=self.y)
        (self / "model.py").write_text(MODEL_SOURCE)
        (self / "weight.txt").write_text("0.1")
        model = {"function": "model.py:load", "params": {"weights": "weight.txt"}, "depends": []}
        dataset = {"x": "x.npy", "y": "y.npy", "split": "none"}
        self.set_config(**{"datasets": {"d": dataset}, "models": {"m": model}} | config)
        return self

    def add_scores_model(self, name, weight=0.5):
        """Add a `scores` model called `name`, whose noise has the given `weight`."""
        self.save_arrays(**{name: 1 / (1 + np.exp(-self.x[:, 0] - weight * self.x[:, 1]))})
        self.config["models"][name] = {"scores": f"{name}.npy"}
        self.write_config()

    @property
    def loader_pids(self):
        """The ids of the processes that loaded MODEL_SOURCE, in order."""
        path = self / "calls"
        if not path.exists():
            return []
        return [int(pid) for pid in path.read_text().split()]

    def run_command(self, *command, expect_success=True, expect_error_message=True):
        """Run `command` in the project, check its exit status, and return the completed process.

        The result's `text` is its stdout and stderr. No command may print a traceback.
        """
        result = subprocess.run(
            [*self.command_prefix, *command],
            cwd=self.directory,
            env=self.env,
            text=True,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=600,
        )
        result.text = result.stdout + result.stderr
        assert (result.returncode == 0) == expect_success, result.text
        assert "Traceback" not in result.text, result.text
        if not expect_success and expect_error_message:
            assert re.search("^error: ", result.stderr, re.MULTILINE), result.text
        return result

    def run_cli(self, *arguments, expect_success=True):
        return self.run_command(BIN / "rocflow", *arguments, expect_success=expect_success)

    def run_workflow(self, *arguments, expect_success=True):
        """Run `rocflow run`, and return the completed process.

        The result's `jobs` lists the (label, step) of each finished task, and `steps` is the set of
        their steps.
        """
        result = self.run_cli("run", *arguments, expect_success=expect_success)
        result.jobs = re.findall(r"^\[\d+/\d+\] (.*): (\w+) took", result.stderr, re.MULTILINE)
        result.steps = {step for _, step in result.jobs}
        return result

    @contextmanager
    def start_workflow(self, *arguments):
        """Start `rocflow run` in a new process group, logging to run.log, and yield the process."""
        with (self / "run.log").open("w") as log:
            command = [*self.command_prefix, BIN / "rocflow", "run", *arguments]
            process = subprocess.Popen(
                command,
                cwd=self.directory,
                env=self.env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def read_table(self, name):
        text_dtypes = dict.fromkeys(["dataset", "model", "version", "class", "against"], str)
        return pd.read_csv(self.results / name, dtype=text_dtypes)

    def get_latest_directory(self, model="d/m"):
        return (self.results / model / "latest").resolve(strict=True)

    def list_versions(self, model="d/m"):
        return {path.name for path in (self.results / model).glob("[0-9a-f]*")}

    def read_manifest(self, model="d/m"):
        return json.loads((self.get_latest_directory(model) / "manifest.json").read_bytes())

    def read_result_files(self, pattern="**/*"):
        """Map each file under results/ that matches `pattern` to its bytes, without lock files."""
        return {
            path: path.read_bytes()
            for path in self.results.glob(pattern)
            if path.is_file() and not path.name.endswith(".lock")
        }
