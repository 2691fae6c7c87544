"""KV offloading under tensor parallelism: each rank moves its shard to its own tiers, never through the driver."""

import json
import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from branchwise.engine.errors import WorkerError
from branchwise.engine.kv.offload.transfers import Transfers

log = logging.getLogger(__name__)


class RankTransfers:
    """The driver's `OffloadBackend`. Commands are ordered with the passes, and fetch results arrive on `replies`."""

    def __init__(self, order: Callable[[bytes], None], replies: Sequence[Connection]) -> None:
        self._order, self._replies, self._receiver = order, replies, ThreadPoolExecutor(1, "kv-fetch")

    def save(self, pages: Mapping[bytes, int], share: bool) -> None:
        self._send("save", {key.hex(): page for key, page in pages.items()}, share)

    def fetch(self, number: int, keys: Sequence[bytes]) -> "Future[int]":
        self._send("fetch", number, [key.hex() for key in keys])
        return self._receiver.submit(self._found)

    def drop(self, number: int) -> None:
        self._send("drop", number)

    def clear(self) -> None:
        self._send("clear")

    def _send(self, *order: Any) -> None:
        with suppress(WorkerError):  # the next pass raises it again
            self._order(json.dumps(order).encode())

    def _found(self) -> int:
        """Returns the number of pages found. A page is usable only if every rank has its shard."""
        try:
            found, warnings = zip(*(json.loads(reply.recv_bytes()) for reply in self._replies), strict=True)
        except (EOFError, OSError):
            return 0
        for warning in dict.fromkeys(text for own in warnings for text in own):
            log.warning("%s", warning)
        return int(min(found))


def apply_transfer(data: bytes, transfers: Transfers, reply: Connection, warnings: deque[str]) -> None:
    """Runs an offload command on a rank. Its `warnings` go with the next reply, since nobody reads its log."""

    def answer(found: "Future[int]") -> None:
        reply.send_bytes(json.dumps([found.result(), [warnings.popleft() for _ in range(len(warnings))]]).encode())

    match json.loads(data):
        case "save", pages, share:
            transfers.save({bytes.fromhex(key): page for key, page in pages.items()}, share)
        case "fetch", number, keys:
            transfers.fetch(number, list(map(bytes.fromhex, keys))).add_done_callback(answer)
        case "drop", number:
            transfers.drop(number)
        case ("clear",):
            transfers.clear()
