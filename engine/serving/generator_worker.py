"""The generator in a worker process, where whole searches run."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from branchwise.engine.engine import Engine
from branchwise.engine.errors import InputError
from branchwise.engine.runtime.generator import Generator
from branchwise.engine.search.algorithms import Greedy
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.result import Result
from branchwise.engine.search.run import conclude
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.search.tree import Tree
from branchwise.engine.search.verifier import AGGREGATIONS, Confidence, Verifier
from branchwise.engine.serving.query import Query
from branchwise.engine.verifiers.offline import score_steps
from branchwise.engine.workers.rpc import Handlers, RpcChannel
from branchwise.engine.workers.service import Service
from branchwise.engine.workers.verifier_client import RemoteVerifier

_PROGRESS_SECONDS = 0.5


@dataclass(frozen=True)
class Profile:
    """All of a release that can change while the generator stays loaded."""

    prompt: Prompt
    strategies: Mapping[str, Strategy]  # the first is the default
    options: Mapping[str, Mapping[str, Any]]  # of each one's algorithm, for clients to see

    @property
    def default(self) -> Strategy:
        return next(iter(self.strategies.values()))


class GeneratorWorker(Service):
    """`read` makes a profile from a release's config, and from its verifier if that is in other processes."""

    def __init__(
        self, generator: Generator, channel: RpcChannel, read: Callable[[Any, Verifier | None], Profile]
    ) -> None:
        super().__init__(generator.backend)
        self._generator, self._channel, self._read = generator, channel, read
        self._profiles: dict[str, tuple[Profile, Mapping[str, Any] | None]] = {}

    @property
    def handlers(self) -> Handlers:
        methods = self.install, self.uninstall, self.search, self.score, self.stats
        return {method.__name__: method for method in methods}

    async def install(self, profile: str, config: Any, traits: Mapping[str, Any] | None) -> dict[str, Any]:
        made, generator = self._read(config, self._remote(traits, "")), self._generator
        engine = Engine(generator, made.prompt)
        engine.check(["1"], made.default)
        await engine.search("1", Strategy(Greedy(), None, budget=2))  # so that no request waits for a kernel to compile
        self._profiles[profile] = made, traits
        facts = {"strategies": made.options, "context": generator.context, "fingerprint": generator.fingerprint}
        return facts | {"page_size": generator.page_size, "kv_heads_per_rank": generator.kv_heads}

    async def uninstall(self, profile: str) -> None:
        del self._profiles[profile]

    async def search(
        self, profile: str, request: str, seconds: float, progress: bool, query: Mapping[str, Any]
    ) -> dict[str, Any]:
        asked = Query(**query)
        name, tree = self._tree(profile, request, asked)
        async with AsyncExitStack() as stack:
            if progress:
                stack.callback(asyncio.create_task(self._report(request, tree)).cancel)
            cached = 0
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds) as deadline:
                    await stack.enter_async_context(tree)
                    cached = tree.policy.cost().cached_tokens or 0
                    await tree.strategy.search(tree)
            await tree.halt()
            result = await conclude(tree)
        chosen = next(node for node in tree.root.walk() if node.path == result.path).lineage()
        settings = {"strategy": name, "budget": tree.strategy.budget, "seed": tree.strategy.seed}
        return {
            # A raw prompt is continued, so the white space after it counts.
            "text": b"".join(node.data for node in chosen).decode(errors="replace") if asked.raw else result.response,
            "text_tokens": sum(len(node.tokens) for node in chosen),
            "cached_prompt_tokens": cached,
            "search": settings | {"deadline_reached": deadline.expired()} | _described(result, asked.include),
        }

    async def score(self, profile: str, request: str, question: str, steps: Sequence[str]) -> dict[str, Any]:
        made, traits = self._profiles[profile]
        verifier = self._remote(traits, request) or made.default.verifier
        if verifier is None or isinstance(verifier, Confidence):
            raise InputError("This server has no trained verifier to score with. Start it with verifier=head or prm.")
        scores = await score_steps(verifier, Engine(self._generator, made.prompt), question, steps)
        given = [score for score in scores if score is not None]
        aggregate = AGGREGATIONS[made.default.aggregation or verifier.aggregation]
        return {"score": aggregate(given) if given else None, "step_scores": scores}

    def _tree(self, profile: str, request: str, query: Query) -> tuple[str, Tree]:
        made, traits = self._profiles[profile]
        name = query.strategy or next(iter(made.strategies))
        strategy = made.strategies[name]
        sampling = _with(strategy.sampling, temperature=query.temperature, top_p=query.top_p)
        verifier = self._remote(traits, request)
        strategy = _with(strategy, budget=query.budget, seed=query.seed, sampling=sampling, verifier=verifier)
        engine = Engine(self._generator, _with(made.prompt, max_tokens=query.max_tokens))
        return name, engine.tree(query.question, strategy, engine.encode(query.question, query.history, query.raw))

    def _remote(self, traits: Mapping[str, Any] | None, request: str) -> Verifier | None:
        """A request has one tree, which takes its name: by that the gateway finds the release's workers."""
        score, free = partial(self._channel.call, "score"), partial(self._channel.notify, "free")
        return RemoteVerifier(traits, score, free, lambda: request) if traits else None

    async def _report(self, request: str, tree: Tree) -> None:
        """The first report also says that the request is accepted."""
        while True:
            figures = {"steps": sum(1 for _ in tree.root.walk()) - 1, "solutions": len(tree.ballots())}
            figures |= {"generated_tokens": tree.budget.spent, "budget": tree.strategy.budget}
            self._channel.notify("progress", request=request, figures=figures)
            await asyncio.sleep(_PROGRESS_SECONDS)


def _with(settings: Any, **changes: Any) -> Any:
    return replace(settings, **{name: value for name, value in changes.items() if value is not None})


def _described(result: Result, include: Sequence[str]) -> dict[str, Any]:
    names = ["answer", "finished", "stop", "score", "solutions", "unscored_steps"]
    usage = vars(result.usage).copy()  # earlier clients refuse a key that they do not know in it
    fields = {name: getattr(result, name) for name in names}
    fields |= {"discarded_tokens": usage.pop("discarded_tokens"), "usage": usage}
    if "steps" in include:
        fields["steps"] = list(map(vars, result.steps))
    if "tree" in include:
        fields |= {"tree": list(map(vars, result.tree)), "path": result.path, "responses": result.responses}
    return fields
