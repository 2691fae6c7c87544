"""How CPU kernels are compiled and threaded."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch  # first, so that Numba binds to torch's OpenMP runtime and the two share one pool of threads

Array = np.ndarray[Any, Any]
Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(*, parallel: bool = False) -> Callable[[Function], Function]:
    """Compiles on first use and keeps the result on disk. NaN and infinity keep their meaning."""
    options = {"cache": True, "nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
    return cast(Callable[[Function], Function], numba.njit(parallel=parallel, **options))


def follow_torch_threads() -> None:
    """Makes `torch.set_num_threads` govern these kernels too."""
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)  # starting Numba's pool resets OpenMP's count
