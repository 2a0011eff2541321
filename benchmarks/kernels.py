"""Benchmarks of the statistics, through `rocflow.roc_auc`, `evaluate` and `compare`.

Each implementation runs each case in a separate process, so its peak memory includes the input and
the imports. The time is that of the call alone, and the shortest of several.
"""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from timing import BenchmarkResult, time_call, time_command

import rocflow

MILLION = 1_000_000
SLOW_CALL_SECONDS = 3  # a call that takes longer is not repeated
MAX_VALUE_DIFFERENCE = 1e-6


@dataclass(frozen=True)
class Case:
    """The input, the operation and the peers of one benchmark."""

    workload: str
    row_count: int = MILLION
    class_count: int = 2
    dtype: str = "float32"
    variant: str = ""  # of the input: "ties", "sorted", "rare", "multilabel" or "weights"
    operation: str = "macro"  # an average of `roc_auc`, or another case of `build_rocflow_call`
    peers: tuple[str, ...] = ("scors",)
    target_speedup: float | None = None  # over the first peer


BOTH_PEERS = ("scors", "scikit-learn")
CASES = [
    Case("`roc_auc`, two classes, 1 million rows", peers=BOTH_PEERS, target_speedup=3),
    Case(
        "`roc_auc`, two classes, 10 million rows", 10 * MILLION, peers=BOTH_PEERS, target_speedup=3
    ),
    Case("`roc_auc`, macro, 1 million x 10", class_count=10, peers=BOTH_PEERS, target_speedup=3),
    Case("`roc_auc`, macro, 50,000 x 1,000", 50_000, 1000, peers=BOTH_PEERS, target_speedup=4),
    Case("`roc_auc`, two classes, 3 million rows", 3 * MILLION, target_speedup=6.5),
    Case("`roc_auc`, macro, 700,000 x 12", 700_000, 12, target_speedup=4.8),
    Case("`roc_auc`, macro, 30,000 x 700", 30_000, 700, target_speedup=4.5),
    Case("`roc_auc`, weights, 3 million rows", 3 * MILLION, variant="weights", target_speedup=2),
    Case("The same, float64", 3 * MILLION, dtype="float64", variant="weights"),
    Case(
        "`roc_auc`, weights, macro, 700,000 x 12", 700_000, 12, variant="weights", target_speedup=2
    ),
    Case(
        "`roc_auc`, weights, macro, 30,000 x 700", 30_000, 700, variant="weights", target_speedup=2
    ),
    Case(
        "`evaluate`, 1,000 resamples of 100,000 rows",
        100_000,
        operation="bootstrap",
        peers=("rapidstats",),
        target_speedup=8,
    ),
    Case("`roc_auc`, 1 million rows, float64", dtype="float64"),
    Case("`roc_auc`, 1 million rows, float16", dtype="float16"),
    Case("`roc_auc`, 1 million rows, 11 distinct scores", variant="ties"),
    Case("`roc_auc`, 1 million rows, sorted", variant="sorted"),
    Case("`roc_auc`, 1 million rows, 1 positive in 10,000", variant="rare"),
    Case("`roc_auc`, macro, 1 million x 10, float64", class_count=10, dtype="float64"),
    Case("`roc_auc`, macro, 1 million x 10, 11 distinct scores", class_count=10, variant="ties"),
    Case("`roc_auc`, multi-label, 1 million x 10", class_count=10, variant="multilabel"),
    Case(
        "`roc_auc`, one-vs-one, 200,000 x 10", 200_000, 10, operation="ovo", peers=("scikit-learn",)
    ),
    Case("`evaluate`, 450 x 10", 450, 10, operation="evaluate", peers=()),
    Case("`evaluate`, two classes, 1 million rows", operation="evaluate", peers=()),
    Case("`evaluate`, 1 million x 10", class_count=10, operation="evaluate", peers=()),
    Case("The same, in 100,000 groups", class_count=10, operation="groups", peers=()),
    Case("The same, with 100 slices", class_count=10, operation="slices", peers=()),
    Case(
        "The same, multi-label",
        class_count=10,
        variant="multilabel",
        operation="evaluate",
        peers=(),
    ),
    Case(
        "The same, with weights", class_count=10, variant="weights", operation="evaluate", peers=()
    ),
    Case("The same, in 5 folds", class_count=10, operation="folds", peers=()),
    Case("`roc_auc`, macro, 4 million x 12", 4 * MILLION, 12, peers=()),
    Case("`evaluate`, 4 million x 12", 4 * MILLION, 12, operation="evaluate", peers=()),
    Case("`evaluate`, 50,000 x 1,000", 50_000, 1000, operation="evaluate", peers=()),
    Case("`compare`, three models, 1 million x 10", class_count=10, operation="compare", peers=()),
]


