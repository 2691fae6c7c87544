"""Holds a reply to its stop strings, its JSON schema and its tools. A thought is free of them all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from branchwise.engine.calls import split_calls
from branchwise.engine.errors import InputError
from branchwise.engine.models import grammar
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.search.prompt import Prompt


@dataclass(slots=True)
class Constraints:
    """Where a reply stands. A step changes its own copy of its parent's."""

    stops: Sequence[bytes]
    matcher: grammar.Matcher | None
    may_call: bool = False  # stop strings count only before the first call, which they would destroy
    recent: bytes = b""  # the last text, in which a stop string may have begun. All of it, if it may call
    cut: int = 0  # the bytes from the start of a stop string on, once there is one

    @classmethod
    def of(cls, prompt: Prompt, tokenizer: Tokenizer, question: str = "") -> "Constraints | None":
        conversation, schema = prompt.conversation(question), prompt.json_schema
        stops = [stop.encode() for stop in prompt.stop]
        if conversation and conversation.may_call:
            if prompt.ignore_eos:
                raise InputError("ignore_eos would write past the end of a tool call. Leave it out.")
            matcher = grammar.compile_calls(conversation, schema, tokenizer)
            return cls(stops if conversation.tool_choice == "auto" else (), matcher, may_call=True)
        if schema is not None:
            matcher = grammar.compile_schema(schema, tokenizer)
        else:  # a model that may not call is apt to copy the calls that it has made
            matcher = grammar.compile_no_calls(tokenizer) if conversation and not prompt.ignore_eos else None
        return cls(stops, matcher) if stops or matcher else None

    def copy(self) -> "Constraints":
        return replace(self, matcher=self.matcher and self.matcher.deep_copy())

    def advance(self, token: int, spelling: bytes, after_thought: bool) -> None:
        if self.matcher:
            self.matcher.consume_token(token)
        if self.stops:
            text = self.recent + spelling if self.recent or not after_thought else spelling.lstrip()
            self.cut = max((len(text) - at for stop in self.stops if (at := text.find(stop)) >= 0), default=0)
            self.recent = text if self.may_call else text[-max(map(len, self.stops)) :]
            if self.cut and self.may_call:
                before = text[: -self.cut].decode(errors="replace")
                if split_calls(before)[0] != before:
                    self.stops, self.cut = (), 0
