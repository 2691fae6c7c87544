"""A response and its streamed events. The whole response is what the events add up to."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, Literal

from pydantic import BaseModel
from pydantic_core import to_json

from branchwise.engine.calls import Call, dumps
from branchwise.engine.serving.messages import Logprob, Omittable, Outcome, Progress, SearchReport
from branchwise.engine.serving.protocol.errors import APIError, ErrorDetail
from branchwise.engine.serving.protocol.responses import Reply, TokenUsage, new_id
from branchwise.engine.serving.protocol.responses_api.request import ResponseRequest

Status = Literal["in_progress", "completed", "incomplete", "failed"]


class TextPart(BaseModel):
    type: Literal["output_text", "reasoning_text"]
    text: str = ""
    annotations: tuple[()] = ()
    logprobs: list[Logprob] = []


class TextItem(BaseModel):
    id: str
    type: Literal["message", "reasoning"]
    status: Status = "in_progress"
    content: list[TextPart] = []
    role: Omittable[Literal["assistant"]] = None  # of a message
    summary: Omittable[tuple[()]] = None  # of reasoning


class CallItem(BaseModel):
    id: str
    type: Literal["function_call"] = "function_call"
    status: Status = "in_progress"
    call_id: str
    name: str
    arguments: str = ""


class ResponseUsage(BaseModel):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens_details: dict[Literal["reasoning_tokens"], int]

    @classmethod
    def of(cls, usage: TokenUsage) -> "ResponseUsage":
        cached = usage.prompt_tokens_details["cached_tokens"]
        return cls(
            input_tokens=usage.prompt_tokens,
            output_tokens=usage.completion_tokens,
            total_tokens=usage.total_tokens,
            input_tokens_details={"cached_tokens": cached, "cache_write_tokens": 0},
            output_tokens_details=usage.completion_tokens_details,
        )


class ModelResponse(BaseModel):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: Status = "in_progress"
    output: list[TextItem | CallItem] = []
    error: ErrorDetail | None = None
    incomplete_details: dict[Literal["reason"], str] | None = None
    usage: ResponseUsage | None = None
    search: Omittable[SearchReport] = None
    store: Literal[False] = False
    # As the request has them.
    instructions: str | None
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool


class ResponseReply(Reply):
    def __init__(self, body: ResponseRequest, model: str) -> None:
        super().__init__("resp_")
        echoed = body.model_dump(include=ModelResponse.model_fields.keys() - {"model"})
        self._response = ModelResponse(id=self.id, created_at=self._created, model=model, **echoed)
        self._numbers = count()
        self._open: TextItem | None = None  # the last item, while text may be added to it

    def whole(self, outcomes: Sequence[Outcome]) -> ModelResponse:
        for _ in self.ending(outcomes):
            pass
        return self._response

    def progress(self, prompt: int, progress: Progress, field: str, start: int, text: str) -> Iterator[str]:
        yield from self._begin()
        if new := self._unsent(0, field, start, text):
            yield from self._write(field, new)
        else:
            yield f": {progress.model_dump_json()}\n\n"  # a comment, which keeps the connection alive

    def ending(self, outcomes: Sequence[Outcome]) -> Iterator[str]:
        response, solution = self._response, outcomes[0].solutions[0]
        status: Status = "incomplete" if solution.finish_reason == "length" else "completed"
        yield from self._begin()
        if reasoning := self._unsent(0, "reasoning", 0, solution.reasoning or ""):
            yield from self._write("reasoning", reasoning)
        if solution.text or not solution.calls:
            yield from self._write("text", self._unsent(0, "text", 0, solution.text), solution.logprobs or ())
        yield from self._close(status)
        for call in solution.calls:
            yield from self._call(call)
        response.status, response.search = status, outcomes[0].search
        response.usage = ResponseUsage.of(TokenUsage.of(outcomes))
        response.incomplete_details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        yield self._event(status, response=response)

    def failure(self, error: APIError) -> Iterator[str]:
        self._response.status = "failed"
        self._response.error = error.body.error.model_copy(
            update={"code": "invalid_prompt" if error.status == 400 else "server_error"}
        )
        yield self._event("failed", response=self._response)

    def _begin(self) -> Iterator[str]:
        if not self.has_begun:
            self.has_begun = True
            yield self._event("created", response=self._response)
            yield self._event("in_progress", response=self._response)

    def _write(self, field: str, text: str, logprobs: Sequence[Logprob] = ()) -> Iterator[str]:
        if field == "text":
            item, part = TextItem(id=new_id("msg_"), type="message", role="assistant"), TextPart(type="output_text")
        else:
            item, part = TextItem(id=new_id("rs_"), type="reasoning", summary=()), TextPart(type="reasoning_text")
        if self._open and self._open.type == item.type:
            part = self._open.content[0]
        else:
            yield from self._close("completed")
            yield self._add(item)
            self._open, item.content = item, [part]
            yield self._item_event("content_part.added", content_index=0, part=part)
        part.text += text
        part.logprobs += logprobs
        if text:
            yield self._item_event(f"{part.type}.delta", content_index=0, delta=text, logprobs=logprobs)

    def _close(self, status: Status) -> Iterator[str]:
        if item := self._open:
            (part,), item.status, self._open = item.content, status, None
            yield self._item_event(f"{part.type}.done", content_index=0, text=part.text, logprobs=part.logprobs)
            yield self._item_event("content_part.done", content_index=0, part=part)
            yield self._item_event("output_item.done", item=item)

    def _call(self, call: Call) -> Iterator[str]:
        yield self._add(item := CallItem(id=new_id("fc_"), call_id=new_id("call_"), name=call.name))
        item.arguments, item.status = dumps(call.arguments), "completed"
        yield self._item_event("function_call_arguments.delta", delta=item.arguments)
        yield self._item_event("function_call_arguments.done", name=item.name, arguments=item.arguments)
        yield self._item_event("output_item.done", item=item)

    def _add(self, item: TextItem | CallItem) -> str:
        self._response.output.append(item)
        return self._item_event("output_item.added", item=item)

    def _item_event(self, kind: str, **fields: Any) -> str:
        """Returns an event about the last item."""
        output = self._response.output
        return self._event(kind, output_index=len(output) - 1, item_id=output[-1].id, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        event = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{kind}\ndata: {to_json(event).decode()}\n\n"
