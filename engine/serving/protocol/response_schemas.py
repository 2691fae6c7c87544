"""The response schemas in `/openapi.json`. A test validates real responses against them."""

from typing import Any, Literal

from pydantic import BaseModel

from branchwise.engine.search.node import Stop


class Step(BaseModel):
    path: list[int]
    text: str
    tokens: int
    score: float | None
    stop: Stop
    pruned: bool
    cue: str
    cue_tokens: int


class SearchReport(BaseModel):
    strategy: str
    budget: int
    seed: int
    verifier: str
    release: str
    deadline_reached: bool
    answer: str | None
    finished: bool
    stop: Stop
    score: float | None
    solutions: int
    unscored_steps: int
    discarded_tokens: int
    usage: dict[str, int | None]
    stage: str | None = None
    steps: list[Step] | None = None
    tree: list[Step] | None = None
    path: list[int] | None = None
    responses: list[str] | None = None


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: dict[Literal["reasoning_tokens"], int]


class _Completion(BaseModel):
    id: str
    created: int
    model: str
    usage: Usage
    search: SearchReport


class _Choice(BaseModel):
    index: int
    logprobs: None
    finish_reason: Literal["stop", "length"]


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str
    refusal: None
    reasoning_content: str | None = None


class ChatChoice(_Choice):
    message: AssistantMessage


class ChatCompletion(_Completion):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class TextChoice(_Choice):
    text: str
    search: SearchReport | None = None  # its own, where a request has several prompts


class TextCompletion(_Completion):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class Score(BaseModel):
    object: Literal["score"]
    model: str
    verifier: str
    score: float | None
    step_scores: list[float | None]
    threshold: float
    first_error: int | None  # the index of the first step that scores under the threshold


class Feedback(BaseModel):
    object: Literal["feedback"]
    id: str
    right_solutions: int
    wrong_solutions: int


class Model(BaseModel, extra="allow"):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    release: str
    verifier: str
    budget: int
    max_budget: int
    task: str | None
    context: int
    strategies: dict[str, dict[str, Any]]


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[Model]


class Status(BaseModel):
    status: Literal["alive", "ready"]


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: ErrorDetail
