"""Tests of the loaders for torch.export programs and for the weights of a `network`."""

import argparse
import collections
import io
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from project import ROOT
from rocflow.errors import InputError
from rocflow.models import runner
from rocflow.models.loaders import torch_weights
from rocflow.models.networks import backends

PREPROCESS_STEPS = {"divide": 255, "channels_first": True}


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 5)

    def forward(self, x):
        flat = x.flatten(1) / 255
        return {"features": flat, "logits": self.layer(flat)}


class UnpickleProbe:
    """An object that creates the file "ran" when it is unpickled."""

    def __reduce__(self):
        return open, ("ran", "w")


def build_cnn(*hidden_layers):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 2, 3), *hidden_layers, nn.ReLU(), nn.Flatten(), nn.Linear(72, 5)
    )


def save_exported_program(model, batch_size=3, batch_dimension=None):
    """Export `model` with an example batch of 8 x 8 images, and save it as m.pt2."""
    shapes = None if batch_dimension is None else ({0: batch_dimension},)
    program = torch.export.export(model, (torch.zeros(batch_size, 1, 8, 8),), dynamic_shapes=shapes)
    torch.export.save(program, "m.pt2")


def rewrite_archive(member_pattern, transform):
    """Apply `transform` to each member of m.pt2 whose name contains `member_pattern`."""
    with zipfile.ZipFile("m.pt2") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile("m.pt2", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, transform(content) if member_pattern in name else content)


def to_tensor(images):
    """Convert the array `images[0]` to a float tensor with channels first."""
    return torch.from_numpy(images[0]).permute(0, 3, 1, 2).float()


@pytest.mark.parametrize(
    ("batch_size", "batch_dimension"),
    [(1, None), (7, None), (3, torch.export.Dim("n")), (8, torch.export.Dim("n", min=5, max=99))],
)
def test_scores_match_for_any_exported_batch_size(harness, images, batch_size, batch_dimension):
    model = build_cnn(nn.BatchNorm2d(2), nn.InstanceNorm2d(2), nn.Dropout()).eval()
    save_exported_program(model, batch_size, batch_dimension)
    serial_result, parallel_result = (
        harness(*images, file="m.pt2", preprocess=PREPROCESS_STEPS, threads=count)
        for count in (1, 2)
    )
    np.testing.assert_allclose(
        serial_result.scores, model(to_tensor(images) / 255).detach(), atol=1e-5
    )
    np.testing.assert_array_equal(serial_result.scores, parallel_result.scores)
    assert not serial_result.findings
    assert serial_result.runtime_info["engine"] == "openvino"


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm2d(2)])
def test_training_mode_export_is_rejected(harness, images, layer):
    save_exported_program(build_cnn(layer).train(), batch_size=1)
    with pytest.raises(InputError, match=r"(?s)training mode.*eval\(\)"):
        harness(*images, file="m.pt2", preprocess=PREPROCESS_STEPS)


def test_export_checks_channel_axis_and_scaling(harness, images):
    save_exported_program(build_cnn().eval())
    with pytest.raises(InputError, match="channels_first: true"):
        harness(*images, file="m.pt2")
    result = harness(*images, file="m.pt2", preprocess={"channels_first": True})
    assert [finding.check for finding in result.findings] == ["unscaled-input"]


def test_head_selects_output_of_self_scaling_export(harness, images):
    model = TwoHeads()
    save_exported_program(model, batch_dimension=torch.export.Dim("n"))
    options = {"file": "m.pt2", "preprocess": {"channels_first": True}}
    with pytest.raises(InputError, match="features, logits"):
        harness(*images, **options)
    result = harness(*images, head="logits", **options)
    np.testing.assert_allclose(
        result.scores, model(to_tensor(images))["logits"].detach(), atol=1e-5
    )
    assert not result.findings


@pytest.mark.parametrize("file", ["m.pt2", "m.pt", "m.pth", "m.pkl"])
def test_state_dict_requires_network(harness, images, file):
    torch.save(build_cnn().state_dict(), file)
    with pytest.raises(InputError, match=r"(?s)state_dict.*network"):
        harness(*images, file=file, trust=True)


