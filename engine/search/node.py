"""One step of reasoning, and its place in a tree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Protocol

from branchwise.engine.runtime.requests import Features, Likeliest
from branchwise.engine.search.constraints import Constraints
from branchwise.engine.search.thinking import Phase, Thought, split_thought


class Stop(StrEnum):
    """Why a step ended."""

    # The solution can go on.
    SEPARATOR = "separator"
    STEP_LIMIT = "step_limit"
    # It is finished.
    ANSWER = "answer"
    END_OF_TEXT = "end_of_text"
    STOP_STRING = "stop_string"
    # It is over, and not finished.
    EMPTY = "empty"
    DEPTH_LIMIT = "depth_limit"
    LENGTH_LIMIT = "length_limit"
    BUDGET = "budget"

    @property
    def terminal(self) -> bool:
        return self not in (Stop.SEPARATOR, Stop.STEP_LIMIT)

    @property
    def finished(self) -> bool:
        return self in (Stop.ANSWER, Stop.END_OF_TEXT, Stop.STOP_STRING)


def with_stated(reply: str, stated: str) -> str:
    return f"{reply}\n{stated.lstrip()}" if stated else reply


class TokenLogprob(NamedTuple):
    token: int
    logprob: float
    likeliest: Likeliest


class Handle(Protocol):
    """What a policy keeps for a node. Nothing else looks inside it."""

    @property
    def pruned(self) -> bool: ...


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """The root holds the question as its text. Every other node holds one step. Only the tree changes a node."""

    parent: "Node | None"
    path: tuple[int, ...]  # child indices from the root
    data: bytes
    handle: Handle | None = None  # None for a step that was given, and not sampled
    tokens: tuple[int, ...] = ()
    logprob: float = 0.0  # of all its tokens
    temperature: float = 0.0  # that they were sampled at
    times: tuple[float, float] = (0.0, 0.0)  # when it was begun and when it was scored, in seconds since the epoch
    stop: Stop = Stop.SEPARATOR
    features: Features | None = None  # a sum over its tokens
    pooled: int = 0  # how many: a terminal node's last token is never fed
    score: float | None = None  # the verifier's, if it gave this node one
    soundness: float | None = None  # its second output, if it has one
    children: "list[Node]" = field(default_factory=list)  # in path order
    public: str | None = None  # on the root: `Problem.public`
    thought: Thought = field(default_factory=Thought)  # where the solution stands after it
    constraints: Constraints | None = None
    cue: "Node | None" = None  # the step in which a finished solution was made to state its answer. It is no child
    logprobs: Sequence[TokenLogprob] = ()  # of each token, if the policy was asked for them
    requested: int = 0  # children asked for so far
    # Of the whole path down to here, so that no step has to walk it.
    root: "Node" = field(init=False)
    path_tokens: int = field(init=False)
    path_logprob: float = field(init=False)
    path_pooled: int = field(init=False)
    path_features: Features | None = field(init=False)

    def __post_init__(self) -> None:
        self.root, self.path_tokens, self.path_logprob = self, len(self.tokens), self.logprob
        self.path_pooled, self.path_features = self.pooled, self.features
        if (parent := self.parent) is not None:
            self.root = parent.root
            self.path_tokens += parent.path_tokens
            self.path_logprob += parent.path_logprob
            self.path_pooled += parent.path_pooled
            if (above := parent.path_features) is not None:
                self.path_features = above if self.features is None else above + self.features

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")

    @property
    def step_score(self) -> float | None:
        """The score that is shown for this step."""
        return self.score if self.soundness is None else self.soundness

    @property
    def depth(self) -> int:
        return len(self.path)

    @property
    def terminal(self) -> bool:
        return self.stop.terminal

    @property
    def finished(self) -> bool:
        return self.stop.finished

    @property
    def pruned(self) -> bool:
        return self.handle is not None and self.handle.pruned

    @property
    def is_step(self) -> bool:
        """False for the root, and for a node that only ends the text after the last step."""
        return self.parent is not None and bool(self.text.strip())

    @property
    def response(self) -> str:
        """The solution so far."""
        return self.continuation.strip()

    @property
    def continuation(self) -> str:
        """`response` with its outer white space. Joined as bytes, since a step may end inside a character."""
        data = b"".join(node.data for node in self.lineage())
        return data[: len(data) - (self.constraints.cut if self.constraints else 0)].decode(errors="replace")

    @property
    def thinking(self) -> bool:
        """Whether it ends inside a thought."""
        return self.thought.phase is Phase.THOUGHT

    @property
    def reasoning(self) -> str | None:
        """The thought in `response`, without its tags."""
        return split_thought(self.response, self.root.thinking)[0]

    @property
    def stated(self) -> str:
        """The cue and its answer, unless that was cut off. The task reads it after `reply`, and no user sees it."""
        return self.cue.text.rstrip() if self.cue and self.cue.finished else ""

    @property
    def answered(self) -> str:
        """The text that the task reads and grades."""
        return with_stated(self.reply, self.stated)

    @property
    def reply(self) -> str:
        """The rest of `response`, which alone can give an answer."""
        return split_thought(self.response, self.root.thinking)[1]

    def lineage(self) -> "list[Node]":
        """The nodes from just below the root down to this one."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def steps(self) -> "list[Node]":
        return [node for node in self.lineage() if node.is_step]

    def walk(self) -> "Iterator[Node]":
        """This node and its descendants, pruned or not, in path order."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += reversed(node.children)
