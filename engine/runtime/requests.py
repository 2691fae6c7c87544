"""The records that pass between searches, the scheduler and an executor."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.kv import Branch
from branchwise.engine.kv.offload.transfers import Load

State = Any  # a token's final hidden state and its request's features so far; opaque outside the executor
Features = NDArray[np.float32]  # [taps, width]
Taps = tuple[int, ...]  # layers to pool, counted from 1
Likeliest = Sequence[tuple[int, float]]  # tokens with their log-probabilities, the highest first
# Tokens, their log-probabilities, and the likeliest in each one's place. The last may be empty if no row asks for any.
Drawn = tuple[Sequence[int], Sequence[float], Sequence[Likeliest]]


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
    allowed: bytes = field(default=b"", compare=False)  # a bit for each token, the lowest first. Empty for all


@dataclass(frozen=True, kw_only=True)
class AdjustedSampling(MaskedSampling):
    """One token's sampling under penalties: each `seen` token's logit is lowered by `scale`, and then by its offset."""

    seen: NDArray[np.int64] = field(compare=False)
    scale: float = field(compare=False)
    offsets: NDArray[np.float32] = field(compare=False)
    top: int = field(compare=False)  # how many of the likeliest tokens to report


@dataclass(frozen=True, slots=True)
class ForwardOutput:
    """The state after some tokens, the sum over them of the tapped layers' outputs, and a reward model's log-odds."""

    state: State
    features: Features | None = None
    log_odds: float | None = None


class PoolMemory(NamedTuple):
    """The bytes that one GPU has free, and that a page of an executor's KV pool takes there."""

    gpu: int
    free: int
    page_bytes: int


class Executor(ABC):
    """Queues work on a model. The defaults suit one whose states are plain values."""

    overlaps = False  # whether the host can work during a pass, which makes placeholder tokens worth feeding

    @abstractmethod
    def forward(self, plan: "Plan") -> Sequence[State]:
        """Does the plan's copies and then its loads, stores its rows' KV, and returns the state after each chunk."""

    @abstractmethod
    def sample(
        self, states: Sequence[State], keys: Sequence[int], samplings: Sequence[Sampling]
    ) -> Callable[[], Drawn]:
        """Queues sampling of the token after each state, seeded by its key. The returned function waits for them."""

    def recover(self) -> None:  # noqa: B027
        """Resets what it keeps between passes, after a pass has failed midway."""

    def resize(self, pages: int) -> None:
        """Reallocates the KV pool, and returns all unused memory to the GPU."""
        raise NotImplementedError

    def memory(self) -> list[PoolMemory]:
        """Describes each GPU that holds a part of the KV pool."""
        raise NotImplementedError

    def keep(self, state: State) -> State:
        """Returns a copy of the state that does not keep the rest of its pass's memory alive."""
        return state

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
    likeliest: Likeliest = ()  # is set before `accept`, if its sampling has asked for any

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


@dataclass(eq=False)
class TreeUsage:
    """One tree's use of a model, in tokens. The runtime knows which tree a request belongs to by this object."""

    computed: int = 0
    cached: int = 0  # taken from the prefix cache or a duplicate request
    recomputed: int = 0
    discarded: int = 0  # fed early and rolled back
    part_of: "TreeUsage | None" = None  # for work that is counted apart from its tree's, and shares no rows with it


@dataclass(slots=True)
class Turn:
    """A tree's place in the scheduler's queue."""

    priority: int  # the lowest goes first
    computed: int = 0  # new tokens since it took this place


@dataclass(slots=True)
class CachedState:
    """A node of the state cache's trie: the state after some tokens, and the tokens that were sampled from it."""

    state: State = None
    holder: Branch | None = None  # a branch that has computed those tokens. None until the state is known
    successors: "dict[int, CachedState]" = field(default_factory=dict)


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
    """A branch with tokens to compute: a prefill or, with a `checker`, a decode that keeps adding tokens.

    It waits for a pass while `observed` is short of its branch's size. Then it samples or, with no checker, ends.
    """

    branch: Branch
    usage: TreeUsage
    turn: Turn
    taps: Taps
    observed: int  # it needs the outputs of the tokens from here on, so the prefix cache cannot supply those
    checker: StopChecker | None = None
    state: State = None  # after the last token that it has observed
    unconfirmed: tuple[State, ...] = ()  # the state before each token that was fed early
    done: "asyncio.Future[ForwardOutput]" = field(default_factory=asyncio.Future)
    shares_rows: bool = False  # a duplicate computed its last rows
    is_long: bool = False  # it is a prefill longer than a pass, or what is left of one
    cached_state: CachedState | None = None  # where its confirmed tokens lead in the state cache
    fetch: Fetch | None = None
    offload_checked: bool = False  # it has tried the offload tiers since its last eviction


@dataclass(slots=True)
class Plan:
    """The rows of one forward pass, already reserved in the cache, as chunks of one request's consecutive tokens.

    It is stored by columns, since an object for each of 512 decodes would cost more than all else in planning them.
    """

    requests: list[Request] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # the position after the chunk
    sizes: list[int] = field(default_factory=list)
    pooled: list[int] = field(default_factory=list)  # its last rows that add to its request's features
    # The chunks' tokens, end to end. A negative one is a placeholder: `~token` indexes the executor's last `sample`.
    tokens: list[int] = field(default_factory=list)
    drafts: int = 0  # so many of the last chunks are one draft each
    copies: list[tuple[int, int]] = field(default_factory=list)  # copy-on-write: source and target pages
    loads: list[Load] = field(default_factory=list)  # of offloaded pages
    duplicates: list[tuple[Request, Request]] = field(
        default_factory=list
    )  # each with the request whose rows it shares

    def __len__(self) -> int:
        return len(self.requests)

    @property
    def has_prefill(self) -> bool:
        return len(self.tokens) > len(self.requests)

    def add(self, request: Request, start: int, end: int, pooled: int) -> None:
        self.requests.append(request)
        self.ends.append(end)
        self.sizes.append(end - start)
        self.pooled.append(pooled)
        self.tokens += request.branch.between(start, end)

    def add_decodes(self, requests: list[Request]) -> None:
        """Adds the last token of each request's branch."""
        ones = [1] * len(requests)
        self.requests += requests
        self.ends += [request.observed for request in requests]
        self.sizes += ones
        self.pooled += ones
        self.tokens += [request.branch.own[-1] for request in requests]
