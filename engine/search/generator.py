"""A language model as searches and verifiers see it, wherever it runs. `engine/generators` has the kinds."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from branchwise.engine.errors import InputError
from branchwise.engine.models.tokenizer import Message, Tokenizer
from branchwise.engine.runtime.model import LoadedModel
from branchwise.engine.runtime.requests import TreeUsage
from branchwise.engine.runtime.runtime import Runtime
from branchwise.engine.search.policy import Policy
from branchwise.engine.search.prompt import Prompt

Encoded = Sequence[Any]  # a prompt as the generator takes it: tokens, or the messages of a chat API


class Capability(Enum):
    """What only some generators have. The value says what it is, and what to do without it."""

    WEIGHTS = "the model's weights and hidden states", "Leave out model.url, or choose verifier=prm or judge"
    LOGPROBS = "log-probabilities", "Choose verifier=none or judge, and any search but deepconf"
    TOKENS = "the model's tokens", "Leave that out, or set model.api=completions"
    STEPS = "a solution's single steps", "Choose search=adaptive or best_of_n, and verifier=confidence, judge or orm"

    def refusal(self, needed_by: str) -> InputError:
        what, remedy = self.value
        return InputError(f"{needed_by} needs {what}, which the model's server does not give. {remedy}.")


class Generator(ABC):
    name: str
    fingerprint: str  # by which a head knows its generator
    identity: str  # changes whenever the model does
    context: int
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
    def tokenizer(self) -> Tokenizer:
        raise Capability.TOKENS.refusal("This")

    @property
    def runtime(self) -> Runtime:
        return self.model.runtime

    def clear(self) -> None:
        """Empties its cache, so that the cost of the next run is its own."""
        for runtime in self.runtimes:
            runtime.clear()

    def for_question(self, prompt: Prompt, question: str) -> "Generator":
        """Returns the generator that writes the replies to this question: itself, unless it cannot."""
        return self

    def compile_grammar(self, prompt: Prompt, question: str) -> None:  # noqa: B027
        """Does the slow part of `open_policy` ahead of it, so that a caller can use a thread."""

    def check_template_arguments(self, arguments: Mapping[str, Any]) -> None:  # noqa: B027
        """Refuses arguments that the chat template is known not to read."""

    @abstractmethod
    def adapt(self, prompt: Prompt) -> Prompt:
        """Returns the prompt as it applies to this generator. Refuses one that it cannot follow."""

    @abstractmethod
    def encode(self, prompt: Prompt, question: str, history: Sequence[Message], raw: bool) -> list[Any]:
        """Returns the whole prompt. A `raw` question is all of it, with no template and no examples."""

    @abstractmethod
    def open_policy(
        self, prompt: Prompt, question: str, encoded: Encoded, seed: bytes, taps: tuple[int, ...]
    ) -> Policy:
        """Returns the policy of one tree. `taps` are the layers whose outputs its verifier reads."""

    @abstractmethod
    def encode_for_verdict(self, text: str) -> Encoded:
        """Encodes a judge's request, for a reply that has no thought."""

    @abstractmethod
    async def probability_of_yes(self, encoded: Encoded, usage: TreeUsage) -> float:
        """Returns the probability that the reply starts with Yes, given that it starts with Yes or No."""
