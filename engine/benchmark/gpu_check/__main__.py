"""Checks and times Branchwise on a GPU. Each part takes minutes, and leaves its results in OUTPUT/PART.json."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
import transformers

from branchwise.engine.benchmark.gpu_check.parts import PARTS, Context
from branchwise.engine.benchmark.gpu_check.report import MOST_SECONDS, Report


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--output", type=Path, default=Path("gpu-check"))
    parser.add_argument("--toy", action="store_true", help="use tiny models, which run on a CPU too")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"There is no part {min(unknown)}. Choose from {', '.join(PARTS)}.")
    if not (options.toy or torch.cuda.is_available()):
        parser.error(f"It needs an NVIDIA GPU, and torch {torch.__version__} in {sys.executable} sees none.")
    options.output.mkdir(parents=True, exist_ok=True)
    if len(options.parts) == 1:
        return _run(options.parts[0], options.output, options.toy)
    failed = [part for part in options.parts or PARTS if not _passes_in_a_child(part, options.output, options.toy)]
    print(f"Failed parts: {', '.join(failed)}" if failed else "Every part passed.")
    return int(bool(failed))


def _run(part: str, output: Path, toy: bool) -> int:
    report, device = Report(output / f"{part}.json"), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="branchwise-") as folder:
        PARTS[part](Context(report, Path(folder), device, toy))
    report.finish()
    return int(bool(report.failures))


def _passes_in_a_child(part: str, output: Path, toy: bool) -> bool:
    """Runs a part in a process of its own, since a fault that ruins the CUDA context would fail all later checks."""
    command = [sys.executable, "-P", "-m", __package__, part, "--output", str(output), *["--toy"] * toy]
    with tempfile.TemporaryDirectory(prefix="branchwise-") as folder, suppress(subprocess.TimeoutExpired):
        return subprocess.run(command, env=os.environ | {"TMPDIR": folder}, timeout=MOST_SECONDS).returncode == 0
    return False


if __name__ == "__main__":
    sys.exit(main())
