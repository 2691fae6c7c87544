"""Times tree attention beside PyTorch's attention, which is given a contiguous copy of each branch's KV."""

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

Timer = Callable[[Callable[[], Tensor]], float]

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


def contenders(heads: Heads, load: Workload, device: torch.device) -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
    """Ours and PyTorch's, on the same random bf16 data. Raises if they disagree."""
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

    def ours() -> Tensor:
        return attention.attend(queries, keys, values, plan)

    def theirs() -> Tensor:
        return scaled_dot_product_attention(flat[0], flat[1], flat[2], mask, enable_gqa=True)

    require_agreement([ours()], [theirs().transpose(1, 2).flatten(0, 1)])
    return ours, theirs


def report(models: list[Heads], workloads: list[Workload], device: torch.device, milliseconds: Timer) -> None:
    print("| Heads | Workload | Branches | Shared tokens | Own tokens | Branchwise, us | PyTorch, us | Speed-up |")
    print("|---" * 8 + "|")
    for heads, load in product(models, workloads):
        pair = contenders(heads, load, device)
        rounds = [[1000 * milliseconds(contender) for contender in pair] for _ in range(_ROUNDS)]
        ours, theirs = (median(times) for times in zip(*rounds, strict=True))
        ratios = [peer / own for own, peer in rounds]
        ratio = f"{theirs / ours:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        cells = heads.name, *load[:4], f"{ours:.1f}", f"{theirs:.1f}", ratio
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: one layer's attention in bf16, from a cold L2")
    report(MODELS, WORKLOADS, torch.device("cuda"), lambda call: do_bench(call, return_mode="median"))
