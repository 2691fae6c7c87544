"""transformers as a peer: a generator, and a reward model that re-encodes each candidate in full."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from branchwise.engine.benchmark.config import BenchConfig, now
from branchwise.engine.benchmark.systems.base import Decoded
from branchwise.engine.models import checkpoint
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search.node import Node
from branchwise.engine.search.runtime_policy import handle_of


class HuggingFace:
    name, setting = "transformers", ""

    def __init__(self, model: ModelConfig, sampling: Sampling, config: BenchConfig) -> None:
        self._model = load_hf(model, transformers.AutoModelForCausalLM, config)
        self.weight_bits = 8 * self._model.dtype.itemsize
        renamed = "cache" in inspect.signature(self._model.forward).parameters  # it changed within transformers 5
        self._cache_keyword = "cache" if renamed else "past_key_values"
        self._options: dict[str, Any] = {"do_sample": sampling.temperature > 0, "eos_token_id": None, "pad_token_id": 0}
        if sampling.temperature:
            self._options |= {"temperature": sampling.temperature, "top_p": sampling.top_p}
            self._options["top_k"] = sampling.top_k or 0

    @torch.inference_mode()
    def prefill(self, prompt: list[int]) -> float:
        """Prefills all but the last token, which `generate` must feed itself."""
        self._prompt, self._cache = torch.tensor([prompt], device=self._model.device), transformers.DynamicCache()
        start = now()
        if len(prompt) > 1:
            self._model(self._prompt[:, :-1], logits_to_keep=1, **{self._cache_keyword: self._cache})
        return now() - start

    @torch.inference_mode()
    def decode(self, branches: int, tokens: int) -> Decoded:
        """The prompt's cache is repeated for each branch before the clock starts."""
        cache, ids = copy.deepcopy(self._cache), self._prompt.repeat(branches, 1)
        cache.batch_repeat_interleave(branches)
        start = now()
        self._generate(ids, torch.ones_like(ids), tokens, **{self._cache_keyword: cache})
        return Decoded(now() - start, branches * cache.get_seq_length())

    @torch.inference_mode()
    def regrow(self, levels: Sequence[Sequence[Node]]) -> int:
        """Resubmits each candidate's whole text, in one batch per depth that runs until its longest step ends."""
        rows = 0
        for level in levels:
            ids, mask = _padded(
                [handle_of(node.parent).branch.tokens for node in level if node.parent], self._model, "left"
            )
            self._generate(ids, mask, longest := max(len(node.tokens) for node in level))
            rows += ids.numel() + len(ids) * (longest - 1)
        return rows

    def _generate(self, ids: Tensor, mask: Tensor, tokens: int, **cache: Any) -> None:
        output = self._model.generate(ids, attention_mask=mask, max_new_tokens=tokens, **cache, **self._options)
        assert output.shape == (len(ids), ids.shape[1] + tokens)


def load_hf(model: ModelConfig, auto_class: Any, config: BenchConfig) -> Any:
    device, dtype = model.placement()
    dtype = dtype if config.peer_dtype == "same" else getattr(torch, config.peer_dtype)
    return checkpoint.read_model(model.name, auto_class, dtype=dtype).to(device)


@torch.inference_mode()
def reread(backbone: Any, texts: Sequence[Sequence[int]]) -> None:
    """Runs one pass over whole candidates. Right padding needs no mask, which lets attention take its fast path."""
    if texts:
        backbone(_padded(texts, backbone, "right")[0], use_cache=False)


def _padded(rows: Sequence[Sequence[int]], model: Any, side: str) -> tuple[Tensor, Tensor]:
    ids = pad_sequence([torch.tensor(row) for row in rows], True, -1, side).to(model.device)
    return ids.clamp_min(0), (ids >= 0).long()
