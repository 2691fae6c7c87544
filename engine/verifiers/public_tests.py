"""Scores a program by the share of its problem's public tests that it passes. A tree never holds the hidden ones."""

import asyncio

from branchwise.engine.errors import InputError
from branchwise.engine.search.node import Node
from branchwise.engine.search.verifier import Verifier
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.code.suite import Suite


class PublicTests(Verifier):
    scores_steps = False
    needs_public = True

    def __init__(self, task: Code) -> None:
        task.check()
        self._task = task
        self._runs: dict[Node, dict[str | None, asyncio.Future[float]]] = {}  # by root and program

    async def score(self, node: Node) -> float | None:
        if not node.finished:
            return None
        if node.root.public is None:
            raise InputError("verifier=tests needs public tests, and this problem has none.")
        runs, response = self._runs.setdefault(node.root, {}), node.reply
        if (program := self._task.extract(response)) not in runs:
            suite = Suite.loads(node.root.public)
            runs[program] = asyncio.ensure_future(asyncio.to_thread(self._task.passed_share, suite, response))
        return await asyncio.shield(runs[program])

    def release(self, node: Node) -> None:
        self._runs.pop(node, None)
