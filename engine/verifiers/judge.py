"""A language model as judge: the score is its probability of Yes, against No. It needs no training."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from branchwise.engine.concurrency import off_loop_if_long
from branchwise.engine.errors import InputError, TooLongError
from branchwise.engine.runtime.executor import DeviceExecutor
from branchwise.engine.runtime.generator import Generator
from branchwise.engine.runtime.requests import TreeUsage
from branchwise.engine.search.node import Node
from branchwise.engine.search.thinking import CLOSING, Phase, Thought
from branchwise.engine.search.verifier import Verifier

_TOO_LONG = "The solution exceeds the judge's context."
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
        self._model = self._model if self._own else generator
        if self._model and self._model.server:
            self._model.server.require_logprobs("verifier=judge", "Choose another server or verifier")

    async def admit(self, question: str, steps: Sequence[str]) -> None:
        await self._request(question, "".join(steps), finished=True)

    async def score(self, node: Node) -> float | None:
        if not (node.is_step or node.finished):
            return None
        model, tokens = await self._request(node.root.text, node.reply or node.reasoning or "", node.finished)
        self._read[node.root].update(_pages(tokens, model.page_size or len(tokens)))
        return await (_ask_server if model.server else _ask_runtime)(model, tokens, self._usages[node.root])

    async def _request(self, question: str, response: str, finished: bool) -> tuple[Generator, list[int]]:
        if (model := self._model) is None:
            raise InputError("This judge has no model yet. Give it one, or use it in a search.")
        ask = f"Is the response{'' if finished else ' so far'} {self._criteria}?"
        turn = {"role": "user", "content": _REQUEST.format(question=question, response=response, ask=ask)}
        tokens = await off_loop_if_long(len(turn["content"]), lambda: model.tokenizer.encode_chat([turn]))
        if Thought.after(tokens, model.tokenizer).phase is Phase.THOUGHT:  # its template has no switch
            tokens += model.tokenizer.encode_own(CLOSING)
        if len(tokens) >= model.context:
            raise TooLongError(_TOO_LONG)
        return model, tokens

    def release(self, node: Node) -> None:
        self._usages.pop(node, None)
        self._read.pop(node, None)

    def forget(self) -> None:
        if self._own and self._model and not self._model.server:
            self._model.runtime.clear()

    def cost(self, root: Node) -> tuple[int, int | None]:
        """The FLOPs count each distinct page of a tree once, whatever the cache held."""
        tokens = self._usages[root].computed if root in self._usages else 0
        if self._model and self._model.server:
            return tokens, None
        return tokens, 2 * self._model.parameters * sum(self._read.get(root, {}).values()) if self._model else 0


def _pages(tokens: Sequence[int], size: int) -> Iterator[tuple[int, int]]:
    """Yields a hash of the tokens up to each page's end, with the number in that page."""
    key = 0
    for start in range(0, len(tokens), size):
        page = tokens[start : start + size]
        yield (key := hash((key, *page))), len(page)


async def _ask_runtime(model: Generator, tokens: list[int], usage: TreeUsage) -> float:
    runtime = model.runtime
    if len(tokens) > runtime.cache.pool.size * runtime.cache.page_size:
        raise TooLongError(_TOO_LONG)
    branch = runtime.cache.add(tokens)
    try:
        output = await runtime.prefill(branch, usage)
    finally:
        runtime.cache.prune(branch)
    assert isinstance(runtime.executor, DeviceExecutor)
    logits = runtime.executor.logits([output.state])[0].float()
    yes, no = (logits[_first_tokens(model, word)].logsumexp(0) for word in ("Yes", "No"))
    if (score := torch.sigmoid(yes - no)).isnan():
        raise InputError("The judge's logits are NaN. Check its weights, or set its dtype to float32.")
    return float(score)


async def _ask_server(model: Generator, tokens: list[int], usage: TreeUsage) -> float:
    """A word that is not among the likeliest tokens is at most as likely as the last of them."""
    assert model.server is not None
    model.server.check_prompt(tokens)
    top = await model.server.likeliest(tokens)
    usage.computed += len(tokens)
    floor = math.exp(min(top.values(), default=0))
    yes, no = (
        sum(math.exp(logprob) for text, logprob in top.items() if text.strip().lower() == word) or floor
        for word in ("yes", "no")
    )
    return yes / (yes + no) if yes + no else 0.5


def _first_tokens(model: Generator, word: str) -> list[int]:
    """Of its spellings. A leading space that is a token by itself would start both words, and is left out."""
    firsts = {model.tokenizer.encode(space + each)[0] for space in ("", " ") for each in (word, word.lower())}
    return sorted(token for token in firsts if model.tokenizer.token_bytes(token).strip())
