"""`decode` and `long-prefix`: many branches from one prompt."""

import statistics
from collections import defaultdict
from functools import reduce
from itertools import product
from operator import truediv

import torch

from branchwise.engine.benchmark.config import BenchConfig, Measurement, best_settings, spread
from branchwise.engine.benchmark.roofline import Machine
from branchwise.engine.benchmark.systems.base import Decoded, System
from branchwise.engine.benchmark.systems.branchwise import Branchwise
from branchwise.engine.benchmark.systems.peers import open_peers
from branchwise.engine.concurrency import Progress, no_progress
from branchwise.engine.errors import InputError
from branchwise.engine.models import checkpoint
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search.generator import Generator


def measure_decoding(
    generator: Generator,
    model: ModelConfig,
    sampling: Sampling,
    config: BenchConfig,
    length: int,
    progress: Progress = no_progress,
) -> list[Measurement]:
    """In each round every system prefills a random prompt of `length`, and then they decode from it in turn."""
    tokens, counts = config.new_tokens, list(dict.fromkeys(config.branches))
    if length + tokens > generator.context:
        raise InputError(f"{length + tokens} tokens exceed the context of {generator.context}. Use a shorter prompt.")
    generator.runtime.cache.admit(length + tokens)
    shape = checkpoint.read_config(model.name)
    prompt = torch.randint(shape.vocab_size, (length,), generator=torch.manual_seed(0)).tolist()
    prefills: dict[System, list[float]] = defaultdict(list)
    rounds: dict[tuple[int, System], list[Decoded]] = defaultdict(list)
    machines = []
    with open_peers(model, sampling, config, max(counts), length + max(counts) * tokens) as peers:
        systems: list[System] = [Branchwise(generator, sampling), *peers]
        progress(0, config.repeats)
        for system in systems:
            system.prefill(prompt)
            system.decode(max(counts), 2)  # warm-up
        for repeat in range(config.repeats):
            machines.append(Machine.measure(model))
            for system in systems:
                prefills[system].append(system.prefill(prompt))
            for branches, system in product(counts, systems):
                rounds[branches, system].append(system.decode(branches, tokens))
            progress(repeat + 1, config.repeats)

    machine, rows = reduce(Machine.best, machines), []
    for (branches, system), results in rounds.items():
        figures = spread("tokens_per_second", [branches * tokens / result.seconds for result in results])
        if system is systems[0]:
            limit = machine.limit(generator, shape, branches, length, tokens)
            figures |= {"limit": limit, **{f"machine_{name}": value for name, value in vars(machine).items()}}
        else:  # paired by round, so that a slowdown of the machine affects both
            pairs = zip(results, rounds[branches, systems[0]], strict=True)
            figures |= spread("speedup", [theirs.seconds / ours.seconds for theirs, ours in pairs])
            figures |= spread("prefill_speedup", list(map(truediv, prefills[system], prefills[systems[0]])))
        figures |= {"prefill_seconds": statistics.median(prefills[system]), "kv_tokens": results[-1].kv_tokens}
        rows.append(Measurement(system.name, branches, system.weight_bits, figures, system.setting))
    return best_settings(rows, lambda figures: -figures["tokens_per_second"])
