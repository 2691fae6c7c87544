"""The records that pass between the gateway and a generator worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field

from branchwise.engine.calls import Call
from branchwise.engine.search.logit_options import LogitOptions
from branchwise.engine.search.node import Stop
from branchwise.engine.search.result import Step, Usage

T = TypeVar("T")
Omittable = Annotated[T | None, Field(exclude_if=lambda value: value is None)]


@dataclass(frozen=True)
class Query:
    """One prompt to search. A field that is None takes the release's default."""

    question: str
    history: Sequence[Mapping[str, str]] = ()  # the turns before it
    raw: bool = False  # the question is the whole prompt
    tokens: Sequence[int] | None = None  # the whole prompt, in place of the question
    calls: bool | None = None  # the question is a `Conversation`
    strategy: str | None = None
    budget: int | None = None
    most_tokens: int | None = None  # a bound on the budget, over all the stages of a cascade
    max_tokens: int | None = None  # of one solution
    reasons: bool = True  # if not, there is no thought and no search
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 for all
    logits: LogitOptions | None = None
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


class Progress(BaseModel):
    steps: int
    solutions: int
    generated_tokens: int
    budget: int | None


class Alternative(BaseModel):
    token: str
    bytes: list[int]
    logprob: float


class Logprob(Alternative):
    top_logprobs: list[Alternative]


FinishReason = Literal["stop", "length", "tool_calls"]


class Solution(BaseModel):
    text: str
    reasoning: str | None
    text_tokens: int
    calls: list[Call] = []  # that follow the text
    logprobs: list[Logprob] | None = None  # of the text
    finish_reason: FinishReason
    path: tuple[int, ...]


class SearchReport(BaseModel):
    """What ran, and the fields of its `Result`. The last four are there if the request has `include`."""

    strategy: str
    budget: int | None
    seed: int
    verifier: str = ""  # the gateway adds this and the next
    release: str = ""
    deadline_reached: bool
    answer: str | None
    finished: bool
    stop: Stop
    score: float | None
    solutions: int
    consensus: float
    unscored_steps: int
    discarded_tokens: int
    usage: Usage
    stage: Omittable[str] = None
    steps: Omittable[tuple[Step, ...]] = None
    tree: Omittable[tuple[Step, ...]] = None
    path: Omittable[tuple[int, ...]] = None
    responses: Omittable[tuple[str, ...]] = None


class Outcome(BaseModel):
    solutions: list[Solution]  # the vote's winner is first
    search: SearchReport
    cached_prompt_tokens: int = 0
    record: dict[str, Any] | None = None  # a row of recorded traffic


class Scores(BaseModel):
    score: float | None
    step_scores: list[float | None]
    threshold: float
    first_error: int | None  # the index of the first step that scores under the threshold


class Facts(BaseModel):
    """What a worker has loaded for a release."""

    strategies: Mapping[str, Mapping[str, Any]]  # each one's settings
    context: int
    fingerprint: str
    page_size: int | None
    kv_heads_per_rank: Sequence[int]
