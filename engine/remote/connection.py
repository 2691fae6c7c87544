"""HTTP requests to a server: so many at a time, retried while it is away, with a key that no message shows."""

import asyncio
import logging
import random
import re
import time
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, TypeVar

import httpx

from branchwise.engine.errors import InputError, RefusedError, UnavailableError, first_line
from branchwise.engine.loop_thread import LoopThread

log = logging.getLogger(__name__)

T = TypeVar("T")

_CONNECT_SECONDS, _REPLY_SECONDS = 10, 600  # a reply is one step, which may wait in the server's queue
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
_PROBE_SECONDS = 2
_ABORTED = re.compile(rb'(?<!\\)"finish_reason":\s*"abort"')
_BUSY = 408, 429, 502, 503, 504


class FaultError(UnavailableError):
    """The server has failed on the request, which may or may not be the request's doing."""


class _BusyError(UnavailableError):
    """The server has said when to try again."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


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
        self._warned = self._resting_until = -float("inf")
        weakref.finalize(self, self._background.stop)

    def probe(self, route: str, body: Any = None) -> Any:
        """Blocks, and gives up within seconds. With no `body`, it is a GET."""
        attempt = partial(self._attempt, route, body)
        return self._background.submit(self._retrying(attempt, _PROBE_SECONDS, warn=False)).result()

    async def post(self, route: str, body: Any, then_get: str | None = None) -> tuple[Any, Any]:
        """Returns the reply, and what the route `then_get` has right after it."""

        async def attempt() -> tuple[Any, Any]:
            return await self._attempt(route, body), then_get and await self._attempt(then_get, None)

        retrying = self._retrying(attempt, self.endpoint.retry_seconds, warn=True)
        return await asyncio.wrap_future(self._background.submit(retrying))

    def parse(self, read: Callable[[Any], T], document: Any, what: str) -> T:
        """Returns `read(document)`, and refuses a document of another shape."""
        try:
            return read(document)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise RefusedError(f"{self.url} has sent a reply that is no {what}: {first_line(error)}.") from None

    async def _retrying(self, attempt: Callable[[], Awaitable[Any]], patience: float, warn: bool) -> Any:
        """It keeps its place while it waits, and `Retry-After` holds back all, so a busy server gets no more work."""
        pause, failed = _FIRST_PAUSE, None
        async with self._places:
            while True:
                await asyncio.sleep(max(0, self._resting_until - time.monotonic()))
                try:
                    return await attempt()
                except UnavailableError as error:
                    failed = failed or time.monotonic()
                    kind, asked = type(error), 0.0
                    if isinstance(error, _BusyError):
                        kind, asked, patience = UnavailableError, error.seconds, self.endpoint.retry_seconds
                    if (left := failed + patience - time.monotonic()) <= 0:
                        raise kind(f"{error} It has been tried for {patience:g} seconds.") from None
                    if asked > left:
                        raise kind(f"{error} It asks for a wait of {asked:.0f} seconds, which is too long.") from None
                    self._resting_until = max(self._resting_until, time.monotonic() + asked)
                    if warn and time.monotonic() - self._warned > patience:
                        self._warned = time.monotonic()
                        log.warning("%s Trying again for up to %g seconds.", error, patience)
                await asyncio.sleep(min(left, pause * random.uniform(0.5, 1)))
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _attempt(self, route: str, body: Any) -> Any:
        timeout = httpx.USE_CLIENT_DEFAULT if body else _CONNECT_SECONDS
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
            message = f"{self.url}/{route} gives status {reply.status_code}: {self._shown(reply.text)}."
            if reply.status_code not in _BUSY:
                raise (FaultError if reply.status_code == 500 else RefusedError)(message)
            seconds = retry_after(reply)
            raise _BusyError(message, seconds) if seconds else UnavailableError(message)
        if _ABORTED.search(reply.content):  # as when vLLM or SGLang is paused
            raise UnavailableError(f"{self.url} has aborted a request.")
        try:
            return reply.json()
        except ValueError:
            raise UnavailableError(f"The reply of {self.url} is cut short, or is not JSON.") from None

    def _shown(self, text: str) -> str:
        """A server may repeat a request's headers in its error."""
        text = text.replace(self.endpoint.key, "[key]") if self.endpoint.key else text
        return " ".join(text.split())[:300].rstrip(".")


def retry_after(reply: httpx.Response) -> float:
    """Returns the seconds that a reply asks its client to wait, by a number or a date. It is 0 if it does not ask."""
    header = reply.headers.get("Retry-After", "")
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0
