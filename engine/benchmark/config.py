"""Benchmark settings and the result record."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import torch

from branchwise.engine.errors import InputError, require_positive

Workload = Literal[
    "decode",
    "long-prefix",
    "solve",
    "search",
    "memory",
    "bookkeeping",
    "host",
    "rounding",
    "gateway",
    "interference",
    "replicas",
    "bus",
    "features",
]
PeerName = Literal["llama.cpp", "transformers"]

OURS = "branchwise"


@dataclass(frozen=True)
class BenchConfig:
    """`conf/config.yaml` says what each field means."""

    peers: tuple[PeerName, ...] | None = None
    peer_dtype: Literal["same", "float32", "bfloat16"] = "same"
    ik_llama_cpp: str | None = None
    gguf: str | None = None
    repeats: int = 3
    branches: tuple[int, ...] = (1, 16, 64)
    prompt_tokens: int = 256
    long_prompt_tokens: int = 2048
    new_tokens: int = 32
    problems: int = 16
    width: int = 16
    children: int = 4
    depth: int = 4
    nodes: tuple[int, ...] = (1000, 10000)
    host_rows: tuple[int, ...] = (1, 64, 512)
    host_contexts: tuple[int, ...] = (1000, 10000)
    host_steps: tuple[int, ...] = (50, 500)
    host_budget: int = 16384
    features: tuple[str, ...] | None = None
    baseline: str | None = None

    def __post_init__(self) -> None:
        counts = {name: value for name, value in vars(self).items() if isinstance(value, int)}
        lists = {name: vars(self)[name] for name in ("branches", "nodes", "host_rows", "host_contexts", "host_steps")}
        require_positive("bench", **counts, **{name: min(value, default=0) for name, value in lists.items()})
        if max(self.host_rows) > 512 or max(self.host_contexts) > 12000 or max(self.host_steps) > 5000:
            raise InputError("bench.host_rows go up to 512, bench.host_contexts to 12000 and bench.host_steps to 5000.")


@dataclass(frozen=True)
class Measurement:
    system: str
    branches: int
    weight_bits: int
    figures: dict[str, float]
    case: str = ""  # distinguishes rows of one workload that agree in the other fields

    def to_row(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "figures"} | self.figures


def spread(name: str, values: Sequence[float]) -> dict[str, float]:
    """Returns the median under `name`, with the minimum and maximum."""
    return {name: statistics.median(values), f"{name}_low": min(values), f"{name}_high": max(values)}


def best_settings(rows: Iterable[Measurement], cost: Callable[[dict[str, float]], float]) -> list[Measurement]:
    """Keeps the lowest-cost row of each run of adjacent rows that differ only in a system's setting."""
    groups = groupby(rows, key=lambda row: (row.system, row.branches))
    return [min(group, key=lambda row: cost(row.figures)) for _, group in groups]


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