def test_function_may_return_tensors(harness, images):
    model = nn.Linear(64, 5)
    torch.save(model.state_dict(), "w.pt")
    Path("net.py").write_text(
        "import torch\n"
        "def load(weights):\n"
        "    net = torch.nn.Linear(64, 5)\n"
        "    net.load_state_dict(torch.load(weights))\n"
        "    return lambda x: net(torch.from_numpy(x).flatten(1))\n"
    )
    result = harness(
        *images, function="net.py:load", params={"weights": "w.pt"}, preprocess=PREPROCESS_STEPS
    )
    expected = model(to_tensor(images).flatten(1) / 255).detach()
    np.testing.assert_allclose(result.scores, expected, atol=1e-5)
    assert "torch" in result.library_versions


def test_manual_function_example_runs(harness, images):
    manual = (ROOT / "docs/models.md").read_text()
    Path("serve.py").write_text(re.search(r"# serve\.py\n(.*?)```", manual, re.DOTALL)[1])
    model = build_cnn().eval()
    torch.save(model, "whole_model.pt")
    options = {"function": "serve.py:load", "params": {"path": "whole_model.pt"}}
    result = harness(*images, preprocess=PREPROCESS_STEPS, **options)
    np.testing.assert_allclose(result.scores, model(to_tensor(images) / 255).detach(), atol=1e-5)


def test_pickled_example_inputs_require_trust(harness, images):
    save_exported_program(build_cnn().eval())
    inputs = io.BytesIO()
    torch.save(((torch.zeros(3, 1, 8, 8), UnpickleProbe()), {}), inputs)
    rewrite_archive("sample_inputs/", lambda content: inputs.getvalue())
    with pytest.raises(InputError, match="trust: true"):
        harness(*images, file="m.pt2", preprocess=PREPROCESS_STEPS)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("member_pattern", "old", "new"),
    [
        ("weights_config", b'"use_pickle": false', b'"use_pickle": true'),
        ("models/", b'"expr_str": "', b"\"expr_str\": \"open('ran', 'w') and "),
    ],
)
def test_executable_archive_content_requires_trust(harness, images, member_pattern, old, new):
    save_exported_program(build_cnn().eval(), batch_dimension=torch.export.Dim("n"))
    rewrite_archive(member_pattern, lambda content: content.replace(old, new))
    with pytest.raises(InputError, match="trust: true"):
        harness(*images, file="m.pt2", preprocess=PREPROCESS_STEPS)
    assert not Path("ran").exists()


class EvenWidthModule(nn.Module):
    def forward(self, x):
        return x.reshape(x.shape[0], -1, 2).sum(1) if x.shape[1] % 2 == 0 else x[:, :2]


@pytest.mark.parametrize("has_example_inputs", [True, False])
def test_export_shape_guards_are_enforced(harness, has_example_inputs):
    auto = torch.export.Dim.AUTO
    shapes = ({0: auto, 1: auto},)
    program = torch.export.export(EvenWidthModule(), (torch.zeros(4, 6),), dynamic_shapes=shapes)
    if not has_example_inputs:
        program.example_inputs = None
    torch.export.save(program, "m.pt2")
    x = torch.rand(21, 9)
    y = np.arange(21) % 2
    result = harness(x[:, :8].numpy(), y, file="m.pt2")
    np.testing.assert_allclose(result.scores, EvenWidthModule()(x[:, :8]), atol=1e-5)
    with pytest.raises(InputError, match=r"not exported for the shape.*% 2 == 0"):
        harness(x.numpy(), y, file="m.pt2")
    rewrite_archive(
        "models/", lambda content: content.replace(b"% 2) == 0", b"% 2) == open('ran', 'w')")
    )
    with pytest.raises(InputError, match="trust: true"):
        harness(x.numpy(), y, file="m.pt2")
    assert not Path("ran").exists()


