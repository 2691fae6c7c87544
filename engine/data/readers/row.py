"""One row of a file, with where it came from."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from branchwise.engine.errors import InputError

MAX_ROW_CHARACTERS = 2**25


class Layout(NamedTuple):
    container: str
    gzipped: bool = False
    encoding: str | None = None
    delimiter: str | None = None  # set for a table, whose cells are all text, typed or saved by a spreadsheet


class Reading(NamedTuple):
    """What the caller knows of a file."""

    names: Collection[str] = ()  # of the fields that it wants: they tell a header from a title, a row from a wrapper
    encoding: str | None = None
    header: Sequence[str] | None = None  # of a table that has none
    sheet: str | None = None  # of a workbook
    hints: Collection[str] = ()  # everyday words, of which it takes two names in a line to mark it as the header

    def known(self, cells: Sequence[str]) -> int:
        """Counts the cells of a line that are names of wanted fields."""
        names = [field_name(cell[:200]) for cell in cells]
        wanted = [name in self.names or name.partition(".")[0] in self.names for name in names]
        hinted = sum(is_wanted or name in self.hints for name, is_wanted in zip(names, wanted, strict=True))
        return hinted if hinted > 1 else sum(wanted)


_IN_MEMORY = Layout("objects")


class Row(NamedTuple):
    where: str  # the file and the line, for messages
    fields: dict[str, Any]  # by `field_name`
    original: dict[str, Any]
    layout: Layout


def make_row(where: str, value: Any, layout: Layout = _IN_MEMORY) -> Row:
    if not isinstance(value, dict):
        raise InputError(f"{where}: a row must be a JSON object with named fields, not {str(value)[:40]!r}.")
    fields = {field_name(name): field for name, field in value.items()}
    if len(fields) < len(value):
        require_distinct(where, list(value))
    return Row(where, fields, value, layout)


@lru_cache(maxsize=1024)
def field_name(name: str) -> str:
    """`Final Answer`, `final-answer` and `FINAL_ANSWER` are one name."""
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").strip().lower())


def require_distinct(where: str, names: list[str]) -> None:
    seen = set()
    for name in map(field_name, names):
        if name in seen:
            raise InputError(f"{where}: two columns are both called {name!r:.60}. Rename one.")
        seen.add(name)
