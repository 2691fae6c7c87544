"""The task where none is known: replies vote on whatever short answers they give, and JSON on its value."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import lru_cache
from itertools import combinations
from typing import Self

from branchwise.engine.problem import Problem
from branchwise.engine.tasks.choice import Choice
from branchwise.engine.tasks.fences import fenced_blocks
from branchwise.engine.tasks.marks import reply_of
from branchwise.engine.tasks.math import Math
from branchwise.engine.tasks.math.equivalence import equivalent, plain
from branchwise.engine.tasks.math.extraction import marked_answer
from branchwise.engine.tasks.math.normalization import normalize
from branchwise.engine.tasks.math.numbers import parse_number
from branchwise.engine.tasks.options import listed_options
from branchwise.engine.tasks.prose import NEGATIONS
from branchwise.engine.tasks.task import Cue, Task
from branchwise.engine.tasks.text import Text

_ASKS = re.compile(r"[?\uff1f\u061f\d]")  # a question mark, or a number to work with
_FORMULA = re.compile(r"\\(?:d?frac|sqrt|pi|cdot|times)|\w\^[\d{]")
_BARE_WORDS, _SHORT_CHARACTERS = 3, 80  # the most in a reply that is its own answer, and in a short answer
_ENOUGH = 3  # solutions, to tell that a question has no short answer


@dataclass(frozen=True)
class Auto(Task):
    # Set by `given`. A question's lettered lines may be options, or only its parts.
    asks: bool = field(default=False, repr=False, kw_only=True)  # it may have a short answer
    choice: Choice | None = field(default=None, repr=False, kw_only=True)

    def given(self, question: str) -> Self:
        asks = bool(_ASKS.search(question))
        return replace(self, asks=asks, choice=Choice().given(question) if asks and listed_options(question) else None)

    def cue(self, response: str) -> Cue | None:
        is_needless = not self.asks or self.extract(response) or marked_answer(response) or fenced_blocks(response)
        return None if is_needless else Cue()

    def extract(self, response: str) -> str | None:
        answer = self._short_answer(response)
        if answer and self.choice and not answer.startswith(("{", "[")):
            return self.choice.extract(answer) or answer
        return answer

    @staticmethod
    def _short_answer(response: str) -> str | None:
        """Takes JSON whole, else a short answer that is boxed, announced or all of the reply."""
        reply = reply_of(response).strip()
        for text in (reply, *(block.text for block in fenced_blocks(reply)[-1:] if block.language == "json")):
            if json_value(text) is not None:
                return text.strip()
        answer = marked_answer(reply) or (reply.removesuffix(".") if len(reply.split()) <= _BARE_WORDS else "")
        return answer if 0 < len(answer) <= _SHORT_CHARACTERS else None

    def same(self, first: str, second: str) -> bool:
        """Only two formulas in LaTeX go to the algebra, since these answers may be any text."""
        return _agree(first, second) or (_meaning(first)[1] and _meaning(second)[1] and equivalent(first, second))

    def is_open(self, answers: Sequence[str | None]) -> bool:
        """Numbers may yet agree. Words that have not by now will not, and nor will long JSON."""
        given = [answer for answer in answers if answer]
        numbers = sum(len(answer) <= _SHORT_CHARACTERS and any(map(str.isdigit, answer)) for answer in given)
        if len(answers) < _ENOUGH or 2 * numbers > len(answers):
            return False
        return not any(_agree(*pair) for pair in combinations(given, 2))

    def is_correct(self, problem: Problem, response: str) -> bool:
        answer = self.extract(response)
        if answer is not None and any(_meaning(gold) == _meaning(answer) for gold in problem.answers):
            return True
        return json_value(answer or "") is None and Math().is_correct(problem, response)


def _agree(first: str, second: str) -> bool:
    """Words also agree with longer ones that end in them and deny nothing, as a surname does with the whole name."""
    ours, theirs = _meaning(first)[0], _meaning(second)[0]
    if ours == theirs or not (isinstance(ours, str) and isinstance(theirs, str)):
        return ours == theirs
    short, long = sorted((ours, theirs), key=len)
    is_ending = long.endswith(f" {short}") and len(short) > 2 and long.replace(" ", "").isalpha()
    return is_ending and (NEGATIONS | {"and", "or"}).isdisjoint(long.removesuffix(short).split())


@lru_cache(maxsize=4096)
def _meaning(answer: str) -> tuple[Fraction | str, bool]:
    """Returns what is equal for equal answers, and whether the answer is a formula."""
    if len(answer) <= _SHORT_CHARACTERS and (number := parse_number(plain(normalize(answer)))) is not None:
        return number, False
    if (value := json_value(answer)) is not None:
        return value, False
    return Text().canonical(plain(answer)), bool(_FORMULA.search(answer))


def json_value(text: str) -> str | None:
    """Returns JSON in one spelling for each value, or None for other text."""
    try:
        return json.dumps(json.loads(text, parse_float=_number), sort_keys=True, ensure_ascii=False)
    except (ValueError, RecursionError):
        return None


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number
