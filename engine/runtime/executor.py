"""Runs the scheduler's plans on a real model. States stay on its device, and only small results come back."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, repeat
from subprocess import Popen

import numpy as np
import torch
from torch import Tensor

from branchwise.engine.runtime.backbone import Backbone
from branchwise.engine.runtime.batch import Batch, BatchBuilder, pack
from branchwise.engine.runtime.download import Download
from branchwise.engine.runtime.logits import adjust, read_likeliest
from branchwise.engine.runtime.requests import (
    Drawn,
    Executor,
    ForwardOutput,
    Likeliest,
    MaskedSampling,
    Plan,
    PoolMemory,
    Sampling,
    State,
    Taps,
)
from branchwise.engine.runtime.states import Block, States
from branchwise.kernels.plan import upload

Head = Callable[[Tensor], Tensor]

_CPU_SAMPLE_ROWS, _GPU_SAMPLE_ROWS = 96, 1024  # bound the memory that logits take


class DeviceExecutor(Executor):
    """Runs a real model, in this process or on ranks."""

    def __init__(self) -> None:
        self.passes = self.rows = 0
        self.seconds = 0.0  # spent in the model or waiting for it, excluding planning
        self.reduce_seconds = 0.0  # the part of `seconds` spent in all-reduce
        self.ranks: Sequence[Popen[bytes]] = ()  # the processes that run the model, unless this one does
        self._builder = BatchBuilder()

    @abstractmethod
    def logits(self, states: Sequence[State]) -> Tensor: ...

    def _build(self, plan: Plan) -> Batch:
        self.passes, self.rows = self.passes + 1, self.rows + len(plan.tokens)
        return self._builder.build(plan)


class ModelExecutor(DeviceExecutor):
    """`head` turns hidden states into logits over the vocabulary or, if it `scores`, into a reward model's log-odds."""

    def __init__(self, backbone: Backbone, head: Head, scores: bool = False) -> None:
        super().__init__()
        self.backbone, self.decoder, self.store = backbone, backbone.decoder, backbone.store
        self.head, self.device, self.backend, self._scores = head, self.decoder.device, self.decoder.backend, scores
        self.overlaps = self.device.type != "cpu"
        self._states = States()
        self._drawn: Tensor | None = None  # the last sample's tokens

    def forward(self, plan: Plan) -> list[State]:
        batch = self._build(plan)
        with self._timed():
            hidden, pooled = self.backbone.run(batch, self._drawn)
        earlier = [request.state for request in plan.requests] if batch.taps else []
        return self.hold(hidden, pooled, batch.taps, self._builder.taps, earlier)

    @torch.inference_mode()
    def hold(
        self, hidden: Tensor, pooled: Tensor | None, layers: Taps, kinds: Iterable[Taps], earlier: Sequence[State]
    ) -> list[State]:
        """Makes the states of a pass that pooled these `layers`, adding the `earlier` features of each kind of taps."""
        output = Block(hidden, {})
        if pooled is not None:
            for taps in filter(None, kinds):
                own = pooled if taps == layers else torch.stack([pooled[:, layers.index(tap)] for tap in taps], 1)
                output.features[taps] = self._states.features(earlier, taps, own) + own
        return list(zip(repeat(output), range(len(hidden))))

    @torch.inference_mode()
    def logits(self, states: Sequence[State]) -> Tensor:
        """Applies the head. A CPU does so once for siblings that share a state; on a GPU that would only add copies."""
        distinct = states if self.overlaps else list(dict.fromkeys(states))
        logits = self.head(self._states.hidden(distinct))
        if len(distinct) == len(states):
            return logits
        places = {state: place for place, state in enumerate(distinct)}
        return logits[[places[state] for state in states]]

    @torch.inference_mode()
    def sample(
        self, states: Sequence[State], keys: Sequence[int], samplings: Sequence[Sampling]
    ) -> Callable[[], Drawn]:
        step = _GPU_SAMPLE_ROWS if self.overlaps else _CPU_SAMPLE_ROWS
        with self._timed():
            cuts = [slice(start, start + step) for start in range(0, len(states), step)]
            *parts, readers = zip(*(self._draw(states[cut], keys[cut], samplings[cut]) for cut in cuts), strict=True)
            tokens, logprobs = (each[0] if len(cuts) == 1 else torch.cat(each) for each in parts)
            self._drawn, download = tokens, Download([tokens, logprobs])

        def drawn() -> Drawn:
            with self._timed():
                tokens, logprobs = download.wait()
            return tokens.tolist(), logprobs.tolist(), list(chain.from_iterable(read() for read in readers))

        return drawn

    def keep(self, state: State) -> State:
        return self._states.keep(state)

    @torch.inference_mode()
    def export(self, states: Sequence[State], taps: Sequence[Taps]) -> Callable[[], list[ForwardOutput] | None]:
        """Starts downloading the outputs. An exported state starts new requests, so it holds no features."""
        kept = [self._states.keep(state, features=False) for state in states]
        pooled: dict[Taps, list[int]] = {}
        for index, (block, _) in enumerate(states):
            if taps[index] in block.features:
                pooled.setdefault(taps[index], []).append(index)
        wanted = [self._states.features([states[index] for index in own], each) for each, own in pooled.items()]
        download = Download([*wanted, self.logits(states)] if self._scores else wanted)

        def arrived() -> list[ForwardOutput] | None:
            if (arrays := download.poll()) is None:
                return None
            parts = zip(pooled.values(), arrays, strict=False)
            features = {index: row.copy() for own, rows in parts for index, row in zip(own, rows, strict=True)}
            log_odds = arrays[-1].tolist() if self._scores else [None] * len(kept)
            return [ForwardOutput(state, features.get(index), log_odds[index]) for index, state in enumerate(kept)]

        return arrived

    def resize(self, pages: int) -> None:
        self.backbone.resize(pages)

    def memory(self) -> list[PoolMemory]:
        return [self.backbone.memory()]

    def recover(self) -> None:
        self._builder = BatchBuilder()
        self.backbone.clear_tables()

    def _draw(
        self, states: Sequence[State], keys: Sequence[int], samplings: Sequence[Sampling]
    ) -> tuple[Tensor, Tensor, Callable[[], list[Likeliest]]]:
        logits, noise = self.logits(states), upload(pack(keys, "q"), self.device)
        first = samplings[0]
        others = set(samplings) - {first} if samplings.count(first) < len(samplings) else ()
        if any(isinstance(sampling, MaskedSampling) for sampling in (first, *others)):
            logits = adjust(logits, samplings)
            likeliest = read_likeliest(logits, samplings)
        else:
            likeliest = partial(list, [()] * len(states))
        tokens, logprobs = self.backend.sample(logits, noise, first.temperature, first.top_k, first.top_p)
        for other in others:
            rows = upload(np.flatnonzero([sampling == other for sampling in samplings]), self.device)
            drawn = self.backend.sample(logits[rows], noise[rows], other.temperature, other.top_k, other.top_p)
            tokens[rows], logprobs[rows] = drawn
        return tokens, logprobs, likeliest

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        with self.backend.share_cores():
            yield
        self.seconds += time.perf_counter() - start
