"""Test cases that are given as an input and its output, in the forms that contest data sets store them in."""

import base64
import json
import pickletools
import re
import zlib
from typing import Any

from branchwise.engine.data.columns.columns import Cell
from branchwise.engine.data.readers import Row, structure
from branchwise.engine.errors import InputError

Case = tuple[Any, Any]

_MAX_UNPACKED_BYTES = 2**28
_PACKED = re.compile(r"e[AFJN][A-Za-z0-9+/]{38,}={0,2}")  # zlib's header, in base64


def holds_cases(value: Any) -> bool:
    value = structure(value)
    if isinstance(value, str):
        return bool(_PACKED.fullmatch(value.strip()))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any({f"input{s}", f"output{s}"} <= first.keys() for s in ("", "s"))


def read_cases(row: Row, cell: Cell) -> list[Case]:
    """Takes a list of objects with an input and an output, or one object with a list of each."""
    value = structure(cell.value)
    if isinstance(value, str) and _PACKED.fullmatch(value.strip()):
        value = structure(_unpacked(row, cell))
    if not value:
        return []
    try:
        if isinstance(value, list):
            return [(case["input"], case["output"]) for case in value]
        inputs, outputs = (value[name] if name in value else value[f"{name}s"] for name in ("input", "output"))
        return list(zip(inputs, outputs, strict=True)) if isinstance(inputs, list) else [(inputs, outputs)]
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f'{row.where}: {cell.name} must give each input its output, as in [{{"input": "2 3", "output": "5"}}], '
            f"not {cell.value!r:.60}."
        ) from None


def as_streams(case: Case) -> list[str]:
    """Returns standard input and output. Either may be given as a list of lines."""
    sides = [
        "\n".join(map(str, side)) if isinstance(side, list) else "" if side is None else str(side) for side in case
    ]
    return [side.replace("\r\n", "\n") for side in sides]


def as_call(row: Row, case: Case) -> list[str]:
    """Returns the arguments and the result as JSON. As text, each argument is JSON on a line of its own."""
    arguments, result = case
    if isinstance(arguments, str):
        try:
            arguments, result = [json.loads(line) for line in arguments.strip().split("\n")], json.loads(result)
        except (ValueError, TypeError, RecursionError):
            raise InputError(f"{row.where}: a call's arguments and result must be JSON, not {case!r:.60}.") from None
    return [json.dumps(arguments if isinstance(arguments, list) else [arguments]), json.dumps(result)]


def _unpacked(row: Row, cell: Cell) -> str:
    """LiveCodeBench pickles a JSON text and compresses it. The text is read out, and nothing is unpickled."""
    try:
        stream = zlib.decompressobj()
        packed = stream.decompress(base64.b64decode(cell.value), _MAX_UNPACKED_BYTES)
        if stream.unconsumed_tail:
            raise ValueError(f"it is over {_MAX_UNPACKED_BYTES >> 20} MiB")
        (text,) = (value for _, value, _ in pickletools.genops(packed) if isinstance(value, str))
    except (ValueError, zlib.error) as error:
        raise InputError(f"{row.where}: {cell.name} is not one packed JSON text: {error}.") from None
    return text
