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

State = Any  # a token's final hidden state and its request's features so far; opaque outside the executor
Features = NDArray[np.float32]  # [taps, width]
Taps = tuple[int, ...]  # layers to pool, counted from 1
Drawn = tuple[Sequence[int], Sequence[float]]  # tokens, and their log-probabilities
Known = dict[int, tuple[State, Branch]]  # the tokens sampled after one prefix, each with a branch that computed it


@dataclass(frozen=True)
class Sampling:
    """Sampling settings, applied in the order temperature, top-k, top-p. Temperature 0 is greedy."""

    temperature: float = 0.7
    top_k: int | None = 40
    top_p: float = 1.0

    def __post_init__(self) -> None:
        require_positive("sampling", top_k=self.top_k)
        if not (self.temperature == 0 or 1e-4 <= self.temperature <= 100):
            raise InputError(f"sampling.temperature must be 0, or from 0.0001 to 100, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"sampling.top_p must be above 0 and at most 1, not {self.top_p}.")


@dataclass(frozen=True)
class MaskedSampling(Sampling):
    allowed: bytes = field(default=b"", compare=False)  # a bit for each token, the lowest first


@dataclass(slots=True)
class ScheduledChunk:
    """One request's rows in a forward pass, already reserved in `branch`.

    A negative token is a placeholder for one that the host has not read yet: `~token` indexes the last `sample`.
    Each draft token has its own chunk, which also observes the rows of the chunks before it.
    """

    branch: Branch
    start: int
    end: int
    tokens: "array[int]"
    observed: int  # how many of the last rows add their tapped outputs to the features of `state`
    taps: Taps
    state: State
    copy: tuple[int, int] | None = None  # as in `Write`
    load: Load | None = None  # restores offloaded pages that precede these rows


@dataclass(frozen=True, slots=True)
class ForwardOutput:
    """The state after some tokens, the sum over them of the tapped layers' outputs, and a reward model's log-odds."""

    state: State
    features: Features | None = None
    log_odds: float | None = None


class Executor(ABC):
    """Queues work on a model. The defaults suit one whose states are plain values."""

    overlaps = False  # whether the host can work during a pass, which makes placeholder tokens worth feeding

    @abstractmethod
    def forward(self, chunks: Sequence[ScheduledChunk]) -> Sequence[State]:
        """Does the chunks' copies and then their loads, stores their KV, and returns the state after each."""

    @abstractmethod
    def sample(
        self, states: Sequence[State], keys: Sequence[int], samplings: Sequence[Sampling]
    ) -> Callable[[], Drawn]:
        """Queues sampling of the token after each state, seeded by its key. The returned function waits for them."""

    def recover(self) -> None:  # noqa: B027
        """Resets what it keeps between passes, after a pass has failed midway."""

    def keep(self, states: Sequence[State]) -> Sequence[State]:
        """Returns copies of the states that do not keep the rest of their passes' memory alive."""
        return states

    def export(self, states: Sequence[State], taps: Sequence[Taps]) -> Callable[[], Sequence[ForwardOutput] | None]:
        """Queues the outputs of ended requests. The returned function polls, and gives None until they arrive."""
        return lambda: [ForwardOutput(state) for state in states]


class NextAction(Enum):
    """What becomes of a request after a sampled token."""

    CONTINUE = auto()
    PAUSE = auto()  # feed the token, and return the state that children will draw from
    END = auto()  # the sequence is over, so the token is not fed


class StopChecker(Protocol):
    """Receives a request's sampled tokens, and decides when it stops."""

    sampling: Sampling
    steering: bool = False  # whether its tokens must pass through `next_sampling` and `steer`

    @property
    def masks(self) -> bool:
        """Whether `next_sampling` depends on the tokens so far, so that none can be drafted."""
        return False

    def next_sampling(self) -> Sampling:
        return self.sampling

    def steer(self, token: int, logprob: float) -> tuple[int, float]:
        """Returns what to take in place of a sampled token. It may be asked twice, and must then agree."""
        return token, logprob

    def next_key(self, ahead: int = 0) -> int:
        """Returns the sampling key of the next token, or of the one `ahead` tokens after it."""

    def accept(self, token: int, logprob: float) -> NextAction: ...


_next_priority = itertools.count().__next__


@dataclass(eq=False)
class TreeUsage:
    """One tree's use of a model. The oldest tree goes first, so that trees finish and free their pages."""

    taps: Taps = ()
    computed: int = 0
    cached: int = 0  # tokens taken from the prefix cache or a duplicate request
    recomputed: int = 0
    discarded: int = 0  # tokens computed speculatively and then dropped
    known: dict[bytes, Known] | None = None  # the state cache, by prefix hash. None disables it
    remembered: int = 0  # tokens in `known`
    grams: dict[bytes, int] = field(default_factory=dict)  # the token that last followed each context, for drafts
    priority: int = field(default_factory=_next_priority)
    turn_began: int = 0  # the value of `computed` when its turn began

    def rotate_priority(self, quantum: int) -> None:
        """Requeues the tree after `quantum` new tokens. Recomputed ones do not count, so each turn makes progress."""
        if self.computed - self.turn_began >= quantum:
            self.priority, self.turn_began = _next_priority(), self.computed


@dataclass(frozen=True, eq=False)
class Fetch:
    """A pending read from the offload tiers, of the pages from `column` of a page table up to position `end`."""

    number: int
    keys: list[bytes]
    column: int
    end: int
    found: "Future[int]"


@dataclass(eq=False, slots=True)
class Request:
    """A branch with tokens to compute: a prefill or, with a `checker`, a decode that keeps adding tokens."""

    branch: Branch
    usage: TreeUsage
    observe_from: int  # outputs are needed from this position on, so the prefix cache cannot supply these tokens
    done: "asyncio.Future[ForwardOutput]"
    checker: StopChecker | None = None
    state: State = None  # after the last token that it observed
    ready: bool = False  # `state` is that of the branch's last token, so the next can be sampled
    ended: bool = False  # it waits only for its output
    follows: bool = False  # a duplicate computed its last rows
    known: Known | None = None  # the state cache's entry for the prefix that it last sampled from
    fetch: Fetch | None = None
    looked: bool = False  # whether it has tried the offload tiers since its last eviction
    paced: bool = False  # it is a long prefill, or what is left of one
