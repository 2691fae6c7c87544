"""The interface that the workloads need from a system."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from branchwise.engine.search.node import Node


class Decoded(NamedTuple):
    seconds: float
    kv_tokens: int  # KV slots held at the end


class System(Protocol):
    name: str
    setting: str  # a system may take part once for each of its settings
    weight_bits: int

    def prefill(self, prompt: list[int]) -> float:
        """Prefills the prompt that later branches start from, and returns the seconds that it took."""

    def decode(self, branches: int, tokens: int) -> Decoded:
        """Decodes `tokens` tokens on each of `branches` new branches."""


@runtime_checkable
class Peer(System, Protocol):
    def regrow(self, levels: Sequence[Sequence[Node]]) -> int:
        """Replays one search's tree, with the same prefixes and step lengths. Returns the rows computed."""
