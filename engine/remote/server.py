"""A model behind `/v1/completions`. A few one-token requests find out what its server can do, before any work."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from branchwise.engine.errors import InputError, first_line
from branchwise.engine.files import short_digest
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.remote.connection import Connection, FaultError, RefusedError, UnavailableError
from branchwise.engine.remote.replies import Reply

log = logging.getLogger(__name__)

_PROBE = "Tokenizers split 12345 + 67.89 differently,\n\nand so they do naïve words: 1, 2, 3"
_SGLANG_RESERVE = 16  # tokens at the end of its context that it refuses to fill
_TOP = 20  # vLLM's default limit
# Servers have defaults of their own for these, or take them from generation_config.json.
_NEUTRAL = {"n": 1, "min_p": 0.0, "repetition_penalty": 1.0, "repeat_penalty": 1.0}


class Server:
    def __init__(self, connection: Connection, name: str, tokenizer: Tokenizer) -> None:
        """`name` is what the server calls the model."""
        self._connection, self._tokenizer, self.url = connection, tokenizer, connection.url
        self._fixed: dict[str, Any] = {"model": name, **_NEUTRAL, "return_token_ids": True}
        try:
            card = self._find(name)
            probe = self._probe()
        except UnavailableError as error:
            raise InputError(f"{error} Check {connection.endpoint.section}.url, and that the server is up.") from None
        meta = card.get("meta") or {}
        self.context: int | None = card.get("max_model_len") or meta.get("n_ctx")
        if self.context and card.get("owned_by") == "sglang":
            self.context -= _SGLANG_RESERVE
        self.fingerprint = short_digest(json.dumps([card["id"], card.get("root"), meta.get("size")]).encode())
        self.has_logprobs, self._model = bool(probe.logprobs), probe.model
        # Any other server writes each step to its limit, and the step is cut here.
        self._tells_stops = probe.matched is not None or bool(probe.ids)
        if card.get("owned_by") == "llamacpp":
            self._fixed["samplers"] = ["temperature", "top_k", "top_p"]  # its own order has the temperature last
        tokens = tokenizer.encode(_PROBE)
        added = 0 if probe.prompt_tokens is None else probe.prompt_tokens - len(tokens)
        self._adds_start, agrees = added == 1, added in (0, 1)
        if card["id"] != name and not agrees:
            raise self._wrong_name(name, [card["id"]])
        if card["id"] != name:
            log.warning("%s calls its model %s. It is taken to be %s.", self.url, card["id"], name)
        if not agrees:
            log.warning("%s counts tokens differently from the tokenizer of %s. Is it that model?", self.url, name)
        self._takes_ids = False
        with suppress(RefusedError, FaultError):
            self._takes_ids = agrees and self._ask(prompt=tokens).prompt_tokens == len(tokens)

    async def complete(self, prompt: Sequence[int], stop: str, **sampling: Any) -> tuple[list[tuple[int, float]], int]:
        """Returns tokens with their log-probabilities, and how many the server says that it has sampled."""
        until = stop if self._tells_stops else None
        reply = await self._post(prompt, **sampling, **({"stop": [until]} if until else {}))
        tokens = reply.tokens(until, self._tokenizer, self.has_logprobs)
        return tokens, reply.completion_tokens or len(tokens)

    async def likeliest(self, prompt: Sequence[int]) -> Mapping[str, float]:
        """Returns the log-probabilities of the likeliest next tokens, by their text."""
        # SGLang's log-probabilities are after the temperature.
        return (await self._post(prompt, max_tokens=1, temperature=1.0, seed=0, logprobs=_TOP)).top

    def require_logprobs(self, what: str, remedy: str) -> None:
        if not self.has_logprobs:
            raise InputError(f"{what} needs log-probabilities, and {self.url} gives none. {remedy}.")

    def check_prompt(self, prompt: Sequence[int]) -> None:
        """Refuses text that the server would read as a control token."""
        if self._takes_ids:
            return
        tokenizer = self._tokenizer
        added, again = tokenizer.hf.added_tokens_decoder, tokenizer.encode_own(tokenizer.decode(prompt))
        if sum(token in added for token in again) > sum(token in added for token in prompt):
            raise InputError(
                f"The question spells a control token, which {self.url} would obey: it takes no token ids."
            )

    async def _post(self, prompt: Sequence[int], **fields: Any) -> Reply:
        starts = self._adds_start and prompt[0] == self._tokenizer.hf.bos_token_id
        given = list(prompt) if self._takes_ids else self._tokenizer.decode(prompt[starts:])
        reply = self._read(await self._connection.post("completions", self._fixed | {"prompt": given} | fields))
        if reply.model != self._model:
            raise InputError(f"{self.url} has changed from the model {self._model} to {reply.model}. Change it back.")
        return reply

    def _find(self, name: str) -> dict[str, Any]:
        """Returns the model's card. llama.cpp and SGLang answer to any name, so a lone model may have another."""
        listing = self._connection.probe("models")
        try:
            cards: dict[str, dict[str, Any]] = {card["id"]: card for card in listing["data"]}
        except (LookupError, TypeError):
            raise InputError(f"{self.url} does not list models as OpenAI's API does. Check the url.") from None
        if name in cards:
            return cards[name]
        if len(cards) == 1:
            with suppress(RefusedError):
                self._ask(prompt=_PROBE)
                return next(iter(cards.values()))
            self._connection.probe("completions", {"model": next(iter(cards)), "prompt": "1", "max_tokens": 1})
        raise self._wrong_name(name, list(cards))

    def _probe(self) -> Reply:
        with suppress(RefusedError, FaultError):
            reply = self._ask(prompt=_PROBE, logprobs=1)
            self._fixed["logprobs"] = 1
            return reply
        return self._ask(prompt=_PROBE)

    def _ask(self, **fields: Any) -> Reply:
        body = self._fixed | {"max_tokens": 1, "temperature": 0} | fields
        return self._read(self._connection.probe("completions", body))

    def _read(self, document: Any) -> Reply:
        try:
            return Reply.of(document)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise RefusedError(f"{self.url} has sent a reply that is no completion: {first_line(error)}.") from None

    def _wrong_name(self, name: str, served: Sequence[str]) -> InputError:
        section = self._connection.endpoint.section
        return InputError(
            f"{self.url} does not serve {name}, but {', '.join(served)[:300] or 'no model'}. Name the model that it "
            f"serves. If that is the same one, set {section}.served_name."
        )
