"""The driver's calls to a generator's ranks. It joins no collective, so it sees a dead rank at once, on NCCL too."""

import socket
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from branchwise.engine.errors import WorkerError
from branchwise.engine.ipc.child import Child
from branchwise.engine.ipc.rpc import DisconnectedError
from branchwise.engine.runtime.ranks.group import death_of, start_ranks


class Ranks:
    """The ranks end when this is closed or collected, when one of them fails, or when this process dies."""

    def __init__(self, count: int) -> None:
        stack = ExitStack()
        self.close = weakref.finalize(self, stack.close)
        self._failure: Exception = WorkerError("The generator's ranks have been stopped. Load the model again.")
        self._failed: Future[tuple[int, BaseException | None]] = Future()  # the first rank to fail, and its error
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="branchwise-ranks-")))
        ours, theirs = zip(*(socket.socketpair() for _ in range(count)), strict=True)
        descriptors = [end.fileno() for end in theirs]
        self.processes = stack.enter_context(start_ranks(f"{__package__}.rank", count, self._folder, descriptors))
        self._children: list[Child] = []
        for rank, process in enumerate(self.processes):
            theirs[rank].close()
            self._children.append(child := Child(f"rank {rank}", process, ours[rank], watched=True))
            stack.callback(child.close)
            child.lost.add_done_callback(partial(_report, self._failed, rank, True))

    def call(self, function: str, ranks: Iterable[int] | None = None, /, **arguments: Any) -> list[Future[Any]]:
        """Queues a call on these ranks, or on all."""
        calls = []
        with self.in_step():
            for rank in range(len(self._children)) if ranks is None else ranks:
                calls.append(call := self._children[rank].call(function, **arguments))
                call.add_done_callback(partial(_report, self._failed, rank, False))
        return calls

    def results(self, calls: Sequence[Future[Any]]) -> list[Any]:
        """Waits for the calls, or for any rank to fail, since they may depend on it."""
        with self.in_step():
            for call in calls:
                wait([call, self._failed], return_when=FIRST_COMPLETED)
                if self._failed.done() or call.exception():
                    self._failure = self._cause(*self._failed.result())
                    raise self._failure
            return [call.result() for call in calls]

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Stops the ranks if an exchange is interrupted, since that leaves them out of step."""
        if not self.close.alive:
            raise self._failure
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _cause(self, first: int, error: BaseException | None) -> Exception:
        if isinstance(error, Exception) and not isinstance(error, DisconnectedError):
            return error
        self.processes[first].wait()
        # A rank that a signal has killed is the cause, even if the death of a peer was seen first.
        ended = {rank: status for rank, each in enumerate(self.processes) if (status := each.poll()) is not None}
        rank = min(ended, key=lambda rank: (min(ended[rank], 0), rank != first))
        return death_of(rank, ended[rank], self._folder)


def _report(failed: Future[Any], rank: int, is_lost: bool, call: Future[Any]) -> None:
    if not call.cancelled() and (is_lost or call.exception()):
        with suppress(InvalidStateError):  # another was first
            failed.set_result((rank, call.exception()))
