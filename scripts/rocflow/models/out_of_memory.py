"""Translates a framework's failed memory allocation into an out-of-memory error."""

from collections.abc import Iterator
from contextlib import contextmanager

from rocflow.models.base import ModelContext, summarise_error

_CPU_ALLOCATION_FAILURES = ("DefaultCPUAllocator", "std::bad_alloc")  # in a RuntimeError


@contextmanager
def translate_out_of_memory(context: ModelContext) -> Iterator[None]:
    """Convert a failed memory allocation inside the `with` block to an error that names the model.

    A failure in main memory raises MemoryError, which makes the workflow retry the job with more
    memory. A failure in GPU memory raises InputError. An exception's `__cause__` chain is searched
    too, because a loader may have wrapped the failure in an InputError about the model's file.
    Other exceptions propagate unchanged.
    """
    try:
        yield
    except Exception as error:
        cause = _find_allocation_failure(error)
        if cause is None:
            raise
        key = f"models.{context.name}"
        batch_size = context.model.batch_size or "automatic"
        if _is_cpu_allocation_failure(cause):
            memory_mb = context.model.resources.get("mem_mb", "estimated")
            raise MemoryError(
                f'model "{context.name}" ran out of memory ({summarise_error(cause)}).\n'
                f"Set a larger {key}.resources.mem_mb (currently {memory_mb}) or, if the failure"
                f" occurred during prediction, a smaller {key}.batch_size (currently {batch_size})."
            ) from error
        raise context.build_error(
            f"ran out of GPU memory ({summarise_error(cause)})",
            f"Set a smaller {key}.batch_size (currently {batch_size}), or use a larger GPU.",
        ) from error


def _find_allocation_failure(error: BaseException) -> BaseException | None:
    """Return the first out-of-memory exception among `error` and its `__cause__` chain.

    Returns None if there is no such exception.
    """
    if _is_cpu_allocation_failure(error) or type(error).__name__ == "OutOfMemoryError":
        return error
    return _find_allocation_failure(error.__cause__) if error.__cause__ else None


def _is_cpu_allocation_failure(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return any(text in str(error) for text in _CPU_ALLOCATION_FAILURES)
    return isinstance(error, MemoryError)
