"""Separates a thinking model's reply from its thought."""

import re

_TAGS = "think|thinking|thought|reasoning"
_OPENING = re.compile(rf"<(?:{_TAGS})>|\[THINK\]|<\|begin_of_thought\|>")
_CLOSING = re.compile(rf"</(?:{_TAGS})>|\[/THINK\]|<\|end_of_thought\|>")


def without_thought(response: str) -> str:
    """Returns what follows the last thought, or nothing if that is unclosed. A prompt may have opened it."""
    reply = _CLOSING.split(response)[-1]
    return "" if _OPENING.search(reply) else reply
