"""Thread-based parallelism. No result depends on the thread count."""

import os
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor

from rocflow.sklearn_config import get_sklearn_config, set_sklearn_config


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use."""
    return os.process_cpu_count() or 1


def get_thread_count() -> int:
    """Return the default thread count, which is the number of CPUs that this process may use.

    If the environment variable OMP_NUM_THREADS is a lower non-negative integer, that integer is
    used instead. The result is at least 1.
    """
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if not limit.isdecimal():
        return get_cpu_count()
    return max(1, min(get_cpu_count(), int(limit)))


def map_parallel[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int | None = None
) -> Iterator[R]:
    """Yield `function(item)` for each of `items` in order, computed on `thread_count` threads.

    `thread_count` defaults to `get_thread_count()`. If `thread_count` is at most 1, or `items` has
    a `len` of at most 1, `function` runs in the calling thread. Otherwise each worker thread gets
    the caller's scikit-learn configuration. At most `thread_count` results are computed ahead of
    the consumer, which bounds memory use.
    """
    if thread_count is None:
        thread_count = get_thread_count()
    if thread_count <= 1 or (isinstance(items, Sized) and len(items) <= 1):
        yield from map(function, items)
        return
    config = get_sklearn_config()
    with ThreadPoolExecutor(
        thread_count, initializer=set_sklearn_config, initargs=(config,)
    ) as pool:
        yield from pool.map(function, items, buffersize=thread_count)


def make_chunks(length: int, chunk_size: int) -> list[slice]:
    """Split `range(length)` into consecutive `slice` objects of at most `chunk_size` indices.

    A `chunk_size` below 1 is treated as 1.
    """
    chunk_size = max(chunk_size, 1)
    return [slice(start, min(start + chunk_size, length)) for start in range(0, length, chunk_size)]
