"""How the generator is asked, and where its steps and solutions end."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Any

import yaml

from branchwise.engine.calls import CLOSE_CALL, OPEN_CALL, Call, Conversation, split_calls
from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.models.tokenizer import Message

MAX_STOPS, MAX_STOP_CHARACTERS = 16, 1024
_LEAST_BUDGET = 384


@dataclass(frozen=True)
class Example:
    question: str
    solution: str


@dataclass(frozen=True)
class Prompt:
    system: str | None = None
    examples: tuple[Example, ...] = ()
    step_separator: str = "\n"
    final_step: str | None = None  # a whole step that matches this regular expression ends the solution
    max_step_tokens: int = 64
    max_steps: int = 12
    max_tokens: int = 192  # of one solution, with its thought
    thinking: bool = False  # asks the chat template for a thought
    thinking_budget: int | None = None  # tokens, after which the thought is closed
    min_thinking: int = 0  # tokens, before which a thought that would close is made to go on
    thought_step_tokens: int = 0  # the least in a step inside a thought
    template_args: dict[str, Any] | None = field(default=None, hash=False)
    stop: tuple[str, ...] = ()  # a reply ends before the first of these
    ignore_eos: bool = False  # only a stop string or max_tokens ends a solution
    json_schema: dict[str, Any] | None = field(default=None, hash=False)  # that every reply follows
    instruction: str | None = None  # follows the question, in its turn
    cue: bool | None = None  # a solution that does not state its answer is made to. None: as the task has it
    calls: bool | None = None  # a question may be a `Conversation`, with tools. None: only under the task of calls

    def __post_init__(self) -> None:
        limits = {"max_step_tokens": self.max_step_tokens, "max_steps": self.max_steps, "max_tokens": self.max_tokens}
        require_positive("prompt", **limits)
        for name in ("thinking_budget", "min_thinking", "thought_step_tokens"):
            if (getattr(self, name) or 0) < 0:
                raise InputError(f"prompt.{name} must be 0 or more, not {getattr(self, name)}.")
        if self.thinking_budget is not None and self.min_thinking > self.thinking_budget:
            raise InputError("prompt.min_thinking is over prompt.thinking_budget. Lower it, or raise the budget.")
        if len(self.stop) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in self.stop):
            raise InputError(f"stop takes at most {MAX_STOPS} strings, of 1 to {MAX_STOP_CHARACTERS} characters.")
        if self.ignore_eos and self.json_schema is not None:
            raise InputError("ignore_eos would write past the end of the JSON. Leave out one of the two.")
        if not self.step_separator:
            raise InputError("prompt.step_separator is empty. Give the text that ends a step.")
        try:
            re.compile(self.final_step or "")
        except re.error as error:
            raise InputError(f"prompt.final_step is not a regular expression: {error}.") from None

    @classmethod
    @cache
    def preset(cls, name: str) -> "Prompt":
        """One of the prompts that the command line offers as `prompt=NAME`."""
        if name not in (files := _preset_files()):
            raise InputError(f"There is no prompt called {name!r}. Choose from {', '.join(sorted(files))}.")
        fields = yaml.safe_load(files[name].read_text(encoding="utf-8"))
        fields = fields.get("prompt", fields)  # a preset may have settings of other sections too
        return cls.of(fields)

    @classmethod
    def presets(cls) -> dict[str, "Prompt"]:
        return {name: cls.preset(name) for name in _preset_files()}

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Prompt":
        """Makes one from its fields, as YAML or JSON holds them."""
        examples = tuple(Example(**example) for example in fields.get("examples", ()))
        return cls(**{**fields, "examples": examples, "stop": tuple(fields.get("stop", ()))})

    @property
    def budget(self) -> int:
        """The budget of a search that sets none. It pays for two solutions of the greatest length."""
        return max(_LEAST_BUDGET, 2 * self.max_tokens)

    @property
    def ends_by_steps(self) -> bool:
        """Whether `final_step` and `max_steps` apply."""
        return not self.ignore_eos and self.json_schema is None and not self.calls

    @property
    def template_arguments(self) -> dict[str, Any]:
        return {"enable_thinking": self.thinking, **(self.template_args or {})}

    def conversation(self, question: str) -> Conversation | None:
        return Conversation.loads(question) if self.calls else None

    def tools(self, question: str) -> list[dict[str, Any]]:
        """Returns the tools that the model is shown: none, if it may call none."""
        conversation = self.conversation(question)
        return conversation.tools if conversation and conversation.may_call else []

    def split_calls(self, question: str, reply: str) -> tuple[str, list[Call]]:
        """Returns a reply's text and its calls. JSON that follows the schema is text, whatever it looks like."""
        conversation = self.conversation(question)
        if not (conversation and conversation.may_call):
            return reply, []
        may_be_json = self.json_schema is not None and conversation.tool_choice == "auto"
        is_tagged = reply.startswith(OPEN_CALL) or reply.endswith(CLOSE_CALL)
        return (reply, []) if may_be_json and not is_tagged else split_calls(reply)

    def is_constrained(self, question: str) -> bool:
        """Says whether the reply must follow a schema, or may call a tool."""
        return self.json_schema is not None or bool(self.tools(question))

    def messages(self, question: str, history: Sequence[Message] = ()) -> list[Message]:
        """`history` has a conversation's earlier turns. Its system turns take the place of this prompt's."""
        conversation = self.conversation(question)
        given = [*history, *(conversation.messages if conversation else [{"role": "user", "content": question}])]
        if self.instruction and given[-1]["role"] == "user":
            given[-1] = {"role": "user", "content": f"{given[-1]['content']}\n\n{self.instruction}"}
        system = "\n\n".join(turn["content"] for turn in given if turn["role"] == "system") or self.system
        turns = [("system", system)] if system else []
        for example in self.examples:
            turns += [("user", example.question), ("assistant", example.solution)]
        opening: list[Message] = [{"role": role, "content": content} for role, content in turns]
        return opening + [turn for turn in given if turn["role"] != "system"]


def _preset_files() -> dict[str, Traversable]:
    """`auto` is no prompt: it leaves each field to be decided."""
    files = (resources.files("branchwise.conf") / "prompt").iterdir()
    return {file.name.removesuffix(".yaml"): file for file in files if file.name != "auto.yaml"}
