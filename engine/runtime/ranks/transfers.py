"""KV offloading with ranks: each moves its own part of a page to its own tiers, never through the driver."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from branchwise.engine.errors import WorkerError
from branchwise.engine.runtime.ranks.wire import encode


class RankTransfers:
    """The driver's `OffloadBackend`. `call` calls a function on every rank, after the passes that are queued."""

    def __init__(self, call: Callable[..., list[Future[Any]]]) -> None:
        self._call, self._receiver = call, ThreadPoolExecutor(1, "kv-fetch")

    def save(self, pages: Mapping[bytes, int], share: bool) -> None:
        self._send("save", dict(pages), share)

    def fetch(self, number: int, keys: Sequence[bytes]) -> Future[int]:
        return self._receiver.submit(_found_on_all, self._send("fetch", number, list(keys)))

    def drop(self, number: int) -> None:
        self._send("drop", number)

    def clear(self) -> None:
        self._send("clear")

    def _send(self, method: str, *arguments: Any) -> list[Future[Any]]:
        with suppress(WorkerError):  # the next pass raises it again
            return self._call("transfer", method=method, arguments=encode(arguments))
        return []


def _found_on_all(fetches: Sequence[Future[int]]) -> int:
    """Returns the number of pages found. A page is usable only if every rank has its part."""
    with suppress(WorkerError, CancelledError):
        return min((fetch.result() for fetch in fetches), default=0)
    return 0
