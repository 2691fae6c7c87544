"""A language model as judge: the score is its probability of Yes, against No. It needs no training."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from branchwise.engine.concurrency import off_loop_if_long
from branchwise.engine.errors import InputError, TooLongError
from branchwise.engine.runtime.requests import TreeUsage
from branchwise.engine.search.generator import Encoded, Generator
from branchwise.engine.search.node import Node
from branchwise.engine.search.verifier import Verifier

# What changes from step to step comes last, so that the prefix cache has the rest.
_REQUEST = (
    "Review a response to a question.\n\nQuestion:\n{question}\n\nResponse:\n{response}\n\n{ask} Reply Yes or No."
)


class Judge(Verifier):
    """With no `model`, the generator judges its own responses, on its own cache."""

    calibrated = False

    def __init__(self, model: Generator | None = None, criteria: str | None = None) -> None:
        self._model, self._own = model, model is not None
        self._criteria = criteria or "correct"
        self._usages: dict[Node, TreeUsage] = defaultdict(TreeUsage)  # by root
        self._read: dict[Node, dict[int, int]] = defaultdict(dict)  # by root: the tokens in each distinct page

    def check(self, generator: Generator) -> None:
        self._model = self._model if self._own and self._model else generator

    async def admit(self, question: str, steps: Sequence[str]) -> None:
        await self._request(question, "".join(steps), finished=True)

    async def score(self, node: Node) -> float | None:
        if not (node.is_step or node.finished):
            return None
        model, tokens = await self._request(node.root.text, node.reply or node.reasoning or "", node.finished)
        if model.page_size:
            self._read[node.root].update(_pages(tokens, model.page_size))
        return await model.probability_of_yes(tokens, self._usages[node.root])

    async def _request(self, question: str, response: str, finished: bool) -> tuple[Generator, Encoded]:
        if (model := self._model) is None:
            raise InputError("This judge has no model yet. Give it one, or use it in a search.")
        ask = f"Is the response{'' if finished else ' so far'} {self._criteria}?"
        text = _REQUEST.format(question=question, response=response, ask=ask)
        tokens = await off_loop_if_long(len(text), lambda: model.encode_for_verdict(text))
        if len(tokens) >= model.context:
            raise TooLongError("The solution exceeds the judge's context.")
        return model, tokens

    def release(self, node: Node) -> None:
        self._usages.pop(node, None)
        self._read.pop(node, None)

    def forget(self) -> None:
        if self._own and self._model:
            self._model.clear()

    def cost(self, root: Node) -> tuple[int, int | None]:
        """The FLOPs count each distinct page of a tree once, whatever the cache held."""
        parameters = self._model.parameters if self._model else 0
        tokens = self._usages[root].computed if root in self._usages else 0
        return tokens, parameters and 2 * parameters * sum(self._read.get(root, {}).values())


def _pages(tokens: Sequence[int], size: int) -> Iterator[tuple[int, int]]:
    """Yields a hash of the tokens up to each page's end, with the number in that page."""
    key = 0
    for start in range(0, len(tokens), size):
        page = tokens[start : start + size]
        yield (key := hash((key, *page))), len(page)
