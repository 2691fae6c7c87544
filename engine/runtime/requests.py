"""The records that pass between searches, the scheduler and an executor."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.kv import Branch
from branchwise.engine.kv.offload.transfers import Load

State = Any  # a token's final hidden state and its request's features so far, which only the executor looks into
Features = NDArray[np.float32]  # [taps, width]
Taps = tuple[int, ...]  # layers to pool, counted from 1
Drawn = tuple[Sequence[int], Sequence[float]]  # tokens, and their log-probabilities
Known = dict[int, tuple[State, Branch]]  # the tokens sampled after one prefix, each with a branch that computed it


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p. Temperature 0 is greedy."""

    temperature: float = 0.7
    top_k: int | None = 40
    top_p: float = 1.0

    def __post_init__(self) -> None:
        require_positive("sampling", top_k=self.top_k)
        if not (self.temperature == 0 or 1e-4 <= self.temperature <= 100):
            raise InputError(f"sampling.temperature must be 0, or from 0.0001 to 100, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"sampling.top_p must be above 0 and at most 1, not {self.top_p}.")


@dataclass(slots=True)
class ScheduledChunk:
    """One request's rows in a forward pass, which `branch` has room for.

    A token below 0 stands for one that the host has not read yet: `~token` is its place in the last `sample`.
    A draft has a chunk of its own, which also observes the rows of the chunks before it.
    """

    branch: Branch
    start: int
    end: int
    tokens: "array[int]"
    observed: int  # of the last rows, whose tapped outputs are added to the features of `state`
    taps: Taps
    state: State
    copy: tuple[int, int] | None = None  # as in `Write`
    load: Load | None = None  # of pages that come before those rows


@dataclass(frozen=True, slots=True)
class ForwardOutput:
    """The state after some tokens, the sum over them of the tapped layers' outputs, and a reward model's verdict."""

    state: State
    features: Features | None = None
    log_odds: float | None = None


class Executor(ABC):
    """Queues work on a model. The defaults suit one whose states are plain values."""

    overlaps = False  # whether the host can work while a pass runs, which makes it worth feeding tokens unread

    @abstractmethod
    def forward(self, chunks: Sequence[ScheduledChunk]) -> Sequence[State]:
        """Makes the chunks' copies and then their loads, stores their KV, and gives the state after each."""

    @abstractmethod
    def sample(
        self, states: Sequence[State], keys: Sequence[int], samplings: Sequence[Sampling]
    ) -> Callable[[], Drawn]:
        """Draws the token after each state, with the noise that its key fixes. What it returns waits for them."""

    def recover(self) -> None:  # noqa: B027
        """Drops what it keeps between passes, after one that failed midway."""

    def keep(self, states: Sequence[State]) -> Sequence[State]:
        """The same states, without the rest of their passes' memory."""
        return states

    def export(self, states: Sequence[State], taps: Sequence[Taps]) -> Callable[[], Sequence[ForwardOutput] | None]:
        """For requests that have ended. What it returns never waits, and gives None until the outputs have arrived."""
        return lambda: [ForwardOutput(state) for state in states]


class NextAction(Enum):
    """What becomes of a request after a sampled token."""

    CONTINUE = auto()
    PAUSE = auto()  # feed the token, and return the state that children will draw from
    END = auto()  # nothing will follow, so the token is not fed


class StopChecker(Protocol):
    """Receives a request's tokens, and says when there are enough."""

    @property
    def sampling(self) -> Sampling: ...

    def next_key(self, ahead: int = 0) -> int:
        """Of the next token, or of one so many further on."""

    def accept(self, token: int, logprob: float) -> NextAction: ...


_next_priority = itertools.count().__next__


@dataclass(eq=False)
class TreeUsage:
    """One tree's use of a model. The oldest tree goes first, so that trees finish and free their pages."""

    taps: Taps = ()
    computed: int = 0
    cached: int = 0  # taken from the prefix index or from a duplicate instead
    recomputed: int = 0
    discarded: int = 0  # computed ahead of need, and then not wanted
    known: dict[bytes, Known] | None = None  # by a digest of the prefix. None: none are kept
    remembered: int = 0  # tokens in `known`
    grams: dict[bytes, int] = field(default_factory=dict)  # the token that last followed each context, for drafts
    priority: int = field(default_factory=_next_priority)
    turn_began: int = 0  # at this count of computed tokens

    def rotate_priority(self, quantum: int) -> None:
        """Goes to the back of the queue after `quantum` new tokens. Recomputed ones do not count, so a turn gains ground."""
        if self.computed - self.turn_began >= quantum:
            self.priority, self.turn_began = _next_priority(), self.computed


@dataclass(frozen=True, eq=False)
class Fetch:
    """Pages that the tiers are asked for: those from `column` of a page table, up to position `end`."""

    number: int
    keys: list[bytes]
    column: int
    end: int
    found: "Future[int]"


@dataclass(eq=False, slots=True)
class Request:
    """A branch whose computed tokens are catching up with its known ones, to which a checker may add."""

    branch: Branch
    usage: TreeUsage
    observe_from: int  # outputs are wanted from this position on, so the prefix index cannot stand in for them
    done: "asyncio.Future[ForwardOutput]"
    checker: StopChecker | None = None
    state: State = None  # after the last token that it observed
    ready: bool = False  # that is the branch's last token, so the next can be drawn
    ended: bool = False  # and waits only for its output
    follows: bool = False  # a duplicate computed its last rows
    known: Known | None = None  # what its tree has sampled before where it last drew
    fetch: Fetch | None = None
    looked: bool = False  # in the tiers, since it was last evicted
