"""Carries out the scheduler's plans on a real model."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from branchwise.engine.errors import InputError
from branchwise.engine.kv.store import KVStore
from branchwise.engine.runtime.decoder import Decoder
from branchwise.engine.runtime.jobs import Draw, Features, Reading, Sampling, Span
from branchwise.kernels.plan import AttentionPlan, Run
from branchwise.kernels.sampling import sample

Head = Callable[[Tensor], Tensor]

_SAMPLE_ROWS = 96  # bounds the memory that logits take


class ModelExecutor:
    """`head` turns states into logits: over the vocabulary for a generator, over classes for a reward model."""

    def __init__(self, decoder: Decoder, head: Head, store: KVStore) -> None:
        self.decoder, self.head, self.store = decoder, head, store

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> list[Reading]:
        writes, device = [span.write for span in spans], self.decoder.device
        self.store.copy([write.copy for write in writes if write.copy])
        plan = AttentionPlan.of([Run(write.pages, write.start, len(write.tokens)) for write in writes], device)
        tokens = torch.tensor([token for write in writes for token in write.tokens], device=device)
        taps = sorted({tap for span in spans for tap in span.taps})
        hidden, tapped = self.decoder.forward(tokens, plan, self.store, taps)
        ends = np.cumsum([len(write.tokens) for write in writes]).tolist()
        streams = torch.stack(tapped, 1).float().cpu().numpy() if taps else np.empty(0, np.float32)

        def pool(span: Span, end: int) -> Features | None:
            if not (span.taps and span.observed):
                return None
            pooled: Features = streams[end - span.observed : end].sum(0)[[taps.index(tap) for tap in span.taps]]
            return pooled

        # Cloned, because a node keeps its state, and a view would keep the whole batch alive with it.
        return [Reading(hidden[end - 1].clone(), pool(span, end)) for span, end in zip(spans, ends, strict=True)]

    @torch.inference_mode()
    def logits(self, states: Sequence[Tensor]) -> Tensor:
        return self.head(torch.stack(list(states)))

    @torch.inference_mode()
    def sample(self, draws: Sequence[Draw]) -> list[tuple[int, float]]:
        alike: dict[Sampling, list[int]] = defaultdict(list)
        for index, draw in enumerate(draws):
            alike[draw.sampling].append(index)
        results: dict[int, tuple[int, float]] = {}
        for sampling, indices in alike.items():
            for start in range(0, len(indices), _SAMPLE_ROWS):
                rows = indices[start : start + _SAMPLE_ROWS]
                logits = self.logits([draws[row].state for row in rows])
                keys = torch.tensor([draws[row].key for row in rows], device=logits.device)
                tokens, logprobs = sample(logits, keys, sampling.temperature, sampling.top_k, sampling.top_p)
                if logprobs.isnan().any():
                    raise InputError("The model's logits are NaN. Check its weights, or set model.dtype=float32.")
                results.update(zip(rows, zip(tokens.tolist(), logprobs.tolist(), strict=True), strict=True))
        return [results[index] for index in range(len(draws))]