def generate_inputs(case: Case) -> tuple[np.ndarray, np.ndarray]:
    """Return seeded random labels and probabilities with the size and variant of `case`."""
    rng = np.random.default_rng(0)
    if case.class_count == 2 or case.variant == "multilabel":
        shape = case.row_count if case.class_count == 2 else (case.row_count, case.class_count)
        prevalence = 1e-4 if case.variant == "rare" else 0.3
        y = rng.random(shape, dtype=np.float32) < prevalence
        scores = rng.standard_normal(shape, dtype=np.result_type(case.dtype, np.float32)) + y
        scores = 1 / (1 + np.exp(0.5 - scores))
        y = y.astype(np.uint8)
    else:
        y = rng.permutation(case.row_count) % case.class_count
        scores = rng.standard_normal((case.row_count, case.class_count), dtype=case.dtype)
        scores[np.arange(case.row_count), y] += 2
        np.exp(scores, out=scores)
        scores /= scores.sum(axis=1, keepdims=True)
    if case.variant == "sorted":
        y = y[np.argsort(scores)]
        scores = np.sort(scores)
    if case.variant == "ties":
        return y, scores.round(1)
    return y, scores.astype(case.dtype, copy=False)


def generate_weights(case: Case) -> np.ndarray | None:
    """Return log-normal row weights, or None if `case` is unweighted."""
    if case.variant != "weights":
        return None
    return np.random.default_rng(1).lognormal(0, 0.5, case.row_count).astype(case.dtype)


