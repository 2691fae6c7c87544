"""An HTTP client that runs searches through a gateway's public routes."""

import asyncio
import os
from typing import Any

import httpx
from pydantic import TypeAdapter

from branchwise.engine.calls import Call, Conversation, join_calls
from branchwise.engine.concurrency import run_sync
from branchwise.engine.credentials import KEY_VARIABLE
from branchwise.engine.errors import InputError, TooLongError, WorkerError, first_line
from branchwise.engine.remote.connection import retry_after
from branchwise.engine.search.result import Result
from branchwise.engine.serving.config import ANY_MODEL

_ATTEMPTS = 30  # while the gateway is busy or a worker restarts
_LONGEST_PAUSE = 60
_RESULT = TypeAdapter(Result)
_TIMEOUT = httpx.Timeout(30, read=None)  # the gateway enforces the deadline


class Client:
    """`card` describes the release served when the client was made. A search raises if the release has changed."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self.cut_short = 0  # searches that reached their deadline
        self._tls = httpx.create_ssl_context()
        self.card: dict[str, Any] = run_sync(self._request("GET", "models", timeout=30))["data"][0]
        if "strategies" not in self.card:
            raise InputError(f"{self.url} is not a Branchwise gateway. Check url.")

    async def search(self, question: str, calls: bool = False, **fields: Any) -> Result:
        """With `calls`, the question may be a `Conversation`."""
        body = {"model": ANY_MODEL, "messages": [{"role": "user", "content": question}], "include": ["tree", "steps"]}
        if calls and (conversation := Conversation.loads(question)):
            body |= vars(conversation)
        reply = await self._request("POST", "chat/completions", json=body | fields)
        found = reply["search"]
        if found["release"] != self.card["release"]:
            raise InputError(f"{self.url} has changed to {reply['model']} with {found['verifier']}. Start a new run.")
        self.cut_short += found["deadline_reached"]
        message = reply["choices"][0]["message"]
        response = join_calls(message["content"] or "", list(map(Call.of, message.get("tool_calls", ()))))
        return _RESULT.validate_python(found | {"response": response, "reasoning": message.get("reasoning_content")})

    async def _request(self, method: str, route: str, **options: Any) -> Any:
        headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get(KEY_VARIABLE)) else {}
        for _ in range(_ATTEMPTS):
            try:
                # One connection per search: setup is cheap beside a search, and the client is tied to no event loop.
                async with httpx.AsyncClient(verify=self._tls, headers=headers, timeout=_TIMEOUT) as http:
                    reply = await http.request(method, f"{self.url}/{route}", **options)
                document = reply.json()
                if reply.is_success and "object" in document:
                    return document
                message, code = document["error"]["message"], document["error"]["code"]
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                raise WorkerError(f"Cannot reach {self.url}: {first_line(error).rstrip('.')}. Check url.") from None
            except (ValueError, LookupError, TypeError):
                raise InputError(f"{self.url} does not answer as a Branchwise gateway. Check url.") from None
            if code == "context_length_exceeded":
                raise TooLongError(message)
            if not (reply.status_code in (429, 503) or retry_after(reply)):
                remedy = f" Set {KEY_VARIABLE}." * (reply.status_code == 401)
                raise InputError(f"{self.url} refuses the request: {message}{remedy}")
            await asyncio.sleep(min(retry_after(reply) or 1, _LONGEST_PAUSE))
        raise WorkerError(f"{self.url} has refused {_ATTEMPTS} attempts: {message}")
