"""A separate reward model in a worker process, which rebuilds each search tree from the steps that it is sent."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from branchwise.engine.errors import PrunedError, TooLongError
from branchwise.engine.ipc.rpc import Handlers
from branchwise.engine.search.node import Node, Stop
from branchwise.engine.verifiers.offline import score_steps
from branchwise.engine.verifiers.reward_model import RewardModel
from branchwise.engine.workers.service import Service


@dataclass
class _Copy:
    nodes: dict[tuple[int, ...], Node]
    scoring: "set[asyncio.Task[Any]]" = field(default_factory=set)
    cost: tuple[int, int] = (0, 0)  # reported so far


class VerifierWorker(Service):
    def __init__(self, verifier: RewardModel) -> None:
        super().__init__(verifier.runtime)
        self._verifier = verifier
        self._trees: dict[str, _Copy] = {}

    @property
    def handlers(self) -> Handlers:
        return {"score": self.score, "free": self.free, "forget": self.forget, "stats": self.stats}

    async def warm_up(self) -> dict[str, Any]:
        """Returns what a `RemoteVerifier` needs to know of the verifier."""
        verifier = self._verifier
        with suppress(TooLongError):
            await score_steps(verifier, None, "1", ["1"])
        return {
            "aggregation": verifier.aggregation,
            "scores_steps": verifier.scores_steps,
            "threshold": verifier.threshold,
            "trained_under": list(map(vars, verifier.trained_under)),
            "trained_on": sorted(verifier.trained_on),
        }

    async def score(
        self, tree: str, question: str, path: Sequence[int], steps: Sequence[str], stop: str | None
    ) -> tuple[float | None, int, int]:
        """Returns the score, and the tokens and FLOPs since the last call. Any worker can take it: it has the path.

        With no `stop`, it only admits the steps.
        """
        if stop is None:
            await self._verifier.admit(question, steps)
            return None, 0, 0
        if tree not in self._trees:
            self._trees[tree] = _Copy({(): Node(None, (), question.encode())})
        copy = self._trees[tree]
        node = root = copy.nodes[()]
        for index, text in zip(path, steps, strict=True):
            if (place := (*node.path, index)) not in copy.nodes:
                copy.nodes[place] = Node(node, place, text.encode())
                node.children.append(copy.nodes[place])
            node = copy.nodes[place]
        node.stop, task = Stop(stop), asyncio.current_task()
        assert task is not None
        copy.scoring.add(task)
        try:
            score = await self._verifier.score(node)
        except asyncio.CancelledError:
            if tree in self._trees:
                raise
            raise PrunedError from None
        finally:
            copy.scoring.discard(task)
        before, copy.cost = copy.cost, self._verifier.cost(root)
        return score, copy.cost[0] - before[0], copy.cost[1] - before[1]

    async def free(self, tree: str, path: Sequence[int], for_good: bool) -> None:
        if (copy := self._trees.get(tree)) is None or (node := copy.nodes.get(tuple(path))) is None:
            return
        if not for_good:
            self._verifier.evict(node)
            return
        if not path:
            for task in self._trees.pop(tree).scoring:  # or they would take pages for a tree that nobody frees
                task.cancel()
        self._verifier.release(node)

    async def forget(self) -> None:
        self._verifier.forget()
