"""The request bodies that the gateway accepts. An unsupported parameter is rejected, never silently ignored."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from branchwise.engine.models.grammar import MAX_SCHEMA_CHARACTERS, compact
from branchwise.engine.search.prompt import MAX_STOP_CHARACTERS, MAX_STOPS
from branchwise.engine.serving.config import ANY_MODEL
from branchwise.engine.serving.messages import Query
from branchwise.engine.serving.protocol.errors import APIError
from branchwise.engine.serving.running_release import RunningRelease

_MAX_ITEMS = 1000  # messages or steps
MAX_CHOICES = 128  # in one reply: its prompts, times n
_MAX_ANSWER = 2**16  # characters
_LEAST_TEMPERATURE = 1e-4
# Of OpenAI, vLLM, SGLang and llama.cpp. At these values they have no effect.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(["best_of", "repetition_penalty", "repeat_penalty", "length_penalty", "typical_p", "num_beams"], 1),
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "min_p", "top_a", "min_tokens", "top_logprobs"], 0),
    **dict.fromkeys(["echo", "store", "include_obfuscation", "use_beam_search", "include_stop_str_in_output"], False),
    **dict.fromkeys(["no_stop_trim", "continue_final_message", "continuous_usage_stats", "return_token_ids"], False),
    **dict.fromkeys(["skip_special_tokens", "spaces_between_special_tokens", "add_generation_prompt"], True),
    **{name: [] for name in ("tools", "tool_calls", "functions", "annotations", "stop_token_ids", "bad_words")},
    "logit_bias": {},
    "priority": 0,
    "suffix": "",
    "modalities": ["text"],
}
# These have no effect at any value. The last ones are parts of a reply, which come back as history.
_LABELS = (
    "user",
    "metadata",
    "safety_identifier",
    "prompt_cache_key",
    "name",
    "service_tier",
    "parallel_tool_calls",
    "provider_specific_fields",
    "reasoning_content",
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


class Feedback(Body):
    id: Annotated[str, Field(max_length=200)]
    index: Annotated[int, Field(ge=0)] = 0  # of the choice
    correct: bool | None = None
    answer: Annotated[str, StringConstraints(pattern=r"\S", max_length=_MAX_ANSWER)] | int | float | None = None

    def given(self) -> dict[str, Any]:
        if (self.correct is None) == (self.answer is None):
            raise _invalid("correct", "or answer must be given, and not both")
        return {"correct": self.correct, "answer": None if self.answer is None else str(self.answer)}


class _Schema(BaseModel, extra="forbid", strict=True):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # it always is
    body: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def schema_to_follow(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise _invalid("response_format", "needs json_schema with that type, and with no other")
        if self.type == "text":
            return None
        schema = (self.json_schema or _Schema()).body
        if len(compact(schema)) > MAX_SCHEMA_CHARACTERS:
            raise _invalid("response_format", f"can have a schema of at most {MAX_SCHEMA_CHARACTERS} characters")
        return schema


def _as_stops(stop: Any) -> Any:
    """Harnesses put null in the list where they know no end token."""
    return [each for each in (stop if isinstance(stop, list) else [stop]) if each not in (None, "")]


_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
_Stops = Annotated[
    list[_Stop], Field(max_length=MAX_STOPS), BeforeValidator(_as_stops, json_schema_input_type=str | list[str | None])
]


class _StreamOptions(_Strict):
    include_usage: bool = False


class Search(Body):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # -1 and 0 are all
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: _Stops = []
    ignore_eos: bool = False
    response_format: _ResponseFormat | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    reasoning_effort: str | None = None
    strategy: str | None = None
    budget: Annotated[int, Field(ge=1)] | None = None
    deadline: Annotated[float, Field(gt=0)] | None = None
    include: list[Literal["steps", "tree"]] = []

    def queries(self, running: RunningRelease) -> list[Query]:
        """Returns one for each prompt."""
        limits, strategies = running.release.serve, running.facts.strategies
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
        if len(prompts := self._prompts()) * self.n > MAX_CHOICES:
            raise _invalid("n", f"times the number of prompts can be at most {MAX_CHOICES}")
        temperature = self.temperature
        if temperature is not None and temperature < _LEAST_TEMPERATURE:
            temperature = None if limits.keep_temperature else 0
        shared: dict[str, Any] = {
            "strategy": self.strategy,
            "budget": budget,
            "temperature": temperature,
            "top_p": self.top_p,
            "top_k": self.top_k and max(0, self.top_k),
            "seed": self.seed,
            "n": self.n,
            "stop": self.stop,
            "ignore_eos": self.ignore_eos or None,
            "json_schema": self.response_format and self.response_format.schema_to_follow(),
            "include": self.include,
            "streams_text": self.stream,
            "recorded": limits.record,
        }
        return [Query(**prompt, **shared) for prompt in prompts]

    def _prompts(self) -> list[dict[str, Any]]:
        raise NotImplementedError


def _as_prompts(prompt: Any) -> Any:
    return prompt if isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int)) else [prompt]


_Tokens = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]


class Continuation(Search):
    prompt: Annotated[
        list[str | _Tokens],
        Field(min_length=1, max_length=MAX_CHOICES),
        BeforeValidator(_as_prompts, json_schema_input_type=str | _Tokens | list[str] | list[_Tokens]),
    ]

    def _prompts(self) -> list[dict[str, Any]]:
        given = (
            {"question": each} if isinstance(each, str) else {"question": "", "tokens": each} for each in self.prompt
        )
        return [{**each, "raw": True, "max_tokens": self.max_tokens} for each in given]


class _Part(_Strict):
    type: Literal["text"]
    text: str


def _in_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_Part], BeforeValidator(_in_parts, json_schema_input_type=str | list[_Part])]
    type: Literal["text"] = "text"  # which lm-evaluation-harness adds

    @property
    def turn(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class Chat(Search):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=_MAX_ITEMS)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def _prompts(self) -> list[dict[str, Any]]:
        *history, last = (message.turn for message in self.messages)
        if last["role"] != "user":
            raise _invalid("messages", "must end with one of the user's")
        limit = self.max_completion_tokens or self.max_tokens
        arguments = self.chat_template_kwargs
        return [{"question": last["content"], "history": history, "max_tokens": limit, "template_args": arguments}]


def _invalid(param: str, rule: str) -> APIError:
    return APIError(400, f"{param} {rule}.", "invalid_value", param)
