"""Follows a solution into its thought and out of it, and holds the thought to its budget.

Budget forcing (Muennighoff et al. 2025) replaces sampled tokens, so it needs nothing of a policy but a token at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from branchwise.engine.models.tokenizer import CLOSE_THOUGHT, OPEN_THOUGHT, Tokenizer
from branchwise.engine.search.prompt import Prompt

CLOSING, _GO_ON = f"\n{CLOSE_THOUGHT}\n\n", "Wait"

_OPEN, _CLOSE = OPEN_THOUGHT.encode(), CLOSE_THOUGHT.encode()


class Phase(IntEnum):
    REPLY = 0  # after the thought, or with none
    START = 1  # the model may yet open one
    THOUGHT = 2


@dataclass(slots=True)
class Thought:
    """Where a solution stands. A step changes its own copy of its parent's."""

    phase: Phase = Phase.START
    tokens: int = 0  # in the thought
    steps: int = 0  # that began before the reply
    tail: bytes = b""  # the last text, in which a tag may have begun
    forced: tuple[int, ...] = ()  # the next tokens, whatever is sampled

    @classmethod
    def after(cls, tokens: Sequence[int], tokenizer: Tokenizer, prompt: Prompt | None = None) -> "Thought":
        """Some templates open the thought themselves. Given a `prompt`, its grammar leaves the model no choice."""
        ending = b"".join(map(tokenizer.token_bytes, tokens[-16:])).rstrip()
        if ending.endswith(_OPEN):
            return cls(Phase.THOUGHT)
        if prompt is None:
            return cls(Phase.START)
        if prompt.template_arguments["enable_thinking"] and not ending.endswith(_CLOSE):
            return cls(Phase.START, forced=tuple(tokenizer.encode_own(OPEN_THOUGHT)))
        return cls(Phase.REPLY)

    def steer(self, token: int, prompt: Prompt, tokenizer: Tokenizer) -> int:
        """Returns the token to take in place of a sampled one. Asking again before `advance` gives the same."""
        if self.phase is Phase.THOUGHT and not self.forced:
            ends = token in tokenizer.end_tokens and not prompt.ignore_eos
            if self.tokens < prompt.min_thinking and (ends or _CLOSE in self.tail + tokenizer.token_bytes(token)):
                self.forced = tuple(tokenizer.encode_more(_GO_ON))
            elif ends or (prompt.thinking_budget is not None and self.tokens >= prompt.thinking_budget):
                self.forced = tuple(tokenizer.encode_own(CLOSING))
        return self.forced[0] if self.forced else token

    def advance(self, spelling: bytes) -> None:
        """Takes a token's bytes."""
        self.forced, text = self.forced[1:], self.tail + spelling
        if self.phase is Phase.THOUGHT:
            self.tokens, self.tail = self.tokens + 1, text[1 - len(_CLOSE) :]
            if _CLOSE in text:
                self.phase = Phase.REPLY
        elif self.phase is Phase.START:
            self.tail = text.lstrip()
            if self.tail.startswith(_OPEN):
                self.phase = Phase.THOUGHT
            elif not _OPEN.startswith(self.tail):
                self.phase = Phase.REPLY


def split_thought(text: str, opened: bool) -> tuple[str | None, str]:
    """Returns a solution's thought, if it has one, and its reply. `opened` says that the prompt opened the thought."""
    if not (opened or text.lstrip().startswith(OPEN_THOUGHT)):
        return None, text
    thought, _, reply = text.partition(CLOSE_THOUGHT)
    return thought.lstrip().removeprefix(OPEN_THOUGHT).strip(), reply.strip()
