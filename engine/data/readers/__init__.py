"""Streams the rows of a user's file. Its content says what kind of file it is, and its name counts for nothing."""

import io
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from branchwise.engine.data.readers.cells import clean_text, structure
from branchwise.engine.data.readers.decoding import text_encoding
from branchwise.engine.data.readers.delimited import delimited_rows
from branchwise.engine.data.readers.objects import is_json, json_rows
from branchwise.engine.data.readers.parquet import parquet_rows
from branchwise.engine.data.readers.row import Layout, Reading, Row, field_name, make_row
from branchwise.engine.data.readers.unpacking import peek, unpacked
from branchwise.engine.data.readers.workbook import workbook_rows
from branchwise.engine.errors import InputError, first_line

__all__ = ["Layout", "Row", "clean_text", "field_name", "make_row", "read_rows", "structure"]

_CHUNK = 2**18  # characters that are read at a time


def read_rows(path: Path, names: Collection[str] = (), **reading: Any) -> Iterator[Row]:
    """Takes the fields of a `Reading`."""
    empty = True
    try:
        for row in _rows(path, Reading(names, **reading)):
            yield row
            empty = False
    except FileNotFoundError:
        raise InputError(f"The file {path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or first_line(error)}.") from None
    if empty:
        raise InputError(f"{path} has no rows.")


def _rows(path: Path, reading: Reading) -> Iterator[Row]:
    with unpacked(path) as (file, gzipped):
        if peek(file).startswith(b"PAR1"):
            yield from parquet_rows(path, file, Layout("Parquet", gzipped))
            return
        if peek(file).startswith(b"PK\x03\x04"):
            yield from workbook_rows(path, file, Layout("Excel", gzipped), reading)
            return
        layout = Layout("text", gzipped, reading.encoding or text_encoding(path, file))
        try:
            text = io.TextIOWrapper(file, layout.encoding)
        except LookupError:
            raise InputError(
                f"data.encoding cannot be {layout.encoding!r}. Give one such as utf-8 or cp1250."
            ) from None
        with text:
            try:
                start = text.read(_CHUNK)
                text.seek(0)
                if not reading.header and is_json(start):
                    yield from json_rows(path, text, layout, reading.names, _CHUNK)
                else:
                    yield from delimited_rows(path, text, layout, reading)
            except UnicodeError:
                raise InputError(
                    f"{path} is not {layout.encoding} text throughout. Save it as UTF-8, or set data.encoding."
                ) from None
