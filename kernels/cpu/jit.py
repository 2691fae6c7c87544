"""How CPU kernels are compiled and threaded."""

from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import torch  # first, so that Numba binds to torch's OpenMP runtime and the two share one pool of threads

Function = TypeVar("Function", bound=Callable[..., Any])

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.parent.rglob("*.py")))
_VERSION = blake2b(_SOURCES, digest_size=4).hexdigest()


def kernel(*, parallel: bool = False) -> Callable[[Function], Function]:
    """Compiles on first use and keeps the result on disk. NaN and infinity keep their meaning."""
    options = {"cache": True, "nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}

    def compiled(function: Function) -> Function:
        # Numba files the result under this name, and would not notice a change to another file that it uses.
        function.__qualname__ += f"_{_VERSION}"
        return cast(Function, numba.njit(parallel=parallel, **options)(function))

    return compiled


def follow_torch_threads() -> None:
    """Makes `torch.set_num_threads` govern these kernels too. Numba keeps a count for each calling thread."""
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    if (numba.get_num_threads(), torch.get_num_threads()) != (threads, threads):
        numba.set_num_threads(threads)
        torch.set_num_threads(threads)  # starting Numba's pool resets OpenMP's count