def test_gpu_export_error_suggests_cpu_export(harness, images):
    save_exported_program(build_cnn().eval())
    rewrite_archive(".json", lambda content: content.replace(b'"type": "cpu"', b'"type": "cuda"'))
    with pytest.raises(InputError, match=r"(?s)exported on a GPU.*model\.cpu\(\)"):
        harness(*images, file="m.pt2", preprocess=PREPROCESS_STEPS)


NETWORKS_SOURCE = """
import numpy as np
import torch
from torch import nn

class Net(nn.Sequential):
    def __init__(self, classes=5, channels=1):
        start = [nn.Conv2d(channels, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten()]
        super().__init__(*start, nn.Linear(72, classes))

class Branching(Net):
    def forward(self, x):
        return super().forward(x / 255 if x.max() > 1 else x)

class Projected(Net):
    def __init__(self):
        super().__init__()
        self.projection = torch.randn(5, 5)

    def forward(self, x):
        return super().forward(x) @ self.projection

class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.last = nn.Embedding(50, 2), nn.Linear(2, 2)

    def forward(self, ids):
        return self.last(self.table(ids).mean(1))

class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.recurrent = getattr(nn, layer)(8, 3, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.recurrent(x[:, 0])[0][:, -1, :5]

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return self.encoder(x.view(len(x), 8, 8)).mean(1)[:, :5]

class WithFeatureMap(Net):
    def forward(self, x):
        return self[0](x), super().forward(x)

def preprocess_image(image):
    return torch.tensor(np.array(image.convert("L").resize((8, 8))))[None] / 255
"""


@pytest.fixture
def networks():
    """Write NETWORKS_SOURCE to nets.py, and return its definitions as attributes."""
    Path("nets.py").write_text(NETWORKS_SOURCE)
    namespace = {}
    exec(NETWORKS_SOURCE, namespace)
    torch.manual_seed(0)
    return argparse.Namespace(**namespace)


def get_prefixed_state_dict(prefix, model):
    return {prefix + name: weight for name, weight in model.state_dict().items()}


def save_lightning_checkpoint(model, file, **keywords):
    hyperparameters = {
        "args": argparse.Namespace(lr=0.1),
        "best": np.float64(0.9),
        "hook": UnpickleProbe(),
    }
    metadata = {
        "epoch": 3,
        "callbacks": {"best": torch.tensor(0.9)},
        "hyper_parameters": hyperparameters,
    }
    metadata["losses"] = collections.deque([0.3, 0.2])
    torch.save(
        {"state_dict": get_prefixed_state_dict("model.", model), **metadata}, file, **keywords
    )


@pytest.mark.parametrize(
    ("file", "save"),
    [
        ("m.pt", lambda model, file: torch.save(model.state_dict(), file)),
        (
            "m.pth.tar",
            lambda model, file: torch.save(
                {"net": get_prefixed_state_dict("module.", model)}, file
            ),
        ),
        (
            "m.safetensors",
            lambda model, file: save_file(get_prefixed_state_dict("module.model.", model), file),
        ),
        ("m.ckpt", save_lightning_checkpoint),
    ],
)
def test_weights_load_into_configured_network(harness, images, networks, file, save):
    model = networks.Net()
    model(to_tensor(images) / 255)  # updates the running means from their defaults
    save(model, file)
    result = harness(
        *images, file=file, network="nets.py:Net", preprocess=PREPROCESS_STEPS, threads=2
    )
    expected = model.eval()(to_tensor(images) / 255).detach()
    np.testing.assert_allclose(result.scores, expected, atol=1e-5)
    assert result.runtime_info["engine"] == "openvino"
    assert not Path("ran").exists()
    assert not result.findings


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda weights: weights | {"extra": torch.ones(1)}, "the network lacks extra"),
        (lambda weights: dict(list(weights.items())[1:]), r"the file lacks 0\.weight"),
        (lambda weights: weights | {"4.bias": torch.ones(3)}, r"size mismatch for 4\.bias"),
        (
            lambda weights: (
                {f"model.{k}": v for k, v in weights.items()} | {"head.w": torch.ones(1)}
            ),
            r"Net: the network lacks head\.w\.",
        ),
        (lambda weights: nn.Linear(1, 1), "a pickled model"),
    ],
)
def test_mismatched_weights_are_rejected(harness, images, networks, transform, message):
    torch.save(transform(networks.Net().state_dict()), "m.pt")
    with pytest.raises(InputError, match=message):
        harness(*images, file="m.pt", network="nets.py:Net", preprocess=PREPROCESS_STEPS)


