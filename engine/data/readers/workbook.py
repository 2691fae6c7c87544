"""The rows of an Excel workbook. One sheet is read as the CSV that it would be saved as."""

import csv
import datetime
import itertools
import os
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, TextIO

from branchwise.engine.data.readers.delimited import MAX_HEADER_LINE, delimited_rows
from branchwise.engine.data.readers.row import Layout, Reading, Row, make_row
from branchwise.engine.data.readers.unpacking import require_size
from branchwise.engine.errors import InputError, first_line

_LINE_BREAK = "\u2028"  # stands in for those inside cells, so that a line's number is its row's


def workbook_rows(path: Path, file: IO[bytes], layout: Layout, reading: Reading) -> Iterator[Row]:
    with TemporaryFile("w+", encoding="utf-8", newline="") as table:
        try:
            _export(path, file, table, reading)
        except InputError:
            raise
        except Exception as error:  # the archive, its XML and the workbook each fail in their own ways
            cause = first_line(error).rstrip(".")
            raise InputError(f"{path} is a zip archive, and not a whole .xlsx workbook: {cause}.") from None
        table.seek(0)
        for row in delimited_rows(path, table, layout, reading, ","):
            cells = {name: cell.replace(_LINE_BREAK, "\n") for name, cell in row.original.items()}
            yield make_row(row.where, cells, row.layout._replace(container="Excel"))


def _export(path: Path, file: IO[bytes], table: TextIO, reading: Reading) -> None:
    import openpyxl

    packed = os.fstat(file.fileno()).st_size
    require_size(path, sum(part.file_size for part in zipfile.ZipFile(file).infolist()), packed)
    with warnings.catch_warnings(action="ignore"), closing(openpyxl.load_workbook(file, True, data_only=True)) as book:
        sheet = _sheet(path, book.worksheets, reading)
        writer, width, size = csv.writer(table, lineterminator="\n"), 0, 0
        for row in sheet.iter_rows():
            cells = [_text(cell).replace("\r\n", "\n").replace("\n", _LINE_BREAK) for cell in row]
            width = max(width, len(cells))
            size += writer.writerow(cells + [""] * (width - len(cells)))
            require_size(path, size, packed)


def _sheet(path: Path, sheets: list[Any], reading: Reading) -> Any:
    """Returns the sheet that is named, else the only visible one with a header, else the only one that is not empty."""
    heads = {}
    for sheet in sheets:
        sheet.reset_dimensions()  # some programs state them wrongly
        if sheet.title.casefold() == reading.sheet.casefold() if reading.sheet else sheet.sheet_state == "visible":
            lines = itertools.islice(sheet.iter_rows(), MAX_HEADER_LINE)
            heads[sheet] = [reading.known(cells) for line in lines if any(cells := list(map(_text, line)))]
    found = [sheet for sheet, known in heads.items() if max(known, default=0) > 1]
    found = found or [sheet for sheet, known in heads.items() if known] or list(heads)[:1]
    if len(found) != 1:
        fault = "has several sheets of rows" if found else f"has no sheet {reading.sheet!r:.60}"
        titles = ", ".join(repr(sheet.title) for sheet in found or sheets)
        raise InputError(f"{path} {fault}. Choose among {titles:.300} with data.sheet=NAME, or save one by itself.")
    return found[0]


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime):
        if cell.number_format.lower() in ("d-mmm", "dd-mmm", "mm-dd"):  # a fraction that Excel took for a date
            return f"{value.day}-{value:%b}"
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.time):
        return f"{value.hour}:{value:%M:%S}".removesuffix(":00")
    return f"{value:.15g}" if isinstance(value, float) else "" if value is None else str(value)
