"""A generator and a prompt, ready to solve problems."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from branchwise.engine.concurrency import run_sync
from branchwise.engine.errors import InputError, TooLongError
from branchwise.engine.generators import load_generator
from branchwise.engine.kv.store import KVConfig
from branchwise.engine.models.tokenizer import Message
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.ranks.layout import Layout
from branchwise.engine.search.decision import Input, built_in, decide_prompt, decide_task, section_of
from branchwise.engine.search.forecast import History
from branchwise.engine.search.generator import Capability, Encoded, Generator
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.result import Result
from branchwise.engine.search.run import search
from branchwise.engine.search.steps import seed_of
from branchwise.engine.search.strategy import UNDECIDED, Strategy
from branchwise.engine.search.tree import Tree

_MAX_CHARACTERS_PER_TOKEN = 64  # lets a huge question be refused without tokenizing it


class Engine:
    """Use it from one thread at a time. Searches that are awaited together share batches and prefix pages."""

    def __init__(self, generator: Generator, prompt: Prompt | None = None, history: History | None = None) -> None:
        """With no `prompt`, each search takes that of its verifier or its task. Engines may share a `history`."""
        self._own_prompt = asdict(prompt) if prompt else {}
        self.generator, self.prompt = generator, prompt or Prompt.preset("chat")
        generator.adapt(self.prompt)
        self.history = history or History()

    @classmethod
    def load(
        cls,
        model: str | ModelConfig,
        prompt: str | Prompt | None = None,
        kv: KVConfig | None = None,
        tensor_parallel: int = 1,
        pipeline_parallel: int = 1,
    ) -> "Engine":
        """`model` is a Hugging Face id or a folder, and `prompt` the name of a preset, unless given in full."""
        if isinstance(prompt, str):
            prompt = None if prompt == "auto" else Prompt.preset(prompt)
        model = ModelConfig(model) if isinstance(model, str) else model
        return cls(load_generator(model, kv or KVConfig(), Layout(tensor_parallel, pipeline_parallel)), prompt)

    def solve(self, question: str, strategy: Strategy, public: str | None = None) -> Result:
        """`public` is what the verifier may see beside the question, such as public tests."""
        return run_sync(self.search(question, strategy, public))

    async def search(self, question: str, strategy: Strategy, public: str | None = None) -> Result:
        """`solve`, for an event loop. Cancelling it frees its pages."""
        return await search(self.tree(question, strategy, public=public))

    def tree(self, question: str, strategy: Strategy, tokens: Encoded | None = None, public: str | None = None) -> Tree:
        """A tree to grow by hand, inside `async with`. `tokens` are those of `encode`, by default the question's."""
        engine, strategy = self.decided(strategy)
        generator = self.generator.for_question(engine.prompt, question)
        self._check_strategy(strategy, generator)
        if not (tokens := engine.encode(question) if tokens is None else tokens):
            raise InputError("The prompt has no text that the tokenizer knows.")
        engine._admit(len(tokens), strategy)
        prompt = generator.adapt(engine.prompt)
        policy = generator.open_policy(prompt, question, tokens, seed_of(strategy.seed, question), strategy.taps)
        return Tree(policy, prompt, strategy, question, public, self.history)

    def decided(self, strategy: Strategy) -> "tuple[Engine, Strategy]":
        """Fills in the task and the prompt where they are unset. Refuses a verifier that was trained under others."""
        trained = strategy.verifier.trained_under if strategy.verifier else ()
        if strategy.task is UNDECIDED:
            strategy = replace(
                strategy, task=built_in(decide_task({}, trained, Input(), self.prompt.json_schema is not None).section)
            )
        fields = decide_prompt(self._own_prompt, section_of(strategy.task), trained, Input()).section
        return self if fields == self._own_prompt else Engine(self.generator, Prompt.of(fields), self.history), strategy

    def check(self, questions: Iterable[str], strategy: Strategy) -> None:
        """Raises now what would stop a run later. A single question that is too long for the context would not."""
        longest, generators = 0, {self.generator: None}
        for question in questions:
            generators[self.generator.for_question(self.prompt, question)] = None
            with suppress(TooLongError):
                longest = max(longest, len(self.encode(question)))
        for generator in generators:
            self._check_strategy(strategy, generator)
        if longest:
            self._admit(longest, strategy)

    def encode(self, question: str, history: Sequence[Message] = (), raw: bool = False) -> list[Any]:
        """Returns the whole prompt's tokens, or for a chat API its messages. A `raw` question gets no template."""
        if not question.strip():
            raise InputError("The question is empty.")
        context = self.generator.context
        remedy = f"the context of {context} tokens has no room left. Shorten it, or choose another prompt or model."
        characters = len(question) + sum(len(turn["content"]) for turn in history)
        if characters > context * _MAX_CHARACTERS_PER_TOKEN:
            raise TooLongError(f"The question is too long: it has {characters} characters, and {remedy}")
        try:
            question.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The question is not valid Unicode at character {error.start}. Use UTF-8.") from None
        tokens = self.generator.for_question(self.prompt, question).encode(self.prompt, question, history, raw)
        if len(tokens) >= context:
            raise TooLongError(f"The question is too long: with the prompt it has {len(tokens)} tokens, and {remedy}")
        return tokens

    def _check_strategy(self, strategy: Strategy, generator: Generator) -> None:
        search, verifier = strategy.search, strategy.verifier
        if getattr(search, "needs_verifier", False):  # which is to rank its steps
            generator.require(Capability.STEPS, f"The search {type(search).__name__}")
        if getattr(search, "needs_logprobs", False):
            generator.require(Capability.LOGPROBS, "This search")
        if verifier:
            if verifier.taps:
                generator.require(Capability.WEIGHTS, "A head")
            if verifier.needs_steps:
                generator.require(Capability.STEPS, "verifier=prm")
            verifier.check(self.generator)

    def _admit(self, prompt_tokens: int, strategy: Strategy) -> None:
        longest = prompt_tokens + min(self.prompt.max_tokens, strategy.budget or self.prompt.budget)
        for runtime in self.generator.runtimes:
            runtime.cache.admit(min(longest, self.generator.context) - 1)  # a solution's last token is never fed
