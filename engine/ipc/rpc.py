"""Bidirectional, concurrent RPC between two processes, with one JSON object per line."""

import asyncio
import itertools
import json
import logging
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from branchwise.engine.errors import (
    InputError,
    PrunedError,
    RefusedError,
    TooLongError,
    UnavailableError,
    WorkerError,
    first_line,
)
from branchwise.engine.ipc.heartbeat import BEAT, LOADING_BEAT, PATIENCE_AFTER, PATIENCE_BEFORE_FIRST, TICK_SECONDS

log = logging.getLogger(__name__)

Handlers = Mapping[str, Callable[..., Awaitable[Any]]]

MAX_LINE = 2**28
# Errors that keep their type across a channel, subclasses first. Any other is a bug, and is logged where it happens.
_ERRORS = {
    kind.__name__: kind for kind in (RefusedError, UnavailableError, TooLongError, InputError, WorkerError, PrunedError)
}


class DisconnectedError(WorkerError):
    """The other process has gone."""


class HungError(DisconnectedError):
    """The other process was given up on."""


class RpcChannel:
    """Handlers start in the order of their messages. Cancelling a call cancels its handler."""

    def __init__(
        self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, handlers: Handlers
    ) -> None:
        self.handlers, self.closed = handlers, asyncio.Event()
        self._silence, self._patience = 0, PATIENCE_BEFORE_FIRST  # in ticks
        self._name, self._writer, self._ids = name, writer, itertools.count()
        self._hung = False
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._handling: dict[int, asyncio.Task[None]] = {}
        self._tasks = [asyncio.create_task(self._read(reader))]

    @classmethod
    async def over(cls, name: str, end: socket.socket, handlers: Handlers) -> "RpcChannel":
        return cls(name, *await asyncio.open_connection(sock=end, limit=MAX_LINE), handlers)

    async def call(self, method: str, /, **arguments: Any) -> Any:
        if self.closed.is_set():
            raise self._gone()
        number = next(self._ids)
        self._send(id=number, call=method, arguments=arguments, reply=True)
        self._waiting[number] = reply = asyncio.get_running_loop().create_future()
        try:
            return await reply
        except asyncio.CancelledError:
            self._send(id=number, cancel=True)
            raise
        finally:
            del self._waiting[number]

    def notify(self, method: str, /, **arguments: Any) -> None:
        """Calls `method` without waiting for a reply."""
        self._send(id=next(self._ids), call=method, arguments=arguments, reply=False)

    def watch_heartbeats(self, on_hang: Callable[[], object], patience: int | None = None) -> None:
        """Closes the channel after more ticks of silence than `patience`, or by default than the last beat allows."""

        async def watch() -> None:
            while self._silence <= (patience or self._patience):
                self._silence += 1  # ticks and not time, so that a parent that was itself held up blames nobody
                await asyncio.sleep(TICK_SECONDS)
            on_hang()
            self._hung = True
            self._writer.transport.abort()  # with no wait for a process that has stopped reading
            self.close()

        self._tasks.append(asyncio.create_task(watch()))

    def close(self) -> None:
        self.closed.set()
        self._writer.close()
        for task in (*self._tasks, *self._handling.values()):
            task.cancel()
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_exception(self._gone())

    def _gone(self) -> DisconnectedError:
        if self._hung:
            return HungError(f"The {self._name} process has stopped answering.")
        return DisconnectedError(f"The {self._name} process has died.")

    def _send(self, **message: Any) -> None:
        # No backpressure here: admission control bounds what is in flight.
        if not self._writer.is_closing():
            self._writer.write(json.dumps(message, separators=(",", ":")).encode() + b"\n")

    async def _read(self, reader: asyncio.StreamReader) -> None:
        try:
            with suppress(OSError):
                line = bytearray()
                while len(line) < MAX_LINE and (data := await reader.read(MAX_LINE)):
                    self._silence = 0
                    if (last := max(PATIENCE_AFTER, key=data.rfind)) in data:
                        self._patience = PATIENCE_AFTER[last]
                    *ends, rest = data.translate(None, BEAT + LOADING_BEAT).split(b"\n")
                    for end in ends:
                        self._receive(json.loads(line + end))
                        line.clear()
                    line += rest
        finally:
            self.close()

    def _receive(self, message: dict[str, Any]) -> None:
        number = message["id"]
        if "call" in message:
            self._handling[number] = task = asyncio.create_task(self._handle(message))
            task.add_done_callback(lambda _: self._handling.pop(number))
        elif "cancel" in message:
            if number in self._handling:
                self._handling[number].cancel()
        elif (reply := self._waiting.get(number)) and not reply.done():
            if "error" in message:
                reply.set_exception(_ERRORS.get(message["error"], RuntimeError)(message["text"]))
            else:
                reply.set_result(message["result"])

    async def _handle(self, message: dict[str, Any]) -> None:
        try:
            result = await self.handlers[message["call"]](**message["arguments"])
            if message["reply"]:  # here, so that a result which is not JSON fails the call and does not hang it
                self._send(id=message["id"], result=result)
        except Exception as error:
            kind = next((name for name, known in _ERRORS.items() if isinstance(error, known)), None)
            if kind is None:
                log.exception("The call %s failed: %s", message["call"], first_line(error))
            if message["reply"]:
                self._send(id=message["id"], error=kind, text=str(error) if kind else first_line(error))