def test_legacy_checkpoint_error_gives_a_working_conversion(harness, images, networks):
    model = networks.Net().eval()
    torch.save(model.state_dict(), "old.pth", _use_new_zipfile_serialization=False)
    options = {"network": "nets.py:Net", "preprocess": PREPROCESS_STEPS}
    with pytest.raises(InputError, match=r"format from before PyTorch 1\.6") as raised:
        harness(*images, file="old.pth", **options)

    exec(str(raised.value).rpartition(": ")[2])

    result = harness(*images, file="converted.pt", **options)
    np.testing.assert_allclose(result.scores, model(to_tensor(images) / 255).detach(), atol=1e-5)


def test_torchscript_archive_is_rejected(harness, images):
    with zipfile.ZipFile("scripted.pt", "w") as archive:
        for member in ("data.pkl", "constants.pkl", "code/__torch__.py"):
            archive.writestr(f"scripted/{member}", b"")
    with pytest.raises(InputError, match="is a TorchScript archive"):
        harness(*images, file="scripted.pt")


@pytest.mark.parametrize("batch_size", [None, 1, 7])
@pytest.mark.parametrize(
    ("network", "params"),
    [
        ("Recurrent", {"layer": "LSTM"}),
        ("Recurrent", {"layer": "GRU"}),
        ("Attention", {}),
        ("WithFeatureMap", {}),
    ],
)
def test_common_architectures_run_in_openvino(
    harness, images, networks, network, params, batch_size
):
    model = getattr(networks, network)(**params).eval()
    torch.save(model.state_dict(), "m.pt")
    options = {"network": f"nets.py:{network}", "params": params, "preprocess": PREPROCESS_STEPS}
    result = harness(
        *images, file="m.pt", **options, **({"batch_size": batch_size} if batch_size else {})
    )
    expected = model(to_tensor(images) / 255)
    expected = expected[1] if network == "WithFeatureMap" else expected
    np.testing.assert_allclose(result.scores, expected.detach(), atol=1e-5)
    assert result.runtime_info["engine"] == "openvino"


def test_random_state_outside_state_dict_is_rejected(harness, images, networks):
    torch.save(networks.Projected().state_dict(), "m.pt")
    with pytest.raises(InputError, match=r"has random values that are not stored in m\.pt"):
        harness(*images, file="m.pt", network="nets.py:Projected", preprocess=PREPROCESS_STEPS)


def test_seed_applies_to_pytorch_in_estimator(harness, images):
    Path("own.py").write_text(
        "import torch\n"
        "from sklearn.linear_model import LogisticRegression\n"
        "def build():\n"
        "    return LogisticRegression(C=torch.rand(1).item())\n"
    )
    options = {"estimator": "own.py:build", "preprocess": {"divide": 255}}
    first_scores, second_scores, repeated_scores = (
        harness(*images, seed=seed, **options).scores for seed in (1, 2, 1)
    )
    np.testing.assert_array_equal(first_scores, repeated_scores)
    assert not np.allclose(first_scores, second_scores)


def test_network_checks_channel_axis_and_scaling(harness, images, networks):
    torch.save(networks.Net().state_dict(), "m.pt")
    options = {"file": "m.pt", "network": "nets.py:Net"}
    with pytest.raises(InputError, match="channels_first: true"):
        harness(*images, **options)
    result = harness(*images, preprocess={"channels_first": True}, **options)
    assert [finding.check for finding in result.findings] == ["unscaled-input"]


