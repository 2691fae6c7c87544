"""A model behind `/v1/completions`. A few short requests find out what its server can do, before any work."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from branchwise.engine.errors import InputError, RefusedError, UnavailableError
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.remote.cards import ModelCard, find_card
from branchwise.engine.remote.connection import Connection, FaultError
from branchwise.engine.remote.replies import NEUTRAL, TOP, Reply, probability_of_yes

_PROBE = "Tokenizers split 12345 + 67.89 differently,\n\nand so they do naïve words: 1, 2, 3"
_PROBE_TOKENS = 3


class Server:
    def __init__(self, connection: Connection, name: str, tokenizer: Tokenizer) -> None:
        """`name` is what the server calls the model."""
        self._connection, self._tokenizer, self.url = connection, tokenizer, connection.url
        self._checkpoint, section = str(tokenizer.hf.name_or_path), connection.endpoint.section
        try:
            cards = self._cards(connection.probe("models"))
            card = find_card(cards, name, self._checkpoint, self.url, section)
            self._fixed: dict[str, Any] = {"model": card.id, **NEUTRAL, "return_token_ids": True}
            probe = self._probe()
            self._adds_start = self._check_vocabulary(probe)
            self._takes_ids, self._tempers = self._reads_our_ids(probe), self._tempers_logprobs()
        except UnavailableError as error:
            raise InputError(f"{error} Check {section}.url, and that the server is up.") from None
        self.context = card.context
        self.fingerprint, self.has_logprobs, self._model = card.fingerprint, bool(probe.logprobs), probe.model
        # A server with one model may answer to any name, and SGLang repeats ours. Only its list shows a change.
        self._listing = "models" if len(cards) == 1 or card.owner == "sglang" else None
        # Any other server writes each step to its limit, and the step is cut here.
        self._tells_stops = probe.matched is not None or bool(probe.ids)
        if card.owner == "llamacpp":
            self._fixed["samplers"] = ["temperature", "top_k", "top_p"]  # its own order has the temperature last

    async def complete(
        self, prompt: Sequence[int], stop: str, temperature: float, **sampling: Any
    ) -> tuple[list[tuple[int, float]], int]:
        """Returns tokens with their log-probabilities, and how many the server says that it has sampled."""
        until, tempered = stop if self._tells_stops else None, self._tempers and temperature not in (0, 1)
        sampling |= ({"stop": [until]} if until else {}) | ({"logprobs": TOP} if tempered else {})
        reply = await self._post(prompt, temperature=temperature, **sampling)
        reply = reply.before_temperature(temperature) if tempered else reply
        tokens = reply.tokens(until, self._tokenizer, self.has_logprobs)
        return tokens, reply.completion_tokens or len(tokens)

    async def probability_of_yes(self, prompt: Sequence[int]) -> float:
        # SGLang's log-probabilities are after the temperature.
        sampling = {"temperature": 1.0, "logprobs": TOP} if self.has_logprobs else {"temperature": 0}
        reply = await self._post(prompt, max_tokens=1, seed=0, **sampling)
        return probability_of_yes(reply.top, reply.text)

    def check_prompt(self, prompt: Sequence[int]) -> None:
        """Refuses text that the server would read as a control token."""
        if self._takes_ids:
            return
        tokenizer = self._tokenizer
        added, again = tokenizer.hf.added_tokens_decoder, tokenizer.encode_own(tokenizer.decode(prompt))
        if sum(token in added for token in again) > sum(token in added for token in prompt):
            raise InputError("The question spells a control token, which the model would obey. Leave that out.")

    async def _post(self, prompt: Sequence[int], **fields: Any) -> Reply:
        starts = self._adds_start and prompt[0] == self._tokenizer.hf.bos_token_id
        given = list(prompt) if self._takes_ids else self._tokenizer.decode(prompt[starts:])
        body = self._fixed | {"prompt": given} | fields
        document, listing = await self._connection.post("completions", body, self._listing)
        if self._listing and self.fingerprint not in (card.fingerprint for card in self._cards(listing)):
            names = ", ".join(card.id for card in self._cards(listing))
            raise self._changed(self._fixed["model"], "other weights" if names == self._fixed["model"] else names)
        if (reply := self._read(document)).model != self._model:
            raise self._changed(self._model, reply.model)
        return reply

    def _check_vocabulary(self, probe: Reply) -> bool:
        """Refuses a server whose tokens are not ours. Returns whether it adds a start token to a text."""
        tokenizer = self._tokenizer
        control = "1" + tokenizer.decode([min(tokenizer.end_tokens)])  # families may share their words, and not these
        spelled = b"".join(map(tokenizer.token_bytes, probe.ids)).decode(errors="ignore").strip()
        agrees, added = not probe.has_all_ids or spelled == probe.text.replace("\ufffd", "").strip(), set()
        for text, reply in {_PROBE: probe, control: self._ask(prompt=control, max_tokens=1)}.items():
            ours = tokenizer.encode_own(text)
            added.add((reply.prompt_tokens or len(ours)) - len(ours))
            agrees &= (reply.prompt_ids or ours)[-len(ours) :] == ours
        if not (agrees and added in ({0}, {1})):
            raise InputError(
                f"{self.url} does not use the tokenizer of {self._checkpoint}. Name the model that it serves."
            )
        return added == {1}

    def _reads_our_ids(self, probe: Reply) -> bool:
        """Says whether the probe's ids mean to the server what its text does. If in doubt, it gets text."""
        start = self._tokenizer.hf.bos_token_id
        tokens = probe.prompt_ids or [start] * self._adds_start + self._tokenizer.encode_own(_PROBE)
        with suppress(RefusedError, FaultError):
            reply = self._ask(prompt=tokens)
            return reply.prompt_tokens == len(tokens) and (bool(probe.prompt_ids) or reply.text == probe.text)
        return False

    def _tempers_logprobs(self) -> bool:
        """Says whether log-probabilities come after the temperature, as SGLang's do. Then 2 halves their spread."""
        spreads = []
        with suppress(RefusedError, FaultError):
            for temperature in (1, 2) if "logprobs" in self._fixed else ():
                top = self._ask(prompt=_PROBE, max_tokens=1, logprobs=5, temperature=temperature, top_k=2).top
                likeliest = sorted(top.values(), reverse=True)[:5] or [0]
                spreads.append(likeliest[0] - likeliest[-1])
        return len(spreads) == 2 and spreads[1] < 0.75 * spreads[0]

    def _probe(self) -> Reply:
        with suppress(RefusedError, FaultError):
            reply = self._ask(prompt=_PROBE, logprobs=1)
            self._fixed["logprobs"] = 1
            return reply
        return self._ask(prompt=_PROBE)

    def _ask(self, **fields: Any) -> Reply:
        body = self._fixed | {"max_tokens": _PROBE_TOKENS, "temperature": 0} | fields
        return self._read(self._connection.probe("completions", body))

    def _read(self, document: Any) -> Reply:
        return self._connection.parse(Reply.of, document, "completion")

    def _cards(self, listing: Any) -> list[ModelCard]:
        return self._connection.parse(ModelCard.all_in, listing, "list of models")

    def _changed(self, before: str, now: str) -> RefusedError:
        return RefusedError(f"{self.url} has changed from the model {before} to {now or 'none':.300}. Change it back.")
