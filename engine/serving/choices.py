"""The `n` solutions that a request gets: the vote's winner, and then the best of the others that differ."""

import asyncio
import codecs
from itertools import cycle, islice

from branchwise.engine.models.tokenizer import CLOSE_THOUGHT, Tokenizer
from branchwise.engine.search.generator import Generator
from branchwise.engine.search.node import Node, Stop
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.tree import Tree
from branchwise.engine.serving.messages import Alternative, Logprob, Query, Solution


async def sample_up_to(tree: Tree, n: int) -> None:
    """A search may end once it is sure of one answer. This goes on while the budget lasts and new solutions come."""
    known = -1
    while known < (known := len(_distinct(tree))) < n and tree.remaining:
        await asyncio.gather(*(tree.rollout(tree.root) for _ in range(2 * (n - known))))


def choices(tree: Tree, chosen: Node, query: Query, generator: Generator) -> list[Solution]:
    """Returns `n` solutions. If the search has found fewer, as a greedy one does, they repeat."""
    others = [node for node in _distinct(tree) if node.reply != chosen.reply] if query.n > 1 else []
    solutions = []
    for node in [chosen, *others[: query.n - 1]]:
        solutions.append(solution := _solution(node, query.raw, tree.prompt))
        if query.logits and query.logits.top_logprobs is not None:
            solution.logprobs = _logprobs(node, solution, generator.tokenizer)
    return list(islice(cycle(solutions), query.n))


def _distinct(tree: Tree) -> list[Node]:
    """Finished solutions come first. One that ran into a limit counts, unless that was the budget."""
    ends = [node for node in tree.root.walk() if node.terminal and not node.pruned and node.stop != Stop.BUDGET]
    ends.sort(key=lambda node: (node.finished, tree.score(node) if tree.strategy.verifier else 0), reverse=True)
    firsts: dict[str, Node] = {}
    for node in ends:
        firsts.setdefault(node.reply, node)
    return list(firsts.values())


def _solution(node: Node, raw: bool, prompt: Prompt) -> Solution:
    """A raw prompt is continued as it is, with its white space and its thought."""
    text, calls = (node.continuation, []) if raw else prompt.split_calls(node.root.text, node.reply)
    has_ended = node.finished or node.stop == Stop.EMPTY
    return Solution(
        text=text,
        reasoning=None if raw else node.reasoning,
        text_tokens=node.path_tokens - (0 if raw else node.thought.tokens),
        calls=calls,
        finish_reason="length" if not has_ended else "tool_calls" if calls else "stop",
        path=node.path,
    )


def _logprobs(node: Node, solution: Solution, tokenizer: Tokenizer) -> list[Logprob]:
    """Returns the log-probabilities of the tokens that make up the solution's text."""

    def described(token: int, logprob: float) -> Alternative:
        spelling = tokenizer.token_bytes(token)
        return Alternative(token=spelling.decode(errors="replace"), bytes=list(spelling), logprob=logprob)

    whole = node.continuation
    thought = "" if solution.reasoning is None else "".join(whole.partition(CLOSE_THOUGHT)[:2])
    start = whole.index(solution.text, len(thought))
    decode, position, found = codecs.getincrementaldecoder("utf-8")("replace").decode, 0, []
    for token, logprob, likeliest in (each for step in node.lineage() for each in step.logprobs):
        before, position = position, position + len(decode(spelling := tokenizer.token_bytes(token)))
        if spelling and solution.text and max(position, before + 1) > start and before < start + len(solution.text):
            alternatives = [described(*each) for each in likeliest]
            found.append(Logprob(**dict(described(token, logprob)), top_logprobs=alternatives))
    return found
