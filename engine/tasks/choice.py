"""Multiple choice: the answer is an option's letter, or several."""

import re
from dataclasses import dataclass

from branchwise.engine.problem import Problem
from branchwise.engine.tasks.math import equivalent, final_answer, is_correct
from branchwise.engine.tasks.math.equivalence import plain
from branchwise.engine.tasks.math.words import letters, option
from branchwise.engine.tasks.task import Task

_LISTED = re.compile(r"^\(?([A-Z])[.)] (.+)$", re.MULTILINE)
_MENTION = re.compile(r"\b(?!A [a-z]|I )[A-Z]\b")


@dataclass(frozen=True)
class Choice(Task):
    def extract(self, response: str) -> str | None:
        answer = final_answer(response)
        return answer and (chosen_letters(answer) or answer)

    def same(self, first: str, second: str) -> bool:
        return equivalent(first, second)

    def is_correct(self, problem: Problem, response: str) -> bool:
        """An option's text stands for its letter, unless it is the text of several, or another letter is named too."""
        if (answer := self.extract(response)) is None:
            return False
        listed = dict(_LISTED.findall(problem.question))
        named = [letter for letter, text in listed.items() if is_correct(text, response)]
        mentioned = _MENTION.findall(response.strip().rpartition("\n")[2])
        if len(named) == 1 and answer not in listed and listed.keys() & set(mentioned) <= set(named):
            answer = named[0]
        return answer == chosen_letters(problem.answer)


def chosen_letters(answer: str) -> str | None:
    """Returns `B` for `(b) Paris`, and `AC` for `C and A`."""
    text = plain(answer)
    if several := letters(text) or (re.fullmatch("[A-J]{2,}", text) and frozenset(text)):
        return "".join(sorted(several))
    found = option(text.upper() if len(text) == 1 else text)
    return found[0] if found else None
