"""Searches one problem, and grades what it finds."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from branchwise.engine.engine import Engine
from branchwise.engine.errors import TooLongError, naming_problem
from branchwise.engine.kv.cache import common_length
from branchwise.engine.models.tokenizer import CLOSE_THOUGHT
from branchwise.engine.problem import Problem
from branchwise.engine.runtime.model import LoadedModel
from branchwise.engine.runtime.runtime import Runtime
from branchwise.engine.search.node import Stop, with_stated
from branchwise.engine.search.replay import NotRecordedError, Recorded, Replay, record, shadow
from branchwise.engine.search.result import Result, Usage
from branchwise.engine.search.run import conclude
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.search.thinking import split_thought
from branchwise.engine.search.tree import Tree
from branchwise.engine.tasks.grading import grade
from branchwise.engine.tasks.task import Task

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Prediction:
    row: dict[str, Any]  # of predictions.jsonl
    nodes: list[dict[str, Any]] = field(default_factory=list)  # of trees.jsonl
    times: list[tuple[float, float]] = field(default_factory=list)  # from and to: of the search, then of each node
    recording: list[Recorded] = field(default_factory=list)
    pages: tuple[int, int] = (0, 0)  # its worker's peak so far, and what that would have been with no sharing


class Predictor:
    """For one pass over the problems, in this process or in a worker."""

    def __init__(self, engine: Engine, strategy: Strategy) -> None:
        self._engine, self._strategy = engine.decided(strategy)
        # So that no search is cheaper for having followed another run, or a replay that failed.
        engine.generator.clear()
        if strategy.verifier:
            strategy.verifier.forget()

    async def predict(
        self, problem: Mapping[str, Any], after: str = "", recording: Sequence[Sequence[Any]] = ()
    ) -> dict[str, Any] | None:
        """Returns the fields of a `Prediction`. `after` is the question before this one in the data.

        A `recording` is replayed, which gives None unless it holds every step.
        """
        asked, engine, strategy = Problem(**problem), self._engine, self._strategy
        try:
            tokens = engine.encode(asked.question)
            if recording:
                steps, model = [Recorded(*step) for step in recording], self._shadow
                tree: Tree = Replay(steps, model, engine.prompt, strategy, asked.question, tokens, asked.public)
                runtimes: Sequence[Runtime] = [model.runtime]
            else:
                tree, runtimes = engine.tree(asked.question, strategy, tokens, asked.public), engine.generator.runtimes
            return await self._search(asked, tree, runtimes, unshared_tokens(engine, tokens, after))
        except NotRecordedError:
            return None
        except TooLongError as error:
            return vars(failed(asked, error))

    @cached_property
    def _shadow(self) -> LoadedModel:
        return shadow(self._engine.generator.model)

    async def _search(self, problem: Problem, tree: Tree, runtimes: Sequence[Runtime], unshared: int) -> dict[str, Any]:
        started = time.time()
        with naming_problem(problem.id):
            async with tree:
                spent = tree.policy.cost().flops
                await tree.strategy.search(tree)
                result = await conclude(tree)
            if spent is not None and (parameters := self._engine.generator.parameters):
                # What the prompt really cost depends on what the cache held, and so on where a run was resumed.
                result = replace(result, usage=result.usage + Usage(flops=2 * parameters * unshared - spent))
            found = await graded(problem, result, self._strategy.task)
        times = [(started, time.time()), *(node.times for node in tree.root.walk() if node.parent)]
        for cache in (runtime.cache for runtime in runtimes):  # a server has none, and its steps are not replayed
            found = replace(found, recording=record(tree), pages=(cache.peak_pages, cache.unshared_at_peak))
        return vars(replace(found, times=times))


def unshared_tokens(engine: Engine, tokens: list[int], after: str) -> int:
    """Counts a prompt's tokens, less the full pages that it shares with the prompt of the question before it."""
    shared, page = 0, engine.generator.page_size
    with suppress(TooLongError):
        if after and page:
            shared = common_length(tokens[:-1], engine.encode(after)) // page * page
    return len(tokens) - shared


async def graded(problem: Problem, result: Result, task: Task) -> Prediction:
    own = _solutions(result)
    verdicts = await grade(task, problem, [*result.all_answered, *own.values()])
    nodes = [asdict(step) | ({"correct": verdicts[own[step.path]]} if step.path in own else {}) for step in result.tree]
    return Prediction(_row(problem, result, verdicts), nodes)


def _solutions(result: Result) -> dict[tuple[int, ...], str]:
    """Returns the text to grade for each finished one, pruned or not, by the path of its last node."""
    texts, found = {step.path: step.text for step in result.tree}, {}
    for end in (step for step in result.tree if step.stop.finished):
        whole = "".join(texts[end.path[: depth + 1]] for depth in range(len(end.path))).strip()
        found[end.path] = with_stated(split_thought(whole, CLOSE_THOUGHT in whole)[1], end.cue)
    return found


def failed(problem: Problem, error: Exception) -> Prediction:
    nothing = Result(None, "", False, Stop.EMPTY, None, (), 0, (), 0, (), Usage())
    return Prediction(_row(problem, nothing, {}) | {"stop": None, "error": str(error)})


def _row(problem: Problem, result: Result, verdicts: dict[str, bool]) -> dict[str, Any]:
    cue = next((step.cue for step in result.tree if step.path == result.path), "")
    return {
        "format_version": FORMAT_VERSION,
        **problem.to_row(),
        "worker": 0,
        "predicted": result.answer,
        "response": result.response,
        **({} if result.reasoning is None else {"reasoning": result.reasoning}),
        **({"cue": cue} if cue else {}),
        "correct": result.finished and verdicts.get(result.answered, False),
        "finished": result.finished,
        "stop": result.stop,
        "score": result.score,
        "chosen": result.path,
        "steps": [{"text": step.text, "score": step.score} for step in result.steps],
        "solutions": result.solutions,
        "consensus": result.consensus,
        "attempts": sum(step.stop.terminal and step.stop != Stop.BUDGET and not step.pruned for step in result.tree),
        "correct_solutions": sum(map(verdicts.__getitem__, result.all_answered)),
        "unscored_steps": result.unscored_steps,
        "cue_tokens": sum(step.cue_tokens for step in result.tree),
        "error": None,
        **asdict(result.usage),
    }
