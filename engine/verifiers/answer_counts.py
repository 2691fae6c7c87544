"""Ranks solutions by their answer alone, as a verifier would that has learned only how common each answer is."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from branchwise.engine.problem import family
from branchwise.engine.tasks.task import Task
from branchwise.engine.verifiers.labels.labelled import Labelled

Answer = str | None

_MERGED = 24  # the commonest spellings, which count together where the task takes them for the same answer


class AnswerCounts:
    """Counts the families of problems in which each answer was given, and those in which it was right."""

    def __init__(self, rows: Iterable[Labelled], task: Task) -> None:
        self._task = task
        found = Counter((family(row.question), row.answer(task), bool(row.correct)) for row in rows if row.rankable)
        self._spelling: dict[Answer, str] = {}
        for answer, _ in Counter(answer for _, answer, _ in found if answer).most_common(_MERGED):
            usual = dict.fromkeys(self._spelling.values())
            self._spelling[answer] = next((other for other in usual if task.same(other, answer)), answer)
        self._families: dict[str, dict[Answer, bool]] = defaultdict(dict)
        for key, spelt, correct in found:
            own, merged = self._families[key], self._spelling.get(spelt, spelt)
            own[merged] = own.get(merged, False) or correct
        pairs = [pair for own in self._families.values() for pair in own.items()]
        self._given = Counter(answer for answer, _ in pairs)
        self._right = Counter(answer for answer, right in pairs if right)
        self._usual = self._right.total() / max(1, self._given.total())

    def scores(self, row: Labelled) -> tuple[float, float]:
        """Returns how often the row's answer is right in the other families: as a count, and as a share."""
        spelt, own = row.answer(self._task), self._families.get(family(row.question), {})
        answer = self._spelling.get(spelt, spelt)
        right, given = self._right[answer] - own.get(answer, False), self._given[answer] - (answer in own)
        return right, (right + self._usual) / (given + 1)
