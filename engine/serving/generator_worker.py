"""The generator in a worker process, where whole searches run."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from branchwise.engine.calls import CALL_STARTS
from branchwise.engine.cascade import Stage, search_stages
from branchwise.engine.concurrency import off_loop_if_long
from branchwise.engine.engine import Engine
from branchwise.engine.errors import InputError, PluginError, TooLongError
from branchwise.engine.ipc.heartbeat import Pulse
from branchwise.engine.ipc.rpc import Handlers, RpcChannel
from branchwise.engine.search.algorithms import Greedy
from branchwise.engine.search.forecast import History
from branchwise.engine.search.generator import Generator
from branchwise.engine.search.result import Result, Usage
from branchwise.engine.search.run import conclude
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.search.tree import Tree
from branchwise.engine.search.verifier import Confidence, Verifier
from branchwise.engine.serving.choices import choices, sample_up_to
from branchwise.engine.serving.feedback import record_of, verdicts_from
from branchwise.engine.serving.messages import Facts, Outcome, Progress, Query, Scores, SearchReport
from branchwise.engine.serving.profile import Profile, writes_one_solution
from branchwise.engine.serving.text_stream import TextStream
from branchwise.engine.serving.typed_rpc import typed
from branchwise.engine.verifiers.offline import score_steps
from branchwise.engine.verifiers.threshold import first_error
from branchwise.engine.workers.config import Pins
from branchwise.engine.workers.service import Service
from branchwise.engine.workers.verifier_client import RemoteVerifier

_PROGRESS_SECONDS = 0.5
_OF_CLIENTS = "search", "score"
_INCLUDED = {"steps": ["steps"], "tree": ["tree", "path", "responses"]}  # the report's fields, by `include`


class GeneratorWorker(Service):
    """`read` makes a profile from a release's config, and from its verifier if that is in other processes."""

    def __init__(
        self,
        generator: Generator,
        channel: RpcChannel,
        pulse: Pulse,
        read: Callable[[Any, Pins, Verifier | None], Profile],
    ) -> None:
        super().__init__(*generator.runtimes)
        self._generator, self._channel, self._pulse, self._read = generator, channel, pulse, read
        self._profiles: dict[str, tuple[Profile, Mapping[str, Any] | None]] = {}
        self._history = History()

    @property
    def handlers(self) -> Handlers:
        handlers = typed(self.install, self.uninstall, self.search, self.score, self.grade, self.stats)
        return {name: partial(_as_own_fault, each) if name in _OF_CLIENTS else each for name, each in handlers.items()}

    async def install(self, profile: str, config: Any, pins: Pins, traits: Mapping[str, Any] | None) -> Facts:
        with self._pulse.loading():
            made, generator = self._read(config, pins, self._remote(traits, "")), self._generator
            engine = Engine(generator, made.prompt)
            engine.check(["1"], made.default)
            await engine.search("1", Strategy(Greedy(), None, budget=2))  # so no request waits for a kernel to compile
        self._profiles[profile] = made, traits
        return Facts(
            strategies=made.options,
            context=generator.context,
            fingerprint=generator.fingerprint,
            page_size=generator.page_size,
            kv_heads_per_rank=generator.kv_heads,
        )

    async def uninstall(self, profile: str) -> None:
        del self._profiles[profile]

    async def search(self, profile: str, request: str, seconds: float, progress: bool, query: Query) -> Outcome:
        ends, (made, traits) = asyncio.get_running_loop().time() + seconds, self._profiles[profile]
        if made.earlier_stages and query.tokens is not None:
            raise InputError("A cascade's stages may have different tokenizers. Send the prompt as text.")
        last, outcomes = Stage(made.stage or "", Engine(self._generator, history=self._history), made.default), []

        async def search_stage(stage: Stage, spent: Usage) -> Result:
            asked = replace(query, most_tokens=query.most_tokens and query.most_tokens - spent.generated_tokens)
            own, remote = made, self._remote(traits, request)
            if stage is not last:  # the request's strategy and budget are for the last, and no text is certain before
                own, remote = made.of_stage(stage), None
                asked = replace(asked, strategy=None, budget=None, streams_text=False)
            result, outcome = await self._run(request, own, stage.engine, remote, asked, progress, ends)
            outcomes.append(outcome)
            return result

        def must_stop(spent: Usage) -> bool:
            return outcomes[-1].search.deadline_reached or spent.generated_tokens == query.most_tokens

        _, result = await search_stages([*made.earlier_stages, last], search_stage, must_stop)
        report = outcomes[-1].search
        report.usage, report.discarded_tokens = result.usage, result.usage.discarded_tokens
        return outcomes[-1]

    async def _run(
        self,
        request: str,
        made: Profile,
        engine: Engine,
        remote: Verifier | None,
        query: Query,
        progress: bool,
        ends: float,
    ) -> tuple[Result, Outcome]:
        name, tree = await _tree(made, generator := engine.generator, engine.history, remote, query)
        async with AsyncExitStack() as stack:
            if query.streams_text and query.n == 1 and writes_one_solution(tree.strategy):
                send = partial(self._send_progress, request, tree)
                stops = (*tree.prompt.stop, *(CALL_STARTS if tree.prompt.tools(query.question) else ()))
                tree.policy.listener = TextStream(send, stops, query.raw, tree.root.thinking)
            elif progress:
                stack.callback(asyncio.create_task(self._report(request, tree)).cancel)
            cached = 0
            with suppress(TimeoutError):
                async with asyncio.timeout_at(ends) as deadline:
                    await stack.enter_async_context(tree)
                    cached = tree.policy.cost().cached_tokens or 0
                    await tree.strategy.search(tree)
                    if query.n > 1 and not isinstance(tree.strategy.search, Greedy):
                        await sample_up_to(tree, query.n)
            await tree.halt()
            result = await conclude(tree)
            chosen = next(node for node in tree.root.walk() if node.path == result.path)
            solutions = choices(tree, chosen, query, generator)
        left_out = [field for part, fields in _INCLUDED.items() if part not in query.include for field in fields]
        search = SearchReport(
            **{field: value for field, value in vars(result).items() if field not in left_out},
            strategy=name,
            budget=tree.strategy.budget,
            seed=tree.strategy.seed,
            deadline_reached=deadline.expired(),
            discarded_tokens=result.usage.discarded_tokens,
            stage=made.stage,
        )
        record = made.origin | record_of(query, tree, result, solutions) if query.recorded else None
        return result, Outcome(solutions=solutions, search=search, cached_prompt_tokens=cached, record=record)

    async def score(self, profile: str, request: str, question: str, steps: Sequence[str]) -> Scores:
        made, traits = self._profiles[profile]
        verifier = self._remote(traits, request) or made.default.verifier
        if verifier is None or isinstance(verifier, Confidence):
            raise InputError("This server has no trained verifier to score with. Start it with verifier=head or prm.")
        engine = Engine(self._generator, made.prompt)
        scored = await score_steps(verifier, engine, question, steps, made.default.aggregation)
        return Scores(**scored._asdict(), **first_error(scored, verifier.threshold))

    async def grade(self, profile: str, request: str, **feedback: Any) -> list[bool | None]:
        return await verdicts_from(self._profiles[profile][0].default.task, **feedback)

    def _remote(self, traits: Mapping[str, Any] | None, request: str) -> Verifier | None:
        """A request has one tree, which takes its name: by that the gateway finds the release's workers."""
        score, free = partial(self._channel.call, "score"), partial(self._channel.notify, "free")
        return RemoteVerifier(traits, score, free, lambda: request) if traits else None

    async def _report(self, request: str, tree: Tree) -> None:
        """The first report also says that the request is accepted."""
        while True:
            self._send_progress(request, tree)
            await asyncio.sleep(_PROGRESS_SECONDS)

    def _send_progress(self, request: str, tree: Tree, field: str = "text", start: int = 0, text: str = "") -> None:
        steps, spent = sum(1 for _ in tree.root.walk()) - 1, tree.budget.spent
        figures = Progress(
            steps=steps, solutions=len(tree.ballots()), generated_tokens=spent, budget=tree.strategy.budget
        )
        self._channel.notify("progress", request=request, figures=dict(figures), field=field, start=start, text=text)


