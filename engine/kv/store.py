"""The tensors behind a pool of pages, and how large a pool to make."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from branchwise.engine.errors import InputError, first_line, require_positive

_GIB = 2**30
_CPU_DEFAULT_BYTES = 4 * _GIB
MAX_PAGES = 2**22


@dataclass(frozen=True)
class KVShape:
    layers: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * self.dtype.itemsize


@dataclass(frozen=True)
class KVConfig:
    """`pages` if set, else what fits in `memory_gb`, else 4 GiB on a CPU or half of a GPU's free memory."""

    pages: int | None = None
    memory_gb: float | None = None
    page_size: int = 16

    def __post_init__(self) -> None:
        require_positive("kv", pages=self.pages, memory_gb=self.memory_gb, page_size=self.page_size)
        if (self.pages or 0) > MAX_PAGES:
            raise InputError(f"kv.pages can be at most {MAX_PAGES}, not {self.pages}.")

    def pool_pages(self, shape: KVShape, device: torch.device) -> int:
        if self.pages is not None:
            return self.pages
        if self.memory_gb is not None:
            budget = self.memory_gb * _GIB
        else:
            budget = torch.cuda.mem_get_info(device)[0] / 2 if device.type == "cuda" else _CPU_DEFAULT_BYTES
        return max(1, int(min(budget / (shape.bytes_per_token * self.page_size), MAX_PAGES)))


class KVStore:
    """`keys[layer]` and `values[layer]`, in the layout that `kernels.backend` describes."""

    def __init__(self, shape: KVShape, pages: int, page_size: int = 16, device: torch.device | str = "cpu") -> None:
        self.page_bytes = shape.bytes_per_token * page_size
        try:
            flat = _zeros(pages * self.page_bytes, torch.device(device)).view(shape.dtype)
        except (OSError, OverflowError, torch.OutOfMemoryError) as error:
            raise InputError(
                f"A KV pool of {pages * self.page_bytes / _GIB:.1f} GiB cannot be allocated ({first_line(error)}). "
                "Lower kv.pages or kv.memory_gb."
            ) from None
        self._pool = flat.view(2 * shape.layers, pages, -1)
        keys, values = self._pool.chunk(2)
        self.keys = keys.view(-1, pages, shape.kv_heads, shape.head_dim, page_size)
        self.values = values.view(-1, pages, shape.kv_heads, page_size, shape.head_dim)

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copies (source, target) pages in every layer, all at once: a freed source may be another's target."""
        if pairs:
            sources, targets = zip(*pairs, strict=True)
            self._pool[:, list(targets)] = self._pool[:, list(sources)]


def _zeros(size: int, device: torch.device) -> Tensor:
    """Zeroed, because attention gives unused slots the weight 0, and 0 times a stray NaN is NaN."""
    if device.type != "cpu":
        return torch.zeros(size, dtype=torch.uint8, device=device)
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # takes up memory only where it is written
    with suppress(AttributeError, OSError):  # where there are huge pages, they spare attention a TLB miss a page
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
