"""Runs passes on a backbone that is sharded over ranks, from a driver process that is not itself a rank.

The driver holds the trees, the scheduler and the output head, so the ranks never diverge. Since it joins no collective,
it sees a dead rank at once, on NCCL too, and a process can have any number of generators.
"""

import json
import logging
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from branchwise.engine.errors import InputError, WorkerError
from branchwise.engine.runtime.batch import Batch
from branchwise.engine.runtime.executor import DeviceExecutor, Head
from branchwise.engine.runtime.tensor_parallel.group import death_of, require_package, start_ranks, watch_heartbeats
from branchwise.engine.runtime.tensor_parallel.messages import ORDER, PASS, WARNING, pack_batch, unpack_outputs
from branchwise.kernels.backend import Backend

log = logging.getLogger(__name__)


def check_ranks(ranks: int, config: Any, device: torch.device) -> None:
    if ranks > (heads := config.num_key_value_heads):
        raise InputError(
            f"tensor_parallel={ranks} is more than the model's {heads} KV heads. Set it to {heads} or less."
        )
    if device.type == "cuda" and ranks > (gpus := torch.cuda.device_count() - (device.index or 0)):
        raise InputError(f"tensor_parallel={ranks} needs as many GPUs, and there are {gpus} from {device} on.")
    require_package("deepspeed", "tensor_parallel")


class ShardedExecutor(DeviceExecutor):
    """An executor for a sharded backbone. Its ranks exit when it is closed or collected, or this process dies."""

    def __init__(self, count: int, job: Mapping[str, Any], head: Head, device: torch.device, backend: Backend) -> None:
        super().__init__(head, device, backend)
        stack = ExitStack()
        self.close = weakref.finalize(self, stack.close)
        self._failure = WorkerError("The generator's ranks have been stopped. Load the model again.")
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="branchwise-ranks-")))
        ours, theirs = zip(*(Pipe() for _ in range(3 * count)), strict=True)
        ends: list[Connection] = [stack.enter_context(end) for end in ours]
        self._channels, self.replies = ends[:count], ends[count : 2 * count]  # `replies` is for fetches
        numbers = [[end.fileno() for end in theirs[rank::count]] for rank in range(count)]
        self.ranks = stack.enter_context(start_ranks(f"{__package__}.rank", count, self._folder, numbers))
        for end in theirs:
            end.close()
        ready = threading.Event()
        stack.enter_context(watch_heartbeats(self.ranks, [end.fileno() for end in ends[2 * count :]], ready))
        with self._talking():
            self._send(json.dumps(job).encode())
            self.shards = self._reports()  # what each rank holds, as read from its own weights
        ready.set()

    def _run(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        with self._talking():
            self._send(PASS + pack_batch(batch))
            _, data = self._receive()
        hidden, pooled, self.reduce_seconds = unpack_outputs(data, self.device)
        return hidden, pooled

    def order(self, data: bytes) -> None:
        """Sends an offload command to every rank."""
        with self._talking():
            self._send(ORDER + data)

    def _reports(self) -> list[dict[str, Any]]:
        reports: dict[int, dict[str, Any]] = {}
        while len(reports) < len(self.ranks):
            rank, data = self._receive()
            reports[rank] = json.loads(data)
            if "error" in reports[rank]:
                raise InputError(reports[rank]["error"])
        return [reports[rank] for rank in sorted(reports)]

    def _send(self, data: bytes) -> None:
        for rank, channel in enumerate(self._channels):
            with self._reporting_death(rank):
                channel.send_bytes(data)

    def _receive(self) -> tuple[int, bytes]:
        """Returns the next result, logging any warnings before it. A dead rank's channel also counts as ready."""
        while True:
            ready = wait(self._channels)
            rank = max(rank for rank, channel in enumerate(self._channels) if channel in ready)
            with self._reporting_death(rank):
                data = self._channels[rank].recv_bytes()
            if not data.startswith(WARNING):
                return rank, data[1:]
            log.warning("Rank %d: %s", rank, data[1:].decode())

    @contextmanager
    def _reporting_death(self, rank: int) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            self.ranks[rank].wait()
            # A rank killed by a signal is the cause; the others only lost their peer.
            status, first = min((code, at) for at, each in enumerate(self.ranks) if (code := each.poll()) is not None)
            self._failure = death_of(first, status, self._folder)
            raise self._failure from None

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """Stops the ranks if an exchange is interrupted, since that leaves them out of step."""
        if not self.close.alive:
            raise self._failure
        try:
            yield
        except BaseException:
            self.close()
            raise
