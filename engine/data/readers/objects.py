"""The rows of a JSON file: objects one after another, a list of them, or one document that wraps them."""

import itertools
import json
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from branchwise.engine.data.readers.row import MAX_ROW_CHARACTERS, Layout, Row, field_name, make_row
from branchwise.engine.errors import InputError

MAX_DEPTH = 64
# Beside a list of rows, these belong to each.
_SHARED = ("task_prefix", "preamble", "instructions", "context", "passage", "table")

# A BOM stays where files were joined, old editors end with ^Z, and text from a chat comes in a code fence.
_GAP = r"(?:[\s,\ufeff\x1a]++|(?://|#|```).*+)*+"
_BETWEEN_ROWS = re.compile(_GAP)
# The second form is JSONL with a broken first line, which is better named as that than as a table with no header.
_START = re.compile(rf'{_GAP}(?:\{{|\[(?![^\W\d])|.*\n\s*\{{"\w)')


def is_json(start: str) -> bool:
    return _START.match(start) is not None


def json_rows(path: Path, file: TextIO, layout: Layout, names: Collection[str], chunk: int) -> Iterator[Row]:
    scanner = _Scanner(path, file, chunk)
    listed = scanner.peek() == "["
    values = scanner.values()
    first = list(itertools.islice(values, 2))
    inner = _unwrap(path, first[0][1], names) if len(first) == 1 and not listed else None
    layout = layout._replace(container="JSON" if listed or inner is not None else "JSONL")
    if inner is not None:
        for number, value in enumerate(inner, 1):
            yield make_row(f"{path}, row {number}", value, layout)
        return
    for number, (line, value) in enumerate(itertools.chain(first, values), 1):
        yield make_row(f"{path}, line {line}" + f" (row {number})" * listed, value, layout)


def _unwrap(path: Path, document: Any, names: Collection[str]) -> list[Any] | None:
    """The rows inside a file's only object, or None if it is a row itself."""
    if not (document and isinstance(document, dict)):
        return None
    parts = list(document.values())
    try:
        if all(isinstance(part, dict) and all(map(str.isdigit, part)) for part in parts):  # as pandas writes
            indices = dict.fromkeys(itertools.chain(*parts))
            return [{name: part.get(index) for name, part in document.items()} for index in indices]
        if names and any(field_name(key) in names for key in document):
            if all(isinstance(part, list) and not any(isinstance(cell, dict) for cell in part) for part in parts):
                return [dict(zip(document, cells, strict=True)) for cells in zip(*parts, strict=True)]
            return None
        if document.keys() - {"index"} == {"columns", "data"}:
            return [dict(zip(map(str, document["columns"]), cells, strict=True)) for cells in document["data"]]
    except (ValueError, TypeError):
        raise InputError(f"{path} holds columns of different lengths. Write one JSON object a row.") from None
    lists = [key for key, part in document.items() if isinstance(part, list) and part and isinstance(part[0], dict)]
    if len(lists) > 1:
        raise InputError(f"{path} holds several lists of rows: {', '.join(lists):.200}. Give each its own file.")
    if lists:
        shared = {key: document[key] for key in _SHARED if document.get(key)}
        return [shared | row if isinstance(row, dict) else row for row in document[lists[0]]]
    return [{"id": key, **part} for key, part in document.items()] if all(isinstance(p, dict) for p in parts) else None


class _RepeatedKeyError(Exception):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise _RepeatedKeyError(next(key for key, following in itertools.pairwise(keys) if key == following))
    return value


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        parts = (part for item in level for part in (item.values() if isinstance(item, dict) else item))
        if not (level := [part for part in parts if isinstance(part, dict | list)]):
            return False
    return True


# Not strict, to allow a raw tab or line break inside a string. NaN is how pandas spells an empty cell.
_CONSTANTS = {"NaN": None, "Infinity": math.inf, "-Infinity": -math.inf}
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object, parse_constant=_CONSTANTS.get)


class _Scanner:
    """Decodes one value at a time, so that memory does not grow with the file."""

    def __init__(self, path: Path, file: TextIO, chunk: int) -> None:
        self._path, self._file, self._chunk = path, file, chunk
        self._text, self._at, self._line = "", 0, 1

    def values(self) -> Iterator[tuple[int, Any]]:
        listed = self.peek() == "["
        self._advance(self._at + listed)
        while character := self.peek():
            if listed and character == "]":
                self._advance(self._at + 1)
                listed = self.peek() == "["  # lists that were joined
                self._advance(self._at + listed)
            else:
                yield self._line, self._value()
        if listed:
            raise InputError(f"{self._path} ends before its list is closed. It may have been cut short.")

    def peek(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._at)
            assert gap is not None
            if gap.end() < len(self._text) - 2:  # nearer the end, a comment or its mark may be only partly read
                break
            self._advance(max(self._at, self._text.rfind("\n", self._at, gap.end())))
            if len(self._text) - self._at >= MAX_ROW_CHARACTERS:
                raise InputError(f"{self._path}, line {self._line + 1} is over {MAX_ROW_CHARACTERS} characters.")
            if not self._read():
                break
        self._advance(gap.end())
        return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            cause = f"is nested over {MAX_DEPTH} levels deep"
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                too_long = cut_short and len(self._text) - self._at >= MAX_ROW_CHARACTERS
                if cut_short and not too_long and self._read():
                    continue
                cause = (
                    f"is over {MAX_ROW_CHARACTERS} characters" if too_long else f"is not JSON ({self._fault(error)})"
                )
            except _RepeatedKeyError as error:
                cause = f"has the field {error.args[0]!r:.60} twice"
            except ValueError:
                cause = "holds an enormous number"
            except RecursionError:
                pass
            else:
                if not (isinstance(value, dict) and _too_deep(value)):
                    self._advance(end)
                    return value
            raise InputError(f"{self._path}, line {self._line}: the row {cause}. Write one JSON object a row.")

    def _fault(self, error: json.JSONDecodeError) -> str:
        around = self._text[max(0, error.pos - 80) : error.pos + 1]
        fault = "a comma before a closing bracket" if re.search(r",\s*[]}]$", around) else error.msg
        line = self._line + self._text.count("\n", self._at, error.pos)
        return fault.removesuffix(" at").removesuffix(" starting") + f" on line {line}" * (line > self._line)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self) -> bool:
        held = len(self._text) - self._at
        more = self._file.read(max(self._chunk, min(held, MAX_ROW_CHARACTERS - held)))  # doubling keeps it linear
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
