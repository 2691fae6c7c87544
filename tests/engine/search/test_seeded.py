"""A refactor leaves these digests as they are. A change that moves one has changed every user's seeded results."""

import json
import zlib
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from branchwise.engine import Beam, Math, Strategy
from branchwise.engine.files import short_digest
from branchwise.engine.search import algorithms
from support.fakes import Rule, scripted_engine
from support.models import PROMPT, save_tiny, tiny_engine, tiny_model

SOLUTIONS = [
    "\n".join([*steps, f"so {max(len(''.join(steps)) % 5, 2)}"])
    for depth in (1, 2, 4)
    for steps in product(["a", "bb", "c" * 7, "d" * 11], repeat=depth)
]
ARBITRARY = Rule(lambda node: zlib.crc32(node.response.encode()) / 2**32)
DIGESTS = {
    "Adaptive": "01efaebdd95137f3",
    "Beam": "18d7050b79fca085",
    "BestFirst": "06bd7d19d17b26c0",
    "BestOfN": "21c2705dcc1534e6",
    "DVTS": "468f04c3ae90f451",
    "DeepConf": "36f2075be49491b2",
    "EarlyStop": "c2529a1d02d28fc5",
    "Greedy": "f308493a0833d616",
    "MCTS": "ed5fb3bdb4eeea12",
    "ParticleFilter": "b5a497f867b8b9d8",
    "Rebase": "852a47789a31b722",
}


def digest(results):
    """Without the scores, whose last bits depend on the processor."""
    trees = [[(step.path, step.text, step.tokens, step.stop, step.pruned) for step in each.tree] for each in results]
    return short_digest(json.dumps([trees, [(each.path, each.answer) for each in results]]).encode())


@pytest.mark.parametrize("name", algorithms.__all__)
@pytest.mark.parametrize("overlaps", [False, True])
def test_each_algorithm_grows_the_trees_that_it_always_has(name, overlaps):
    engine, search = scripted_engine(SOLUTIONS, max_step_tokens=10, max_tokens=40), getattr(algorithms, name)()
    engine.generator.runtime.executor.overlaps = overlaps
    strategies = [
        Strategy(search, ARBITRARY, budget, seed=seed, task=Math()) for budget, seed in product((30, 120, 300), (0, 1))
    ]
    assert digest([engine.solve("?", strategy) for strategy in strategies]) == DIGESTS[name]


def test_a_model_and_its_sampler_grow_the_trees_that_they_always_have(tmp_path):
    model, frozen = tiny_model(), np.random.RandomState(0)  # torch's draws differ between processors and releases
    for name, weight in sorted(model.named_parameters()):
        weight.data = torch.from_numpy(frozen.randint(-64, 65, weight.shape) / 256 + ("norm" in name)).float()
    engine = tiny_engine(save_tiny(tmp_path, model), prompt=replace(PROMPT, cue=False))
    results = [engine.solve("Why?", Strategy(Beam(), budget=150, seed=seed, task=Math())) for seed in (0, 1)]
    assert digest(results) == "755062f92b8e9cc5"
