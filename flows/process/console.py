"""Results on standard output and progress on standard error. No text is ever read as markup."""

import json
import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich import box, progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from branchwise.engine.concurrency import Progress

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 20
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_NOT_ASCII = re.compile(r"[^ -~]")


def plain(text: str) -> str:
    """Escapes control characters, so that a model's output cannot control the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def print_json(value: object) -> None:
    """Prints one line of JSON, keeping non-ASCII letters and escaping invisible and control characters."""
    text = json.dumps(value, ensure_ascii=str(sys.stdout.encoding).lower() != "utf-8", default=str)
    print(_NOT_ASCII.sub(lambda found: found[0] if found[0].isprintable() else json.dumps(found[0])[1:-1], text))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table whose first column holds names, and the others figures."""
    columns = [Column(Text(title), justify="right" if index else "left") for index, title in enumerate(header)]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    Console(width=1000).print(table)  # wide, since a figure that is cut to fit is worse than a long line


@contextmanager
def showing_progress(what: str) -> Iterator[Progress]:
    """Shows a progress bar on a terminal, and otherwise logs a line periodically."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _Lines(what)
        return
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=console, refresh_per_second=2, speed_estimate_period=600) as bar:
        task = bar.add_task(what, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


class _Lines:
    def __init__(self, what: str) -> None:
        self._what = what
        # The rate is measured from the second report: the first includes resumed work, and then the batch has to fill.
        self._reports: list[tuple[float, int]] = []
        self._shown = -float("inf")

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if len(self._reports) < 2:
            self._reports.append((now, done))
        start, before = self._reports[-1]
        if now - self._shown >= _SECONDS_BETWEEN_LINES or done == total:
            left = timedelta(seconds=round((now - start) * (total - done) / max(1, done - before)))
            log.info("%s: %d of %d%s", self._what, done, total, f", {left} left" if before < done < total else "")
            self._shown = now
