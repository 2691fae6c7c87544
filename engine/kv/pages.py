"""Reference counts for a fixed set of pages, and the prefix cache's index of full pages by prefix hash."""

from array import array
from collections import OrderedDict

import numpy as np


class PagePool:
    """A page with no references is free. It stays in the index, and can be reused, until it is allocated again."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.references = array("i", [0]) * size
        self._counts = np.frombuffer(self.references, np.int32)  # a view, to update a whole page table at once
        self.filled = [0] * size  # slots written
        self._blank = array("i", reversed(range(size)))  # free and not indexed: allocated first
        self._stale: OrderedDict[int, None] = OrderedDict()  # free and indexed, oldest first
        self._digests: dict[int, bytes] = {}
        self._index: dict[bytes, dict[int, None]] = {}  # identical siblings each fill a page with the same tokens

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._stale)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._stale.popitem(last=False)
            self.withdraw(page)
        self.references[page] = 1
        return page

    def retain(self, page: int) -> None:
        if self.references[page] == 0:
            del self._stale[page]
        self.references[page] += 1

    def release(self, page: int) -> None:
        assert self.references[page] > 0
        self.references[page] -= 1
        if self.references[page] == 0:
            self._free(page)

    def share(self, table: "array[int]") -> None:
        """Retains pages that are all in use."""
        self._counts[np.frombuffer(table, np.int32).astype(np.intp)] += 1

    def release_all(self, table: "array[int]") -> None:
        """Releases from the end, so that the prefix, which is the more useful part, is overwritten last."""
        pages = np.frombuffer(table, np.int32)[::-1].astype(np.intp)
        self._counts[pages] = left = self._counts[pages] - 1
        for page in pages[left == 0].tolist():
            self._free(page)

    def publish(self, page: int, digest: bytes) -> None:
        self._digests[page] = digest
        self._index.setdefault(digest, {})[page] = None

    def withdraw(self, page: int) -> None:
        """Takes a page that is about to be overwritten out of the index, if it is there."""
        if digest := self._digests.pop(page, None):
            del self._index[digest][page]
            if not self._index[digest]:
                del self._index[digest]

    def digest(self, page: int) -> bytes:
        return self._digests[page]

    def find(self, digest: bytes) -> int | None:
        """Returns a page with this digest, preferring one in use, since sharing that takes no free page."""
        return max(self._index.get(digest, ()), key=self.references.__getitem__, default=None)

    def _free(self, page: int) -> None:
        if page in self._digests:
            self._stale[page] = None
        else:
            self._blank.append(page)
