"""The value in one cell."""

import ast
import json
import re
import unicodedata
import warnings
from contextlib import suppress
from typing import Any

_MAX_LITERAL_CHARACTERS = 2**20  # Python's parser takes a hundred times its input in memory
_ITEM = re.compile(r"""('(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?|[\w.+-]++|\})(\s++(?=['"\w{-]))?""")


class _Arrays(ast.NodeTransformer):
    """Makes a list of `array([1, 2], dtype=int32)`, as pandas saves one that is inside an object."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        return node.args[0] if isinstance(node.func, ast.Name) and node.func.id == "array" and node.args else node


def clean_text(text: str) -> str:
    """Trimmed, with plain line ends and composed accents, and without the half surrogates that tokenizers refuse."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").strip().encode(errors="replace").decode())


def structure(value: Any) -> Any:
    """The list or object that a cell spells out, as JSON, Python or NumPy print one. Any other value is unchanged."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    if len(value) <= _MAX_LITERAL_CHARACTERS:
        # NumPy puts no commas between items, and Python would join such strings into one.
        literal = _ITEM.sub(lambda item: item[1] + "," * bool(item[2]), value.strip())
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):  # of the backslashes in LaTeX
                parsed = ast.literal_eval(_Arrays().visit(ast.parse(literal, mode="eval")))
            return parsed if isinstance(parsed, list | dict) else value
    return value
