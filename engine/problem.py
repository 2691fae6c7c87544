"""A question with its gold answer, and which questions count as variants of one another."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, asdict, dataclass
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from branchwise.engine.calls import without_tools

# Pronouns follow the name and number words are numbers. The rest often start a sentence, where their capital makes
# them look like names, so they are left out in either case.
_IGNORED = frozenset(
    """he she they him her them his their hers theirs it its i you we my your our a an the how what if there then
    now and but so in on at each after when this is are was were has have does do mr mrs ms dr zero one two three
    four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen
    twenty thirty forty fifty sixty seventy eighty ninety hundred thousand""".split()  # noqa: SIM905
)
_PIECE = re.compile(r"[^\W\d_]+(?:['\u2019]s)?|(?<=[\w)\s])[-+](?=\s)|(?<=\d)[-+](?=\d)|[*^=<>]")


@dataclass(frozen=True)
class Problem:
    id: str
    question: str
    answer: str
    difficulty: str | None = None  # as the data spells it
    # Attributes and not fields, so that a problem prints and compares as the four above.
    public: InitVar[str | None] = None  # what a verifier may see beside the question, such as public tests
    row: InitVar[Mapping[str, Any] | None] = None  # as JSON holds it, for a grader
    aliases: InitVar[Sequence[str]] = ()  # other answers that are as right as `answer`

    def __post_init__(self, public: str | None, row: Mapping[str, Any] | None, aliases: Sequence[str]) -> None:
        vars(self).update(public=public, row=row or {}, aliases=tuple(aliases))

    @property
    def answers(self) -> tuple[str, ...]:
        """Returns the gold answers, any of which is right."""
        return self.answer, *self.aliases

    def to_row(self) -> dict[str, Any]:
        """Returns the fields that are stored and printed, with `answers` only where there are several."""
        return asdict(self) | ({"answers": list(self.answers)} if self.aliases else {})

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def family(question: str) -> str:
    """A digest that questions share when they differ only in names, numbers and the tools on offer.

    Splits and stored verifiers depend on its exact value.
    """
    pieces = _PIECE.findall(without_tools(question))
    kept = [piece.removesuffix("s") for piece in pieces if not piece[0].isupper() and piece not in _IGNORED]
    return blake2b(" ".join(kept).encode(), digest_size=8).hexdigest()
