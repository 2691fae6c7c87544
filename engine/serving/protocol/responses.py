"""The gateway's responses. These models both build them and describe them in `/openapi.json`."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from branchwise.engine.serving.messages import Facts, Omittable, Outcome, Progress, Scores, SearchReport, Solution
from branchwise.engine.serving.protocol.requests import Chat, Search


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


class Message(BaseModel):
    role: Omittable[Literal["assistant"]] = None  # a stream has it in each choice's first chunk
    content: str
    refusal: None = None
    reasoning_content: Omittable[str] = None


class Choice(BaseModel):
    """A chat has a `message`, a chunk of one has a `delta`, and a text completion has `text`."""

    index: int
    message: Omittable[Message] = None
    delta: Omittable[Message] = None
    text: Omittable[str] = None
    logprobs: None = None
    finish_reason: Literal["stop", "length"] | None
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


class Reply:
    """Formats the outcomes of a request's searches as a completion, whole or in streamed chunks."""

    def __init__(self, body: Search, model: str) -> None:
        self._body, self._chat = body, isinstance(body, Chat)
        self.id = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        kind = ("chat.completion.chunk" if body.stream else "chat.completion") if self._chat else "text_completion"
        self._head: dict[str, Any] = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()  # the choices that have had a chunk
        self._sent = Counter[tuple[int, str]]()  # characters, by choice and field

    def whole(self, outcomes: Sequence[Outcome]) -> Completion:
        choices = []
        for index, solution, search in self._solutions(outcomes):
            choice = self._choice(index, solution.text, solution.reasoning)
            choice.finish_reason, choice.search = solution.finish_reason, search if len(outcomes) > 1 else None
            choices.append(choice)
        return Completion(**self._head, choices=choices, usage=TokenUsage.of(outcomes), search=outcomes[0].search)

    def progress(self, prompt: int, progress: Progress, field: str, start: int, text: str) -> Completion:
        """A search that starts again on another replica repeats its text, which is sent only once."""
        index = prompt * self._body.n
        new = text[self._sent[index, field] - start :]
        choice = self._choice(index, "", new) if field == "reasoning" else self._choice(index, new)
        return Completion(**self._head, choices=[choice], progress=progress)

    def ending(self, outcomes: Sequence[Outcome]) -> Iterator[Completion]:
        """Yields the text that has not been sent yet, and the final chunks."""
        for index, solution, search in self._solutions(outcomes):
            if rest := (solution.reasoning or "")[self._sent[index, "reasoning"] :]:
                yield Completion(**self._head, choices=[self._choice(index, "", rest)])
            yield Completion(**self._head, choices=[self._choice(index, solution.text[self._sent[index, "text"] :])])
            last = self._choice(index, "")
            last.finish_reason = solution.finish_reason
            yield Completion(**self._head, choices=[last], search=search)
        if self._body.stream_options.include_usage:
            yield Completion(**self._head, choices=[], usage=TokenUsage.of(outcomes))

    def _solutions(self, outcomes: Sequence[Outcome]) -> Iterator[tuple[int, Solution, SearchReport]]:
        for prompt, outcome in enumerate(outcomes):
            for index, solution in enumerate(outcome.solutions, prompt * self._body.n):
                yield index, solution, outcome.search

    def _choice(self, index: int, text: str, reasoning: str | None = None) -> Choice:
        message = Message(role=None if index in self._begun else "assistant", content=text, reasoning_content=reasoning)
        self._begun.add(index)
        self._sent.update({(index, "text"): len(text), (index, "reasoning"): len(reasoning or "")})
        content: dict[str, Any] = {"delta" if self._body.stream else "message": message}
        return Choice(index=index, finish_reason=None, **content if self._chat else {"text": text})
