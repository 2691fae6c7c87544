"""How many searches fit on a GPU, calculated from a model's config alone."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.kv.store import GIB, KVShape
from branchwise.engine.models.sizes import LayerSizes, Matrix, Sizes
from branchwise.engine.runtime.ranks.layout import ONE_PROCESS, Layout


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
    """Describes the rank that has room for the fewest pages."""

    kv_heads: int
    weight_bytes: int
    kv_bytes_per_token: int
    pool_pages: int
    search_pages: int
    unshared_pages: int


def capacity(
    config: Any,
    plan: PlanConfig,
    dtype: torch.dtype,
    layout: Layout = ONE_PROCESS,
    page_size: int = 16,
    kv_dtype: torch.dtype | None = None,
) -> Capacity:
    """Takes the model's whole config."""
    model = Sizes.of(config)
    layout.check(len(model.layers), model.kv_heads)
    kv_heads, count = -(-model.kv_heads // layout.shards), len(model.layers)
    matrix_bytes = 1 if plan.fp8 or getattr(config, "quantization_config", None) else dtype.itemsize
    # A generator's output head is a matrix of its own even where it is tied.
    generates = (config.architectures or ["ForCausalLM"])[0].endswith(("ForCausalLM", "Generation", "LMHeadModel"))

    def share(matrix: Matrix) -> float:
        """Divides attention's matrices by KV heads, and the others evenly, each expert's too."""
        return kv_heads / model.kv_heads if re.search("attn|attention", matrix.name) else 1 / layout.shards

    def layer_bytes(layer: LayerSizes) -> float:
        whole = layer.parameters - sum(matrix.parameters for matrix in layer.matrices)
        return whole * dtype.itemsize + matrix_bytes * sum(share(each) * each.parameters for each in layer.matrices)

    def stage(layers: range) -> Capacity:
        ends = model.embeddings * (layers.start == 0) + model.head * (generates and layers.stop == count)
        weights = int(ends * dtype.itemsize + sum(layer_bytes(model.layers[index]) for index in layers))
        token_bytes = KVShape(len(layers), kv_heads, model.head_dim, kv_dtype or dtype).bytes_per_token
        free = max(0, int((plan.memory_gb - plan.reserve_gb) * GIB) - weights)
        return Capacity(
            kv_heads, weights, token_bytes, free // (token_bytes * page_size), *search_pages(plan, page_size)
        )

    ranges = layout.layer_ranges(count, model.head / model.active_parameters)
    return min(map(stage, ranges), key=lambda each: (each.pool_pages, -each.weight_bytes))


def search_pages(plan: PlanConfig, page_size: int) -> tuple[int, int]:
    """Returns the peak with sharing and without, of a search whose kept paths share nothing but the prompt."""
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
