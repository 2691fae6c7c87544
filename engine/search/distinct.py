"""Counts tokens as if none were ever computed twice, so that a cost depends on the tree and not on the cache."""

from collections.abc import Iterable

from branchwise.engine.search.node import Node


class Trie:
    """Its length is the number of tokens added, where sequences that start alike share their start."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self._places)

    def add(self, tokens: Iterable[int], place: int = 0) -> int:
        """Continues from a place that an earlier call returned, or from the start."""
        for token in tokens:
            place = self._places.setdefault((place, token), len(self._places) + 1)
        return place


def distinct_tokens(root: Node) -> int:
    """Counts what the generator must be fed after the prompt. A solution's last token is never fed."""
    trie, places = Trie(), {root: 0}
    for node in root.walk():
        if node.parent:
            places[node] = trie.add(node.tokens[: len(node.tokens) - node.terminal], places[node.parent])
    return len(trie)
