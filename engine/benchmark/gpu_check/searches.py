"""End-to-end searches through every GPU path: kernels, CUDA graphs, heads, FP8 matmuls and host offloading."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import transformers

from branchwise.engine.benchmark.config import BenchConfig
from branchwise.engine.benchmark.gpu_check.report import Figures, require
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
from branchwise.engine.tasks.text import Text
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.head import Head, Linear, choose_layers
from branchwise.engine.verifiers.loader import VerifierConfig, load_verifier

_PROMPT = Prompt(max_step_tokens=32, max_steps=8, max_tokens=160)
_QUESTIONS = [f"{'Think it over. ' * 8}What is {number} + 3?" for number in range(4)]
_SMALL_POOL = KVConfig(pages=32, host_gb=1)
_LOGPROB_ERROR = 0.15  # mean absolute error. Logits spread by 1, and so would the errors of a wrong kernel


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
def parity(model: ModelConfig, kv: KVConfig | None = None) -> Figures:
    """Decodes branches of unequal length from one prompt, and compares their log-probabilities with transformers'."""
    engine = Engine.load(model, _PROMPT, kv or KVConfig(pages=256))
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
    require(np.mean(errors) < _LOGPROB_ERROR, f"The log-probabilities are {np.mean(errors):.3f} from transformers'.")
    return {"mean error": float(np.mean(errors)), "largest error": max(errors), **_graphs(engine, model)}


def with_head(model: ModelConfig, budget: int) -> Figures:
    engine = Engine.load(model, _PROMPT)
    generator, width = engine.generator, _executor(engine).decoder.width
    layers = choose_layers(generator, None)
    card = Card("head", "step", "\n", (), generator_fingerprint=generator.fingerprint, layers=layers)
    head = Head(card, Linear(np.random.default_rng(0).normal(0, 1 / width, width).astype(np.float32), 0.0))
    return _search(engine, [Beam(), Adaptive()], head, budget) | _graphs(engine, model)


def with_reward_model(model: ModelConfig, reward_model: str, budget: int) -> Figures:
    engine = Engine.load(model, _PROMPT)
    verifier = load_verifier(reward_model, VerifierConfig(devices=model.devices, cuda_graphs=model.cuda_graphs))
    return _search(engine, [MCTS(), BestOfN()], verifier, budget) | {"pages": engine.generator.runtime.cache.pool.size}


def with_host_tier(model: ModelConfig, budget: int) -> Figures:
    engine = Engine.load(model, _PROMPT, _SMALL_POOL)
    found, offloader = _search(engine, [Beam()], Confidence(), budget), engine.generator.runtime.offloader
    restored = offloader.restored if offloader else 0
    require(restored, "No page came back from the host tier.")
    return found | {"tokens restored": restored}


def _search(engine: Engine, algorithms: Sequence[Algorithm], verifier: Verifier, budget: int) -> Figures:
    strategies = [Strategy(each, verifier, budget, task=Text()) for each in algorithms]  # math needs math-verify

    async def together() -> list[Result]:
        return await asyncio.gather(*(engine.search(question, each) for question in _QUESTIONS for each in strategies))

    results, executor = run_sync(together()), _executor(engine)
    for result in results:
        scores = {step.score for step in result.tree if step.score is not None}
        require(len(scores) > 1 and all(0 <= score <= 1 for score in scores), f"The scores are {scores}.")
        require(0 < result.usage.generated_tokens <= budget, f"A budget of {budget} gave {result.usage}.")
    require(engine.generator.runtime.idle, "The searches left pages behind.")
    return {"steps": sum(len(result.tree) for result in results), "rows a pass": executor.rows / executor.passes}


def _graphs(engine: Engine, model: ModelConfig) -> Figures:
    graphs = _executor(engine).backbone.graphs
    count = sum(graph.checked for graph in graphs.captured.values()) if graphs else 0
    require(count or not (model.cuda_graphs and model.wants_gpu()), "No graph was used.")
    return {"graphs": count}


def _executor(engine: Engine) -> ModelExecutor:
    executor = engine.generator.runtime.executor
    assert isinstance(executor, ModelExecutor)
    return executor
