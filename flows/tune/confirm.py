"""Evaluates the pick on the test side, beside greedy decoding and majority voting."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from branchwise.engine.evaluation.comparison import Evaluation
from branchwise.engine.evaluation.run import sampled_tokens
from branchwise.engine.tuning.candidates import Candidate
from branchwise.engine.tuning.choice import Choice, Option
from branchwise.engine.tuning.pool import Setup
from branchwise.flows import cascade, evaluate
from branchwise.flows.config.settings import Settings
from branchwise.flows.runs.run import Run
from branchwise.flows.tune.plan import Plan
from branchwise.flows.tune.setups import settings_of

log = logging.getLogger(__name__)

_MOST_PICKS = 3


@dataclass(frozen=True)
class Confirmed:
    label: str
    stages: tuple[Candidate, ...]
    settings: Settings
    run: Run


class Confirmation:
    """Only a pick's cost on the test side can move it on to the next pick. Its accuracy there chooses nothing."""

    def __init__(self, run: Run, plan: Plan, choice: Choice, setups: Mapping[str, Setup]) -> None:
        self._run, self._plan, self._choice, self._setups = run, plan, choice, setups
        self._left = plan.rules.cap - choice.sampled_tokens
        self._problems = min(len(plan.test), self._left // self._most_tokens(*choice.picks[:1]))
        self.done: dict[str, Confirmed] = {}  # by role: pick, pick-2, ..., greedy and majority
        self.pick: str | None = None  # the role of the one that keeps the limits

    @property
    def is_affordable(self) -> bool:
        return self._problems > 0

    def evaluate_all(self) -> None:
        limits, greedy = self._plan.settings.choose, self._choice.greedy
        tried: list[Option] = []
        most = 1.0  # of the limit, by the training side's figures
        for pick in self._choice.picks:
            if self.pick or len(tried) == _MOST_PICKS:
                break
            if pick.share <= most and self._problems * self._most_tokens(pick) <= self._left:
                tried.append(pick)
                role = "greedy" if pick == greedy else "pick" + f"-{len(tried)}" * (len(tried) > 1)
                share = limits.share_of(self._evaluate(role, pick.label, pick.stages))
                if share <= 1:
                    self.pick = role
                else:
                    log.info("%s takes %.2f times the limit on the test side.", pick.label, share)
                    most = pick.share / share
        if limits.admit(self._evaluate("greedy", greedy.label, greedy.stages)):
            self.pick = self.pick or "greedy"
        if tried and all(each.stages != (tried[-1].majority,) for each in self.done.values()):
            vote = tried[-1].majority
            self._evaluate("majority", vote.label(self._setups[vote.setup]), (vote,))

    def _most_tokens(self, pick: Option | None = None) -> int:
        """Returns the most that a pick and its baselines can sample for one problem."""
        runs = {self._choice.greedy.stages, *((pick.stages, (pick.majority,)) if pick else ())}
        return sum(stage.most_tokens(self._setups[stage.setup]) for stages in runs for stage in stages)

    def _evaluate(self, role: str, label: str, stages: tuple[Candidate, ...]) -> Evaluation:
        if role not in self.done:
            settings = settings_of(stages, self._plan.setups, self._run.folder)
            data = replace(settings.data, limit=self._problems)
            placed = replace(settings, data=data, output=str(self._run.folder / f"evaluate-{role}"), run_name=None)
            placed = replace(placed, experiment=self._plan.settings.experiment or "branchwise-tune")
            if len(stages) > 1:
                run = cascade.cascade_flow(placed, self._plan.seen)
            else:
                run = evaluate.evaluate_flow(placed, self._replayable(), role, self._plan.seen)
            self.done[role] = Confirmed(label, stages, settings, run)
            self._left -= sampled_tokens(run.folder)
        return Evaluation.read(self.done[role].run.folder, label)

    def _replayable(self) -> list[Run]:
        if self._plan.settings.choose.max_latency:  # a replay has no latency
            return []
        runs = [each.run for each in self.done.values()]
        return [Run.at(run.folder / part) for run in runs for part in run.summary.get("parts", ["."])]
