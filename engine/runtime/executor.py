"""Carries out the scheduler's plans on a real model."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from subprocess import Popen

import numpy as np
import torch
from torch import Tensor

from branchwise.engine.errors import InputError
from branchwise.engine.kv.store import KVStore
from branchwise.engine.kv.transfers import Transfers
from branchwise.engine.runtime.decoder import Decoder
from branchwise.engine.runtime.jobs import Draw, Features, Reading, Sampling, Span
from branchwise.kernels.backend import Backend
from branchwise.kernels.plan import AttentionPlan, Run

Head = Callable[[Tensor], Tensor]

_SAMPLE_ROWS = 96  # bounds the memory that logits take


class Sampler:
    """`head` turns states into logits: over the vocabulary for a generator, over classes for a reward model."""

    def __init__(self, head: Head, device: torch.device, backend: Backend) -> None:
        self.head, self.device, self.backend = head, device, backend
        self.passes = self.rows = 0
        self.seconds = 0.0  # in the model, as against planning for it
        self.reduce_seconds = 0.0  # of those, in summing over ranks
        self.ranks: Sequence[Popen[bytes]] = ()  # the processes that run the backbone, unless this one does

    @torch.inference_mode()
    def logits(self, states: Sequence[Tensor]) -> Tensor:
        """Siblings draw from one state, so each is put through the head once."""
        distinct = {id(state): state for state in states}
        logits = self.head(torch.stack(list(distinct.values())))
        places = {key: place for place, key in enumerate(distinct)}
        return logits if len(distinct) == len(states) else logits[[places[id(state)] for state in states]]

    @torch.inference_mode()
    def sample(self, draws: Sequence[Draw]) -> list[tuple[int, float]]:
        alike: dict[Sampling, list[int]] = defaultdict(list)
        for index, draw in enumerate(draws):
            alike[draw.sampling].append(index)
        results: dict[int, tuple[int, float]] = {}
        for sampling, indices in alike.items():
            for start in range(0, len(indices), _SAMPLE_ROWS):
                rows = indices[start : start + _SAMPLE_ROWS]
                results.update(zip(rows, self._draw([draws[row] for row in rows], sampling), strict=True))
        return [results[index] for index in range(len(draws))]

    def _draw(self, draws: Sequence[Draw], sampling: Sampling) -> Iterator[tuple[int, float]]:
        with self._timed():  # on a GPU, this is where the last pass is waited for
            keys = torch.tensor([draw.key for draw in draws], device=self.device)
            logits, sample = self.logits([draw.state for draw in draws]), self.backend.sample
            tokens, logprobs = sample(logits, keys, sampling.temperature, sampling.top_k, sampling.top_p)
            if logprobs.isnan().any():
                raise InputError("The model's logits are NaN. Check its weights, or set model.dtype=float32.")
        return zip(tokens.tolist(), logprobs.tolist(), strict=True)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start


class ModelExecutor(Sampler):
    def __init__(self, decoder: Decoder, head: Head, store: KVStore, transfers: Transfers | None = None) -> None:
        super().__init__(head, decoder.device, decoder.backend)
        self.decoder, self.store, self.transfers = decoder, store, transfers

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> list[Reading]:
        writes, device = [span.write for span in spans], self.decoder.device
        plan = AttentionPlan.of([Run(write.pages, write.start, len(write.tokens)) for write in writes], device)
        tokens = torch.tensor([token for write in writes for token in write.tokens], device=device)
        taps = sorted({tap for span in spans for tap in span.taps})
        with self._timed():
            self.store.copy([write.copy for write in writes if write.copy])
            for span in spans:
                if span.load and self.transfers:
                    self.transfers.load(span.load)
            hidden, tapped = self.decoder.forward(tokens, plan, self.store, taps)
        self.passes, self.rows = self.passes + 1, self.rows + len(tokens)
        ends = np.cumsum([len(write.tokens) for write in writes]).tolist()
        streams = torch.stack(tapped, 1).float().cpu().numpy() if taps else np.empty(0, np.float32)

        def pool(span: Span, end: int) -> Features | None:
            if not (span.taps and span.observed):
                return None
            pooled: Features = streams[end - span.observed : end].sum(0)[[taps.index(tap) for tap in span.taps]]
            return pooled

        # Cloned, because a node keeps its state, and a view would keep the whole batch alive with it.
        return [Reading(hidden[end - 1].clone(), pool(span, end)) for span, end in zip(spans, ends, strict=True)]
