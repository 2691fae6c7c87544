"""Asks math-verify, in a process of its own: it needs a main thread, and only a kill stops a tower of powers."""

import logging

from branchwise.engine.ipc.child import Helper
from branchwise.engine.ipc.rpc import DisconnectedError

log = logging.getLogger(__name__)

_STALLED_SECONDS = 120.0  # the process limits its own processor time

_helper = Helper("math-verify", "branchwise.engine.tasks.math.worker")


def same_by_algebra(gold: str, answer: str) -> bool:
    try:
        return bool(_helper.call("compare", _STALLED_SECONDS, gold=gold, answer=answer))
    except (DisconnectedError, TimeoutError):
        log.warning("Gave up comparing %.60r with %.60r; they count as different.", gold, answer)
        return False
