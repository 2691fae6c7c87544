"""Runs every check even after a failure, so that one visit to a GPU finds every fault."""

import gc
import logging
import time
import traceback
from collections.abc import Callable
from importlib import metadata
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch

from branchwise.engine.files import write_document

Figures = dict[str, Any]

MOST_SECONDS = 420  # for a part
_LAST_START = MOST_SECONDS - 60
_FORMAT_VERSION = 1


class CheckError(Exception):
    """A check's result is wrong."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise CheckError(fault)


class Report:
    """Rewrites its file after each check, so a part that crashes or is killed leaves what it had found."""

    def __init__(self, path: Path) -> None:
        self.failures: list[str] = []
        self._path, self._start = path, time.perf_counter()
        versions = {
            name: each.version
            for name in ("torch", "triton", "transformers")
            for each in metadata.distributions(name=name)
        }
        machine = {"device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", **versions}
        print(f"{path.stem}: {_in_words(machine)}", flush=True)
        self._results: dict[str, Any] = {**machine, "finished": False, "checks": []}
        self._save()

    def check(self, name: str, work: Callable[[], Figures]) -> None:
        """Records what `work` found. A logged warning fails the check too, since it means a fast path was skipped."""
        warnings, logger, start = BufferingHandler(2**20), logging.getLogger("branchwise"), time.perf_counter()
        warnings.setLevel(logging.WARNING)
        logger.addHandler(warnings)
        figures, fault = {}, None
        try:
            require(start - self._start < _LAST_START, "The part's time was up before this check.")
            gc.collect()
            torch.cuda.empty_cache()
            figures = work()
            require(not warnings.buffer, " ".join(record.getMessage() for record in warnings.buffer))
        except Exception:
            self.failures.append(name)
            fault = traceback.format_exc()
        finally:
            logger.removeHandler(warnings)
        seconds = round(time.perf_counter() - start, 1)
        print(
            f"{'FAILED' if fault else 'ok':8}{name}, in {seconds} s: {_in_words(figures)}",
            *filter(None, [fault]),
            sep="\n",
            flush=True,
        )
        self._results["checks"].append({"name": name, "seconds": seconds, "figures": figures, "fault": fault})
        self._save()

    def finish(self) -> None:
        self._results["finished"] = True
        self._save()
        if self.failures:
            print("Failed:", "; ".join(self.failures))

    def _save(self) -> None:
        write_document(self._path, _FORMAT_VERSION, self._results)


def _in_words(figures: Figures) -> str:
    return ", ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in figures.items()
    )
