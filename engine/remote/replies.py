"""Reads a reply of `/v1/completions` as tokens. `docs/servers.md` lists how the servers differ."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from branchwise.engine.models.tokenizer import THOUGHT_TAGS, Tokenizer

_TAGS = [tag.encode() for tag in THOUGHT_TAGS]
_STOP_FIELDS = "stop_reason", "matched_stop"  # vLLM's and SGLang's: the stop string, a token's id, or null


@dataclass(frozen=True)
class Reply:
    text: str  # without the stop string
    stopped: bool  # by a stop string or the end of the text, and not by its length
    matched: bool | None  # whether it was the stop string. None if the reply has no field for that
    ids: list[int]  # as far as it gives them
    logprobs: list[float]
    top: dict[str, float]  # the likeliest first tokens, by their text
    prompt_tokens: int | None
    completion_tokens: int | None
    model: str | None

    @classmethod
    def of(cls, document: Mapping[str, Any]) -> "Reply":
        choice, usage = document["choices"][0], document.get("usage") or {}
        if choice.get("finish_reason") not in ("stop", "length"):
            raise ValueError(f"its finish_reason is {choice.get('finish_reason')!r:.40}")
        given = choice.get("logprobs") or {}
        if entries := given.get("content"):  # llama.cpp uses the chat API's form
            ids, logprobs = [entry["id"] for entry in entries if "id" in entry], [each["logprob"] for each in entries]
            top = {each["token"]: each["logprob"] for each in entries[0].get("top_logprobs") or ()}
        else:
            ids, logprobs = choice.get("token_ids") or [], given.get("token_logprobs") or []
            top = (given.get("top_logprobs") or [None])[0] or {}
        return cls(
            text=choice["text"] + "",  # which raises unless it is text
            stopped=choice["finish_reason"] == "stop",
            matched=next((isinstance(choice[name], str) for name in _STOP_FIELDS if name in choice), None),
            ids=ids,
            logprobs=[float(logprob or 0) for logprob in logprobs],
            top=top,
            prompt_tokens=usage.get("prompt_tokens"),
            completion_tokens=usage.get("completion_tokens"),
            model=document.get("model"),
        )

    def tokens(self, stop: str | None, tokenizer: Tokenizer, scored: bool) -> list[tuple[int, float]]:
        """Returns each token with its log-probability, through the stop string or the end token.

        The server's own ids are kept while they spell its text, and the rest is encoded again. Unless the server has
        `scored` its tokens, their log-probabilities are NaN.
        """
        at_stop = stop is not None and self.stopped and self._is_at_stop_string(tokenizer)
        rest, tokens = (self.text + stop if at_stop and stop else self.text).encode(errors="replace"), []
        if not self.stopped:
            rest = rest.removesuffix("\ufffd".encode())  # part of a character
        for token in self.ids:
            spelling = tokenizer.token_bytes(token)
            if spelling in _TAGS and not rest.startswith(spelling):  # a server leaves out a tag that is special
                tokens.append(token)
                continue
            if (
                not rest
                or token in tokenizer.end_tokens
                or not (rest.startswith(spelling) or spelling.startswith(rest))
            ):
                break
            tokens.append(token)
            rest = rest[len(spelling) :]
        while tokens and rest[:1] and rest[0] & 0xC0 == 0x80:  # back to the start of a character
            rest = tokenizer.token_bytes(tokens.pop()) + rest
        tokens += tokenizer.encode_more(rest.decode(errors="replace")) if rest else []
        tokens += [min(tokenizer.end_tokens)] if self.stopped and not at_stop else []
        return list(zip(tokens, chain(self.logprobs, repeat(0.0 if scored else math.nan)), strict=False))

    def _is_at_stop_string(self, tokenizer: Tokenizer) -> bool:
        if self.matched is not None:
            return self.matched
        # llama.cpp lists an end token among the log-probabilities, and leaves out a stop string's tokens.
        return not self.ids or not (self.ids[-1] in tokenizer.end_tokens or len(self.ids) == self.completion_tokens)
