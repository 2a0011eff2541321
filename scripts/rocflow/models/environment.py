"""Configures the process that runs a model: telemetry, logging, cache paths and thread pools."""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController

_TELEMETRY_OPT_OUTS = {"OPENVINO_TELEMETRY_OPTOUT": "1", "ORT_DISABLE_TELEMETRY": "1"}
_DEFAULT_VARIABLES = {
    "NVIDIA_TF32_OVERRIDE": "0",  # TF32 keeps 10 of float32's 23 bits
    "CUDA_CACHE_DISABLE": "1",  # the cache would be written to the home directory
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
_THREAD_POOL_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)


def build_thread_variables(thread_count: int) -> dict[str, str]:
    """Return environment variables, like OMP_NUM_THREADS, that set thread pools to `thread_count`.

    A library reads the variables when it is loaded, so they do not affect a library that is already
    imported.
    """
    return dict.fromkeys(_THREAD_POOL_VARIABLES, str(thread_count))


@contextmanager
def configure_environment(thread_count: int, variables: Mapping[str, str]) -> Iterator[Path]:
    """Set the environment variables for running a model, and yield a new temporary directory.

    Inside the block, the thread pools of numerical libraries have one thread, and TensorFlow may
    run `thread_count` operations in parallel. `variables` are further environment variables, which
    override those defaults. The temporary directory is the default directory of `tempfile`.

    On exit, the directory is deleted and `os.environ` is restored. Two changes persist: the
    variables that disable library telemetry stay set, and the `multiprocessing` start method is not
    restored after being cleared.
    """
    os.environ |= _TELEMETRY_OPT_OUTS  # not restored: libraries also send telemetry at exit
    # User code may call set_start_method, which fails if a fork or an earlier task has set it.
    multiprocessing.set_start_method(None, force=True)
    with _use_scratch_directory() as scratch_directory, _restore_environment():
        os.environ |= _DEFAULT_VARIABLES
        os.environ |= build_thread_variables(1)
        os.environ["TF_NUM_INTEROP_THREADS"] = str(thread_count)
        os.environ["KERAS_HOME"] = scratch_directory
        os.environ |= variables
        os.environ.setdefault("MPLCONFIGDIR", scratch_directory)
        # The variables do not affect libraries that are already loaded.
        controller = _get_threadpool_controller(len(sys.modules))
        with controller.limit(limits=int(os.environ["OMP_NUM_THREADS"])):
            yield Path(scratch_directory)


@contextmanager
def _use_scratch_directory() -> Iterator[str]:
    """Yield a new temporary directory, which is the default of `tempfile` inside the block."""
    original_directory = tempfile.tempdir
    with tempfile.TemporaryDirectory(prefix="rocflow-", ignore_cleanup_errors=True) as directory:
        tempfile.tempdir = directory
        try:
            yield directory
        finally:
            tempfile.tempdir = original_directory


@contextmanager
def _restore_environment() -> Iterator[None]:
    """Restore `os.environ` to its current contents when the `with` block exits."""
    original_variables = os.environ.copy()
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original_variables)


@lru_cache(maxsize=1)
def _get_threadpool_controller(module_count: int) -> Any:
    """Return a cached `ThreadpoolController` for the native libraries that are loaded.

    `module_count` is `len(sys.modules)`, and serves only as the cache key. Creating a controller
    takes longer than a small fit, and a new controller is needed only after an import.
    """
    return ThreadpoolController()
