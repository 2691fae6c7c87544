"""Formats a search result as an OpenAI completion, whole or in streamed chunks."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from branchwise.engine.serving.protocol.requests import Chat, Search

Document = dict[str, Any]
Found = Mapping[str, Any]  # the outcome of one prompt's search

_CHAT_FIELDS = {"reasoning": "reasoning_content", "text": "content"}


class Reply:
    def __init__(self, body: Search, model: str) -> None:
        self._chat, self._with_usage, self._n = isinstance(body, Chat), body.stream_options.include_usage, body.n
        kind = ("chat.completion.chunk" if body.stream else "chat.completion") if self._chat else "text_completion"
        self.id = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head: Document = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        if self._with_usage:  # OpenAI gives null in every chunk but the last
            self._head["usage"] = None
        self._begun: set[int] = set()  # the choices that have had a chunk
        self._sent = Counter[tuple[int, str]]()  # characters, by choice and field

    def first_index(self, prompt: int) -> int:
        return prompt * self._n

    def whole(self, outcomes: Sequence[Found]) -> Document:
        choices = []
        for index, choice, found in self._choices(outcomes):
            message = {"role": "assistant", "content": choice["text"], "refusal": None}
            message |= {} if choice["reasoning"] is None else {"reasoning_content": choice["reasoning"]}
            content = {"message": message} if self._chat else {"text": choice["text"]}
            own = {"search": found["search"]} if len(outcomes) > 1 else {}
            choices.append(_choice(index, content | own, _finish_reason(choice, found)))
        return self._head | {"choices": choices, "usage": _usage(outcomes), "search": outcomes[0]["search"]}

    def progress(self, prompt: int, figures: Mapping[str, Any]) -> Document:
        """A search that starts again on another replica repeats its text, which is sent only once."""
        index, (field, start, text) = self.first_index(prompt), figures.get("delta", ("text", 0, ""))
        counts = {name: count for name, count in figures.items() if name != "delta"}
        return self._chunk(index, field, text[self._sent[index, field] - start :]) | {"progress": counts}

    def ending(self, outcomes: Sequence[Found]) -> Iterator[Document]:
        """Yields the text that has not been sent yet, and the final chunks."""
        for index, choice, found in self._choices(outcomes):
            if rest := (choice["reasoning"] or "")[self._sent[index, "reasoning"] :]:
                yield self._chunk(index, "reasoning", rest)
            yield self._chunk(index, "text", choice["text"][self._sent[index, "text"] :])
            yield self._chunk(index, "text", "", _finish_reason(choice, found)) | {"search": found["search"]}
        if self._with_usage:
            yield self._head | {"choices": [], "usage": _usage(outcomes)}

    def _choices(self, outcomes: Sequence[Found]) -> Iterator[tuple[int, Found, Found]]:
        for prompt, found in enumerate(outcomes):
            for index, choice in enumerate([found, *found["others"]], self.first_index(prompt)):
                yield index, choice, found

    def _chunk(self, index: int, field: str, text: str, reason: str | None = None) -> Document:
        role = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        self._sent[index, field] += len(text)
        content = {"delta": role | {"content": ""} | {_CHAT_FIELDS[field]: text}} if self._chat else {"text": text}
        return self._head | {"choices": [_choice(index, content, reason)]}


def _choice(index: int, content: Mapping[str, Any], reason: str | None) -> Document:
    return {"index": index, **content, "logprobs": None, "finish_reason": reason}


def _finish_reason(choice: Found, found: Found) -> str:
    search = found["search"]
    silent = choice is found and search["stop"] == "empty" and not search["deadline_reached"]
    return "stop" if choice["finished"] or silent else "length"


def _usage(outcomes: Sequence[Found]) -> Document:
    """Counts every sampled token. Those in thoughts or outside the choices are reported as reasoning tokens."""
    prompt, generated = (
        sum(found["search"]["usage"][name] for found in outcomes) for name in ("prompt_tokens", "generated_tokens")
    )
    shown = sum(choice["text_tokens"] for found in outcomes for choice in (found, *found["others"]))
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(found["cached_prompt_tokens"] for found in outcomes)},
        "completion_tokens_details": {"reasoning_tokens": max(0, generated - shown)},  # choices may share steps
    }
