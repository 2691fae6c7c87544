"""Shares a problem's tokens among concurrent samples, so that timing never decides who gets the last ones.

Claims are served in the order in which they were made. One gets its whole cap as soon as that is safe however the
earlier ones turn out; otherwise it waits for them, and gets what is left. So each gets exactly what it would have got
had they run one after another.
"""

import asyncio
from collections import deque
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Claim:
    cap: int
    granted: int = 0
    used: int = 0
    served: asyncio.Event = field(default_factory=asyncio.Event)


class Budget:
    def __init__(self, tokens: int) -> None:
        self.spent = 0
        self._tokens = tokens
        self._reserved = 0
        self._waiting: deque[Claim] = deque()

    @property
    def remaining(self) -> int:
        return self._tokens - self.spent

    def claim(self, cap: int) -> Claim:
        """Joins the queue. Await `served`, use at most `granted` tokens, and `settle` whatever happens."""
        claim = Claim(cap)
        self._waiting.append(claim)
        self._serve()
        return claim

    def lower(self, claim: Claim, cap: int) -> None:
        """For a waiting claim that is known to need less, which lets it and later ones be served sooner."""
        claim.cap = min(claim.cap, cap)
        self._serve()

    def settle(self, claim: Claim) -> None:
        if not claim.served.is_set():
            self._waiting.remove(claim)
        self._reserved -= claim.granted
        self.spent += claim.used
        self._serve()

    def _serve(self) -> None:
        while self._waiting and (self._waiting[0].cap <= self.remaining - self._reserved or not self._reserved):
            claim = self._waiting.popleft()
            claim.granted = min(claim.cap, self.remaining)
            self._reserved += claim.granted
            claim.served.set()