async def _as_own_fault(method: Callable[..., Awaitable[Any]], /, **arguments: Any) -> Any:
    """A failure of the operator's own code is no bad request, and its message is not for a client."""
    try:
        return await method(**arguments)
    except PluginError as error:
        raise RuntimeError(str(error)) from error


async def _tree(
    made: Profile, generator: Generator, history: History, remote: Verifier | None, query: Query
) -> tuple[str, Tree]:
    engine = Engine(generator, prompt := made.prompt_for(query, generator), history)
    name, strategy = made.strategy_for(query, prompt)
    size = len(query.text) + len(str(query.template_args))
    question, tokens = await off_loop_if_long(size, partial(_encode, engine, query))
    if prompt.calls or prompt.is_constrained(question):
        await asyncio.to_thread(generator.compile_grammar, prompt, question)  # so the tree finds it compiled
    tree = engine.tree(question, replace(strategy, verifier=remote or strategy.verifier), tokens)
    if query.logits:
        tree.policy.adjust(query.logits)
    return name, tree


def _encode(engine: Engine, query: Query) -> tuple[str, Sequence[int]]:
    """Returns the question, as a verifier reads it, and the whole prompt's tokens."""
    if query.tokens is None:
        return query.question, engine.encode(query.question, query.history, query.raw)
    tokenizer, context = engine.generator.tokenizer, engine.generator.context
    if len(query.tokens) >= context:
        raise TooLongError(f"The prompt has {len(query.tokens)} tokens, and the context only {context}. Shorten it.")
    if (largest := max(query.tokens)) >= tokenizer.vocabulary:
        raise InputError(f"The prompt has the token {largest}, and the model has only {tokenizer.vocabulary}.")
    return tokenizer.decode(query.tokens), query.tokens
