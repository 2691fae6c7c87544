"""Logging to standard error."""

import logging
import sys
import traceback


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # `sys.stderr` is looked up each time, because a progress bar replaces it to keep lines above itself.
        mark = "error: " if record.levelno >= logging.ERROR else "warning: " * (record.levelno >= logging.WARNING)
        print(mark + record.getMessage(), file=sys.stderr, flush=True)
        if record.exc_info:  # a bug in a server, which keeps running
            traceback.print_exception(*record.exc_info)


def log_to_stderr() -> None:
    """Adds our handler, and keeps any of Prefect's, which sends the log to its UI."""
    logger = logging.getLogger("branchwise")
    logger.setLevel(logging.INFO)
    logging.getLogger("hydra").addHandler(logging.NullHandler())  # it logs the errors that it raises
    logger.handlers = [*(handler for handler in logger.handlers if not isinstance(handler, _Stderr)), _Stderr()]
    logger.propagate = False
