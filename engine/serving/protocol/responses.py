"""The gateway's responses. These models both build them and describe them in `/openapi.json`."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, Literal

from pydantic import BaseModel

from branchwise.engine.serving.messages import (
    Facts,
    FinishReason,
    Logprob,
    Omittable,
    Outcome,
    Progress,
    Scores,
    SearchReport,
    Solution,
)
from branchwise.engine.serving.protocol.errors import APIError
from branchwise.engine.serving.protocol.requests import Chat, Search

_DONE = "data: [DONE]\n\n"


class Status(BaseModel):
    status: Literal["alive", "ready"]


class Model(Facts):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "branchwise"
    release: str
    verifier: str
    budget: int
    max_budget: int
    task: str | None


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


class Score(Scores):
    object: Literal["score"] = "score"
    model: str
    verifier: str


class FeedbackReceipt(BaseModel):
    object: Literal["feedback"] = "feedback"
    id: str
    right_solutions: int
    wrong_solutions: int


class TokenUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: dict[Literal["reasoning_tokens"], int]

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> "TokenUsage":
        """Counts every sampled token. Those in thoughts or outside the choices are reported as reasoning tokens."""
        prompt = sum(each.search.usage.prompt_tokens for each in outcomes)
        generated = sum(each.search.usage.generated_tokens for each in outcomes)
        shown = sum(solution.text_tokens for each in outcomes for solution in each.solutions)
        return cls(
            prompt_tokens=prompt,
            completion_tokens=generated,
            total_tokens=prompt + generated,
            prompt_tokens_details={"cached_tokens": sum(each.cached_prompt_tokens for each in outcomes)},
            completion_tokens_details={"reasoning_tokens": max(0, generated - shown)},  # choices may share steps
        )


class ToolCall(BaseModel):
    index: Omittable[int] = None  # in a stream
    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class ChatLogprobs(BaseModel):
    content: list[Logprob]
    refusal: None = None


class TextLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]

    @classmethod
    def of(cls, logprobs: Sequence[Logprob]) -> "TextLogprobs":
        return cls(
            tokens=[each.token for each in logprobs],
            token_logprobs=[each.logprob for each in logprobs],
            top_logprobs=[{other.token: other.logprob for other in [*each.top_logprobs, each]} for each in logprobs],
            text_offset=[0, *accumulate(len(each.token) for each in logprobs)][:-1],
        )


class Message(BaseModel):
    role: Omittable[Literal["assistant"]] = None  # a stream has it in each choice's first chunk
    content: str | None
    refusal: None = None
    reasoning_content: Omittable[str] = None
    tool_calls: Omittable[list[ToolCall]] = None


class Choice(BaseModel):
    """A chat has a `message`, a chunk of one has a `delta`, and a text completion has `text`."""

    index: int
    message: Omittable[Message] = None
    delta: Omittable[Message] = None
    text: Omittable[str] = None
    logprobs: ChatLogprobs | TextLogprobs | None = None
    finish_reason: FinishReason | None = None
    search: Omittable[SearchReport] = None  # its own, where a request has several prompts


class Completion(BaseModel):
    id: str
    object: Literal["chat.completion", "chat.completion.chunk", "text_completion"]
    created: int
    model: str
    choices: list[Choice]
    usage: TokenUsage | None = None
    search: Omittable[SearchReport] = None
    progress: Omittable[Progress] = None


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class Reply(ABC):
    """Formats the outcomes of a request's searches, whole or as server-sent events."""

    def __init__(self, prefix: str) -> None:
        self.id, self._created = new_id(prefix), int(time.time())
        self.has_begun = False  # to stream, so that the status is sent
        self._sent = Counter[tuple[int, str]]()  # characters, by choice and field

    @abstractmethod
    def whole(self, outcomes: Sequence[Outcome]) -> BaseModel: ...

    @abstractmethod
    def progress(self, prompt: int, progress: Progress, field: str, start: int, text: str) -> Iterator[str]:
        """Takes what a `TextStream` sends, or no text."""

    @abstractmethod
    def ending(self, outcomes: Sequence[Outcome]) -> Iterator[str]:
        """Yields what has not been sent yet, and the final events."""

    @abstractmethod
    def failure(self, error: APIError) -> Iterator[str]: ...

    def _unsent(self, index: int, field: str, start: int, text: str) -> str:
        """A search that starts again on another replica repeats its text, which is sent only once."""
        new = text[self._sent[index, field] - start :]
        self._sent[index, field] += len(new)
        return new


