"""Decides, token by token, where a step ends and why."""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any

from branchwise.engine.models import grammar
from branchwise.engine.models.tokenizer import CLOSE_THOUGHT, Tokenizer
from branchwise.engine.runtime.requests import Likeliest, MaskedSampling, NextAction, Sampling
from branchwise.engine.search.budget import Claim
from branchwise.engine.search.constraints import Constraints
from branchwise.engine.search.node import Handle, Node, Stop
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.thinking import Phase, Thought

CUE_TOKENS = 32  # the most that a cue and its answer take

_STATED = re.compile(rb"[\w\x80-\xff].*?(?:\n|(?<=\d)\. )")  # up to a line's end, or a number's full stop
_pack, _unpack = struct.Struct(">q").pack, struct.Struct(">q").unpack  # faster than `int.to_bytes` and back
_CONTINUE = NextAction.CONTINUE  # an enum's attribute is slow to read


def seed_of(seed: int, question: str) -> bytes:
    """Returns the digest from which all of one search's randomness follows."""
    return blake2b(f"{seed}:{question}".encode()).digest()


def noise_key(stream: bytes, index: int) -> int:
    """Returns the int64 that fixes the noise of token `index` in a stream."""
    return int.from_bytes(blake2b(stream + index.to_bytes(8), digest_size=8).digest(), signed=True)


@dataclass(frozen=True)
class Prefilled(Sampling):
    """A step that starts with given text, and is sampled from there."""

    text: str = ""


@dataclass(frozen=True)
class Cued(Prefilled):
    """A step that takes the place of a solution's end token, and states its answer after a task's cue."""

    choices: tuple[str, ...] = ()  # all that the answer may be, if any are given


