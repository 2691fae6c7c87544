"""The columns that no role takes. One that holds long text is probably part of the question."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from branchwise.engine.data.columns.roles import count_words
from branchwise.engine.data.notices import notify
from branchwise.engine.data.readers import Row, field_name, structure
from branchwise.engine.errors import InputError

_BLANK: tuple[Any, ...] = (None, "", [], {})
# These come after the question, and showing them would give its answer away.
_SOLUTION = re.compile(
    r"solution|rationale|expla[in]|reason|answer|response|reply|output|completion|generat|predict|thought|thinking"
    r"|proof|working|justif|analysis|feedback|hint|(?<![a-z])(?:cot|steps|exp)(?![a-z])"
)
_WORKED = re.compile(r"\\boxed|\n#### .*$")
_LONG, _SHORT = 20, 8  # words. A text between the two is long if the question is no longer
_SAMPLE = 1000


class Unused:
    def __init__(self) -> None:
        self._long: Counter[str] = Counter()  # has every unused name, with the rows in which it is long
        self._rows, self._source, self._asked = 0, "", ""

    def add(self, row: Row, columns: dict[str, str], question: str) -> None:
        """`columns` has the names in each role, which may be paths, or several with commas between."""
        names = {field_name(name) for listed in columns.values() for name in (listed, *listed.split(", "))}
        names |= {re.split(r"[.\[]", name)[0] for name in names}
        self._rows, self._source = self._rows + 1, row.where.rpartition(", ")[0]
        self._asked = columns["question"].replace(", ", ",")
        for name, value in row.original.items():
            if field_name(name) not in names and value not in _BLANK:
                self._long[name] += self._rows <= _SAMPLE and _is_context(name, value, question)

    def require_no_context(self) -> None:
        question = self._asked
        for name, count in self._long.items():
            if count >= min(self._rows, _SAMPLE) / 4:
                raise InputError(
                    f"{self._source}, column {name!r:.60} holds long text that the model would not see, and may be "
                    f"part of the question. Show it with data.columns.question=[{field_name(name):.60},{question}], "
                    f"or leave it out with data.columns.question={f'[{question}]' if ',' in question else question}."
                )

    def report(self) -> None:
        if self._long:
            notify(
                f"{self._source}: these columns are not used: {', '.join(map(repr, self._long)):.1000}. "
                "To show one to the model, set data.columns.question=[A,B] or data.template."
            )


def _is_context(name: str, value: Any, question: str) -> bool:
    if _SOLUTION.search(name.lower()):
        return False
    least = min(_LONG, max(_SHORT, count_words(question)))
    return any(
        count_words(text) >= least and text not in question and question[:80] not in text and not _WORKED.search(text)
        for text in _texts(structure(value))
    )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, dict):
        yield from (text for key, part in value.items() if not _SOLUTION.search(str(key)) for text in _texts(part))
    elif isinstance(value, list):
        yield " ".join(text for part in value for text in _texts(part))
