"""Random trees and pools, and attention without pages to compare with."""

from random import Random

import torch

from branchwise.engine.kv import TreeCache
from branchwise.engine.kv.store import KVShape, KVStore
from branchwise.kernels.operations import CAUSAL
from branchwise.kernels.plan import Segment


def random_forest(seed, page_size):
    """Runs on the page tables of two random trees."""
    rng, cache, branches = Random(seed), TreeCache(400, page_size), []
    for number in range(12):
        branch = cache.add([]) if number < 2 else cache.fork(rng.choice(branches))
        cache.append(branch, rng.choices(range(1000), k=rng.randint(1, 40)))
        cache.reserve(branch, branch.pending)
        branches.append(branch)
    sizes = [min(branch.length, rng.choice([1, 1, 9])) for branch in branches]
    return [Segment(branch.pages, branch.length - size, size) for branch, size in zip(branches, sizes, strict=True)]


def random_pool(kv_heads, head_dim, page_size):
    torch.manual_seed(0)
    store = KVStore(KVShape(1, kv_heads, head_dim, torch.float32), 400, page_size)
    return store.keys[0].normal_(), store.values[0].normal_()


def flat_attention(queries, keys, values, runs, options=CAUSAL):
    rows = [(run.pages, position) for run in runs for position in range(run.start, run.start + run.size)]
    out, (scale, window, soft_cap, sinks) = [], options
    for query, (pages, position) in zip(queries, rows, strict=True):
        seen, group = slice(max(0, position + 1 - (window or 10**9)), position + 1), len(query) // keys.shape[1]
        k = keys[pages].permute(1, 0, 3, 2).flatten(1, 2)[:, seen].repeat_interleave(group, 0)
        v = values[pages].transpose(0, 1).flatten(1, 2)[:, seen].repeat_interleave(group, 0)
        scores = torch.einsum("hd,htd->ht", query, k) * (scale or query.shape[1] ** -0.5)
        scores = soft_cap * torch.tanh(scores / soft_cap) if soft_cap else scores
        weights = scores.softmax(1) if sinks is None else torch.cat([scores, sinks[:, None]], 1).softmax(1)[:, :-1]
        out.append(torch.einsum("ht,htd->hd", weights, v))
    return torch.stack(out)
