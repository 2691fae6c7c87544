"""Runs the scheduler's plans on a real model. States stay on its device, and only small results come back."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat
from subprocess import Popen

import numpy as np
import torch
from torch import Tensor

from branchwise.engine.runtime.backbone import Backbone
from branchwise.engine.runtime.batch import Batch, BatchBuilder, pack
from branchwise.engine.runtime.download import Download
from branchwise.engine.runtime.requests import (
    Drawn,
    Executor,
    ForwardOutput,
    MaskedSampling,
    Plan,
    Sampling,
    State,
    Taps,
)
from branchwise.kernels.backend import Backend
from branchwise.kernels.plan import upload

Head = Callable[[Tensor], Tensor]

_CPU_SAMPLE_ROWS, _GPU_SAMPLE_ROWS = 96, 1024  # bound the memory that logits take
_BANNED = -3e4  # a logit that fp16 can hold, and that no temperature brings back


@dataclass(frozen=True, eq=False, slots=True)
class _PassOutput:
    """A pass's outputs, with a row for each chunk. A `State` is a pair of an output and a row index."""

    hidden: Tensor
    features: dict[Taps, Tensor]


class DeviceExecutor(Executor):
    """`head` turns hidden states into logits over the vocabulary or, if it `scores`, into a reward model's log-odds."""

    def __init__(self, head: Head, device: torch.device, backend: Backend, scores: bool = False) -> None:
        self.head, self.device, self.backend, self._scores = head, device, backend, scores
        self.passes = self.rows = 0
        self.seconds = 0.0  # spent in the model or waiting for it, excluding planning
        self.reduce_seconds = 0.0  # the part of `seconds` spent in all-reduce
        self.ranks: Sequence[Popen[bytes]] = ()  # the processes that run the backbone, unless this one does
        self._builder = BatchBuilder()
        self._drawn: Tensor | None = None  # the last sample's tokens

    @abstractmethod
    def _run(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Runs one pass, like `Backbone.run`."""

    @torch.inference_mode()
    def forward(self, plan: Plan) -> list[State]:
        batch = self._builder.build(plan)
        with self._timed():
            hidden, pooled = self._run(batch)
        self.passes, self.rows = self.passes + 1, self.rows + len(plan.tokens)
        output = _PassOutput(hidden, {})
        if pooled is not None:
            for taps in {request.taps for request in plan.requests} - {()}:
                own = (
                    pooled if taps == batch.taps else torch.stack([pooled[:, batch.taps.index(tap)] for tap in taps], 1)
                )
                earlier = self._features([request.state for request in plan.requests], taps, own)
                output.features[taps] = earlier + own
        return list(zip(repeat(output), range(len(plan))))

    @torch.inference_mode()
    def logits(self, states: Sequence[State]) -> Tensor:
        """Applies the head. A CPU does so once for siblings that share a state; on a GPU that would only add copies."""
        distinct = states if self.overlaps else list(dict.fromkeys(states))
        logits = self.head(self._gather(distinct, lambda output: output.hidden))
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
            parts = [self._draw(states[cut], keys[cut], samplings[cut]) for cut in cuts]
            tokens, logprobs = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
            self._drawn, download = tokens, Download([tokens, logprobs])

        def drawn() -> Drawn:
            with self._timed():
                tokens, logprobs = download.wait()
            return tokens.tolist(), logprobs.tolist()

        return drawn

    def keep(self, state: State) -> State:
        output, row = state
        features = {taps: each.narrow_copy(0, row, 1) for taps, each in output.features.items()}
        return _PassOutput(output.hidden.narrow_copy(0, row, 1), features), 0

    @torch.inference_mode()
    def export(self, states: Sequence[State], taps: Sequence[Taps]) -> Callable[[], list[ForwardOutput] | None]:
        """Starts downloading the outputs. An exported state starts new requests, so it holds no features."""
        kept = [(_PassOutput(output.hidden.narrow_copy(0, row, 1), {}), 0) for output, row in states]
        pooled = [index for index, (output, _) in enumerate(states) if taps[index] in output.features]
        wanted = [states[index][0].features[taps[index]][states[index][1]] for index in pooled]
        download = Download(
            [*([torch.cat(wanted)] if wanted else []), *([self.logits(states)] if self._scores else [])]
        )

        def arrived() -> list[ForwardOutput] | None:
            if (arrays := download.poll()) is None:
                return None
            rows = iter(arrays[0] if wanted else ())
            features = {index: np.array([next(rows) for _ in taps[index]]) for index in pooled}
            log_odds = arrays[-1].tolist() if self._scores else [None] * len(kept)
            return [ForwardOutput(state, features.get(index), log_odds[index]) for index, state in enumerate(kept)]

        return arrived

    def _draw(
        self, states: Sequence[State], keys: Sequence[int], samplings: Sequence[Sampling]
    ) -> tuple[Tensor, Tensor]:
        logits, noise = self.logits(states), upload(pack(keys, "q"), self.device)
        first = samplings[0]
        others = set(samplings) - {first} if samplings.count(first) < len(samplings) else ()
        if any(isinstance(sampling, MaskedSampling) for sampling in (first, *others)):
            _apply_masks(logits, samplings)
        tokens, logprobs = self.backend.sample(logits, noise, first.temperature, first.top_k, first.top_p)
        for other in others:
            rows = upload(np.flatnonzero([sampling == other for sampling in samplings]), self.device)
            drawn = self.backend.sample(logits[rows], noise[rows], other.temperature, other.top_k, other.top_p)
            tokens[rows], logprobs[rows] = drawn
        return tokens, logprobs

    def _features(self, states: Sequence[State], taps: Taps, like: Tensor) -> Tensor:
        """Gathers each request's features so far, which are zero if it has observed nothing yet."""
        nothing = _PassOutput(like, {taps: torch.zeros_like(like[:1])}), 0
        known = [state if state and taps in state[0].features else nothing for state in states]
        return self._gather(known, lambda output: output.features[taps])

    def _gather(self, states: Sequence[State], part: Callable[[_PassOutput], Tensor]) -> Tensor:
        parts = {output: part(output) for output in dict.fromkeys([output for output, _ in states])}
        starts, total = {}, 0
        for output, each in parts.items():
            starts[output], total = total, total + each.shape[0]
        whole = torch.cat(list(parts.values())) if len(parts) > 1 else parts[states[0][0]]
        rows = [starts[output] + row for output, row in states]
        return whole if rows == list(range(total)) else whole.index_select(0, upload(pack(rows), self.device))

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        with self.backend.share_cores():
            yield
        self.seconds += time.perf_counter() - start


def _apply_masks(logits: Tensor, samplings: Sequence[Sampling]) -> None:
    banned = np.zeros(logits.shape, np.bool_)
    for row, sampling in enumerate(samplings):
        if isinstance(sampling, MaskedSampling):
            bits = np.frombuffer(sampling.allowed, np.uint8)
            banned[row] = np.unpackbits(bits, count=logits.shape[1], bitorder="little") == 0
    logits.masked_fill_(upload(banned, logits.device), _BANNED)


class ModelExecutor(DeviceExecutor):
    """An executor whose backbone is in this process."""

    def __init__(self, backbone: Backbone, head: Head, scores: bool = False) -> None:
        super().__init__(head, backbone.decoder.device, backbone.decoder.backend, scores)
        self.backbone, self.decoder, self.store = backbone, backbone.decoder, backbone.store
        self.overlaps = self.device.type != "cpu"

    def _run(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        return self.backbone.run(batch, self._drawn)

    def recover(self) -> None:
        self._builder = BatchBuilder()
        self.backbone.clear_tables()
