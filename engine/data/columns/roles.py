"""Finds the text and the label of a file whose columns have none of the usual names, as in `ticket,category`."""

import re
from collections.abc import Sequence
from statistics import median

from branchwise.engine.data.columns.choices import read_options, shuffled_options
from branchwise.engine.data.columns.columns import Columns, has_column, usual_names
from branchwise.engine.data.readers import Row, field_name
from branchwise.engine.errors import InputError

_TEXTS = "text ticket message body description content sentence utterance review comment complaint email tweet".split()  # noqa: SIM905
_TITLES = ["subject", "title", "headline"]
_LABELS = "category intent class topic sentiment emotion department team queue priority tag rating stars".split()  # noqa: SIM905
_BEST_LABELS = ["label_text", "label_name", "gold_label", "true_label", "label", "labels"]
HINTS = frozenset([*_TEXTS, *_TITLES, *_LABELS, *_BEST_LABELS])

_ID = re.compile(r"(?:.*_)?(?:id|idx|index|no\.?|nr\.?|#)|unnamed:_\d+|column_\d+|")
_VERDICTS = {"0", "1", "-1", "true", "false", "correct", "incorrect", "right", "wrong"}
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u9fff]+")  # some scripts have no spaces
_SAMPLE = 1000


def count_words(text: str) -> int:
    return len(_WORD.findall(text[:2000]))


def names_labels(column: str) -> bool:
    return column in _BEST_LABELS or column.rpartition("_")[2] in [*_LABELS, "label"]


class Roles:
    """Each method returns None where the usual names serve, or where the file leaves the choice open."""

    def __init__(self, rows: Sequence[Row], columns: Columns, template: str | None, response: str | None) -> None:
        self._rows = rows = rows[:_SAMPLE]
        self._asks = bool(template or columns.question) or any(has_column(row, "question") for row in rows)
        self._is_quiz = not rows[0].fields.keys().isdisjoint(["question", "problem", "question_text", "problem_text"])
        self._responses = {field_name(response)} if response else usual_names("response")
        named = [*columns.names, *re.findall(r"\{([^{}]+)\}", template or "")]
        taken = {field_name(name) for name in named if name} | usual_names("question", "answer", "difficulty")
        taken |= self._responses if response is not None else set()
        self._free = [name for name in rows[0].fields if name not in taken and not _ID.fullmatch(name)]

    def answer(self) -> str | None:
        first = self._rows[0]
        has_options = any(map(read_options, self._rows)) or shuffled_options(first, None, "")
        if has_options or any(has_column(row, "answer") for row in self._rows):
            return None
        named = [name for name in _BEST_LABELS if name in self._free][:1]
        if not named and any(name.rpartition("_")[2] in _TEXTS for name in first.fields) and not self._is_quiz:
            named = list(filter(names_labels, self._free))  # beside a quiz's question, a topic only describes it
        if len(named) > 1:
            raise InputError(
                f"{first.where}: each of {', '.join(named)} could be the answer. Choose with data.columns.answer=NAME."
            )
        if named:
            return None if self._judges_a_solution(named[0]) else named[0]
        left = self._free if self._asks else self._beside_the_text()
        return left[0] if len(left) == 1 and self._is_name(left[0]) and not self._judges_a_solution(left[0]) else None

    def question(self, answer: str | None) -> str | tuple[str, ...] | None:
        if self._asks:
            return None
        texts = self._texts([name for name in self._free if name != field_name(answer or "")])
        return tuple(texts) if len(texts) > 1 else texts[0] if texts else None

    def _texts(self, names: list[str]) -> list[str]:
        """Returns the one column that is plainly the text, after its title if it has one."""
        titles = [name for name in names if name.rpartition("_")[2] in _TITLES]
        others = [name for name in names if name not in titles]
        prose = [name for name in others if self._words(name) >= 3 and not self._recurs(name)]
        named = [name for name in others if name.rpartition("_")[2] in _TEXTS and name.count("_") < 3]
        if prose:  # then a `ticket` or an `email` of one word is a number or an address
            named = [name for name in named if self._words(name) > 1]
        found = named or (prose if all(map(self._is_name, others)) else [])
        return [*titles, *found] if len(found) <= 1 else []

    def _beside_the_text(self) -> list[str]:
        """Returns the columns that are left once the text is taken. Of two with prose, it is by far the longer."""
        texts, by_length = self._texts(self._free), sorted(self._free, key=self._words)
        if not texts and len(by_length) == 2 and self._words(by_length[1]) >= 3 * self._words(by_length[0]):
            texts = self._texts(by_length[1:])
        return [name for name in self._free if texts and name not in texts]

    def _values(self, name: str) -> list[str]:
        return [str(value).strip() for row in self._rows if (value := row.fields.get(name)) not in (None, "")]

    def _words(self, name: str) -> float:
        return median(list(map(count_words, self._values(name))) or [0])

    def _recurs(self, name: str) -> bool:
        return len(set(values := self._values(name))) <= len(values) / 2

    def _is_name(self, name: str) -> bool:
        """Tells a column's name from the first cell of a table that has no header, which would be lost."""
        if not self._rows[0].layout.delimiter:
            return True
        spelled = next(original for original in self._rows[0].original if field_name(original) == name)
        plain = re.fullmatch(r"[^\W\d][\w-]*(?: [\w-]+)?", spelled.strip()) and count_words(spelled) <= 3
        return bool(plain) and name not in {field_name(value[:200]) for value in self._values(name)}

    def _judges_a_solution(self, name: str) -> bool:
        """Beside a solution, a label such as 0 or `correct` is a verdict on it, unless the responses are such too."""
        fields = self._rows[0].fields.keys()
        if fields & {"steps", "completions"}:
            return True
        responses = [
            value.casefold() for column in (fields & self._responses) - {name} for value in self._values(column)
        ]
        verdicts = {value.casefold() for value in self._values(name)} <= _VERDICTS
        return verdicts and bool(responses) and not _VERDICTS.intersection(responses)
