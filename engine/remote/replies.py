"""Reads a reply of `/v1/completions` as tokens.

vLLM and SGLang give the sampled ids under `return_token_ids`, and name a stop string that matched. llama.cpp has the
ids among its log-probabilities, less a stop string's and those of split characters.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import Any

from branchwise.engine.models.tokenizer import THOUGHT_TAGS, Tokenizer

TOP = 20  # likeliest tokens: the limit of OpenAI, and of vLLM by default
# Servers have defaults of their own for these, or take them from generation_config.json.
NEUTRAL = {"n": 1, "min_p": 0.0, "repetition_penalty": 1.0, "repeat_penalty": 1.0}

_TAGS = [tag.encode() for tag in THOUGHT_TAGS]
_STOP_FIELDS = "stop_reason", "matched_stop"  # vLLM's and SGLang's: the stop string, a token's id, or null
_NEGLIGIBLE = 1e-6  # a probability that is lost in a server's rounding


def continues_character(data: bytes) -> bool:
    """Says whether the bytes start in the middle of a UTF-8 character."""
    return bool(data) and data[0] & 0xC0 == 0x80


def probability_of_yes(top: Mapping[str, float], text: str) -> float:
    """Weighs Yes against No among the likeliest first tokens, or with none of those, reads the verdict in the text.

    A word that is not among them is taken to be as likely as the last.
    """
    if not top:
        verdict = re.search(r"\b(yes|no)\b", text.lower())
        return float(verdict[1] == "yes") if verdict else 0.5
    floor = math.exp(min(top.values()))
    yes, no = (
        sum(math.exp(logprob) for text, logprob in top.items() if text.strip().lower() == word) or floor
        for word in ("yes", "no")
    )
    return yes / (yes + no) if yes + no else 0.5


@dataclass(frozen=True)
class Reply:
    text: str  # without the stop string
    stopped: bool  # by a stop string or the end of the text, and not by its length
    matched: bool | None  # whether it was the stop string. None if the reply has no field for that
    ids: list[int]  # as far as it gives them
    has_all_ids: bool
    logprobs: list[float]
    tops: list[dict[str, float]]  # the likeliest tokens at each position, by their text
    prompt_ids: list[int] | None
    prompt_tokens: int | None
    completion_tokens: int | None
    model: str  # with SGLang's version of its weights

    @classmethod
    def of(cls, document: Mapping[str, Any]) -> "Reply":
        choice, usage = document["choices"][0], document.get("usage") or {}
        if choice.get("finish_reason") not in ("stop", "length"):
            raise ValueError(f"its finish_reason is {choice.get('finish_reason')!r:.40}")
        given = choice.get("logprobs") or {}
        if entries := given.get("content"):  # llama.cpp uses the chat API's form
            ids, logprobs = [entry["id"] for entry in entries if "id" in entry], [each["logprob"] for each in entries]
            tops = [{each["token"]: each["logprob"] for each in entry.get("top_logprobs") or ()} for entry in entries]
        else:
            ids, logprobs = choice.get("token_ids") or [], given.get("token_logprobs") or []
            tops = [dict(top or {}) for top in given.get("top_logprobs") or ()]
        if not all(isinstance(token, int) and 0 <= token < 2**31 for token in ids):
            raise ValueError("its token ids are no token ids")
        version = (document.get("metadata") or {}).get("weight_version")
        return cls(
            text=choice["text"] + "",  # which raises unless it is text
            stopped=choice["finish_reason"] == "stop",
            matched=next((isinstance(choice[name], str) for name in _STOP_FIELDS if name in choice), None),
            ids=ids,
            has_all_ids=bool(ids) and (not entries or len(ids) == usage.get("completion_tokens")),
            logprobs=[float(logprob or 0) for logprob in logprobs],
            tops=tops,
            prompt_ids=choice.get("prompt_token_ids"),
            prompt_tokens=usage.get("prompt_tokens"),
            completion_tokens=usage.get("completion_tokens"),
            model=f"{document.get('model')}{f' (version {version})' if version else ''}",
        )

    @property
    def top(self) -> dict[str, float]:
        """The likeliest first tokens."""
        return self.tops[0] if self.tops else {}

    def before_temperature(self, temperature: float) -> "Reply":
        """Undoes a temperature in the log-probabilities. Unlisted tokens are each taken to be as likely as the last."""
        logprobs = []
        for logprob, top in zip(self.logprobs, self.tops, strict=False):
            listed = [math.exp(each) for each in top.values()] or [math.exp(logprob)]
            unlisted = max(0, 1 - sum(listed)) * max(min(listed), _NEGLIGIBLE) ** (temperature - 1)
            total = sum(each**temperature for each in listed) + unlisted
            logprobs.append(min(0, temperature * logprob - math.log(total)))
        return replace(self, logprobs=logprobs)

    def tokens(self, stop: str | None, tokenizer: Tokenizer, scored: bool) -> list[tuple[int, float]]:
        """Returns each token with its log-probability, through the stop string or the end token.

        The ids are trusted over the text: after a prompt that ends inside a character, vLLM's text has that whole
        prompt. Unless the server has `scored` its tokens, their log-probabilities are NaN.
        """
        at_stop = stop is not None and self.stopped and self._is_at_stop_string(tokenizer)
        tokens = list(self.ids) if self.has_all_ids else self._spelled((stop or "") * at_stop, tokenizer)
        if self.stopped and not at_stop and tokenizer.end_tokens.isdisjoint(tokens[-1:]):
            tokens.append(min(tokenizer.end_tokens))
        return list(zip(tokens, chain(self.logprobs, repeat(0.0 if scored else math.nan)), strict=False))

    def _spelled(self, stop: str, tokenizer: Tokenizer) -> list[int]:
        """Keeps the server's ids while they spell its text, and encodes the rest again."""
        rest, tokens = (self.text + stop).encode(errors="replace"), []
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
        while tokens and continues_character(rest):
            rest = tokenizer.token_bytes(tokens.pop()) + rest
        return tokens + (tokenizer.encode_more(rest.decode(errors="replace")) if rest else [])

    def _is_at_stop_string(self, tokenizer: Tokenizer) -> bool:
        if self.matched is not None:
            return self.matched
        # llama.cpp lists an end token among the log-probabilities, and leaves out a stop string's tokens.
        return not self.ids or not (self.ids[-1] in tokenizer.end_tokens or self.has_all_ids)
