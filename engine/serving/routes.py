"""The gateway's HTTP routes."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from branchwise.engine.errors import WorkerError
from branchwise.engine.serving.config import ANY_MODEL
from branchwise.engine.serving.gateway import Gateway
from branchwise.engine.serving.metrics import Metrics
from branchwise.engine.serving.protocol.errors import APIError
from branchwise.engine.serving.protocol.requests import Body, Chat, Completion, Scoring, Search
from branchwise.engine.serving.protocol.responses import Document, Reply
from branchwise.engine.serving.running_release import RunningRelease

MAX_BODY_BYTES = 2**20
_BODY_SECONDS = 30
_CLIENT_LEFT = 499


def make_app(gateway: Gateway, metrics: Metrics, key: str | None) -> FastAPI:
    routes = _Routes(gateway, metrics, key)
    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
    for path, kind in (("/v1/chat/completions", Chat), ("/v1/completions", Completion), ("/v1/score", Scoring)):
        app.add_route(path, partial(routes.post, path, kind), ["POST"])
    app.add_route("/v1/models", routes.models)
    app.add_route("/v1/models/{name:path}", routes.models)
    app.add_route("/metrics", routes.metrics)
    app.add_route("/health", routes.health)
    app.add_route("/ready", routes.ready)
    for error in (APIError, WorkerError, HTTPException):
        app.add_exception_handler(error, _refuse)
    return app


class _Routes:
    def __init__(self, gateway: Gateway, metrics: Metrics, key: str | None) -> None:
        self._gateway, self._metrics, self._key, self._started = gateway, metrics, key, int(time.time())

    async def health(self, _: Request) -> Response:
        return JSONResponse({"status": "alive"})

    async def ready(self, _: Request) -> Response:
        if not self._gateway.serving.ready:
            raise WorkerError("A worker has died, and is starting again.")
        return JSONResponse({"status": "ready"})

    async def metrics(self, request: Request) -> Response:
        self._authorize(request)
        return Response(await self._metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def models(self, request: Request) -> Response:
        self._authorize(request)
        running = self._running(name := request.path_params.get("name", ANY_MODEL))
        release = running.release
        card = {"object": "model", "created": self._started, "owned_by": "branchwise", **running.facts}
        card |= {"release": release.digest}
        card |= {"verifier": release.verifier, "budget": release.budget, "max_budget": release.serve.max_budget}
        cards = [{"id": each, **card} for each in (release.model, ANY_MODEL)]
        return JSONResponse({"id": name, **card} if request.path_params else {"object": "list", "data": cards})

    async def post(self, route: str, kind: type[Body], request: Request) -> Response:
        """The status waits for the first chunk, so that what the generator refuses is a 4xx in a stream too."""
        chunks: asyncio.Queue[Document | None] = asyncio.Queue()
        work = asyncio.create_task(self._attend(route, request, partial(self._answer, kind, chunks.put_nowait)))
        work.add_done_callback(lambda _: chunks.put_nowait(None))
        if (first := await chunks.get()) is not None:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_events(first, chunks, work), media_type="text/event-stream", headers=headers)
        outcome = work.result()
        return await _refuse(request, outcome) if isinstance(outcome, APIError) else JSONResponse(outcome)

    async def _attend(
        self, route: str, request: Request, answer: Callable[[bytes], Awaitable[Document | None]]
    ) -> Document | APIError | None:
        """Answers for as long as the client stays, and counts the outcome."""
        started = time.monotonic()
        outcome: Document | APIError | None
        try:
            self._authorize(request)
            data = await _read(request)
            watching = asyncio.create_task(_cancel_when_gone(request, asyncio.current_task()))
            try:
                outcome = await answer(data)
            finally:
                watching.cancel()
        except (asyncio.CancelledError, ClientDisconnect):
            outcome = APIError(_CLIENT_LEFT, "The client has left.")
        except Exception as error:
            outcome = APIError.of(error)
        status = outcome.status if isinstance(outcome, APIError) else 200
        self._metrics.count_request(route, status, time.monotonic() - started)
        return outcome

    async def _answer(self, kind: type[Body], emit: Callable[[Document], None], data: bytes) -> Document | None:
        body = kind.parse(data)
        running = self._running(body.model)
        if isinstance(body, Scoring):
            scores: Document = await running.score(body.question, body.steps)
            return {"object": "score", "model": running.release.model, "verifier": running.release.verifier} | scores
        assert isinstance(body, Search)
        reply = Reply(body, running.release.model)
        on_progress = (lambda figures: emit(reply.progress(figures))) if body.stream else None
        found = await running.search(body.query(running), body.deadline, on_progress)
        self._metrics.count_search(found["search"]["usage"], found["search"]["deadline_reached"])
        if not body.stream:
            return reply.whole(found)
        for chunk in reply.ending(found):
            emit(chunk)
        return None

    def _running(self, model: str) -> RunningRelease:
        running = self._gateway.serving
        if model not in (running.release.model, ANY_MODEL):
            message = (
                f"The model {model!r:.200} is not served here. Ask for {running.release.model!r} or {ANY_MODEL!r}."
            )
            raise APIError(404, message, "model_not_found", "model")
        return running

    def _authorize(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self._key and not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self._key.encode())):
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


async def _cancel_when_gone(request: Request, work: "asyncio.Task[Any] | None") -> None:
    assert work is not None
    while (await request.receive())["type"] != "http.disconnect":
        pass
    work.cancel()


async def _events(
    chunk: Document | None, rest: "asyncio.Queue[Document | None]", work: "asyncio.Task[Any]"
) -> AsyncIterator[str]:
    while chunk is not None:
        yield f"data: {json.dumps(chunk)}\n\n"
        chunk = await rest.get()
    if isinstance(outcome := work.result(), APIError):
        yield f"data: {json.dumps(outcome.body)}\n\n"
    yield "data: [DONE]\n\n"


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}."
        error = APIError(error.status_code, message, headers=dict(error.headers or {}))
    refusal = APIError.of(error)
    return JSONResponse(refusal.body, refusal.status, refusal.headers)
