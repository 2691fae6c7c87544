"""What a release searches with, and how a request changes it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from branchwise.engine.cascade import Stage
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search.algorithms import BestOfN, Greedy
from branchwise.engine.search.decision import section_of
from branchwise.engine.search.generator import Generator
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.search.tree import SearchSettings
from branchwise.engine.serving.messages import Query
from branchwise.engine.tasks.auto import Auto
from branchwise.engine.tasks.calls import Calls
from branchwise.engine.tasks.grading import OwnTask

Settings = TypeVar("Settings", Prompt, Sampling, Strategy)

_OURS = Greedy.__module__.rpartition(".")[0]


@dataclass(frozen=True)
class Profile:
    """All of a release that can change while the generator stays loaded."""

    prompt: Prompt
    strategies: Mapping[str, Strategy]  # the first is the default
    options: Mapping[str, Mapping[str, Any]]  # of each one's algorithm, for clients to see
    max_budget: int
    earlier_stages: Sequence[Stage] = ()  # of a cascade, whose last stage this is
    stage: str | None = None
    generator: str | None = None  # an earlier stage's, which is not the release's

    @property
    def default(self) -> Strategy:
        return next(iter(self.strategies.values()))

    @cached_property
    def origin(self) -> dict[str, Any]:
        """The task and the prompt, for the record, so that a verifier is trained under what was served."""
        origin = {"task": section_of(self.default.task), "prompt": asdict(self.prompt)}
        return origin | ({"generator": self.generator} if self.generator else {})

    def of_stage(self, stage: Stage) -> "Profile":
        return Profile(
            stage.engine.prompt,
            {stage.name: stage.strategy},
            {},
            self.max_budget,
            (),
            stage.name,
            stage.engine.generator.name,
        )

    def prompt_for(self, query: Query, generator: Generator) -> Prompt:
        prompt = _with(self.prompt, max_tokens=query.max_tokens, ignore_eos=query.ignore_eos, calls=query.calls)
        prompt = _with(prompt, json_schema=query.json_schema, stop=tuple(dict.fromkeys([*prompt.stop, *query.stop])))
        prompt = replace(prompt, cue=False) if query.raw else prompt  # a raw prompt is continued, and not answered
        if not query.reasons:  # the budget closes a thought that the template cannot turn off
            switched_off = {**(prompt.template_args or {}), "enable_thinking": False}
            prompt = replace(prompt, cue=False, min_thinking=0, thinking_budget=0, template_args=switched_off)
        generator.check_template_arguments(arguments := query.template_args or {})
        return replace(prompt, template_args={**(prompt.template_args or {}), **arguments}) if arguments else prompt

    def strategy_for(self, query: Query, prompt: Prompt) -> tuple[str, Strategy]:
        name = query.strategy or next(iter(self.strategies))
        strategy = self.strategies[name]
        sampling = _with(strategy.sampling, temperature=query.temperature, top_p=query.top_p)
        sampling = sampling if query.top_k is None else replace(sampling, top_k=query.top_k or None)
        strategy = _with(strategy, budget=query.budget, seed=query.seed, sampling=sampling)
        if not isinstance(strategy.task, OwnTask):
            by_value = Calls() if prompt.tools(query.question) else None if query.json_schema is None else Auto()
            strategy = _with(strategy, task=by_value)
        is_sampled = query.temperature or query.n > 1
        if not (query.reasons or query.strategy):
            name = "best_of_n" if is_sampled else "greedy"
            strategy = replace(strategy, search=BestOfN(query.n) if is_sampled else Greedy())
        # Every branch would be the same. A user's algorithm may have temperatures of its own.
        if (sampling.temperature == 0 or sampling.top_k == 1) and type(strategy.search).__module__.startswith(_OURS):
            name, strategy = "greedy", replace(strategy, search=Greedy())
        return name, replace(strategy, budget=self._budget(query, prompt, strategy))

    def _budget(self, query: Query, prompt: Prompt, strategy: Strategy) -> int:
        """Raises a default budget to pay for the solutions that the request asks for."""
        budget = strategy.budget or prompt.budget
        solutions = 1 if isinstance(strategy.search, Greedy) else query.n
        asks_for_length = query.max_tokens and (query.ignore_eos or writes_one_solution(strategy))
        if query.budget is None and (solutions > 1 or asks_for_length):
            budget = max(budget, min(solutions * prompt.max_tokens, self.max_budget))
        return min(budget, query.most_tokens or budget)


def writes_one_solution(strategy: SearchSettings) -> bool:
    return strategy.search in (Greedy(), BestOfN(1))


def _with(settings: Settings, **changes: Any) -> Settings:
    return replace(settings, **{name: value for name, value in changes.items() if value is not None})
