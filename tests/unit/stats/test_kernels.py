"""Tests that the compiled kernels and the threads give the same results as plain NumPy."""

import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from rocflow import parallel
from rocflow.stats import sample
from rocflow.stats.auc import estimate_roc_auc
from rocflow.stats.comparison import compute_differences
from rocflow.stats.evaluation import evaluate_parts
from rocflow.stats.kernels import bootstrap
from rocflow.stats.kernels.threshold_bins import ThresholdBins
from rocflow.stats.kernels.unweighted_auc import compute_unweighted_auc
from rocflow.stats.kernels.weighted_auc import compute_weighted_auc
from rocflow.stats.settings import Settings
from unit.stats.samples import (
    TASK_TYPES,
    compute_concordance,
    compute_delong_variance,
    compute_weighted_auc_and_variance,
    make_part,
    simulate_scores,
)

SPECIAL_FLOATS = st.sampled_from([-np.inf, -0.0, 0.0, 5e-324, 1.0, 1 + 2e-16, np.inf])
LABELLED_SCORES = st.lists(
    st.tuples(st.booleans(), SPECIAL_FLOATS | st.floats(allow_nan=False)), min_size=1
)


def assert_same_bins(scores, positive_mask):
    """Assert that the compiled search and NumPy's assign `scores` to the same bins."""

    def assign_bins(is_large):
        bins = ThresholdBins.from_scores(scores[positive_mask], is_large)
        return bins.assign_bins(scores, bins.allocate_bin_indices(len(scores)))

    np.testing.assert_array_equal(assign_bins(is_large=True), assign_bins(is_large=False))


@settings(derandomize=True, deadline=None)
@given(LABELLED_SCORES)
def test_bucket_search_equals_searchsorted(rows):
    positive_mask, scores = map(np.array, zip(*rows, strict=True))
    assert_same_bins(scores, positive_mask)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bucket_search_handles_clustered_scores(dtype):
    rng = np.random.default_rng(0)
    x = rng.normal(size=60_000)
    for scores in (
        x,
        x.round(1),
        np.exp(20 * x.clip(-4, 4)),
        np.tanh(9 * x),
        np.append(1 + x / 1e6, -1),
    ):
        for prevalence in 0.001, 0.5:
            assert_same_bins(scores.astype(dtype), rng.random(len(scores)) < prevalence)


@settings(derandomize=True, deadline=None)
@given(LABELLED_SCORES)
def test_unweighted_kernel_gives_delong_variance(rows):
    positive_mask, scores = map(np.array, zip(*rows, strict=True))
    concordance = compute_concordance(positive_mask, scores)
    actual = compute_unweighted_auc(scores, positive_mask)
    if min(concordance.shape) < 2:
        assert actual is None
    else:
        assert actual[:2] == pytest.approx(
            (concordance.mean(), compute_delong_variance(concordance))
        )


@settings(derandomize=True, deadline=None)
@given(LABELLED_SCORES, st.randoms())
def test_weighted_kernel_gives_reference_variance(rows, random):
    positive_mask, scores = map(np.array, zip(*rows, strict=True))
    weights = np.array(random.choices([0, 0.1, 1, 30], k=len(rows)), float)
    actual = compute_weighted_auc(scores, positive_mask, weights)
    class_sizes = [np.count_nonzero(weights[mask]) for mask in (positive_mask, ~positive_mask)]
    if min(class_sizes) < 2:
        assert actual is None
    else:
        assert actual[:2] == pytest.approx(
            compute_weighted_auc_and_variance(positive_mask, scores, weights)
        )


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    "transform_scores", [np.float32, lambda s: s.round(1), lambda s: 0.5 + s / 1e11]
)
def test_fast_paths_give_same_interval_as_general_path(monkeypatch, transform_scores, is_weighted):
    labels, scores = simulate_scores("binary", 5000, shift=3)
    weights = np.arange(5000) % 7 / 3 if is_weighted else None
    part = make_part(labels, transform_scores(scores), weights=weights)
    expected = estimate_roc_auc([part], "macro", Settings())
    monkeypatch.setattr("rocflow.stats.auc.MIN_FAST_PATH_ROW_COUNT", 0)
    assert vars(estimate_roc_auc([part], "macro", Settings())) == pytest.approx(
        vars(expected), 1e-11
    )


@pytest.mark.parametrize(
    ("intervals", "is_weighted"), [("auto", False), ("auto", True), ("bootstrap", False)]
)
@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_numpy_and_threaded_kernels_are_bit_identical(
    monkeypatch, task_type, intervals, is_weighted
):
    labels, scores = simulate_scores(task_type, 20_000 if intervals == "auto" else 2000, decimals=4)
    scores = scores.astype(np.float32)
    scores.flags.writeable = False
    rows = np.arange(len(labels))
    part = make_part(
        labels, scores, groups=rows // 7, weights=rows % 5 / 3 if is_weighted else None
    )
    evaluation_settings = Settings(intervals=intervals, resamples=200, max_fpr=0.1)
    monkeypatch.setattr(parallel, "get_thread_count", lambda: 1)
    monkeypatch.setattr(sample, "should_compile", lambda score_count: False)
    expected = evaluate_parts([part], evaluation_settings).tables
    monkeypatch.setattr(parallel, "get_thread_count", lambda: 3)
    monkeypatch.setattr(sample, "should_compile", lambda score_count: True)
    monkeypatch.setattr("rocflow.stats.estimation.bootstrap.LARGE_SCORE_COUNT", 0)
    np.testing.assert_equal(evaluate_parts([part], evaluation_settings).tables, expected)


