"""The KV pool's tensors, and the settings that size it."""

import mmap
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from branchwise.engine.errors import InputError, first_line, require_positive
from branchwise.engine.kv.offload.host import Data, HostStore, PageStore
from branchwise.engine.kv.offload.redis import BusStore
from branchwise.engine.kv.offload.transfers import Transfers
from branchwise.engine.marks import Decisive, Neutral
from branchwise.kernels.plan import upload

GIB = 2**30
_CPU_DEFAULT_BYTES = 4 * GIB
_TRANSFER_BYTES = 2**26  # bounds the device memory that a transfer takes beside the pool
_MOVED_AS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # by item size: not every operation takes FP8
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
    """The pool has `pages` if set, else what fits in `memory_gb`, else 4 GiB on a CPU or most of a GPU's free memory.

    `host_gb` and `bus` enable the offload tiers, which keep pages outside the pool.
    """

    pages: Neutral[int | None] = None
    memory_gb: Neutral[float | None] = None
    page_size: Neutral[int] = 16
    host_gb: Neutral[float | None] = None
    bus: Neutral[str | None] = field(default=None, repr=False)  # it may hold a password
    dtype: Decisive[str] = "auto"  # auto: the compute dtype, or float16 with 8-bit weights

    def __post_init__(self) -> None:
        require_positive(
            "kv", pages=self.pages, memory_gb=self.memory_gb, page_size=self.page_size, host_gb=self.host_gb
        )
        if self.bus is not None and not re.match(r"((redis|valkey)s?|unix)://.", self.bus):
            raise InputError("kv.bus must be like redis://HOST:PORT, or rediss:// for TLS, or unix:///SOCKET.")
        if "ssl_password=" in (self.bus or ""):
            raise InputError("kv.bus cannot hold an ssl_password, since it would be logged. Use a key that has none.")
        if self.dtype not in ("auto", "float32", "float16", "bfloat16", "fp8"):
            raise InputError(f"kv.dtype must be auto, float32, float16, bfloat16 or fp8, not {self.dtype!r}.")
        if (self.pages or 0) > MAX_PAGES:
            raise InputError(f"kv.pages can be at most {MAX_PAGES}, not {self.pages}.")

    def is_automatic(self, device: torch.device) -> bool:
        """Whether `runtime.pools` sizes the pool. It has one page until then."""
        return device.type != "cpu" and self.pages is None and self.memory_gb is None

    def pool_pages(self, shape: KVShape, device: torch.device) -> int:
        if self.pages is not None or self.is_automatic(device):
            return self.pages or 1
        budget = self.memory_gb * GIB if self.memory_gb else _CPU_DEFAULT_BYTES
        return max(1, int(min(budget / (shape.bytes_per_token * self.page_size), MAX_PAGES)))

    def transfers(self, store: "KVStore", identity: str, warn: Callable[[str], None]) -> Transfers | None:
        """Builds the offload tiers, if any. `identity` names the model, or one rank's shard of it, on the bus."""
        stores: list[PageStore] = [HostStore(int(self.host_gb * GIB))] if self.host_gb else []
        if self.bus:
            namespace = f"{identity}:{str(store.keys.dtype).removeprefix('torch.')}:{self.page_size}"
            stores.append(BusStore(self.bus, namespace, store.page_bytes, warn))
        return Transfers(store, stores, warn) if stores else None


class KVStore:
    """Holds `keys[layer]` and `values[layer]`, in the layout that `kernels.backend` describes."""

    def __init__(self, shape: KVShape, pages: int, page_size: int = 16, device: torch.device | str = "cpu") -> None:
        self.page_bytes = shape.bytes_per_token * page_size
        self.shape, self._page_size, self._device = shape, page_size, torch.device(device)
        self.resize(pages)

    def resize(self, pages: int) -> None:
        """Reallocates the pool, which discards its contents."""
        shape, page_size = self.shape, self._page_size
        try:
            flat = _zeros(pages * self.page_bytes, self._device).view(_MOVED_AS[shape.dtype.itemsize])
        except (OSError, OverflowError, torch.OutOfMemoryError) as error:
            raise InputError(
                f"A KV pool of {pages * self.page_bytes / GIB:.1f} GiB cannot be allocated ({first_line(error)}). "
                "Lower kv.pages or kv.memory_gb."
            ) from None
        self._pool = flat.view(2 * shape.layers, pages, -1)
        keys, values = self._pool.view(shape.dtype).chunk(2)
        self.keys = keys.view(-1, pages, shape.kv_heads, shape.head_dim, page_size)
        self.values = values.view(-1, pages, shape.kv_heads, page_size, shape.head_dim)

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copies (source, target) pages in every layer, all at once: a freed source may be another's target."""
        if pairs:
            sources, targets = upload(np.array(pairs).T.copy(), self._pool.device)
            self._pool[:, targets] = self._pool[:, sources]

    def export(self, pages: Sequence[int]) -> Callable[[], list[bytes]]:
        """Queues a copy of the pages to the host. Any thread can wait for it by calling the returned function."""
        device, copies = self._pool.device, []
        for part in self._parts(len(pages)):
            index = upload(np.array(pages[part]), device)
            copies.append(self._pool.transpose(0, 1).index_select(0, index).to("cpu", non_blocking=True))
        copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

        def contents() -> list[bytes]:
            if copied:
                with torch.cuda.device(device):  # or a new thread would open a context on the first GPU
                    copied.synchronize()
            return [page.tobytes() for copy in copies for page in copy.view(torch.uint8).numpy()]

        return contents

    def stage(self, pages: Sequence[Data]) -> Tensor:
        """Stages pages in host memory, off the main thread. Uses NumPy: torch would start a second OpenMP team."""
        with torch.cuda.device(self._pool.get_device()):
            staged = torch.empty(len(pages), self.page_bytes, dtype=torch.uint8, pin_memory=self._pool.is_cuda)
        for row, page in zip(staged.numpy(), pages, strict=True):
            row[:] = np.frombuffer(page, np.uint8)
        return staged

    def land(self, staged: Tensor, pages: Sequence[int]) -> None:
        """Queues a copy of staged pages into the pool."""
        for part in self._parts(len(pages)):
            device = self._pool.device
            index, data = upload(np.array(pages[part]), device), staged[part].to(device, non_blocking=True)
            self._pool[:, index] = data.view(self._pool.dtype).view(len(data), len(self._pool), -1).transpose(0, 1)

    def _parts(self, pages: int) -> list[slice]:
        step = max(1, _TRANSFER_BYTES // self.page_bytes)
        return [slice(start, start + step) for start in range(0, pages, step)]


def _zeros(size: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(size, dtype=torch.uint8, device=device)
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # takes up memory only where it is written
    with suppress(AttributeError, OSError):  # huge pages, where available, save attention one TLB miss per KV page
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
