"""The messages between the driver and the ranks on each tick: integers one way, and safetensors the other."""

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from branchwise.engine.kv.offload.transfers import Load
from branchwise.engine.runtime.batch import Batch

PASS, ORDER = b"p", b"o"  # the first byte of a message to the ranks
RESULT, WARNING = b"r", b"w"  # the first byte of a message from a rank


def pack_batch(batch: Batch) -> bytes:
    """Serializes a batch as int32: the number of parts, their sizes, and the parts."""
    loads = [(each.fetch, each.first, *each.pages) for each in batch.loads]
    fields = batch.rows, batch.last_rows, batch.observed, batch.changes, batch.taps, batch.copies, *loads
    parts = [np.asarray(field, np.int32).ravel() for field in fields]
    return np.concatenate([[len(parts), *map(len, parts)], *parts], dtype=np.int32).tobytes()


def unpack_batch(data: bytes) -> Batch:
    numbers = np.frombuffer(data, np.int32).copy()
    sizes, rest = np.split(numbers[1:], [numbers[0]])
    rows, last_rows, observed, changes, taps, copies, *loads = np.split(rest, sizes.cumsum()[:-1])
    return Batch(
        rows=rows.reshape(3, -1),
        last_rows=last_rows,
        observed=observed,
        changes=changes.reshape(3, -1),
        taps=tuple(taps.tolist()),
        copies=[(source, target) for source, target in copies.reshape(-1, 2).tolist()],
        loads=[Load(fetch, first, pages) for fetch, first, *pages in (each.tolist() for each in loads)],
    )


def pack_outputs(hidden: Tensor, pooled: Tensor | None, reduce_seconds: float) -> bytes:
    tensors = {"hidden": hidden.cpu(), "seconds": torch.tensor([reduce_seconds], dtype=torch.double)}
    return save(tensors if pooled is None else tensors | {"pooled": pooled.cpu()})


def unpack_outputs(data: bytes, device: torch.device) -> tuple[Tensor, Tensor | None, float]:
    tensors = load(data)
    pooled = tensors["pooled"].to(device) if "pooled" in tensors else None
    return tensors["hidden"].to(device), pooled, float(tensors["seconds"])
