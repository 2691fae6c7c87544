"""The request bodies that the gateway accepts, and the searches that they ask for."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, StringConstraints

from branchwise.engine.calls import Conversation, dumps
from branchwise.engine.models.grammar import MAX_SCHEMA_CHARACTERS, compact
from branchwise.engine.search.logit_options import LogitOptions
from branchwise.engine.search.prompt import MAX_STOP_CHARACTERS, MAX_STOPS
from branchwise.engine.serving.config import ANY_MODEL, Release
from branchwise.engine.serving.messages import Query
from branchwise.engine.serving.protocol.strict import Strict, invalid
from branchwise.engine.serving.running_release import RunningRelease

MAX_ITEMS = 1000  # messages or steps
MAX_CHOICES = 128  # in one reply: its prompts, times n
_MAX_ANSWER = 2**16  # characters
_LEAST_TEMPERATURE = 1e-4
_VERBOSITY = {"low": "Keep your reply brief.", "high": "Give a thorough, detailed reply."}

_Text = Annotated[str, StringConstraints(pattern=r"\S")]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Verbosity = Literal["low", "medium", "high"]


class Body(Strict):
    model: str = ANY_MODEL


class Scoring(Body):
    question: _Text
    steps: Annotated[list[_Text], Field(min_length=1, max_length=MAX_ITEMS)]


_Calls = list[dict[str, Any]] | dict[str, Any]


class Feedback(Body):
    id: Annotated[str, Field(max_length=200)]
    index: Annotated[int, Field(ge=0)] = 0  # of the choice
    correct: bool | None = None
    answer: _Text | int | float | _Calls | None = None

    def given(self) -> dict[str, Any]:
        if (self.correct is None) == (self.answer is None):
            raise invalid("correct", "or answer must be given, and not both")
        answer = self.answer if isinstance(self.answer, str | None) else dumps(self.answer)
        if len(answer or "") > _MAX_ANSWER:
            raise invalid("answer", f"can have at most {_MAX_ANSWER} characters")
        return {"correct": self.correct, "answer": answer}


class Schema(BaseModel, extra="forbid", strict=True):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # it always is
    body: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    def schema_to_follow(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise invalid("response_format", "needs json_schema with that type, and with no other")
        if self.type == "text":
            return None
        schema = (self.json_schema or Schema()).body
        if len(compact(schema)) > MAX_SCHEMA_CHARACTERS:
            raise invalid("response_format", f"can have a schema of at most {MAX_SCHEMA_CHARACTERS} characters")
        return schema


def _as_stops(stop: Any) -> Any:
    """Harnesses put null in the list where they know no end token."""
    return [each for each in (stop if isinstance(stop, list) else [stop]) if each not in (None, "")]


_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
_Stops = Annotated[
    list[_Stop], Field(max_length=MAX_STOPS), BeforeValidator(_as_stops, json_schema_input_type=str | list[str | None])
]


class _StreamOptions(Strict):
    include_usage: bool = False


class Options(Body):
    """The fields that every route which searches has under the same name."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # -1 and 0 are all
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    strategy: str | None = None
    budget: Annotated[int, Field(ge=1)] | None = None
    deadline: Annotated[float, Field(gt=0)] | None = None


