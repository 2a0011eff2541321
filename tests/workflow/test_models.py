"""End-to-end runs on several kinds of user models."""

import json

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

NETWORK_SOURCE = """
from torch import nn

def net():
    return nn.Sequential(nn.Linear(2, 4), nn.Dropout(), nn.Linear(4, 1))
"""
DIRECTORY_MODEL_SOURCE = """
import pathlib

def load(directory):
    weight = float(pathlib.Path(directory, "weight.txt").read_text())
    return lambda x: x[:, 0] + weight * x[:, 1]
"""


def read_aucs(project):
    summary = pd.read_csv(project.results / "summary.csv", encoding="utf-8-sig")
    return dict(zip(summary.model, summary.roc_auc, strict=True))


def test_checkpoints_outlier_detector_and_weights_directory_give_expected_aucs(project):
    project.create_binary_example()
    x = project.x
    y = project.y
    (project / "nets.py").write_text(NETWORK_SOURCE)
    (project / "from_directory.py").write_text(DIRECTORY_MODEL_SOURCE)
    (project / "weights").mkdir()
    (project / "weights/weight.txt").write_text("0.1")
    namespace = {}
    exec(NETWORK_SOURCE, namespace)
    seed_aucs = []
    for seed in range(2):
        torch.manual_seed(seed)
        net = namespace["net"]().eval()
        torch.save(net.state_dict(), project / f"seed{seed}.pt")
        seed_aucs.append(roc_auc_score(y, net(torch.tensor(x).float()).detach()))
    detector = IsolationForest(n_estimators=10, random_state=0).fit(x[y == 0])
    joblib.dump(detector, project / "detector.sav")
    project.config["models"] = {
        "net": {"file": "seed{seed}.pt", "network": "nets.py:net", "output": "logits"},
        "detector": {"file": "detector.sav", "trust": True},
        "directory": {
            "function": "from_directory.py:load",
            "params": {"directory": "weights"},
            "depends": [],
        },
        "early": {
            "estimator": "sklearn.linear_model.LogisticRegression",
            "params": {"max_iter": 1},
        },
    }
    project.config["models"]["early"]["datasets"] = ["split"]
    for name in ("net", "detector", "directory"):
        project.config["models"][name]["datasets"] = ["d"]
    datasets = project.config["datasets"]
    datasets["split"] = datasets["d"] | {"split": {"validation": 0.5, "seed": 0}}
    project.write_config()
    assert "ConvergenceWarning" in project.run_workflow().text
    assert "fit-warning" in (project.results / "split/early/latest/findings.csv").read_text()
    manifest = (project.results / "d/net/latest/manifest.json").read_text()
    assert "openvino" in json.dumps(json.loads(manifest)["ran"])
    aucs = read_aucs(project)
    detector_auc = roc_auc_score(y, -detector.decision_function(x))
    assert aucs["net"] == pytest.approx(np.mean(seed_aucs), abs=1e-4)
    assert aucs["detector"] == pytest.approx(detector_auc, abs=1e-5)

    (project / "weights/weight.txt").write_text("5")
    datasets["d"]["positive"] = 0
    project.write_config()
    project.run_workflow()
    aucs = read_aucs(project)
    assert aucs["directory"] == pytest.approx(roc_auc_score(y == 0, x @ [1, 5]), abs=1e-5)
    assert aucs["detector"] == pytest.approx(1 - detector_auc, abs=1e-5)
