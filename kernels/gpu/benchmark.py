"""Times tree attention beside itself with no sharing, and beside PyTorch's on a contiguous copy of each branch's KV."""

from collections.abc import Callable
from itertools import product
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from triton.testing import do_bench

from branchwise.kernels.gpu import attention
from branchwise.kernels.gpu.probes import require_agreement
from branchwise.kernels.plan import AttentionPlan, Segment

Contender = Callable[[], Tensor]

_PAGE_SIZE = 16
_ROUNDS = 3


class Heads(NamedTuple):
    name: str
    queries: int
    kv: int
    dim: int


class Workload(NamedTuple):
    """Each branch has `shared` tokens in common and then `own`, in whole pages. Its last `rows` are the queries."""

    name: str
    branches: int
    shared: int
    own: int
    rows: int = 1


MODELS = [Heads("SmolLM2-135M", 9, 3, 64), Heads("Llama-3-8B", 32, 8, 128)]
WORKLOADS = [
    *(Workload("decode", branches, shared, 32) for shared, branches in product((256, 2048, 8192), (1, 16, 64))),
    Workload("decode", 64, 0, 2048),
    Workload("prefill", 1, 0, 384, rows=384),
    Workload("prefill", 1, 2048, 384, rows=384),
]


def contenders(heads: Heads, load: Workload, device: torch.device) -> dict[str, Contender]:
    """Returns the three, on the same random bf16 data. Raises if they disagree."""
    shared, own = load.shared // _PAGE_SIZE, load.own // _PAGE_SIZE
    pages = torch.randperm(shared + load.branches * own).tolist()
    tables = [pages[:shared] + pages[start : start + own] for start in range(shared, len(pages), own)]
    plan = AttentionPlan.of([Segment(table, load.shared + load.own - load.rows, load.rows) for table in tables], device)
    keys = torch.randn(len(pages), heads.kv, heads.dim, _PAGE_SIZE, dtype=torch.bfloat16, device=device)
    values = torch.randn(len(pages), heads.kv, _PAGE_SIZE, heads.dim, dtype=torch.bfloat16, device=device)
    queries = 3 * torch.randn(len(plan.positions), heads.queries, heads.dim, dtype=torch.bfloat16, device=device)
    flat = [
        queries.unflatten(0, (load.branches, -1)).transpose(1, 2),
        *(part[plan.tables].transpose(1, 2).flatten(2, 3).contiguous() for part in (keys.mT, values)),
    ]
    mask = causal_lower_right(load.rows, load.shared + load.own) if load.rows > 1 else None

    copies, columns = [part[plan.tables.flatten()] for part in (keys, values)], shared + own
    start = load.shared + load.own - load.rows
    apart = AttentionPlan.of(
        [Segment(range(at, at + columns), start, load.rows) for at in range(0, len(copies[0]), columns)], device
    )

    def ours() -> Tensor:
        return attention.attend(queries, keys, values, plan)

    def unshared() -> Tensor:
        return attention.attend(queries, copies[0], copies[1], apart)

    def pytorch() -> Tensor:
        return scaled_dot_product_attention(flat[0], flat[1], flat[2], mask, enable_gqa=True)

    require_agreement([ours(), unshared()], [pytorch().transpose(1, 2).flatten(0, 1)] * 2)
    return {"ours": ours, "no sharing": unshared, "PyTorch": pytorch}


def measure(heads: Heads, load: Workload, device: torch.device) -> dict[str, float]:
    """Returns one layer's microseconds, and how many times as long each of the other two takes."""
    calls = contenders(heads, load, device)
    rounds = [{name: _microseconds(call) for name, call in calls.items()} for _ in range(_ROUNDS)]
    ours = median(times["ours"] for times in rounds)
    stored = 2 * (load.shared + load.branches * load.own) * heads.kv * heads.dim * torch.bfloat16.itemsize
    ratios = {
        f"speed-up over {name}": median(times[name] / times["ours"] for times in rounds) for name in list(calls)[1:]
    }
    return {"microseconds": ours, "GB/s of distinct KV": stored / ours / 1e3, **ratios}


def _microseconds(call: Contender) -> float:
    """Times a graph from a cold L2. Launching from Python would take longer than these kernels do."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return 1000 * float(do_bench(graph.replay, return_mode="median"))