class Search(Options):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: _Stops = []
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = None
    include: list[Literal["steps", "tree"]] = []

    def queries(self, running: RunningRelease) -> list[Query]:
        """Returns one for each prompt."""
        limits, strategies = running.release.serve, running.facts.strategies
        if self.strategy is not None and self.strategy not in strategies:
            raise invalid("strategy", f"must be one of {', '.join(strategies)}")
        if (self.deadline or 0) > limits.deadline:
            raise invalid("deadline", f"can be at most {limits.deadline:g} seconds")
        if len(prompts := self._prompts()) * self.n > MAX_CHOICES:
            raise invalid("n", f"times the number of prompts can be at most {MAX_CHOICES}")
        temperature = self.temperature
        if temperature is not None and temperature < _LEAST_TEMPERATURE:
            temperature = None if limits.keep_temperature else 0
        logits = LogitOptions(self.frequency_penalty, self.presence_penalty, self.repetition_penalty, self._top())
        shared: dict[str, Any] = {
            "strategy": self.strategy,
            "budget": self._budget(running.release),
            "reasons": self.reasoning_effort != "none" or "none" in limits.efforts,
            "temperature": temperature,
            "top_p": self.top_p or None,
            "top_k": 1 if self.top_p == 0 else self.top_k and max(0, self.top_k),
            "logits": None if logits == LogitOptions() else logits,
            "seed": self.seed,
            "n": self.n,
            "stop": self.stop,
            "ignore_eos": self.ignore_eos or None,
            "json_schema": self.response_format and self.response_format.schema_to_follow(),
            "include": self.include,
            "streams_text": self.stream and logits.top_logprobs is None,  # logprobs come with the whole text
            "recorded": limits.record,
        }
        return [Query(**prompt, **shared) for prompt in prompts]

    def _budget(self, release: Release) -> int | None:
        limits, effort = release.serve, self.reasoning_effort
        if effort not in (None, "none", *limits.efforts):
            raise invalid("reasoning_effort", f"must be one of none, {', '.join(limits.efforts)}")
        if effort and self.budget:
            raise invalid("budget", "and reasoning_effort both set the budget. Give one of them")
        if (self.budget or 0) > limits.max_budget:
            raise invalid("budget", f"can be at most {limits.max_budget} tokens")
        if effort and effort in limits.efforts:
            return max(1, min(round(release.budget * limits.efforts[effort]), limits.max_budget))
        return self.budget

    def _prompts(self) -> list[dict[str, Any]]:
        """Returns the fields of each prompt's `Query` that depend on the route."""
        raise NotImplementedError

    def _top(self) -> int | None:
        """Returns how many alternatives to report at each token, or None for no log-probabilities."""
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
    logprobs: TopLogprobs | None = None

    def _top(self) -> int | None:
        return self.logprobs

    def _prompts(self) -> list[dict[str, Any]]:
        given = (
            {"question": each} if isinstance(each, str) else {"question": "", "tokens": each} for each in self.prompt
        )
        return [{**each, "raw": True, "calls": False, "max_tokens": self.max_tokens} for each in given]


class _Part(Strict):
    type: Literal["text"]
    text: str


def _in_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Turn(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_Part], BeforeValidator(_in_parts, json_schema_input_type=str | list[_Part])] = []
    tool_calls: list[dict[str, Any]] = []
    tool_call_id: str | None = None
    type: Literal["text"] = "text"  # which lm-evaluation-harness adds

    @property
    def plain(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class ToolOptions(Strict):
    """`Conversation.of` checks what these hold."""

    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True


class Chat(Search, ToolOptions):
    messages: Annotated[list[Turn], Field(min_length=1, max_length=MAX_ITEMS)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    verbosity: Verbosity = "medium"
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def _top(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs: true")
        return self.top_logprobs if self.logprobs else None

    def _prompts(self) -> list[dict[str, Any]]:
        limit = self.max_completion_tokens
        own = {"max_tokens": limit or self.max_tokens, "most_tokens": limit and limit * self.n}
        return [self._question() | own | {"template_args": self.chat_template_kwargs}]

    def _question(self) -> dict[str, Any]:
        turns = [message.plain for message in self.messages]
        if self.verbosity in _VERBOSITY and (asked := [turn for turn in turns if turn["role"] == "user"]):
            asked[-1]["content"] += f"\n\n{_VERBOSITY[self.verbosity]}"
        offers_tools = self.tool_choice != "none" and (self.tools or self.tool_choice != "auto")
        if offers_tools or any(message.tool_calls or message.role == "tool" for message in self.messages):
            extras = (message.model_dump(include={"tool_calls", "tool_call_id"}) for message in self.messages)
            messages = [turn | extra for turn, extra in zip(turns, extras, strict=True)]
            conversation = Conversation.of(messages, self.tools, self.tool_choice, self.parallel_tool_calls)
            return {"question": conversation.dumps(), "calls": True}
        if not turns or turns[-1]["role"] != "user":
            raise invalid("messages", "must end with one of the user's, or with the result of a tool")
        return {"question": turns[-1]["content"], "history": turns[:-1], "calls": False}