def test_data_dependent_branch_falls_back_to_pytorch(harness, images, networks):
    model = networks.Branching().eval()
    torch.save(model.state_dict(), "m.pt")
    harness.expects_fallback = True
    options = {"network": "nets.py:Branching", "preprocess": {"channels_first": True}}
    result = harness(*images, file="m.pt", **options)
    np.testing.assert_allclose(result.scores, model(to_tensor(images)).detach(), atol=1e-5)
    assert "branches on the values" in result.runtime_info["why_torch"]
    assert not result.findings


def test_out_of_range_token_id_is_rejected(harness, networks):
    model = networks.Tokens()
    torch.save(model.state_dict(), "m.pt")
    x = torch.randint(50, (600, 6))
    y = np.arange(600) % 2
    options = {"file": "m.pt", "network": "nets.py:Tokens"}
    np.testing.assert_allclose(
        harness(x.numpy(), y, **options).scores, model(x).detach(), atol=1e-5
    )
    x[3, 0] = 50  # a row that the conversion is not checked on
    with pytest.raises(InputError, match="table of 50 rows, but `x` produces the token index 50,"):
        harness(x.numpy(), y, **options)
    x[0, 0] = 50
    with pytest.raises(
        InputError, match=r"(?s)token index outside that table.* to 50\b.*vocabulary"
    ):
        harness(x.numpy(), y, **options)


def test_image_file_scores_match(harness, networks, image_files):
    x, pillow_images, y = image_files
    model = networks.Net(2, 3).eval()
    torch.save(model.state_dict(), "m.pt")
    options = {"file": "m.pt", "network": "nets.py:Net", "params": {"classes": 2, "channels": 3}}
    steps = {"resize": [8, 8], "interpolation": "bicubic"} | PREPROCESS_STEPS
    resized_images = [
        image.convert("RGB").resize((8, 8), Image.Resampling.BICUBIC) for image in pillow_images
    ]
    expected = model(to_tensor([np.stack(resized_images)]) / 255).detach()
    result = harness(x, y, dataset={"positive": "dog"}, preprocess=steps, **options)
    np.testing.assert_allclose(result.scores, expected, atol=1e-5)

    model = networks.Net(2).eval()
    torch.save(model.state_dict(), "m.pt")
    options |= {"params": {"classes": 2}, "preprocess": "nets.py:preprocess_image"}
    expected = model(
        torch.stack([networks.preprocess_image(image) for image in pillow_images])
    ).detach()
    result = harness(x, y, dataset={"positive": "dog"}, **options)
    np.testing.assert_allclose(result.scores, expected, atol=1e-5)


def test_device_is_selected_at_prediction_time(harness, images, networks, monkeypatch):
    """The GPU is simulated on the CPU."""
    model = networks.Net().eval()
    torch.save(model.state_dict(), "m.pt")
    options = {"file": "m.pt", "network": "nets.py:Net", "preprocess": PREPROCESS_STEPS}
    context = harness.build_context(*images, **options)
    artifact = harness.build_artifact(context)
    gpu_requests = []

    def record_request(use_gpu):
        gpu_requests.append(use_gpu)
        return "cpu"

    monkeypatch.setattr(backends, "_has_cuda", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch_weights, "configure_device", record_request)
    row_indices = context.split.validation_indices
    result = runner.predict_rows(context, artifact, row_indices, lambda row_count: None)
    np.testing.assert_allclose(result.scores, model(to_tensor(images) / 255).detach(), atol=1e-5)
    assert gpu_requests == [True]
    assert (result.runtime_info["engine"], result.runtime_info["device"]) == ("torch", "gpu")


def test_missing_openvino_falls_back_to_pytorch(harness, images, networks, without_openvino):
    model = networks.Net().eval()
    torch.save(model.state_dict(), "m.pt")
    result = harness(
        *images, file="m.pt", network="nets.py:Net", preprocess=PREPROCESS_STEPS, threads=2
    )
    np.testing.assert_allclose(result.scores, model(to_tensor(images) / 255).detach(), atol=1e-5)
    assert result.notes == ("PyTorch runs this model, because OpenVINO is not installed.",)
