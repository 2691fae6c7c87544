"""The body of `POST /v1/responses`, which is translated to that of a chat."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, JsonValue

from branchwise.engine.serving.protocol.requests import (
    MAX_ITEMS,
    Chat,
    Options,
    ResponseFormat,
    Schema,
    ToolOptions,
    TopLogprobs,
    Turn,
    Verbosity,
)
from branchwise.engine.serving.protocol.strict import NO_STATE, Strict, invalid

_LOGPROBS = "message.output_text.logprobs"


class _Part(BaseModel):
    type: Literal["input_text", "output_text"]
    text: str


def _in_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


_Content = Annotated[list[_Part], BeforeValidator(_in_parts, json_schema_input_type=str | list[_Part])]


# Items come back as they were sent, so their ids and statuses are passed over.
class _Message(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Call(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _Result(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


class _Other(BaseModel):
    type: Literal["reasoning", "item_reference"]


def _in_items(given: Any) -> Any:
    """An item may leave out its type, if that is a message or a reference."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        return items
    return [{"type": "message" if "role" in item else "item_reference"} | item for item in items]


class _Format(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class _Text(Strict):
    format: _Format = _Format()
    verbosity: Verbosity = "medium"


class _Reasoning(Strict):
    effort: str | None = None
    summary: JsonValue = None  # a reply has its whole thought, and no summary
    generate_summary: JsonValue = None


class ResponseRequest(Options, ToolOptions):
    input: Annotated[
        list[Annotated[_Message | _Call | _Result | _Other, Field(discriminator="type")]],
        Field(min_length=1, max_length=MAX_ITEMS),
        BeforeValidator(_in_items, json_schema_input_type=str | list[dict[str, Any]]),
    ]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    top_logprobs: TopLogprobs = 0
    include: list[Literal["steps", "tree", "reasoning.encrypted_content", "message.output_text.logprobs"]] = []

    def as_chat(self) -> Chat:
        shared = {name: getattr(self, name) for name in [*Options.model_fields, *ToolOptions.model_fields]}
        wanted = self.text.format
        schema = wanted if wanted.type == "json_schema" else None
        return Chat.model_construct(
            **shared,
            messages=self._turns(),
            max_completion_tokens=self.max_output_tokens,
            response_format=ResponseFormat(type=wanted.type, json_schema=schema),
            verbosity=self.text.verbosity,
            reasoning_effort=self.reasoning.effort,
            logprobs=_LOGPROBS in self.include or self.top_logprobs > 0,
            top_logprobs=self.top_logprobs,
            include=[part for part in self.include if part in ("steps", "tree")],
        )

    def _turns(self) -> list[Turn]:
        turns = [Turn.model_validate({"role": "system", "content": self.instructions})] if self.instructions else []
        for item in self.input:
            match item:
                case _Message():
                    turns.append(Turn.model_validate({"role": item.role, "content": _joined(item.content)}))
                case _Call():
                    if not turns or turns[-1].role != "assistant":
                        turns.append(Turn(role="assistant"))
                    function = {"name": item.name, "arguments": item.arguments}
                    turns[-1].tool_calls.append({"id": item.call_id, "function": function})
                case _Result():
                    result = {"role": "tool", "tool_call_id": item.call_id, "content": _joined(item.output)}
                    turns.append(Turn.model_validate(result))
                case _Other(type="item_reference"):
                    raise invalid("input", f"refers to a stored item. {NO_STATE.rstrip('.')}")
        return turns


def _joined(parts: list[_Part]) -> str:
    return "\n".join(part.text for part in parts)
