"""Reads `prompt.json_schema` where it is given as text: plain JSON, or the name of a file."""

import json
from pathlib import Path
from typing import Any

from branchwise.engine.errors import InputError

_MOST_BYTES = 2**20


def read_schema(text: str) -> Any:
    given, source = text.encode(), "prompt.json_schema"
    if not text.lstrip().startswith("{"):
        try:
            with Path(source := text).expanduser().open("rb") as file:
                given = file.read(_MOST_BYTES + 1)
        except OSError as error:
            raise InputError(
                f"prompt.json_schema is not JSON, and {text:.200} cannot be read: {error.strerror}."
            ) from None
    if len(given) > _MOST_BYTES:
        raise InputError(f"{source} is larger than a JSON schema can be.")
    try:
        return json.loads(given)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}.") from None
