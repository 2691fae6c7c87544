"""The rows of an Excel workbook. Its first sheet is read as the CSV that it would be saved as."""

import csv
import datetime
import logging
import os
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, TextIO

from branchwise.engine.data.readers.delimited import delimited_rows
from branchwise.engine.data.readers.row import Layout, Reading, Row, make_row
from branchwise.engine.data.readers.unpacking import require_size
from branchwise.engine.errors import InputError, first_line

log = logging.getLogger(__name__)

_LINE_BREAK = "\u2028"  # stands in for those inside cells, so that a line's number is its row's


def workbook_rows(path: Path, file: IO[bytes], layout: Layout, reading: Reading) -> Iterator[Row]:
    with TemporaryFile("w+", encoding="utf-8", newline="") as table:
        try:
            _export(path, file, table)
        except InputError:
            raise
        except Exception as error:  # the archive, its XML and the workbook each fail in their own ways
            cause = first_line(error).rstrip(".")
            raise InputError(f"{path} is a zip archive, and not a whole .xlsx workbook: {cause}.") from None
        table.seek(0)
        for row in delimited_rows(path, table, layout, reading, ","):
            cells = {name: cell.replace(_LINE_BREAK, "\n") for name, cell in row.original.items()}
            yield make_row(row.where, cells, row.layout._replace(container="Excel"))


def _export(path: Path, file: IO[bytes], table: TextIO) -> None:
    import openpyxl

    packed = os.fstat(file.fileno()).st_size
    require_size(path, sum(part.file_size for part in zipfile.ZipFile(file).infolist()), packed)
    with warnings.catch_warnings(action="ignore"), closing(openpyxl.load_workbook(file, True, data_only=True)) as book:
        first, *others = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
        if others:
            log.warning("%s: only the sheet %r is read, and not %.200s.", path, first.title, [s.title for s in others])
        first.reset_dimensions()  # some programs state them wrongly
        writer, width, size = csv.writer(table, lineterminator="\n"), 0, 0
        for row in first.iter_rows():
            cells = [_text(cell).replace("\r\n", "\n").replace("\n", _LINE_BREAK) for cell in row]
            width = max(width, len(cells))
            size += writer.writerow(cells + [""] * (width - len(cells)))
            require_size(path, size, packed)


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime):
        if cell.number_format.lower() in (
            "d-mmm",
            "dd-mmm",
            "mm-dd",
        ):  # as Excel shows a fraction that it took for a date
            return f"{value.day}-{value:%b}"
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.time):
        return f"{value.hour}:{value:%M:%S}".removesuffix(":00")
    return f"{value:.15g}" if isinstance(value, float) else "" if value is None else str(value)
