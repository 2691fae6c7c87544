"""The bodies that the gateway takes. A parameter that it would not honour is refused, never dropped."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_validator
from pydantic_core import from_json

from branchwise.engine.serving.config import ANY_MODEL
from branchwise.engine.serving.protocol.errors import APIError
from branchwise.engine.serving.query import Query
from branchwise.engine.serving.running_release import RunningRelease

_MAX_ITEMS = 1000  # messages or steps
_LEAST_TEMPERATURE = 1e-4
# Clients send these of their own accord. At these values they ask for nothing.
_NEUTRAL: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "echo": False,
    "store": False,
    "stop": [],
    "tools": [],
    "tool_calls": [],
    "annotations": [],
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "include_obfuscation": False,
}
# At any value, these change no answer. LiteLLM puts the last on a reply, which then comes back as history.
_LABELS = (
    "user",
    "metadata",
    "safety_identifier",
    "prompt_cache_key",
    "name",
    "service_tier",
    "parallel_tool_calls",
    "provider_specific_fields",
)

_Text = Annotated[str, StringConstraints(pattern=r"\S")]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if not _asks_nothing(key, value)}


def _asks_nothing(key: str, value: Any) -> bool:
    if key == "logprobs":  # 0 equals False, and asks for those of the sampled tokens
        return value is None or value is False
    if key == "tool_choice":  # there are no tools to choose from
        return value in (None, "none", "auto")
    return value is None or key in _LABELS or value == _NEUTRAL.get(key)


class Body(_Strict):
    model: str = ANY_MODEL

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate(from_json(data))
        except ValidationError as error:
            fault = error.errors()[0]
        except ValueError as error:
            raise APIError(400, f"The body is not valid JSON: {error}.", "invalid_json") from None
        param = ".".join(map(str, fault["loc"]))[:200]
        if not param:
            raise APIError(400, "The body must be a JSON object.", "invalid_json")
        if fault["type"] == "extra_forbidden":
            raise APIError(400, f"The parameter {param} is not supported. Omit it.", "unsupported_parameter", param)
        code = "missing_required_parameter" if fault["type"] == "missing" else "invalid_value"
        raise APIError(400, f"{param}: {fault['msg']}.", code, param)


class Scoring(Body):
    question: _Text
    steps: Annotated[list[_Text], Field(min_length=1, max_length=_MAX_ITEMS)]


class _StreamOptions(_Strict):
    include_usage: bool = False


class Search(Body):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    reasoning_effort: str | None = None
    strategy: str | None = None
    budget: Annotated[int, Field(ge=1)] | None = None
    deadline: Annotated[float, Field(gt=0)] | None = None
    include: list[Literal["steps", "tree"]] = []

    def query(self, running: RunningRelease) -> Query:
        limits, strategies = running.release.serve, running.facts["strategies"]
        if self.strategy is not None and self.strategy not in strategies:
            raise _invalid("strategy", f"must be one of {', '.join(strategies)}")
        if self.reasoning_effort is not None and self.reasoning_effort not in limits.efforts:
            raise _invalid("reasoning_effort", f"must be one of {', '.join(limits.efforts)}")
        if self.reasoning_effort and self.budget:
            raise _invalid("budget", "and reasoning_effort both set the budget. Give one of them")
        if (self.budget or 0) > limits.max_budget:
            raise _invalid("budget", f"can be at most {limits.max_budget} tokens")
        if (self.deadline or 0) > limits.deadline:
            raise _invalid("deadline", f"can be at most {limits.deadline:g} seconds")
        budget = self.budget
        if self.reasoning_effort:
            budget = max(
                1, min(round(running.release.budget * limits.efforts[self.reasoning_effort]), limits.max_budget)
            )
        return Query(
            **self._prompt(),
            strategy=self.strategy,
            budget=budget,
            temperature=0 if self.temperature and self.temperature < _LEAST_TEMPERATURE else self.temperature,
            top_p=self.top_p,
            seed=self.seed,
            include=self.include,
        )

    def _prompt(self) -> dict[str, Any]:
        raise NotImplementedError


class Completion(Search):
    prompt: str

    @model_validator(mode="before")
    @classmethod
    def _with_one_prompt(cls, fields: Any) -> Any:
        batch = fields.get("prompt") if isinstance(fields, dict) else None
        return {**fields, "prompt": batch[0]} if isinstance(batch, list) and len(batch) == 1 else fields

    def _prompt(self) -> dict[str, Any]:
        return {"question": self.prompt, "raw": True, "max_tokens": self.max_tokens}


class _Part(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[_Part]

    @model_validator(mode="before")
    @classmethod
    def _in_parts(cls, fields: Any) -> Any:
        text = fields.get("content") if isinstance(fields, dict) else None
        return {**fields, "content": [{"type": "text", "text": text}]} if isinstance(text, str) else fields

    @property
    def turn(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class Chat(Search):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=_MAX_ITEMS)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None

    def _prompt(self) -> dict[str, Any]:
        *history, last = (message.turn for message in self.messages)
        if last["role"] != "user":
            raise _invalid("messages", "must end with one of the user's")
        limit = self.max_completion_tokens or self.max_tokens
        return {"question": last["content"], "history": history, "max_tokens": limit}


def _invalid(param: str, rule: str) -> APIError:
    return APIError(400, f"{param} {rule}.", "invalid_value", param)
