"""Formats a search result as an OpenAI completion, whole or in streamed chunks."""

import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from branchwise.engine.serving.protocol.requests import Chat, Search

Document = dict[str, Any]


class Reply:
    def __init__(self, body: Search, model: str) -> None:
        self._chat, self._with_usage = isinstance(body, Chat), body.stream_options.include_usage
        kind = ("chat.completion.chunk" if body.stream else "chat.completion") if self._chat else "text_completion"
        identifier = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": identifier, "object": kind, "created": int(time.time()), "model": model}
        if self._with_usage:  # OpenAI gives null in every chunk but the last
            self._head["usage"] = None
        self._role = {"role": "assistant"}  # for the first chunk alone

    def whole(self, found: Mapping[str, Any]) -> Document:
        message = {"role": "assistant", "content": found["text"], "refusal": None}
        content = {"message": message} if self._chat else {"text": found["text"]}
        return self._document(content, _finish_reason(found)) | {"usage": _usage(found), "search": found["search"]}

    def progress(self, figures: Mapping[str, int]) -> Document:
        return self._chunk("") | {"progress": figures}

    def ending(self, found: Mapping[str, Any]) -> Iterator[Document]:
        """Yields the final chunks. The text comes last and whole, since no part of it is certain before the vote."""
        yield self._chunk(found["text"])
        yield self._chunk("", _finish_reason(found)) | {"search": found["search"]}
        if self._with_usage:
            yield self._head | {"choices": [], "usage": _usage(found)}

    def _chunk(self, text: str, reason: str | None = None) -> Document:
        delta, self._role = self._role | {"content": text}, {}
        return self._document({"delta": delta} if self._chat else {"text": text}, reason)

    def _document(self, content: Document, reason: str | None) -> Document:
        return self._head | {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": reason}]}


def _finish_reason(found: Mapping[str, Any]) -> str:
    search = found["search"]
    silent = search["stop"] == "empty" and not search["deadline_reached"]
    return "stop" if search["finished"] or silent else "length"


def _usage(found: Mapping[str, Any]) -> Document:
    """Counts every sampled token. Those outside the chosen path are reported as reasoning tokens."""
    prompt, generated = (found["search"]["usage"][name] for name in ("prompt_tokens", "generated_tokens"))
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": found["cached_prompt_tokens"]},
        "completion_tokens_details": {"reasoning_tokens": generated - found["text_tokens"]},
    }
