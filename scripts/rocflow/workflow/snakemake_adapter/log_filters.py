"""Filters on Snakemake's logger. Unlike hooks, they also work in a module."""

import errno
import logging
import os
import re
from collections.abc import Callable, Collection

from snakemake.logging import logger
from snakemake_interface_logger_plugins.common import LogEvent

from rocflow.errors import describe_error, format_error

_SYSTEM_ERROR_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)
_SYSTEM_ERROR = re.compile(r"Error: *\s*\[Errno (\d+)\] [^:\n]+(?:: '([^'\n]*)')?")


def summarize_system_errors() -> None:
    """Add a log filter that replaces Snakemake's traceback for a file system error with a message.

    The filter handles the errno values in `_SYSTEM_ERROR_NUMBERS`, such as that of a full disk.
    Also stop the `logging` module from printing a traceback when a write to the log fails.
    """
    logging.raiseExceptions = False  # otherwise each failed write to the log prints a traceback
    logger.addFilter(_summarize_system_error)


def _summarize_system_error(record: logging.LogRecord) -> bool:
    """Replace `record.msg` with a short message if `record` is an error in `_SYSTEM_ERROR_NUMBERS`.

    Always return True, so that this log filter drops no record.
    """
    if getattr(record, "event", None) != LogEvent.ERROR:
        return True
    match = _SYSTEM_ERROR.search(record.getMessage())
    if match and int(match[1]) in _SYSTEM_ERROR_NUMBERS:
        error_number = int(match[1])
        error = OSError(error_number, os.strerror(error_number), match[2])
        record.msg = format_error(describe_error(error))
    return True


def call_before_jobs(callback: Callable[[Collection[str]], None]) -> None:
    """Add a log filter that calls `callback` with the names of the rules that will run.

    The call happens when Snakemake logs its job counts, before the first job starts.
    """

    def inspect_record(record: logging.LogRecord) -> bool:
        if getattr(record, "event", None) == LogEvent.RUN_INFO and hasattr(record, "stats"):
            callback(record.stats)
        return True

    logger.addFilter(inspect_record)
