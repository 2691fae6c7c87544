"""What a request must pass before FastAPI validates its body: the API key, and limits of size and time."""

import asyncio
import hmac
import time
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from branchwise.engine.serving.metrics import Metrics
from branchwise.engine.serving.protocol.errors import CLIENT_LEFT, APIError
from branchwise.engine.serving.protocol.strict import refusal_of

MAX_BODY_BYTES = 2**20
_BODY_SECONDS = 30


class _ReadRequest(Request):
    def __init__(self, request: Request, data: bytes) -> None:
        super().__init__(request.scope, request.receive)
        try:
            self._data, self._document = data, from_json(data)
        except ValueError as error:
            raise APIError(400, f"The body is not valid JSON: {error}.", "invalid_json") from None

    async def body(self) -> bytes:
        return self._data

    async def json(self) -> Any:
        return self._document


def guarded_route(key: str | None, metrics: Metrics) -> type[APIRoute]:
    """Counts the bodies that it refuses. An endpoint counts the rest, since a stream outlasts this handler."""

    class GuardedRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def guarded(request: Request) -> Response:
                if request.method != "POST":
                    _authorize(request, key)
                    return await handle(request)
                request.state.started = time.monotonic()
                try:
                    _authorize(request, key)
                    return await handle(_ReadRequest(request, await _read(request)))
                except RequestValidationError as error:
                    refusal = refusal_of(error.errors()[0])
                except ClientDisconnect:
                    refusal = APIError(*CLIENT_LEFT)
                except APIError as error:
                    refusal = error
                metrics.count_request(self.path, refusal.status, time.monotonic() - request.state.started)
                raise refusal

            return guarded

    return GuardedRoute


def _authorize(request: Request, key: str | None) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if key and not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), key.encode())):
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        raise APIError(401, message, "invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


async def _read(request: Request) -> bytes:
    # A web page can post any other type to a server on loopback without its browser asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise APIError(415, "Send the body with `Content-Type: application/json`.")
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > MAX_BODY_BYTES:
                    raise APIError(413, f"The body can have at most {MAX_BODY_BYTES} bytes.", "request_too_large")
    except TimeoutError:
        raise APIError(408, f"The body has not arrived within {_BODY_SECONDS} seconds.") from None
    return bytes(data)
