"""A language model whose weights are loaded here."""

from dataclasses import dataclass

from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.runtime.runtime import Runtime


@dataclass(frozen=True)
class LoadedModel:
    name: str
    fingerprint: str  # a sample of the weights, by which a head knows its generator
    runtime: Runtime
    tokenizer: Tokenizer
    context: int
    parameters: int
    layers: int
    kv_heads: tuple[int, ...]  # on each rank
    weight_bits: int
    identity: str = ""  # a digest of all its files
