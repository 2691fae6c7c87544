"""Prefix-aware routing: picks a replica that has seen the prompt's prefix, unless that replica is overloaded."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

Replica = TypeVar("Replica", bound=Hashable)

_BLOCK = 256  # characters. A shorter common prefix is cheap to recompute
_MOST_BLOCKS = 2**16  # remembered for each replica: more than its pool holds
_SLACK = 1.25  # prefix affinity wins up to this multiple of the mean load


class Router(Generic[Replica]):
    """Matches by text, since the gateway has no tokenizer. It tracks what it has sent, not what is still cached."""

    def __init__(self) -> None:
        self._seen: dict[Replica, OrderedDict[int, None]] = {}

    def choose(self, text: str, loads: Mapping[Replica, int]) -> Replica:
        """`loads` has the requests in flight on each replica that can take this one."""
        blocks = [0]
        for end in range(_BLOCK, len(text) + 1, _BLOCK):
            blocks.append(hash((blocks[-1], text[end - _BLOCK : end])))
        most = math.ceil(_SLACK * (sum(loads.values()) + 1) / len(loads))

        def appeal(replica: Replica) -> tuple[bool, int, int]:
            seen = self._seen.setdefault(replica, OrderedDict())
            return loads[replica] < most, sum(block in seen for block in blocks[1:]), -loads[replica]

        seen = self._seen[chosen := max(loads, key=appeal)]
        for block in reversed(blocks):  # so that the prefix is evicted last
            seen[block] = None
            seen.move_to_end(block)
        while len(seen) > _MOST_BLOCKS:
            seen.popitem(last=False)
        return chosen
