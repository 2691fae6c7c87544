"""Opens a file, a pipe or a gzip archive as plain bytes that can be read more than once."""

import gzip
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from branchwise.engine.errors import InputError, first_line

MAX_FILE_BYTES = 2**33
MAX_EXPANSION = 200  # real data shrinks 3 to 30 times, and a gzip bomb 1,000 times
FREE_BYTES = 2**26  # up to here any expansion is harmless

_GZIP = b"\x1f\x8b"
_UNREAD = {
    b"\xd0\xcf\x11\xe0": "an Excel workbook in the old .xls format, or an encrypted one",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"\xfd7zXZ": "an xz archive",
    b"BZh91AY": "a bzip2 archive",
    _GZIP: "gzipped twice",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow stream",
    b"%PDF-": "a PDF document",
    b"version https://git-lfs": "a Git LFS pointer, without the data",
}


@contextmanager
def unpacked(path: Path) -> Iterator[tuple[IO[bytes], bool]]:
    """Yields the bytes, and whether they were gzipped. What cannot seek is copied to a temporary file."""
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        if not file.seekable():
            file = _copy(path, file, stack.enter_context(TemporaryFile()))
        size = os.fstat(file.fileno()).st_size
        require_size(path, size, size)
        if gzipped := peek(file).startswith(_GZIP):
            try:
                file = _copy(path, gzip.GzipFile(fileobj=file), stack.enter_context(TemporaryFile()), packed=file)
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise InputError(f"{path} is a damaged gzip file: {first_line(error)}. Fetch it again.") from None
        start = peek(file)
        if kind := next((kind for mark, kind in _UNREAD.items() if start.startswith(mark)), None):
            raise InputError(f"{path} is {kind}. Give its rows as JSONL, JSON, CSV, TSV, Parquet or .xlsx.")
        yield file, gzipped


def peek(file: IO[bytes]) -> bytes:
    start = file.read(32)
    file.seek(0)
    return start


def require_size(path: Path, size: int, packed_size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{path} holds over {MAX_FILE_BYTES >> 30} GiB, the most that a file may. Split it.")
    if size > max(FREE_BYTES, MAX_EXPANSION * packed_size):
        raise InputError(
            f"{path} unpacks to over {MAX_EXPANSION} times its size, as a decompression bomb does. "
            "If you trust it, unpack it to JSONL or CSV yourself."
        )


def _copy(path: Path, source: IO[bytes] | gzip.GzipFile, copy: IO[bytes], packed: IO[bytes] | None = None) -> IO[bytes]:
    while block := source.read(2**16):
        copy.write(block)
        require_size(path, copy.tell(), (packed or copy).tell())
    copy.seek(0)
    return copy
