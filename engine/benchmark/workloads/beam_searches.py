"""The beam searches that the `search` and `memory` workloads measure."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby

import torch
import transformers

from branchwise.engine.benchmark.config import BenchConfig
from branchwise.engine.concurrency import for_each
from branchwise.engine.engine import Engine
from branchwise.engine.errors import InputError
from branchwise.engine.models import checkpoint
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search.algorithms import Beam
from branchwise.engine.search.node import Node
from branchwise.engine.search.result import Usage
from branchwise.engine.search.run import conclude
from branchwise.engine.search.runtime_policy import RuntimePolicy
from branchwise.engine.search.strategy import MAX_BUDGET, Strategy
from branchwise.engine.verifiers.reward_model import RewardModel


@dataclass(frozen=True)
class Searched:
    root: Node
    usage: Usage
    computed: int  # rows that the generator computed

    @property
    def levels(self) -> list[list[Node]]:
        nodes = sorted(self.root.walk(), key=lambda node: node.depth)[1:]
        return [list(level) for _, level in groupby(nodes, key=lambda node: node.depth)]


@dataclass(frozen=True)
class Searches:
    """One beam search per question, with `config.width` candidates at each depth, no restart and no budget limit."""

    engine: Engine
    verifier: RewardModel
    questions: Sequence[str]
    sampling: Sampling
    config: BenchConfig

    def __post_init__(self) -> None:
        if self.config.width % self.config.children:
            raise InputError(f"bench.width must be a multiple of bench.children, which is {self.config.children}.")

    def run(self, cold: bool = True) -> list[Searched]:
        """Runs all the searches concurrently, from empty caches if `cold`."""
        config, generator = self.config, self.engine.generator
        engine = Engine(generator, replace(self.engine.prompt, max_steps=config.depth))
        beam = Beam(config.width // config.children, config.children, restart=False)
        strategy = Strategy(beam, self.verifier, MAX_BUDGET, sampling=self.sampling)
        done: dict[int, Searched] = {}

        async def search(index: int) -> None:
            async with engine.tree(self.questions[index], strategy) as tree:
                await beam(tree)
                usage = (await conclude(tree)).usage
                assert isinstance(tree.policy, RuntimePolicy)
                done[index] = Searched(tree.root, usage, tree.policy.usage.computed + tree.policy.usage.recomputed)

        if cold:
            generator.runtime.clear()
            self.verifier.forget()
        for_each(range(len(self.questions)), search, len(self.questions))
        return [done[index] for index in sorted(done)]


@contextmanager
def untrained_reward_model(backbone: str) -> Iterator[str]:
    """Yields a folder with the backbone and a random head, which costs as much to run as a trained reward model."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(prefix="branchwise-") as folder:
        model = checkpoint.read_model(backbone, transformers.AutoModelForTokenClassification, dtype="auto")
        model.save_pretrained(folder)
        checkpoint.read_tokenizer(backbone, model.config).save_pretrained(folder)
        del model
        yield folder
