"""Successive halving over problems: setups get more problems, and then samples, only while they may still win."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from branchwise.engine.errors import InputError
from branchwise.engine.evaluation.decision import Limits
from branchwise.engine.search.algorithms import Greedy
from branchwise.engine.search.tree import Algorithm
from branchwise.engine.tuning.candidates import budget_for, cut_greedy_of, greedy_of, least_budget, searches_of
from branchwise.engine.tuning.outcomes import Outcome, Replays, cascades
from branchwise.engine.tuning.pool import Pool
from branchwise.engine.tuning.selection import frontier, is_clearly_behind

log = logging.getLogger(__name__)

POOL_SHARES = 1, 1 / 2, 1 / 4  # of the problems, that the best setup gets samples for, and at most the next two
_FIRST_ROUND, _LEAST_PROBLEMS = 16, 8
_GREEDY_SHARE, _TRAINING_SHARE = 0.25, 0.6  # of a cap. The rest is left for the test side
_NEARLY_FITS = 1.25  # times the limit: a few problems give only a rough cost
_DEAREST_STAGE = 8  # times the limit: a cascade could afford a dearer last stage too seldom to gain from it
_GAIN_OF_DOUBLING = 0.05  # the accuracy that a search may add each time that its solutions double, up to 8 of them
_GAIN_OF_HEAD = 0.05  # that a head which is not fitted yet may add
_SETTLED = 0.7  # of the right greedy answers, that a verifier may accept with no samples
_LEAST_SOLUTIONS = 1.3  # that a limit must allow on average, for a search to be worth its samples


@dataclass(frozen=True)
class Rules:
    limits: Limits
    solutions: int  # a pool's budget pays for about this many
    cap: int  # on all sampled tokens, with those of the test side
    search: Algorithm | None = None  # if the user has set one
    most_budget: int | None = None  # if the user has set one


class Race:
    """Call `decode_greedily`, `sample` and `finish` in turn. Its decisions depend on the pools alone."""

    def __init__(self, pools: Sequence[Pool], rules: Rules) -> None:
        self.pools, self.running, self.rules = pools, list(pools), rules
        self.problems = 0  # on which all that are running can be compared
        self.notes: list[str] = []
        self.searching: list[Pool] = []  # those that have samples for all the problems
        self._replays = Replays()

    @property
    def tokens(self) -> int:
        return sum(pool.tokens for pool in self.pools)

    def greedy(self, pool: Pool, problems: int | None = None) -> Outcome:
        """Returns the outcome of greedy decoding. If its longest solutions break the limits, a budget cuts those."""
        outcomes = self._greedy_by_budget(pool, problems)
        return next((each for each in outcomes if each.share(self.rules.limits) <= 1), outcomes[0])

    def decode_greedily(self) -> None:
        """Doubles the problems in each round, and stops the setups that cannot win."""
        for size in _rounds(len(self.pools[0].problems)):
            self._add_greedy(size)
            self._stop_losers()
            self.problems = min((len(pool.greedy) for pool in self.running), default=self.problems)
            if self.problems < size or not self.running:
                return
            self.running.reverse()  # the model that is loaded goes first

    def sample(self) -> None:
        """Samples for the likeliest setups, and halves them as it doubles the problems."""
        entrants = sorted(filter(self._may_search, self.running), key=self._promise, reverse=True)
        for pool in entrants[len(POOL_SHARES) :]:
            self.note(pool, "got no samples, since others promised more")
        entrants = entrants[: len(POOL_SHARES)]
        for pool in entrants:
            # What a search saves on the problems that it settles at once, it can spend on the others.
            deepest = self._affordable(pool) / (1 - _SETTLED * self.greedy(pool).accuracy)
            budget = max(budget_for(pool.length * min(self.rules.solutions, deepest)), least_budget(pool))
            pool.budget = min(budget, self.rules.most_budget or budget)
        if not (entrants and (problems := self._problems_within_cap(entrants))):
            return
        for places, share in reversed(list(enumerate(POOL_SHARES))):
            entrants, size = entrants[: places + 1], int(share * problems)
            if places and (size < _LEAST_PROBLEMS or len(self.running) == 1):  # this round could decide nothing
                continue
            for pool in entrants:
                log.info("Sampling %d tokens for each of %d problems with %s", pool.budget, size, pool.setup.label)
                pool.add_samples(size)
            entrants = self._best_searchers(entrants, size, places) if places else entrants
        if entrants:
            self.searching, self.problems = entrants, problems

    def finish(self) -> list[Outcome]:
        """Returns the outcome of every candidate that is left: greedy solutions, searches and cascades."""
        alone = {pool: self._alone(pool) for pool in self.running}
        found = [outcome for own in alone.values() for outcome in own]
        if self.rules.limits.max_latency:  # `evaluate` could not confirm a cascade's latency
            return found
        for pool, own in alone.items():
            lasts = [each for other in alone if other is not pool for each in _ends(frontier(alone[other]))]
            for first in self._first_stages(pool, own):
                found += (each for last in lasts if last.accuracy > first.accuracy for each in cascades(first, last))
        return found

    def note(self, pool: Pool, what: str) -> None:
        """Adds a sentence about a setup to the report."""
        self.notes.append(f"{pool.setup.label} {what.removesuffix('.')}.")
        log.info("%s", self.notes[-1])

    def _add_greedy(self, size: int) -> None:
        allowance = int(self.rules.cap * (_GREEDY_SHARE if self.problems else _TRAINING_SHARE))
        for place, pool in enumerate(self.running):
            log.info("Decoding %d problems greedily with %s", size, pool.setup.label)
            pool.add_greedy(size, (allowance - self.tokens) // (len(self.running) - place))
        short = [pool for pool in self.running if len(pool.greedy) < min(size, _LEAST_PROBLEMS)]
        if short == self.running:
            raise InputError(
                f"tune.max_tokens={self.rules.cap} is too few to be sure of {_LEAST_PROBLEMS} solutions from each "
                "model and prompt. Raise it, or lower prompt.max_tokens, with another output."
            )
        for pool in short:
            self._stop(pool, "was not tried, since its longest solutions would not fit in tune.max_tokens")
        self.problems = min(len(pool.greedy) for pool in self.running)

    def _greedy_by_budget(self, pool: Pool, problems: int | None = None) -> list[Outcome]:
        """The first has the setup's own budget."""
        candidates = [greedy_of(pool.setup), *cut_greedy_of(pool)]
        return self._replays.outcomes(pool, candidates, problems or min(self.problems, len(pool.greedy)))

    def _stop_losers(self) -> None:
        shares = {pool: self.greedy(pool).share(self.rules.limits) for pool in self.running}
        leader = max((pool for pool in shares if shares[pool] <= 1), key=self._promise, default=None)
        for pool, share in shares.items():
            own = self.greedy(pool)
            found = f"after {self.problems} problems, with {own.accuracy:.0%} right"
            if leader and self._may_cascade(leader, pool):
                continue
            if share > _NEARLY_FITS:
                self._stop(pool, f"stopped {found}: it takes {share:.1f} times the limit")
            elif leader and is_clearly_behind(own, self.greedy(leader), self._gain(pool) - self._gain(leader) / 2):
                self._stop(pool, f"stopped {found}: it is clearly behind {leader.setup.label}")

    def _best_searchers(self, entrants: Sequence[Pool], size: int, places: int) -> list[Pool]:
        """Ranks by the gain over greedy on these problems, added to the greedy accuracy on all."""
        best = {pool: self._best_within(pool, size) for pool in self.running}
        leader = max(filter(None, best.values()), key=lambda each: each.accuracy, default=None)

        def estimate(pool: Pool) -> float:
            own = best[pool]
            return self.greedy(pool).accuracy + (own.accuracy - self.greedy(pool, size).accuracy if own else 0)

        def may_win(pool: Pool) -> bool:
            own, allowance = best[pool], _GAIN_OF_HEAD if pool.setup.fit else 0
            return not (own and leader and is_clearly_behind(own, leader, allowance))

        kept = sorted(filter(may_win, entrants), key=estimate, reverse=True)[:places]
        for pool in entrants:
            if pool not in kept:
                self.note(pool, f"got samples for only {size} problems, on which its searches were behind")
        return kept

    def _best_within(self, pool: Pool, size: int) -> Outcome | None:
        outcomes = self.greedy(pool, size), *self._searches(pool, size)
        within = (each for each in outcomes if each.share(self.rules.limits) <= 1)
        return max(within, key=lambda each: each.accuracy, default=None)

    def _searches(self, pool: Pool, size: int) -> list[Outcome]:
        if len(pool.samples) < size:
            return []
        return self._replays.outcomes(pool, list(searches_of(pool, self.rules.search)), size)

    def _alone(self, pool: Pool) -> list[Outcome]:
        whole, fitting = self._greedy_by_budget(pool)[0], self.greedy(pool)
        return [whole, *[fitting] * (fitting.stages != whole.stages), *self._searches(pool, self.problems)]

    def _first_stages(self, pool: Pool, own: Sequence[Outcome]) -> list[Outcome]:
        verifiers = list(filter(pool.is_calibrated, pool.verifiers))
        searches = [each for each in own if each.stages[0].verifier in verifiers]
        greedy = self._replays.outcomes(pool, [greedy_of(pool.setup, name) for name in verifiers], self.problems)
        return [*greedy, *(each for each in frontier(searches) if each.share(self.rules.limits) < 1)]

    def _problems_within_cap(self, entrants: Sequence[Pool]) -> int:
        each = max(pool.budget for pool in entrants) * sum(POOL_SHARES[: len(entrants)])
        problems = min(self.problems, int((self.rules.cap * _TRAINING_SHARE - self.tokens) / each))
        if problems < min(self.problems, _FIRST_ROUND):
            self.notes.append("No search was tried, since tune.max_tokens leaves too few tokens for samples.")
            return 0
        return problems

    def _may_search(self, pool: Pool) -> bool:
        own = self.greedy(pool)
        is_wanted = pool.setup.strategy.sampling.temperature > 0 and not isinstance(self.rules.search, Greedy)
        fits = own.share(self.rules.limits) <= 1 and self._affordable(pool) >= _LEAST_SOLUTIONS
        return is_wanted and fits and own.accuracy < 1

    def _may_cascade(self, first: Pool, last: Pool) -> bool:
        limits, whole = self.rules.limits, self._greedy_by_budget(last)[0]
        can_decide = (first.setup.fit or any(map(first.is_calibrated, first.verifiers))) and not limits.max_latency
        return (
            bool(can_decide) and whole.share(limits) <= _DEAREST_STAGE and whole.accuracy > self.greedy(first).accuracy
        )

    def _affordable(self, pool: Pool) -> float:
        """Returns how many solutions the limits pay for, on average."""
        limits = self.rules.limits
        tokens = pool.tokens_for(limits.max_gflop), limits.max_tokens
        return min((each for each in tokens if each is not None), default=math.inf) / pool.length

    def _gain(self, pool: Pool) -> float:
        """Returns what a search may add to the greedy accuracy, which is most where half of the answers are right."""
        if not self._may_search(pool):
            return 0.0
        accuracy, solutions = self.greedy(pool).accuracy, min(self._affordable(pool), self.rules.solutions, 8)
        return _GAIN_OF_DOUBLING * math.log2(solutions) * 2 * math.sqrt(accuracy * (1 - accuracy))

    def _promise(self, pool: Pool) -> float:
        return self.greedy(pool).accuracy + self._gain(pool)

    def _stop(self, pool: Pool, why: str) -> None:
        self.running.remove(pool)
        self.note(pool, why)


def _rounds(problems: int) -> Iterator[int]:
    size = _FIRST_ROUND
    while 1.5 * size <= problems:
        yield size
        size *= 2
    yield problems


def _ends(outcomes: Sequence[Outcome]) -> Sequence[Outcome]:
    """Returns the cheapest and the most accurate of a frontier."""
    return list(dict.fromkeys([outcomes[0], outcomes[-1]]))
