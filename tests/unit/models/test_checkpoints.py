"""Tests that the correct weights of a PyTorch checkpoint are loaded into a network."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from rocflow.config.schema import ModelConfig
from rocflow.errors import InputError
from rocflow.models.registry import find_dependencies

pytestmark = pytest.mark.usefixtures("without_openvino")

NETWORK_SOURCE = """
from torch import nn

def build(parallel=False):
    body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    return nn.Sequential(nn.DataParallel(body) if parallel else body, nn.Linear(4, 1))
"""
X = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
Y = np.arange(20) % 2
ONE = torch.ones(1)


def build_network(seed):
    namespace = {}
    exec(NETWORK_SOURCE, namespace)
    torch.manual_seed(seed)
    return namespace["build"]().eval()


def get_state_dict(**modules):
    return nn.ModuleDict(modules).state_dict()


def assert_scores_match(scores, network):
    np.testing.assert_allclose(scores, network(torch.from_numpy(X)).detach(), atol=1e-6)


@pytest.fixture
def score_checkpoint(harness):
    Path("network.py").write_text(NETWORK_SOURCE)

    def save_and_score(checkpoint, **options):
        torch.save(checkpoint, "m.pt")
        return harness(X, Y, file="m.pt", network="network.py:build", **options).scores

    return save_and_score


@pytest.mark.parametrize(
    ("make_checkpoint", "expected_keys"),
    [
        (
            lambda raw, ema: {"state_dict": raw.state_dict(), "state_dict_ema": ema.state_dict()},
            ["state_dict", "state_dict_ema"],
        ),
        (
            lambda raw, ema: {"model": raw.state_dict(), "ema": {"module": ema.state_dict()}},
            ["model", "ema.module"],
        ),
        (
            lambda raw, ema: {"state_dict": get_state_dict(model=raw, ema=AveragedModel(ema))},
            ["state_dict.model", "state_dict.ema.module"],
        ),
        (lambda raw, ema: raw.state_dict() | get_state_dict(ema=ema), [".", "ema"]),
    ],
)
def test_different_weight_sets_require_checkpoint_key(
    score_checkpoint, make_checkpoint, expected_keys
):
    networks = build_network(0), build_network(1)
    checkpoint = make_checkpoint(*networks)
    with pytest.raises(InputError, match=r"models\.m\.checkpoint_key") as raised:
        score_checkpoint(checkpoint)
    assert str(raised.value).rpartition(": ")[2].split(", ") == expected_keys
    for key, network in zip(expected_keys, networks, strict=True):
        assert_scores_match(score_checkpoint(checkpoint, checkpoint_key=key), network)


def test_equal_or_incompatible_weight_sets_are_not_ambiguous(score_checkpoint):
    network = build_network(0)
    teacher = build_network(1)
    teacher[1] = nn.Linear(4, 7)
    checkpoint = {"teacher": teacher.state_dict(), "last": network.state_dict()}
    checkpoint["best"] = network.state_dict()
    checkpoint["optimizer"] = torch.optim.Adam(network.parameters()).state_dict()
    assert_scores_match(score_checkpoint(checkpoint), network)


def test_unknown_checkpoint_key_lists_the_valid_keys(score_checkpoint):
    with pytest.raises(InputError, match=r'(?s)under "ema".*one of: state_dict$'):
        score_checkpoint({"state_dict": build_network(0).state_dict()}, checkpoint_key="ema")


@pytest.mark.parametrize(
    "make_state_dict",
    [
        lambda net: get_state_dict(model=net, criterion=nn.BCEWithLogitsLoss(None, pos_weight=ONE)),
        lambda net: get_state_dict(model=net, loss_fn=nn.CrossEntropyLoss(ONE)),
        lambda net: net.state_dict() | get_state_dict(train_loss=nn.CrossEntropyLoss(ONE)),
        lambda net: AveragedModel(net).state_dict(),
        lambda net: nn.Sequential(torch.compile(net[0]), net[1]).state_dict(),
        lambda net: get_state_dict(model=torch.compile(net)),
        lambda net: nn.Sequential(nn.DataParallel(net[0]), net[1]).state_dict(),
    ],
)
def test_training_state_and_wrappers_are_ignored(score_checkpoint, make_state_dict):
    network = build_network(0)
    assert_scores_match(score_checkpoint({"state_dict": make_state_dict(network)}), network)


def test_unwrapped_weights_load_into_wrapped_network(score_checkpoint):
    network = build_network(0)
    assert_scores_match(score_checkpoint(network.state_dict(), params={"parallel": True}), network)


def test_layer_outside_the_network_requires_checkpoint_key(score_checkpoint):
    network = build_network(0)
    checkpoint = {"state_dict": get_state_dict(normalize=nn.LayerNorm(3), model=network)}
    for options in ({}, {"checkpoint_key": "state_dict"}):
        with pytest.raises(InputError, match=r"network lacks normalize\.weight") as raised:
            score_checkpoint(checkpoint, **options)
    suggested_key = re.search(r"checkpoint_key: (\S+)`\.$", str(raised.value))[1]
    assert_scores_match(score_checkpoint(checkpoint, checkpoint_key=suggested_key), network)


def test_checkpoint_key_enters_the_version_only_if_set():
    Path("network.py").write_text(NETWORK_SOURCE)
    torch.save({}, "m.pt")
    options = {"file": Path("m.pt"), "network": "network.py:build"}
    default_settings = find_dependencies("m", ModelConfig(**options)).settings
    settings = find_dependencies("m", ModelConfig(**options, checkpoint_key="ema")).settings
    assert "checkpoint_key" not in default_settings
    assert settings == default_settings | {"checkpoint_key": "ema"}


def test_checkpoint_key_is_rejected_for_other_files(harness):
    Path("m.pt2").write_text("content")
    with pytest.raises(InputError, match="checkpoint_key does not apply"):
        harness(X, Y, file="m.pt2", checkpoint_key="ema")


@pytest.mark.parametrize(
    ("statement", "error_type", "message"),
    [
        ("torch.empty(2**60, dtype=torch.uint8)", MemoryError, r"resources\.mem_mb"),
        ("raise torch.OutOfMemoryError('CUDA out of memory.')", InputError, "out of GPU memory"),
        ("raise RuntimeError('shapes differ')", InputError, "the preprocessing used in training"),
    ],
)
def test_failure_in_forward_names_its_cause(harness, statement, error_type, message):
    Path("network.py").write_text(
        f"import torch\nclass Net(torch.nn.Linear):\n    def forward(self, x):\n        {statement}"
    )
    torch.save(nn.Linear(3, 1).state_dict(), "m.pt")
    params = {"in_features": 3, "out_features": 1}
    with pytest.raises(error_type, match=message) as raised:
        harness(X, Y, file="m.pt", network="network.py:Net", params=params)
    assert "channels_first" not in str(raised.value)
