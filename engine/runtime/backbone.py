"""Runs batches through a decoder, on its KV pool and on page tables that stay on the device."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from branchwise.engine.kv.offload.transfers import Transfers
from branchwise.engine.kv.store import KVStore
from branchwise.engine.models.decoder import Decoder
from branchwise.engine.runtime.batch import Batch, Integers
from branchwise.engine.runtime.graphs import BUCKETS, Agree, Graphs
from branchwise.engine.runtime.requests import PoolMemory, Taps
from branchwise.kernels.plan import AttentionPlan, upload

_ALIGNMENT = 4  # rows. Triton compiles again for an array that does not start on 16 bytes


class Backbone:
    """Runs a decoder. Page tables start at `table_shape` (seats, columns); growing them discards the CUDA graphs."""

    def __init__(
        self,
        decoder: Decoder,
        store: KVStore,
        transfers: Transfers | None = None,
        table_shape: tuple[int, int] = (1, 1),
        graphs: bool = False,
        agree: Agree = bool,
    ) -> None:
        self.decoder, self.store, self.transfers = decoder, store, transfers
        self.graphs: Graphs | None = None
        self._stream: Tensor | None = None  # where the graphs of a later stage read their input
        self._host_tables = np.full(table_shape, -1, np.int32)
        self._tables = upload(self._host_tables, decoder.device)
        if graphs and decoder.device.type == "cuda":
            self.start_graphs(agree)

    @property
    def pages(self) -> int:
        return self.store.keys.shape[1]

    def start_graphs(self, agree: Agree = bool) -> None:
        """Turns graphs on, if they pass. The first token checks the kernels, and the next two check a graph."""
        zero, first_page = np.zeros(1, np.int32), np.zeros((3, 1), np.int32)
        if (decoder := self.decoder).stage.layers[0]:
            self._stream = torch.zeros(BUCKETS[-1], decoder.stream_width, dtype=decoder.dtype, device=decoder.device)
        for position in range(3):
            batch = Batch(np.array([[position], [0], [position]], np.int32), zero, zero, first_page, (), [], [])
            self.run(batch, stream=None if self._stream is None else torch.rand_like(self._stream[:1]))
            if not self.graphs:
                if not agree(self.decoder.capturable(self.store)):
                    break
                self.graphs = Graphs(self.decoder.device, agree)
        self.clear_tables()

    @torch.inference_mode()
    def run(
        self, batch: Batch, drawn: Tensor | None = None, stream: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns each chunk's last hidden state, and its observed rows' sum [chunks, taps, width].

        `drawn` holds the tokens that the host has not read yet. A pipeline stage takes the residual `stream` of all
        rows from the stage before, and returns it in place of the hidden states unless it is the last.
        """
        device, count = self.decoder.device, batch.rows.shape[1]
        self._change_tables(batch.changes)
        self.store.copy(batch.copies)
        for load in batch.loads:
            assert self.transfers
            self.transfers.load(load)
        bucket = self.graphs.bucket(count) if self.graphs else None
        size = bucket or count
        padded = np.zeros((3, -(-size // _ALIGNMENT) * _ALIGNMENT), np.int32)
        padded[2] = -1
        padded[:, :count] = batch.rows
        rows = upload(padded, device)
        if batch.rows[0].min() < 0:
            assert drawn is not None
            tokens = rows[0]
            tokens.copy_(torch.where(tokens < 0, drawn.index_select(0, (~tokens).clamp_min_(0)), tokens))
        if bucket and stream is not None:
            assert self._stream is not None
            self._stream[:count] = stream

        def forward(rows: Tensor) -> list[Tensor]:
            # A copy, since the decoder may overwrite it and a graph's check runs the pass twice.
            given = self._stream[:size].clone() if bucket and self._stream is not None else stream
            return self._forward(rows[:, :size], padded[:, :size], bucket or len(batch.last_rows), batch.taps, given)

        outputs = self.graphs.run((bucket, batch.taps), forward, rows) if self.graphs and bucket else forward(rows)
        last_rows = upload(batch.last_rows, device)
        output = outputs[0].index_select(0, last_rows) if self.decoder.stage.last else outputs[0][:count].clone()
        return output, _pool(outputs[1], last_rows, batch) if len(outputs) > 1 else None

    def resize(self, pages: int) -> None:
        if self.graphs:
            self.graphs.clear()
        self.store.resize(pages)
        torch.cuda.empty_cache()

    def memory(self) -> PoolMemory:
        gpu = self.store.keys.get_device()
        return PoolMemory(gpu, torch.cuda.mem_get_info(gpu)[0], self.store.page_bytes)

    @torch.inference_mode()
    def clear_tables(self) -> None:
        self._host_tables.fill(-1)
        self._tables.fill_(-1)

    def _forward(self, rows: Tensor, host: Integers, runs: int, taps: Taps, stream: Tensor | None) -> list[Tensor]:
        tokens, seats, positions = rows
        plan = AttentionPlan(self._tables, seats, positions, (self._host_tables, host[1], host[2]), runs)
        hidden, tapped = self.decoder.forward(tokens, plan, self.store, taps, stream)
        return [hidden, torch.stack(tapped, 1)] if tapped else [hidden]

    def _change_tables(self, changes: Integers) -> None:
        if not changes.size:
            return
        seats, columns, pages = changes
        device, shape = self.decoder.device, np.array(self._host_tables.shape)
        if ((needed := changes[:2].max(1) + 1) > shape).any():
            growth = np.where(needed > shape, 2 * needed - shape, 0)
            self._host_tables = np.pad(self._host_tables, [(0, each) for each in growth], constant_values=-1)
            self._tables = upload(self._host_tables, device)
            if self.graphs:
                self.graphs.clear()
        self._host_tables[seats, columns] = pages
        if device.type != "cpu":  # on a CPU the two share their memory
            uploaded = upload(changes, device)
            self._tables[uploaded[0], uploaded[1]] = uploaded[2]


def _pool(tapped: Tensor, last_rows: Tensor, batch: Batch) -> Tensor:
    if (batch.observed == 1).all():
        return tapped.index_select(0, last_rows).float()
    ends = batch.observed.cumsum()
    rows = np.arange(ends[-1]) + (batch.last_rows + 1 - ends).repeat(batch.observed)
    rows, starts = (upload(each, tapped.device) for each in (rows, ends - batch.observed))
    return embedding_bag(rows, tapped.flatten(1).float(), starts, mode="sum").view(-1, *tapped.shape[1:])
