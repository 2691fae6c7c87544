"""What writes a tree's steps. A tree knows it only by this interface, and by the handle that it gives each node."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from branchwise.engine.errors import InputError
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search.budget import Claim
from branchwise.engine.search.constraints import Constraints
from branchwise.engine.search.logit_options import LogitOptions
from branchwise.engine.search.node import Handle, Node
from branchwise.engine.search.result import Usage
from branchwise.engine.search.thinking import Thought


class Policy(ABC):
    """Serves one tree. A step must depend only on the seed, the question, its path and its sampling."""

    root: Handle  # of the prompt
    thought: Thought  # as the prompt leaves it
    constraints: Constraints | None
    masks = False  # whether it can hold a step to a grammar
    listener: Callable[[bytes], None] | None = None  # gets each token's text, for a search that writes one solution

    async def open(self) -> None:  # noqa: B027
        """Processes the prompt."""

    @abstractmethod
    async def step(self, parent: Node, index: int, sampling: Sampling, claim: Claim) -> Node:
        """Samples the child at `index`, and counts its tokens in `claim`. May raise `PrunedError`.

        With `Cued` sampling, `parent` has finished, and the child takes the place of its end token.
        """

    @abstractmethod
    def room(self, node: Node) -> int:
        """Returns the most tokens that a solution can still grow by after `node`."""

    @abstractmethod
    def evict(self, node: Node) -> None:
        """May free what it caches for this node alone."""

    @abstractmethod
    def release(self, node: Node) -> None:
        """Frees the node's subtree, whose handles are `pruned` from then on. Releasing the root ends the search."""

    @abstractmethod
    def discard(self, node: Node) -> None:
        """Releases a step that the budget turned out not to cover, and counts its work as discarded."""

    @abstractmethod
    def cost(self) -> Usage:
        """Returns the generator's share of the usage, less the generated tokens."""

    def adjust(self, options: LogitOptions) -> None:
        """Applies the options to all later steps but cues."""
        raise InputError("Penalties and logprobs need the model's logits, which its server does not give. Omit them.")

    def is_crowded(self) -> bool:
        """Returns whether more steps at a time would push others out of its cache."""
        return False

    def remember(self) -> None:  # noqa: B027
        """Starts to keep hidden states, so that a sample which repeats an earlier one costs nothing."""
