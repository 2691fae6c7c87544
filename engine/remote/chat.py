"""A model behind `/v1/chat/completions`. A few short requests find out which fields its server takes."""

import json
import logging
import re
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from branchwise.engine.errors import InputError, RefusedError, TooLongError, UnavailableError
from branchwise.engine.files import short_digest
from branchwise.engine.models.tokenizer import CLOSE_THOUGHT, OPEN_THOUGHT, Message
from branchwise.engine.remote.cards import ModelCard, named_card
from branchwise.engine.remote.connection import Connection, FaultError
from branchwise.engine.remote.replies import NEUTRAL, TOP, probability_of_yes

log = logging.getLogger(__name__)

ALL_TOKENS = 2**20  # as a top_k, since the servers' values for "all" differ

_ROUTE = "chat/completions"
_PROBE = [{"role": "user", "content": "Reply Yes."}]
_PROBE_TOKENS = 16  # some hosted models take no lower limit
_PROBE_TOOLS = [{"type": "function", "function": {"name": "wait", "parameters": {"type": "object", "properties": {}}}}]
_VERDICT_TOKENS = 2048  # for a judge that cannot be kept from thinking
_TOO_LONG = re.compile(r"status 4(00|13).*(context[ _](length|size|window)|max_model_len|too long)", re.IGNORECASE)
_NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}
_GREEDY = _NO_THOUGHT | {"temperature": 0}
_LOGPROBS = {"logprobs": True, "top_logprobs": 1}  # llama.cpp lists 20 by default
# The fields that a search can do without, in groups that a server takes or refuses whole.
_HINTS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_p": 0.9},
    {"seed": 0},
    {"stop": ["\n\n"]},
    _LOGPROBS,
    _NO_THOUGHT,
    {"top_k": ALL_TOKENS},
    NEUTRAL,
]
_THINKING_BUDGETS = [{"thinking_token_budget": 1}, {"thinking_budget_tokens": 1}]  # vLLM's and llama.cpp's


@dataclass(frozen=True)
class ChatReply:
    finish_reason: str
    content: str = ""
    reasoning: str = ""
    calls: Sequence[Any] = ()
    mean_logprob: float = 0  # also if none is listed, as for OpenAI's tool calls
    top: Mapping[str, float] = field(default_factory=dict)  # the likeliest first tokens, by their text
    prompt_tokens: int = 0
    tokens: int = 0
    thought_tokens: int = 0
    model: str = ""

    @classmethod
    def of(cls, document: Mapping[str, Any]) -> "ChatReply":
        choice, usage = document["choices"][0], document["usage"]
        message, entries = choice["message"], (choice.get("logprobs") or {}).get("content") or []
        content = _valid(message.get("content") or "")
        reasoning = _valid(message.get("reasoning_content") or message.get("reasoning") or "")
        if not reasoning and content.lstrip().startswith(OPEN_THOUGHT):  # the server has not parsed the thought
            reasoning, _, content = content.lstrip().removeprefix(OPEN_THOUGHT).partition(CLOSE_THOUGHT)
        tokens, details = int(usage["completion_tokens"]), usage.get("completion_tokens_details") or {}
        estimate = tokens * len(reasoning) // max(1, len(reasoning + content))
        return cls(
            content=content,
            reasoning=reasoning.replace(CLOSE_THOUGHT, ""),
            calls=list(message.get("tool_calls") or ()),
            finish_reason=choice["finish_reason"],
            mean_logprob=statistics.fmean([entry["logprob"] or 0 for entry in entries] or [0]),
            top={top["token"]: top["logprob"] for entry in entries[:1] for top in entry.get("top_logprobs") or ()},
            prompt_tokens=int(usage["prompt_tokens"]),
            tokens=tokens,
            thought_tokens=int(details.get("reasoning_tokens") or estimate),
            model=str(document.get("model")),
        )

    @property
    def is_thinking(self) -> bool:
        """Whether it was cut off inside its thought."""
        return bool(self.reasoning) and not self.content and self.finish_reason == "length"


