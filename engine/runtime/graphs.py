"""CUDA graphs of a forward pass, one for each bucket of rows: the host then launches a pass in one call."""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from branchwise.engine.errors import first_line

log = logging.getLogger(__name__)

Forward = Callable[[Tensor], list[Tensor]]

_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, *range(96, 256, 32), *range(256, 1025, 64))


@dataclass(frozen=True)
class _Graph:
    replay: Callable[[], None]
    rows: Tensor
    outputs: list[Tensor]


class Graphs:
    """Captures each graph on first use, and checks it bit for bit against the eager pass. A failure disables all."""

    def __init__(self, device: torch.device) -> None:
        self.captured: dict[Hashable, _Graph] = {}
        self.failed = False
        self._device = device
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None  # one pass runs at a time

    def bucket(self, rows: int) -> int | None:
        """Returns the padded size, or None after a failure or for a pass too large for launch overhead to matter."""
        return None if self.failed else next((size for size in _BUCKETS if size >= rows), None)

    def run(self, key: Hashable, forward: Forward, rows: Tensor) -> list[Tensor]:
        """Returns `forward(rows)`, in memory that the next pass overwrites. `forward` must be the same for a `key`."""
        if graph := self.captured.get(key):
            graph.rows.copy_(rows)
            graph.replay()
            return graph.outputs
        expected = forward(rows)
        try:
            replay, outputs = self._capture(lambda: forward(rows))
            replay()
            torch.testing.assert_close(outputs, expected, rtol=0, atol=0, equal_nan=True)
            self.captured[key] = _Graph(replay, rows, outputs)
        except Exception as error:  # a mismatch, or anything that cannot be captured
            self.failed = True
            log.warning("A CUDA graph failed its check (%s), so passes are launched one by one.", first_line(error))
            return forward(rows)  # the replay may have written wrong KV
        return expected

    def _capture(self, work: Callable[[], list[Tensor]]) -> tuple[Callable[[], None], list[Tensor]]:
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator's cache for each capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            with torch.cuda.stream(_side_stream(self._device)):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")  # offload threads keep running
                try:
                    outputs = work()
                finally:
                    graph.capture_end()
        return graph.replay, outputs


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the capture stream, warmed with a matmul so that its cuBLAS workspace is outside any graph's memory."""
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        square = torch.ones(16, 16, dtype=torch.bfloat16, device=device)
        torch.addmm(square[0], square @ square, square)
    stream.synchronize()
    return stream
