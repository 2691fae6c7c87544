"""What a search needs from a scorer, and the one scorer that needs no training."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from branchwise.engine.runtime.generator import Generator
from branchwise.engine.search.node import Node

# From the scores of a path's steps to the score of the path.
AGGREGATIONS: dict[str, Callable[[Sequence[float]], float]] = {
    "last": lambda scores: scores[-1],
    "min": min,
    "product": math.prod,
    "mean": statistics.fmean,
}


class Verifier(ABC):
    """One verifier serves any number of trees at once."""

    aggregation: str = "last"  # the rule that suits its scores
    taps: tuple[int, ...] = ()  # generator layers whose outputs it reads from `Node.features`

    @abstractmethod
    async def score(self, node: Node) -> float:
        """From 0 to 1. Called once for each node as soon as it is written, and after its parent."""

    def check(self, generator: Generator) -> None:  # noqa: B027
        """Raises `InputError` if it cannot score this generator's steps."""

    def release(self, node: Node) -> None:  # noqa: B027
        """Frees what it holds for the node and its descendants. The root is released when the search ends."""

    def cost(self, root: Node) -> tuple[int, int]:
        """The tokens that it has read for this tree, and their FLOPs."""
        return 0, 0


class Confidence(Verifier):
    """The geometric mean of the generator's own token probabilities, over the solution so far."""

    async def score(self, node: Node) -> float:
        lineage = node.lineage()
        return math.exp(sum(step.logprob for step in lineage) / sum(len(step.tokens) for step in lineage))
