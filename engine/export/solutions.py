"""A graded solution as chat messages, and how to read those of a search tree."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

from branchwise.engine.calls import Call, Json
from branchwise.engine.models.tokenizer import CLOSE_THOUGHT, OPEN_THOUGHT, Message
from branchwise.engine.search.node import Stop, with_stated
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.thinking import CLOSING, split_thought
from branchwise.engine.verifiers.labels.reading import tree_verdicts

_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Solution(NamedTuple):
    request: Json  # the columns that its row shares with the other solutions to the same prompt
    message: Json  # the assistant's
    correct: bool
    chosen: bool = False  # by its search
    score: float = 0.0


def request_of(prompt: Prompt, question: str, history: Sequence[Message] = ()) -> Json:
    """Returns all that the chat template was given, under the names of TRL's columns."""
    messages = [
        {**turn, "tool_calls": [call | _tool_call(Call.of(call)) for call in turn["tool_calls"]]}
        if "tool_calls" in turn
        else turn
        for turn in prompt.messages(question, history)
    ]
    return {"prompt": messages, "tools": prompt.tools(question), "chat_template_kwargs": prompt.template_arguments}


def message_of(prompt: Prompt, question: str, text: str, cue: str, stopped: bool = False) -> Json | None:
    """Returns a finished solution as the assistant's turn, or None if it has no reply to learn from.

    It was graded with the answer that its `cue` drew out, so it ends with that.
    `stopped` says that it ended at a stop string, which its text still has.
    """
    thought, reply = split_thought(text.strip(), CLOSE_THOUGHT in text)
    if stopped:
        reply += text[len(text.rstrip()) :]  # a stop string may end in white space
        if not (cuts := [reply.index(stop) for stop in prompt.stop if stop in reply]):
            return None
        reply = reply[: min(cuts)].rstrip()
    content, calls = prompt.split_calls(question, with_stated(reply, cue.strip()).strip())
    if not (content or calls):
        return None
    # A thought stays in the content, as the model wrote it: a template drops a field that it does not know.
    message: Json = {
        "role": "assistant",
        "content": f"{OPEN_THOUGHT}\n{thought}{CLOSING}{content}" if thought else content,
    }
    return message | ({"tool_calls": list(map(_tool_call, calls))} if calls else {})


def tree_solutions(tree: Mapping[str, Any], prompt: Prompt, chosen: Collection[Sequence[int]]) -> Iterator[Solution]:
    """Yields the finished solutions that have a verdict."""
    nodes, question = {tuple(node["path"]): node for node in tree["nodes"]}, tree["question"]
    request = request_of(prompt, question, tree.get("history", ()))
    for end, correct in tree_verdicts(tree).items():
        path = [nodes[end[:depth]] for depth in range(1, len(end) + 1)]
        texts, scores = [node["text"] for node in path], [node["score"] for node in path if node["score"] is not None]
        if any(left.endswith(_BROKEN) and right.startswith(_BROKEN) for left, right in pairwise(texts)):
            continue  # a step ended inside a character, which the stored texts have lost
        cue, stopped = nodes[end].get("cue") or "", nodes[end]["stop"] == Stop.STOP_STRING
        if message := message_of(prompt, question, "".join(texts), cue, stopped):
            yield Solution(request, message, correct, list(end) in chosen, fmean(scores or [0]))


def _tool_call(call: Call) -> Json:
    """Chat templates take the arguments as an object, where OpenAI's API has a string."""
    return {"type": "function", "function": call._asdict()}
