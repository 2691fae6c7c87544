"""How CPU kernels are compiled."""

from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

_FOLDER = Path(__file__).parent
SOURCES = [*sorted(_FOLDER.glob("*.py")), *sorted(_FOLDER.parent.glob("*.py"))]  # all that a kernel here can import
_VERSION = blake2b(b"".join(path.read_bytes() for path in SOURCES), digest_size=4).hexdigest()


def kernel(*, parallel: bool = False) -> Callable[[Function], Function]:
    """Compiles on first use and keeps the result on disk. NaN and infinity keep their meaning."""
    options = {"cache": True, "nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}

    def compiled(function: Function) -> Function:
        # Numba files the result under this name, and would not notice a change to another file that it uses.
        function.__qualname__ += f"_{_VERSION}"
        return cast(Function, numba.njit(parallel=parallel, **options)(function))

    return compiled
