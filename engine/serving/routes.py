"""The gateway's HTTP routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import PlainTextResponse, Response, StreamingResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from branchwise.engine.errors import WorkerError
from branchwise.engine.serving.admission import guarded_route
from branchwise.engine.serving.config import ANY_MODEL
from branchwise.engine.serving.gateway import Gateway
from branchwise.engine.serving.messages import Outcome, Query
from branchwise.engine.serving.metrics import Metrics
from branchwise.engine.serving.protocol.errors import CLIENT_LEFT, APIError, Error
from branchwise.engine.serving.protocol.requests import Chat, Continuation, Feedback, Scoring, Search
from branchwise.engine.serving.protocol.responses import (
    Completion,
    CompletionReply,
    FeedbackReceipt,
    Model,
    ModelList,
    Reply,
    Score,
    Status,
)
from branchwise.engine.serving.protocol.responses_api.reply import ModelResponse, ResponseReply
from branchwise.engine.serving.protocol.responses_api.request import ResponseRequest
from branchwise.engine.serving.protocol.strict import NO_STATE
from branchwise.engine.serving.running_release import RunningRelease
from branchwise.engine.serving.traffic import Traffic

Emit = Callable[[str], None]  # takes a server-sent event
Posted = Search | ResponseRequest | Scoring | Feedback

_ERRORS: dict[int | str, Any] = {"default": {"model": Error, "description": "An error"}}
_STREAM: dict[int | str, Any] = {200: {"content": {"text/event-stream": {}}}}


def make_app(gateway: Gateway, metrics: Metrics, key: str | None) -> FastAPI:
    routes = _Routes(gateway, metrics)
    app = FastAPI(
        title="Branchwise",
        version=version("branchwise"),
        docs_url=None,  # its pages load scripts from elsewhere
        redoc_url=None,
        responses=_ERRORS,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    scheme = [Depends(HTTPBearer(auto_error=False))] if key else []  # for the schema: the route class checks the key
    api = APIRouter(route_class=guarded_route(key, metrics), dependencies=scheme)
    api.post("/v1/chat/completions", response_model=Completion, responses=_STREAM)(routes.chat)
    api.post("/v1/completions", response_model=Completion, responses=_STREAM)(routes.complete)
    api.post("/v1/responses", response_model=ModelResponse, responses=_STREAM)(routes.responses)
    api.post("/v1/score", response_model=Score)(routes.score)
    api.post("/v1/feedback", response_model=FeedbackReceipt)(routes.feedback)
    for register in (api.get, lambda path, **options: api.head(path, include_in_schema=False, **options)):
        register("/v1/models")(routes.models)
        register("/v1/models/{name:path}")(routes.model)
        register("/metrics", response_class=PlainTextResponse)(routes.metrics)
    for path, probe in {"/health": routes.health, "/ready": routes.ready}.items():
        app.get(path)(probe)
        app.head(path, include_in_schema=False)(probe)
    app.include_router(api)
    for path in ("/v1/responses/{rest:path}", "/v1/conversations{rest:path}"):
        app.add_route(path, _refuse_stored_state, ["GET", "POST", "DELETE"], include_in_schema=False)
    for error in (APIError, WorkerError, HTTPException):
        app.add_exception_handler(error, _refuse)
    return app


class _Routes:
    def __init__(self, gateway: Gateway, metrics: Metrics) -> None:
        self._gateway, self._metrics, self._started = gateway, metrics, int(time.time())
        self._traffic = Traffic()

    async def health(self) -> Status:
        return Status(status="alive")

    async def ready(self) -> Status:
        if not self._gateway.serving.ready:
            raise WorkerError("A worker has died or hung, and is starting again.")
        return Status(status="ready")

    async def metrics(self) -> Response:
        return Response(await self._metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> ModelList:
        names = self._gateway.serving.release.model, ANY_MODEL
        return ModelList(data=[await self.model(name) for name in names])

    async def model(self, name: str) -> Model:
        release = (running := self._running(name)).release
        served: dict[str, Any] = {"release": release.digest, "verifier": release.verifier, "task": release.task}
        limits: dict[str, Any] = {"budget": release.budget, "max_budget": release.serve.max_budget}
        return Model(id=name, created=self._started, **served, **limits, **dict(running.facts))

    async def chat(self, body: Chat, request: Request) -> Response:
        """Searches for the answer to a conversation's last message."""
        return await self._respond(body, request)

    async def complete(self, body: Continuation, request: Request) -> Response:
        """Searches for the continuation of a prompt, with no chat template."""
        return await self._respond(body, request)

    async def responses(self, body: ResponseRequest, request: Request) -> Response:
        """Searches as a chat does, in the form of OpenAI's Responses API. It stores nothing."""
        return await self._respond(body, request)

    async def score(self, body: Scoring, request: Request) -> Response:
        """Scores each step of a given solution."""
        return await self._respond(body, request)

    async def feedback(self, body: Feedback, request: Request) -> Response:
        """Labels the tree behind a reply, by a verdict on it or by the right answer."""
        return await self._respond(body, request)

    async def _respond(self, body: Posted, request: Request) -> Response:
        """The status waits for the first chunk, so that what the generator refuses is a 4xx in a stream too."""
        chunks: asyncio.Queue[str | None] = asyncio.Queue()
        work = asyncio.create_task(self._while_connected(body, request, chunks.put_nowait))
        work.add_done_callback(lambda _: chunks.put_nowait(None))
        if (first := await chunks.get()) is not None:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_events(first, chunks), media_type="text/event-stream", headers=headers)
        outcome = work.result()
        if isinstance(outcome, APIError):
            return await _refuse(request, outcome)
        assert outcome is not None
        return _json(outcome)

    async def _while_connected(self, body: Posted, request: Request, emit: Emit) -> BaseModel | APIError | None:
        """Answers for as long as the client stays, and counts the outcome."""
        outcome: BaseModel | APIError | None
        watching = asyncio.create_task(_cancel_when_gone(request, asyncio.current_task()))
        try:
            outcome = await self._answer(body, emit)
        except asyncio.CancelledError:
            outcome = APIError(*CLIENT_LEFT)
        except Exception as error:
            outcome = APIError.of(error)
        watching.cancel()
        status = outcome.status if isinstance(outcome, APIError) else 200
        self._metrics.count_request(request.scope["route"].path, status, time.monotonic() - request.state.started)
        return outcome

    async def _answer(self, body: Posted, emit: Emit) -> BaseModel | None:
        running = self._running(body.model)
        if isinstance(body, Scoring):
            scores = await running.score(body.question, body.steps)
            return Score(model=running.release.model, verifier=running.release.verifier, **dict(scores))
        if isinstance(body, Feedback):
            return await self._traffic.take_feedback(running, body)
        if isinstance(body, ResponseRequest):
            return await self._search(running, body.as_chat(), ResponseReply(body, running.release.model), emit)
        return await self._search(running, body, CompletionReply(body, running.release.model), emit)

    async def _search(self, running: RunningRelease, body: Search, reply: Reply, emit: Emit) -> BaseModel | None:
        async def search(prompt: int, query: Query) -> Outcome:
            on_progress = (lambda *news: emit("".join(reply.progress(prompt, *news)))) if body.stream else None
            found = await running.search(query, body.deadline, on_progress)
            self._metrics.count_search(found.search)
            self._traffic.record(running, reply.id, prompt * body.n, query, found)
            return found

        searches = [asyncio.create_task(search(*each)) for each in enumerate(body.queries(running))]
        try:
            outcomes = await asyncio.gather(*searches)
        except Exception as error:
            refusal = APIError.of(error)
            if reply.has_begun:
                emit("".join(reply.failure(refusal)))
            raise refusal from None
        finally:
            for each in searches:
                each.cancel()
        if not body.stream:
            return reply.whole(outcomes)
        emit("".join(reply.ending(outcomes)))
        return None

    def _running(self, model: str) -> RunningRelease:
        running = self._gateway.serving
        if model not in (running.release.model, ANY_MODEL):
            message = (
                f"The model {model!r:.200} is not served here. Ask for {running.release.model!r} or {ANY_MODEL!r}."
            )
            raise APIError(404, message, "model_not_found", "model")
        return running


async def _cancel_when_gone(request: Request, work: "asyncio.Task[Any] | None") -> None:
    assert work is not None
    while (await request.receive())["type"] != "http.disconnect":
        pass
    work.cancel()


async def _events(chunk: str | None, rest: "asyncio.Queue[str | None]") -> AsyncIterator[str]:
    while chunk is not None:
        yield chunk
        chunk = await rest.get()


async def _refuse_stored_state(request: Request) -> Response:
    return await _refuse(request, APIError(400, NO_STATE, "unsupported_parameter"))


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}."
        error = APIError(error.status_code, message, headers=dict(error.headers or {}))
    refusal = APIError.of(error)
    return _json(refusal.body, refusal.status, refusal.headers)


def _json(body: BaseModel, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(body.model_dump_json(), status, headers, "application/json")
