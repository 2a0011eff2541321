"""Tests the resources that a job requests at each attempt."""

from types import SimpleNamespace

import pytest
from snakemake.resources import Resource

from rocflow.config.load import parse_config
from rocflow.workflow.snakemake_adapter.rule_resources import RuleResources
from unit.workflow.jobs import make_job


@pytest.mark.parametrize(
    ("configured_resources", "default_amount", "expected_amounts"),
    [
        ({"mem_mb_per_cpu": 500}, None, [500, 1000, 2000]),
        ({"mem_mb_per_cpu": "2G"}, None, [2000, 4000, 8000]),
        ({}, 300, [300, 600, 1200]),
        ({"mem_mb": 9000}, 300, [None] * 3),  # the plugin would ignore mem_mb if both were set
    ],
)
def test_mem_mb_per_cpu_doubles_at_each_attempt(
    configured_resources, default_amount, expected_amounts
):
    job = make_job("fit", configured_resources=configured_resources)
    dataset = {"y": "y.npy", "split": "none"}
    config = parse_config({"datasets": {"d": dataset}, "models": {"m": {"scores": "s.npy"}}})
    defaults = {"mem_mb_per_cpu": Resource("mem_mb_per_cpu", default_amount)}
    workflow = SimpleNamespace(resource_settings=SimpleNamespace(default_resources=defaults))
    invocation = SimpleNamespace(config=config, workflow=workflow)
    get_amount = RuleResources(invocation, lambda _: job).resource_functions["mem_mb_per_cpu"]
    amounts = [get_amount({}, [], attempt, 1, "fit", None) for attempt in (1, 2, 3)]
    assert amounts == expected_amounts
