"""What a search returns: plain data, which outlives the tree's pages."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import zip_longest
from typing import Any

from branchwise.engine.search.node import Node, Stop, with_stated


def total(counts: Sequence[int | None]) -> int | None:
    """A sum is unknown if any part of it is."""
    return None if None in counts else sum(filter(None, counts))


@dataclass(frozen=True)
class Usage:
    """A count is None if an outside server did the work, and does not report it."""

    prompt_tokens: int = 0
    cached_tokens: int | None = 0  # taken from the prefix index or from an identical sibling, and so not run
    generated_tokens: int = 0
    recomputed_tokens: int | None = 0
    scored_tokens: int = 0  # read by a separate verifier
    flops: int | None = 0  # 2 x parameters x tokens run, over both models, less cached and recomputed tokens
    discarded_tokens: int = 0  # run before they were sure to be needed, and then not. They are not in `flops` either

    def __add__(self, other: "Usage") -> "Usage":
        sums: Any = map(total, zip(astuple(self), astuple(other), strict=True))
        return Usage(*sums)


@dataclass(frozen=True)
class Step:
    path: tuple[int, ...]  # child indices from the root
    text: str
    tokens: int
    score: float | None
    stop: Stop
    pruned: bool
    cue: str = ""  # that followed a finished solution which did not state its answer, with the answer that it drew
    cue_tokens: int = 0

    @classmethod
    def of(cls, node: Node) -> "Step":
        cue = node.stated.strip(), len(node.cue.tokens) if node.cue else 0
        return cls(node.path, node.text, len(node.tokens), node.step_score, node.stop, node.pruned, *cue)


@dataclass(frozen=True)
class Result:
    """If no solution was finished, this holds the best partial path, and no answer."""

    answer: str | None
    response: str
    finished: bool
    stop: Stop
    score: float | None
    steps: tuple[Step, ...]  # of the chosen path
    solutions: int  # that voted
    responses: tuple[str, ...]  # of every finished solution that was not pruned, in path order
    unscored_steps: int  # beyond the verifier's context, and so left out of their paths' scores
    tree: tuple[Step, ...]  # every node but the root, in path order
    usage: Usage
    path: tuple[int, ...] = ()  # of the chosen node
    reasoning: str | None = None  # the chosen solution's thought, which `response` and `responses` leave out
    consensus: float = 1.0  # the answer's share of the vote, if there was one

    @property
    def answered(self) -> str:
        """`response` as the task reads it, with any cued answer."""
        return with_stated(self.response, next((step.cue for step in self.tree if step.path == self.path), ""))

    @property
    def all_answered(self) -> tuple[str, ...]:
        """`responses` as the task reads them."""
        cues = [step.cue for step in self.tree if step.stop.finished and not step.pruned]
        return tuple(with_stated(*pair) for pair in zip_longest(self.responses, cues, fillvalue=""))
