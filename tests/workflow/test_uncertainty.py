"""A run's intervals and tests equal those of the Python API, and no metric is computed twice."""

import numpy as np
import pytest

import rocflow

BRIER_SOURCE = """
def brier(y, scores):
    with open("calls", "a") as calls:
        print(0, file=calls)
    return float(((scores[:, 1] - y) ** 2).mean())
"""


def test_multi_seed_model_comparison_matches_python_api(project):
    rng = np.random.default_rng(0)
    y = np.arange(400) % 2
    noise = rng.normal(size=400)
    site = np.arange(400) // 100

    def simulate_scores(shift):
        return 1 / (1 + np.exp(-noise - rng.normal(0, 0.5, 400) - shift * (y - 0.5)))

    seeds = [simulate_scores(np.where(site == 3, 0.6, 2.2)) for _ in range(4)]
    single, poor = simulate_scores(1.7), simulate_scores(0.5)
    project.save_arrays(y=y, site=site, single=single, poor=poor)
    project.save_arrays(**{f"net{seed}": seed_scores for seed, seed_scores in enumerate(seeds)})
    (project / "metrics.py").write_text(BRIER_SOURCE)
    files = {"net": "net{seed}.npy", "single": "single.npy", "poor": "poor.npy"}
    user_metric = {"function": "metrics.py:brier", "better": "lower"}
    project.set_config(
        datasets={"d": {"y": "y.npy", "split": "none", "slices": {"site": "site.npy"}}},
        models={name: {"scores": file} for name, file in files.items()},
        evaluation={"resamples": 100, "metrics": {"user_brier": user_metric}},
    )
    project.run_workflow()

    # Six parts, each on all rows and four slices, once and in each resample: and never again.
    assert len(project.loader_pids) == 6 * 5 * 101
    summary = project.read_table("summary.csv").set_index("model")
    assert summary.could_be_best.to_dict() == {"net": True, "single": True, "poor": False}
    adjusted_auc = rocflow.roc_auc(y, seeds, seeds=True, confidence=1 - 0.05 / 3)
    assert summary.selection_low["net"] == pytest.approx(adjusted_auc.low)

    comparison = project.read_table("comparison.csv").set_index(["model", "against", "metric"])
    expected = rocflow.compare(y, {"single": single, "poor": poor}).iloc[0]
    assert comparison.p_value["single", "poor", "roc_auc"] == pytest.approx(expected.p_value)
    assert comparison.high["net", "poor", "user_brier"] < 0

    tests = project.read_table("d/net/latest/slice_tests.csv").query("metric == 'roc_auc'")
    assert tests.slice[(tests.p_adjusted < 0.05) & (tests.difference < 0)].tolist() == ["site=3"]
