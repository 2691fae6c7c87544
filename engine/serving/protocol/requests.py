"""The request bodies that the gateway accepts. An unsupported parameter is rejected, never silently ignored."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from branchwise.engine.serving.config import ANY_MODEL
from branchwise.engine.serving.protocol.errors import APIError
from branchwise.engine.serving.query import Query
from branchwise.engine.serving.running_release import RunningRelease

_MAX_ITEMS = 1000  # messages or steps
_LEAST_TEMPERATURE = 1e-4
# Clients send these by default. At these values they have no effect.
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
# These have no effect at any value. LiteLLM adds the last to a reply, which then comes back as history.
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
    # The schema allows other properties, since those with no effect are accepted.
    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, json_schema_extra={"additionalProperties": True}
    )

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if not _asks_nothing(key, value)}


def _asks_nothing(key: str, value: Any) -> bool:
    if key == "logprobs":  # 0 equals False, but asks for the sampled tokens' log-probabilities
        return value is None or value is False
    if key == "tool_choice":  # there are no tools to choose from
        return value in (None, "none", "auto")
    return value is None or key in _LABELS or value == _NEUTRAL.get(key)


class Body(_Strict):
    model: str = ANY_MODEL


def refusal_of(fault: Mapping[str, Any]) -> APIError:
    """Converts one of FastAPI's validation errors to an OpenAI-style error."""
    param = ".".join(map(str, fault["loc"][1:]))[:200]
    if not param:
        return APIError(400, "The body must be a JSON object.", "invalid_json")
    if fault["type"] == "extra_forbidden":
        return APIError(400, f"The parameter {param} is not supported. Omit it.", "unsupported_parameter", param)
    code = "missing_required_parameter" if fault["type"] == "missing" else "invalid_value"
    return APIError(400, f"{param}: {fault['msg']}.", code, param)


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


def _only_item(prompt: Any) -> Any:
    return prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt


class Completion(Search):
    prompt: Annotated[str, BeforeValidator(_only_item, json_schema_input_type=str | tuple[str])]

    def _prompt(self) -> dict[str, Any]:
        return {"question": self.prompt, "raw": True, "max_tokens": self.max_tokens}


class _Part(_Strict):
    type: Literal["text"]
    text: str


def _in_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_Part], BeforeValidator(_in_parts, json_schema_input_type=str | list[_Part])]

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
