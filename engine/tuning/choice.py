"""What the training side has decided, as plain data: what to confirm, and what it was chosen from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from branchwise.engine.evaluation.decision import Limits
from branchwise.engine.tuning.candidates import Candidate, least_budget
from branchwise.engine.tuning.outcomes import Outcome
from branchwise.engine.tuning.pool import Pool
from branchwise.engine.tuning.race import Race
from branchwise.engine.tuning.sampler import GIVEN, NONE
from branchwise.engine.tuning.selection import best_buy, frontier, picks

FORMAT_VERSION = 1

_MOST_ROWS = 16  # of the frontier's table


@dataclass(frozen=True)
class Option:
    """A candidate or a cascade, with its figures on the training side."""

    label: str
    stages: tuple[Candidate, ...]
    accuracy: float
    gflop: float | None
    latency: float  # an estimate of the p90
    tokens: float
    share: float  # of the limit
    majority: Candidate  # a vote of its first stage's model, at about its cost


@dataclass(frozen=True)
class Choice:
    picks: tuple[Option, ...]  # the best buy, and then its fallbacks. Empty if nothing fits the limit
    greedy: Option  # the best within the limit, or else the cheapest
    frontier: tuple[Option, ...]
    notes: tuple[str, ...]
    problems: int
    sampled_tokens: int

    def table(self, limits: Limits) -> list[list[str]]:
        """Returns the frontier, with the pick and the best greedy decoding in it."""
        step = -(-len(self.frontier) // _MOST_ROWS)
        shown = {
            each.label: each for each in (*self.frontier[::-step], *self.frontier[:1], self.greedy, *self.picks[:1])
        }
        rows = [
            [f"The frontier, on {self.problems} training problems", "accuracy", "GFLOP", "tokens", "p90, about", ""]
        ]
        for each in sorted(shown.values(), key=lambda each: each.accuracy):
            gflop = "-" if each.gflop is None else f"{each.gflop:,.1f}"
            mark = "the pick" if each in self.picks[:1] else "over the limit" if each.share > 1 else ""
            rows.append(
                [each.label, f"{each.accuracy:.1%}", gflop, f"{each.tokens:,.0f}", f"{each.latency:.2g} s", mark]
            )
        return [row if limits.max_latency else [*row[:4], row[5]] for row in rows]


def choose(race: Race) -> Choice:
    limits, pools = race.rules.limits, {pool.setup.name: pool for pool in race.pools}
    tried = [race.greedy(pool) for pool in race.pools if pool.greedy]
    outcomes = race.finish()
    within = [own for pool in race.running if (own := race.greedy(pool)).share(limits) <= 1]
    greedy = best_buy(within) if within else min(tried, key=lambda each: each.share(limits))
    ranked = picks(outcomes, limits)
    greedy = next((each for each in within if ranked and each.stages == ranked[0].stages), greedy)

    def options(some: Sequence[Outcome]) -> tuple[Option, ...]:
        return tuple(_option(each, pools, limits) for each in some)

    return Choice(
        options(ranked),
        _option(greedy, pools, limits),
        options(frontier(outcomes or tried)),
        tuple(race.notes),
        race.problems,
        race.tokens,
    )


def _option(outcome: Outcome, pools: Mapping[str, Pool], limits: Limits) -> Option:
    label = " ".join(stage.label(pools[stage.setup].setup) for stage in outcome.stages)
    majority = _majority(outcome, pools[outcome.stages[0].setup])
    return Option(label, outcome.stages, outcome.accuracy, *outcome.costs, outcome.share(limits), majority)


def _majority(outcome: Outcome, pool: Pool) -> Candidate:
    """A vote takes two solutions at least, so beside a cheaper pick it costs more."""
    (first, *others), (gflop, _, tokens) = outcome.stages, outcome.costs
    scores_for_free = first.verifier != GIVEN or not any(each.scoring_flops for each in pool.greedy)
    if first.search == "best_of_n" and scores_for_free and not others:
        return replace(first, verifier=NONE)
    return Candidate(first.setup, "best_of_n", max(round(pool.tokens_for(gflop) or tokens), least_budget(pool)))
