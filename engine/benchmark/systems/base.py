"""What the workloads ask of a system."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from branchwise.engine.search.node import Node


class Decoded(NamedTuple):
    seconds: float
    kv_tokens: int  # slots of KV held at the end


class System(Protocol):
    name: str
    setting: str  # a system may take part once for each of its settings
    weight_bits: int

    def prefill(self, prompt: list[int]) -> None:
        """Computes the prompt that later branches start from."""

    def decode(self, branches: int, tokens: int) -> Decoded:
        """Adds tokens to each of so many new branches."""


class Peer(System, Protocol):
    def regrow(self, levels: Sequence[Sequence[Node]]) -> int:
        """Generates steps of the same lengths from the same prefixes as one search did. Returns the rows computed."""
