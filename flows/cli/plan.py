"""`plan`: what a GPU would hold. It reads the model's config, and no weights."""

import torch

from branchwise.engine.capacity import capacity
from branchwise.engine.kv.store import GIB
from branchwise.engine.models.checkpoint import read_config
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.console import print_table
from branchwise.kernels.fp8 import E4M3


def main(invocation: Invocation) -> None:
    for settings in invocation.jobs:
        _plan(settings)


def _plan(settings: Settings) -> None:
    dtype = torch.bfloat16 if settings.model.dtype == "auto" else getattr(torch, settings.model.dtype)
    config, ranks = read_config(settings.model.name, whole=True), settings.layout.ranks
    page_size, kv_dtype = settings.kv.page_size, E4M3 if settings.kv.dtype == "fp8" else dtype
    found = capacity(config, settings.plan, dtype, settings.layout, page_size, kv_dtype)
    pool_gib = found.pool_pages * page_size * found.kv_bytes_per_token / GIB
    rows = {
        "KV heads": f"{found.kv_heads}",
        "weights, GiB": f"{found.weight_bytes / GIB:,.1f}",
        "KV bytes a token": f"{found.kv_bytes_per_token:,}",
        "KV pool, GiB": f"{pool_gib:,.1f}",
        "kv.pages": f"{found.pool_pages}",
        "pages a search": f"{found.search_pages:,}",
        "pages a search, with no sharing": f"{found.unshared_pages:,}",
        "searches at once": f"{found.pool_pages // found.search_pages:,}",
        "searches at once, with no sharing": f"{found.pool_pages // found.unshared_pages:,}",
    }
    print_table(
        [f"{settings.model_name}, calculated", f"the fullest of {ranks} ranks" if ranks > 1 else ""], rows.items()
    )
    if not found.pool_pages:
        print("\nThe weights leave no room for KV. Raise tensor_parallel or pipeline_parallel, or set plan.fp8=true.")
