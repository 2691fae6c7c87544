"""The records that pass between searches, the scheduler and an executor."""

import asyncio
import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.kv import Branch, Write
from branchwise.engine.kv.transfers import Load

State = Any  # a token's final hidden state, which only the executor looks into
Features = NDArray[np.float32]  # [taps, width]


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


@dataclass(frozen=True, slots=True)
class Draw:
    """A request for the token that follows `state`. `key` fixes its noise."""

    state: State
    sampling: Sampling
    key: int


@dataclass(frozen=True, slots=True)
class Span:
    """One job's rows in a forward pass. The last `observed` of them go into its features."""

    write: Write
    observed: int
    taps: tuple[int, ...]
    load: Load | None = None  # of pages that come before those rows


@dataclass(frozen=True, slots=True)
class Reading:
    """The state after some tokens, and the sum over them of the outputs of the tapped layers."""

    state: State
    features: Features | None


class Executor(Protocol):
    def forward(self, spans: Sequence[Span]) -> Sequence[Reading]:
        """Makes the spans' copies and then their loads, and computes and stores their KV in one pass."""

    def sample(self, draws: Sequence[Draw]) -> Sequence[tuple[int, float]]:
        """A token and its log-probability for each draw."""


class Then(Enum):
    """What becomes of a job after a sampled token."""

    CONTINUE = auto()
    PAUSE = auto()  # feed the token, and return the state that children will draw from
    END = auto()  # nothing will follow, so the token is not fed


class Writer(Protocol):
    """Receives a job's tokens, and says when there are enough."""

    @property
    def sampling(self) -> Sampling: ...

    def next_key(self) -> int: ...

    def accept(self, token: int, logprob: float) -> Then: ...


_next_ticket = itertools.count().__next__


@dataclass(eq=False)
class Account:
    """One tree's use of a model. The earliest ticket's jobs go first, so that trees finish and free their pages."""

    taps: tuple[int, ...] = ()  # layers to pool, counted from 1
    computed: int = 0
    cached: int = 0  # taken from the prefix index or from a twin instead
    recomputed: int = 0
    # Sampled tokens, by a digest of their whole prefix, with a branch that computed them. None: none are kept.
    known: dict[bytes, tuple[Reading, Branch]] | None = None
    ticket: int = field(default_factory=_next_ticket)
    turn_began: int = 0  # at this count of computed tokens

    def take_turns(self, quantum: int) -> None:
        """Takes a new ticket after `quantum` new tokens. Recomputed ones do not count, so a turn gains ground."""
        if self.computed - self.turn_began >= quantum:
            self.ticket, self.turn_began = _next_ticket(), self.computed


@dataclass(frozen=True, eq=False)
class Fetch:
    """Pages that the tiers are asked for: those from `column` of a page table, up to position `end`."""

    number: int
    keys: list[bytes]
    column: int
    end: int
    found: "Future[int]"


@dataclass(eq=False, slots=True)
class Job:
    """A branch whose computed tokens are catching up with its known ones, to which a writer may add."""

    branch: Branch
    account: Account
    observe_from: int  # outputs are wanted from this position on, so the prefix index cannot stand in for them
    done: "asyncio.Future[Reading]"
    writer: Writer | None = None
    state: State = None
    features: Features | None = None
    fetch: Fetch | None = None
    looked: bool = False  # in the tiers, since it was last evicted
