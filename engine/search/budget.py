"""Shares a problem's tokens among concurrent samples, so that timing never decides who gets the last ones.

Claims are served in the order in which they were made. One gets its whole cap as soon as that is safe however the
earlier ones turn out; otherwise it waits for them, and gets what is left. So each gets exactly what it would have got
had they run one after another.

A rollout's cap is far above its usual length, so few are safe at a time. The others are admitted optimistically: they
write while they wait, as long as the budget is likely to cover them, and keep what it turns out to cover. Admission
decides how fast a search is and how much it discards, and nothing else.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from branchwise.engine.search.forecast import Forecast, History

# Shares of a budget. The stake is what would be discarded if every open claim used its whole cap.
_LEAST_STAKE, _MOST_STAKE = 0.05, 0.5
_ADVANCE = 0.35  # is staked on top of the credit, while the odds are good

_LONG_SHOTS = 2  # rollouts that are admitted after the likely ones, each for the least stake


@dataclass(eq=False, slots=True)
class Claim:
    cap: int
    granted: int  # until it is served, the most that it could get
    rollout: bool = False
    used: int = 0
    optimistic: bool = False  # it is a rollout that was not served at once
    provisional: bool = False  # what it has written may yet be discarded
    ended: bool = False  # it has written a whole solution
    served: asyncio.Event = field(default_factory=asyncio.Event)
    admitted: asyncio.Event = field(default_factory=asyncio.Event)  # set while it may write


class _Outlook(NamedTuple):
    """The tokens that the earlier claims leave to a provisional one: at least, probably, and at most."""

    claim: Claim
    least: int
    likely: float
    most: int

    def stake(self, step: int, writing: bool) -> int:
        """A step that runs past the grant is written again, so all of it is at stake."""
        reach = self.claim.used + step * writing
        return 0 if reach < self.least else min(reach, reach - self.least + step)


class Budget:
    def __init__(self, tokens: int, step_tokens: int, history: History, crowded: Callable[[], bool]) -> None:
        """`step_tokens` is the most that one step takes. No step is admitted while the policy is `crowded`."""
        self.spent = self.discarded = 0
        self._tokens, self._history, self._forecast = tokens, history, Forecast(step_tokens, history)
        self.optimistic = True  # if not, each rollout waits until it is served
        self._reserved, self._crowded = 0, crowded
        self._served: dict[Claim, None] = {}
        self._waiting: deque[Claim] = deque()
        self._review_due = False

    @property
    def remaining(self) -> int:
        return self._tokens - self.spent

    def claim(self, cap: int, rollout: bool = False) -> Claim:
        """Joins the queue. Await `served`, use at most `granted` tokens, and `settle` whatever happens."""
        cap = min(cap, self.remaining)
        claim = Claim(cap, cap, rollout)
        self._waiting.append(claim)
        self._serve()
        claim.optimistic = claim.provisional = self.optimistic and rollout and not claim.served.is_set()
        return claim

    async def admit(self, claim: Claim) -> bool:
        """Waits until a provisional claim may write a step. Returns False once it is served."""
        await claim.admitted.wait()
        return not claim.served.is_set()

    def wrote(self, claim: Claim, tokens: int) -> None:
        """Takes note of a rollout's step. A claim that still waits must be admitted again for its next one."""
        self._forecast.add_step(tokens)
        if not claim.served.is_set():
            claim.admitted.clear()
        self._serve()

    def end(self, claim: Claim, spare: int) -> None:
        """Takes note that a rollout needs at most `spare` tokens more, which lets later claims be served sooner."""
        claim.cap, claim.ended = min(claim.cap, claim.used + spare), True
        self._forecast.add_rollout(claim.used)
        self._serve()

    def keep(self, claim: Claim, tokens: int) -> None:
        """Discards all but the first `tokens` that a provisional claim has written."""
        self.discarded += claim.used - tokens
        claim.used, claim.provisional = tokens, False

    def settle(self, claim: Claim) -> None:
        if claim.served.is_set():
            self._forecast.in_turn += claim.ended and claim is next(iter(self._served))
            del self._served[claim]
            self._reserved -= claim.granted
        else:
            self._waiting.remove(claim)
        self.spent += claim.used
        self._serve()

    def close(self) -> None:
        """Tells the history what this search has discarded."""
        self._history.add_search(self.discarded / self._tokens)

    def _serve(self) -> None:
        while self._waiting and (self._waiting[0].cap <= self.remaining - self._reserved or not self._reserved):
            claim = self._waiting.popleft()
            claim.granted = min(claim.cap, self.remaining)
            self._served[claim] = None
            self._reserved += claim.granted
            claim.served.set()
            claim.admitted.set()
        if self._waiting and self._waiting[0].rollout and not self._review_due:
            self._review_due = True  # once for all the steps that end in one pass
            asyncio.get_running_loop().call_soon(self._review)

    def _review(self) -> None:
        """Admits the next step of each rollout that is likely to be covered, in order, while the stake may grow."""
        self._review_due = False
        if self._crowded():
            return
        claims, step = [*self._served, *self._waiting], self._forecast.step
        going = [claim.used for claim in claims if not claim.ended]
        length = self._forecast.generous_length(going)
        all_fit = sum(claim.used if claim.ended else min(claim.cap, length) for claim in claims) <= self.remaining
        share = self._history.credit + _ADVANCE * (all_fit or self._forecast.is_steady(going))
        outlooks = self._outlooks(claims, sum(going))
        free = min(max(share, _LEAST_STAKE), _MOST_STAKE) * self._tokens - self.discarded
        free -= sum(each.stake(step, each.claim.admitted.is_set()) for each in outlooks)
        long_shots = 0
        for outlook in outlooks:
            if (claim := outlook.claim).ended:
                continue
            unlikely = 0 if all_fit else claim.used + step - max(0, outlook.likely)
            long_shots += unlikely > 0
            if claim.used >= outlook.most or long_shots > _LONG_SHOTS or unlikely > _LEAST_STAKE * self._tokens:
                return
            if not claim.admitted.is_set():
                if (more := outlook.stake(step, True) - outlook.stake(step, False)) > max(0, free):
                    return
                free -= more
                claim.admitted.set()

    def _outlooks(self, claims: Sequence[Claim], written: int) -> list[_Outlook]:
        """`written` is the tokens of all the claims that have not ended."""
        outlooks, least, most, going = [], self.remaining, self.remaining, 0
        for claim in claims:
            if claim.provisional:
                likely = max(least, most - self._forecast.rest(going, written))
                outlooks.append(_Outlook(claim, least, likely, most))
            least, most, going = least - claim.cap, most - claim.used, going + (not claim.ended)
        return outlooks
