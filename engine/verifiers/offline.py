"""Puts given solutions through a verifier by the same calls that a search makes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeVar

from branchwise.engine.concurrency import Progress, for_each, no_progress, off_loop_if_long
from branchwise.engine.engine import Engine
from branchwise.engine.errors import InputError, TooLongError
from branchwise.engine.kv import TreeCache
from branchwise.engine.runtime.requests import TreeUsage
from branchwise.engine.search.algorithms import Greedy
from branchwise.engine.search.node import Node, Stop
from branchwise.engine.search.runtime_policy import RuntimeHandle, handle_of
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.search.verifier import Verifier, path_score
from branchwise.engine.verifiers.labels.labelled import Labelled

T = TypeVar("T")

_CONCURRENCY = 16  # problems; their steps are known, so a few fill a batch


class Scored(NamedTuple):
    """One solution's scores."""

    step_scores: Sequence[float | None]
    score: float | None


def score_solutions(
    verifier: Verifier,
    engine: Engine | None,
    rows: Sequence[Labelled],
    progress: Progress = no_progress,
    aggregation: str | None = None,
) -> list[Scored]:
    """A verifier that reads the generator needs `engine`."""
    read = replay(verifier, engine, rows, lambda n: (n.step_score, path_score(n, verifier, aggregation)), progress)
    return [
        Scored([step[0] if step else None for step in steps], next((step[1] for step in reversed(steps) if step), None))
        for steps in read
    ]


async def score_steps(
    verifier: Verifier, engine: Engine | None, question: str, steps: Sequence[str], aggregation: str | None = None
) -> Scored:
    """Scores one finished solution, from an event loop. Raises `TooLongError` if any step lies beyond a context."""
    await verifier.admit(question, steps)
    if verifier.taps and engine:
        engine = _as_trained(engine, verifier)
        await off_loop_if_long(len(question) + sum(map(len, steps)), partial(_admit, engine, question, steps))
    async with _open(verifier, engine, question) as tree:
        node = tree.root
        for number, text in enumerate(steps, 1):
            node = await tree.step(node, text, last=number == len(steps))
        return Scored([step.step_score for step in node.lineage()], path_score(node, verifier, aggregation))


def _as_trained(engine: Engine, verifier: Verifier) -> Engine:
    """Gives an engine with no prompt that of the head, and refuses one with another. No task is needed to score."""
    reader = copy(verifier)
    reader.trained_under = tuple(replace(each, task=None) for each in verifier.trained_under)
    return engine.decided(Strategy(Greedy(), reader))[0]


def _admit(engine: Engine, question: str, steps: Sequence[str]) -> None:
    texts = [*(step + engine.prompt.step_separator for step in steps[:-1]), steps[-1]]
    tokens = len(engine.encode(question)) + sum(len(engine.generator.tokenizer.encode(text)) for text in texts)
    if tokens > engine.generator.context:
        raise TooLongError(f"{tokens} tokens exceed the generator's context of {engine.generator.context}.")
    engine.generator.runtime.cache.admit(tokens)


def replay(
    verifier: Verifier,
    engine: Engine | None,
    rows: Sequence[Labelled],
    read: Callable[[Node], T],
    progress: Progress = no_progress,
) -> list[list[T | None]]:
    """Returns `read(node)` for each step, or None for a step that lies beyond a context."""
    if verifier.taps and engine is None:
        raise InputError("A head reads the generator, so it needs an engine.")
    if verifier.taps and engine:
        verifier.check(engine.generator)
        engine = _as_trained(engine, verifier)
    results: list[list[T | None]] = [[None] * len(row.steps) for row in rows]
    done = 0

    async def work(indices: list[int]) -> None:
        nonlocal done
        with suppress(TooLongError):
            async with _open(verifier, engine, rows[indices[0]].question) as tree:
                await asyncio.gather(*(follow(tree, index) for index in indices))
        done += len(indices)
        progress(done, len(rows))

    async def follow(tree: _Replay, index: int) -> None:
        node, row = tree.root, rows[index]
        with suppress(TooLongError):
            for number, text in enumerate(row.steps):
                node = await tree.step(node, text, last=row.finished and number == len(row.steps) - 1)
                results[index][number] = read(node)

    progress(0, len(rows))
    for_each(_by_question(rows), work, _CONCURRENCY)
    return results


def _by_question(rows: Sequence[Labelled]) -> Iterable[list[int]]:
    return (list(indices) for _, indices in groupby(range(len(rows)), key=lambda index: rows[index].question))


class _Replay:
    """The solutions of one problem as a tree, so that the steps which they share are read once."""

    def __init__(self, verifier: Verifier, engine: Engine | None, question: str) -> None:
        self._verifier, self._engine, self.usage = verifier, engine, TreeUsage()
        self.cache = engine.generator.runtime.cache if engine else TreeCache(1)
        self.prompt = self.cache.add(engine.encode(question) if engine else ())
        self.root = Node(None, (), question.encode(), RuntimeHandle(self.prompt))
        self._steps: dict[tuple[Node, str, bool], asyncio.Task[Node]] = {}

    async def step(self, parent: Node, text: str, last: bool) -> Node:
        if (parent, text, last) not in self._steps:
            self._steps[parent, text, last] = asyncio.create_task(self._read(parent, text, last))
        return await self._steps[parent, text, last]

    async def _read(self, parent: Node, text: str, last: bool) -> Node:
        path, branch, features, tokens = (
            (*parent.path, parent.requested),
            self.cache.fork(handle_of(parent).branch),
            None,
            [],
        )
        parent.requested += 1
        if engine := self._engine:
            tokens = engine.generator.tokenizer.encode_reply(text if last else text + engine.prompt.step_separator)
            if not tokens:
                raise InputError(f"Step {len(path)} of a solution has no text that the tokenizer knows.")
            self.cache.append(branch, tokens)
            if branch.size > engine.generator.context:
                raise TooLongError("The solution exceeds the generator's context.")
            features = (
                await engine.generator.runtime.prefill(branch, self.usage, len(tokens), self._verifier.taps)
            ).features
        stop = Stop.END_OF_TEXT if last else Stop.SEPARATOR
        data = (text if last else text + (engine.prompt.step_separator if engine else "\n")).encode()
        node = Node(parent, path, data, RuntimeHandle(branch), stop=stop, features=features, pooled=len(tokens))
        parent.children.append(node)
        node.score, node.soundness = await self._verifier.score(node), self._verifier.soundness(node)
        return node


@asynccontextmanager
async def _open(verifier: Verifier, engine: Engine | None, question: str) -> AsyncIterator[_Replay]:
    engine = engine if verifier.taps else None  # only a head reads the generator
    tree = _Replay(verifier, engine, question)
    try:
        if engine:
            await engine.generator.runtime.prefill(tree.prompt, tree.usage)
        yield tree
    finally:
        tree.cache.prune(tree.prompt)
        verifier.release(tree.root)
