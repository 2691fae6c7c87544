"""CUDA graphs of a forward pass, one for each bucket of rows: the host then launches a pass in one call."""

import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from branchwise.engine.errors import first_line

log = logging.getLogger(__name__)

Forward = Callable[[Tensor], list[Tensor]]
Agree = Callable[[bool], bool]  # tells whether every rank that shares the pass's collectives has said True

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, *range(96, 256, 32), *range(256, 1025, 64))


@dataclass
class _Graph:
    replay: Callable[[], None]
    rows: Tensor
    outputs: list[Tensor]
    checked: bool = False


class Graphs:
    """Captures each graph on its first use. On its second, the replay must match the eager pass bit for bit.

    That is a pass with other rows, so a value that the capture took from the host shows. A failure disables all graphs.
    """

    def __init__(self, device: torch.device, agree: Agree = bool) -> None:
        self.failed = False
        self._device, self._agree = device, agree
        self.clear()

    def clear(self) -> None:
        """Discards the graphs, when a tensor that they address has been replaced."""
        self.captured: dict[Hashable, _Graph] = {}
        # All share one pool, since one pass runs at a time. A pool cannot be used again once its last graph has gone.
        self._pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None

    def bucket(self, rows: int) -> int | None:
        """Returns the padded size, or None after a failure or for a pass too large for launch overhead to matter."""
        return None if self.failed else next((size for size in BUCKETS if size >= rows), None)

    def run(self, key: Hashable, forward: Forward, rows: Tensor) -> list[Tensor]:
        """Returns `forward(rows)`, in memory that the next pass overwrites. `forward` must be the same for a `key`."""
        graph = self.captured.get(key)
        if graph and graph.checked:
            graph.rows.copy_(rows)
            graph.replay()
            return graph.outputs
        expected, fault = forward(rows), None
        try:
            if graph:
                graph.rows.copy_(rows)
                graph.replay()
                torch.testing.assert_close(graph.outputs, expected, rtol=0, atol=0, equal_nan=True)
                graph.checked = True
            else:
                replay, outputs = self._capture(lambda: forward(rows))
                self.captured[key] = _Graph(replay, rows, outputs)
        except Exception as error:  # a mismatch, or anything that cannot be captured
            fault = first_line(error)
        if self._agree(fault is None):
            return expected
        self.failed = True
        self.clear()
        if fault is not None:
            log.warning("A CUDA graph failed its check (%s), so passes are launched one by one.", fault)
        return forward(rows)  # the replay may have written wrong KV

    def _capture(self, work: Callable[[], list[Tensor]]) -> tuple[Callable[[], None], list[Tensor]]:
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator's cache for each capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            with torch.cuda.stream(_side_stream(self._device)):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")  # offload threads keep running
                try:
                    with _refusing_to_wait():
                        outputs = work()
                finally:
                    graph.capture_end()
        return graph.replay, outputs


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Has torch raise before it waits for the device. A wait that reached CUDA would leave the capture unfinished."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # it calls itself a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the capture stream, warmed with a matmul so that its cuBLAS workspace is outside any graph's memory."""
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        square = torch.ones(16, 16, dtype=torch.bfloat16, device=device)
        torch.addmm(square[0], square @ square, square)
    stream.synchronize()
    return stream
