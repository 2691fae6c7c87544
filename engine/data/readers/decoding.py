"""Which encoding a text file is in."""

import io
import json
import logging
import re
from pathlib import Path
from typing import IO

from branchwise.engine.data.readers.row import MAX_ROW_CHARACTERS
from branchwise.engine.data.readers.unpacking import peek
from branchwise.engine.errors import InputError

log = logging.getLogger(__name__)

_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_SAMPLE_BYTES = 2**16
# A run with no ASCII letter, a byte that cp1252 lacks, or one of its signs inside a word.
_NOT_WESTERN = re.compile(rb"([\x80-\xff])(?!\1)[\x80-\xff]{3}|[\x81\x8d\x8f\x90\x9d]|[a-z][\xb3\xb9\xbf\x9f][a-z]")
_CODE_PAGES = ["cp1250", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "cp950"]


def text_encoding(path: Path, file: IO[bytes]) -> str:
    encoding: str = json.detect_encoding(peek(file))  # by the byte-order mark, or by where the zero bytes fall
    if encoding != "utf-8" or not (sample := _foreign_lines(path, file)):
        return encoding
    encoding = _code_page(path, sample)
    (example, *_) = re.findall(r"\w{0,20}[^\0-\x7f].{0,30}", sample.decode(encoding, errors="replace"))
    log.warning("%s is not UTF-8, and is read as %s. If %r is garbled, save it as UTF-8.", path, encoding, example)
    return encoding


def _code_page(path: Path, sample: bytes) -> str:
    if not _NOT_WESTERN.search(sample):
        return "cp1252"  # a few accents and curly quotes fit many code pages, and this is by far the most common
    import charset_normalizer

    fits = list(charset_normalizer.from_bytes(sample, cp_isolation=_CODE_PAGES, preemptive_behaviour=False))
    tied = [fit.encoding for fit in fits if (fit.chaos, fit.coherence) == (fits[0].chaos, fits[0].coherence)]
    if len(tied) != 1:
        guesses = f"could be {' or '.join(tied)}" if tied else "fits no Windows encoding"
        raise InputError(f"{path} is not UTF-8, and {guesses}. Save it as UTF-8.")
    return tied[0]


def _foreign_lines(path: Path, file: IO[bytes]) -> bytes:
    """A sample of the lines that are not UTF-8. The first may be the file's last, so all are looked at."""
    text = io.TextIOWrapper(file, "utf-8", errors="surrogateescape")
    sample, first_foreign, first_unicode = b"", 0, 0
    try:
        if not any(_NOT_UTF8.search(block) for block in iter(lambda: text.read(2**13), "") if not block.isascii()):
            return b""
        text.seek(0)
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""), 1):
            if _NOT_UTF8.search(line):
                first_foreign = first_foreign or number
                if len(sample) < _SAMPLE_BYTES:
                    sample += line.encode(errors="surrogateescape")
            elif not line.isascii():
                first_unicode = first_unicode or number
            if first_foreign and first_unicode:
                raise InputError(
                    f"{path}, line {first_foreign} is not UTF-8, though line {first_unicode} is. "
                    "The file is damaged, or joins two encodings. Mend the line."
                )
        return sample
    finally:
        text.detach().seek(0)