@dataclass(slots=True)
class StepBuilder:
    """Collects one child of `parent`. The cut falls after the whole token that completes the separator."""

    parent: Node
    prompt: Prompt
    tokenizer: Tokenizer
    sampling: Sampling
    stream: bytes
    claim: Claim
    room: int  # tokens that the solution may still grow by
    listener: Callable[[bytes], None] | None = None
    tokens: list[int] = field(default_factory=list)
    data: bytes = b""
    logprob: float = 0.0
    stop: Stop | None = None
    likeliest: Likeliest = ()
    thought: Thought = field(init=False)
    constraints: Constraints | None = field(init=False)
    steering: bool = field(init=False)  # false on the fast path, where only a separator or a limit matters
    _noise: Any = field(init=False)
    _limit: int = field(init=False)  # tokens, at which some limit ends the step
    _mark: int | None = field(init=False)  # the separator's last byte. None for a cue, which has no separator

    def __post_init__(self) -> None:
        self._noise, self._mark = blake2b(self.stream, digest_size=8), self.prompt.step_separator.encode()[-1]
        self._limit = min(self._left(), self.prompt.max_step_tokens)
        self.thought, self.constraints = self.parent.thought, self.parent.constraints and self.parent.constraints.copy()
        if isinstance(self.sampling, Cued):
            choices, self._mark = self.sampling.choices, None
            self._limit, self.thought, self.listener = min(self._left(), CUE_TOKENS), Thought(Phase.REPLY), None
            self.constraints = Constraints((), grammar.compile_choices(choices, self.tokenizer)) if choices else None
        if isinstance(self.sampling, Prefilled):
            self.thought = replace(self.thought, forced=tuple(self.tokenizer.encode_more(self.sampling.text)))
        self.steering = self._has_more_to_follow()
        if self.steering:
            self.thought = replace(self.thought)

    @property
    def left(self) -> int:
        """The most tokens that it may still take."""
        return self._limit - len(self.tokens)

    def node(self, path: tuple[int, ...], handle: Handle, started: float, **more: Any) -> Node:
        assert self.stop is not None
        if self.constraints and self.constraints.matcher:
            grammar.check(self.constraints.matcher)  # not sooner: an error in a pass would fail every search in it
        more |= {"temperature": self.sampling.temperature, "times": (started, started)}
        more |= {"thought": self.thought, "constraints": self.constraints}
        return Node(self.parent, path, self.data, handle, tuple(self.tokens), self.logprob, stop=self.stop, **more)

    def next_key(self, ahead: int = 0) -> int:
        """Returns `noise_key`, without hashing the stream again."""
        noise = self._noise.copy()
        noise.update(_pack(len(self.tokens) + ahead))
        key: int = _unpack(noise.digest())[0]
        return key

    @property
    def masks(self) -> bool:
        return bool(self.constraints and self.constraints.matcher)

    def next_sampling(self) -> Sampling:
        matcher = self.constraints and self.constraints.matcher
        if not matcher or self.thought.phase or self.thought.forced:
            return self.sampling
        allowed = matcher.compute_bitmask()
        own = self.sampling
        return own if matcher.is_error() else MaskedSampling(own.temperature, own.top_k, own.top_p, allowed)

    def steer(self, token: int, logprob: float) -> tuple[int, float]:
        """A forced token is certain."""
        taken = self.thought.steer(token, self.prompt, self.tokenizer)
        return taken, 0.0 if self.thought.forced and logprob == logprob else logprob

    def accept(self, token: int, logprob: float) -> NextAction:
        self.tokens.append(token)
        self.data += (spelling := self.tokenizer.token_bytes(token))
        self.logprob += logprob
        claim = self.claim
        claim.used += 1
        if self.steering:
            self._follow(token, spelling)
            if self.stop:
                return NextAction.END
        if self._mark is None:
            self.stop = self._stop_after_cue(token)
        elif spelling and self._mark not in spelling and len(self.tokens) < self._limit and claim.used < claim.granted:
            return _CONTINUE  # an end token spells nothing, and an optimistic claim's grant may shrink at any time
        else:
            self.stop = self._stop(token)
        if self.stop is None:
            return NextAction.CONTINUE
        return NextAction.END if self.stop.terminal else NextAction.PAUSE

    def _left(self) -> int:
        return min(self.room, self.claim.granted - self.claim.used)

    def _has_more_to_follow(self) -> bool:
        return bool(self.thought.phase or self.thought.forced or self.constraints or self.listener)

    def _follow(self, token: int, spelling: bytes) -> None:
        thought, constraints = self.thought, self.constraints
        was_thinking, forced = thought.phase is Phase.THOUGHT, thought.forced
        thought.advance(spelling)
        if was_thinking or thought.phase is Phase.THOUGHT:
            thought.steps = self.parent.depth + 1
            if constraints:
                constraints.recent = b""
        elif constraints and not forced:
            constraints.advance(token, spelling, after_thought=thought.steps > 0)
            if constraints.cut:  # what is left to cut lies in earlier steps
                own = min(constraints.cut, len(self.data))
                self.data, constraints.cut, self.stop = self.data[:-own], constraints.cut - own, Stop.STOP_STRING
        if self.listener:
            self.listener(spelling)
        self.steering = self._has_more_to_follow()

    def _stop_after_cue(self, token: int) -> Stop | None:
        assert isinstance(self.sampling, Cued)
        if token in self.tokenizer.end_tokens:
            return Stop.END_OF_TEXT
        if not self.constraints and (stated := _STATED.search(self.data, len(self.sampling.text.encode()))):
            self.data = self.data[: stated.end()]
            return Stop.ANSWER
        if self.left:
            return None
        if (end := self.data.rfind(b". ")) < 0 or len(self.tokens) < CUE_TOKENS:
            return Stop.LENGTH_LIMIT
        self.data = self.data[: end + 1]  # it has run on past its answer
        return Stop.ANSWER

    def _stop(self, token: int) -> Stop | None:
        prompt, data, thought = self.prompt, self.data.lstrip(), self.thought
        if token in self.tokenizer.end_tokens and not prompt.ignore_eos:
            return Stop.END_OF_TEXT if data or self.parent.response else Stop.EMPTY
        separator, thinking = prompt.step_separator.encode(), thought.phase is Phase.THOUGHT
        if thinking:  # short paragraphs are joined, so that a long thought has few steps
            recent = data[1 - len(separator) - len(self.tokenizer.token_bytes(token)) :]
            separated, reply = len(self.tokens) >= prompt.thought_step_tokens and separator in recent, b""
        elif thought.steps > self.parent.depth:  # the thought has closed in this step
            reply = data.rpartition(CLOSE_THOUGHT.encode())[2]
            separated = separator in reply
        else:  # a separator counts only after some text, so that no step is empty
            separated, reply = data.find(separator, 1) > 0, data
        final = separated and reply and prompt.ends_by_steps and prompt.final_step
        if final and re.search(final, reply.decode(errors="replace")):
            return Stop.ANSWER
        if len(self.tokens) == self.room:
            return Stop.LENGTH_LIMIT
        if self.claim.used >= self.claim.granted:
            return Stop.BUDGET
        if not separated and len(self.tokens) < prompt.max_step_tokens:
            return None
        if not (data or thinking) and prompt.ends_by_steps:
            return Stop.EMPTY
        if not thinking and self.parent.depth + 1 - thought.steps == prompt.max_steps and prompt.ends_by_steps:
            return Stop.DEPTH_LIMIT
        return Stop.SEPARATOR if separated else Stop.STEP_LIMIT
