"""Separates a thinking model's reply from its thought."""

import re

_TAGS = "think|thinking|thought|reasoning"
_OPENING = re.compile(rf"(?i)[<\[◁](?:{_TAGS})[>\]▷]|<\|begin_of_thought\|>|<\|channel\|>analysis")
_CLOSING = re.compile(rf"(?i)[<\[◁]/(?:{_TAGS})[>\]▷]|<\|end_of_thought\|>|<\|channel\|>final<\|message\|>")


def without_thought(response: str) -> str:
    """Returns what follows the last thought, or nothing if that is unclosed. A prompt may have opened it."""
    reply = _CLOSING.split(response)[-1]
    return "" if _OPENING.search(reply) else reply
