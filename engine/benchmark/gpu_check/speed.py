"""Decode throughput, eager and with CUDA graphs, against the roofline and transformers' continuous batching."""

from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
import transformers

from branchwise.engine.benchmark.config import BenchConfig
from branchwise.engine.benchmark.gpu_check.report import Report, require
from branchwise.engine.benchmark.roofline import Machine
from branchwise.engine.benchmark.systems.branchwise import Branchwise
from branchwise.engine.benchmark.systems.hf import load_hf
from branchwise.engine.generators import load_generator
from branchwise.engine.kv.store import KVConfig
from branchwise.engine.models import checkpoint
from branchwise.engine.runtime.executor import ModelExecutor
from branchwise.engine.runtime.graphs import Graphs
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.requests import Sampling

_SAMPLING = Sampling()


def check_speed(report: Report, name: str, model: ModelConfig, config: BenchConfig) -> None:
    prompt = torch.randint(256, (config.prompt_tokens,), generator=torch.manual_seed(0)).tolist()
    best: dict[int, float] = {}
    report.check(f"{name}, tokens a second", partial(_ours, model, config, prompt, best))
    report.check(f"{name}, transformers' continuous batching", partial(_theirs, model, config, prompt, best))


def _ours(model: ModelConfig, config: BenchConfig, prompt: list[int], best: dict[int, float]) -> str:
    """Reports the median over alternating eager and graphed rounds, and records each row count's `best` rate."""
    tokens, machine, lines = config.new_tokens, Machine.measure(model), []
    pages = (len(prompt) + max(config.branches) * (tokens + 32)) // 16 + 1
    generator = load_generator(model, KVConfig(pages))
    executor, system = generator.runtime.executor, Branchwise(generator, _SAMPLING)
    assert isinstance(executor, ModelExecutor)
    modes = {"eager": None} | ({"graphed": Graphs(executor.device)} if model.wants_gpu() else {})
    system.prefill(prompt)

    def rate(graphs: Graphs | None, rows: int) -> float:
        executor.backbone.graphs = graphs
        return rows * tokens / system.decode(rows, tokens).seconds

    for rows in config.branches:
        _, *rounds = ([rate(graphs, rows) for graphs in modes.values()] for _ in range(1 + config.repeats))
        limit = machine.limit(generator, checkpoint.read_config(model.name), rows, len(prompt), tokens)
        for mode, rates in zip(modes, zip(*rounds, strict=True), strict=True):
            best[rows] = max(best.get(rows, 0), middle := median(rates))
            figures = f"{middle:,.0f} ({min(rates):,.0f} to {max(rates):,.0f}), {middle / limit:.0%} of the roofline"
            lines.append(f"{rows} rows, {mode}: {figures}")
    peaks = f"peaks of {machine.bytes_per_second / 1e9:,.0f} GB/s and {machine.flops / 1e12:,.1f} TFLOP/s"
    return "\n        ".join([peaks, *lines])


def _theirs(model: ModelConfig, config: BenchConfig, prompt: list[int], best: dict[int, float]) -> str:
    stock, lines = load_hf(model, transformers.AutoModelForCausalLM, config), []
    options: dict[str, Any] = {"max_new_tokens": config.new_tokens, "eos_token_id": -1, "pad_token_id": 0}
    options |= {"do_sample": True, "temperature": _SAMPLING.temperature, "top_k": _SAMPLING.top_k or 0}
    pool: dict[str, Any] = {} if model.wants_gpu() else {"num_blocks": 64, "max_batch_tokens": 256}
    for rows in config.branches:
        outputs = stock.generate_batch(
            [prompt] * rows,
            transformers.GenerationConfig(**options),
            continuous_batching_config=transformers.ContinuousBatchingConfig(**pool),
            record_timestamps=True,
            progress_bar=False,
        )
        times = [output.timestamps for output in outputs.values()]
        require([len(each) for each in times] == [config.new_tokens] * rows, "transformers did not finish.")
        rate = steady_rate(times)
        ratio = f", and ours is {best[rows] / rate:.2f} times that" if rows in best else ""
        lines.append(f"{rows} rows: {rate:,.0f}{ratio}")
    return "\n        ".join(["tokens a second, once every prompt has been read", *lines])


def steady_rate(times: Sequence[Sequence[float]]) -> float:
    """Returns tokens per second after the last request's second token, which excludes prefill and warm-up."""
    start, end = max(each[1] for each in times), max(each[-1] for each in times)
    return sum(time > start for each in times for time in each) / (end - start)
