"""The real runtime and executor, configured as for a GPU, around a model that costs nothing."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from branchwise.engine.kv import TreeCache
from branchwise.engine.kv.store import KVShape, KVStore
from branchwise.engine.models.decoder import Decoder, Stage
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.runtime.backbone import Backbone
from branchwise.engine.runtime.executor import ModelExecutor
from branchwise.engine.runtime.loader import GPU_ROWS
from branchwise.engine.runtime.runtime import Runtime
from branchwise.kernels.plan import AttentionPlan

STEP_TOKENS = 50  # on average

_PAGES = 2**19


@dataclass(frozen=True)
class NullModel:
    """A fake decoder and sampler. A hidden state is its token's position, and a token is a function of its key."""

    tokenizer: Tokenizer
    ends: range  # a solution ends at one of these positions, chosen uniformly
    device = torch.device("cpu")
    stage = Stage((0,), last=True)
    share_cores = nullcontext

    @property
    def backend(self) -> "NullModel":
        return self

    def forward(self, tokens: Tensor, plan: AttentionPlan, *_: object) -> tuple[Tensor, Sequence[Tensor]]:
        return plan.positions[:, None].float(), ()

    def sample(self, logits: Tensor, keys: Tensor, *_: object) -> tuple[Tensor, Tensor]:
        noise, positions = keys.numpy() >> 8, logits.numpy()[:, 0].astype(np.int64)
        tokens = self._letters[noise % len(self._letters)]
        tokens[noise // 64 % STEP_TOKENS == 0] = self._newline
        ending = (positions >= self.ends.start) & (noise // 4096 % np.maximum(1, self.ends.stop - positions) == 0)
        tokens[ending] = min(self.tokenizer.end_tokens)
        return torch.from_numpy(tokens), torch.from_numpy(noise % 101 / -100)

    @cached_property
    def _letters(self) -> np.ndarray[Any, Any]:
        return np.array([self.tokenizer.encode(letter)[-1] for letter in "abcdefghijklmnop"])

    @cached_property
    def _newline(self) -> int:
        return self.tokenizer.encode("\n")[-1]


def null_runtime(null_model: NullModel, scores: bool = False) -> Runtime:
    backbone = Backbone(cast(Decoder, null_model), KVStore(KVShape(1, 1, 1, torch.float32), _PAGES))
    executor = ModelExecutor(backbone, (lambda hidden: hidden[:, 0] % 3) if scores else (lambda hidden: hidden), scores)
    executor.overlaps = True
    return Runtime(executor, TreeCache(_PAGES), GPU_ROWS)
