"""Decoding speed beside transformers, with the systems taking turns in one run."""

import asyncio
import inspect
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import transformers

from branchwise.engine.concurrency import Progress, no_progress, run_to_end
from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.kv.store import KVConfig
from branchwise.engine.runtime import checkpoint
from branchwise.engine.runtime.jobs import Account, Sampling, Then
from branchwise.engine.runtime.loading import ModelConfig, load_generator
from branchwise.engine.runtime.runtime import Runtime
from branchwise.engine.search.steps import noise_key


@dataclass(frozen=True)
class BenchConfig:
    branches: tuple[int, ...] = (1, 16, 64)
    prompt_tokens: int = 256
    new_tokens: int = 32
    repeats: int = 3
    peer_dtype: Literal["same", "float32", "bfloat16"] = "same"

    def __post_init__(self) -> None:
        require_positive("bench", prompt_tokens=self.prompt_tokens, new_tokens=self.new_tokens, repeats=self.repeats)
        require_positive("bench", branches=min(self.branches, default=0))


@dataclass(frozen=True)
class Measurement:
    workload: str
    system: str
    branches: int
    weight_bits: int
    tokens_per_second: float  # the median
    slowest: float
    fastest: float
    kv_tokens: int  # slots of KV held at the end


class _Timing(NamedTuple):
    seconds: float
    kv_tokens: int


def benchmark(
    model: ModelConfig, kv: KVConfig, sampling: Sampling, config: BenchConfig, progress: Progress = no_progress
) -> list[Measurement]:
    """Each system samples and feeds `new_tokens` on every branch of one prompt. The prompt's prefill is not timed."""
    generator = load_generator(model, kv)
    if (length := config.prompt_tokens + config.new_tokens) > generator.context:
        raise InputError(f"{length} tokens exceed the context of {generator.context}. Lower bench.prompt_tokens.")
    generator.runtime.cache.admit(length)
    device, dtype = model.placement()
    peer_dtype = dtype if config.peer_dtype == "same" else getattr(torch, config.peer_dtype)
    peer = checkpoint.read_model(model.name, transformers.AutoModelForCausalLM, dtype="auto")
    # In fp32 on a CPU, weights are packed in the precision that they were saved in.
    bits = 8 * (peer.dtype if (device.type, dtype) == ("cpu", torch.float32) else dtype).itemsize
    peer = peer.to(device, peer_dtype)
    prompt = torch.randint(peer.config.vocab_size, (config.prompt_tokens,), generator=torch.manual_seed(0)).tolist()
    systems: dict[tuple[str, int], Callable[[int, int], _Timing]] = {
        ("branchwise", bits): lambda *shape: run_to_end(_ours(generator.runtime, prompt, sampling, *shape)),
        ("transformers", 8 * peer_dtype.itemsize): partial(_theirs, peer, prompt, sampling),
    }
    rows: list[Measurement] = []
    for index, branches in enumerate(config.branches):
        for system in systems.values():
            system(branches, 2)  # warms up
        rounds = []
        for repeat in range(config.repeats):
            progress(index * config.repeats + repeat, len(config.branches) * config.repeats)
            rounds.append([system(branches, config.new_tokens) for system in systems.values()])
        for (name, weight_bits), timings in zip(systems, zip(*rounds, strict=True), strict=True):
            rates = [branches * config.new_tokens / timing.seconds for timing in timings]
            spread = statistics.median(rates), min(rates), max(rates)
            rows.append(Measurement("decode", name, branches, weight_bits, *spread, timings[-1].kv_tokens))
    progress(*[len(config.branches) * config.repeats] * 2)
    return rows


@dataclass
class _FixedLength:
    sampling: Sampling
    stream: bytes
    left: int

    def next_key(self) -> int:
        return noise_key(self.stream, self.left)

    def accept(self, token: int, logprob: float) -> Then:
        self.left -= 1
        return Then.CONTINUE if self.left else Then.PAUSE


async def _ours(runtime: Runtime, prompt: list[int], sampling: Sampling, branches: int, tokens: int) -> _Timing:
    cache, account = runtime.cache, Account()
    cache.clear()
    root = cache.add(prompt)
    state = (await runtime.read(root, account)).state
    start = _now()
    writers = [_FixedLength(sampling, branch.to_bytes(8), tokens) for branch in range(branches)]
    await asyncio.gather(*(runtime.write(cache.fork(root), account, state, writer) for writer in writers))
    timing = _Timing(_now() - start, cache.peak_pages * cache.page_size)
    cache.prune(root)
    return timing


@torch.inference_mode()
def _theirs(model: Any, prompt: list[int], sampling: Sampling, branches: int, tokens: int) -> _Timing:
    """Prefills once, repeats the cache for each branch before the clock starts, and lets `generate` decode."""
    ids = torch.tensor([prompt], device=model.device)
    cache = transformers.DynamicCache()
    renamed = "cache" in inspect.signature(model.forward).parameters  # the keyword changed within transformers 5
    cached = {"cache" if renamed else "past_key_values": cache}
    if len(prompt) > 1:
        model(ids[:, :-1], logits_to_keep=1, **cached)
        cache.batch_repeat_interleave(branches)
    ids = ids.repeat(branches, 1)
    options: dict[str, Any] = {"do_sample": False, "max_new_tokens": tokens, "eos_token_id": None, "pad_token_id": 0}
    if sampling.temperature:
        options |= {"do_sample": True, "temperature": sampling.temperature, "top_p": sampling.top_p}
        options["top_k"] = sampling.top_k or 0
    start = _now()
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **cached, **options)
    seconds = _now() - start
    assert output.shape == (branches, len(prompt) + tokens)
    return _Timing(seconds, branches * cache.get_seq_length())


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
