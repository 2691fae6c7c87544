"""The KV cache's bookkeeping: trees of token sequences on shared, copy-on-write pages, with prefix caching.

Any branch can be evicted. It keeps its tokens, and its KV is recomputed like a new prompt's.
"""

import itertools
import operator
from array import array
from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.kv.branch import Branch
from branchwise.engine.kv.pages import PagePool

_next_revision = itertools.count(1).__next__


@dataclass(frozen=True, slots=True)
class Write:
    """Reserved slots for the KV of `tokens`, from position `start` of the page table `pages`."""

    tokens: list[int]
    start: int
    pages: list[int]
    copy: tuple[int, int] | None  # copy-on-write (source, target), to be done before any write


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
        self.unshared_at_peak = 0  # pages that the same branches would have needed at the peak with no sharing
        self.unshared_pages = 0
        self._resident: OrderedDict[Branch, None] = OrderedDict()  # LRU order, so leaves come before ancestors
        self._touched: dict[Branch, None] = {}  # branches used since the LRU order was last updated, in order of use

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
        """Raises if a path of `tokens` tokens would not fit even in an empty pool."""
        if (needed := self.pages_for(tokens)) > self.pool.size:
            raise InputError(
                f"The KV pool has {self.pool.size} pages, and one path of {tokens} tokens needs {needed}. "
                f"Set kv.pages={needed} or more, or lower prompt.max_tokens."
            )

    def add(self, tokens: Iterable[int]) -> Branch:
        """Starts a tree."""
        return Branch(array("i", tokens))

    def fork(self, parent: Branch) -> Branch:
        """Returns a child that shares all of its parent's pages."""
        _require_live(parent)
        child = Branch(array("i"), parent, parent.table[:], parent.length, parent.reached, parent.revision)
        self.pool.share(child.table)
        parent.children[child] = None
        self._count_unshared(child, 0)
        self._touch(child)
        return child

    def append(self, branch: Branch, tokens: Iterable[int]) -> None:
        """Adds tokens, whose KV is still to be reserved and computed."""
        _require_live(branch)
        added = array("i", tokens)
        branch.own += added
        branch.size += len(added)

    def reuse(self, branch: Branch, limit: int) -> None:
        """Looks up the prefix cache, and shares the full pages that any tree has computed, up to position `limit`."""
        first, end = branch.length // self.page_size, min(limit, branch.size) // self.page_size * self.page_size
        for column, digest in enumerate(self._digests(branch, first, end), first):
            if (page := self.pool.find(digest)) is None:
                return
            self.pool.retain(page)
            if column < len(branch.table):
                self.pool.release(branch.table.pop())
            branch.table.append(page)
            branch.revision = _next_revision()
            self._advance(branch, (column + 1) * self.page_size)

    def follow(self, branch: Branch, twin: Branch) -> None:
        """Shares the pages of a branch that has computed more of the same tokens, as far as `branch` has tokens."""
        _require_live(branch)
        length = min(twin.length, branch.size)
        pages = twin.table[: self.pages_for(length)]
        same = len(branch.table)  # pages that they already share
        while same and branch.table[same - 1] != pages[same - 1]:
            same -= 1
        for page in pages[same:]:
            self.pool.retain(page)
        for page in branch.table[same:]:
            self.pool.release(page)
        branch.table[same:], branch.revision = pages[same:], _next_revision()
        self._advance(branch, length)

    def fits(self, branch: Branch, count: int) -> bool:
        """Whether the next `count` tokens can be reserved now."""
        growth = self.pages_for(branch.length + count) - len(branch.table)
        return growth + self._must_copy(branch) <= self.pool.free

    def reserve(self, branch: Branch, count: int) -> Write | None:
        """Reserves the next `count` pending tokens. Returns None, and changes nothing, if too few pages are free."""
        _require_live(branch)
        if not 0 < count <= branch.pending:
            raise ValueError(f"Cannot reserve {count} tokens of a branch with {branch.pending} pending.")
        if not self.fits(branch, count):
            return None
        start, copy = branch.length, self.extend(branch, count)
        return Write(branch.between(start, branch.length).tolist(), start, branch.pages, copy)

    def extend(self, branch: Branch, count: int, unconfirmed: int = 0) -> tuple[int, int] | None:
        """Does `reserve` for tokens that are known to fit, and returns only the write's `copy`.

        A page with any of the branch's last `unconfirmed` tokens stays out of the prefix cache until `publish`.
        """
        pool, size, table = self.pool, self.page_size, branch.table
        first, end, copy = branch.length // size, branch.length + count, None
        if self._must_copy(branch):
            copy = table[-1], pool.allocate()
            pool.release(copy[0])
            table[-1], branch.revision = copy[1], _next_revision()
        for column in range(first, self.pages_for(end)):
            if column == len(table):
                table.append(pool.allocate())
                branch.revision = _next_revision()
            pool.filled[table[column]] = min(end - column * size, size)
            pool.withdraw(table[column])  # a branch that has since released it may have filled it
        if (full := min(end, branch.size - unconfirmed) // size) > first:
            self._publish(branch, first, full)
        self._advance(branch, end)
        return copy

    def take_slot(self, branch: Branch) -> bool:
        """Reserves a branch's one new token by the fast path, if that needs no copy and no eviction."""
        length, size, pool = branch.length, self.page_size, self.pool
        if not (branch.size - 1 == length == branch.reached and branch.own):
            return False
        if used := length % size:
            if pool.filled[page := branch.table[-1]] != used:
                return False
            branch.length = branch.reached = length + 1
        elif pool.free:
            branch.table.append(page := pool.allocate())
            branch.revision = _next_revision()
            self._advance(branch, length + 1)
        else:
            return False
        pool.filled[page] = used + 1
        if used + 1 == size and branch.own[-1] >= 0:  # a placeholder's page must wait
            self.publish(branch, length + 1)
        return True

    def publish(self, branch: Branch, end: int) -> None:
        """Adds the page that ends at position `end` to the prefix cache, if the branch still holds it."""
        if branch.length >= end:
            self._publish(branch, end // self.page_size - 1, end // self.page_size)

    def truncate(self, branch: Branch, length: int) -> None:
        """Removes the branch's own tokens from position `length` on. No child may share them."""
        del branch.own[len(branch.own) - (branch.size - length) :]
        branch.size, held = length, len(branch.table)
        while len(branch.table) > self.pages_for(length):
            self.pool.release(branch.table.pop())
            branch.revision = _next_revision()
        branch.length, branch.reached = min(branch.length, length), min(branch.reached, length)
        self._count_unshared(branch, held)

    def digests(self, branch: Branch, column: int, end: int) -> list[bytes]:
        """Returns the prefix hash of each page from `column` up to position `end`: of its tokens and all earlier."""
        return list(self._digests(branch, column, end))

    def coldest(self, spare: Container[Branch] = ()) -> Branch | None:
        """Returns the next branch to evict: the least recently used that is not in `spare`, leaves first."""
        for touched in self._touched:
            branch: Branch | None = touched
            while branch is not None:
                if branch.table:
                    self._resident.move_to_end(branch)
                branch = branch.parent
        self._touched.clear()
        return next((branch for branch in self._resident if branch not in spare), None)

    def evict(self, branch: Branch) -> None:
        """Drops the branch's KV, and keeps its tokens and its place in the tree."""
        if held := len(branch.table):
            self.pool.release_all(branch.table)
            branch.table, branch.length, branch.revision = array("i"), 0, 0
            self._count_unshared(branch, held)
            del self._resident[branch]
        if branch in self._touched:
            del self._touched[branch]
            if branch.parent and not branch.parent.pruned:
                self._touch(branch.parent)

    def prune(self, branch: Branch) -> None:
        """Frees the branch and all its descendants permanently."""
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

    def clear(self, pages: int | None = None) -> None:
        """Evicts every branch, empties the prefix cache and resets the peak. `pages` resizes the pool."""
        for branch in list(self._resident):
            self.evict(branch)
        self.pool = PagePool(pages or self.pool.size)
        self._touched.clear()
        self.peak_pages = self.unshared_at_peak = 0

    def _must_copy(self, branch: Branch) -> bool:
        """Decides copy-on-write. The first writer appends in place, since the others never read past their length."""
        if not (used := branch.length % self.page_size):
            return False
        return self.pool.references[branch.table[-1]] > 1 and self.pool.filled[branch.table[-1]] > used

    def _publish(self, branch: Branch, first: int, end: int) -> None:
        """Adds full pages to the prefix cache before they are computed, so that concurrent problems share a prefix."""
        for column, digest in enumerate(self._digests(branch, first, end * self.page_size), first):
            self.pool.publish(branch.table[column], digest)

    def _digests(self, branch: Branch, column: int, end: int) -> Iterator[bytes]:
        if end > (start := column * self.page_size):
            digest, tokens = (
                self.pool.digest(branch.table[column - 1]) if column else bytes(16),
                branch.between(start, end),
            )
            for first in range(0, len(tokens), self.page_size):
                yield (digest := blake2b(digest + tokens[first : first + self.page_size], digest_size=16).digest())

    def _advance(self, branch: Branch, length: int) -> None:
        if self.pages_for(length) > (held := self.pages_for(branch.length)):
            self._count_unshared(branch, held)
            self._touch(branch)
        branch.length, branch.reached = length, max(length, branch.reached)
        if (used := self.used_pages) >= self.peak_pages:
            self.peak_pages, self.unshared_at_peak = used, self.unshared_pages

    def _count_unshared(self, branch: Branch, held: int) -> None:
        """Updates `unshared_pages` for a branch that had `held` pages. Counts paths no resident branch extends."""
        if branch.resident_below:
            return
        self.unshared_pages += len(branch.table) - held
        change, above = bool(branch.table) - bool(held), branch.parent
        while change and above is not None:
            above.resident_below += change
            if 0 not in (above.resident_below, above.resident_below - change):
                return
            self.unshared_pages -= change * len(above.table)
            above = None if above.table else above.parent

    def _touch(self, branch: Branch) -> None:
        """Marks the branch as used. Its ancestors count as used too, but are visited only when eviction is needed."""
        if branch.table:
            self._resident[branch] = None
        self._touched.pop(branch, None)
        self._touched[branch] = None


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns the length of the common prefix of two token sequences."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _require_live(branch: Branch) -> None:
    if branch.pruned:
        raise ValueError("The branch has been pruned.")
