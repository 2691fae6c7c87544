"""A sequence of tokens in a tree, and the pages that hold its KV."""

from array import array
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True, repr=False)
class Branch:
    """Stores only the tokens that it adds to its parent's, so a fork copies none. Change it through its cache."""

    own: "array[int]"
    parent: "Branch | None" = None
    table: "array[int]" = field(default_factory=lambda: array("i"))  # the page table
    length: int = 0  # tokens whose KV is in the pages
    reached: int = 0  # the greatest length so far: computing tokens below it is recomputation
    revision: int = 0  # the page table's version: branches with the same revision have the same pages
    children: "dict[Branch, None]" = field(default_factory=dict)
    resident_below: int = 0  # children that hold pages, or whose descendants do
    pruned: bool = False
    size: int = field(init=False)  # tokens from the root

    def __post_init__(self) -> None:
        self.size = len(self.own) + (self.parent.size if self.parent else 0)

    @property
    def tokens(self) -> "array[int]":
        """Returns a copy of all its tokens from the root."""
        return self.between(0, self.size)

    @property
    def pages(self) -> list[int]:
        return self.table.tolist()

    @property
    def pending(self) -> int:
        return self.size - self.length

    def push(self, token: int) -> None:
        self.own.append(token)
        self.size += 1

    def between(self, start: int, end: int) -> "array[int]":
        """Returns the tokens from `start` to `end`, visiting only the ancestors that reach past `start`."""
        if start >= (base := self.size - len(self.own)):
            return self.own[start - base : end - base]
        parts, branch = [], self
        while True:
            base = branch.size - len(branch.own)
            parts.append(branch.own[max(0, start - base) : max(0, end - base)])
            if base <= start or branch.parent is None:
                return array("i", b"".join(reversed(parts)))
            end, branch = min(end, base), branch.parent
