"""Trees of token sequences on shared pages.

Tokens are the truth and KV is a cache: any branch can be evicted, and is then computed again like a new prompt.
"""

import operator
from array import array
from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import takewhile

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.kv.pages import PagePool


@dataclass(eq=False, slots=True, repr=False)
class Branch:
    """A node of a tree, with all the tokens from its root. Only the cache changes it."""

    tokens: "array[int]"
    parent: "Branch | None" = None
    pages: list[int] = field(default_factory=list)
    length: int = 0  # tokens whose KV is in `pages`
    reached: int = 0  # the greatest length so far: tokens below it are being computed again
    children: "dict[Branch, None]" = field(default_factory=dict)
    resident_below: int = 0  # descendants that hold pages
    pruned: bool = False

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.length


@dataclass(frozen=True, slots=True)
class Write:
    """Room for the KV of `tokens`, from position `start` of the page table `pages`."""

    tokens: list[int]
    start: int
    pages: list[int]
    copy: tuple[int, int] | None  # (source, target): to be copied before anything is written


class TreeCache:
    """Decides which page holds what, and touches no tensor.

    Reserve any number of writes, then carry them out together: all the copies at once, then each layer's writes before
    its reads. Pages are handed out only by `reserve`, so those of a pass in flight are safe from everything else.
    """

    def __init__(self, pages: int, page_size: int = 16) -> None:
        require_positive("kv", pages=pages, page_size=page_size)
        self.page_size = page_size
        self.pool = PagePool(pages)
        self.peak_pages = 0
        self.unshared_at_peak = 0  # what the branches that held them would have needed, with no sharing
        self.unshared_pages = 0
        self._resident: OrderedDict[Branch, None] = OrderedDict()  # coldest first, and so leaves before ancestors

    @property
    def used_pages(self) -> int:
        return self.pool.size - self.pool.free

    @property
    def resident(self) -> Iterable[Branch]:
        """The branches that hold pages."""
        return self._resident.keys()

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def admit(self, tokens: int) -> None:
        """Refuses a path that could not advance even with the whole pool to itself."""
        if (needed := self.pages_for(tokens)) > self.pool.size:
            raise InputError(
                f"The KV pool has {self.pool.size} pages, and one path of {tokens} tokens needs {needed}. "
                f"Set kv.pages={needed} or more, or lower prompt.max_tokens."
            )

    def add(self, tokens: Iterable[int]) -> Branch:
        """Starts a tree."""
        return Branch(array("i", tokens))

    def fork(self, parent: Branch) -> Branch:
        """A child that shares all of its parent's pages."""
        _require_live(parent)
        child = Branch(parent.tokens[:], parent, parent.pages[:], parent.length, parent.reached)
        for page in child.pages:
            self.pool.retain(page)
        parent.children[child] = None
        self._count_unshared(child, 0)
        self._touch(child)
        return child

    def append(self, branch: Branch, tokens: Iterable[int]) -> None:
        """Adds tokens, whose KV is still to be reserved and computed."""
        _require_live(branch)
        branch.tokens.extend(tokens)

    def reuse(self, branch: Branch, limit: int) -> None:
        """Takes over full pages that any tree has computed for the same prefix, up to position `limit`."""
        limit = min(limit, len(branch.tokens))
        while ((column := branch.length // self.page_size) + 1) * self.page_size <= limit:
            page = self.pool.find(self._digest(branch, column))
            if page is None:
                return
            self.pool.retain(page)
            if column < len(branch.pages):
                self.pool.release(branch.pages.pop())
            branch.pages.append(page)
            self._advance(branch, (column + 1) * self.page_size)

    def follow(self, branch: Branch, twin: Branch) -> None:
        """Shares the pages of a branch that has computed more of the same tokens, as far as `branch` has tokens."""
        _require_live(branch)
        length = min(twin.length, len(branch.tokens))
        pages = twin.pages[: self.pages_for(length)]
        same = len(branch.pages)  # pages that they already share
        while same and branch.pages[same - 1] != pages[same - 1]:
            same -= 1
        for page in pages[same:]:
            self.pool.retain(page)
        for page in branch.pages[same:]:
            self.pool.release(page)
        branch.pages[same:] = pages[same:]
        self._advance(branch, length)

    def fits(self, branch: Branch, count: int) -> bool:
        """Whether the next `count` tokens can be reserved now."""
        growth = self.pages_for(branch.length + count) - len(branch.pages)
        return growth + self._must_copy(branch) <= self.pool.free

    def reserve(self, branch: Branch, count: int) -> Write | None:
        """Makes room for the next `count` pending tokens. With too few free pages: None, and nothing changes."""
        _require_live(branch)
        if not 0 < count <= branch.pending:
            raise ValueError(f"Cannot reserve {count} tokens of a branch with {branch.pending} pending.")
        if not self.fits(branch, count):
            return None
        start, end, copy = branch.length, branch.length + count, None
        if self._must_copy(branch):
            copy = branch.pages[-1], self.pool.allocate()
            self.pool.release(copy[0])
            branch.pages[-1] = copy[1]
        branch.pages += [self.pool.allocate() for _ in range(len(branch.pages), self.pages_for(end))]
        self.pool.withdraw(branch.pages[start // self.page_size])  # a branch that has gone may have filled it
        for column in range(start // self.page_size, len(branch.pages)):
            self.pool.filled[branch.pages[column]] = min(end - column * self.page_size, self.page_size)
        # Published before they are computed, so that problems which arrive together compute their prefix once.
        for column in range(start // self.page_size, end // self.page_size):
            self.pool.publish(branch.pages[column], self._digest(branch, column))
        self._advance(branch, end)
        return Write(branch.tokens[start:end].tolist(), start, branch.pages[:], copy)

    def digests(self, branch: Branch, column: int, end: int) -> list[bytes]:
        """Names each page from `column` up to position `end` by its tokens and all those before them."""
        digests = [self.pool.digest(branch.pages[column - 1]) if column else bytes(16)]
        for start in range(column * self.page_size, end, self.page_size):
            tokens = branch.tokens[start : min(start + self.page_size, end)]
            digests.append(blake2b(digests[-1] + tokens.tobytes(), digest_size=16).digest())
        return digests[1:]

    def coldest(self, spare: Container[Branch] = ()) -> Branch | None:
        """The next branch to evict, leaves first."""
        return next((branch for branch in self._resident if branch not in spare), None)

    def evict(self, branch: Branch) -> None:
        """Drops the branch's KV, and keeps its tokens and its place in the tree."""
        for page in reversed(branch.pages):  # the prefix is the more useful part, so it is overwritten last
            self.pool.release(page)
        held, branch.pages, branch.length = len(branch.pages), [], 0
        self._count_unshared(branch, held)
        self._resident.pop(branch, None)

    def prune(self, branch: Branch) -> None:
        """Frees the branch and all its descendants for good."""
        if branch.pruned:
            return
        if parent := branch.parent:
            del parent.children[branch]
        stack = [branch]
        while stack:
            doomed = stack.pop()
            stack += doomed.children
            self.evict(doomed)
            doomed.children, doomed.pruned = {}, True

    def clear(self) -> None:
        """Evicts every branch, empties the prefix index and starts the peak afresh."""
        for branch in list(self._resident):
            self.evict(branch)
        self.pool = PagePool(self.pool.size)
        self.peak_pages = self.unshared_at_peak = 0

    def _must_copy(self, branch: Branch) -> bool:
        """The first to write on in a shared page does so in place: the others never read past their own length."""
        if not (used := branch.length % self.page_size):
            return False
        return self.pool.references[branch.pages[-1]] > 1 and self.pool.filled[branch.pages[-1]] > used

    def _digest(self, branch: Branch, column: int) -> bytes:
        return self.digests(branch, column, (column + 1) * self.page_size)[0]

    def _advance(self, branch: Branch, length: int) -> None:
        if self.pages_for(length) > (held := self.pages_for(branch.length)):
            self._count_unshared(branch, held)
            self._touch(branch)
        branch.length, branch.reached = length, max(length, branch.reached)
        if self.used_pages >= self.peak_pages:
            self.peak_pages, self.unshared_at_peak = self.used_pages, self.unshared_pages

    def _count_unshared(self, branch: Branch, held: int) -> None:
        """After a branch that `held` so many pages has changed. Only paths that no resident branch extends count."""
        if not branch.resident_below:
            self.unshared_pages += len(branch.pages) - held
        change, above = bool(branch.pages) - bool(held), branch.parent
        while change and above is not None:
            if 0 in (above.resident_below, above.resident_below + change):
                self.unshared_pages -= change * len(above.pages)
            above.resident_below += change
            above = above.parent

    def _touch(self, branch: Branch | None) -> None:
        while branch is not None:
            if branch.pages:
                self._resident[branch] = None
                self._resident.move_to_end(branch)
            branch = branch.parent


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Of the prefix that two sequences of tokens share."""
    return sum(takewhile(bool, map(operator.eq, first, second)))


def _require_live(branch: Branch) -> None:
    if branch.pruned:
        raise ValueError("The branch has been pruned.")
