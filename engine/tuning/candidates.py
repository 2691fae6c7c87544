"""The ways of answering that are tried, as plain data."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from branchwise.engine.search.algorithms import Adaptive, BestOfN, EarlyStop, Greedy
from branchwise.engine.search.tree import Algorithm
from branchwise.engine.tuning.pool import Pool, Setup
from branchwise.engine.tuning.sampler import CONFIDENCE, GIVEN, HEAD, NONE

# These take whole solutions from the root, so a pool holds all that they can ask for.
SEARCHES: dict[str, Any] = {"greedy": Greedy, "best_of_n": BestOfN, "early_stop": EarlyStop, "adaptive": Adaptive}

_WHOLE_SAMPLES = {"keep": 0.0}  # of `Adaptive`, which would otherwise sample steps again
_MARGINS = 0.5, 1, 2, 3  # times the default
_LEAST_BUDGET = 16
_BUDGETS = sorted(factor << power for factor in (2, 3) for power in range(3, 23))


@dataclass(frozen=True)
class Candidate:
    """One search of one setup, alone or as a stage of a cascade."""

    setup: str
    search: str
    budget: int
    verifier: str = NONE
    options: dict[str, Any] = field(default_factory=dict, hash=False)  # of the search
    threshold: float | None = None  # under which the next stage answers

    @property
    def algorithm(self) -> Algorithm:
        found: Algorithm = SEARCHES[self.search](**self.options)
        return found

    def label(self, setup: Setup) -> str:
        scorer = {NONE: "", CONFIDENCE: "confidence", HEAD: "a fitted head", GIVEN: setup.given}[self.verifier]
        how = {"greedy": "greedy decoding", "best_of_n": "best_of_n" if scorer else "majority voting"}
        parts = [f"{setup.label} with {how.get(self.search, self.search)}"]
        parts += [f"scored by {scorer}"] if scorer else []
        parts += [f"{key} {self.options[key]:g}" for key in ("n", "margin") if self.options.get(key)]
        parts += [f"budget {self.budget}"] if (self.search, self.budget) != ("greedy", setup.greedy_budget) else []
        return ", ".join(parts) + ("" if self.threshold is None else f"; under a score of {self.threshold:g},")

    def most_tokens(self, setup: Setup) -> int:
        """Returns the most that it can sample for one problem."""
        return min(setup.longest, self.budget) if self.search == "greedy" else self.budget


def greedy_of(setup: Setup, verifier: str = NONE) -> Candidate:
    return Candidate(setup.name, "greedy", setup.greedy_budget, verifier)


def cut_greedy_of(pool: Pool) -> list[Candidate]:
    """Returns greedy decoding at each round budget that cuts some of the solutions but not most, the largest first."""
    lengths = [each.tokens for each in pool.greedy]
    budgets = (budget for budget in reversed(_BUDGETS) if median(lengths) <= budget < max(lengths))
    return [Candidate(pool.setup.name, "greedy", budget) for budget in budgets]


def budget_for(tokens: float) -> int:
    """Returns the nearest round budget."""
    return min(_BUDGETS, key=lambda budget: abs(budget - tokens))


def least_budget(pool: Pool) -> int:
    """Returns the smallest round budget that pays for a vote."""
    return next((budget for budget in _BUDGETS if budget >= max(_LEAST_BUDGET, 2 * pool.length)), _BUDGETS[-1])


def searches_of(pool: Pool, search: Algorithm | None) -> Iterator[Candidate]:
    """Yields what to replay on a pool's samples. A `search` that the user has set is the only one."""
    least, name, verifiers = least_budget(pool), pool.setup.name, pool.verifiers
    budgets = [*(budget for budget in _BUDGETS if least <= budget < pool.budget), pool.budget]
    yield from (Candidate(name, "best_of_n", budget) for budget in budgets if search is None)
    for verifier in verifiers or [NONE]:
        for kind, options, tried in _searches(search, budgets):
            options |= _WHOLE_SAMPLES if kind == "adaptive" else {}
            yield from (Candidate(name, kind, budget, verifier, options) for budget in tried)


def _searches(own: Any, budgets: Sequence[int]) -> Iterator[tuple[str, dict[str, Any], Sequence[int]]]:
    if own is not None:
        yield next(name for name, kind in SEARCHES.items() if type(own) is kind), asdict(own), budgets
        return
    few = budgets[::-2][:2]  # for the searches that decide for themselves how much of a budget to spend
    yield "best_of_n", {}, budgets
    yield "early_stop", {}, few
    for factor in _MARGINS:
        yield "adaptive", {"margin": round(factor * Adaptive().margin, 4)}, few
