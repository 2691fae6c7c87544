"""One pass over labels that finds what training needs to know of them."""

import json
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from hashlib import sha256

from branchwise.engine.errors import CannotPassError, InputError
from branchwise.engine.problem import family
from branchwise.engine.verifiers.card import LabelKind
from branchwise.engine.verifiers.labels.labelled import Labelled, LabelSource

_RARE = 0.1


@dataclass(frozen=True)
class Survey:
    solutions: int
    kind: LabelKind
    generators: tuple[str, ...]
    families: frozenset[str]
    digest: str
    private: bool  # whether any row is
    right: int  # solutions
    wrong: int
    unfinished: int

    @property
    def likely_cause(self) -> str:
        """Says why labels such as these may teach or show too little, and what to do."""
        graded = self.right + self.wrong
        if self.private and self.solutions < 2 * len(self.families):
            return "Most questions have one labelled solution. Send feedback with `answer`, on searches that sample."
        if graded < 2 * len(self.families):
            return "Most problems have one graded solution, and it takes several. Raise labels.solutions."
        if self.unfinished > self.solutions / 2:
            return f"{self.unfinished} of {self.solutions} solutions were cut off. Raise prompt.max_tokens."
        share = f"{self.right} of {graded} solutions are right"
        if self.right < _RARE * graded:
            return (
                f"Only {share}: the task or the prompt may not fit the problems, or they are too hard for the model. "
                "Check the gold answers with `branchwise inspect`, and a reply with `branchwise solve`."
            )
        if self.wrong < _RARE * graded:
            return f"{share}: these problems are too easy for the model to need a verifier. Try search=greedy."
        return f"{share}, in {len(self.families)} families of problems. Label more kinds of problem."


def survey(rows: Iterable[Labelled], what: str = "labels") -> Survey:
    """Refuses labels that nothing can be learned from."""
    digest, marks, kinds = sha256(), Counter[bool | None](), Counter[LabelKind]()
    families, generators, verdicts = set(), set(), Counter[bool | None]()
    private, unfinished = False, 0
    for row in rows:
        digest.update(json.dumps([row.question, row.steps, row.labels, row.values]).encode())
        marks.update(row.labels)
        kinds[row.kind] += 1
        verdicts[row.correct] += 1
        families.add(family(row.question))
        generators.add(row.generator)
        private, unfinished = private or row.private, unfinished + (not row.finished)
    if not kinds:
        raise CannotPassError(f"The {what} have no solutions that can be trained on.")
    if len(kinds) > 1:
        raise InputError(f"The {what} mix the kinds step and value, which mean different things. Use one kind.")
    (kind,), names = kinds, tuple(sorted(filter(None, generators)))
    counts = verdicts[True], verdicts[False], unfinished
    found = Survey(kinds[kind], kind, names, frozenset(families), digest.hexdigest()[:16], private, *counts)
    if not (marks[True] and marks[False]):
        raise CannotPassError(
            f"The {what} have {marks[True]} right and {marks[False]} wrong steps, and training needs both classes. "
            + found.likely_cause
        )
    return found


def within(source: LabelSource, families: Collection[str]) -> LabelSource:
    return lambda: (row for row in source() if family(row.question) in families)
