"""The search request that the gateway sends to a generator worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Query:
    """A field that is None takes the release's default."""

    question: str
    history: Sequence[Mapping[str, str]] = ()  # the turns before it
    raw: bool = False  # the question is the whole prompt
    tokens: Sequence[int] | None = None  # the whole prompt, in place of the question
    strategy: str | None = None
    budget: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 for all
    seed: int | None = None
    n: int = 1
    stop: Sequence[str] = ()
    ignore_eos: bool | None = None
    json_schema: Mapping[str, Any] | None = None
    template_args: Mapping[str, Any] | None = None
    include: Sequence[str] = ()  # "steps" and "tree"
    streams_text: bool = False  # text is wanted as soon as it is certain
    recorded: bool = False

    @property
    def text(self) -> str:
        """The start of the prompt decides its replica."""
        return "".join(turn["content"] for turn in self.history) + (str(self.tokens) if self.tokens else self.question)
