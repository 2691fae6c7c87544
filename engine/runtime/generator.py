"""A loaded language model, as searches see it."""

from dataclasses import dataclass

from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.runtime.runtime import Runtime


@dataclass(frozen=True)
class Generator:
    name: str
    fingerprint: str  # of the weights
    runtime: Runtime
    tokenizer: Tokenizer
    context: int
    parameters: int
    layers: int
    kv_heads: tuple[int, ...]  # on each rank
    weight_bits: int
