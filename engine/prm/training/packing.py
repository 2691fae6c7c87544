"""Packs solutions into forests of tokens: a shared question or step is computed once, and nothing is padded."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from branchwise.engine.prm.labels.labelled import Labelled
from branchwise.engine.prm.reward_model import Encoder


@dataclass
class Pack:
    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # the index of the token before, or -1
    labelled: list[int] = field(default_factory=list)  # indices at which a score is read, once for each label
    targets: list[float] = field(default_factory=list)


@dataclass
class Packer:
    """A pack closes at the first new question after `size` tokens, or at twice that."""

    encode: Encoder
    size: int
    context: int
    soft: bool
    outcome_only: bool
    steps_beyond_context: int = 0

    def pack(self, rows: Iterable[Labelled]) -> Iterator[Pack]:
        pack, question = Pack(), None
        index: dict[tuple[int, int], int] = {}  # (parent, token) to its place in the pack
        for row in rows:
            if len(pack.tokens) >= self.size * (2 if row.question == question else 1):
                yield pack
                pack, index = Pack(), {}
            question = row.question
            for tokens, target in self._examples(row):
                at = -1
                for token in tokens:
                    if (at, token) not in index:
                        index[at, token] = len(pack.tokens)
                        pack.tokens.append(token)
                        pack.parents.append(at)
                    at = index[at, token]
                pack.labelled.append(at)
                pack.targets.append(target)
        if pack.tokens:
            yield pack

    def _examples(self, row: Labelled) -> Iterator[tuple[list[int], float]]:
        targets = row.targets(self.soft)
        if self.outcome_only:
            outcome = float(row.correct) if row.finished and row.correct is not None else None  # as in search
            targets = [*[None] * (len(targets) - 1), outcome]
        for count, target in enumerate(targets, 1):
            if target is not None:
                tokens = self.encode(row.question, row.steps[:count])
                if len(tokens) <= self.context:
                    yield tokens, target
                else:
                    self.steps_beyond_context += 1
