"""Ranks solutions by their answer alone, as a verifier would that has learned only how common each answer is."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from branchwise.engine.problem import family
from branchwise.engine.tasks.task import Task
from branchwise.engine.verifiers.labels.labelled import Labelled

Answer = str | None


class AnswerCounts:
    """Counts the families of problems in which each answer was given, and those in which it was right."""

    def __init__(self, rows: Iterable[Labelled], task: Task) -> None:
        self._task = task
        self._families: dict[str, dict[Answer, bool]] = defaultdict(dict)
        for row in rows:
            if row.rankable:
                own, answer = self._families[family(row.question)], row.answer(task)
                own[answer] = own.get(answer, False) or bool(row.correct)
        pairs = [pair for own in self._families.values() for pair in own.items()]
        self._given = Counter(answer for answer, _ in pairs)
        self._right = Counter(answer for answer, right in pairs if right)
        self._usual = self._right.total() / max(1, self._given.total())

    def scores(self, row: Labelled) -> tuple[float, float]:
        """Returns how often the row's answer is right in the other families: as a count, and as a share."""
        answer, own = row.answer(self._task), self._families.get(family(row.question), {})
        right, given = self._right[answer] - own.get(answer, False), self._given[answer] - (answer in own)
        return right, (right + self._usual) / (given + 1)
