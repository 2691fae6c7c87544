"""Everything that decides how one problem is searched."""

from dataclasses import dataclass, field

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search.tree import Algorithm
from branchwise.engine.search.verifier import AGGREGATIONS, Confidence, Verifier
from branchwise.engine.search.voting import VOTES
from branchwise.engine.tasks.auto import Auto
from branchwise.engine.tasks.task import Task

MAX_BUDGET = 2**24
UNDECIDED = Auto()


@dataclass(frozen=True)
class Strategy:
    search: Algorithm
    verifier: Verifier | None = field(default_factory=Confidence)
    budget: int | None = None  # the most tokens that the generator may sample for one problem. None: the prompt's
    vote: str = "weighted"
    aggregation: str | None = None  # by default, the verifier's own
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    task: Task = UNDECIDED  # by default the one that the verifier was trained on, if any

    @property
    def taps(self) -> tuple[int, ...]:
        """The generator's layers that the verifier reads."""
        return self.verifier.taps if self.verifier else ()

    def __post_init__(self) -> None:
        require_positive("", budget=self.budget)
        if (self.budget or 0) > MAX_BUDGET:
            raise InputError(f"budget can be at most {MAX_BUDGET} tokens, not {self.budget}.")
        if self.vote not in VOTES:
            raise InputError(f"vote must be one of {', '.join(VOTES)}, not {self.vote!r}.")
        if self.aggregation is not None and self.aggregation not in AGGREGATIONS:
            raise InputError(f"aggregation must be one of {', '.join(AGGREGATIONS)}, not {self.aggregation!r}.")
        guided = getattr(self.search, "needs_verifier", False)
        if guided and self.verifier and not self.verifier.scores_steps:
            raise InputError("This search ranks steps, and the verifier scores whole solutions. Set search=best_of_n.")
        if self.verifier is None and (self.vote == "best" or guided):
            raise InputError("This search or vote ranks by score, and there is no verifier. Set verifier=confidence.")
