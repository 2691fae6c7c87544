"""A language model as searches and verifiers see it, wherever it runs. `engine/generators` has the kinds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum

from branchwise.engine.errors import InputError
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.runtime.model import LoadedModel
from branchwise.engine.runtime.requests import TreeUsage
from branchwise.engine.runtime.runtime import Runtime
from branchwise.engine.search.policy import Policy
from branchwise.engine.search.prompt import Prompt


class Capability(Enum):
    """What only some generators have. The value says what it is, and what to do without it."""

    WEIGHTS = "the model's weights and hidden states", "Leave out model.url, or choose verifier=prm or judge"
    LOGPROBS = "log-probabilities", "Choose another server, search or verifier"

    def refusal(self, needed_by: str) -> InputError:
        what, remedy = self.value
        return InputError(f"{needed_by} needs {what}, which the model's server does not give. {remedy}.")


class Generator(ABC):
    name: str
    fingerprint: str  # by which a head knows its generator
    identity: str  # changes whenever the model does
    context: int
    tokenizer: Tokenizer
    capabilities: frozenset[Capability]
    # Known only where the weights are loaded.
    runtimes: tuple[Runtime, ...] = ()
    parameters: int | None = None
    page_size: int | None = None
    kv_heads: tuple[int, ...] = ()
    weight_bits: int = 0

    def require(self, capability: Capability, needed_by: str) -> None:
        if capability not in self.capabilities:
            raise capability.refusal(needed_by)

    @property
    def model(self) -> LoadedModel:
        raise Capability.WEIGHTS.refusal("This")

    @property
    def runtime(self) -> Runtime:
        return self.model.runtime

    def clear(self) -> None:
        """Empties its cache, so that the cost of the next run is its own."""
        for runtime in self.runtimes:
            runtime.clear()

    @abstractmethod
    def open_policy(
        self, prompt: Prompt, question: str, tokens: Sequence[int], seed: bytes, taps: tuple[int, ...]
    ) -> Policy:
        """Returns the policy of one tree. `taps` are the layers whose outputs its verifier reads."""

    @abstractmethod
    async def probability_of_yes(self, tokens: Sequence[int], usage: TreeUsage) -> float:
        """Returns the probability that the reply starts with Yes, given that it starts with Yes or No."""
