"""Forecasts the lengths of rollouts, from which the budget tells how many it is likely to pay for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_ALLOWANCE, _MOST_CREDIT = 0.08, 0.5  # shares of a budget. Each search adds the first to the credit
_REMEMBERED_ROLLOUTS = 64
_HISTORY_WEIGHT = 2  # the most rollouts that earlier problems count as, since problems differ
_GUESSED_STEPS = 2  # of the greatest length, in a rollout of an engine that has written none
_STEADY_ROLLOUTS, _STEADY_SPREAD = 3, 0.5  # the second is a standard deviation over a mean


@dataclass
class History:
    """What an engine's earlier searches say about the next one."""

    length: float = 0.0  # the mean tokens of a rollout
    rollouts: int = 0
    credit: float = _ALLOWANCE  # the share of its budget that a search may risk discarding

    def add_rollout(self, tokens: int) -> None:
        self.rollouts = min(self.rollouts + 1, _REMEMBERED_ROLLOUTS)  # from then on, the older ones fade
        self.length += (tokens - self.length) / self.rollouts

    def add_search(self, discarded_share: float) -> None:
        """Charges what was discarded, so that a run discards about the allowance at most, however wrong the odds."""
        self.credit = min(_MOST_CREDIT, self.credit + _ALLOWANCE - discarded_share)


class Forecast:
    """Follows one search. It errs on the long side, since a late start costs less than discarded work."""

    def __init__(self, step_tokens: int, history: History) -> None:
        self.in_turn = 0  # rollouts that have ended with no earlier one still going, and so not for being short
        self._history, self._step_tokens = history, step_tokens
        self._usual = history.length or _GUESSED_STEPS * step_tokens
        self._weight = min(history.rollouts, _HISTORY_WEIGHT)
        self._steps = self._longest_step = 0
        self._ended = self._ended_tokens = self._ended_squares = self._longest = 0

    def add_step(self, tokens: int) -> None:
        self._steps, self._longest_step = self._steps + 1, max(self._longest_step, tokens)

    def add_rollout(self, tokens: int) -> None:
        self._ended, self._ended_tokens = self._ended + 1, self._ended_tokens + tokens
        self._ended_squares, self._longest = self._ended_squares + tokens**2, max(self._longest, tokens)
        self._history.add_rollout(tokens)

    @property
    def step(self) -> int:
        """The tokens to allow for a step: the most that one may take, falling to the most that one has taken."""
        return max(self._longest_step, 2 * self._step_tokens // (self._steps + 2))

    def generous_length(self, going: Sequence[int]) -> float:
        """Returns the usual length, or the greatest in this search. `going` has those of its unfinished rollouts."""
        return max(self._usual, self._longest, *going)

    def is_steady(self, going: Sequence[int]) -> bool:
        """Returns whether a few rollouts have ended in turn, and lengths vary little."""
        if self.in_turn < _STEADY_ROLLOUTS:
            return False
        mean = self._ended_tokens / self._ended
        squares = self._ended_squares - self._ended * mean**2 + sum(max(0, tokens - mean) ** 2 for tokens in going)
        return squares / self._ended <= (_STEADY_SPREAD * mean) ** 2

    def rest(self, rollouts: int, written: int) -> float:
        """Returns the tokens that so many unfinished rollouts are yet to write, plus a standard deviation.

        A rollout is taken to be as likely to end at one token as at any other. Its mean rest is then all the tokens so
        far, with those `written` by the unfinished, over the ended rollouts. That allows for short ones ending first.
        """
        if not (ended := self._ended + self._weight):
            return math.inf
        mean = (self._ended_tokens + written + self._weight * self._usual) / ended
        return mean * (rollouts + math.sqrt(rollouts + rollouts**2 / ended))
