"""Pins the keys, columns and version inputs of stored results to those of format 3.

A rename in the source must change none of them. After an intended change, copy the file
`actual.json` from this test's temporary directory to `tests/fixtures/stored-keys.json`.
"""

import json
import re

import numpy as np
import pandas as pd

from project import FIXTURES, MODEL_SOURCE

CONFIG = """
datasets:
  val: &study
    table: {file: study.csv, id: case}
    y: outcome
    positive: ill
    x: [signal, noise]
    groups: patient
    weights: weight
    unknown: [blank]
    slices: {site: site, age: {column: age, bins: 2}}
    split: {by: subset, is: val, train: train}
  test:
    <<: *study
    split: {by: subset, is: test, train: train}
  folds:
    x: x.npy
    y: y.npy
    split: {folds: 2, seed: 1, stratify: true}
  external:
    x: x.npy
    y: y.npy
    groups: groups.npy
    split: {train: {x: x.npy, y: y.npy, groups: train_groups.npy}}
models:
  series: {scores: "scores-*.npy", datasets: [val, test]}
  first: {scores: scores-1.npy, threshold: 0.4, meta: {author: model}, datasets: [val]}
  marker: {scores: noise, direction: lower, missing: drop, datasets: [val]}
  mean: {ensemble: [first, second], datasets: [val]}
  second: {scores: scores-2.npy, output: probabilities, datasets: [val]}
  function:
    function: model.py:load
    params: {weights: weight.txt}
    depends: [metric.py]
    output: probabilities
    datasets: [external]
  tree:
    estimator: sklearn.tree.DecisionTreeClassifier
    params: {max_depth: 2}
    seeds: 2
    datasets: [folds]
evaluation:
  choose_on: val
  resamples: 100
  operating_points: [{sensitivity: 0.9}]
  metrics: {mean_score: "metric.py:mean_score"}
gates:
  - {metric: roc_auc, model: first, at_least: 0.5}
  - {metric: roc_auc, model: first, against: best, margin: 0.01}
"""
METRIC_SOURCE = "def mean_score(y, scores, positive, sample_weight=None): return scores.mean()\n"

# The keys of these objects are names from the data, the installation or the version inputs.
DYNAMIC_OBJECTS = {"ingredients", "inputs", "libraries", "outputs", "slices", "text_columns"}


def write_study(project):
    """Write inputs that use most config keys, with values that are exact on every platform."""
    row_indices = np.arange(240)
    labels = row_indices % 2
    noise = (row_indices * 37 % 101) / 128
    signal = labels / 4 + (row_indices * 53 % 89) / 128
    table = {
        "case": [f"case-{index}" for index in row_indices],
        "outcome": np.where(labels, "ill", "well"),
        "signal": signal,
        "noise": noise,
        "patient": row_indices // 2,
        "weight": 1 + row_indices % 3,
        "site": np.where(row_indices % 5 < 2, "north", "south"),
        "age": 20 + row_indices % 47,
        "subset": np.repeat(["train", "val", "test"], 80),
    }
    pd.DataFrame(table).to_csv(project / "study.csv", index=False)
    project.save_arrays(
        x=np.c_[signal, noise],
        y=labels,
        groups=row_indices // 2,
        train_groups=100 + row_indices // 2,  # they overlap, so the group-leak finding is hashed
        **{"scores-1": signal, "scores-2": (signal + noise) / 2},
    )
    (project / "model.py").write_text(MODEL_SOURCE)
    (project / "weight.txt").write_text("0.125")
    (project / "metric.py").write_text(METRIC_SOURCE)
    (project / "config.yaml").write_text(CONFIG)


def iter_key_paths(value, prefix):
    """Yield the dotted path of each key in the JSON `value`, with `*` in place of a hash."""
    if isinstance(value, list):
        for item in value:
            yield from iter_key_paths(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            path = f"{prefix}.{re.sub('[0-9a-f]{12,}', '*', key)}"
            yield path
            if key not in DYNAMIC_OBJECTS:
                yield from iter_key_paths(item, path)


def describe_results(project):
    """Return the JSON keys, CSV headers, file names and version inputs under results/."""
    key_paths = set()
    version_inputs = {}
    for path in sorted(project.results.glob("*/*/latest/manifest.json")):
        manifest = json.loads(path.read_bytes())
        metric_names = list(manifest["headline"])
        manifest["headline"] = list(manifest["headline"].values())
        key_paths.update(iter_key_paths(manifest, "manifest"))
        key_paths.update(f"metric {name}" for name in metric_names)
        # The other two groups change with each release of rocflow or of a library.
        groups = ("data", "split", "model", "settings")
        label = f"{manifest['dataset']}/{manifest['model']}"
        version_inputs[label] = {group: manifest["ingredients"][group] for group in groups}
    for line in (project.results / "runs.jsonl").read_text().splitlines():
        entry = json.loads(line)
        for change in entry["changes"]:
            change["headline"] = list(change["headline"].values())
        key_paths.update(iter_key_paths(entry, entry["event"]))
        # `export` finds a verdict by this hash of the gate's config.
        key_paths.update(f"gate {verdict['gate_key']}" for verdict in entry.get("verdicts", []))

    files = set()
    for path in [*project.results.glob("*.csv"), *project.results.glob("*/*/latest/*")]:
        if path.suffix == ".csv":
            files.add(f"{path.name}: {path.read_text().splitlines()[0]}")
        else:
            files.add(path.name)
    return {"keys": sorted(key_paths), "files": sorted(files), "version_inputs": version_inputs}


def test_stored_keys_and_version_inputs_are_unchanged(project):
    write_study(project)
    project.run_workflow()
    project.run_workflow()
    project.run_cli("note", "val/first", "A note")
    project.run_cli("accept", "val/first")

    actual = describe_results(project)
    (project / "actual.json").write_text(json.dumps(actual, indent=1) + "\n")
    expected = json.loads((FIXTURES / "stored-keys.json").read_bytes())
    assert actual["keys"] == expected["keys"]
    assert actual["files"] == expected["files"]
    assert actual["version_inputs"] == expected["version_inputs"]
