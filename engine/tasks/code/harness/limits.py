"""The limits that the kernel holds a program to."""

import _thread
import resource
import threading
from collections.abc import Callable
from typing import Any

_FILE_BYTES, _OPEN_FILES = 2**24, 64
_STACK_BYTES, _ALL_STACKS_BYTES = 2**23, 2**35


def apply_limits(seconds: int, memory_mb: int) -> None:
    """Limits the address space to `memory_mb` and the threads' stacks.

    A stack is reserved and hardly touched, so each new thread raises the limit by its own. The supervisor holds what
    is really in use to `memory_mb`.
    """
    for kind, limit in {
        resource.RLIMIT_CPU: seconds,
        resource.RLIMIT_FSIZE: _FILE_BYTES,
        resource.RLIMIT_NOFILE: _OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }.items():
        _set(kind, limit, limit)
    space = memory_mb * 2**20
    most = space + _ALL_STACKS_BYTES
    _set(resource.RLIMIT_AS, space, most)
    _thread.stack_size(_STACK_BYTES)

    def with_room(start: Callable[..., Any]) -> Callable[..., Any]:
        def starting(*arguments: Any) -> Any:
            nonlocal space
            with lock:
                _thread.stack_size(stack := _thread.stack_size())  # reading it resets it
                space += (stack or _STACK_BYTES) + 2**16  # with its guard page and its first frames
                _set(resource.RLIMIT_AS, space, most)
            return start(*arguments)

        return starting

    lock = threading.Lock()
    for owner, name in ((threading.Thread, "start"), (_thread, "start_new_thread")):
        setattr(owner, name, with_room(getattr(owner, name)))


def _set(kind: int, soft: int, hard: int) -> None:
    """Stays within the limit that our own process was given."""
    if (inherited := resource.getrlimit(kind)[1]) != resource.RLIM_INFINITY:
        hard = min(hard, inherited)
    resource.setrlimit(kind, (min(soft, hard), hard))
