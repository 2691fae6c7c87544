"""A verifier whose model is in worker processes, as a search sees it."""

import asyncio
import uuid
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from branchwise.engine.ipc.rpc import Handlers
from branchwise.engine.loop_thread import LoopThread
from branchwise.engine.search.decision import Training
from branchwise.engine.search.node import Node
from branchwise.engine.search.verifier import Verifier
from branchwise.engine.workers.config import Launch
from branchwise.engine.workers.verifier_pool import VerifierPool


@dataclass
class _Tree:
    name: str
    tokens: int = 0
    flops: int = 0


class RemoteVerifier(Verifier):
    """`score` and `free` forward to a `VerifierPool`'s methods. `name` returns the id of each new tree."""

    def __init__(
        self,
        traits: Mapping[str, Any],
        score: Callable[..., Awaitable[Any]],
        free: Callable[..., object],
        name: Callable[[], str],
    ) -> None:
        self.aggregation, self.scores_steps = traits["aggregation"], traits["scores_steps"]
        self._score, self._free, self._name = score, free, name
        self.threshold, self.needs_steps = traits["threshold"], self.scores_steps
        self._trees: dict[Node, _Tree] = {}

    async def score(self, node: Node) -> float | None:
        if not (node.is_step if self.scores_steps else node.finished):
            return None
        if (root := node.root) not in self._trees:
            self._trees[root] = _Tree(self._name())
        tree, steps = self._trees[root], [step.text for step in node.lineage()]
        score, tokens, flops = await self._score(
            tree=tree.name, question=root.text, path=node.path, steps=steps, stop=node.stop
        )
        tree.tokens, tree.flops = tree.tokens + tokens, tree.flops + flops
        return None if score is None else float(score)

    async def admit(self, question: str, steps: Sequence[str]) -> None:
        name = self._name()
        try:
            await self._score(tree=name, question=question, path=(), steps=steps, stop=None)
        finally:
            self._free(tree=name, path=(), for_good=True)

    def evict(self, node: Node) -> None:
        if tree := self._trees.get(node.root):
            self._free(tree=tree.name, path=node.path, for_good=False)

    def release(self, node: Node) -> None:
        if tree := self._trees.get(node.root) if node.parent else self._trees.pop(node, None):
            self._free(tree=tree.name, path=node.path, for_good=True)

    def cost(self, root: Node) -> tuple[int, int]:
        tree = self._trees.get(root)
        return (tree.tokens, tree.flops) if tree else (0, 0)


class VerifierWorkers(RemoteVerifier):
    """Starts its own workers, for searches with no gateway. They exit when it is garbage-collected."""

    def __init__(self, count: int, launch: Launch) -> None:
        self.scorers = scorers = VerifierPool(count, launch)
        self._background = background = LoopThread(scorers.stop)
        weakref.finalize(self, background.stop)
        background.submit(scorers.start()).result()
        super().__init__(
            scorers.traits,
            lambda **step: asyncio.wrap_future(background.submit(scorers.score(**step))),
            lambda **place: background.submit(_in_turn(partial(scorers.free, **place))),
            lambda: uuid.uuid4().hex,
        )
        self.trained_on = frozenset(scorers.traits["trained_on"])
        self.trained_under = tuple(Training(**each) for each in scorers.traits["trained_under"])

    @property
    def traits(self) -> dict[str, Any]:
        return {"aggregation": self.aggregation, "scores_steps": self.scores_steps, "threshold": self.threshold}

    @property
    def handlers(self) -> Handlers:
        """The handlers for an RPC channel to another process, whose `RemoteVerifier` has these `traits`."""
        free = self._free
        return {"score": self._score, "free": lambda **place: _in_turn(partial(free, **place))}

    def forget(self) -> None:
        self._background.submit(_in_turn(self.scorers.forget))


async def _in_turn(action: Callable[[], object]) -> None:
    """Runs `action` as a task, as scoring calls are, so that it cannot overtake one."""
    action()
