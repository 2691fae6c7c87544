"""`bus`: time to first token on a long prompt that another replica has seen, with and without the cache bus."""

from dataclasses import replace
from random import Random

from branchwise.engine.benchmark.config import OURS, BenchConfig, Measurement, now, spread
from branchwise.engine.concurrency import Progress, run_sync
from branchwise.engine.errors import InputError
from branchwise.engine.generators import load_generator
from branchwise.engine.kv.store import KVConfig
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.requests import TreeUsage
from branchwise.engine.search.generator import Generator


def measure_bus(model: ModelConfig, kv: KVConfig, config: BenchConfig, progress: Progress) -> list[Measurement]:
    """Each round has a new prompt, which the bus has never held. The first round only warms up."""
    if not kv.bus:
        raise InputError("This workload needs a Valkey or Redis server. Set kv.bus=redis://HOST:PORT.")
    first, second, alone = (load_generator(model, replace(kv, bus=bus)) for bus in (kv.bus, kv.bus, None))
    if (length := config.long_prompt_tokens) >= first.context:
        raise InputError(f"bench.long_prompt_tokens must be under the model's context of {first.context}.")
    rounds = []
    for number in range(config.repeats + 1):
        progress(number, config.repeats + 1)
        prompt = Random().choices(first.tokenizer.encode("abcdefghij 0 1 2 3 4 5 6 7 8 9"), k=length)
        rounds.append([_start(replica, prompt) for replica in (first, second, alone)])
    rows = []
    for index, case in enumerate(("first on the bus", "second on the bus", "no bus")):
        figures = spread("prefill_seconds", [each[index][0] for each in rounds[1:]])
        figures |= spread("speedup", [each[-1][0] / each[index][0] for each in rounds[1:]])
        computed = max(each[index][1] for each in rounds[1:])
        rows.append(Measurement(OURS, 1, first.weight_bits, figures | {"computed_tokens": computed}, case))
    return rows


def _start(replica: Generator, prompt: list[int]) -> tuple[float, int]:
    """Returns the time to first token and the number of tokens computed."""
    runtime, usage, started = replica.runtime, TreeUsage(), now()
    run_sync(runtime.prefill(runtime.cache.add(prompt), usage))
    seconds = now() - started
    runtime.clear()  # which also waits for its pages to reach the bus
    return seconds, usage.computed
