"""Decode throughput, as a share of the memory's and the multipliers' limits, and beside vLLM or SGLang."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from statistics import median

import torch

from branchwise.engine.benchmark.config import BenchConfig, now, spread
from branchwise.engine.benchmark.gpu_check.report import Figures, Report, require
from branchwise.engine.benchmark.roofline import Machine
from branchwise.engine.benchmark.systems.branchwise import Branchwise
from branchwise.engine.generators import load_generator
from branchwise.engine.kv.store import KVConfig
from branchwise.engine.models import checkpoint
from branchwise.engine.runtime.executor import ModelExecutor
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search.generator import Generator

Decode = Callable[[list[int], int, int], int]  # of a prompt, the branches and each one's tokens. It counts what came

_SAMPLING = Sampling()
_PEER_MEMORY = 0.8  # of the GPU's


def check_speed(report: Report, model: Callable[[], ModelConfig], config: BenchConfig) -> None:
    prompt, tokens = (
        torch.randint(256, (config.prompt_tokens,), generator=torch.manual_seed(0)).tolist(),
        config.new_tokens,
    )
    rates: dict[int, float] = {}

    @cache
    def load() -> tuple[Machine, Generator]:
        pages = (len(prompt) + max(config.branches) * (tokens + 32)) // 16 + 1
        return Machine.measure(model()), load_generator(model(), KVConfig(pages))

    def ours(rows: int) -> Figures:
        """Takes eager and graphed rounds in turn, after one of each that warms up."""
        machine, generator = load()
        executor, system = generator.runtime.executor, Branchwise(generator, _SAMPLING)
        assert isinstance(executor, ModelExecutor)
        system.prefill(prompt)
        graphs, rounds = executor.backbone.graphs, []
        for mode in [None, graphs] * (1 + config.repeats):
            executor.backbone.graphs = mode
            rounds.append(rows * tokens / system.decode(rows, tokens).seconds)
        rates[rows] = rate = median(rounds[3::2])
        load_size = generator, checkpoint.read_config(model().name), rows, len(prompt), tokens
        return spread("tokens a second", rounds[3::2]) | {
            "with no graphs": median(rounds[2::2]),
            "share of the memory's limit": rate
            / replace(machine, flops=math.inf, weight_flops=math.inf).limit(*load_size),
            "share of the multipliers' limit": rate / replace(machine, bytes_per_second=math.inf).limit(*load_size),
        }

    def theirs(name: str) -> Figures:
        """Times whole calls, after one that leaves the prompt in the peer's prefix cache."""
        figures = {}
        with _PEERS[name](model().name, max(config.branches), len(prompt) + tokens + 16) as decode:
            for rows in config.branches:
                times = [now()]
                for _ in range(1 + config.repeats):
                    require(decode(prompt, rows, tokens) == rows * tokens, f"{name} did not finish.")
                    times.append(now())
                figures[f"{rows} branches, tokens a second"] = rate = (
                    config.repeats * rows * tokens / (times[-1] - times[1])
                )
                if rows in rates:
                    figures[f"{rows} branches, ours over theirs"] = rates[rows] / rate
        return figures

    report.check(
        "the machine's limits", lambda: {"GB/s": load()[0].bytes_per_second / 1e9, "TFLOP/s": load()[0].flops / 1e12}
    )
    for rows in config.branches:
        report.check(f"{rows} branches", partial(ours, rows))
    load.cache_clear()
    if peer := next(filter(find_spec, _PEERS), None):
        report.check(peer, partial(theirs, peer))


@contextmanager
def _vllm(folder: str, branches: int, context: int) -> Iterator[Decode]:
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    vllm = import_module("vllm")
    limits = {"max_num_seqs": branches, "max_model_len": context, "gpu_memory_utilization": _PEER_MEMORY}
    engine = vllm.LLM(folder, skip_tokenizer_init=True, enable_prefix_caching=True, **limits)

    def decode(prompt: list[int], rows: int, tokens: int) -> int:
        sampling = {"temperature": _SAMPLING.temperature, "top_k": _SAMPLING.top_k, "ignore_eos": True}
        options = vllm.SamplingParams(n=rows, max_tokens=tokens, detokenize=False, **sampling)
        (reply,) = engine.generate([{"prompt_token_ids": prompt}], options, use_tqdm=False)
        return sum(len(each.token_ids) for each in reply.outputs)

    yield decode


@contextmanager
def _sglang(folder: str, branches: int, context: int) -> Iterator[Decode]:
    limits = {"max_running_requests": branches, "context_length": context, "mem_fraction_static": _PEER_MEMORY}
    engine = import_module("sglang").Engine(model_path=folder, skip_tokenizer_init=True, **limits)

    def decode(prompt: list[int], rows: int, tokens: int) -> int:
        sampling = {"temperature": _SAMPLING.temperature, "top_k": _SAMPLING.top_k, "ignore_eos": True}
        replies = engine.generate(input_ids=[prompt] * rows, sampling_params=sampling | {"max_new_tokens": tokens})
        return sum(reply["meta_info"]["completion_tokens"] for reply in replies)

    try:
        yield decode
    finally:
        engine.shutdown()


_PEERS = {"vllm": _vllm, "sglang": _sglang}
