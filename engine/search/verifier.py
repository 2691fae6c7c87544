"""What a search needs from a scorer, and the one scorer that needs no training."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from branchwise.engine.search.decision import Training
from branchwise.engine.search.generator import Capability, Generator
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
    scores_steps: bool = True  # False if it scores whole solutions only
    needs_steps: bool = False  # True if it cannot score a solution that comes in one piece
    calibrated: bool = True  # False if its scores only rank, and are not the chance of being right
    needs_public: bool = False  # True if it reads `node.root.public`
    taps: tuple[int, ...] = ()  # generator layers whose outputs it reads from `Node.features`
    trained_on: frozenset[str] = frozenset()  # the families of its training problems
    threshold: float | None = None  # the step score under which a step is wrong, if that was calibrated
    trained_under: tuple[Training, ...] = ()  # the task and the prompt, of each of its trained parts

    @abstractmethod
    async def score(self, node: Node) -> float | None:
        """Returns a score from 0 to 1, or None. It is called once for each node as it is written, after its parent.

        Raising `TooLongError` leaves the node without a score, and flags the result.
        """

    def soundness(self, node: Node) -> float | None:
        """May return the chance that this step itself is right, where `score` is the chance of a right answer."""
        return None

    def check(self, generator: Generator) -> None:  # noqa: B027
        """Raises `InputError` if it cannot score this generator's steps."""

    async def admit(self, question: str, steps: Sequence[str]) -> None:  # noqa: B027
        """May raise `TooLongError` for a given solution at once, and not at the step that goes past its context."""

    def evict(self, node: Node) -> None:  # noqa: B027
        """May free what it caches for this node alone, which is not expected to get more children."""

    def release(self, node: Node) -> None:  # noqa: B027
        """Frees what it holds for the node and its descendants. The root is released when the search ends."""

    def forget(self) -> None:  # noqa: B027
        """Drops what it has cached, so that the cost of the next run is its own."""

    def cost(self, root: Node) -> tuple[int, int | None]:
        """Returns the tokens that it has read for this tree, and their FLOPs if those are known."""
        return 0, 0


def path_score(node: Node, verifier: Verifier, aggregation: str | None = None) -> float | None:
    """Returns the score of the path to `node`, by `aggregation` or else by the verifier's own rule."""
    scores = [step.step_score if aggregation else step.score for step in node.lineage()]
    given = [score for score in scores if score is not None]
    return AGGREGATIONS[aggregation or verifier.aggregation](given) if given else None


class Confidence(Verifier):
    """The geometric mean of the generator's own token probabilities, over the solution so far."""

    calibrated = False

    def check(self, generator: Generator) -> None:
        generator.require(Capability.LOGPROBS, "verifier=confidence")

    async def score(self, node: Node) -> float:
        return math.exp(node.path_logprob / node.path_tokens)
