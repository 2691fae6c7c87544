"""The program of a generator's rank: it loads its part of the model, then runs what the driver asks."""

import os
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, distributed

from branchwise.engine.ipc.child import serve
from branchwise.engine.kv.store import KVConfig
from branchwise.engine.models.linear import Shard
from branchwise.engine.models.model import Model
from branchwise.engine.runtime.batch import Batch
from branchwise.engine.runtime.executor import ModelExecutor
from branchwise.engine.runtime.loader import ModelConfig, build_backbone
from branchwise.engine.runtime.ranks.group import join, start_deepspeed
from branchwise.engine.runtime.ranks.layout import Layout
from branchwise.engine.runtime.ranks.wire import decode, encode
from branchwise.engine.runtime.requests import PoolMemory, State

Addresses = Sequence[tuple[int, int] | None]  # of states: the number of their list, and their index in it

_SENDS_KEPT = 32  # a send's tensor must live until it has been received
_SWITCH_SECONDS = 0.0002  # so soon the thread that talks to the driver gets the GIL during a pass


class Stage:
    """What every rank does: it takes a pass from its peer in the stage before, and hands it on to the next."""

    def load(self, layout: Any, model: Any, kv: Any, context: int, layers: Sequence[tuple[int, int]]) -> dict[str, Any]:
        self._layout, self._rank, config = Layout(**layout), int(os.environ["RANK"]), ModelConfig(**model)
        stage, place = divmod(self._rank, shards := self._layout.shards)
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # it would query events that a CUDA graph has captured
        self._device, self._sends = join(config.placement()[0]), deque[Any]()
        if shards > 1:
            self._deepspeed = start_deepspeed(self._device)
        config, source = replace(config, devices=str(self._device)), Model.open(config.name)
        self._seconds = self._reduce_seconds = 0.0
        self._peers, _ = distributed.new_subgroups(shards)
        start, end = layers[stage]
        shard = Shard(place, shards, self._reduce) if shards > 1 else None
        decoder = config.decoder(source, shard, range(start, end), KVConfig(**kv))
        head = config.head(source) if self._rank == self._layout.head_rank else None
        part = f":{place}/{shards}:{start}-{end}"
        self.backbone = build_backbone(config, decoder, KVConfig(**kv), context, part, self._agree)
        if head is not None:
            self.executor = ModelExecutor(self.backbone, head)
        self._reduce_seconds = 0.0
        return {
            "pages": self.backbone.pages,
            "kv_heads": decoder.kv_shape.kv_heads,
            "weight_bits": decoder.weight_bits,
            "projection_bytes": decoder.projection_bytes,
            "page_bytes": self.backbone.store.page_bytes,
        }

    def run(self, batch: Any) -> None:
        self._run(decode(batch))

    def transfer(self, method: str, arguments: Any) -> Any:
        return getattr(self.backbone.transfers, method)(*decode(arguments))

    def resize(self, pages: int) -> None:
        self.backbone.resize(pages)

    def memory(self) -> PoolMemory:
        return self.backbone.memory()

    @torch.inference_mode()
    def _run(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Returns what `Backbone.run` does, with the taps of the earlier stages too."""
        decoder, start = self.backbone.decoder, time.perf_counter()
        stream = earlier = None
        if first := decoder.stage.layers[0]:
            stream = self._receive(decoder.dtype, batch.rows.shape[1], decoder.stream_width)
            if taps := sum(tap <= first for tap in batch.taps):
                earlier = self._receive(torch.float32, len(batch.last_rows), taps, decoder.width)
        output, pooled = self.backbone.run(batch, stream=stream)
        if earlier is not None:
            pooled = earlier if pooled is None else torch.cat([earlier, pooled], 1)
        if not decoder.stage.last:
            for tensor in (output,) if pooled is None else (output, pooled):
                self._sends.append(distributed.isend(tensor.contiguous(), self._rank + self._layout.shards))
            while len(self._sends) > _SENDS_KEPT:
                self._sends.popleft().wait()
        self._seconds += time.perf_counter() - start
        return output, pooled

    def _receive(self, dtype: torch.dtype, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        distributed.recv(tensor, self._rank - self._layout.shards)
        return tensor

    def _reduce(self, tensor: Tensor) -> None:
        start = time.perf_counter()
        self._deepspeed.all_reduce(tensor, group=self._peers)
        self._reduce_seconds += time.perf_counter() - start  # on a GPU, only the time to queue it

    def _agree(self, verdict: bool) -> bool:
        verdicts = torch.tensor([int(verdict)], device=self._device)
        distributed.all_reduce(verdicts, distributed.ReduceOp.MIN, self._peers)
        return bool(verdicts)


class Rank(Stage):
    """Adds what only the head rank is asked: to hold states under the driver's numbers, and to sample from them."""

    def __init__(self) -> None:
        self._held: dict[int, Sequence[State]] = {}

    def run_and_hold(self, batch: Any, number: int, kinds: Any, earlier: Addresses, freed: list[int]) -> list[float]:
        """Returns the seconds that it has spent so far, and those in all-reduce."""
        batch = decode(batch)
        self._held[number] = self.executor.hold(*self._run(batch), batch.taps, map(tuple, kinds), self._find(earlier))
        for each in freed:
            del self._held[each]
        return [self._seconds + self.executor.seconds, self._reduce_seconds]

    def sample(self, states: Addresses, keys: list[int], samplings: Any, which: list[int]) -> Any:
        distinct = decode(samplings)
        return encode(self.executor.sample(self._find(states), keys, [distinct[each] for each in which])())

    def logits(self, states: Addresses) -> Any:
        return encode(self.executor.logits(self._find(states)).float().cpu().numpy())

    def keep(self, states: Addresses, number: int) -> None:
        self._held[number] = list(map(self.executor.keep, self._find(states)))

    def export(self, states: Addresses, taps: list[list[int]], numbers: list[int]) -> Any:
        arrived = self.executor.export(self._find(states), list(map(tuple, taps)))
        while (outputs := arrived()) is None:
            time.sleep(0)
        self._held |= {number: [output.state] for number, output in zip(numbers, outputs, strict=True)}
        return encode([replace(output, state=None) for output in outputs])

    def _find(self, addresses: Addresses) -> list[State]:
        return [address and self._held[address[0]][address[1]] for address in addresses]


if __name__ == "__main__":
    sys.setswitchinterval(_SWITCH_SECONDS)
    rank = Rank()
    serve(*(getattr(rank, name) for name in dir(Rank) if not name.startswith("_")))
