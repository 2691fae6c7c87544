"""End-to-end searches through every GPU path: kernels, CUDA graphs, heads, FP8 matmuls and host offloading."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from branchwise.engine.benchmark.config import BenchConfig
from branchwise.engine.benchmark.gpu_check.checkpoints import Shape
from branchwise.engine.benchmark.gpu_check.report import Report, require
from branchwise.engine.benchmark.systems.hf import load_hf
from branchwise.engine.concurrency import run_sync
from branchwise.engine.engine import Engine
from branchwise.engine.kv.store import KVConfig
from branchwise.engine.runtime.executor import ModelExecutor
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.requests import NextAction, Sampling, StopChecker, TreeUsage
from branchwise.engine.search.algorithms import MCTS, Adaptive, Beam, BestOfN
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.result import Result
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.search.tree import Algorithm
from branchwise.engine.search.verifier import Confidence, Verifier
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.head import Head, Linear, choose_layers
from branchwise.engine.verifiers.loader import VerifierConfig, load_verifier
from branchwise.engine.verifiers.quantization import quantize

_PROMPT = Prompt(max_step_tokens=32, max_steps=8, max_tokens=160)
_QUESTIONS = [f"{'Think it over. ' * 8}What is {number} + 3?" for number in range(4)]
_SMALL_POOL = KVConfig(pages=32, host_gb=1)
_LOGPROB_ERROR = 0.15  # mean absolute error. Logits spread by 1, and so would the errors of a wrong kernel


def check_searches(report: Report, name: str, model: ModelConfig, reward_model: str, budget: int) -> None:
    for graphs in (False, True) if model.wants_gpu() else (False,):
        label, model = f"{name}, {'graphed' if graphs else 'eager'}", replace(model, cuda_graphs=graphs)
        report.check(f"{label}, log-probabilities", partial(_parity, model))
        report.check(f"{label}, a head", partial(_with_head, model, budget))
        report.check(f"{label}, an FP8 PRM", partial(_with_reward_model, model, reward_model, budget))
        report.check(f"{label}, the host tier", partial(_with_host_tier, model, budget))


def save_reward_model(shape: Shape, folder: Path, device: torch.device) -> str:
    quantize(shape.save(folder / "prm", device, transformers.AutoModelForTokenClassification), folder / "fp8")
    return str(folder / "fp8")


@dataclass
class _Recorder(StopChecker):
    key: int
    length: int
    sampling: Sampling = field(default_factory=Sampling)
    drawn: list[tuple[int, float]] = field(default_factory=list)

    def next_key(self, ahead: int = 0) -> int:
        return hash((self.key, len(self.drawn) + ahead))

    def accept(self, token: int, logprob: float) -> NextAction:
        self.drawn.append((token, logprob))
        return NextAction.CONTINUE if len(self.drawn) < self.length else NextAction.END


@torch.inference_mode()
def _parity(model: ModelConfig) -> str:
    """Decodes branches of unequal length from one prompt, and compares their log-probabilities with transformers'."""
    engine = Engine.load(model, _PROMPT, KVConfig(pages=256))
    runtime, prompt = engine.generator.runtime, engine.encode(_QUESTIONS[0] * 3)
    checkers = [_Recorder(key, 20 + 4 * key) for key in range(7)]

    async def decode() -> None:
        state = (await runtime.prefill(root := runtime.cache.add(prompt), TreeUsage())).state
        await asyncio.gather(*(runtime.decode(runtime.cache.fork(root), TreeUsage(), state, each) for each in checkers))

    run_sync(decode())
    stock, errors = load_hf(model, transformers.AutoModelForCausalLM, BenchConfig()), []
    for checker in checkers:
        tokens, logprobs = map(list, zip(*checker.drawn, strict=True))
        ids = torch.tensor([prompt + tokens[:-1]], device=stock.device)
        theirs = stock(ids, logits_to_keep=len(tokens)).logits[0].float().log_softmax(1).cpu()
        errors += (theirs[range(len(tokens)), tokens] - torch.tensor(logprobs)).abs().tolist()
    found = f"{np.mean(errors):.4f} from transformers' in the mean, and {max(errors):.4f} at most"
    require(np.mean(errors) < _LOGPROB_ERROR, found)
    return found


def _with_head(model: ModelConfig, budget: int) -> str:
    engine = Engine.load(model, _PROMPT)
    generator, width = engine.generator, _executor(engine).decoder.width
    layers = choose_layers(generator, None)
    card = Card("head", "step", "\n", (), generator_fingerprint=generator.fingerprint, layers=layers)
    head = Head(card, Linear(np.random.default_rng(0).normal(0, 1 / width, width).astype(np.float32), 0.0))
    return _search(engine, [Beam(), Adaptive()], head, budget)


def _with_reward_model(model: ModelConfig, reward_model: str, budget: int) -> str:
    engine = Engine.load(model, _PROMPT)
    verifier = load_verifier(reward_model, VerifierConfig(devices=model.devices, cuda_graphs=model.cuda_graphs))
    return _search(engine, [MCTS(), BestOfN()], verifier, budget)


def _with_host_tier(model: ModelConfig, budget: int) -> str:
    engine = Engine.load(model, _PROMPT, _SMALL_POOL)
    found, offloader = _search(engine, [Beam()], Confidence(), budget), engine.generator.runtime.offloader
    restored = offloader.restored if offloader else 0
    require(restored, "No page came back from the host tier.")
    return f"{found}, {restored} tokens restored"


def _search(engine: Engine, algorithms: Sequence[Algorithm], verifier: Verifier, budget: int) -> str:
    strategies = [Strategy(algorithm, verifier, budget) for algorithm in algorithms]

    async def together() -> list[Result]:
        return await asyncio.gather(*(engine.search(question, each) for question in _QUESTIONS for each in strategies))

    results, executor = run_sync(together()), _executor(engine)
    for result in results:
        scores = {step.score for step in result.tree if step.score is not None}
        require(len(scores) > 1 and all(0 <= score <= 1 for score in scores), f"The scores are {scores}.")
        require(0 < result.usage.generated_tokens <= budget, f"A budget of {budget} gave {result.usage}.")
    require(engine.generator.runtime.idle, "The searches left pages behind.")
    graphs = executor.backbone.graphs
    require(graphs is None or graphs.captured, "No graph was captured.")
    found = f"{sum(len(result.tree) for result in results)} steps, {executor.rows / executor.passes:.1f} rows a pass"
    return found + (f", {len(graphs.captured)} graphs" if graphs else "")


def _executor(engine: Engine) -> ModelExecutor:
    executor = engine.generator.runtime.executor
    assert isinstance(executor, ModelExecutor)
    return executor
