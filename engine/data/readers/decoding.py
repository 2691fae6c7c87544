"""Which encoding a text file is in."""

from itertools import islice
from pathlib import Path
from typing import IO

import chardet

from branchwise.engine.data.notices import notify

# What editors and spreadsheets save. A short table fits rarer ones by chance.
_ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp932 gb18030 cp949 big5".split()  # noqa: SIM905
_ENCODINGS += [f"cp{number}" for number in (874, *range(1250, 1258))]
_FIRST_LINES, _SAMPLE_LINES, _LINE_BYTES = 3, 256, 4096


def text_encoding(path: Path, file: IO[bytes]) -> str:
    """Judges by the first lines and those that are not ASCII, wherever they are, since the others would drown them."""
    lines = enumerate(iter(lambda: file.readline(_LINE_BYTES), b""))
    sample = b"".join(
        islice((line for number, line in lines if number < _FIRST_LINES or not line.isascii()), _SAMPLE_LINES)
    )
    file.seek(0)
    if sample.isascii() and b"\0" not in sample:  # UTF-16 has zeros
        return "ascii"
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"] or "utf-8"
    if not encoding.startswith("utf"):
        notify(f"{path} is not UTF-8, and is read as {encoding}. If its text is garbled, set data.encoding.")
    return encoding
