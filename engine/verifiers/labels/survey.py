"""One pass over labels that finds what training needs to know of them."""

import json
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from hashlib import sha256

from branchwise.engine.errors import InputError
from branchwise.engine.problem import family
from branchwise.engine.verifiers.card import LabelKind
from branchwise.engine.verifiers.labels.labelled import Labelled, LabelSource


@dataclass(frozen=True)
class Survey:
    solutions: int
    kind: LabelKind
    generators: tuple[str, ...]
    families: frozenset[str]
    digest: str


def survey(rows: Iterable[Labelled], what: str = "labels") -> Survey:
    """Refuses labels that nothing can be learned from."""
    digest, marks, kinds = sha256(), Counter[bool | None](), Counter[LabelKind]()
    families, generators = set(), set()
    for row in rows:
        digest.update(json.dumps([row.question, row.steps, row.labels, row.values]).encode())
        marks.update(row.labels)
        kinds[row.kind] += 1
        families.add(family(row.question))
        generators.add(row.generator)
    if not (marks[True] and marks[False]):
        raise InputError(
            f"The {what} have {marks[True]} right and {marks[False]} wrong steps, and training needs both classes. "
            "Use more problems, or ones that the generator sometimes gets right and sometimes wrong."
        )
    if len(kinds) > 1:
        raise InputError(f"The {what} mix the kinds step and value, which mean different things. Use one kind.")
    (kind,), names = kinds, tuple(sorted(filter(None, generators)))
    return Survey(kinds[kind], kind, names, frozenset(families), digest.hexdigest()[:16])


def within(source: LabelSource, families: Collection[str]) -> LabelSource:
    return lambda: (row for row in source() if family(row.question) in families)
