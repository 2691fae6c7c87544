"""The public Python API. Names load on first use, so that `engine.kv` and `engine.search` import no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from branchwise.engine.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # `from branchwise.engine import kv` asks here first, and submodules are the lower-case names.
    if name[0].isupper() or name in ("__all__", "load_verifier", "split_calls"):
        tasks = import_module("branchwise.engine.tasks.api")
        return getattr(tasks if name in tasks.__all__ else import_module("branchwise.engine.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