def build_rocflow_call(case: Case, y: np.ndarray, scores: np.ndarray) -> Callable[[], float]:
    """Return a function that runs `case.operation` in rocflow and returns its first value."""
    keywords = {}
    if case.variant == "multilabel":
        keywords["multilabel"] = True
    if case.variant == "weights":
        keywords["weights"] = generate_weights(case)
    if case.operation in ("macro", "ovo"):
        return lambda: rocflow.roc_auc(y, scores, average=case.operation, **keywords).value
    if case.operation == "compare":
        models = {"a": scores, "b": np.roll(scores, 1, axis=0), "c": scores.round(2)}
        return lambda: rocflow.compare(y, models)["difference"].iloc[0]
    keywords |= {
        "evaluate": {},
        "bootstrap": {"intervals": "bootstrap"},
        "groups": {"groups": np.arange(len(y)) // 10},
        "folds": {"folds": np.arange(len(y)) % 5},
        "slices": {"slices": {"site": np.arange(len(y)) % 100}},
    }[case.operation]
    return lambda: rocflow.evaluate(y, scores, **keywords).metrics["value"].iloc[0]


def build_scors_call(case: Case, y: np.ndarray, scores: np.ndarray) -> Callable[[], float]:
    """Return a function that computes the binary or macro AUC with scors."""
    import scors

    weights = generate_weights(case)

    def compute_binary_auc(labels: np.ndarray, column: np.ndarray) -> float:
        # Presorting is fastest: NumPy's argsort takes half the time of the sort in scors.
        column = np.ascontiguousarray(column, np.result_type(column, np.float32))
        order = np.argsort(column)
        sorted_weights = None if weights is None else weights[order]
        return scors.roc_auc(
            labels[order], column[order], weights=sorted_weights, order=scors.Order.ASCENDING
        )

    def compute_macro_auc() -> float:
        aucs = []
        for class_index in range(case.class_count):
            labels = y[:, class_index] if y.ndim > 1 else y == class_index
            aucs.append(compute_binary_auc(labels, scores[:, class_index]))
        return np.mean(aucs)

    if case.class_count == 2:
        return lambda: compute_binary_auc(y, scores)
    return compute_macro_auc


def build_sklearn_call(case: Case, y: np.ndarray, scores: np.ndarray) -> Callable[[], float]:
    """Return a function that computes the AUC with scikit-learn."""
    from sklearn.metrics import roc_auc_score

    multi_class = "ovo" if case.operation == "ovo" else "ovr"
    return lambda: roc_auc_score(y, scores, multi_class=multi_class)


def build_rapidstats_call(case: Case, y: np.ndarray, scores: np.ndarray) -> Callable[[], float]:
    """Return a function that bootstraps the AUC with rapidstats and returns its point estimate."""
    import rapidstats

    return lambda: rapidstats.Bootstrap(1000, seed=0).roc_auc(y.astype(bool), scores)[1]


CALL_BUILDERS = {
    "rocflow": build_rocflow_call,
    "scors": build_scors_call,
    "scikit-learn": build_sklearn_call,
    "rapidstats": build_rapidstats_call,
}


def choose_repeat_count(first_call_seconds: float, is_quick: bool) -> int:
    """Return how many times to repeat a call: fewer times the longer its first call took."""
    if is_quick or first_call_seconds > SLOW_CALL_SECONDS:
        return 1
    return 3 if first_call_seconds > SLOW_CALL_SECONDS / 2 else 7


def time_case(case_index: int, implementation: str, is_quick: bool) -> tuple[float, float]:
    """Run `CASES[case_index]` in this process; return the time in seconds and the value."""
    case = CASES[case_index]
    if is_quick:
        quick_row_count = max(case.row_count // 20, 20_000)
        case = replace(case, row_count=min(case.row_count, quick_row_count))
    function = CALL_BUILDERS[implementation](case, *generate_inputs(case))
    seconds, value = time_call(function)
    # rocflow is always timed again, because its first call also loads or compiles the kernels.
    if implementation == "rocflow" or seconds < SLOW_CALL_SECONDS:
        seconds, value = time_call(function, choose_repeat_count(seconds, is_quick))
    return seconds, float(value)


def run_benchmarks(is_quick: bool) -> Iterator[BenchmarkResult]:
    """Yield a result for each case and peer, after checking that both compute the same value."""

    def time_in_subprocess(case_index: int, implementation: str) -> tuple[float, float, float]:
        arguments = json.dumps([case_index, implementation, is_quick])
        process = time_command([sys.executable, __file__, arguments])
        return *process.parse_last_line(), process.peak_mb

    for case_index, case in enumerate(CASES):
        seconds, value, peak_mb = time_in_subprocess(case_index, "rocflow")
        if not case.peers:
            yield BenchmarkResult(case.workload, seconds, peak_mb)
        for peer in case.peers:
            peer_seconds, peer_value, peer_peak_mb = time_in_subprocess(case_index, peer)
            if abs(value - peer_value) > MAX_VALUE_DIFFERENCE:
                raise AssertionError(
                    f"{case.workload}: rocflow returns {value}, but {peer} returns {peer_value}"
                )
            target_speedup = case.target_speedup if peer == case.peers[0] else None
            yield BenchmarkResult(
                case.workload, seconds, peak_mb, peer, peer_seconds, peer_peak_mb, target_speedup
            )


if __name__ == "__main__":
    print(json.dumps(time_case(*json.loads(sys.argv[1]))))
