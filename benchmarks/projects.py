"""Helpers that write the synthetic rocflow projects which the benchmarks run."""

import sys
from pathlib import Path

import numpy as np
import yaml

ROCFLOW_EXECUTABLE = Path(sys.executable).with_name("rocflow")
RUN_COMMAND = [ROCFLOW_EXECUTABLE, "run"]


def write_config(directory: Path, dataset: dict, models: dict, **sections: object) -> None:
    """Write config.yaml with `models`, any further `sections`, and one dataset named "d".

    Unless `dataset` overrides them, the labels are in y.npy and the rows are not split.
    """
    config = {
        "datasets": {"d": {"y": "y.npy", "split": "none"} | dataset},
        "models": models,
        **sections,
    }
    (directory / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


def generate_softmax_scores(
    y: np.ndarray, class_count: int, true_class_shift: float, seed: int
) -> np.ndarray:
    """Return the softmax of standard normal logits, with `true_class_shift` added at class `y`."""
    scores = np.random.default_rng(seed).standard_normal((len(y), class_count), dtype=np.float32)
    scores[np.arange(len(y)), y] += true_class_shift
    np.exp(scores, out=scores)
    return scores / scores.sum(axis=1, keepdims=True)
