"""The rows of a table in text: CSV, TSV and their relatives."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from branchwise.engine.data.notices import notify
from branchwise.engine.data.readers.row import (
    MAX_ROW_CHARACTERS,
    Layout,
    Reading,
    Row,
    field_name,
    make_row,
    require_distinct,
)
from branchwise.engine.errors import InputError

MAX_HEADER_LINE = 100
MAX_COLUMNS = 16_384  # as in Excel
MAX_BLANK_LINES = 2**22  # Excel may write one for each of its million rows

_DELIMITERS = ",\t;|"
_MAX_HEADER_CHARACTERS = 2**20
# Lines that hold no value: blanks, bare separators, a rule under the header, a code fence, Excel's `sep=;`.
_NO_VALUE = re.compile(r'[-=:\s,;|"\x1a\ufeff]*+|(?:```\w*+|"?sep=."?)\s*+')
_TOTAL = re.compile(r"(?i)\s*(?:grand )?totals?:?\s*")


def delimited_rows(
    path: Path, file: TextIO, layout: Layout, reading: Reading, delimiters: str = _DELIMITERS
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))  # it has no setting for one reader
    lines = _lines(path, file)
    head = list(itertools.islice(lines, MAX_HEADER_LINE))
    start, delimiter, header = _find_header(path, head, reading, delimiters)
    if not header:
        if not all(_NO_VALUE.fullmatch(line) for line in lines):
            raise InputError(f"{path} has no header in its first {MAX_HEADER_LINE} lines. Remove the blank ones.")
        return
    _require_no_rows_above(path, head[: max(0, start - 1)], delimiter, header)
    if title := [line.strip(delimiter + " \n") for line in head[: max(0, start - 1)] if not _NO_VALUE.fullmatch(line)]:
        notify(f"{path}: the header is on line {start}, and what is above it is not read: {title!s:.200}")
    columns = [name or f"column {number}" for number, name in enumerate(header, 1)]
    require_distinct(f"{path}, line {start}", columns)
    layout = layout._replace(container="TSV" if delimiter == "\t" else "CSV", delimiter=delimiter)
    where, cells, source = "", [""], f"the header on line {start}" if start else "data.header"
    for number, cells in _records(path, itertools.chain(head[start:], lines), start + 1, delimiter):
        where = f"{path}, line {number}"
        if len(cells) < len(columns) or any(cell.strip() for cell in cells[len(columns) :]):
            raise InputError(
                f"{where}: the row has {len(cells)} cell{'s' * (len(cells) > 1)}, and {source} names "
                f"{len(columns)}. Give each column a name and a cell, and quote text that holds {delimiter!r}."
            )
        if not all(field_name(a[:200]) == field_name(b) for a, b in zip(cells, header, strict=False)):  # joined files
            yield make_row(where, dict(zip(columns, cells, strict=False)), layout)
    if _TOTAL.fullmatch(next(filter(None, cells), "")):
        raise InputError(f"{where} is a line of totals. Remove it.")


def _require_no_rows_above(path: Path, above: list[str], delimiter: str, header: list[str]) -> None:
    """Sorting a sheet can move its header down among the rows. One full line above it may only group the columns."""
    records = csv.reader((line[:_MAX_HEADER_CHARACTERS] for line in above[-2:]), delimiter=delimiter)
    if sum(sum(bool(cell.strip()) for cell in record) == sum(map(bool, header)) for record in records) == 2:
        raise InputError(
            f"{path}, line {len(above) + 1} is the header, and the lines above it look like rows, which would be lost. "
            "Move the header to the top, or put a blank line between it and a title."
        )


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    blank = 0
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        blank += _NO_VALUE.fullmatch(line) is not None
        if blank > MAX_BLANK_LINES:
            raise InputError(f"{path}, line {number}: a table can have at most {MAX_BLANK_LINES} blank lines.")
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, line {number}: the row is over {MAX_ROW_CHARACTERS} characters. Shorten it.")
        yield line


def _find_header(path: Path, head: list[str], reading: Reading, delimiters: str) -> tuple[int, str, list[str]]:
    """The line and the delimiter that give the most known names. Prose has too many commas for `csv.Sniffer`."""
    if reading.header:  # then the delimiter is that which cuts the most rows into as many cells as there are names
        widths = {each: list(map(len, csv.reader(head, delimiter=each, skipinitialspace=True))) for each in delimiters}
        header = list(reading.header)
        return 0, max(widths, key=lambda delimiter: widths[delimiter].count(len(header))), header
    best, found = (0, 0, 0, 0), (0, ",", list[str]())
    for (number, line), delimiter in itertools.product(enumerate(head, 1), delimiters):
        if _NO_VALUE.fullmatch(line):
            continue
        record = next(csv.reader([line[:_MAX_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True))
        cells = [cell.strip() for cell in record[: MAX_COLUMNS + 1]]
        known = reading.known(cells)
        filled = sum(map(bool, cells))
        # Of two lines that both have known names, the fuller is the header, and the other names groups of columns.
        rank = (min(known, 2) if filled > 1 else 0, filled if known else min(filled, 2), -number, filled)
        if rank > best:
            best, found = rank, (number, delimiter, cells)
    number, _, cells = found
    if "\0" in "".join(cells):
        raise InputError(f"{path} is not text. Give its rows as JSONL, JSON, CSV, TSV or Parquet, plain or gzipped.")
    if len(cells) > MAX_COLUMNS:
        raise InputError(f"{path}, line {number}: a table can have at most {MAX_COLUMNS} columns. Remove some.")
    if len(cells) == 1:
        raise InputError(
            f"{path}, line {number} is neither JSON nor a header of several columns: {cells[0]!r:.60}. "
            "Separate columns with commas, semicolons or tabs."
        )
    while cells and not cells[-1]:
        cells.pop()
    return found


def _records(path: Path, lines: Iterator[str], number: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each record with the number of its first line."""
    for line in lines:
        taken = 1
        if not _NO_VALUE.fullmatch(line) or line.count('"') % 2:  # an open quote starts a cell of several lines
            reader = csv.reader(itertools.chain([line], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
            try:
                cells = next(reader)
            except csv.Error as error:
                if delimiter != "\t" or reader.line_num > 1:
                    raise InputError(
                        f"{path}, line {number}: a quoted cell does not end as it should ({error}). "
                        'Close its quote, and write a quote inside it as "".'
                    ) from None
                cells = line.removesuffix("\n").split("\t")  # many programs write TSV with no quoting at all
            yield number, cells
            taken = reader.line_num
        number += taken
