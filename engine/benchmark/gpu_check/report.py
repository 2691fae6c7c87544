"""Runs every check even after a failure, so that one GPU session finds every fault."""

import gc
import logging
import time
import traceback
from collections.abc import Callable
from logging.handlers import BufferingHandler

import torch


class CheckError(Exception):
    """A check's result is wrong."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise CheckError(fault)


class Report:
    def __init__(self) -> None:
        self.failures: list[str] = []

    def check(self, name: str, work: Callable[[], str]) -> None:
        """Prints what `work` found. A logged warning fails the check too, since it means a fast path was skipped."""
        warnings, logger, start = BufferingHandler(2**20), logging.getLogger("branchwise"), time.perf_counter()
        warnings.setLevel(logging.WARNING)
        logger.addHandler(warnings)
        try:
            found = work()
            require(not warnings.buffer, " ".join(record.getMessage() for record in warnings.buffer))
            print(f"ok      {name}, in {time.perf_counter() - start:.0f} s: {found}", flush=True)
        except Exception:
            self.failures.append(name)
            print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
        finally:
            logger.removeHandler(warnings)
        gc.collect()
        torch.cuda.empty_cache()
