"""Something that solves problems: an engine in this process, a pool of workers, or a gateway."""

import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from branchwise.engine.concurrency import Done, MapTasks, WorkItem, map_locally
from branchwise.engine.engine import Engine
from branchwise.engine.errors import TooLongError
from branchwise.engine.evaluation.prediction import Predictor, failed, graded
from branchwise.engine.problem import Problem, family
from branchwise.engine.search.result import Result
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.tasks.task import Task


@dataclass(frozen=True)
class Solver:
    predict_all: MapTasks  # each item as `Predictor.predict` does, from an empty cache where that is ours to empty
    task: Task
    generator: str
    page_size: int | None
    kv_heads_per_rank: list[int]
    trained_on: frozenset[str] | None = None  # the families of its verifier's training problems, if they are known

    @classmethod
    def local(cls, engine: Engine, strategy: Strategy, concurrency: int) -> "Solver":
        engine, strategy = engine.decided(strategy)

        def predict_all(items: Iterable[WorkItem], done: Done) -> None:
            map_locally(Predictor(engine, strategy).predict, concurrency, items, done)

        generator, trained_on = engine.generator, strategy.verifier.trained_on if strategy.verifier else frozenset()
        return cls(
            predict_all, strategy.task, generator.name, generator.page_size, list(generator.kv_heads), trained_on
        )

    def has_seen(self, question: str) -> bool | None:
        """Says whether its verifier was trained on the question, or on a variant of it."""
        return None if self.trained_on is None else bool(self.trained_on) and family(question) in self.trained_on


async def predict_remotely(
    search: Callable[[str], Awaitable[Result]], task: Task, problem: Mapping[str, Any], after: str = ""
) -> dict[str, Any]:
    """`Predictor.predict`, for a search that a server runs."""
    asked, started = Problem(**problem), time.time()
    try:
        found = await graded(asked, await search(asked.question), task)
    except TooLongError as error:
        return vars(failed(asked, error))
    return vars(replace(found, times=[(started, time.time())]))
