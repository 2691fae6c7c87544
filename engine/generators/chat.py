"""A generator behind `/v1/chat/completions`, of which we hold no file. It writes whole solutions."""

import json
from collections.abc import Sequence
from dataclasses import replace

from branchwise.engine.errors import InputError
from branchwise.engine.models.tokenizer import Message, Tokenizer
from branchwise.engine.remote.chat import ChatServer
from branchwise.engine.remote.connection import Connection
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.requests import TreeUsage
from branchwise.engine.search.chat_policy import ChatPolicy
from branchwise.engine.search.generator import Capability, Encoded, Generator
from branchwise.engine.search.prompt import Prompt

_UNKNOWN_CONTEXT = 2**20  # the server then refuses what is too long for it


class ChatGenerator(Generator):
    def __init__(self, model: ModelConfig, connection: Connection, tokenizer: Tokenizer | None = None) -> None:
        """The server would obey a control token in a message. Given its `tokenizer`, such a message is refused."""
        self._server = server = ChatServer(connection, model.served_name or model.name)
        self.name, self.fingerprint, self.identity = model.name, server.fingerprint, f"chat-{server.fingerprint}"
        self.context = min(filter(None, [model.context, server.context]), default=_UNKNOWN_CONTEXT)
        self.capabilities = frozenset([Capability.LOGPROBS] * server.has_logprobs)
        self._tokenizer = tokenizer

    def adapt(self, prompt: Prompt) -> Prompt:
        for name in ("ignore_eos", "min_thinking"):
            if getattr(prompt, name):
                raise Capability.TOKENS.refusal(f"prompt.{name}")
        longest = min(prompt.max_tokens, self.context)
        return replace(prompt, max_tokens=longest, max_step_tokens=longest)

    def encode(self, prompt: Prompt, question: str, history: Sequence[Message], raw: bool) -> list[Message]:
        if raw:
            raise Capability.TOKENS.refusal("A prompt with no chat template")
        messages = prompt.messages(question, history)
        text = json.dumps([messages, prompt.tools(question)], ensure_ascii=False)
        if self._tokenizer and self._tokenizer.spells_control_token(text):
            raise InputError("The question spells a control token, which the model would obey. Leave that out.")
        return messages

    def open_policy(
        self, prompt: Prompt, question: str, encoded: Encoded, seed: bytes, taps: tuple[int, ...]
    ) -> ChatPolicy:
        if isinstance(encoded[0], int):
            raise Capability.TOKENS.refusal("A prompt of token ids")
        return ChatPolicy(self._server, prompt, question, encoded, seed)

    def encode_for_verdict(self, text: str) -> list[Message]:
        return [{"role": "user", "content": text}]

    async def probability_of_yes(self, encoded: Encoded, usage: TreeUsage) -> float:
        probability, tokens = await self._server.probability_of_yes(encoded)
        usage.computed += tokens
        return probability
