"""Decides when an input is large enough for Numba, and compiles kernels on first use."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from rocflow.records import FloatArray

# With fewer scores than this, NumPy finishes before Numba would have been imported.
LARGE_SCORE_COUNT = 1_000_000
MEDIUM_SCORE_COUNT = LARGE_SCORE_COUNT // 50
_cumulative_score_count = 0


def should_compile(score_count: int) -> bool:
    """Return whether an input of `score_count` scores should use the Numba kernels.

    Return False if `score_count` is below `MEDIUM_SCORE_COUNT`. Otherwise add `score_count` to a
    running total for this process. Then return True if `score_count` is at least
    `LARGE_SCORE_COUNT`, or if the running total is at least `8 * LARGE_SCORE_COUNT`.
    """
    global _cumulative_score_count
    if score_count < MEDIUM_SCORE_COUNT:
        return False
    _cumulative_score_count += score_count
    return score_count >= LARGE_SCORE_COUNT or _cumulative_score_count >= 8 * LARGE_SCORE_COUNT


def as_readonly(array: FloatArray) -> FloatArray:
    """Return a read-only, C-contiguous view of `array`, copying only if it is not contiguous.

    Numba then sees one array type, and compiles once, whether or not `array` is memory-mapped.
    """
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def compile_lazily[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Return a wrapper that compiles `function` with Numba, in `nogil` mode, on its first call.

    Compiled code is cached on disk. If that cache is unusable, `function` is compiled again without
    it.
    """
    is_cache_usable = True

    @functools.cache
    def build_dispatcher(use_cache: bool) -> Any:
        import numba

        return numba.njit(function, nogil=True, error_model="numpy", cache=use_cache)

    @functools.wraps(function)
    def call_kernel(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal is_cache_usable
        try:
            result: R = build_dispatcher(is_cache_usable)(*args, **kwargs)
        except RuntimeError, OSError, EOFError, pickle.UnpicklingError:
            # The cache has no directory, is not writable or is corrupt. The kernel has not run.
            is_cache_usable = False
            result = build_dispatcher(is_cache_usable)(*args, **kwargs)
        return result

    return call_kernel