def test_resamples_are_multinomial_and_independent_of_batch():
    multiplicities = bootstrap.draw_multiplicities(5001, 0, 64)
    assert (multiplicities.sum(axis=0) == 5001).all()
    assert (bootstrap.draw_multiplicities(5001, 48, 16) == multiplicities[:, 48:]).all()
    frequencies = np.bincount(multiplicities.ravel())[:5] / multiplicities.size
    assert frequencies == pytest.approx(stats.poisson.pmf(range(5), 1), abs=0.003)
    assert abs(np.corrcoef(multiplicities.T) - np.eye(64)).max() < 0.07


def test_omp_num_threads_limits_thread_count(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert parallel.get_thread_count() == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "100000")
    assert parallel.get_thread_count() <= os.cpu_count()


def run_python(code, **environment):
    """Run `code` in a new interpreter with `environment` added, and return its standard output."""
    command = [sys.executable, "-c", code]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_small_evaluation_imports_no_slow_modules():
    code = """
import sys, numpy as np
from rocflow.stats.comparison import compute_differences
from rocflow.stats.evaluation import Part, Settings, evaluate_parts
from rocflow.records import ScoreLayout
layout = ScoreLayout(tuple("abc"), (0, 1, 2), None, "logits", None)
part = Part(np.arange(9000) % 3, np.sin(np.arange(27000.0)).reshape(-1, 3), layout)
evaluate_parts([part], Settings())
compute_differences(lambda name: [part], [("a", "b")], Settings())
print(sorted({"numba", "scipy.stats", "pandas", "sklearn"} & set(sys.modules)))
"""
    assert run_python(code) == "[]"


def test_metric_definitions_import_only_numpy():
    code = """
import sys, rocflow.stats.settings
print(sorted({"numba", "scipy", "pandas"} & set(sys.modules)))
"""
    assert run_python(code) == "[]"


def test_kernels_run_with_unwritable_or_corrupt_cache(tmp_path):
    (tmp_path / "loop.py").write_text(
        "from rocflow.stats.kernels.jit import compile_lazily\n"
        "@compile_lazily\n"
        "def double(x):\n"
        "    return 2 * x\n"
    )
    code = f"import sys; sys.path.append({str(tmp_path)!r}); import loop; print(loop.double(4))"
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    full_disk = (
        "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN);"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0));"
    )
    assert run_python(full_disk + code, **cache) == "8"
    assert run_python(code, **cache) == "8"
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(b"")
    assert run_python(code, **cache) == "8"
    # A regular file blocks every cache directory that Numba would try.
    shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)
    (tmp_path / "__pycache__").touch()
    blocked = str(tmp_path / "loop.py" / "cache")
    assert run_python(code, NUMBA_CACHE_DIR=blocked, XDG_CACHE_HOME=blocked, HOME=blocked) == "8"


def test_map_parallel_keeps_order_and_bounds_read_ahead():
    consumed = []

    def iter_items():
        for index in range(50):
            consumed.append(index)
            yield index

    squares = parallel.map_parallel(lambda n: n * n, iter_items(), thread_count=3)
    for index, square in enumerate(squares):
        assert square == index**2
        assert len(consumed) <= index + 4


@pytest.mark.parametrize("direction", [1, -1])
def test_unweighted_kernel_handles_presorted_scores(direction):
    rng = np.random.default_rng(0)
    scores = np.sort(rng.random(200).round(2))[::direction]
    positive_mask = rng.random(200) < scores
    concordance = compute_concordance(positive_mask, scores)
    actual = compute_unweighted_auc(scores, positive_mask)
    assert actual[:2] == pytest.approx((concordance.mean(), compute_delong_variance(concordance)))


@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_pickled_evaluation_supports_comparisons(monkeypatch, task_type):
    monkeypatch.setattr(sample, "should_compile", lambda score_count: True)
    monkeypatch.setattr("rocflow.stats.model_estimates.LARGE_SCORE_COUNT", 0)
    parts = {
        name: [make_part(*simulate_scores(task_type, model_index=model_index))]
        for model_index, name in enumerate("ab")
    }
    if task_type == "multiclass":  # one class's influence values are recomputed on demand
        for model_parts in parts.values():
            model_parts[0] = replace(
                model_parts[0], layout=replace(model_parts[0].layout, headline_class=1)
            )
    first, second = (
        pickle.loads(pickle.dumps(evaluate_parts(model_parts, Settings())))
        for model_parts in parts.values()
    )
    expected = compute_differences(parts.get, [("a", "b")], Settings())["a", "b"]
    differences = first.model_estimates.compute_differences(second.model_estimates, Settings())
    for metric, actual in differences.items():
        assert vars(actual) == pytest.approx(vars(expected[metric]))
