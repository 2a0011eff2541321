"""A split by date makes the day the sampling unit of intervals, comparisons and gates."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import rocflow


def test_split_by_date_uses_days_as_sampling_units(project):
    rng = np.random.default_rng(0)
    days = np.arange(30).repeat(100)
    y = np.arange(3000) % 2
    table = pd.DataFrame({"y": y, "time": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")})
    table["time"] += pd.to_timedelta(rng.integers(0, 24, 3000), "h")
    table["a"] = expit(rng.normal(size=3000) + y * (1.5 + 0.8 * (-1.0) ** days) - 1)
    table["b"] = expit(rng.normal(size=3000) + y * 1.5 - 1)
    table.to_csv(project / "table.csv", index=False)
    split = {"by": "time", "from": "2024-01-11"}
    project.set_config(
        datasets={"d": {"table": "table.csv", "y": "y", "split": split}},
        models={"a": {"scores": "a"}, "b": {"scores": "b"}},
        evaluation={"baseline": "b"},
        gates=[{"metric": "roc_auc", "against": "baseline", "margin": 0.2}],
    )

    project.run_workflow()

    validation_table = table[days >= 10]
    groups = days[days >= 10]
    expected = rocflow.roc_auc(validation_table.y, validation_table.a, groups=groups)
    summary = project.read_table("summary.csv").set_index("model")
    assert summary.roc_auc_low["a"] == pytest.approx(expected.low)
    expected = rocflow.compare(
        validation_table.y, validation_table[["a", "b"]], groups=groups
    ).iloc[0]
    assert project.read_table("comparison.csv").low[0] == pytest.approx(expected.low)
    assert project.read_table("gates.csv").set_index("model").low["a"] == pytest.approx(
        expected.low
    )
    assert (
        project.read_manifest("d/a")["groups"] is None
        and not project.read_manifest("d/a")["findings"]
    )