class CompletionReply(Reply):
    def __init__(self, body: Search, model: str) -> None:
        self._body, self._chat = body, isinstance(body, Chat)
        super().__init__("chatcmpl-" if self._chat else "cmpl-")
        kind = ("chat.completion.chunk" if body.stream else "chat.completion") if self._chat else "text_completion"
        self._head: dict[str, Any] = {"id": self.id, "object": kind, "created": self._created, "model": model}
        self._begun: set[int] = set()  # the choices that have had a chunk

    def whole(self, outcomes: Sequence[Outcome]) -> Completion:
        choices = []
        for index, solution, search in self._solutions(outcomes):
            choice = self._last_choice(index, solution, solution.reasoning)
            choice.finish_reason, choice.search = solution.finish_reason, search if len(outcomes) > 1 else None
            choices.append(choice)
        return Completion(**self._head, choices=choices, usage=TokenUsage.of(outcomes), search=outcomes[0].search)

    def progress(self, prompt: int, progress: Progress, field: str, start: int, text: str) -> Iterator[str]:
        new = self._unsent(index := prompt * self._body.n, field, start, text)
        choice = self._choice(index, "", new) if field == "reasoning" else self._choice(index, new)
        yield self._chunk(choice, progress=progress)

    def ending(self, outcomes: Sequence[Outcome]) -> Iterator[str]:
        for index, solution, search in self._solutions(outcomes):
            if rest := self._unsent(index, "reasoning", 0, solution.reasoning or ""):
                yield self._chunk(self._choice(index, "", rest))
            yield self._chunk(self._last_choice(index, solution))
            last = self._choice(index, "")
            last.finish_reason = solution.finish_reason
            yield self._chunk(last, search=search)
        if self._body.stream_options.include_usage:
            yield self._chunk(usage=TokenUsage.of(outcomes))
        yield _DONE

    def failure(self, error: APIError) -> Iterator[str]:
        yield f"data: {error.body.model_dump_json()}\n\n{_DONE}"

    def _solutions(self, outcomes: Sequence[Outcome]) -> Iterator[tuple[int, Solution, SearchReport]]:
        for prompt, outcome in enumerate(outcomes):
            for index, solution in enumerate(outcome.solutions, prompt * self._body.n):
                yield index, solution, outcome.search

    def _chunk(self, *choices: Choice, **fields: Any) -> str:
        self.has_begun = True
        return f"data: {Completion(**self._head, choices=list(choices), **fields).model_dump_json()}\n\n"

    def _last_choice(self, index: int, solution: Solution, reasoning: str | None = None) -> Choice:
        """Returns the text that has not been sent yet, with the calls and the log-probabilities."""
        choice = self._choice(index, self._unsent(index, "text", 0, solution.text), reasoning)
        if solution.calls and (message := choice.message or choice.delta):
            message.content = message.content if self._body.stream else message.content or None
            message.tool_calls = [
                ToolCall(index=place if self._body.stream else None, **call.message_part(new_id("call_")))
                for place, call in enumerate(solution.calls)
            ]
        if (logprobs := solution.logprobs) is not None:
            choice.logprobs = ChatLogprobs(content=logprobs) if self._chat else TextLogprobs.of(logprobs)
        return choice

    def _choice(self, index: int, text: str, reasoning: str | None = None) -> Choice:
        if not self._chat:
            return Choice(index=index, text=text)
        message = Message(role=None if index in self._begun else "assistant", content=text, reasoning_content=reasoning)
        self._begun.add(index)
        return Choice(index=index, delta=message) if self._body.stream else Choice(index=index, message=message)
