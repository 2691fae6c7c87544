"""The parts of the GPU check, each as a list of its checks."""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path

import torch
import transformers

from branchwise.engine.benchmark.config import BenchConfig
from branchwise.engine.benchmark.gpu_check import reward_models, searches, speed
from branchwise.engine.benchmark.gpu_check.checkpoints import FAMILIES, SHAPES
from branchwise.engine.benchmark.gpu_check.report import MOST_SECONDS, Figures, Report, require
from branchwise.engine.kv.store import KVConfig
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.verifiers.quantization import quantize

_KERNEL_TESTS = Path(__file__).resolve().parents[3] / "tests/kernels/gpu/launched"


@dataclass
class Context:
    report: Report
    folder: Path
    device: torch.device
    toy: bool
    _saved: set[Path] = field(default_factory=set)

    @property
    def budget(self) -> int:
        return 256 if self.toy else 1024

    def model(self, name: str, graphs: bool = True, reward: bool = False) -> ModelConfig:
        """Saves a random checkpoint on first use. Call it within a check, which then reports any failure."""
        if (folder := self.folder / f"{name}-{reward}") not in self._saved:
            shape = (SHAPES | FAMILIES)[name]
            kind = transformers.AutoModelForTokenClassification if reward else transformers.AutoModelForCausalLM
            (shape.as_toy() if self.toy else shape).save(folder, self.device, kind)
            torch.cuda.empty_cache()
            self._saved.add(folder)
        return ModelConfig(str(folder), cuda_graphs=graphs)

    def fp8_reward_model(self, name: str) -> str:
        if not (folder := self.folder / f"{name}-fp8").exists():
            quantize(self.model(name, reward=True).name, folder)
        return str(folder)


def _kernels(context: Context) -> None:
    """Runs the kernels' tests, a file at a time."""

    def test(file: Path) -> Figures:
        command = [sys.executable, "-P", "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", str(file)]
        environment = os.environ | {"TRITON_INTERPRET": str(int(context.device.type == "cpu"))}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=MOST_SECONDS / 2)
        require(done.returncode == 0, done.stdout + done.stderr)
        return {"passed": int(re.findall(r"(\d+) passed", done.stdout)[-1])}

    # With no checkout there is no file, and pytest then fails on the folder.
    for file in sorted(_KERNEL_TESTS.glob("test_*.py")) or [_KERNEL_TESTS]:
        context.report.check(file.name, partial(test, file))


def _attention(context: Context) -> None:
    from branchwise.kernels.gpu import benchmark  # which imports Triton

    for heads, load in product(benchmark.MODELS, benchmark.WORKLOADS):
        name = f"{heads.name}, {load.name}, {load.branches} branches of {load.shared} shared and {load.own} own tokens"
        context.report.check(name, partial(benchmark.measure, heads, load, context.device))


def _searches(context: Context) -> None:
    def check(name: str, work: Callable[[ModelConfig], Figures], graphs: bool) -> None:
        context.report.check(f"{'graphed' if graphs else 'eager'}, {name}", lambda: work(context.model("1B", graphs)))

    for graphs in (False, True) if context.device.type == "cuda" else (False,):
        check("log-probabilities", searches.parity, graphs)
        check("an FP8 cache", partial(searches.parity, kv=KVConfig(pages=256, dtype="fp8")), graphs)
        check("a head", partial(searches.with_head, budget=context.budget), graphs)
        check("the host tier", partial(searches.with_host_tier, budget=context.budget), graphs)


def _families(context: Context) -> None:
    def parity(name: str) -> Figures:
        return searches.parity(context.model(name))

    for name in FAMILIES:
        context.report.check(name, partial(parity, name))


def _prm(context: Context) -> None:
    def scores() -> Figures:
        return reward_models.fp8_scores(context.model("8B", reward=True).name, context.fp8_reward_model("8B"))

    def search() -> Figures:
        return searches.with_reward_model(context.model("1B"), context.fp8_reward_model("8B"), context.budget)

    context.report.check("FP8 scores against bf16's", scores)
    context.report.check("a search beside a 1B generator", search)


def _training(context: Context) -> None:
    def train(name: str, lora_rank: int) -> Figures:
        return reward_models.train(context.model(name).name, lora_rank, context.device, 128 if context.toy else 4096)

    for name, lora_rank in [("1B", 0), ("1B", 16), ("Granite 3.1 MoE", 16), ("gpt-oss", 16)]:
        context.report.check(f"{name}, {'LoRA' if lora_rank else 'every weight'}", partial(train, name, lora_rank))


def _speed(size: str, context: Context) -> None:
    config = BenchConfig(branches=(1, 64, 512), prompt_tokens=2048, new_tokens=128)
    if context.toy:
        config = replace(config, branches=(1, 4), prompt_tokens=32, new_tokens=8, repeats=1)
    speed.check_speed(context.report, partial(context.model, size), config)


PARTS: dict[str, Callable[[Context], None]] = {
    "kernels": _kernels,
    "attention": _attention,
    "searches": _searches,
    "families": _families,
    "prm": _prm,
    "training": _training,
    "speed-1b": partial(_speed, "1B"),
    "speed-8b": partial(_speed, "8B"),
}
