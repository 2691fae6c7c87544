"""Packs solutions into forests of tokens: a shared question or step is computed once, and nothing is padded."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from branchwise.engine.verifiers.labels.labelled import Labelled
from branchwise.engine.verifiers.reward_model import Encoder, StepEncoder

_SMALLEST = 64  # tokens that a pack is made smaller to


@dataclass
class Pack:
    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # the index of the token before, or -1
    labelled: list[int] = field(default_factory=list)  # indices at which a score is read, once for each label
    targets: list[float] = field(default_factory=list)


@dataclass
class Packer:
    """Closes a pack at the first new question after `size` tokens, or at twice `size`."""

    encode: Encoder
    size: int
    context: int
    soft: bool
    outcome_only: bool
    steps_beyond_context: int = 0
    encode_step: StepEncoder | None = None  # without it, a solution is encoded from its start for each label

    def fitted(self, rows: Iterable[Labelled], packs: int) -> "Packer":
        """Returns one whose packs are smaller, if the rows would not fill so many of this one's."""
        tokens = sum(len(pack.tokens) for pack in islice(replace(self).pack(rows), packs))
        return replace(self, size=min(self.size, max(tokens // packs, _SMALLEST)))

    def pack(self, rows: Iterable[Labelled]) -> Iterator[Pack]:
        pack, question = Pack(), None
        index: dict[tuple[int, int], int] = {}  # (parent, token) to its place in the pack
        for row in rows:
            if len(pack.tokens) >= self.size * (2 if row.question == question else 1):
                yield pack
                pack, index = Pack(), {}
            question = row.question
            at = -1
            for tokens, continues, target in self._examples(row):
                at = at if continues else -1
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

    def _examples(self, row: Labelled) -> Iterator[tuple[list[int], bool, float]]:
        """Yields, for each label, its tokens, whether they continue the previous label's, and its target."""
        targets = row.targets(self.soft)
        if self.outcome_only:
            outcome = float(row.correct) if row.finished and row.correct is not None else None  # as in search
            targets = [*[None] * (len(targets) - 1), outcome]
        labelled = [(count, target) for count, target in enumerate(targets, 1) if target is not None]
        done = length = 0
        for number, (count, target) in enumerate(labelled):
            added = self._continuation(row, done, count) if done else None
            tokens = self.encode(row.question, row.steps[:count]) if added is None else added
            done, length = count, len(tokens) + (0 if added is None else length)
            if length > self.context:
                self.steps_beyond_context += len(labelled) - number
                return
            yield tokens, added is not None, target

    def _continuation(self, row: Labelled, done: int, count: int) -> list[int] | None:
        tokens: list[int] = []
        for number, step in enumerate(row.steps[done:count], done + 1):
            if self.encode_step is None or (added := self.encode_step(number, step)) is None:
                return None
            tokens += added
        return tokens
