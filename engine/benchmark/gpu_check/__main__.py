"""`python -m branchwise.engine.benchmark.gpu_check searches|speed SIZE...`. The size `toy` runs on a CPU too."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from branchwise.engine.benchmark.config import BenchConfig
from branchwise.engine.benchmark.gpu_check.checkpoints import SHAPES
from branchwise.engine.benchmark.gpu_check.report import Report
from branchwise.engine.benchmark.gpu_check.searches import check_searches, save_reward_model
from branchwise.engine.benchmark.gpu_check.speed import check_speed
from branchwise.engine.runtime.loader import ModelConfig

_FULL = BenchConfig(branches=(1, 64, 512), new_tokens=128)
_TOY = BenchConfig(branches=(1, 4), prompt_tokens=32, new_tokens=8, repeats=1)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("gpu_check", description=__doc__)
    parser.add_argument("part", choices=["searches", "speed"])
    parser.add_argument("sizes", nargs="+", choices=SHAPES)
    options, report = parser.parse_args(arguments), Report()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    transformers.logging.disable_progress_bar()
    for size in options.sizes:
        with tempfile.TemporaryDirectory(prefix="branchwise-") as folder:
            model, toy = ModelConfig(SHAPES[size].save(Path(folder) / "model", device)), size == "toy"
            torch.cuda.empty_cache()
            if options.part == "speed":
                check_speed(report, size, model, _TOY if toy else _FULL)
            else:
                reward_model = save_reward_model(SHAPES["toy" if toy else "1B"], Path(folder), device)
                check_searches(report, size, model, reward_model, budget=256 if toy else 1024)
    if report.failures:
        print("Failed:", "; ".join(report.failures))
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(main())
