"""The roofline: this machine's decode limit, from its measured memory bandwidth and FLOP/s."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from branchwise.engine.benchmark.config import now
from branchwise.engine.runtime.executor import ModelExecutor
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.search.generator import Generator
from branchwise.kernels.backend import select


@dataclass(frozen=True)
class Machine:
    """Peak rates, each the best of many short trials."""

    bytes_per_second: float
    flops: float  # in the model's dtype, which attention uses
    weight_flops: float  # in weight matmuls. In bf16 or 8 bits on a CPU, this is the backend's own kernel at its best

    @classmethod
    def measure(cls, model: ModelConfig) -> "Machine":
        device, dtype = model.placement()
        # The streamed bytes far exceed any cache, and on a GPU take far longer than a kernel launch.
        rows, size, streamed = (384, 768, 2**29) if device.type == "cpu" else (8192, 8192, 2**32)
        backend = select(device, dtype)
        x, weight = (torch.randn(count, size).bfloat16().to(device, dtype) for count in (rows, size))
        # Many outputs, beside which rounding the rows takes no time.
        repeats = 8 if device.type == "cpu" else 1
        ours = getattr(backend, model.precision())(weight.repeat(repeats, 1), None)
        packed, stream = backend.linear(weight, None), torch.ones(streamed // 4, device=device)
        work = 2 * rows * size**2
        flops = work / min(_fastest(lambda: x @ weight.T, 40), _fastest(lambda: packed(x), 40))
        weight_flops = repeats * work / _fastest(lambda: ours(x), 40)
        return cls(streamed / _fastest(stream.sum, 8), flops, max(flops, weight_flops))

    def best(self, other: "Machine") -> "Machine":
        return Machine(*map(max, vars(self).values(), vars(other).values()))

    def limit(self, generator: Generator, config: Any, branches: int, prompt: int, new: int) -> float:
        """Returns tokens per second if memory reads and arithmetic overlapped perfectly and nothing else took time."""
        executor = generator.runtime.executor
        assert isinstance(executor, ModelExecutor)
        shape, own = executor.store.shape, new / 2
        looked_up = 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
        parameters = generator.model.parameters - looked_up
        read = parameters * generator.weight_bits / 8 + shape.bytes_per_token * (prompt + branches * own)
        attention = 4 * shape.layers * config.num_attention_heads * shape.head_dim * (prompt + own)
        arithmetic = branches * (2 * parameters / self.weight_flops + attention / self.flops)
        return branches / max(read / self.bytes_per_second, arithmetic)


def _fastest(work: Callable[[], Any], trials: int) -> float:
    def trial() -> float:
        start = now()
        work()
        return now() - start

    return min(trial() for _ in range(trials))
