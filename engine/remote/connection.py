"""HTTP requests to a server: so many at a time, retried while it is away, with a key that no message shows."""

import asyncio
import logging
import random
import re
import time
import weakref
from dataclasses import dataclass, field
from typing import Any

import httpx

from branchwise.engine.errors import InputError, WorkerError, first_line
from branchwise.engine.loop_thread import LoopThread

log = logging.getLogger(__name__)

_CONNECT_SECONDS, _REPLY_SECONDS = 10, 600  # a reply is one step, which may wait in the server's queue
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
_PROBE_SECONDS = 2
_ABORTED = re.compile(rb'(?<!\\)"finish_reason":\s*"abort"')
_BUSY = 408, 429, 502, 503, 504


class RefusedError(InputError):
    """The server has answered with an error that a retry would not mend."""


class UnavailableError(WorkerError):
    """The server does not answer, or is busy."""


class FaultError(UnavailableError):
    """The server has failed on the request, which may or may not be the request's doing."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    section: str  # of the config, for messages
    key_variable: str
    key: str = field(repr=False)
    max_requests: int
    retry_seconds: float


class Connection:
    """Any event loop can use it. Cancelling a request closes its socket, which makes a server stop work on it."""

    def __init__(self, endpoint: Endpoint) -> None:
        if not (endpoint.key.isascii() and endpoint.key.isprintable()):
            raise InputError(f"{endpoint.key_variable} has a character that no key has. Set it again.")
        self.endpoint, url = endpoint, endpoint.url.rstrip("/")
        self.url = url if url.count("/") > 2 else f"{url}/v1"
        self._http = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {},
            timeout=httpx.Timeout(_REPLY_SECONDS, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=endpoint.max_requests),
        )
        self._places, self._background = asyncio.Semaphore(endpoint.max_requests), LoopThread(self._http.aclose)
        self._warned = -float("inf")
        weakref.finalize(self, self._background.stop)

    def probe(self, route: str, body: Any = None) -> Any:
        """Blocks, and gives up within seconds. With no `body`, it is a GET."""
        return self._background.submit(self._retrying(route, body, _PROBE_SECONDS, warn=False)).result()

    async def post(self, route: str, body: Any) -> Any:
        retrying = self._retrying(route, body, self.endpoint.retry_seconds, warn=True)
        return await asyncio.wrap_future(self._background.submit(retrying))

    async def _retrying(self, route: str, body: Any, patience: float, warn: bool) -> Any:
        """It keeps its place while it waits, so that a busy server gets no more requests."""
        pause, deadline = _FIRST_PAUSE, None
        async with self._places:
            while True:
                try:
                    return await self._attempt(route, body)
                except UnavailableError as error:
                    deadline = deadline or time.monotonic() + patience
                    if (left := deadline - time.monotonic()) <= 0:
                        raise type(error)(f"{error} It has been tried for {patience:g} seconds.") from None
                    if warn and time.monotonic() - self._warned > patience:
                        self._warned = time.monotonic()
                        log.warning("%s Trying again for up to %g seconds.", error, patience)
                await asyncio.sleep(min(left, pause * random.uniform(0.5, 1)))
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _attempt(self, route: str, body: Any) -> Any:
        section, timeout = self.endpoint.section, httpx.USE_CLIENT_DEFAULT if body else _CONNECT_SECONDS
        try:
            reply = await self._http.request(
                "POST" if body else "GET", f"{self.url}/{route}", json=body, timeout=timeout
            )
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            kind: type[Exception] = FaultError if isinstance(error, httpx.RemoteProtocolError) else UnavailableError
            raise kind(f"Cannot reach {self.url}: {self._shown(first_line(error))}.") from None
        if reply.status_code in (401, 403):
            state = "refuses the key" if self.endpoint.key else "needs a key"
            raise RefusedError(f"{self.url} {state}. Give the right one in {self.endpoint.key_variable}.")
        if not reply.is_success:
            kind = (
                UnavailableError
                if reply.status_code in _BUSY
                else FaultError
                if reply.status_code == 500
                else RefusedError
            )
            raise kind(f"{self.url}/{route} gives status {reply.status_code}: {self._shown(reply.text)}.")
        if _ABORTED.search(reply.content):  # as when vLLM or SGLang is paused
            raise UnavailableError(f"{self.url} has aborted a request.")
        try:
            return reply.json()
        except ValueError:
            raise RefusedError(f"{self.url} does not answer in JSON. Check {section}.url.") from None

    def _shown(self, text: str) -> str:
        """A server may repeat a request's headers in its error."""
        text = text.replace(self.endpoint.key, "[key]") if self.endpoint.key else text
        return " ".join(text.split())[:300].rstrip(".")
