"""Our log, on standard error."""

import logging
import sys
import traceback


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar replaces it in order to keep lines above itself.
        mark = "error: " if record.levelno >= logging.ERROR else "warning: " * (record.levelno >= logging.WARNING)
        print(mark + record.getMessage(), file=sys.stderr, flush=True)
        if record.exc_info:  # of a bug in a server, which goes on
            traceback.print_exception(*record.exc_info)


def log_to_stderr() -> None:
    """Beside any handler of Prefect's, which sends it to the UI."""
    logger = logging.getLogger("branchwise")
    logger.setLevel(logging.INFO)
    logging.getLogger("hydra").addHandler(logging.NullHandler())  # it logs the errors that it raises
    logger.handlers = [*(handler for handler in logger.handlers if not isinstance(handler, _Stderr)), _Stderr()]
    logger.propagate = False