class ChatServer:
    def __init__(self, connection: Connection, name: str) -> None:
        """`name` is what the server calls the model."""
        self._connection, self.url, section = connection, connection.url, connection.endpoint.section
        self._limit_field, self._lowest_limit, self._takes_tools = "max_tokens", 1, False
        try:
            card = self._card(name)
            self._name, self.context = card.id, card.context
            if not self._accepts({}):  # OpenAI's thinking models know only the newer name, and others only the older
                self._limit_field = "max_completion_tokens"
                self._probe({})
            if not self._accepts({self._limit_field: 1}):
                self._lowest_limit = _PROBE_TOKENS
            hints = self._accepted(_HINTS) | self._accepted(_THINKING_BUDGETS)
            probe = self._probe({key: value for key, value in (_GREEDY | _LOGPROBS).items() if key in hints})
        except UnavailableError as error:
            raise RefusedError(f"{error} Check {section}.url, and that the server is up.") from None
        self._fields, self._model, self.has_logprobs = set(hints), probe.model, bool(probe.top)
        self._always_thinks = bool(probe.reasoning or probe.thought_tokens)
        self.fingerprint = short_digest(json.dumps([card.fingerprint, probe.model]).encode())
        if "temperature" not in hints:
            log.warning("%s takes no temperature, so every solution is sampled as it sees fit.", self.url)

    async def complete(
        self, messages: Sequence[Message], most: int, hints: Mapping[str, Any], options: Mapping[str, Any]
    ) -> ChatReply:
        """Sends all the `options`, and those of the `hints` that the server takes."""
        fields = {name: value for name, value in {**NEUTRAL, **_LOGPROBS, **hints}.items() if name in self._fields}
        fields |= options
        try:
            return await self._post(messages, most, fields)
        except TooLongError:  # it may be only the limit that does not fit, and only the server can count the prompt
            if not self.context or (room := self.context - (await self._post(messages, 1, fields)).prompt_tokens) < 1:
                raise
            return await self._post(messages, min(most, room), fields)

    async def answer_briefly(self, messages: Sequence[Message], most: int) -> ChatReply:
        return await self.complete(messages, most, _GREEDY, {})

    async def probability_of_yes(self, messages: Sequence[Message]) -> tuple[float, int]:
        """Returns the probability, and the tokens that asking for it has cost."""
        if self.has_logprobs and not self._always_thinks:
            reply = await self.complete(messages, 1, _NO_THOUGHT | {"temperature": 1.0, "top_logprobs": TOP}, {})
            return probability_of_yes(reply.top, reply.content), reply.prompt_tokens
        reply = await self.answer_briefly(messages, _VERDICT_TOKENS if self._always_thinks else _PROBE_TOKENS)
        return probability_of_yes({}, reply.content), reply.prompt_tokens + reply.tokens

    def require(self, name: str) -> None:
        if name not in self._fields:
            raise InputError(f"The model's server does not take {name}. Leave that out.")

    async def require_tools(self) -> None:
        """Refuses a server that drops tools with no error, as vLLM and llama.cpp do where the template has none."""
        if not self._takes_tools:
            bare, given = [await self._post(_PROBE, _PROBE_TOKENS, each) for each in ({}, {"tools": _PROBE_TOOLS})]
            if given.prompt_tokens <= bare.prompt_tokens:
                raise InputError("The model's server does not show it the tools. Use a chat template that has them.")
            self._takes_tools = True

    async def _post(self, messages: Sequence[Message], most: int, fields: Mapping[str, Any]) -> ChatReply:
        try:
            document, _ = await self._connection.post(_ROUTE, self._body(messages, most, fields))
        except RefusedError as error:
            if _TOO_LONG.search(str(error)):
                raise TooLongError("The prompt exceeds the context of the model's server. Shorten it.") from None
            raise
        if (reply := self._read(document)).model != self._model:
            raise RefusedError(f"{self.url} has changed from the model {self._model} to {reply.model:.300}.")
        return reply

    def _card(self, name: str) -> ModelCard:
        """A server with one model may answer to any name. One with many may list no aliases, and a proxy nothing."""
        cards = []
        with suppress(RefusedError):
            cards = self._connection.parse(ModelCard.all_in, self._connection.probe("models"), "list of models")
        if len(cards) == 1:
            return named_card(cards, name, self.url, self._connection.endpoint.section)
        return next((card for card in cards if card.id == name), ModelCard(name))

    def _accepted(self, groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Returns the fields of the groups that the server takes."""
        fields = {name: value for group in groups for name, value in group.items()}
        if self._accepts(fields):
            return fields
        return {name: value for group in groups if self._accepts(group) for name, value in group.items()}

    def _accepts(self, fields: Mapping[str, Any]) -> bool:
        with suppress(RefusedError, FaultError):
            return bool(self._probe(fields))
        return False

    def _probe(self, fields: Mapping[str, Any]) -> ChatReply:
        return self._read(self._connection.probe(_ROUTE, self._body(_PROBE, _PROBE_TOKENS, fields)))

    def _body(self, messages: Sequence[Message], most: int, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"model": self._name, "messages": messages, self._limit_field: max(most, self._lowest_limit), **fields}

    def _read(self, document: Any) -> ChatReply:
        return self._connection.parse(ChatReply.of, document, "chat completion with its usage")


def _valid(text: str) -> str:
    """Replaces half a character, which JSON can spell."""
    return text.encode(errors="replace").decode()
