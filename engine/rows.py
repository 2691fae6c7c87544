"""Streams the rows of a user's file: JSONL, a JSON list, objects in a row, or Parquet, told apart by content."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from branchwise.engine.errors import InputError, first_line

MAX_ROW_CHARACTERS = 2**25
_CHUNK = 2**18
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")  # a BOM stays where files were joined, and old editors end with ^Z
_DECODER = json.JSONDecoder(strict=False)  # allows a raw tab or line break inside a string


class Row(NamedTuple):
    where: str  # the file and the line, for messages
    fields: dict[str, Any]  # names are trimmed and in lower case
    original: dict[str, Any]


def read_rows(path: Path) -> Iterator[Row]:
    empty = True
    try:
        with path.open("rb") as file:
            start = file.read(4)
        for where, value in _parquet_values(path) if start == b"PAR1" else _json_values(path, start):
            yield make_row(where, value)
            empty = False
    except FileNotFoundError:
        raise InputError(f"The file {path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or first_line(error)}.") from None
    if empty:
        raise InputError(f"{path} has no rows.")


def make_row(where: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise InputError(f"{where}: a row must be a JSON object with named fields, not {str(value)[:40]!r}.")
    fields = {name.strip().lower(): field for name, field in value.items()}
    if len(fields) < len(value):
        raise InputError(f"{where}: two of the fields {', '.join(value)} differ only in case. Rename one.")
    return Row(where, fields, value)


def clean_text(text: str) -> str:
    """Trimmed, with plain line ends, and without the half surrogate pairs that JSON allows and tokenizers refuse."""
    return text.replace("\r\n", "\n").strip().encode(errors="replace").decode()


def _parquet_values(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(256)
        for number, value in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}, row {number}", value
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is a damaged Parquet file: {first_line(error)}") from None


def _json_values(path: Path, start: bytes) -> Iterator[tuple[str, Any]]:
    encoding = json.detect_encoding(start)
    try:
        with path.open(encoding=encoding) as file:
            yield from _Scanner(path, file).values()
    except UnicodeError:
        raise InputError(f"{path} is not {encoding.removesuffix('-sig').upper()} text. Save it as UTF-8.") from None


class _Scanner:
    """Decodes one value at a time, so that memory does not grow with the file."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._text, self._at, self._line = "", 0, 1

    def values(self) -> Iterator[tuple[str, Any]]:
        listed = self._peek() == "["
        self._advance(self._at + listed)
        while character := self._peek():
            if listed and character == "]":
                self._advance(self._at + 1)
                listed = False
            else:
                yield f"{self._path}, line {self._line}", self._value()
        if listed:
            raise InputError(f"{self._path} ends before its list is closed. It may have been cut short.")

    def _peek(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._at)
            assert gap is not None
            self._advance(gap.end())
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if len(self._text) - self._at < MAX_ROW_CHARACTERS and self._read():
                    continue
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 8
                too_long = cut_short and len(self._text) - self._at >= MAX_ROW_CHARACTERS
                cause = f"is over {MAX_ROW_CHARACTERS} characters" if too_long else f"is not JSON ({error.msg})"
            except (RecursionError, ValueError):
                cause = "is nested too deeply, or holds an enormous number"
            else:
                self._advance(end)
                return value
            raise InputError(f"{self._path}, line {self._line}: the row {cause}. Write one JSON object a row.")

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._text) - self._at))  # doubling keeps a long row linear
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
