"""The fenced blocks of a Markdown reply."""

import re
import textwrap
from typing import NamedTuple

_BLOCK = re.compile(r"(^ +)?(```+|~~~+) *([\w+#-]*)[^\n`]*\n(.*?)(?:\2|\Z)", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    text: str


def fenced_blocks(reply: str) -> list[Block]:
    """One that is never closed runs to the end. One inside a list loses the list's indentation."""
    found = _BLOCK.findall(reply)
    return [Block(language.lower(), textwrap.dedent(text) if indent else text) for indent, _, language, text in found]
