"""The search request that the gateway sends to a generator worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Query:
    """A field that is None takes the release's default."""

    question: str
    history: Sequence[Mapping[str, str]] = ()  # the turns before it
    raw: bool = False  # the question is the whole prompt
    strategy: str | None = None
    budget: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    include: Sequence[str] = ()  # "steps" and "tree"
