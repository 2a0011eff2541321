"""Tests that no model loader accesses the network or writes to the home directory."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import onnx
import skops.io
import torch
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from transformers import ResNetConfig, ResNetForImageClassification

JOB_SCRIPT = """
import pickle, sys
from pathlib import Path

def reject_network_access(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        print(event, arguments, file=open("attempts", "a"))
        raise OSError("no network in this test")

sys.addaudithook(reject_network_access)
from rocflow.models import registry, runner

for context in pickle.loads(Path("contexts").read_bytes()):
    artifact = None
    if registry.get_loader(context.model).build_step:
        artifact = runner.build_artifact(context, None)
    row_indices = context.split.validation_indices
    result = runner.predict_rows(context, artifact, row_indices, lambda row_count: None)
    print("engine:", result.runtime_info["engine"])
"""


def test_loaders_access_neither_network_nor_home_directory(harness, images, keras2_directory):
    x, y = images
    features = x.reshape(len(x), -1).astype("float32") / 255
    estimator = LogisticRegression().fit(features, y)
    skops.io.dump(estimator, "m.skops")
    onnx.save(to_onnx(estimator, features[:1]), "m.onnx")
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 5))
    torch.export.save(torch.export.export(network, (torch.zeros(50, 8, 8, 1),)), "m.pt2")
    layers = [keras.Input((8, 8, 1)), keras.layers.Flatten(), keras.layers.Dense(5)]
    keras.Sequential(layers).save("m.keras")
    sizes = {"hidden_sizes": [4], "depths": [1], "embedding_size": 4, "num_labels": 5}
    ResNetForImageClassification(ResNetConfig(**sizes)).save_pretrained("hub")
    Path("hub/preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 8}'
    )
    Path("f.py").write_text("def make():\n    return lambda x: x[:, 4, 1:6, 0]")
    model_configs = [
        *(
            {"file": file}
            for file in (
                "m.keras",
                keras2_directory / "nested.h5",
                "m.onnx",
                "m.pt2",
                "m.skops",
                "hub",
            )
        ),
        {"estimator": "catboost.CatBoostClassifier", "params": {"iterations": 1}},
        {"estimator": "lightgbm.LGBMClassifier", "params": {"n_estimators": 1}},
        {"estimator": "xgboost.XGBClassifier", "params": {"n_estimators": 1}},
        {"function": "f.py:make"},
    ]
    contexts = [harness.build_context(x, y, **options) for options in model_configs]
    Path("contexts").write_bytes(pickle.dumps(contexts))
    for directory in ("home", "tmp"):
        Path(directory).mkdir()
    environment = {"HOME": Path("home").absolute(), "TMPDIR": Path("tmp").absolute()}
    environment |= {
        key: os.environ[key] for key in ("PATH", "LD_LIBRARY_PATH") if key in os.environ
    }
    # The audit hook covers Python code. strace, if it is installed, also covers compiled code.
    strace_command = []
    if shutil.which("strace"):
        strace_command = ["strace", "-f", "--seccomp-bpf", "-qq", "-esignal=none"]
        strace_command += ["-etrace=connect,sendto", "-o", "calls"]
    process = subprocess.run(
        [*strace_command, sys.executable, "-c", JOB_SCRIPT],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    engines = np.unique([line for line in process.stdout.splitlines() if "engine:" in line])
    assert len(engines) == 4
    assert not Path("attempts").exists()
    assert not strace_command or "AF_INET" not in Path("calls").read_text()
    assert list(Path("home").rglob("*")) == []
    assert list(Path("tmp").rglob("*")) == []
