"""How many searches fit on a GPU, calculated from a model's config alone."""

from dataclasses import dataclass
from typing import Any

import torch

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.kv.store import KVShape
from branchwise.engine.models.checkpoint import head_dim

GIB = 2**30


@dataclass(frozen=True)
class PlanConfig:
    """`conf/config.yaml` says what each field means."""

    memory_gb: float = 79.0
    reserve_gb: float = 4.0
    fp8: bool = False
    prompt_tokens: int = 512
    paths: int = 4
    children: int = 4
    depth: int = 16
    step_tokens: int = 128

    def __post_init__(self) -> None:
        require_positive("plan", **{key: x for key, x in vars(self).items() if key not in ("fp8", "reserve_gb")})
        if not 0 <= self.reserve_gb < self.memory_gb < 2**20:
            raise InputError(f"plan.reserve_gb must be from 0 to under plan.memory_gb, and that under {2**20}.")


@dataclass(frozen=True)
class Capacity:
    """Of the fullest rank, which is the first."""

    kv_heads: int
    weight_bytes: int
    kv_bytes_per_token: int
    pool_pages: int
    search_pages: int
    unshared_pages: int


def capacity(config: Any, plan: PlanConfig, dtype: torch.dtype, ranks: int = 1, page_size: int = 16) -> Capacity:
    if ranks > config.num_key_value_heads:
        raise InputError(f"tensor_parallel={ranks} is more than the model's {config.num_key_value_heads} KV heads.")
    shape = KVShape(config.num_hidden_layers, -(-config.num_key_value_heads // ranks), head_dim(config), dtype)
    fp8 = plan.fp8 or bool(getattr(config, "quantization_config", None))
    weights = projection_weights(config, shape, ranks) * (1 if fp8 else dtype.itemsize)
    # The embeddings are whole on each rank, and a generator's output head is a matrix of its own even where tied.
    generates = (config.architectures or ["ForCausalLM"])[0].endswith("ForCausalLM")
    weights += (1 + generates) * config.vocab_size * config.hidden_size * dtype.itemsize
    free = max(0, int((plan.memory_gb - plan.reserve_gb) * GIB) - weights)
    pages = free // (shape.bytes_per_token * page_size)
    return Capacity(shape.kv_heads, weights, shape.bytes_per_token, pages, *search_pages(plan, page_size))


def projection_weights(config: Any, shape: KVShape, ranks: int) -> int:
    """In one rank's layers. Norms, biases and scales are too small to count."""
    heads = shape.kv_heads * config.num_attention_heads // config.num_key_value_heads
    rows = 2 * (heads + shape.kv_heads) * shape.head_dim + 3 * -(-config.intermediate_size // ranks)
    return int(shape.layers * rows * config.hidden_size)


def search_pages(plan: PlanConfig, page_size: int) -> tuple[int, int]:
    """The peak with sharing and without, of a search whose kept paths share nothing but the prompt."""
    # Not always at the last depth: a step that starts late in a page has each sibling copy that page.
    depths = range(max(0, plan.depth - page_size), plan.depth)
    shared, unshared = zip(*(_pages_below(plan, depth, page_size) for depth in depths), strict=True)
    return max(shared), max(unshared)


def _pages_below(plan: PlanConfig, depth: int, page_size: int) -> tuple[int, int]:
    before = plan.prompt_tokens + depth * plan.step_tokens
    prompt, kept, whole = (
        plan.prompt_tokens // page_size,
        before // page_size,
        -(-(before + plan.step_tokens) // page_size),
    )
    candidates = plan.paths * plan.children
    own_last_page = plan.prompt_tokens % page_size > 0  # the root keeps it when the path that wrote on in it is pruned
    return prompt + own_last_page + plan.paths * (kept - prompt) + candidates * (whole - kept), candidates * whole
